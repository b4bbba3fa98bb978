"""The windows of a text that every checkpoint is measured on."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError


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


@dataclass(frozen=True)
class Windows:
    """`tokens` is [window, length + 1]; windows are numbered seed by seed."""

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

    def batch(self, windows: Sequence[int]) -> Batch:
        tokens = self.tokens[list(windows)]
        inputs = tokens[:, :-1] if self.bos is None else np.insert(tokens[:, :-1], 0, self.bos, axis=1)
        return Batch(tuple(windows), inputs.copy(), tokens[:, 1:].copy())


def window_starts(tokens: int, seeds: Sequence[int], per_seed: int, length: int) -> list[int]:
    """The paper's rule: each seed takes one window from each of `per_seed` equal stretches."""
    stretch = (tokens - length - 1) // per_seed
    starts = []
    for seed in seeds:
        generator = random.Random(seed)
        starts += [i * stretch + generator.randrange(max(1, stretch - length)) for i in range(per_seed)]
    return starts


def cut_windows(
    ids: Sequence[int], *, seeds: Sequence[int], per_seed: int, length: int, bos: int | None, name: str
) -> Windows:
    needed = length + 1 + (per_seed if per_seed > 1 else 0)
    if len(ids) < needed:
        raise BbpError(
            f"{name} is too short: {len(ids):,} tokens, and these windows need at least {needed:,}."
            " Give a longer text, or lower --length or --windows-per-seed."
        )
    starts = window_starts(len(ids), seeds, per_seed, length)
    tokens = np.array([ids[start : start + length + 1] for start in starts], dtype=np.int64)
    return Windows(tuple(seeds), tuple(starts), tokens, bos)
