"""`bbp stats`"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.analyses.tables.formats import LAYOUTS, Table, render
from bbp.cli.options import db_option, json_option, options_for
from bbp.cli.output import echo
from bbp.cli.selection import chosen_layout, listing, print_json, selection_options, take_selections, text_width
from bbp.core.errors import BbpError, log_warnings
from bbp.core.estimates import Options
from bbp.core.groups import grouped

if TYPE_CHECKING:
    from bbp.analyses.runner import AnalysisRunner, Result

log = logging.getLogger(__name__)


def _questions() -> dict[str, str]:
    from bbp.analyses import verdicts
    from bbp.analyses.questions import IN_READING_ORDER

    return {x.name: x.question for x in (*IN_READING_ORDER, verdicts.ANALYSIS) if x.compute}


@click.command("stats", cls=listing("Analyses", _questions), short_help="Answer the main questions, or print tables.")
@click.argument("analysis", required=False)
@selection_options
@json_option
@click.option("--format", "layout", type=click.Choice([*LAYOUTS, "json"]), default="text", help="How to print.")
@click.option(
    "--details",
    is_flag=True,
    help="Print the tables, with the rows per block, checkpoint and run. JSON always has them.",
)
@click.option(
    "--pair",
    nargs=2,
    metavar="EARLY FINAL",
    help="The checkpoints of strata and the perturbations.  [default: the only perturbed pair, or the first and last]",
)
@options_for("stats", Options)
@db_option
def command(db: Path, analysis: str | None, as_json: bool, layout: str, details: bool, **options: Any) -> None:
    """Compute every analysis that the data allows, store it in the `results` view, and print the answers.

    With an ANALYSIS, compute only that one and print its table.
    """
    from bbp.analyses.answers import answer_lines
    from bbp.analyses.runner import AnalysisRunner
    from bbp.store import status
    from bbp.store.database import open_database

    chosen = take_selections(options)
    layout = chosen_layout(layout, as_json)
    in_words = layout == "text" and not analysis and not details
    with open_database(db) as database:
        runners = [AnalysisRunner(database, selection, Options(**options)) for selection in chosen]
        try:
            results = [runner.run(analysis) for runner in runners]
        except BbpError:  # a failure may be why there is nothing to analyse
            log_warnings(
                "{checkpoint} of {trajectory} failed: {message}".format(**x) for x in status.failures(database)
            )
            raise
        if layout == "json":
            print_json(record for part in results for x in part if x.is_supported for record in x.records())
        elif in_words:
            for runner in runners:
                echo("\n".join(answer_lines([runner.evidence(name) for name in runner.readers], text_width())))
        else:
            tables = [x for part in zip(runners, results, strict=True) for x in _tables(*part, details)]
            echo("\n".join(render(tables, layout)))
            if layout == "text" and not details:
                echo("\n--details adds any rows per block, checkpoint and run.")
        warnings = status.warnings(database, chosen[0].trajectory)
    if not in_words:
        _explain_skipped([result for part in results for result in part], is_chosen=chosen[0].trajectory is not None)
    log_warnings(warnings)


def _tables(runner: "AnalysisRunner", results: Sequence["Result"], details: bool) -> Iterator[Table]:
    from bbp.analyses.answers import sole_profile
    from bbp.analyses.tables.results import result_table, result_title

    introduced = set()
    for result in (x for x in results if x.is_supported):
        analysis = result.analysis
        evidence = runner.evidence(result.trajectory)
        title = result_title(analysis, result.rows, result.trajectory, result.intervention)
        table = result_table(analysis, result.rows, title, details=details)
        has_one_checkpoint = evidence.series and not evidence.spans_training
        if has_one_checkpoint and (analysis.needs_two_checkpoints or not table.rows):
            if result.trajectory in introduced:
                continue
            table = sole_profile(evidence)
        if evidence.note and result.trajectory not in introduced:
            table = replace(table, footnotes=[*table.footnotes, evidence.note])
        introduced.add(result.trajectory)
        yield table


def _explain_skipped(results: Sequence["Result"], *, is_chosen: bool) -> None:
    # That a pruning has no profiles is no news.
    unsupported = [x for x in results if not x.is_supported and (x.rows or is_chosen)]
    skipped = grouped(((x.trajectory, x.reason), x.analysis.name) for x in unsupported)
    for (name, reason), analyses in skipped.items():
        log.info(f"{name}: no {', '.join(dict.fromkeys(analyses))}: {reason}.")
