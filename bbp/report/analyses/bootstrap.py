"""Each block's response, with intervals."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS
from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, Rows
from bbp.report.labels import capitalized, named_blocks
from bbp.report.phrases import (
    among,
    amount,
    depending,
    estimates,
    means_by_block,
    on_average,
    varying,
    written,
)
from bbp.stats.bootstrap import bootstrap

MOST_NAMED = 3  # blocks that can share the first place


def answer(evidence: Evidence) -> Iterator[str]:
    last = [rows[-len(series.blocks) :] for series, rows in evidence.by_series("bootstrap", "response") if rows]
    if not last:
        return
    names = {rows[0].checkpoint for rows in last}
    when = f"at {names.pop()}" if len(names) == 1 else "at each run's last checkpoint"
    ranked = [rows for rows in last if len(set(estimates(rows))) > 1]
    if not ranked:
        size = amount([rows[0] for rows in last], evidence.quantity)
        yield f"No block differs from another {when}: the {evidence.quantity.name} is {size}."
        return
    tops = [max(rows, key=lambda row: row.estimate or 0) for rows in ranked]
    means = means_by_block([row for rows in ranked for row in rows])
    verdict = _in_one(ranked[0], tops[0]) if len(ranked) == 1 else _in_several(tops, means)
    yield f"{verdict} {_size(evidence, tops, when)}"
    if len({row.block for row in tops}) > 1:
        yield f"The highest-ranked block is picked anew for each {' and '.join(varying(tops))}."
    least = [block for block, mean in means.items() if mean == min(means.values())]
    size = written(means[least[0]], evidence.quantity)
    yield f"The lowest response{on_average(tops)} is {size}, at {named_blocks(least)}."
    if len(ranked) < len(last):
        yield f"No block differs from another{among(len(last) - len(ranked), [rows[0] for rows in last])}."


def _matter_most(blocks: list[int | None]) -> str:
    return f"{capitalized(named_blocks(blocks))} {'matters' if len(blocks) == 1 else 'matter'} most"


def _in_one(rows: Rows, top: Estimate) -> str:
    if top.low is None:
        return f"The response is highest at {named_blocks(x.block for x in rows if x.estimate == top.estimate)}."
    close = [row.block for row in rows if row.high is None or row.high >= top.low]
    if len(close) <= min(MOST_NAMED, len(rows) / 2):
        return f"{_matter_most(close)}."
    rivals = "another is" if len(close) == 2 else f"{len(close) - 1} others are"
    return f"No block clearly matters most: block {top.block} leads, but {rivals} too close to call."


def _in_several(tops: Rows, means: dict[int, float]) -> str:
    wins = Counter(row.block for row in tops)
    if len(wins) <= min(MOST_NAMED, len(means) / 2) and min(wins.values()) > 1:
        return f"{_matter_most(list(wins))}."
    [(leader, count)] = wins.most_common(1)
    if 2 * count > len(tops):
        return f"{_matter_most([leader])}{among(count, tops)}."
    return f"No one block always matters most; on average, block {max(means, key=means.__getitem__)} does."


def _size(evidence: Evidence, tops: Rows, when: str) -> str:
    is_bypass, leader = evidence.intervention.name == BYPASS.name, "the highest-ranked block"
    if "run" in varying(tops):
        leader = "a run's highest-ranked block"
    cause = f"Skipping {leader}" if is_bypass else f"At {leader}, “{evidence.intervention}”"
    quantity = evidence.quantity
    if not quantity.is_share:
        return f"The highest {quantity.name} is {amount(tops, quantity)} {when}{depending(tops, quantity)}."
    rounded = replace(quantity, decimals=0 if min(estimates(tops)) >= 0.1 else 1)
    size = amount([replace(row, low=None, high=None) for row in tops], rounded)  # the figure has the interval
    return f"{cause} changes {size} of the model's predictions {when}{depending(tops, rounded)}."


ANALYSIS = Analysis(
    name="bootstrap",
    question="Which blocks matter most?",
    version=2,
    takes=Input.SERIES,
    compute=bootstrap,
    labels={
        "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
        "adjacent_rho": Label("Rank correlation of neighbouring checkpoints", Unit.CORRELATION),
        "endpoint_rho": Label("Rank correlation of the first and last checkpoints", Unit.CORRELATION),
        "rho_gap": Label("Neighbours' correlation minus the first and last's", Unit.CORRELATION),
        "change": Label("Change, first checkpoint to last", Unit.CHANGE, is_detail=True),
        "response": Label("Response", Unit.METRIC, is_detail=True),
        "rho_to_last": Label("Rank correlation with the last checkpoint", Unit.CORRELATION, is_detail=True),
    },
    answer=answer,
    figures=(
        Plot(
            "profiles",
            "Each block's response",
            "Blocks run from the input on the left to the output on the right, and each line is one checkpoint."
            " The higher a point, the more the predictions depend on that block.",
        ),
        Plot(
            "field",
            "Response by checkpoint and block",
            "Each row is a checkpoint and each column a block. Brighter cells have a higher response.",
        ),
    ),
    method="The text is cut into windows, and a response is a mean over every position in them. A run's 95% intervals"
    " come from drawing its windows again with replacement, so they say nothing about other texts or other seeds."
    " With several runs or texts, the blocks that “matter most” are those that rank first in them, so another block's"
    " mean may be as high.",
    main_place=1,
    needs_two_checkpoints=False,
    shows_profiles=True,
    summarised=("rho_gap",),
)
