"""Saving a pruned model so that its files hold all that the source's did, less the dropped blocks."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from bbp.core.groups import grouped
from bbp.core.weights import Weights, bare_name
from bbp.engine.blocks import find_blocks
from bbp.engine.loading import is_constant
from bbp.engine.weights import read_tensor
from bbp.prune.terms import Blocks

Checksum = tuple[int, int]


def save_with_all_tensors(
    module: Any, source: Weights, dropped: Blocks, repaired: Collection[int], folder: Path
) -> str | None:
    """Save a transformers model that has lost the `dropped` blocks, and compare the files with the source's.

    Tensors that the model does not use, such as a head for several tokens, are carried over. Return the name of any
    that is then still missing or changed. An adapter changes tensors by design, so there is no comparison with one.
    """
    module.save_pretrained(folder)
    if source.adapter or not (lacking := _lacking(module, source, dropped, repaired, folder)):
        return None
    unused = {name: read_tensor(source.tensors[name]) for name in lacking}
    module.save_pretrained(folder, state_dict=unused | module.state_dict())
    return min(_lacking(module, source, dropped, repaired, folder), default=None)


def _lacking(module: Any, source: Weights, dropped: Blocks, repaired: Collection[int], folder: Path) -> list[str]:
    """List the source's tensors that the folder should hold and does not.

    transformers renames, ties, splits and fuses tensors as it saves. So they are matched by their numbers alone, and a
    block's are taken together.
    """
    blocks = find_blocks(module)
    path = "." + bare_name(next(name for name, part in module.named_modules() if part is blocks))
    kept = [block for block in range(len(blocks) + len(dropped)) if block not in dropped]

    def checksums(tensors: Iterable[tuple[str, Tensor]], count: int) -> dict[int | None, list[tuple[str, Checksum]]]:
        """Give each tensor's name and checksum, by the number of its block. None stands for all outside them."""
        found = []
        for name, tensor in (x for x in tensors if not is_constant(x[0])):
            match = re.match(r"(.*?)\.([0-9]+)\.", bare_name(name))
            is_in_block = match and path.endswith(f".{match[1]}") and int(match[2]) < count
            found.append((int(match[2]) if match and is_in_block else None, (name, _checksum(tensor))))
        return grouped(found)

    old = checksums(((name, read_tensor(x)) for name, x in source.tensors.items()), len(kept) + len(dropped))
    new = checksums(_saved(folder), len(kept))
    present = {checksum for _, checksum in new[None]}
    lacking = [name for name, checksum in old[None] if checksum not in present]
    for number, block in enumerate(kept):
        totals = [[sum(x[part] for _, x in side) for part in (0, 1)] for side in (old[block], new[number])]
        if block not in repaired and totals[0] != totals[1]:
            lacking += [name for name, x in old[block] if x not in {checksum for _, checksum in new[number]}]
    return lacking


def _checksum(tensor: Tensor) -> Checksum:
    """Count a tensor's numbers, and add up their bits in float32, which no change of layout affects."""
    return tensor.numel(), int(tensor.float().view(torch.int32).sum(dtype=torch.int64))


def _saved(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 (it is no dict)
