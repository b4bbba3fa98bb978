"""`bbp diff`"""

import logging
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bbp.analyses.tables.formats import LAYOUTS, Table, render
from bbp.cli.options import db_option, json_option
from bbp.cli.output import echo
from bbp.cli.selection import (
    INTERVENTION_HELP,
    chosen_layout,
    domain_option,
    ends_option,
    metric_option,
    paper_options,
    print_json,
    text_width,
)
from bbp.core.errors import BbpError, log_warnings

if TYPE_CHECKING:
    from bbp.analyses.diff.difference import Difference

log = logging.getLogger(__name__)


@click.command("diff", short_help="Compare two recipes, runs or checkpoints, block by block.")
@click.argument("a")
@click.argument("b")
@click.option("--trajectory", metavar="NAME", help="Look for A and B only in this trajectory.")
@domain_option
@metric_option
@click.option("--intervention", metavar="NAME", help=f"{INTERVENTION_HELP}  [default: bypass]")
@ends_option
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="figures/diff.png",
    help="The figure's file: PNG, PDF or SVG.",
)
@paper_options
@json_option
@click.option("--format", "layout", type=click.Choice(LAYOUTS), default="text", help="How to print.")
@click.option("--draws", type=int, help="Bootstrap draws.  [default: 2000]")
@click.option("--seed", type=int, help="The bootstrap's seed.")
@db_option
def command(
    db: Path,
    a: str,
    b: str,
    trajectory: str | None,
    domains: tuple[str, ...],
    metric: str | None,
    intervention: str | None,
    ends: bool,
    out: Path,
    paper: bool,
    width: float | None,
    as_json: bool,
    layout: str,
    draws: int | None,
    seed: int | None,
) -> None:
    """Print how B's profile differs from A's, and draw both on one scale.

    The full form of A and B is TRAJECTORY/RUN@CHECKPOINT, and any part that is clear without it can be left out.
    Without a checkpoint, a run stands for its last. Without a run, a trajectory stands for all its runs, so that two
    recipes are compared against the differences between their seeds.
    """
    from bbp.analyses.diff.choosing import differences
    from bbp.analyses.diff.overlay import overlay
    from bbp.analyses.figures.choosing import paper_layout, write_output
    from bbp.analyses.runner import selections
    from bbp.core.estimates import Options
    from bbp.store import status
    from bbp.store.database import open_database

    [selection] = selections(
        trajectory, metric, () if intervention is None else intervention, (), ends, domains=domains
    )
    kind = out.suffix[1:].lower()
    if kind not in ("png", "pdf", "svg"):
        raise BbpError(f"--out must end in .png, .pdf or .svg, and {out} does not.")
    look = paper_layout(paper, width)
    layout = chosen_layout(layout, as_json)
    with open_database(db) as database:
        compared = differences(database, a, b, selection, Options(draws, seed))
        names = dict.fromkeys((compared[0].a.trajectory, compared[0].b.trajectory))
        warnings = [warning for name in names for warning in status.warnings(database, name)]
    if layout == "json":
        print_json(record for difference in compared for record in difference.records())
    else:
        echo("\n".join(render([_with_summary(difference, layout) for difference in compared], layout)))
    write_output(out, overlay(compared, selection.intervention, look).encode(kind))
    log.info(f"The figure is in {out}.")
    log_warnings(warnings)


def _with_summary(difference: "Difference", layout: str) -> Table:
    """Give the table with the sentences, which stand above it in the terminal, and elsewhere are its first note."""
    table = difference.table()
    summary = " ".join(difference.sentences())
    if layout == "text":
        return replace(table, title=f"{table.title}\n{textwrap.fill(summary, text_width())}")
    return replace(table, footnotes=[summary, *table.footnotes])
