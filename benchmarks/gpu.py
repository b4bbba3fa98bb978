"""bbp on a GPU beside a plain hooked forward, on random weights. Needs no network, and stops on time."""

import gc
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from torch import Tensor

from bbp.core.errors import BbpError, first_line
from bbp.core.files import write_atomically
from bbp.core.interventions import Condition
from bbp.core.windows import Windows
from bbp.engine.hardware import devices
from bbp.engine.hardware.kernels import scores, triton_probe
from bbp.engine.passes import metrics
from bbp.engine.profiler import profiling

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    "tiny": ("gpt_neox", (32, 64, 4, 2, 272)),
    "160m": ("gpt_neox", (768, 3072, 12, 12, 50_304)),  # Pythia
    "1b": ("olmo2", (2048, 8192, 16, 16, 100_352)),
    "7b": ("olmo2", (4096, 11_008, 32, 32, 100_352)),
}
KL_TOLERANCE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.2}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def random_model(shape: str, dtype: str, device: torch.device) -> Any:
    family, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(family, eos_token_id=0, **dict(zip(SIZES, sizes, strict=True)))
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def hooked_logits(module: Any, ids: Tensor, block: int | None) -> Tensor:
    with ExitStack() as hooks:
        if block is not None:
            hooks.enter_context(module.base_model.layers[block].register_forward_hook(lambda _, args, __: args[0]))
        return module(input_ids=ids, use_cache=False).logits.flatten(0, 1)


def hooked_profile(module: Any, tokens: Tensor, blocks: range) -> Tensor:
    """[block, metric] means, KL first. Whatever depends on the intact pass alone is computed once."""
    ids, targets = tokens[:, :-1], tokens[:, 1:].reshape(-1, 1)
    log_p = hooked_logits(module, ids, None).log_softmax(1, dtype=torch.float32)
    p, leaders = log_p.exp(), log_p.topk(2).indices
    means = []
    for block in blocks:
        log_q = hooked_logits(module, ids, block).log_softmax(1, dtype=torch.float32)
        q, loss = log_q.exp(), log_p - log_q
        log_m = ((p + q) / 2).log()
        values = [
            (p * loss).sum(1),
            (p * (log_p - log_m) + q * (log_q - log_m)).sum(1) / 2,
            loss.gather(1, targets),
            -loss.gather(1, leaders).diff(),
            (log_q.argmax(1) != leaders[:, 0]).float(),
        ]
        means.append(torch.stack([x.mean() for x in values]))
    return torch.stack(means).cpu()


def time_profiles(shape: str, dtype: str, device: torch.device, windows: int, length: int) -> dict[str, Any]:
    module = random_model(shape, dtype, device)
    tokens = np.random.default_rng(0).integers(module.config.vocab_size, size=(windows, length + 1))
    batch = Windows((0,), tuple(range(windows)), tokens, ()).batch()
    blocks = range(1, module.config.num_hidden_layers - 1)
    conditions = [Condition("bypass", block) for block in blocks]
    torch.cuda.reset_peak_memory_stats()
    with profiling(module) as profiler:
        first_seconds, first = timed(lambda: profiler.measure(batch, conditions))
        seconds, measured = timed(lambda: profiler.measure(batch, conditions))
    peak = torch.cuda.max_memory_allocated()
    on_device = torch.from_numpy(tokens).to(device)
    with torch.no_grad(), devices.full_precision():
        hooked_profile(module, on_device, blocks[:1])  # warms it up
        hook_seconds, expected = timed(lambda: hooked_profile(module, on_device, blocks))
        forward_seconds, _ = timed(lambda: hooked_logits(module, on_device[:, :-1], None))
    kl = np.array([measured.values[condition]["kl"].mean() for condition in conditions])
    difference = float(abs(kl / expected[:, 0].numpy() - 1).max())
    return {
        "bbp_seconds": seconds,
        "bbp_seconds_with_self_check": first_seconds,
        "hook_seconds": hook_seconds,
        "one_forward_seconds": forward_seconds,
        "speed_up": hook_seconds / seconds,
        "bbp_peak_gb": peak / 1e9,
        "kl_difference": difference,
        "method": profiler.method,
        "passed": all(check.passed for check in first.checks) and difference <= KL_TOLERANCE[dtype],
    }


def time_reductions(shape: str, dtype: str, device: torch.device, rows: int, repeats: int = 10) -> dict[str, Any]:
    """Milliseconds to reduce one branch's tile of logits."""
    logits, changed = (3 * torch.randn(2, rows, SHAPES[shape][1][-1], device=device)).to(getattr(torch, dtype))
    figures = {}
    for name, reduce in {"triton": triton_probe.working_kernel(device), "torch": scores.reduce_with_torch}.items():
        if reduce:
            with devices.full_precision():
                work = partial(reduce, changed, scores.Intact(logits, reduce(logits, None)))
                figures[f"{name}_reduction_ms"] = 1000 * min(timed(work)[0] for _ in range(repeats))
    return figures


def run_case(shape: str, dtype: str, device: torch.device, windows: int, length: int) -> dict[str, Any]:
    try:
        return time_profiles(shape, dtype, device, windows, length) | time_reductions(shape, dtype, device, length)
    except Exception as error:  # the other cases may still tell something
        if devices.is_out_of_memory(error):
            return {"skipped": "it does not fit the GPU's memory"}
        return {"passed": False, "error": first_line(error)}


@click.command(context_settings={"show_default": True})
@click.option("--shape", "shapes", multiple=True, default=["160m", "1b", "7b"], type=click.Choice(list(SHAPES)))
@click.option("--dtype", "dtypes", multiple=True, default=["float16", "float32"], type=click.Choice(list(KL_TOLERANCE)))
@click.option("--windows", default=8)
@click.option("--length", default=256)
@click.option("--seconds", default=240.0, help="Stop after this long at work, keeping the figures so far.")
@click.option("--out", default="gpu-benchmark.json", type=click.Path(dir_okay=False, path_type=Path))
def main(shapes: list[str], dtypes: list[str], windows: int, length: int, seconds: float, out: Path) -> None:
    """Time a whole profile with all five metrics, without loading the model."""
    try:
        device = devices.choose_device("cuda")
    except BbpError as error:
        raise click.ClickException(str(error)) from None
    names = [(shape, dtype) for dtype in dtypes for shape in shapes]
    cases = {f"{shape} {dtype}": {"skipped": "the time ran out"} for shape, dtype in names}
    figures = {
        "device": devices.device_name(device),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "metric_kernel": metrics.kernel_name(device),
        "windows": windows,
        "length": length,
        "cases": cases,
    }
    writing = threading.Lock()

    def status() -> int:
        results = [case["passed"] for case in cases.values() if "passed" in case]
        return 0 if results and all(results) else 1

    def stop() -> None:
        with writing:
            click.echo(f"The time ran out. The figures so far are in {out}.")
            os._exit(status())  # nothing gentler interrupts a wait for the GPU

    write_atomically(out, json.dumps(figures, indent=2).encode())
    timer = threading.Timer(seconds, stop)
    timer.daemon = True
    timer.start()
    for shape, dtype in names:
        case = run_case(shape, dtype, device, windows, length)
        gc.collect()  # or this model would count in the next one's peak
        torch.cuda.empty_cache()
        with writing:
            cases[f"{shape} {dtype}"] = case
            write_atomically(out, json.dumps(figures, indent=2).encode())
        shown = (f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in case.items())
        click.echo(f"{shape} {dtype}: {', '.join(shown)}")
    timer.cancel()
    click.echo(f"The figures are in {out}.")
    raise SystemExit(status())


if __name__ == "__main__":
    main()
