"""Invented measurements of any shape, as CSV for `bbp import`, and a tiny run with every experiment."""

import csv
from itertools import product
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from tiny import SMALL, save_run, write_text

from bbp.cli import main

POSITIONS = 256


def rising(checkpoint, block):
    """Deeper blocks respond more, in the same order throughout, and all of them rise."""
    return 0.1 + 0.5 * block + 0.2 * checkpoint


def write_counts(
    path="counts.csv",
    *,
    share=rising,
    trajectory="model",
    runs=("0",),
    domains=("web",),
    checkpoints=3,
    blocks=8,
    windows=6,
    noise=True,
    columns=lambda index: {},
):
    """`share` takes a checkpoint's and a block's place, from 0 to 1. With no `windows`, rows are pooled."""
    generator, rows = np.random.default_rng(0), []
    for run, domain, index, block in product(runs, domains, range(checkpoints), range(1, blocks - 1)):
        chance = share(index / max(1, checkpoints - 1), (block - 1) / max(1, blocks - 3))
        for window in range(windows) or [""]:
            count = generator.binomial(POSITIONS, chance) if noise else round(POSITIONS * chance)
            place = {"trajectory": trajectory, "run": run, "domain": domain, "step": 1000 * (index + 1)}
            counts = {"positions": POSITIONS, "disagreements": count, "kl": count * 1e-7}
            rows.append({**place, **columns(index), "block": block, "window": window, **counts})
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def load(bbp, counts, *, pooled=False, first_step=0, name="model", domain="text", keep=lambda *index: True):
    """Import disagreement counts [checkpoint, block, window]. `keep` says which of their indices to write."""
    with Path("counts.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["trajectory", "domain", "step", "block", *["window"] * (not pooled), "positions", "disagreements"]
        )
        for (step, block, *window), count in np.ndenumerate(counts.sum(-1) if pooled else counts):
            if keep(step, block, *window):
                writer.writerow(
                    [
                        name,
                        domain,
                        first_step + step,
                        block + 1,
                        *window,
                        256 * (counts.shape[2] if pooled else 1),
                        count,
                    ]
                )
    bbp("import", "counts.csv")


def load_course(bbp, name="model", *, runs=("0",), steps=None, names=None, stages=None, domain="text", **columns):
    """Import runs with two like windows. Each column broadcasts to [run, checkpoint, block], from block 1 on."""
    columns = {"disagreement": 0.25, **columns}
    *arrays, _ = np.broadcast_arrays(*columns.values(), np.empty((len(runs), 1, 1)))
    rows = []
    for (run, index, block), window in product(np.ndindex(arrays[0].shape), (0, 1)):
        step = steps[index] if steps else 100 * index
        values = {key: x[run, index, block] for key, x in zip(columns, arrays, strict=True)}
        values["disagreements"] = round(10**6 * values.pop("disagreement"))
        place = {"trajectory": name, "run": runs[run], "domain": domain, "block": block + 1, "window": window}
        place |= {"checkpoint": names(runs[run], step) if names else f"step{step}", "step": step}
        rows.append({**place, "stage": stages[index] if stages else 0, "positions": 10**6, **values})
    with Path("course.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    bbp("import", "course.csv")


def experiments(tmp_path_factory):
    """A database with one run, evaluated, perturbed, pruned and analysed. Made once a process: copy it."""
    folder = tmp_path_factory.getbasetemp() / "experiments"
    db = folder / "bbp.db"
    if not folder.exists():
        folder.mkdir()
        run, text = save_run(folder / "tiny", (10, 20), blocks=6), ["--text", write_text(folder / "text.txt")]
        for command in (
            ["eval", run, *text, "--length", 24, "--windows-per-seed", 4, "--per-token", "--device", "cpu"],
            ["perturb", "matched", "--scales", "0.5,1", "--device", "cpu"],
            ["perturb", "directions", "--seeds", 1, "--device", "cpu"],
            ["prune", run / "checkpoint-20", "--drop", 2, "--trajectory", "cut", *text, *SMALL, "--device", "cpu"],
            ["stats", "--draws", 200],
        ):
            arguments = [*map(str, command), "--db", str(db)]
            result = CliRunner().invoke(main, arguments, env={"BBP_CACHE": str(folder.parent / "cache")})
            assert result.exit_code == 0, result.output
    return db
