"""Joining a text's parts, and keeping an even sample of them, in memory that does not grow with the text."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.inputs.data.contents import SEPARATOR, Conversation, Conversations, Text, TokenIds
from bbp.inputs.data.recipes import Part

PIECE = 16_384  # characters or token ids: long beside a window, so that few windows cross a seam
_KINDS = {str: "text", Conversation: "conversations", np.ndarray: "token ids"}

Piece = TypeVar("Piece", str, NDArray[np.int64])
TextContent = Text | Conversations | TokenIds


def piece_size(limit: int) -> int:
    return min(PIECE, limit // 8)


def piece_count(limit: int) -> int:
    return limit // (piece_size(limit) + len(SEPARATOR))


def joined(groups: Iterable[Iterable[Part]]) -> Iterator[Part]:
    """Join the parts of several records or files. The blank line between them counts only in text."""
    for index, parts in enumerate(groups):
        if index:
            yield SEPARATOR
        yield from parts


def first_piece(parts: Iterable[Part], size: int) -> list[Part]:
    """Take the first `size` characters or ids, or the whole conversations that make up about as much."""
    piece: list[Part] = []
    for part in parts:
        if isinstance(part, Conversation):
            piece.append(part)
            size -= len(part.json)
        else:
            piece.append(part[:size] if isinstance(part, str) else part[:size].copy())
            size -= len(part)
        if size <= 0:
            break
    texts = [part for part in piece if isinstance(part, str)]
    if len(texts) < len(piece):
        return piece
    return ["".join(texts)] if any(texts) else []


def sample(parts: Iterable[Part], source: str, limit: int) -> tuple[TextContent, bool]:
    """Keep everything, or an even sample of about `limit`, and say whether anything was left out."""
    kind, checked = _of_one_kind(parts, source)
    if kind is Conversation:
        items, is_thinned = _thin_conversations(checked, limit)
        return Conversations(source, tuple(items)), is_thinned
    if kind is str:
        texts, is_thinned = _thin(_pieces(checked, piece_size(limit), "".join), limit, spare=4)
        return Text(source, (SEPARATOR if is_thinned else "").join(texts)), is_thinned
    arrays, is_thinned = _thin(_pieces(checked, piece_size(limit), np.concatenate), limit, spare=2)
    return TokenIds(source, tuple(arrays), 0, sum(map(len, arrays))), is_thinned


def _of_one_kind(parts: Iterable[Part], source: str) -> tuple[type, Iterator[Any]]:
    """Give the kind of the first part that holds anything, and the parts, which must all be of that kind."""
    rest = iter(parts)
    separators = 0
    for first in rest:
        if not isinstance(first, str) or first not in ("", SEPARATOR):
            break
        separators += first == SEPARATOR
    else:
        return str, iter(())

    def checked() -> Iterator[Part]:
        for part in chain(repeat(SEPARATOR, separators), [first], rest):
            if type(part) is type(first):
                yield part
            elif not isinstance(part, str) or part.strip():
                raise BbpError(
                    f"{source} mixes {_KINDS[type(first)]} with {_KINDS[type(part)]}. Give each its own --text."
                )

    return type(first), checked()


def _pieces(parts: Iterable[Piece], size: int, join: Callable[[list[Piece]], Piece]) -> Iterator[Piece]:
    """Cut text or ids anew into pieces of one size, so that a sample does not depend on the file's form."""
    pending: list[Piece] = []
    count = 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= size:
            together = join(pending)
            whole = count // size * size
            # Joining copies a piece of an array, which would otherwise keep all of it in memory.
            yield from (join([together[start : start + size]]) for start in range(0, whole, size))
            pending = [together[whole:]]
            count -= whole
    if count:
        yield join(pending)


def _thin(pieces: Iterable[Piece], limit: int, spare: int) -> tuple[list[Piece], bool]:
    """Keep evenly spaced pieces of a text of unknown length, and say whether any were left out.

    Up to `spare` times the sample is held meanwhile.
    """
    most = piece_count(limit)
    kept: list[Piece] = []
    stride = 1
    total = 0
    for index, piece in enumerate(pieces):
        total += len(piece)
        if index % stride == 0:
            kept.append(piece)
        if len(kept) > spare * most:
            kept = kept[::2]
            stride *= 2
    if total <= limit:
        return kept, False
    return [kept[i * len(kept) // most] for i in range(most)], True


def _thin_conversations(items: Iterable[Conversation], limit: int) -> tuple[list[Conversation], bool]:
    """Do as `_thin` with whole conversations, since a chat template cannot render a piece of one."""
    kept: list[Conversation] = []
    stride = 1
    size = 0
    for index, item in enumerate(items):
        if index % stride == 0:
            kept.append(item)
            size += len(item.json)
        while size > 4 * limit and len(kept) > 1:
            kept = kept[::2]
            stride *= 2
            size = sum(len(x.json) for x in kept)
    chosen = kept
    while size > limit and len(chosen) > 1:
        count = max(1, len(chosen) * limit // size)
        chosen = [kept[i * len(kept) // count] for i in range(count)]
        size = sum(len(x.json) for x in chosen)
    return chosen, stride > 1 or len(chosen) < len(kept)
