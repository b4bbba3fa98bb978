"""Where each tensor lies in a safetensors file."""

import json
import math
from pathlib import Path

from bbp.core.weights import DTYPES, Piece, StoredTensor
from bbp.inputs.checkpoints.formats.parts import damaged

_LARGEST_HEADER = 100_000_000


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors, and the file's metadata. Refuses a file that is cut short."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER:
            raise damaged(path)
        text = file.read(length)
    tensors, size = {}, 8 + length
    try:
        header = json.loads(text)
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, entry in header.items():
            dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype][1]:
                raise damaged(path)
            tensors[name] = StoredTensor(dtype, shape, (Piece(path, 8 + length + start, shape),))
            size += end - start
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(path) from None
    if size != path.stat().st_size:
        raise damaged(path)
    return tensors, metadata
