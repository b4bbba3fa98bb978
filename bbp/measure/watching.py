"""Following a training folder from another process: the work behind `bbp eval --watch`."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from time import monotonic
from time import sleep as pause

from bbp.core.errors import BbpError, WeightsChanged
from bbp.core.files import expanded
from bbp.core.settings import Evaluation, Resources
from bbp.inputs.checkpoints.contents import is_complete
from bbp.inputs.checkpoints.order import Source, matching
from bbp.inputs.checkpoints.sources import checkpoints_in
from bbp.inputs.data.reading import TextReader
from bbp.inputs.launchers import Shard
from bbp.measure.evaluate import Evaluated, RequestedProfiles, run_evaluations
from bbp.store import measurements
from bbp.store.connection import JobRunning
from bbp.store.database import StoreError, holds_data, open_database

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0

Signature = frozenset[tuple[str, int, int]]


def watch(path: Path, evaluations: Sequence[Evaluation], resources: Resources, idle: float | None) -> Evaluated:
    """Measure each checkpoint that appears, until Ctrl-C or until none has appeared or changed for `idle` seconds."""
    evaluation = evaluations[0]
    if len(evaluations) > 1 or len(evaluation.sources) > 1 or evaluation.count is not None:
        raise BbpError(
            "--watch follows one folder and measures all that appears in it. Leave out the rest, --study and --count."
        )
    watcher = _Watcher(path, evaluation, resources)
    log.info(f"Watching {watcher.folder} for checkpoints. Press Ctrl-C to stop.")
    with suppress(KeyboardInterrupt):
        if not watcher.resume():
            import_module("bbp.engine.profiler")  # now, while nothing is about to be deleted
        last_activity = monotonic()
        while True:
            if watcher.step():
                last_activity = monotonic()
            elif idle is not None and monotonic() - last_activity >= idle and not watcher.step(is_last=True):
                break
            pause(POLL_SECONDS)
    return watcher.outcome()


class _Watcher:
    """Remembers which of a folder's checkpoints it has seen and tried, and with which files."""

    def __init__(self, path: Path, evaluation: Evaluation, resources: Resources) -> None:
        self._path = path
        self._evaluation = evaluation
        self._resources = resources
        self.folder = expanded(evaluation.sources[0]).absolute()
        if self.folder.is_file():
            raise BbpError(f"{evaluation.sources[0]} is a file. --watch takes the folder that training writes to.")
        self._reader = TextReader()
        self._reader.check(evaluation)
        self._seen: dict[str, Signature] = {}  # by address, at the last look
        self._tried: dict[str, Signature] = {}
        self._profiles: list[RequestedProfiles] = []
        self._failures: dict[str, str] = {}

    def resume(self) -> bool:
        """Go through the checkpoints that are stored, whose files need no time to settle. Say if there are any."""
        if holds_data(self._path):
            with open_database(self._path, read_only=True) as db:
                stored = measurements.measured_sources(db)
            self._seen = {x.address: _signature(Path(x.address)) for x in self._listed() if x.address in stored}
        if self._seen:
            self._measure(list(self._seen))
        return bool(self._seen)

    def step(self, *, is_last: bool = False) -> bool:
        """Look once, and measure the checkpoints that are ready. Say whether anything has happened.

        A model that nothing places in a run, such as a lone last.ckpt, may yet be joined by numbered ones. It waits
        for the last look.
        """
        before = self._seen
        listed = self._listed()
        self._seen = {source.address: _signature(Path(source.address)) for source in listed}
        for address in before.keys() - self._seen.keys():
            if Path(address).exists():  # the step's model has appeared in a folder below
                self._failures.pop(address, None)
            elif address not in self._tried:
                log.warning(f"{address} was deleted before bbp could measure it. Fewer or shorter windows are quicker.")
        # Weights can be whole before the tokenizer is there, so the files must also have stopped changing.
        ready = [
            x.address
            for x in listed
            if (is_last or x.role or (x.step is not None and Path(x.address) != self.folder))
            and before.get(x.address) == self._seen[x.address] != self._tried.get(x.address)
            and is_complete(x.address)
        ]
        if ready:
            self._measure(ready)
        return bool(ready) or self._seen != before

    def _listed(self) -> list[Source]:
        self._failures.pop("", None)
        try:
            found = checkpoints_in(self.folder)
        except (BbpError, OSError) as error:  # it may be half-written, so this counts only if it lasts
            self._failures[""] = str(error)
            return []
        try:
            sources = matching(found, self._evaluation.match, self._evaluation.exclude)
        except BbpError:  # nothing that matches is there yet
            return []
        return [source for source in sources if source.step is not None or is_complete(source.address)]

    def _measure(self, addresses: list[str]) -> None:
        try:
            outcome = run_evaluations(
                self._path, [self._evaluation], self._resources, Shard(), reader=self._reader, arrived=addresses
            )
        except JobRunning:
            log.info(f"Waiting for another bbp that is using {self._path}.")
            return
        except StoreError:
            raise
        except (BbpError, OSError) as error:  # the folder may change at any moment
            outcome = Evaluated([str(error)])
        if changed := outcome.by_kind.get(WeightsChanged):
            raise BbpError(
                "Training seems to have gone back to an earlier step, so bbp stops before the old and new checkpoints"
                f" can mix. {changed} Any later checkpoints of the old run must go too."
            )
        shared = next((x for x in outcome.failures if x not in outcome.failed_at.values()), None)
        for address in addresses:
            self._tried[address] = self._seen[address]
            self._failures.pop(address, None)
            if not (failure := outcome.failed_at.get(address, shared)):
                self._profiles = outcome.profiles
            elif is_complete(address):
                self._failures[address] = failure
                log.warning(f"{failure} bbp tries again if its files change.")
            else:
                log.warning(f"{address} was deleted while bbp read it.")
                if holds_data(self._path):
                    with open_database(self._path) as db:
                        measurements.withdraw_unmeasured(db, address)

    def outcome(self) -> Evaluated:
        for address in self._seen.keys() - self._tried.keys():
            log.info(f"{address} is not measured yet. The same command without --watch measures it.")
        if not self._profiles and not self._failures:
            log.info(f"No checkpoint was measured in {self.folder}.")
        return Evaluated(list(self._failures.values()), self._profiles)


def _signature(path: Path) -> Signature:
    try:
        files = [x for x in path.iterdir() if x.is_file()] if path.is_dir() else [path]
        # The top of a training folder also holds logs, which never stop changing, and perhaps the database.
        kept = [x for x in files if not x.name.endswith((".log", ".out", ".jsonl", ".db", "-journal", ".lock"))]
        return frozenset((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in kept)
    except OSError:
        return frozenset()
