"""The options with which stats, figure and report choose what to analyse."""

import click

from bbp.cli.options import together
from bbp.core.interventions import describe_kinds
from bbp.core.metrics import RESPONSES

selection_options = together(
    click.option("--trajectory", metavar="NAME", help="Only this trajectory."),
    click.option("--metric", type=click.Choice(RESPONSES), help="The response.  [default: disagreement]"),
    click.option(
        "--intervention",
        default="bypass",
        metavar="NAME",
        help=f"One of: {describe_kinds()}. Add +ends for the first and last blocks.",
    ),
)
