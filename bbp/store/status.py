"""What is done, missing and failed, and what a reader of the numbers must be told."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from bbp.core.groups import grouped
from bbp.core.metrics import NEAR_CHANCE
from bbp.core.windows import padding_warning
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.measurements import work_query
from bbp.store.reorder import order_faults

AMBIGUITY_WARNING = 0.05


def progress(db: Database) -> list[dict[str, Any]]:
    """Count the window measurements that exist and that are missing, for each checkpoint and intervention."""
    return list(
        db.query(
            f"""SELECT t.name AS trajectory, k.run, k.name AS checkpoint, k.step, intervention,
                count(DISTINCT context_id) AS domains, sum(done) AS done, sum(asked * lacking) AS missing,
                EXISTS (SELECT 1 FROM failures WHERE checkpoint_id = k.id) AND sum(asked * lacking) > 0 AS failed
            FROM ({work_query("TRUE")})
            JOIN checkpoints k ON k.id = checkpoint_id JOIN trajectories t ON t.id = k.trajectory_id
            GROUP BY k.id, intervention ORDER BY t.name, k.run, k.stage, k.step, intervention"""
        )
    )


def failures(db: Database) -> list[dict[str, Any]]:
    return list(
        db.query(
            """SELECT t.name AS trajectory, k.run, k.name AS checkpoint, job, time, message
            FROM failures JOIN checkpoints k ON k.id = checkpoint_id JOIN trajectories t ON t.id = k.trajectory_id
            ORDER BY t.name, k.run, k.stage, k.step"""
        )
    )


def notes(db: Database) -> dict[str, str]:
    return dict(db.execute("SELECT name, note FROM trajectories WHERE note IS NOT NULL ORDER BY name").fetchall())


def warnings(db: Database, trajectory: str | None = None, *, with_failures: bool = True) -> list[str]:
    """List what a reader must know about the data of one trajectory, or of all. Failures may name folders."""
    finders = [_order, _duplicates, _ambiguity, _padding, _chance]
    if with_failures:
        finders.append(_failed)
    return [
        f"{stored.name}: {warning}"
        for stored in catalog.trajectories(db, trajectory)
        for finder in finders
        for warning in finder(db, stored)
    ]


def _order(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    for fault in order_faults(db, trajectory).values():
        yield f"{fault}. Until then, the analyses leave the run out."


def _duplicates(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    rows = db.execute(
        "SELECT run, name, weights_sha256, shards FROM checkpoints WHERE trajectory_id = ? AND shards IS NOT NULL"
        " ORDER BY run, stage, step",
        [trajectory.id],
    ).fetchall()
    several_runs = len({run for run, *_ in rows}) > 1
    labelled = [(f"{name} (run {run})" if several_runs else name, *checksums) for run, name, *checksums in rows]
    same_weights = grouped((weights, label) for label, weights, _ in labelled)
    same_shard = grouped(
        (x, (label, weights)) for label, weights, shards in labelled for x in json.loads(shards).values()
    )
    for labels in same_weights.values():
        if len(labels) > 1:
            yield f"{' and '.join(labels)} have IDENTICAL WEIGHTS. Within a run, the analyses use only the first."
    sharing = (tuple(x for x, _ in group) for group in same_shard.values() if len({x for _, x in group}) > 1)
    for group in dict.fromkeys(sharing):
        yield f"{' and '.join(group)} SHARE A WEIGHT SHARD. Unless those weights were frozen, one is mislabelled."


def _ambiguity(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    rows = db.execute(
        """SELECT 1.0 * sum(ambiguous) / sum(positions) AS share, k.name
        FROM checkpoints k JOIN measurements ON checkpoint_id = k.id
        WHERE trajectory_id = ? AND intervention = 'bypass'
        GROUP BY k.id, context_id HAVING share > ? ORDER BY share DESC""",
        [trajectory.id, AMBIGUITY_WARNING],
    ).fetchall()
    if rows:
        yield (
            f"up to {rows[0][0]:.0%} of positions are ambiguous ({rows[0][1]}): their top two logits lie within"
            " rounding, so disagreement depends on the hardware. float32 resolves more of them."
        )


def _padding(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    for context in catalog.contexts(db, trajectory).values():
        # The indentation and tables of bbp's own texts are no padding, and the user could not remove them.
        is_own = context.origin.text_source.endswith(("demo-code", "demo-general"))  # also "one half of" one
        if not is_own and (warning := padding_warning(context.windows, context.domain)):
            yield warning


def _chance(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    """Warn where a run's last checkpoint does not predict the text, which is how most misread files show."""
    for last in {x.run: x for x in catalog.checkpoints(db, trajectory) if x.is_measured}.values():
        for domain, loss, vocabulary in db.execute(
            """SELECT domain, avg(intact_nll), max(json_extract(environment, '$.vocabulary'))
            FROM measurements JOIN contexts c ON c.id = context_id JOIN executions e ON e.id = execution_id
            WHERE checkpoint_id = ? AND partner_id IS NULL AND c.kind <> 'task' GROUP BY c.id""",
            [last.id],
        ).fetchall():
            if vocabulary and loss and loss >= NEAR_CHANCE * math.log(vocabulary):
                yield (
                    f"{last.name}, the last checkpoint of run {last.run}, predicts {domain} no better than chance, or"
                    f" hardly: its loss is {loss:.2f} nats, and guessing gives {math.log(vocabulary):.2f}. Either the"
                    " model is untrained or has diverged, or the tokenizer, the ids or the weights are probably not"
                    " the right ones."
                )


