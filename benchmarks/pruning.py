"""bbp prune --repair beside the rules of ShortGPT, SLEB and ReplaceMe, with all four given the same mixture.

    python benchmarks/pruning.py FOLDER CORPORA [--model NAME] [--drop N] [--max-memory SIZE] [--time]

CORPORA is a folder with the files that TEXTS and TASKS name. The three rules are written here from their descriptions,
and their own code is not run. bbp's model is the exported folder. Finished work is kept in FOLDER, so a run resumes.
After each piece of it, the peak memory so far goes to standard error.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from bbp.analyses.tables.formats import markdown_table
from bbp.core.interventions import Call, Condition
from bbp.core.settings import Evaluation, Resources
from bbp.core.windows import Windows
from bbp.engine.hardware import heap
from bbp.engine.model.blocks import find_blocks
from bbp.engine.model.opened import opened
from bbp.engine.passes.generation import Start, generate
from bbp.engine.profiler import profiling
from bbp.inputs.data.reading import read_text
from bbp.inputs.data.sources import source_at, with_sources
from bbp.measure.planning import Plan
from bbp.prune.samples import Samples
from bbp.prune.terms import Request
from bbp.stats.replies import loops

MODELS = {"openai-community/gpt2": 2, "HuggingFaceTB/SmolLM2-135M": 4}  # with how many blocks to drop
TEXTS = {"prose": ("wikitext-2-valid.txt", ()), "code": ("HumanEval.jsonl.gz", ("prompt", "canonical_solution"))}
TASKS = {"LAMBADA": "lambada-test.jsonl", "ARC-Easy": "arc-easy-test.jsonl"}
CHOOSING_WINDOWS, REPORTING_WINDOWS = 1, 4  # for each of three seeds
PROMPT_TOKENS, NEW_TOKENS = 32, 64
Scores = dict[str, list[list[float]]]  # by domain, each window's loss, and whether it is a right answer


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(make()))
        path.with_suffix(".part").replace(path)
        own, of_bbp = (resource.getrusage(x).ru_maxrss / 1e6 for x in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        print(f"{path.name} is done. Peak memory: {own:.2f} GB here, and {of_bbp:.2f} GB in bbp.", file=sys.stderr)
    return json.loads(path.read_text())


def bbp_prune(*arguments: Any) -> bytes:
    command = [sys.executable, "-m", "bbp", "prune", *map(str, arguments), "--device", "cpu"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def load(source: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def first(output: Any) -> Tensor:
    residual: Tensor = output if isinstance(output, Tensor) else output[0]
    return residual


class _DeepEnough(Exception):
    pass


def residuals(model: Any, ids: Tensor, last: int) -> list[Tensor]:
    """[position, width] after each block up to `last`."""
    states = []

    def keep(_block: Any, _args: Any, output: Any) -> None:
        states.append(first(output)[0])
        if len(states) > last:
            raise _DeepEnough

    with ExitStack() as hooks:
        for block in find_blocks(model):
            hooks.enter_context(block.register_forward_hook(keep))
        try:
            model(ids[None], use_cache=False)
        except _DeepEnough:
            return states
    raise AssertionError


def closest_spans(model: Any, selection: list[Windows], count: int) -> list[list[int]]:
    """The first blocks of all spans of one block, and of `count`, by falling cosine between their input and output."""
    blocks = len(find_blocks(model))
    domains = []
    for windows in selection:
        rows = [torch.from_numpy(row) for window in windows.batch().contents for row in window.rows[0]]
        domains.append(torch.cat([torch.stack(residuals(model, ids, blocks - 1)) for ids in rows], dim=1))

    def closest_first(size: int) -> list[int]:
        def cosine(start: int) -> float:
            return sum(float(torch.cosine_similarity(x[start - 1], x[start + size - 1]).mean()) for x in domains)

        return sorted(range(1, blocks - size), key=cosine, reverse=True)

    return [closest_first(1), closest_first(count)]


def sleb_step(model: Any, selection: list[Windows], chosen: list[int]) -> list[int]:
    """Also drop the block that leaves the lowest loss."""
    candidates = [[*chosen, block] for block in range(1, len(find_blocks(model)) - 1) if block not in chosen]
    with profiling(model) as profiler:
        found = [profiler.measure(x.batch(), list(map(Condition.dropping, candidates))).values for x in selection]

    def loss(blocks: list[int]) -> float:
        return float(sum(np.mean([x.mean() for x in each[Condition.dropping(blocks)]["nll_change"]]) for each in found))

    return min(candidates, key=loss)


def replaceme_map(model: Any, windows: Tensor, span: list[int]) -> Tensor:
    """The least-squares map from the MLP output before the span to what the span adds."""
    outputs: list[Tensor] = []
    gram, cross = torch.zeros(2, *[model.config.hidden_size] * 2, dtype=torch.float64)
    with find_blocks(model)[span[0] - 1].mlp.register_forward_hook(lambda _mlp, _args, x: outputs.append(x[0])):
        for ids in windows:
            states, x = residuals(model, ids, span[-1]), outputs.pop().double()
            gram += x.T @ x
            cross += x.T @ (states[span[-1]] - states[span[0] - 1]).double()
    solution: Tensor = torch.linalg.solve(gram, cross).float()
    return solution


def scores(model: Any, report: dict[str, Windows], sets: list[list[int]]) -> list[Scores]:
    """Score the model as it is, and then without each of these sets of blocks."""
    conditions = list(map(Condition.dropping, sets)) or [Condition("identity", len(find_blocks(model)) - 1)]
    found: list[Scores] = [{} for _ in range(1 + len(sets))]
    with profiling(model) as profiler:
        for domain, windows in report.items():
            measured, total = profiler.measure(windows.batch(), conditions), np.sum if domain in TASKS else np.mean
            assert all(check.passed for check in measured.checks)
            for index, own in enumerate(found):
                values = measured.values[conditions[max(0, index - 1)]]
                losses = [
                    total(x + bool(index) * y) for x, y in zip(values["intact_nll"], values["nll_change"], strict=True)
                ]
                right = values.get("accuracy" if index else "intact_accuracy", values["kl"] * 0)
                own[domain] = [[float(loss), float(x[0])] for loss, x in zip(losses, right, strict=True)]
    return found


def looping(model: Any, report: dict[str, Windows], dropped: list[int]) -> list[list[float]]:
    """Say whether each greedy continuation of the first and the middle tokens of the texts' windows loops."""
    windows = [ids for text in TEXTS for ids in report[text].tokens.tolist()]
    prompts = [tuple(ids[start : start + PROMPT_TOKENS]) for ids in windows for start in (0, len(ids) // 2)]
    with opened(model) as opened_model:
        replies = generate(opened_model, [Start(x, NEW_TOKENS, frozenset(map(Call, dropped))) for x in prompts], ())
    return [[float(loops(reply))] for reply in replies]


def compare(
    name: str, count: int, folder: Path, texts: list[str], tasks: list[str], max_memory: str
) -> dict[str, tuple[list[int], Scores]]:
    """Each method's blocks and scores."""
    export = folder / "pruned"
    folder.mkdir(exist_ok=True)
    options = [*(f"--text={x}" for x in texts), *(f"--task={x}" for x in tasks), "--windows-per-seed", CHOOSING_WINDOWS]
    command = [name, "--drop", count, "--repair", *options, "--export", export, "--db", folder / "bbp.db", "--json"]
    command += ["--max-memory", max_memory]
    ours = kept(folder / "bbp.json", lambda: json.loads(bbp_prune(*command)))["dropped"]

    def samples(per_seed: int) -> Samples:
        data = with_sources(Evaluation, {"texts": tuple(texts), "tasks": tuple(tasks)})
        settings = Evaluation((name,), **data, items=400, windows_per_seed=per_seed)
        return Samples(Plan(folder / "unused.db", settings, Resources()), Request(drop=count))

    model, choosing = load(name), samples(CHOOSING_WINDOWS)
    selection = [windows for windows, x in choosing.cuts.values() if x.role == "selection"]
    reporting = samples(REPORTING_WINDOWS)
    report = {
        str(x.given_name): y
        for y, x in reporting.cuts.values()
        if x.role == "report" and x.given_name in reporting.named
    }
    singles, [start, *_] = kept(folder / "cosines.json", lambda: closest_spans(model, selection, count))
    sleb, span = list[int](), list(range(start, start + count))
    for step in range(count):
        sleb = kept(folder / f"sleb-{step}.json", lambda: sleb_step(model, selection, sleb))  # noqa: B023

    def scored(module: Any, dropped: list[int]) -> Scores:
        return scores(module, report, [dropped] if dropped else [])[-1] | {"loops": looping(module, report, dropped)}

    def replaced() -> Scores:
        mlp_map = replaceme_map(model, torch.from_numpy(choosing.fitting_texts()[0]), span)
        with find_blocks(model)[start - 1].mlp.register_forward_hook(lambda _mlp, _args, x: x + x @ mlp_map):
            return scored(model, span)

    methods: dict[str, tuple[list[int], Callable[[], Scores]]] = {
        "intact": ([], lambda: scored(model, [])),
        "bbp": (ours, lambda: scored(load(export), [])),
        "ShortGPT": (singles[:count], lambda: scored(model, singles[:count])),
        "SLEB": (sleb, lambda: scored(model, sleb)),
        "ReplaceMe": (span, replaced),
    }
    return {name: (blocks, kept(folder / f"scores-{name}.json", make)) for name, (blocks, make) in methods.items()}


def rows_of(name: str, result: dict[str, tuple[list[int], Scores]]) -> Iterator[list[str]]:
    """A row for each method. A mark says that it is clearly worse or better than bbp, on the same windows."""
    for method, (blocks, own) in result.items():
        cells = []
        for domain, column in (
            ("prose", 0),
            ("code", 0),
            ("LAMBADA", 0),
            ("LAMBADA", 1),
            ("ARC-Easy", 1),
            ("loops", 0),
        ):
            values, ours = (np.array(x[domain])[:, column] for x in (own, result["bbp"][1]))
            loss = (ours - values) if column else (values - ours)
            low, high = np.percentile(np.random.default_rng(0).choice(loss, (10_000, len(loss))).mean(1), [2.5, 97.5])
            mark = "" if method == "intact" else " (worse)" if low > 0 else " (better)" if high < 0 else ""
            cells.append(
                (f"{values.mean():.1%}" if column or domain == "loops" else f"{np.exp(values.mean()):.2f}") + mark
            )
        yield [
            Path(name).name if method == "intact" else "",
            method,
            ", ".join(map(str, sorted(blocks))),
            *cells,
        ]


def seconds(*arguments: Any) -> float:
    """Of a whole command, from an empty database."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        bbp_prune(*arguments, "--db", Path(folder, "bbp.db"))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--model", action="append", help=f"a hub id or a folder; by default {' and '.join(MODELS)}")
    parser.add_argument("--drop", type=int, help="how many blocks; only the default models can do without")
    parser.add_argument("--max-memory", default="3GB", help="for bbp prune")
    parser.add_argument("--time", action="store_true", help="time the whole command with and without repair instead")
    options, rows = parser.parse_args(), list[list[str]]()
    counts = {name: options.drop or MODELS.get(name, 0) for name in options.model or MODELS}
    if not all(counts.values()):
        parser.error("say how many blocks to drop, with --drop")
    options.folder.mkdir(parents=True, exist_ok=True)
    for text, (file, fields) in TEXTS.items():
        content: Any = read_text(source_at(str(options.corpora / file)), fields=fields, limit=8_000_000).content
        (options.folder / f"{text}.txt").write_text(content.content)
    texts = [str(options.folder / f"{text}.txt") for text in TEXTS]
    tasks = [f"{task}={options.corpora / file}" for task, file in TASKS.items()]
    torch.set_grad_enabled(False)
    heap.keep_freed_memory()
    for name, count in counts.items():
        if options.time:
            search = [name, "--text", texts[0], "--drop", count]
            plain, repair = seconds(*search), seconds(*search, "--repair")
            print(f"{name}: {plain:.0f} s, and {repair:.0f} s with --repair ({repair / plain:.2f} times)")
        else:
            # Work that is kept for one number of blocks must not pass for that of another.
            suffix = "" if count == MODELS.get(name) else f"-drop-{count}"
            folder = options.folder / f"{Path(name).name}{suffix}"
            rows += rows_of(name, compare(name, count, folder, texts, tasks, options.max_memory))
    header = ["Model", "Method", "Blocks", "Prose", "Code", "LAMBADA", "LAMBADA accuracy", "ARC-Easy accuracy", "Loops"]
    print(markdown_table(header, rows, left=3) if rows else "")


if __name__ == "__main__":
    main()
