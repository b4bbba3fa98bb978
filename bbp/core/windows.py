"""The windows of a text that every checkpoint is measured on."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError, CheckpointError

MOSTLY_REPEATS = 0.5  # prose has almost none, and indented code in single bytes about a quarter


class TokenSequence(Protocol):
    """Token ids that give a stretch on demand, so that they need not all be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, stretch: slice, /) -> Sequence[int] | NDArray[np.int64]: ...


@dataclass(frozen=True)
class Batch:
    """Token ids of some windows: `inputs` [window, input position], `targets` [window, position]."""

    windows: tuple[int, ...]
    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]

    @property
    def unscored(self) -> int:
        """Leading input positions whose predictions do not count: 1 with BOS, else 0."""
        return int(self.inputs.shape[1] - self.targets.shape[1])

    def part(self, rows: slice) -> "Batch":
        return Batch(self.windows[rows], self.inputs[rows], self.targets[rows])


@dataclass(frozen=True)
class Windows:
    """The windows cut from one text, numbered seed by seed. `tokens` is [window, length + 1]."""

    seeds: tuple[int, ...]
    starts: tuple[int, ...]
    tokens: NDArray[np.int64]
    bos: int | None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1] - 1)

    @property
    def per_seed(self) -> int:
        return len(self) // len(self.seeds)

    @property
    def sha256(self) -> str:
        head = f"{self.bos} {len(self)} {self.length}\n".encode()
        return hashlib.sha256(head + self.tokens.astype("<i4").tobytes()).hexdigest()

    def batch(self, windows: Sequence[int] | None = None) -> Batch:
        """Give the model's inputs and targets for the windows with these numbers, or for all."""
        windows = range(len(self)) if windows is None else windows
        tokens = self.tokens[list(windows)]
        inputs = tokens[:, :-1] if self.bos is None else np.insert(tokens[:, :-1], 0, self.bos, axis=1)
        return Batch(tuple(windows), inputs.copy(), tokens[:, 1:].copy())


def require_fit(
    batch: Batch, vocabulary: int, context: int | None, model: str, error: type[BbpError] = CheckpointError
) -> None:
    """Refuse windows that are too long for the named model, or ids that are too large: some models give nonsense.

    A vocabulary of 0, or a context of None, is not known. The default `error` fails only one saved checkpoint.
    """
    if context and batch.inputs.shape[1] > context:
        raise error(
            f"The windows are longer than the context of {model}."
            f" Use a length of {context - batch.unscored} or less (--length on the command line)."
        )
    largest = max(batch.inputs.max(), batch.targets.max())
    if 0 < vocabulary <= largest:
        raise error(
            f"Token id {largest:,} is outside the vocabulary of {model}, which has {vocabulary:,} tokens."
            " Use the model's own tokenizer (--tokenizer on the command line)."
        )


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
    ids: TokenSequence, *, seeds: Sequence[int], per_seed: int, length: int, bos: int | None, name: str
) -> Windows:
    """Cut windows of `length` predictions from the token ids of the text called `name`."""
    needed = length + 1 + (per_seed if per_seed > 1 else 0)
    if len(ids) < needed:
        raise BbpError(
            f"{name} is too short: {len(ids):,} tokens, and these windows need at least {needed:,}."
            " Give a longer text, or lower --length or --windows-per-seed."
        )
    starts = window_starts(len(ids), seeds, per_seed, length)
    tokens = np.array([ids[start : start + length + 1] for start in starts], dtype=np.int64)
    return Windows(tuple(seeds), tuple(starts), tokens, bos)


def padding_warning(windows: Windows, name: str) -> str | None:
    """Give a warning if any window is mostly padding.

    It counts repeated tokens, since padding may be any token, and a tokenizer splits a run of spaces into several
    kinds.
    """
    inputs, targets = windows.tokens[:, :-1], windows.tokens[:, 1:]
    is_padded = (targets == inputs).mean(1) > MOSTLY_REPEATS
    if not is_padded.any():
        return None
    ids, counts = np.unique(targets[(targets == inputs) & is_padded[:, None]], return_counts=True)
    return (
        f"{is_padded.sum()} of the {len(windows)} windows of {name} are mostly padding or one repeated token (most"
        f" often id {ids[counts.argmax()]}), and say little about real text. Remove the padding."
    )
