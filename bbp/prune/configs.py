"""The config of a model that has lost some blocks, and which blocks can go without changing the others.

Lists of each family's keys would lag, so a setting's shape suggests how it changes, and building the model again
proves it.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, product
from typing import Any

import torch
from torch import nn

from bbp.engine.loading.pretrained import FURTHER_BLOCKS, quiet_transformers
from bbp.engine.model.blocks import find_blocks
from bbp.prune.terms import Blocks

Settings = dict[str, Any]  # a config, by its keys
MOST_TRIED = 27  # configs, where it is unclear whether some settings count the first blocks or the last

_ABOUT_BLOCKS = re.compile("layer|block|idx|dense|pattern")
_COUNTS_OTHER_THINGS = re.compile("size|dim|freq|period|interval|offset|step|every|pattern|nextn|mtp")
# llama.cpp knows these models' attention scale only by their number of blocks.
_SCALED_BY_DEPTH = {("gemma2", 46), ("gemma3_text", 62)}


def pruned_config(model: Any, dropped: Blocks) -> Any:
    """Give a config from which transformers builds the model's other blocks just as they are, or None if there is none.

    There is none where, say, every second block is a mixture of experts and one block is dropped.
    """
    whole, settings = _settings(model.config)
    before = _describe_blocks(model)
    kept = [block for block in range(len(before)) if block not in dropped]
    readings = {name: _readings(name, value, kept, len(before)) for name, value in settings.items()}
    for values in islice(product(*readings.values()), MOST_TRIED):
        settings.update(zip(readings, values, strict=True))
        if "attention_types" in settings:  # GPT-Neo makes its list of layers from this as it loads
            settings["attention_types"] = [[settings["attention_layers"], 1]]
        with suppress(Exception), quiet_transformers():  # a config that no longer fits raises every kind
            config = type(model.config).from_dict(copy.deepcopy(whole))
            if _are_same(before, _describe_built(model, config), kept):
                return config
    return None


def match_to_weights(config: Any, model: Any, dtype: torch.dtype, *, has_further_head: bool, with_code: bool) -> None:
    """Make a config describe the model's weights as they are saved. The source's may describe an earlier state of them.

    Unless the export comes `with_code` of its own, transformers' classes are what was checked, so it names no others.
    """
    text = config.get_text_config()
    head = model.get_output_embeddings()
    config.architectures = [type(model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs if getattr(config, name, None))):
        part.dtype = dtype
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        config.tie_word_embeddings = text.tie_word_embeddings = False
    if not has_further_head and getattr(text, FURTHER_BLOCKS, None):
        setattr(text, FURTHER_BLOCKS, 0)
    if not with_code:
        vars(config).pop("auto_map", None)


def _settings(config: Any) -> tuple[Settings, Settings]:
    """Give all of a config's settings, and the part of them that describes its language model."""
    whole = config.to_dict()
    inner = (name for name, value in vars(config).items() if value is config.get_text_config())
    return whole, whole.get(next(inner, None), whole)


def _readings(name: str, value: Any, kept: list[int], count: int) -> list[Any]:
    """List what a setting may become when only the `kept` of `count` blocks remain, the likeliest first."""
    is_about_blocks = bool(_ABOUT_BLOCKS.search(name))
    if isinstance(value, list | tuple) and is_about_blocks and _are_block_numbers(value, count):
        return [[kept.index(block) for block in value if block in kept]]
    if isinstance(value, dict) and is_about_blocks and all(str(key).isdecimal() for key in value):
        return [{type(key)(kept.index(int(key))): x for key, x in value.items() if int(key) in kept}]
    if _has_entry_for_each(name, value, count):
        entries = [*(value[block] for block in kept), *value[count:]]
        return ["".join(entries) if isinstance(value, str) else entries]
    if type(value) is int and is_about_blocks and 0 < value <= count and not _COUNTS_OTHER_THINGS.search(name):
        leading = sum(block < value for block in kept)
        trailing = sum(block >= count - value for block in kept)
        return list(dict.fromkeys((leading, trailing, value)))
    return [value]


