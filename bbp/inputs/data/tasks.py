"""A task's items, from a user's file: a context with choices and a gold answer, or with a target."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.inputs.data.forms import rows_of
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.records import Row

CONTEXTS = ("context", "query", "question", "prompt", "ctx", "input", "passage", "article", "premise")
CHOICES = ("choices", "options", "endings")
GOLDS = ("gold", "label", "answer", "answerkey", "answer_key", "answer_index", "target")
TARGETS = ("target", "answer", "completion", "continuation")
_CHOICE_COLUMN = re.compile(r"((?:choice|option|ending|answer)[_ ]?)([a-z]|[0-9]+)|()([a-z])")
# Fields that bbp does not read by itself, and that hold choices or a part of the context in one data set or another.
_OTHER_CHOICES = re.compile(
    r".*(distractor|incorrect|wrong|choice|options|candidates|target_scores).*|op[a-e]|sol[12]|\(.\)"
)
_PART = re.compile(
    r"(instructions?|system|hypothesis|sentence|story|text|stem|ctx|context|question|passage|prompt|suffix|hint|image"
    r"|audio|code|table)([_ ]?\w)?"
)
# Fields that are known to be about an item, and no part of it.
_ABOUT = re.compile(
    r"(.*[_ ])?(id|subject|category|topic|split|type|domain|level|name|tag|meta|note|comment|url|licen[cs]e|concept"
    r"|explanation|rationale|reason|solution|cot)(s|ing|data)?([_ ].*)?"
)
_PROSE = re.compile(r"(\S+\s+){3}\S|[^\x00-\u2fff]{6}")  # four words, or a phrase in a script without spaces
# The ways in which a gold answer can name a choice.
_TEXT = "by its text"
_LETTER = "by its letter"
_FROM_0 = "by counting from 0"
_FROM_1 = "by counting from 1"


def read_task(source: DataSource, named: Sequence[str], count: int, seed: int, as_chat: bool = False) -> ItemTexts:
    """Check every item of a file, and draw `count` of them. `named` are the user's fields for the context, if any.

    An item's values are `pairs` of a context and a continuation, and with choices also `gold`, `characters` and perhaps
    `is_normalized`. With `as_chat`, a context has `messages`, and says whether the template `prompts` for an answer.
    """
    reader = _TaskReader([name.casefold() for name in named], as_chat)
    rows, total = sample_of(reader.items(rows_of(source, [*named, *CONTEXTS])), count, seed, source.address)
    ways = reader.ways
    for row in rows if reader.choices else ():
        row.values["gold"] = [row.values["gold"][ways[0]]]
    if differing := [way for way in ways if frozenset((ways[0], way)) in reader.differences]:
        raise BbpError(
            f"In {source.address}, the field {reader.fields[-1]} could name the right choice {ways[0]} or"
            f" {differing[0]}. Save the items as JSONL, with the choices as strings, and in gold a number that counts"
            " from 0."
        )
    is_column_pair = reader.choices == ["a", "b"] or (reader.choices[:1] == ["a"] and reader.fields[-1] == "target")
    if is_column_pair and _LETTER not in ways:
        raise BbpError(
            f"In {source.address}, the fields {', '.join(reader.choices)} may be choices, or only values in the"
            " question. Give the answers as letters, or else rename those fields."
        )
    kind = f"with choices, which {reader.fields[-1]} names {ways[0]}" if reader.choices else "with a target"
    fields = ", ".join(reader.fields) + (f"; not {', '.join(reader.unused)}" if reader.unused else "")
    return ItemTexts(source.address, "task", rows, f"{len(rows):,} of {total:,} items {kind} (fields {fields})")


class _TaskReader:
    """Takes the fields from the first record, and narrows down how the gold answers are meant."""

    def __init__(self, named: list[str], as_chat: bool) -> None:
        self._context = named
        self._is_context_named = False
        self._as_chat = as_chat
        self.fields: list[str] = []  # the context's, the choices', and last the answer's
        self.choices: list[str] = []
        self.unused: list[str] = []
        self.ways = [_TEXT, _LETTER, _FROM_0, _FROM_1]  # those that fit every item so far
        self.differences: set[frozenset[str]] = set()  # pairs of ways that have named different choices

    def items(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if not self.fields:
                self._choose_fields(row)
            columns = self.choices if len(self.choices) < 2 else _choice_columns(row)  # a later item may have more
            self._require_nothing_left_out(row, columns)
            context: Any = "\n".join("" if self._is_left_blank(row, x) else _string(row, x) for x in self._context)
            answer = _string(row, self.fields[-1])
            if not answer.strip():
                raise row.fault(f"{self.fields[-1]} is empty")
            given, labels = self._choices(row, columns) if self.choices else ([answer], [])
            choices = list(map(str, given))
            gap = "" if self._as_chat or not context[-1:].strip() else " "
            if self._as_chat:
                context = {"messages": [{"role": "user", "content": context}], "prompts": True}
            values: dict[str, Any] = {"pairs": [[context, x if x[0].isspace() else gap + x] for x in choices]}
            if self.choices:
                values |= {"gold": self._gold(row, given, labels), "characters": list(map(len, choices))}
            yield row._replace(values=values)

    def _is_left_blank(self, row: Row, field: str) -> bool:
        """Say whether one of several fields of the context is null, as Alpaca's input often is."""
        return len(self._context) > 1 and row.values.get(field, "") is None

    def _choose_fields(self, row: Row) -> None:
        has = f"The fields are: {', '.join(row.values)}"
        self._is_context_named = bool(row.values.keys() & self._context)  # else they are meant for a text
        if not self._is_context_named:
            self._context = [name for name in CONTEXTS if name in row.values]
            if len(self._context) != 1:
                raise row.fault(f"cannot tell which field is the context. Name it with {option('text_field')}. {has}")
        self.choices = [name for name in CHOICES if name in row.values][:1] or _choice_columns(row)
        wanted = GOLDS if self.choices else TARGETS
        if not (answers := [name for name in wanted if name in row.values]):
            what = "the right choice" if self.choices else "choices, or a target"
            raise row.fault(f"no field holds {what}. Call it {'gold' if self.choices else 'choices or target'}. {has}")
        self.fields = [*self._context, *self.choices, answers[0]]
        self.unused = [name for name in row.values if name not in self.fields]
        may_be_choices = self.unused[1:] or any(isinstance(_decoded(row.values[x]), list | dict) for x in self.unused)
        if not self.choices and answers[0] == "answer" and may_be_choices and len(_string(row, "answer").strip()) == 1:
            raise row.fault(
                "the answer may name a choice, but no field holds choices. Call that field choices, or if the answer"
                f" itself is to be scored, call it target. {has}"
            )

    def _require_nothing_left_out(self, row: Row, columns: list[str]) -> None:
        """Refuse an item with an unused field that looks like a choice, a second target, or a part of the context."""
        for name, value in row.values.items():
            if name in self.fields or name in columns or value in (None, "", []) or (self.choices and name in GOLDS):
                continue
            is_column = _CHOICE_COLUMN.fullmatch(name) and (name[1:] or name in "ab" or len(self.choices) > 1)
            is_target = name in TARGETS and self.fields[-1] != "target" and value != row.values.get(self.fields[-1])
            is_choices = name in CHOICES or (_OTHER_CHOICES.fullmatch(name) and not _ABOUT.fullmatch(name))
            if is_choices or is_column or is_target:
                raise row.fault(
                    f"{name} looks like a choice or an answer, but does not fit with {', '.join(self.fields)}."
                    " Give all the choices as one list called choices, and each kind of item its own file"
                )
            is_prose = not _ABOUT.fullmatch(name) and (
                isinstance(value, list | dict) or _PROSE.search(str(value)[:400])
            )
            if not self._is_context_named and (is_prose or name in CONTEXTS or _PART.fullmatch(name)):
                raise row.fault(
                    f"{name} may be a part of the item. Name all the fields of the context, in order, with"
                    f" {option('text_field')}, even if that is only {self._context[0]}"
                )

    def _choices(self, row: Row, columns: list[str]) -> tuple[list[Any], list[str]]:
        """Give an item's choices, and their labels if it has some of its own, as ARC's do."""
        given: Any = [row.values.get(name) for name in columns]
        labels: Any = []
        while given[1:] and given[-1] in (None, ""):  # a table has as many columns as its longest item needs
            given.pop()
        if len(self.choices) == 1 and isinstance(given := _decoded(given[0]), dict):
            given, labels = (given["text"], given.get("label")) if "text" in given else ([*given.values()], [*given])
            is_paired = isinstance(given, list) and isinstance(labels, list) and len(labels) == len(given)
            if labels and (not is_paired or set(map(repr, given)) <= {"0", "1", "0.0", "1.0"}):  # those are scores
                raise row.fault(f"{columns[0]} must have one label for each choice's text. Give a plain list of texts")
        is_list = isinstance(given, list) and all(type(x) in (str, int, float) and str(x).strip() for x in given)
        if not is_list or len(given) < 2:
            raise row.fault("the choices must be a list of two or more texts, none of them empty. In a table, use JSON")
        return given, list(map(str, labels or ()))

    def _gold(self, row: Row, choices: list[Any], labels: list[str]) -> dict[str, int]:
        """Give the right choice under each way of reading the answer that still fits."""
        field = self.fields[-1]
        places = _places(row, field, choices, labels)
        if not (places := {way: places[way] for way in self.ways if way in places}):
            how = f" {' or '.join(self.ways)}, as the earlier items' answers do" if len(self.ways) < 4 else ""
            answer = _string(row, field).strip()[:40]
            raise row.fault(f"the answer {answer!r} does not name one of the {len(choices)} choices{how}")
        for other in (x for x in GOLDS if field != "gold" and type(row.values.get(x)) in (str, int)):
            if (others := set(_places(row, other, choices, labels).values())) and others.isdisjoint(places.values()):
                raise row.fault(f"{field} and {other} name different choices. Call the right one gold")
        self.ways = list(places)
        self.differences |= {frozenset((a, b)) for a in places for b in places if places[a] != places[b]}
        return places


