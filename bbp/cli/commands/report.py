"""`bbp report`"""

import logging
from pathlib import Path

import click

from bbp.cli.options import db_option
from bbp.cli.selection import selection_options
from bbp.core.interventions import Intervention

log = logging.getLogger(__name__)


@click.command("report", short_help="Write the findings, figures and tables as one HTML file.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="report.html", help="The file.")
@selection_options
@db_option
def command(db: Path, out: Path, trajectory: str | None, metric: str | None, intervention: str) -> None:
    """Write one self-contained HTML file: warnings, findings in words, figures, tables and provenance.

    Results that are missing or stale are computed first.
    """
    from bbp.jobs.figures import write_output
    from bbp.jobs.report import report
    from bbp.jobs.statistics import Analyst
    from bbp.store.database import open_database
    from bbp.store.exchange.opening import refuse_database

    refuse_database(out)  # before the work
    with open_database(db) as database:
        analyst = Analyst(database, trajectory, metric, Intervention.parse(intervention), None)
        html, warnings = report(analyst, db.name, trajectory, metric)
    write_output(out, html.encode(errors="replace"))
    click.echo(out)
    for warning in warnings:
        log.warning(warning)
