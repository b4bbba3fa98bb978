"""Finding the text, the conversation or the token ids in a record."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bbp.core.declaring import option
from bbp.inputs.data.contents import Conversation
from bbp.inputs.data.conversations import BESIDE_TURNS, BadConversation, conversation_of
from bbp.inputs.data.records import FieldError, Record, RecordFile, Row

TEXT_FIELDS = ("text", "content", "document", "body")
LIST_FIELDS = ("input_ids", "messages", "conversations", "conversation")
_BESIDE_LISTS = ("attention_mask", *BESIDE_TURNS)
# A list or an object written out, by JSON, Python or numpy, or else bare numbers.
_SERIALIZED = re.compile(r"""\s*(\[\s*["'{\[].*\]|\{\s*["'].*\}|[\[(]?\s*-?[0-9][-0-9.,\s]*[\])]?)\s*""", re.DOTALL)
# A list of token ids or of messages that was saved as a string, which is what a CSV file makes of it.
_SAVED_IDS = r"(?=.{60}|.*[0-9]{3})[\s[]*(-?[0-9]+[,\s]+){4}[^a-zA-Z]*(dtype.*)?\Z"
_SAVED_MESSAGES = r"""\s*\{[^{}]{0,200}?["'](role|content|from)["']\s*:"""
_SAVED_LIST = re.compile(rf"\s*(\w+\()?\[({_SAVED_IDS}|{_SAVED_MESSAGES})", re.DOTALL)

Part = str | Conversation | NDArray[np.int64]


class Recipe(NamedTuple):
    """How to get the text, the conversation or the token ids out of a record."""

    fields: dict[str, type]  # those that it needs, with their types
    extract: Callable[[Record], Part | None]  # None for an empty list
    companions: tuple[str, ...] = ()  # fields that it uses where a record has them


def require_no_saved_list(row: Row, fields: Iterable[str]) -> None:
    for field in fields:
        if isinstance(value := row.values.get(field), str) and _SAVED_LIST.match(value):
            raise row.fault(
                f"{field} holds a list of token ids or messages that was saved as a string, and would be scored as"
                " text. Save it as a real list, in JSONL or Parquet"
            )


def _strings(*names: str, separator: str = "\n") -> Recipe:
    return Recipe(dict.fromkeys(names, str), lambda record: separator.join(record[name] for name in names))


def _list(name: str) -> Recipe:
    """Make the recipe for a list, which is token ids if it holds numbers, and else a conversation."""

    def extract(record: Record) -> Part | None:
        if not isinstance(items := record[name], list):
            raise TypeError(name)
        if not items:
            return None
        if isinstance(items[0], dict | str):
            return conversation_of(items, record)
        ids = np.array(items).astype(np.int64, casting="same_kind")
        if record.get("attention_mask") is not None:
            ids = ids[np.array(record["attention_mask"]) != 0]
        return ids.ravel()

    return Recipe({name: list}, extract, _BESIDE_LISTS)


def _only_string(name: str, file: str) -> Recipe:
    """Make the recipe for a record's only string. It is a guess, so it must hold for every record."""
    has_prose = False

    def extract(record: Record) -> str:
        nonlocal has_prose
        if [key for key, value in record.items() if isinstance(value, str)] != [name]:
            raise KeyError(name)
        if not has_prose and _SERIALIZED.fullmatch(record[name]):
            raise FieldError(
                f"The only string in {file}, {_listed([name])}, holds lists, numbers or JSON. Save token ids and"
                " conversations as real lists, in JSONL or Parquet. If it is the text, name it with"
                f" {option('text_field')}."
            )
        has_prose = has_prose or bool(record[name].strip().strip("[]{}"))
        return str(record[name])

    return Recipe({name: str}, extract)


def _hellaswag(record: Record) -> str:
    if not (label := str(record["label"])).isdecimal():
        raise KeyError("label")
    return f"{record['ctx'].strip()} {record['endings'][int(label)].strip()}"


def _completed_conversation(record: Record) -> Conversation:
    return conversation_of(record["prompt"] + record["completion"], record)


HELLASWAG = Recipe({"ctx": object, "endings": list, "label": object}, _hellaswag)
# A file is read by the first of these whose fields it has.
_USUAL_RECIPES = (
    HELLASWAG,
    *map(_strings, TEXT_FIELDS),
    _strings("question", "answer"),  # GSM8K
    _strings("prompt", "canonical_solution", separator=""),  # HumanEval
    *map(_list, LIST_FIELDS),
    _strings("prompt", "completion", separator=""),
    Recipe({"prompt": list, "completion": list}, _completed_conversation, _BESIDE_LISTS),
)


class Extractor:
    """Chooses the recipe for a file, and follows it for each record. `named` are the user's fields, if any.

    A field's name matches in any case, unless another matches exactly. `fields` are those that hold the text, and
    `columns` all that are used, both as the file spells them.
    """

    def __init__(self, file: RecordFile, name: str, named: Sequence[str]) -> None:
        usual = [field for recipe in _USUAL_RECIPES for field in recipe.fields]
        absent = {x.casefold(): x for x in (*usual, *_BESIDE_LISTS, *named) if x not in file.kinds}
        self._renamed = {
            key: absent[key.casefold()] for key in file.kinds if key.casefold() in absent and key not in named
        }
        kinds = self._with_usual_names(file.kinds)
        if file.form == "table" and (named or kinds.keys() & TEXT_FIELDS or kinds.keys() >= {"question", "answer"}):
            kinds = dict.fromkeys(kinds, str)  # even a column of numbers is then text
        self.recipe = _named_recipe(kinds, named, name) if named else _evident_recipe(kinds, name)
        spelled = {self._renamed.get(key, key): key for key in file.kinds}
        self.fields = [spelled[x] for x in self.recipe.fields]
        self.columns = [spelled[x] for x in (*self.recipe.fields, *self.recipe.companions) if x in spelled]
        self._has_text = False
        has_labels = bool(self.recipe.companions) and kinds.get("labels") is list
        self.marks_answers = has_labels or bool(self.recipe.fields.keys() & {*LIST_FIELDS[1:], "completion"})

    def _with_usual_names(self, record: Record) -> Record:
        return {self._renamed.get(key, key): value for key, value in record.items()} if self._renamed else record

    def parts(self, rows: Iterable[Row]) -> Iterator[Part]:
        for row in rows:
            if not self._has_text:  # a later record that looks like a list is one of many texts
                require_no_saved_list(row, self.fields)
                self._has_text = any(len(str(row.values.get(x) or "")) > 40 for x in self.fields)
            try:
                part = self.recipe.extract(self._with_usual_names(row.values))
                if isinstance(part, str) and not part.isascii():
                    part.encode()  # JSON can spell half a character
            except BadConversation as fault:
                raise row.fault(str(fault)) from None
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
                raise FieldError(
                    f"{row.where}: the text is missing or broken, or the fields differ from the first record's"
                    f" ({_listed(self.fields)}). Mend the record, or name the field with {option('text_field')}."
                ) from None
            if part is not None:
                yield part


def _named_recipe(kinds: dict[str, type], named: Sequence[str], name: str) -> Recipe:
    if len(named) == 1 and kinds.get(named[0]) is list:
        return _list(named[0])
    if absent := [field for field in named if kinds.get(field) is not str]:
        raise FieldError(f"{name} has no text field {absent[0]!r}. It has: {_candidates(kinds)}.")
    return _strings(*named)


def _evident_recipe(kinds: dict[str, type], name: str) -> Recipe:
    for recipe in _USUAL_RECIPES:
        if all(field in kinds and issubclass(kinds[field], kind) for field, kind in recipe.fields.items()):
            return recipe
    cure = f"with {option('text_field')}; the fields that hold strings or lists are: {_candidates(kinds)}."
    if unreadable := [field for field in TEXT_FIELDS if field in kinds]:
        raise FieldError(
            f"The field {unreadable[0]} of {name} does not hold strings, or is null in the first record."
            f" Mend it, or name another {cure}"
        )
    # Beside a list, an object or a text of another type, a lone string is more likely an id.
    candidates = [field for field, kind in kinds.items() if kind in (str, list, dict) or field in LIST_FIELDS]
    if [kinds[field] for field in candidates] != [str]:
        raise FieldError(f"Cannot tell which field of {name} is the text. Name it {cure}")
    return _only_string(candidates[0], name)


def _candidates(kinds: dict[str, type]) -> str:
    return _listed([field for field, kind in kinds.items() if kind in (str, list)])


def _listed(fields: Sequence[str]) -> str:
    return ", ".join(" ".join(field.split())[:40] for field in fields[:20]) or "none"
