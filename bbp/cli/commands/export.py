"""`bbp export`"""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.options import db_option
from bbp.core.errors import printable
from bbp.core.files import whole_file
from bbp.inputs.csv.cells import protect
from bbp.store import VIEWS

if TYPE_CHECKING:
    from bbp.store.database import Database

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
    from bbp.store.database import private_copy, refuse_database, view_columns, view_rows

    out = None if out == Path("-") else out
    if out:
        refuse_database(out)
    as_json = kind == "json" or (kind is None and out is not None and out.suffix.lower() == ".json")
    with private_copy(db, view) as database:
        if view == "results":
            _warn_of_stale_results(database)
        rows = view_rows(database, view)
        lines = _json_lines(rows) if as_json else _csv_lines(view_columns(database, view), rows)
        if not out and sys.stdout.isatty():  # a file or a pipe gets the names exactly
            lines = map(printable, lines)
        with whole_file(out) if out else nullcontext(sys.stdout.buffer) as file:
            file.writelines(line.encode() for line in lines)
            file.flush()


def _warn_of_stale_results(database: "Database") -> None:
    from bbp.analyses.questions import VERSIONS
    from bbp.store.database import snapshot, view_rows
    from bbp.store.results import mark_outdated

    with snapshot(database):  # only the copy is marked, so the file's write lock must not be asked for
        mark_outdated(database, VERSIONS)
    if stale := sum(1 for _ in view_rows(database, "results", stale=1)):
        log.warning(
            f"{stale:,} of these rows are stale: the measurements or bbp's analyses have changed since they were"
            " computed. Run bbp stats again."
        )
    if not any(view_rows(database, "results")):
        log.warning("There are no results yet. Run bbp stats first.")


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
