"""The pruned model's size, speed and continuations, beside the intact model's."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bbp.inputs.text.tokenizer import Tokenizer
from bbp.prune.repairs import Repairs
from bbp.prune.subject import Subject
from bbp.prune.terms import Blocks, Continuation, Preview

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 3, 12, 16


def measure_preview(subject: Subject, dropped: Blocks, repairs: Repairs | None, tokenizer: Tokenizer | None) -> Preview:
    from bbp.engine import devices
    from bbp.prune import timing

    model = subject.measurer.model
    sizes, device = timing.parameters(model, dropped), devices.device_name(model.device)
    if not subject.runs_block_by_block:
        return Preview(*sizes, None, device, [])
    windows = np.concatenate([x.windows.batch(range(len(x.windows))).inputs for x in subject.report])
    speedup = timing.speedup(model, windows[:1], dropped)
    if tokenizer is None:
        return Preview(*sizes, speedup, device, [])
    length = min(PROMPT_TOKENS, windows.shape[1] // 2)
    prompts = windows[np.unique(np.linspace(0, len(windows) - 1, PROMPTS).astype(np.int64)), :length]
    count, by_block = min(NEW_TOKENS, windows.shape[1] - length), repairs.by_block(dropped) if repairs else {}
    intact = timing.continuations(model, prompts, count, (), {}, subject.stored_dtype)
    pruned = timing.continuations(model, prompts, count, dropped, by_block, subject.stored_dtype)
    subject.measurer.files.require_unchanged()
    texts = [map(tokenizer.loaded.decode, ids) for ids in zip(prompts.tolist(), intact, pruned, strict=True)]
    return Preview(*sizes, speedup, device, [Continuation(*own) for own in texts])


def preview_as_options(preview: Preview | None, of: list[Any]) -> dict[str, Any]:
    """To be stored with the results, so that the same command need not load the model again."""
    return {"preview": asdict(preview), "preview_of": of} if preview else {}


def preview_from_options(options: dict[str, Any], of: list[Any]) -> Preview | None:
    if options.get("preview_of") != of:
        return None
    stored = options["preview"]
    return Preview(**{**stored, "continuations": [Continuation(**x) for x in stored["continuations"]]})
