"""What a run reads: its texts, tasks, settings and tokenizer. What the user did not name is as it was stored."""

import json
import logging
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import USUAL_ITEMS, Evaluation
from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.snapshots import Snapshot, describe
from bbp.inputs.data.answers import read_answers
from bbp.inputs.data.contents import MappedIds, Text, TokenIds
from bbp.inputs.data.corpora import is_corpus
from bbp.inputs.data.harness import is_harness_task, read_harness_task
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.reading import LoadedText, is_pipe, name_texts, read_text, require_text
from bbp.inputs.data.records import FieldError
from bbp.inputs.data.sampling import TextContent
from bbp.inputs.data.tasks import read_task
from bbp.inputs.data.token_files import TokenFiles
from bbp.inputs.data.tokenizer import CHAT_TEMPLATE, Tokenizer, has_tokenizer
from bbp.inputs.text_files import BinaryFile
from bbp.measure.planning import Plan
from bbp.store import catalog

log = logging.getLogger(__name__)

# The settings that say where the windows lie, and those that say how a text is read.
PLACING = ("length", "windows_per_seed", "text_seeds", "items", "answers_only")
READING = ("text_field", "max_text", "token_dtype")
# The settings that are stored as options with each kind of windows. A text's windows show their own placing.
OPTIONS = {
    "text": READING,
    "task": ("text_field", "text_seeds", "items"),
    "answers": ("text_field", "text_seeds", "items", "length", "answers_only"),
}
SHOWN_TOKENS = 12


@dataclass(frozen=True)
class Domain:
    """One named text or task of a run, with the settings that it is to be cut with and whatever is stored of it."""

    name: str
    source: str | None  # None if the user named no text, so that the stored windows go on
    settings: Evaluation
    stored: catalog.Context | None
    taken: tuple[str, ...]  # the settings that came from the database
    is_task: bool

    @property
    def placed_alike(self) -> catalog.Context | None:
        """The stored context, if its windows were placed as the settings ask."""
        return None if set(self.changed) & set(PLACING) else self.stored

    @property
    def changed(self) -> dict[str, Any]:
        """The stored value of each setting that differs now. The tokenizer is compared by its files instead."""
        stored = stored_settings(self.stored) if self.stored else {}
        return {key: old for key, old in stored.items() if key != "tokenizer" and old != getattr(self.settings, key)}


@dataclass(frozen=True)
class Usage:
    """What a domain makes use of, which tells the options that bear on it."""

    kind: str  # of its windows
    may_have_fields: bool = True
    may_be_bare_ids: bool = True

    @classmethod
    def of(cls, reading: LoadedText) -> "Usage":
        if isinstance(content := reading.content, ItemTexts):
            return cls(content.kind, not is_harness_task(content.source), False)
        has_fields = bool(reading.fields) and not is_corpus(content.source)
        return cls("text", has_fields, isinstance(content, TokenFiles))


def stored_settings(context: catalog.Context) -> dict[str, Any]:
    """Give the settings that the stored windows were cut with, as far as those were recorded."""
    windows, options = context.windows, json.loads(context.origin.text_options or "{}")
    settings = {"length": windows.length, "windows_per_seed": windows.per_seed, "text_seeds": windows.seeds}
    settings = settings | {"answers_only": False} if windows.kind == "text" else {}
    for key in filter(options.__contains__, (*OPTIONS[windows.kind], "tokenizer")):
        settings[key] = tuple(options[key]) if isinstance(options[key], list) else options[key]
    return settings


def text_options(settings: Evaluation, kind: str, named_tokenizer: str | None, read_as: str) -> str:
    """Write the JSON that `stored_settings` reads. `named_tokenizer` is the full address that --tokenizer led to."""
    options = {key: getattr(settings, key) for key in OPTIONS[kind]}
    return json.dumps({**options, "tokenizer": named_tokenizer, "read_as": read_as})


def read_as(origin: catalog.Origin) -> str | None:
    """Give what `describe_reading` said of a stored text. Earlier releases did not record that."""
    described: str | None = json.loads(origin.text_options or "{}").get("read_as")
    return described


