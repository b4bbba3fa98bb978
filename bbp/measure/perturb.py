"""The controlled experiments on a pair of checkpoints: the work behind `bbp perturb`."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.core.checks import Check
from bbp.core.errors import BbpError, CheckpointError, log_once
from bbp.core.interventions import BYPASS
from bbp.core.settings import Experiment, Resources
from bbp.core.windows import Batch
from bbp.inputs.checkpoints.addresses import is_local
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.measuring import Measurer, measuring, recording_failure
from bbp.measure.progress import Failures, ProgressBar, amount_missing
from bbp.store import catalog, measurements
from bbp.store.database import Database, job_lock, open_database, transaction
from bbp.store.measurements import Task
from bbp.store.pairs import choose_pair, evaluated_checkpoints
from bbp.store.profiles import read_profiles
from bbp.store.screening import screened_out

if TYPE_CHECKING:
    from bbp.engine.profiler import CheckedValues


@dataclass(frozen=True)
class Coverage:
    """How many positions an experiment measured on one run and domain, and how many it left out as too small."""

    trajectory: str
    run: str
    domain: str
    early: str
    final: str
    positions: int
    excluded: int


def perturb(
    path: Path, name: str | None, experiment: Experiment, resources: Resources, failures: Failures
) -> list[Coverage]:
    """Run the experiment on the named trajectory, or on each that has two evaluated checkpoints."""
    with open_database(path) as db, job_lock(path):
        trajectories = catalog.require_trajectories(db, name)
        if unknown := set(experiment.domains) - {name for x in trajectories for name in catalog.contexts(db, x)}:
            raise BbpError(f"No domain {min(unknown)!r}. Check the name in --domain.")
        coverage = [
            x
            for trajectory in trajectories
            for x in perturb_trajectory(CheckpointLoader(db, trajectory, resources), experiment, failures)
        ]
    if not coverage and not failures.failures:
        wanted = " and ".join(experiment.pair) if experiment.pair else "two different checkpoints"
        raise BbpError(
            f"Nothing to perturb: no chosen run has {wanted} evaluated here on a chosen text."
            " Run bbp eval first; bbp status lists the names."
        )
    return coverage


def perturb_trajectory(loader: CheckpointLoader, experiment: Experiment, failures: Failures) -> list[Coverage]:
    """Run the experiment on one pair of checkpoints of each run. A failure stops only its own pair."""
    db = loader.db
    trajectory = loader.trajectory
    conditions = experiment.conditions(trajectory.blocks, trajectory.image_blocks)
    pairs: dict[tuple[catalog.Checkpoint, catalog.Checkpoint], list[catalog.Context]] = {}
    unfit = {} if experiment.pair else screened_out(db, trajectory, read_profiles(db, trajectory, BYPASS))
    for domain, context in catalog.contexts(db, trajectory).items():
        for run, evaluated in evaluated_checkpoints(db, trajectory, domain).items():
            pair = choose_pair([x for x in evaluated if x.name not in unfit.get(run, ())], experiment.pair)
            if pair and experiment.run in (None, run) and domain in (experiment.domains or [domain]):
                if context.windows.kind != "text":
                    log_once(logging.INFO, f"Leaving out {domain}, because the experiments need whole windows of text.")
                    continue
                if experiment.name == "directions" and experiment.shift % context.windows.length == 0:
                    raise BbpError(
                        f"A shift of {experiment.shift} in windows of {context.windows.length} gives every position"
                        " its own direction back. Choose another --shift."
                    )
                pairs.setdefault(pair, []).append(context)
    coverage = []
    for (early, final), contexts in pairs.items():
        early_tasks, final_tasks = (
            [Task(checkpoint, context, conditions, partner, per_token=True) for context in contexts]
            for checkpoint, partner in ((early, final), (final, early))
        )
        try:
            _measure_pair(loader, experiment.name, early_tasks, final_tasks)
        except BbpError as error:
            failures.note(f"{trajectory.name}, run {early.run}: ", error)
            continue
        for task in early_tasks:
            rows = [row for windows in measurements.stored_rows(db, task).values() for row in windows.values()]
            kept, excluded = (sum(row[column] for row in rows) for column in ("positions", "excluded"))
            coverage.append(
                Coverage(trajectory.name, early.run, task.context.domain, early.name, final.name, kept, excluded)
            )
    return coverage


def _measure_pair(loader: CheckpointLoader, job: str, early: list[Task], final: list[Task]) -> None:
    """Measure both checkpoints' tasks. Each needs the other's update sizes, so the early one is loaded twice."""
    db = loader.db
    for tasks in (early, final):
        if amount_missing(db, tasks):
            _require_weights(tasks[0].checkpoint)  # before the request, which would show as missing for good
    with transaction(db):
        for task in (*early, *final):
            measurements.request_only(db, task)
    if not (amount := amount_missing(db, [*early, *final])):
        return
    with ProgressBar(amount, f"{job} {loader.trajectory.name} run {early[0].checkpoint.run}") as bar:
        for tasks, perturbs in ((early, False), (final, True), (early, True)):
            checkpoint = tasks[0].checkpoint
            contexts = [task.context for task in tasks]
            lacks_sizes = any(measurements.windows_without_sizes(db, checkpoint, context) for context in contexts)
            if not lacks_sizes and not (perturbs and amount_missing(db, tasks)):
                continue
            with (
                recording_failure(db, job, checkpoint),
                loader.fetched(checkpoint, checkpoint.source or "") as files,
                measuring(loader, job, checkpoint, files, contexts, tasks[0].conditions) as measurer,
            ):
                for task in tasks:
                    _save_update_sizes(db, measurer, task)
                    if perturbs:
                        measurer.fill(task, bar, partial(_perturbed, db, measurer, task))


def _save_update_sizes(db: Database, measurer: Measurer, task: Task) -> None:
    """Store how large each block's update is at each position, for the windows that lack it."""
    checkpoint = task.checkpoint
    context = task.context
    profiler = measurer.profiler
    if windows := measurements.windows_without_sizes(db, checkpoint, context):
        measurer.check_method(context)
        for batch, sizes in profiler.in_batches(context.windows.batch(windows), profiler.update_sizes):
            measurer.save_checks([Check("finite_logits", float(np.count_nonzero(~np.isfinite(sizes))), 0)])
            measurements.save_update_sizes(db, checkpoint, context, batch.windows, sizes)


def _perturbed(db: Database, measurer: Measurer, task: Task, batch: Batch, **options: Any) -> "CheckedValues":
    """Measure a batch at the sizes that both checkpoints of the task's pair allow."""
    pair = filter(None, (task.checkpoint, task.partner))
    sizes, partner_sizes = (measurements.update_sizes(db, x, task.context, batch.windows) for x in pair)
    return measurer.profiler.measure_batch(batch, pair_sizes=(sizes, partner_sizes), **options)


def _require_weights(checkpoint: catalog.Checkpoint) -> None:
    cure = "Choose two checkpoints that are still on disk with --pair EARLY FINAL"
    if checkpoint.source is None:
        raise CheckpointError(f"{checkpoint.name} was recorded during training, so bbp has no weights for it. {cure}.")
    if is_local(checkpoint.source) and not Path(checkpoint.source).exists():
        raise CheckpointError(
            f"{checkpoint.source} is gone. {cure}. If it has only moved, run bbp eval on the new folder first."
        )
