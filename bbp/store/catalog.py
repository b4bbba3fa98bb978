"""Trajectories, contexts and checkpoints. A name is bound to its identity once it has measurements."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, WeightsChanged
from bbp.core.steps import Place
from bbp.core.weights import Fingerprint
from bbp.core.windows import Items, Window, Windows
from bbp.store.database import Database, insert


@dataclass(frozen=True)
class Trajectory:
    """A model's series of checkpoints, as a row of the `trajectories` table."""

    id: int
    name: str
    blocks: int
    dtype: str | None
    note: str | None
    revision: int
    was_moved: bool = False
    image_blocks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Origin:
    """Where a context's windows came from."""

    text_source: str
    text_sha256: str
    text_tokens: int
    tokenizer_source: str
    tokenizer_sha256: str
    text_options: str | None = None
    role: str | None = None  # in a pruning: selection, report or long
    given_name: str | None = None  # in a pruning: what the user calls the text or task

    @property
    def options(self) -> dict[str, Any]:
        """The settings that the windows were cut with, and `read_as`, which says in words what was taken."""
        return dict(json.loads(self.text_options or "{}"))


@dataclass(frozen=True)
class Context:
    """The windows of one text or task that all of a trajectory's checkpoints are measured on."""

    id: int
    domain: str
    windows: Windows
    origin: Origin


@dataclass(frozen=True)
class Checkpoint:
    """A row of the `checkpoints` table, and whether it has any measurement."""

    id: int
    run: str
    name: str
    stage: int
    step: int
    source: str | None
    hub_commit: str | None
    weights_sha256: str | None
    config_sha256: str | None
    is_measured: bool
    companions: str | None = None
    placement: str = "name"

    @property
    def place(self) -> Place:
        """Its place in training. If it came from no file, its step was given by whoever imported or recorded it."""
        is_given = self.source is None and self.placement == "name"
        return Place(self.stage, self.step, "given" if is_given else self.placement)

    def pinned_commit(self, address: str) -> str | None:
        """Give the commit that a measured revision stays at, wherever its branch has moved since."""
        return self.hub_commit if self.is_measured and self.source == address else None


def trajectories(db: Database, name: str | None = None) -> list[Trajectory]:
    rows = db.query("SELECT * FROM trajectories WHERE name = coalesce(?, name) ORDER BY name", [name])
    return [Trajectory(image_blocks=tuple(json.loads(row.pop("image_blocks"))), **row) for row in rows]


def require_trajectories(db: Database, name: str | None) -> list[Trajectory]:
    if named := trajectories(db, name):
        return named
    if names := [trajectory.name for trajectory in trajectories(db)]:
        raise BbpError(f"No trajectory {name!r}. The database has: {', '.join(names)}.")
    raise BbpError("The database has no measurements. Run bbp eval or bbp import first.")


def chosen_trajectories(db: Database, names: Sequence[str]) -> list[Trajectory]:
    """Give the trajectories of these names in their order, or all if there is no name."""
    return [x for name in names for x in require_trajectories(db, name)] or require_trajectories(db, None)


def require_one_trajectory(db: Database, name: str | None) -> Trajectory:
    named = require_trajectories(db, name)
    if len(named) > 1:
        raise BbpError(f"Name a trajectory with --trajectory. The database has: {', '.join(x.name for x in named)}.")
    return named[0]


def require_checkpoints(db: Database, trajectory: Trajectory, run: str | None) -> list[Checkpoint]:
    if stored := checkpoints(db, trajectory, run):
        return stored
    if runs := dict.fromkeys(checkpoint.run for checkpoint in checkpoints(db, trajectory)):
        raise BbpError(f"{trajectory.name} has no run {run!r}. It has: {', '.join(runs)}.")
    raise BbpError(f"{trajectory.name} has no checkpoints.")


def checkpoints(db: Database, trajectory: Trajectory, run: str | None = None) -> list[Checkpoint]:
    """List the checkpoints of one run or of all, by run and in training order."""
    return _checkpoints(db, "trajectory_id = ? AND run = coalesce(?, run)", [trajectory.id, run])


def _checkpoints(db: Database, where: str, parameters: list[Any]) -> list[Checkpoint]:
    rows = db.query(
        f"""SELECT id, run, name, stage, step, source, hub_commit, weights_sha256, config_sha256, companions, placement,
            EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = k.id) AS is_measured
        FROM checkpoints k WHERE {where} ORDER BY run, stage, step""",
        parameters,
    )
    return [Checkpoint(**row) for row in rows]


