"""`bbp eval`"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.analyses.tables.formats import render, text_table
from bbp.cli.options import (
    answers_option,
    db_option,
    given_options,
    items_option,
    model_options,
    resource_options,
    run_options,
    take_resources,
    tasks_option,
    texts_option,
    window_options,
)
from bbp.cli.output import echo
from bbp.core.errors import log_warnings
from bbp.core.interventions import describe_kinds
from bbp.core.sizes import format_size, parse_duration

if TYPE_CHECKING:
    from bbp.measure.dry_run import Forecast
    from bbp.measure.evaluate import Evaluated


@click.command("eval", short_help="Measure the profiles of checkpoints.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--study", metavar="NAME|FILE", help="Run a shipped study or a TOML file, in place of SOURCEs.")
@texts_option
@tasks_option
@items_option
@answers_option
@run_options
@model_options
@window_options
@click.option("--per-token", is_flag=True, help="Keep per-token values, which bbp stats strata needs.")
@click.option(
    "--intervention",
    "interventions",
    multiple=True,
    metavar="NAME",
    help=f"Measure this too. Repeatable. One of: {describe_kinds()}.",
)
@click.option("--ends", is_flag=True, help="Also measure the first and the last block.")
@resource_options
@click.option("--shard", metavar="I/N|auto", help="Measure a share of the checkpoints, into its own database.")
@click.option("--watch", is_flag=True, help="Follow a training folder, and measure each checkpoint as it appears.")
@click.option("--idle", metavar="TIME", help="Stop watching after this long without a new checkpoint, such as 30m.")
@click.option("--dry-run", is_flag=True, help="Print the work and what it needs, and stop.")
@db_option
def command(
    db: Path,
    sources: tuple[str, ...],
    study: str | None,
    shard: str | None,
    watch: bool,
    idle: str | None,
    dry_run: bool,
    **options: Any,
) -> None:
    """Bypass each block of each checkpoint, and store how the predictions change.

    A SOURCE is a hub id, id@revision, a model folder or a folder of checkpoint folders. The sources of
    one call make one run. Running the same command again does only what is missing.
    """
    from bbp.measure.request import carry_out, evaluations_of

    given, resources = given_options(), take_resources(options)
    evaluations = evaluations_of(sources, study, {name: x for name, x in options.items() if name in given})
    carry_out(
        db,
        evaluations,
        resources,
        shard=shard,
        is_db_named="db" in given,
        watch=watch,
        idle=None if idle is None else parse_duration(idle),
        on_forecast=partial(_print_forecast, delete_downloads=resources.delete_downloads) if dry_run else None,
        on_outcome=_print_profiles,
    )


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
    total, done = sum(run.measurements for run in runs), sum(run.done for run in runs)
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

    with open_database(path) as db:
        names, notes, tables = dict.fromkeys(run.trajectory for run in outcome.profiles), status.notes(db), []
        for name in names:
            requested = [run for run in outcome.profiles if run.trajectory == name]
            runs, domains = (
                list(dict.fromkeys(run.run for run in requested)),
                [x for run in requested for x in run.domains],
            )
            tables += list(evaluated_tables(db, name, runs, domains))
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
