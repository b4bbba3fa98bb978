"""What a user would notice of the pruned model, beside the intact one: its size, its speed and what it writes."""

import operator
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from bbp.core.interventions import Call
from bbp.core.windows import Items
from bbp.engine.hardware.devices import device_name
from bbp.engine.model.borrowing import replaced_forwards
from bbp.engine.model.opened import Model
from bbp.engine.model.readout import reading_out
from bbp.engine.passes.generation import Start
from bbp.measure.windows import WindowCutter
from bbp.measure.writing import split_reply, write
from bbp.prune.folds import Repair, repaired
from bbp.prune.repairs import Repairs
from bbp.prune.subject import Subject
from bbp.prune.terms import Blocks, Preview
from bbp.stats.replies import loops, stops
from bbp.store.catalog import Context

PROMPTS = 3
PROMPT_TOKENS = 12
NEW_TOKENS = 16
TIMINGS = 3  # of which the shortest counts


def measure_preview(subject: Subject, dropped: Blocks, repairs: Repairs | None, cutter: WindowCutter) -> Preview:
    """Count the parameters, time a forward pass, and let both models write.

    A chat model replies to the reporting prompts. Any other continues the starts of some reporting windows.
    """
    measurer = subject.load()
    profiler = measurer.profiler
    model = profiler.model
    before = sum(weight.numel() for weight in subject.outline.parameters())
    after = before - sum(weight.numel() for block in dropped for weight in model.blocks[block].parameters())
    windows = next(x.windows.batch().inputs for x in (*subject.report, *subject.others) if x.windows.kind == "text")
    speedup = _speedup(model, windows[:1], dropped) if profiler.method == "sweep" else None
    preview = Preview(before, after, speedup, device_name(model.device), [])
    if not (tokenizer := cutter.optional_tokenizer):
        return preview
    ends = cutter.writer.ends
    if subject.weighs_ends:
        context = replies_of(subject)
        assert isinstance(context.windows, Items)
        prompts, intact = zip(*map(split_reply, context.windows.contents), strict=True)
        starts = [Start(x, cutter.writer.limit_after(x, context.origin.options["new_tokens"])) for x in prompts]
    else:
        length = min(PROMPT_TOKENS, windows.shape[1] // 2)
        rows = windows[np.unique(np.linspace(0, len(windows) - 1, PROMPTS).astype(np.int64)), :length]
        starts = [Start(tuple(x), min(NEW_TOKENS, windows.shape[1] - length)) for x in rows.tolist()]
        intact = tuple(write(profiler, starts, ends, "Writing"))

    def forward(block: nn.Module, usual: Callable[..., Any], repair: Repair, *args: Any, **kwargs: Any) -> Any:
        with repaired(block, repair, measurer.files.stored_dtype):  # only now has a streamed block its weights
            return usual(*args, **kwargs)

    hosts = {model.blocks[x]: repair for x, repair in (repairs.by_block(dropped) if repairs else {}).items()}
    with replaced_forwards({block: partial(forward, block, block.forward, x) for block, x in hosts.items()}):
        skipping = [replace(start, skipped=frozenset(map(Call, dropped))) for start in starts]
        pruned = write(profiler, skipping, ends, "Writing with the pruned model")
    measurer.require_same_files()
    shown = list(zip((start.ids for start in starts), intact, pruned, strict=True))[:PROMPTS]
    continuations = [
        dict(zip(("prompt", "intact", "pruned"), map(tokenizer.loaded.decode, x), strict=True)) for x in shown
    ]
    judges: dict[str, Any] = {"stops": partial(stops, ends=ends), "loops": loops}
    writing = {name: [list(map(judge, x)) for x in (intact, pruned)] for name, judge in judges.items()}
    return replace(preview, continuations=continuations, writing=writing if subject.weighs_ends else None)


def replies_of(subject: Subject) -> Context:
    """Give the intact model's greedy replies to the prompts that played no part in the choice."""
    return next(context for context in subject.report if context.windows.kind == "answers")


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
