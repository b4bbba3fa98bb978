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
from bbp.analyses.inputs import Group, TrajectoryReader, series_group
from bbp.analyses.phrases import (
    Quantity,
    among,
    capitalized,
    defined,
    estimates,
    listed,
    named_blocks,
    varying,
)
from bbp.analyses.troubles import stretches
from bbp.core.estimates import Estimate, Options, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import make_row

IDLE_BELOW = 0.05
NOTHING = 0.001  # of the largest update
NO_COMPARISON = "no other block has an update to compare with"


def relative_updates(r_nat: ArrayLike) -> Floats:
    """Divide each of the update sizes [block] by the upper quartile of the other blocks'.

    Unlike the median, that quartile still stands for a working block when many have stopped. Those that add next to
    nothing play no part in it. It is undefined where no other block adds anything, as after a zero initialization.
    """
    sizes = np.asarray(r_nat, np.float64)
    is_working = sizes > NOTHING * sizes.max(initial=0)
    others = (sizes[is_working & (np.arange(len(sizes)) != block)] for block in range(len(sizes)))
    return divide(sizes, np.array([np.quantile(x, 0.75) if x.size else 0 for x in others]))


def idle_blocks(r_nat: ArrayLike) -> NDArray[np.bool_]:
    """Mark the idle blocks, given one checkpoint's update sizes [block]."""
    return np.asarray(relative_updates(r_nat) < IDLE_BELOW)


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    if reader.profiles and reader.intervention.name != BYPASS.name:
        raise Unsupported("it is about whole blocks, so leave out --intervention")
    for stored in reader.profiles:
        sizes = stored.with_ends("r_nat", reader.trajectory.blocks)
        yield replace(series_group(stored, "r_nat"), data=[sizes] if sizes else [])


def idle(r_nat: ProfileSeries, _options: Options) -> Iterator[Estimate]:
    """Find the idle blocks. One is idle since the start of the unbroken stretch that reaches the last checkpoint."""
    relative = np.array([relative_updates(profile) for profile in r_nat.profiles])  # [checkpoint, block]
    relative[~r_nat.profiles.any(1) & r_nat.profiles.cumsum(0).any(1)] = 0  # all have stopped, unlike at a zero start
    is_idle = relative < IDLE_BELOW
    last = r_nat.checkpoints[-1]
    count = np.count_nonzero(is_idle[-1]) if np.isfinite(relative[-1]).any() else None
    rule = f"idle means an update below {IDLE_BELOW:.0%} of the upper quartile of the other blocks' (bbp's definition)"
    yield make_row("idle_blocks", count, NO_COMPARISON, checkpoint=last.name, method=rule)
    for block, history, is_dead in zip(r_nat.blocks, is_idle.T, relative.T < NOTHING, strict=True):
        for stretch in stretches(history):
            since = r_nat.checkpoints[stretch.start]
            if stretch.stop == len(history):
                yield make_row("idle_since", since.step, block=block, checkpoint=since.name)
            elif stretch.start and is_dead[stretch].any():
                yield make_row("passing_idle", since.step, block=block, checkpoint=since.name)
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
        leap = " That may only be because the residual stream has leapt, beside which any later update is small."
        has_leapt = bool(evidence.find("health", "residual_leap"))
        return f"Yes. {capitalized(listed(_idle_blocks(evidence)))}.{leap * has_leapt}"
    blocks = [row.block or 0 for row in evidence.find("idle", "relative_update")]
    return (
        f"No. Every block from {min(blocks)} to {max(blocks)} still adds to the residual stream at the last checkpoint."
    )


def _idle_blocks(evidence: Evidence) -> Iterator[str]:
    """Say since when each block has been idle. Where the texts differ on that, the latest checkpoint holds."""
    counts = defined(evidence.find("idle", "idle_blocks"))
    findings = []
    for (run, block), by_text in grouped(((x.run, x.block), x) for x in evidence.find("idle", "idle_since")).items():
        latest = max(by_text, key=lambda row: row.estimate or 0)
        of_run = f" of run {run}" if "run" in varying(counts) else ""
        where = among(len(by_text), select(counts, "idle_blocks", run=run))
        findings.append(((of_run, f"{latest.checkpoint}{where}"), block))
    for (of_run, when), blocks in grouped(findings).items():
        yield f"{named_blocks(blocks, 8)}{of_run} {'has' if len(blocks) == 1 else 'have'} been idle since {when}"


FLOOR = 1e-4  # a logarithmic axis has no zero


def draw_idle(data: FigureData, page: Page) -> None:
    """Draw each block's update against the other blocks', with a line for each checkpoint."""
    rows = data.require("relative_update")
    sizes = column(rows, "low" if data.mean_of else "estimate")  # a mean would hide a block that is idle in one run
    shown = [replace(x, estimate=size, low=None, high=None) for x, size in zip(rows, sizes.clip(FLOOR), strict=True)]
    panel = checkpoint_lines(replace(data, combined_by="smallest"), page, shown, scale="size")
    panel.axes.axhline(IDLE_BELOW, color=GREY, linestyle="--", linewidth=0.9, label="idle below this")
    panel.measure("y", RELATIVE)
    panel.allow_logarithmic()
    if (sizes < FLOOR).any():
        panel.remarks.append(f"Sizes below {FLOOR:.2%} are drawn at that level.")


ANALYSIS = Analysis(
    name="idle",
    question="Is any block idle?",
    version=5,
    takes=Input.OWN_METRICS,
    read=read,
    options=(),
    compute=idle,
    labels={
        "idle_blocks": Label("Idle blocks"),
        "idle_since": Label("Idle since step"),
        "passing_idle": Label("Added nothing for a time from step"),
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
