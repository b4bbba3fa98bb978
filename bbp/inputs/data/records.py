"""Finding the text, the conversation or the token ids in a record: a line of JSONL, or a row of a table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.inputs.data.contents import Conversation
from bbp.inputs.data.conversations import COMPANION_FIELDS, conversation_of

TEXT_FIELDS = ("text", "content", "document", "body")
LIST_FIELDS = ("input_ids", "messages", "conversations", "conversation")
_LAYOUT_FIELDS = (
    "ctx",
    "endings",
    "label",
    "question",
    "answer",
    "prompt",
    "canonical_solution",
    "completion",
    "attention_mask",
)
# A list or an object written out, by JSON, Python or numpy, or else bare numbers.
_SERIALIZED = re.compile(r"""\s*(\[\s*["'{\[].*\]|\{\s*["'].*\}|[\[(]?\s*-?[0-9][-0-9.,\s]*[\])]?)\s*""", re.DOTALL)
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
    is_list: bool = False  # the first field is then the list, and the others only go with it
    leaves_out_nulls: ClassVar[bool] = True  # the rows of a columnar file whose first field is null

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


def _only_string(name: str, file: str) -> Recipe:
    """Make the recipe for a record's only string. It is a guess, so it must hold for every record."""
    has_prose = False

    def extract(record: Record) -> str:
        nonlocal has_prose
        if [key for key, value in record.items() if isinstance(value, str)] != [name]:
            raise KeyError(name)
        if not has_prose and _SERIALIZED.fullmatch(record[name]):
            raise FieldError(
                f"The only string in {file}, {_names([name])}, holds lists, numbers or JSON. Save token ids and"
                " conversations as real lists, in JSONL or Parquet. If it is the text, name it with --text-field."
            )
        has_prose = has_prose or bool(record[name].strip().strip("[]{}"))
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

    return Recipe((name, "attention_mask", *COMPANION_FIELDS), extract, is_list=True)


class RecipeChooser:
    """Chooses the recipes for the files of one text. `fields` are those that the user has named."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields
        self.taken: dict[str, None] = {}  # the fields that were chosen
        self.marks_answers = False  # so that --answers-only would apply

    def choose(self, record: Record, name: str) -> Recipe:
        """Choose from a file's first record. A field's name matches in any case, unless another matches exactly."""
        usual = self.fields or (*TEXT_FIELDS, *LIST_FIELDS)
        absent = {x.casefold(): x for x in (*_LAYOUT_FIELDS, *COMPANION_FIELDS, *usual) if x not in record}
        renamed = {key: absent[key.casefold()] for key in record if key.casefold() in absent and key not in usual}
        spelled = {new: key for key, new in renamed.items()}

        def rename(record: Record) -> Record:
            return {renamed.get(key, key): value for key, value in record.items()}

        recipe = _choose_recipe(rename(record), self.fields, name)
        fields = tuple(spelled.get(field, field) for field in recipe.fields)
        labels = record.get("labels")  # a columnar file's example is empty
        has_labels = recipe.is_list and isinstance(labels, list) and (not labels or -100 in labels)
        self.marks_answers |= has_labels or recipe.fields[0] in LIST_FIELDS[1:] or "completion" in recipe.fields
        self.taken |= dict.fromkeys(fields[:1] if recipe.is_list else fields)
        return Recipe(fields, lambda record: recipe.extract(rename(record))) if renamed else recipe


def _choose_recipe(record: Record, fields: Sequence[str], name: str) -> Recipe:
    """Choose the named fields, a known data set's layout, or the evident text field."""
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
    if {"prompt", "completion"} <= set(strings):
        return _strings("prompt", "completion", separator="")
    if {"prompt", "completion"} <= set(lists):
        fields = ("prompt", "completion", *COMPANION_FIELDS)
        return Recipe(fields, lambda x: conversation_of(x["prompt"] + x["completion"], x), is_list=True)
    if empty := [field for field in TEXT_FIELDS if field in record and record[field] is None]:
        return _strings(empty[0])  # which is refused, by its line
    # Beside a list, an object or a text of another type, a lone string is more likely an id.
    others = [
        key for key, value in record.items() if isinstance(value, list | dict) or key in TEXT_FIELDS + LIST_FIELDS
    ]
    if len(strings) == 1 and set(others) <= set(strings):
        return _only_string(strings[0], name)
    if unreadable := [field for field in TEXT_FIELDS if field in record]:
        raise FieldError(
            f"The field {unreadable[0]} of {name} does not hold strings. Convert it, or name another with"
            f" --text-field; the fields that hold strings or lists are: {_names(strings + lists)}."
        )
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
