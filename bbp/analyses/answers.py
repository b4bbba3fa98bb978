"""A trajectory's questions with their answers, for the report and the terminal alike."""

import textwrap
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace

from bbp.analyses.declaration import Analysis
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import counted, listed
from bbp.analyses.verdicts import COLLAPSED, asked
from bbp.core.estimates import FEW_WINDOWS, LEFT_OUT, VERDICTS
from bbp.core.groups import grouped
from bbp.core.metrics import DEFINITIONS


@dataclass(frozen=True)
class Answer:
    """The answer to one question."""

    analysis: Analysis
    text: str
    domains: Sequence[str] = ()  # that it is about; none stands for all


def answers(evidence: Evidence) -> Iterator[Answer]:
    """Put the trajectory's verdicts and main numbers into words, in reading order."""
    for analysis, own in asked(evidence):
        if text := _in_words(analysis, replace(own, findings=evidence.rows(VERDICTS))):
            yield Answer(analysis, text, [x.domain for x in own.series] if evidence.tasks and analysis.compute else [])


def _in_words(analysis: Analysis, evidence: Evidence) -> str:
    if not (verdicts := evidence.found(f"{analysis.name}_verdict")):
        return "" if analysis.judge else analysis.answer(evidence)
    [verdict] = verdicts
    if verdict.part is None:
        return f"The data cannot say, because {verdict.note}."
    return "" if verdict.part == COLLAPSED else analysis.answer(replace(evidence, verdict=verdict.part))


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


def caveats(evidence: Evidence, answered: Sequence[Answer]) -> Iterator[str]:
    """Say what limits these answers about one trajectory."""
    if evidence.collapsed_runs:
        yield (
            "The questions about blocks do not apply to a collapsed model, so they leave out"
            f" {listed(sorted(f'run {run}' for run in evidence.collapsed_runs))}."
            " To ask about any checkpoints before the collapse, leave out the later ones with --exclude."
        )
    if evidence.series and not evidence.spans_training:
        yield "The questions about training need a second checkpoint. bbp table prints this one's profile."
    untrained = {(row.run, row.checkpoint) for row in evidence.find("health", "at_chance", estimate=1)}
    starts = [x.checkpoints[0].name for x in evidence.series if (x.run, x.checkpoints[0].name) in untrained]
    if starts and evidence.spans_training:
        yield f"Changes are counted from {listed(starts)}, where the model predicts hardly better than chance."
    if reasons := [series.no_windows for series in evidence.series if series.no_windows]:
        which = "Single runs" if len(reasons) == len(evidence.series) else "Some single runs"
        yield f"{which} have no intervals, because {listed(reasons, 2)}, so small differences may be noise."
    rows = [row for answer in answered for row in evidence.rows(answer.analysis.name)]
    if any(row.resampled not in (None, "runs") and (row.resampled_count or 0) < FEW_WINDOWS for row in rows):
        yield f"With fewer than {FEW_WINDOWS} windows or items, only means have intervals, and correlations have none."
    names = [answer.analysis.name for answer in answered]
    omissions = [(row, name) for name in names for row in evidence.find(name, LEFT_OUT)]
    by_note = grouped((row.note or "", name) for row, name in omissions if row.metric in (None, evidence.metric))
    # The analyses that span runs or texts repeat a note behind the run's or text's name.
    distinct = {note: set(names) for note, names in by_note.items() if note.partition(": ")[2] not in by_note}
    places = grouped((f" of the analysis “{min(x)}”" if len(x) == 1 else "", note) for note, x in distinct.items())
    for place, notes in places.items():
        yield f"Left out{place}: {listed(notes, 6)}."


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
        yield ""
        yield wrapped(f"{evidence.title}: {scope(evidence)}.")
        if evidence.note:
            yield wrapped(evidence.note)
        yield from (wrapped(f"- {x.analysis.question} {x.text}") for x in shown)
        yield from (wrapped(f"Note: {caveat}") for caveat in caveats(evidence, shown))
    more = "--trajectory NAME gives more answers" if is_brief else "ANALYSIS or --details gives the tables"
    yield wrapped(f"bbp stats {more}, and bbp report adds figures and explanations.")
