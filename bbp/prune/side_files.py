"""The source's small files that an export takes along: what the model needs in order to load and run, and its licence.

An export gets uploaded, and a model's folder may hold anything. So a file is taken only by its whole name, or because a
config refers to it.
"""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import metadata_load
from transformers.dynamic_module_utils import get_relative_import_files

from bbp.core.errors import log_once
from bbp.core.steps import step_in_name
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

GENERATION = "generation_config.json"
SETTINGS = (
    GENERATION,
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
# transformers no longer writes these, which other programs read.
VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json")
# The words that may stand beside "licence" in its file's name. Any others, as in license_keys.txt, may mean a secret.
_QUALIFIER = "model|code|weights|data|community|agreement|apache|mit|cc|by|nc|sa|llama|gemma|qwen|deepseek|[0-9]"
_LICENCE = re.compile(
    rf"((({_QUALIFIER})[-_. ]?)*licen[cs]e([-_. ]?({_QUALIFIER}))*|copying|(third[-_]?party[-_]?)?notices?"
    r"|(acceptable[-_]|prohibited[-_])?us(e|age)[-_]policy|(gemma[-_])?terms[-_]of[-_]use)(\.(md|txt|rst|pdf|html))?",
    re.IGNORECASE,
)


class SideFiles:
    """The files beside a source's weights. An adapter's settings take the place of its base model's."""

    def __init__(self, source: Snapshot, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._folders = [self._files_of(snapshot) for snapshot in (source.base, source) if snapshot]
        self._fetchers = {name: fetch for folder in self._folders for name, fetch in folder.items()}
        self.licence = self._licence()

    def copy(self, draft: Path, *, with_code: bool) -> list[str]:
        """Copy them into a folder that already has the config and the tokenizer, and list their names."""
        # bbp loads weights without the source's generation settings, so what it wrote for those is a default.
        settings = (x for x in SETTINGS if x in self._fetchers and (x == GENERATION or not (draft / x).exists()))
        paths = [self._fetchers[name](name) for name in settings]
        if self._tokenizer:
            own = getattr(self._tokenizer.loaded, "vocab_files_names", {}).values()
            vocabularies = (self._tokenizer.folder / x for x in (*VOCABULARIES, *own) if not (draft / x).exists())
            paths += filter(Path.is_file, vocabularies)
        for path in paths:
            shutil.copyfile(path, draft / path.name)
        for path in list(self._code_named_in(draft)) if with_code else ():
            paths.append(Path(shutil.copyfile(path, draft / path.name)))
        return sorted({*(path.name for path in paths), *self._copy_licences(draft)})

    def _copy_licences(self, draft: Path) -> Iterator[str]:
        """Copy the base model's licence, and beside it any other that an adapter has."""
        linked = unquote(str(self.licence.get("license_link", "")).rpartition("/")[2])
        for name, fetch in (entry for folder in self._folders for entry in folder.items()):
            if name == linked or _LICENCE.fullmatch(name):
                content = fetch(name).read_bytes()
                copy = draft / name
                if copy.exists() and copy.read_bytes() != content:
                    copy = copy.with_stem(f"{copy.stem}-adapter")
                copy.write_bytes(content)
                yield copy.name
            elif re.search("licen[cs]e", name, re.IGNORECASE):
                log_once(logging.WARNING, f"The export does not get {name}. If that is the model's licence, add it.")

    def _code_named_in(self, draft: Path) -> Iterator[Path]:
        """Yield the modules of the classes that the folder's configs name, and those that they import."""
        for config in draft.glob("*config.json"):
            classes = json.dumps(json.loads(config.read_bytes()).get("auto_map"))
            for name in {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)} & self._fetchers.keys():
                yield (module := self._fetchers[name](name))
                yield from map(Path, get_relative_import_files(module))

    def _licence(self) -> dict[str, Any]:
        """Read the licence from the header of the source's model card, where alone many models on the hub state it."""
        for fetch in filter(None, (folder.get("README.md") for folder in self._folders)):
            card = fetch("README.md")
            try:
                header = metadata_load(card) or {}
            except Exception:  # YAML raises its own kinds
                log.warning(f"The header of {card} cannot be read. Add its licence to the export's README.md.")
                continue
            if licence := {x: header[x] for x in ("license", "license_name", "license_link") if x in header}:
                return licence
        return {}

    def _files_of(self, source: Snapshot) -> dict[str, Callable[[str], Path]]:
        """List the source's files by name, each with the function that fetches it, given that name."""
        folders = [source.folder]  # of the config, which may lie elsewhere
        if not source.listing:
            checkpoint, above = (folder for _, folder in source.tokenizer_places[:2])
            # A Trainer keeps some files only in the folder above its checkpoints, such as the tokenizer's.
            is_of_run = step_in_name(checkpoint.name) is not None or (
                self._tokenizer and self._tokenizer.folder == above
            )
            folders += [above, checkpoint] if is_of_run else [checkpoint]
        local = {path.name: folder.joinpath for folder in folders for path in folder.iterdir() if path.is_file()}
        return {**local, **dict.fromkeys(source.listing.files if source.listing else (), source.files.path_of)}
