"""Words and units for metrics, blocks and checkpoints."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import floor, log10
from statistics import fmean
from typing import Any

from bbp.core.estimates import FEW_RUNS, Estimate, Rows
from bbp.core.groups import K, grouped
from bbp.core.metrics import DEFINITIONS
from bbp.core.profiles import CheckpointStep

MINUS = "\N{MINUS SIGN}"


@dataclass(frozen=True)
class Quantity:
    """What an axis or a sentence shows. Values stay as stored; `factor` applies only to their text."""

    name: str
    unit: str = ""
    factor: int = 1
    is_difference: bool = False
    unit_follows: bool = False  # a sentence gives the unit after a number, as with nats
    decimals: int | None = None  # None: three significant digits

    @property
    def label(self) -> str:
        return capitalized(f"{self.name} ({self.unit})" if self.unit else self.name)

    @property
    def is_share(self) -> bool:
        return self.factor == 100

    @property
    def suffix(self) -> str:
        """What follows a number in a sentence."""
        if self.is_share and not self.is_difference:
            return "%"
        return f" {self.unit}" if self.is_share or self.unit_follows else ""

    def difference(self, name: str = "change in {}") -> "Quantity":
        unit = "percentage points" if self.is_share else self.unit
        return Quantity(name.format(self.name), unit, self.factor, True, self.unit_follows)

    def number(self, value: float) -> str:
        value *= self.factor
        if self.decimals is not None:
            text = f"{round(value, self.decimals):z.{self.decimals}f}"
        else:
            text = f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:z.3g}"
        return text.replace("-", MINUS)


QUANTITIES = {
    name: Quantity(
        x.label, x.unit, 100 if x.is_share else 1, name == "accuracy_loss", unit_follows=x.unit in ("nats", "logits")
    )
    for name, x in DEFINITIONS.items()
}
RHO = Quantity("rank correlation", "Spearman", decimals=2)
SHARE = Quantity("share of absolute change", "%", 100, decimals=0)


def checkpoint_labels(checkpoints: Sequence[CheckpointStep]) -> tuple[str, list[str]]:
    """Give an axis label, and a label for each checkpoint. Steps that only record an order are not shown as steps."""
    if not all(checkpoint.has_true_step for checkpoint in checkpoints):
        return "Checkpoint", [checkpoint.name for checkpoint in checkpoints]
    in_thousands = all(checkpoint.step % 1000 == 0 for checkpoint in checkpoints)
    steps = [f"{x.step // 1000:,}k" if in_thousands and x.step else f"{x.step:,}" for x in checkpoints]
    if len({checkpoint.stage for checkpoint in checkpoints}) > 1:
        return "Checkpoint (stage: step)", [f"{x.stage}: {step}" for x, step in zip(checkpoints, steps, strict=True)]
    return "Checkpoint (step)", steps


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object], most: int = 4) -> str:
    """Join the distinct items with commas and "and". A long list is cut short."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    if len(words) > 2 and any(", " in word for word in words):
        return f"{'; '.join(words[:-1])}; and {words[-1]}"
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def named_blocks(blocks: Iterable[int | None], most: int = 6) -> str:
    """Name blocks, as in "block 3" or "blocks 3 and 4"."""
    numbers = sorted({block for block in blocks if block is not None})
    return f"{'block' if len(numbers) == 1 else 'blocks'} {listed(numbers, most)}"


def defined(rows: Rows) -> list[Estimate]:
    return [row for row in rows if row.estimate is not None]


def estimates(rows: Rows) -> list[float]:
    return [row.estimate for row in rows if row.estimate is not None]


def means_by(column: str, rows: Rows) -> dict[Any, float]:
    """Average the rows' values for each block, say, or each part."""
    groups = grouped((getattr(row, column), row.estimate) for row in rows if row.estimate is not None)
    return {key: fmean(values) for key, values in groups.items()}


def highest(means: Mapping[K, float]) -> K:
    return max(means, key=means.__getitem__)


