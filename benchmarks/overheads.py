"""What bbp spends beside its sweep: on each further checkpoint, and on each record during training."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in the command, before torch first allocates

import click
import torch
import transformers
from commands import downloaded

import bbp
from bbp.core.interventions import BYPASS
from bbp.core.settings import Evaluation
from bbp.engine import sweep
from bbp.engine.model import opened
from bbp.evaluate import evaluate
from bbp.jobs.monitoring import CHEAP_WINDOWS
from bbp.jobs.texts import windows_of_text
from bbp.stats.ordering import spearman

FURTHER_CHECKPOINTS, TRAINING_BATCH = 3, (4, 256)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def bare_sweep(module: Any, windows: Any, *, is_borrowed: bool) -> float:
    """After a small one, which warms up the kernels."""
    with opened(module, is_borrowed=is_borrowed) as model:
        conditions = BYPASS.conditions(len(model.blocks))
        sweep.measure(model, windows.batch([0]), conditions[-1:])
        return seconds(lambda: sweep.measure(model, windows.batch(range(len(windows))), conditions))


def further_checkpoint(folder: Path, text: str, repeats: int) -> None:
    """A run's time with more checkpoints, less its time with one, less the sweeps. Each has two windows."""
    placing: dict[str, Any] = {"text_seeds": (11,), "windows_per_seed": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    windows, _ = windows_of_text(text, tokenizer, None, Evaluation(("any",), **placing))
    for step in range(1 + FURTHER_CHECKPOINTS):
        shutil.copytree(folder, f"run/step{step}")
    ids, costs, baselines = torch.from_numpy(windows.tokens[:1, :-1]), [], []
    run = partial(evaluate, "run", texts={"text": text}, device="cpu", **placing)
    run(count=1, db="warm.db")
    for repeat in range(repeats):
        with torch.inference_mode():
            baselines.append(seconds(lambda: load(folder)(ids)))
        one, more = (seconds(partial(run, count=x, db=f"{repeat}-{x}.db")) for x in (1, 1 + FURTHER_CHECKPOINTS))
        costs.append((more - one) / FURTHER_CHECKPOINTS - bare_sweep(load(folder), windows, is_borrowed=False))
    cost, baseline = median(costs), median(baselines)
    click.echo(
        f"a further checkpoint: {cost:.2f} s ({min(costs):.2f} to {max(costs):.2f}) beside its sweep;"
        f" from_pretrained and one forward: {baseline:.2f} s; ratio {cost / baseline:.2f}"
    )


def record(folder: Path, text: str, repeats: int) -> None:
    module, tokenizer = load(folder).train(), transformers.AutoTokenizer.from_pretrained(folder)
    windows, _ = windows_of_text(text, tokenizer, None, Evaluation(("any",), **CHEAP_WINDOWS))  # type: ignore[arg-type]
    monitor, ids = bbp.Monitor(text=text, tokenizer=tokenizer), torch.randint(len(tokenizer), TRAINING_BATCH)
    cheap = monitor.record(module, 0)
    records, sweeps, steps = [], [], []
    for step in range(1, repeats + 1):
        records.append(monitor.record(module, step).seconds)
        sweeps.append(bare_sweep(module, windows, is_borrowed=True))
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
