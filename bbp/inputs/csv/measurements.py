"""Reading the rows of a CSV file of measurements."""

import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.imported import COUNT_COLUMNS, ImportedRow, ProfileKey
from bbp.core.metrics import ALL_MEANS
from bbp.inputs.csv.cells import Numbers, possible_marks
from bbp.inputs.csv.sheet import Sheet

log = logging.getLogger(__name__)


_NAMES = ("trajectory", "run", "domain", "checkpoint")
_WHOLE = ("stage", "step", "block", "window", *COUNT_COLUMNS)
_COLUMNS = (*_NAMES, *_WHOLE, *ALL_MEANS)  # a ProfileKey's, block, window, and then the values
_REQUIRED = ("trajectory", "domain", "step", "block", "positions", "disagreements")
_DEFAULTS = {"run": "0", "stage": 0}
_CELLS_REMEMBERED = 65_536


def read_measurements(
    path: Path, trajectory: str | None = None, decimal_mark: str | None = None
) -> Iterator[tuple[ProfileKey, ImportedRow]]:
    """Yield the file's rows, each checked by itself. `trajectory` supplies or replaces the file's name for it."""
    names = set()
    with _rereadable(path) as copy:
        sheet = Sheet(copy, str(path), (*_COLUMNS, "disagreement", "intervention"))
        if lacking := [x for x in _REQUIRED if x not in sheet.columns and not (x == "trajectory" and trajectory)]:
            cure = ", or pass --trajectory NAME" if lacking == ["trajectory"] else ", if this is a CSV of measurements"
            raise sheet.fault(sheet.header_line, f"the header lacks {', '.join(lacking)}. Add that{cure}")
        for line, row in _read_rows(sheet, trajectory, decimal_mark):
            names.add(row[0])
            yield ProfileKey(trajectory or row[0], *row[1:6]), ImportedRow(line, row[6], row[7], tuple(row[8:]))
    if not names:
        raise BbpError(f"{path} has a header but no rows. There is nothing to import.")
    if trajectory and len(names) > 1:
        raise BbpError(
            f"{path} holds several trajectories ({', '.join(sorted(names))}), which one name would mix."
            " Leave out --trajectory, or split the file."
        )
    if sheet.unknown:
        log.warning(f"Ignoring these columns of {path}: {', '.join(map(repr, sheet.unknown))}.")


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """Give a file that can be read again and again. For a pipe, that is a temporary copy."""
    if path.is_file():
        yield path
        return
    with path.open("rb") as pipe, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "piped")
        try:
            with copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise BbpError(
                f"Cannot write a temporary file ({error.strerror}). Set TMPDIR to a folder with more space."
            ) from error
        yield copy


def _read_rows(sheet: Sheet, trajectory: str | None, decimal_mark: str | None) -> Iterator[tuple[int, list[Any]]]:
    """Yield each row's line, and its values in the order of _COLUMNS."""
    numbers = Numbers(
        lambda: {decimal_mark} if decimal_mark else _marks_in_use(sheet), comma_separated=sheet.separator == ","
    )
    name, whole = cache(sheet.text), lru_cache(_CELLS_REMEMBERED)(numbers.whole)
    readers: list[tuple[int, int, Callable[[str], Any]]] = [
        (place, sheet.columns[column], name if column in _NAMES else whole if column in _WHOLE else numbers.real)
        for place, column in enumerate(_COLUMNS)
        if column in sheet.columns
    ]
    defaults = {**_DEFAULTS, "trajectory": trajectory}
    template: list[Any] = [defaults.get(column) for column in _COLUMNS]
    needed = [_COLUMNS.index(column) for column in (*_REQUIRED, *_DEFAULTS)]
    share, intervention = sheet.columns.get("disagreement"), sheet.columns.get("intervention")
    run, block = sheet.columns.get("run"), sheet.columns["block"]
    for line, cells in sheet.rows():
        # Where block 1 has become 1.0, so has run 1, which must not pass for a further replicate.
        if run is not None and cells[block].endswith((".0", ",0")) and re.fullmatch("[0-9]+[.,]0", cells[run]):
            cells[run] = cells[run][:-2]
        row, index, agrees = template.copy(), 0, True
        try:
            for place, index, read in readers:
                row[place] = read(cells[index])
            if share is not None and row[8] and row[9] is not None:
                agrees = numbers.is_share(cells[index := share], row[9] / row[8])
        except ValueError as error:
            column = next(column for column, at in sheet.columns.items() if at == index)
            raise sheet.fault(line, f"{column} {cells[index].strip()[:40]!r} {error}") from None
        for place in needed:
            if row[place] is None:
                raise sheet.fault(line, f"{_COLUMNS[place]} is empty. Fill it in, or remove the row")
        if intervention is not None and name(cells[intervention]) != "bypass":
            raise sheet.fault(line, "only whole-block bypass can be imported. Use bbp merge for other interventions")
        if problem := _problem(row[6], *row[8:12]):
            raise sheet.fault(line, problem)
        if not agrees:
            problem = f"disagreement {cells[index].strip()} is not {row[9]} / {row[8]}"
            raise sheet.fault(line, f"{problem}. Correct the count, or remove the disagreement column")
        yield line, row


def _marks_in_use(sheet: Sheet) -> set[str]:
    indices = [index for column, index in sheet.columns.items() if column not in _NAMES]
    marks_of, in_use = lru_cache(_CELLS_REMEMBERED)(possible_marks), set[str]()
    for _, row in sheet.rows():
        for cell in (row[index] for index in indices):
            # A cell shows a decimal mark by having it, or by having the other mark between several thousands.
            may_show_point = "." not in in_use and ("." in cell or cell.count(",") > 1)
            may_show_comma = "," not in in_use and ("," in cell or cell.count(".") > 1)
            if (may_show_point or may_show_comma) and len(marks := marks_of(cell.strip().removesuffix("%"))) == 1:
                in_use.update(marks)
    return in_use


def _problem(block: int, positions: int, disagreements: int, ambiguous: int | None, clear: int | None) -> str | None:
    if block == 0:
        return "block 0 is not interior. Number the blocks from 0, and leave out the first and the last"
    if positions == 0:
        return "positions is 0. Correct it, or remove the row"
    if disagreements > positions:
        return f"{disagreements} disagreements in only {positions} positions. Correct the count"
    u, d = ambiguous or 0, clear or 0
    if u + d > positions or d > disagreements or (None not in (ambiguous, clear) and disagreements > d + u):
        return f"ambiguous and clear_disagreements do not fit {disagreements} of {positions} positions. Correct them"
    return None
