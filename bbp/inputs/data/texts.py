"""The parts of a text, from its files: read from start to end, or in pieces from evenly spaced bytes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.inputs.data.forms import (
    JSON_SUFFIXES,
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    chunks_of,
    open_file,
    suffix_of,
)
from bbp.inputs.data.json_records import read_json_lines
from bbp.inputs.data.recipes import TEXT_FIELDS, Extractor, Part
from bbp.inputs.data.records import FieldError, RecordFile, Row, whole_lines
from bbp.inputs.data.sampling import first_piece, joined, piece_count, piece_size
from bbp.inputs.text_files import COLUMNAR, FORMATS, head_of, is_binary, open_text


class TextFiles:
    """Reads the files of one text. `named` are the user's fields, if any."""

    def __init__(self, named: Sequence[str]) -> None:
        self._named = named
        self._wanted = named or TEXT_FIELDS
        self.extractors: dict[Path | None, Extractor] = {}  # by the file, or under None for all the JSON files
        self.warnings: list[str] = []

    def select(self, paths: list[Path], source: str) -> list[Path]:
        """Leave out a folder's binary files, and beside plain text such as source code, JSON that holds no texts.

        Nothing is left out if only a README would remain, so that a fault of the real data is reported.
        """
        texts = [x for x in paths if (head := head_of(x)).startswith(COLUMNAR) or not is_binary(head)]
        suffixes = {suffix_of(x) for x in texts if not x.name.lower().startswith(("readme", "license"))}
        if len(paths) == 1 or not suffixes:
            return paths
        if suffixes - set(RECORD_SUFFIXES):
            texts = [x for x in texts if suffix_of(x) not in (*JSON_SUFFIXES, ".tar", ".tgz") or self._has_text(x)]
        if skipped := sorted(set(paths) - set(texts)):
            self.warnings.append(
                f"Skipped {len(skipped):,} of the {len(paths):,} files in {source}, which are binary, or JSON with no"
                f" evident text. The largest is {max(skipped, key=lambda path: path.stat().st_size)}."
            )
        return texts

    def _has_text(self, path: Path) -> bool:
        with suppress(BbpError):
            return next(TextFiles(self._named)._parts(path), None) is not None
        return False

    def read_through(self, paths: list[Path]) -> Iterator[Part]:
        is_mixed = any(suffix_of(path) not in TABLE_SUFFIXES for path in paths)
        return joined(
            self._stray_table(x) if is_mixed and suffix_of(x) in TABLE_SUFFIXES else self._parts(x) for x in paths
        )

    def _parts(self, path: Path) -> Iterator[Part]:
        with open_file(path, self._wanted) as file:
            if not isinstance(file, RecordFile):
                yield from file
                return
            # JSON has no header, so the text's very first record says which fields all its JSON files must have.
            if (key := None if file.form in ("lines", "array") else path) not in self.extractors:
                self.extractors[key] = Extractor(file, str(path), self._named)
            extractor = self.extractors[key]
            rows = file.rows(extractor.columns)
            if file.form == "columnar":
                rows = self._without_nulls(rows, extractor.fields[0], path)
            yield from joined([part] for part in extractor.parts(rows))

    def _stray_table(self, path: Path) -> Iterator[Part]:
        """Read a table among other files, such as source code. It may hold only figures."""
        parts = self._parts(path)
        try:
            yield from islice(parts, 1)
        except FieldError:
            self.warnings.append(f"{path} has no evident text column, so it is read as plain text.")
            with open_text(path, str(path)) as text:
                yield from chunks_of(text)
        yield from parts

    def _without_nulls(self, rows: Iterator[Row], field: str, path: Path) -> Iterator[Row]:
        nulls = 0
        for row in rows:
            if row.values[field] is None:
                nulls += 1
            else:
                yield row
        if nulls:
            self.warnings.append(f"Left out the rows of {path} whose {field} is null: {nulls:,} of {row.number:,}.")

    def can_seek(self, path: Path) -> bool:
        """Say whether reading can start at any byte. In a table, nothing there tells if it lies between quotes."""
        if head_of(path).startswith(FORMATS) or suffix_of(path) in TABLE_SUFFIXES:
            return False
        with open_file(path, self._wanted) as file:
            return file.form == "lines" if isinstance(file, RecordFile) else suffix_of(path) != ".json"

    def seek_evenly(self, paths: list[Path], limit: int) -> Iterator[list[Part]]:
        """Read pieces from evenly spaced bytes of the files, each as a list of parts."""
        count = piece_count(limit)
        total = sum(path.stat().st_size for path in paths)
        start = 0
        for path in paths:
            end = start + path.stat().st_size
            if indices := range(-(-start * count // total), -(-end * count // total)):
                yield from self._pieces(path, [i * total // count - start for i in indices], piece_size(limit))
            start = end

    def _pieces(self, path: Path, offsets: list[int], size: int) -> Iterator[list[Part]]:
        with open_file(path, self._wanted) as file:
            if not isinstance(file, RecordFile):
                return ([_text_at(path, offset, size)] for offset in offsets)
            extractor = self.extractors[path] = Extractor(file, str(path), self._named)
        pieces = (_records_at(path, offset, size, extractor) for offset in offsets)
        # Offsets inside one long record all lead to the record after it, which is taken once.
        return (next(same) for contents, same in groupby(pieces, _comparable) if contents)


def _text_at(path: Path, offset: int, size: int) -> str:
    with open_text(path, str(path), offset=offset) as text:
        return text.read(size)


def _records_at(path: Path, offset: int, size: int, extractor: Extractor) -> list[Part]:
    name = f"{path} after byte {offset:,}"
    with open_text(path, str(path), offset=offset) as text:
        lines = islice(whole_lines(text, name), 1 if offset else 0, None)  # the offset lies within the first
        return first_piece(joined([part] for part in extractor.parts(read_json_lines(lines, name))), size)


def _comparable(piece: list[Part]) -> list[object]:
    return [part.tobytes() if hasattr(part, "tobytes") else part for part in piece]
