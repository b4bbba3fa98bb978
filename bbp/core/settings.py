"""What to evaluate, and with which resources. The CLI, study files and Python all fill these in."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.interventions import BYPASS, EXPERIMENTS, Condition, Intervention
from bbp.core.shapes import DTYPE_BYTES

MOST_WINDOWS = 3_000
MOST_ITEMS, USUAL_ITEMS = 20_000, 200
RECORD_LENGTH = 1_024  # the default length with answers_only
LONGEST_WINDOW = 32_768
MOST_POSITIONS = 5_000_000
LARGEST_TEXT = 64_000_000
TOKEN_DTYPES = ("uint8", "uint16", "uint32")


def database_path(db: str | os.PathLike[str] | None) -> Path:
    """Give the database that was named, or else that of BBP_DB, or else bbp.db."""
    return Path(os.environ.get("BBP_DB") or "bbp.db" if db is None else db)


class SettingError(BbpError):
    """A setting has a wrong value. It names the setting, so that each front end can spell that its own way."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"--{key.replace('_', '-')} {problem}.")
        self.key, self.problem = key, problem


@dataclass(frozen=True)
class Evaluation:
    """What to measure for one run of one trajectory. `bbp.evaluate.evaluate` describes most of the fields."""

    sources: tuple[str, ...]
    texts: tuple[str, ...] = ()
    trajectory: str | None = None
    run: str = "0"
    tokenizer: str | None = None
    dtype: str = "float32"
    windows_per_seed: int = 6
    length: int = 256
    text_seeds: tuple[int, ...] = (11, 23, 37)
    text_field: tuple[str, ...] = ()
    max_text: int = 8_000_000
    match: str | None = None
    count: int | None = None
    per_token: bool = False
    interventions: tuple[str, ...] = ()  # beside the bypass
    ends: bool = False
    note: str | None = None
    perturbations: tuple[str, ...] = ()
    blocks: int | None = None  # this and the next let a dry run work offline
    parameters: int | None = None
    exclude: tuple[str, ...] = ()  # patterns of checkpoint names
    order: str = "names"  # or "given": the sources are listed in training order
    base: str | None = None  # the model that adapters apply to
    config: str | None = None  # for weights that were saved without one
    token_dtype: str | None = None  # of a file of token ids that has no header
    weights_key: str | None = None  # the state dict to take, where a file holds several
    beside_adapter: str | None = None  # whether whole weights beside an adapter are its "base", or "merged" with it
    tasks: tuple[str, ...] = ()
    items: int | None = None
    answers_only: bool = False
    bos: str | None = None  # the id of the token before each window, or "none"; by default the tokenizer says
    explicit: frozenset[str] = field(default=frozenset(), compare=False)  # the other settings give way to stored ones

    def __post_init__(self) -> None:
        seeds = self.text_seeds
        windows = self.windows_per_seed * len(seeds)
        rules = [
            ("sources", bool(self.sources), "must name a model"),
            ("dtype", self.dtype in DTYPE_BYTES, f"must be one of {', '.join(DTYPE_BYTES)}"),
            ("text_seeds", 0 < len(set(seeds)) == len(seeds), "must be distinct numbers"),
            ("text_seeds", all(0 <= seed < 2**63 for seed in seeds), "must not be negative or huge"),
            (
                "windows_per_seed",
                0 < windows <= MOST_WINDOWS,
                f"must give 1 to {MOST_WINDOWS:,} windows in all",
            ),
            ("length", 2 <= self.length <= LONGEST_WINDOW, f"must be from 2 to {LONGEST_WINDOW:,}"),
            (
                "length",
                windows * self.length <= MOST_POSITIONS,
                f"times the windows exceeds {MOST_POSITIONS:,}",
            ),
            ("max_text", 1000 <= self.max_text <= LARGEST_TEXT, "must be from 1kB to 64MB"),
            ("items", self.items is None or 0 < self.items <= MOST_ITEMS, f"must be from 1 to {MOST_ITEMS:,}"),
            ("count", self.count is None or self.count > 0, "must be at least 1"),
            ("blocks", self.blocks is None or self.blocks >= 3, "must be at least 3"),
            ("parameters", self.parameters is None or self.parameters > 0, "must be at least 1"),
            ("perturbations", set(self.perturbations) <= set(EXPERIMENTS), "may hold matched and directions"),
            ("order", self.order in ("names", "given"), "must be names or given"),
            ("token_dtype", self.token_dtype in (None, *TOKEN_DTYPES), "must be uint8, uint16 or uint32"),
            ("beside_adapter", self.beside_adapter in (None, "base", "merged"), "must be base or merged"),
            ("bos", self.bos is None or bool(re.fullmatch("none|[0-9]{1,9}", self.bos)), "must be a token id or none"),
            ("run", _is_name(self.run), _NAME_RULE),
            ("trajectory", self.trajectory is None or _is_name(self.trajectory), _NAME_RULE),
        ]
        for key, holds, problem in rules:
            if not holds:
                raise SettingError(key, problem)
        self.chosen_interventions()

    def for_domain(self, *, is_task: bool) -> "Evaluation":
        """Give the settings of one text or task. Answers come late in a record, so their default length is greater."""
        is_longer = self.answers_only and not is_task and "length" not in self.explicit
        return replace(
            self, answers_only=self.answers_only and not is_task, length=RECORD_LENGTH if is_longer else self.length
        )

    def opening_token(self, usual: int | None) -> int | None:
        """Give the token to put before each window of a text, where the tokenizer's is `usual`."""
        if self.bos is None:
            return usual
        return None if self.bos == "none" else int(self.bos)

    def chosen_interventions(self) -> list[Intervention]:
        parsed = map(Intervention.parse, ("bypass", *self.interventions))
        return [Intervention(x.name, x.span, x.ends or self.ends) for x in parsed]


