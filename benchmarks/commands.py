"""Wall time and peak resident memory of whole bbp commands."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, closing
from pathlib import Path
from statistics import median

import click

from bbp.inputs.checkpoints.fetching import Fetcher


def run(label: str, *arguments: object, repeats: int = 1) -> float:
    """Keep this process small: a child's peak starts from its parent's size."""
    times, peak = [], 0
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "bbp", *map(str, arguments)], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
            peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
            if status:
                log.seek(0)
                raise click.ClickException(log.read())
    click.echo(f"{label:58} {median(times):8.2f} s {peak / 1e9:6.2f} GB")
    return median(times)


def downloaded(name: str) -> Path:
    return Fetcher(delete=False, with_code=False).fetch(f"EleutherAI/{name}@main", None)[0].folder


def whole(text: str) -> None:
    downloaded("pythia-160m")
    evaluation = ["eval", "EleutherAI/pythia-160m", "--text", text]
    run("Pythia-160M, 18 windows", *evaluation)
    run("the same again, finished", *evaluation, repeats=5)
    run("bbp status", "status", repeats=5)
    run("bbp --help", "--help", repeats=5)


def scaling(text: str) -> None:
    for step in range(10):
        shutil.copytree(downloaded("pythia-70m"), f"run/step{step}")
    for windows in (18, 180):
        run(
            f"Pythia-70M, {windows} windows",
            "eval",
            "run/step0",
            "--text",
            text,
            "--windows-per-seed",
            windows // 3,
            "--db",
            windows,
        )
    for count in (1, 10):
        run(
            f"Pythia-70M, 3 windows, checkpoints: {count}",
            "eval",
            "run",
            "--count",
            count,
            "--text",
            text,
            "--windows-per-seed",
            1,
            "--db",
            count,
        )


def streaming(text: str) -> None:
    downloaded("pythia-1.4b")
    evaluation = ["eval", "EleutherAI/pythia-1.4b", "--text", text, "--text-seeds", 11, "--windows-per-seed", 2]
    in_memory = run("Pythia-1.4B, 2 windows, in memory", *evaluation, "--db", "whole.db")
    streamed = run(
        "Pythia-1.4B, 2 windows, --max-memory 2GB", *evaluation, "--db", "streamed.db", "--max-memory", "2GB"
    )
    rows = []
    for path in ("whole.db", "streamed.db"):
        with closing(sqlite3.connect(path)) as db:
            rows.append(db.execute("SELECT * FROM window_counts ORDER BY block, window").fetchall())
    click.echo(f"streamed: {streamed / in_memory - 1:+.0%} in time; identical rows: {rows[0] == rows[1]}")


PARTS: dict[str, Callable[[str], None]] = {"whole": whole, "scaling": scaling, "streaming": streaming}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--text", default="demo-general", help="An absolute path, or a corpus's name.")
def main(parts: list[str], text: str) -> None:
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[part](text)


if __name__ == "__main__":
    main()
