"""Files of token ids: NumPy's .npy, and bare arrays, whose type must be worked out."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError, first_line, log_once
from bbp.inputs.data.contents import MappedIds, TokenIds
from bbp.inputs.text_files import FORMATS, is_binary

SUFFIXES = (".bin", ".npy")
NPY = b"\x93NUMPY"
LLM_C_HEADER = 1024  # bytes: 256 int32, of which the first names the type and the third counts the ids
LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
ENOUGH = 8  # values, for a pattern among them to be no accident


def is_token_file(path: Path, head: bytes, dtype: str | None = None) -> bool:
    """Say whether a file holds token ids. Unlike a text of such a name, they have some bytes that no text has.

    With `dtype`, the user has said that there are ids, so any binary file will do, and so will bytes of text.
    """
    if head.startswith(NPY):
        return True
    if path.suffix.lower() in SUFFIXES:
        return not head.startswith(FORMATS) and bool(dtype == "uint8" or re.search(rb"[\x00-\x08\x0e-\x1a]", head))
    return dtype is not None and not head.startswith(FORMATS) and is_binary(head)


@dataclass(frozen=True)
class TokenFiles:
    """Files of token ids that are not opened yet, because the width of an id may depend on the model."""

    source: str
    paths: tuple[Path, ...]
    dtype: str | None  # as the user has named it

    def open(self, vocabulary: int | None) -> TokenIds:
        parts = tuple(_open(path, vocabulary, self.dtype) for path in self.paths)
        _require_one_kind(parts)
        return TokenIds(self.source, parts, 0, sum(map(len, parts)))


def _require_one_kind(parts: Sequence[MappedIds]) -> None:
    """Refuse a file with far fewer distinct values than another, such as the label masks beside a set's ids."""
    distinct = {
        part.path: len(np.unique([part[start : start + 16] for start in np.linspace(0, len(part) - 16, 16, dtype=int)]))
        for part in parts
        if len(part) >= 256
    }
    paths = sorted(distinct, key=distinct.__getitem__)
    if paths and 8 * distinct[paths[0]] < distinct[paths[-1]]:
        raise BbpError(
            f"{paths[0]} has far fewer distinct values than {paths[-1].name}, so it seems to hold a mask or padding,"
            " and not token ids. Name one file, or a folder that holds only ids."
        )


