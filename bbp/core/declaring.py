"""How a setting is declared, how its value is read and checked, and how a message names it.

A setting is a field of a dataclass whose type is annotated with a `Setting`. The command line, study files and the
Python functions all hand their values to that dataclass, which is the only place where they are checked.
"""

import json
import math
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self, get_origin

from bbp.core.errors import BbpError
from bbp.core.sizes import parse_duration, parse_size

_is_in_python = ContextVar("is_in_python", default=False)


@contextmanager
def naming_arguments() -> Iterator[None]:
    """Make the messages of the body name Python's arguments, and not the command line's flags."""
    token = _is_in_python.set(True)
    try:
        yield
    finally:
        _is_in_python.reset(token)


def option(name: str, value: object = None, *, flag: str | None = None) -> str:
    """Name a setting for a message as the user would write it: `--bos none`, or in Python `bos="none"`."""
    if _is_in_python.get():
        return f"{name}={'' if value is None else json.dumps(value) if isinstance(value, str) else value}"
    flag = flag or f"--{name.replace('_', '-')}"
    return flag if value is None else f"{flag} {shlex.quote(str(value))}"


class SettingError(BbpError):
    """A setting has a wrong value. A study file words the error anew from `name` and `problem`."""

    def __init__(self, name: str, problem: str, flag: str | None = None) -> None:
        super().__init__(f"{option(name, flag=flag).removesuffix('=')} {problem}.")
        self.name = name
        self.problem = problem


@dataclass(frozen=True)
class ValueType:
    """A type of value: the Python types that may stand for it, and how to convert those."""

    words: str
    accepts: Any
    convert: Callable[[Any], Any]
    show: Callable[[Any], object] = str  # as on the command line


def _as_name(value: str | float) -> str:
    name = str(value)
    if not name or name != name.strip() or not name.isprintable():
        raise BbpError("a name must be printable, not empty, and without spaces at its ends")
    return name


def _as_finite(value: float) -> float:
    if not math.isfinite(value):
        raise BbpError("it must be a finite number")
    return float(value)


def _as_typed_size(size: int) -> str:
    return f"{size / 1e6:.10g}MB" if size >= 1e6 else f"{size / 1e3:.10g}kB"


WHOLE = ValueType("a whole number", Integral, int, "{:,}".format)
NUMBER = ValueType("a number", Real, _as_finite)
FLAG = ValueType("true or false", bool, bool)
STRING = ValueType("a string", str, str)
NAME = ValueType("a name", str | Real, _as_name)
PATH = ValueType("a path or a name", str | os.PathLike, os.fspath)
DURATION = ValueType("a duration, such as 30m", str | Real, parse_duration)
SIZE = ValueType("a size, such as 2GB", str | Real, parse_size, _as_typed_size)


@dataclass(frozen=True)
class Setting:
    """One setting's type, limits and help. Its name and its default are those of the field that it annotates.

    `several` makes it a list, which on the command line is a repeated option or one with commas. `commands` are those
    that have it as an option, if not all that take its group. `shapes` are the kinds of windows (text, task, answers,
    replies) that it bears on. It is stored with those, a later run takes it from there, and a run that has none
    refuses it.
    """

    type: ValueType
    help: str = ""
    metavar: str | None = None
    several: Literal["repeated", "commas"] | None = None
    choices: Collection[str] = ()
    least: int | None = None
    most: int | None = None
    commands: tuple[str, ...] | None = None
    shapes: tuple[str, ...] = ()
    other_flags: tuple[str, ...] = ()  # as another tool spells it

    def flag(self, name: str) -> str:
        """Give its option on the command line. One that is repeated is singular, as in --text."""
        return "--" + (name.removesuffix("s") if self.several == "repeated" else name).replace("_", "-")

    def read(self, name: str, given: Any) -> Any:
        """Check a value and convert it. One value may stand for a list."""
        if not self.several:
            return self._read_one(name, given)
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        return tuple(self._read_one(name, value) for value in (given if is_list else [given]))

    def _read_one(self, name: str, given: Any) -> Any:
        given = given.item() if type(given).__module__ == "numpy" and not given.shape else given
        if not isinstance(given, self.type.accepts) or isinstance(given, bool) != (self.type is FLAG):
            raise SettingError(name, f"takes {self.type.words}, not {type(given).__name__}", self.flag(name))
        try:
            value = self.type.convert(given)
        except BbpError as error:
            raise SettingError(name, f"is wrong: {str(error).rstrip('.')}", self.flag(name)) from None
        if self.choices and value not in self.choices:
            raise SettingError(name, f"must be one of {', '.join(self.choices)}", self.flag(name))
        if self.most is not None and not self.least <= value <= self.most:
            raise SettingError(name, f"must be from {self.type.show(self.least)} to {self.type.show(self.most)}")
        if self.least is not None and value < self.least:
            raise SettingError(name, f"must be at least {self.least}")
        return value

    def as_typed(self, name: str, value: Any) -> str:
        """Write a value as the user would give it."""
        flag = self.flag(name)
        if _is_in_python.get():
            return f"{name}={value!r}"
        if not value:
            return f"no {flag}"
        if value is True:
            return flag
        if self.several == "repeated":
            return " ".join(option(name, x, flag=flag) for x in value)
        if self.several == "commas":
            return option(name, ",".join(map(str, value)))
        return option(name, value if self.type is WHOLE else self.type.show(value))


def declared(settings: type) -> dict[str, Setting]:
    """Give the declaration of each setting of a dataclass, by its name."""
    annotations: dict[str, Any] = {field.name: field.type for field in fields(settings)}
    return {name: x.__metadata__[0] for name, x in annotations.items() if get_origin(x) is Annotated}


def given_for(settings: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the values that are settings of this dataclass. None stands for one that was not given."""
    return {name: values[name] for name in declared(settings) if values.get(name) is not None}


class SettingGroup:
    """The base of a dataclass of settings. It checks and converts their values as it is made."""

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """Make the settings from those of the values that are theirs."""
        return cls(**given_for(cls, values))

    def __post_init__(self) -> None:
        for name, setting in declared(type(self)).items():
            if vars(self)[name] is not None:
                vars(self)[name] = setting.read(name, vars(self)[name])
