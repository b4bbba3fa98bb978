"""The windows that every checkpoint is measured on: equal stretches of a text, or items of any length."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bbp.core.declaring import option
from bbp.core.errors import BbpError, CheckpointError
from bbp.core.estimates import MOST_OVERLAP

MOSTLY_REPEATS = 0.5  # prose has almost none, and indented code in single bytes about a quarter
PADDED_RUN = 8  # equal tokens in a row
MOST_PADDING = 0.02  # the share of positions at which such a run may begin
LEAST_ROOM = 512  # positions. Short items are packed into tensors of this size.

Integers = NDArray[np.int64]


class TokenSequence(Protocol):
    """Token ids that give a stretch on demand, so that they need not all be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, stretch: slice, /) -> Sequence[int] | NDArray[np.int64]: ...


@dataclass(frozen=True, eq=False)
class Window:
    """The token ids of one window, and which of its predictions count. An item has a sequence for each choice."""

    sequences: tuple[Integers, ...]  # each with any BOS, and with a last token that is only a target
    scored: tuple[Integers, ...]  # each sequence's input positions whose predictions count
    gold: tuple[int, ...] = ()  # the choices that are right: none if the item is mislabelled
    characters: tuple[int, ...] = ()  # each choice's length, if there are choices
    is_normalized: bool = False  # the task divides each choice's score by its characters

    @cached_property
    def rows(self) -> tuple[list[Integers], list[int]]:
        """The distinct inputs, and which of them each sequence has. Choices of one token all have the same."""
        distinct = {ids[:-1].tobytes(): ids[:-1] for ids in self.sequences}
        return list(distinct.values()), [list(distinct).index(ids[:-1].tobytes()) for ids in self.sequences]

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences)) - 1

    @property
    def layout(self) -> str:
        """All but the token ids, as the JSON that the database stores."""
        lengths = list(map(len, self.sequences))
        scored = [x.tolist() for x in self.scored]
        layout = {"lengths": lengths, "scored": scored, "gold": self.gold, "characters": self.characters}
        return json.dumps(layout | ({"normalized": True} if self.is_normalized else {}))

    @classmethod
    def from_layout(cls, tokens: Integers, layout: str) -> "Window":
        stored = json.loads(layout)
        sequences = np.split(tokens, np.cumsum(stored["lengths"])[:-1])
        scored = map(np.array, stored["scored"])
        return cls(
            tuple(sequences), tuple(scored), tuple(stored["gold"]), tuple(stored["characters"]), "normalized" in stored
        )


@dataclass(frozen=True)
class Batch:
    """Some windows, with their numbers. `kind` and `room` are those of their `Windows`."""

    windows: tuple[int, ...]
    contents: tuple[Window, ...]
    kind: str
    room: int
    unscored: int = 0  # of a text, the leading input positions whose predictions do not count: the opening

    @cached_property
    def longest(self) -> int:
        return max(window.longest for window in self.contents)

    @cached_property
    def inputs(self) -> Integers:
        """Token ids [row, input position]. A short row is padded at its end, which no earlier position can see."""
        return np.stack([np.pad(ids, (0, self.longest - len(ids)), "edge") for x in self.contents for ids in x.rows[0]])

    @cached_property
    def scored(self) -> Integers:
        """The row and the input position of each prediction that counts, as [2, prediction], window by window."""
        places = []
        first_row = 0
        for window in self.contents:
            for row, positions in zip(window.rows[1], window.scored, strict=True):
                places.append(np.stack([np.full_like(positions, first_row + row), positions]))
            first_row += len(window.rows[0])
        return np.concatenate(places, axis=1)

    @cached_property
    def targets(self) -> Integers:
        """The true token of each prediction that counts."""
        return np.concatenate(
            [ids[at + 1] for x in self.contents for ids, at in zip(x.sequences, x.scored, strict=True)]
        )

    def by_window(self, values: NDArray[Any]) -> NDArray[Any]:
        """Divide values [prediction] into [window, position]. Items differ in size, and give an array of arrays."""
        if self.kind == "text":
            return values.reshape(len(self.windows), -1)
        ends = np.cumsum([sum(map(len, window.scored)) for window in self.contents])
        return np.fromiter(np.split(values, ends[:-1]), object)

    def part(self, windows: slice) -> "Batch":
        return replace(self, windows=self.windows[windows], contents=self.contents[windows])

    def parts(self, size: int) -> Iterator["Batch"]:
        """Divide the batch into parts whose inputs take at most `size` times the `room`. Long windows come first."""
        start = rows = 0
        for index, window in enumerate(self.contents):
            rows += len(window.rows[0])
            if rows * (self.contents[start].longest - self.unscored) > size * self.room:
                yield self.part(slice(start, index))
                start = index
                rows = len(window.rows[0])
        yield self.part(slice(start, None))

    def one_row_each(self) -> "Batch":
        """Make each choice a window of its own. The predictions keep their order."""
        numbers = (number for number, x in zip(self.windows, self.contents, strict=True) for _ in x.sequences)
        rows = (Window((ids,), (at,)) for x in self.contents for ids, at in zip(x.sequences, x.scored, strict=True))
        return replace(self, windows=tuple(numbers), contents=tuple(rows))


