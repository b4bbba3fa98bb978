"""Which stored checkpoints are no evidence of what training does, so that the analyses must leave them out."""

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile

from bbp.core.groups import grouped
from bbp.core.metrics import NEAR_CHANCE
from bbp.store import catalog
from bbp.store.catalog import Checkpoint, Trajectory
from bbp.store.database import Database
from bbp.store.profiles import StoredProfiles, from_environment
from bbp.store.reorder import order_faults

Reasons = dict[str, str]  # by a checkpoint's name, a phrase that can follow "Left out:"


def screened_out(
    db: Database, trajectory: Trajectory, profiles: Sequence[StoredProfiles], *, keep_untrained: bool = False
) -> dict[str, Reasons]:
    """Give for each run the checkpoints to leave out, and why. `profiles` are the trajectory's."""
    faults = order_faults(db, trajectory)
    vocabulary = from_environment(db, trajectory, "vocabulary")
    reasons: dict[str, Reasons] = {}
    last_models: dict[Hashable, str] = {}
    for run, of_run in grouped((x.run, x) for x in profiles).items():
        whole = {x.name for stored in of_run for series in stored.by_metric.values() for x in series.checkpoints}
        checkpoints = [x for x in catalog.checkpoints(db, trajectory, run) if x.name in whole]
        marks = marks_of(checkpoints, of_run)
        last_marks = marks[checkpoints[-1].name] if checkpoints else []
        if originals := {last_models.setdefault(mark, run) for mark in last_marks} - {run}:
            faults.setdefault(run, f"run {run}, which ends with the same model as run {min(originals)}")
        if run in faults:
            reasons[run] = dict.fromkeys(whole, faults[run])
            continue
        reasons[run] = dict(_repeats(marks)) | dict(_mislabelled(db, checkpoints))
        if vocabulary and not keep_untrained:
            reasons[run] |= _untrained([x.name for x in checkpoints if x.name not in reasons[run]], of_run, vocabulary)
    return reasons


def marks_of(checkpoints: Sequence[Checkpoint], profiles: Sequence[StoredProfiles]) -> dict[str, list[Hashable]]:
    """Give each checkpoint the values by which the same model is known again.

    A checksum misses equal weights in another dtype or beside other tensors, and a monitor's records have none. So
    each KL profile counts too, to more digits than two models would share.
    """
    marks: dict[str, list[Hashable]] = {x.name: [x.weights_sha256] if x.weights_sha256 else [] for x in checkpoints}
    for series in (x.by_metric["kl"] for x in profiles if "kl" in x.by_metric):
        for checkpoint, profile, is_flat in zip(series.checkpoints, series.profiles, series.is_flat, strict=True):
            if not is_flat:
                marks[checkpoint.name].append((series.domain, *(f"{x:.6e}" for x in profile)))
    return marks


def _repeats(marks: dict[str, list[Hashable]]) -> Iterator[tuple[str, str]]:
    first_with: dict[Hashable, str] = {}
    for name, own in marks.items():
        if earlier := {first_with.setdefault(mark, name) for mark in own} - {name}:
            yield name, f"{name}, whose weights are identical to those of {min(earlier)}"


def _mislabelled(db: Database, checkpoints: Sequence[Checkpoint]) -> Iterator[tuple[str, str]]:
    """Find checkpoints that hold a shard of a later one. Frozen weights would be the same in those between, too."""
    places = {x.id: place for place, x in enumerate(checkpoints)}
    query = "SELECT id, shards FROM checkpoints WHERE shards NOT NULL AND id IN (SELECT value FROM json_each(?))"
    files = {number: json.loads(shards) for number, shards in db.execute(query, [json.dumps(list(places))])}
    for (file, _), holders in grouped((x, places[number]) for number in files for x in files[number].items()).items():
        *earlier, last = (checkpoints[place] for place in sorted(holders))
        for checkpoint in earlier:
            between = (files.get(x.id, {}).get(file) for x in checkpoints[places[checkpoint.id] : places[last.id]])
            if checkpoint.weights_sha256 != last.weights_sha256 and len(set(between) - {None}) > 1:
                yield checkpoint.name, f"{checkpoint.name}, whose {file} is that of the later {last.name}"


def _untrained(names: Sequence[str], profiles: Sequence[StoredProfiles], vocabulary: int) -> Reasons:
    """Find the leading checkpoints that predict every text no better than chance, if two others remain."""
    texts = [x for x in profiles if "accuracy" not in x.by_metric] or profiles
    series = [x.by_metric["intact_nll"] for x in texts if "intact_nll" in x.by_metric]
    losses = grouped((at.name, loss) for x in series for at, loss in zip(x.checkpoints, x.profiles[:, 0], strict=True))
    leading = list(takewhile(lambda x: min(losses.get(x, [0])) >= NEAR_CHANCE * math.log(vocabulary), names))
    if len(names) - len(leading) < 2:
        return {}
    return {x: f"{x}, which predicts no better than chance (--untrained takes it in)" for x in leading}


def copied_from(db: Database, trajectory: Trajectory) -> list[str]:
    """Name the older trajectories with the same weights. One shared checkpoint is ordinary, such as a base model."""
    rows = db.execute(
        """SELECT t.name FROM checkpoints own JOIN checkpoints other USING (weights_sha256)
        JOIN trajectories t ON t.id = other.trajectory_id
        WHERE own.trajectory_id = ? AND t.id < own.trajectory_id
        GROUP BY t.id HAVING count(DISTINCT own.weights_sha256) > 1 ORDER BY t.name""",
        [trajectory.id],
    )
    return [name for (name,) in rows]
