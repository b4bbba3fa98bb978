"""Pairing two databases' counts, like with like."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bbp.store.database import Database
from bbp.store.exchange import identity
from bbp.store.exchange.identity import Record


class Count(NamedTuple):
    positions: int
    excluded: int
    disagreements: int
    ambiguous: int | None
    clear_disagreements: int | None


@dataclass
class Counts:
    """One side's counts for one intervention at one block."""

    windows: dict[int, Count] = field(default_factory=dict)
    whole: Count | None = None  # over all the domain's windows, if it has them or a pooled row


class Place(NamedTuple):
    trajectory: str
    run: str
    domain: str
    checkpoint: str
    stage: int
    step: int
    intervention: str
    setting: float | None
    partner: str | None
    dropped: str | None
    block: int


def total(counts: list[Count]) -> Count:
    sums: list[Any] = [None if None in column else sum(column) for column in zip(*counts, strict=True)]
    return Count(*sums)


def count_responses(db: Database) -> int:
    query = """SELECT count(*) FROM (SELECT DISTINCT checkpoint_id, context_id, intervention, setting, partner_id,
        dropped, block FROM measurements)"""
    return int(db.execute(query).fetchone()[0])


_MEASURED_CHECKPOINTS = (
    "SELECT * FROM checkpoints k WHERE EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = k.id)"
)
# Each table's measured rows, and the columns that match them. An import may name checkpoints otherwise.
_MATCHES = {
    "trajectories": (
        f"SELECT * FROM trajectories WHERE id IN (SELECT trajectory_id FROM ({_MEASURED_CHECKPOINTS}))",
        ["name"],
    ),
    "contexts": (
        "SELECT * FROM contexts WHERE id IN (SELECT context_id FROM measurements) AND trajectory_id = ?",
        ["domain"],
    ),
    "checkpoints": (f"{_MEASURED_CHECKPOINTS} AND trajectory_id = ?", ["run", "stage", "step"]),
}


class Pairing:
    """Iterates over what both have measured. What differs in identity is left out, and told in `differences`."""

    def __init__(self, db: Database, other: Database) -> None:
        self._sides = (db, other)
        self.differences: list[str] = []

    def __iter__(self) -> Iterator[tuple[Place, Counts, Counts]]:
        for pair in self._matches("trajectories"):
            name = pair[0]["name"]
            if not self._same(name, identity.trajectory_difference(*pair)):
                continue
            contexts = [
                x
                for x in self._matches("contexts", pair)
                if self._same(f"Domain {x[0]['domain']} of {name}", identity.context_difference(*x))
            ]
            checkpoints = [
                x
                for x in self._matches("checkpoints", pair)
                if self._same(f"{x[0]['name']} of {name} (run {x[0]['run']})", identity.checkpoint_difference(*x))
            ]
            partners = [{x[side]["id"]: x[0]["name"] for x in checkpoints} for side in (0, 1)]
            for checkpoint in checkpoints:
                for context in contexts:
                    ours, theirs = map(_counts, self._sides, checkpoint, context, partners)
                    own = checkpoint[0]
                    profile = (name, own["run"], context[0]["domain"], own["name"], own["stage"], own["step"])
                    for key in ours:
                        if key in theirs:
                            yield Place(*profile, *key), ours[key], theirs[key]

    def _same(self, what: str, difference: str) -> bool:
        if difference:
            self.differences.append(f"{what} differs in {difference}.")
        return not difference

    def _matches(self, table: str, within: tuple[Record, Record] | None = None) -> list[tuple[Record, Record]]:
        query, columns = _MATCHES[table]
        ours, theirs = (
            {tuple(row[x] for x in columns): row for row in db.query(query, [within[side]["id"]] if within else [])}
            for side, db in enumerate(self._sides)
        )
        return [(ours[key], theirs[key]) for key in sorted(ours.keys() & theirs.keys())]


def _counts(db: Database, checkpoint: Record, context: Record, partners: dict[int, str]) -> dict[Any, Counts]:
    found: dict[Any, Counts] = defaultdict(Counts)
    for intervention, setting, partner_id, dropped, block, window, *numbers in db.execute(
        f"""SELECT intervention, setting, partner_id, dropped, block, window, {", ".join(Count._fields)}
        FROM measurements WHERE checkpoint_id = ? AND context_id = ? ORDER BY 1, 2, 3, 4, 5, 6""",
        [checkpoint["id"], context["id"]],
    ):
        if partner_id is None or partner_id in partners:
            counts = found[intervention, setting, partners.get(partner_id), dropped, block]
            if window is None:
                counts.whole = Count(*numbers)
            else:
                counts.windows[window] = Count(*numbers)
    for counts in found.values():
        if counts.whole is None and len(counts.windows) == context["windows"]:
            counts.whole = total(list(counts.windows.values()))
    return found
