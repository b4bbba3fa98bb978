"""Adapters that bbp's own merge does not cover, such as LoRA on a mixture of experts. peft merges those in memory."""

import json
import re
import warnings
from importlib.util import find_spec
from typing import Any

from bbp.core.errors import CheckpointError, first_line
from bbp.core.weights import Adapter
from bbp.engine.hardware.devices import is_out_of_memory
from bbp.engine.loading.adapters import embedding_rows
from bbp.engine.loading.weights import read_tensor


def require_peft(adapter: Adapter, *, stream: bool) -> None:
    """Refuse an adapter that peft cannot be asked to merge, before any weight is read."""
    if stream or not find_spec("peft"):
        raise CheckpointError(
            f"The adapter in {adapter.where} is more than LoRA on the linear layers of its base model. It needs peft"
            " (pip install peft) and memory for the whole model, since it cannot be streamed. Otherwise check --base,"
            " or save it merged."
        )


def _own_config(model: Any, adapter: Adapter) -> Any:
    """Make the adapter's patterns fit this class of the model. peft would pass over a scale that matches nothing."""
    written = json.dumps(adapter.config)
    names = [name for name, _ in model.named_parameters()]
    if not any("language_model" in name for name in names):
        written = re.sub(r"language_model(\\\\\.|\.(?![*+]))?", "", written)
    config = json.loads(written)
    for pattern in config.get("alpha_pattern") or ():
        if not any(re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", name) for name in names):
            raise ValueError(f"its alpha_pattern {pattern} matches nothing")
    return config


def merge_with_peft(model: Any, adapter: Adapter) -> None:
    """Merge an adapter into a transformers model, in place. Whatever peft would pass over is refused."""
    import peft

    tensors = {f"base_model.model.{name}": read_tensor(x) for name, x in adapter.tensors.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.get_peft_config(_own_config(model, adapter))  # which raises for an unknown option
            if rows := embedding_rows(model, adapter):
                model.resize_token_embeddings(rows, mean_resizing=False)
            tuned = peft.PeftModel(model, config)
            report: Any = peft.set_peft_model_state_dict(tuned, tensors)
            unloaded = [name for name in report.missing_keys if ".default" in name and "ranknum" not in name]
            if report.unexpected_keys or unloaded:
                raise ValueError(f"{min(report.unexpected_keys or unloaded)} is on one side only")
            _untie_if_adapted(model)
            tuned.merge_and_unload().eval()
    except Exception as error:  # each kind of adapter raises its own
        if is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"peft cannot merge the adapter in {adapter.where} ({first_line(error)}). Give the model that it was"
            " trained on with --base, or merge it with peft's merge_and_unload and save that."
        ) from error


def _untie_if_adapted(model: Any) -> None:
    """Give the output head its own weight, or merging would add to both what training added to only one."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_adapted = hasattr(embedding, "base_layer") or hasattr(head, "base_layer")
    if is_adapted and head.weight is embedding.weight:
        getattr(head, "base_layer", head).weight = type(head.weight)(head.weight.detach().clone(), False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