def _failed(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    for run, name, job, message in db.execute(
        "SELECT run, name, job, message FROM failures JOIN checkpoints k ON k.id = checkpoint_id"
        " WHERE trajectory_id = ? ORDER BY run, stage, step",
        [trajectory.id],
    ).fetchall():
        yield f"{job} of {name} (run {run}) failed: {message}"


def provenance(db: Database) -> dict[str, list[dict[str, Any]]]:
    """Give tables that say where the numbers came from, by title. They are for sharing, and name no folder."""
    queries = {
        "Checkpoints": """SELECT t.name AS trajectory, run, k.name AS checkpoint, step, dtype, source,
                substr(hub_commit, 1, 12) AS "commit", substr(weights_sha256, 1, 12) AS weights
            FROM checkpoints k JOIN trajectories t ON t.id = trajectory_id ORDER BY t.name, run, stage, step""",
        "Texts": """SELECT t.name AS trajectory, domain, kind, text_source AS text, text_tokens AS tokens, windows,
                length, nullif(trim(opening, '[]'), '') AS bos, substr(context_sha256, 1, 12) AS context
            FROM contexts JOIN trajectories t ON t.id = trajectory_id ORDER BY t.name, domain""",
        "Checks": """SELECT t.name AS trajectory, job, c.name AS "check", sum(passed) AS passed,
                sum(NOT passed) AS failed, max(value) AS worst, max(bound) AS bound
            FROM checks c JOIN checkpoints k ON k.id = checkpoint_id JOIN trajectories t ON t.id = trajectory_id
            GROUP BY 1, 2, 3""",
        "Environments": """SELECT min(started) AS first_use, device, environment FROM executions
            WHERE id IN (SELECT execution_id FROM measurements) GROUP BY device, environment ORDER BY 1""",
    }
    tables = {title: list(db.query(query)) for title, query in queries.items()}
    for row in (*tables["Checkpoints"], *tables["Texts"]):
        row |= {name: without_folders(row[name]) for name in ("source", "text") if row.get(name)}
    for row in tables["Environments"]:
        environment = json.loads(row["environment"])
        environment |= {"weights": without_folders(environment["weights"])} if "weights" in environment else {}
        row["environment"] = json.dumps(environment)
    return tables


def without_folders(text: str) -> str:
    """Cut a path down to its last name. It must be the only one, and end the text, since it may hold spaces."""
    return re.sub(r"(?<!\S)(?:[A-Za-z]:)?[/\\](?:.*[/\\])?", "", text, count=1, flags=re.DOTALL)
