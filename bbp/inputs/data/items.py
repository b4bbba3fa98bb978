"""Reading a file's records whole, and keeping a seeded sample of the items that they make."""

import hashlib
import heapq
import json
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bbp.core.errors import BbpError
from bbp.inputs.data.contents import SEPARATOR
from bbp.inputs.data.folders import files_of
from bbp.inputs.data.forms import RECORD_SUFFIXES, FormReader, suffix_of
from bbp.inputs.data.records import Recipe, RecipeChooser, Record


class Row(NamedTuple):
    """One record, or what has been made of it, and where it stands in its source."""

    where: str  # for messages, as in "val.csv, line 3"
    number: int  # of its line, row or record
    values: Record

    def fault(self, problem: str) -> BbpError:
        return BbpError(f"{self.where}: {problem}.")


@dataclass(frozen=True)
class ItemTexts:
    """A sample of items that are not tokenized yet, in the order drawn. `kind` is "task" or "answers"."""

    source: str
    kind: str
    rows: Sequence[Row]
    description: str  # of what was taken from the source

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([row.values for row in self.rows]).encode()).hexdigest()

    def halves(self) -> tuple["ItemTexts", "ItemTexts"]:
        if len(self.rows) < 2:
            raise BbpError(f"{self.source} has too few items to divide into halves.")
        first, second = (replace(self, description=f"half of {self.description}", rows=self.rows[x::2]) for x in (0, 1))
        return first, second


class _WholeRecord(Recipe):
    leaves_out_nulls = False

    def apply(self, record: Record, name: str, unit: str, number: int) -> Any:
        return Row(f"{name}, {unit} {number}", number, {key.casefold(): value for key, value in record.items()})


class _WholeRecords(RecipeChooser):
    def choose(self, record: Record, name: str) -> Recipe:
        return _WholeRecord(tuple(record), str)


def rows_of(source: str, headings: Sequence[str]) -> Iterator[Row]:
    """Yield every record of a file, a folder or standard input. A table's header has one of these `headings`."""
    reader, path = FormReader(_WholeRecords(headings)), Path(source).expanduser()
    files = [x for x in files_of(path) if not path.is_dir() or suffix_of(x.name) in RECORD_SUFFIXES]
    streams = (
        [reader.read_stream(sys.stdin.buffer, "standard input")] if source == "-" else map(reader.read_file, files)
    )
    part: Any
    for part in (part for stream in streams for part in stream):
        if isinstance(part, Row):
            yield part
        elif part != SEPARATOR and part.strip():
            raise BbpError(f"{source} is plain text, and has no records. Give JSONL, JSON, CSV, TSV, Parquet or Arrow.")


def sample_of(rows: Iterable[Row], count: int, seed: int, source: str) -> tuple[list[Row], int]:
    """Draw up to `count` rows, and count all of them. A smaller sample is the start of a larger one."""
    generator, total = random.Random(seed), 0

    def place_in_draw(_row: Row) -> float:
        nonlocal total
        total += 1
        return generator.random()

    if not (drawn := heapq.nsmallest(count, rows, key=place_in_draw)):
        raise BbpError(f"{source} holds no records.")
    return drawn, total