@dataclass(frozen=True)
class Windows:
    """The windows cut from one text, numbered seed by seed. `tokens` is [window, length + 1].

    `opening` goes before each window: the BOS token if there is one, or for a few tokenizers several tokens.
    """

    seeds: tuple[int, ...]
    starts: tuple[int, ...]
    tokens: Integers
    opening: tuple[int, ...]
    kind: str = "text"

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1] - 1)

    @property
    def room(self) -> int:
        """The positions that count as one window, where memory is planned and batches are made."""
        return self.length

    @property
    def dependence(self) -> str:
        return why_dependent(self.starts, self.length) if self.kind == "text" else ""

    @property
    def is_repetitive(self) -> bool:
        """Whether one token is half of a typical window of a text, so that a sound model may predict it everywhere."""
        counts = (np.unique(tokens[1:], return_counts=True)[1].max() for tokens in self.tokens)
        return self.kind == "text" and 2 * sum(counts) >= len(self) * self.length

    @property
    def per_seed(self) -> int:
        return len(self) // len(self.seeds)

    @property
    def bos(self) -> str:
        """The opening, as --bos takes it."""
        return ",".join(map(str, self.opening)) or "none"

    @property
    def sha256(self) -> str:
        head = f"{self.bos if self.opening else None} {len(self)} {self.length}\n".encode()
        return hashlib.sha256(head + self.tokens.astype("<i4").tobytes()).hexdigest()

    def batch(self, windows: Sequence[int] | None = None) -> Batch:
        """Give the windows with these numbers, or all."""
        windows = range(len(self)) if windows is None else windows
        unscored = len(self.opening)
        tokens = after_opening(self.opening, self.tokens[list(windows)])
        scored = (np.arange(self.length) + unscored,)
        return Batch(tuple(windows), tuple(Window((ids,), scored) for ids in tokens), self.kind, self.room, unscored)


@dataclass(frozen=True)
class Items(Windows):
    """Windows of unequal length, in which only some predictions count. Make them with `of`.

    Their `kind` is "task", or "answers" for records with answer tokens. `starts` has each one's line or number in its
    source, and `tokens` all their ids end to end.
    """

    contents: tuple[Window, ...] = ()

    @classmethod
    def of(cls, kind: str, seed: int, numbers: Sequence[int], contents: Sequence[Window]) -> "Items":
        tokens = np.concatenate([ids for window in contents for ids in window.sequences])
        return cls((seed,), tuple(numbers), tokens, (), kind, tuple(contents))

    @cached_property
    def length(self) -> int:
        return max(window.longest for window in self.contents)

    @cached_property
    def room(self) -> int:
        return max(LEAST_ROOM, *(len(window.rows[0]) * window.longest for window in self.contents))

    @cached_property
    def sha256(self) -> str:
        head = "\n".join([self.kind, *(window.layout for window in self.contents)]).encode()
        return hashlib.sha256(head + self.tokens.astype("<i4").tobytes()).hexdigest()

    @property
    def chance(self) -> float:
        """The accuracy of guessing among the choices. For a target it counts as 0."""
        return float(np.mean([len(window.gold) / len(window.sequences) for window in self.contents]))

    def batch(self, windows: Sequence[int] | None = None) -> Batch:
        """Give the windows with these numbers, or all, from the longest down, so that little padding is needed."""
        numbers = sorted(range(len(self)) if windows is None else windows, key=lambda x: -self.contents[x].longest)
        return Batch(tuple(numbers), tuple(self.contents[x] for x in numbers), self.kind, self.room)


def after_opening(opening: Sequence[int], tokens: Integers) -> Integers:
    """Put the opening tokens before each row of [window, position]."""
    return np.hstack([np.tile(np.array(opening, np.int64), (len(tokens), 1)), tokens])


