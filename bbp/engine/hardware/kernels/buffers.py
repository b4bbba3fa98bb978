"""Tensors of a tile's size that each thread uses again and again.

New ones would cost page faults, and once freed they would pile up in the heap.
"""

import threading

import torch
from torch import Tensor


def reused(local: threading.local | None, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Give the thread's CPU buffer [row, column] of this name. Its values last until that name is asked for again."""
    buffers: dict[tuple[object, ...], Tensor] = {} if local is None else vars(local).setdefault("buffers", {})
    key = name, columns, dtype
    if key not in buffers or len(buffers[key]) < rows:
        buffers[key] = torch.empty(rows, columns, dtype=dtype, device="cpu")
    return buffers[key][:rows]
