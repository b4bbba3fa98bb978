"""Measurements from a CSV file, checked as far as the file alone allows."""

import logging
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.imported import COUNT_COLUMNS, Measured, Profile, Row
from bbp.core.metrics import MEAN_COLUMNS
from bbp.inputs.csv.cells import Numbers, possible_marks
from bbp.inputs.csv.sheet import Sheet
from bbp.inputs.csv.spool import Spool, no_room

log = logging.getLogger(__name__)


_NAMES = ("trajectory", "run", "domain", "checkpoint")
_WHOLE = ("stage", "step", "block", "window", *COUNT_COLUMNS)
_COLUMNS = (*_NAMES, *_WHOLE, *MEAN_COLUMNS)  # a Profile's, block, window, and then the values
_REQUIRED = ("trajectory", "domain", "step", "block", "positions", "disagreements")
_DEFAULTS = {"run": "0", "stage": 0}
_CELLS_REMEMBERED = 65_536


@contextmanager
def read_measured(path: Path, trajectory: str | None = None, decimal_mark: str | None = None) -> Iterator[Measured]:
    """`trajectory` supplies or replaces the file's name for it. The rows can be read for as long as this lasts."""
    with _rereadable(path) as copy, tempfile.TemporaryFile() as file:
        sheet = Sheet(copy, str(path), (*_COLUMNS, "disagreement", "intervention"))
        if lacking := [x for x in _REQUIRED if x not in sheet.columns and not (x == "trajectory" and trajectory)]:
            cure = ", or pass --trajectory NAME" if lacking == ["trajectory"] else ", if this is a CSV of measurements"
            raise sheet.fault(sheet.header_line, f"the header lacks {', '.join(lacking)}. Add that{cure}")
        profiles = Spool(file, sheet.name)
        highest = _gather(sheet, _read_rows(sheet, trajectory, decimal_mark), trajectory, profiles)
        if not profiles:
            raise BbpError(f"{sheet.name} has a header but no rows. There is nothing to import.")
        _require_one_per_step(sheet, profiles.first_lines)
        for profile in profiles:
            _require_whole(sheet, profiles, profile, *highest[profile.trajectory])
        if sheet.unknown:
            log.warning(f"Ignoring these columns of {sheet.name}: {', '.join(map(repr, sheet.unknown))}.")
        blocks = {name: block + 2 for name, (block, _) in highest.items()}
        yield Measured(sheet.name, profiles, profiles.first_lines, blocks)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """A pipe gives its content only once."""
    if path.is_file():
        yield path
        return
    with path.open("rb") as pipe, tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "piped")
        try:
            with copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise no_room(error) from error
        yield copy


def _gather(
    sheet: Sheet, rows: Iterable[tuple[int, list[Any]]], trajectory: str | None, profiles: Spool
) -> dict[str, tuple[int, int]]:
    """Fills `profiles`. Returns each trajectory's highest block, and the first line that has it."""
    highest: dict[str, tuple[int, int]] = {}
    names = set()
    for line, row in rows:
        names.add(row[0])
        profile, block = Profile(trajectory or row[0], *row[1:6]), row[6]
        profiles.add(profile, line, block, row[7], tuple(row[8:]))
        if block > highest.get(profile.trajectory, (0, 0))[0]:
            highest[profile.trajectory] = block, line
    if trajectory and len(names) > 1:
        raise BbpError(
            f"{sheet.name} holds several trajectories ({', '.join(sorted(names))}), which one name would mix."
            " Leave out --trajectory, or split the file."
        )
    return highest


def _read_rows(sheet: Sheet, trajectory: str | None, decimal_mark: str | None) -> Iterator[tuple[int, list[Any]]]:
    """Each row's line, and its values in the order of _COLUMNS."""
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
            column = next(column for column, own in sheet.columns.items() if own == index)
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
    marks_of, found = lru_cache(_CELLS_REMEMBERED)(possible_marks), set[str]()
    for _, row in sheet.rows():
        for cell in (row[index] for index in indices):
            # A cell shows a decimal mark by having it, or by having the other mark between several thousands.
            may_show_point = "." not in found and ("." in cell or cell.count(",") > 1)
            may_show_comma = "," not in found and ("," in cell or cell.count(".") > 1)
            if (may_show_point or may_show_comma) and len(marks := marks_of(cell.strip().removesuffix("%"))) == 1:
                found.update(marks)
    return found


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


def _require_one_per_step(sheet: Sheet, first_lines: Mapping[Profile, int]) -> None:
    """Two checkpoint names at one step would otherwise be reported as missing blocks."""
    seen: dict[tuple[str, str, int, int], tuple[str | None, int]] = {}
    for profile, line in first_lines.items():
        key = (profile.trajectory, profile.run, profile.stage, profile.step)
        name, first = seen.setdefault(key, (profile.checkpoint, line))
        if name != profile.checkpoint:
            problem = (
                f"step {profile.step} is checkpoint {profile.checkpoint or ''!r}, but {name or ''!r} on line {first}"
            )
            raise sheet.fault(line, f"{problem}. Use one name, or another run")


def _stray(profiles: Spool, profile: Profile, key: tuple[int, int | None]) -> str:
    """A hint at the missing row, if it seems to lie under a mistyped name."""
    own = profiles[profile].keys()
    for other in profiles:
        differing = [field for field in Profile._fields if getattr(other, field) != getattr(profile, field)]
        if len(differing) == 1 and key in (rows := profiles[other]) and not rows.keys() & own:
            [field] = differing
            spellings = f"{getattr(other, field)!a} for {getattr(profile, field)!a}"
            return f". Line {rows[key].line} has that block, but with {field} {spellings}"
    return ""


def _require_whole(sheet: Sheet, profiles: Spool, profile: Profile, highest: int, highest_line: int) -> None:
    windows: dict[int | None, dict[int, Row]] = defaultdict(dict)
    for (block, window), row in profiles[profile].items():
        windows[window][block] = row
    for window, blocks in windows.items():
        where = str(profile) if window is None else f"window {window} of {profile}"
        if len(blocks) < highest:
            lacking = next(block for block in range(1, highest + 1) if block not in blocks)
            raise sheet.fault(
                blocks.get(lacking - 1, next(iter(blocks.values()))).line,
                f"{where} lacks block {lacking}. It needs every block from 1 to {highest}, the highest"
                f" (line {highest_line}){_stray(profiles, profile, (lacking, window))}",
            )
        # Every block is bypassed on the same text.
        [(usual, _)] = Counter(row.values[0] for row in blocks.values()).most_common(1)
        for row in blocks.values():
            if row.values[0] != usual:
                problem = f"positions is {row.values[0]}, but {usual} for the other blocks of {where}"
                raise sheet.fault(row.line, f"{problem}. Correct the count")
