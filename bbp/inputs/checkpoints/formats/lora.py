"""What PEFT writes for an adapter. Every option is applied, known to be harmless, left to peft, or refused by name."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import CheckpointError
from bbp.core.weights import Adapter, LowRank, StoredTensor
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, read_json
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "adapter_model.bin")
_APPLIED = (
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
)
_HARMLESS = (
    # These say which tensors were saved, and how the base model lays out its own.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    # These matter only in training, or only together with an option that is refused.
    *("lora_dropout", "eva_config", "runtime_config", "inference_mode", "megatron_core", "qalora_group_size"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
)
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # PiSSA, OLoRA and others change the base too
}
# With these, what peft merges is not the model that was trained, or has other blocks than its config says.
_REFUSED = ("task_type", "init_lora_weights", "layer_replication", "alora_invocation_tokens")
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_MERGE = "Merge the adapter with peft's merge_and_unload and save that, or pass the model in memory to bbp.profile."


def is_in(names: Collection[str]) -> bool:
    """Say whether these file names are those of an adapter."""
    return any(name in names for name in (CONFIG, *FILES))


def find(folder: Folder) -> list[FileGroup]:
    """List the adapter's weight file, which is of no use without a whole config."""
    read_config(folder)
    for name in FILES:
        if name in folder.names:
            return [FileGroup(folder, (name,), _describe)]
    raise Incomplete(f"{folder.address} has {CONFIG} but no {FILES[0]}. Is it still being written?")


def read_config(folder: Folder) -> dict[str, Any]:
    if CONFIG not in folder.names:
        raise Incomplete(f"{folder.address} has an adapter's weights but no {CONFIG}. Is it still being written?")
    return read_json(folder.path_of(CONFIG))


def _describe(path: Path) -> dict[str, StoredTensor]:
    return {name.removeprefix("base_model.model."): x for name, x in read_state_dict(path).items()}


def _uncovered_options(config: Mapping[str, Any]) -> list[str]:
    """List the options that are set, and that bbp's own merge does not apply."""
    return [
        option
        for option, value in config.items()
        if not (value is None or value is False or value in ({}, []))
        and not (option in (*_APPLIED, *_HARMLESS) or value in _ALLOWED_VALUES.get(option, ()))
    ]


def changed_among(names: Iterable[str], adapter: Iterable[str]) -> list[str]:
    """Pick the model's tensors that an adapter's tensors change. Names count from their block's number on."""

    def module(name: str) -> str:
        return re.sub(r"^[^0-9]*\.", "", re.sub(r"\.(lora_.*|base_layer.*|[^.]*)$", "", name))

    modules = set(map(module, adapter))
    return [name for name in names if module(name) in modules]


def explains_change(
    adapter: Mapping[str, StoredTensor], pairs: Mapping[str, tuple[StoredTensor, StoredTensor]]
) -> bool:
    """Say whether weights, given by name before and after, have changed along the adapter's first low-rank product."""
    for down in (name for name in adapter if name.endswith(".lora_A.weight") and ".experts." not in name):
        for name in (x for x in changed_among(pairs, [down]) if x.endswith(".weight")):
            product = adapter[down.replace(".lora_A.", ".lora_B.")].as_float32() @ adapter[down].as_float32()
            change = pairs[name][1].as_float32() - pairs[name][0].as_float32()
            fitting = [x for x in (product, product.T) if x.shape == change.shape]
            return any(np.vdot(x, change) > 0.9 * np.linalg.norm(x) * np.linalg.norm(change) for x in fitting)
    return False


