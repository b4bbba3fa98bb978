"""Finding the text in a JSONL record."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bbp.core.errors import BbpError

TEXT_FIELDS = ("text", "content", "document", "body")

Recipe = Callable[[dict[str, Any]], str]


def hellaswag(record: dict[str, Any]) -> str:
    label = str(record["label"])
    if not label.isdecimal():
        raise KeyError("label")
    return f"{record['ctx'].strip()} {record['endings'][int(label)].strip()}"


def _fields(*names: str, separator: str = "\n") -> Recipe:
    return lambda record: separator.join(record[name] for name in names)


def _only_string(name: str) -> Recipe:
    """A guess, so it must hold for every record: the first may have lacked the real text."""

    def recipe(record: dict[str, Any]) -> str:
        if [key for key, value in record.items() if isinstance(value, str)] != [name]:
            raise KeyError(name)
        return str(record[name])

    return recipe


def choose_recipe(record: dict[str, Any], fields: Sequence[str], name: str) -> Recipe:
    """From the first record: the named fields, a known data set's layout, or the evident text field."""
    strings = [key for key, value in record.items() if isinstance(value, str)]
    if fields:
        if absent := [field for field in fields if field not in strings]:
            raise BbpError(f"{name} has no text field {absent[0]!r}. It has: {', '.join(strings) or 'none'}.")
        return _fields(*fields)
    if {"ctx", "endings", "label"} <= record.keys():
        return hellaswag
    for field in TEXT_FIELDS:
        if field in strings:
            return _fields(field)
    if {"question", "answer"} <= set(strings):  # GSM8K
        return _fields("question", "answer")
    if {"prompt", "canonical_solution"} <= set(strings):  # HumanEval
        return _fields("prompt", "canonical_solution", separator="")
    if empty := [field for field in TEXT_FIELDS if field in record and record[field] is None]:
        return _fields(empty[0])  # which is refused, by its line
    # Beside a list or an object, such as chat messages, a lone string is more likely an id.
    if len(strings) == 1 and not any(isinstance(value, list | dict) for value in record.values()):
        return _only_string(*strings)
    raise BbpError(
        f"Cannot tell which field of {name} is the text. Name it with --text-field;"
        f" the fields that hold strings are: {', '.join(strings) or 'none'}."
    )


def parse_record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


class RecordReader:
    """Applies one recipe, chosen from the first record, to every line of a text."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields
        self.recipe: Recipe | None = None

    def texts(self, lines: Iterable[str], name: str) -> Iterable[str]:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            record = parse_record(line.lstrip("\ufeff"))
            if record is None:
                raise BbpError(f"{name}, line {number}: not a JSON object. JSONL has one whole object on each line.")
            self.recipe = self.recipe or choose_recipe(record, self.fields, name)
            try:
                text = self.recipe(record)
                text.encode()  # JSON can spell half a character
            except (LookupError, TypeError, AttributeError, UnicodeError):
                raise BbpError(
                    f"{name}, line {number}: the text is missing or broken, or the fields differ from the first"
                    " record's. Mend the line, or name the field with --text-field."
                ) from None
            yield text
