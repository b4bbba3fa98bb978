"""A trajectory's questions with their answers, for the report and the terminal alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bbp.core.estimates import FEW_RUNS, LEFT_OUT
from bbp.core.metrics import DEFINITIONS
from bbp.report.analyses import IN_READING_ORDER
from bbp.report.declaration import Analysis
from bbp.report.evidence import Evidence
from bbp.report.labels import counted, listed

FEW_WINDOWS = 10


@dataclass(frozen=True)
class Answer:
    analysis: Analysis
    verdict: str
    details: Sequence[str]
    caveats: Sequence[str]  # those that no earlier answer has given


def answers(evidence: Evidence) -> list[Answer]:
    found, said = [], set[str]()
    for analysis in IN_READING_ORDER:
        if analysis.spans_trajectories or (analysis.needs_two_checkpoints and not evidence.spans_training):
            continue
        if sentences := list(analysis.answer(evidence)):
            found.append(Answer(analysis, sentences[0], sentences[1:], _new_caveats(analysis, evidence, said)))
    return found


def scope(evidence: Evidence) -> str:
    """What there is of this trajectory, to follow its name."""
    if not evidence.series:
        return "no whole profile is stored"
    runs, domains = {x.run for x in evidence.series}, {x.domain for x in evidence.series}
    longest = max((x.checkpoints for x in evidence.series), key=len)
    count = counted(len(longest), "checkpoint")
    if any(len(x.checkpoints) < len(longest) for x in evidence.series):
        count = f"up to {count}"
    ends, blocks = " to ".join(dict.fromkeys((longest[0].name, longest[-1].name))), evidence.series[0].blocks
    return (
        f"{counted(len(runs), 'run')}, {counted(len(domains), 'text')}, {count} ({ends}),"
        f" blocks {blocks[0]} to {blocks[-1]}"
    )


def what_was_measured(evidence: Evidence) -> str:
    """Two sentences, for a reader who knows nothing of bbp."""
    intervention, metric = evidence.intervention, DEFINITIONS[evidence.metric]
    name = f"{intervention.name}, with N = {intervention.span}" if intervention.span else intervention.name
    but = "" if intervention.ends else " but the first and last"
    return (
        f"For each transformer block{but}, bbp {intervention.kind.summary} (“{name}”) and compares the"
        f" next-token predictions with the intact model's."
        f" The block's response is the {metric.label}: {metric.meaning}."
    )


def _new_caveats(analysis: Analysis, evidence: Evidence, said: set[str]) -> list[str]:
    rows = evidence.rows(analysis.name)
    caveats = [x for x in _limits(analysis, evidence) if x not in said]
    left_out = [x.note or "" for x in rows if x.name == LEFT_OUT and x.metric in (None, evidence.metric)]
    unsaid = [note for note in left_out if note not in said]
    said.update(caveats, unsaid)
    return [*caveats, f"Left out: {listed(unsaid, 3)}."] if unsaid else caveats


def _limits(analysis: Analysis, evidence: Evidence) -> Iterator[str]:
    rows = evidence.rows(analysis.name)
    if reasons := [series.no_windows for series in evidence.series if series.no_windows]:
        which = "Single runs" if len(reasons) == len(evidence.series) else "Some single runs"
        yield f"{which} have no intervals, because {listed(reasons, 2)}, so small differences may be noise."
    fewest = min((row.resampled_count or 0 for row in rows if row.resampled == "windows"), default=FEW_WINDOWS)
    if fewest < FEW_WINDOWS:
        yield f"With fewer than {FEW_WINDOWS} windows of text, the intervals are likely too narrow."
    if any(row.rests_on_few_runs for row in rows):
        yield f"With fewer than {FEW_RUNS} runs, intervals over runs are too narrow, so claims on them are tentative."
