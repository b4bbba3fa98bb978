"""A domain's text, from a file, a folder, standard input or a named corpus, in bounded memory."""

import hashlib
import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO

from bbp.core.errors import BbpError
from bbp.core.sizes import format_size
from bbp.inputs.text import corpora, demo_text
from bbp.inputs.text.records import RecordReader, hellaswag, parse_record
from bbp.inputs.text_files import GZIP, open_text

log = logging.getLogger(__name__)

DEFAULT_TEXT = "general=demo-general"
SEPARATOR = "\n\n"  # between records, files and sampled pieces
PIECE = 16_384  # characters: long beside a window, so that few windows cross a seam
LONGEST_RECORD = 64_000_000
SEEK_BEYOND = 16  # times the limit: larger uncompressed texts are not read through
JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}
HELLA_SHA256 = "ef75b67a0f3a316b6d465295e2dd58314738fd0e38bcf01790dba7022c35468e"


@dataclass(frozen=True)
class Text:
    source: str
    content: str

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()


def name_texts(arguments: Sequence[str]) -> dict[str, str]:
    """Domain to source, from `[DOMAIN=]TEXT` arguments. A file's domain is by default its name."""
    sources: dict[str, str] = {}
    for argument in arguments or [DEFAULT_TEXT]:
        domain, equals, source = argument.partition("=")
        if not equals or "/" in domain or Path(argument).exists():
            source = argument
            name = "stdin" if source == "-" else Path(source).absolute().name.removesuffix(".gz")
            domain = Path(name).stem
        if not domain.strip() or not source or not domain.isprintable():
            raise BbpError(f"--text {argument!r} is not [DOMAIN=]TEXT.")
        if domain.strip() in sources:
            raise BbpError(f"Two texts are both called {domain!r}. Name them: --text DOMAIN=TEXT.")
        sources[domain.strip()] = source
    return sources


def require_text(source: str) -> None:
    if not (source == "-" or corpora.is_corpus(source) or Path(source).expanduser().exists()):
        raise BbpError(f"No text at {source}. Give a file, a folder, - or one of {', '.join(corpora.CORPORA)}.")


def read_text(source: str, *, fields: Sequence[str] = (), limit: int) -> Text:
    """At most `limit` characters; a longer text is sampled evenly."""
    require_text(source)
    path, records, is_huge = Path(source).expanduser(), RecordReader(fields), False
    if corpora.is_corpus(source) and path.exists():  # a study must not depend on the working folder
        log.warning(f"Using the built-in text {source}. For the file or folder of that name, write ./{source}.")
    if source == "-":
        source = "standard input"
        parts: Iterable[str] = _read(sys.stdin.buffer, source, records)
    elif source in demo_text.NAMES:
        parts = [demo_text.held_out(source)]
    else:
        if corpora.is_corpus(source):
            path, records = corpora.fetch(source), RecordReader(())
        elif path.is_file() or path.is_dir():  # else a pipe
            source = str(path.resolve())
        files = _files(path)
        is_huge = sum(x.stat().st_size for x in files) > SEEK_BEYOND * limit and all(map(_is_seekable, files))
        parts = _seek_evenly(files, records, limit) if is_huge else _joined(_read_file(x, records) for x in files)
    pieces, is_thinned = (list(parts), True) if is_huge else _thin(_in_pieces(parts, _piece_size(limit)), limit)
    text = Text(source, (SEPARATOR if is_thinned else "").join(pieces))
    if not text.content.strip():
        raise BbpError(f"{source} holds no text. Give another with --text.")
    if is_thinned:
        log.info(
            f"{source} is over {format_size(limit)} (--max-text): using {len(text.content):,} characters,"
            f" in {len(pieces)} pieces spread evenly over it."
        )
    elif records.recipe is hellaswag:
        verdict = "matches" if text.sha256 == HELLA_SHA256 else "does not match"
        log.info(f"Hella-derived text from {source} {verdict} the paper's, by sha256.")
    return text


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (x for x in path.rglob("*") if not any(part.startswith(".") for part in x.relative_to(path).parts))
    return sorted(x for x in visible if x.is_file())


