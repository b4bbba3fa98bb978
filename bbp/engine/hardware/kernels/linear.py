"""The matrix kernels of c/linear.c, and the probes that decide whether this machine may use them.

They must give torch's very bits. A kernel that is merely close would change the runner-up token at near ties, which
moves `margin_loss`.
"""

import ctypes
import timeit
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.hardware.kernels import native

# A BLAS sums this many terms at a time, depending on its maker and the processor.
SUMMATION_DEPTHS = (192, 256, 384, 128, 320, 512)
PACKED_AT_ONCE = 4096  # outputs, which make whole panels


class PackedLinear:
    """A linear layer from x [..., in] to x W' + b [..., out], whose W [out, in] is laid out once for the C kernel."""

    def __init__(self, weight: Tensor, bias: Tensor | None, each: Callable[..., Iterable[Any]] = map) -> None:
        """Pack the weight. `each` is a map that may work side by side."""
        library: Any = native.library()
        self._linear = library.linear
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.contiguous()
        width = ctypes.c_long.in_dll(library, "panel_width").value
        self._packed = weight.new_empty(-(-self._outputs // width) * width * self._inputs)

        def pack(first: int) -> None:
            part = weight[first : first + PACKED_AT_ONCE]
            packed = self._packed[first * self._inputs :]
            library.pack(part.data_ptr(), *part.stride(), *part.shape, packed.data_ptr())

        list(each(pack, range(0, self._outputs, PACKED_AT_ONCE)))

    def __call__(self, x: Tensor, depth: int, out: Tensor | None = None) -> Tensor:
        """Apply the layer, summing `depth` terms at a time. `out` is contiguous float32 with a row for each of x's."""
        if x.dtype != torch.float32 or x.shape[-1] != self._inputs:
            raise RuntimeError(f"a float32 layer of {self._inputs} inputs got {x.dtype} {tuple(x.shape)}")
        shape = (*x.shape[:-1], self._outputs)
        x = x.contiguous()
        out = x.new_empty(shape) if out is None else out.view(shape)
        bias = None if self._bias is None else self._bias.data_ptr()
        sizes = x.numel() // self._inputs, self._inputs, self._outputs, depth
        self._linear(x.data_ptr(), self._packed.data_ptr(), bias, *sizes, out.data_ptr())
        return out


def _noise(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]


@cache
def linear_depth(rows: int, inputs: int, outputs: int, has_bias: bool = False, transposed: bool = False) -> int | None:
    """Find the summation depth with which bbp's kernel gives torch's bits for such a layer, if there is one."""
    x, weight, own_bias = _noise((rows, inputs), (outputs, inputs), (outputs,))
    weight = weight.T.contiguous().T if transposed else weight
    bias = own_bias if has_bias else None
    ours = PackedLinear(weight, bias)
    torchs = nn.functional.linear(x, weight, bias)
    depths = (*SUMMATION_DEPTHS, inputs, -(-inputs // 2))  # a short sum may also be done at once, or in halves
    return next((depth for depth in depths if torch.equal(ours(x, depth), torchs)), None)


@cache
def are_faster() -> bool:
    """Say whether bbp's kernels are at least level with torch's here.

    The bits are the same, so a close race is safe.
    """
    if native.library() is None or (depth := linear_depth(256, 512, 1024)) is None:
        return False
    x, weight = _noise((256, 512), (1024, 512))
    kernels = partial(PackedLinear(weight, None), x, depth), partial(nn.functional.linear, x, weight)
    rounds = [[timeit.timeit(kernel, number=1) for kernel in kernels] for _ in range(8)]
    ours, torchs = map(min, zip(*rounds, strict=True))
    return bool(ours < 1.1 * torchs)  # a draw goes to ours, which also gain on the head
