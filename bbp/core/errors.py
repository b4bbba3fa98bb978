"""The errors and notices that users are meant to see."""

import logging
import re
from collections.abc import Iterable
from functools import cache


class BbpError(Exception):
    """A refusal. Its message is one line with the cause and the cure."""


class CheckpointError(BbpError):
    """One checkpoint cannot be measured. A sweep records that and goes on to the next."""


class ForwardError(BbpError):
    """The model's own forward pass fails."""


class WeightsChanged(BbpError):
    """A checkpoint's files no longer hold what was measured."""


def first_line(error: BaseException) -> str:
    """Shorten another library's error, to quote it in one of bbp's."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(" .:") if lines else type(error).__name__


def printable(text: str) -> str:
    """Spell out what a terminal would take as a command, and bytes that are not UTF-8. Lines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


@cache
def log_once(level: int, message: str) -> None:
    """Log a message only the first time in this process, where every checkpoint would repeat it."""
    logging.getLogger("bbp").log(level, message)


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("bbp").warning(warning)
