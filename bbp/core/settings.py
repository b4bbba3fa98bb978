"""Every setting of a measurement, declared once. `bbp.core.declaring` says how a declaration is read."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any

from bbp.core.declaring import (
    DURATION,
    FLAG,
    NAME,
    NUMBER,
    PATH,
    SIZE,
    STRING,
    WHOLE,
    Setting,
    SettingError,
    SettingGroup,
    ValueType,
    declared,
)
from bbp.core.errors import BbpError
from bbp.core.interventions import BYPASS, EXPERIMENTS, QUANTIZE, QUANTIZE_ALL, Condition, Intervention, describe_kinds
from bbp.core.shapes import DTYPE_BYTES
from bbp.core.sources import DataSource

MOST_WINDOWS = 3_000
USUAL_ITEMS = 200
USUAL_PROMPTS = 24
RECORD_LENGTH = 1_024  # the default length with answers_only
LONGEST_WINDOW = 32_768
MOST_POSITIONS = 5_000_000


def database_path(db: str | os.PathLike[str] | None) -> Path:
    """Give the database that was named, or else that of BBP_DB, or else bbp.db."""
    return Path(os.environ.get("BBP_DB") or "bbp.db" if db is None else Setting(PATH).read("db", db))


def _as_token(value: str | int) -> str:
    if not re.fullmatch("none|[0-9]{1,9}(,[0-9]{1,9})*", str(value)):
        raise BbpError("it must be a token id, several with commas between them, or none")
    return str(value)


TOKEN = ValueType("a token id or none", str | Integral, _as_token)
INTERVENTION = ValueType("a string", str, lambda name: str(Intervention.parse(name)))
# `bbp.inputs.data.sources.with_sources` makes these from what the user wrote.
TEXTS = ValueType("texts", DataSource, lambda source: source)
TASKS = ValueType("tasks", DataSource, lambda source: source)
PROMPTS = ValueType("prompts", DataSource, lambda source: source)

_EVAL = ("eval",)
_ANY_WINDOWS = ("text", "task", "answers", "replies")


@dataclass(frozen=True)
class Evaluation(SettingGroup):
    """What to measure for one run of one trajectory. The settings without `commands` are for study files."""

    sources: Annotated[tuple[str, ...], Setting(PATH, several="repeated", commands=())]
    texts: Annotated[
        tuple[DataSource, ...],
        Setting(
            TEXTS,
            "A file or folder of text, records or token ids, - for standard input, or wikitext-2, gsm8k or humaneval."
            "  [default: the trajectory's stored texts, or else prose from Python's manual]",
            "[DOMAIN=]TEXT",
            several="repeated",
        ),
    ] = ()
    tasks: Annotated[
        tuple[DataSource, ...],
        Setting(
            TASKS,
            "A file of items with choices or a target, or a task of lm-evaluation-harness.",
            "[DOMAIN=]TASK",
            several="repeated",
        ),
    ] = ()
    generate: Annotated[
        tuple[DataSource, ...],
        Setting(
            PROMPTS,
            "Measure on the last checkpoint's own replies to a file of prompts, or with self to prompts of its own.",
            "[DOMAIN=]PROMPTS|self",
            several="repeated",
        ),
    ] = ()
    new_tokens: Annotated[
        int, Setting(WHOLE, "The most tokens in a reply.", "N", least=1, most=8_192, shapes=("replies",))
    ] = 128
    items: Annotated[
        int | None,
        Setting(
            WHOLE,
            f"How many items, records or prompts to draw.  [default: {USUAL_ITEMS} items, {USUAL_PROMPTS} prompts]",
            "N",
            least=1,
            most=20_000,
            shapes=("task", "answers", "replies"),
        ),
    ] = None
    num_fewshot: Annotated[
        int | None,
        Setting(
            WHOLE,
            "How many solved examples go before each item of a task of lm-evaluation-harness.  [default: the task's]",
            "N",
            least=0,
            most=1_000,
            shapes=("task",),
            other_flags=("--num_fewshot",),
        ),
    ] = None
    apply_chat_template: Annotated[
        bool,
        Setting(
            FLAG,
            "Put a task's items to the model as conversations, as the harness does.",
            shapes=("task",),
            other_flags=("--apply_chat_template",),
        ),
    ] = False
    answers_only: Annotated[
        bool,
        Setting(
            FLAG,
            "Score only the assistant's turns, completions or labelled tokens of a text.",
            commands=("eval", "explain"),
            shapes=("text", "answers"),
        ),
    ] = False

    trajectory: Annotated[
        str | None,
        Setting(NAME, "The name to store under.  [default: the first source's]", "NAME", commands=("eval", "prune")),
    ] = None
    run: Annotated[str, Setting(NAME, "Which training run of the trajectory this is.", "NAME", commands=_EVAL)] = "0"
    match: Annotated[
        str | None,
        Setting(STRING, "Only branches or checkpoint folders like this, as in 'stage1-*'.", "PATTERN", commands=_EVAL),
    ] = None
    exclude: Annotated[
        tuple[str, ...],
        Setting(STRING, "Leave out checkpoints like this.", "PATTERN", several="repeated", commands=_EVAL),
    ] = ()
    count: Annotated[
        int | None, Setting(WHOLE, "Only this many of them, spread over training.", least=1, commands=_EVAL)
    ] = None
    order: Annotated[
        str,
        Setting(
            STRING,
            "Read the training order from the checkpoints' names, or take the SOURCEs as given.",
            choices=("names", "given"),
            commands=_EVAL,
        ),
    ] = "names"

    dtype: Annotated[str, Setting(STRING, "The model's precision.", choices=DTYPE_BYTES)] = "float32"
    base: Annotated[
        str | None,
        Setting(PATH, "The model that LoRA adapters apply to.  [default: the one that the adapter names]", "FOLDER|ID"),
    ] = None
    config: Annotated[
        str | None,
        Setting(
            PATH,
            "The config.json for weights saved without one.  [default: from their folder, or the one above]",
            "FILE|FOLDER|ID",
        ),
    ] = None
    weights_key: Annotated[
        str | None,
        Setting(
            STRING,
            "The state dict to take, where a file holds several.  [default: state_dict, model or the like]",
            "KEY",
        ),
    ] = None
    beside_adapter: Annotated[
        str | None,
        Setting(
            STRING,
            "What whole weights in an adapter's folder are.  [default: as the base that it names shows]",
            choices=("base", "merged"),
        ),
    ] = None

    tokenizer: Annotated[
        str | None, Setting(PATH, "The tokenizer, if not the checkpoint's or its folder's.", "SOURCE")
    ] = None
    length: Annotated[
        int, Setting(WHOLE, "Predictions in a window.", least=2, most=LONGEST_WINDOW, shapes=("text", "answers"))
    ] = 256
    windows_per_seed: Annotated[int, Setting(WHOLE, "Windows for each text seed.", least=1, shapes=("text",))] = 6
    text_seeds: Annotated[
        tuple[int, ...],
        Setting(
            WHOLE,
            "Seeds that place the windows.",
            "N,...",
            several="commas",
            least=0,
            most=2**63 - 1,
            shapes=_ANY_WINDOWS,
        ),
    ] = (11, 23, 37)
    text_field: Annotated[
        tuple[str, ...],
        Setting(
            STRING,
            "The field or column with the text. Several are joined.",
            "NAME",
            several="repeated",
            shapes=_ANY_WINDOWS,
        ),
    ] = ()
    max_text: Annotated[
        int,
        Setting(
            SIZE, "Sample a longer text evenly down to this.", "SIZE", least=1_000, most=64_000_000, shapes=("text",)
        ),
    ] = 8_000_000
    token_dtype: Annotated[
        str | None,
        Setting(
            STRING,
            "Read a binary file of any name as token ids of this type.  [default: from the values in a .bin]",
            choices=("uint8", "uint16", "uint32"),
            shapes=("text",),
        ),
    ] = None
    bos: Annotated[
        str | None,
        Setting(
            TOKEN,
            "The token, or tokens, to put before each window of a text.  [default: the tokenizer's]",
            "ID,...|none",
            shapes=("text",),
        ),
    ] = None

    per_token: Annotated[
        bool, Setting(FLAG, "Keep per-token values, which bbp stats strata needs.", commands=_EVAL)
    ] = False
    interventions: Annotated[
        tuple[str, ...],
        Setting(
            INTERVENTION,
            f"Measure this too. One of: {describe_kinds()}.",
            "NAME",
            several="repeated",
            commands=("eval", "explain"),
        ),
    ] = ()
    ends: Annotated[bool, Setting(FLAG, "Also measure the first and the last block.", commands=("eval", "explain"))] = (
        False
    )

    perturbations: Annotated[
        tuple[str, ...], Setting(STRING, several="repeated", choices=EXPERIMENTS, commands=())
    ] = ()
    note: Annotated[str | None, Setting(STRING, commands=())] = None
    # These two let a dry run work offline.
    blocks: Annotated[int | None, Setting(WHOLE, least=3, commands=())] = None
    parameters: Annotated[int | None, Setting(WHOLE, least=1, commands=())] = None

    explicit: frozenset[str] = field(default=frozenset(), compare=False)  # the other settings give way to stored ones

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Evaluation":
        """Make an evaluation with the settings that the user has given."""
        return cls(**given, explicit=frozenset(given))

    def __post_init__(self) -> None:
        super().__post_init__()
        windows = self.windows_per_seed * len(self.text_seeds)
        if not self.sources:
            raise SettingError("sources", "must name a model")
        if not 0 < len(set(self.text_seeds)) == len(self.text_seeds):
            raise SettingError("text_seeds", "must be distinct numbers")
        if windows > MOST_WINDOWS:
            raise SettingError("windows_per_seed", f"must give 1 to {MOST_WINDOWS:,} windows in all")
        if windows * self.length > MOST_POSITIONS:
            raise SettingError("length", f"times the windows exceeds {MOST_POSITIONS:,}")
        require_distinct_domains(self.data)

    @property
    def data(self) -> tuple[DataSource, ...]:
        """The texts, the tasks and the prompts."""
        return self.texts + self.tasks + self.generate

    def changing(self, given: Mapping[str, Any]) -> "Evaluation":
        """Give other values to some settings, which then hold against stored ones too."""
        return replace(self, **given, explicit=self.explicit.union(given))

    def for_domain(self, *, is_task: bool) -> "Evaluation":
        """Give the settings of one text or task. Answers come late in a record, so their default length is greater."""
        if is_task:
            return replace(self, answers_only=False)
        return replace(self, length=RECORD_LENGTH) if self.answers_only and "length" not in self.explicit else self

    def shaping(self, kind: str) -> dict[str, Any]:
        """Give the values of the settings that bear on this kind of windows."""
        return {name: getattr(self, name) for name, x in declared(Evaluation).items() if kind in x.shapes}

    def opening(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        """Give the tokens to put before each window of a text, where the tokenizer's are `usual`."""
        return usual if self.bos is None else tuple(int(x) for x in self.bos.split(",") if x != "none")

    def chosen_interventions(self) -> list[Intervention]:
        parsed = list(map(Intervention.parse, ("bypass", *self.interventions)))
        parsed += [Intervention(QUANTIZE_ALL, x.setting) for x in parsed if x.name == QUANTIZE]
        return [Intervention(x.name, x.setting, x.ends or self.ends) for x in parsed]


