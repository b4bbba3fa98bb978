"""A table as spreadsheets save it: any usual separator, a title above the header, empty rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.imported import fault
from bbp.inputs.csv.cells import unprotect
from bbp.inputs.csv.layout import possible_headers
from bbp.inputs.text_files import open_text


@lru_cache(1024)
def _simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


class Sheet:
    """A CSV file whose header is the first line that names several of the `known` columns.

    It is read several times, and never held in memory. `columns` has the index of each known column that it has.
    """

    def __init__(self, path: Path, name: str, known: Collection[str]) -> None:
        self._path, self.name = path, name
        self._known = {_simplified(column): column for column in known}
        self.header_line, self.separator, self._header = self._find_header()
        self.columns: dict[str, int] = {}
        self.unknown: list[str] = []
        for index, heading in enumerate(self._header):
            column = self._known.get(_simplified(heading))
            if column in self.columns:
                raise self.fault(self.header_line, f"two columns are called {column}. Remove one")
            if column:
                self.columns[column] = index
            elif heading.strip():
                self.unknown.append(heading.strip())

    def _lines(self) -> Iterator[str]:
        with self._path.open("rb") as raw, open_text(raw, self.name) as text:
            assert isinstance(text, io.TextIOWrapper)
            text.reconfigure(newline="")  # line ends within a quoted name are part of it
            yield from iter(text.readline, "")

    def fault(self, line: int, problem: str) -> BbpError:
        return fault(self.name, line, problem)

    def text(self, cell: str) -> str | None:
        """Read a name as it was typed, unless the file spells its accents in both of Unicode's ways."""
        name = unprotect(cell)
        if name and (composed := unicodedata.normalize("NFC", name)) != name:
            return composed if any(composed in line for line in self._lines()) else name
        return name

    def _find_header(self) -> tuple[int, str, list[str]]:
        for layout in possible_headers(self._lines()):
            if len(self._known.keys() & map(_simplified, layout.headings)) >= 3:
                return layout.line + 1, layout.separator, layout.headings
        if not any(line.strip() for line in self._lines()):
            raise BbpError(f"{self.name} is empty. Save the table again as CSV.")
        raise BbpError(
            f"{self.name} has no CSV header that bbp knows. It needs a line such as"
            " trajectory,domain,step,block,positions,disagreements."
        )

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line and its cells, as many as the header has."""
        body = islice(self._lines(), self.header_line, None)
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True)
        width, following = len(self._header), self.header_line + 1
        shortest, widest = (width, 0), 0
        try:
            for cells in reader:
                line, following = following, self.header_line + reader.line_num + 1
                if self._is_filler(cells):
                    continue
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise self.fault(
                            line,
                            f"{len(cells)} cells, but the header has {width}."
                            f" Put quotes around a cell that contains {self.separator!r}",
                        )
                    shortest = min(shortest, (len(cells), line))
                    cells += [""] * (width - len(cells))
                if widest < width and "".join(cells[widest:]).strip():
                    widest = max(index for index, cell in enumerate(cells, 1) if cell.strip())
                if shortest[0] < widest:  # empty last columns may be left off, but a lost cell shifts the rest
                    problem = f"{shortest[0]} of {width} cells. Complete the row, close its quotes, or remove it"
                    raise self.fault(shortest[1], problem)
                yield line, cells
        except csv.Error:
            raise self.fault(following, "a cell does not end. Close its quotes") from None

    def _is_filler(self, cells: list[str]) -> bool:
        """Say whether this is an empty row, a comment, or the header again where files were joined."""
        first = cells[0].strip() if cells else ""
        if not first or first[0] == "#":
            if not "".join(cells[1:]).strip():
                return "\n" not in first  # else an open quote has swallowed rows
            if first:
                return False
        index = next(iter(self.columns.values()))
        if index >= len(cells) or _simplified(cells[index]) != _simplified(self._header[index]):
            return False
        return list(map(_simplified, cells)) == list(map(_simplified, self._header))
