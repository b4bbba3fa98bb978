"""Borrowing a model from a training loop, and handing it back as it was."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from bbp.engine.blocks import DATA_PARALLEL
from bbp.engine.devices import full_precision

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
LARGEST_PLAIN_STATE = 2**16  # entries. A larger tensor that is no buffer is a weight's view or a fixed table.


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give these modules other forward methods for a while."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in before.items():
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous


@contextmanager
def borrowed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model in eval mode and in its weights' own precision, uncompiled and without gradients, for a while."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_random_state_kept(device))
        stack.enter_context(_attributes_kept(module))
        stack.enter_context(full_precision())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(replaced_forwards(_plain_forwards(module)))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for part in module.modules():
            part.training = False  # not eval(), in which some LoRA layers rewrite their weights
        yield


def _plain_forwards(module: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Give forwards without DDP's messages between ranks, and without the autocast that accelerate adds."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for part in module.modules():
        if isinstance(part, DATA_PARALLEL):
            forwards[part] = part.module
        elif "_original_forward" in vars(part):
            forwards[part] = vars(part)["_original_forward"]
    return forwards


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A generator exists only once CUDA has started, and asking for it would start CUDA.
    gpus = [device] if device.type == "cuda" and torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """Restore modes, buffers, and whatever else a forward pass sets on a module, such as a cached rotary table."""
    parts = {part: (dict(vars(part)), dict(part._buffers)) for part in module.modules()}
    contents = [(buffer, buffer.clone()) for buffer in module.buffers() if not buffer.is_meta]
    plain = [x for attributes, _ in parts.values() for name, x in attributes.items() if name not in _TORCH_ATTRIBUTES]
    contents += [(x, x.clone()) for x in plain if type(x) is torch.Tensor and _is_small_state(x)]
    collections = [(x, x.copy()) for x in plain if type(x) in (list, dict, set)]
    try:
        yield
    finally:
        for collection, entries in collections:
            collection.clear()
            (collection.extend if isinstance(collection, list) else collection.update)(entries)
        for part, (attributes, buffers) in parts.items():
            if vars(part).get("layers_are_rescaled") and not attributes["layers_are_rescaled"]:
                part.training = True  # in eval mode RWKV halves some weights, and this makes it double them again
                part._rescale_layers()  # type: ignore[operator]
            if type(part).__name__ == "FullyShardedDataParallel":  # it sets itself up in its first forward
                part.training = attributes["training"]
                continue
            vars(part).clear()
            vars(part).update(attributes)
            part._buffers.clear()
            part._buffers.update(buffers)
        for buffer, content in contents:
            if not torch.equal(buffer, content):  # a needless write would upset a pending backward pass
                buffer.copy_(content)


def _is_small_state(tensor: torch.Tensor) -> bool:
    is_own = tensor._base is None and not tensor.requires_grad and not tensor.is_meta and not tensor.is_sparse
    return is_own and tensor.numel() <= LARGEST_PLAIN_STATE