def describe_reading(content: TextContent | ItemTexts, fields: Sequence[str], tokenizer: Tokenizer | None) -> str:
    """Say in words what was taken from a text's files, and how it begins once it is tokens."""
    if isinstance(content, ItemTexts):
        return content.description
    if isinstance(content, TokenIds):
        files = [part for part in content.parts if isinstance(part, MappedIds)]
        kind = f"{' and '.join(sorted({part.dtype.name for part in files}))} token ids".strip()
        kind += f" from {len(files):,} files" if len(files) > 1 else ""
        ids = content[:SHOWN_TOKENS].tolist()
    else:
        assert tokenizer
        kind = "text" if isinstance(content, Text) else f"conversations in the chat template of {tokenizer.source}"
        text = (
            content.content
            if isinstance(content, Text)
            else tokenizer.render(replace(content, items=content.items[:1]))
        )
        ids = tokenizer.encode(text[:1000])[:SHOWN_TOKENS]
    can_decode = tokenizer and all(0 <= x < len(tokenizer.loaded) for x in ids)
    opening = tokenizer.loaded.decode(ids) if tokenizer and can_decode else ids
    return f"{kind}{' from the field ' + ' and '.join(fields) if fields else ''}, which begins {opening!r}"


def names_no_text(evaluation: Evaluation) -> bool:
    return not evaluation.texts and not evaluation.tasks and "texts" not in evaluation.explicit


def named_sources(evaluation: Evaluation) -> dict[str, tuple[str, bool]]:
    """Give each domain's source, and whether that is a task. Beside a task, there is no default text."""
    texts, tasks = (
        name_texts(evaluation.texts, ()) if evaluation.tasks else name_texts(evaluation.texts),
        name_texts(evaluation.tasks, ()),
    )
    if twice := texts.keys() & tasks.keys():
        raise BbpError(f"A text and a task are both called {min(twice)!r}. Name one: --task DOMAIN=TASK.")
    return {name: (source, name in tasks) for name, source in (texts | tasks).items()}


def require_source(source: str, is_task: bool) -> None:
    if not is_task:
        require_text(source)
    elif not (source == "-" or Path(source).expanduser().exists() or is_harness_task(source)):
        raise BbpError(f"No task at {source}. Give a file of items, or the name of a task of lm-evaluation-harness.")


def domain_of(plan: Plan, name: str, source: str | None, is_task: bool = False) -> Domain:
    """Fill in a domain's settings from the database.

    One without measurements starts afresh if its text is named, since its settings may be why it has none.
    """
    asked, context = plan.evaluation.for_domain(is_task=is_task), plan.stored.contexts.get(name)
    stored = stored_settings(context) if context and (name in plan.stored.measured_domains or source is None) else {}
    taken = {key: old for key, old in stored.items() if key not in asked.explicit and old != getattr(asked, key)}
    if asked.tokenizer:
        taken.pop("tokenizer", None)
    return Domain(name, source, replace(asked, **taken), context, tuple(taken), is_task)


def domains(plan: Plan) -> list[Domain]:
    """List the domains that the run is measured on. This reads no text, and needs no torch."""
    if names_no_text(plan.evaluation) and plan.stored.contexts:
        return [domain_of(plan, name, None, x.windows.kind == "task") for name, x in plan.stored.contexts.items()]
    return [domain_of(plan, name, *named) for name, named in named_sources(plan.evaluation).items()]


def as_options(settings: dict[str, Any]) -> str:
    """Write settings as they would be typed on the command line."""
    words = []
    for key, value in settings.items():
        flag = f"--{key.replace('_', '-')}"
        if not value:
            words.append(f"no {flag}")
        elif value is True:
            words.append(flag)
        elif key == "text_field":
            words += [f"{flag} {shlex.quote(field)}" for field in value]
        elif key == "text_seeds":
            words.append(f"{flag} {','.join(map(str, value))}")
        elif key == "max_text":
            words.append(f"{flag} {value / 1e6:.10g}MB" if value >= 1e6 else f"{flag} {value / 1e3:.10g}kB")
        else:
            words.append(f"{flag} {shlex.quote(str(value))}")
    return " ".join(words)


