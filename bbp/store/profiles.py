"""Reading a trajectory's profiles as arrays."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bbp.core.groups import grouped
from bbp.core.interventions import KINDS, Intervention
from bbp.core.metrics import DEFINITIONS, ENDS, INTACT_METRICS, METRICS, PROXIES
from bbp.core.profiles import CheckpointStep, Floats, MetricSums, ProfileSeries
from bbp.core.windows import why_dependent
from bbp.store.catalog import Trajectory
from bbp.store.database import Database

# What is summed over the windows. A task's columns follow the others, and are shares of `items`, not of `positions`.
_SUMS = {
    "positions": "positions",
    METRICS[0]: "disagreements",
    **{x: f"{x} * positions" for x in (*METRICS[1:], *PROXIES, *INTACT_METRICS)},
}
_TASK_SUMS = _SUMS | {"items": "1", "accuracy_loss": "intact_accuracy - accuracy", "accuracy": "accuracy"}
_ANSWER_SUMS = _SUMS | {"items": "1", "first_kl": "first_kl", "last_kl": "last_kl"}
_PLACE = """checkpoint_id = ? AND context_id = ? AND intervention = ? AND coalesce(setting, -1) = ?
    AND block IN (SELECT value FROM json_each(?))"""


@dataclass
class StoredProfiles:
    """One run on one domain: a series for each stored metric, and what had to be left out of it."""

    run: str
    domain: str
    by_metric: dict[str, ProfileSeries] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def without(self, reasons: Mapping[str, str]) -> "StoredProfiles":
        """Leave out the checkpoints of these names, each for its reason."""
        kept = StoredProfiles(self.run, self.domain, left_out=deepcopy(self.left_out))
        for metric, series in self.by_metric.items():
            kept.left_out[metric] += dict.fromkeys(reasons[x.name] for x in series.checkpoints if x.name in reasons)
            if orders := {x.order for x in series.checkpoints if x.name not in reasons}:
                kept.by_metric[metric] = series if len(orders) == len(series.checkpoints) else series.at(orders)
        return kept

    @property
    def intact_accuracy(self) -> ProfileSeries:
        """A task's accuracy without any intervention, which is the same at every block."""
        changed = self.by_metric["accuracy"]
        loss = self.by_metric["accuracy_loss"]
        windows = changed.windows and loss.windows and changed.windows.plus(loss.windows)
        return replace(changed, pooled=changed.pooled.plus(loss.pooled), windows=windows)

    def levels(self, metric: str, checkpoints: Sequence[CheckpointStep]) -> Floats:
        """Give a metric that is the same at every block, as [checkpoint], with NaN where it is not stored."""
        series = self.by_metric.get(metric)
        known = dict(zip(series.checkpoints, series.profiles[:, 0], strict=True)) if series else {}
        return np.array([known.get(checkpoint, np.nan) for checkpoint in checkpoints])

    def with_ends(self, metric: str, n_blocks: int) -> ProfileSeries | None:
        """Give the bypass's r_nat or residual_rms, with the first and last blocks' if every checkpoint has those."""
        series = self.by_metric.get(metric)
        first, last = (self.by_metric.get(f"{end}_block_{metric}") for end in ENDS)
        if not (series and first and last) or series.blocks[0] == 0:
            return series
        if not first.checkpoints == series.checkpoints == last.checkpoints:
            return series
        means = np.column_stack([first.profiles[:, 0], series.profiles, last.profiles[:, 0]])
        blocks = (0, *series.blocks, n_blocks - 1)
        return replace(series, blocks=blocks, pooled=MetricSums(means, np.ones_like(means)), windows=None)


@dataclass(frozen=True)
class _CheckpointSums:
    """One checkpoint's sums. The columns are those of `_SUMS` or its like, and what is not stored is NaN."""

    pooled: Floats  # [block, column]
    windows: Floats | None  # [block, window, column]


