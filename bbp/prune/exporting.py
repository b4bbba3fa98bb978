"""The exported folder: what would stop it, found early, and everything that goes into it."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbp.core.errors import BbpError
from bbp.core.files import whole_folder
from bbp.core.windows import Batch
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.text.tokenizer import Tokenizer
from bbp.measure.checkpoints import Files
from bbp.prune.search import spans
from bbp.prune.subject import Subject
from bbp.prune.terms import Blocks, Request

if TYPE_CHECKING:
    from bbp.prune.configs import Layouts
    from bbp.prune.folds import Repair

log = logging.getLogger(__name__)

# In lower case. A list of what to leave out would let an optimizer's state or a stale index of weights through.
SIDE_FILES = (
    *("generation_config.json", "*processor*.json", "chat_template*"),
    *("licen[cs]e*", "*[-_]licen[cs]e*", "copying*", "notice*", "*use_policy*", "*terms*"),
)


class _Rehearsed(Exception):
    """Discards a folder that was written only to see that it can be."""


class Exporter:
    def __init__(self, subject: Subject, request: Request, folder: Path, tokenizer: Tokenizer | None) -> None:
        self._subject, self._request, self._folder, self._tokenizer = subject, request, folder, tokenizer
        self._trust = subject.loader.resources.trust_remote_code
        subject.before_loading.append(self._rehearse)

    @cached_property
    def _layouts(self) -> "Layouts":
        from bbp.prune.configs import Layouts

        return Layouts(self._subject.verified_files().outline)

    def allows(self, dropped: Blocks) -> bool:
        return self._layouts.allow(dropped)

    def require_possible(self) -> Blocks:
        """Gives some blocks, as many as were asked for, that can be exported."""
        from bbp.prune.export import unfaithful

        request, interior = self._request, self._subject.interior
        counts = [request.drop] if request.drop else range(1, len(interior) + 1)
        sets = [request.blocks] if request.blocks else [span for count in counts for span in spans(interior, count)]
        if found := next(filter(self.allows, sets), None):
            return found
        which = "those blocks" if request.blocks else f"{request.drop} of them" if request.drop else "any"
        fault = f"its blocks depend on their own numbers, and dropping {which} would change the others"
        raise unfaithful(self._subject.verified_files().outline.config.model_type, fault)

    def _rehearse(self, files: Files) -> None:
        """A whole export finds every obstacle, from a full disk to a cache that breaks, in a fraction of a search."""
        log.info("Trying an export first, so that nothing stops it after the measurements.")
        with suppress(_Rehearsed), whole_folder(self._folder) as draft:
            self._write(files, draft, self.require_possible(), {}, [])
            raise _Rehearsed

    def export(
        self,
        dropped: Blocks,
        repairs: "Mapping[int, Repair]",
        losses: Sequence[tuple[Batch, float]],
        card: Callable[[dict[str, Any]], str],
    ) -> None:
        """`card` makes the model card from the source's licence fields."""
        subject = self._subject
        with subject.loader.opened(subject.checkpoint, subject.address) as files, whole_folder(self._folder) as draft:
            licence = self._write(files, draft, dropped, repairs, losses)
            (draft / "README.md").write_text(card(licence), encoding="utf-8")

    def _write(
        self,
        files: Files,
        draft: Path,
        dropped: Blocks,
        repairs: "Mapping[int, Repair]",
        losses: Sequence[tuple[Batch, float]],
    ) -> dict[str, Any]:
        """All but the model card. Gives the source's licence fields."""
        from bbp.prune import export

        export.require_memory(files.shape)
        ids = self._subject.report[0].windows.batch([0]).inputs[0]
        pruned = export.Pruned(dropped, files.stored_dtype, ids, repairs, losses)
        tokenizer = self._tokenizer.loaded if self._tokenizer else None
        with files.loaded("float32", export.CPU, stream=False) as module:
            export.write_checked(module, pruned, tokenizer, draft, trust_remote_code=self._trust)
        found = self._source_files(files.snapshot)
        patterns = (*SIDE_FILES, "*.py") if self._trust else SIDE_FILES
        for name, path_of in found.items():
            # bbp loads weights without the source's generation settings, so what it wrote for those is a default.
            is_lacking = name == "generation_config.json" or not (draft / name).exists()
            if is_lacking and any(fnmatchcase(name.lower(), pattern) for pattern in patterns):
                shutil.copyfile(path_of(name), draft / name)
        if self._tokenizer:  # transformers no longer writes these, which other tools read
            for path in (*self._tokenizer.folder.glob("*.model"), *self._tokenizer.folder.glob("*.tiktoken")):
                shutil.copyfile(path, draft / path.name)
        fields: dict[str, Any] = {}
        for source in filter(None, (files.snapshot, files.snapshot.base)):
            if path_of_card := self._source_files(replace(source, base=None)).get("README.md"):
                fields = _licence_fields(path_of_card("README.md")) or fields
        return fields

    def _source_files(self, source: Snapshot) -> dict[str, Callable[[str], Path]]:
        """Each file's name, and what fetches it. An adapter's take the place of its base model's."""
        found = self._source_files(replace(source.base, base=None)) if source.base else {}
        folders = [source.folder]  # of the config, which may lie elsewhere
        if not source.listing:
            above, own = (folder for _, folder in reversed(source.tokenizer_places[:2]))
            # A Trainer keeps some files only in the folder above its checkpoints, with the tokenizer.
            folders += [above, own] if self._tokenizer and self._tokenizer.folder == above else [own]
        for folder in folders:
            found |= {path.name: folder.joinpath for path in folder.iterdir() if path.is_file()}
        return found | dict.fromkeys(source.listing.files if source.listing else (), source.files.path_of)


def _licence_fields(card: Path) -> dict[str, Any]:
    """Many models on the hub state their licence only in the header of their card."""
    from huggingface_hub import metadata_load

    try:
        fields = metadata_load(card) or {}
    except Exception:  # YAML raises its own kinds
        log.warning(f"The header of {card} cannot be read. Add its licence to the export's README.md yourself.")
        return {}
    return {name: value for name, value in fields.items() if str(name).startswith("license")}


def require_new(folder: Path) -> None:
    if folder.exists() or folder.is_symlink():
        raise BbpError(f"{folder} exists, and bbp never writes over it. Name a new folder with --export.")
