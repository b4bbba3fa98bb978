"""The checkpoint that is pruned. It is loaded only once something is missing, and then stays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bbp.core.interventions import BYPASS, Condition
from bbp.core.metrics import MEAN_COLUMNS
from bbp.core.profiles import Floats
from bbp.measure.checkpoints import CheckpointLoader, Files
from bbp.measure.measuring import Measurer, measuring
from bbp.measure.progress import amount_missing, progress_bar
from bbp.prune.terms import Blocks, Impossible
from bbp.store import catalog, measurements
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import transaction
from bbp.store.measurements import Task

Means = dict[str, Floats]  # each [window]
Costs = dict[Blocks, Means]


@dataclass
class Subject:
    loader: CheckpointLoader
    checkpoint_id: int
    address: str
    selection: list[Context]  # one for each text
    report: list[Context]
    before_loading: list[Callable[[Files], None]] = field(default_factory=list)
    reserve: int = 0  # bytes on the device, beside the sweep's
    _stack: ExitStack = field(default_factory=ExitStack)

    @property
    def checkpoint(self) -> Checkpoint:
        """As stored now: its first measurement binds its weights."""
        return next(
            x for x in catalog.checkpoints(self.loader.db, self.loader.trajectory) if x.id == self.checkpoint_id
        )

    @property
    def interior(self) -> range:
        return BYPASS.blocks(self.loader.trajectory.blocks)

    def verified_files(self) -> Files:
        return self.loader.verify(self.checkpoint, self.address)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """The model is freed at the end, and a failure on the way is recorded against the checkpoint."""
        with self._stack:
            try:
                yield
            except Impossible:
                self._stack.close()
                raise

    @cached_property
    def measurer(self) -> Measurer:
        if self.before_loading:
            files = self.verified_files()
            for prepare in self.before_loading:
                prepare(files)
        # The largest round: every candidate and every span, or the report's four sets a step.
        conditions = tuple(BYPASS.conditions(self.loader.trajectory.blocks) * 4)
        sizing = [Task(self.checkpoint, context, conditions) for context in (*self.selection, *self.report)]
        return self._stack.enter_context(
            measuring(self.loader, "prune", sizing, address=self.address, reserve=self.reserve)
        )

    @property
    def runs_block_by_block(self) -> bool:
        return self.measurer.profiler.method == "sweep"

    @cached_property
    def stored_dtype(self) -> Any:
        return self.measurer.files.stored_dtype

    def costs(self, contexts: Sequence[Context], sets: Sequence[Blocks], stage: str) -> Costs:
        """Of dropping each set without repair, on the windows of all these contexts."""
        return self.costs_of(contexts, {blocks: Condition.dropping(blocks) for blocks in sets}, stage)

    def costs_of(
        self,
        contexts: Sequence[Context],
        conditions: dict[Blocks, Condition],
        stage: str,
        prepare: Callable[[], Any] = lambda: None,
    ) -> Costs:
        """`prepare` is called if anything is missing, and gives what measures in place of the sweep."""
        db, checkpoint = self.loader.db, self.checkpoint
        tasks = [Task(checkpoint, context, tuple(dict.fromkeys(conditions.values()))) for context in contexts]
        if amount := amount_missing(db, tasks):
            measure = prepare()
            with transaction(db):
                for task in tasks:
                    measurements.request_only(db, task)
            measurer = self.measurer
            with progress_bar(amount, stage) as bar:
                for task in tasks:
                    measurer.fill(task, bar, measure)
        stored = [measurements.stored_rows(db, task) for task in tasks]
        return {
            blocks: _means([row for rows in stored for row in rows[condition].values()])
            for blocks, condition in conditions.items()
        }


def _means(rows: Sequence[dict[str, Any]]) -> Means:
    means = {name: np.array([row[name] for row in rows]) for name in (*MEAN_COLUMNS, "disagreements", "positions")}
    return {**means, "disagreement": means["disagreements"] / means["positions"]}
