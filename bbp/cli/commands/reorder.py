"""`bbp reorder`"""

from pathlib import Path

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option
from bbp.cli.output import echo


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

    checkpoints = reorder(db, trajectory, run, names)
    rows = [[name, x.run, x.name, str(x.stage), str(x.step)] for name, x in checkpoints]
    echo(text_table(["trajectory", "run", "checkpoint", "stage", "step"], rows, left=3))
