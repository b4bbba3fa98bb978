"""How sure are the profiles, given that they rest on a sample of windows?

The window bootstrap is that of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import (
    QUANTITIES,
    among,
    amount,
    capitalized,
    checkpoint_labels,
    estimates,
    highest,
    mean_amount,
    means_by,
    named_blocks,
    on_average,
    written,
)
from bbp.analyses.questions.persistence import CHANGE_AND_ORDER_LABELS
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.results import format_value, table_by_place
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.interventions import BYPASS
from bbp.core.profiles import ProfileSeries
from bbp.stats.ranks import correlate, unit_ranks, why_unranked
from bbp.stats.resampling import WindowBootstrap, make_row


def bootstrap(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Give each block's response, its change and the statistics of the order, with intervals over windows."""
    draws = WindowBootstrap(series, options)
    count = len(series.checkpoints)
    last_ranks = unit_ranks(draws.sums(series, -1).means)
    responses = []
    to_last = []
    adjacent = []
    previous = None
    for index, checkpoint in enumerate(series.checkpoints):  # one at a time, since all their draws could be gigabytes
        means = draws.sums(series, index).means
        ranks = unit_ranks(means)
        responses += draws.block_rows("response", series.blocks, means, is_mean=True, checkpoint=checkpoint.name)
        to_last.append(correlate(ranks, last_ranks))
        if previous is not None:
            adjacent.append(correlate(previous, ranks))
        previous = ranks

    delta = series.if_several(draws.sums(series, -1).minus(draws.sums(series, 0)))
    endpoint_rho = series.if_several(to_last[0])
    adjacent_rho = np.mean(adjacent, axis=0) if adjacent else endpoint_rho
    at_ends = series.why_undefined(why_unranked(series, (0, -1)))
    anywhere = series.why_undefined(why_unranked(series, range(count)))
    yield draws.row("endpoint_change", delta.mean(-1), at_ends, is_mean=True)
    yield draws.row("adjacent_rho", adjacent_rho, anywhere, is_mean=False)
    yield draws.row("endpoint_rho", endpoint_rho, at_ends, is_mean=False)
    if count == 2:
        yield make_row("rho_gap", None, "with two checkpoints, the adjacent pair is the endpoints")
    else:
        yield draws.row("rho_gap", adjacent_rho - endpoint_rho, anywhere, is_mean=False)
    yield from draws.block_rows("change", series.blocks, delta, at_ends, is_mean=True)
    yield from responses
    for index, checkpoint in enumerate(series.checkpoints[:-1]):
        why = why_unranked(series, (index, -1))
        yield draws.row("rho_to_last", to_last[index], why, is_mean=False, checkpoint=checkpoint.name)


MOST_NAMED = 3  # blocks that can share the first place


def _last_profiles(evidence: Evidence) -> list[Rows]:
    return [rows[-len(series.blocks) :] for series, rows in evidence.by_series("bootstrap", "response") if rows]


def _ranked(evidence: Evidence) -> list[Rows]:
    """Give the last profile of each run and text, unless all its blocks have the same response."""
    return [rows for rows in _last_profiles(evidence) if len(set(estimates(rows))) > 1]


def _top(profile: Rows) -> Estimate:
    return max(profile, key=lambda row: row.estimate or 0)


def leading_blocks(evidence: Evidence) -> Iterator[Estimate]:
    """Count how often each block leads. In a sole profile, all lead that cannot be told from the highest."""
    ranked = _ranked(evidence)
    leaders = list(map(_top, ranked))
    if len(ranked) == 1:
        [top] = leaders
        leaders = [x for x in ranked[0] if x.estimate == top.estimate or _overlaps(x, top)]
    for block, count in Counter(row.block for row in leaders).most_common():
        yield make_row("leading_block", count, block=block)


def _overlaps(row: Estimate, top: Estimate) -> bool:
    return top.low is not None and (row.high is None or row.high >= top.low)


def judge(evidence: Evidence) -> str:
    if not (ranked := _ranked(evidence)):
        return "all_equal"
    leads = estimates(evidence.findings)
    are_few = len(leads) <= min(MOST_NAMED, len(ranked[0]) / 2)
    if len(ranked) == 1:
        return "untested" if _top(ranked[0]).low is None else "stand_out" if are_few else "too_close"
    if are_few and min(leads) > 1:
        return "stand_out"
    return "usually_one" if 2 * max(leads) > len(ranked) else "varies"


