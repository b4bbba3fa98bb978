"""The answers as lines of text: what bare `bbp stats` prints."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bbp.core.interventions import BYPASS
from bbp.report.answers import answers, scope, what_was_measured
from bbp.report.evidence import Evidence
from bbp.report.labels import QUANTITIES, counted
from bbp.report.profile_tables import folded, side_by_side
from bbp.report.table_formats import Table, render

MOST_ROWS, MOST_COLUMNS = 20, 6


def answer_lines(trajectories: Sequence[Evidence], width: int) -> Iterator[str]:
    """Of several trajectories, only the main answers."""

    def wrapped(text: str) -> str:
        return textwrap.fill(text, width, subsequent_indent="    ", break_on_hyphens=False)

    if measured := [evidence for evidence in trajectories if evidence.series]:
        yield textwrap.fill(what_was_measured(measured[0]), width)
    is_brief = len(measured) > 1
    for evidence in trajectories:
        shown = [x for x in answers(evidence) if x.analysis.main_place or not is_brief]
        if not shown:
            continue
        name = (
            evidence.trajectory
            if evidence.intervention == BYPASS
            else f"{evidence.trajectory} ({evidence.intervention})"
        )
        yield ""
        yield wrapped(f"{name}: {scope(evidence)}.")
        if evidence.note:
            yield wrapped(evidence.note)
        if evidence.series and not evidence.spans_training and not is_brief:
            yield from render([sole_profile(evidence)])
        yield from (wrapped(f"- {answer.analysis.question} {answer.verdict}") for answer in shown)
        yield from (wrapped(f"Note: {caveat}") for answer in shown for caveat in answer.caveats)
    more = "--trajectory NAME gives more answers" if is_brief else "ANALYSIS or --details gives the tables"
    yield wrapped(f"bbp stats {more}, and bbp report adds figures and explanations.")


def sole_profile(evidence: Evidence) -> Table:
    """Where no run has a second checkpoint."""
    stretches = -(-len(evidence.series[0].blocks) // MOST_ROWS)
    has_runs, shown = len({x.run for x in evidence.series}) > 1, evidence.series[: max(1, MOST_COLUMNS // stretches)]
    table = side_by_side(
        {f"run {x.run}, {x.domain}" if has_runs else x.domain: x for x in shown},
        f"{QUANTITIES[evidence.metric].label} in {evidence.trajectory}."
        " Questions about training need a second checkpoint.",
    )
    if rest := len(evidence.series) - len(shown):
        table = replace(table, footnotes=[f"bbp table also gives {counted(rest, 'other profile')}."])
    return folded(table, MOST_ROWS)
