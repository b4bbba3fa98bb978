"""A task's items, from a user's file: a context with choices and a gold answer, or with a target."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
_CHOICE_COLUMN = re.compile(r"[a-j]|(choice|option|ending|answer)[_ ]?([a-z]|[0-9]+)")
# The ways in which a gold answer can name a choice.
_TEXT = "by its text"
_LETTER = "by its letter"
_FROM_0 = "by counting from 0"
_FROM_1 = "by counting from 1"


def read_task(source: DataSource, named: Sequence[str], count: int, seed: int) -> ItemTexts:
    """Check every item of a file, and draw `count` of them. `named` are the user's fields for the context, if any.

    An item's values are `pairs` of a context and a continuation, and with choices also `gold` and `characters`.
    """
    reader = _TaskReader([name.casefold() for name in named])
    rows, total = sample_of(reader.items(rows_of(source, [*named, *CONTEXTS])), count, seed, source.address)
    ways = [_FROM_0] if reader.fields[-1] == "gold" and _FROM_0 in reader.ways else reader.ways
    for row in rows if reader.choices else ():
        row.values["gold"] = [row.values["gold"][ways[0]]]
    if differing := [way for way in ways if frozenset((ways[0], way)) in reader.differences]:
        raise BbpError(
            f"In {source.address}, the field {reader.fields[-1]} could name the right choice {ways[0]} or"
            f" {differing[0]}. Give the answers as numbers that count from 0, in a field called gold."
        )
    kind = f"with choices, which {reader.fields[-1]} names {ways[0]}" if reader.choices else "with a target"
    fields = ", ".join(reader.fields) + (f"; not {', '.join(reader.unused)}" if reader.unused else "")
    return ItemTexts(source.address, "task", rows, f"{len(rows):,} of {total:,} items {kind} (fields {fields})")


class _TaskReader:
    """Takes the fields from the first record, and narrows down how the gold answers are meant."""

    def __init__(self, named: list[str]) -> None:
        self._context = named
        self.fields: list[str] = []  # the context's, the choices', and last the answer's
        self.choices: list[str] = []
        self.unused: list[str] = []
        self.ways = [_TEXT, _LETTER, _FROM_0, _FROM_1]  # those that fit every item so far
        self.differences: set[frozenset[str]] = set()  # pairs of ways that have named different choices

    def items(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if not self.fields:
                self._choose_fields(row)
            context = "\n".join(_string(row, x) for x in self._context)
            answer = _string(row, self.fields[-1])
            if not answer.strip():
                raise row.fault(f"{self.fields[-1]} is empty")
            if not self.choices and any(map(row.values.get, CHOICES)):
                raise row.fault("this item has choices, and the first has none. Give each kind of item its own file")
            choices, labels = self._choices(row) if self.choices else ([answer], [])
            pairs = [[context, x if x[0].isspace() or not context[-1:].strip() else f" {x}"] for x in choices]
            of_choices = (
                {"gold": self._gold(row, answer, choices, labels), "characters": list(map(len, choices))}
                if self.choices
                else {}
            )
            yield row._replace(values={"pairs": pairs, **of_choices})

    def _choose_fields(self, row: Row) -> None:
        has = f"The fields are: {', '.join(row.values)}"
        if not row.values.keys() & self._context:  # they may be meant for a text
            self._context = [name for name in CONTEXTS if name in row.values]
            if len(self._context) != 1:
                raise row.fault(f"cannot tell which field is the context. Name it with {option('text_field')}. {has}")
        columns = sorted(filter(_CHOICE_COLUMN.fullmatch, row.values), key=lambda name: (len(name), name))
        self.choices = [name for name in CHOICES if name in row.values][:1] or (columns if columns[1:] else [])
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

    def _choices(self, row: Row) -> tuple[list[str], list[str]]:
        """Give an item's choices, and their labels if it has some of its own, as ARC's do."""
        given: Any = [row.values.get(name) for name in self.choices]
        labels: Any = []
        while given[1:] and given[-1] in (None, ""):  # a table has as many columns as its longest item needs
            given.pop()
        if len(self.choices) == 1 and isinstance(given := _decoded(given[0]), dict):
            given, labels = (given["text"], given.get("label")) if "text" in given else ([*given.values()], [*given])
        is_list = isinstance(given, list) and all(type(x) in (str, int, float) and str(x).strip() for x in given)
        if not is_list or len(given) < 2:
            raise row.fault("the choices must be a list of two or more texts, none of them empty. In a table, use JSON")
        return list(map(str, given)), list(map(str, labels or ()))

    def _gold(self, row: Row, answer: str, choices: list[str], labels: list[str]) -> dict[str, int]:
        """Give the right choice under each way of reading the answer that still fits."""
        answer = answer.strip()
        places = dict[str, int]()
        if answer in (texts := [choice.strip() for choice in choices]):
            places[_TEXT] = texts.index(answer)
        if answer in labels:
            places[_LETTER] = labels.index(answer)
        elif letter := re.fullmatch(r"\(?([a-z])[).]?", answer.lower()):
            places[_LETTER] = ord(letter[1]) - ord("a")
        if number := re.fullmatch(r"([0-9]{1,9})(\.0)?", answer):
            places |= {_FROM_0: int(number[1])} | ({} if self.fields[-1] == "gold" else {_FROM_1: int(number[1]) - 1})
        if answer in labels:  # an item's own labels leave no doubt
            places = {_LETTER: places[_LETTER]}
        places = {way: places[way] for way in self.ways if 0 <= places.get(way, -1) < len(choices)}
        if not places:
            how = f" {' or '.join(self.ways)}, as the earlier items' answers do" if len(self.ways) < 4 else ""
            raise row.fault(f"the answer {answer[:40]!r} does not name one of the {len(choices)} choices{how}")
        self.ways = list(places)
        self.differences |= {frozenset((a, b)) for a in places for b in places if places[a] != places[b]}
        return places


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
