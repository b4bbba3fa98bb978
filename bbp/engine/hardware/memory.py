"""Fitting a sweep into a memory budget: whether to stream the weights, and how much to work on at once."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from bbp.core.errors import BbpError
from bbp.core.interventions import EXPERIMENTS, KINDS, ROUNDING, Condition
from bbp.core.settings import Resources
from bbp.core.shapes import DTYPE_BYTES, Shape
from bbp.core.sizes import format_size
from bbp.engine.hardware import devices, workers

log = logging.getLogger(__name__)

CPU_BATCH = 6  # windows; little is lost to an interruption, and more would be no faster
LARGEST_BATCH = 36  # on a GPU, or where every batch reads the weights again
GPU_CHUNK_POSITIONS = 2048
MOST_CHUNK_WINDOWS = 18
FEWEST_TILE_ROWS = 16
CHECKED_POSITIONS = 32  # whose logits the self-check compares
SLACK = 2**29  # bytes of freed memory that may wait to be used again, where there is room


@dataclass(frozen=True)
class Needs:
    """The bytes that a sweep needs on its device, beside the libraries' own."""

    in_memory: int  # with all the weights on the device
    streamed: int  # with one block's at a time
    per_window: int  # more for each window of a batch

    @property
    def least(self) -> int:
        return min(self.in_memory, self.streamed) + self.per_window

    def at(self, batch_size: int, *, stream: bool) -> int:
        return (self.streamed if stream else self.in_memory) + batch_size * self.per_window


@dataclass(frozen=True)
class Fit:
    """How a sweep keeps within its budget."""

    stream: bool
    batch_size: int
    tile_rows: int
    allowance: int = 0  # the bytes that the process may grow by
    spare: int | None = None  # of --max-memory, beside the sweep with its smallest tiles


def fit_model(
    shape: Shape, dtype: str, length: int, conditions: Sequence[Condition], resources: Resources, reserve: int = 0
) -> Fit:
    """Decide how to measure these conditions on windows of this length, leaving `reserve` bytes for other work."""
    device = devices.choose_device(resources.device)
    on_gpu = device.type == "cuda"
    needs_of = needs_on(device, shape, dtype, length, conditions, reserve)
    least = needs_of(FEWEST_TILE_ROWS).least
    if resources.max_memory is not None and resources.max_memory < least:
        raise BbpError(
            f"--max-memory {format_size(resources.max_memory)} is too little: even streamed, this model needs"
            f" {format_size(1.02 * least + 100)}. Allow more, or lower --length or --new-tokens."
        )
    budget = resources.max_memory or devices.available_memory(device)
    fit = fit_budget(needs_of, tile_rows(shape.vocabulary, on_gpu=on_gpu), budget, on_gpu=on_gpu)
    if fit.stream:
        log.info("Streaming the weights, a block at a time.")
    # Whole chunks keep every window's matrix shapes the same, whatever memory is free on resuming.
    chunk = chunk_windows(length, on_gpu=on_gpu)
    batch_size = resources.batch_size or fit.batch_size // chunk * chunk or fit.batch_size
    usual, smallest = (needs_of(rows).at(batch_size, stream=fit.stream) for rows in (fit.tile_rows, FEWEST_TILE_ROWS))
    if resources.max_memory and resources.batch_size and smallest > resources.max_memory:
        raise BbpError(
            f"--batch-size {batch_size} needs {format_size(smallest)}, which is over --max-memory. Lower it."
        )
    spare = resources.max_memory and resources.max_memory - smallest
    return replace(fit, batch_size=batch_size, allowance=min(budget, 2 * usual + SLACK), spare=spare)


def hooks_bytes(blocks: int, width: int, vocabulary: int, length: int, size: int) -> int:
    """Estimate what whole forward passes hold beyond the sweep, where a number takes `size` bytes.

    That is one window's logits, intact and changed, twice more where the model scales or caps them, and each block's
    input and output.
    """
    return length * size * (4 * vocabulary + 2 * blocks * width)


