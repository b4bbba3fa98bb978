"""What `bbp eval` prints when it has finished."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.core.metrics import METRICS
from bbp.report.table_formats import text_table

if TYPE_CHECKING:
    from bbp.jobs.evaluate import Outcome


log = logging.getLogger(__name__)

CHECKPOINTS_PER_TABLE = 8


def print_profiles(path: Path, outcome: "Outcome") -> None:
    from bbp.store import status
    from bbp.store.database import open_database
    from bbp.store.views import view_rows

    with open_database(path) as db:
        names, notes = dict.fromkeys(run.trajectory for run in outcome.profiles), status.notes(db)
        stored = {name: list(view_rows(db, "profiles", trajectory=name)) for name in names}
        warnings = [x for name in names for x in status.warnings(db, name, with_failures=False)]
    for run in outcome.profiles:
        for domain in run.domains:
            profiles: dict[str, list[dict[str, Any]]] = {}
            for row in stored[run.trajectory]:
                if (row["run"], row["domain"]) == (run.run, domain) and row["checkpoint"] in run.checkpoints:
                    profiles.setdefault(row["checkpoint"], []).append(row)
            if profiles:
                click.echo(f"{run.trajectory}, run {run.run}, {domain}: {_profile_tables(profiles)}\n")
    for name in sorted(names.keys() & notes.keys()):
        click.echo(f"{name}: {notes[name]}")
    for warning in warnings:
        log.warning(warning)


def _profile_tables(profiles: dict[str, list[dict[str, Any]]]) -> str:
    """One checkpoint with every metric, or several side by side."""
    names = list(profiles)
    first = profiles[names[0]]
    if len(names) == 1:
        rows = [
            [str(x["block"]), f"{x['disagreement']:.1%}", *(f"{x[name]:.4f}" for name in METRICS[1:])] for x in first
        ]
        about = f"{names[0]}, {first[0]['positions']:,} positions, intact NLL {first[0]['intact_nll']:.4f}"
        return f"{about}\n{text_table(['block', *METRICS], rows)}"
    tables = []
    for start in range(0, len(names), CHECKPOINTS_PER_TABLE):
        shown = names[start : start + CHECKPOINTS_PER_TABLE]
        by_block = zip(*(profiles[name] for name in shown), strict=False)
        rows = [[str(row[0]["block"]), *(f"{x['disagreement']:.1%}" for x in row)] for row in by_block]
        rows.append(["intact NLL", *(f"{profiles[name][0]['intact_nll']:.3f}" for name in shown)])
        tables.append(text_table(["block", *shown], rows))
    return "top-1 disagreement\n" + "\n\n".join(tables)
