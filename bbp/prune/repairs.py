"""Fitting repairs as they are needed, and measuring models that have them."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbp.core.cache import cache_folder
from bbp.core.interventions import Condition
from bbp.core.shapes import DTYPE_BYTES
from bbp.core.windows import Batch
from bbp.measure.checkpoints import Files
from bbp.measure.progress import progress_bar
from bbp.prune.fitting_text import FittingText
from bbp.prune.subject import Costs, Subject
from bbp.prune.terms import Blocks, Gap, Impossible, RepairFit, gaps_of
from bbp.store.catalog import Context

if TYPE_CHECKING:
    from bbp.prune.fitting import Sizes
    from bbp.prune.folds import Fold, Repair
    from bbp.prune.saved import SavedRepairs

log = logging.getLogger(__name__)

VERSION = 1  # of the fit. Raising it sets aside stored rows and saved repairs.


class Fitter:
    """Knows where this model can be repaired, and how much memory a fit may take."""

    def __init__(self, subject: Subject, database: Path) -> None:
        self.subject, self.database = subject, database
        self._sizes: Sizes
        subject.before_loading.append(self._reserve_memory)

    def _reserve_memory(self, files: Files) -> None:
        """Enough for one gap, and more, which saves passes over the text, only where it is spare."""
        from bbp.engine import devices, loading
        from bbp.prune.fitting import Sizes
        from bbp.prune.folds import most_columns

        subject, shape = self.subject, files.shape
        resources = subject.loader.resources
        columns = most_columns(loading.find_blocks(files.outline), shape.width)
        self._sizes = sizes = Sizes(columns, shape.width, subject.selection[0].windows.length + 1)
        budget = resources.max_memory or devices.available_memory(devices.choose_device(resources.device))
        weights = shape.weights * DTYPE_BYTES[subject.loader.trajectory.dtype or ""]
        spare = budget - weights if weights < budget else budget
        least, most = (sizes.working + hosts * sizes.per_host(1) for hosts in (1, shape.blocks))
        subject.reserve = max(least, min(most, spare // 3))

    @cached_property
    def folds(self) -> "dict[int, Fold]":
        from bbp.prune.folds import find_folds

        model, folds = self.subject.measurer.model, {}
        if self.subject.runs_block_by_block:
            folds = find_folds(model, self.subject.selection[0].windows.batch([0]).inputs)
            why = "their MLP does not add straight into the residual, as where a norm follows it"
        else:
            why = "their blocks cannot be run one at a time"
        if not folds:
            raise Impossible(f"bbp cannot fold a repair into {model.name} models: {why}. Leave out --repair.")
        if lacking := [str(block - 1) for block in self.subject.interior if block - 1 not in folds]:
            log.warning(f"No repair can be folded into block {', '.join(lacking)}, so a gap after it stays as it is.")
        return folds

    def fit(self, gaps: Sequence[Gap], text: FittingText, saved: "SavedRepairs") -> None:
        from bbp.prune import fitting

        folds, measurer = self.folds, self.subject.measurer
        for gap in gaps:
            if gap.host not in folds:
                saved.save(gap, None, RepairFit(None, 0.0))
        passes = fitting.passes([gap for gap in gaps if gap.host in folds], self._sizes, self.subject.reserve)
        amount = len(text.ids) * sum(map(fitting.depth, passes))
        with progress_bar(amount, f"Fitting repairs on {text.tokens:,} tokens") as bar:
            for hosts in passes:
                for gap, repair, outcome in fitting.fit(measurer.model, folds, hosts, *text.split(), bar.update):
                    measurer.files.require_unchanged()
                    saved.save(gap, repair, outcome)


class Repairs:
    """The repairs from one fitting text. A gap's repair does not depend on what else is dropped."""

    def __init__(self, fitter: Fitter, text: FittingText) -> None:
        self._fitter, self._subject, self.text = fitter, fitter.subject, text
        digest = hashlib.sha256(f"{VERSION} {text.sha256}".encode()).hexdigest()
        self.identity = int(digest[:12], 16)  # 48 bits, which a row's `setting` holds exactly

    @cached_property
    def _saved(self) -> "SavedRepairs":
        from bbp.prune.saved import SavedRepairs

        subject = self._subject
        if not subject.checkpoint.is_measured:
            subject.verified_files()  # until then, the stored checksums may be those of other weights
        checkpoint, dtype = subject.checkpoint, subject.loader.trajectory.dtype
        # Each database has its own, so that one command never deletes what another is using.
        key = (str(self._fitter.database.resolve()), checkpoint.weights_sha256, checkpoint.config_sha256, dtype)
        name = hashlib.sha256(f"{key} {self.identity}".encode()).hexdigest()[:32]
        return SavedRepairs(cache_folder() / "repairs" / name)

    def _require(self, sets: Iterable[Blocks]) -> None:
        gaps = {gap for blocks in sets for gap in gaps_of(blocks)}
        if missing := [gap for gap in sorted(gaps) if gap not in self._saved]:
            self._fitter.fit(missing, self.text, self._saved)

    def costs(self, contexts: Sequence[Context], sets: Sequence[Blocks], stage: str) -> Costs:
        """Of dropping each set and repairing its gaps, on the windows of all these contexts."""

        def prepare() -> Any:
            self._require(sets)
            return self._measure

        conditions = {x: replace(Condition.dropping(x), intervention="repair", setting=self.identity) for x in sets}
        return self._subject.costs_of(contexts, conditions, stage, prepare)

    def _measure(self, batch: Batch, conditions: Sequence[Condition], on_block: Callable[[], object]) -> Any:
        from bbp.prune import walk

        measurer, sets = self._subject.measurer, [condition.dropped for condition in conditions]
        values = walk.measure(measurer.model, batch, sets, self._saved.repair, self._subject.stored_dtype, on_block)
        return dict(zip(conditions, values, strict=True))

    def fits(self, dropped: Blocks) -> dict[Gap, RepairFit]:
        self._require([dropped])
        return {gap: self._saved.fit(gap) for gap in gaps_of(dropped)}

    def by_block(self, dropped: Blocks) -> "dict[int, Repair]":
        self._require([dropped])
        return {gap.host: repair for gap in gaps_of(dropped) if (repair := self._saved.repair(gap))}

    def discard(self) -> None:
        self._saved.delete()
