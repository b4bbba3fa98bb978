"""What a checkpoint's files hold, described without torch."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import CheckpointError

# By safetensors' name: torch's name, and the bytes of one number.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
HEADS = ("lm_head.weight", "embed_out.weight", "output_projection.weight")
_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CHUNK = 2**22
_ALIGNMENT = 64  # as torch's own, since matrix kernels choose their path by it

Bytes = NDArray[np.uint8]


def plain_name(key: str) -> str:
    """Remove from a weight's name what torch.compile, DistributedDataParallel and FSDP add."""
    return _WRAPPERS.sub("", key)


def bare_name(name: str) -> str:
    """Remove the words by which a language model's names differ from those that it has within a multimodal one."""
    return ".".join(word for word in name.split(".") if word not in ("model", "language_model"))


@dataclass(frozen=True)
class TensorPiece:
    """A box of a tensor's numbers, in one file."""

    path: Path
    offset: int  # in bytes
    shape: tuple[int, ...]
    corner: tuple[int, ...] = ()  # where it begins in the tensor, if that has several pieces
    strides: tuple[int, ...] | None = None  # in numbers; None if they lie in order
    # The bytes that `offset` counts into, if the file's format made torch read them all into memory.
    content: memoryview | None = field(default=None, compare=False)

    def read_into(self, data: Bytes, start: int = 0) -> None:
        """Fill `data` with the piece's bytes, from its byte `start` on."""
        if self.content is not None:
            data[:] = np.frombuffer(self.content, np.uint8, len(data), self.offset + start)
            return
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(data.data) != len(data):
                raise CheckpointError(f"{self.path} changed while it was being read. Run the command again.")

    @property
    def extent(self) -> int:
        """How many numbers lie from its first to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies on disk. Every checkpoint format comes down to these."""

    dtype: str  # as safetensors names it: F32, BF16, ...
    shape: tuple[int, ...]
    pieces: tuple[TensorPiece, ...]  # sorted by their corners
    # The key of its state dict within what was saved, and then those of any other state dicts there.
    keys: tuple[str, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        """The number of its bytes."""
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    def read(self) -> Bytes:
        """Read the bytes in row-major order. They are not mapped, since mapped pages count against the budget."""
        data = _aligned_bytes(self.size)
        width = DTYPES[self.dtype][1]
        if self._lies_in_order():
            self._fill(data, 0)
            return data
        whole = data.view(f"u{width}").reshape(self.shape)
        for piece in self.pieces:
            numbers: NDArray[Any] = np.empty(piece.extent, whole.dtype)
            piece.read_into(numbers.view(np.uint8))
            strides = piece.strides and [stride * width for stride in piece.strides]
            corner = piece.corner or (0,) * len(self.shape)
            box = tuple(slice(start, start + size) for start, size in zip(corner, piece.shape, strict=True))
            whole[box] = np.ndarray(piece.shape, whole.dtype, numbers, strides=strides)
        return data

    def as_float32(self) -> NDArray[np.float32]:
        """Read the numbers. numpy has no bfloat16, which is the upper half of a float32."""
        if self.dtype == "BF16":
            return (self.read().view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.read().view(DTYPES[self.dtype][0]).astype(np.float32).reshape(self.shape)

    def chunks(self) -> Iterator[Bytes]:
        """Read the same bytes, a few megabytes at a time. Each chunk overwrites the one before."""
        starts = range(0, self.size, _CHUNK)
        if not self._lies_in_order():
            data = self.read()
            yield from (data[start : start + _CHUNK] for start in starts)
            return
        buffer = np.empty(min(_CHUNK, self.size), np.uint8)
        for start in starts:
            chunk = buffer[: self.size - start]
            self._fill(chunk, start)
            yield chunk

    def equals(self, other: "StoredTensor") -> bool:
        """Say whether two tensors hold the same numbers. Reading stops at the first difference."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self == other or all(map(np.array_equal, self.chunks(), other.chunks()))

    def _lies_in_order(self) -> bool:
        """Say whether the pieces are whole rows, as they are unless the tensor was transposed or split by columns."""
        return all(piece.strides is None and piece.shape[1:] == self.shape[1:] for piece in self.pieces)

    def _fill(self, data: Bytes, start: int) -> None:
        """Fill `data` with the tensor's bytes from `start` on. Its pieces must lie in order."""
        for piece in self.pieces:
            size = piece.extent * DTYPES[self.dtype][1]
            if start < size and len(data):
                piece.read_into(data[: size - start], start)
                data = data[size - start :]
            start = max(0, start - size)


def _aligned_bytes(size: int) -> Bytes:
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size]


@dataclass(frozen=True)
class LowRank:
    """LoRA's change to one module, whose weight gains `scale * up @ down`."""

    down: StoredTensor  # [rank, input]
    up: StoredTensor  # [output, rank]
    scale: float
    bias: StoredTensor | None  # [output], which is scaled too
    magnitude: StoredTensor | None  # [output]: DoRA's norm for each row of the sum


@dataclass(frozen=True)
class Adapter:
    """What a PEFT adapter does to its base model. The names are those of the model in memory."""

    where: Path
    config: Mapping[str, Any]  # as peft saved it
    tensors: dict[str, StoredTensor]  # all of them, which the fields below sort by what they do
    low_rank: dict[str, LowRank]  # by module; empty if the config has options that only peft can apply
    overwritten: dict[str, StoredTensor]  # by parameter; those tied to it change with it
    replaced: dict[str, StoredTensor]  # by parameter, which is then tied no longer
    rows: dict[str, tuple[list[int], StoredTensor]]  # by module: tokens, and their new [token, width] embeddings
    keeps_ties: bool  # a replaced input embedding stays the output embedding too


@dataclass(frozen=True)
class Weights:
    """All that the engine needs to know of a checkpoint's weights."""

    where: Path
    tensors: Mapping[str, StoredTensor]
    adapter: Adapter | None = None
    rounds_adapter: bool = False  # the merged weights are rounded to the base model's dtype, as an export's are


@dataclass(frozen=True)
class Fingerprint:
    """The checksums by which bbp knows a checkpoint again, however its files are named, split or formatted."""

    weights: str
    config: str
    files: dict[str, str]  # each file's share of `weights`
    companions: str | None = None  # JSON: the base model and the config, where these lie elsewhere
