"""Evaluating checkpoints: the work behind `bbp eval`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from bbp.errors import BbpError, CheckpointError
from bbp.inputs.fetching import Snapshot
from bbp.inputs.settings import Evaluation, Experiment, Resources
from bbp.inputs.shards import Shard
from bbp.inputs.sources import DEMO_STEPS, Source, demo_folder, demo_seed, is_folder
from bbp.inputs.text import name_texts, read_text
from bbp.inputs.windows import Windows
from bbp.perturb import perturb_trajectory
from bbp.planning import Plan, tokenizer_near
from bbp.sizes import parse_size
from bbp.store import catalog, measurements
from bbp.store.database import Database, StoreError, job_lock, open_database, transaction
from bbp.store.measurements import Task
from bbp.workshop import Workshop, amount_missing, progress_bar

__all__ = ["evaluate"]

log = logging.getLogger(__name__)


def evaluate(
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    db: str | os.PathLike[str] = "bbp.db",
    texts: Mapping[str, str | os.PathLike[str]] | None = None,
    trajectory: str | None = None,
    run: str | int = "0",
    tokenizer: str | None = None,
    dtype: str = "float32",
    device: str = "auto",
    windows_per_seed: int = 6,
    length: int = 256,
    per_token: bool = False,
    max_memory: str | int | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Measure whatever `db` lacks, as `bbp eval` does. `texts` maps each domain to its text.

    Raises `BbpError` for bad input, and after the others are measured if a checkpoint failed.
    """
    if texts is not None and not isinstance(texts, Mapping):
        raise BbpError("texts maps each domain to its text, as in {'val': 'val.jsonl'}.")
    evaluation = Evaluation(
        (os.fspath(sources),) if isinstance(sources, str | os.PathLike) else tuple(os.fspath(x) for x in sources),
        tuple(f"{domain}={os.fspath(text)}" for domain, text in (texts or {}).items()),
        trajectory=trajectory,
        run=str(run),
        tokenizer=tokenizer,
        dtype=dtype,
        windows_per_seed=windows_per_seed,
        length=length,
        per_token=per_token,
    )
    budget = None if max_memory is None else parse_size(max_memory)
    resources = Resources(device, budget, trust_remote_code=trust_remote_code)
    run_evaluations(Path(db), [evaluation], resources, Shard()).require_success()


@dataclass(frozen=True)
class Profiles:
    """Those that one evaluation asked for."""

    trajectory: str
    run: str
    domains: list[str]
    checkpoints: list[str]


@dataclass
class Outcome:
    profiles: list[Profiles] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def note(self, label: str, error: BbpError) -> None:
        if isinstance(error, StoreError):
            raise error
        self.failures.append(f"{label}{error}")

    def require_success(self) -> None:
        failures = list(dict.fromkeys(self.failures))
        if len(failures) > 1:
            raise BbpError("\n  ".join([f"{len(failures)} failures. The same command tries them again.", *failures]))
        if failures:
            raise BbpError(failures[0])


@dataclass(frozen=True)
class _Run:
    plan: Plan
    windows: Mapping[str, tuple[Windows, catalog.Origin]]
    share: list[Source]
    label: str  # what its failures begin with


def run_evaluations(path: Path, evaluations: Sequence[Evaluation], resources: Resources, shard: Shard) -> Outcome:
    """A checkpoint's failure stops only that checkpoint, and a failed check only its trajectory."""
    outcome, runs, stopped = Outcome(), [], set()
    with job_lock(path):
        read = cache(read_text)  # runs share their texts, and standard input can be read once
        texts = [
            {domain: read(text, fields=x.text_field, limit=x.max_text) for domain, text in name_texts(x.texts).items()}
            for x in evaluations
        ]
        _train_demos(evaluations)
        # All runs are entered first, so that mistakes show at once and `bbp status` knows all the work.
        for number, evaluation in enumerate(evaluations):
            label = f"{evaluation.trajectory}, run {evaluation.run}: " if len(evaluations) > 1 else ""
            try:
                plan = Plan(path, evaluation, resources)
                run = _Run(plan, plan.windows(texts[number]), shard.share(plan.sources, number), label)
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
    if runs and not any(run.share for run in runs):
        log.info("There are more shards than checkpoints, and this one has none.")
    if shard.count > 1 and any(evaluation.perturbations for evaluation in evaluations):
        log.info("Shards leave out the perturbations. After bbp merge, run the study once more for those.")
    return outcome


def _train_demos(evaluations: Iterable[Evaluation]) -> None:
    seeds = {demo_seed(source) for evaluation in evaluations for source in evaluation.sources}
    if folders := {x: demo_folder(x) for x in seeds if x is not None and not demo_folder(x).exists()}:
        from bbp.engine.demo import train_demos

        train_demos(folders, DEMO_STEPS)


