"""A domain's text, from a file, a folder, standard input or a named corpus, in bounded memory."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bbp.core.errors import BbpError, log_warnings
from bbp.core.sizes import format_size
from bbp.inputs.data import corpora, demo_text
from bbp.inputs.data.contents import Conversations, Text
from bbp.inputs.data.folders import files_of, token_files_among
from bbp.inputs.data.forms import FormReader, text_files_among
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.records import HELLASWAG, RecipeChooser
from bbp.inputs.data.sampling import TextContent, gathered, joined, sample
from bbp.inputs.data.token_files import TokenFiles
from bbp.inputs.text_files import without_compression

log = logging.getLogger(__name__)

DEFAULT_TEXT = "demo-general=demo-general"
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


def name_texts(arguments: Sequence[str], default: Sequence[str] = (DEFAULT_TEXT,)) -> dict[str, str]:
    """Map each domain to its source, from `[DOMAIN=]TEXT` arguments. A file's domain is by default its name."""
    sources: dict[str, str] = {}
    for argument in arguments or default:
        domain, equals, source = argument.partition("=")
        if equals and source and "/" not in domain and Path(argument).exists() and _is_a_text(source):
            raise BbpError(f"{argument} could be the file of that name, or {source}. Write ./{argument} for the file.")
        if not equals or "/" in domain or Path(argument).exists():
            source = argument
            name = "stdin" if source == "-" else without_compression(Path(source).absolute().name)
            domain = Path(name).stem
        if not domain.strip() or not source or not domain.isprintable():
            raise BbpError(f"--text {argument!r} is not [DOMAIN=]TEXT.")
        if domain.strip() in sources:
            raise BbpError(f"Two texts are both called {domain!r}. Name them: --text DOMAIN=TEXT.")
        sources[domain.strip()] = source
    return sources


def _is_a_text(source: str) -> bool:
    return source == "-" or corpora.is_corpus(source) or Path(source).expanduser().exists()


def require_text(source: str) -> None:
    if not _is_a_text(source):
        raise BbpError(f"No text at {source}. Give a file, a folder, - or one of {', '.join(corpora.CORPORA)}.")


def is_pipe(source: str) -> bool:
    """Say whether a source can be read only once."""
    path = Path(source).expanduser()
    return source == "-" or not (corpora.is_corpus(source) or path.is_file() or path.is_dir())


def read_text(source: str, *, fields: Sequence[str] = (), limit: int, token_dtype: str | None = None) -> LoadedText:
    """Read a text, sampled evenly down to `limit` characters or ids. Files of token ids are opened later."""
    require_text(source)
    path = Path(source).expanduser()
    if source == "-":
        forms = FormReader(RecipeChooser(fields))
        parts = forms.read_stream(sys.stdin.buffer, STANDARD_INPUT)
        return _finished(*sample(parts, STANDARD_INPUT, limit), forms, limit)
    if not corpora.is_corpus(source):
        name = source if is_pipe(source) else str(path.resolve())
        return _read_files(name, files_of(path), fields, limit, token_dtype)
    if source in demo_text.NAMES:
        return _finished(*sample([demo_text.held_out(source)], source, limit), FormReader(RecipeChooser(())), limit)
    return _read_files(source, [corpora.fetch(source)], (), limit, None)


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
