"""What `bbp diff` found, in words and as a table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbp.core.estimates import Estimate
from bbp.report.declaration import Unit
from bbp.report.evidence import Rows, select
from bbp.report.labels import QUANTITIES, RHO, Quantity, counted
from bbp.report.phrases import amount, estimates, sign
from bbp.report.table_formats import Table
from bbp.report.tables import format_estimate, format_value
from bbp.stats.difference import Side, shallower


@dataclass(frozen=True)
class Difference:
    """Of two profiles, on one text."""

    a: Side
    b: Side
    shared_windows: int  # those that both sides were measured on; 0 if the comparison is not paired
    rows: Rows
    notes: tuple[str, ...]

    @property
    def text(self) -> str:
        return " and ".join(dict.fromkeys((self.a.series.domain, self.b.series.domain)))

    def records(self) -> Iterator[dict[str, Any]]:
        about = {"a": self.a.name, "b": self.b.name, "domain": self.text, "metric": self.a.series.metric}
        columns = ("name", "estimate", "low", "high", "block", "part", "method", "note")
        for row in self.rows:
            yield {**about, **{name: getattr(row, name) for name in columns}, "shared_windows": self.shared_windows}

    def sentences(self) -> Iterator[str]:
        quantity, blocks = QUANTITIES[self.a.series.metric], select(self.rows, "difference")
        [mean], [rho] = select(self.rows, "mean_difference"), select(self.rows, "rho")
        verdicts = {1: "is higher in B", -1: "is lower in B", 0: "does not clearly differ"}
        size = f"B minus A is {_change(mean, quantity)}"
        if (direction := sign(mean)) is None:
            yield f"In mean {quantity.name}, {size}."
        else:
            yield f"The mean {quantity.name} {verdicts[direction]}: {size}."
        if rho.estimate is None:
            yield f"The rankings of the blocks cannot be compared, because {rho.note}."
        else:
            yield f"The two rankings of the blocks correlate at {amount([rho], RHO)}."
        if any(estimates(blocks)):
            largest = max(blocks, key=lambda row: abs(row.estimate or 0))
            yield f"Block {largest.block} differs most, by {_change(largest, quantity)}."

    def table(self) -> Table:
        grid, blocks = shallower(self.a, self.b), select(self.rows, "difference")
        by_depth, metric = self.a.n_blocks != self.b.n_blocks, grid.series.metric
        levels = [np.interp(grid.depths, side.depths, side.series.profiles[0]) for side in (self.a, self.b)]
        rows = []
        for index, row in enumerate(blocks):
            place = [str(row.block), f"{grid.depths[index]:.2f}"] if by_depth else [str(row.block)]
            sides = [format_value(own[index], Unit.METRIC, metric) for own in levels]
            rows.append([*place, *sides, format_estimate(row, Unit.CHANGE), "*" if sign(row) else ""])
        header = ["block", "depth"] if by_depth else ["block"]
        title = f"{QUANTITIES[metric].label} on {self.text}. A is {_name(self.a)}, and B is {_name(self.b)}."
        return Table([*header, "A", "B", "B minus A", ""], rows, footnotes=list(self._footnotes()), title=title)

    def _footnotes(self) -> Iterator[str]:
        first, quantity = select(self.rows, "difference")[0], QUANTITIES[self.a.series.metric]
        yield f"Differences are in {quantity.difference().unit}."
        if first.method:
            pairing = f", paired on the {counted(self.shared_windows, 'window')} that both share"
            yield f"Brackets: {first.method}{pairing if self.shared_windows else ''}."
            yield "A * marks an interval that excludes zero, as one in twenty does by chance."
        else:
            yield f"There is {first.note}."
        if self.a.n_blocks != self.b.n_blocks:
            numbered, other = "AB" if shallower(self.a, self.b) is self.a else "BA"
            yield (
                f"A has {self.a.n_blocks} blocks and B has {self.b.n_blocks}. The block numbers are {numbered}'s, and"
                f" {other} is interpolated at the same relative depth."
            )
        yield from self.notes


def _name(side: Side) -> str:
    """A single model is its own checkpoint, which need not be named twice."""
    return side.trajectory if side.name == f"{side.trajectory}@{side.trajectory}" else side.name


def _change(row: Estimate, quantity: Quantity) -> str:
    """The estimate and its interval share their decimals, which give the largest of them three digits."""
    change = quantity.difference()
    largest = change.factor * max(abs(x or 0) for x in (row.estimate, row.low, row.high))
    if largest > 0:
        change = replace(change, decimals=max(0, 2 - int(np.floor(np.log10(largest)))))
    return amount([row], change)
