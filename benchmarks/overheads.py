"""What bbp spends beside its sweep: on each further checkpoint, and on each record during training."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from bbp.inputs.data.reading import TextReader
from bbp.inputs.data.sources import source_at

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in the command, before torch first allocates

import click
import torch
import transformers
from commands import downloaded

import bbp
from bbp.core.interventions import BYPASS
from bbp.core.settings import Evaluation
from bbp.engine.model.opened import Findings, opened
from bbp.engine.passes import sweep
from bbp.evaluate import evaluate
from bbp.live.monitoring import CHEAP_WINDOWS
from bbp.measure.cutting import windows_of_text
from bbp.measure.planning import Plan
from bbp.stats.ranks import spearman

FURTHER_CHECKPOINTS, TRAINING_BATCH = 5, (4, 256)
LOAD_AND_FORWARD = """
import sys, time, torch, transformers

for _ in range(6):
    start = time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    with torch.inference_mode():
        model(torch.randint(model.config.vocab_size, (1, 256)))
    print(time.perf_counter() - start)
    del model
"""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def bare_sweep(module: Any, windows: Any) -> float:
    """After a small one, which warms up the kernels."""
    with opened(module, findings=Findings()) as model:
        conditions = BYPASS.conditions(len(model.blocks))
        sweep.measure(model, windows.batch([0]), conditions[-1:])
        return seconds(lambda: sweep.measure(model, windows.batch(range(len(windows))), conditions))


def costs_beside_sweep(text: str, db: str) -> list[float]:
    """Evaluates the folder `run`. For each checkpoint after the first, all its time less that of a bare sweep.

    So the checks' branches count as cost. To keep the machine's noise out of that difference,
    a bare sweep follows each real one, and both bypass only the two blocks that are checked.
    """
    measure, all_conditions, ends, bare = sweep.measure, Plan.conditions, [], []

    def measure_twice(model: Any, batch: Any, conditions: Any, **options: Any) -> Any:
        values = measure(model, batch, conditions, **options)
        if conditions:
            bare.append(seconds(lambda: measure(model, batch, conditions)))
            ends.append(time.perf_counter())
        return values

    def checked_conditions(plan: Plan, *shape: Any) -> Any:
        first, *_, last = all_conditions(plan, *shape)
        return first, last

    with patch.object(sweep, "measure", measure_twice), patch.object(Plan, "conditions", checked_conditions):
        evaluate("run", texts={"text": text}, device="cpu", text_seeds=(11,), windows_per_seed=2, db=db)
    return [ends[x] - ends[x - 1] - 2 * bare[x] for x in range(1, len(ends))]


def plain_seconds(folder: Path) -> list[float]:
    """In a process of its own, so that bbp's work leaves it no warm memory."""
    lines = subprocess.run(
        [sys.executable, "-c", LOAD_AND_FORWARD, folder], check=True, capture_output=True
    ).stdout.split()
    return list(map(float, lines[1:]))  # the first includes imports


def further_checkpoint(folder: Path, text: str, repeats: int) -> None:
    for step in range(FURTHER_CHECKPOINTS + 1):
        shutil.copytree(folder, f"run/step{step}")
    os.sync()
    costs, plain = [], []
    for repeat in range(repeats):
        costs += costs_beside_sweep(text, f"{repeat}.db")
        plain += plain_seconds(folder)
    click.echo(
        f"a further checkpoint, beside its sweep: {median(costs):.2f} s ({min(costs):.2f} to {max(costs):.2f}),"
        f" the median of {len(costs)}"
    )
    click.echo(
        f"from_pretrained and one forward: {median(plain):.2f} s ({min(plain):.2f} to {max(plain):.2f});"
        f" ratio {median(costs) / median(plain):.2f}"
    )


def record(folder: Path, text: str, repeats: int) -> None:
    module, tokenizer = load(folder).train(), transformers.AutoTokenizer.from_pretrained(folder)
    settings = Evaluation(("any",), **CHEAP_WINDOWS)  # type: ignore[arg-type]
    windows, _ = windows_of_text(TextReader().read(source_at(text), settings), tokenizer, None, None, settings)
    monitor, ids = bbp.Monitor(text=text, tokenizer=tokenizer), torch.randint(len(tokenizer), TRAINING_BATCH)
    cheap = monitor.record(module, 0)
    records, sweeps, steps = [], [], []
    for step in range(1, repeats + 1):
        records.append(monitor.record(module, step).seconds)
        sweeps.append(bare_sweep(module, windows))
        steps.append(seconds(lambda: module(ids, labels=ids).loss.backward()))
    tokens = ids.numel() * median(records) / median(steps)
    click.echo(
        f"a record: {median(records):.2f} s; its bare sweep: {median(sweeps):.2f} s;"
        f" ratio {median(records) / median(sweeps):.2f}\n"
        f"a forward and backward pass on {ids.numel():,} tokens: {median(steps):.2f} s,"
        f" so a record costs as much as training on {tokens:,.0f} tokens"
    )
    other = bbp.profile(module, text=text, tokenizer=tokenizer, text_seeds=[1], length=128)
    rho = spearman(cheap["disagreement"].round(12), other["disagreement"].round(12))
    click.echo(f"its rank correlation with six other windows: {rho:.2f}")


PARTS = {"checkpoint": further_checkpoint, "record": record}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", default="EleutherAI/pythia-160m")
@click.option("--text", default="demo-general", help="An absolute path, or a corpus's name.")
@click.option("--repeats", default=3)
def main(parts: list[str], model: str, text: str, repeats: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    folder = downloaded(model)
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            PARTS[part](folder, text, repeats)


if __name__ == "__main__":
    main()
