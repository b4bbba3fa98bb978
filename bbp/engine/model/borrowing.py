"""Borrowing a model from a training loop, and handing it back as it was."""

import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.errors import BbpError
from bbp.engine.hardware.devices import full_precision
from bbp.engine.model.blocks import DATA_PARALLEL
from bbp.engine.model.snapshot import is_plain, is_users, rewrite, state_kept

MOST_COPIED = 2**30  # bytes of weights, in case a forward pass writes to some

_claims: dict[nn.Module, int] = {}  # the thread in which bbp has changed each module
_one_at_a_time = threading.RLock()  # torch's precision settings and random state are the whole process's


@contextmanager
def claimed(module: nn.Module) -> Iterator[None]:
    """Refuse a model that bbp has changed in another thread, because hooks act in all of them."""
    thread = threading.get_ident()
    parts = [part for part in module.modules() if part not in _claims]
    try:
        if any(_claims.setdefault(part, thread) != thread for part in module.modules()):
            raise BbpError("bbp is using this model in another thread. Wait for that, or give each thread a copy.")
        yield
    finally:
        for part in (part for part in parts if _claims.get(part) == thread):
            del _claims[part]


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
def borrowed(module: nn.Module, device: torch.device, written: dict[str, bool] | None) -> Iterator[None]:
    """Run a model in eval mode and in its weights' own precision, uncompiled and without gradients, for a while.

    `written` remembers from one time to the next whether the forward pass writes to each weight. It is None for a
    model that bbp has loaded itself, and for a sharded one, whose weights are gathered anew for each pass.
    """
    devices = {device, *(weight.device for weight in module.parameters() if not weight.is_meta)}
    with (
        _one_at_a_time,
        claimed(module),
        torch.no_grad(),
        _random_state_kept(devices),
        state_kept(module) as uncopied,
        _in_eval_mode(module),
        _weights_kept(module, uncopied, written),
        full_precision(),
        replaced_forwards(_plain_forwards(module)),
        ExitStack() as stack,
    ):
        for kind in {x.type for x in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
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
    # A generator exists only once CUDA has started, and asking for it would start CUDA.
    gpus = [device for device in devices if device.type == "cuda" and torch.cuda.is_initialized()]
    with torch.random.fork_rng(gpus), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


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
def _weights_kept(module: nn.Module, uncopied: list[Tensor], written: dict[str, bool] | None) -> Iterator[None]:
    """Afterwards, restore the weights that the passes write to, and raise if they wrote to one without a copy.

    Library code does so only in an embedding with `max_norm`. A user's own may anywhere, so the first time that bbp
    meets such a model it copies every weight, up to a limit, and later only those that changed.
    """
    tensors: dict[str, Tensor] = {} if written is None else dict(module.named_parameters())
    tensors |= {f"a large tensor ({number})": x for number, x in enumerate(uncopied if tensors else ())}
    plain = {name: x for name, x in tensors.items() if is_plain(x.data) and not x.is_inference()}
    written = {} if written is None else written
    renormed = {id(part._parameters.get("weight")) for part in module.modules() if getattr(part, "max_norm", None)}
    is_unknown = not written and any(is_users(type(part)) for part in module.modules())
    copies_all = is_unknown and sum(x.nbytes for x in plain.values()) < MOST_COPIED
    copies = {
        name: (x.data, x.data.to("cpu", copy=True))
        for name, x in plain.items()
        if copies_all or written.get(name) or id(x) in renormed
    }
    versions = {name: x._version for name, x in plain.items()}
    # In eval mode RWKV halves some weights. A pass in training mode doubles them again, which is exact.
    unscaled: list[Any] = [part for part in module.modules() if vars(part).get("layers_are_rescaled") is False]
    try:
        yield
    finally:
        for part in unscaled:
            part.training = True
            part._rescale_layers()
        for name, (data, before) in copies.items():
            was_replaced = plain[name].data_ptr() != data.data_ptr()
            plain[name].data = data
            written[name] = rewrite(data, before.to(data.device)) or was_replaced or written.get(name, False)
    lost = [name for name, x in plain.items() if x._version > versions[name] and name not in copies]
    if lost and not unscaled:
        written |= dict.fromkeys(lost, True)
        raise BbpError(
            f"The model has written to {lost[0]} even in eval mode, and bbp had no copy to restore. Make it do so only"
            " in training, or measure a copy of the model."
        )
