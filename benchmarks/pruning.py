"""bbp prune --repair beside the rules of ShortGPT, SLEB and ReplaceMe.

    python benchmarks/pruning.py FOLDER [--corpora FOLDER] [--model NAME] [--drop N] [--time]

The three rules are written here from their descriptions; their own code is not run. Every model is scored by a
plain transformers forward, and bbp's is the exported folder. Finished work is kept in FOLDER, so a run resumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from bbp.core.interventions import Condition
from bbp.core.windows import Windows, cut_windows
from bbp.engine import sweep
from bbp.engine.blocks import find_blocks
from bbp.engine.model import opened
from bbp.inputs.text.reading import read_text
from bbp.prune.repairs import fitting_text
from bbp.report.table_formats import markdown_table

# How many blocks to drop: about 15% and 25%.
MODELS = {"HuggingFaceTB/SmolLM2-135M": (4, 7), "EleutherAI/pythia-160m": (2, 3), "openai-community/gpt2": (2, 3)}
# Each text's file in --corpora, its fields, and its reporting windows for each of three seeds.
TEXTS = {
    "wikitext-2": ("wikitext-2-valid.txt", (), 6),
    "humaneval": ("HumanEval.jsonl.gz", ("prompt", "canonical_solution"), 2),
    "gsm8k": ("gsm8k-test.jsonl", ("question", "answer"), 2),
}
SELECTION = ["--text-seeds", "11,23", "--windows-per-seed", "2"]  # every method chooses on these four windows
RIVALS = ("ShortGPT", "SLEB", "ReplaceMe")


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(make()))
        path.with_suffix(".part").replace(path)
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


def shortgpt_and_spans(model: Any, selection: Windows, counts: tuple[int, ...]) -> dict[str, Any]:
    """Blocks by rising Block Influence, and for each count the span whose input and output are closest by cosine."""
    blocks = len(find_blocks(model))
    windows = torch.from_numpy(selection.batch(range(len(selection))).inputs)
    states = torch.cat([torch.stack(residuals(model, ids, blocks - 1)) for ids in windows], dim=1)

    def closest_first(count: int) -> list[int]:
        starts = range(1, blocks - count)
        return sorted(
            starts, key=lambda x: -float(torch.cosine_similarity(states[x - 1], states[x + count - 1]).mean())
        )

    return {"influence": closest_first(1), "spans": {str(count): closest_first(count)[0] for count in counts}}


def sleb_step(module: Any, selection: Windows, chosen: list[int]) -> list[int]:
    """Also drop the block that leaves the lowest perplexity."""
    candidates = [[*chosen, block] for block in range(1, len(find_blocks(module)) - 1) if block not in chosen]
    with opened(module) as model:
        values = sweep.measure(model, selection.batch(range(len(selection))), list(map(Condition.dropping, candidates)))
    return min(candidates, key=lambda blocks: float(values[Condition.dropping(blocks)]["nll_change"].mean()))


def replaceme_maps(model: Any, windows: Tensor, spans: list[list[int]]) -> list[Tensor]:
    """For each span, the least-squares map from the MLP output before it to what the span adds."""
    blocks, outputs = find_blocks(model), {}
    grams, crosses = (torch.zeros(len(spans), *[model.config.hidden_size] * 2, dtype=torch.float64) for _ in range(2))
    with ExitStack() as hooks:
        for span in spans:
            keep = lambda _mlp, _args, output, host=span[0] - 1: outputs.update({host: output[0].double()})  # noqa: E731
            hooks.enter_context(blocks[span[0] - 1].mlp.register_forward_hook(keep))
        for ids in windows:
            states = residuals(model, ids, max(span[-1] for span in spans))
            for index, span in enumerate(spans):
                x = outputs[span[0] - 1]
                grams[index] += x.T @ x
                crosses[index] += x.T @ (states[span[-1]] - states[span[0] - 1]).double()
    return list(torch.linalg.solve(grams, crosses).float())


@contextmanager
def without(model: Any, dropped: list[int], mlp_map: Tensor | None = None) -> Iterator[None]:
    blocks = find_blocks(model)
    with ExitStack() as undo:
        for index in dropped:
            blocks[index].forward = lambda state, *_, **__: state
            undo.callback(delattr, blocks[index], "forward")
        if mlp_map is not None:
            undo.enter_context(blocks[dropped[0] - 1].mlp.register_forward_hook(lambda _m, _a, x: x + x @ mlp_map))
        yield


def compare(name: str, counts: tuple[int, ...], folder: Path, sources: dict[str, str]) -> dict[str, Any]:
    """Each method's blocks, and each window's loss and KL divergence."""
    tokenizer, own = transformers.AutoTokenizer.from_pretrained(name), folder / "-".join(map(str, counts))
    common = [name, "--repair", "--text", sources["wikitext-2"], *SELECTION, "--db", folder / "bbp.db"]
    ours = kept(own / "bbp.json", lambda: json.loads(bbp_prune(*common, "--drop", counts[-1], "--json")))["dropped"]
    for count in counts:
        if not (export := folder / f"without-{count}").exists():
            bbp_prune(*common, "--blocks", ",".join(map(str, ours[:count])), "--export", export)

    def halves(text: str) -> list[list[int]]:
        fields = () if sources[text] == text else TEXTS[text][1]
        content = read_text(sources[text], fields=fields, limit=8_000_000).content.content
        parts = content[: len(content) // 2], content[len(content) // 2 :]
        return [tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"] for part in parts]

    def cut(ids: list[int], seeds: tuple[int, ...], per_seed: int) -> Windows:
        return cut_windows(ids, seeds=seeds, per_seed=per_seed, length=256, bos=None, name="the text")

    model, first_half = load(name), halves("wikitext-2")[0]
    selection = cut(first_half, (11, 23), 2)
    rules = kept(own / "cosines.json", lambda: shortgpt_and_spans(model, selection, counts))
    sleb: list[int] = []
    for count in range(1, counts[-1] + 1):
        sleb = kept(folder / f"sleb-{count}.json", lambda: sleb_step(model, selection, sleb))  # noqa: B023
    spans = [list(range(start := rules["spans"][str(count)], start + count)) for count in counts]
    fitting = torch.from_numpy(fitting_text([(first_half, selection)], None, model.config.hidden_size))
    maps = kept(own / "replaceme.json", lambda: [x.tolist() for x in replaceme_maps(model, fitting, spans)])

    variants: dict[str, tuple[Any, list[int], Tensor | None]] = {}
    for count, span, mlp_map in zip(counts, spans, maps, strict=True):
        variants[f"{count} bbp"] = load(folder / f"without-{count}"), [], None
        variants[f"{count} ShortGPT"] = model, rules["influence"][:count], None
        variants[f"{count} SLEB"] = model, sleb[:count], None
        variants[f"{count} ReplaceMe"] = model, span, torch.tensor(mlp_map)

    def score(text: str) -> dict[str, list[tuple[float, float]]]:
        scores: dict[str, list[tuple[float, float]]] = {key: [] for key in ("intact", *variants)}
        for tokens in torch.from_numpy(cut(halves(text)[1], (11, 23, 37), TEXTS[text][2]).tokens):
            log_p = model(tokens[None, :-1], use_cache=False).logits[0].log_softmax(1)
            scores["intact"].append((float(torch.nn.functional.nll_loss(log_p, tokens[1:])), 0))
            for key, (module, dropped, mlp_map) in variants.items():
                with without(module, dropped, mlp_map):
                    log_q = module(tokens[None, :-1], use_cache=False).logits[0].log_softmax(1)
                kl = (log_p.exp() * (log_p - log_q)).sum(1).mean()
                scores[key].append((float(torch.nn.functional.nll_loss(log_q, tokens[1:])), float(kl)))
        return scores

    blocks = {key: dropped or ours[: int(key.split()[0])] for key, (_, dropped, _) in variants.items()}
    return {"blocks": blocks, **{text: kept(own / f"{text}.json", lambda: score(text)) for text in TEXTS}}  # noqa: B023


def with_interval(values: Any, then: Callable[[Any], Any] = np.asarray) -> str:
    """The mean over windows, with its 95% bootstrap interval."""
    draws = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    mean, low, high = then([np.mean(values), *np.percentile(draws, [2.5, 97.5])])
    return f"{mean:.3f} [{low:.3f}, {high:.3f}]"


def show(name: str, result: dict[str, Any]) -> None:
    for text in TEXTS:
        scores, rows = {key: np.array(own) for key, own in result[text].items()}, []
        for key, blocks in result["blocks"].items():
            count, method = key.split()
            loss, kl = (scores[key] - scores["intact"]).T
            paired = with_interval(kl - scores[f"{count} bbp"][:, 1]) if method in RIVALS else ""
            listed = ", ".join(map(str, sorted(blocks)))
            rows.append([count, method, listed, with_interval(loss, np.exp), f"{kl.mean():.3f}", paired])
        print(f"\n{name} on {text}: intact perplexity {np.exp(scores['intact'][:, 0].mean()):.2f}\n")
        print(markdown_table(["Dropped", "Method", "Blocks", "Perplexity ratio", "KL", "KL less bbp's"], rows, left=3))


def seconds(*arguments: Any) -> float:
    """Of a whole command, from an empty database."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        bbp_prune(*arguments, "--db", Path(folder, "bbp.db"))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpora", type=Path, help="a folder with the texts, which are otherwise downloaded")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--drop", type=int, action="append", help="how many blocks, if not about 15%% and 25%%")
    parser.add_argument("--time", action="store_true", help="time the search with and without repair instead")
    options = parser.parse_args()
    sources = {text: str(options.corpora / file) if options.corpora else text for text, (file, *_) in TEXTS.items()}
    torch.set_grad_enabled(False)
    for name in options.model or MODELS:
        folder = options.folder / name.partition("/")[2]
        if not options.time:
            show(name, compare(name, tuple(sorted(options.drop or MODELS[name])), folder, sources))
            continue
        search = [name, "--text", sources["wikitext-2"], "--drop", MODELS[name][0]]
        plain, repair = seconds(*search), seconds(*search, "--repair")
        print(f"{name}: {plain:.0f} s, and {repair:.0f} s with --repair ({repair / plain:.2f} times)")


if __name__ == "__main__":
    main()
