"""The names that every package shares. Imports nothing heavy."""

import re
from dataclasses import dataclass

from bbp.errors import BbpError

METRICS = ("disagreement", "kl", "js", "nll_change", "margin_loss")
PROXIES = ("r_nat", "block_influence", "angular_distance")
# The columns of `measurements` that hold a mean over positions.
MEAN_COLUMNS = (*METRICS[1:], "intact_nll", "intact_margin", *PROXIES)
DTYPES = ("float32", "float16", "bfloat16")
VIEWS = ("profiles", "window_counts", "responses", "results")


@dataclass(frozen=True)
class Intervention:
    """What is bypassed to make a profile: a block, a sublayer, or `span` blocks in a row."""

    name: str = "bypass"
    span: int | None = None
    ends: bool = False  # with the first and last blocks

    @classmethod
    def parse(cls, text: str) -> "Intervention":
        found = re.fullmatch(r"(?:(bypass|attention|mlp)|span:([2-9]|[1-9][0-9]+))(\+ends)?", text)
        if not found:
            raise BbpError(
                f"Unknown intervention {text!r}. Use bypass, attention, mlp or span:N with N from 2,"
                " and add +ends to include the first and last blocks."
            )
        name, span, ends = found.groups()
        return cls(name or "span", int(span) if span else None, bool(ends))

    def __str__(self) -> str:
        return self.name + (f":{self.span}" if self.span else "") + ("+ends" if self.ends else "")

    def blocks(self, n_blocks: int) -> range:
        """The blocks of a profile; for a span, each span's first."""
        margin = 0 if self.ends else 1
        return range(margin, n_blocks - margin - (self.span or 1) + 1)


BYPASS = Intervention()


@dataclass(frozen=True)
class Estimate:
    """One statistic, as in the `estimates` table. An undefined one has no value, and a note."""

    name: str
    estimate: float | None
    low: float | None = None
    high: float | None = None
    run: str | None = None
    domain: str | None = None
    metric: str | None = None
    block: int | None = None
    checkpoint: str | None = None
    versus: str | None = None
    lag: int | None = None
    scale: float | None = None
    stratum: int | None = None
    part: str | None = None
    method: str | None = None
    note: str | None = None
