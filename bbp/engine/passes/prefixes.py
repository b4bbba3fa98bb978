"""Computing what an item's choices have in common only once.

In a causal model, positions that follow the same tokens hold the same values. The linear layers, which do most of the
work, treat each position alone. So they can skip the repeats and the padding, while attention sees whole rows as usual.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.windows import Batch
from bbp.engine.hardware.kernels.packing import is_linear
from bbp.engine.model.borrowing import replaced_forwards


class Prefixes(NamedTuple):
    """Which positions of a batch's inputs need to be computed."""

    distinct: Tensor  # indices into the flattened [row, position]
    places: Tensor  # [row, position]: where each position finds its values among those


def find_prefixes(batch: Batch, device: torch.device) -> Prefixes | None:
    """Find the distinct prefixes of a batch of items. Padding takes the values of the last real position."""
    rows, length = batch.inputs.shape
    if batch.kind == "text" or rows in (1, length):  # in a square, a layer's input might be transposed unnoticed
        return None
    seen: dict[tuple[int, int], int] = {}
    places = np.empty((rows, length), np.int64)
    for row, ids in enumerate(ids for window in batch.contents for ids in window.rows[0]):
        place = -1
        path = [place := seen.setdefault((place, token), len(seen)) for token in ids.tolist()]
        places[row] = path + [place] * (length - len(path))
    return Prefixes(*(torch.from_numpy(x).to(device) for x in (np.unique(places, return_index=True)[1], places)))


def once_per_prefix(block: nn.Module, local: threading.local) -> AbstractContextManager[None]:
    """While this lasts, the block's linear layers compute only the thread's `local.prefixes`."""

    def forward(usual: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if local.prefixes is None or x.shape[:-1] != local.prefixes.places.shape:
            return usual(x)
        distinct, places = local.prefixes
        return (
            usual(x.flatten(0, 1).index_select(0, distinct)).index_select(0, places.flatten()).view(*places.shape, -1)
        )

    return replaced_forwards({layer: partial(forward, layer.forward) for layer in filter(is_linear, block.modules())})