def _is_seekable(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) != GZIP


def _read_file(path: Path, records: RecordReader) -> Generator[str, None, None]:
    with path.open("rb") as raw:
        yield from _read(raw, str(path), records)


def _is_jsonl(name: str, first_line: str) -> bool:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix in JSONL_SUFFIXES or parse_record(first_line) is not None


def _lines(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.readline(LONGEST_RECORD), "")


def _opening_line(text: IO[str]) -> str:
    """Whole only if it may be a record: plain text can be one line of gigabytes."""
    line = text.readline(1000)
    is_cut_record = line.lstrip().startswith("{") and not line.endswith("\n")
    return line + text.readline(LONGEST_RECORD) if is_cut_record else line


def _read(raw: IO[bytes], name: str, records: RecordReader) -> Iterator[str]:
    with open_text(raw, name) as text:
        opening = [_opening_line(text)]
        while opening[-1].isspace() and len(opening) < 100:
            opening.append(_opening_line(text))
        if _is_jsonl(name, opening[-1]):
            yield from _joined([x] for x in records.texts(chain(opening, _lines(text)), name))
        else:
            yield from chain(opening, iter(lambda: text.read(2**20), ""))


def _joined(texts: Iterable[Iterable[str]]) -> Iterator[str]:
    for index, parts in enumerate(texts):
        if index:
            yield SEPARATOR
        yield from parts


def _piece_size(limit: int) -> int:
    return min(PIECE, limit // 8)


def _in_pieces(parts: Iterable[str], size: int) -> Iterator[str]:
    """The same text in pieces of one size, so that a sample does not depend on the file's form."""
    pending = ""
    for part in parts:
        pending += part
        whole = len(pending) // size * size
        yield from (pending[start : start + size] for start in range(0, whole, size))
        pending = pending[whole:]
    if pending:
        yield pending


def _thin(pieces: Iterable[str], limit: int) -> tuple[list[str], bool]:
    """Evenly spaced pieces of a text of unknown length, and whether any were left out."""
    most = limit // (_piece_size(limit) + len(SEPARATOR))
    kept: list[str] = []
    stride, total = 1, 0
    for index, piece in enumerate(pieces):
        total += len(piece)
        if index % stride == 0:
            kept.append(piece)
        if len(kept) > 4 * most:
            kept, stride = kept[::2], stride * 2
    if total <= limit:
        return kept, False
    return [kept[i * len(kept) // most] for i in range(most)], True


def _seek_evenly(files: Sequence[Path], records: RecordReader, limit: int) -> Iterator[str]:
    size = _piece_size(limit)
    count = limit // (size + len(SEPARATOR))
    total = sum(path.stat().st_size for path in files)
    start = 0
    for path in files:
        end = start + path.stat().st_size
        indices = range(-(-start * count // total), -(-end * count // total))
        if indices:
            own = RecordReader(records.fields)
            with closing(_read_file(path, own)) as opening:
                list(islice(opening, 1))  # which tells whether it is JSONL, and its recipe
            pieces = (_piece_at(path, i * total // count - start, size, own) for i in indices)
            # Offsets inside one long record all lead to the record after it.
            yield from (piece for piece, _ in groupby(pieces) if piece) if own.recipe else pieces
        start = end


def _piece_at(path: Path, offset: int, size: int, records: RecordReader) -> str:
    with path.open("rb") as raw, open_text(raw, str(path), offset=offset) as text:
        if records.recipe is None:
            return text.read(size)
        lines = islice(_lines(text), 1 if offset else 0, None)  # the first is cut
        texts = records.texts(lines, f"{path} after byte {offset:,}")
        return next(_in_pieces(_joined([x] for x in texts), size), "")
