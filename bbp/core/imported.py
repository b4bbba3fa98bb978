"""Measurements that come from a file, on their way into the database."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bbp.core.errors import BbpError
from bbp.core.metrics import MEAN_COLUMNS

COUNT_COLUMNS = ("positions", "disagreements", "ambiguous", "clear_disagreements")


VALUE_COLUMNS = (*COUNT_COLUMNS, *MEAN_COLUMNS)


def fault(source: str, line: int, problem: str) -> BbpError:
    """On one line, and with invisible characters shown, whatever the names hold."""
    shown = "".join(x if x.isprintable() else repr(x)[1:-1] for x in problem)
    return BbpError(f"{source}, line {line}: {shown}.")


class Profile(NamedTuple):
    trajectory: str
    run: str
    domain: str
    checkpoint: str | None
    stage: int
    step: int

    def __str__(self) -> str:
        stage = f"stage {self.stage}, " if self.stage else ""
        return f"{self.trajectory} (run {self.run}, {self.domain}, {stage}step {self.step})"


class Row(NamedTuple):
    line: int
    values: tuple[Any, ...]  # of VALUE_COLUMNS; None where the file has none


# By block and window. The window of a pooled row is None.
Rows = dict[tuple[int, int | None], Row]


@dataclass(frozen=True)
class Measured:
    source: str
    profiles: Mapping[Profile, Rows]  # each look-up reads from disk
    first_lines: Mapping[Profile, int]
    blocks: dict[str, int]  # N, by trajectory

    def fault(self, line: int, problem: str) -> BbpError:
        return fault(self.source, line, problem)
