"""bbp stats on invented databases: of the paper's size, and far larger."""

import csv
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import click
import numpy as np
from commands import query, run
from growth import make_database

from bbp.core.interventions import BYPASS
from bbp.core.metrics import METRICS
from bbp.core.settings import Experiment
from bbp.core.windows import Windows
from bbp.store import catalog, measurements
from bbp.store.database import open_database, transaction

PAPER = [(16, 3), (32, 3), (40, 1), (24, 3), (24, 1)]  # blocks and domains: 1,290 measurements at five checkpoints
GENERATOR = np.random.default_rng(0)


@dataclass(frozen=True)
class Sizes:
    copies: int
    checkpoints: int
    blocks: int


def show_analyses(path: str | Path) -> None:
    """bbp stats passes over an analysis that the data does not allow, and would then only seem quick."""
    names = [name for (name,) in query(path, "SELECT DISTINCT analysis FROM results ORDER BY 1")]
    click.echo(f"  with results of {', '.join(names)}")


def profiles(copies: int) -> None:
    path = Path(f"{copies}.csv")
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["trajectory", "domain", "step", "block", "window", "positions", "disagreements", *METRICS[1:]])
        for index, (blocks, domains) in enumerate(PAPER * copies):
            shares = GENERATOR.uniform(0.2, 0.5, (domains, 1, blocks - 2, 1)) + GENERATOR.normal(
                0, 0.03, (5, blocks - 2, 1)
            )
            for (domain, step, block, window), count in np.ndenumerate(GENERATOR.binomial(256, shares.repeat(18, -1))):
                writer.writerow(
                    [f"model{index}", f"domain{domain}", step, block + 1, window, 256, count, *GENERATOR.random(4) / 2]
                )
    subprocess.run(
        [sys.executable, "-m", "bbp", "import", path, "--db", f"{copies}.db"], check=True, capture_output=True
    )
    run(f"bbp stats, {1290 * copies:,} measurements of 18 windows", "stats", "--db", f"{copies}.db")
    show_analyses(f"{copies}.db")


def perturbations() -> None:
    windows = Windows((11, 23, 37), tuple(range(0, 18_000, 1000)), np.zeros((18, 257), np.int64), ())
    fields = [*METRICS[1:], "intact_nll", "intact_margin", "r_nat", "r_target", "r_exec", "r_final", "readout_cosine"]
    jobs = [BYPASS.conditions(12), Experiment("matched").conditions(12), Experiment("directions").conditions(12)]
    with open_database(Path("bbp.db"), create=True) as db, transaction(db):
        trajectory = catalog.register_trajectory(db, "model", 12, "float32", None)
        context = catalog.register_context(db, trajectory, "text", windows, catalog.Origin("", "", 0, "", ""))
        execution = measurements.save_execution(db, "none", {})
        for name in "123456":
            pair = [catalog.register_checkpoint(db, trajectory, name, f"step{x}", (0, x), None) for x in (1, 2)]
            for own, conditions in product((0, 1), jobs):
                partner = None if conditions is jobs[0] else pair[1 - own]
                task = measurements.Task(pair[own], context, tuple(conditions), partner, per_token=True)
                measurements.request(db, task)
                for condition in conditions:
                    names = fields + [f"r_after_{x}" for x in range(condition.block + 1, 12) if partner]
                    values = {x: GENERATOR.uniform(0.01, 1, (18, 256)).astype(np.float32) for x in names}
                    values |= dict.fromkeys(("excluded", "ambiguous"), 0 * values["js"])
                    values["disagreement"] = values["kl"].round()
                    measurements.save_batch(db, task, range(18), {condition: values}, execution)
    run("bbp stats, 6 runs with both experiments and strata", "stats")
    show_analyses("bbp.db")


def paper(sizes: Sizes) -> None:
    for copies in sorted({1, sizes.copies}):
        profiles(copies)
    perturbations()


def large(sizes: Sizes) -> None:
    """3 texts, 3 runs and 90 windows."""
    make_database(Path("bbp.db"), checkpoints=sizes.checkpoints, blocks=sizes.blocks)
    run("bbp stats", "stats")
    show_analyses("bbp.db")
    run("bbp stats again, with its results stored", "stats")
    run("bbp report", "report")


def long(sizes: Sizes) -> None:
    """One run on one text, with 18 windows."""
    for checkpoints in (sizes.checkpoints, 10 * sizes.checkpoints):
        path = Path(f"{checkpoints}.db")
        make_database(path, checkpoints=checkpoints, blocks=sizes.blocks, domains=1, runs=1, windows=18)
        before = path.stat().st_size
        run(f"bbp stats persistence, {checkpoints:,} checkpoints", "stats", "persistence", "--db", path)
        click.echo(f"  which adds {(path.stat().st_size - before) / 1e6:.1f} MB to the database")
        show_analyses(path)


PARTS = {"paper": paper, "large": large, "long": long}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--copies", default=10, help="For paper, which also runs on this many times the paper's measurements.")
@click.option("--checkpoints", default=154, help="For large and long. long also runs on ten times as many.")
@click.option("--blocks", default=32, help="For large and long.")
def main(parts: list[str], **sizes: int) -> None:
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[part](Sizes(**sizes))


if __name__ == "__main__":
    main()
