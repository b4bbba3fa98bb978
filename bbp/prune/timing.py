"""What a user would notice of a pruned model: its size, its speed and what it writes."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.model import Model
from bbp.engine.readout import reading_out
from bbp.prune.folds import Repair, repaired
from bbp.prune.terms import Blocks

TIMINGS = 3


def parameters(model: Model, dropped: Blocks) -> tuple[int, int]:
    """Before and after."""
    before = sum(weight.numel() for weight in model.module.parameters())
    return before, before - sum(weight.numel() for block in dropped for weight in model.blocks[block].parameters())


def speedup(model: Model, ids: NDArray[np.int64], dropped: Blocks) -> float:
    """Of a forward pass over ids [1, position]. Each part is timed with its weights on the device."""

    def seconds(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(TIMINGS):
            _wait(model.device)
            start = time.perf_counter()
            model.workers.map(lambda run: run(), [work])
            _wait(model.device)
            times.append(time.perf_counter() - start)
        return min(times)

    entry = model.enter(torch.from_numpy(ids).to(model.device))
    state, per_block = entry.state, []
    for block in range(len(model.blocks)):
        with model.resident(block):
            per_block.append(seconds(partial(model.run_block, block, state, entry)))
            state = model.run_block(block, state, entry)
    tiles = state[0].split(model.tile_rows)
    with reading_out(model, state[0, :4]) as readout:
        total = sum(per_block) + sum(seconds(partial(readout, tile)) for tile in tiles)
    return total / (total - sum(per_block[block] for block in dropped))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def continuations(
    model: Model,
    prompts: NDArray[np.int64],
    count: int,
    dropped: Blocks,
    repairs: Mapping[int, Repair],
    stored: torch.dtype,
) -> list[list[int]]:
    """The `count` most likely tokens, one after another, for prompts [prompt, position]. `repairs` are by block."""
    ids = torch.from_numpy(prompts).to(model.device)
    for _ in range(count):
        entry = model.enter(ids)
        state = entry.state
        for block, module in enumerate(model.blocks):
            if block not in dropped:
                with model.resident(block), repaired(module, repairs.get(block), stored):
                    state = model.run_block(block, state, entry)
        ids = torch.cat([ids, _top_tokens(model, state[:, -1].contiguous())], dim=1)
    return ids[:, prompts.shape[1] :].tolist()


def _top_tokens(model: Model, states: Tensor) -> Tensor:
    with reading_out(model, states) as readout:
        return model.workers.map(lambda x: readout(x)[1].argmax(1, keepdim=True), [states])[0]
