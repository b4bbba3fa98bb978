"""What a text turns out to hold once it is read: prose, conversations or token ids."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError

SEPARATOR = "\n\n"  # between records, files and sampled pieces
CHUNK = 2**20  # token ids that are looked at together
STRETCH = 8192  # tokens in a row that go to one half of a text, so that most long windows cross no seam
FEWEST_STRETCHES = 4  # in each half
MOST_STRETCHES = 32
CHECKED_WHOLE = 2**27  # token ids; of more than these, evenly spaced stretches are checked


@dataclass(frozen=True)
class Text:
    """Prose, and where it came from."""

    source: str
    content: str

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()

    def halves(self) -> tuple["Text", "Text"]:
        first, second = (
            Text(name, SEPARATOR.join(self.content[start:stop] for start, stop in stretches))
            for name, stretches in _interleaved(self.source, len(self.content), 4 * STRETCH)
        )
        return first, second


@dataclass(frozen=True)
class Conversation:
    """One conversation, with `messages`, and perhaps `tools` and `chat_template_kwargs`.

    It is kept as JSON, which is small and can be hashed.
    """

    json: str


@dataclass(frozen=True)
class Conversations:
    source: str
    items: tuple[Conversation, ...]

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256("\n".join(item.json for item in self.items).encode()).hexdigest()

    def halves(self) -> tuple["Conversations", "Conversations"]:
        first, second = _half_names(self.source)
        return Conversations(first, self.items[::2]), Conversations(second, self.items[1::2])


@dataclass(frozen=True)
class MappedIds:
    """The ids in one file. Only the stretch that is asked for is mapped, so memory and open files stay few."""

    path: Path
    offset: int  # in bytes
    count: int
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, stretch: slice) -> NDArray[np.int64]:
        start, stop, _ = stretch.indices(self.count)
        if start >= stop:
            return np.empty(0, np.int64)
        offset = self.offset + start * self.dtype.itemsize
        return np.array(np.memmap(self.path, self.dtype, "r", offset, (stop - start,)), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class TokenIds:
    """Token ids: the positions `start` to `stop` of some files or arrays, laid end to end."""

    source: str
    parts: tuple["MappedIds | NDArray[np.int64] | TokenIds", ...]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, stretch: slice) -> NDArray[np.int64]:
        first, last, _ = stretch.indices(len(self))
        first = first + self.start
        last = last + self.start
        stretches = [np.empty(0, np.int64)]
        for part in self.parts:
            if first < len(part) and last > 0:
                stretches.append(part[max(first, 0) : last])
            first = first - len(part)
            last = last - len(part)
        return np.concatenate(stretches)

    def spread(self, most: int, size: int) -> Iterator[NDArray[np.int64]]:
        """Yield stretches of `size` ids: all of them, or evenly spaced ones that hold at most `most` ids together."""
        if len(self) <= most:
            starts = list(range(0, len(self), size))
        else:
            count = most // size
            starts = [i * len(self) // count for i in range(count)]
        return (self[start : start + size] for start in starts)

    @cached_property
    def sha256(self) -> str:
        """A checksum that is the same for the same ids in any form."""
        digest = hashlib.sha256(f"{len(self)} token ids\n".encode())
        for ids in self.spread(CHECKED_WHOLE, CHUNK):
            digest.update(ids.astype("<i4").tobytes())
        return digest.hexdigest()

    def halves(self) -> tuple["TokenIds", "TokenIds"]:
        halves = []
        for name, stretches in _interleaved(self.source, len(self), STRETCH):
            parts = tuple(replace(self, start=self.start + start, stop=self.start + stop) for start, stop in stretches)
            halves.append(TokenIds(name, parts, 0, sum(map(len, parts))))
        return halves[0], halves[1]

    def require_within(self, vocabulary: int | None) -> None:
        for ids in self.spread(CHECKED_WHOLE, CHUNK):
            require_in_vocabulary(ids, vocabulary, self.source)


def require_in_vocabulary(ids: NDArray[np.int64], vocabulary: int | None, name: str) -> None:
    """Refuse ids that are no tokens. `vocabulary` is the size of the embedding, or None if that is unknown."""
    if ids.min() < 0:
        raise BbpError(f"{name} holds the id {ids.min()}, which is no token. Give the input ids, not the labels.")
    if ids.max() >= (vocabulary or 2**31):
        known = f"the model's vocabulary of {vocabulary:,}" if vocabulary else "any vocabulary"
        raise BbpError(
            f"{name} holds the token id {ids.max():,}, which is outside {known}. Give ids from this model's"
            " tokenizer. If the file has no header, check --token-dtype too."
        )


def _half_names(source: str) -> tuple[str, str]:
    return f"one half of {source}", f"the other half of {source}"


def _interleaved(source: str, length: int, size: int) -> list[tuple[str, list[tuple[int, int]]]]:
    """Deal stretches of about `size` to two halves in turn, since files are often sorted by their source.

    Give each half's name, and the start and stop of each of its stretches.
    """
    count = 2 * min(max(length // (2 * size), FEWEST_STRETCHES), MOST_STRETCHES)
    stretches = list(pairwise(number * length // count for number in range(count + 1)))
    return [(name, stretches[half::2]) for half, name in enumerate(_half_names(source))]