def _are_block_numbers(values: Sequence[Any], count: int) -> bool:
    return all(type(x) is int and 0 <= x < count for x in values) and list(values) == sorted(set(values))


def _has_entry_for_each(name: str, value: Any, count: int) -> bool:
    """Say whether a setting lists something for each block. Further entries are those of a head for more tokens."""
    if isinstance(value, str):
        return "pattern" in name and len(value) == count
    if not isinstance(value, list | tuple) or name.endswith(("_id", "_ids", "architectures")):
        return False
    return len(value) == count or (len(value) > count and "layer" in name)


def outline_of(model: Any, config: Any) -> Any:
    """Build a model of the same class from this config, without weights."""
    with quiet_transformers(), torch.device("meta"):
        return type(model)(copy.deepcopy(config))


@cache
def _describe_blocks(model: Any) -> list[Settings]:
    return _describe_built(model, model.config)


def _describe_built(model: Any, config: Any) -> list[Settings]:
    return [_describe(block) for block in find_blocks(outline_of(model, config))]


def _describe(block: nn.Module) -> Settings:
    """Describe a block by each part's class and simple settings, and each weight's shape."""
    facts: Settings = {name: tuple(weight.shape) for name, weight in block.named_parameters()}
    for name, part in block.named_modules():
        facts[name] = type(part)
        facts |= {f"{name}:{key}": x for key, x in vars(part).items() if isinstance(x, int | float | str | None)}
    return facts


def _are_same(before: list[Settings], after: list[Settings], kept: list[int]) -> bool:
    """Say whether the `kept` blocks are built as before, apart from numbers that name or count blocks."""

    def is_same(old: Any, new: Any) -> bool:
        return bool(new == old or (type(old) is int and old <= len(before) and new == sum(x < old for x in kept)))

    if _has_attention(before) and not _has_attention(after):  # a hybrid's cache needs some
        return False
    return len(after) == len(kept) and all(
        before[block].keys() == new.keys() and all(is_same(old, new[key]) for key, old in before[block].items())
        for block, new in zip(kept, after, strict=True)
    )


def _has_attention(blocks: list[Settings]) -> bool:
    return any(isinstance(x, type) and x.__name__.endswith("Attention") for block in blocks for x in block.values())


class Pattern:
    """The kinds of block that a model repeats with a fixed period.

    llama.cpp and vLLM assume that period for some families, whatever the config lists. A pruned model is right there
    only if its blocks are of the kinds that the source's first ones are.
    """

    def __init__(self, model: Any) -> None:
        settings = _settings(model.config)[1]
        self._count = len(find_blocks(model))
        lists = (x[: self._count] for name, x in settings.items() if _has_entry_for_each(name, x, self._count))
        periodic = list(filter(_is_periodic, lists))
        self._kinds = [[entries[block] for entries in periodic] for block in range(self._count)]
        self._needs_all = (settings.get("model_type"), self._count) in _SCALED_BY_DEPTH

    def completed(self, dropped: Blocks, count: int) -> Blocks | None:
        """Give `count` interior blocks, these among them, whose loss keeps the pattern. None means that none do."""
        *wanted, last = self._kinds[: self._count - count]
        gone: list[int] = []
        for block, kind in enumerate(self._kinds[:-1]):
            place = block - len(gone)
            if block in dropped or place >= len(wanted) or kind != wanted[place]:
                gone.append(block)
        return tuple(gone) if len(gone) == count and self._kinds[-1] == last and not self._needs_all else None

    def is_kept(self, dropped: Blocks) -> bool:
        return self.completed(dropped, len(dropped)) is not None

    def possible_counts(self) -> Iterator[int]:
        return (count for count in range(1, self._count - 1) if self.completed((), count))


def _is_periodic(entries: Sequence[Any]) -> bool:
    """Say whether entries repeat: at least twice, or once up to the first entry that differs, as in aaab."""
    odd = next((place for place, entry in enumerate(entries) if entry != entries[0]), None)
    periods = () if odd is None else (odd + 1, *range(2, len(entries) // 2 + 1))
    return any(entries[period:] == entries[: len(entries) - period] for period in periods)
