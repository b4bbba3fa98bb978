"""Writing a model without some of its blocks, and proving that the result is the one measured."""

import gc
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.errors import BbpError, first_line
from bbp.core.shapes import Shape
from bbp.core.sizes import format_size
from bbp.core.windows import Batch
from bbp.engine import loading
from bbp.engine.devices import available_memory, is_out_of_memory
from bbp.engine.model import Model, opened
from bbp.engine.quiet import quiet_transformers
from bbp.engine.reference import hooked_forward
from bbp.prune.configs import config_without
from bbp.prune.folds import Repair, put_weights
from bbp.prune.terms import Blocks

CPU = torch.device("cpu")
CHECKED_POSITIONS, GENERATED_TOKENS = 32, 4
LOSS_POSITIONS = 2048  # whose logits exist at one time
LOSS_TOLERANCE = 1e-3  # nats, so a thousandth of the perplexity


@dataclass(frozen=True)
class Pruned:
    """What to write, and what to check it on."""

    dropped: Blocks
    dtype: torch.dtype
    ids: NDArray[np.int64]  # [position] of real text
    repairs: Mapping[int, Repair] = field(default_factory=dict)  # by block
    losses: Sequence[tuple[Batch, float]] = ()  # single windows, and the mean loss that was measured on each


def require_memory(shape: Shape) -> None:
    if (needed := 4 * shape.weights) > available_memory(CPU):
        raise BbpError(f"Checking the export needs {format_size(needed)} of main memory. Export on a larger machine.")


def unfaithful(model_type: str, fault: str) -> BbpError:
    return BbpError(
        f"This {model_type} model cannot be exported faithfully: {fault}. Nothing was written."
        " Run without --export for the measurements."
    )


def write_checked(module: Any, pruned: Pruned, tokenizer: Any, folder: Path, *, trust_remote_code: bool) -> None:
    """Write the model and tokenizer, load them again and check. `module` is in float32 on the CPU, and is used up."""
    blocks = loading.find_blocks(module)
    for block, repair in pruned.repairs.items():
        put_weights(blocks[block], repair.weights(blocks[block], pruned.dtype))
    tokens = _checked_tokens(module, pruned.ids)
    positions = torch.linspace(0, tokens.shape[1] - 1, CHECKED_POSITIONS).long()
    with opened(module) as model:
        _, expected = hooked_forward(model, tokens, pruned.dropped, positions)
    try:
        with quiet_transformers():
            _save(module, pruned, folder)
            tokenizer.save_pretrained(folder)
            loading.release_weights(module)
            with opened(_reloaded(folder, trust_remote_code)) as model:
                fault = _fault(model, pruned, tokens, positions, expected)
    except Exception as error:  # a configuration that no longer fits raises every kind
        if is_out_of_memory(error):
            raise BbpError("Out of main memory while checking the export. Export on a larger machine.") from None
        if isinstance(error, OSError) and error.errno:
            raise
        if found := re.search(r"os error ([0-9]+)", str(error)):  # safetensors and tokenizers say it in words
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        fault = f"it cannot be saved and loaded again ({first_line(error)})"
    # The reloaded weights may map their file, and Windows can neither rename nor delete a folder with one in use.
    del model
    gc.collect()
    if fault:
        raise unfaithful(module.config.model_type, f"with blocks dropped, {fault}")


def _checked_tokens(outline: Any, ids: NDArray[np.int64]) -> Tensor:
    """[1, position]: longer than any sliding window, since a shifted layer type shows only there."""
    config = outline.config.get_text_config()
    window = max(getattr(config, name, None) or 0 for name in ("sliding_window", "window_size", "attention_chunk_size"))
    context = loading.shape_of(outline).context or 2**31
    length = max(len(ids), window + 64) if window < context - 1 else len(ids)
    return torch.from_numpy(np.resize(ids, min(length, context)))[None]


def _save(module: Any, pruned: Pruned, folder: Path) -> None:
    blocks = loading.find_blocks(module)
    for block in sorted(pruned.dropped, reverse=True):
        del blocks[block]
    module.config = config_without(module.config, pruned.dropped)
    for weight in module.parameters():
        weight.data = weight.data.to(pruned.dtype)
    for config in (module.config, module.config.get_text_config()):
        config.dtype = pruned.dtype
    module.save_pretrained(folder)


def _reloaded(folder: Path, trust_remote_code: bool) -> Any:
    """As its user will load it."""
    outline = loading.outline_model(folder, trust_remote_code=trust_remote_code)
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=trust_remote_code,
        **loading.load_options(outline),
    )
    module, report = loaded
    loading.require_every_weight(report, folder)
    return module


def _fault(model: Model, pruned: Pruned, tokens: Tensor, positions: Tensor, expected: Tensor) -> str | None:
    if not torch.equal(hooked_forward(model, tokens, [], positions)[1], expected):
        return "its logits differ from the bypassed model's, so its blocks depend on their own numbers"
    for window, measured in pruned.losses:
        if not abs((loss := _loss(model, window)) - measured) <= LOSS_TOLERANCE * max(1, measured / 10):
            return f"its loss on a reporting window is {loss:.5g}, where {measured:.5g} was measured"
    prompt = tokens[:, : min(16, tokens.shape[1] // 2)]
    settings = {
        "do_sample": False,
        "num_beams": 1,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generated = model.module.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=GENERATED_TOKENS, **settings
    )
    cached = torch.cat(generated.logits)
    uncached = model.logits(generated.sequences[:, :-1])[0, -len(cached) :]
    if not (cached.log_softmax(1) - uncached.log_softmax(1)).abs().mean() < 0.01:
        return "generation with a cache differs from generation without one"
    return None


def _loss(model: Model, window: Batch) -> float:
    ids, targets = torch.from_numpy(window.inputs), torch.from_numpy(window.targets[0])
    total = 0.0
    for positions in torch.arange(len(targets)).split(LOSS_POSITIONS):
        _, logits = hooked_forward(model, ids, [], positions + window.unscored)
        total += float(torch.nn.functional.cross_entropy(logits, targets[positions], reduction="sum"))
    return total / len(targets)
