"""What every form of file gives: records, which have named fields. `forms.py` opens the files."""

from collections.abc import Callable, Iterator, Sequence
from io import StringIO
from itertools import chain
from typing import IO, Any, Literal, NamedTuple

from bbp.core.errors import BbpError

LONGEST_RECORD = 64_000_000  # characters

Record = dict[str, Any]


class FieldError(BbpError):
    """A refusal that --text-field may cure."""


class Row(NamedTuple):
    """One record, or what has been made of it, and where it stands in its source."""

    where: str  # for messages, as in "val.csv, line 3"
    number: int  # of its line, row or record
    values: Record

    def fault(self, problem: str) -> BbpError:
        return BbpError(f"{self.where}: {problem}.")


class RecordFile(NamedTuple):
    """An open file of records.

    `kinds` has the type of each field, from the first record or the columns. `rows` takes the fields that are needed,
    and yields the records once, with at least those of them that they have.
    """

    form: Literal["lines", "array", "table", "columnar"]  # JSONL, JSON, CSV or TSV, and Parquet or Arrow
    kinds: dict[str, type]
    rows: Callable[[Sequence[str]], Iterator[Row]]
    separator: str = ""  # of a table's cells


def whole_lines(text: IO[str], name: str, opening: str = "") -> Iterator[str]:
    """Yield a text's lines, and refuse one that is too long. `opening` is what has been read of the text already."""
    rest = iter(lambda: text.readline(LONGEST_RECORD + 1), "")
    for number, line in enumerate(chain(StringIO(opening), rest), 1):
        if opening and not line.endswith("\n"):
            line += next(rest, "")
        if len(line) - line.endswith("\n") > LONGEST_RECORD:
            raise too_long(f"{name}, line {number}")
        yield line


def too_long(where: str) -> BbpError:
    return BbpError(
        f"{where}: the record is over the limit of {LONGEST_RECORD:,} characters."
        " Split it into several records, or save its text as a plain file, which may be of any size."
    )