def answer(evidence: Evidence) -> str:
    last = [rows[0] for rows in _last_profiles(evidence)]
    when = f"at {last[0].checkpoint}" if len({x.checkpoint for x in last}) == 1 else "at each run's last checkpoint"
    if evidence.verdict == "all_equal":
        size = f"{mean_amount(last, evidence.quantity)}{on_average(last)}"
        return f"No block differs from another {when}: the {evidence.quantity.name} is {size}."
    tops = list(map(_top, _ranked(evidence)))
    means = means_by("block", [row for rows in _ranked(evidence) for row in rows])
    leader, *rivals = leaders = evidence.found("leading_block")
    named = named_blocks(row.block for row in leaders)
    verdicts = {
        "stand_out": f"{capitalized(named)} {'matter' if rivals else 'matters'} most.",
        "untested": f"The response is highest at {named}.",
        "too_close": f"No block clearly matters most: block {tops[0].block} leads,"
        f" but {'another is' if len(rivals) == 1 else f'{len(rivals)} others are'} too close to call.",
        "usually_one": f"Block {leader.block} matters most{among(round(leader.estimate or 0), tops)}.",
        "varies": f"No one block always matters most; on average, block {highest(means)} does.",
    }
    ends = " This leaves out the first and last blocks, which are measured too: --ends adds them."
    size = f" {_size(evidence, tops[0])}" if len(tops) == 1 else ""
    return f"{verdicts[evidence.verdict]}{size}{ends if evidence.has_unused_ends else ''}"


def _size(evidence: Evidence, top: Estimate) -> str:
    quantity = evidence.quantity
    when = f" at {top.checkpoint}" if top.checkpoint != evidence.trajectory else ""
    if evidence.metric != "disagreement":
        return f"The {quantity.name} of block {top.block} is {amount(top, quantity)}{when}."
    intervention = replace(evidence.intervention, ends=False)
    cause = f"Skipping block {top.block}" if intervention == BYPASS else f"At block {top.block}, “{intervention}”"
    return f"{cause} changes {written(top.estimate or 0, quantity)} of the model's predictions{when}."


def table(evidence: Evidence) -> Table | None:
    return table_by_place(
        f"The highest block at the last checkpoint, and its {evidence.quantity.name}",
        list(map(_top, _ranked(evidence))),
        lambda row: f"block {row.block}, {format_value(row.estimate or 0, Unit.METRIC, row.metric)}",
    )


def draw_profiles(data: FigureData, page: Page) -> None:
    """Draw each checkpoint's response against depth."""
    panel = checkpoint_lines(data, page, data.require("response"), scale="response")
    panel.from_zero(QUANTITIES[data.metric])
    panel.allow_logarithmic(from_zero=True)


def draw_field(data: FigureData, page: Page) -> None:
    """Draw the response as a map of checkpoints and blocks."""
    series = data.series
    panel = page.panel(data, scale="field")
    every = np.concatenate([x.profiles.ravel() for x in data.all_series])
    panel.heat(
        series.blocks, series.profiles, QUANTITIES[data.metric], (min(0, every.min()), every.max()), numbered=False
    )
    panel.allow_logarithmic(from_zero=True)
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.axes.set_xlim(series.blocks[0] - 0.5, series.blocks[-1] + 0.5)
    panel.categories("y", *checkpoint_labels(series.checkpoints), ordered=True)


ANALYSIS = Analysis(
    name="bootstrap",
    question="Which blocks matter most?",
    version=4,
    compute=bootstrap,
    labels={
        **CHANGE_AND_ORDER_LABELS,
        "rho_gap": Label("Neighbours' correlation minus the first and last's", Unit.CORRELATION),
        "change": Label("Change, first checkpoint to last", Unit.CHANGE, is_detail=True),
        "response": Label("Response", Unit.METRIC, is_detail=True),
        "rho_to_last": Label("Rank correlation with the last checkpoint", Unit.CORRELATION, is_detail=True),
        "leading_block": Label("Profiles in which the block leads"),
    },
    find=leading_blocks,
    judge=judge,
    answer=answer,
    table=table,
    figures=(
        Plot(
            "profiles",
            draw_profiles,
            "Each block's response",
            "Blocks run from the input on the left to the output on the right, and each line is one checkpoint."
            " The higher a point, the more the predictions depend on that block.",
        ),
        Plot(
            "field",
            draw_field,
            "Response by checkpoint and block",
            "Each row is a checkpoint and each column a block. Brighter cells have a higher response.",
            caption="A row is a checkpoint, however far apart they lie. A trajectory has one colour scale.",
        ),
    ),
    method="The text is cut into windows, and a response is a mean over every position in them. A run's 95% intervals"
    " come from drawing its windows again with replacement, so they say nothing about other texts or other seeds."
    " With several runs or texts, the blocks that “matter most” are those that rank first in them, so another block's"
    " mean may be as high. The highest-ranked block is picked anew for each run and text.",
    main_place=3,
    needs_two_checkpoints=False,
    shows_profiles=True,
    summarised=("rho_gap",),
)
