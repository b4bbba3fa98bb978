"""Gathering what the report shows: the work behind `bbp report`. Never imports torch."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import pairwise
from typing import Any

from PIL import Image

from bbp import __version__
from bbp.analyses.answers import DOES_NOT_APPLY, Answer, answers, scope, what_was_measured
from bbp.analyses.declaration import Analysis, Plot
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.choosing import FigureMaker
from bbp.analyses.figures.data import FigureData, typical
from bbp.analyses.figures.page import Layout, Page, pages
from bbp.analyses.html import render_html
from bbp.analyses.phrases import capitalized, counted, listed
from bbp.analyses.questions import COMPUTED, IN_READING_ORDER
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.analyses.series import alike, evenly_spaced, mean_series, place_of
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.profiles import by_checkpoint
from bbp.analyses.tables.results import format_number, result_table
from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import ProfileSeries
from bbp.store import status
from bbp.store.database import Database

ONE_COLUMN = Layout(is_bare=True, width=3.6)  # its text is still legible at the width of a phone
GRID = Layout(is_bare=True)
MOST_COLUMNS = 10
Records = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Picture:
    """A figure as the report shows it."""

    pngs: list[str]  # its panels in base64, which flow to the page's width
    inches: float  # the width of each
    description: str  # for a reader who cannot see it
    legend: list[str]  # what its bands and bars mean
    remarks: list[str]


@dataclass(frozen=True)
class Finding:
    """One trajectory's answer to one question, with the figures and tables that support it."""

    answer: Answer
    tables: Sequence[Table]
    picture: Picture | None = None  # with several runs and texts, of their mean where that makes sense
    each_run: Picture | None = None


@dataclass(frozen=True)
class Chapter:
    """All that the report says about one trajectory under one intervention, or about all trajectories together."""

    name: str
    findings: Mapping[str, Finding]  # by analysis
    scope: str = ""  # its runs, texts and checkpoints; empty for all trajectories together
    note: str | None = None
    unanswered: Sequence[str] = ()  # questions, with the reasons


def report(db: Database, selections: Sequence[Selection], source: str) -> tuple[str, list[str]]:
    """Return the report's HTML, and the warnings at its top. `source` is the database's name, for the title."""
    chapters = []
    introduction = []
    for selection in selections:
        runner = AnalysisRunner(db, selection)
        evidence = [runner.evidence(name) for name in runner.readers]
        answered = [chapter for x in evidence if (chapter := _chapter(runner, x)).findings]
        if not answered:
            raise BbpError(
                f"Nothing to report: no profile is complete for {runner.intervention} in {runner.metric}."
                " See bbp status for what is measured."
            )
        introduction.append(what_was_measured(evidence[0]))
        chapters += answered + ([_summary(runner)] if sum(x.spans_training for x in evidence) > 1 else [])
    trajectory = selections[0].trajectory
    provenance = {title: _of_trajectory(records, trajectory) for title, records in status.provenance(db).items()}
    warnings = list(_warnings(db, trajectory, provenance["Checks"]))
    html = render_html(
        "report.html.jinja",
        source=source,
        introduction=introduction,
        warnings=warnings,
        chapters=chapters,
        sections=[section for x in IN_READING_ORDER if (section := _section(x, chapters))["findings"]],
        provenance=[_records_table(title, records) for title, records in provenance.items() if records],
        version=__version__,
        listed=listed,
    )
    return html, warnings


def _section(analysis: Analysis, chapters: Sequence[Chapter]) -> dict[str, Any]:
    """Gather one question's findings by chapter, and name the chapters to which each caveat and remark applies."""
    findings = {x.name: x.findings[analysis.name] for x in chapters if analysis.name in x.findings}
    pictures = {name: finding.picture for name, finding in findings.items() if finding.picture}
    return {
        "analysis": analysis,
        "findings": findings,
        "caveats": grouped((text, name) for name, x in findings.items() for text in x.answer.caveats),
        "remarks": grouped((text, name) for name, x in pictures.items() for text in dict.fromkeys(x.remarks)),
    }


def _named(name: str, runner: AnalysisRunner) -> str:
    return name if runner.intervention == BYPASS else f"{name} ({runner.intervention})"


def _chapter(runner: AnalysisRunner, evidence: Evidence) -> Chapter:
    findings = {answer.analysis.name: _finding(runner, evidence.trajectory, answer) for answer in answers(evidence)}
    unanswered = []
    for analysis in COMPUTED.values() if evidence.series else ():
        if analysis.name in findings or analysis.spans_trajectories:
            continue
        if analysis.needs_two_checkpoints and not evidence.spans_training:
            reason = "it needs two checkpoints"
        elif (result := runner.result(analysis.name, evidence.trajectory)).is_supported:
            reason = listed((row.note for row in result.rows if row.estimate is None), 2) or "there are too few blocks"
        else:
            reason = result.reason
        unanswered.append(f"{analysis.question} Not answered: {reason}.")
    return Chapter(
        _named(evidence.trajectory, runner), findings, capitalized(scope(evidence)), evidence.note, unanswered
    )


