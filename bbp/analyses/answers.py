"""A trajectory's questions with their answers, for the report and the terminal alike."""

import re
import textwrap
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice

from bbp.analyses.declaration import Analysis
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import counted, listed
from bbp.analyses.tables.formats import Table, text_table
from bbp.analyses.verdicts import COLLAPSED, asked
from bbp.core.estimates import FEW_WINDOWS, LEFT_OUT, VERDICTS
from bbp.core.groups import grouped
from bbp.core.metrics import DEFINITIONS

MOST_LINES = 12  # of the table under an answer
MOST_OMISSIONS = 6


@dataclass(frozen=True)
class Answer:
    """The answer to one question."""

    analysis: Analysis
    text: str
    domains: Sequence[str] = ()  # that it is about; none stands for all
    table: Table | None = None  # the figures for each run and text

    @property
    def lead(self) -> str:
        """Its first sentence."""
        return re.split(r"(?<=\.)\s", self.text)[0]


def answers(evidence: Evidence) -> Iterator[Answer]:
    """Put the trajectory's verdicts and main numbers into words, in reading order."""
    for analysis, own in asked(evidence):
        own = replace(own, findings=evidence.rows(VERDICTS))
        verdict = next(iter(own.found(f"{analysis.name}_verdict")), None)
        domains = [x.domain for x in own.series] if evidence.tasks and analysis.compute else []
        if verdict and verdict.part is None:
            yield Answer(analysis, f"The data cannot say, because {verdict.note}.", domains)
        elif verdict.part != COLLAPSED if verdict else not analysis.judge:
            own = replace(own, verdict=(verdict and verdict.part) or "")
            if text := analysis.answer(own):
                yield Answer(analysis, text, domains, _short(analysis.table(own), analysis))


def _short(table: Table | None, analysis: Analysis) -> Table | None:
    if not table or len(table.rows) <= MOST_LINES:
        return table
    more = f"These are {MOST_LINES} of {len(table.rows):,} lines. bbp stats {analysis.name} gives all."
    return replace(table, rows=table.rows[:MOST_LINES], footnotes=[*table.footnotes, more])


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
    yield from islice(_omissions(evidence, names), MOST_OMISSIONS)


def _omissions(evidence: Evidence, analyses: Sequence[str]) -> Iterator[str]:
    """Say what these analyses have left out, with a sentence for each reason."""
    rows = (
        (x, name) for name in analyses for x in evidence.find(name, LEFT_OUT) if x.metric in (None, evidence.metric)
    )
    by_note = grouped((row.note or "", (name, row.domain)) for row, name in rows)
    for note, places in by_note.items():
        if note.partition(": ")[2] in by_note:  # the analyses that span runs or texts repeat it behind a name
            continue
        names, domains = (list(dict.fromkeys(filter(None, x))) for x in zip(*places, strict=True))
        which = f" of the {'analysis' if len(names) == 1 else 'analyses'} {listed(f'“{x}”' for x in names)}"
        where = f" on {listed(domains)}" if 0 < len(domains) < len({x.domain for x in evidence.series}) else ""
        yield f"Left out{which if len(names) <= 2 else ''}{where}: {note}."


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
        for answer in shown:
            yield wrapped(f"- {answer.analysis.question} {answer.text}")
            if table := answer.table:
                title, *notes = (textwrap.fill(x, width - 4) for x in (table.title, *table.footnotes))
                body = textwrap.indent(text_table(table.header, table.rows, left=table.left), "  ")
                yield textwrap.indent("\n".join(filter(None, [title, body, *notes])), "    ")
        yield from (wrapped(f"Note: {caveat}") for caveat in caveats(evidence, shown))
    more = "--trajectory NAME gives more answers" if is_brief else "ANALYSIS or --details gives the tables"
    compares = ", bbp diff A B compares two trajectories" * is_brief
    yield wrapped(f"bbp stats {more}{compares}, and bbp report adds figures and explanations.")
