"""What can be done to a block. A new intervention is one more entry in `KINDS`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bbp.core.errors import BbpError

# Each controlled experiment, and the perturbations that it makes.
EXPERIMENTS = {"matched": ("matched",), "directions": ("natural", "random", "permuted")}
PERTURBATIONS = tuple(name for names in EXPERIMENTS.values() for name in names)


@dataclass(frozen=True)
class Call:
    """One run of a block, if need be with the update of one sublayer (attention or mlp) set to zero."""

    block: int
    without: str | None = None


@dataclass(frozen=True)
class Kind:
    """An intervention replaces `covers` consecutive blocks by `calls`, which count blocks from the first of those."""

    name: str
    summary: str
    axis_label: str
    calls: tuple[Call, ...]
    covers: int | None = 1  # None: the user says how many, as in span:3


KINDS = {
    kind.name: kind
    for kind in (
        Kind("bypass", "skips the block", "Block", ()),
        Kind("attention", "skips the block's attention", "Block (attention bypassed)", (Call(0, "attention"),)),
        Kind("mlp", "skips the block's MLP", "Block (MLP bypassed)", (Call(0, "mlp"),)),
        Kind("span", "skips N blocks in a row", "First of {span} bypassed blocks", (), covers=None),
        Kind("repeat", "runs the block twice", "Repeated block", (Call(0), Call(0))),
        Kind("swap", "exchanges the block with the next", "First of two swapped blocks", (Call(1), Call(0)), covers=2),
    )
}


def describe_kinds() -> str:
    """List the interventions and what they do, for help texts and error messages."""
    return ", ".join(f"{x.name if x.covers else f'{x.name}:N'} ({x.summary})" for x in KINDS.values())


@dataclass(frozen=True)
class Condition:
    """One thing done to the model at one place, named as in the `measurements` table."""

    intervention: str
    block: int
    setting: float | None = None
    dropped: tuple[int, ...] = ()

    @classmethod
    def dropping(cls, blocks: Iterable[int]) -> "Condition":
        dropped = tuple(sorted(blocks))
        return cls("prune", dropped[0], len(dropped), dropped)

    def replacements(self) -> dict[int, tuple[Call, ...]]:
        """Give the calls to make in place of each block that is changed, in block order. A perturbation has none."""
        if self.dropped:
            return dict.fromkeys(self.dropped, ())
        if self.intervention == "identity":  # a check: this must change nothing
            return {self.block: (Call(self.block),)}
        if self.intervention not in KINDS:
            raise BbpError(f"Unknown intervention {self.intervention!r}. Use {describe_kinds()}.")
        kind = KINDS[self.intervention]
        last = self.block + (kind.covers or int(self.setting or 1)) - 1
        # The calls wait for the last covered block, because only then are all their arguments known.
        calls = tuple(replace(call, block=self.block + call.block) for call in kind.calls)
        return {**dict.fromkeys(range(self.block, last), ()), last: calls}


@dataclass(frozen=True)
class Intervention:
    """What is done at every block in turn, to make a profile."""

    name: str = "bypass"
    span: int | None = None
    ends: bool = False  # with the first and last blocks

    @classmethod
    def parse(cls, text: str) -> "Intervention":
        match = re.fullmatch(r"([a-z]+)(?::([2-9]|[1-9][0-9]{1,3}))?(\+ends)?", text)
        if not match or match[1] not in KINDS or (KINDS[match[1]].covers is None) != bool(match[2]):
            raise BbpError(
                f"Unknown intervention {text!r}. Use {describe_kinds()}. N is from 2 to 9,999."
                " Add +ends to include the first and last blocks."
            )
        return cls(match[1], int(match[2]) if match[2] else None, bool(match[3]))

    def __str__(self) -> str:
        return self.name + (f":{self.span}" if self.span else "") + ("+ends" if self.ends else "")

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def axis_label(self) -> str:
        return self.kind.axis_label.format(span=self.span)

    def blocks(self, n_blocks: int) -> range:
        """Give the blocks of a profile. An intervention that covers several is numbered by the first."""
        margin = 0 if self.ends else 1
        return range(margin, n_blocks - margin - (self.kind.covers or self.span or 1) + 1)

    def conditions(self, n_blocks: int) -> list[Condition]:
        return [Condition(self.name, block, self.span) for block in self.blocks(n_blocks)]


BYPASS = Intervention()


def conditions_of(interventions: Iterable[Intervention], n_blocks: int) -> tuple[Condition, ...]:
    """List the conditions that make up these interventions' profiles, each once."""
    conditions = []
    for intervention in interventions:
        if not intervention.blocks(n_blocks):
            raise BbpError(f"The intervention {intervention} does not fit into {n_blocks} blocks. Leave it out.")
        conditions += intervention.conditions(n_blocks)
    return tuple(dict.fromkeys(conditions))
