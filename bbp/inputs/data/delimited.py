"""The text column of a CSV or TSV file, as spreadsheets and data frames save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from bbp.core.errors import BbpError
from bbp.inputs.csv.layout import ONE_COLUMN, SEPARATORS, TableLayout, possible_headers
from bbp.inputs.data import records
from bbp.inputs.data.json_records import whole_lines
from bbp.inputs.data.records import TEXT_FIELDS, FieldError, Part, Recipe, RecipeChooser, too_long

SUFFIXES = (".csv", ".tsv")
SAMPLE = 2**20  # characters that show how the file is quoted, and which columns are numbers

_NUMBER = re.compile(r"[-+]?[0-9.,]*([eE][-+]?[0-9]+)?|true|false|nan|-?inf|#?n/?a|null|none", re.IGNORECASE)
_HEADING = re.compile(r"(?!\d+$)[\w#.:()/-]{0,40}( [\w#()/-]{1,20}){0,2}")


def _reader(layout: TableLayout, lines: Iterable[str]) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if layout.has_quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=layout.separator, skipinitialspace=layout.has_spaces, quoting=quoting, strict=True
    )


def is_header(line: str, fields: Sequence[str]) -> bool:
    """Say whether a first line shows that a file is a table, whatever its name. Prose has spaces after its commas."""
    wanted = {field.casefold() for field in fields or TEXT_FIELDS}
    for separator in SEPARATORS:
        cells = [cell.strip('"').casefold() for cell in line.rstrip("\n").split(separator)]
        if len(cells) > 1 and wanted & set(cells) and all(map(_HEADING.fullmatch, cells)) and ", " not in line:
            return True
    return False


def read_table(lines: Iterator[str], name: str, chooser: RecipeChooser) -> Iterator[Part]:
    usual_limit = csv.field_size_limit(records.LONGEST_RECORD)
    try:
        lines, sample, size = whole_lines(lines, name), [], 0
        while size < SAMPLE and (line := next(lines, "")):
            sample.append(line)
            size += len(line)
        if not "".join(sample).strip():
            return
        layout = _find_header(sample, name, chooser.fields)
        body = sample[layout.line + 1 :]
        layout = replace(layout, has_quotes=_has_quotes(layout, body, is_whole=size < SAMPLE))
        recipe, columns = _choose_columns(layout, body, name, chooser)
        for number, cells in _rows(layout, chain(body, lines), name):
            if len(cells) <= max(columns.values()):
                raise BbpError(f"{name}, line {number}: the row ends before its text. Complete it, or remove it.")
            part = recipe.apply({field: cells[index] for field, index in columns.items()}, name, "line", number)
            if part is not None:
                yield part
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(sample: list[str], name: str, fields: Sequence[str]) -> TableLayout:
    """Find the first line that names the text's column, or failing that, the first that could be a header."""
    wanted = {field.casefold() for field in fields or TEXT_FIELDS}
    filled = [x for x in possible_headers(sample) if not sample[x.line].startswith(("sep=", '"sep=', "# "))]
    first, widest = None, 0
    for layout in filled:
        width = sum(map(bool, layout.headings))
        if width <= widest:  # a row of the table above, even if a cell says "text"
            continue
        is_data = any(heading.isdecimal() for heading in layout.headings) and _is_below_a_table(layout, filled)
        if wanted & {heading.casefold() for heading in layout.headings} and not is_data:
            return layout
        if all(map(_HEADING.fullmatch, layout.headings)):
            if first is None and _is_below_a_table(layout, filled):
                break
            if widest <= 1:  # a single cell above may have been a title
                first = layout
            widest = width
    if first is None:
        raise FieldError(
            f"{name} has no header line that names its columns. Add one, such as id,text or question,A,B,answer."
            " If the file is plain text, give it a name that ends in .txt."
        )
    return first


def _is_below_a_table(layout: TableLayout, filled: list[TableLayout]) -> bool:
    width = sum(map(bool, layout.headings))
    return any(x.line < layout.line and sum(map(bool, x.headings)) >= width for x in filled)


def _has_quotes(layout: TableLayout, body: list[str], *, is_whole: bool) -> bool:
    """Say whether cells are quoted. Many TSV files quote nothing, so a text may begin with a quotation mark."""
    if layout.separator not in ("\t", ONE_COLUMN):
        return True
    reader = _reader(layout, body)
    try:
        for _ in reader:
            pass
    except csv.Error:
        is_cut_by_sampling = not is_whole and reader.line_num == len(body)
        is_one_row_a_line = all(x.count(layout.separator) == len(layout.headings) - 1 for x in body if x.strip())
        return is_cut_by_sampling or not is_one_row_a_line
    return True


def _choose_columns(
    layout: TableLayout, body: list[str], name: str, chooser: RecipeChooser
) -> tuple[Recipe, dict[str, int]]:
    """Choose the recipe, and give the index of each field that it reads. Headings match whatever their case."""
    spelled = {field.casefold(): field for field in chooser.fields}
    headings = [spelled.get(heading.casefold(), heading.casefold()) for heading in layout.headings]
    example: dict[str, Any] = {heading: "" for heading in headings if heading}
    is_evident = bool(example.keys() & set(TEXT_FIELDS)) or {"question", "answer"} <= example.keys()
    if not chooser.fields and not is_evident:  # columns of numbers are then no candidates
        wordy = set()
        with suppress(BbpError):  # the sample may end within a cell, and real faults are met again
            for _, cells in _rows(layout, body, name):
                wordy |= {x for x, cell in zip(headings, cells, strict=False) if not _NUMBER.fullmatch(cell.strip())}
        example = {heading: "" for heading in example if heading in wordy}
    recipe = chooser.choose(example, name)
    if twice := [field for field in recipe.fields if headings.count(field) > 1]:
        raise BbpError(f"{name} has two columns called {twice[0]}. Rename one.")
    return recipe, {field: headings.index(field) for field in recipe.fields}


def _rows(layout: TableLayout, body: Iterable[str], name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line and its cells, without empty rows, comments and repeats of the header."""
    reader, width, following = _reader(layout, body), len(layout.headings), layout.line + 2
    try:
        for cells in reader:
            number, following = following, layout.line + 2 + reader.line_num
            is_blank = not any(cell.strip() for cell in cells) and (width > 1 or not cells)  # a lone "" is a text
            is_comment = width > 1 and len(cells) == 1 and cells[0].startswith("#")
            if is_blank or is_comment:
                continue
            if [cell.lstrip("\ufeff").strip() for cell in cells] == layout.headings:
                continue
            if any(cell.strip() for cell in cells[width:]):
                raise BbpError(
                    f"{name}, line {number}: {len(cells)} cells, but the header has {width}."
                    f" Put quotes around a cell that contains {layout.separator!r}."
                )
            yield number, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name}, line {following}, unless a quote is left open there") from None
        raise BbpError(
            f"{name}, line {following}: the quotes of a cell do not match. Close them, and write a quotation mark"
            ' within a quoted cell as "".'
        ) from None
