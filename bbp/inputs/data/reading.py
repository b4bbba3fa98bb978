"""A domain's text or task, from a file, a folder, a pipe or a named corpus, in bounded memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bbp.core.declaring import option
from bbp.core.errors import BbpError, log_warnings
from bbp.core.settings import USUAL_ITEMS, Evaluation
from bbp.core.sizes import format_size
from bbp.core.sources import DataSource
from bbp.inputs.data import demo_text
from bbp.inputs.data.answers import read_answers
from bbp.inputs.data.contents import Text
from bbp.inputs.data.folders import files_at, token_files_among
from bbp.inputs.data.harness import read_harness_task
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.prompts import read_prompts
from bbp.inputs.data.recipes import HELLASWAG
from bbp.inputs.data.records import FieldError
from bbp.inputs.data.sampling import TextContent, joined, sample
from bbp.inputs.data.tasks import read_task
from bbp.inputs.data.texts import TextFiles
from bbp.inputs.data.token_files import TokenFiles
from bbp.inputs.text_files import STANDARD_INPUT, BinaryFile

log = logging.getLogger(__name__)

SEEK_BEYOND = 16  # times the limit: larger uncompressed texts are not read through
HELLA_SHA256 = "ef75b67a0f3a316b6d465295e2dd58314738fd0e38bcf01790dba7022c35468e"


@dataclass
class LoadedText:
    """What was read, and what the user is to be told once it is used."""

    content: TextContent | TokenFiles | ItemTexts
    fields: tuple[str, ...] = ()  # the fields or columns that were read
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def opened(self, vocabulary: int | None) -> TextContent | ItemTexts:
        """Give the content, with any files of token ids opened for a model with so many tokens."""
        return self.content.open(vocabulary) if isinstance(self.content, TokenFiles) else self.content

    def announce(self) -> None:
        """Log the warnings and notices. Only the first call says anything."""
        log_warnings(self.warnings)
        self.warnings = []
        while self.notices:
            log.info(self.notices.pop(0))


class TextReader:
    """Reads each text and task once: runs share their texts, and a pipe cannot be read again."""

    def __init__(self) -> None:
        self._readings: dict[str, dict[tuple[Any, ...], LoadedText]] = {}  # by the address, and how it was read

    def read(self, source: DataSource, settings: Evaluation) -> LoadedText:
        """Read a source as the settings of its domain say."""
        read, arguments = _way_to_read(source, settings)
        readings = self._readings.setdefault(source.address, {})
        if (way := (read, *arguments)) not in readings:
            if readings and source.form == "pipe":
                raise BbpError(f"{source.address} can be read only once, but is needed in two ways. Use a file.")
            loaded = read(source, *arguments)
            readings[way] = LoadedText(loaded) if isinstance(loaded, ItemTexts) else loaded
        return readings[way]

    def check(self, evaluation: Evaluation) -> None:
        """Refuse an unreadable text before any slow work, except for what stored settings may cure."""
        for source in (x for x in evaluation.texts if x.form != "pipe"):
            try:
                self.read(source, evaluation)
            except (FieldError, BinaryFile):
                if evaluation.text_field or evaluation.token_dtype:
                    raise


def _way_to_read(source: DataSource, settings: Evaluation) -> tuple[Any, tuple[Any, ...]]:
    """Give the function that reads a source, and its further arguments."""
    draw = (settings.items or USUAL_ITEMS, settings.text_seeds[0])
    if source.is_prompts:
        return read_prompts, (settings.text_field, *draw)
    if source.form == "harness":
        return read_harness_task, (*draw, settings.num_fewshot, settings.apply_chat_template)
    if source.is_task:
        return read_task, (settings.text_field, *draw, settings.apply_chat_template)
    if settings.answers_only:
        return read_answers, (settings.text_field, *draw)
    return read_text, (settings.max_text, settings.text_field, settings.token_dtype)


def read_text(source: DataSource, limit: int, fields: Sequence[str] = (), token_dtype: str | None = None) -> LoadedText:
    """Read a text, sampled evenly down to `limit` characters or ids. Files of token ids are opened later."""
    name = str(STANDARD_INPUT) if source.address == "-" else source.address
    files = TextFiles(() if source.form == "corpus" else fields)
    is_sought = False
    if source.form == "corpus" and name in demo_text.NAMES:
        parts: Any = [demo_text.held_out(name)]
    elif source.form == "pipe":
        parts = files.read_through(files_at(source))
    else:
        paths = files_at(source)
        if source.form == "files" and (tokens := token_files_among(paths, token_dtype, name)):
            return LoadedText(TokenFiles(name, tuple(tokens), token_dtype))
        paths = files.select(paths, name)
        is_sought = sum(x.stat().st_size for x in paths) > SEEK_BEYOND * limit and all(map(files.can_seek, paths))
        parts = joined(files.seek_evenly(paths, limit)) if is_sought else files.read_through(paths)
    content, is_thinned = sample(parts, name, limit)
    if isinstance(content, Text) and not content.content.strip():
        raise BbpError(f"{name} holds no text. Give another with {option('text')}.")
    notices = []
    if any(x.marks_answers for x in files.extractors.values()):
        notices.append(f"Every token of {name} is scored. To score only its answers, pass {option('answers_only')}.")
    if is_sought or is_thinned:
        notices.append(f"{name} is over {format_size(limit)} (--max-text), so bbp uses a sample spread evenly over it.")
    elif any(x.recipe is HELLASWAG for x in files.extractors.values()):
        verdict = "matches" if content.sha256 == HELLA_SHA256 else "does not match"
        notices.append(f"Hella-derived text from {name} {verdict} the paper's, by sha256.")
    taken = dict.fromkeys(field for extractor in files.extractors.values() for field in extractor.fields)
    return LoadedText(content, tuple(taken), files.warnings, notices)
