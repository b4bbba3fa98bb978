"""`bbp eval`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.analyses.tables.formats import render, text_table
from bbp.cli.options import db_option, given_options, options_for
from bbp.cli.output import echo
from bbp.core.errors import log_warnings
from bbp.core.settings import Evaluation, Mode, Resources
from bbp.core.sizes import format_size

if TYPE_CHECKING:
    from bbp.measure.dry_run import Forecast
    from bbp.measure.evaluate import Evaluated


@click.command("eval", short_help="Measure the profiles of checkpoints.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@options_for("eval", Evaluation, Resources, Mode)
@db_option
def command(delete_downloads: bool, **_: Any) -> None:
    """Bypass each block of each checkpoint, and store how the predictions change.

    A SOURCE is a hub id, id@revision, a model folder or a folder of checkpoint folders. The sources of
    one call make one run. Running the same command again does only what is missing.
    """
    from bbp.measure.request import carry_out

    given = given_options()
    if forecasts := carry_out(given, is_db_named="db" in given, on_outcome=_print_profiles):
        _print_forecast(forecasts, delete_downloads)


def _print_forecast(runs: Sequence["Forecast"], delete_downloads: bool) -> None:
    from bbp.inputs.checkpoints.fetching import free_disk

    header = [
        "trajectory",
        "run",
        "checkpoints",
        "domains",
        "measurements",
        "done",
        "download",
        "memory",
        "memory if streamed",
        "perturbations",
    ]
    rows = [
        [
            run.trajectory,
            run.run,
            *(f"{n:,}" for n in (run.checkpoints, run.domains, run.measurements, run.done)),
            *(format_size(n) if n else "-" for n in (sum(run.downloads), run.memory, run.streamed_memory)),
            ", ".join(run.perturbations) or "-",
        ]
        for run in runs
    ]
    total = sum(run.measurements for run in runs)
    done = sum(run.done for run in runs)
    downloads = [size for run in runs for size in run.downloads]
    echo(text_table(header, rows, left=2))
    echo(f"\n{total:,} measurements: {done:,} done, {total - done:,} to do.")
    if any(downloads):
        echo(
            f"Download: up to {format_size(sum(downloads))}. Disk: "
            + ("" if delete_downloads else "the same, or with --delete-downloads ")
            + f"{format_size(max(downloads))} for the largest checkpoint; {format_size(free_disk())} is free."
        )
    else:
        echo("Download: no weights need to be fetched. Disk: only the database grows.")
    echo(f"Memory: about {format_size(max(run.memory for run in runs))}, or less with --max-memory.")


def _print_profiles(path: Path, outcome: "Evaluated") -> None:
    from bbp.analyses.tables.choosing import evaluated_tables
    from bbp.store import status
    from bbp.store.database import open_database

    names = dict.fromkeys(run.trajectory for run in outcome.profiles)
    tables: list[Any] = []
    with open_database(path) as db:
        for name in names:
            requested = [run for run in outcome.profiles if run.trajectory == name]
            runs = list(dict.fromkeys(run.run for run in requested))
            tables += evaluated_tables(db, name, runs, [x for run in requested for x in run.domains])
        notes = status.notes(db)
        warnings = [x for name in names for x in status.warnings(db, name, with_failures=False)]
    for text in render(tables):
        echo(text)
    if any("disagreement" in table.title or "disagreement" in table.header for table in tables):
        echo("Disagreement is the share of predictions that change, so a higher value is a larger effect.")
    if tables:
        echo("Next, run bbp stats for the findings in words, or bbp report for a page with figures.")
    for name in sorted(names.keys() & notes.keys()):
        echo(f"{name}: {notes[name]}")
    log_warnings(warnings)
