"""`bbp compare`"""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import db_option, json_option
from bbp.cli.output import echo
from bbp.core.errors import BbpError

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

    comparison = compare(db, other)
    blocks = comparison["blocks"]
    differences = comparison["differences"]
    if as_json:
        echo(json.dumps(comparison, indent=2))
    elif blocks:
        echo(_as_text(comparison))
    if differences:
        more = f" So do {len(differences) - 1} more; --json lists them." if differences[1:] else ""
        raise BbpError(f"{differences[0]}{more} Repeat the measurement with the same inputs.")
    if not blocks:
        raise BbpError(
            f"Nothing to compare: {db} and {other} share no window or whole profile with the same trajectory, run,"
            " domain and step. bbp status lists each one's."
        )
    if conflicts := comparison["conflict"]:
        raise BbpError(f"{conflicts:,} of {len(blocks):,} counts conflict: near-ties do not explain them.")


def _as_text(comparison: dict[str, Any]) -> str:
    from bbp.store.compare import VERDICTS

    tallies: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for block in comparison["blocks"]:
        tallies[block["trajectory"], block["intervention"], block["block"]][block["verdict"]] += 1
    rows = [[*map(str, key), *(f"{tallies[key][verdict]:,}" for verdict in VERDICTS)] for key in sorted(tallies)]
    parts = [text_table(["trajectory", "intervention", "block", *VERDICTS], rows, left=2)]
    if conflicts := [block for block in comparison["blocks"] if block["verdict"] == "conflict"]:
        header = ["conflict in", "run", "domain", "checkpoint", "intervention", "windows", "block", "here", "there"]
        parts.append(text_table(header, [_conflict_row(x) for x in conflicts[:CONFLICTS_SHOWN]], left=6))
        if len(conflicts) > CONFLICTS_SHOWN:
            parts[-1] += f"\nand {len(conflicts) - CONFLICTS_SHOWN:,} more, which --json lists."
    parts.append("Counts: " + ", ".join(f"{comparison[verdict]:,} {verdict}" for verdict in VERDICTS) + ".")
    if any(comparison["not_compared"].values()):
        parts[-1] += " Not compared: {here:,} here, {there:,} there.".format(**comparison["not_compared"])
    return "\n\n".join(parts)


def _conflict_row(block: dict[str, Any]) -> list[str]:
    intervention = block["intervention"] + ("" if block["setting"] is None else f":{block['setting']:.15g}")
    windows = ",".join(map(str, block["conflicting_windows"][:5])) + (
        ",..." if block["conflicting_windows"][5:] else ""
    )
    counts = ("{disagreements}/{positions}".format(**block[side]) for side in ("here", "there"))
    names = [block[column] for column in ("trajectory", "run", "domain", "checkpoint")]
    return [*names, intervention, windows or "pooled", str(block["block"]), *counts]
