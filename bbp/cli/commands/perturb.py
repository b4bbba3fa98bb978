"""`bbp perturb`"""

from pathlib import Path
from typing import Any

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option, options_for, refuse_options
from bbp.cli.output import echo
from bbp.core.declaring import given_for
from bbp.core.interventions import EXPERIMENTS
from bbp.core.settings import Experiment, Resources


@click.command("perturb", short_help="Run a controlled experiment on two checkpoints.")
@click.argument("name", type=click.Choice(list(EXPERIMENTS)))
@click.option("--trajectory", metavar="NAME", help="Only this trajectory.")
@click.option("--pair", nargs=2, metavar="EARLY FINAL", help="Checkpoint names or steps.  [default: first and last]")
@options_for("perturb", Experiment, Resources)
@db_option
def command(db: Path, name: str, trajectory: str | None, pair: tuple[str, str] | None, **options: Any) -> None:
    """Perturb the first and last evaluated checkpoint of each run by the same relative amount.

    `matched` goes along each block's missing update, and tells a larger update from more sensitive
    later blocks. `directions` compares that direction with random and permuted ones.
    """
    from bbp.measure.perturb import perturb
    from bbp.measure.progress import Failures

    resources = Resources.among(options)
    experiment = Experiment(name, pair, **given_for(Experiment, options))
    refuse_options(["seeds", "shift"] if name == "matched" else ["scales"], f"on {name}")
    failures = Failures()
    rows = [
        [x.trajectory, x.run, x.domain, x.early, x.final, f"{x.positions:,}", f"{x.excluded:,}"]
        for x in perturb(db, trajectory, experiment, resources, failures)
    ]
    if rows:
        echo(text_table(["trajectory", "run", "domain", "early", "final", "perturbed", "excluded"], rows, left=5))
    failures.require_success()
    same_pair = f" --pair {' '.join(pair)}" if pair else ""
    echo(f"Every check passed. Next: bbp stats {name}{same_pair}", err=True)
