"""The one reader of users' files. It tells a file's form, and gives its records or its plain text.

A text, answers and a task are built on it. Whatever needs whole records calls `rows_of`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import IO, Literal

from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.inputs.data.columnar import open_columnar
from bbp.inputs.data.delimited import is_header, open_table
from bbp.inputs.data.folders import files_at
from bbp.inputs.data.json_records import parse_record, read_json_array, read_json_lines
from bbp.inputs.data.records import RecordFile, Row, whole_lines
from bbp.inputs.text_files import COLUMNAR, head_of, open_text, without_compression

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
OPENING = 2**16  # characters that show a file's form. Plain text can be one line of gigabytes.


def suffix_of(path: Path) -> str:
    return Path(without_compression(path.name.lower())).suffix


def rows_of(source: DataSource, wanted: Sequence[str], line_field: str = "") -> Iterator[Row]:
    """Yield every record of a source, with its fields' names in lower case. `wanted` is as for `open_file`.

    With `line_field`, each line of a plain text that is not blank is a record with that field.
    """
    paths = files_at(source)
    for path in (x for x in paths if len(paths) == 1 or suffix_of(x) in RECORD_SUFFIXES):
        with open_file(path, wanted) as file:
            if isinstance(file, RecordFile):
                for row in file.rows(list(file.kinds)):
                    yield row._replace(values={field.casefold(): value for field, value in row.values.items()})
            elif line_field:
                lines = enumerate("".join(file).split("\n"), 1)
                yield from (Row(f"{path}, line {x}", x, {line_field: line}) for x, line in lines if line.strip())
            elif any(map(str.strip, file)):
                raise BbpError(
                    f"{path} is plain text, and has no records. Give JSONL, JSON, CSV, TSV, Parquet or Arrow."
                )


@contextmanager
def open_file(path: Path, wanted: Sequence[str]) -> Iterator[RecordFile | Iterator[str]]:
    """Give a file's records, or the successive chunks of its plain text. An empty file of records gives no chunks.

    `wanted` are fields that the caller looks for, by which a table's header is known.
    """
    name = str(path)
    if (head := head_of(path)).startswith(COLUMNAR):
        with open_columnar(path, head) as file:
            yield file
        return
    with open_text(path, name) as text:
        opening = text.read(OPENING)
        lines = whole_lines(text, name, opening)
        match _form(suffix_of(path), opening, wanted):
            case "plain":
                yield chain([opening], chunks_of(text))
            case "array":
                yield _json_file("array", read_json_array(text, name, opening))
            case "lines":
                yield _json_file("lines", read_json_lines(lines, name))
            case "table":
                with open_table(lines, name, wanted) as file:
                    yield file


def chunks_of(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.read(2**20), "")


def _form(suffix: str, opening: str, wanted: Sequence[str]) -> Literal["lines", "array", "table", "plain"]:
    """Tell a file's form from its suffix and its first line that is not blank."""
    line = next(filter(str.strip, StringIO(opening)), "")
    if suffix in JSON_SUFFIXES or (suffix in TABLE_SUFFIXES and not line):  # an empty table needs no header
        return "array" if line.lstrip().startswith("[") else "lines"
    is_cut_record = len(opening) == OPENING and not line.endswith("\n") and re.match(r'\s*\{\s*"', line)
    if is_cut_record or parse_record(line) is not None:
        return "lines"
    return "table" if suffix in TABLE_SUFFIXES or is_header(line, wanted) else "plain"


def _json_file(form: Literal["lines", "array"], rows: Iterator[Row]) -> RecordFile | Iterator[str]:
    if not (first := list(islice(rows, 1))):
        return iter(())
    every_row = chain(iter(first), rows)  # which lets go of the first, since that may be large
    return RecordFile(form, {field: type(value) for field, value in first[0].values.items()}, lambda _: every_row)
