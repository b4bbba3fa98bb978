"""bbp beside a plain hook, nnsight and TransformerLens, and beside the arithmetic floor."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import torch
import transformers
from commands import downloaded, run

from bbp.analyses.tables.formats import text_table
from bbp.core.windows import cut_windows
from bbp.engine.hardware.devices import choose_device, device_name
from bbp.engine.loading.demo import byte_tokenizer
from bbp.engine.loading.pretrained import outline_model, shape_of
from bbp.engine.model.blocks import find_blocks
from bbp.inputs.data.reading import read_text
from bbp.inputs.data.sources import source_at
from bbp.inputs.data.tokenizer import Tokenizer

HERE = Path(__file__).resolve().parent
LENGTH = 256
RANDOM_SHAPES: dict[str, dict[str, Any]] = {
    "random-tiny": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "vocab_size": 272,
        "eos_token_id": 0,
    },
    "random-olmo2-1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "vocab_size": 100_352,
    },
    "random-olmo2-7b": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 100_352,
    },
}


def model_folder(name: str, device: torch.device, stack: ExitStack) -> Path:
    if name not in RANDOM_SHAPES:
        return downloaded(name)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    torch.manual_seed(0)
    with device:
        config = transformers.Olmo2Config(**RANDOM_SHAPES[name])
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def floor_operations(folder: Path) -> float:
    """Per window: the matrix products, causal attention among them, that a shared-prefix sweep must do."""
    outline = outline_model(folder)
    shape = shape_of(outline)
    interior = shape.blocks - 2
    block_runs = shape.blocks + interior * (interior + 1) // 2
    matrices = sum(weight.numel() for weight in find_blocks(outline)[1].parameters() if weight.ndim == 2)
    per_block = matrices + (LENGTH + 1) * shape.width
    return 2 * LENGTH * (block_runs * per_block + (interior + 1) * shape.width * shape.vocabulary)


class Way:
    """A running ways.py."""

    def __init__(self, name: str, folder: Path, device: torch.device, stack: ExitStack) -> None:
        python = sys.executable if name in ("bbp", "hook") else HERE.parent / f".venv-{name}/bin/python"
        self._name, self._log = name, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, HERE / "ways.py", name, folder, str(device)]
        environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": "1"} if name == "bbp" else None  # as in the command
        pipe = subprocess.PIPE
        self._process: Any = stack.enter_context(
            subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=self._log, text=True)
        )

    def ask(self, request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise click.ClickException(f"{self._name} failed:\n{self._log.read()}")


def require_agreement(way: str, ours: dict[str, Any], theirs: dict[str, Any]) -> int:
    """The largest difference in a window's count. Another matrix kernel may move one by up to 3."""
    counts = np.array(theirs["counts"])
    gap = int(abs(np.array(ours["counts"])[:, : counts.shape[1]] - counts).max())
    if gap > 3 or not np.allclose(ours["means"], theirs["means"], rtol=2e-3, atol=2e-3):
        raise click.ClickException(f"{way} and bbp measure different things:\n{theirs}\n{ours}")
    return gap


