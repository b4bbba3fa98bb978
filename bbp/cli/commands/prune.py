"""The `bbp prune` command."""

import json
import logging
from pathlib import Path
from typing import Any

import click

from bbp.cli.options import db_option, given_options, json_option, options_for, refuse_options
from bbp.cli.output import echo
from bbp.core.errors import log_warnings
from bbp.core.settings import USUAL_ITEMS, Evaluation, Resources
from bbp.prune.terms import Request

log = logging.getLogger(__name__)


@click.command("prune", short_help="Choose blocks to drop, and measure what that costs.")
@click.argument("sources", metavar="SOURCE")
@options_for(
    "prune",
    Request,
    Evaluation,
    Resources,
    texts="As for eval. One half chooses the blocks, and the other measures the cost. Repeat it for a mixture.",
    tasks="As for eval. Half of its items join the mixture, and the other half measures the cost. Repeatable.",
    generate="Add the model's replies to these prompts to the mixture."
    "  [default: self, for a chat model or if there is no other data]",
    items=f"How many items of a task to draw.  [default: {2 * USUAL_ITEMS}]",
    trajectory="The name to store under.  [default: the checkpoint's, with -prune]",
)
@json_option
@db_option
def command(db: Path, as_json: bool, **_: Any) -> None:
    """Drop blocks of SOURCE, and measure what that costs on text that played no part in the choice.

    Give one of --drop, --blocks and --max-kl. Running the same command again does only what is missing.
    """
    from bbp.inputs.data.sources import with_sources

    given = given_options()
    resources = Resources.among(given)
    request = Request(**with_sources(Request, given))
    if request.blocks:
        refuse_options(["metric"], "with --blocks, since nothing is searched for")
    given.pop("blocks", None)  # which a study file uses for the size of the model
    evaluation = Evaluation.of(with_sources(Evaluation, given))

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
        log.info(f"Wrote {request.export}. Reloaded, it gives the measured model's logits.")
    with open_database(db) as database:
        log_warnings(status.warnings(database, pruning.trajectory))
