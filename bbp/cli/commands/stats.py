"""`bbp stats`"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.analyses.tables.formats import LAYOUTS, Table, render
from bbp.cli.options import db_option, json_option, options_for
from bbp.cli.output import echo
from bbp.cli.selection import (
    analysing,
    chosen_layout,
    listing,
    print_json,
    selection_options,
    take_selections,
    text_width,
)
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
    from bbp.store import status

    chosen = take_selections(options)
    layout = chosen_layout(layout, as_json)
    with analysing(db, chosen, Options(**options)) as runners:
        try:
            results = {runner: runner.run(analysis) for runner in runners}
        except BbpError:  # a failure may be why there is nothing to analyse
            failures = status.failures(runners[0].db)
            log_warnings("{checkpoint} of {trajectory} failed: {message}".format(**x) for x in failures)
            raise
        if layout == "text" and not analysis and not details:
            for runner in runners:
                echo("\n".join(answer_lines([runner.evidence(name) for name in runner.readers], text_width())))
            return
        supported = [(runner, result) for runner in runners for result in results[runner] if result.is_supported]
        if layout == "json":
            print_json(record for _, result in supported for record in result.records())
        else:
            echo("\n".join(render([_table(runner, result, details) for runner, result in supported], layout)))
        if layout == "text" and not details:
            echo("\n--details adds any rows per block, checkpoint and run.")
        _explain_skipped([x for part in results.values() for x in part], is_chosen=bool(chosen[0].trajectories))


def _table(runner: "AnalysisRunner", result: "Result", details: bool) -> Table:
    from bbp.analyses.tables.results import result_table, result_title

    evidence = runner.evidence(result.trajectory)
    details |= result.analysis.shows_profiles and not evidence.spans_training  # which would leave nothing else to show
    title = result_title(result.analysis, result.rows, evidence.title)
    table = result_table(result.analysis, result.rows, title, details=details)
    return replace(table, footnotes=[*table.footnotes, *filter(None, [evidence.note])])


def _explain_skipped(results: Sequence["Result"], *, is_chosen: bool) -> None:
    # That a pruning has no profiles is no news.
    unsupported = [x for x in results if not x.is_supported and (x.rows or is_chosen)]
    skipped = grouped(((x.trajectory, x.reason), x.analysis.name) for x in unsupported)
    for (name, reason), analyses in skipped.items():
        log.info(f"{name}: no {', '.join(dict.fromkeys(analyses))}: {reason}.")
