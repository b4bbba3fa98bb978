"""Reading the rows of a CSV file of measurements."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.imported import COUNT_COLUMNS, ImportedRow
from bbp.core.metrics import ALL_MEANS
from bbp.inputs.csv.cells import Numbers, possible_marks, unprotect
from bbp.inputs.data.delimited import open_table, simplified
from bbp.inputs.data.records import Record, RecordFile, Row, whole_lines
from bbp.inputs.text_files import open_text

log = logging.getLogger(__name__)

_NAMES = ("trajectory", "run", "domain", "checkpoint", "intervention")
_WHOLE = ("stage", "step", "block", "window", *COUNT_COLUMNS)
_COLUMNS = (*_NAMES, *_WHOLE, *ALL_MEANS, "disagreement")
_REQUIRED = ("trajectory", "domain", "step", "block", "positions", "disagreements")
_DEFAULTS = {"run": "0", "stage": 0, "intervention": "bypass"}
_CELLS_REMEMBERED = 65_536


def read_measurements(
    path: Path, trajectory: str | None = None, decimal_mark: str | None = None
) -> Iterator[ImportedRow]:
    """Yield the file's rows, each checked by itself. `trajectory` supplies or replaces the file's name for it."""
    if path.exists() and not path.is_file():
        raise BbpError(f"{path} is a pipe or a device, which cannot be read twice. Save the rows to a file first.")
    trajectories = set()
    with _open_sheet(path) as table:
        fields = _fields_of(table, str(path), has_trajectory=bool(trajectory))
        marks = cache(lambda: {decimal_mark} if decimal_mark else _marks_in_use(path, fields))
        numbers = Numbers(marks, comma_separated=table.separator == ",")
        readers: dict[str, Callable[[str], Any]] = {
            **dict.fromkeys(_NAMES, cache(partial(_read_name, path))),
            **dict.fromkeys(_WHOLE, lru_cache(_CELLS_REMEMBERED)(numbers.whole)),
            **dict.fromkeys(ALL_MEANS, numbers.real),
        }
        defaults: Record = {**dict.fromkeys(_COLUMNS), **_DEFAULTS, "trajectory": trajectory}
        for row in _rows(table):
            values = defaults | _read_row(row, fields, readers, numbers)
            if problem := _problem(values):
                raise row.fault(problem)
            trajectories.add(values["trajectory"])
            yield values | {"trajectory": trajectory or values["trajectory"], "line": row.number}
    if not trajectories:
        raise BbpError(f"{path} has a header but no rows. There is nothing to import.")
    if trajectory and len(trajectories) > 1:
        raise BbpError(
            f"{path} holds several trajectories ({', '.join(sorted(trajectories))}), which one name would mix."
            " Leave out --trajectory, or split the file."
        )
    if unknown := [repr(field) for field in table.kinds if field not in fields.values()]:
        log.warning(f"Ignoring these columns of {path}: {', '.join(unknown)}.")


@contextmanager
def _open_sheet(path: Path) -> Iterator[RecordFile]:
    name = str(path)
    # Line ends within a quoted name are part of it.
    with (
        open_text(path, name, newline="") as text,
        open_table(whole_lines(text, name), name, _COLUMNS, lenient=True) as table,
    ):
        yield table


def _fields_of(table: RecordFile, name: str, *, has_trajectory: bool) -> dict[str, str]:
    """Give the file's heading for each of bbp's columns that it has."""
    fields: dict[str, str] = {}
    for column in _COLUMNS:
        for heading in (x for x in table.kinds if simplified(x) == simplified(column)):
            if fields.setdefault(column, heading) != heading:
                raise BbpError(f"{name} has two columns called {column}. Rename one.")
    if lacking := [x for x in _REQUIRED if x not in fields and not (x == "trajectory" and has_trajectory)]:
        cure = ", or pass --trajectory NAME" if lacking == ["trajectory"] else ", if this is a CSV of measurements"
        raise BbpError(f"The header of {name} lacks {', '.join(lacking)}. Add that{cure}.")
    return fields


def _rows(table: RecordFile) -> Iterator[Row]:
    """Yield the rows, without comments that a spreadsheet has padded with empty cells."""
    used = 0  # the columns up to the last that any row fills
    shortest = None
    for row in table.rows(list(table.kinds)):
        cells = list(row.values.values())
        if not any(cells[1:]) and "".join(cells)[:1] in ("", "#"):
            continue
        if "".join(cells[used:]).strip():
            used = max(count for count, cell in enumerate(cells, 1) if cell.strip())
        if shortest is None or len(cells) < len(shortest.values):
            shortest = row
        if len(shortest.values) < used:  # empty last columns may be left off, but a lost cell shifts the rest
            raise shortest.fault(f"{len(shortest.values)} of {len(table.kinds)} cells. Complete the row, or remove it")
        yield row


def _read_row(row: Row, fields: dict[str, str], readers: dict[str, Callable[[str], Any]], numbers: Numbers) -> Record:
    cells = row.values
    run = fields.get("run", "")
    # Where block 1 has become 1.0, so has run 1, which must not pass for a further replicate.
    if (
        run in cells
        and cells.get(fields["block"], "").endswith((".0", ",0"))
        and re.fullmatch("[0-9]+[.,]0", cells[run])
    ):
        cells[run] = cells[run][:-2]
    values: Record = {}
    try:
        for column, heading in fields.items():
            cell = cells.get(heading, "")
            if column in readers:
                values[column] = readers[column](cell)
            elif values["positions"] and values["disagreements"] is not None:  # the share, which comes last
                numbers.require_share(cell, values["disagreements"], values["positions"])
    except ValueError as error:
        raise row.fault(f"{column} {cell.strip()[:40]!r} {error}") from None
    return values


def _read_name(path: Path, cell: str) -> str | None:
    """Read a name as it was typed, unless the file spells its accents in both of Unicode's ways."""
    name = unprotect(cell)
    if name and (composed := unicodedata.normalize("NFC", name)) != name:
        with open_text(path, str(path), newline="") as text:
            return composed if any(composed in line for line in text) else name
    return name


