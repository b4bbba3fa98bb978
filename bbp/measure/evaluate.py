"""Evaluating checkpoints: the work behind `bbp eval`."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError, log_warnings, printable
from bbp.core.settings import Evaluation, Experiment, Resources
from bbp.inputs.checkpoints.order import Source
from bbp.inputs.checkpoints.sources import DEMO_STEPS, demo_folder, demo_seed
from bbp.inputs.data import demo_text
from bbp.inputs.data.reading import TextReader
from bbp.inputs.launchers import Shard
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.measuring import measuring, recording_failure
from bbp.measure.perturb import perturb_trajectory
from bbp.measure.planning import Plan
from bbp.measure.progress import Failures, ProgressBar, amount_missing
from bbp.measure.unused import Unused, refuse_unused, unused_options
from bbp.measure.windows import WindowCutter
from bbp.store import catalog, measurements
from bbp.store.database import Database, job_lock, open_database, transaction
from bbp.store.measurements import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestedProfiles:
    """The profiles that one evaluation asked for, by name."""

    trajectory: str
    run: str
    domains: list[str]
    checkpoints: list[str]


@dataclass
class Evaluated(Failures):
    """What came of some evaluations: the profiles that they asked for, and the failures on the way."""

    profiles: list[RequestedProfiles] = field(default_factory=list)
    failed_at: dict[str, str] = field(default_factory=dict)  # those of single checkpoints, by their addresses


class _Run:
    """The checkpoints of one training run that this process is to measure, and the windows to measure them on."""

    def __init__(self, plan: Plan, cutter: WindowCutter, sources: list[Source], label: str) -> None:
        self.plan = plan
        self.sources = sources
        self.label = label  # what its failures begin with
        self.cutter = cutter
        self.windows = self.cutter.windows()
        self.conditions = plan.conditions(plan.layout.blocks, plan.layout.image_blocks)

    def register(self, path: Path) -> None:
        """Enter the run and its work into the database."""
        with open_database(path, create=True) as db:
            self.trajectory, self.contexts = self.plan.register(db, self.windows, self.sources)
            with transaction(db):
                for tasks in self.tasks(db).values():
                    for task in tasks:
                        measurements.request(db, task)

    def tasks(self, db: Database) -> dict[Source, list[Task]]:
        """Give each checkpoint's tasks, one for each domain, with the checkpoint as it is stored now."""
        evaluation = self.plan.evaluation
        stored = {x.name: x for x in catalog.checkpoints(db, self.trajectory, evaluation.run)}
        return {
            source: [
                Task(stored[source.name], x, self.conditions, per_token=evaluation.per_token) for x in self.contexts
            ]
            for source in self.sources
        }

    def require_agreement(self, earlier: "_Run") -> None:
        """Refuse a run that conflicts with an earlier one, whose unmeasured work registering would replace."""
        mine = self._claims()
        theirs = earlier._claims()
        if clashes := sorted(subject for subject in mine.keys() & theirs.keys() if mine[subject] != theirs[subject]):
            raise BbpError(f"Two runs of {self.plan.name} differ in {clashes[0]}. Give each a trajectory of its own.")

    def _claims(self) -> dict[str, object]:
        evaluation = self.plan.evaluation
        cause = "one has another text, another tokenizer or other settings"
        return {
            "their dtype or their number of blocks": (evaluation.dtype, self.plan.layout.blocks),
            **{f"the windows of domain {name}: {cause}": x.sha256 for name, (x, _) in self.windows.items()},
            **{f"checkpoint {x.name} of run {evaluation.run}": (x.address, x.order) for x in self.sources},
            **{f"the checkpoint at {x.order} (stage, step) of run {evaluation.run}": x.name for x in self.sources},
        }


