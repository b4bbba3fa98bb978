"""Telling a file's form, and reading it from start to end or from some byte on."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO

from bbp.core.errors import BbpError
from bbp.inputs.data import delimited, records
from bbp.inputs.data.columnar import is_columnar, read_columnar
from bbp.inputs.data.folders import head_of
from bbp.inputs.data.json_records import JsonReader, is_cut, lines_of, parse_record
from bbp.inputs.data.records import FieldError, Part, RecipeChooser, too_long
from bbp.inputs.data.sampling import first_piece, joined, piece_count, piece_size
from bbp.inputs.text_files import is_binary, is_compressed, open_text, without_compression

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *delimited.SUFFIXES, ".parquet", ".arrow")


def suffix_of(name: str) -> str:
    return Path(without_compression(name.lower())).suffix


def _opening_line(text: IO[str]) -> str:
    """Read a line's start, or all of it if it may be a record. Plain text can be one line of gigabytes."""
    line = text.readline(1000)
    is_cut_record = line.lstrip().startswith("{") and not line.endswith("\n")
    return line + text.readline(max(0, records.LONGEST_RECORD + 1 - len(line))) if is_cut_record else line


def _opening(text: IO[str]) -> list[str]:
    """Read the lines up to the first that is not blank."""
    opening = [_opening_line(text)]
    while opening[-1].isspace() and len(opening) < 100:
        opening.append(_opening_line(text))
    return opening


class FormReader:
    """Reads the files of one text, and remembers what the user should be told about them."""

    def __init__(self, chooser: RecipeChooser, files: Sequence[Path] = ()) -> None:
        self.chooser, self.json = chooser, JsonReader(chooser)
        self.warnings: list[str] = []
        self.has_table = False  # whether a CSV or TSV file was read by its columns
        self._is_mixed = any(suffix_of(path.name) not in delimited.SUFFIXES for path in files) and len(files) > 1

    def read_file(self, path: Path) -> Generator[Part, None, None]:
        if is_columnar(head := head_of(path)):
            yield from joined([x] for x in read_columnar(path, head, self.chooser, self.warnings.append))
            return
        has_begun = False
        try:
            with path.open("rb") as raw:
                for part in self.read_stream(raw, str(path)):
                    has_begun = True
                    yield part
        except FieldError:
            if has_begun or not self._is_mixed or suffix_of(path.name) not in delimited.SUFFIXES:
                raise
            # A folder of source code, say, that has a table of figures in it.
            self.warnings.append(f"{path} has no evident text column, so it is read as plain text.")
            with path.open("rb") as raw, open_text(raw, str(path)) as text:
                yield from iter(lambda: text.read(2**20), "")

    def read_stream(self, raw: IO[bytes], name: str) -> Iterator[Part]:
        with open_text(raw, name) as text:
            opening = _opening(text)
            form = self._form(name, opening[-1])
            if form == "plain":
                yield from chain(opening, iter(lambda: text.read(2**20), ""))
            elif form == "array":
                yield from joined([x] for x in self.json.read_array(opening[-1], text, name))
            else:
                if not opening[-1].endswith("\n"):
                    opening[-1] += text.readline(max(0, records.LONGEST_RECORD + 1 - len(opening[-1])))
                lines = chain(iter(opening), lines_of(text))
                del opening  # a long first record need not stay in memory
                parts = self.json.read_lines(lines, name) if form == "lines" else self._read_table(lines, name)
                yield from joined([x] for x in parts)

    def _read_table(self, lines: Iterator[str], name: str) -> Iterator[Part]:
        for part in delimited.read_table(lines, name, self.chooser):
            self.has_table = True
            yield part

    def _form(self, name: str, first_line: str) -> str:
        """Tell a file's form: "lines" of JSON, an "array" of JSON, a "table" or "plain" text."""
        suffix = suffix_of(name)
        if suffix in JSON_SUFFIXES:
            return "array" if first_line.lstrip().startswith("[") else "lines"
        if parse_record(first_line) is not None or (is_cut(first_line) and re.match(r'\s*\{\s*"', first_line)):
            return "lines"
        if suffix in delimited.SUFFIXES or delimited.is_header(first_line, self.chooser.fields):
            return "table"
        return "plain"

    def can_seek(self, path: Path) -> bool:
        """Say whether reading can start at any byte. In a table, nothing there tells if it lies between quotes."""
        head = head_of(path)
        if not path.is_file() or is_compressed(head) or is_columnar(head):
            return False
        with path.open("rb") as raw, open_text(raw, str(path)) as text:
            return self._form(str(path), _opening(text)[-1]) in ("plain", "lines")

    def seek_evenly(self, files: Sequence[Path], limit: int) -> Iterator[list[Part]]:
        """Read pieces from evenly spaced bytes of the files, each as a list of parts."""
        size, count = piece_size(limit), piece_count(limit)
        total = sum(path.stat().st_size for path in files)
        start = 0
        for path in files:
            end = start + path.stat().st_size
            indices = range(-(-start * count // total), -(-end * count // total))
            if indices:
                reader = FormReader(self.chooser)
                with closing(reader.read_file(path)) as opening:
                    list(islice(opening, 1))  # which tells whether it is JSONL, and its recipe
                pieces = (reader._piece_at(path, i * total // count - start, size) for i in indices)
                yield from _without_repeats(pieces) if reader.json.recipe else pieces
            start = end

    def _piece_at(self, path: Path, offset: int, size: int) -> list[Part]:
        with path.open("rb") as raw, open_text(raw, str(path), offset=offset) as text:
            if self.json.recipe is None:
                return [text.read(size)]
            name, lines = f"{path} after byte {offset:,}", lines_of(text)
            if offset and is_cut(next(lines, "")):  # the rest of the record that the offset lies in
                raise too_long(f"{path}, at byte {offset:,}")
            return first_piece(joined([x] for x in self.json.read_lines(lines, name)), size)


def text_files_among(files: Sequence[Path], fields: Sequence[str]) -> list[Path]:
    """Leave out a folder's binary files, and beside plain text such as source code, JSON that holds no texts.

    Nothing is left out if only a README would remain, so that a fault of the real data is reported.
    """
    texts = [x for x in files if is_columnar(head := head_of(x)) or not is_binary(head)]
    suffixes = {suffix_of(x.name) for x in texts if not x.name.lower().startswith(("readme", "license"))}
    if suffixes - set(RECORD_SUFFIXES):
        doubtful = {x for x in texts if suffix_of(x.name) in (*JSON_SUFFIXES, ".tar", ".tgz")}
        texts = [x for x in texts if x not in doubtful or _has_records(x, fields)]
    return texts if suffixes else list(files)


def _has_records(path: Path, fields: Sequence[str]) -> bool:
    try:
        with closing(FormReader(RecipeChooser(fields)).read_file(path)) as parts:
            return next(parts, None) is not None
    except BbpError:
        return False


def _without_repeats(pieces: Iterable[list[Part]]) -> Iterator[list[Part]]:
    """Leave out repeated pieces, since offsets inside one long record all lead to the record after it."""

    def identity(piece: list[Part]) -> list[object]:
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in piece]

    return (next(same) for key, same in groupby(pieces, identity) if key)
