"""Gathering what the report shows: the work behind `bbp report`. Never imports torch."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from bbp import __version__
from bbp.analyses.answers import Answer, answers, caveats, scope, what_was_measured
from bbp.analyses.declaration import Analysis, Plot
from bbp.analyses.diff.choosing import between_recipes
from bbp.analyses.diff.overlay import overlay
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.choosing import FigureMaker
from bbp.analyses.figures.data import FigureData, typical
from bbp.analyses.figures.page import Layout, Page, pages
from bbp.analyses.figures.timeline import TIMELINE
from bbp.analyses.phrases import capitalized, counted, listed
from bbp.analyses.questions import COMPUTED, IN_READING_ORDER
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.analyses.series import alike
from bbp.analyses.tables.choosing import MOST_CHECKPOINTS, by_checkpoint
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.results import format_number, result_table
from bbp.analyses.verdicts import COLLAPSED
from bbp.core.errors import BbpError
from bbp.core.estimates import VERDICTS
from bbp.core.groups import grouped
from bbp.store import status
from bbp.store.database import Database

ONE_COLUMN = Layout(is_bare=True, width=3.6)  # its text is still legible at the width of a phone
GRID = Layout(is_bare=True)
MOST_COMPARISONS = 6
TEMPLATES = Environment(
    loader=PackageLoader("bbp.analyses"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
Records = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Picture:
    """A figure as the report shows it."""

    png: str  # in base64
    inches: float  # its width
    description: str  # for a reader who cannot see it
    notes: list[str]  # what its bands and bars mean, and what it leaves out


Pictures = dict[str, list[Picture]]  # by analysis


@dataclass(frozen=True)
class Finding:
    """One trajectory's answer to one question, with the tables that support it."""

    answer: Answer
    tables: Sequence[Table]


@dataclass(frozen=True)
class Chapter:
    """All that the report says about one trajectory under one intervention, or about all trajectories together."""

    name: str
    findings: Mapping[str, Finding]  # by analysis
    scope: str = ""  # its runs, texts and checkpoints; empty for all trajectories together
    note: str | None = None
    caveats: Sequence[str] = ()
    unanswered: Sequence[str] = ()  # questions, with the reasons


def report(db: Database, selections: Sequence[Selection], source: str) -> tuple[str, list[str]]:
    """Return the report's HTML, and the warnings at its top. `source` is the database's name, for the title."""
    chapters = []
    introduction = []
    pictures: Pictures = defaultdict(list)
    each_run: Pictures = defaultdict(list)
    recipes = []
    for selection in selections:
        runner = AnalysisRunner(db, selection)
        evidence = [runner.evidence(name) for name in runner.readers]
        answered = {x.trajectory: chapter for x in evidence if (chapter := _chapter(runner, x)).findings}
        if not answered:
            raise BbpError(
                f"Nothing to report: no profile is complete for {runner.intervention} in {runner.metric}."
                " See bbp status for what is measured."
            )
        introduction.append(what_was_measured(evidence[0]))
        chapters += [*answered.values(), *(_summary(runner) if sum(x.spans_training for x in evidence) > 1 else [])]
        _add_pictures(runner, answered, pictures, each_run)
        for compared in filter(None, islice(between_recipes(runner), MOST_COMPARISONS)):
            page = overlay(compared, runner.intervention, GRID)
            recipes.append((compared, _picture(page, "Both recipes' profiles, and their difference.")))
    names = list(runner.readers)
    provenance = {title: _of_trajectories(records, names) for title, records in status.provenance(db).items()}
    warnings = list(_warnings(db, names, provenance["Checks"]))
    html = TEMPLATES.get_template("report.html.jinja").render(
        source=source,
        introduction=introduction,
        warnings=warnings,
        chapters=chapters,
        pictures=pictures,
        each_run=each_run,
        timeline=TIMELINE,
        recipes=recipes,
        analyses=[x for x in IN_READING_ORDER if any(x.name in chapter.findings for chapter in chapters)],
        provenance=[_records_table(title, records) for title, records in provenance.items() if records],
        version=__version__,
    )
    return html, warnings


def _chapter(runner: AnalysisRunner, evidence: Evidence) -> Chapter:
    answered = list(answers(evidence))
    findings = {answer.analysis.name: _finding(runner, evidence, answer) for answer in answered}
    unanswered = [
        f"{x.question} Not answered: {_why_unanswered(runner, evidence, x)}."
        for x in COMPUTED.values()
        if evidence.series and x.name not in findings and not x.spans_trajectories
    ]
    limits = list(caveats(evidence, answered))
    return Chapter(evidence.title, findings, capitalized(scope(evidence)), evidence.note, limits, unanswered)


def _why_unanswered(runner: AnalysisRunner, evidence: Evidence, analysis: Analysis) -> str:
    if analysis.needs_two_checkpoints and not evidence.spans_training:
        return "it needs two checkpoints"
    if evidence.find(VERDICTS, f"{analysis.name}_verdict", part=COLLAPSED):
        return "the model has collapsed"
    if not (result := runner.result(analysis.name, evidence.trajectory)).is_supported:
        return result.reason
    return listed((row.note for row in result.rows if row.estimate is None), 2) or "there are too few blocks"