def require_distinct_domains(sources: Iterable[DataSource]) -> None:
    for domain, count in Counter(source.domain for source in sources).items():
        if count > 1:
            raise BbpError(f"Two texts or tasks are both called {domain!r}. Name them, as in DOMAIN=FILE.")


@dataclass(frozen=True)
class Experiment(SettingGroup):
    """A controlled experiment, and the runs, domains and pair that it is limited to."""

    name: str  # matched or directions
    pair: tuple[str, str] | None = None
    run: Annotated[str | None, Setting(STRING, "Only this run.", "NAME")] = None
    domains: Annotated[tuple[str, ...], Setting(STRING, "Only this domain.", "NAME", several="repeated")] = ()
    scales: Annotated[
        tuple[float, ...],
        Setting(NUMBER, "matched: the sizes, as shares of the common target.", "S,...", several="commas"),
    ] = (0.25, 0.5, 0.75, 1.0)
    seeds: Annotated[
        tuple[int, ...],
        Setting(
            WHOLE, "directions: seeds of the random directions.", "N,...", several="commas", least=0, most=2**32 - 1
        ),
    ] = (3101, 3102, 3103, 3104)
    shift: Annotated[
        int, Setting(WHOLE, "directions: how far the permuted control moves.", least=1, most=2**32 - 1)
    ] = 137

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < scale <= 1 for scale in self.scales):
            raise SettingError("scales", "must each be above 0 and at most 1")

    def conditions(self, n_blocks: int, image_blocks: Sequence[int] = ()) -> tuple[Condition, ...]:
        blocks = BYPASS.blocks(n_blocks, image_blocks)
        settings: list[tuple[str, float]] = [("matched", scale) for scale in self.scales]
        if self.name == "directions":
            blocks = sorted({blocks[0], blocks[max(1, len(blocks) // 2) - 1], blocks[-1]})
            settings = [("natural", 1), *(("random", seed) for seed in self.seeds), ("permuted", self.shift)]
        return tuple(Condition(name, block, setting) for block in blocks for name, setting in dict.fromkeys(settings))


@dataclass(frozen=True)
class Mode(SettingGroup):
    """How `bbp eval` goes about its evaluations."""

    study: Annotated[
        str | None, Setting(PATH, "Run a shipped study or a TOML file, in place of SOURCEs.", "NAME|FILE")
    ] = None
    shard: Annotated[
        str | None, Setting(STRING, "Measure a share of the checkpoints, into its own database.", "I/N|auto")
    ] = None
    watch: Annotated[bool, Setting(FLAG, "Follow a training folder, and measure each checkpoint as it appears.")] = (
        False
    )
    idle: Annotated[
        float | None, Setting(DURATION, "Stop watching after this long without a new checkpoint, such as 30m.", "TIME")
    ] = None
    dry_run: Annotated[bool, Setting(FLAG, "Print the work and what it needs, and stop.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.idle is not None and not self.watch:
            raise BbpError("--idle says when --watch stops. Give both, or neither.")
        if self.watch and (self.shard or self.dry_run):
            raise BbpError("--watch follows one folder in one process. Leave out --shard and --dry-run.")


@dataclass(frozen=True)
class Resources(SettingGroup):
    """How the work is done. None of this is part of a measurement's identity."""

    device: Annotated[
        str,
        Setting(STRING, "auto, cpu, cuda or cuda:N.", "NAME"),
    ] = "auto"
    max_memory: Annotated[
        int | None, Setting(SIZE, "Budget on the device, such as 2GB. A larger model is streamed.", "SIZE")
    ] = None
    batch_size: Annotated[int | None, Setting(WHOLE, "Windows per batch, if not what the memory allows.", least=1)] = (
        None
    )
    delete_downloads: Annotated[bool, Setting(FLAG, "Delete each checkpoint that bbp downloads, after use.")] = False
    trust_remote_code: Annotated[bool, Setting(FLAG, "Run the Python code that comes with a model.")] = False
