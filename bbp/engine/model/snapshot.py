"""Putting back what forward passes change in a model's Python state: counters, caches, lists and generators."""

import inspect
import random
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_CONTAINERS = (list, deque, set, dict, defaultdict, OrderedDict, Counter)
LARGEST_PLAIN_STATE = 2**16  # entries. A larger tensor that is no buffer is a weight's view or a fixed table.
LONGEST_SEARCHED = 256  # a longer container is restored, but its entries are not looked into
DEEPEST = 2  # enough for an object, its list, and the tensors in that


@contextmanager
def state_kept(module: nn.Module) -> Iterator[list[Tensor]]:
    """Afterwards, restore the state that a model's modules can reach. Yield the tensors that were not copied.

    That is their attributes and buffers, their classes' attributes, and the globals that their forward methods name.
    """
    with ExitStack() as undo:
        log = _UndoLog(undo)
        parts = list(module.modules())
        log.seen.update(map(id, parts))
        for buffer in module.buffers():
            log.take_tensor(buffer, is_wanted=True)
        for part in parts:
            if type(part).__name__ == "FullyShardedDataParallel":  # it sets itself up in its first forward
                undo.callback(setattr, part, "training", part.training)
                continue
            log.take(vars(part), 0)
            log.take(part._buffers, 0)
            for name in vars(part).keys() - _TORCH_ATTRIBUTES:
                log.take(vars(part)[name])
        for kind in {type(part) for part in parts if is_users(type(part))}:
            forward = inspect.unwrap(kind.forward)
            named = map(forward.__globals__.get, forward.__code__.co_names) if inspect.isfunction(forward) else ()
            for value in (kind, *named):
                log.take(value)
        yield log.uncopied


class _UndoLog:
    """Notes in `undo` how to bring values back to their present state."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self.seen: set[int] = set()
        self.uncopied: list[Tensor] = []

    def take(self, value: Any, depth: int = DEEPEST) -> None:
        if id(value) in self.seen:
            return
        self.seen.add(id(value))
        kind = type(value)
        inside = None
        if issubclass(kind, Tensor):
            self.take_tensor(value, is_wanted=kind is Tensor and _is_small_state(value))
        elif kind in (torch.Generator, np.random.RandomState):
            self._undo.callback(value.set_state, value.get_state())
        elif kind is np.random.Generator:
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif kind is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        elif kind in _CONTAINERS:
            self._undo.callback(_refill, value, value.copy())
            inside = value.values() if isinstance(value, dict) else value
        elif is_users(value if kind is type else kind) and hasattr(value, "__dict__"):
            self.take(vars(value), 0)
            inside = vars(value).values()
        if inside and depth and len(inside) <= LONGEST_SEARCHED:
            for entry in list(inside):
                self.take(entry, depth - 1)

    def take_tensor(self, tensor: Tensor, *, is_wanted: bool) -> None:
        self.seen.add(id(tensor))
        if is_wanted and is_plain(tensor):
            self._undo.callback(rewrite, tensor, tensor.clone())
        else:
            self.uncopied.append(tensor)


def is_users(kind: type) -> bool:
    """Say whether a class is the user's own. A library's objects, such as loggers and FSDP's state, must move on."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names or re.search("(site|dist)-packages", file)
    return kind is SimpleNamespace or not is_library


def is_plain(x: Tensor) -> bool:
    """Say whether a tensor is of the ordinary kind, which can be copied and written back."""
    is_dense = type(x) is Tensor and x.layout == torch.strided
    return is_dense and not (x.is_meta or x.is_quantized or x.is_nested or x.is_inference())


def _is_small_state(tensor: Tensor) -> bool:
    return tensor._base is None and not tensor.requires_grad and tensor.numel() <= LARGEST_PLAIN_STATE


def _refill(container: Any, before: Any) -> None:
    entries: Callable[[Any], list[Any]] = (lambda x: [*x, *x.values()]) if isinstance(before, dict) else list
    if len(container) != len(before) or not all(map(is_, entries(container), entries(before))):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(before)


def rewrite(tensor: Tensor, before: Tensor) -> bool:
    """Restore a tensor if it has changed, and say so. Any other write would upset a pending backward pass."""
    if tensor.shape != before.shape:
        tensor.data = before
        return True
    # As bytes, NaN equals NaN.
    as_bytes = (x.resolve_conj().flatten().contiguous().view(torch.uint8) for x in (tensor, before))
    if has_changed := not torch.equal(*as_bytes):
        tensor.copy_(before)
    return has_changed
