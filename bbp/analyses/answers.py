"""A trajectory's questions with their answers, for the report and the terminal alike."""

import textwrap
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace

from bbp.analyses.declaration import Analysis, Input
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import QUANTITIES, counted, listed
from bbp.analyses.tables.formats import Table, render
from bbp.analyses.tables.profiles import folded, side_by_side
from bbp.analyses.verdicts import COLLAPSED, asked
from bbp.core.estimates import FEW_WINDOWS, LEFT_OUT, VERDICTS
from bbp.core.interventions import BYPASS
from bbp.core.metrics import DEFINITIONS

DOES_NOT_APPLY = "This does not apply to a collapsed model."
EARLIER = "To ask about any checkpoints before the collapse, leave out the later ones with --exclude."


@dataclass(frozen=True)
class Answer:
    """The answer to one question: its main sentence, any further ones, and caveats."""

    analysis: Analysis
    verdict: str
    details: Sequence[str] = ()
    caveats: Sequence[str] = ()  # those that no earlier answer has given
    domains: Sequence[str] = ()  # that it is about; none stands for all


def answers(evidence: Evidence) -> list[Answer]:
    """Put the trajectory's verdicts and main numbers into words, in reading order."""
    answered = []
    said: set[str] = set()
    for analysis, own in asked(evidence):
        sentences = _sentences(analysis, replace(own, findings=evidence.rows(VERDICTS)))
        if sentences == [DOES_NOT_APPLY]:
            answered.append(Answer(analysis, DOES_NOT_APPLY, caveats=[] if EARLIER in said else [EARLIER]))
            said.add(EARLIER)
        elif sentences:
            caveats = _new_caveats(analysis, own, evidence.collapsed_runs - {x.run for x in own.series}, said)
            domains = [x.domain for x in own.series] if evidence.tasks and analysis.compute else []
            answered.append(Answer(analysis, sentences[0], sentences[1:], caveats, domains))
    return answered


def _sentences(analysis: Analysis, evidence: Evidence) -> list[str]:
    match evidence.found(f"{analysis.name}_verdict"):
        case [row] if row.part == COLLAPSED:
            return [DOES_NOT_APPLY]
        case [row] if row.part:
            return list(analysis.answer(replace(evidence, verdict=row.part)))
        case [row]:
            return [f"The data cannot say, because {row.note}."]
    return [] if analysis.judge else list(analysis.answer(evidence))


def scope(evidence: Evidence) -> str:
    """Describe the runs, texts, checkpoints and blocks that a trajectory has, in words that follow its name."""
    if not evidence.series:
        return "a pruning" if evidence.find("prune", "kl") else "no whole profile is stored"
    runs = {x.run for x in evidence.series}
    domains = {x.domain for x in evidence.series}
    by_kind: dict[str, Sized] = {"text": domains - evidence.tasks, "task": evidence.tasks}
    kinds = [counted(len(names), noun) for noun, names in by_kind.items() if names]
    longest = max((x.checkpoints for x in evidence.series), key=len)
    count = counted(len(longest), "checkpoint")
    if any(len(x.checkpoints) < len(longest) for x in evidence.series):
        count = f"up to {count}"
    ends = " to ".join(dict.fromkeys((longest[0].name, longest[-1].name)))
    blocks = evidence.series[0].blocks
    which = f"blocks {blocks[0]} to {blocks[-1]}"
    if gaps := set(range(blocks[0], blocks[-1])) - set(blocks):
        which += f" without {listed(sorted(gaps), 99)}, for bbp measures no block that runs only on images"
    return f"{counted(len(runs), 'run')}, {' and '.join(kinds)}, {count} ({ends}), {which}"


def what_was_measured(evidence: Evidence) -> str:
    """Explain the intervention and the metric in two sentences, for a reader who knows nothing of bbp."""
    intervention = evidence.intervention
    metric = DEFINITIONS[evidence.metric]
    answers = ", or the answers to a task," if evidence.tasks else ""
    but = "" if intervention.ends else " but the first and last"
    ranges = " A range of blocks goes by the number of its first." if intervention.span else ""
    return (
        f"For each transformer block{but}, bbp {intervention.summary} (“{replace(intervention, ends=False)}”)"
        f" and compares the next-token predictions{answers} with the intact model's.{ranges}"
        f" The block's response is the {metric.label}: {metric.meaning}."
    )


