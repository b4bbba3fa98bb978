"""A tiny model with random weights, profiled on a device and compared with plain passes on the CPU."""

import copy
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine.devices import full_precision
from bbp.engine.profiler import profiling
from bbp.engine.reference import plain_metrics

WINDOWS, LENGTH = 3, 48
SIZES: dict[str, Any] = {
    "vocab_size": 4112,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
}
COMPARED = ("kl", "js", "nll_change", "intact_nll")  # the others jump where rounding decides a near tie
# Float32's is tight enough to notice TF32.
TOLERANCES = {"float32": 2e-4, "float16": 0.02, "bfloat16": 0.15}


def run_trial(device: torch.device, dtype: str) -> tuple[float, dict[str, Any]]:
    """The largest relative difference in any block's metric, and the environment that `bbp eval` would store."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        module: Any = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES)).eval()
        tokens = torch.randint(SIZES["vocab_size"], (WINDOWS, LENGTH + 1))
    for weight in module.parameters():  # not the rotary table, which stays in float32
        weight.data = weight.data.to(getattr(torch, dtype))
    conditions = [Condition("bypass", block) for block in range(1, SIZES["num_hidden_layers"] - 1)]
    expected = _plain_profile(copy.deepcopy(module).float(), tokens, conditions)
    batch = Batch(tuple(range(WINDOWS)), tokens[:, :-1].numpy().copy(), tokens[:, 1:].numpy().copy())
    with profiling(module.to(device)) as profiler:
        measured, environment = profiler.measure(batch, conditions), profiler.environment()
    if failed := [check.name for check in measured.checks if not check.passed]:
        raise BbpError(f"The tiny model failed the {failed[0]} check.")
    if profiler.why_hooks:
        raise BbpError(f"The tiny model could not be measured the fast way: {profiler.why_hooks}.")
    differences = [
        abs(measured.values[condition][name].ravel() - plain[name]).mean() / abs(plain[name]).mean()
        for condition, plain in expected.items()
        for name in COMPARED
    ]
    return float(np.max(differences)), environment


def _plain_profile(
    module: Any, tokens: torch.Tensor, conditions: list[Condition]
) -> dict[Condition, dict[str, NDArray[np.float64]]]:
    def logits() -> torch.Tensor:
        flat: torch.Tensor = module(input_ids=tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
        return flat

    profile = {}
    with torch.no_grad(), full_precision():
        intact = logits()
        for condition in conditions:
            with module.model.layers[condition.block].register_forward_hook(lambda _, args, __: args[0]):
                values = plain_metrics(intact, logits(), tokens[:, 1:].flatten())
            profile[condition] = {name: x.numpy() for name, x in values.items()}
    return profile
