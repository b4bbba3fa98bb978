"""Is a block idle, and since when? The definition is bbp's own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import GREY
from bbp.analyses.inputs import Group, TrajectoryReader, each_series
from bbp.analyses.phrases import (
    Quantity,
    among,
    capitalized,
    defined,
    estimates,
    listed,
    varying,
)
from bbp.core.estimates import Estimate, Options, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import make_row

IDLE_BELOW = 0.05
NO_COMPARISON = "no other block has an update to compare with"


def relative_updates(r_nat: ArrayLike) -> Floats:
    """Divide each of the update sizes [block] by the upper quartile of the other blocks'.

    Unlike the median, that quartile still stands for a working block when most blocks have stopped.
    Undefined with one block, and where the others add nothing either, as after a zero initialization.
    """
    sizes = np.asarray(r_nat, np.float64)
    count = len(sizes)
    if count < 2:
        return np.full(count, np.nan)
    others = np.broadcast_to(sizes, (count, count))[~np.eye(count, dtype=bool)].reshape(count, -1)
    return divide(sizes, np.quantile(others, 0.75, axis=1))


def idle_blocks(r_nat: ArrayLike) -> NDArray[np.bool_]:
    """Mark the idle blocks, given one checkpoint's update sizes [block]."""
    return np.asarray(relative_updates(r_nat) < IDLE_BELOW)


def read(reader: TrajectoryReader, _metric: str, options: Options) -> list[Group]:
    if reader.profiles and reader.intervention.name != BYPASS.name:
        raise Unsupported("it is about whole blocks, so leave out --intervention")
    return each_series(reader, "r_nat", options)


def idle(r_nat: ProfileSeries, _options: Options) -> Iterator[Estimate]:
    """Find the idle blocks. One is idle since the start of the unbroken stretch that reaches the last checkpoint."""
    relative = np.array([relative_updates(profile) for profile in r_nat.profiles])  # [checkpoint, block]
    is_idle = relative < IDLE_BELOW
    last = r_nat.checkpoints[-1]
    count = np.count_nonzero(is_idle[-1]) if np.isfinite(relative[-1]).any() else None
    rule = f"idle means an update below {IDLE_BELOW:.0%} of the upper quartile of the other blocks' (bbp's definition)"
    yield make_row("idle_blocks", count, NO_COMPARISON, checkpoint=last.name, method=rule)
    for block, history in zip(r_nat.blocks, is_idle.T, strict=True):
        if history[-1]:
            since = r_nat.checkpoints[max(np.flatnonzero(~history), default=-1) + 1]
            yield make_row("idle_since", since.step, block=block, checkpoint=since.name)
        if history.any():
            yield make_row("idle_checkpoints", np.count_nonzero(history), block=block)
    for (index, place), value in np.ndenumerate(relative):
        where = {"block": r_nat.blocks[place], "checkpoint": r_nat.checkpoints[index].name}
        yield make_row("relative_update", value, NO_COMPARISON, **where)


RELATIVE = Quantity("update size", "% of a busy block's", 100)


def judge(evidence: Evidence) -> str | None:
    if not (counts := estimates(evidence.find("idle", "idle_blocks"))):
        return None
    return "yes" if any(counts) else "no"


def answer(evidence: Evidence) -> str:
    if evidence.verdict == "yes":
        return f"Yes. {capitalized(listed(_idle_blocks(evidence)))}."
    blocks = evidence.series[0].blocks
    return f"No. Every block from {blocks[0]} to {blocks[-1]} still adds to the residual stream at the last checkpoint."


def _idle_blocks(evidence: Evidence) -> Iterator[str]:
    """Say since when each block has been idle. Where the texts differ on that, the latest checkpoint holds."""
    counts = defined(evidence.find("idle", "idle_blocks"))
    for (run, block), by_text in grouped(((x.run, x.block), x) for x in evidence.find("idle", "idle_since")).items():
        latest = max(by_text, key=lambda row: row.estimate or 0)
        of_run = f" of run {run}" if "run" in varying(counts) else ""
        where = among(len(by_text), select(counts, "idle_blocks", run=run))
        yield f"block {block}{of_run} has been idle since {latest.checkpoint}{where}"


FLOOR = 1e-4  # a logarithmic axis has no zero


def draw_idle(data: FigureData, page: Page) -> None:
    """Draw each block's update against the other blocks', with a line for each checkpoint."""
    rows = data.require("relative_update")
    sizes = column(rows, "low" if data.mean_of else "estimate")  # a mean would hide a block that is idle in one run
    shown = [replace(x, estimate=size, low=None, high=None) for x, size in zip(rows, sizes.clip(FLOOR), strict=True)]
    panel = checkpoint_lines(replace(data, combined_by="smallest"), page, shown, scale="size")
    panel.axes.axhline(IDLE_BELOW, color=GREY, linestyle="--", linewidth=0.9, label="idle below this")
    panel.measure("y", RELATIVE)
    panel.logarithmic(RELATIVE.factor)
    if (sizes < FLOOR).any():
        panel.remarks.append(f"Sizes below {FLOOR:.2%} are drawn at that level.")


ANALYSIS = Analysis(
    name="idle",
    question="Is any block idle?",
    version=3,
    takes=Input.OWN_METRICS,
    read=read,
    options=(),
    compute=idle,
    labels={
        "idle_blocks": Label("Idle blocks"),
        "idle_since": Label("Idle since step"),
        "idle_checkpoints": Label("Checkpoints at which it is idle"),
        "relative_update": Label("Update size against the other blocks'", Unit.SHARE, is_detail=True),
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "idle",
            draw_idle,
            "Each block's update against the other blocks'",
            "A block's update is what it adds to the residual stream. Its size is shown as a share of a busy block's"
            " at the same checkpoint, meaning the upper quartile of the other blocks' sizes. Each line is one"
            " checkpoint, and a block below the dashed line is idle.",
            caption="The size is r_nat over the upper quartile of the other blocks' at the same checkpoint.",
        ),
    ),
    method="A block's update is what it adds to the residual stream. The block is idle if the relative size of that"
    f" (r_nat) is below {IDLE_BELOW:.0%} of a busy block's, meaning the upper quartile of the other blocks' at the same"
    " checkpoint. This definition is bbp's own, not the paper's.",
    is_in_terminal=False,  # the answer on health has the idle blocks
    needs_two_checkpoints=False,
)
