"""Reading a trajectory's profiles as arrays."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from bbp.core.interventions import KINDS, Intervention
from bbp.core.metrics import RESPONSES
from bbp.core.profiles import CheckpointStep, Floats, MetricSums, ProfileSeries
from bbp.store.catalog import Trajectory
from bbp.store.database import Database

_TOTALS = ", ".join(f"{name} * positions" for name in (*RESPONSES[1:], "intact_nll"))
_PLACE = """checkpoint_id = ? AND context_id = ? AND intervention = ? AND coalesce(setting, -1) = ?
    AND block >= ? AND block < ?"""


@dataclass
class StoredProfiles:
    """One run on one domain: a series for each stored metric, and what had to be left out of it."""

    run: str
    domain: str
    by_metric: dict[str, ProfileSeries] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    intact_nll: dict[CheckpointStep, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _CheckpointSums:
    """One checkpoint's sums. Column 0 holds positions, then comes each response's total, and last the intact NLL's.

    What is not stored is NaN.
    """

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
    blocks, stored = intervention.blocks(trajectory.blocks), []
    places = db.execute(
        """SELECT run, domain, k.name, stage, step, k.id, c.id, windows
        FROM checkpoints k JOIN contexts c USING (trajectory_id) WHERE trajectory_id = ? AND run = coalesce(?, run)
        ORDER BY length(run), run, c.id, stage, step""",
        [trajectory.id, run],
    ).fetchall()
    for (run_name, domain), checkpoints in groupby(places, lambda place: place[:2]):
        profiles = {}
        for _, _, name, stage, step, checkpoint_id, context_id, windows in checkpoints:
            if name in without:
                continue
            key = [checkpoint_id, context_id, intervention.name, intervention.span or -1, blocks.start, blocks.stop]
            rows = db.execute(
                f"""SELECT window IS NULL, positions, disagreements, {_TOTALS} FROM measurements
                WHERE {_PLACE} ORDER BY block, window""",
                key,
            ).fetchall()
            if rows:
                profiles[CheckpointStep(name, stage, step)] = _profile(np.array(rows, np.float64), len(blocks), windows)
            elif db.execute(f"SELECT 1 FROM requests WHERE {_PLACE}", key).fetchall():
                profiles[CheckpointStep(name, stage, step)] = None
        if profiles:
            stored.append(_by_metric(run_name, domain, profiles, tuple(blocks)))
    return stored


def measured_interventions(db: Database, trajectory: Trajectory) -> list[Intervention]:
    """List the interventions with any measurement, in the order of `KINDS`. `ends` says that block 0 has one."""
    rows = db.execute(
        """SELECT intervention, coalesce(setting, -1), min(block) = 0 FROM measurements
        WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = ?) GROUP BY 1, 2 ORDER BY 2""",
        [trajectory.id],
    ).fetchall()
    return [
        Intervention(name, int(span) if span > 0 else None, bool(ends))
        for kind in KINDS
        for name, span, ends in rows
        if name == kind
    ]


def _profile(table: Floats, blocks: int, windows: int) -> _CheckpointSums | None:
    """Make a profile of a table [row, column], if it is whole. A first column marks the rows pooled over windows."""
    is_pooled = table[:, 0] == 1
    pooled, by_window = table[is_pooled, 1:], table[~is_pooled, 1:]
    if not windows or len(by_window) != blocks * windows:
        return _CheckpointSums(pooled, None) if len(pooled) == blocks else None
    by_window = by_window.reshape(blocks, windows, -1)
    summed = by_window.sum(1)
    return _CheckpointSums(np.where(np.isnan(pooled), summed, pooled) if len(pooled) == blocks else summed, by_window)


def _by_metric(
    run: str, domain: str, profiles: dict[CheckpointStep, _CheckpointSums | None], blocks: tuple[int, ...]
) -> StoredProfiles:
    """Join the checkpoints' profiles into a series for each metric. An unfinished profile is None."""
    stored = StoredProfiles(run, domain)
    for checkpoint, profile in profiles.items():
        if profile is not None and np.isfinite(profile.pooled[0, -1]):
            stored.intact_nll[checkpoint] = float(profile.pooled[0, -1] / profile.pooled[0, 0])
    positions: dict[tuple[CheckpointStep, ...], Floats] = {}  # metrics at the same checkpoints share one array
    for column, metric in enumerate(RESPONSES, 1):
        whole = {}
        for checkpoint, profile in profiles.items():
            if profile is None:
                stored.left_out[metric].append(f"{checkpoint.name}, which is not measured on every block and window")
            elif np.isnan(profile.pooled[:, column]).any():
                stored.left_out[metric].append(f"{checkpoint.name}, which has no {metric}")
            else:
                whole[checkpoint] = profile
        if not whole:
            continue
        checkpoints, pooled = tuple(whole), np.array([profile.pooled for profile in whole.values()])
        covered = {
            x.name: p.windows
            for x, p in whole.items()
            if p.windows is not None and not np.isnan(p.windows[..., column]).any()
        }
        windows, reason = None, ""
        if len(covered) < len(whole):
            lacking = ", ".join(checkpoint.name for checkpoint in whole if checkpoint.name not in covered)
            reason = f"window counts are missing at {lacking}" if covered else "there are no window counts"
        elif covered[checkpoints[0].name].shape[1] < 2:
            reason = "there is only one window"
        else:
            if checkpoints not in positions:
                positions[checkpoints] = np.array([x[..., 0] for x in covered.values()])
            windows = MetricSums(np.array([x[..., column] for x in covered.values()]), positions[checkpoints])
        sums = MetricSums(pooled[..., column], pooled[..., 0])
        stored.by_metric[metric] = ProfileSeries(run, domain, metric, checkpoints, blocks, sums, windows, reason)
    return stored
