"""Repairing the gaps that dropped blocks leave: fitting each repair when it is needed, and keeping it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
from numpy.typing import NDArray

from bbp.core.files import cache_folder, write_atomically
from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine.passes.checks import check_batch
from bbp.engine.passes.scoring import by_window
from bbp.engine.profiler import CheckedValues
from bbp.measure.progress import ProgressBar
from bbp.prune import fitting, walk
from bbp.prune.folds import Fold, Repair
from bbp.prune.subject import Costs, Subject
from bbp.prune.terms import Blocks, Gap, RepairFit, gaps_of
from bbp.stats.resampling import window_means
from bbp.store.catalog import Context

VERSION = 2  # of the fit. Raising it sets aside stored rows and saved repairs.


@dataclass(eq=False)
class Repairs:
    """The repairs that are fitted on one text, given as input ids [window, position].

    A gap's repair does not depend on what else is dropped. Each is fitted when it is first needed, and saved as a file
    in the cache, where it takes no memory and outlasts an interruption. Narrow repairs use only some of an MLP's
    activations. They are cheaper, and serve only to rank the candidates of a search.
    """

    subject: Subject
    database: Path
    ids: NDArray[np.int64]
    is_narrow: bool
    harmful: dict[Gap, str] = field(default_factory=dict)  # the gaps left unrepaired, each with a domain that it harms

    @cached_property
    def _fit_identity(self) -> str:
        text_sha256 = hashlib.sha256(f"{self.ids.shape}".encode() + self.ids.astype("<i4").tobytes()).hexdigest()
        return f"{VERSION} {text_sha256}{' narrow' * self.is_narrow}"

    @property
    def identity(self) -> int:
        """A number for the text and for what is left out. It has 48 bits, which a row's `setting` holds exactly."""
        words = " ".join([self._fit_identity, *map(str, sorted(self.harmful))])
        return int(hashlib.sha256(words.encode()).hexdigest()[:12], 16)

    def harmless(self, dropped: Blocks) -> "Repairs":
        """Give these repairs without any that make the model worse on a text or task that it is pruned on.

        That is judged on the selection windows, which are neither fitted on nor reported on.
        """
        chosen = self
        while harm := chosen._harm(dropped):
            harmed = max(harm, key=harm.__getitem__)
            others = [replace(chosen, harmful=chosen.harmful | {gap: harmed}) for gap in chosen._repaired(dropped)]
            chosen = min(others, key=lambda other: sum(other._harm(dropped).values()))
        return chosen

    def _repaired(self, dropped: Blocks) -> list[Gap]:
        return [gap for gap, fit in self.fits(dropped).items() if fit.ridge is not None]

    def _harm(self, dropped: Blocks) -> dict[str, float]:
        """Give the rise in the loss that these repairs cause, on each domain that they harm.

        A rise must be clear to count, unless the loss of the whole mixture rises too.
        """
        rises = {}
        clear = {}
        for context in self.subject.selection:
            ours, plain = (x.costs([context], [dropped], "Checking the repair")[dropped] for x in (self, self.subject))
            name = context.origin.given_name or ""
            change = ours["nll_change"] + ours["ending"] - plain["nll_change"] - plain["ending"]
            low = window_means(change[:, None], context.windows.dependence).row(0, "rise", "").low
            rises[name] = float(change.mean())
            clear[name] = low is None or low > 0
        return {name: rise for name, rise in rises.items() if rise > 0 and (clear[name] or sum(rises.values()) > 0)}

    def costs(self, contexts: Sequence[Context], sets: Sequence[Blocks], stage: str) -> Costs:
        """Measure the cost of dropping each set of blocks and repairing its gaps, on all these contexts' windows."""
        if not self.is_narrow and not any(map(self._repaired, reversed(sets))):
            # These are the unrepaired models, from which not even rounding may differ.
            return self.subject.costs(contexts, sets, stage)
        conditions = {x: replace(Condition.dropping(x), intervention="repair", setting=self.identity) for x in sets}
        return self.subject.costs_under(contexts, conditions, stage, partial(self._fit_missing, sets), self._measure)

    def _measure(
        self, batch: Batch, conditions: Sequence[Condition], on_progress: Callable[[float], object]
    ) -> CheckedValues:
        measurer = self.subject.load()
        sets = [condition.dropped for condition in conditions]
        model = measurer.profiler.model
        dtype = measurer.files.stored_dtype
        on_block = partial(on_progress, len(batch.windows) / len(model.blocks))
        values = walk.measure(model, batch, sets, lambda gap: self._load(gap)[0], dtype, on_block)
        divided = [by_window(batch, flat, model.dtype) for flat in values]
        return CheckedValues(dict(zip(conditions, divided, strict=True)), check_batch(batch, values))

    def fits(self, dropped: Blocks) -> dict[Gap, RepairFit]:
        """Say how well each gap that these blocks leave is repaired."""
        self._fit_missing([dropped])
        return {gap: self._load(gap)[1] for gap in gaps_of(dropped)}

    def by_block(self, dropped: Blocks) -> dict[int, Repair]:
        """Return the repairs of the model without these blocks, by the block that each is folded into."""
        self._fit_missing([dropped])
        return {gap.host: repair for gap in gaps_of(dropped) if (repair := self._load(gap)[0])}

    def discard(self) -> None:
        """Delete the saved repairs."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fit_missing(self, sets: Iterable[Blocks]) -> None:
        """Fit and save the repair of each gap that one of these sets of blocks leaves, unless it is saved already."""
        missing = {gap for blocks in sets for gap in gaps_of(blocks) if not self._is_saved(gap)}
        if not missing:
            return
        folds = self.subject.folds
        measurer = self.subject.load()
        model = measurer.profiler.model
        for gap in missing:
            if gap.host not in folds:
                self._save(gap, None, RepairFit(None, 0.0))
        memory = replace(self.subject.fit_memory, is_narrow=self.is_narrow)
        passes = memory.passes([gap for gap in missing if gap.host in folds], self.subject.reserve)
        amount = len(self.ids) * sum(map(fitting.depth, passes))
        with ProgressBar(amount, f"Fitting repairs on {self.ids.size:,} tokens") as bar:
            for gaps in passes:
                fits = fitting.fit(model, folds, gaps, *fitting.split(self.ids), bar.advance, memory.fitted_columns)
                for gap, repair, fit in fits:
                    measurer.require_same_files()
                    self._save(gap, repair, fit)

    @cached_property
    def _folder(self) -> Path:
        subject = self.subject
        if not subject.checkpoint.is_measured:
            subject.verified_files()  # until then, the stored checksums may be those of other weights
        checkpoint = subject.checkpoint
        dtype = subject.loader.trajectory.dtype
        # Each database has its own, so that one command never deletes what another is using.
        key = (str(self.database.resolve()), checkpoint.weights_sha256, checkpoint.config_sha256, dtype)
        return cache_folder() / "repairs" / hashlib.sha256(f"{key} {self._fit_identity}".encode()).hexdigest()[:32]

    def _path(self, gap: Gap) -> Path:
        return self._folder / f"{gap.first}-{gap.last}.safetensors"

    def _is_saved(self, gap: Gap) -> bool:
        try:
            with safetensors.safe_open(self._path(gap), "pt"):
                return True
        except (OSError, safetensors.SafetensorError):  # a damaged one is fitted again
            return False

    def _save(self, gap: Gap, repair: Repair | None, fit: RepairFit) -> None:
        metadata = {"fit": json.dumps(asdict(fit)), "fold": json.dumps(asdict(repair.fold) if repair else None)}
        tensors = {"map": repair.map.contiguous()} if repair else {}
        write_atomically(self._path(gap), safetensors.torch.save(tensors, metadata))

    def _load(self, gap: Gap) -> tuple[Repair | None, RepairFit]:
        """Read a gap's repair, which is None where it was left out, and how well it fits."""
        if gap in self.harmful:
            return None, RepairFit(None, 0.0, self.harmful[gap])
        with safetensors.safe_open(self._path(gap), "pt") as file:
            fold, fit = (json.loads(file.metadata()[key]) for key in ("fold", "fit"))
            return Repair(Fold(**fold), file.get_tensor("map")) if fold else None, RepairFit(**fit)
