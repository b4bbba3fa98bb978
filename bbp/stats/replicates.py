"""Do independent training runs change the same way?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.options import Options
from bbp.stats.ordering import spearman, why_unranked
from bbp.stats.resampling import REPLICATE_SEED, Statistic, left_out, over_runs, row


def on_common_checkpoints(members: Sequence[ProfileSeries], unit: str) -> tuple[list[ProfileSeries], list[Estimate]]:
    """Changes compare only over one stretch of training. `unit` is run or domain."""
    several = [series for series in members if len(series.checkpoints) > 1]
    if not several:
        raise Unsupported("it needs two checkpoints")
    orders = {tuple(x.order for x in series.checkpoints) for series in several}
    if unit == "run" and len(orders) > 1 and not all(x.has_true_step for series in several for x in series.checkpoints):
        raise Unsupported("the runs have different checkpoints, and no steps in their names to match them by")
    common = set.intersection(*({x.order for x in series.checkpoints} for series in several))
    if len(common) < 2 or (unit == "domain" and len(several) < 2):
        raise Unsupported(f"the {unit}s do not have two steps in common")
    notes = []
    for series in members:
        lost = [x.name for x in series.checkpoints if x.order not in common]
        if len(series.checkpoints) < 2:
            notes.append(left_out(f"{unit} {getattr(series, unit)} has only one checkpoint"))
        elif lost:
            notes.append(
                left_out(f"{', '.join(lost)} of {unit} {getattr(series, unit)}: another {unit} lacks that step")
            )
    return [series.at(common) for series in several], notes


def replicates(members: Sequence[ProfileSeries], options: Options) -> Iterator[Estimate]:
    """The runs of one domain, in one metric."""
    members, notes = on_common_checkpoints(members, "run")
    yield from notes
    changes, first = np.array([series.delta.mean() for series in members]), members[0]
    if len(members) > 1:
        statistics = [_constant(change) for change in changes]
        mean_change = over_runs(statistics, 1, options, REPLICATE_SEED).row(0, "endpoint_change", "")
        yield replace(mean_change, note=f"{first.checkpoints[-1].name} against {first.checkpoints[0].name}")
    elif windows := first.windows:

        def change(weights: Floats) -> Floats:
            return np.asarray(windows[-1].weighted(weights).minus(windows[0].weighted(weights)).mean(1, keepdims=True))

        estimates = over_runs([change], windows.totals.shape[-1], options, REPLICATE_SEED)
        yield replace(estimates.row(0, "endpoint_change", ""), estimate=float(changes[0]))
    else:
        yield row("endpoint_change", changes[0], note=f"no interval: {first.no_windows}")
    yield row("runs_rising", np.count_nonzero(changes > 0))
    yield row("runs", len(members))

    # Where runs have the same positions, summing their totals keeps ties exact.
    totals, positions = (np.array([getattr(x.pooled, name) for x in members]) for name in ("totals", "positions"))
    profiles = totals / positions
    mean = totals.sum(0) / positions.sum(0) if (positions == positions[0]).all() else profiles.mean(0)
    run_rhos = spearman(profiles[:, 0], profiles[:, -1])
    why = why_unranked(next((x for x in members if x.is_flat[[0, -1]].any()), first), (0, -1))
    yield row("endpoint_rho", spearman(mean[0], mean[-1]), why)
    yield row("median_run_rho", np.median(run_rhos), why)
    for index, series in enumerate(members):
        yield row("run_change", changes[index], part=series.run)
        yield row("run_rho", run_rhos[index], why_unranked(series, (0, -1)), part=series.run)
        if len(members) > 1:
            yield row("leave_one_out_change", np.delete(changes, index).mean(), part=series.run)
        for checkpoint, profile in zip(first.checkpoints, profiles[index], strict=True):
            yield row("run_response", profile.mean(), part=series.run, checkpoint=checkpoint.name)


def _constant(value: float) -> Statistic:
    return lambda weights: np.full((len(weights), 1), value)
