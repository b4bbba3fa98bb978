"""Wall time and peak resident memory of whole bbp commands."""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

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
    from bbp.engine.passes import sweep
    from bbp.engine.hardware.kernels.packing import Packer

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
import sys, transformers
from bbp.engine.loading.demo import byte_tokenizer
sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4)
for step in range(1, int(sys.argv[1]) + 1):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(f"out/checkpoint-{step}")
byte_tokenizer().save_pretrained("out")
"""


@dataclass(frozen=True)
class Options:
    """The command line's. Where one is None, each part has its own default."""

    text: str
    model: str | None
    repeats: int | None
    max_memory: str
    checkpoints: int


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


def query(path: str | Path, sql: str) -> list[Any]:
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


def whole(options: Options) -> None:
    model = options.model or "EleutherAI/pythia-160m"
    name = Path(model).name
    folder = downloaded(model)
    rounds = options.repeats or 3
    quick_repeats = options.repeats or 5
    evaluation, loading, outside = ["eval", folder, "--text", options.text], [], []
    for _ in range(rounds):
        Path("bbp.db").unlink(missing_ok=True)
        loading.append(run(f"a script that only loads {name}", folder, repeats=rounds, program=("-c", ONLY_LOADING)))
        seconds = run(f"{name}, 18 windows", *evaluation, program=("-c", TIMED_BBP))
        outside.append(seconds - float(Path("sweep-seconds").read_text()))
    ratio = median(outside) / median(loading)
    click.echo(f"outside its sweep: {median(outside):.2f} s, {ratio:.2f} times the script's {median(loading):.2f} s")
    run("the same again, finished", *evaluation, repeats=quick_repeats)
    run("bbp status", "status", repeats=quick_repeats)
    run("bbp --help", "--help", repeats=quick_repeats)


def scaling(options: Options) -> None:
    model = options.model or "EleutherAI/pythia-70m"
    downloaded(model)
    for windows in (18, 180):
        path = f"{windows}.db"
        flags = ["--text", options.text, "--windows-per-seed", windows // 3, "--db", path]
        run(f"{Path(model).name}, {windows} windows", "eval", model, *flags)
        [(rows,)] = query(path, "SELECT count(*) FROM window_counts")
        click.echo(f"  which stores {rows:,} rows")


def streaming(options: Options) -> None:
    model = options.model or "EleutherAI/pythia-1.4b"
    downloaded(model)
    label = f"{Path(model).name}, 2 windows"
    evaluation = ["eval", model, "--text", options.text, "--text-seeds", 11, "--windows-per-seed", 2]
    in_memory = run(f"{label}, in memory", *evaluation, "--db", "whole.db")
    budget = ["--max-memory", options.max_memory]
    streamed = run(f"{label}, {' '.join(budget)}", *evaluation, "--db", "streamed.db", *budget)
    if not query("streamed.db", "SELECT 1 FROM executions WHERE json_extract(environment, '$.streamed')"):
        raise click.ClickException(f"{model} fits into {options.max_memory} without streaming. Lower --max-memory.")
    rows = [query(path, "SELECT * FROM window_counts ORDER BY block, window") for path in ("whole.db", "streamed.db")]
    click.echo(f"streamed: {streamed / in_memory - 1:+.0%} in time; identical rows: {rows[0] == rows[1]}")


def watching(options: Options) -> None:
    repeats = options.repeats or 5
    run(f"saving {options.checkpoints} tiny checkpoints", options.checkpoints, program=("-c", TINY_RUN))
    evaluation = ["eval", "out", "--text", options.text, "--length", 32]
    run("measuring them", *evaluation)
    [(rows,)] = query("bbp.db", "SELECT count(*) FROM window_counts")
    click.echo(f"  which stores {rows:,} rows")
    run("bbp eval, finished", *evaluation, repeats=repeats)
    run("bbp eval --watch --idle 0s, finished", *evaluation, "--watch", "--idle", "0s", repeats=repeats)


PARTS: dict[str, Callable[[Options], None]] = {part.__name__: part for part in (whole, scaling, streaming, watching)}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--text", default="demo-general", help="An absolute path, or a corpus's name.")
@click.option("--model", help="An absolute path, or a hub id.  [default: a Pythia model that suits the part]")
@click.option("--repeats", type=int, help="Of whole and watching.  [default: 3, or 5 for a quick command]")
@click.option("--max-memory", default="2GB", help="For streaming.")
@click.option("--checkpoints", default=200, help="For watching.")
def main(parts: list[str], **options: Any) -> None:
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[part](Options(**options))


if __name__ == "__main__":
    main()
