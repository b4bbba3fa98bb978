"""Recording profiles during training: the work behind `bbp.Monitor`."""

import atexit
import logging
import operator
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, CheckpointError, first_line
from bbp.core.profiles import Floats
from bbp.engine.hardware.distributed import is_first_rank
from bbp.engine.model.opened import Findings
from bbp.live.identity import WeightSample, distance_to, is_same_training, sample_weights
from bbp.live.measuring import ChecksFailed, Measurement, Outcome, fitted, measure_model
from bbp.live.profile import Profile, interior_disagreement
from bbp.stats.ranks import spearman
from bbp.store import catalog, live, measurements
from bbp.store.database import Database, StoreError, open_database, transaction

log = logging.getLogger(__name__)

# One window already ranks the blocks of most models well. Three give an interval, and still cost little.
CHEAP_WINDOWS = {"windows_per_seed": 1, "length": 128}
SET_UP_PATIENCE = 30  # seconds to wait for a locked database
RECORD_PATIENCE = 2
MOST_UNSTORED = 1000

_written_here: set[int] = set()  # hashes of the samples that this process has stored, with any of its monitors


@dataclass(frozen=True)
class _Write:
    """The training is at `step`: set aside any records that it has gone back on, and store the outcome, if any."""

    step: int
    sample: WeightSample
    outcome: Outcome | None = None
    is_resuming: bool = False  # training goes on from a checkpoint of this step