def contexts(db: Database, trajectory: Trajectory) -> dict[str, Context]:
    """Give each domain's context. Imported domains have no token ids, and are left out."""
    by_domain = {}
    query = "SELECT * FROM contexts WHERE trajectory_id = ? AND context_sha256 IS NOT NULL ORDER BY id"
    for row in list(db.query(query, [trajectory.id])):
        stored = db.execute(
            "SELECT token_start, token_ids, layout FROM windows WHERE context_id = ? ORDER BY window", [row["id"]]
        ).fetchall()
        (starts, blobs, layouts) = zip(*stored, strict=True)
        seeds = tuple(json.loads(row["text_seeds"]))
        tokens = [np.frombuffer(ids, "<i4").astype(np.int64) for ids in blobs]
        if row["kind"] == "text":
            windows = Windows(seeds, starts, np.stack(tokens), tuple(json.loads(row["opening"])))
        else:
            windows = Items.of(row["kind"], seeds[0], starts, list(map(Window.from_layout, tokens, layouts)))
        origin = Origin(**{key: row[key] for key in Origin.__annotations__})
        by_domain[row["domain"]] = Context(row["id"], row["domain"], windows, origin)
    return by_domain


def is_measured(db: Database, trajectory: Trajectory) -> bool:
    return any(checkpoint.is_measured for checkpoint in checkpoints(db, trajectory))


def measured_domains(db: Database, trajectory: Trajectory) -> set[str]:
    query = """SELECT DISTINCT domain FROM contexts c JOIN checkpoints k USING (trajectory_id) WHERE trajectory_id = ?
        AND EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = k.id AND context_id = c.id)"""
    return {domain for (domain,) in db.execute(query, [trajectory.id])}


def register_trajectory(
    db: Database, name: str, blocks: int, dtype: str | None, note: str | None, image_blocks: Sequence[int] = ()
) -> Trajectory:
    """Find or add a trajectory. `dtype` is None for imported measurements, which never mix with bbp's own."""
    for stored in trajectories(db, name):
        if (stored.blocks, stored.dtype, stored.image_blocks) != (blocks, dtype, tuple(image_blocks)):
            if is_measured(db, stored):
                raise BbpError(trajectory_conflict(stored, blocks, dtype))
            db.execute("DELETE FROM trajectories WHERE id = ?", [stored.id])
        elif note and note != stored.note:
            db.execute("UPDATE trajectories SET note = ? WHERE id = ?", [note, stored.id])
    if not trajectories(db, name):
        about = {"name": name, "blocks": blocks, "dtype": dtype, "note": note}
        insert(db, "trajectories", about | {"image_blocks": json.dumps(image_blocks)})
    return trajectories(db, name)[0]


def mark_moved(db: Database, trajectory: Trajectory) -> None:
    db.execute("UPDATE trajectories SET was_moved = 1 WHERE id = ? AND NOT was_moved", [trajectory.id])


def trajectory_conflict(stored: Trajectory, blocks: int, dtype: str | None) -> str:
    if stored.dtype is None and dtype is not None:
        difference = "holds imported measurements, whose windows are unknown"
    elif dtype is None and stored.dtype is not None:
        difference = "was measured here, and imported rows cannot join it"
    elif stored.dtype != dtype:
        difference = f"was measured with dtype {stored.dtype}, not {dtype}"
    else:
        difference = f"has {stored.blocks} blocks, not {blocks}"
    return f"Trajectory {stored.name} {difference}. Use another --trajectory or --db."