def fit_budget(needs_of: Callable[[int], Needs], usual_rows: int, budget: int, *, on_gpu: bool) -> Fit:
    """Find the quickest way that fits the budget, or else the smallest. Smaller tiles cost less time than streaming."""
    sizes = [usual_rows]
    while sizes[-1] > FEWEST_TILE_ROWS:
        sizes.append(max(FEWEST_TILE_ROWS, sizes[-1] // 32 * 16))
    smallest = needs_of(sizes[-1])
    stream = smallest.in_memory + smallest.per_window > budget and smallest.streamed < smallest.in_memory
    for rows in sizes:
        needs = needs_of(rows)
        room = budget - (needs.streamed if stream else needs.in_memory)
        if room >= needs.per_window:
            return Fit(stream, min(room // needs.per_window, LARGEST_BATCH if stream or on_gpu else CPU_BATCH), rows)
    return Fit(stream, 1, sizes[-1])


def needs_on(
    device: torch.device, shape: Shape, dtype: str, length: int, conditions: Sequence[Condition], reserve: int = 0
) -> Callable[[int | None], Needs]:
    """Give the needs of measuring these conditions, as a function of the rows in a tile. None is the usual number."""
    names = {condition.intervention for condition in conditions}
    copies = 3 if names & set(EXPERIMENTS["directions"]) else 1  # those branches keep their float32 injection
    called = [len(set(calls)) for x in conditions if x.intervention in KINDS for calls in x.replacements().values()]
    return partial(
        estimate_needs,
        shape,
        dtype,
        length=length,
        branches=copies * len(conditions),
        on_gpu=device.type == "cuda",
        workers=workers.worker_count(device),
        blocks_at_once=max([1, *called]),
        rounded_copies=len({x.setting for x in conditions if x.intervention in ROUNDING}),
        reserve=reserve,
    )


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
    rounded_copies: int = 0,
    reserve: int = 0,
) -> Needs:
    """Add up what a sweep holds at its peak, with `rows` positions in a tile of logits and `reserve` bytes to spare."""
    size = DTYPE_BYTES[dtype]
    block = shape.block_weights * size
    head = shape.vocabulary * shape.width * size
    packed_block, packed_head = (block, head) if dtype == "float32" and not on_gpu else (0, 0)
    chunk = chunk_windows(length, on_gpu=on_gpu)
    rows = min(rows or tile_rows(shape.vocabulary, on_gpu=on_gpu), chunk * length)
    # A worker has the intact and the changed logits, and the probabilities. A cap on the logits or torch's own
    # reductions take two more, and half precision one. The self-check's three passes come on top.
    tiles = 12 if on_gpu else (5 if dtype == "float32" else 6) * workers
    logits = 4 * shape.vocabulary * (rows * tiles + 5 * CHECKED_POSITIONS)
    inside_block = 24 * 4 * shape.width * length + _attention_bytes(shape, dtype, length, on_gpu=on_gpu)
    fixed = reserve + logits + inside_block * (chunk if on_gpu else workers) + rounded_copies * block
    at_a_block = (blocks_at_once + 1) * block + packed_block  # the next block is being read
    return Needs(
        in_memory=shape.weights * size + packed_block + packed_head + fixed,
        streamed=shape.outer_weights * size + max(at_a_block, packed_head + block) + fixed,
        per_window=(branches + 2) * (length + 1) * (shape.width * size + 4 * (40 + shape.blocks)),
    )


def _attention_bytes(shape: Shape, dtype: str, length: int, *, on_gpu: bool) -> int:
    """Estimate what grows with the square of one window's length: the mask, and the scores of some kernels."""
    mask = 5 * length**2
    # A GPU has no fused kernel for grouped queries in float32.
    if shape.eager_attention or (on_gpu and dtype == "float32" and shape.grouped_queries):
        return mask + 10 * shape.heads * length**2  # scores and their softmax in float32, and a little more
    return mask


def chunk_windows(length: int, *, on_gpu: bool) -> int:
    """Say how many windows go into one tensor. On a CPU it is one, so that no result depends on the batch."""
    return min(max(1, GPU_CHUNK_POSITIONS // length), MOST_CHUNK_WINDOWS) if on_gpu else 1


def tile_rows(vocabulary: int, *, on_gpu: bool) -> int:
    """Say how many positions' logits exist at one time for each branch, where memory allows. Those are a tile."""
    return max(64, (2**25 if on_gpu else 2**23) // vocabulary // 64 * 64)


def pass_rows(device: torch.device, length: int, width: int, blocks: int, vocabulary: int) -> int:
    """Say how many windows fit into one hooked forward pass, in half of the memory that training has left free."""
    logits = 16 * (vocabulary or 2**17)  # of this pass and the intact one
    kept_inputs = 8 * blocks * width
    inside_block = 96 * width + 10 * width // 64 * length  # as if every head of 64 made its attention scores
    return max(1, devices.available_memory(device) // 2 // (length * (logits + kept_inputs + inside_block)))