def written(value: float, quantity: Quantity) -> str:
    return quantity.number(value) + quantity.suffix


def mean_amount(rows: Rows, quantity: Quantity) -> str:
    return written(fmean(estimates(rows)), quantity)


def decimals_for(value: float, digits: int) -> int:
    """Say how many decimals give a positive value so many significant digits."""
    return min(max(0, digits - 1 - floor(log10(value))), 12)


def amount(row: Estimate, quantity: Quantity) -> str:
    """Write a row's value with any 95% interval, all with the same decimals."""
    if row.estimate is None:
        return "undefined"
    if not row.resampled or row.low is None or row.high is None:
        return written(row.estimate, quantity)
    if quantity.decimals is None and (largest := max(abs(row.low), abs(row.high))):
        quantity = replace(quantity, decimals=decimals_for(quantity.factor * largest, 3))
    interval = f"{quantity.number(row.low)} to {quantity.number(row.high)}"
    return f"{written(row.estimate, quantity)} (95% interval: {interval})"


def typical_amount(rows: Rows, quantity: Quantity) -> str:
    """Write one row's value with its interval, or the mean of several."""
    return amount(rows[0], quantity) if len(rows) == 1 else f"{mean_amount(rows, quantity)} on average"


def varying(rows: Rows) -> list[str]:
    """Say what tells the rows apart: run, text, both or neither."""
    counts = {"run": len({row.run for row in rows}), "text": len({row.domain for row in rows})}
    return [name for name, count in counts.items() if count > 1]


def among(count: int, rows: Rows) -> str:
    """Write a phrase such as " in 2 of 3 runs", with its leading space, or nothing where there is only one row."""
    if len(rows) == 1:
        return ""
    share = f"{count} of {len(rows)}" if count < len(rows) else "both" if count == 2 else f"all {count}"
    names = varying(rows)
    units = f"{names[0]}s" if len(names) == 1 else "combinations of run and text"
    return f" {'on' if names == ['text'] else 'in'} {share} {units}"


def on_average(rows: Rows) -> str:
    return " on average" if varying(rows) else ""


def sign(row: Estimate) -> int | None:
    """Give the sign that a row's interval supports: 1, -1, 0 where it includes zero, and None without an interval."""
    if row.low is None or row.high is None:
        return None
    return 1 if row.low > 0 else -1 if row.high < 0 else 0


def common_trend(trends: Rows) -> str:
    """Give the outcome that these rows of `evidence.trends` share, or "mixed"."""
    outcomes = {row.part or "" for row in trends}
    return outcomes.pop() if len(outcomes) == 1 else "mixed"


def trend_in_words(changes: Rows, trends: Rows, quantity: Quantity) -> str:
    """Write a predicate about changes in the quantity, such as "rises by 3 nats", as their trends have judged them."""
    outcome = common_trend(trends)
    size = ""  # that of several is left to a table
    if len(changes) == 1:
        size = f" by {amount(_negated(changes[0]) if outcome == 'falls' else changes[0], quantity.difference())}"
    counts = Counter(row.part for row in trends)
    if clear := [verb + size + among(counts[verb], changes) for verb in ("rises", "falls") if counts[verb]]:
        return f"{'clearly ' * (outcome == 'mixed')}{listed(clear)}"
    if outcome == "untested":
        return f"changes{size}, but there is no interval to tell that from noise"
    return f"changes{size}, which could be noise" if size else "changes by no more than could be noise"


def _negated(row: Estimate) -> Estimate:
    estimate, low, high = (None if x is None else -x for x in (row.estimate, row.high, row.low))
    return replace(row, estimate=estimate, low=low, high=high)


def has_few_runs(rows: Rows) -> bool:
    """Say whether one domain's rows have too few runs for a verdict that needs the runs to agree."""
    return not any(row.resampled == "runs" and (row.resampled_count or 0) >= FEW_RUNS for row in rows)