def _finding(runner: AnalysisRunner, evidence: Evidence, answer: Answer) -> Finding:
    analysis = answer.analysis
    trajectory = evidence.trajectory
    result = runner.result(analysis.name, trajectory)
    tables = [result_table(analysis, result.in_metric(runner.selection.metric).rows)] if result.is_supported else []
    if analysis.shows_profiles:
        profiles = [by_checkpoint(trajectory, x, runner.intervention, MOST_CHECKPOINTS) for x in alike(evidence.series)]
        tables = profiles + tables if evidence.spans_training else profiles
    return Finding(answer, tables)


def _add_pictures(runner: AnalysisRunner, chapters: Mapping[str, Chapter], main: Pictures, each_run: Pictures) -> None:
    """Draw the timeline and each question's figure, with the trajectories side by side."""
    maker = FigureMaker(runner)
    courses = [x for name in chapters for x in maker.combinations(TIMELINE.name, name, {}, runner.metric)]
    main[TIMELINE.name] += _pictures(TIMELINE, courses, most=4)
    for analysis in (x for x in IN_READING_ORDER if x.figures):
        plot = analysis.figures[0]
        shown = []
        averaged = []
        for name, finding in (
            (name, x.findings[analysis.name]) for name, x in chapters.items() if analysis.name in x.findings
        ):
            each = FigureMaker(runner, domains=finding.answer.domains).combinations(plot.name, name, {}, runner.metric)
            is_averaged = plot.has_typical and len(each) > 1
            shown += [typical(each, plot.by)] if is_averaged else each
            averaged += each if is_averaged else []
        main[analysis.name] += _pictures(plot, shown)
        # Panels take most of the report's time and bytes, so only the main questions get one for each run.
        each_run[analysis.name] += _pictures(plot, averaged if analysis.main_place else [])


def _pictures(plot: Plot, combinations: Sequence[FigureData], most: int = 1) -> list[Picture]:
    """Draw the first pages of a figure."""
    layout = ONE_COLUMN if len(combinations) * plot.panels == 1 and not plot.is_stacked else GRID
    pictures = []
    omissions: dict[str, str] = {}
    count = 0
    for page in islice(pages(plot, combinations, omissions, layout), most):
        pictures.append(_picture(page, f"{plot.title}, for {listed((x.title for x in page.panels), 6)}."))
        count += len(page.panels)
    if count + len(omissions) < len(combinations):
        pictures[-1].notes.append(f"{count} of {len(combinations)} are shown; bbp figure {plot.name} draws them all.")
    return pictures


def _picture(page: Page, description: str) -> Picture:
    # TIFF wastes no time on compression, and with a palette the PNG takes a third of the bytes.
    image = Image.open(BytesIO(page.encode("tiff", 200 if len(page.panels) <= 3 else 130))).convert("RGB")
    png = BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(png, "png")
    return Picture(b64encode(png.getvalue()).decode(), page.figure.get_figwidth(), description, page.notes())


def _summary(runner: AnalysisRunner) -> list[Chapter]:
    """Make the chapter about all trajectories together, if there is anything to say."""
    result = runner.result("summary", None)
    evidence = runner.evidence(None)
    text = result.analysis.answer(evidence) if result.is_supported else f"Not answered: {result.reason}."
    finding = Finding(Answer(result.analysis, text), [result_table(result.analysis, result.rows)])
    return [Chapter(evidence.title, {result.analysis.name: finding})] if text else []


def _of_trajectories(records: Records, names: Sequence[str]) -> Records:
    return [x for x in records if "trajectory" not in x or x["trajectory"] in names]


def _warnings(db: Database, names: Sequence[str], checks: Records) -> Iterator[str]:
    """Say what has failed or is unfinished. A failure's message is left out, since it may name the user's folders."""
    for x in (check for check in checks if check["failed"]):
        yield f"{x['trajectory']}: the {x['job']} check {x['check']} FAILED at {counted(x['failed'], 'checkpoint')}."
    yield from (warning for name in names for warning in status.warnings(db, name, with_failures=False))
    for x in _of_trajectories(status.failures(db), names):
        yield f"{x['trajectory']}: {x['job']} of {x['checkpoint']} (run {x['run']}) failed. bbp status says why."
    unfinished = [x for x in _of_trajectories(status.progress(db), names) if x["missing"]]
    missing = grouped((x["trajectory"], f"{x['checkpoint']} ({x['intervention']}, run {x['run']})") for x in unfinished)
    for name, places in missing.items():
        yield f"{name}: measurements are missing at {listed(places)}. Run the same command again to finish them."


def _records_table(title: str, records: Records) -> Table:
    def cell(value: object) -> str:
        return "" if value is None else format_number(value) if isinstance(value, float) else str(value)

    header = [name for name in records[0] if any(x[name] is not None for x in records)]
    return Table(header, [[cell(x[name]) for name in header] for x in records], len(header), title=title)
