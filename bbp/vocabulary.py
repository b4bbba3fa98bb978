"""The names that every package shares. Imports nothing heavy."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from bbp.errors import BbpError

METRICS = ("disagreement", "kl", "js", "nll_change", "margin_loss")
PROXIES = ("r_nat", "block_influence", "angular_distance")
RESPONSES = (*METRICS, *PROXIES)
# The columns of `measurements` that hold a mean over positions.
MEAN_COLUMNS = (*METRICS[1:], "intact_nll", "intact_margin", *PROXIES)
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# Each experiment, and the interventions that it makes.
EXPERIMENTS = {"matched": ("matched",), "directions": ("natural", "random", "permuted")}
PERTURBATIONS = tuple(name for names in EXPERIMENTS.values() for name in names)
VIEWS = ("profiles", "window_counts", "responses", "results")
# Each analysis, and what it answers.
QUESTIONS = {
    "persistence": "Does the ordering of blocks last through training?",
    "bootstrap": "How sure is that, given the sample of windows?",
    "concentration": "Do a few blocks hold most of the change?",
    "regions": "Is the change in shallow, middle or deep blocks?",
    "retention": "Do the top and bottom blocks stay the same?",
    "transfer": "Do the same blocks change on every domain?",
    "proxies": "Do cheap proxies rank the blocks as the bypass does?",
    "replicates": "Do independent runs change the same way?",
    "strata": "Does the response change at equal intact margins?",
    "matched": "Did the update grow, or the later blocks' sensitivity?",
    "propagation": "Where in the later blocks does a perturbation fare differently?",
    "prediction": "Do size and propagation predict the response?",
    "directions": "Is the natural direction damped more than others?",
    "summary": "What is typical over all trajectories and domains?",
}


def step_in_name(name: str) -> int | None:
    """500 for checkpoint-500, step500, iter_0000500 or 500; 14,000 for step14k."""
    for word in ("steps?", "iter(?:ation)?|checkpoint|ckpt", "epoch"):
        if found := re.search(
            rf"(?<![a-z])(?:global)?(?:{word})[-_=]?([0-9]{{1,15}})(k(?![a-z]))?(?![0-9]|\.[0-9])",
            name.lower(),
        ):
            return int(found[1]) * (1000 if found[2] else 1)
    return int(name) if re.fullmatch("[0-9]{1,15}", name) else None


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

    def conditions(self, n_blocks: int) -> list["Condition"]:
        return [Condition(self.name, block, self.span) for block in self.blocks(n_blocks)]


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
    dropped: str | None = None
    method: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Condition:
    """One thing done to the model, named as in the `measurements` table."""

    intervention: str
    block: int
    setting: float | None = None
    dropped: tuple[int, ...] = ()

    @classmethod
    def dropping(cls, blocks: Iterable[int]) -> "Condition":
        dropped = tuple(sorted(blocks))
        return cls("prune", dropped[0], len(dropped), dropped)


@dataclass(frozen=True)
class Check:
    """A numerical check. It passes where `value` is at most `bound`, so never on NaN."""

    name: str
    value: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.value <= self.bound


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, known from its configuration alone. Weights count parameters."""

    blocks: int
    width: int
    vocabulary: int
    context: int | None
    weights: int
    block_weights: int  # of the largest block
    outer_weights: int  # of all that is outside the blocks
