"""Gathering what the report shows: the work behind `bbp report`. Never imports torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bbp.analyses.answers import Answer, answers, scope, what_was_measured
from bbp.analyses.document import Finding, Picture, Subject, document
from bbp.analyses.figures import FigureMaker
from bbp.analyses.questions import COMPUTED
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.core.errors import BbpError
from bbp.core.interventions import BYPASS
from bbp.core.profiles import ProfileSeries
from bbp.report.declaration import Plot
from bbp.report.evidence import Evidence
from bbp.report.figures.data import FigureData, typical
from bbp.report.figures.page import Layout, Omission, pages
from bbp.report.phrases import capitalized, counted, listed
from bbp.report.profile_tables import alike, by_checkpoint, combined, evenly_spaced
from bbp.report.table_formats import Table
from bbp.report.tables import format_number, tabulate
from bbp.store import status
from bbp.store.database import Database

ONE_COLUMN = Layout(is_bare=True, width=3.6)  # its text is still legible at the width of a phone
GRID = Layout(is_bare=True)
MOST_COLUMNS = 10
DPI, GRID_DPI = 220, 130
Records = Sequence[Mapping[str, Any]]


def report(db: Database, selections: Sequence[Selection], source: str) -> tuple[str, list[str]]:
    """The HTML, and the warnings at its top. `source` names the database."""
    subjects, introduction, trajectory = [], [], selections[0].trajectory
    for selection in selections:
        runner = AnalysisRunner(db, selection)
        evidence = [runner.evidence(name) for name in runner.readers]
        own = [subject for x in evidence if (subject := _subject(runner, x)).findings]
        if not own:
            raise BbpError(
                f"Nothing to report: no profile is complete for {runner.intervention} in {runner.metric}."
                " See bbp status for what is measured."
            )
        introduction.append(what_was_measured(evidence[0]))
        subjects += own + (_summaries(runner) if sum(x.spans_training for x in evidence) > 1 else [])
    origin = {title: _chosen(records, trajectory) for title, records in status.provenance(db).items()}
    warnings = [
        *_failed_checks(origin["Checks"]),
        *status.warnings(db, trajectory),
        *_unfinished(_chosen(status.progress(db), trajectory)),
    ]
    tables = [_records_table(title, records) for title, records in origin.items() if records]
    return document(source, introduction, warnings, subjects, tables), warnings


def _named(name: str, runner: AnalysisRunner) -> str:
    return name if runner.intervention == BYPASS else f"{name} ({runner.intervention})"


def _subject(runner: AnalysisRunner, evidence: Evidence) -> Subject:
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
    return Subject(
        _named(evidence.trajectory, runner), capitalized(scope(evidence)), evidence.note, findings, unanswered
    )


def _finding(runner: AnalysisRunner, trajectory: str, answer: Answer) -> Finding:
    analysis, result = answer.analysis, runner.result(answer.analysis.name, trajectory)
    rows = result.in_metric(runner.selection.metric).rows
    tables = [tabulate(analysis, rows)] if result.is_supported else []
    if analysis.shows_profiles:
        evidence = runner.evidence(trajectory)
        profiles = [_profile_table(group, evidence) for group in alike(evidence.series)]
        tables = profiles + tables if evidence.spans_training else profiles
    finding = Finding(answer, tables=tables)
    if not analysis.figures:
        return finding
    plot = analysis.figures[0]
    combinations = FigureMaker(runner).combinations(plot.name, trajectory, [], runner.metric)
    description = f"{plot.title}, for {trajectory}. {answer.verdict}"
    if len(combinations) < 2:
        return replace(finding, picture=_picture(plot, combinations, description, ONE_COLUMN))
    shown = [typical(combinations, plot.by)] if plot.has_typical else combinations
    picture = _picture(plot, shown, description, ONE_COLUMN)
    if picture and len(shown) == 1 and not shown[0].mean_of:
        picture = replace(
            picture, legend=[f"Shown is {shown[0].title}; the others have other checkpoints.", *picture.legend]
        )
    # Panels take most of the report's time and bytes, so only the main questions get one for each run.
    each_run = (
        _picture(plot, combinations, f"{plot.title}, for each run and text.", GRID) if analysis.main_place else None
    )
    return replace(finding, picture=picture, each_run=each_run)


def _profile_table(group: Sequence[ProfileSeries], evidence: Evidence) -> Table:
    series, place = combined(group)
    note = f"{evidence.quantity.label}, {place}. bbp table gives every run, text and checkpoint."
    return replace(by_checkpoint(evenly_spaced(series, MOST_COLUMNS), ""), footnotes=[note])


def _picture(plot: Plot, combinations: Sequence[FigureData], description: str, layout: Layout) -> Picture | None:
    omissions: list[Omission] = []
    if not (page := next(pages(plot, combinations, omissions, layout), None)):
        return None
    legend = page.captions("legend")
    remarks = [text for text in page.captions("methods") if text not in legend]
    remarks += [*page.captions("remarks"), *(f"Not drawn: {x.place}: {x.reason}." for x in omissions)]
    if len(page.drawn) + len(omissions) < len(combinations):
        remarks.append(f"{len(page.drawn)} of {len(combinations)} are shown; bbp figure {plot.name} draws them all.")
    pngs = page.compact_pngs(GRID_DPI if layout is GRID else DPI, row_by_row=layout is not GRID)
    return Picture(pngs, page.figure.get_figwidth(), description, legend, remarks)


def _summaries(runner: AnalysisRunner) -> list[Subject]:
    findings = {}
    for analysis in (x for x in COMPUTED.values() if x.spans_trajectories):
        result = runner.result(analysis.name, None)
        sentences = (
            list(analysis.answer(runner.evidence(None))) if result.is_supported else [f"Not answered: {result.reason}."]
        )
        if sentences:
            answer = Answer(analysis, sentences[0], sentences[1:], [])
            findings[analysis.name] = Finding(answer, tables=[tabulate(analysis, result.rows)])
    return [Subject(_named("All trajectories", runner), "", None, findings)]


def _chosen(records: Records, trajectory: str | None) -> Records:
    return [x for x in records if trajectory in (None, x.get("trajectory", trajectory))]


def _failed_checks(checks: Records) -> Iterator[str]:
    for x in checks:
        if x["failed"]:
            where = counted(x["failed"], "checkpoint")
            yield f"{x['trajectory']}: the {x['job']} check {x['check']} FAILED at {where}."


def _unfinished(progress: Records) -> Iterator[str]:
    missing = defaultdict(list)
    for x in progress:
        if x["missing"]:
            missing[x["trajectory"]].append(f"{x['checkpoint']} ({x['intervention']}, run {x['run']})")
    for name, places in missing.items():
        yield f"{name}: measurements are missing at {listed(places)}. Run the same command again to finish them."


def _records_table(title: str, records: Records) -> Table:
    def cell(value: object) -> str:
        return "" if value is None else format_number(value) if isinstance(value, float) else str(value)

    header = [name for name in records[0] if any(x[name] is not None for x in records)]
    return Table(header, [[cell(x[name]) for name in header] for x in records], len(header), title=title)