def describe_adapter(config: Mapping[str, Any], tensors: Mapping[str, StoredTensor], where: Path) -> Adapter:
    """Sort an adapter's tensors by what they do to the base model, given its adapter_config.json."""
    uncovered = _uncovered_options(config)
    if "num_virtual_tokens" in uncovered:
        raise CheckpointError(f"The adapter in {where} tunes a prompt. bbp measures only adapters that change weights.")
    if option := next((x for x in _REFUSED if x in uncovered), None):
        raise CheckpointError(
            f"The adapter in {where} sets {option} to {json.dumps(config[option])[:60]}, which bbp cannot apply."
            f" {_MERGE}"
        )
    modules: dict[str, dict[str, StoredTensor]] = {}
    overwritten = {}
    replaced = {}
    rows = {}
    try:
        for name, tensor in tensors.items():
            if ending := next((x for x in _ROLES if name.endswith(f".{x}")), None):
                modules.setdefault(name.removesuffix(f".{ending}"), {})[_ROLES[ending]] = tensor
            elif name.endswith(_TOKEN_ROWS):
                module = name.removesuffix(_TOKEN_ROWS)
                rows[module] = _trained_tokens(config, module), tensor
            elif ".original_module." in name or ".modules_to_save." in name:
                continue  # the base's own, which a saved module replaces, and a second copy of that module
            elif any(f"{module}." in name for module in config.get("modules_to_save") or ()):
                replaced[name] = tensor
            else:  # biases, and embeddings that were resized
                overwritten[re.sub(r"\.(token_adapter\.)?base_layer\.", ".", name)] = tensor
        low_rank = {
            module: _low_rank(config, module, by_role, where) for module, by_role in modules.items() if not uncovered
        }
    except (KeyError, TypeError, ValueError, IndexError, StopIteration, ZeroDivisionError, re.error):
        raise CheckpointError(f"The {CONFIG} in {where} does not fit its weights. {_MERGE}") from None
    if not (low_rank or (uncovered and tensors)):
        raise CheckpointError(
            f"The adapter in {where} holds no LoRA weights. Under DeepSpeed ZeRO-3 or FSDP, gather them before saving."
        )
    return Adapter(
        where, config, dict(tensors), low_rank, overwritten, replaced, rows, bool(config.get("ensure_weight_tying"))
    )


def _low_rank(config: Mapping[str, Any], module: str, tensors: Mapping[str, StoredTensor], where: Path) -> LowRank:
    rank = _for_module(config.get("rank_pattern"), module, config.get("r", 8))
    alpha = _for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    down = tensors["down"]
    up = tensors["up"]
    agreements = {
        "r": len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1] == rank,
        "use_dora": ("magnitude" in tensors) == bool(config.get("use_dora")),
        "lora_bias": ("bias" in tensors) == bool(config.get("lora_bias")),
    }
    for option, agrees in agreements.items():
        if not agrees:
            raise CheckpointError(f"In {where}, the weights of {module} do not fit `{option}` in {CONFIG}. {_MERGE}")
    scale = alpha / math.sqrt(rank) if config.get("use_rslora") else alpha / rank
    return LowRank(down, up, scale, tensors.get("bias"), tensors.get("magnitude"))


def _for_module(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """As in peft, the first pattern that matches the end of the module's name wins."""
    return next((x for pattern, x in (patterns or {}).items() if re.match(rf"(.*\.)?({pattern})$", module)), default)


def _trained_tokens(config: Mapping[str, Any], module: str) -> list[int]:
    tokens = config["trainable_token_indices"]
    if isinstance(tokens, dict):
        tokens = next(ids for name, ids in tokens.items() if module.endswith(name))
    return [int(token) for token in tokens]


def arithmetic(adapter: Adapter) -> str:
    """Write down all that decides the merged weights, apart from the adapter's tensors, for its checksum."""
    if not adapter.low_rank:
        return json.dumps({key: x for key, x in adapter.config.items() if x and key not in _HARMLESS}, sort_keys=True)
    scales = {module: change.scale for module, change in adapter.low_rank.items()}
    tokens = {module: ids for module, (ids, _) in adapter.rows.items()}
    return json.dumps([scales, tokens, sorted(adapter.replaced), adapter.keeps_ties], sort_keys=True)


def changes_an_embedding(tensors: Iterable[str]) -> bool:
    """Say whether an adapter with tensors of these names adds to the token embedding or to the output head."""
    return any("lora_embedding" in name or re.search(r"(lm_head|embed_out)\.lora_", name) for name in tensors)