class TextReader:
    """Reads each text once: runs share their texts, and standard input cannot be read again."""

    def __init__(self) -> None:
        self._readings: dict[tuple[Any, ...], LoadedText] = {}
        self._said: set[str] = set()

    def read(self, source: str, settings: Evaluation, is_task: bool = False) -> LoadedText:
        kind = "task" if is_task else "answers" if settings.answers_only else "text"
        key = (source, kind, *(getattr(settings, name) for name in OPTIONS[kind] if name != "length"))
        if key not in self._readings:
            if (
                is_pipe(source)
                and not (is_task and is_harness_task(source))
                and any(other == source for other, *_ in self._readings)
            ):
                raise BbpError(f"--text {source} can be read only once, but is needed with two settings. Use a file.")
            self._readings[key] = _read(source, kind, settings)
        return self._readings[key]

    def check(self, evaluation: Evaluation) -> None:
        """Refuse a missing or unreadable text before any slow work, except for what stored settings may cure."""
        if names_no_text(evaluation):
            return
        for source, is_task in named_sources(evaluation).values():
            require_source(source, is_task)
            if not is_pipe(source) and not is_task:  # a task is read before the model anyway
                try:
                    self.read(source, evaluation)
                except (FieldError, BinaryFile):
                    if evaluation.text_field or evaluation.token_dtype:
                        raise

    def say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.info(notice)


def _read(source: str, kind: str, settings: Evaluation) -> LoadedText:
    if kind == "text":
        return read_text(source, fields=settings.text_field, limit=settings.max_text, token_dtype=settings.token_dtype)
    require_source(source, kind == "task")
    path, drawing = Path(source).expanduser(), (settings.items or USUAL_ITEMS, settings.text_seeds[0])
    source = source if is_pipe(source) else str(path.resolve())
    if kind == "task" and is_harness_task(source):
        return LoadedText(read_harness_task(source, *drawing))
    return LoadedText((read_task if kind == "task" else read_answers)(source, settings.text_field, *drawing))


def tokenizer_near(snapshot: Snapshot, *, trust_remote_code: bool) -> Tokenizer | None:
    """Find a checkpoint's own tokenizer, or else that of the folder it lies in, its config or its base model."""
    template = None
    for source, folder in snapshot.tokenizer_places:
        if has_tokenizer(folder):
            return Tokenizer(source, folder, trust_remote_code, template)
        template = template or next(folder.glob(CHAT_TEMPLATE), None)
    return None


class TokenizerFinder:
    """Chooses the tokenizer of a run. One that the database knows is not loaded, since loading imports torch."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._trust = plan, plan.resources.trust_remote_code
        self._origins = [context.origin for context in plan.stored.contexts.values()]
        self._known = {origin.tokenizer_sha256 for origin in self._origins}
        self._named: dict[str, Tokenizer] = {}

    def find(self, named: str | None) -> Tokenizer | None:
        """Give the tokenizer named, else the checkpoints' own, else the one that made the stored windows."""
        return self.named(named) if named else self.of_checkpoints or self._stored

    def require(self, named: str | None) -> Tokenizer:
        if tokenizer := self.find(named):
            return tokenizer
        raise _absent(self._plan.sources[0].address)

    def named(self, source: str) -> Tokenizer:
        if source not in self._named:
            tokenizer = self._first([describe(address_of(source), with_code=self._trust, model=False)])
            if tokenizer is None:
                raise _absent(source)
            self._named[source] = tokenizer
        return self._named[source]

    @cached_property
    def of_checkpoints(self) -> Tokenizer | None:
        errors: list[CheckpointError] = []
        snapshots = self._plan.snapshots(errors)
        # Tuning often brings a chat template, so a base model comes last, unless its tokenizer made stored windows.
        if self._plan.sources[0].role == "base" and (base := next(snapshots, None)):
            own = tokenizer_near(base, trust_remote_code=self._trust)
            snapshots = chain([base], snapshots) if own and own.sha256 in self._known else chain(snapshots, [base])
        tokenizer = self._first(snapshots)
        if tokenizer is None and errors and len(errors) == len(self._plan.sources):
            raise errors[0]
        return tokenizer

    @cached_property
    def _stored(self) -> Tokenizer | None:
        for origin in self._origins:
            with suppress(BbpError):  # it has moved, or never had files
                if origin.tokenizer_source and self.named(origin.tokenizer_source).sha256 == origin.tokenizer_sha256:
                    return self.named(origin.tokenizer_source)
        return None

    def _first(self, candidates: Iterable[Snapshot]) -> Tokenizer | None:
        broken = []
        for snapshot in candidates:
            if tokenizer := tokenizer_near(snapshot, trust_remote_code=self._trust):
                try:
                    if tokenizer.sha256 in self._known or tokenizer.loaded:
                        return tokenizer
                except CheckpointError as error:
                    broken.append(error)
        if broken:
            raise broken[0]
        return None


def _absent(where: str) -> BbpError:
    return BbpError(f"No tokenizer in {where} or the folder above it. Name one with --tokenizer FOLDER or a hub id.")