def _open(path: Path, vocabulary: int | None, named: str | None) -> MappedIds:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(12)
    if head.startswith(NPY):
        return _as_named(_open_npy(path), named)
    magic = int.from_bytes(head[:4], "little")
    count = int.from_bytes(head[8:], "little")
    if magic in LLM_C_TYPES:
        dtype = np.dtype(LLM_C_TYPES[magic])
        if size != LLM_C_HEADER + count * dtype.itemsize:
            raise BbpError(f"{path} does not hold the {count:,} token ids that its header promises. Write it again.")
        return _as_named(MappedIds(path, LLM_C_HEADER, count, dtype), named)
    halves = _sample(path, size)
    evident = _evident_dtype(halves)
    if _starts_unlike_the_rest(halves):
        raise BbpError(
            f"The start of {path} is unlike the rest, so it may be a header, which bbp would read as ids. If so, save"
            " the ids without it, as in np.save('ids.npy', np.fromfile(FILE, DTYPE, offset=BYTES)). If it holds only"
            " ids, do that with an offset of 0."
        )
    # Wide ids are certain, since their upper halves are small. Narrow ones can be mistaken for each other.
    if named and evident in ("uint32", "int64") and evident != named:
        raise BbpError(f"{path} holds {evident} values, and --token-dtype says {named}. Leave that option out.")
    if named and evident not in (None, named):
        doubt = f"Reading {path.resolve()} as {named}, as --token-dtype says, although its values look like {evident}."
        log_once(logging.WARNING, doubt)
    dtype = np.dtype(named or _certain_dtype(path, evident, vocabulary)).newbyteorder("<")
    if size % dtype.itemsize:
        raise BbpError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} token ids."
            " If it was cut short, write it again. Otherwise check --token-dtype."
        )
    return MappedIds(path, 0, size // dtype.itemsize, dtype)


def _as_named(ids: MappedIds, named: str | None) -> MappedIds:
    if named not in (None, ids.dtype.name):
        raise BbpError(f"The header of {ids.path} says {ids.dtype.name}, and --token-dtype says {named}. Leave it out.")
    return ids


def _open_npy(path: Path) -> MappedIds:
    try:
        array: Any = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header raises many kinds
        raise BbpError(
            f"{path} is cut short, or is not a plain array ({first_line(error)}). Save one array of token ids."
        ) from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise BbpError(
            f"{path} holds {array.dtype} values of shape {array.shape}."
            " Token ids are integers, in one or two dimensions."
        )
    if not array.flags.c_contiguous:
        raise BbpError(f"{path} is stored column by column. Save np.ascontiguousarray(ids) instead.")
    return MappedIds(path, array.offset, array.size, array.dtype)


def _sample(path: Path, size: int) -> NDArray[np.int64]:
    """Read groups of eight bytes from all over the file, as their 16-bit halves [group, 4]."""
    groups = size // 8
    file = MappedIds(path, 0, 4 * groups, np.dtype("<u2"))
    step = max(1024, groups // 64)
    stretches = [file[4 * start : 4 * (start + 1024)] for start in range(0, max(groups, 1), step)]
    return np.concatenate(stretches).reshape(-1, 4)


def _starts_unlike_the_rest(halves: NDArray[np.int64]) -> bool:
    """Say whether the first 64 bytes have more zeros, or more unusual values, than any others. Headers do."""
    rows = halves[: len(halves) // 8 * 8].reshape(-1, 32)
    middle = len(rows) // 2
    counts = ((rows == 0).sum(1), np.isin(rows, rows[middle:], invert=True).sum(1))
    return middle >= 32 and any(count[0] >= count[middle // 2 : middle].max() + 4 for count in counts)


def _looks_like_bytes(halves: NDArray[np.int64]) -> bool:
    """Say whether odd and even bytes take the same values, as the two bytes of a wider id never do."""
    low, high = (np.bincount(x.ravel(), minlength=256) for x in (halves % 256, halves // 256))
    is_varied = np.count_nonzero(low) >= 2 and low.max() > 8 * low.mean()  # neither constant, nor random
    return bool(is_varied and np.abs(low - high).sum() < 0.3 * low.sum())


def _evident_dtype(halves: NDArray[np.int64]) -> str | None:
    """Tell the ids' type. In uint16, odd and even halves look alike, and in a wider type the upper ones are small.

    The vocabulary cannot settle this alone: every uint32 id of a small vocabulary is also two valid uint16 ids.
    """
    lower = halves[:, 0::2]
    upper = halves[:, 1::2]
    if not halves[:, 1:].any() and np.count_nonzero(halves) >= ENOUGH:
        return "int64"
    for bound in (1, 16):  # ids below 65,536, and then below a million
        if (upper < bound).all() and np.count_nonzero(lower >= bound) >= ENOUGH:
            return "uint32"
    for bound in (16, 1):
        fewer, more = sorted(int(np.count_nonzero(x >= bound)) for x in (lower, upper))
        if more >= ENOUGH:
            return None if 2 * fewer <= more else "uint8" if _looks_like_bytes(halves) else "uint16"
    return None


def _certain_dtype(path: Path, evident: str | None, vocabulary: int | None) -> str:
    if evident is None:
        raise BbpError(
            f"{path} has no header, and its values do not show how wide a token id is."
            " Say which with --token-dtype uint16 or --token-dtype uint32."
        )
    if evident == "uint8":
        raise BbpError(
            f"{path} seems to hold single bytes, such as a mask or a text, and not wider token ids."
            " If each byte is a token id, pass --token-dtype uint8."
        )
    if evident == "uint16" and vocabulary and vocabulary > 2**16:
        raise BbpError(
            f"{path} looks like uint16, which cannot hold all of this model's {vocabulary:,} token ids, so it may"
            " come from another tokenizer. If it is right, pass --token-dtype uint16."
        )
    return evident
