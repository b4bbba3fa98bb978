"""Profiles laid out as tables: a block a line."""

from collections.abc import Mapping
from dataclasses import replace

from bbp.analyses.tables.formats import Table
from bbp.core.metrics import DEFINITIONS
from bbp.core.profiles import ProfileSeries


def format_response(value: float, metric: str) -> str:
    return f"{value:.1%}" if DEFINITIONS[metric].is_share else f"{value:.4f}"


def by_checkpoint(series: ProfileSeries, title: str) -> Table:
    """Make a table with a column for each checkpoint."""
    rows = [
        [str(block), *(format_response(value, series.metric) for value in values)]
        for block, values in zip(series.blocks, series.profiles.T, strict=True)
    ]
    return Table(["block", *(checkpoint.name for checkpoint in series.checkpoints)], rows, title=title)


def side_by_side(columns: Mapping[str, ProfileSeries], title: str) -> Table:
    """Make a table of the last checkpoint of each series, under these headings."""
    cells = [
        {block: format_response(value, x.metric) for block, value in zip(x.blocks, x.profiles[-1], strict=True)}
        for x in columns.values()
    ]
    blocks = sorted({block for column in cells for block in column})
    return Table(["block", *columns], [[str(x), *(column.get(x, "") for column in cells)] for x in blocks], title=title)


def folded(table: Table, most_rows: int) -> Table:
    """Lay a long table out as several stretches side by side."""
    stretches = -(-len(table.rows) // most_rows)
    height = -(-len(table.rows) // stretches)
    rows = table.rows + [[""] * len(table.header)] * (stretches * height - len(table.rows))
    lines = [[cell for row in rows[line::height] for cell in row] for line in range(height)]
    return replace(table, header=table.header * stretches, rows=lines)
