"""Finding the text, the conversation or the token ids in a record: a line of JSONL, or a row of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.inputs.text.contents import Conversation
from bbp.inputs.text.conversations import COMPANION_FIELDS, conversation_of

TEXT_FIELDS = ("text", "content", "document", "body")
LIST_FIELDS = ("input_ids", "messages", "conversations", "conversation")
LONGEST_RECORD = 64_000_000  # characters

Record = dict[str, Any]
Part = str | Conversation | NDArray[np.int64]


class FieldError(BbpError):
    """A refusal that --text-field may cure."""


@dataclass(frozen=True)
class Recipe:
    """How to get the text, the conversation or the token ids out of each record of a file."""

    fields: tuple[str, ...]  # all that `extract` may look at
    extract: Callable[[Record], Part | None]  # None for an empty list

    def apply(self, record: Record, name: str, unit: str, number: int) -> Part | None:
        try:
            part = self.extract(record)
            if isinstance(part, str) and not part.isascii():
                part.encode()  # JSON can spell half a character
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
            raise FieldError(
                f"{name}, {unit} {number}: the text is missing or broken, or the fields differ from the first"
                f" record's ({', '.join(self.fields)}). Mend the {unit}, or name the field with --text-field."
            ) from None
        return part


def _hellaswag(record: Record) -> str:
    label = str(record["label"])
    if not label.isdecimal():
        raise KeyError("label")
    return f"{record['ctx'].strip()} {record['endings'][int(label)].strip()}"


HELLASWAG = Recipe(("ctx", "endings", "label"), _hellaswag)


def _strings(*names: str, separator: str = "\n") -> Recipe:
    return Recipe(names, lambda record: separator.join(record[name] for name in names))


def _only_string(name: str) -> Recipe:
    """Make the recipe for a record's only string. It is a guess, so it must hold for every record."""

    def extract(record: Record) -> str:
        if [key for key, value in record.items() if isinstance(value, str)] != [name]:
            raise KeyError(name)
        return str(record[name])

    return Recipe((name,), extract)


def _list(name: str) -> Recipe:
    """Make the recipe for a list, which is token ids if it holds numbers, and else a conversation."""

    def extract(record: Record) -> Part | None:
        items = record[name]
        if not isinstance(items, list):
            raise TypeError(name)
        if not items:
            return None
        if isinstance(items[0], dict | str):
            return conversation_of(items, record)
        ids = np.array(items).astype(np.int64, casting="same_kind")
        if record.get("attention_mask") is not None:
            ids = ids[np.array(record["attention_mask"]) != 0]
        return ids.ravel()

    return Recipe((name, "attention_mask", *COMPANION_FIELDS), extract)


def choose_recipe(record: Record, fields: Sequence[str], name: str) -> Recipe:
    """Choose from the first record: the named fields, a known data set's layout, or the evident text field."""
    strings = [key for key, value in record.items() if isinstance(value, str)]
    lists = [key for key, value in record.items() if isinstance(value, list)]
    if len(fields) == 1 and fields[0] in lists:
        return _list(fields[0])
    if fields:
        if absent := [field for field in fields if field not in strings]:
            raise FieldError(f"{name} has no text field {absent[0]!r}. It has: {_names(strings + lists)}.")
        return _strings(*fields)
    if {"ctx", "endings", "label"} <= record.keys():
        return HELLASWAG
    for field in TEXT_FIELDS:
        if field in strings:
            return _strings(field)
    if {"question", "answer"} <= set(strings):  # GSM8K
        return _strings("question", "answer")
    if {"prompt", "canonical_solution"} <= set(strings):  # HumanEval
        return _strings("prompt", "canonical_solution", separator="")
    for field in LIST_FIELDS:
        if field in lists:
            return _list(field)
    if empty := [field for field in TEXT_FIELDS if field in record and record[field] is None]:
        return _strings(empty[0])  # which is refused, by its line
    # Beside a list or an object, a lone string is more likely an id.
    if len(strings) == 1 and not any(isinstance(value, list | dict) for value in record.values()):
        return _only_string(*strings)
    raise FieldError(
        f"Cannot tell which field of {name} is the text. Name it with --text-field;"
        f" the fields that hold strings or lists are: {_names(strings + lists)}."
    )


def _names(fields: Sequence[str]) -> str:
    return ", ".join(" ".join(field.split())[:40] for field in fields[:20]) or "none"


def too_long(where: str) -> BbpError:
    return BbpError(
        f"{where}: the record is over the limit of {LONGEST_RECORD:,} characters."
        " Split it into several records, or save its text as a plain file, which may be of any size."
    )
