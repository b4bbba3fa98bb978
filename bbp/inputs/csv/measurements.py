"""Measurements from a CSV file, checked as far as the file alone allows."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.imported import COUNT_COLUMNS, Measured, Profile, Row, Rows
from bbp.core.metrics import MEAN_COLUMNS
from bbp.inputs.csv.cells import Numbers, possible_marks
from bbp.inputs.csv.sheet import Sheet

log = logging.getLogger(__name__)


_NAMES = ("trajectory", "run", "domain", "checkpoint")
_WHOLE = ("stage", "step", "block", "window", *COUNT_COLUMNS)
_COLUMNS = (*_NAMES, *_WHOLE, *MEAN_COLUMNS)  # a Profile's, block, window, and then the values
_REQUIRED = ("trajectory", "domain", "step", "block", "positions", "disagreements")
_DEFAULTS = {"run": "0", "stage": 0}


def read_measured(path: Path, trajectory: str | None = None, decimal_mark: str | None = None) -> Measured:
    """`trajectory` supplies or replaces the file's name for it."""
    sheet = Sheet(path, (*_COLUMNS, "disagreement", "intervention"))
    if lacking := [x for x in _REQUIRED if x not in sheet.columns and not (x == "trajectory" and trajectory)]:
        cure = ", or pass --trajectory NAME" if lacking == ["trajectory"] else ", if this is a CSV of measurements"
        raise sheet.fault(sheet.header_line, f"the header lacks {', '.join(lacking)}. Add that{cure}")
    profiles = _read_rows(sheet, trajectory, decimal_mark)
    if not profiles:
        raise BbpError(f"{sheet.name} has a header but no rows. There is nothing to import.")
    if trajectory:
        if len(names := sorted({profile.trajectory for profile in profiles})) > 1:
            raise BbpError(
                f"{sheet.name} holds several trajectories ({', '.join(names)}), which one name would mix."
                " Leave out --trajectory, or split the file."
            )
        profiles = {profile._replace(trajectory=trajectory): rows for profile, rows in profiles.items()}
    highest: dict[str, tuple[int, int]] = {}
    for profile, rows in profiles.items():
        own = max((block, -row.line) for (block, _), row in rows.items())
        highest[profile.trajectory] = max(own, highest.get(profile.trajectory, own))
    for profile in profiles:
        block, line = highest[profile.trajectory]
        _require_whole(sheet, profiles, profile, block, -line)
    if sheet.unknown:
        log.warning(f"Ignoring these columns of {sheet.name}: {', '.join(map(repr, sheet.unknown))}.")
    return Measured(sheet.name, profiles, {name: block + 2 for name, (block, _) in highest.items()})


def _read_rows(sheet: Sheet, trajectory: str | None, decimal_mark: str | None) -> dict[Profile, Rows]:
    numbers = Numbers(
        lambda: {decimal_mark} if decimal_mark else _marks_in_use(sheet), comma_separated=sheet.separator == ","
    )
    name, whole = cache(sheet.text), cache(numbers.whole)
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
    profiles: dict[tuple[Any, ...], Rows] = defaultdict(dict)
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
        first = profiles[tuple(row[:6])].setdefault((row[6], row[7]), Row(line, tuple(row[8:])))
        if first.line != line:
            raise sheet.fault(line, f"a duplicate of line {first.line}. Remove one, or give it its own run or window")
    return _one_per_step(sheet, {Profile(*key): rows for key, rows in profiles.items()})


def _marks_in_use(sheet: Sheet) -> set[str]:
    indices = [index for column, index in sheet.columns.items() if column not in _NAMES]
    cells = {row[index].strip().removesuffix("%") for _, row in sheet.rows() for index in indices}
    return {marks[0] for marks in map(possible_marks, cells) if len(marks) == 1}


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


def _one_per_step(sheet: Sheet, profiles: dict[Profile, Rows]) -> dict[Profile, Rows]:
    """Two checkpoint names at one step would otherwise be reported as missing blocks."""
    seen: dict[tuple[str, str, int, int], tuple[str | None, int]] = {}
    for profile, rows in profiles.items():
        line = next(iter(rows.values())).line
        key = (profile.trajectory, profile.run, profile.stage, profile.step)
        name, first = seen.setdefault(key, (profile.checkpoint, line))
        if name != profile.checkpoint:
            problem = (
                f"step {profile.step} is checkpoint {profile.checkpoint or ''!r}, but {name or ''!r} on line {first}"
            )
            raise sheet.fault(line, f"{problem}. Use one name, or another run")
    return profiles


def _stray(profiles: dict[Profile, Rows], profile: Profile, key: tuple[int, int | None]) -> str:
    """A hint at the missing row, if it seems to lie under a mistyped name."""
    for other, rows in profiles.items():
        differing = [field for field in Profile._fields if getattr(other, field) != getattr(profile, field)]
        if len(differing) == 1 and key in rows and not rows.keys() & profiles[profile].keys():
            [field] = differing
            spellings = f"{getattr(other, field)!a} for {getattr(profile, field)!a}"
            return f". Line {rows[key].line} has that block, but with {field} {spellings}"
    return ""


def _require_whole(
    sheet: Sheet, profiles: dict[Profile, Rows], profile: Profile, highest: int, highest_line: int
) -> None:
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
