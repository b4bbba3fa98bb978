"""`bbp status`"""

import json
import logging
from pathlib import Path

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option, json_option
from bbp.cli.output import echo
from bbp.core.errors import log_warnings
from bbp.core.groups import grouped

log = logging.getLogger(__name__)


@click.command("status", short_help="Show what is done, missing and failed.")
@json_option
@db_option
def command(db: Path, as_json: bool) -> None:
    """Show what is done, missing and failed. Counts are of one block's response on one window."""
    from bbp.store import status
    from bbp.store.database import open_database, snapshot

    with open_database(db, read_only=True) as database, snapshot(database):
        progress = status.progress(database)
        failures = status.failures(database)
        notes = status.notes(database)
        warnings = status.warnings(database, with_failures=False)
    if as_json:
        echo(json.dumps({"progress": progress, "failures": failures, "warnings": warnings, "notes": notes}, indent=2))
        return
    checkpoints = grouped(((row["trajectory"], row["run"], row["checkpoint"]), row) for row in progress)
    rows = []
    for key, by_intervention in checkpoints.items():
        done, missing, failed = (
            sum(row[column] for row in by_intervention) for column in ("done", "missing", "failed")
        )
        state = "failed" if failed else "missing" if missing else "done"
        rows.append(
            [*key, state, ", ".join(str(row["intervention"]) for row in by_intervention), f"{done:,}", f"{missing:,}"]
        )
    header = ["trajectory", "run", "checkpoint", "state", "interventions", "done", "missing"]
    echo(text_table(header, rows, left=5))
    states = [row[3] for row in rows]
    echo("\nCheckpoints: " + ", ".join(f"{states.count(x)} {x}" for x in ("done", "missing", "failed")) + ".")
    for name, note in notes.items():
        echo(f"{name}: {note}")
    for failure in failures:
        echo("{trajectory}, run {run}, {checkpoint}: {job} failed at {time}. {message}".format(**failure))
    if failures:
        log.info(
            "bbp eval and bbp perturb try theirs again. bbp forget --failures clears these, and keeps all measurements."
        )
    log_warnings(warnings)
