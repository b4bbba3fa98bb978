"""Words and units for metrics, blocks and checkpoints."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bbp.core.estimates import Estimate
from bbp.core.metrics import DEFINITIONS
from bbp.core.profiles import CheckpointStep


@dataclass(frozen=True)
class Quantity:
    """What an axis or a sentence shows. Values stay as stored; `factor` applies only to their text."""

    name: str
    unit: str = ""
    factor: int = 1

    @property
    def label(self) -> str:
        return self.name[0].upper() + self.name[1:] + f" ({self.unit})" * bool(self.unit)

    def difference(self, name: str = "change in {}") -> "Quantity":
        return Quantity(name.format(self.name), "percentage points" if self.factor == 100 else self.unit, self.factor)

    def number(self, value: float) -> str:
        value = value * self.factor + 0.0
        return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}").replace("-", "\N{MINUS SIGN}")

    def estimate(self, row: Estimate, suffix: str = "") -> str:
        if row.estimate is None:
            return "undefined"
        spread = "" if row.low is None or row.high is None else f" [{self.number(row.low)}, {self.number(row.high)}]"
        return self.number(row.estimate) + suffix + spread


QUANTITIES = {name: Quantity(x.label, x.unit, 100 if x.is_share else 1) for name, x in DEFINITIONS.items()}
RHO = Quantity("rank correlation", "Spearman")
SHARE = Quantity("share of absolute change", "%", 100)


def checkpoint_labels(moments: Sequence[CheckpointStep]) -> tuple[str, list[str]]:
    """An axis label and a label for each. Steps that only record an order are never shown as steps."""
    if not all(moment.has_true_step for moment in moments):
        return "Checkpoint", [moment.name for moment in moments]
    in_thousands = all(moment.step % 1000 == 0 for moment in moments)
    steps = [f"{x.step // 1000:,}k" if in_thousands and x.step else f"{x.step:,}" for x in moments]
    if len({moment.stage for moment in moments}) > 1:
        return "Checkpoint (stage: step)", [f"{x.stage}: {step}" for x, step in zip(moments, steps, strict=True)]
    return "Checkpoint (step)", steps


def sentence(text: str) -> str:
    return text[0].upper() + text[1:] + "." * (not text.endswith("."))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def listed(items: Iterable[object], most: int = 4) -> str:
    """The distinct ones, and of a long list only its start."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
