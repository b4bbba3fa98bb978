"""Holding a file's rows in a temporary table until they are imported, so that memory does not grow with the file."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from bbp.core.errors import BbpError
from bbp.core.imported import VALUE_COLUMNS, ImportedRow, ProfileKey, fault
from bbp.store.connection import copying

RowsByPlace = dict[tuple[int, int | None], ImportedRow]  # by block and window


@contextmanager
def staged(rows: Iterable[tuple[ProfileKey, ImportedRow]], source: str) -> Iterator["StagedFile"]:
    """Take in the rows of the file called `source`, and refuse it unless they make whole profiles."""
    with closing(sqlite3.connect("")) as connection:  # SQLite deletes this database when it is closed
        with copying():
            file = StagedFile(connection, rows, source)
        file.require_whole_profiles()
        yield file


class StagedFile:
    """A file's rows, by profile. `first_lines` has the line on which each profile begins."""

    def __init__(
        self, connection: sqlite3.Connection, rows: Iterable[tuple[ProfileKey, ImportedRow]], source: str
    ) -> None:
        self._connection = connection
        self._source = source
        self.first_lines: dict[ProfileKey, int] = {}
        self.highest: dict[str, ImportedRow] = {}  # by trajectory, the first row with its highest block
        connection.execute(f"CREATE TABLE rows (first_line, line, block, window, {', '.join(VALUE_COLUMNS)})")
        insert = f"INSERT INTO rows VALUES (?, ?, ?, ?{', ?' * len(VALUE_COLUMNS)})"
        for profile, row in rows:
            connection.execute(insert, (self.first_lines.setdefault(profile, row.line), *row[:3], *row.values))
            if row.block > self.highest.setdefault(profile.trajectory, row).block:
                self.highest[profile.trajectory] = row
        connection.execute("CREATE INDEX by_profile ON rows (first_line)")

    def fault(self, line: int, problem: str) -> BbpError:
        return fault(self._source, line, problem)

    def rows_of(self, profile: ProfileKey) -> RowsByPlace:
        rows: RowsByPlace = {}
        query = "SELECT * FROM rows WHERE first_line = ? ORDER BY rowid"
        for _, line, block, window, *values in self._connection.execute(query, [self.first_lines[profile]]):
            first = rows.setdefault((block, window), ImportedRow(line, block, window, tuple(values)))
            if first.line != line:
                raise self.fault(
                    line, f"a duplicate of line {first.line}. Remove one, or give it its own run or window"
                )
        return rows

    def require_whole_profiles(self) -> None:
        # Two checkpoint names at one step would otherwise be reported as missing blocks.
        at_step: dict[tuple[str, str, int, int], ProfileKey] = {}
        for profile, line in self.first_lines.items():
            first = at_step.setdefault((profile.trajectory, profile.run, profile.stage, profile.step), profile)
            if first.checkpoint != profile.checkpoint:
                raise self.fault(
                    line,
                    f"step {profile.step} is checkpoint {profile.checkpoint or ''!r}, but {first.checkpoint or ''!r}"
                    f" on line {self.first_lines[first]}. Use one name, or another run",
                )
        for profile in self.first_lines:
            self._require_every_block(profile)

    def _require_every_block(self, profile: ProfileKey) -> None:
        highest = self.highest[profile.trajectory]
        windows: dict[int | None, dict[int, ImportedRow]] = defaultdict(dict)
        for row in self.rows_of(profile).values():
            windows[row.window][row.block] = row
        for window, blocks in windows.items():
            where = str(profile) if window is None else f"window {window} of {profile}"
            if len(blocks) < highest.block:
                lacking = next(block for block in range(1, highest.block + 1) if block not in blocks)
                raise self.fault(
                    blocks.get(lacking - 1, next(iter(blocks.values()))).line,
                    f"{where} lacks block {lacking}. It needs every block from 1 to {highest.block}, the highest"
                    f" (line {highest.line}){self._hint_at_typo(profile, (lacking, window))}",
                )
            # Every block is bypassed on the same text.
            [(usual, _)] = Counter(row.values[0] for row in blocks.values()).most_common(1)
            for row in blocks.values():
                if row.values[0] != usual:
                    problem = f"positions is {row.values[0]}, but {usual} for the other blocks of {where}"
                    raise self.fault(row.line, f"{problem}. Correct the count")

    def _hint_at_typo(self, profile: ProfileKey, place: tuple[int, int | None]) -> str:
        """Point to the row for this block and window, if it seems to lie under a mistyped name."""
        present = self.rows_of(profile).keys()
        for other in self.first_lines:
            differing = [field for field in ProfileKey._fields if getattr(other, field) != getattr(profile, field)]
            if len(differing) == 1 and place in (rows := self.rows_of(other)) and not rows.keys() & present:
                [field] = differing
                spellings = f"{getattr(other, field)!a} for {getattr(profile, field)!a}"
                return f". Line {rows[place].line} has that block, but with {field} {spellings}"
        return ""
