"""Recording profiles during training: the work behind `bbp.Monitor`."""

import atexit
import logging
import operator
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, CheckpointError, first_line
from bbp.core.profiles import Floats
from bbp.engine.distributed import is_first_rank
from bbp.engine.model import Findings
from bbp.live.measuring import Measurement, Outcome, fitted, measure_model
from bbp.live.profile import Profile, interior
from bbp.stats.ranks import spearman
from bbp.store import catalog, live, measurements
from bbp.store.database import Database, StoreError, open_database, transaction

log = logging.getLogger(__name__)

# One window already ranks the blocks of most models well. Three give an interval, and still cost little.
CHEAP_WINDOWS = {"windows_per_seed": 1, "length": 128}
SET_UP_PATIENCE, RECORD_PATIENCE = 30, 2  # seconds to wait for a locked database
MOST_UNSTORED = 1000


@dataclass(frozen=True)
class _Write:
    """Set aside the records from `step` on, and then store the outcome there, if there is one."""

    step: int
    outcome: Outcome | None = None
    is_repeat: bool = False  # of this monitor's last record, with the same values


class Recorder:
    """Measures and stores a monitor's records, and keeps every failure but a wrong set-up from the training loop."""

    def __init__(self, path: Path, measurement: Measurement, blocks: Any, forward: Any) -> None:
        self._path, self._measurement, self._blocks, self._forward = path, measurement, blocks, forward
        settings = measurement.settings
        self._names = live.RecordedSeries(settings.trajectory or "", settings.run, measurement.domain)
        self._is_set_up, self._findings = False, Findings()
        self._last: Profile | None = None
        self._unstored: deque[_Write] = deque()
        self._history: dict[int, Floats] = {}  # each step's disagreement by block
        if is_first_rank():
            with open_database(path, create=True, patience=SET_UP_PATIENCE) as db:
                live.require_room(db, self._names)
                may_shorten = measurement.for_context is not None
                live.require_same_tokens(db, self._names, measurement.windows, may_shorten=may_shorten)
                self._history = live.disagreements(db, self._names)

    def start(self, model: Any, step: int | None) -> None:
        step = None if step is None else _whole_step(step)
        self._is_set_up, self._last, self._findings = False, None, Findings()
        with self._forgiving("could not check the model"):
            outcome = self._measure(model)
            if is_first_rank():
                with open_database(self._path, create=True, patience=SET_UP_PATIENCE) as db:
                    self._require_same_series(db, outcome)
        self._is_set_up = True
        if step is not None:
            self._history = {earlier: x for earlier, x in self._history.items() if earlier <= step}
            self._store(_Write(step + 1 if step else 0))  # at step 0 a new run begins

    def record(self, model: Any, step: int) -> Profile:
        start, outcome, profile = time.perf_counter(), None, None
        with self._forgiving(f"recorded nothing at step {step}") as errors:
            step = _whole_step(step)
            last = self._last if self._last is not None and self._last.step == step else None
            try:
                outcome = self._measure(model)
            finally:
                # Neither a wrong set-up nor a failed repeat may touch the records.
                if outcome or (self._is_set_up and last is None):
                    self._history = {earlier: x for earlier, x in self._history.items() if earlier < step}
                    is_repeat = outcome and last is not None and np.array_equal(last["kl"], outcome.profile["kl"])
                    self._store(_Write(step, outcome, bool(is_repeat)))
            profile = self._last = outcome.profile
            self._compare(profile, step)
        self._is_set_up = True
        profile = profile or Profile.failed(errors[0])
        profile.step, profile.seconds = step, time.perf_counter() - start
        return profile

    def _measure(self, model: Any) -> Outcome:
        self._measurement = fitted(self._measurement, model)
        return measure_model(model, self._measurement, self._blocks, self._forward, self._findings)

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
        current = interior(profile, "disagreement")[1].round(12)
        steps = sorted(earlier for earlier, x in self._history.items() if x.shape == current.shape)
        for name, earlier in zip(("rho_first", "rho_previous"), steps[:1] + steps[-1:], strict=False):
            if np.isfinite(rho := spearman(self._history[earlier], current)):
                profile.correlations[name] = float(rho)
        self._history[step] = current

    def _store(self, write: _Write) -> None:
        """Store a record. What cannot be stored now is tried again with the next record, and when Python exits."""
        if not is_first_rank():
            return
        if len(self._unstored) < MOST_UNSTORED:
            self._unstored.append(write)
        with self._forgiving(f"could not store step {write.step}"):
            self._write_all(RECORD_PATIENCE)
        if self._unstored and self._unstored[-1] is write:
            log.warning(f"bbp keeps step {write.step} in memory, and will try again later.")
        atexit.unregister(self.flush)
        if self._unstored:
            atexit.register(self.flush)

    def flush(self) -> None:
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
        names, measurement, outcome = self._names, self._measurement, write.outcome
        with transaction(db):
            if outcome:
                self._require_same_series(db, outcome)
            aside = self._path.with_name(f"{self._path.stem}.abandoned{self._path.suffix}")
            abandoned = live.set_aside(db, names, write.step, None if write.is_repeat else aside)
            if outcome:
                trajectory = catalog.register_trajectory(db, names.trajectory, outcome.blocks, outcome.dtype, None)
                context = catalog.register_context(
                    db, trajectory, names.domain, measurement.windows, measurement.origin
                )
                checkpoint = catalog.register_checkpoint(
                    db, trajectory, names.run, f"step{write.step}", (0, write.step), None
                )
                task = measurements.Task(checkpoint, context, tuple(outcome.values))
                execution = measurements.save_execution(db, outcome.device, outcome.environment)
                measurements.request(db, task)
                measurements.save_checks(db, checkpoint, "eval", outcome.checks)
                measurements.save_batch(db, task, range(len(context.windows)), outcome.values, execution)
        if abandoned and not write.is_repeat:
            log.warning(
                f"Training has gone back, so bbp moved the records of {names.trajectory} from step {abandoned[0]} on"
                f" to {aside}. If this is another run or model, give the monitor another trajectory= or run=."
            )


def _whole_step(step: Any) -> int:
    try:
        if 0 <= (whole := operator.index(step)) < 10**15:
            return whole
    except TypeError:
        pass
    raise BbpError(f"The step must be a whole number from 0 up, not {step!r}.")
