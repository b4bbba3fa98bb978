"""Telling what a user means by a text or a task. This happens once, where the settings come in."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bbp.core.declaring import SettingError, declared, given_for
from bbp.core.errors import BbpError
from bbp.core.files import expanded
from bbp.core.settings import PROMPTS, TASKS, TEXTS
from bbp.core.sources import DataSource
from bbp.inputs.data.corpora import ALIASES, CORPORA, is_corpus
from bbp.inputs.data.harness import has_task
from bbp.inputs.text_files import without_compression

LONGEST_FILE_NAME = 255
DEFAULT_TEXT = DataSource("demo-general", False, "corpus", "demo-general")
OWN_PROMPTS = DataSource("self", False, "self", "self", is_prompts=True)


def source_at(address: str, *, is_task: bool = False, domain: str = "", folder: Path = Path()) -> DataSource:
    """Tell the form of a text or a task. A relative path starts from `folder`. Where nothing lies, it is a pipe."""
    path = folder / expanded(address)
    if address == "-":
        return DataSource(domain, is_task, "pipe", address)
    if not is_task and is_corpus(address):
        return DataSource(domain, is_task, "corpus", address)
    if path.is_file() or path.is_dir():
        form: Any = "harness" if is_task and path.suffix in (".yaml", ".yml") else "files"
        return DataSource(domain, is_task, form, str(path.resolve()))
    if is_task and not path.exists() and "/" not in address and not path.suffix[1:].isalpha():
        return DataSource(domain, is_task, "harness", address)
    return DataSource(domain, is_task, "pipe", str(path))


def with_sources(settings: type, values: Mapping[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Pick the values that are settings of this dataclass, and make a `DataSource` of each text and task among them.

    They come as `[DOMAIN=]SOURCE` arguments, or as a mapping from each domain to its source.
    """
    given = given_for(settings, values)
    for name, named in given.items():
        if (kind := declared(settings)[name].type) in (TEXTS, TASKS, PROMPTS):
            named = (named,) if kind is PROMPTS and isinstance(named, str) else named
            if not isinstance(named, Mapping) and not (isinstance(named, tuple) and set(map(type, named)) <= {str}):
                raise SettingError(name, "must give each domain its source, as in {'val': 'val.jsonl'}")
            pairs: Iterable[Any] = named.items() if isinstance(named, Mapping) else map(split_argument, named)
            resolve = _prompts_named if kind is PROMPTS else partial(named_source, is_task=kind is TASKS)
            given[name] = tuple(resolve(*pair, folder=folder) for pair in pairs)
    return given


def _prompts_named(domain: str, given: Any, *, folder: Path) -> DataSource:
    if given != OWN_PROMPTS.address:
        return replace(named_source(domain, given, is_task=False, folder=folder), is_prompts=True)
    if (folder / given).exists():
        raise BbpError("self could be the model's own prompts, or your file. Write ./self for the file, or rename it.")
    return replace(OWN_PROMPTS, domain=named_source(domain, "-", is_task=False).domain)


def split_argument(argument: str) -> tuple[str, str]:
    """Split `[DOMAIN=]SOURCE`. A file's domain is by default its name."""
    domain, equals, address = argument.partition("=")
    if equals and "/" not in domain:
        if not Path(argument).exists():
            return domain, address
        if address and (address == "-" or is_corpus(address) or expanded(address).exists()):
            raise BbpError(f"{argument} could be the file of that name, or {address}. Write ./{argument} for the file.")
    name = "stdin" if argument == "-" else without_compression(Path(argument).absolute().name)
    return Path(name).stem, argument


def named_source(domain: str, given: Any, *, is_task: bool, folder: Path = Path()) -> DataSource:
    """Resolve one text or task, and refuse a name that means nothing or could mean two things."""
    if isinstance(given, DataSource):
        return given
    noun = "task" if is_task else "text"
    address = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    domain = str(domain)
    if "\n" in address or any(len(part) > LONGEST_FILE_NAME for part in Path(address).parts):
        raise BbpError(f"A {noun} is given by its file or its name, and not by its content. Save that as a file.")
    if not address or not domain.strip() or not domain.isprintable() or "/" in domain:
        raise BbpError(f"Each {noun} needs a source, and a printable name without a /, not {domain!r} = {given!r}.")
    source = source_at(address, is_task=is_task, domain=domain.strip(), folder=folder)
    own = (folder / address).absolute()
    if source.form == "pipe" and address != "-" and not Path(source.address).exists():
        others = "a task of lm-evaluation-harness" if is_task else f"one of {', '.join(CORPORA)}"
        raise BbpError(f"No {noun} at {source.address}. Give a file, a folder, - or {others}.")
    if source.form == "corpus" and own.exists():
        other_names = ALIASES | {name: alias for alias, name in ALIASES.items()}
        cure = f"write {other_names[address]}" if address in other_names else "rename yours"
        raise BbpError(
            f"{address} could be bbp's corpus of that name, or your own {own}."
            f" For yours, write ./{address}. For the corpus, {cure}."
        )
    if is_task and source.form == "files" and Path(address).stem == address and has_task(address):
        raise BbpError(
            f"{address} could be the task of lm-evaluation-harness, or your own {own}."
            f" For yours, write ./{address}. For the task, rename yours."
        )
    return source
