"""Words and units for metrics, blocks and checkpoints."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bbp.core.estimates import Estimate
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
    def is_per_cent(self) -> bool:
        return self.is_share and not self.is_difference

    @property
    def suffix(self) -> str:
        """What follows a number in a sentence."""
        if self.is_per_cent:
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
            text = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3g}"
        return text.replace("-", MINUS)

    def estimate(self, row: Estimate, suffix: str = "") -> str:
        if row.estimate is None:
            return "undefined"
        spread = "" if row.low is None or row.high is None else f" [{self.number(row.low)}, {self.number(row.high)}]"
        return self.number(row.estimate) + suffix + spread


QUANTITIES = {
    name: Quantity(x.label, x.unit, 100 if x.is_share else 1, unit_follows=not x.is_proxy)
    for name, x in DEFINITIONS.items()
}
RHO = Quantity("rank correlation", "Spearman", decimals=2)
SHARE = Quantity("share of absolute change", "%", 100, decimals=0)


def checkpoint_labels(checkpoints: Sequence[CheckpointStep]) -> tuple[str, list[str]]:
    """An axis label and a label for each. Steps that only record an order are never shown as steps."""
    if not all(checkpoint.has_true_step for checkpoint in checkpoints):
        return "Checkpoint", [checkpoint.name for checkpoint in checkpoints]
    in_thousands = all(checkpoint.step % 1000 == 0 for checkpoint in checkpoints)
    steps = [f"{x.step // 1000:,}k" if in_thousands and x.step else f"{x.step:,}" for x in checkpoints]
    if len({checkpoint.stage for checkpoint in checkpoints}) > 1:
        return "Checkpoint (stage: step)", [f"{x.stage}: {step}" for x, step in zip(checkpoints, steps, strict=True)]
    return "Checkpoint (step)", steps


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return capitalized(text if text.endswith(".") else f"{text}.")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object], most: int = 4) -> str:
    """The distinct ones, and of a long list only its start."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    if len(words) > 2 and any(", " in word for word in words):
        return f"{'; '.join(words[:-1])}; and {words[-1]}"
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def named_blocks(blocks: Iterable[int | None], most: int = 6) -> str:
    """As in: block 3, or blocks 3 and 4."""
    numbers = sorted({block for block in blocks if block is not None})
    return f"{'block' if len(numbers) == 1 else 'blocks'} {listed(numbers, most)}"
