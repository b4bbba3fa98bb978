"""The configuration of a model without some of its blocks, and whether it still describes the blocks that stay."""

import copy
import json
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from bbp.engine import loading
from bbp.engine.quiet import quiet_transformers

# Lists in a configuration that name blocks, as against those with an entry for each block.
BLOCK_NUMBER_LISTS = ("mlp_only_layers", "attn_layer_indices", "full_attn_idxs", "moe_layers")
# Settings that count the leading blocks of some kind.
LEADING_COUNTS = ("first_k_dense_replace", "max_window_layers")


def config_without(whole: Any, dropped: Collection[int]) -> Any:
    pruned = copy.deepcopy(whole)
    config = pruned.get_text_config()
    count = config.num_hidden_layers
    kept = [block for block in range(count) if block not in dropped]
    for name, value in list(vars(config).items()):
        if name in BLOCK_NUMBER_LISTS and value:
            setattr(config, name, [kept.index(block) for block in value if block in kept])
        elif (
            isinstance(value, list | tuple)
            and len(value) == count
            and not name.endswith(("_id", "_ids", "architectures"))
        ):
            setattr(config, name, [value[block] for block in kept])
        elif name in LEADING_COUNTS and isinstance(value, int):
            setattr(config, name, sum(block < value for block in kept))
    if hasattr(config, "attention_types"):  # GPT-Neo makes its list of layers from this pattern as it loads
        config.attention_types = [[list(config.attention_layers), 1]]
    config.num_hidden_layers = len(kept)
    return pruned


class Layouts:
    """Tells, without weights, whether transformers would rebuild the kept blocks as they are now.

    It would not where, say, every second block is a mixture of experts and one block is dropped.
    """

    def __init__(self, outline: Any) -> None:
        self._outline = outline
        self._whole = self._rebuilt(())
        self._known: dict[frozenset[int], bool] = {}

    def allow(self, dropped: Collection[int]) -> bool:
        key = frozenset(dropped)
        if key not in self._known:
            try:
                blocks = self._rebuilt(dropped)
            except Exception:  # a configuration that no longer fits raises every kind
                blocks = []
            kept = [number for number in range(len(self._whole)) if number not in dropped]
            self._known[key] = len(blocks) == len(kept) and all(
                _is_same(self._whole[old], blocks[new], new - old) for new, old in enumerate(kept)
            )
        return self._known[key]

    def _rebuilt(self, dropped: Collection[int]) -> list[dict[str, Any]]:
        config = config_without(self._outline.config, dropped)
        with quiet_transformers(), torch.device("meta"):
            reloaded = type(config).from_dict(json.loads(config.to_json_string(use_diff=False)))
            return [_describe(block) for block in loading.find_blocks(type(self._outline)(reloaded))]


def _describe(block: nn.Module) -> dict[str, Any]:
    """Each part's class and simple settings, and each weight's shape."""
    facts: dict[str, Any] = {name: tuple(weight.shape) for name, weight in block.named_parameters()}
    for name, part in block.named_modules():
        facts[name] = type(part)
        settings = {key: x for key, x in vars(part).items() if isinstance(x, int | float | str | None)}
        facts |= {f"{name}:{key}": x for key, x in settings.items() if not key.endswith("num_hidden_layers")}
    return facts


def _is_same(old: dict[str, Any], new: dict[str, Any], shift: int) -> bool:
    """A block's own number may have moved by `shift`."""
    return old.keys() == new.keys() and all(
        new[key] == value or (type(value) is int and new[key] == value + shift) for key, value in old.items()
    )
