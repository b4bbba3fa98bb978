"""The terms of pruning: what is asked for, the gaps that dropped blocks leave, and what their repair came to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.settings import LONGEST_WINDOW

Blocks = tuple[int, ...]  # block numbers of the original model
USUAL_LONG_LENGTH = 2048


class Impossible(BbpError):
    """The request cannot be met with this model. That is no fault of the checkpoint, so no failure is recorded."""


@dataclass(frozen=True)
class Request:
    """The options of `bbp prune`. Exactly one of `drop`, `blocks` and `max_kl` says how the blocks are chosen."""

    drop: int | None = None
    blocks: Blocks | None = None
    max_kl: float | None = None
    metric: str = "kl"
    repair: bool = False
    fit_tokens: int | None = None
    export: Path | None = None
    report_texts: tuple[str, ...] = ()
    report_tasks: tuple[str, ...] = ()
    long_length: int | None = None
    any_pattern: bool = False

    def __post_init__(self) -> None:
        if [self.drop, self.blocks, self.max_kl].count(None) != 2:
            raise BbpError("Give exactly one of --drop N, --blocks N,... and --max-kl X.")
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise BbpError("--max-kl must be a number above 0, such as 0.2.")
        if self.blocks is not None and len(set(self.blocks)) < len(self.blocks):
            raise BbpError("--blocks names a block twice.")
        if self.fit_tokens is not None and not self.repair:
            raise BbpError("--fit-tokens is for the repair. Add --repair, or leave it out.")
        if self.fit_tokens is not None and self.fit_tokens < 1:
            raise BbpError("--fit-tokens must be at least 1.")
        if self.long_length is not None and not 2 <= self.long_length <= LONGEST_WINDOW:
            raise BbpError(f"--long-length must be from 2 to {LONGEST_WINDOW:,}.")
        if self.export and (self.export.exists() or self.export.is_symlink()):
            raise BbpError(f"{self.export} exists, and bbp never writes over it. Name a new folder with --export.")

    def require_within(self, blocks: int, image_blocks: Blocks) -> None:
        """Refuse a request that does not suit a model with this many blocks."""
        limits = f"from 1 to {blocks - 2}: of {blocks} blocks, the first and last stay"
        if set(self.blocks or ()) & set(image_blocks) or (
            image_blocks and (self.drop or 0) > blocks - 2 - len(image_blocks)
        ):
            raise BbpError(
                f"Blocks {', '.join(map(str, image_blocks))} run only on images, so bbp cannot measure what dropping"
                " them costs. Drop others, or fewer."
            )
        if self.drop is not None and not 1 <= self.drop <= blocks - 2:
            raise BbpError(f"--drop must be {limits}.")
        if self.blocks is not None and not all(1 <= block <= blocks - 2 for block in self.blocks):
            raise BbpError(f"--blocks must each be {limits}, and they are counted from 0.")


@dataclass(frozen=True, order=True)
class Gap:
    """A run of consecutive dropped blocks, from `first` to `last`."""

    first: int
    last: int

    @property
    def host(self) -> int:
        """The kept block before the gap, into which its repair is folded."""
        return self.first - 1

    def __str__(self) -> str:
        return f"block {self.first}" if self.first == self.last else f"blocks {self.first} to {self.last}"


def gaps_of(dropped: Iterable[int]) -> list[Gap]:
    """Group the dropped blocks into runs of consecutive ones, in order of depth."""
    gaps: list[Gap] = []
    for block in sorted(dropped):
        if gaps and gaps[-1].last == block - 1:
            gaps[-1] = Gap(gaps[-1].first, block)
        else:
            gaps.append(Gap(block, block))
    return gaps


@dataclass(frozen=True)
class RepairFit:
    """How one gap's repair turned out."""

    ridge: float | None  # the ridge strength, or None where the repair is left out
    recovered: float  # the share of the gap's squared update that it gives back, on tokens kept out of the fit
    harms: str | None = None  # the text or task for whose sake it is left out


@dataclass(frozen=True)
class Preview:
    """What a user would notice of the pruned model, beside its cost."""

    parameters_before: int
    parameters_after: int
    speedup: float | None  # None, and no continuations, for a model whose blocks cannot be run one by one
    device: str
    continuations: list[dict[str, str]]  # each has a "prompt", and what the "intact" and "pruned" models write


@dataclass(frozen=True)
class Pruning:
    """The outcome of `bbp prune`: which blocks are dropped, how the gaps are repaired, and what that costs."""

    trajectory: str
    source: str  # the checkpoint's address
    blocks: int  # how many the original model has
    request: Request
    method: str  # greedy or given
    dropped: Blocks  # in the order chosen
    rows: list[Estimate]  # the costs. Those of the pruned model itself have `method` as their `part`.
    pruned_on: list[str]  # the domains of those rows whose other halves chose the blocks and fitted the repairs
    longest: int  # the predictions in the longest window that was checked
    fit_tokens: int | None  # how many the repairs were fitted on
    fits: dict[Gap, RepairFit]
    preview: Preview | None
    copied: Sequence[str] = ()  # the source's files that the export has taken along
