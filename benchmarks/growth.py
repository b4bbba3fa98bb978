"""How the commands that move measurements cope with a large study: by default 3.7 million invented rows."""

import sqlite3
import tempfile
import time
from contextlib import chdir, closing
from itertools import product
from pathlib import Path

import click
import numpy as np
from commands import query, run

from bbp.core.metrics import MEAN_COLUMNS

POSITIONS = 256


def write_csv(
    path: Path, checkpoints: int = 154, blocks: int = 32, domains: int = 3, runs: int = 3, windows: int = 90
) -> int:
    """Window counts with every metric, from a profile that drifts through training. Returns the number of rows."""
    generator, interior = np.random.default_rng(0), blocks - 2
    places = list(product(range(1, interior + 1), range(windows)))
    with path.open("w") as file:
        file.write(f"trajectory,run,domain,step,block,window,positions,disagreements,{','.join(MEAN_COLUMNS)}\n")
        for own_run, domain in product(range(runs), range(domains)):
            shares = generator.uniform(0.2, 0.5, interior)
            for step in range(0, 1000 * checkpoints, 1000):
                shares = np.clip(shares + generator.normal(0, 0.005, interior), 0.05, 0.95)
                counts = generator.binomial(POSITIONS, shares.repeat(windows))
                means = counts[:, None] / POSITIONS * generator.uniform(0.5, 1, (len(counts), len(MEAN_COLUMNS)))
                start = f"model,{own_run},domain{domain},{step}"
                for (block, window), count, own in zip(places, counts, means.round(7).tolist(), strict=True):
                    file.write(f"{start},{block},{window},{POSITIONS},{count},{','.join(map(str, own))}\n")
    return runs * domains * checkpoints * len(places)


def make_database(path: Path, **sizes: int) -> None:
    """Through bbp import, whose time and memory are printed. `sizes` are those of `write_csv`."""
    table = path.with_suffix(".csv")
    rows = write_csv(table, **sizes)
    run(f"bbp import, {rows:,} rows", "import", table, "--db", path)
    table.unlink()


def plain_copy(source: str, target: str) -> None:
    """Time SQLite's own copy of the measurements into a merged database, after emptying that."""
    with closing(sqlite3.connect(target)) as db:
        db.executescript(f"DELETE FROM measurements; VACUUM; ATTACH '{source}' AS other")
        start = time.perf_counter()
        db.executescript("INSERT INTO measurements SELECT * FROM other.measurements")
    click.echo(f"{'a plain INSERT ... SELECT':58} {time.perf_counter() - start:8.2f} s")


@click.command()
@click.option("--checkpoints", default=154, show_default=True)
def main(checkpoints: int) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_database(Path("bbp.db"), checkpoints=checkpoints)
        run("bbp status", "status")
        run("bbp export profiles", "export", "profiles", "--out", "out.csv")
        run("bbp export window_counts", "export", "window_counts", "--out", "out.csv")
        run("bbp merge, into a new database", "merge", "bbp.db", "--db", "copy.db")
        run("bbp merge, of rows that are all there", "merge", "bbp.db", "--db", "copy.db")
        [(rows,)] = query("copy.db", "SELECT count(*) FROM measurements")
        click.echo(f"  which leaves {rows:,} rows")
        run("bbp compare", "compare", "copy.db")
        plain_copy("bbp.db", "copy.db")


if __name__ == "__main__":
    main()
