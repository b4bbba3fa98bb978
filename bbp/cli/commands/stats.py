"""`bbp stats`"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.options import db_option, json_option
from bbp.cli.selection import selection_options
from bbp.core.interventions import Intervention
from bbp.report import table_formats
from bbp.stats import QUESTIONS
from bbp.stats.options import Options

if TYPE_CHECKING:
    from bbp.jobs.statistics import Result

log = logging.getLogger(__name__)

# Each format's table, heading and footnote.
FORMATS: dict[str, tuple[Callable[..., str], Callable[[str], str], Callable[[str], str]]] = {
    "text": (table_formats.text_table, str, lambda text: f"  {text}"),
    "markdown": (
        table_formats.markdown_table,
        lambda text: f"### {table_formats.markdown_text(text)}\n",
        lambda text: f"\n{table_formats.markdown_text(text)}",
    ),
    "latex": (table_formats.latex_table, lambda text: f"% {text}", lambda text: f"% {text}"),
}
EPILOG = "\b\nAnalyses:\n" + "\n".join(f"  {name:14} {question}" for name, question in QUESTIONS.items())


@click.command("stats", short_help="Compute, store and print statistics.", epilog=EPILOG)
@click.argument("analysis", required=False, type=click.Choice(list(QUESTIONS)), metavar="[ANALYSIS]")
@selection_options
@json_option
@click.option("--format", "layout", type=click.Choice([*FORMATS, "json"]), default="text", help="How to print.")
@click.option(
    "--details", is_flag=True, help="Also print the rows per block, checkpoint and run. JSON always has them."
)
@click.option(
    "--pair",
    nargs=2,
    metavar="EARLY FINAL",
    help="The checkpoints of strata and the perturbations.  [default: first and last]",
)
@click.option("--draws", type=int, help="Bootstrap draws, if not each analysis's own number.")
@click.option("--seed", type=int, help="The seed, if not each analysis's own.")
@click.option("--splits", default=Options.splits, help="Splits of the windows into halves.")
@click.option("--top", type=int, metavar="K", help="How many blocks are the top ones.  [default: a fifth]")
@click.option("--adequate-r2", default=Options.adequate_r2, help="prediction: the joint model's threshold.")
@click.option("--min-specificity", default=Options.min_specificity, help="directions: the verdict's least effect.")
@click.option("--min-gain", default=Options.min_gain, help="directions: the verdict's least gain in R².")
@db_option
def command(
    db: Path,
    analysis: str | None,
    trajectory: str | None,
    metric: str | None,
    intervention: str,
    as_json: bool,
    layout: str,
    details: bool,
    **options: Any,
) -> None:
    """Compute an ANALYSIS, or every one that the data allows, and store it in the `results` view."""
    from bbp.jobs.statistics import Analyst
    from bbp.store import status
    from bbp.store.database import open_database

    chosen = Intervention.parse(intervention), Options(**options)
    with open_database(db) as database:
        results = Analyst(database, trajectory, metric, *chosen).run(analysis)
        notes, warnings = status.notes(database), status.warnings(database, trajectory)
    supported = [result for result in results if result.is_supported]
    if as_json or layout == "json":
        click.echo(
            json.dumps([record for result in supported for record in result.records()], indent=2, allow_nan=False)
        )
    else:
        for result in supported:
            _print(result, notes.pop(result.trajectory or "", None), layout, details)
    skipped: dict[tuple[str | None, str], list[str]] = {}
    for result in results:
        if not result.is_supported and (result.rows or trajectory):  # a pruning has no profiles, which is no news
            skipped.setdefault((result.trajectory, result.reason), []).append(result.analysis)
    for (name, reason), analyses in skipped.items():
        log.info(f"{name}: no {', '.join(analyses)}: {reason}.")
    for warning in warnings:
        log.warning(warning)


def _print(result: "Result", note: str | None, layout: str, details: bool) -> None:
    from bbp.report.tables import tabulate

    render, heading, footnote = FORMATS[layout]
    laid_out = tabulate(result.rows, details=details)
    shared = [
        f"run {x}" for x in {row.run for row in result.rows} if x and "run" not in laid_out.header[: laid_out.left]
    ]
    shared += [x for x in {row.metric for row in result.rows} if x and "metric" not in laid_out.header[: laid_out.left]]
    shared = [f"{x} (a share, from 0 to 1)" if x == "disagreement" else x for x in shared]
    shared += [result.intervention] * (result.intervention != "bypass")
    click.echo(heading(f"{result.trajectory or 'All trajectories'}: {', '.join([result.analysis, *shared])}"))
    click.echo(render(laid_out.header, laid_out.rows, left=laid_out.left))
    for line in filter(None, [*laid_out.footnotes, note]):
        click.echo(footnote(" ".join(line.split())))
    click.echo()
