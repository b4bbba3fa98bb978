"""`bbp figure`"""

import logging
from pathlib import Path

import click

from bbp.cli.options import db_option
from bbp.cli.selection import selection_options
from bbp.core.errors import BbpError
from bbp.core.interventions import Intervention
from bbp.report.figures import PLOTS

log = logging.getLogger(__name__)

EPILOG = "\b\nFigures:\n" + "\n".join(f"  {name:14} {plot.title}" for name, plot in PLOTS.items())


@click.command("figure", short_help="Draw a figure, or all of them.", epilog=EPILOG)
@click.argument("name", type=click.Choice([*PLOTS, "all"]), metavar="NAME|all")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="figures", help="The folder.")
@click.option("--format", "kind", type=click.Choice(["png", "pdf", "svg"]), default="png", help="The file type.")
@selection_options
@click.option("--run", "runs", multiple=True, metavar="NAME", help="Only this run. Repeatable.")
@click.option("--domain", "domains", multiple=True, metavar="NAME", help="Only this domain. Repeatable.")
@db_option
def command(
    db: Path,
    name: str,
    out: Path,
    kind: str,
    trajectory: str | None,
    metric: str | None,
    intervention: str,
    runs: tuple[str, ...],
    domains: tuple[str, ...],
) -> None:
    """Draw the figure NAME, or all that the data allows, and print the paths.

    Results that are missing or stale are computed first.
    """
    from bbp.core.profiles import Unsupported
    from bbp.jobs.figures import FigureMaker
    from bbp.jobs.statistics import Analyst
    from bbp.store import status
    from bbp.store.database import open_database

    names = list(PLOTS) if name == "all" else [name]
    skipped: dict[str, list[str]] = {}
    with open_database(db) as database:
        analyst = Analyst(database, trajectory, metric, Intervention.parse(intervention), None)
        maker = FigureMaker(analyst, metric, runs, domains)
        for figure in names:
            try:
                for path in maker.write(figure, out, kind):
                    click.echo(path)
            except Unsupported as reason:
                skipped.setdefault(str(reason), []).append(figure)
        warnings = status.warnings(database, trajectory)
    if sum(map(len, skipped.values())) == len(names):
        raise BbpError(f"Cannot draw {'any figure' if name == 'all' else name}. {next(iter(skipped))}.")
    for why, figures in maker.left_out.items():
        log.info(f"Left out of {', '.join(figures)}. {why}.")
    for why, figures in skipped.items():
        log.info(f"Skipped {', '.join(figures)}. {why}.")
    for warning in warnings:
        log.warning(warning)
