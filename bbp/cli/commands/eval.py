"""`bbp eval`"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.model_options import model_options
from bbp.cli.options import db_option, given_options, resource_options, take_resources
from bbp.cli.profile_tables import print_profiles
from bbp.cli.run_options import run_options
from bbp.cli.text_options import texts_option, window_options
from bbp.core.errors import BbpError
from bbp.core.interventions import describe_kinds
from bbp.core.settings import Evaluation
from bbp.core.sizes import format_size
from bbp.inputs.launchers import Shard, parse_shard
from bbp.report.table_formats import text_table

if TYPE_CHECKING:
    from bbp.jobs.dry_run import Forecast

log = logging.getLogger(__name__)


@click.command("eval", short_help="Measure the profiles of checkpoints.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--study", metavar="NAME|FILE", help="Run a shipped study or a TOML file, in place of SOURCEs.")
@texts_option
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
@click.option("--dry-run", is_flag=True, help="Print the work and what it needs, and stop.")
@db_option
def command(db: Path, study: str | None, shard: str | None, dry_run: bool, **options: Any) -> None:
    """Bypass each block of each checkpoint, and store how the predictions change.

    A SOURCE is a hub id, id@revision, a model folder or a folder of checkpoint folders. The sources of
    one call make one run. Running the same command again does only what is missing.
    """
    given = given_options()
    resources = take_resources(options)
    evaluations = _evaluations(study, options, given)
    share = Shard() if shard is None else parse_shard(shard)
    if shard == "auto" or (shard and "db" not in given):
        db = share.database(db)
        log.info(f"Shard {share.index} of {share.count} writes to {db}.")
    with ExitStack() as stack:
        if share.gpu is not None:  # torchrun started this process
            from bbp.engine.devices import device_for_rank
            from bbp.engine.torchrun import failing_last

            stack.enter_context(failing_last())
            if resources.device in ("auto", "cuda"):
                resources = replace(resources, device=device_for_rank(resources.device, share.gpu))
        if dry_run:
            from bbp.jobs.dry_run import forecast

            _print_forecast(list(forecast(db, evaluations, resources, share)), resources.delete_downloads)
            return
        from bbp.jobs.evaluate import run_evaluations

        outcome = run_evaluations(db, evaluations, resources, share)
        if outcome.profiles:
            print_profiles(db, outcome)
        outcome.require_success()


def _evaluations(study: str | None, options: dict[str, Any], given: frozenset[str]) -> list[Evaluation]:
    if study is None:
        if not options["sources"]:
            raise BbpError("Give a SOURCE, as in bbp eval EleutherAI/pythia-70m, or a --study.")
        return [Evaluation(**options, explicit=given)]
    if options["sources"] or given & {"trajectory", "run"}:
        raise BbpError("A study names its own sources, trajectories and runs. Give those or --study, not both.")
    from bbp.inputs.study import read_study, with_changes

    return with_changes(read_study(study), {name: options[name] for name in options.keys() & given - {"sources"}})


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
        "streamed",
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
    click.echo(text_table(header, rows, left=2))
    click.echo(f"\n{total:,} measurements: {done:,} done, {total - done:,} to do.")
    if any(downloads):
        click.echo(
            f"Download: up to {format_size(sum(downloads))}. Disk: "
            + ("" if delete_downloads else "the same, or with --delete-downloads ")
            + f"{format_size(max(downloads))} for the largest checkpoint; {format_size(free_disk())} is free."
        )
    else:
        click.echo("Download: no weights. Disk: only the database.")
    click.echo(f"Memory: about {format_size(max(run.memory for run in runs))}, or less with --max-memory.")
