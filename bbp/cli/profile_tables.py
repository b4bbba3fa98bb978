"""What `bbp eval` prints when it has finished."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bbp.report.table_formats import render

if TYPE_CHECKING:
    from bbp.measure.evaluate import Evaluated

log = logging.getLogger(__name__)


def print_profiles(path: Path, outcome: "Evaluated") -> None:
    from bbp.analyses.profile_tables import evaluated_tables
    from bbp.store import status
    from bbp.store.database import open_database

    with open_database(path) as db:
        names, notes, tables = dict.fromkeys(run.trajectory for run in outcome.profiles), status.notes(db), []
        for name in names:
            own = [run for run in outcome.profiles if run.trajectory == name]
            runs, domains = list(dict.fromkeys(run.run for run in own)), [x for run in own for x in run.domains]
            tables += list(evaluated_tables(db, name, runs, domains))
        warnings = [x for name in names for x in status.warnings(db, name, with_failures=False)]
    for text in render(tables):
        click.echo(text)
    if tables:
        click.echo(
            "Disagreement is the share of next-token predictions that change, so a higher value is a larger effect."
        )
        click.echo("Next, run bbp stats for the findings in words, or bbp report for a page with figures.")
    for name in sorted(names.keys() & notes.keys()):
        click.echo(f"{name}: {notes[name]}")
    for warning in warnings:
        log.warning(warning)
