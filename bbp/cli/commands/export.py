"""`bbp export`"""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import click

from bbp.cli.options import db_option
from bbp.core.errors import printable
from bbp.core.files import whole_file
from bbp.inputs.csv.cells import protect
from bbp.store import VIEWS

log = logging.getLogger(__name__)


@click.command("export", short_help="Write a view as CSV or JSON.")
@click.argument("view", type=click.Choice(VIEWS))
@click.option("--format", "kind", type=click.Choice(["csv", "json"]), help="[default: csv, or json for --out X.json]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: standard output]")
@db_option
def command(db: Path, view: str, kind: str | None, out: Path | None) -> None:
    """Write a view as CSV or JSON. `bbp import` reads the CSV of profiles and window_counts back.

    In CSV, a name that a spreadsheet would take for a formula, number or date gets a leading apostrophe.
    """
    from bbp.store.database import refuse_database

    out = None if out == Path("-") else out
    if out:
        refuse_database(out)
    as_json = kind == "json" or (kind is None and out is not None and out.suffix.lower() == ".json")
    with _rows_of(db, view) as (columns, rows):
        lines = _json_lines(rows) if as_json else _csv_lines(columns, rows)
        if not out and sys.stdout.isatty():  # a file or a pipe gets the names exactly
            lines = map(printable, lines)
        with whole_file(out) if out else nullcontext(sys.stdout.buffer) as file:
            file.writelines(line.encode() for line in lines)
            file.flush()


@contextmanager
def _rows_of(path: Path, view: str) -> Iterator[tuple[list[str], Iterable[dict[str, Any]]]]:
    """Give a view's columns and rows. Stored results may be stale or cover a part, so those are computed again."""
    from bbp.analyses.runner import current_results
    from bbp.store.database import open_database, private_copy, view_columns, view_rows

    with open_database(path, read_only=True) if view == "results" else private_copy(path) as db:
        if view == "results" and not any(view_rows(db, view)):
            log.warning("There are no results yet. Run bbp stats first.")
        yield view_columns(db, view), current_results(db) if view == "results" else view_rows(db, view)


def _json_lines(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    for index, row in enumerate(rows):
        yield (",\n" if index else "\n") + json.dumps(row, ensure_ascii=False)
    yield "\n]\n"


def _csv_lines(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield ",".join(columns) + "\n"
    for row in rows:  # repr gives the fewest digits that read back as the same float
        yield ",".join(["" if x is None else _text(x) if isinstance(x, str) else repr(x) for x in row.values()]) + "\n"


@lru_cache(4096)
def _text(name: str) -> str:
    """Write a name as a cell. It is quoted also for other locales' separators, which csv would leave bare."""
    cell = protect(name)
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',;\t"\r\n') else cell
