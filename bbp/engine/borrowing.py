"""Borrowing a model from a training loop, and handing it back as it was."""

import logging
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.errors import log_once
from bbp.engine.blocks import DATA_PARALLEL
from bbp.engine.devices import full_precision
from bbp.engine.snapshot import state_kept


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
    devices = {device, *(weight.device for weight in module.parameters() if not weight.is_meta)}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_random_state_kept(devices))
        uncopied = stack.enter_context(state_kept(module))
        stack.enter_context(_in_eval_mode(module))
        stack.enter_context(_changes_reported(module, uncopied))
        stack.enter_context(full_precision())
        for kind in {x.type for x in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(replaced_forwards(_plain_forwards(module)))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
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
def _random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A generator exists only once CUDA has started, and asking for it would start CUDA.
    gpus = [device for device in devices if device.type == "cuda" and torch.cuda.is_initialized()]
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Switch modes with the model's own methods, which may do more than set flags. `state_kept` restores the flags."""
    was_training = module.training
    for part in module.modules():
        if hasattr(part, "merged"):  # some LoRA layers would merge their weights, and never quite get them back
            vars(part)["train"] = partial(nn.Module.train, part)
    module.eval()
    for part in module.modules():
        part.training = False  # even where the model's own method leaves dropout on
    try:
        yield
    finally:
        if was_training:
            module.train(True)


@contextmanager
def _changes_reported(module: nn.Module, uncopied: list[Tensor]) -> Iterator[None]:
    """Warn if the passes write to a weight, or to another tensor that bbp has no copy of."""

    def versions() -> dict[str, int]:
        found: dict[str, int] = {}
        for name, tensor in (*module.named_parameters(), *(("a large or unusual tensor", x) for x in uncopied)):
            with suppress(RuntimeError):  # a tensor made in inference mode counts no writes
                found[name] = found.get(name, 0) + tensor._version
        return found

    # In eval mode RWKV halves some weights. A pass in training mode doubles them again, which is exact.
    unscaled: list[Any] = [part for part in module.modules() if vars(part).get("layers_are_rescaled") is False]
    before = versions()
    try:
        yield
    finally:
        for part in unscaled:
            part.training = True
            part._rescale_layers()
        changed = [name for name, version in versions().items() if version > before.get(name, version)]
        if changed and not unscaled:
            log_once(
                logging.WARNING,
                f"The model writes to {changed[0]} even in eval mode, and bbp keeps no copy to restore."
                " So each measurement changes the model, as any evaluation would.",
            )
