"""A file's rows, grouped by profile and kept on disk, so that memory does not grow with the file."""

import marshal
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import IO, Any

from bbp.core.errors import BbpError
from bbp.core.imported import Profile, Row, Rows, fault

ROWS_IN_MEMORY = 100_000


def no_room(error: OSError) -> BbpError:
    return BbpError(f"Cannot write a temporary file ({error.strerror}). Set TMPDIR to a folder with more space.")


class Spool(Mapping[Profile, Rows]):
    """Each look-up reads one profile's rows back from `file`. `source` names the CSV file."""

    def __init__(self, file: IO[bytes], source: str) -> None:
        self._file, self._source = file, source
        self.first_lines: dict[Profile, int] = {}
        self._pieces: dict[Profile, list[tuple[int, int]]] = defaultdict(list)  # offsets and sizes
        self._waiting: dict[Profile, list[tuple[Any, ...]]] = defaultdict(list)
        self._count = 0

    def add(self, profile: Profile, line: int, block: int, window: int | None, values: tuple[Any, ...]) -> None:
        self.first_lines.setdefault(profile, line)
        self._waiting[profile].append((line, block, window, values))
        self._count += 1
        if self._count % ROWS_IN_MEMORY == 0:
            self._write_out()

    def _write_out(self) -> None:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            for profile, rows in self._waiting.items():
                size = self._file.write(marshal.dumps(rows))
                self._pieces[profile].append((offset, size))
                offset += size
            self._file.flush()
        except OSError as error:
            raise no_room(error) from error
        self._waiting.clear()

    def __getitem__(self, profile: Profile) -> Rows:
        if profile not in self.first_lines:
            raise KeyError(profile)
        added = []
        for offset, size in self._pieces[profile]:
            self._file.seek(offset)
            added += marshal.loads(self._file.read(size))
        rows: Rows = {}
        for line, block, window, values in added + self._waiting.get(profile, []):
            first = rows.setdefault((block, window), Row(line, values))
            if first.line != line:
                problem = f"a duplicate of line {first.line}. Remove one, or give it its own run or window"
                raise fault(self._source, line, problem)
        return rows

    def __iter__(self) -> Iterator[Profile]:
        return iter(self.first_lines)

    def __len__(self) -> int:
        return len(self.first_lines)
