"""`bbp table`"""

from pathlib import Path
from typing import Any

import click

from bbp.analyses.tables.formats import LAYOUTS, render
from bbp.cli.options import db_option
from bbp.cli.output import echo
from bbp.cli.selection import analysing, panel_options, selection_options, take_selections


@click.command("table", short_help="Print the responses, blocks by checkpoints.")
@selection_options
@panel_options
@click.option("--count", type=click.IntRange(2), metavar="N", help="Only N evenly spaced checkpoints.")
@click.option("--intervals", is_flag=True, help="Give each value's 95% interval.")
@click.option("--format", "layout", type=click.Choice(LAYOUTS), default="text", help="How to print.")
@db_option
def command(
    db: Path,
    runs: tuple[str, ...],
    typical: bool,
    count: int | None,
    intervals: bool,
    layout: str,
    **options: Any,
) -> None:
    """Print each block's response at each checkpoint, as a table for each run and text."""
    from bbp.analyses.tables.choosing import chosen_tables

    tables = []
    with analysing(db, take_selections(options)) as runners:
        for runner in runners:
            tables += chosen_tables(runner, runs, is_typical=typical, most=count, with_intervals=intervals)
        echo("\n".join(render(tables, layout)))