@click.command(context_settings={"show_default": True})
@click.option(
    "--model",
    "models",
    multiple=True,
    default=["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M"],
    help=f"A source, or {' or '.join(RANDOM_SHAPES)}.",
)
@click.option("--peer", "peers", multiple=True, default=["hook", "nnsight", "transformer-lens"])
@click.option("--text", default="demo-general")
@click.option("--windows", default=6, help="For bbp: one batch.")
@click.option("--peer-windows", type=int, help="The first of those.  [default: 1 on a CPU, where more is no faster]")
@click.option("--repeats", default=3)
@click.option("--whole", is_flag=True, help="Time whole programs on 18 windows, with their imports and loading.")
@click.option("--device", "device_choice", default="auto")
def main(
    models: list[str],
    peers: list[str],
    text: str,
    windows: int,
    peer_windows: int | None,
    repeats: int,
    whole: bool,
    device_choice: str,
) -> None:
    """Time a whole profile with all five metrics in float32, without loading the model."""
    device = choose_device(device_choice)
    counts = {
        "bbp": windows,
        **dict.fromkeys(peers, min(windows, peer_windows or (1 if device.type == "cpu" else windows))),
    }
    click.echo(
        f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}; medians of {repeats}"
    )
    for name in models:
        with ExitStack() as stack:
            folder = model_folder(name, device, stack)
            ids = Tokenizer(name, folder).encode(read_text(source_at(text), limit=8_000_000).content.content)
            tokens = cut_windows(ids, seeds=[11], per_seed=windows, length=LENGTH, opening=(), name=text).tokens
            blocks, operations = shape_of(outline_model(folder)).blocks, floor_operations(folder)
            if whole:
                tokens = cut_windows(ids, seeds=[11, 23, 37], per_seed=6, length=LENGTH, opening=(), name=text).tokens
                whole_programs(name, folder, text, tokens, blocks, peers, device)
                continue
            ways = {way: Way(way, folder, device, stack) for way in counts}
            for way in ways.values():
                way.ask([tokens[:1, :9].tolist(), blocks])  # waits for it to load, and warms it up
            runs: dict[str, list[dict[str, Any]]] = {way: [] for way in ways}
            rates = []
            for _ in range(repeats):
                rates.append(ways["bbp"].ask("rate"))
                for way, count in counts.items():
                    runs[way].append(ways[way].ask([tokens[:count].tolist(), blocks]))
        report(name, runs, counts, operations, rates)


def whole_programs(
    name: str, folder: Path, text: str, tokens: Any, blocks: int, peers: list[str], device: torch.device
) -> None:
    """The peers are handed their token ids, and neither check nor store anything."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = run(
            f"{name}: bbp eval", "eval", folder, "--text", text, "--device", device, "--db", Path(scratch, "bbp.db")
        )
    for peer in peers:
        start = time.perf_counter()
        with ExitStack() as stack:
            way = Way(peer, folder, device, stack)
            for windows in np.split(tokens, len(tokens) if device.type == "cpu" else 1):
                way.ask([windows.tolist(), blocks])
        seconds = time.perf_counter() - start
        click.echo(f"{name}: a script with {peer}: {seconds:.1f} s, {seconds / ours:.1f} times bbp's")


def report(
    name: str, runs: dict[str, list[dict[str, Any]]], counts: dict[str, int], operations: float, rates: list[float]
) -> None:
    def seconds(way: str, key: str = "seconds") -> list[float]:
        return [run[key] / counts[way] for run in runs[way]]

    ours, rows = median(seconds("bbp")), []
    for way in runs:
        times, gap = seconds(way), require_agreement(way, runs["bbp"][0], runs[way][0])
        row = [way, str(counts[way]), f"{median(times):.3g} ({min(times):.3g} to {max(times):.3g})"]
        if way == "bbp":
            rows.append([*row, "", "", "", ""])
        else:
            alone = median(seconds(way, "forward_seconds"))
            rows.append([*row, f"{median(times) / ours:.1f}x", f"{alone:.3g}", f"{alone / ours:.1f}x", str(gap)])
    header = ["way", "windows", "seconds a window", "of bbp's", "forwards alone", "of bbp's", "largest count gap"]
    click.echo(f"\n{name}\n{text_table(header, rows, left=1)}")
    # On a shared machine the rate itself wanders, so its typical value is shown too.
    for label, rate in (("the best rate", max(rates)), ("the median of each round's best", median(rates))):
        floor = operations / rate
        click.echo(
            f"floor: {operations / 1e9:.0f} GFLOP at {label}, {rate / 1e9:.0f} GFLOP/s:"
            f" {floor:.3g} s, {floor / ours:.0%} of bbp's time"
        )


if __name__ == "__main__":
    main()
