"""The terms of pruning: what is asked for, the gaps that dropped blocks leave, and what their repair came to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from bbp.core.declaring import FLAG, NUMBER, STRING, WHOLE, Setting, SettingGroup, ValueType
from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.metrics import METRICS
from bbp.core.settings import LONGEST_WINDOW, TASKS, TEXTS
from bbp.core.sources import DataSource

Blocks = tuple[int, ...]  # block numbers of the original model
USUAL_LONG_LENGTH = 2048
_FOLDER = ValueType("a folder", str | Path, Path)


class Impossible(BbpError):
    """The request cannot be met with this model. That is no fault of the checkpoint, so no failure is recorded."""


@dataclass(frozen=True)
class Request(SettingGroup):
    """The options of `bbp prune`. Exactly one of `drop`, `blocks` and `max_kl` says how the blocks are chosen."""

    drop: Annotated[int | None, Setting(WHOLE, "Search for this many blocks to drop.", "N")] = None
    blocks: Annotated[
        Blocks | None, Setting(WHOLE, "Drop these blocks, counted from 0, with no search.", "N,...", several="commas")
    ] = None
    max_kl: Annotated[
        float | None, Setting(NUMBER, "Drop as many blocks as keep the KL divergence within X nats.", "X")
    ] = None
    metric: Annotated[str, Setting(STRING, "What each removal keeps lowest.", choices=METRICS)] = "kl"
    repair: Annotated[bool, Setting(FLAG, "Fold a fitted linear map into the block before each gap. Recommended.")] = (
        False
    )
    fit_tokens: Annotated[
        int | None,
        Setting(
            WHOLE,
            "Tokens to fit the repair on.  [default: 65,536, or 64 times the model's width if that is more]",
            "N",
            least=1,
        ),
    ] = None
    long_length: Annotated[
        int | None,
        Setting(
            WHOLE,
            "The length of the windows that fit the repair, and that show the cost at late positions."
            f"  [default: the model's context, up to {USUAL_LONG_LENGTH:,}]",
            "N",
            least=2,
            most=LONGEST_WINDOW,
        ),
    ] = None
    no_generate: Annotated[bool, Setting(FLAG, "Use no text that the model writes itself.")] = False
    report_texts: Annotated[
        tuple[DataSource, ...], Setting(TEXTS, "Only report on this.", "[DOMAIN=]TEXT", several="repeated")
    ] = ()
    report_tasks: Annotated[
        tuple[DataSource, ...], Setting(TASKS, "Only report on this.", "[DOMAIN=]TASK", several="repeated")
    ] = ()
    export: Annotated[Path | None, Setting(_FOLDER, "Write the pruned model to this new folder.", "FOLDER")] = None
    any_pattern: Annotated[
        bool,
        Setting(
            FLAG, "Let the export break the pattern of the blocks' kinds. It may then be right only in transformers."
        ),
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.drop, self.blocks, self.max_kl].count(None) != 2:
            raise BbpError("Give exactly one of --drop N, --blocks N,... and --max-kl X.")
        if self.max_kl is not None and self.max_kl <= 0:
            raise BbpError("--max-kl must be a number above 0, such as 0.2.")
        if self.blocks is not None and len(set(self.blocks)) < len(self.blocks):
            raise BbpError("--blocks names a block twice.")
        if self.fit_tokens is not None and not self.repair:
            raise BbpError("--fit-tokens is for the repair. Add --repair, or leave it out.")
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
    speedup: float | None  # None for a model whose blocks cannot be run one by one
    device: str
    continuations: list[dict[str, str]]  # each has a "prompt", and what the "intact" and "pruned" models write
    # Of a chat model: whether each reply "stops" and whether it "loops", from the intact and from the pruned model
    writing: dict[str, list[list[bool]]] | None = None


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
