"""What the commands that analyse have in common."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.options import together
from bbp.cli.output import json_list
from bbp.core.errors import log_warnings
from bbp.core.interventions import describe_kinds
from bbp.core.metrics import RESPONSES

if TYPE_CHECKING:
    from bbp.analyses.runner import AnalysisRunner, Selection
    from bbp.core.estimates import Options

WIDEST = 120

metric_option = click.option("--metric", type=click.Choice(RESPONSES), help="The response.  [default: disagreement]")
domain_option = click.option("--domain", "domains", multiple=True, metavar="NAME", help="Only this text. Repeatable.")
ends_option = click.option("--ends", is_flag=True, help="Include the first and last blocks, from bbp eval --ends.")
INTERVENTION_HELP = f"One of: {describe_kinds()}."

selection_options = together(
    click.option("--trajectory", multiple=True, metavar="NAME", help="Only this trajectory. Repeatable."),
    domain_option,
    metric_option,
    click.option(
        "--intervention",
        "interventions",
        multiple=True,
        metavar="NAME",
        help=f"{INTERVENTION_HELP} Repeatable.  [default: bypass]",
    ),
    ends_option,
    click.option(
        "--exclude",
        multiple=True,
        metavar="PATTERN",
        help="Leave out checkpoints named so, as in 'step1*'. Repeatable.",
    ),
    click.option("--untrained", is_flag=True, help="Keep the first checkpoints that predict no better than chance."),
)
panel_options = together(
    click.option("--run", "runs", multiple=True, metavar="NAME", help="Only this run. Repeatable."),
    click.option("--typical", is_flag=True, help="Show the mean over runs and texts, in place of each one."),
)
paper_options = together(
    click.option("--paper", is_flag=True, help="Leave out the title and the footnotes, and fit a paper's column."),
    click.option("--width", type=float, metavar="INCHES", help="The figure's width.  [default with --paper: 3.25]"),
)


def take_selections(options: dict[str, Any]) -> list["Selection"]:
    """Remove the selection options from a command's, and return a selection for each intervention."""
    from bbp.analyses.runner import selections

    names = ("trajectory", "metric", "interventions", "exclude", "ends", "untrained", "domains")
    return selections(*map(options.pop, names))


@contextmanager
def analysing(
    db: Path, chosen: Sequence["Selection"], options: "Options | None" = None
) -> Iterator[list["AnalysisRunner"]]:
    """Open the database with a runner for each selection, and afterwards log what a reader must know of its data."""
    from bbp.analyses.runner import AnalysisRunner
    from bbp.store import status
    from bbp.store.database import open_database

    with open_database(db) as database:
        yield (runners := [AnalysisRunner(database, selection, options) for selection in chosen])
        log_warnings(warning for name in runners[0].readers for warning in status.warnings(database, name))


def listing(title: str, entries: Callable[[], Mapping[str, str]]) -> type[click.Command]:
    """Make a command class whose help ends with a list. That is made only for the help, since it imports numpy."""

    class Command(click.Command):
        def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            with formatter.section(title):
                formatter.write_dl(list(entries().items()))

    return Command


def chosen_layout(layout: str, as_json: bool) -> str:
    """Give the one way of printing that --format and --json ask for."""
    if as_json and layout not in ("text", "json"):
        raise click.UsageError(f"Give --json or --format {layout}, not both.")
    return "json" if as_json else layout


def text_width() -> int:
    return min(WIDEST, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDEST


def print_json(records: Iterable[Mapping[str, Any]]) -> None:
    sys.stdout.writelines(json_list(records, allow_nan=False))
