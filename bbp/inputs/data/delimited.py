"""Records in a CSV or TSV file, as spreadsheets and data frames save them.

`csv.Sniffer` would not do: prose in the cells, or a title above the header, makes it fail or guess wrongly.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

from bbp.core.errors import BbpError
from bbp.inputs.data import records
from bbp.inputs.data.records import FieldError, RecordFile, Row, too_long

SEPARATORS = ",\t;|"
ONE_COLUMN = "\x1f"  # a separator that no line has, so that commas in a lone column stay in the text
HEADER_WITHIN = 100  # lines
SAMPLE = 2**20  # characters that show how the file is quoted, and which columns are numbers

_NUMBER = re.compile(r"[-+]?[0-9.,]*([eE][-+]?[0-9]+)?|true|false|nan|-?inf|#?n/?a|null|none", re.IGNORECASE)
_HEADING = re.compile(r"(?!\d+$)[\w#.:()/-]{0,40}( [\w#()/-]{1,20}){0,2}")


class _Header(NamedTuple):
    """A line that is read as a table's header."""

    line: int  # from 1
    headings: list[str]
    width: int  # the headings that are not empty
    dialect: dict[str, Any]  # for csv.reader


def simplified(heading: str) -> str:
    """Keep only a heading's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", heading).casefold()


def is_header(line: str, wanted: Sequence[str]) -> bool:
    """Say whether a first line shows that a file is a table, whatever its name. Prose has spaces after its commas."""
    splits = ([cell.strip('"') for cell in line.rstrip("\n").split(separator)] for separator in SEPARATORS)
    return ", " not in line and any(len(x) > 1 and _names_any(x, wanted) and _are_headings(x) for x in splits)


@contextmanager
def open_table(
    lines: Iterator[str], name: str, wanted: Sequence[str], *, lenient: bool = False
) -> Iterator[RecordFile]:
    """Open a table whose header is likely to name some of the `wanted` columns.

    Its fields are its headings in lower case. Every value is a string, but the kind of a column of numbers is `float`.
    Spaces after a separator are left out if the header has such. With `lenient` they always are, and a row may end
    before the fields that are needed.
    """
    sample = []
    size = 0
    while size < SAMPLE and (line := next(lines, "")):
        sample.append(line)
        size += len(line)
    header = _find_header(sample, name, wanted)
    body = sample[header.line :]
    fields = [heading.casefold() for heading in header.headings]

    def rows(needed: Sequence[str]) -> Iterator[Row]:
        if twice := [field for field in needed if fields.count(field) > 1]:
            raise BbpError(f"{name} has two columns called {twice[0]}. Rename one.")
        places = {field: fields.index(field) for field in needed}
        for number, cells in _cells(header, chain(body, lines), name):
            values = {field: cells[place] for field, place in places.items() if place < len(cells)}
            if len(values) < len(places) and not lenient:
                raise BbpError(
                    f"{name}, line {number}: the row ends after {len(cells)} of {len(fields)} cells."
                    " Complete it, or remove it."
                )
            yield Row(f"{name}, line {number}", number, values)

    usual_limit = csv.field_size_limit(records.LONGEST_RECORD)
    try:
        header.dialect["skipinitialspace"] |= lenient
        if header.dialect["delimiter"] in ("\t", ONE_COLUMN) and not _has_quotes(header, body, is_whole=size < SAMPLE):
            header.dialect["quoting"] = csv.QUOTE_NONE
        wordy = set()
        with suppress(BbpError):  # the sample may end within a cell, and real faults are met again
            for _, cells in _cells(header, body, name):
                wordy |= {x for x, cell in zip(fields, cells, strict=False) if not _NUMBER.fullmatch(cell.strip())}
        kinds: dict[str, type] = {field: str if field in wordy else float for field in fields if field}
        yield RecordFile("table", kinds, rows, header.dialect["delimiter"])
    finally:
        csv.field_size_limit(usual_limit)


def _as_header(number: int, line: str) -> _Header:
    """Read a line as a header, split by the separator that gives it the most cells."""
    splits = {x: next(csv.reader([line[:100_000]], delimiter=x, skipinitialspace=True), []) for x in SEPARATORS}
    separator = max(splits, key=lambda x: len(splits[x]))
    headings = [cell.strip().lstrip("\ufeff") for cell in splits[separator]]
    separator = separator if headings[1:] else ONE_COLUMN
    dialect = {"delimiter": separator, "skipinitialspace": f"{separator} " in line, "strict": True}
    return _Header(number, headings, sum(map(bool, headings)), dialect)


def _names_any(headings: list[str], wanted: Sequence[str]) -> bool:
    return not set(map(str.casefold, wanted)).isdisjoint(map(str.casefold, headings))


def _are_headings(cells: list[str]) -> bool:
    return all(map(_HEADING.fullmatch, cells))


def _find_header(sample: list[str], name: str, wanted: Sequence[str]) -> _Header:
    """Find the first line that names a wanted column, or failing that, the first that could be a header."""
    candidates = [_as_header(number, line) for number, line in enumerate(sample[:HEADER_WITHIN], 1)]
    for header in candidates:
        if len(set(map(simplified, wanted)) & set(map(simplified, header.headings))) >= 3:  # which leaves no doubt
            return header
    candidates = [x for x in candidates if not sample[x.line - 1].startswith(("sep=", '"sep=', "# "))]
    first = None
    widest = 0
    for header in candidates:
        if header.width <= widest:  # a row of the table above, even if a cell says "text"
            continue
        is_below_a_table = any(x.line < header.line and x.width >= header.width for x in candidates)
        if _names_any(header.headings, wanted) and not (is_below_a_table and any(map(str.isdecimal, header.headings))):
            return header
        if _are_headings(header.headings):
            if first is None and is_below_a_table:
                break
            first = header if widest <= 1 else first  # a single cell above may have been a title
            widest = header.width
    if first is None:
        raise FieldError(
            f"{name} is empty, or has no header line. Add one that names its columns, such as {wanted[0]}."
            + (" A file of plain text needs a name that ends in .txt." if wanted[0] == "text" else "")
        )
    return first


def _has_quotes(header: _Header, body: list[str], *, is_whole: bool) -> bool:
    """Say whether cells are quoted. Many TSV files quote nothing, so a text may begin with a quotation mark."""
    reader = csv.reader(body, **header.dialect)
    try:
        list(reader)
    except csv.Error:
        is_cut_by_sampling = not is_whole and reader.line_num == len(body)
        separators = {line.count(header.dialect["delimiter"]) for line in body if line.strip()}
        return is_cut_by_sampling or separators != {len(header.headings) - 1}
    return True


def _repeats(header: _Header, cells: list[str]) -> bool:
    return header.headings[0] in cells[0] and [x.lstrip("\ufeff").strip() for x in cells] == header.headings


def _cells(header: _Header, body: Iterable[str], name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line and its cells, without empty rows, comments and repeats of the header."""
    reader = csv.reader(body, **header.dialect)
    width = len(header.headings)
    number = header.line + 1
    try:
        for cells in reader:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise BbpError(
                    f"{name}, line {number}: {len(cells)} cells, but the header has {width}."
                    f" Put quotes around a cell that contains {header.dialect['delimiter']!r}."
                )
            is_blank = not any(map(str.strip, cells)) and (width > 1 or not cells)  # a lone "" is a text
            is_comment = width > 1 and len(cells) == 1 and cells[0].startswith("#")
            if not is_blank and not is_comment and not _repeats(header, cells):
                yield number, cells
            number = header.line + 1 + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name}, line {number}, unless a quote is left open there") from None
        raise BbpError(
            f"{name}, line {number}: the quotes of a cell do not match. Close them, and write a quotation mark"
            ' within a quoted cell as "".'
        ) from None
