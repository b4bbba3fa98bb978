"""Checking a re-execution's counts against the original's: the work behind `bbp compare`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from bbp.core.errors import BbpError
from bbp.store.database import Database, StoredRow, open_database, require_other

VERDICTS = ("equal", "admissible", "conflict")  # from best to worst

_CONDITION = ("intervention", "setting", "partner", "dropped", "block")
_MEASURED = "SELECT * FROM checkpoints k WHERE EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = k.id)"
# Each table's measured rows, and the columns that match them. An import may name checkpoints otherwise.
_MATCHES = {
    "trajectories": (f"SELECT * FROM trajectories WHERE id IN (SELECT trajectory_id FROM ({_MEASURED}))", ["name"]),
    "contexts": (
        "SELECT * FROM contexts WHERE id IN (SELECT context_id FROM measurements) AND trajectory_id = ?",
        ["domain"],
    ),
    "checkpoints": (f"{_MEASURED} AND trajectory_id = ?", ["run", "stage", "step"]),
}


class Count(NamedTuple):
    """The counts of one row of `measurements`, or their sums over several windows."""

    positions: int
    excluded: int
    disagreements: int
    ambiguous: int | None
    clear_disagreements: int | None


# One condition's counts by window. None holds the total over all the domain's windows, where that is known.
WindowCounts = dict[int | None, Count]


def compare(path: Path, other: Path) -> dict[str, Any]:
    """Return what `bbp compare --json` prints: a verdict on each block's response that both databases have.

    What differs in identity, such as in weights or token ids, is not compared but told under "differences".
    """
    require_other(other)
    if path.exists() and path.samefile(other):
        raise BbpError(f"{other} would be compared with itself. Name the second database with --db.")
    blocks = []
    differences: list[str] = []
    with open_database(path, copy=True) as db, open_database(other, copy=True) as other_db:
        for place, ours, theirs in _shared_responses([db, other_db], differences):
            if pairs := _like_with_like(ours, theirs):
                blocks.append(_judge(place, pairs))
        query = """SELECT count(*) FROM (SELECT DISTINCT checkpoint_id, context_id, intervention, setting, partner_id,
            dropped, block FROM measurements)"""
        here, there = (side.execute(query).fetchone()[0] - len(blocks) for side in (db, other_db))
    return {
        **{verdict: sum(block["verdict"] == verdict for block in blocks) for verdict in VERDICTS},
        "not_compared": {"here": here, "there": there},
        "differences": differences,
        "blocks": blocks,
    }


def _shared_responses(
    databases: Sequence[Database], differences: list[str]
) -> Iterator[tuple[dict[str, Any], WindowCounts, WindowCounts]]:
    """Yield where each response that both databases have lies, and their counts. Add to `differences` on the way."""

    def matches(table: str, label: str, trajectories: Sequence[StoredRow] = ()) -> Iterator[Sequence[StoredRow]]:
        query, columns = _MATCHES[table]
        ids = [[trajectory["id"]] for trajectory in trajectories] or [[], []]
        ours, theirs = (
            {tuple(row[x] for x in columns): row for row in db.query(query, parameters)}
            for db, parameters in zip(databases, ids, strict=True)
        )
        for key in sorted(ours.keys() & theirs.keys()):
            if difference := identity_difference(table, ours[key], theirs[key]):
                differences.append(f"{label.format(ours[key], *trajectories)} differs in {difference}.")
            else:
                yield ours[key], theirs[key]

    for trajectories in matches("trajectories", "{0[name]}"):
        context_pairs = list(matches("contexts", "Domain {0[domain]} of {1[name]}", trajectories))
        checkpoint_pairs = list(matches("checkpoints", "{0[name]} of {1[name]} (run {0[run]})", trajectories))
        partners = [{pair[side]["id"]: pair[0]["name"] for pair in checkpoint_pairs} for side in (0, 1)]
        for checkpoints, contexts in product(checkpoint_pairs, context_pairs):
            ours, theirs = map(_counts, databases, checkpoints, contexts, partners)
            profile = {
                "trajectory": trajectories[0]["name"],
                "run": checkpoints[0]["run"],
                "domain": contexts[0]["domain"],
                "checkpoint": checkpoints[0]["name"],
                "stage": checkpoints[0]["stage"],
                "step": checkpoints[0]["step"],
            }
            for condition in ours:
                if condition in theirs:
                    yield profile | dict(zip(_CONDITION, condition, strict=True)), ours[condition], theirs[condition]


def identity_difference(table: str, ours: StoredRow, theirs: StoredRow) -> str:
    """Say how two databases' trajectories, contexts or checkpoints differ, or return "" if they are the same.

    What an import leaves unknown matches anything.
    """
    if table != "contexts":
        columns = ["blocks", "dtype"] if table == "trajectories" else ["weights_sha256", "config_sha256"]
        return differing(ours, theirs, columns)
    if not (token_ids := differing(ours, theirs, ["context_sha256"])):  # these decide; the rest only tells why
        return ""
    ours, theirs = ({**row, "bos": row["opening"].strip("[]") or "none"} for row in (ours, theirs))
    causes = differing(ours, theirs, ["text_sha256", "length", "windows", "text_seeds", "bos", "tokenizer_sha256"])
    return f"token ids, through {causes or token_ids}"


def differing(ours: StoredRow, theirs: StoredRow, columns: Sequence[str]) -> str:
    """Name the columns in which two rows have different values, with those values."""

    def shown(value: Any, column: str) -> str:
        return str(value)[:12] if column.endswith("sha256") else str(value)

    return " and ".join(
        f"{x} ({shown(ours[x], x)} here, {shown(theirs[x], x)} there)"
        for x in columns
        if ours[x] is not None and theirs[x] is not None and ours[x] != theirs[x]
    )


def _counts(
    db: Database, checkpoint: StoredRow, context: StoredRow, partners: Mapping[int, str]
) -> dict[tuple[Any, ...], WindowCounts]:
    """Return the counts of each condition. `partners` names the checkpoints that both databases have, by id."""
    by_condition: dict[tuple[Any, ...], WindowCounts] = defaultdict(dict)
    for intervention, setting, partner_id, dropped, block, window, *numbers in db.execute(
        f"""SELECT intervention, setting, partner_id, dropped, block, window, {", ".join(Count._fields)}
        FROM measurements WHERE checkpoint_id = ? AND context_id = ? ORDER BY 1, 2, 3, 4, 5, 6""",
        [checkpoint["id"], context["id"]],
    ):
        if partner_id is None or partner_id in partners:
            by_condition[intervention, setting, partners.get(partner_id), dropped, block][window] = Count(*numbers)
    for counts in by_condition.values():
        if None not in counts and len(counts) == context["windows"]:
            counts[None] = _total(list(counts.values()))
    return by_condition


def _total(counts: list[Count]) -> Count:
    sums: list[Any] = [None if None in column else sum(column) for column in zip(*counts, strict=True)]
    return Count(*sums)


def _like_with_like(ours: WindowCounts, theirs: WindowCounts) -> dict[int | None, tuple[Count, Count]]:
    """Pair the windows that both sides have, and under None their totals, where those say more."""
    pairs = {window: (count, theirs[window]) for window, count in ours.items() if window in theirs}
    if totals := pairs.pop(None, None):
        covered = sum(count.positions for count, _ in pairs.values())
        if not pairs or covered < totals[0].positions == totals[1].positions:
            pairs[None] = totals
    return pairs


def _judge(place: Mapping[str, Any], pairs: dict[int | None, tuple[Count, Count]]) -> dict[str, Any]:
    """Return one entry of "blocks". The worst window decides, so that opposite errors cannot cancel."""
    verdicts = {window: _verdict(*pair) for window, pair in pairs.items()}
    ours, theirs = pairs.get(None) or (_total([pair[side] for pair in pairs.values()]) for side in (0, 1))
    return {
        **place,
        "verdict": max(verdicts.values(), key=VERDICTS.index),
        "windows": None if None in pairs else len(pairs),
        "conflicting_windows": [x for x, verdict in verdicts.items() if verdict == "conflict" and x is not None],
        "here": ours._asdict(),
        "there": theirs._asdict(),
    }


def _verdict(ours: Count, theirs: Count) -> str:
    """Judge two counts of disagreements.

    A side with d clear disagreements and u ambiguous positions admits any count from d to d + u. An import may have
    neither number.
    """
    if ours.positions != theirs.positions:
        return "conflict"
    low, high = sorted((ours.disagreements, theirs.disagreements))
    if low == high:
        return "equal"
    for d, u in ((side.clear_disagreements, side.ambiguous) for side in (ours, theirs)):
        if d is not None and u is not None and d <= low and high <= d + u:
            return "admissible"
    return "conflict"
