"""Records in JSON: one object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

from bbp.core.errors import BbpError
from bbp.inputs.data import records
from bbp.inputs.data.records import Part, Recipe, RecipeChooser, Record, too_long

_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def parse_record(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def lines_of(text: IO[str]) -> Iterator[str]:
    """Yield a text's lines. One that is too long comes cut, at one character more than the limit."""
    return iter(lambda: text.readline(records.LONGEST_RECORD + 1), "")


def is_cut(line: str) -> bool:
    return len(line) > records.LONGEST_RECORD and not line.endswith("\n")


def whole_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    """Pass on the lines of `lines_of`, and refuse one that was cut."""
    for number, line in enumerate(lines, 1):
        if is_cut(line):
            raise too_long(f"{name}, line {number}")
        yield line


class JsonReader:
    """Applies one recipe, chosen from the first record, to every record."""

    def __init__(self, chooser: RecipeChooser) -> None:
        self._chooser = chooser
        self.recipe: Recipe | None = None

    def read_lines(self, lines: Iterable[str], name: str) -> Iterator[Part]:
        return self._parts(_line_records(lines, name), name, "line")

    def read_array(self, opening: str, text: IO[str], name: str) -> Iterator[Part]:
        """Read an array's records. `opening` is what has been read of `text`, and includes the bracket."""
        return self._parts(_array_records(opening, text, name), name, "record")

    def _parts(self, numbered: Iterable[tuple[int, Record]], name: str, unit: str) -> Iterator[Part]:
        for number, record in numbered:
            self.recipe = self.recipe or self._chooser.choose(record, name)
            if (part := self.recipe.apply(record, name, unit, number)) is not None:
                yield part


def _line_records(lines: Iterable[str], name: str) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(whole_lines(lines, name), 1):
        if not line or line.isspace():
            continue
        record = parse_record(line.lstrip("\ufeff"))
        if record is None:
            raise BbpError(f"{name}, line {number}: not a JSON object. JSONL has one whole object on each line.")
        del line  # which may be large, and would be kept while the next is read
        yield number, record


def _array_records(opening: str, text: IO[str], name: str) -> Iterator[tuple[int, Record]]:
    """Yield an array's records one at a time, since it may be larger than memory."""
    decoder, pending, position, number = json.JSONDecoder(), opening, opening.index("[") + 1, 1
    while True:
        gap = _BETWEEN_RECORDS.match(pending, position)
        position = gap.end() if gap else position
        if pending.startswith("]", position):
            if pending[position + 1 :].strip() or text.read(2**20).strip():
                raise BbpError(f"{name} goes on after its array ends. Give one JSON array of objects, or JSONL.")
            return
        if pending[position : position + 1] not in ("", "{"):
            raise BbpError(f"{name}, record {number}: not a JSON object. Give one JSON array of objects, or JSONL.")
        try:
            record, position = decoder.raw_decode(pending, position)
        except (ValueError, RecursionError):  # most likely the record has not all been read
            pending, position = pending[position:], 0
            if len(pending) > records.LONGEST_RECORD:
                raise too_long(f"{name}, record {number}, unless its JSON is broken") from None
            more = text.read(min(max(2**20, len(pending)), records.LONGEST_RECORD + 1 - len(pending)))
            if not more:
                raise BbpError(f"{name}, record {number}: the JSON is broken or cut short. Mend it there.") from None
            pending += more
        else:
            yield number, record
            number += 1