def _marks_in_use(path: Path, fields: dict[str, str]) -> set[str]:
    """Find the decimal marks that some number of the file can only be read with."""
    headings = [heading for column, heading in fields.items() if column not in _NAMES]
    in_use = set[str]()
    with _open_sheet(path) as table:
        for cell in (row.values.get(heading, "") for row in _rows(table) for heading in headings):
            # A cell shows a decimal mark by having it, or by having the other mark between several thousands.
            may_show_point = "." not in in_use and ("." in cell or cell.count(",") > 1)
            may_show_comma = "," not in in_use and ("," in cell or cell.count(".") > 1)
            if (may_show_point or may_show_comma) and len(marks := possible_marks(cell.strip().removesuffix("%"))) == 1:
                in_use.update(marks)
    return in_use


def _problem(values: Record) -> str | None:
    if empty := [column for column in (*_REQUIRED, *_DEFAULTS) if values[column] is None]:
        return f"{empty[0]} is empty. Fill it in, or remove the row"
    if values["intervention"] != "bypass":
        return "only whole-block bypass can be imported. Use bbp merge for other interventions"
    if values["block"] == 0:
        return "block 0 is not interior. Number the blocks from 0, and leave out the first and the last"
    positions, disagreements, ambiguous, clear = itemgetter(*COUNT_COLUMNS)(values)
    if positions == 0:
        return "positions is 0. Correct it, or remove the row"
    if disagreements > positions:
        return f"{disagreements} disagreements in only {positions} positions. Correct the count"
    is_unexplained = None not in (ambiguous, clear) and disagreements > ambiguous + clear
    if is_unexplained or (ambiguous or 0) + (clear or 0) > positions or (clear or 0) > disagreements:
        return f"ambiguous and clear_disagreements do not fit {disagreements} of {positions} positions. Correct them"
    return None
