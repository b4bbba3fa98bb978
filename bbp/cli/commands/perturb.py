"""`bbp perturb`"""

from pathlib import Path
from typing import Any

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option, listed, numbers, refuse_options, resource_options, take_resources
from bbp.cli.output import echo
from bbp.core.interventions import EXPERIMENTS
from bbp.core.settings import Experiment


@click.command("perturb", short_help="Run a controlled experiment on two checkpoints.")
@click.argument("name", type=click.Choice(list(EXPERIMENTS)))
@click.option("--trajectory", metavar="NAME", help="Only this trajectory.")
@click.option("--run", metavar="NAME", help="Only this run.")
@click.option("--domain", "domains", multiple=True, metavar="NAME", help="Only this domain. Repeatable.")
@click.option("--pair", nargs=2, metavar="EARLY FINAL", help="Checkpoint names or steps.  [default: first and last]")
@click.option(
    "--scales",
    default=listed(Experiment.scales),
    callback=numbers(float),
    metavar="S,...",
    help="matched: the sizes, as shares of the common target.",
)
@click.option(
    "--seeds",
    default=listed(Experiment.seeds),
    callback=numbers(int),
    metavar="N,...",
    help="directions: seeds of the random directions.",
)
@click.option("--shift", default=Experiment.shift, help="directions: how far the permuted control moves.")
@resource_options
@db_option
def command(db: Path, trajectory: str | None, **options: Any) -> None:
    """Perturb the first and last evaluated checkpoint of each run by the same relative amount.

    `matched` goes along each block's missing update, and tells a larger update from more sensitive
    later blocks. `directions` compares that direction with random and permuted ones.
    """
    from bbp.measure.perturb import perturb
    from bbp.measure.progress import Failures

    resources = take_resources(options)
    experiment = Experiment(**options)
    refuse_options(["seeds", "shift"] if experiment.name == "matched" else ["scales"], f"on {experiment.name}")
    failures = Failures()
    rows = [
        [x.trajectory, x.run, x.domain, x.early, x.final, f"{x.positions:,}", f"{x.excluded:,}"]
        for x in perturb(db, trajectory, experiment, resources, failures)
    ]
    if rows:
        echo(text_table(["trajectory", "run", "domain", "early", "final", "perturbed", "excluded"], rows, left=5))
    failures.require_success()
    pair = f" --pair {' '.join(experiment.pair)}" if experiment.pair else ""
    echo(f"Every check passed. Next: bbp stats {experiment.name}{pair}", err=True)