def _new_caveats(analysis: Analysis, evidence: Evidence, sick: set[str | None], said: set[str]) -> list[str]:
    caveats = [x for x in _limits(analysis, evidence) if x not in said]
    left_out = [x.note or "" for x in evidence.find(analysis.name, LEFT_OUT) if x.metric in (None, evidence.metric)]
    left_out += [f"run {run}, which has collapsed" for run in sorted(map(str, sick))]
    # The analyses that span runs or texts repeat a note behind the run's or text's name.
    unsaid = [note for note in left_out if not {note, note.partition(": ")[2]} & said]
    said.update(caveats, unsaid)
    return [*caveats, f"Left out: {listed(unsaid, 3)}."] if unsaid else caveats


def _limits(analysis: Analysis, evidence: Evidence) -> Iterator[str]:
    if analysis.takes is Input.INTACT:  # which rests on no interval
        return
    untrained = {(row.run, row.checkpoint) for row in evidence.find("health", "at_chance") if row.estimate}
    starts = [x.checkpoints[0].name for x in evidence.series if (x.run, x.checkpoints[0].name) in untrained]
    if starts and analysis.needs_two_checkpoints:
        where = "where the model predicts hardly better than chance"
        yield f"Changes are counted from {listed(starts)}, {where}."
    if reasons := [series.no_windows for series in evidence.series if series.no_windows]:
        which = "Single runs" if len(reasons) == len(evidence.series) else "Some single runs"
        yield f"{which} have no intervals, because {listed(reasons, 2)}, so small differences may be noise."
    rows = evidence.rows(analysis.name)
    if any(row.resampled not in (None, "runs") and (row.resampled_count or 0) < FEW_WINDOWS for row in rows):
        yield f"With fewer than {FEW_WINDOWS} windows or items, only means have intervals, and correlations have none."


MOST_ROWS = 20
MOST_COLUMNS = 6


def answer_lines(trajectories: Sequence[Evidence], width: int) -> Iterator[str]:
    """Write the answers for the terminal. Of several trajectories, only the main answers are given."""

    def wrapped(text: str) -> str:
        lines = text.replace("\n", "\n    ").split("\n")
        return "\n".join(textwrap.fill(x, width, subsequent_indent="    ", break_on_hyphens=False) for x in lines)

    if measured := [evidence for evidence in trajectories if evidence.series]:
        yield textwrap.fill(what_was_measured(measured[0]), width)
    is_brief = len(measured) > 1
    for evidence in trajectories:
        shown = [x for x in answers(evidence) if x.analysis.main_place or (x.analysis.is_in_terminal and not is_brief)]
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
        yield from (wrapped(f"- {x.analysis.question} {x.verdict}") for x in shown if x.verdict != DOES_NOT_APPLY)
        if any(answer.verdict == DOES_NOT_APPLY for answer in shown):
            yield "- The other questions do not apply to a collapsed model."
        yield from (wrapped(f"Note: {caveat}") for answer in shown for caveat in answer.caveats)
    more = "--trajectory NAME gives more answers" if is_brief else "ANALYSIS or --details gives the tables"
    yield wrapped(f"bbp stats {more}, and bbp report adds figures and explanations.")


def sole_profile(evidence: Evidence) -> Table:
    """Make the table that stands in for the questions about training, where no run has a second checkpoint."""
    stretches = -(-len(evidence.series[0].blocks) // MOST_ROWS)
    has_runs = len({x.run for x in evidence.series}) > 1
    shown = evidence.series[: max(1, MOST_COLUMNS // stretches)]
    table = side_by_side(
        {f"run {x.run}, {x.domain}" if has_runs else x.domain: x for x in shown},
        f"{QUANTITIES[evidence.metric].label} in {evidence.trajectory}."
        " Questions about training need a second checkpoint.",
    )
    if rest := len(evidence.series) - len(shown):
        table = replace(table, footnotes=[f"bbp table also gives {counted(rest, 'other profile')}."])
    return folded(table, MOST_ROWS)
