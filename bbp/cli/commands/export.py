"""`bbp export`"""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import click

from bbp.cli.options import db_option
from bbp.cli.output import json_list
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
    from bbp.analyses.runner import current_results
    from bbp.store.database import open_database, refuse_database, view_columns, view_rows

    out = None if out == Path("-") else out
    if out:
        refuse_database(out)
    as_json = kind == "json" or (kind is None and out is not None and out.suffix.lower() == ".json")
    with open_database(db, read_only=True, copy=view != "results") as database:
        if view == "results" and not any(view_rows(database, view)):
            log.warning("There are no results yet. Run bbp stats first.")
        # Stored results may be stale or cover a part, so those are computed again.
        rows = current_results(database) if view == "results" else view_rows(database, view)
        lines = json_list(rows, ensure_ascii=False) if as_json else _csv_lines(view_columns(database, view), rows)
        if not out and sys.stdout.isatty():  # a file or a pipe gets the names exactly
            lines = map(printable, lines)
        with whole_file(out) if out else nullcontext(sys.stdout.buffer) as file:
            file.writelines(line.encode() for line in lines)
            file.flush()


def _csv_lines(columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield ",".join(columns) + "\n"
    for row in rows:  # repr gives the fewest digits that read back as the same float
        yield ",".join(["" if x is None else _text(x) if isinstance(x, str) else repr(x) for x in row.values()]) + "\n"


@lru_cache(4096)
def _text(name: str) -> str:
    """Write a name as a cell. It is quoted also for other locales' separators, which csv would leave bare."""
    cell = protect(name)
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',;\t"\r\n') else cell
