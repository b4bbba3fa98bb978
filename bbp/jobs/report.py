"""Gathering what the report shows: the work behind `bbp report`. Never imports torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bbp.core.errors import BbpError
from bbp.jobs.figures import FigureMaker
from bbp.jobs.statistics import Analyst
from bbp.report.document import Picture, Section, document
from bbp.report.figures import PLOTS
from bbp.report.figures.page import pages
from bbp.report.findings import Evidence
from bbp.report.labels import counted, listed
from bbp.report.tables import Table, format_number, tabulate
from bbp.stats import QUESTIONS
from bbp.store import status

DPI = 120
Records = Sequence[Mapping[str, Any]]


def report(analyst: Analyst, source: str, trajectory: str | None, only_metric: str | None) -> tuple[str, list[str]]:
    """The HTML, and the warnings at its top. `source` names the database."""
    maker = FigureMaker(analyst, only_metric)
    sections = [_section(maker, name) for name in analyst.measured]
    if not any(section.evidence.fields or section.evidence.find("prune", "kl") for section in sections):
        raise BbpError(
            f"Nothing to report: no profile is complete for {analyst.intervention} in {analyst.metric}."
            " See bbp status for what is measured."
        )
    is_several = sum(section.evidence.changes for section in sections) > 1
    summary = tabulate(analyst.result("summary", None).rows) if is_several else None
    origin = {title: _chosen(records, trajectory) for title, records in status.provenance(analyst.db).items()}
    warnings = [
        *_failed_checks(origin["Checks"]),
        *status.warnings(analyst.db, trajectory),
        *_unfinished(_chosen(status.progress(analyst.db), trajectory)),
    ]
    tables = {title: _records_table(records) for title, records in origin.items() if records}
    return document(source, warnings, sections, summary, tables), warnings


def _section(maker: FigureMaker, trajectory: str) -> Section:
    analyst, measured = maker.analyst, maker.analyst.measured[trajectory]
    questions = {**QUESTIONS, "prune": "What does dropping blocks cost?"}
    results = {name: maker.result(name, trajectory) for name in questions if name != "summary"}
    fields = measured.fields(analyst.metric)
    evidence = Evidence(fields, analyst.metric, analyst.intervention, lambda name: results[name].rows)

    pictures, not_drawn = [], defaultdict(list)
    for name, plot in PLOTS.items():
        reasons: list[str] = []
        cases = maker.cases(name, trajectory, reasons)
        if page := next(pages(name, cases, reasons), None):  # one page a figure keeps the report short
            rest = (
                f"{len(page.cases)} of {len(cases)} combinations are shown; bbp figure {name} draws every one it can."
            )
            caption = rest * (len(page.cases) < len(cases))
            pictures.append(Picture(page.title, page.encode("png", DPI), page.figure.get_figwidth(), caption))
        elif reasons and fields and plot.analysis != "prune":
            not_drawn[reasons[0].removeprefix(trajectory).partition(": ")[2]].append(name)

    tables = {}
    for name, result in results.items():
        if any(row.estimate is not None and row.name != "chance" for row in result.rows):
            tables[f"{name}: {questions[name]}"] = tabulate(result.rows)
    skipped = [f"Not drawn: {', '.join(names)} ({reason})." for reason, names in not_drawn.items()]
    return Section(trajectory, measured.trajectory.note, evidence, pictures, skipped, tables)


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


def _records_table(records: Records) -> Table:
    def cell(value: object) -> str:
        return "" if value is None else format_number(value) if isinstance(value, float) else str(value)

    header = [name for name in records[0] if any(x[name] is not None for x in records)]
    return Table(header, [[cell(x[name]) for name in header] for x in records], len(header), [])
