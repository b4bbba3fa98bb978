"""`bbp forget`"""

import logging
from pathlib import Path

import click

from bbp.cli.options import db_option
from bbp.cli.output import echo
from bbp.core.errors import BbpError

log = logging.getLogger(__name__)


@click.command("forget", short_help="Remove failures, checkpoints, a run or a trajectory.")
@click.option("--failures", is_flag=True, help="Only the records of failures. Every measurement stays.")
@click.option("--trajectory", metavar="NAME", help="This trajectory. Needed if the database has several.")
@click.option("--run", metavar="NAME", help="Only this run.")
@click.option(
    "--checkpoint", "checkpoints", multiple=True, metavar="PATTERN", help="Only checkpoints like this. Repeatable."
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@db_option
def command(
    db: Path, failures: bool, trajectory: str | None, run: str | None, checkpoints: tuple[str, ...], yes: bool
) -> None:
    """Remove something from the database. This says what will go, and asks first.

    The options narrow each other down: --run 2 --checkpoint step500 is one checkpoint of one run. A model's own files
    are never touched.
    """
    from bbp.store.forget import forget_checkpoints, forget_failures

    if not failures and trajectory is None and run is None and not checkpoints:
        raise click.UsageError("Say what to forget: --failures, --checkpoint, --run or --trajectory.")

    def confirm(phrases: list[str]) -> None:
        echo("\n  ".join([f"This removes from {db}:", *phrases]))
        try:
            agrees = yes or click.confirm("Go on?", err=True)
        except click.Abort:
            echo(err=True)
            raise BbpError("Nothing was forgotten. In a script, add --yes.") from None
        if not agrees:
            raise BbpError("Nothing was forgotten.")

    if not failures:
        forget_checkpoints(db, trajectory, run, checkpoints, confirm)
    elif not forget_failures(db, trajectory, run, checkpoints, confirm):
        log.info("There is no such failure to forget.")
        return
    log.info("Forgotten.")
