"""`bbp prune`"""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.model_options import model_options
from bbp.cli.options import db_option, given_options, json_option, resource_options, take_resources
from bbp.cli.text_options import window_options
from bbp.core.metrics import METRICS
from bbp.core.settings import Evaluation
from bbp.report.table_formats import text_table

if TYPE_CHECKING:
    from bbp.jobs.prune import Pruning

log = logging.getLogger(__name__)

NUMBERING = "Block numbers are the original model's, counted from 0."
COLUMNS = {"perplexity": "perplexity", "kl": "KL", "agreement": "top-1 agreement", "kl_over_greedy": "KL less greedy's"}


@click.command("prune", short_help="Choose blocks to drop, and measure what that costs.")
@click.argument("source")
@click.option("--drop", type=int, required=True, metavar="N", help="How many blocks to drop.")
@click.option(
    "--text", metavar="TEXT", help="As for eval. One half chooses the blocks, and the other measures the cost."
)
@click.option("--metric", type=click.Choice(METRICS), default="kl", help="What each removal keeps lowest.")
@click.option(
    "--export", type=click.Path(path_type=Path), metavar="FOLDER", help="Write the pruned model to this new folder."
)
@click.option("--trajectory", metavar="NAME", help="The name to store under.  [default: the checkpoint's, with -prune]")
@model_options
@window_options
@resource_options
@json_option
@db_option
def command(
    db: Path, source: str, drop: int, text: str | None, metric: str, export: Path | None, as_json: bool, **options: Any
) -> None:
    """Drop blocks of SOURCE one at a time, measuring again after each, and compare with three baselines.

    Running the same command again does only what is missing.
    """
    from bbp.jobs.prune import prune
    from bbp.store import status
    from bbp.store.database import open_database

    resources = take_resources(options)
    evaluation = Evaluation((source,), (text,) if text else (), **options, explicit=given_options() | {"texts"})
    pruning = prune(db, evaluation, resources, drop=drop, metric=metric, export=export)
    steps = _steps(pruning)
    if as_json:
        head = {"dropped": pruning.dropped, "numbering": NUMBERING, "blocks": pruning.blocks, "metric": metric}
        about = {
            "trajectory": pruning.trajectory,
            "intervals": pruning.rows[0].method,
            "export": export and str(export),
        }
        costs = [
            {"method": method, "dropped": json.loads(blocks)}
            | {name: {"estimate": x.estimate, "low": x.low, "high": x.high} for name, x in rows.items()}
            for (method, blocks), rows in steps.items()
        ]
        click.echo(json.dumps({**head, **about, "costs": costs}, indent=2))
    else:
        _print(pruning, steps, metric)
    if export:
        log.info(f"Wrote {export}. Reloaded, its logits equal the bypassed model's, and cached generation works.")
    with open_database(db) as database:
        for warning in status.warnings(database, pruning.trajectory):
            log.warning(warning)


def _steps(pruning: "Pruning") -> dict[tuple[str, str], dict[str, Any]]:
    """Rows by method and blocks, then by name."""
    steps: dict[tuple[str, str], dict[str, Any]] = {}
    for row in pruning.rows:
        steps.setdefault((row.part or "", row.dropped or "[]"), {})[row.name] = row
    return steps


def _print(pruning: "Pruning", steps: dict[tuple[str, str], dict[str, Any]], metric: str) -> None:
    from bbp.report.tables import format_estimate

    rows = [
        [
            str(len(json.loads(blocks))),
            method,
            blocks.strip("[]"),
            *(format_estimate(own[x]) if x in own else "" for x in COLUMNS),
        ]
        for (method, blocks), own in steps.items()
    ]
    click.echo(text_table(["dropped", "method", "blocks", *COLUMNS.values()], rows, left=3))
    click.echo(f"  Chosen by {metric} on the first half of the text; measured on the second. Agreement is a share.")
    if method := pruning.rows[0].method:
        click.echo(f"  {method}.")
    click.echo(f"\nBlocks to drop: {', '.join(map(str, pruning.dropped))}. {NUMBERING}")
