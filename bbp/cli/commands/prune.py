"""The `bbp prune` command."""

import json
import logging
from pathlib import Path
from typing import Any

import click

from bbp.cli.options import (
    db_option,
    given_options,
    json_option,
    model_options,
    numbers,
    refuse_options,
    resource_options,
    take_resources,
    window_options,
)
from bbp.cli.output import echo
from bbp.core.errors import log_warnings
from bbp.core.metrics import METRICS
from bbp.core.settings import USUAL_ITEMS, Evaluation
from bbp.prune.terms import USUAL_LONG_LENGTH, Request

log = logging.getLogger(__name__)


def _blocks(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    return None if text is None else numbers(int)(context, parameter, text)


@click.command("prune", short_help="Choose blocks to drop, and measure what that costs.")
@click.argument("source")
@click.option("--drop", type=int, metavar="N", help="Search for this many blocks to drop.")
@click.option("--blocks", callback=_blocks, metavar="N,...", help="Drop these blocks, counted from 0, with no search.")
@click.option("--max-kl", type=float, metavar="X", help="Drop as many blocks as keep the KL divergence within X nats.")
@click.option("--repair", is_flag=True, help="Fold a fitted linear map into the block before each gap. Recommended.")
@click.option(
    "--fit-tokens",
    type=int,
    metavar="N",
    help="Tokens to fit the repair on.  [default: 65,536, or 64 times the model's width if that is more]",
)
@click.option(
    "--text",
    "texts",
    multiple=True,
    metavar="[DOMAIN=]TEXT",
    help="As for eval. One half chooses the blocks, and the other measures the cost. Repeat it for a mixture.",
)
@click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="[DOMAIN=]TASK",
    help="As for eval. Half of its items join the mixture, and the other half measures the cost. Repeatable.",
)
@click.option(
    "--report-text", "report_texts", multiple=True, metavar="[DOMAIN=]TEXT", help="Only report on this. Repeatable."
)
@click.option(
    "--report-task", "report_tasks", multiple=True, metavar="[DOMAIN=]TASK", help="Only report on this. Repeatable."
)
@click.option("--items", type=int, metavar="N", help=f"How many items of a task to draw.  [default: {2 * USUAL_ITEMS}]")
@click.option(
    "--long-length",
    type=int,
    metavar="N",
    help="The length of the windows that fit the repair, and that show the cost at late positions."
    f"  [default: the model's context, up to {USUAL_LONG_LENGTH:,}]",
)
@click.option("--metric", type=click.Choice(METRICS), default="kl", help="What each removal keeps lowest.")
@click.option(
    "--export", type=click.Path(path_type=Path), metavar="FOLDER", help="Write the pruned model to this new folder."
)
@click.option(
    "--any-pattern",
    is_flag=True,
    help="Let the export break the pattern of the blocks' kinds. It may then be right only in transformers.",
)
@click.option("--trajectory", metavar="NAME", help="The name to store under.  [default: the checkpoint's, with -prune]")
@model_options
@window_options
@resource_options
@json_option
@db_option
def command(db: Path, source: str, as_json: bool, **options: Any) -> None:
    """Drop blocks of SOURCE, and measure what that costs on text that played no part in the choice.

    Give one of --drop, --blocks and --max-kl. Running the same command again does only what is missing.
    """
    resources = take_resources(options)
    request = Request(**{name: options.pop(name) for name in Request.__annotations__})
    if request.blocks:
        refuse_options(["metric"], "with --blocks, since nothing is searched for")
    evaluation = Evaluation((source,), **options, explicit=given_options() | {"texts"})

    # Only now, so that a mistake in the options is reported before torch has loaded.
    from bbp.prune import summary
    from bbp.prune.pruning import prune
    from bbp.store import status
    from bbp.store.database import open_database

    with_preview = not as_json or request.repair or request.export is not None
    pruning = prune(db, evaluation, resources, request, preview=with_preview)
    if as_json:
        echo(json.dumps(summary.as_json(pruning), indent=2))
    else:
        echo(summary.in_words(pruning))
    if request.export:
        log.info(f"Wrote {request.export}. Reloaded, it gives the measured model's logits, and generation works.")
    with open_database(db) as database:
        log_warnings(status.warnings(database, pruning.trajectory))
