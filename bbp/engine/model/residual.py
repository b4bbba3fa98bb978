"""Where the residual is among a block's arguments and in its output."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.model.blocks import unwrapped

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def first_of(output: Any) -> Tensor:
    state: Tensor = output if isinstance(output, Tensor) else output[0]
    return state


def with_first(output: Any, state: Tensor) -> Any:
    """Put another tensor in the first place of a module's output, which is a tensor or a tuple."""
    if isinstance(output, Tensor):
        return state
    return getattr(output, "_make", tuple)([state, *output[1:]])  # a named tuple keeps its names


def position_axis(state: Tensor, length: int) -> int:
    """Find the axis along which a residual of this many positions has them, or give -1."""
    return max((axis for axis, size in enumerate(state.shape[:-1]) if size == length), default=-1)


class Residual:
    """Reads and replaces the residual in a block's calls, where it is the first argument and the first output.

    Blocks with a fused add and norm, as in the original Mamba, instead take and return a pair whose second part is
    called `residual`. The residual is then the pair's sum.
    """

    def __init__(self, block: nn.Module) -> None:
        self._names = list(inspect.signature(unwrapped(block).forward).parameters)
        self.is_pair = False

    def learn_from(self, output: Any) -> None:
        second = None if isinstance(output, Tensor) or len(output) < 2 else output[1]
        self.is_pair = "residual" in self._names and isinstance(second, Tensor) and second.shape == output[0].shape

    def read(self, arguments: Arguments) -> Tensor:
        state: Tensor = self._get(arguments, 0)
        if self.is_pair and (rest := self._get(arguments, self._names.index("residual"))) is not None:
            state = state + rest
        return state

    def write(self, arguments: Arguments, state: Tensor) -> Arguments:
        if not self.is_pair:
            return self._set(arguments, 0, state)
        arguments = self._set(arguments, 0, torch.zeros_like(self._get(arguments, 0)))
        return self._set(arguments, self._names.index("residual"), state)

    def of(self, output: Any) -> Tensor:
        state: Tensor = output[0] + output[1] if self.is_pair else first_of(output)
        return state

    def replace(self, output: Any, state: Tensor) -> Any:
        return (torch.zeros_like(output[0]), state, *output[2:]) if self.is_pair else with_first(output, state)

    def _get(self, arguments: Arguments, place: int) -> Any:
        args, kwargs = arguments
        return args[place] if place < len(args) else kwargs.get(self._names[place])

    def _set(self, arguments: Arguments, place: int, value: Tensor) -> Arguments:
        args, kwargs = arguments
        if place < len(args):
            return (*args[:place], value, *args[place + 1 :]), kwargs
        return args, {**kwargs, self._names[place]: value}
