"""`bbp eval`"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from bbp.cli.options import db_option, resource_options, take_resources, window_options
from bbp.cli.table import text_table
from bbp.errors import BbpError
from bbp.inputs.settings import Evaluation
from bbp.inputs.shards import Shard, parse_shard
from bbp.sizes import format_size
from bbp.vocabulary import METRICS

if TYPE_CHECKING:
    from bbp.dry_run import Forecast
    from bbp.evaluate import Outcome

log = logging.getLogger(__name__)

CHECKPOINTS_PER_TABLE = 8


@click.command("eval", short_help="Measure the profiles of checkpoints.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--study", metavar="NAME|FILE", help="Run a shipped study or a TOML file, in place of SOURCEs.")
@click.option(
    "--text",
    "texts",
    multiple=True,
    metavar="[DOMAIN=]TEXT",
    help="A file, a folder, - for standard input, or wikitext-2, gsm8k or humaneval. Repeatable."
    "  [default: prose from Python's manual]",
)
@click.option("--trajectory", metavar="NAME", help="The name to store under.  [default: the first source's]")
@click.option("--run", default=Evaluation.run, metavar="NAME", help="Which training run of the trajectory this is.")
@click.option("--match", metavar="PATTERN", help="Only branches or checkpoint folders like this, as in 'stage1-*'.")
@click.option("--count", type=int, help="Only this many of them, spread over training.")
@window_options
@click.option("--per-token", is_flag=True, help="Keep per-token values, which bbp stats strata needs.")
@click.option(
    "--intervention",
    "interventions",
    multiple=True,
    metavar="NAME",
    help="Also bypass attention, mlp, or span:N blocks in a row. Repeatable.",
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
    context = click.get_current_context()
    given = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    resources = take_resources(options)
    evaluations = _evaluations(study, options, given)
    share = Shard() if shard is None else parse_shard(shard)
    if shard == "auto" or (shard and "db" not in given):
        db = share.database(db)
        log.info(f"Shard {share.index} of {share.count} writes to {db}.")
    with ExitStack() as stack:
        if share.gpu is not None:  # torchrun started this process
            from bbp.engine.devices import device_for_rank
            from bbp.engine.ranks import failing_last

            stack.enter_context(failing_last())
            if resources.device in ("auto", "cuda"):
                resources = replace(resources, device=device_for_rank(resources.device, share.gpu))
        if dry_run:
            from bbp.dry_run import forecast

            _print_forecast(list(forecast(db, evaluations, resources, share)), resources.delete_downloads)
            return
        from bbp.evaluate import run_evaluations

        outcome = run_evaluations(db, evaluations, resources, share)
        if outcome.profiles:
            _print_profiles(db, outcome)
        outcome.require_success()


def _evaluations(study: str | None, options: dict[str, Any], given: set[str]) -> list[Evaluation]:
    if study is None:
        if not options["sources"]:
            raise BbpError("Give a SOURCE, as in bbp eval EleutherAI/pythia-70m, or a --study.")
        return [Evaluation(**options)]
    if options["sources"] or given & {"trajectory", "run"}:
        raise BbpError("A study names its own sources, trajectories and runs. Give those or --study, not both.")
    from bbp.inputs.study import read_study, with_changes

    return with_changes(read_study(study), {name: options[name] for name in options.keys() & given - {"sources"}})


def _print_profiles(path: Path, outcome: "Outcome") -> None:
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


def _print_forecast(runs: Sequence["Forecast"], delete_downloads: bool) -> None:
    from bbp.inputs.fetching import free_disk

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