def register_context(db: Database, trajectory: Trajectory, domain: str, windows: Windows, origin: Origin) -> Context:
    """Find or add a domain's windows. Other windows are replaced, unless they have measurements."""
    if stored := contexts(db, trajectory).get(domain):
        if stored.windows.sha256 == windows.sha256:
            if origin.role and not stored.origin.role:
                db.table("contexts").update(stored.id, {"role": origin.role, "given_name": origin.given_name})
            return Context(stored.id, domain, windows, origin)
        if db.execute("SELECT 1 FROM measurements WHERE context_id = ? LIMIT 1", [stored.id]).fetchone():
            raise BbpError(
                f"Domain {domain} of {trajectory.name} was measured on other windows. Use another name for it."
            )
        db.execute("DELETE FROM contexts WHERE id = ?", [stored.id])
    columns = {"trajectory_id": trajectory.id, "domain": domain, "windows": len(windows), **vars(origin)}
    items = windows.contents if isinstance(windows, Items) else ()
    columns |= {"length": None if items else windows.length, "text_seeds": json.dumps(windows.seeds)}
    columns |= {"bos": next(iter(windows.opening), None), "opening": json.dumps(windows.opening), "kind": windows.kind}
    context_id = insert(db, "contexts", {**columns, "context_sha256": windows.sha256})
    stored_as: list[Any] = [(np.concatenate(x.sequences), x.layout) for x in items]
    stored_as = stored_as or [(ids, None) for ids in windows.tokens]
    for number, (start, (tokens, layout)) in enumerate(zip(windows.starts, stored_as, strict=True)):
        seed, index = divmod(number, windows.per_seed)
        row = [context_id, number, windows.seeds[seed], index, start, tokens.astype("<i4").tobytes(), layout]
        db.execute("INSERT INTO windows VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    return Context(context_id, domain, windows, origin)


def register_checkpoint(
    db: Database,
    trajectory: Trajectory,
    run: str,
    name: str,
    order: tuple[int, int],
    source: str | None,
    placement: str = "name",
) -> Checkpoint:
    """Find or add a checkpoint, and refuse one whose name and step conflict with those of a stored one."""
    key = {"trajectory_id": trajectory.id, "run": run, "name": name}
    rivals = "trajectory_id = ? AND run = ? AND (name = ? OR (stage = ? AND step = ?))"
    stored = {x.name: x for x in _checkpoints(db, rivals, [trajectory.id, run, name, *order])}
    for other in stored.values():
        if ((other.stage, other.step) == order) != (other.name == name):
            raise BbpError(
                f"Run {run} of {trajectory.name} has {other.name} at step {other.step}, which conflicts with"
                f" {name} at step {order[1]}. Use another run name, or another database."
            )
    if name not in stored:
        insert(
            db, "checkpoints", {**key, "stage": order[0], "step": order[1], "source": source, "placement": placement}
        )
    elif source != stored[name].source and not stored[name].is_measured:
        db.execute("UPDATE checkpoints SET source = ?, hub_commit = NULL WHERE id = ?", [source, stored[name].id])
    return _checkpoints(db, rivals, [trajectory.id, run, name, *order])[0]


def make_room(db: Database, trajectory: Trajectory, run: str, name: str, order: tuple[int, int]) -> None:
    """Forget another checkpoint at this step if nothing of it was measured: a mistyped name, say."""
    db.execute(
        """DELETE FROM checkpoints WHERE trajectory_id = ? AND run = ? AND name <> ? AND stage = ? AND step = ?
        AND NOT EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = checkpoints.id)""",
        [trajectory.id, run, name, *order],
    )


def move_checkpoints(db: Database, trajectory: Trajectory, run: str, places: Mapping[str, Place]) -> None:
    """Give checkpoints new places, which makes the trajectory's results stale. Call this in a transaction."""
    stored = [checkpoint for checkpoint in checkpoints(db, trajectory, run) if checkpoint.name in places]
    moving = [checkpoint for checkpoint in stored if checkpoint.place.order != places[checkpoint.name].order]
    for checkpoint in moving:  # out of each other's way first, since no two may share a place even for a moment
        db.execute("UPDATE checkpoints SET stage = -id WHERE id = ?", [checkpoint.id])
    for checkpoint in moving:
        order = places[checkpoint.name].order
        make_room(db, trajectory, run, checkpoint.name, order)
        db.execute("UPDATE checkpoints SET stage = ?, step = ? WHERE id = ?", [*order, checkpoint.id])
    for checkpoint in stored:
        if (placement := places[checkpoint.name].placement) != checkpoint.placement:
            db.execute("UPDATE checkpoints SET placement = ? WHERE id = ?", [placement, checkpoint.id])


def bind_weights(
    db: Database, checkpoint: Checkpoint, fingerprint: Fingerprint, source: str, commit: str | None
) -> None:
    """Record what a checkpoint's files hold, refusing a change under its measurements."""
    new: dict[str, Any] = {"weights_sha256": fingerprint.weights, "config_sha256": fingerprint.config}
    for column, what in (("weights_sha256", "weights"), ("config_sha256", "config.json")):
        old = getattr(checkpoint, column)
        if old not in (None, new[column]):
            if checkpoint.is_measured:
                raise WeightsChanged(
                    f"The {what} of {checkpoint.name} changed since it was measured (sha256 {old[:12]} at"
                    f" {checkpoint.source}, now {new[column][:12]}). Use another --run, --trajectory or --db,"
                    " or remove its measurements with"
                    f" bbp forget --run {checkpoint.run} --checkpoint {checkpoint.name}."
                )
            db.execute("DELETE FROM update_sizes WHERE checkpoint_id = ?", [checkpoint.id])
    new |= {"source": source, "hub_commit": commit, "companions": fingerprint.companions}
    if any(getattr(checkpoint, column) != value for column, value in new.items()):
        db.table("checkpoints").update(checkpoint.id, {**new, "shards": json.dumps(fingerprint.files)})


def cached_checksums(db: Database) -> dict[str, tuple[str, str]]:
    return {path: (signature, sha256) for path, signature, sha256 in db.execute("SELECT * FROM file_checksums")}


def cache_checksums(db: Database, checksums: Mapping[str, tuple[str, str]]) -> None:
    for path, entry in checksums.items() - cached_checksums(db).items():
        db.execute("INSERT OR REPLACE INTO file_checksums VALUES (?, ?, ?)", [path, *entry])
