"""Wall time and peak resident memory of whole bbp commands."""

import os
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

from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.contents import Contents
from bbp.inputs.checkpoints.snapshots import describe

# bbp's command line, which also writes down how long its sweeps took, less the packing of the head.
TIMED_BBP = """
import pathlib, time
from bbp.cli import main
from bbp.measure.measuring import Measurer

seconds, real = [], Measurer.__init__

def timed(work, sign):
    def call(*arguments, **options):
        start = time.perf_counter()
        result = work(*arguments, **options)
        seconds.append(sign * (time.perf_counter() - start))
        pathlib.Path("sweep-seconds").write_text(str(sum(seconds)))
        return result
    return call

def loaded(*arguments):  # by then the command itself has imported the engine
    from bbp.engine import sweep
    from bbp.engine.kernels.packing import Packer

    Measurer.__init__ = real
    sweep.measure, Packer.head_forwards = timed(sweep.measure, 1), timed(Packer.head_forwards, -1)
    real(*arguments)

Measurer.__init__ = loaded
main()
"""
ONLY_LOADING = """
import sys, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
"""
TINY_RUN = """
import transformers
from bbp.engine.demo import byte_tokenizer
sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4)
for step in range(1, 201):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(f"out/checkpoint-{step}")
byte_tokenizer().save_pretrained("out")
"""


def run(label: str, *arguments: object, repeats: int = 1, program: tuple[str, ...] = ("-m", "bbp")) -> float:
    """Keep this process small: a child's peak starts from its parent's size."""
    times, peak = [], 0
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, *program, *map(str, arguments)], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
            peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
            if status:
                log.seek(0)
                raise click.ClickException(log.read())
    click.echo(f"{label:58} {median(times):8.2f} s {peak / 1e9:6.2f} GB")
    return median(times)


def downloaded(source: str) -> Path:
    return Contents.of(describe(address_of(source))).snapshot.folder


def whole(text: str) -> None:
    folder = downloaded("EleutherAI/pythia-160m")
    evaluation, loading, outside = ["eval", folder, "--text", text], [], []
    for _ in range(3):
        Path("bbp.db").unlink(missing_ok=True)
        loading.append(run("a script that only loads Pythia-160M", folder, repeats=3, program=("-c", ONLY_LOADING)))
        seconds = run("Pythia-160M, 18 windows", *evaluation, program=("-c", TIMED_BBP))
        outside.append(seconds - float(Path("sweep-seconds").read_text()))
    ratio = median(outside) / median(loading)
    click.echo(f"outside its sweep: {median(outside):.2f} s, {ratio:.2f} times the script's {median(loading):.2f} s")
    run("the same again, finished", *evaluation, repeats=5)
    run("bbp status", "status", repeats=5)
    run("bbp --help", "--help", repeats=5)


def scaling(text: str) -> None:
    downloaded("EleutherAI/pythia-70m")
    for windows in (18, 180):
        flags = ["--text", text, "--windows-per-seed", windows // 3, "--db", windows]
        run(f"Pythia-70M, {windows} windows", "eval", "EleutherAI/pythia-70m", *flags)


def streaming(text: str) -> None:
    downloaded("EleutherAI/pythia-1.4b")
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


def watching(text: str) -> None:
    run("saving 200 tiny checkpoints", program=("-c", TINY_RUN))
    evaluation = ["eval", "out", "--text", text, "--length", 32]
    run("measuring them", *evaluation)
    run("bbp eval, finished", *evaluation, repeats=5)
    run("bbp eval --watch --idle 0s, finished", *evaluation, "--watch", "--idle", "0s", repeats=5)


PARTS: dict[str, Callable[[str], None]] = {part.__name__: part for part in (whole, scaling, streaming, watching)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--text", default="demo-general", help="An absolute path, or a corpus's name.")
def main(parts: list[str], text: str) -> None:
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[part](text)


if __name__ == "__main__":
    main()
