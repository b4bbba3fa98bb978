"""What a user would notice of the pruned model, beside the intact one: its size, its speed and what it writes."""

import operator
import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.hardware.devices import device_name
from bbp.engine.model.opened import Model
from bbp.engine.model.readout import reading_out
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.prune.folds import Repair, repaired
from bbp.prune.repairs import Repairs
from bbp.prune.subject import Subject
from bbp.prune.terms import Blocks, Preview

PROMPTS = 3
PROMPT_TOKENS = 12
NEW_TOKENS = 16
TIMINGS = 3  # of which the shortest counts


def measure_preview(subject: Subject, dropped: Blocks, repairs: Repairs | None, tokenizer: Tokenizer | None) -> Preview:
    """Count the parameters, time a forward pass, and let both models continue the starts of some reporting windows."""
    measurer = subject.load()
    speedup = None
    continuations = []
    model = measurer.profiler.model
    runs_block_by_block = measurer.profiler.method == "sweep"
    before = sum(weight.numel() for weight in subject.outline.parameters())
    after = before - sum(weight.numel() for block in dropped for weight in model.blocks[block].parameters())
    windows = next(x.windows.batch().inputs for x in (*subject.report, *subject.others) if x.windows.kind == "text")
    if runs_block_by_block:
        speedup = _speedup(model, windows[:1], dropped)
    if runs_block_by_block and tokenizer is not None:
        length = min(PROMPT_TOKENS, windows.shape[1] // 2)
        prompts = windows[np.unique(np.linspace(0, len(windows) - 1, PROMPTS).astype(np.int64)), :length]
        generate = partial(
            _generate, model, prompts, min(NEW_TOKENS, windows.shape[1] - length), measurer.files.stored_dtype
        )
        intact = generate((), {})
        pruned = generate(dropped, repairs.by_block(dropped) if repairs else {})
        measurer.require_same_files()
        continuations = [
            dict(zip(("prompt", "intact", "pruned"), map(tokenizer.loaded.decode, ids), strict=True))
            for ids in zip(prompts.tolist(), intact, pruned, strict=True)
        ]
    return Preview(before, after, speedup, device_name(model.device), continuations)


def _speedup(model: Model, ids: NDArray[np.int64], dropped: Blocks) -> float:
    """Say how many times as fast a forward pass over ids [1, position] is without the dropped blocks.

    Each block and the output layer are timed apart, with their weights already on the device.
    """

    def now() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        return time.perf_counter()

    def seconds(work: Callable[[], object]) -> float:
        on_a_worker = partial(model.workers.map, operator.call, [work])
        return min(timeit.repeat(on_a_worker, timer=now, repeat=TIMINGS, number=1))

    entry = model.enter(torch.from_numpy(ids).to(model.device))
    state = entry.state
    per_block = []
    for block in range(len(model.blocks)):
        with model.resident(block):
            per_block.append(seconds(partial(model.run_block, block, state, entry)))
            state = model.run_block(block, state, entry)
    with reading_out(model, state[0, :4]) as readout:
        total = sum(per_block) + sum(seconds(partial(readout, tile)) for tile in state[0].split(model.tile_rows))
    return total / (total - sum(per_block[block] for block in dropped))


def _generate(
    model: Model,
    prompts: NDArray[np.int64],
    count: int,
    stored_dtype: torch.dtype,
    dropped: Blocks,
    repairs: Mapping[int, Repair],
) -> list[list[int]]:
    """Continue prompts [prompt, position] greedily by `count` tokens. `repairs` are by the block that they change."""
    ids = torch.from_numpy(prompts).to(model.device)
    for _ in range(count):
        entry = model.enter(ids)
        state = entry.state
        for block, module in enumerate(model.blocks):
            if block not in dropped:
                with model.resident(block), repaired(module, repairs.get(block), stored_dtype):
                    state = model.run_block(block, state, entry)
        ids = torch.cat([ids, _top_tokens(model, state[:, -1].contiguous())], dim=1)
    return ids[:, prompts.shape[1] :].tolist()


def _top_tokens(model: Model, states: Tensor) -> Tensor:
    """Return the most likely next token [prompt, 1] for the last block's outputs [prompt, width]."""
    with reading_out(model, states) as readout:
        return model.workers.map(lambda x: readout(x)[1].argmax(1, keepdim=True), [states])[0]
