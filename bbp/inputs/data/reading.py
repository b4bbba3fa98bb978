"""A domain's text, from a file, a folder, standard input or a named corpus, in bounded memory."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, log_warnings
from bbp.core.settings import USUAL_ITEMS, Evaluation
from bbp.core.sizes import format_size
from bbp.core.sources import DataSource
from bbp.inputs.data import corpora, demo_text
from bbp.inputs.data.answers import read_answers
from bbp.inputs.data.contents import Conversations, Text
from bbp.inputs.data.folders import files_of, token_files_among
from bbp.inputs.data.forms import FormReader, text_files_among
from bbp.inputs.data.harness import read_harness_task
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.records import HELLASWAG, FieldError, RecipeChooser
from bbp.inputs.data.sampling import TextContent, gathered, joined, sample
from bbp.inputs.data.tasks import read_task
from bbp.inputs.data.token_files import TokenFiles
from bbp.inputs.text_files import BinaryFile

log = logging.getLogger(__name__)

STANDARD_INPUT = "standard input"
SEEK_BEYOND = 16  # times the limit: larger uncompressed texts are not read through
HELLA_SHA256 = "ef75b67a0f3a316b6d465295e2dd58314738fd0e38bcf01790dba7022c35468e"


@dataclass
class LoadedText:
    """What was read, and what the user is to be told once it is used."""

    content: TextContent | TokenFiles | ItemTexts
    has_table: bool = False  # whether a CSV or TSV file was read by its columns
    fields: tuple[str, ...] = ()  # the fields or columns that were read
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def opened(self, vocabulary: int | None) -> TextContent | ItemTexts:
        """Give the content, with any files of token ids opened for a model with so many tokens."""
        return self.content.open(vocabulary) if isinstance(self.content, TokenFiles) else self.content

    def announce(self) -> None:
        """Log the warnings and notices. Only the first call says anything."""
        log_warnings(self.warnings)
        for notice in self.notices:
            log.info(notice)
        self.warnings, self.notices = [], []


class TextReader:
    """Reads each text and task once: runs share their texts, and standard input cannot be read again."""

    def __init__(self) -> None:
        self._readings: dict[str, dict[tuple[Any, ...], LoadedText]] = {}  # by the address, and how it was read

    def read(self, source: DataSource, settings: Evaluation) -> LoadedText:
        """Read a source as the settings of its domain say."""
        if source.is_task or settings.answers_only:
            how: tuple[Any, ...] = (
                _read_items,
                source.is_task,
                settings.text_field,
                settings.items,
                settings.text_seeds[0],
            )
        else:
            how = (read_text, settings.text_field, settings.max_text, settings.token_dtype)
        readings = self._readings.setdefault(source.address, {})
        if how not in readings:
            if readings and source.form == "pipe":
                raise BbpError(f"{source.address} can be read only once, but is needed in two ways. Use a file.")
            if how[0] is read_text:
                readings[how] = read_text(
                    source, fields=settings.text_field, limit=settings.max_text, token_dtype=settings.token_dtype
                )
            else:
                readings[how] = LoadedText(_read_items(source, settings))
        return readings[how]

    def check(self, evaluation: Evaluation) -> None:
        """Refuse an unreadable text before any slow work, except for what stored settings may cure."""
        for source in evaluation.texts:
            try:
                if source.form != "pipe":
                    self.read(source, evaluation)
            except (FieldError, BinaryFile):
                if evaluation.text_field or evaluation.token_dtype:
                    raise


def _read_items(source: DataSource, settings: Evaluation) -> ItemTexts:
    count = settings.items or USUAL_ITEMS
    if source.form == "harness":
        return read_harness_task(source.address, count, settings.text_seeds[0])
    read = read_task if source.is_task else read_answers
    return read(source.address, settings.text_field, count, settings.text_seeds[0])


def read_text(
    source: DataSource, *, fields: Sequence[str] = (), limit: int, token_dtype: str | None = None
) -> LoadedText:
    """Read a text, sampled evenly down to `limit` characters or ids. Files of token ids are opened later."""
    name = source.address
    if name == "-":
        forms = FormReader(RecipeChooser(fields))
        parts = forms.read_stream(sys.stdin.buffer, STANDARD_INPUT)
        return _finished(*sample(parts, STANDARD_INPUT, limit), forms, limit)
    if source.form != "corpus":
        return _read_files(name, files_of(Path(name)), fields, limit, token_dtype)
    if name in demo_text.NAMES:
        return _finished(*sample([demo_text.held_out(name)], name, limit), FormReader(RecipeChooser(())), limit)
    return _read_files(name, [corpora.fetch(name)], (), limit, None)


def _read_files(source: str, files: list[Path], fields: Sequence[str], limit: int, dtype: str | None) -> LoadedText:
    if tokens := token_files_among(files, dtype, source):
        return LoadedText(TokenFiles(source, tuple(tokens), dtype))
    texts = text_files_among(files, fields) if len(files) > 1 else files
    forms = FormReader(RecipeChooser(fields), texts)
    if skipped := sorted(set(files) - set(texts)):
        largest = max(skipped, key=lambda path: path.stat().st_size)
        forms.warnings.append(
            f"Skipped {len(skipped):,} of the {len(files):,} files in {source}, which are binary, or JSON with no"
            f" evident text. The largest is {largest}."
        )
    if sum(path.stat().st_size for path in texts) > SEEK_BEYOND * limit and all(map(forms.can_seek, texts)):
        return _finished(*gathered(forms.seek_evenly(texts, limit), source, limit), forms, limit)
    return _finished(*sample(joined(map(forms.read_file, texts)), source, limit), forms, limit)


def _finished(content: TextContent, pieces: int, forms: FormReader, limit: int) -> LoadedText:
    """Refuse an empty text, and note how one was sampled. `pieces` is 0 unless the content is a sample."""
    source, reading = content.source, LoadedText(content, forms.has_table, tuple(forms.chooser.taken), forms.warnings)
    if isinstance(content, Text):
        if not content.content.strip():
            raise BbpError(f"{source} holds no text. Give another with --text.")
        amount = f"{len(content.content):,} characters, in {pieces} pieces"
    elif isinstance(content, Conversations):
        amount = f"{len(content.items):,} conversations"
    else:
        amount = f"{len(content):,} token ids, in {pieces} pieces"
    if forms.chooser.marks_answers:
        reading.notices.append(f"Every token of {source} is scored. To score only its answers, pass --answers-only.")
    if pieces:
        reading.notices.append(
            f"{source} is over {format_size(limit)} (--max-text): using {amount} spread evenly over it."
        )
    elif forms.json.recipe is HELLASWAG:
        verdict = "matches" if content.sha256 == HELLA_SHA256 else "does not match"
        reading.notices.append(f"Hella-derived text from {source} {verdict} the paper's, by sha256.")
    return reading
