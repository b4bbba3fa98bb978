"""Reading a trajectory's profiles as arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from bbp.core.interventions import Intervention
from bbp.core.metrics import RESPONSES
from bbp.core.profiles import CheckpointStep, Floats, ProfileSeries, Sums
from bbp.store.catalog import Trajectory
from bbp.store.database import Database, snapshot


@dataclass
class Series:
    """One run on one domain: a field for each stored metric, and what had to be left out of it."""

    run: str
    domain: str
    fields: dict[str, ProfileSeries] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class _Profile:
    """Column 0 holds positions, and the rest each response's total; NaN where it is not stored."""

    pooled: Floats  # [block, column]
    windows: Floats | None  # [block, window, column]


def read_series(db: Database, trajectory: Trajectory, intervention: Intervention) -> list[Series]:
    """By run and domain. Only whole profiles count: every block, on every window."""
    blocks = intervention.blocks(trajectory.blocks)
    totals = ", ".join(f"{name} * positions" for name in RESPONSES[1:])
    found: dict[tuple[str, str], dict[CheckpointStep, _Profile | None]] = defaultdict(dict)
    with snapshot(db):
        places = db.execute(
            """SELECT run, domain, k.name, stage, step, k.id, c.id, windows
            FROM checkpoints k JOIN contexts c USING (trajectory_id) WHERE trajectory_id = ?
            ORDER BY length(run), run, c.id, stage, step""",
            [trajectory.id],
        ).fetchall()
        for run, domain, name, stage, step, checkpoint_id, context_id, windows in places:
            key = [checkpoint_id, context_id, intervention.name, intervention.span or -1, blocks.start, blocks.stop]
            where = "checkpoint_id = ? AND context_id = ? AND intervention = ? AND coalesce(setting, -1) = ?"
            where += " AND block >= ? AND block < ?"
            rows = db.execute(
                f"""SELECT window IS NULL, positions, disagreements, {totals} FROM measurements
                WHERE {where} ORDER BY 1, block, window""",
                key,
            ).fetchall()
            if rows or db.execute(f"SELECT 1 FROM requests WHERE {where}", key).fetchone():
                found[run, domain][CheckpointStep(name, stage, step)] = _profile(rows, len(blocks), windows)
    return [_series(run, domain, profiles, tuple(blocks)) for (run, domain), profiles in found.items()]


def _profile(rows: Sequence[Any], blocks: int, windows: int) -> _Profile | None:
    tables = {is_pooled: np.array(list(own), np.float64)[:, 1:] for is_pooled, own in groupby(rows, lambda x: x[0])}
    by_window = (
        tables[0].reshape(blocks, windows, -1) if windows and len(tables.get(0, ())) == blocks * windows else None
    )
    pooled = tables[1] if len(tables.get(1, ())) == blocks else None
    if by_window is None:
        return None if pooled is None else _Profile(pooled, None)
    summed = by_window.sum(1)
    if pooled is None:
        return _Profile(summed, by_window)
    return _Profile(np.where(np.isnan(pooled), summed, pooled), by_window)


def _series(run: str, domain: str, profiles: dict[CheckpointStep, _Profile | None], blocks: tuple[int, ...]) -> Series:
    series = Series(run, domain)
    for column, metric in enumerate(RESPONSES, 1):
        whole = {}
        for moment, profile in profiles.items():
            if profile is None:
                series.left_out[metric].append(f"{moment.name}, which is not measured on every block and window")
            elif np.isnan(profile.pooled[:, column]).any():
                series.left_out[metric].append(f"{moment.name}, which has no {metric}")
            else:
                whole[moment] = profile
        if not whole:
            continue
        pooled = np.array([profile.pooled for profile in whole.values()])
        covered = {
            x.name: p.windows
            for x, p in whole.items()
            if p.windows is not None and not np.isnan(p.windows[..., column]).any()
        }
        windows, reason = None, ""
        if len(covered) < len(whole):
            lacking = ", ".join(moment.name for moment in whole if moment.name not in covered)
            reason = f"window counts are missing at {lacking}" if covered else "there are no window counts"
        elif (stacked := np.array(list(covered.values()))).shape[2] < 2:
            reason = "there is only one window"
        else:
            windows = Sums(stacked[..., column], stacked[..., 0])
        sums = Sums(pooled[..., column], pooled[..., 0])
        series.fields[metric] = ProfileSeries(run, domain, metric, tuple(whole), blocks, sums, windows, reason)
    return series
