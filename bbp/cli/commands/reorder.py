"""`bbp reorder`"""

import logging
from pathlib import Path

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option
from bbp.cli.output import echo

log = logging.getLogger(__name__)


@click.command("reorder", short_help="Correct the training order of stored checkpoints.")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--trajectory", metavar="NAME", help="Needed if the database has several.")
@click.option("--run", metavar="NAME", help="Only this run.  [default: each of the trajectory's]")
@db_option
def command(db: Path, names: tuple[str, ...], trajectory: str | None, run: str | None) -> None:
    """Put a run's checkpoints in training order, without measuring anything again.

    List all of them, earliest first. A NAME may be a quoted pattern such as 'step*', whose checkpoints are sorted by
    their steps. With no NAME, all are sorted by the stages and steps in their names.
    """
    from bbp.store.reorder import reorder

    runs = reorder(db, trajectory, run, names)
    rows = [
        [reordered.trajectory, reordered.run, name, str(place.stage), str(place.step)]
        for reordered in runs
        for name, place in reordered.places.items()
    ]
    echo(text_table(["trajectory", "run", "checkpoint", "stage", "step"], rows, left=3))
    if any(reordered.has_changed for reordered in runs):
        log.info("Stored statistics are now stale. bbp stats computes them again.")
    else:
        log.info("That was the stored order already.")
