"""Running a block with the weights of its linear layers rounded to fewer bits, while the model stays untouched."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bbp.core.errors import BbpError
from bbp.core.interventions import Call
from bbp.engine.hardware.kernels.packing import is_conv1d
from bbp.engine.model.opened import Model

GROUP = 32  # consecutive inputs of one output, which share a scale
AT_ONCE = 2**18  # weights, so that rounding needs little memory beside its result
LEAST_ROUNDED = 0.8  # of a block's matrices. The rest may be convolutions or a recurrence's decay.


def rounded(weight: Tensor, bits: int, input_axis: int) -> Tensor:
    """Make a copy in which each group of weights takes 2^bits evenly spaced values, from its lowest to its highest."""
    copy = weight.detach().clone()
    matrices = copy.movedim(input_axis, -1)
    whole = matrices.shape[-1] // GROUP * GROUP
    for matrix in matrices if matrices.ndim > 2 else [matrices]:
        for rows in matrix.split(max(1, AT_ONCE // matrix.shape[1])):
            for groups in filter(torch.numel, (rows[:, :whole].unflatten(1, (whole // GROUP, GROUP)), rows[:, whole:])):
                exact = groups.float()
                low = exact.amin(-1, keepdim=True)
                scale = (exact.amax(-1, keepdim=True) - low) / (2**bits - 1)
                groups.copy_(low + scale * ((exact - low) / torch.where(scale > 0, scale, 1)).round())
    return copy


def input_axes(block: nn.Module, width: int) -> dict[Tensor, int | None]:
    """Give the axis of the inputs for each of a block's matrices, or None if it is not known as a linear layer's.

    Routers, biases and LoRA adapters are left out, as quantizers leave them.
    """
    matrices = []
    for path, layer in block.named_modules():
        for name, weight in layer.named_parameters(recurse=False):
            about = f"{type(layer).__name__} {path}.{name}".lower()
            if weight.ndim > 1 and not re.search("router|lora_|bias$", about):
                matrices.append((path, about, layer, weight))
    fused = {weight: about for _, about, _, weight in matrices if weight.ndim == 3 and re.search("expert|moe", about)}
    axes: dict[Tensor, int | None] = {}
    for path, _, layer, weight in matrices:
        if weight in fused:
            is_transposed = getattr(layer, "is_transposed", None)  # which most of transformers' experts have
            axes[weight] = _fused_input_axis(fused, width) if is_transposed is None else -2 if is_transposed else -1
        elif not _is_router(weight, block.get_submodule(path.rpartition(".")[0]), fused):
            axes[weight] = (
                -1 if isinstance(layer, nn.Linear | nn.MultiheadAttention) else -2 if is_conv1d(layer) else None
            )
    return axes


def _is_router(weight: Tensor, parent: nn.Module, fused: Mapping[Tensor, str]) -> bool:
    """Say whether a matrix lies beside some experts and has an output for each, or a single one for a shared expert."""
    counts = {len(x) for x in parent.children() if isinstance(x, nn.ModuleList | nn.ModuleDict)}
    counts |= {len(x) for x in parent.parameters() if x in fused}
    is_in_gate = bool(fused) and type(parent).__name__.endswith(("Gate", "Gating"))
    return is_in_gate or (bool(counts) and len(weight) in {1, *counts})


def _fused_input_axis(fused: Mapping[Tensor, str], width: int) -> int | None:
    """Tell fused experts' layout from their shapes. The down projections give the residual, and others take it."""
    is_down = {x: re.search(r"down|out|(2|wo|c_proj)(\.weight)?$", about) for x, about in fused.items()}
    layouts = ((-1, -2), (-2, -1))  # the axes of the inputs and of the outputs
    fitting = [axes[0] for axes in layouts if all(x.shape[axes[bool(is_down[x])]] == width for x in fused)]
    return fitting[0] if len(fitting) == 1 else None


@contextmanager
def rounded_weights(model: Model, calls: Iterable[Call], width: int) -> Iterator[None]:
    """While this lasts, `model.rounded` has the copies that these calls need."""
    with ExitStack() as stack:
        stack.callback(model.rounded.clear)
        for call in {call for call in calls if call.bits}:
            if model.is_sharded:
                raise BbpError("bbp cannot round a sharded model. Measure quantize on a saved checkpoint instead.")
            stack.enter_context(model.resident(call.block))
            axes = input_axes(model.blocks[call.block], width)
            known = [weight for weight, axis in axes.items() if axis and weight.is_floating_point()]
            if sum(map(torch.numel, known)) <= LEAST_ROUNDED * sum(map(torch.numel, axes)):
                raise _cannot_round(call, "much of its weight is not in linear layers of a kind that bbp knows")
            copies = model.workers.map(partial(_rounded_copy, call.bits, axes), known)
            model.rounded[call] = dict(zip(map(id, known), copies, strict=True))
        yield


def _rounded_copy(bits: int, axes: Mapping[Tensor, Any], weight: Tensor) -> Tensor:
    return rounded(weight, bits, axes[weight])


def _cannot_round(call: Call, reason: str) -> BbpError:
    return BbpError(f"bbp cannot round block {call.block}, because {reason}. Leave out the intervention quantize.")


class _Substitution(TorchFunctionMode):
    """Hands torch's functions a copy wherever they are given one of some weights, in this thread alone."""

    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies
        self.was_used = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._swapped(args), **{name: self._swapped(x) for name, x in (kwargs or {}).items()})

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        self.was_used |= id(value) in self._copies
        return self._copies.get(id(value), value)


def with_rounded_weights(model: Model, call: Call, run: Callable[[], Tensor]) -> Tensor:
    """Run a block on the copies that `rounded_weights` has made for this call."""
    model.local.is_rounding = True
    try:
        with _Substitution(model.rounded[call]) as substitution:
            state = run()
    finally:
        model.local.is_rounding = False
    if not substitution.was_used:
        raise _cannot_round(
            call, "it computes with other tensors than its parameters, as offloaded or scripted ones do"
        )
    return state