def require_fit(
    batch: Batch, vocabulary: int, context: int | None, model: str, error: type[BbpError] = CheckpointError
) -> None:
    """Refuse windows that are too long for the named model, or ids that are too large: some models give nonsense.

    A vocabulary of 0, or a context of None, is not known. The default `error` fails only one saved checkpoint.
    """
    if context and batch.longest > context:
        raise error(
            f"The windows are longer than the context of {model}."
            f" Use {option('length', context - batch.unscored)} or less."
        )
    largest = max(ids.max() for window in batch.contents for ids in window.sequences)
    if 0 < vocabulary <= largest:
        raise error(
            f"Token id {largest:,} is outside the vocabulary of {model}, which has {vocabulary:,} tokens."
            f" Give the model's own tokenizer with {option('tokenizer')}, and check any {option('bos')}."
        )


def why_dependent(starts: Sequence[int], length: int) -> str:
    """Say why windows at these starts can give no interval, or give an empty string if they can."""
    repeated = sum(max(0, first + length - second) for first, second in pairwise(sorted(starts)))
    if (share := repeated / (length * len(starts))) <= MOST_OVERLAP:
        return ""
    return f"the windows overlap in {share:.0%} of their positions, which a longer text would avoid"


def window_starts(tokens: int, seeds: Sequence[int], per_seed: int, length: int) -> list[int]:
    """Place the windows as Tao, Cheng and Xie do (arXiv:2610.01165), which reproduces their starts.

    Each seed takes one window from each of `per_seed` equal stretches of the text.
    """
    stretch = (tokens - length - 1) // per_seed
    starts = []
    for seed in seeds:
        generator = random.Random(seed)
        starts += [i * stretch + generator.randrange(max(1, stretch - length)) for i in range(per_seed)]
    return starts


def cut_windows(
    ids: TokenSequence, *, seeds: Sequence[int], per_seed: int, length: int, opening: tuple[int, ...], name: str
) -> Windows:
    """Cut windows of `length` predictions from the token ids of the text called `name`."""
    needed = length + 1 + (per_seed if per_seed > 1 else 0)
    if len(ids) < needed:
        raise BbpError(
            f"{name} is too short: {len(ids):,} tokens, and these windows need at least {needed:,}."
            f" Give a longer text, or lower {option('length')} or {option('windows_per_seed')}."
        )
    starts = window_starts(len(ids), seeds, per_seed, length)
    tokens = np.array([ids[start : start + length + 1] for start in starts], dtype=np.int64)
    return Windows(tuple(seeds), tuple(starts), tokens, opening)


def padding_warning(windows: Windows, name: str) -> str | None:
    """Give a warning if any window is mostly padding.

    It counts repeated tokens, since padding may be any token, and a tokenizer splits a run of spaces into several
    kinds.
    """
    if windows.kind != "text":
        return None
    inputs = windows.tokens[:, :-1]
    targets = windows.tokens[:, 1:]
    is_padded = (targets == inputs).mean(1) > MOSTLY_REPEATS
    if not is_padded.any():
        return None
    ids, counts = np.unique(targets[(targets == inputs) & is_padded[:, None]], return_counts=True)
    return (
        f"{is_padded.sum()} of the {len(windows)} windows of {name} are mostly padding or one repeated token (most"
        f" often id {ids[counts.argmax()]}), and say little about real text. Remove the padding."
    )


def require_no_padding(windows: Windows, name: str, tokenizer: Any, *, are_ids: bool) -> None:
    """Refuse windows with long runs of a special token. Among ids that have no tokenizer, any token may be one."""
    if windows.length < PADDED_RUN:
        return
    stretches = np.lib.stride_tricks.sliding_window_view(windows.tokens, PADDED_RUN, axis=1)
    ids, counts = np.unique(stretches[(stretches == stretches[..., :1]).all(-1), 0], return_counts=True)
    for token in ids[counts > MOST_PADDING * stretches[..., 0].size].tolist():
        is_special = tokenizer is not None and token in tokenizer.all_special_ids
        is_space = tokenizer.decode([token]).isspace() if tokenizer is not None else token == ord(" ")
        if is_special or (are_ids and not is_space):
            raise BbpError(
                f"The windows of {name} hold long runs of token {token}, which must be padding, and bbp scores every"
                " position. Remove the padding, or save records with input_ids and an attention_mask."
            )


def require_no_bos(possible_bos: int | None, name: str) -> None:
    """Refuse ids that have no tokenizer, if the model may expect a token before them. Its config cannot tell."""
    if possible_bos is not None:
        raise BbpError(
            f"Only a tokenizer can tell whether the windows of {name} must begin with the model's BOS token, without"
            f" which Llama and Gemma predict badly. Give it with {option('tokenizer')}, or say"
            f" {option('bos', possible_bos)} or {option('bos', 'none')}."
        )
