"""The controlled experiments on a pair of checkpoints: the work behind `bbp perturb`."""

from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Experiment, Resources
from bbp.inputs.checkpoints.addresses import is_local
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.failures import Failures
from bbp.measure.measuring import measuring
from bbp.measure.progress import amount_missing, progress_bar
from bbp.store import catalog, measurements
from bbp.store.database import Database, job_lock, open_database, transaction
from bbp.store.measurements import Task
from bbp.store.pairs import choose_pair, evaluated_checkpoints


@dataclass(frozen=True)
class Coverage:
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
    """On the named trajectory, or on each that has two evaluated checkpoints."""
    with open_database(path) as db, job_lock(path):
        trajectories = catalog.require_trajectories(db, name)
        coverage = [
            x
            for trajectory in trajectories
            for x in perturb_trajectory(db, trajectory, experiment, resources, failures)
        ]
    if not coverage and not failures.failures:
        wanted = " and ".join(experiment.pair) if experiment.pair else "two checkpoints"
        raise BbpError(
            f"Nothing to perturb: no chosen run has {wanted} evaluated here on a chosen domain."
            " Run bbp eval first; bbp status lists the names."
        )
    return coverage


def perturb_trajectory(
    db: Database, trajectory: catalog.Trajectory, experiment: Experiment, resources: Resources, failures: Failures
) -> list[Coverage]:
    """A failure stops only its own pair of checkpoints."""
    conditions = experiment.conditions(trajectory.blocks)
    pairs: dict[tuple[catalog.Checkpoint, catalog.Checkpoint], list[catalog.Context]] = {}
    for domain, context in catalog.contexts(db, trajectory).items():
        for run, evaluated in evaluated_checkpoints(db, trajectory, domain).items():
            pair = choose_pair(evaluated, experiment.pair)
            if pair and experiment.run in (None, run) and domain in (experiment.domains or [domain]):
                if experiment.name == "directions" and experiment.shift % context.windows.length == 0:
                    raise BbpError(
                        f"A shift of {experiment.shift} in windows of {context.windows.length} gives every position"
                        " its own direction back. Choose another --shift."
                    )
                pairs.setdefault(pair, []).append(context)
    coverage = []
    for (early, final), contexts in pairs.items():
        early_tasks, final_tasks = (
            [Task(own, context, conditions, partner, per_token=True) for context in contexts]
            for own, partner in ((early, final), (final, early))
        )
        try:
            _measure_pair(CheckpointLoader(db, trajectory, resources), experiment.name, early_tasks, final_tasks)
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
    """The common target needs both checkpoints' sizes, so the early one is loaded twice."""
    db = loader.db
    for tasks in (early, final):
        if amount_missing(db, tasks):
            _require_weights(tasks[0].checkpoint)  # before the request, which would show as missing for good
    with transaction(db):
        for task in (*early, *final):
            measurements.request_only(db, task)
    if not (amount := amount_missing(db, [*early, *final])):
        return
    with progress_bar(amount, f"{job} {loader.trajectory.name} run {early[0].checkpoint.run}") as bar:
        for tasks, perturbs in ((early, False), (final, True), (early, True)):
            checkpoint = tasks[0].checkpoint
            lacks_sizes = any(measurements.windows_without_sizes(db, checkpoint, task.context) for task in tasks)
            if lacks_sizes or (perturbs and amount_missing(db, tasks)):
                with measuring(loader, job, tasks) as measurer:
                    for task in tasks:
                        measurer.gather_sizes(task.context)
                        if perturbs:
                            measurer.fill(task, bar)


def _require_weights(checkpoint: catalog.Checkpoint) -> None:
    cure = "Choose two checkpoints that are still on disk with --pair EARLY FINAL"
    if checkpoint.source is None:
        raise CheckpointError(f"{checkpoint.name} was recorded during training, so bbp has no weights for it. {cure}.")
    if is_local(checkpoint.source) and not Path(checkpoint.source).exists():
        raise CheckpointError(
            f"{checkpoint.source} is gone. {cure}. If it has only moved, run bbp eval on the new folder first."
        )