def run_evaluations(
    path: Path,
    evaluations: Sequence[Evaluation],
    resources: Resources,
    shard: Shard,
    *,
    reader: TextReader | None = None,
    arrived: Collection[str] | None = None,
) -> Evaluated:
    """Measure whatever the database lacks of these evaluations.

    A checkpoint's failure stops only that checkpoint. One that all would share stops only their trajectory. While
    training goes on, `arrived` has the addresses of the checkpoints to measure.
    """
    outcome = Evaluated()
    reader = reader or TextReader()
    stopped = set()
    runs: list[_Run] = []
    unused: Unused = {}
    announced: set[tuple[str, ...]] = set()
    with job_lock(path):
        for evaluation in evaluations:
            reader.check(evaluation)
        _train_demos(evaluations)
        # All runs are registered first, so that mistakes show at once and `bbp status` knows all the work.
        for number, evaluation in enumerate(evaluations):
            label = f"{evaluation.trajectory}, run {evaluation.run}: " if len(evaluations) > 1 else ""
            try:
                plan = Plan(path, evaluation, resources)
                sources = [x for x in shard.share(plan.sources, number) if arrived is None or x.address in arrived]
                cutter = WindowCutter(plan, reader)
                if arrived is None:  # else the checkpoint that an option is for may be yet to come
                    own = unused_options(plan, cutter.used_before_writing())
                    unused = {x: own[x] for x in own if number == 0 or x in unused}  # by every run of a study
                    refuse_unused(unused if number == len(evaluations) - 1 else {})
                run = _Run(plan, cutter, sources, label)
                for earlier in runs:
                    if earlier.plan.name == plan.name:
                        run.require_agreement(earlier)
                run.register(path)
                runs.append(run)
            except BbpError as error:
                outcome.note(label, error)
        log_warnings(outcome.failures if runs else ())  # else they are about to be raised
        for run in runs:
            if run.plan.name in stopped:
                continue
            plan = run.plan
            failures_before = len(outcome.failures)
            domains = list(run.windows)
            names = [source.name for source in run.sources]
            outcome.profiles.append(RequestedProfiles(plan.name, plan.evaluation.run, domains, names))
            with open_database(path) as db:
                loader = CheckpointLoader(db, run.trajectory, plan.resources, plan.evaluation, announced)
                try:
                    _measure_run(loader, run, outcome, is_training=arrived is not None)
                    if shard.count == 1 and len(outcome.failures) == failures_before:
                        for name in plan.evaluation.perturbations:
                            experiment = Experiment(name, run=plan.evaluation.run, domains=tuple(domains))
                            perturb_trajectory(loader, experiment, outcome)
                except BbpError as error:
                    loader.fetcher.abandon()
                    outcome.note(run.label, error)
                    stopped.add(plan.name)
    if runs and shard.count > 1 and not any(run.sources for run in runs):
        log.info("There are more shards than checkpoints, and this one has none.")
    if shard.count > 1 and any(evaluation.perturbations for evaluation in evaluations):
        log.info("Shards leave out the perturbations. After bbp merge, run the study once more for those.")
    return outcome


def _measure_run(loader: CheckpointLoader, run: _Run, outcome: Evaluated, *, is_training: bool) -> None:
    """Measure each checkpoint that lacks something, while the next one downloads."""
    db = loader.db
    tasks = run.tasks(loader.db)
    # Training deletes the oldest first. Otherwise the ends come first, so that a partial sweep is useful.
    in_turn = run.sources if is_training else dict.fromkeys(run.sources[:1] + run.sources[-1:] + run.sources)
    amounts = {source: amount for source in in_turn if (amount := amount_missing(db, tasks[source]))}
    title = run.label.rstrip(": ") or run.plan.name
    with ProgressBar(sum(amounts.values()), title) as bar:
        for source, following in zip_longest(amounts, list(amounts)[1:]):
            checkpoint = tasks[source][0].checkpoint
            goal = bar.n + amounts[source]
            bar.set_description_str(printable(f"{title}, {source.name}"), refresh=False)
            try:
                with recording_failure(db, "eval", checkpoint), loader.fetched(checkpoint, source.address) as files:
                    if following:
                        loader.fetch_ahead(tasks[following][0].checkpoint, following.address)
                    run.cutter.require_same_tokens(files.snapshot, run.contexts)
                    with measuring(loader, "eval", checkpoint, files, run.contexts, run.conditions) as measurer:
                        for task in tasks[source]:
                            measurer.fill(task, bar)
                if is_training:
                    log.info(f"Measured {source.name}.")
            except CheckpointError as error:
                outcome.failed_at[source.address] = message = f"{run.label}{source.name} failed: {error}"
                outcome.failures.append(message)
                bar.total -= goal - bar.n
                if following and not is_training:  # else it is about to be printed anyway
                    log.warning(message)


def _train_demos(evaluations: Iterable[Evaluation]) -> None:
    """Pretrain the tiny models of the demo, if an evaluation names one that is not in the cache yet."""
    seeds = {demo_seed(source) for evaluation in evaluations for source in evaluation.sources}
    if folders := {x: demo_folder(x) for x in seeds if x is not None and not demo_folder(x).exists()}:
        from bbp.engine.loading.demo import train_demos

        with ProgressBar(DEMO_STEPS[-1], "Pretraining the demo") as bar:
            train_demos(folders, DEMO_STEPS, [demo_text.training_part(name) for name in demo_text.NAMES], bar.advance)
