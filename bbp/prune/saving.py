"""Saving a pruned model a block at a time. Its files hold all that the source's did, less the dropped blocks."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from bbp.core.groups import grouped
from bbp.core.weights import Weights, bare_name
from bbp.engine.hardware import heap
from bbp.engine.loading.pretrained import is_constant
from bbp.engine.loading.weights import read_tensor, torch_dtype, value_of
from bbp.engine.model.blocks import find_blocks
from bbp.prune.terms import Blocks

SINGLE_FILE = "model.safetensors"
Tensors = dict[str, Tensor]


class Unfaithful(Exception):
    """The export would not be the model that was measured. The message says how, as the end of a sentence."""


class PrunedTensors:
    """The tensors of a transformers model without its `dropped` blocks, under the names that files give them.

    Those of the `source` that the model does not use, such as a head for further tokens, are carried over. A head
    that is stored as one more block, as GLM's and DeepSeek's are, follows the new last block.
    """

    def __init__(self, module: Any, outline: Any, source: Weights, dropped: Blocks, repaired: Collection[int]) -> None:
        """`outline` is the model as it will be, without weights."""
        self._shapes = {name: tensor.shape for name, tensor in outline.state_dict().items()}
        self._module = module
        self._source = source
        self._dropped = dropped
        self._repaired = repaired
        blocks = find_blocks(module)
        self._kept = [block for block in range(len(blocks)) if block not in dropped]
        self._paths = {bare_name(next(name for name, part in module.named_modules() if part is blocks))}

    @property
    def has_further_head(self) -> bool:
        count = len(self._kept) + len(self._dropped)
        return any(re.search("mtp|nextn", x) or (self._block_of(x) or 0) >= count for x in self._source.tensors)

    def by_block(self, dtype: torch.dtype, scratch: Path) -> Iterator[Tensors]:
        """Yield each block's tensors, and those outside the blocks. Each is in `dtype`, unless that would round it."""
        state = self._module.state_dict()
        own = grouped((self._block_of(name), name) for name in state)
        # Block 0 goes first, because it shows what the files call the blocks. Nemotron-H's differ from the model.
        saved = self._as_saved({name: state[name] for name in own[0]}, dtype, scratch)
        self._paths |= {bare_name(name).partition(".0.")[0] for name in saved}
        stored = grouped((self._block_of(name), name) for name in self._source.tensors if not is_constant(name))
        shrunk = [x for x in own[None] if self._shapes.get(x, state[x].shape) != state[x].shape]
        state |= {name: self._kept_slices(state[name], self._shapes[name]) for name in shrunk}
        changed: list[int | None] = [*self._repaired, *([None] if shrunk else [])]
        for block in (x for x in dict.fromkeys([0, *own, *stored]) if x not in self._dropped):
            if block != 0:
                saved = self._as_saved({name: state[name] for name in own.get(block, ())}, dtype, scratch)
            for name in saved.keys() & self._source.tensors.keys():  # one that was stored wider stays so
                if (wide := torch_dtype(self._source.tensors[name])).itemsize > saved[name].itemsize:
                    saved[name] = saved[name].to(wide)
            saved |= self._lacking(stored.get(block, []), saved, may_differ=block in changed)
            yield {self._renumbered(name): tensor for name, tensor in saved.items()}

    def _kept_slices(self, tensor: Tensor, shape: torch.Size) -> Tensor:
        """Cut a tensor that has a slice for each block, as Gemma-4's second embedding has, down to this shape."""
        axis = next(axis for axis, size in enumerate(shape) if size != tensor.shape[axis])
        by_block: Tensor = tensor.unflatten(axis, (len(self._kept) + len(self._dropped), -1))
        return by_block.index_select(axis, torch.tensor(self._kept)).flatten(axis, axis + 1)

    def _as_saved(self, state: Tensors, dtype: torch.dtype, scratch: Path) -> Tensors:
        """Pass tensors through transformers' own saving, which renames, unties, splits and fuses them."""
        if not state:
            return {}
        narrowed: dict[tuple[int, torch.Size], Tensor] = {}  # so that tied weights stay tied
        state = {name: value_of(tensor) for name, tensor in state.items()}
        state = {name: narrowed.setdefault((x.data_ptr(), x.shape), _narrowed(x, dtype)) for name, x in state.items()}
        with TemporaryDirectory(dir=scratch) as folder:
            self._module.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
            del state, narrowed
            heap.return_freed_memory()
            return {name: x.clone() for name, x in safetensors.torch.load_file(Path(folder, SINGLE_FILE)).items()}

    def _lacking(self, names: list[str], saved: Tensors, *, may_differ: bool) -> Tensors:
        """Read those of the source's tensors with these names that are not among the `saved`.

        Names and layouts can differ, so tensors are matched by their numbers, one by one or all together.
        """
        may_differ = may_differ or self._source.adapter is not None
        old = {name: _checksum(read_tensor(self._source.tensors[name])) for name in names}
        new = list(map(_checksum, saved.values()))
        old_size, new_size = (sum(size for size, _ in side) for side in (old.values(), new))
        is_block = bool(names) and self._block_of(names[0]) is not None
        has_same_sum = sum(x for _, x in old.values()) == sum(x for _, x in new)
        if old_size == new_size and (has_same_sum or (may_differ and is_block)):
            return {}
        known = {self._own_name(name) for name in saved}
        differing = [name for name, checksum in old.items() if checksum not in new]
        if not may_differ and (changed := [name for name in differing if self._own_name(name) in known]):
            raise Unfaithful(f"it would change the tensor {changed[0]}")
        return {x: read_tensor(self._source.tensors[x]) for x in differing if self._own_name(x) not in known}

    def _own_name(self, name: str) -> str:
        """Give a tensor's name without the prefixes that differ between the ways of saving a model."""
        return bare_name(name) if self._block_of(name) is None else re.split(r"\.[0-9]+\.", name, maxsplit=1)[1]

    def _block_of(self, name: str) -> int | None:
        match = re.match(r"(.*?)\.([0-9]+)\.", bare_name(name))
        return int(match[2]) if match and any(f".{x}".endswith(f".{match[1]}") for x in self._paths) else None

    def _renumbered(self, name: str) -> str:
        if (block := self._block_of(name)) is None:
            return name
        return name.replace(f".{block}.", f".{block - sum(x < block for x in self._dropped)}.", 1)


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return narrow if torch.equal(narrow, tensor) else tensor


def _checksum(tensor: Tensor) -> tuple[int, int]:
    """Count a tensor's numbers, and add up their bits in float32, which no change of layout affects."""
    pieces = tensor.flatten().split(2**22)
    return tensor.numel(), sum(int(x.float().view(torch.int32).sum(dtype=torch.int64)) for x in pieces)


def write_shards(groups: Iterable[Tensors], folder: Path, most: int) -> None:
    """Write groups of tensors as transformers reads them, in files of up to `most` bytes, or of one larger group."""
    shards: list[list[str]] = []
    pending: Tensors = {}
    total = 0

    def write() -> None:
        safetensors.torch.save_file(pending, folder / f"{len(shards)}.part", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for group in groups:
        if pending and _size(pending) + _size(group) > most:
            write()
        pending |= group
        total += _size(group)
        group.clear()
    write()
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if files[1:] else SINGLE_FILE))
    if files[1:]:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{SINGLE_FILE}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
