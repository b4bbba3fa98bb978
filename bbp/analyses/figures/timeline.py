"""A trajectory's course against its real steps: the loss, the responses, the residual and any task's accuracy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.analyses.declaration import Plot
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS, GREY
from bbp.analyses.phrases import QUANTITIES, Quantity, counted, listed
from bbp.analyses.troubles import TROUBLES
from bbp.core.groups import grouped
from bbp.core.profiles import CheckpointStep, Floats, ProfileSeries, Unsupported
from bbp.store import catalog

if TYPE_CHECKING:
    from bbp.analyses.figures.panel import Panel

Positions = Mapping[tuple[int, int], float]  # on the x axis, by stage and step
RED = "#E00000"
MARKS = "XPv^*<oDd>sh"  # one for each sign of trouble


def positions(checkpoints: Sequence[CheckpointStep]) -> Positions:
    """Place checkpoints at their steps. A stage that counts anew follows on, and so does a checkpoint with no step."""
    gaps = [
        b.step - a.step for a, b in pairwise(checkpoints) if a.has_true_step and b.has_true_step and b.step > a.step
    ]
    usual_gap = float(np.median(gaps or [1]))
    placed = {}
    offset = 0.0
    last = -usual_gap
    for checkpoint in checkpoints:
        if checkpoint.has_true_step and offset + checkpoint.step <= last:
            offset = last + (0 if checkpoint.step else usual_gap)
        placed[checkpoint.order] = last = offset + checkpoint.step if checkpoint.has_true_step else last + usual_gap
    return placed


def draw_timeline(data: FigureData, page: Page) -> None:
    """Draw a column of panels for one trajectory, with the signs of trouble and the changes of stage marked."""
    assert data.reader
    trajectory = data.reader.trajectory
    runs = list(dict.fromkeys(row.run for row in data.rows if row.run))
    stored = [x for x in data.reader.intact if x.run in runs]
    texts = [x for x in stored if "accuracy" not in x.by_metric]
    responses = [x for x in data.all_series if x.run in runs and x.domain in {y.domain for y in texts or stored}]
    if all(len(series.checkpoints) < 2 for series in responses):
        raise Unsupported("it needs two checkpoints")
    named = {
        (x.run, x.name): CheckpointStep(x.name, x.stage, x.step)
        for x in catalog.checkpoints(data.reader.db, trajectory)
        if x.run in runs
    }
    shown = [x for series in responses for x in series.checkpoints]
    shown += [named[row.run or "", row.checkpoint or ""] for row in data.find("not_finite")]
    checkpoints = sorted({x.order: x for x in shown}.values(), key=lambda x: x.order)
    if not any(at.has_true_step for at in checkpoints) and np.diff([at.step for at in checkpoints]).min() > 1:
        checkpoints = [replace(at, name=f"step{at.step}") for at in checkpoints]  # an import has stated its steps
    x = positions(checkpoints)

    def panel(scale: str) -> "Panel":
        subtitle = (
            f"{'run' if len(runs) == 1 else 'runs'} {listed(runs)}" if len({x.run for x in data.all_series}) > 1 else ""
        )
        return page.panel(data, "" if data in page.panels else subtitle, scale=scale)

    if losses := [each.by_metric["intact_nll"] for each in texts if "intact_nll" in each.by_metric]:
        _draw_lines(panel("loss"), x, losses, QUANTITIES["intact_nll"]).allow_logarithmic()
    _draw_map(panel("response"), x, responses, QUANTITIES[responses[0].metric], np.mean)
    if sizes := list(filter(None, (each.with_ends("residual_rms", trajectory.blocks) for each in texts or stored))):
        _draw_map(panel("residual"), x, sizes, QUANTITIES["residual_rms"], np.max)
    if accuracies := [each.intact_accuracy for each in stored if "accuracy" in each.by_metric]:
        _draw_lines(panel("accuracy"), x, accuracies, QUANTITIES["accuracy"])
    panels = page.panels[data]
    if len(responses) > 1:
        over = listed(
            counted(n, noun) for n, noun in ((len(runs), "run"), (len(responses) // len(runs), "text")) if n > 1
        )
        panels[0].methods.append(
            f"The maps give the mean response{' and the largest residual' * bool(sizes)} over {over}."
        )
    _draw_steps(panels, checkpoints, x)
    _mark_troubles(panels, data, {key: x[at.order] for key, at in named.items() if at.order in x})


def _draw_lines(panel: "Panel", x: Positions, members: Sequence[ProfileSeries], quantity: Quantity) -> "Panel":
    """Draw a line for each run, in the colour of its text or task."""
    by_domain = grouped((series.domain, series) for series in members)
    keys = []
    for index, runs in enumerate(by_domain.values()):
        for series in runs:
            points = [
                (x[at.order], y)
                for at, y in zip(series.checkpoints, series.profiles[:, 0], strict=True)
                if at.order in x
            ]
            marker = "o" if len(x) <= 25 else ""
            [line] = panel.axes.plot(
                *np.reshape(points, (-1, 2)).T, c=COLOURS[index % len(COLOURS)], lw=0.9, marker=marker, ms=2
            )
        keys.append(line)
    panel.side_legend(keys[: len(COLOURS)], list(by_domain)[: len(COLOURS)])
    panel.measure("y", quantity)
    return panel


def _draw_map(
    panel: "Panel", x: Positions, members: Sequence[ProfileSeries], quantity: Quantity, combine: Callable[..., Any]
) -> None:
    """Draw blocks against steps. Where several runs or texts have a step, `combine` makes one column of them."""
    blocks = max((series.blocks for series in members), key=len)
    cells: Floats = np.full((blocks[-1] - blocks[0] + 1, len(x)), np.nan)
    columns = grouped(
        (at.order, profile)
        for series in members
        for at, profile in zip(series.checkpoints, series.profiles, strict=True)
        if series.blocks == blocks
    )
    for place, order in enumerate(x):
        if order in columns:
            cells[np.subtract(blocks, blocks[0]), place] = combine(columns[order], axis=0)
    panel.depth_map(_edges(x), blocks[0], cells, quantity)
    if not quantity.is_share:
        panel.allow_logarithmic(from_zero=combine is np.mean)


def _edges(x: Positions) -> Floats:
    places = np.array(list(x.values()))
    middles = (places[1:] + places[:-1]) / 2
    return np.array([2 * places[0] - middles[0], *middles, 2 * places[-1] - middles[-1]])


def _draw_steps(panels: Sequence["Panel"], checkpoints: Sequence[CheckpointStep], x: Positions) -> None:
    """Give the panels their common x axis, and mark each change of stage."""
    edges = _edges(x)
    stepless = [at.name for at in checkpoints if not at.has_true_step]
    starts = [
        (edges[i], b) for i, (a, b) in enumerate(pairwise(checkpoints), 1) if a.stage != b.stage and b.has_true_step
    ]
    follows_on = any(x[at.order] != at.step for _, at in starts)
    for panel in panels:
        if len(stepless) == len(checkpoints):
            panel.categories("x", "Checkpoint", stepless, ordered=True)
        else:
            panel.steps("Step, with the stages end to end" if follows_on else "Step", list(x.values()), edges)
            panel.remarks += [f"With no step, {listed(stepless)} is placed beside its neighbour."] * bool(stepless)
        for edge, _ in starts:
            panel.axes.axvline(edge, color="white" if panel.mesh else GREY, linewidth=0.8, linestyle="-.")
    panels[0].axes.plot([], [], color=GREY, linewidth=0.8, linestyle="-.", label="new stage" if starts else "")
    for panel in panels[:-1]:
        panel.axes.set_xlabel("")
        panel.axes.tick_params(labelbottom=False)


def _mark_troubles(panels: Sequence["Panel"], data: FigureData, x: Mapping[tuple[str, str], float]) -> None:
    """Draw a line through the panels at the step of each sign of trouble, with a mark on top and at its block."""
    seen = [
        (name, trouble, mark) for (name, trouble), mark in zip(TROUBLES.items(), MARKS, strict=True) if data.find(name)
    ]
    top = panels[0].axes
    for level, (name, trouble, mark) in enumerate(seen):
        look: dict[str, Any] = {
            "marker": mark,
            "ls": "",
            "ms": 5,
            "mfc": RED if trouble.verdict else GREY,
            "mec": "white",
            "mew": 0.5,
            "scaley": False,
            "zorder": 3,
        }
        found = (((row.run or "", row.checkpoint or ""), row.block) for row in data.find(name))
        for step, block in dict.fromkeys((x[place], block) for place, block in found if place in x):
            top.plot(step, 0.94 - 0.1 * level, transform=top.get_xaxis_transform(), label=trouble.label, **look)
            for panel in panels if trouble.verdict else ():
                panel.axes.axvline(step, color=RED, linewidth=0.6)
                if block is not None and panel.mesh:
                    panel.axes.plot(step, block, **look)


TIMELINE = Plot(
    "timeline",
    draw_timeline,
    "The course of training",
    "All panels share the steps. The lines are the intact model's loss and any task's accuracy, with one for each run."
    " The maps have a row for each block: the first shows its response, and the second the size of the residual stream"
    " after it. A red line is a sign of trouble, and its mark in the maps is at the block concerned.",
    caption="A line is one run. A red line is a sign of trouble, and its mark in the maps is at the block concerned.",
    by=(),
    has_typical=False,
    is_stacked=True,
    shows_responses=True,
)
