"""Printing for people, and JSON for programs."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from bbp.core.errors import printable


def echo(text: object = "", *, err: bool = False) -> None:
    """Print a line. Names from users' files may be in it, so control characters are shown and not obeyed."""
    click.echo(printable(str(text)), err=err)  # noqa: TID251


def json_list(records: Iterable[Mapping[str, Any]], **options: Any) -> Iterator[str]:
    """Write a JSON list in pieces, a record to a line, because millions would take gigabytes as one string.

    `options` are those of `json.dumps`.
    """
    encoder = json.JSONEncoder(**options)
    yield "["
    for index, record in enumerate(records):
        yield (",\n" if index else "\n") + encoder.encode(record)
    yield "\n]\n"
