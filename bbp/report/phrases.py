"""Pieces of the answers. Each says the same for one run or for hundreds, at one length.

A direction is claimed only where a row's interval excludes zero.
"""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from bbp.core.estimates import Estimate
from bbp.report.evidence import Rows
from bbp.report.labels import Quantity, listed

# What several rows' intervals support, besides 1 for above zero and -1 for below.
UNCLEAR, MIXED = 0, 2
BETWEEN = "between {} and {}"  # "rises by 3 to 5" could mean that it ends at 5


def defined(rows: Rows) -> list[Estimate]:
    return [row for row in rows if row.estimate is not None]


def estimates(rows: Rows) -> list[float]:
    return [row.estimate for row in rows if row.estimate is not None]


def means_by_block(rows: Rows) -> dict[int, float]:
    found = defaultdict(list)
    for row in rows:
        if row.block is not None and row.estimate is not None:
            found[row.block].append(row.estimate)
    return {block: fmean(own) for block, own in found.items()}


def written(value: float, quantity: Quantity) -> str:
    return quantity.number(value) + quantity.suffix


def mean_amount(rows: Rows, quantity: Quantity) -> str:
    return written(fmean(estimates(rows)), quantity)


def amount(rows: Rows, quantity: Quantity, range_as: str = "{} to {}") -> str:
    """One row's value with its 95% interval, or the range of several rows' values."""
    known = defined(rows)
    if not known:
        return "undefined"
    low, high = min(estimates(known)), max(estimates(known))
    text, only = written(high, quantity), known[0]
    if quantity.number(low) != quantity.number(high):
        text = range_as.format(written(low, quantity) if quantity.is_per_cent else quantity.number(low), text)
    elif len(known) == 1 and only.resampled and only.low is not None and only.high is not None:
        text += f" (95% interval: {quantity.number(only.low)} to {quantity.number(only.high)})"
    return text if len(known) == len(rows) else f"{text} (undefined in {len(rows) - len(known)} of {len(rows)})"


def varying(rows: Rows) -> list[str]:
    """What tells the rows apart: run, text, both or neither."""
    counts = {"run": len({row.run for row in rows}), "text": len({row.domain for row in rows})}
    return [name for name, count in counts.items() if count > 1]


def units(rows: Rows) -> str:
    names = varying(rows)
    return f"{names[0]}s" if len(names) == 1 else "combinations of run and text"


def among(count: int, rows: Rows) -> str:
    """With a leading space; nothing where there is only one row."""
    if len(rows) == 1:
        return ""
    share = f"{count} of {len(rows)}" if count < len(rows) else "both" if count == 2 else f"all {count}"
    return f" {'on' if varying(rows) == ['text'] else 'in'} {share} {units(rows)}"


def depending(rows: Rows, quantity: Quantity) -> str:
    """To follow the rows' `amount`, where that is a range."""
    if not varying(rows) or len({quantity.number(value) for value in estimates(rows)}) < 2:
        return ""
    return f", depending on the {' and '.join(varying(rows))}"


def on_average(rows: Rows) -> str:
    return " on average" if varying(rows) else ""


def sign(row: Estimate) -> int | None:
    """What the interval supports: 1, -1, or UNCLEAR where it includes zero. None without one."""
    if row.low is None or row.high is None:
        return None
    return 1 if row.low > 0 else -1 if row.high < 0 else UNCLEAR


def common_sign(rows: Rows) -> int | None:
    found = set(map(sign, rows))
    return found.pop() if len(found) == 1 else MIXED


def is_tentative(rows: Rows) -> bool:
    return any(row.rests_on_few_runs for row in rows)


def tentatively(rows: Rows) -> str:
    """To end a claim that rests on these rows' intervals."""
    return " (tentative)" if is_tentative(rows) else ""


def trend(rows: Rows, quantity: Quantity) -> str:
    """A predicate about changes in the quantity, such as "rises by 3 nats"."""
    change, agreed = quantity.difference(), common_sign(rows)
    size = amount(rows, change, BETWEEN)
    if agreed == 1:
        return f"rises by {size}{depending(rows, change)}"
    if agreed == -1:
        return f"falls by {amount([_negated(row) for row in rows], change, BETWEEN)}{depending(rows, change)}"
    if agreed == MIXED:
        found = list(map(sign, rows))
        words = {1: "rises", -1: "falls"}
        if clear := [word + among(found.count(key), rows) for key, word in words.items() if key in found]:
            return f"changes by {size}, and clearly {listed(clear)}"
    reason = "but there is no interval to tell that from noise" if agreed is None else "which could be noise"
    return f"changes by {size}, {reason}"


def _negated(row: Estimate) -> Estimate:
    estimate, low, high = (None if x is None else -x for x in (row.estimate, row.high, row.low))
    return replace(row, estimate=estimate, low=low, high=high)
