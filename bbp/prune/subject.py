"""The checkpoint that is pruned. It is loaded only once something is missing, and then stays."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bbp.core.interventions import BYPASS, Condition
from bbp.core.metrics import ALL_MEANS
from bbp.core.profiles import Floats
from bbp.core.shapes import DTYPE_BYTES
from bbp.engine.hardware import devices
from bbp.engine.model.blocks import find_blocks
from bbp.engine.profiler import CheckedValues
from bbp.measure.checkpoints import CheckpointFiles, CheckpointLoader, outline_at
from bbp.measure.measuring import Measurer, measuring, recording_failure
from bbp.measure.progress import ProgressBar, amount_missing
from bbp.prune.fitting import FitMemory
from bbp.prune.folds import Fold, find_folds, most_columns
from bbp.prune.terms import Blocks, Gap, Impossible
from bbp.store import catalog, measurements
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import transaction
from bbp.store.measurements import Task

log = logging.getLogger(__name__)

FOLD_TOKENS = 64  # on which a fold is proved
# One token in fifty is a reply's end, but a model that misses it runs on. Here it counts as much as all the others.
END_WEIGHT = 1.0

Means = dict[str, Floats]  # each [window]. Those of long windows are [window, position].
Costs = dict[Blocks, Means]


@dataclass
class Subject:
    """The checkpoint that is pruned, with its windows. Its costs are read from the database, or else measured.

    The windows are `selection`, which choose the blocks, with one context for each text; `report`, the other halves of
    those texts; `others`, of the texts that play no part in the choice; and `long`, with values for each position.
    """

    loader: CheckpointLoader
    address: str
    contexts: list[Context]  # with the roles that `Samples` gives them
    checkpoint_id: int
    fit_length: int | None  # of the windows that repairs are fitted on, if there are any
    weighs_ends: bool = False  # of the model's own replies, in choosing the blocks and the repairs

    def __post_init__(self) -> None:
        self.selection = [x for x in self.contexts if x.origin.role == "selection"]
        names = {x.origin.given_name for x in self.selection}
        self.report = [x for x in self.contexts if x.origin.role == "report" and x.origin.given_name in names]
        self.others = [x for x in self.contexts if x.origin.role == "report" and x.origin.given_name not in names]
        self.long = next(x for x in self.contexts if x.origin.role == "long")
        self.interior = BYPASS.blocks(self.loader.trajectory.blocks, self.loader.trajectory.image_blocks)
        self.reserve = 0  # bytes on the device, for fitting repairs
        self._measurer: Measurer | None = None
        self._stack = ExitStack()

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint as it is stored now. Its checksums appear with its first measurement."""
        return next(
            x for x in catalog.checkpoints(self.loader.db, self.loader.trajectory) if x.id == self.checkpoint_id
        )

    @cached_property
    def outline(self) -> Any:
        """The model that the source's files hold, with any parts that text does not use, and no weights."""
        return outline_at(self.verified_files().snapshot, self.loader.resources, whole=True)

    def verified_files(self) -> CheckpointFiles:
        return _as_exported(self.loader.verify(self.checkpoint, self.address))

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Free the model at the end, and record a failure on the way against the checkpoint."""
        with self._stack:
            try:
                yield
            except Impossible:
                self._stack.close()
                raise

    def load(self) -> Measurer:
        """Load the model and check its method, unless that has been done. It stays loaded while `at_work` lasts."""
        if self._measurer is None:
            loader = self.loader
            checkpoint = self.checkpoint
            enter = self._stack.enter_context
            # The largest round has every candidate and every span, or the report's four sets a step.
            largest_round = BYPASS.conditions(loader.trajectory.blocks) * 4
            contexts = [x for x in self.contexts if x.origin.role != "fitting"]
            searched, longest = (max(x.windows.room for x in some) for some in (self.selection + self.report, contexts))
            largest_round = largest_round[: -(-len(largest_round) * searched // longest)]  # long windows have one set
            enter(recording_failure(loader.db, "prune", checkpoint))
            files = _as_exported(enter(loader.fetched(checkpoint, self.address)))
            if self.fit_length:
                self._reserve_for_fits(files, self.fit_length)
            self._measurer = enter(
                measuring(loader, "prune", checkpoint, files, contexts, largest_round, reserve=self.reserve)
            )
            self._measurer.check_method(max(contexts, key=lambda context: context.windows.length))
        return self._measurer

    @cached_property
    def folds(self) -> dict[int, Fold]:
        """The fold of each block that has one. Raises `Impossible` if no block has."""
        profiler = self.load().profiler
        model = profiler.model
        folds = {}
        if profiler.method == "sweep":
            folds = find_folds(model, self.long.windows.batch([0]).inputs[:, :FOLD_TOKENS])
            why = "their MLP does not add straight into the residual, as where a norm follows it"
        else:
            why = "their blocks cannot be run one at a time"
        if not folds:
            raise Impossible(f"bbp cannot fold a repair into {model.name} models: {why}. Leave out --repair.")
        if lacking := [str(block - 1) for block in self.interior if block - 1 not in folds]:
            log.warning(f"No repair can be folded into block {', '.join(lacking)}, so a gap after it stays as it is.")
        return folds

    def _reserve_for_fits(self, files: CheckpointFiles, length: int) -> None:
        """Reserve enough memory to fit one gap. More saves passes over the text, and is taken where it is spare."""
        shape = files.shape
        resources = self.loader.resources
        columns = most_columns(find_blocks(files.outline), shape.width)
        self.fit_memory = memory = FitMemory(columns, shape.width, length + 1)
        budget = resources.max_memory or devices.available_memory(devices.choose_device(resources.device))
        weights = shape.weights * DTYPE_BYTES[self.loader.trajectory.dtype or ""]
        spare = budget - weights if weights < budget else budget
        singles = [Gap(block, block) for block in range(shape.blocks)]
        self.reserve = max(memory.bytes_for(singles[:1]), min(memory.bytes_for(singles), spare // 3))

    def costs(self, contexts: Sequence[Context], sets: Sequence[Blocks], stage: str) -> Costs:
        """Give the cost of dropping each set without repair, on the windows of all these contexts."""
        return self.costs_under(contexts, {blocks: Condition.dropping(blocks) for blocks in sets}, stage)

    def costs_under(
        self,
        contexts: Sequence[Context],
        conditions: Mapping[Blocks, Condition],
        stage: str,
        prepare: Callable[[], object] = lambda: None,
        measure: Callable[..., CheckedValues] | None = None,
    ) -> Costs:
        """Give the cost of each set's condition. If any is missing, call `prepare`, and then measure it.

        `measure` takes the place of the profiler's `measure_batch`.
        """
        db = self.loader.db
        distinct = tuple(dict.fromkeys(conditions.values()))
        tasks = [Task(self.checkpoint, context, distinct, per_token=context is self.long) for context in contexts]
        if amount := amount_missing(db, tasks):
            prepare()  # before the request, which would show as missing for good if this fails
            with transaction(db):
                for task in tasks:
                    measurements.request_only(db, task)
            measurer = self.load()
            with ProgressBar(amount, stage) as bar:
                for task in tasks:
                    measurer.fill(task, bar, measure)
        stored = [measurements.stored_rows(db, task) for task in tasks]
        if tasks[0].per_token:
            return {blocks: self._by_position(stored[0][x].values()) for blocks, x in conditions.items()}
        return {
            blocks: _means([list(rows[x].values()) for rows in stored], self.weighs_ends)
            for blocks, x in conditions.items()
        }

    def _by_position(self, rows: Iterable[dict[str, Any]]) -> Means:
        windows = [measurements.token_values(self.loader.db, row["id"]) for row in rows]
        return {name: np.array([window[name] for window in windows], np.float64) for name in windows[0]}


def _as_exported(files: CheckpointFiles) -> CheckpointFiles:
    files.weights = replace(files.weights, rounds_adapter=True)
    return files


def _means(domains: Sequence[Sequence[dict[str, Any]]], weighs_ends: bool) -> Means:
    """Join each domain's rows. Under their `weight`, every domain counts alike, however many windows it has.

    `ending` is what a choice or a repair costs beyond its mean, at the end of a reply.
    """
    names = (*ALL_MEANS, "disagreements", "positions")
    means = {name: np.array([row[name] for rows in domains for row in rows], np.float64) for name in names}
    weights = np.array([1 / len(rows) for rows in domains for _ in rows])
    means["ending"] = END_WEIGHT * weighs_ends * np.nan_to_num(means["last_kl"])
    return {**means, "disagreement": means["disagreements"] / means["positions"], "weight": weights}


def overall(means: Means, column: str) -> float:
    """Average a column over all the domains. It is rounded, so that equal counts tie."""
    return float(f"{np.average(means[column], weights=means['weight']):.12g}")


def cost_of(means: Means, column: str) -> float:
    """Give what the search keeps lowest. The KL divergence also weighs the ends of replies."""
    return overall(means, column) + (overall(means, "ending") if column == "kl" else 0)