def read_profiles(
    db: Database,
    trajectory: Trajectory,
    intervention: Intervention,
    *,
    run: str | None = None,
    without: Collection[str] = (),
) -> list[StoredProfiles]:
    """Read the whole profiles of each run and domain, `without` the checkpoints of these names.

    Each profile is a read of its own, so that a job that adds measurements never waits long.
    """
    blocks = intervention.blocks(trajectory.blocks, trajectory.image_blocks)
    stored = []
    places = db.execute(
        """SELECT run, domain, k.name, stage, step, k.id, c.id, windows, c.kind,
            (SELECT iif(accuracy NOT NULL, 'task', iif(last_kl NOT NULL, 'answers', NULL)) FROM measurements
                WHERE checkpoint_id = k.id AND context_id = c.id LIMIT 1)
        FROM checkpoints k JOIN contexts c USING (trajectory_id) WHERE trajectory_id = ? AND run = coalesce(?, run)
        ORDER BY length(run), run, c.id, stage, step""",
        [trajectory.id, run],
    ).fetchall()
    for (run_name, domain), checkpoints in grouped((place[:2], place[2:]) for place in places).items():
        profiles = {}
        kinds = {place[-1] for place in checkpoints}  # by their columns, since an import has no kind
        sums = _TASK_SUMS if "task" in kinds else _ANSWER_SUMS if "answers" in kinds else _SUMS
        unit = "windows" if checkpoints[0][-2] == "text" and sums is _SUMS else "items"
        for name, stage, step, checkpoint_id, context_id, windows, *_ in checkpoints:
            if name in without:
                continue
            key = [checkpoint_id, context_id, intervention.name, intervention.setting or -1, json.dumps(blocks)]
            rows = db.execute(
                f"""SELECT window IS NULL, {", ".join(sums.values())} FROM measurements
                WHERE {_PLACE} ORDER BY block, window""",
                key,
            ).fetchall()
            if rows:
                profiles[CheckpointStep(name, stage, step)] = _profile(np.array(rows, np.float64), len(blocks), windows)
            elif db.execute(f"SELECT 1 FROM requests WHERE {_PLACE}", key).fetchall():
                profiles[CheckpointStep(name, stage, step)] = None
        if profiles:
            stored.append(
                _by_metric(run_name, domain, profiles, tuple(blocks), list(sums), unit, _dependence(db, context_id))
            )
    return stored


def _dependence(db: Database, context_id: int) -> str:
    query = "SELECT token_start, length FROM windows JOIN contexts ON id = context_id WHERE id = ? AND length NOT NULL"
    rows = db.execute(query, [context_id]).fetchall()
    return why_dependent([start for start, _ in rows], rows[0][1]) if rows else ""


def read_most_blocks(
    db: Database, trajectory: Trajectory, intervention: Intervention, **choice: Any
) -> list[StoredProfiles]:
    """Read as `read_profiles` does, but leave out the first and last blocks unless every checkpoint has them."""
    choices = dict.fromkeys((intervention, replace(intervention, ends=False)))
    return max(
        (read_profiles(db, trajectory, x, **choice) for x in choices),
        key=lambda stored: sum(len(x.by_metric[METRICS[0]].checkpoints) for x in stored if x.by_metric),
    )


def from_environment(db: Database, trajectory: Trajectory, key: str, intervention: str = "bypass") -> Any:
    """Give a fact that was stored when this intervention was measured. Imports and earlier releases may lack it."""
    return db.execute(
        """SELECT max(json_extract(environment, ?)) FROM executions WHERE id IN (
            SELECT (SELECT execution_id FROM measurements WHERE checkpoint_id = k.id AND intervention = ? LIMIT 1)
            FROM checkpoints k WHERE trajectory_id = ?)""",
        [f"$.{key}", intervention, trajectory.id],
    ).fetchone()[0]


