"""Fitting a sweep into a memory budget: whether to stream the weights, and how much to work on at once."""

from collections.abc import Callable
from dataclasses import dataclass

from bbp.core.shapes import DTYPE_BYTES, Shape

CPU_BATCH = 6  # windows; little is lost to an interruption, and more would be no faster
LARGEST_BATCH = 36  # on a GPU, or where every batch reads the weights again
GPU_CHUNK_POSITIONS, MOST_CHUNK_WINDOWS = 2048, 18
FEWEST_TILE_ROWS = 16
PLAIN_PASSES = 3  # of the self-check


@dataclass(frozen=True)
class Needs:
    """Bytes on the device, beside the libraries' own."""

    in_memory: int
    streamed: int
    per_window: int
    stacking: int  # more, to run the self-check's plain passes as one batch

    @property
    def least(self) -> int:
        return min(self.in_memory, self.streamed) + self.per_window


@dataclass(frozen=True)
class Fit:
    stream: bool
    batch_size: int
    tile_rows: int
    can_stack: bool  # the self-check's plain passes, which then read streamed weights only once


def chunk_windows(length: int, *, on_gpu: bool) -> int:
    """Windows in one tensor. On a CPU it is one, so that no result depends on the batch or its order."""
    return min(max(1, GPU_CHUNK_POSITIONS // length), MOST_CHUNK_WINDOWS) if on_gpu else 1


def tile_rows(vocabulary: int, *, on_gpu: bool) -> int:
    """Positions whose logits exist at one time, per branch, where memory allows."""
    return max(64, (2**25 if on_gpu else 2**23) // vocabulary // 64 * 64)


def estimate_needs(
    shape: Shape,
    dtype: str,
    rows: int | None = None,
    *,
    length: int,
    branches: int,
    on_gpu: bool,
    workers: int,
    blocks_at_once: int = 1,
    reserve: int = 0,
) -> Needs:
    """`rows` is the size of a tile of logits. `reserve` is what the job needs beside the sweep."""
    size = DTYPE_BYTES[dtype]
    block, head = shape.block_weights * size, shape.vocabulary * shape.width * size
    packed_block, packed_head = (block, head) if dtype == "float32" and not on_gpu else (0, 0)
    chunk = chunk_windows(length, on_gpu=on_gpu)
    rows = min(rows or tile_rows(shape.vocabulary, on_gpu=on_gpu), chunk * length)
    logits = 4 * shape.vocabulary * rows * (10 if on_gpu else 3 * workers)
    inside_block = 24 * 4 * shape.width * length + _attention_bytes(shape, dtype, length, on_gpu=on_gpu)
    at_once = chunk if on_gpu else workers
    fixed = reserve + logits + inside_block * at_once
    at_a_block = (blocks_at_once + 1) * block + packed_block  # the next block is being read
    return Needs(
        in_memory=shape.weights * size + packed_block + packed_head + fixed,
        streamed=shape.outer_weights * size + max(at_a_block, packed_head + block) + fixed,
        per_window=(branches + 2) * (length + 1) * (shape.width * size + 4 * (40 + shape.blocks)),
        stacking=inside_block * max(0, PLAIN_PASSES * chunk - at_once),
    )


def _attention_bytes(shape: Shape, dtype: str, length: int, *, on_gpu: bool) -> int:
    """For one window. A mask always grows with the square of the length, and so do the scores of some kernels."""
    mask = 5 * length**2
    # A GPU has no fused kernel for grouped queries in float32.
    if shape.eager_attention or (on_gpu and dtype == "float32" and shape.grouped_queries):
        return mask + 10 * shape.heads * length**2  # scores and their softmax in float32, and a little more
    return mask


def fit_budget(needs_of: Callable[[int], Needs], usual_rows: int, budget: int, *, on_gpu: bool) -> Fit:
    """Smaller tiles cost less time than streaming, so they come first. If nothing fits, this is the smallest."""
    sizes = [usual_rows]
    while sizes[-1] > FEWEST_TILE_ROWS:
        sizes.append(max(FEWEST_TILE_ROWS, sizes[-1] // 32 * 16))
    smallest = needs_of(sizes[-1])
    stream = smallest.in_memory + smallest.per_window > budget and smallest.streamed < smallest.in_memory
    for rows in sizes:
        needs = needs_of(rows)
        room = budget - (needs.streamed if stream else needs.in_memory)
        if room >= needs.per_window:
            windows = min(room // needs.per_window, LARGEST_BATCH if stream or on_gpu else CPU_BATCH)
            return Fit(stream, windows, rows, can_stack=room >= needs.stacking)  # the windows are freed by then
    return Fit(stream, 1, sizes[-1], can_stack=False)
