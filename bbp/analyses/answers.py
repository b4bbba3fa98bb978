"""A trajectory's questions with their answers, for the report and the terminal alike."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bbp.analyses.questions import IN_READING_ORDER
from bbp.core.estimates import FEW_RUNS, LEFT_OUT
from bbp.core.interventions import BYPASS
from bbp.core.metrics import DEFINITIONS
from bbp.report.declaration import Analysis
from bbp.report.evidence import Evidence
from bbp.report.phrases import QUANTITIES, counted, listed
from bbp.report.profile_tables import folded, side_by_side
from bbp.report.table_formats import Table, render

FEW_WINDOWS = 10


@dataclass(frozen=True)
class Answer:
    """The answer to one question: its main sentence, any further ones, and caveats."""

    analysis: Analysis
    verdict: str
    details: Sequence[str] = ()
    caveats: Sequence[str] = ()  # those that no earlier answer has given


def answers(evidence: Evidence) -> list[Answer]:
    """Answer every question that the evidence allows, in reading order."""
    answered, said = [], set[str]()
    for analysis in IN_READING_ORDER:
        if analysis.spans_trajectories or (analysis.needs_two_checkpoints and not evidence.spans_training):
            continue
        if sentences := list(analysis.answer(evidence)):
            answered.append(Answer(analysis, sentences[0], sentences[1:], _new_caveats(analysis, evidence, said)))
    return answered


def scope(evidence: Evidence) -> str:
    """Describe the runs, texts, checkpoints and blocks that a trajectory has, in words that follow its name."""
    if not evidence.series:
        return "no whole profile is stored"
    runs, domains = {x.run for x in evidence.series}, {x.domain for x in evidence.series}
    tasks = {row.domain for row in evidence.find("tasks", "intact_accuracy")}
    kinds = [counted(len(names), noun) for names, noun in ((domains - tasks, "text"), (tasks, "task")) if names]
    longest = max((x.checkpoints for x in evidence.series), key=len)
    count = counted(len(longest), "checkpoint")
    if any(len(x.checkpoints) < len(longest) for x in evidence.series):
        count = f"up to {count}"
    ends, blocks = " to ".join(dict.fromkeys((longest[0].name, longest[-1].name))), evidence.series[0].blocks
    return f"{counted(len(runs), 'run')}, {' and '.join(kinds)}, {count} ({ends}), blocks {blocks[0]} to {blocks[-1]}"


def what_was_measured(evidence: Evidence) -> str:
    """Explain the intervention and the metric in two sentences, for a reader who knows nothing of bbp."""
    intervention, metric = evidence.intervention, DEFINITIONS[evidence.metric]
    name = f"{intervention.name}, with N = {intervention.span}" if intervention.span else intervention.name
    answers = ", or the answers to a task," if evidence.find("tasks", "intact_accuracy") else ""
    but = "" if intervention.ends else " but the first and last"
    return (
        f"For each transformer block{but}, bbp {intervention.kind.summary} (“{name}”) and compares the"
        f" next-token predictions{answers} with the intact model's."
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
    fewest = min((row.resampled_count or 0 for row in rows if row.resampled not in (None, "runs")), default=FEW_WINDOWS)
    if fewest < FEW_WINDOWS:
        yield f"With fewer than {FEW_WINDOWS} windows or items, the intervals are likely too narrow."
    if any(row.rests_on_few_runs for row in rows):
        yield f"With fewer than {FEW_RUNS} runs, intervals over runs are too narrow, so claims on them are tentative."


MOST_ROWS, MOST_COLUMNS = 20, 6


def answer_lines(trajectories: Sequence[Evidence], width: int) -> Iterator[str]:
    """Write the answers for the terminal. Of several trajectories, only the main answers are given."""

    def wrapped(text: str) -> str:
        lines = text.replace("\n", "\n    ").split("\n")
        return "\n".join(textwrap.fill(x, width, subsequent_indent="    ", break_on_hyphens=False) for x in lines)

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
    """Make the table that stands in for the questions about training, where no run has a second checkpoint."""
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