_NAME_RULE = "must be printable, not empty, and without spaces at its ends"


def _is_name(name: str) -> bool:
    return bool(name) and name == name.strip() and name.isprintable()


@dataclass(frozen=True)
class Experiment:
    """A controlled experiment, and the runs, domains and pair that it is limited to."""

    name: str  # matched or directions
    run: str | None = None
    domains: tuple[str, ...] = ()
    pair: tuple[str, str] | None = None
    scales: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    seeds: tuple[int, ...] = (3101, 3102, 3103, 3104)
    shift: int = 137

    def __post_init__(self) -> None:
        if not self.scales or not all(0 < scale <= 1 for scale in self.scales):
            raise SettingError("scales", "must each be above 0 and at most 1")
        if not self.seeds or not all(0 <= seed < 2**32 for seed in self.seeds):
            raise SettingError("seeds", "must each be from 0 to 2^32 - 1")
        if not 0 < self.shift < 2**32:
            raise SettingError("shift", "must be from 1 to 2^32 - 1")

    def conditions(self, n_blocks: int, image_blocks: Sequence[int] = ()) -> tuple[Condition, ...]:
        blocks = BYPASS.blocks(n_blocks, image_blocks)
        settings: list[tuple[str, float]] = [("matched", scale) for scale in self.scales]
        if self.name == "directions":
            blocks = sorted({blocks[0], blocks[max(1, len(blocks) // 2) - 1], blocks[-1]})
            settings = [("natural", 1), *(("random", seed) for seed in self.seeds), ("permuted", self.shift)]
        return tuple(Condition(name, block, setting) for block in blocks for name, setting in dict.fromkeys(settings))


@dataclass(frozen=True)
class Resources:
    """How the work is done. None of this is part of a measurement's identity."""

    device: str = "auto"
    max_memory: int | None = None
    batch_size: int | None = None
    trust_remote_code: bool = False
    delete_downloads: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise SettingError("batch_size", "must be at least 1")
