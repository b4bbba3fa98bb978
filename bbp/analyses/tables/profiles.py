"""Profiles laid out as tables: a block a line."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bbp.analyses.phrases import counted, listed
from bbp.analyses.tables.formats import Table
from bbp.core.groups import grouped
from bbp.core.metrics import DEFINITIONS
from bbp.core.profiles import MetricSums, ProfileSeries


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


def evenly_spaced(series: ProfileSeries, most: int) -> ProfileSeries:
    places = np.linspace(0, len(series.checkpoints) - 1, min(most, len(series.checkpoints))).round().astype(int)
    return series.at({series.checkpoints[place].order for place in places})


def alike(members: Sequence[ProfileSeries]) -> list[list[ProfileSeries]]:
    """Group series by their checkpoints.

    The largest group comes first, and of equal ones that with most checkpoints.
    """
    groups = grouped((series.checkpoints, series) for series in members)
    return sorted(groups.values(), key=lambda group: (-len(group), -len(group[0].checkpoints)))


def mean_series(members: Sequence[ProfileSeries]) -> ProfileSeries:
    """Average series that have the same checkpoints. Each counts alike."""
    mean = np.mean([series.profiles for series in members], axis=0)
    return replace(members[0], pooled=MetricSums(mean, np.ones_like(mean)), windows=None)


def combined(group: Sequence[ProfileSeries]) -> tuple[ProfileSeries, str]:
    """Average series that have the same checkpoints, and say what to call the result."""
    if len(group) == 1:
        return group[0], f"run {group[0].run}, {group[0].domain}"
    runs, domains = {x.run for x in group}, {x.domain for x in group}
    which = f"{'run' if len(runs) == 1 else 'runs'} {listed(x.run for x in group)}"
    return mean_series(group), f"mean of {which} on {counted(len(domains), 'text')}"
