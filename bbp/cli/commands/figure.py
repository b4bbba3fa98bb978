"""`bbp figure`"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.options import db_option
from bbp.cli.output import echo
from bbp.cli.selection import analysing, listing, panel_options, paper_options, selection_options, take_selections
from bbp.core.errors import BbpError

if TYPE_CHECKING:
    from bbp.analyses.figures.choosing import FigureMaker

log = logging.getLogger(__name__)


def _titles() -> dict[str, str]:
    from bbp.analyses.questions import PLOTS

    return {name: plot.title for name, plot in PLOTS.items()}


@click.command("figure", cls=listing("Figures", _titles), short_help="Draw a figure, or all of them.")
@click.argument("name", metavar="NAME|all")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="figures", help="The folder.")
@click.option("--format", "kind", type=click.Choice(["png", "pdf", "svg"]), default="png", help="The file type.")
@selection_options
@panel_options
@paper_options
@db_option
def command(
    db: Path,
    name: str,
    out: Path,
    kind: str,
    runs: tuple[str, ...],
    typical: bool,
    paper: bool,
    width: float | None,
    **options: Any,
) -> None:
    """Draw the figure NAME, or all that the data allows, and print the paths.

    Results that are missing or stale are computed first.
    """
    from bbp.analyses.figures.choosing import FigureMaker, paper_layout

    layout = paper_layout(paper, width)
    refusals = []
    with analysing(db, take_selections(options)) as runners:
        for runner in runners:
            maker = FigureMaker(runner, runs, runner.selection.domains, layout=layout, is_typical=typical)
            if name != "all":
                maker.require_options_apply(name)
            if reason := _draw(maker, list(_titles()) if name == "all" else [name], out, kind):
                refusals.append(reason)
        if refusals:
            raise BbpError(f"Cannot draw {'any figure' if name == 'all' else name}. {'. '.join(refusals)}.")


def _draw(maker: "FigureMaker", names: Sequence[str], out: Path, kind: str) -> str | None:
    """Draw the named figures. If none of them can be drawn, return the reason."""
    from bbp.core.profiles import Unsupported

    skipped = []
    for name in names:
        try:
            for path in maker.write(name, out, kind):
                echo(path)
        except Unsupported as reason:
            skipped.append(str(reason))
    if len(skipped) == len(names):
        return skipped[0]
    if skipped:
        log.info(f"{len(skipped)} other figures need other measurements. bbp figure NAME says which.")
    return None