def not_finite(db: Database, trajectory: Trajectory, run: str) -> list[str]:
    """Name a run's checkpoints that could not be measured because they overflow or hold NaN, in training order."""
    rows = db.execute(
        """SELECT DISTINCT k.name FROM checkpoints k JOIN checks c ON checkpoint_id = k.id
        JOIN failures USING (checkpoint_id, job)
        WHERE trajectory_id = ? AND run = ? AND job = 'eval'
            AND c.name IN ('finite_logits', 'finite_residual') AND NOT passed
        ORDER BY stage, step""",
        [trajectory.id, run],
    )
    return [name for (name,) in rows]


def measured_interventions(db: Database, trajectory: Trajectory) -> list[Intervention]:
    """List the interventions with any measurement, in the order of `KINDS`. `ends` says that block 0 has one."""
    rows = db.execute(
        """SELECT intervention, coalesce(setting, -1), min(block) = 0 FROM measurements
        WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = ?) GROUP BY 1, 2 ORDER BY 2""",
        [trajectory.id],
    ).fetchall()
    return [
        Intervention(name, int(setting) if setting > 0 else None, bool(ends))
        for kind in KINDS
        for name, setting, ends in rows
        if name == kind
    ]


def _profile(table: Floats, blocks: int, windows: int) -> _CheckpointSums | None:
    """Make a profile of a table [row, column], if it is whole. A first column marks the rows pooled over windows."""
    is_pooled = table[:, 0] == 1
    pooled = table[is_pooled, 1:]
    by_window = table[~is_pooled, 1:]
    if not windows or len(by_window) != blocks * windows:
        return _CheckpointSums(pooled, None) if len(pooled) == blocks else None
    by_window = by_window.reshape(blocks, windows, -1)
    summed = by_window.sum(1)
    return _CheckpointSums(np.where(np.isnan(pooled), summed, pooled) if len(pooled) == blocks else summed, by_window)


def _by_metric(
    run: str,
    domain: str,
    profiles: dict[CheckpointStep, _CheckpointSums | None],
    blocks: tuple[int, ...],
    columns: list[str],
    unit: str,
    dependence: str,
) -> StoredProfiles:
    """Join the checkpoints' profiles into a series for each metric. An unfinished profile is None."""
    stored = StoredProfiles(run, domain)
    positions: dict[tuple[object, ...], Floats] = {}  # metrics at the same checkpoints share one array
    for column, metric in ((index, name) for index, name in enumerate(columns) if name in DEFINITIONS):
        whole = {}
        size = columns.index("items") if DEFINITIONS[metric].is_per_item else 0
        for checkpoint, profile in profiles.items():
            if profile is None:
                stored.left_out[metric].append(f"{checkpoint.name}, which is not measured on every block and window")
            elif np.isnan(profile.pooled[:, column]).any():
                stored.left_out[metric].append(f"{checkpoint.name}, which has no {metric}")
            else:
                whole[checkpoint] = profile
        if not whole:
            continue
        checkpoints = tuple(whole)
        pooled = np.array([profile.pooled for profile in whole.values()])
        covered = {
            x.name: p.windows
            for x, p in whole.items()
            if p.windows is not None and not np.isnan(p.windows[..., column]).any()
        }
        windows = None
        reason = dependence
        if len(covered) < len(whole):
            lacking = ", ".join(checkpoint.name for checkpoint in whole if checkpoint.name not in covered)
            reason = f"window counts are missing at {lacking}" if covered else "there are no window counts"
        elif covered[checkpoints[0].name].shape[1] < 2:
            reason = "there is only one window"
        else:
            if (size, checkpoints) not in positions:
                positions[size, checkpoints] = np.array([x[..., size] for x in covered.values()])
            windows = MetricSums(np.array([x[..., column] for x in covered.values()]), positions[size, checkpoints])
        sums = MetricSums(pooled[..., column], pooled[..., size])
        stored.by_metric[metric] = ProfileSeries(run, domain, metric, checkpoints, blocks, sums, windows, reason, unit)
    return stored