@contextmanager
def _entered(path: Path, run: _Run) -> Iterator[tuple[Workshop, dict[Source, list[Task]]]]:
    """The open database, with the run and its work entered."""
    conditions, per_token = run.plan.conditions(run.plan.blocks), run.plan.evaluation.per_token
    with open_database(path, create=True) as db:
        workshop, contexts, checkpoints = register_run(db, "eval", run.plan, run.windows, run.share)
        work = {
            source: [Task(checkpoint, context, conditions, per_token=per_token) for context in contexts]
            for source, checkpoint in zip(run.share, checkpoints, strict=True)
        }
        with transaction(db):
            for tasks in work.values():
                for task in tasks:
                    measurements.request(db, task)
        yield workshop, work


def _evaluate_run(path: Path, run: _Run, outcome: Outcome, *, with_perturbations: bool) -> None:
    plan, evaluation, domains = run.plan, run.plan.evaluation, list(run.windows)
    with _entered(path, run) as (workshop, work):
        outcome.profiles.append(Profiles(plan.name, evaluation.run, domains, [source.name for source in run.share]))
        earlier = len(outcome.failures)
        try:
            _measure_all(workshop, run, work, outcome.failures)
        except BbpError:
            workshop.fetcher.abandon()
            raise
        if with_perturbations and len(outcome.failures) == earlier:
            for name in evaluation.perturbations:
                experiment = Experiment(name, run=evaluation.run, domains=tuple(domains))
                perturb_trajectory(workshop.db, workshop.trajectory, experiment, plan.resources)


def register_run(
    db: Database,
    job: str,
    plan: Plan,
    windows: Mapping[str, tuple[Windows, catalog.Origin]],
    sources: Sequence[Source],
) -> tuple[Workshop, list[catalog.Context], list[catalog.Checkpoint]]:
    """Enter a run into the database, or refuse it whole if anything changed under its measurements."""
    evaluation, blocks = plan.evaluation, plan.blocks
    for trajectory in catalog.trajectories(db, plan.name):
        workshop = Workshop(db, job, trajectory, plan.resources)
        stored = {x.name: x for x in catalog.checkpoints(db, trajectory, evaluation.run) if x.is_measured and x.source}
        for source in sources:
            if source.name in stored:
                _require_unchanged(workshop, stored[source.name], source.address)
    with transaction(db):
        trajectory = catalog.register_trajectory(db, plan.name, blocks, evaluation.dtype, evaluation.note)
        contexts = [catalog.register_context(db, trajectory, domain, *own) for domain, own in windows.items()]
        for source in sources:
            catalog.make_room(db, trajectory, evaluation.run, source.name, source.order)
        checkpoints = [
            catalog.register_checkpoint(db, trajectory, evaluation.run, x.name, x.order, x.address) for x in sources
        ]
    return Workshop(db, job, trajectory, plan.resources), contexts, checkpoints


def _require_unchanged(workshop: Workshop, measured: catalog.Checkpoint, address: str) -> None:
    if address == measured.source and not is_folder(address):
        return  # its commit is pinned
    try:
        workshop.verify(measured, address)
    except CheckpointError:
        if address != measured.source:  # else the files matter only if there is work for them
            raise
    finally:
        workshop.fetcher.release(address)


def _measure_all(workshop: Workshop, run: _Run, work: Mapping[Source, list[Task]], failures: list[str]) -> None:
    sources = list(work)
    ends_first = dict.fromkeys(sources[:1] + sources[-1:] + sources)  # so that a partial sweep is useful
    amounts = {source: amount for source in ends_first if (amount := amount_missing(workshop.db, work[source]))}
    if not amounts:
        return
    pins = [(source.address, work[source][0].checkpoint.pinned_commit(source.address)) for source in amounts]
    title = run.label.rstrip(": ") or run.plan.name
    with progress_bar(sum(amounts.values()), title) as bar:
        for source, then in zip_longest(amounts, pins[1:]):
            tasks, goal = work[source], bar.n + amounts[source]
            bar.set_description_str(f"{title}, {source.name}")
            try:
                with workshop.loaded(tasks[0].checkpoint, tasks, address=source.address, then=then) as measurer:
                    _require_same_tokens(run.plan, measurer.files.snapshot, tasks)
                    for task in tasks:
                        measurer.fill(task, bar)
            except CheckpointError as error:
                failures.append(f"{run.label}{source.name} failed: {error}")
                bar.total -= goal - bar.n
                if then:  # the last one's is about to be printed anyway
                    log.warning(failures[-1])


def _require_same_tokens(plan: Plan, snapshot: Snapshot, tasks: Sequence[Task]) -> None:
    """The windows' ids must mean to this checkpoint what they meant to the tokenizer that made them."""
    own = tokenizer_near(snapshot, trust_remote_code=plan.resources.trust_remote_code)
    if plan.evaluation.tokenizer or own is None or own.sha256 == plan.tokenizer.sha256:
        return
    ids = np.unique(np.concatenate([task.context.windows.tokens.ravel() for task in tasks])).tolist()
    if own.loaded.convert_ids_to_tokens(ids) != plan.tokenizer.loaded.convert_ids_to_tokens(ids):
        raise CheckpointError(
            f"Its tokenizer differs from that of {plan.tokenizer.source}, and one trajectory shares its token ids."
            " Give it its own --trajectory."
        )
