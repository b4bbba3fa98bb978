"""How long a quantize:4 profile takes beside a bypass, and whether the blocks that it picks are worth sparing."""

import copy
import os
import time
from pathlib import Path
from statistics import median
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in the command, before torch first allocates

import click
import numpy as np
import scipy.stats
import torch
import transformers

import bbp
from bbp.core.interventions import Intervention, conditions_of
from bbp.core.windows import Windows
from bbp.engine.model.blocks import find_blocks
from bbp.engine.model.opened import opened
from bbp.engine.passes import sweep
from bbp.engine.passes.rounding import input_axes, rounded

BITS = 4
LENGTH = 256
SPARED = 4
REPORTED_WINDOWS = 18


def spread_windows(ids: list[int], count: int) -> np.ndarray:
    return np.array([ids[x : x + LENGTH + 1] for x in np.linspace(0, len(ids) - LENGTH - 1, count, dtype=int)])


def speed(module: Any, ids: list[int], repeats: int) -> None:
    """Time the two sweeps in turn, on two windows, after a small one that warms up the kernels."""
    batch = Windows((0,), (0, LENGTH), spread_windows(ids, 2), ()).batch()
    ways = {"bypass": ["bypass+ends"], "quantize": [f"quantize:{BITS}", f"quantize-all:{BITS}"]}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    with opened(module) as model:
        conditions = {name: conditions_of(map(Intervention.parse, x), len(model.blocks)) for name, x in ways.items()}
        sweep.measure(model, batch, conditions["bypass"][-1:])
        for name in [*ways] * repeats:
            start = time.perf_counter()
            sweep.measure(model, batch, conditions[name])
            seconds[name].append(time.perf_counter() - start)
    bypass, quantize = map(median, seconds.values())
    print(
        f"quantize:{BITS} takes {quantize / bypass:.2f} times as long as the bypass: {quantize:.1f} s, {bypass:.1f} s."
    )


@torch.inference_mode()
def kl_when_sparing(module: Any, windows: np.ndarray, choices: list[list[int]]) -> np.ndarray:
    """Give the KL [choice, window] of copies that really have all the other blocks rounded."""
    copies = [copy.deepcopy(module) for _ in choices]
    for changed, spared in zip(copies, choices, strict=True):
        for block in (x for number, x in enumerate(find_blocks(changed)) if number not in spared):
            for weight, axis in input_axes(block, module.config.hidden_size).items():
                weight.copy_(rounded(weight, BITS, axis) if axis else weight)
    kl = []
    for ids in torch.from_numpy(windows[:, None, :-1]):
        intact, *others = (x(ids).logits[0].log_softmax(1) for x in (module, *copies))
        kl.append([float((intact.exp() * (intact - x)).sum(1).mean()) for x in others])
    return np.transpose(kl)


def sparing(module: Any, ids: list[int], per_seed: int) -> None:
    """Choose blocks in three ways on the first half of the text, and report on the second."""
    half = len(ids) // 2
    options = {"length": LENGTH, "windows_per_seed": per_seed, "bos": "none", "ends": True}
    profile = bbp.profile(module, ids[:half], interventions=[f"quantize:{BITS}"], **options)
    last = len(profile.blocks) - 1
    choices = {
        f"the top four of quantize:{BITS}": sorted(np.argsort(profile.of(f"quantize:{BITS}")["kl"])[-SPARED:].tolist()),
        "the top four of the bypass": sorted(np.argsort(profile["kl"])[-SPARED:].tolist()),
        "the first two and last two": [0, 1, last - 1, last],
        "nothing": [],
    }
    kl = kl_when_sparing(module, spread_windows(ids[half:], REPORTED_WINDOWS), list(choices.values()))
    print("| Spared | Blocks | KL | Above the first row, with its 95% interval |")
    for (name, blocks), own in zip(choices.items(), kl, strict=True):
        low, high = scipy.stats.ttest_rel(own, kl[0]).confidence_interval() if (own != kl[0]).any() else (0, 0)
        gap = f"{(own - kl[0]).mean():.3f} ({low:.3f} to {high:.3f})"
        print(f"| {name} | {', '.join(map(str, blocks))} | {own.mean():.3f} | {gap} |")


@click.command(help=__doc__)
@click.argument("model")
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--repeats", default=3, help="Of each timing. With 0, nothing is timed.")
@click.option("--windows-per-seed", default=3, help="For choosing the blocks. With 0, none are chosen.")
def main(model: str, text: Path, repeats: int, windows_per_seed: int) -> None:
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text.read_text(), add_special_tokens=False, verbose=False).input_ids
    if repeats:
        speed(module, ids, repeats)
    if windows_per_seed:
        sparing(module, ids, windows_per_seed)


if __name__ == "__main__":
    main()
