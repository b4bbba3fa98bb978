"""A seeded sample of the items that a task's records or a text's answers make."""

import hashlib
import heapq
import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bbp.core.errors import BbpError
from bbp.inputs.data.records import Row


@dataclass(frozen=True)
class ItemTexts:
    """A sample of items that are not tokenized yet, in the order drawn. `kind` is "task", "answers" or "replies"."""

    source: str
    kind: str
    rows: Sequence[Row]
    description: str  # of what was taken from the source

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([row.values for row in self.rows]).encode()).hexdigest()

    @property
    def are_ids(self) -> bool:
        return any("ids" in row.values for row in self.rows[:1])

    def halves(self) -> tuple["ItemTexts", "ItemTexts"]:
        if len(self.rows) < 2:
            raise BbpError(f"{self.source} has too few items to divide into halves.")
        first, second = (replace(self, description=f"half of {self.description}", rows=self.rows[x::2]) for x in (0, 1))
        return first, second


def sample_of(rows: Iterable[Row], count: int, seed: int, source: str) -> tuple[list[Row], int]:
    """Draw up to `count` rows, and count all of them. A smaller sample is the start of a larger one."""
    generator = random.Random(seed)
    total = 0

    def place_in_draw(_row: Row) -> float:
        nonlocal total
        total += 1
        return generator.random()

    if not (drawn := heapq.nsmallest(count, rows, key=place_in_draw)):
        raise BbpError(f"{source} holds no records.")
    return drawn, total
