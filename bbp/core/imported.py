"""Measurements that come from a file, on their way into the database."""

from typing import Any, NamedTuple

from bbp.core.errors import BbpError
from bbp.core.metrics import ALL_MEANS

COUNT_COLUMNS = ("positions", "disagreements", "ambiguous", "clear_disagreements")
VALUE_COLUMNS = (*COUNT_COLUMNS, *ALL_MEANS)


def fault(source: str, line: int, problem: str) -> BbpError:
    """Make the error for a line of a file. Line breaks and invisible characters in the user's names are shown."""
    shown = "".join(x if x.isprintable() else repr(x)[1:-1] for x in problem)
    return BbpError(f"{source}, line {line}: {shown}.")


class ProfileKey(NamedTuple):
    """Says which profile a row of the file belongs to."""

    trajectory: str
    run: str
    domain: str
    checkpoint: str | None
    stage: int
    step: int

    def __str__(self) -> str:
        stage = f"stage {self.stage}, " if self.stage else ""
        return f"{self.trajectory} (run {self.run}, {self.domain}, {stage}step {self.step})"


class ImportedRow(NamedTuple):
    """One block's measurement on one window, or pooled over all windows if `window` is None."""

    line: int
    block: int
    window: int | None
    values: tuple[Any, ...]  # of VALUE_COLUMNS; None where the file has none
