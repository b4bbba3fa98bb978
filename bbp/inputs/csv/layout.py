"""Finding how a CSV file is laid out: which lines could be its header, and what separates its cells."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

SEPARATORS = ",\t;|"
ONE_COLUMN = "\x1f"  # a separator that no line has, so that commas in a lone column stay in the text
HEADER_WITHIN = 100  # lines


@dataclass(frozen=True)
class TableLayout:
    """How to read a table, if its header is on this line."""

    line: int  # from 0
    separator: str
    headings: list[str]
    has_spaces: bool  # after each separator
    has_quotes: bool = True


def possible_headers(lines: Iterable[str]) -> Iterator[TableLayout]:
    """Read each of a file's first lines as a header, split by the separator that gives it the most cells."""
    for number, line in enumerate(islice(lines, HEADER_WITHIN)):
        layouts = []
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            headings = [cell.strip().lstrip("\ufeff") for cell in cells]
            layouts.append(TableLayout(number, separator, headings, f"{separator} " in line))
        best = max(layouts, key=lambda layout: len(layout.headings))
        if any(best.headings):
            yield best if len(best.headings) > 1 else replace(best, separator=ONE_COLUMN, has_spaces=False)