class Recorder:
    """Measures and stores a monitor's records, and keeps every failure but a wrong set-up from the training loop."""

    def __init__(self, path: Path, measurement: Measurement) -> None:
        self._path = path
        self._measurement = measurement
        settings = measurement.settings
        self._asked = self._names = live.RecordedSeries(settings.trajectory or "", settings.run, measurement.domain)
        self._others: set[str] = set()  # the trajectories that have turned out to hold another training
        self._seen: set[bytes | None] | None = None  # the run's samples at the last write, once this one has joined it
        self._first_writes: list[_Write] = []  # of its first two records
        self._is_set_up = False
        self._findings = Findings()
        self._last: Profile | None = None
        self._unstored: deque[_Write] = deque()
        self._history: dict[int, Floats] = {}  # each step's disagreement by block
        if is_first_rank():
            with open_database(path, create=True, patience=SET_UP_PATIENCE) as db:
                live.require_room(db, self._names)
                may_shorten = measurement.cut_again is not None
                live.require_same_tokens(db, self._names, measurement.windows, may_shorten=may_shorten)

    def start(self, model: Any, step: int | None = None) -> None:
        """Raise if the set-up is wrong. Given the `step` at which training resumes, also set later records aside."""
        step = None if step is None else _whole_step(step)
        self._is_set_up = False
        self._last = None
        self._findings = Findings()
        with self._forgiving("could not check the model"):
            outcome = self._measure(model)
            if is_first_rank():
                with open_database(self._path, create=True, patience=SET_UP_PATIENCE) as db:
                    self._require_same_series(db, outcome)
        self._is_set_up = True
        if step is not None:
            self._seen = None
            with self._forgiving("could not look for earlier records"):
                self._store(_Write(step, sample_weights(model), is_resuming=True))

    def record(self, model: Any, step: int) -> Profile:
        """Profile the model, store that under `step`, and return it.

        Without `start`, the first call raises `BbpError` if the set-up is wrong. Any other failure only logs a
        warning, and if nothing could be measured the profile is empty and has an `error`.
        """
        start = time.perf_counter()
        outcome = None
        profile = None
        with self._forgiving(f"has no profile of step {step}") as errors:
            step = _whole_step(step)
            last = self._last if self._last is not None and self._last.step == step else None
            try:
                outcome = self._measure(model)
            except ChecksFailed as failure:
                outcome = failure.outcome if last is None else None
                raise
            finally:
                # Neither a wrong set-up nor a failed repeat may touch the records.
                if outcome or (self._is_set_up and last is None):
                    self._store(_Write(step, sample_weights(model), outcome))
            profile = self._last = outcome.profile
            self._compare(profile, step)
        self._is_set_up = True
        profile = profile or Profile.failed(errors[0])
        profile.step = step
        profile.seconds = time.perf_counter() - start
        return profile

    def _measure(self, model: Any) -> Outcome:
        self._measurement = fitted(self._measurement, model)
        return measure_model(model, self._measurement, self._findings)

    def _require_same_series(self, db: Database, outcome: Outcome) -> None:
        live.require_same_model(db, self._names.trajectory, outcome.blocks, outcome.dtype)
        live.require_same_tokens(db, self._names, self._measurement.windows)

    @contextmanager
    def _forgiving(self, what: str) -> Iterator[list[str]]:
        """Log errors and add them to the list. Only a wrong set-up is raised, and only the first time."""
        errors: list[str] = []
        try:
            yield errors
        except Exception as error:
            is_set_up_error = isinstance(error, BbpError) and not isinstance(error, CheckpointError | StoreError)
            if is_set_up_error and not self._is_set_up:
                raise
            errors.append(
                str(error) if isinstance(error, BbpError) else f"{type(error).__name__}: {first_line(error)}."
            )
            log.warning(f"bbp {what}, and training goes on. {errors[0]}")

    def _compare(self, profile: Profile, step: int) -> None:
        # Rounded, so that equal counts tie exactly however their windows were added up.
        current = interior_disagreement(profile).round(12)
        steps = sorted(earlier for earlier, x in self._history.items() if x.shape == current.shape)
        for name, earlier in zip(("rho_first", "rho_previous"), steps[:1] + steps[-1:], strict=False):
            if np.isfinite(rho := spearman(self._history[earlier], current)):
                profile.correlations[name] = float(rho)
        self._history[step] = current

    def _store(self, write: _Write) -> None:
        """Store a record. What cannot be stored now is tried again with the next record, and when Python exits."""
        self._history = {at: x for at, x in self._history.items() if at < write.step + write.is_resuming}
        if not is_first_rank():
            return
        if len(self._unstored) < MOST_UNSTORED:
            self._unstored.append(write)
        with self._forgiving(f"could not store step {write.step}"):
            self._write_all(RECORD_PATIENCE)
        atexit.unregister(self.flush)
        if self._unstored:
            log.warning(f"bbp keeps the records up to step {self._unstored[-1].step} in memory, and will try again.")
            atexit.register(self.flush)

    def flush(self) -> None:
        """Try again to store any records that met a locked database or a full disk. Python's exit does so too."""
        if self._unstored:
            with self._forgiving(f"could not store the records from step {self._unstored[0].step} on"):
                self._write_all(SET_UP_PATIENCE)

    def _write_all(self, patience: float) -> None:
        with open_database(self._path, create=True, patience=patience) as db:
            while self._unstored:
                try:
                    self._write(db, self._unstored[0])
                except BbpError as error:
                    if not isinstance(error, StoreError):  # a conflict, which would never pass
                        self._unstored.popleft()
                    raise
                self._unstored.popleft()

    def _write(self, db: Database, write: _Write) -> None:
        with transaction(db):
            if write.outcome:
                self._require_same_series(db, write.outcome)
            names = self._names_for(db, write)
            has_joined = self._seen is not None
            if write.is_resuming and write.step > 0 and not live.weight_samples(db, names):
                return  # no run fits yet, but the first record may tell
            # Trainings from one start share their first record, which the one that leaves takes along.
            if has_joined and names != self._names and len(self._first_writes) == 1:
                for first in (x for x in self._first_writes if x.step == 0 < write.step):
                    self._save(db, names, first)
            stored = live.weight_samples(db, names)
            is_stored = write.is_resuming or stored.get(write.step) == write.sample.tobytes()
            aside = self._path.with_name(f"{self._path.stem}.abandoned{self._path.suffix}")
            abandoned = live.set_aside(db, names, write.step + is_stored, aside)
            self._save(db, names, write)
            if not has_joined or names != self._names:
                self._history = {
                    at: x for at, x in live.disagreements(db, names).items() if at < write.step + write.is_resuming
                }
            stored = live.weight_samples(db, names)
        if names != self._names:
            log.warning(
                f"{self._names.trajectory} holds the records of what seems to be another training, so bbp stores this"
                f" one as {names.trajectory}. To choose the name, pass trajectory=, or run= for another seed."
            )
        if abandoned:
            log.warning(
                f"Training has gone back, so bbp moved the records of {names.trajectory} from step {abandoned[0]} on"
                f" to {aside}."
            )
        self._names = names
        self._seen = set(stored.values()) if stored else None
        self._first_writes = [*self._first_writes, write][:2] if write.outcome else self._first_writes

    def _names_for(self, db: Database, write: _Write) -> live.RecordedSeries:
        """Find the stored run that this training continues, such as training-2, or else a name that is free."""
        is_own = self._is_own_run(db, self._names, write)
        if is_own and self._seen is not None:
            return self._names
        taken = {trajectory.name for trajectory in catalog.trajectories(db)}
        asked = self._asked.trajectory
        numbered = (x for x in taken - self._others if re.fullmatch(f"{re.escape(asked)}-[0-9]+", x))
        rivals = [replace(self._asked, trajectory=name) for name in sorted(numbered) if name != self._names.trajectory]
        fitting = [x for x in rivals if any(live.weight_samples(db, x).values()) and self._is_own_run(db, x, write)]
        fitting = [self._names, *fitting] if is_own else fitting
        if not write.is_resuming or write.step == 0:
            self._others |= {x.trajectory for x in (self._names, *rivals) if x not in fitting}
        if fitting:
            return min(fitting, key=lambda x: distance_to(live.weight_samples(db, x), write.step, write.sample))
        free = next(name for number in count(2) if (name := f"{asked}-{number}") not in taken)
        return replace(self._asked, trajectory=free)

    def _is_own_run(self, db: Database, names: live.RecordedSeries, write: _Write) -> bool:
        stored = live.weight_samples(db, names)
        if write.step == 0 and max(live.disagreements(db, names), default=0) > 0:  # it begins anew
            return False
        if stored.get(write.step) == write.sample.tobytes():
            return True
        is_resuming = write.is_resuming
        if self._seen is not None and names == self._names:
            is_resuming = True
            if any(hash(x) not in _written_here for x in set(stored.values()) - self._seen):
                return False  # another process is writing there
            if write.step > max(stored, default=-1) or not any(stored.values()):
                return True
        return is_same_training(stored, write.step, write.sample, is_resuming=is_resuming)

    def _save(self, db: Database, names: live.RecordedSeries, write: _Write) -> None:
        """Store a record's checks, and its values or else its failure."""
        if not (outcome := write.outcome):
            return
        trajectory = catalog.register_trajectory(db, names.trajectory, outcome.blocks, outcome.dtype, None)
        windows = self._measurement.windows
        origin = self._measurement.origin
        context = catalog.register_context(db, trajectory, names.domain, windows, origin)
        checkpoint = catalog.register_checkpoint(db, trajectory, names.run, f"step{write.step}", (0, write.step), None)
        live.save_weight_sample(db, checkpoint, write.sample.tobytes())
        _written_here.add(hash(write.sample.tobytes()))
        task = measurements.Task(checkpoint, context, tuple(outcome.values))
        measurements.request(db, task)
        measurements.save_checks(db, checkpoint, "eval", outcome.checks)
        if outcome.profile.error:
            measurements.save_failure(db, checkpoint, "eval", outcome.profile.error)
        else:
            execution = measurements.save_execution(db, outcome.device, outcome.environment)
            measurements.save_batch(db, task, range(len(windows)), outcome.values, execution)


def _whole_step(step: Any) -> int:
    try:
        if 0 <= (whole := operator.index(step)) < 10**15:
            return whole
    except TypeError:
        pass
    raise BbpError(f"The step must be a whole number from 0 up, not {step!r}.")
