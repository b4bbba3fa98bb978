"""`bbp compare`"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bbp.cli.options import db_option, json_option
from bbp.core.errors import BbpError
from bbp.report.table_formats import text_table

if TYPE_CHECKING:
    from bbp.store.compare import Compared, Comparison

CONFLICTS_SHOWN = 20


@click.command("compare", short_help="Check a re-execution's counts against this database's.")
@click.argument("other", metavar="OTHER.db", type=click.Path(dir_okay=False, path_type=Path))
@json_option
@db_option
def command(db: Path, other: Path, as_json: bool) -> None:
    """Say for each block whether the two databases' disagreement counts are equal, admissible or in conflict.

    A difference is admissible if near-ties between the top two logits can explain it. Fails on a
    conflict, where weights, token ids or dtype differ, and where nothing can be compared.
    """
    from bbp.store.compare import compare

    found = compare(db, other)
    if as_json:
        click.echo(json.dumps(_as_json(found), indent=2))
    elif found.blocks:
        click.echo(_as_text(found))
    if found.differences:
        more = f" So do {len(found.differences) - 1} more; --json lists them." if found.differences[1:] else ""
        raise BbpError(f"{found.differences[0]}{more} Repeat the measurement with the same inputs.")
    if not found.blocks:
        raise BbpError(
            f"Nothing to compare: {db} and {other} share no window or whole profile with the same trajectory, run,"
            " domain and step. bbp status lists each one's."
        )
    if conflicts := found.count("conflict"):
        raise BbpError(f"{conflicts:,} of {len(found.blocks):,} counts conflict: near-ties do not explain them.")


def _as_json(found: "Comparison") -> dict[str, Any]:
    from bbp.store.compare import VERDICTS

    return {
        **{verdict: found.count(verdict) for verdict in VERDICTS},
        "not_compared": dict(zip(("here", "there"), found.not_compared, strict=True)),
        "differences": found.differences,
        "blocks": [
            {
                **x.place._asdict(),
                "verdict": x.verdict,
                "windows": x.windows,
                "conflicting_windows": x.conflicting_windows,
                "here": x.ours._asdict(),
                "there": x.theirs._asdict(),
            }
            for x in found.blocks
        ],
    }


def _as_text(found: "Comparison") -> str:
    from bbp.store.compare import VERDICTS

    tallies: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for x in found.blocks:
        tallies[x.place.trajectory, x.place.intervention, x.place.block][x.verdict] += 1
    rows = [[*map(str, key), *(f"{tallies[key][verdict]:,}" for verdict in VERDICTS)] for key in sorted(tallies)]
    parts = [text_table(["trajectory", "intervention", "block", *VERDICTS], rows, left=2)]
    if conflicts := [x for x in found.blocks if x.verdict == "conflict"]:
        header = ["conflict in", "run", "domain", "checkpoint", "intervention", "windows", "block", "here", "there"]
        parts.append(text_table(header, [_conflict_row(x) for x in conflicts[:CONFLICTS_SHOWN]], left=6))
        if len(conflicts) > CONFLICTS_SHOWN:
            parts[-1] += f"\nand {len(conflicts) - CONFLICTS_SHOWN:,} more, which --json lists."
    parts.append("Counts: " + ", ".join(f"{found.count(verdict):,} {verdict}" for verdict in VERDICTS) + ".")
    if any(found.not_compared):
        parts[-1] += " Not compared: {:,} here, {:,} there.".format(*found.not_compared)
    return "\n\n".join(parts)


def _conflict_row(x: "Compared") -> list[str]:
    place = x.place
    intervention = place.intervention + ("" if place.setting is None else f":{place.setting:.15g}")
    windows = ",".join(map(str, x.conflicting_windows[:5])) + (",..." if x.conflicting_windows[5:] else "")
    counts = (f"{side.disagreements}/{side.positions}" for side in (x.ours, x.theirs))
    names = [place.trajectory, place.run, place.domain, place.checkpoint, intervention]
    return [*names, windows or "pooled", str(place.block), *counts]
