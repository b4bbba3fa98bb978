"""Writing a model without some of its blocks, and proving that the result is the one measured."""

import copy
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.errors import BbpError, first_line
from bbp.core.files import whole_folder
from bbp.core.shapes import Shape
from bbp.core.sizes import format_size
from bbp.engine import loading
from bbp.engine.devices import available_memory, is_out_of_memory
from bbp.engine.model import opened
from bbp.engine.quiet import quiet_transformers
from bbp.engine.reference import hooked_forward

CPU = torch.device("cpu")
CHECKED_POSITIONS, GENERATED_TOKENS = 32, 4
# Lists in a configuration that name blocks, as against those with an entry for each block.
BLOCK_NUMBER_LISTS = ("mlp_only_layers", "attn_layer_indices", "full_attn_idxs")


def require_memory(shape: Shape) -> None:
    if (needed := 4 * shape.weights) > available_memory(CPU):
        raise BbpError(f"Checking the export needs {format_size(needed)} of main memory. Export on a larger machine.")


def export_without(
    module: Any,
    source: Path,
    dtype: torch.dtype,
    dropped: Collection[int],
    tokenizer: Any,
    ids: NDArray[np.int64],
    folder: Path,
    *,
    trust_remote_code: bool,
) -> None:
    """`folder` appears only once the check has passed. `ids` [position] is real text to check on.

    `module` is in float32 on the CPU, and is used up.
    """
    tokens = _checked_tokens(module, ids)
    positions = torch.linspace(0, tokens.shape[1] - 1, CHECKED_POSITIONS).long()
    with opened(module) as model:
        _, expected = hooked_forward(model, tokens, dropped, positions)
    with whole_folder(folder) as draft, quiet_transformers():
        try:
            _remove_blocks(module, dropped)
            _save(module, source, dtype, draft)
            tokenizer.save_pretrained(draft)
            loading.release_weights(module)
            fault = _fault(draft, tokens, positions, expected, trust_remote_code)
        except Exception as error:  # a configuration that no longer fits raises every kind
            if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
                raise
            if found := re.search(r"os error ([0-9]+)", str(error)):  # safetensors and tokenizers say it in words
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
            fault = f"it cannot be saved and loaded again ({first_line(error)})"
        if fault:
            raise BbpError(
                f"This {module.config.model_type} model cannot be exported faithfully: without those blocks,"
                f" {fault}. Nothing was written. Run without --export for the measurements."
            )


def _checked_tokens(outline: Any, ids: NDArray[np.int64]) -> Tensor:
    """[1, position]: longer than any sliding window, since a shifted layer type shows only there."""
    config = outline.config.get_text_config()
    window = max(getattr(config, name, None) or 0 for name in ("sliding_window", "window_size", "attention_chunk_size"))
    context = loading.shape_of(outline).context or 2**31
    length = max(len(ids), window + 64) if window < context - 1 else len(ids)
    return torch.from_numpy(np.resize(ids, min(length, context)))[None]


def _remove_blocks(module: Any, dropped: Collection[int]) -> None:
    blocks = loading.find_blocks(module)
    count = len(blocks)
    kept = [block for block in range(count) if block not in dropped]
    module.config = copy.deepcopy(module.config)
    config = module.config.get_text_config()
    for name, value in list(vars(config).items()):
        if name in BLOCK_NUMBER_LISTS and value:
            setattr(config, name, [kept.index(block) for block in value if block in kept])
        elif (
            isinstance(value, list | tuple)
            and len(value) == count
            and not name.endswith(("_id", "_ids", "architectures"))
        ):
            setattr(config, name, [value[block] for block in kept])
        elif name in ("first_k_dense_replace", "max_window_layers") and isinstance(value, int):
            setattr(config, name, sum(block < value for block in kept))
    config.num_hidden_layers = len(kept)
    for block in sorted(dropped, reverse=True):
        del blocks[block]


def _save(module: Any, source: Path, dtype: torch.dtype, folder: Path) -> None:
    for weight in module.parameters():
        weight.data = weight.data.to(dtype)
    for config in (module.config, module.config.get_text_config()):
        config.dtype = dtype
    module.save_pretrained(folder)
    # bbp loads weights without the source's generation settings.
    if (generation := source / "generation_config.json").exists():
        (folder / generation.name).write_bytes(generation.read_bytes())


def _fault(folder: Path, tokens: Tensor, positions: Tensor, expected: Tensor, trust_remote_code: bool) -> str | None:
    """Load the folder as its user will, and say what is wrong with it."""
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
    with opened(module) as model:
        if not torch.equal(hooked_forward(model, tokens, [], positions)[1], expected):
            return "its logits differ from the bypassed model's, so its blocks depend on their own numbers"
        prompt = tokens[:, : min(16, tokens.shape[1] // 2)]
        settings = {
            "do_sample": False,
            "num_beams": 1,
            "use_cache": True,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        generated = module.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=GENERATED_TOKENS, **settings
        )
        cached = torch.cat(generated.logits)
        uncached = model.logits(generated.sequences[:, :-1])[0, -len(cached) :]
    if not (cached.log_softmax(1) - uncached.log_softmax(1)).abs().mean() < 0.01:
        return "generation with a cache differs from generation without one"
    return None