def _finding(runner: AnalysisRunner, trajectory: str, answer: Answer) -> Finding:
    analysis = answer.analysis
    result = runner.result(analysis.name, trajectory)
    tables = [result_table(analysis, result.in_metric(runner.selection.metric).rows)] if result.is_supported else []
    if analysis.shows_profiles:
        evidence = runner.evidence(trajectory)
        profiles = [_profile_table(group, evidence) for group in alike(evidence.series)]
        tables = profiles + tables if evidence.spans_training else profiles
    if not analysis.figures or answer.verdict == DOES_NOT_APPLY:
        return Finding(answer, tables)
    plot = analysis.figures[0]
    combinations = FigureMaker(runner, domains=answer.domains).combinations(plot.name, trajectory, {}, runner.metric)
    description = f"{plot.title}, for {trajectory}. {answer.verdict}"
    if len(combinations) < 2:
        return Finding(answer, tables, _picture(plot, combinations, description, ONE_COLUMN))
    shown = [typical(combinations, plot.by)] if plot.has_typical else combinations
    picture = _picture(plot, shown, description, ONE_COLUMN)
    if picture and len(shown) == 1 and not shown[0].mean_of:
        picture.legend.insert(0, f"Shown is {shown[0].title}; the others have other checkpoints.")
    # Panels take most of the report's time and bytes, so only the main questions get one for each run.
    each_run = (
        _picture(plot, combinations, f"{plot.title}, for each run and text.", GRID) if analysis.main_place else None
    )
    return Finding(answer, tables, picture, each_run)


def _profile_table(group: Sequence[ProfileSeries], evidence: Evidence) -> Table:
    note = f"{evidence.quantity.label}, {place_of(group)}. bbp table gives every run, text and checkpoint."
    return replace(by_checkpoint(evenly_spaced(mean_series(group), MOST_COLUMNS), ""), footnotes=[note])


def _picture(plot: Plot, combinations: Sequence[FigureData], description: str, layout: Layout) -> Picture | None:
    page = next(pages(plot, combinations, {}, layout), None)
    if page is None:
        return None
    legend = [*page.captions("means"), *page.captions("legend")]
    remarks = [*page.captions("methods"), *page.remarks()]
    if len(page.panels) + len(page.omissions) < len(combinations):
        remarks.append(f"{len(page.panels)} of {len(combinations)} are shown; bbp figure {plot.name} draws them all.")
    pngs = _pngs(page, 130, []) if layout is GRID else _pngs(page, 220, page.row_ends()[:-1])
    return Picture(list(pngs), page.figure.get_figwidth(), description, legend, remarks)


def _pngs(page: Page, dpi: int, cuts: Sequence[float]) -> Iterator[str]:
    """Cut a page at these inches from its top, into PNGs in base64. With a palette they take a third of the bytes."""
    image = Image.open(BytesIO(page.encode("tiff", dpi))).convert("RGB")  # TIFF wastes no time on compression
    for top, bottom in pairwise([0, *(round(dpi * cut) for cut in cuts), image.height]):
        buffer = BytesIO()
        piece = image.crop((0, top, image.width, bottom))
        piece.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
        yield b64encode(buffer.getvalue()).decode()


def _summary(runner: AnalysisRunner) -> Chapter:
    """Make the chapter about all trajectories together."""
    result = runner.result("summary", None)
    analysis = result.analysis
    sentences = (
        list(analysis.answer(runner.evidence(None))) if result.is_supported else [f"Not answered: {result.reason}."]
    )
    answer = Answer(analysis, " ".join(sentences))
    findings = {analysis.name: Finding(answer, [result_table(analysis, result.rows)])} if sentences else {}
    return Chapter(_named("All trajectories", runner), findings)


def _of_trajectory(records: Records, trajectory: str | None) -> Records:
    return [x for x in records if trajectory in (None, x.get("trajectory", trajectory))]


def _warnings(db: Database, trajectory: str | None, checks: Records) -> Iterator[str]:
    """Say what has failed or is unfinished. A failure's message is left out, since it may name the user's folders."""
    for x in (check for check in checks if check["failed"]):
        yield f"{x['trajectory']}: the {x['job']} check {x['check']} FAILED at {counted(x['failed'], 'checkpoint')}."
    yield from status.warnings(db, trajectory, with_failures=False)
    for x in _of_trajectory(status.failures(db), trajectory):
        yield f"{x['trajectory']}: {x['job']} of {x['checkpoint']} (run {x['run']}) failed. bbp status says why."
    unfinished = [x for x in _of_trajectory(status.progress(db), trajectory) if x["missing"]]
    missing = grouped((x["trajectory"], f"{x['checkpoint']} ({x['intervention']}, run {x['run']})") for x in unfinished)
    for name, places in missing.items():
        yield f"{name}: measurements are missing at {listed(places)}. Run the same command again to finish them."


def _records_table(title: str, records: Records) -> Table:
    def cell(value: object) -> str:
        return "" if value is None else format_number(value) if isinstance(value, float) else str(value)

    header = [name for name in records[0] if any(x[name] is not None for x in records)]
    return Table(header, [[cell(x[name]) for name in header] for x in records], len(header), title=title)