def _places(row: Row, field: str, choices: list[Any], labels: list[str]) -> dict[str, int]:
    """Give the choice that a field names under each way of reading it."""
    answer = _string(row, field).strip()
    if answer in labels:  # an item's own labels leave no doubt
        return {_LETTER: labels.index(answer)}
    places = dict[str, int]()
    # In gold, a number cannot be the text of a choice that is a string.
    is_index = field == "gold" and type(row.values[field]) is int and all(type(x) is str for x in choices)
    if answer in (texts := [str(choice).strip() for choice in choices]) and not is_index:
        places[_TEXT] = texts.index(answer)
    if letter := re.fullmatch(r"\(?([a-z])[).]?", answer.lower()):
        places[_LETTER] = ord(letter[1]) - ord("a")
    if number := re.fullmatch(r"([0-9]{1,9})(\.0)?", answer):
        places |= {_FROM_0: int(number[1])} | ({} if field == "gold" else {_FROM_1: int(number[1]) - 1})
    return {way: place for way, place in places.items() if 0 <= place < len(choices)}


def _choice_columns(row: Row) -> list[str]:
    """Give the fields of one series without a gap, such as A, B, C or option1, option2, if there are two or more."""
    for match in filter(None, map(_CHOICE_COLUMN.fullmatch, row.values)):
        prefix = match[1] or ""
        if (first := match[2] or match[4]) == "a" or first == ("0" if f"{prefix}0" in row.values else "1"):
            endings = ascii_lowercase if first == "a" else range(int(first), len(row.values) + 1)
            if (series := list(takewhile(row.values.__contains__, (f"{prefix}{x}" for x in endings))))[1:]:
                return series
    return []


def _string(row: Row, field: str) -> str:
    if type(value := row.values.get(field)) not in (str, int, float, bool):
        raise row.fault(f"{field} is missing, or is not a text or a number")
    return str(value)


def _decoded(value: Any) -> Any:
    """Decode a list that a table holds as JSON or as Python. NumPy's has no commas, and would be read as one text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            return None if re.search(r"""["']\s+["']""", value) else ast.literal_eval(value.strip())
    return value
