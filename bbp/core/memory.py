"""Fitting a sweep into a memory budget: whether to stream the weights, and how many windows at once."""

from dataclasses import dataclass

from bbp.core.shapes import DTYPE_BYTES, Shape

CPU_BATCH = 6  # windows; little is lost to an interruption, and more would be no faster
LARGEST_BATCH = 36  # on a GPU, or where every batch reads the weights again


@dataclass(frozen=True)
class Needs:
    """Bytes on the device, beside the libraries' own."""

    in_memory: int
    streamed: int
    per_window: int

    @property
    def least(self) -> int:
        return min(self.in_memory, self.streamed) + self.per_window

    def fit(self, budget: int, *, on_gpu: bool) -> tuple[bool, int]:
        """Whether to stream, and the batch size."""
        stream = self.in_memory + self.per_window > budget and self.streamed < self.in_memory
        room = budget - (self.streamed if stream else self.in_memory)
        return stream, max(1, min(room // self.per_window, LARGEST_BATCH if stream or on_gpu else CPU_BATCH))


def tile_rows(vocabulary: int, *, on_gpu: bool) -> int:
    """Positions whose logits exist at one time, per branch."""
    return max(64, (2**25 if on_gpu else 2**23) // vocabulary // 64 * 64)


def estimate_needs(shape: Shape, dtype: str, *, length: int, branches: int, on_gpu: bool, workers: int) -> Needs:
    size = DTYPE_BYTES[dtype]
    block, head = shape.block_weights * size, shape.vocabulary * shape.width * size
    packs = not on_gpu and dtype == "float32"  # a second copy of the block or head at work
    rows = tile_rows(shape.vocabulary, on_gpu=on_gpu)
    logits = 4 * shape.vocabulary * (10 * rows if on_gpu else 2 * workers * min(rows, length))
    inside_block = 24 * 4 * shape.width * (max(length, 2048) if on_gpu else workers * length)
    fixed = logits + inside_block
    return Needs(
        in_memory=shape.weights * size + packs * (block + head) + fixed,
        streamed=shape.outer_weights * size + max((2 + packs) * block, packs * head + block) + fixed,
        per_window=(branches + 2) * (length + 1) * (shape.width * size + 4 * (40 + shape.blocks)),
    )
