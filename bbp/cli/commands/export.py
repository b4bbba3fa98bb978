"""`bbp export`"""

import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import click

from bbp.cli.options import db_option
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
    from bbp.store.database import open_database, snapshot
    from bbp.store.exchange.opening import refuse_database
    from bbp.store.views import view_columns, view_rows

    out = None if out == Path("-") else out
    if out:
        refuse_database(out)
    as_json = kind == "json" or (kind is None and out is not None and out.suffix.lower() == ".json")
    # Spooled, so that a slow reader does not keep a running evaluation from writing.
    with tempfile.TemporaryFile() as spool:
        with open_database(db, read_only=True) as database, snapshot(database):
            rows = view_rows(database, view)
            lines = _json_lines(rows) if as_json else _csv_lines(view_columns(database, view), rows)
            spool.writelines(line.encode() for line in lines)
            stale = sum(1 for _ in view_rows(database, view, stale=1)) if view == "results" else 0
            no_results = view == "results" and not any(view_rows(database, view))
        _deliver(spool, out)
    if stale:
        log.warning(f"{stale:,} of these rows are stale: measurements have changed since. Run bbp stats again.")
    if no_results:
        log.warning("There are no results yet. Run bbp stats first.")


def _deliver(spool: IO[bytes], out: Path | None) -> None:
    spool.seek(0)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("wb") as file:
            shutil.copyfileobj(spool, file)
    else:
        shutil.copyfileobj(spool, sys.stdout.buffer)
        sys.stdout.buffer.flush()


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
    """Quoted also for the separators of other locales, which the csv module would leave bare."""
    cell = protect(name)
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',;\t"\r\n') else cell
