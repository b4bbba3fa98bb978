"""What can be done to a block. `KINDS` names the interventions, and `Condition.replacements` defines them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from bbp.core.errors import BbpError

# Each controlled experiment, and the perturbations that it makes.
EXPERIMENTS = {"matched": ("matched",), "directions": ("natural", "random", "permuted")}
PERTURBATIONS = tuple(name for names in EXPERIMENTS.values() for name in names)


@dataclass(frozen=True)
class Call:
    """One run of a block, if need be `without` the update of one sublayer, or with its weights rounded to `bits`."""

    block: int
    without: str | None = None
    bits: int = 0


@dataclass(frozen=True)
class Kind:
    """An intervention's name, and its words. One that has a `range_summary` can be given a number, as in span:3."""

    name: str
    summary: str  # empty if it must be given a number
    axis_label: str
    range_summary: str = ""
    covers: int = 1  # blocks, unless it is given a length


QUANTIZE = "quantize"
QUANTIZE_ALL = "quantize-all"  # which is measured with it, and is numbered as block 0
ROUNDING = (QUANTIZE, QUANTIZE_ALL)
KINDS = {
    kind.name: kind
    for kind in (
        Kind("bypass", "skips the block", "Block"),
        Kind("attention", "skips the block's attention", "Block (attention bypassed)", "skips attention in N blocks"),
        Kind("mlp", "skips the block's MLP", "Block (MLP bypassed)", "skips the MLP in N blocks"),
        Kind("span", "", "", "skips N blocks in a row"),
        Kind("repeat", "runs the block twice", "Repeated block", "runs N blocks, and then those again"),
        Kind("swap", "exchanges the block with the next", "First of two swapped blocks", covers=2),
        Kind("keep-first", "skips the block at every token but the first", "Block"),
        Kind("mean", "adds the block's mean update in place of its own, at every token but the first", "Block"),
        Kind(QUANTIZE, "", "Rounded block", "rounds the block's weights to N bits"),
        Kind(QUANTIZE_ALL, "", "First rounded block", "rounds all blocks' weights to N bits at once"),
    )
}
PARTS = ("attention", "mlp")  # the sublayers of a block
GENTLER = ("keep-first", "mean")  # than a bypass


def describe_kinds() -> str:
    """List the interventions and what they do, for help texts and error messages."""
    forms = ((x.name + end, text) for x in KINDS.values() for end, text in (("", x.summary), (":N", x.range_summary)))
    return ", ".join(f"{name} ({summary})" for name, summary in forms if summary)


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

    def replacements(self, every: Iterable[int] = ()) -> dict[int, tuple[Call, ...]]:
        """Give the calls to make in place of each block that is changed, in block order. `every` lists the blocks.

        The `GENTLER` interventions make no calls, as a bypass does, and the engine then puts back what they keep.
        """
        if self.dropped:
            return dict.fromkeys(self.dropped, ())
        if self.intervention == "identity":  # a check: this must change nothing
            return {self.block: (Call(self.block),)}
        if self.intervention not in KINDS:
            raise BbpError(f"Unknown intervention {self.intervention!r}. Use {describe_kinds()}.")
        name = self.intervention
        if name in ROUNDING:
            return {x: (Call(x, bits=int(self.setting or 0)),) for x in ([self.block] if name == QUANTIZE else every)}
        blocks = range(self.block, self.block + int(self.setting or KINDS[name].covers))
        # Calls of other blocks wait for the last covered one, because only then are all their arguments known.
        if name == "repeat":
            return {blocks[-1]: tuple(map(Call, (blocks[-1], *blocks)))}
        if name == "swap":
            return {blocks[0]: (), blocks[1]: tuple(map(Call, reversed(blocks)))}
        return {block: (Call(block, name),) if name in PARTS else () for block in blocks}


@dataclass(frozen=True)
class Intervention:
    """What is done at every block in turn, to make a profile."""

    name: str = "bypass"
    setting: int | None = None  # the N of its name
    ends: bool = False  # with the first and last blocks

    def __post_init__(self) -> None:
        if self.name in ROUNDING:  # which leaves a block in place, and so suits the first and last too
            object.__setattr__(self, "ends", True)

    @classmethod
    def parse(cls, text: str) -> "Intervention":
        match = re.fullmatch(r"([a-z-]+)(?::([2-9]|[1-9][0-9]{1,3}))?(\+ends)?", text)
        if match and match[1] in ROUNDING and not 2 <= int(match[2] or 0) <= 8:
            raise BbpError(f"{text} needs a number of bits from 2 to 8, as in quantize:4.")
        if not match or not (kind := KINDS.get(match[1])) or not (kind.range_summary if match[2] else kind.summary):
            raise BbpError(
                f"Unknown intervention {text!r}. Use {describe_kinds()}. N is from 2 to 9,999 blocks, or from 2 to 8"
                " bits. Add +ends to include the first and last blocks."
            )
        return cls(match[1], int(match[2]) if match[2] else None, bool(match[3]))

    def __str__(self) -> str:
        ends = "+ends" if self.ends and self.name not in ROUNDING else ""
        return self.name + (f":{self.setting}" if self.setting else "") + ends

    @property
    def span(self) -> int | None:
        """The number of blocks in a row, if it was given one."""
        return None if self.name in ROUNDING else self.setting

    @property
    def summary(self) -> str:
        """What bbp does, as in "skips the block"."""
        kind = KINDS[self.name]
        return kind.range_summary.replace("N", str(self.setting)) if self.setting else kind.summary

    @property
    def axis_label(self) -> str:
        return f"First of {self.span} blocks" if self.span else KINDS[self.name].axis_label

    def block_label(self, block: int) -> str:
        return "all" if self.name == QUANTIZE_ALL else str(block)

    def blocks(self, n_blocks: int, image_blocks: Collection[int] = ()) -> list[int]:
        """Give the blocks of a profile. An intervention that covers several is numbered by the first.

        The `image_blocks` never run on text, so nothing can be done to them.
        """
        if self.name == QUANTIZE_ALL:
            return [0]
        margin = 0 if self.ends else 1
        covers = KINDS[self.name].covers
        every = range(margin, n_blocks - margin - (self.span or covers) + 1)
        return [block for block in every if not any(block + offset in image_blocks for offset in range(covers))]

    def conditions(self, n_blocks: int, image_blocks: Collection[int] = ()) -> list[Condition]:
        return [Condition(self.name, block, self.setting) for block in self.blocks(n_blocks, image_blocks)]


BYPASS = Intervention()


def conditions_of(
    interventions: Iterable[Intervention], n_blocks: int, image_blocks: Collection[int] = ()
) -> tuple[Condition, ...]:
    """List the conditions that make up these interventions' profiles, each once."""
    conditions = []
    for intervention in interventions:
        if not intervention.blocks(n_blocks, image_blocks):
            raise BbpError(f"The intervention {intervention} does not fit into {n_blocks} blocks. Leave it out.")
        conditions += intervention.conditions(n_blocks, image_blocks)
    return tuple(dict.fromkeys(conditions))
