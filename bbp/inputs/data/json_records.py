"""Records in JSON: one object on each line, or one array of objects or of texts."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

from bbp.core.errors import BbpError
from bbp.inputs.data import records
from bbp.inputs.data.records import Record, Row, too_long

_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def parse_record(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if (record := parse_record(line.lstrip("\ufeff"))) is not None:
            yield Row(f"{name}, line {number}", number, record)
        elif not line.isspace():
            raise BbpError(f"{name}, line {number}: not a JSON object. JSONL has one whole object on each line.")


def read_json_array(text: IO[str], name: str, opening: str) -> Iterator[Row]:
    """Yield an array's records one at a time, since it may be larger than memory.

    `opening` is what has been read of `text` already, and includes the bracket.
    """
    decoder = json.JSONDecoder()
    pending = opening.partition("[")[2]
    position = 0
    number = 1
    while True:
        gap = _BETWEEN_RECORDS.match(pending, position)
        position = gap.end() if gap else position
        where = f"{name}, record {number}"
        if pending.startswith("]", position):
            break
        if pending[position : position + 1] not in ("", "{", '"'):
            raise BbpError(f"{where}: not a JSON object or a text. Give one JSON array of those, or JSONL.")
        try:
            record, position = decoder.raw_decode(pending, position)
        except (ValueError, RecursionError):  # most likely the record has not all been read
            if (size := len(pending) - position) > records.LONGEST_RECORD:
                raise too_long(f"{where}, unless its JSON is broken") from None
            if not (more := text.read(min(max(2**20, size), records.LONGEST_RECORD + 1 - size))):
                raise BbpError(f"{where}: the JSON is broken or cut short. Mend it there.") from None
            pending = pending[position:] + more
            position = 0
        else:
            yield Row(where, number, {"text": record} if isinstance(record, str) else record)
            number += 1
    if pending[position + 1 :].strip() or text.read(2**20).strip():
        raise BbpError(f"{name} goes on after its array ends. Give one JSON array of objects, or JSONL.")
