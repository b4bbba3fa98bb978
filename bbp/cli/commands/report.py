"""`bbp report`"""

from pathlib import Path
from typing import Any

import click

from bbp.cli.options import db_option
from bbp.cli.output import echo
from bbp.cli.selection import selection_options, take_selections
from bbp.core.errors import log_warnings


@click.command("report", short_help="Write the answers, figures and tables as one HTML file.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="report.html", help="The file.")
@selection_options
@db_option
def command(db: Path, out: Path, **options: Any) -> None:
    """Write one self-contained HTML file that answers each question in a sentence and a figure.

    Results that are missing or stale are computed first.
    """
    from bbp.analyses.figures.choosing import write_output
    from bbp.analyses.report import report
    from bbp.store.database import open_database, refuse_database

    refuse_database(out)  # before the work
    with open_database(db) as database:
        html, warnings = report(database, take_selections(options), db.name)
    write_output(out, html.encode(errors="replace"))
    echo(out)
    log_warnings(warnings)
