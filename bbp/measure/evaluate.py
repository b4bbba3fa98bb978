"""Evaluating checkpoints: the work behind `bbp eval`."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation, Experiment, Resources
from bbp.core.windows import Windows
from bbp.inputs.checkpoints.order import Source
from bbp.inputs.checkpoints.sources import DEMO_STEPS, demo_folder, demo_seed
from bbp.inputs.launchers import Shard
from bbp.inputs.text import demo_text
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.failures import Failures
from bbp.measure.measuring import measuring
from bbp.measure.perturb import perturb_trajectory
from bbp.measure.planning import Plan
from bbp.measure.progress import amount_missing, progress_bar
from bbp.measure.register import register_run
from bbp.measure.texts import TextReader, WindowCutter
from bbp.store import catalog, measurements
from bbp.store.database import job_lock, open_database, transaction
from bbp.store.measurements import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiles:
    """Those that one evaluation asked for."""

    trajectory: str
    run: str
    domains: list[str]
    checkpoints: list[str]


@dataclass
class Outcome(Failures):
    profiles: list[Profiles] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    plan: Plan
    cutter: WindowCutter
    windows: Mapping[str, tuple[Windows, catalog.Origin]]
    share: list[Source]
    label: str  # what its failures begin with


def run_evaluations(
    path: Path,
    evaluations: Sequence[Evaluation],
    resources: Resources,
    shard: Shard,
    *,
    reader: TextReader | None = None,
    only: str | None = None,
) -> Outcome:
    """A checkpoint's failure stops only that checkpoint, and one that all would share only their trajectory.

    `only` is the address of the one checkpoint to measure now.
    """
    outcome, runs, stopped = Outcome(), [], set()
    with job_lock(path):
        reader = reader or TextReader()
        for evaluation in evaluations:
            reader.check(evaluation)
        _train_demos(evaluations)
        # All runs are entered first, so that mistakes show at once and `bbp status` knows all the work.
        for number, evaluation in enumerate(evaluations):
            label = f"{evaluation.trajectory}, run {evaluation.run}: " if len(evaluations) > 1 else ""
            try:
                plan = Plan(path, evaluation, resources)
                cutter = WindowCutter(plan, reader)
                share = [x for x in shard.share(plan.sources, number) if only in (None, x.address)]
                run = _Run(plan, cutter, cutter.windows(), share, label)
                with _entered(path, run):
                    runs.append(run)
            except BbpError as error:
                outcome.note(label, error)
        for failure in outcome.failures if runs else ():
            log.warning(failure)
        for run in runs:
            try:
                if run.plan.name not in stopped:
                    _evaluate_run(path, run, outcome, with_perturbations=shard.count == 1)
            except BbpError as error:
                outcome.note(run.label, error)
                if not isinstance(error, CheckpointError):
                    stopped.add(run.plan.name)
    if runs and shard.count > 1 and not any(run.share for run in runs):
        log.info("There are more shards than checkpoints, and this one has none.")
    if shard.count > 1 and any(evaluation.perturbations for evaluation in evaluations):
        log.info("Shards leave out the perturbations. After bbp merge, run the study once more for those.")
    return outcome


def _train_demos(evaluations: Iterable[Evaluation]) -> None:
    seeds = {demo_seed(source) for evaluation in evaluations for source in evaluation.sources}
    if folders := {x: demo_folder(x) for x in seeds if x is not None and not demo_folder(x).exists()}:
        from bbp.engine.demo import train_demos

        with progress_bar(DEMO_STEPS[-1], "Pretraining the demo") as bar:
            train_demos(folders, DEMO_STEPS, [demo_text.training_part(name) for name in demo_text.NAMES], bar.update)


@contextmanager
def _entered(path: Path, run: _Run) -> Iterator[tuple[CheckpointLoader, dict[Source, list[Task]]]]:
    """The open database, with the run and its work entered."""
    conditions, per_token = run.plan.conditions(run.plan.blocks), run.plan.evaluation.per_token
    with open_database(path, create=True) as db:
        loader, contexts, checkpoints = register_run(db, run.plan, run.windows, run.share)
        work = {
            source: [Task(checkpoint, context, conditions, per_token=per_token) for context in contexts]
            for source, checkpoint in zip(run.share, checkpoints, strict=True)
        }
        with transaction(db):
            for tasks in work.values():
                for task in tasks:
                    measurements.request(db, task)
        yield loader, work


def _evaluate_run(path: Path, run: _Run, outcome: Outcome, *, with_perturbations: bool) -> None:
    plan, evaluation, domains = run.plan, run.plan.evaluation, list(run.windows)
    with _entered(path, run) as (loader, work):
        outcome.profiles.append(Profiles(plan.name, evaluation.run, domains, [source.name for source in run.share]))
        earlier = len(outcome.failures)
        try:
            _measure_all(loader, run, work, outcome.failures)
        except BbpError:
            loader.fetcher.abandon()
            raise
        if with_perturbations and len(outcome.failures) == earlier:
            for name in evaluation.perturbations:
                experiment = Experiment(name, run=evaluation.run, domains=tuple(domains))
                perturb_trajectory(loader.db, loader.trajectory, experiment, plan.resources, outcome)


def _measure_all(loader: CheckpointLoader, run: _Run, work: Mapping[Source, list[Task]], failures: list[str]) -> None:
    sources = list(work)
    ends_first = dict.fromkeys(sources[:1] + sources[-1:] + sources)  # so that a partial sweep is useful
    amounts = {source: amount for source in ends_first if (amount := amount_missing(loader.db, work[source]))}
    if not amounts:
        return
    pins = [(source.address, work[source][0].checkpoint.pinned_commit(source.address)) for source in amounts]
    title = run.label.rstrip(": ") or run.plan.name
    with progress_bar(sum(amounts.values()), title) as bar, loader.in_series(len(pins)):
        for source, then in zip_longest(amounts, pins[1:]):
            tasks, goal = work[source], bar.n + amounts[source]
            bar.set_description_str(f"{title}, {source.name}", refresh=False)
            try:
                with measuring(loader, "eval", tasks, address=source.address, then=then) as measurer:
                    run.cutter.require_same_tokens(measurer.files.snapshot, tasks)
                    for task in tasks:
                        measurer.fill(task, bar)
            except CheckpointError as error:
                failures.append(f"{run.label}{source.name} failed: {error}")
                bar.total -= goal - bar.n
                if then:  # the last one's is about to be printed anyway
                    log.warning(failures[-1])
