"""Repairing the gaps that dropped blocks leave: choosing text to fit on, and keeping each repair once it is fitted."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.files import cache_folder, write_atomically
from bbp.core.interventions import Condition
from bbp.core.windows import Batch, Windows
from bbp.engine.checks import check_batch
from bbp.engine.profiler import CheckedValues
from bbp.engine.scoring import by_window
from bbp.measure.progress import ProgressBar, amount_missing
from bbp.prune import fitting, walk
from bbp.prune.folds import Fold, Repair
from bbp.prune.subject import Costs, Subject
from bbp.prune.terms import Blocks, Gap, RepairFit, gaps_of
from bbp.store import measurements
from bbp.store.catalog import Context

log = logging.getLogger(__name__)

VERSION = 1  # of the fit. Raising it sets aside stored rows and saved repairs.
SEARCH_SHARE = 4  # the search only ranks, so it fits on a quarter of the default number of tokens
MATCHED_TOKENS = 4  # in a row, by which two windows are taken to overlap


class Repairs:
    """The repairs that are fitted on one text, given as input ids [window, position].

    A gap's repair does not depend on what else is dropped. Each is fitted when it is first needed, and saved as a file
    in the cache, where it takes no memory and outlasts an interruption.
    """

    def __init__(self, subject: Subject, database: Path, ids: NDArray[np.int64]) -> None:
        self._subject, self._database, self.ids = subject, database, ids
        text_sha256 = hashlib.sha256(f"{ids.shape}".encode() + ids.astype("<i4").tobytes()).hexdigest()
        digest = hashlib.sha256(f"{VERSION} {text_sha256}".encode()).hexdigest()
        self.identity = int(digest[:12], 16)  # 48 bits, which a row's `setting` holds exactly

    def for_search(self, width: int) -> "Repairs":
        """Return the cheaper repairs by which the search ranks its candidates, for a residual of this width."""
        return Repairs(self._subject, self._database, search_text(self.ids, width))

    def costs(self, contexts: Sequence[Context], sets: Sequence[Blocks], stage: str) -> Costs:
        """Measure the cost of dropping each set of blocks and repairing its gaps, on all these contexts' windows."""
        subject, db = self._subject, self._subject.loader.db
        conditions = {x: replace(Condition.dropping(x), intervention="repair", setting=self.identity) for x in sets}
        tasks = subject.tasks(contexts, conditions)
        if amount_missing(db, tasks):
            self._fit_missing(sets)  # before the request, which would show as missing for good if this fails
            measurer = subject.load()
            with ProgressBar(subject.request(tasks), stage) as bar:
                for task in tasks:
                    for lacking, windows in measurements.missing(db, task).items():
                        whole, measure = task.context.windows.batch(windows), partial(self._measure, lacking, bar)
                        for batch, measured in measurer.profiler.in_batches(whole, measure):
                            measurer.save(task, batch, measured)
        return subject.stored_costs(tasks, conditions)

    def _measure(self, conditions: Sequence[Condition], bar: ProgressBar, batch: Batch) -> CheckedValues:
        measurer, sets = self._subject.load(), [condition.dropped for condition in conditions]
        model, dtype = measurer.profiler.model, measurer.files.stored_dtype
        on_block = partial(bar.advance, len(sets) * len(batch.windows) / len(model.blocks))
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
        folds, measurer = self._subject.folds, self._subject.load()
        model = measurer.profiler.model
        for gap in missing:
            if gap.host not in folds:
                self._save(gap, None, RepairFit(None, 0.0))
        passes = self._subject.fit_memory.passes([gap for gap in missing if gap.host in folds], self._subject.reserve)
        amount = len(self.ids) * sum(map(fitting.depth, passes))
        with ProgressBar(amount, f"Fitting repairs on {self.ids.size:,} tokens") as bar:
            for gaps in passes:
                for gap, repair, fit in fitting.fit(model, folds, gaps, *fitting.split(self.ids), bar.advance):
                    measurer.require_same_files()
                    self._save(gap, repair, fit)

    @cached_property
    def _folder(self) -> Path:
        subject = self._subject
        if not subject.checkpoint.is_measured:
            subject.verified_files()  # until then, the stored checksums may be those of other weights
        checkpoint, dtype = subject.checkpoint, subject.loader.trajectory.dtype
        # Each database has its own, so that one command never deletes what another is using.
        key = (str(self._database.resolve()), checkpoint.weights_sha256, checkpoint.config_sha256, dtype)
        return cache_folder() / "repairs" / hashlib.sha256(f"{key} {self.identity}".encode()).hexdigest()[:32]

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
        with safetensors.safe_open(self._path(gap), "pt") as file:
            fold, fit = (json.loads(file.metadata()[key]) for key in ("fold", "fit"))
            return Repair(Fold(**fold), file.get_tensor("map")) if fold else None, RepairFit(**fit)


def fitting_text(halves: Sequence[tuple[Sequence[int], Windows]], tokens: int | None, width: int) -> NDArray[np.int64]:
    """Cut the input ids [window, position] that repairs are fitted on, apart from the windows that choose the blocks.

    `halves` has the token ids of each text's first half, with its selection windows. The texts share the `tokens`
    equally, as far as each lasts. The default number depends on the residual's `width`.
    """
    length, bos = halves[0][1].length, halves[0][1].bos
    free = [_free_windows(ids, selection) for ids, selection in halves]
    wanted = left = max(2, -(-(tokens or _default_tokens(width)) // length))
    for done, index in enumerate(sorted(range(len(free)), key=lambda index: len(free[index]))):
        free[index] = _spread(free[index], left // (len(free) - done))
        left -= len(free[index])
    ids = np.concatenate(free)
    if len(ids) < 2:
        raise BbpError(
            "The first half of the text has no room, beside the selection windows, for text to fit the repair on."
            " Give a longer text, or lower --windows-per-seed."
        )
    if len(ids) < wanted:
        log.warning(
            f"The repair is fitted on {ids.size:,} tokens, not {wanted * length:,}, because the first half of the"
            " text has no more beside the selection windows. A longer text gives a better repair."
        )
    return ids if bos is None else np.insert(ids, 0, bos, axis=1)


def search_text(ids: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """Pick those of the fitting windows, ids [window, position], on which the search fits its candidates' repairs."""
    return _spread(ids, max(fitting.HELD_OUT_EVERY, _default_tokens(width) // SEARCH_SHARE // ids.shape[1]))


def _default_tokens(width: int) -> int:
    # An MLP is about four times as wide as the residual, so this gives 16 tokens or more for each of its columns.
    return max(65_536, 64 * width)


def _free_windows(ids: Sequence[int], selection: Windows) -> NDArray[np.int64]:
    """Cut every window that fits between the selection windows, as [window, position]."""
    tokens, length = np.asarray(ids, np.int64), selection.length
    placed = zip(selection.starts, selection.tokens, strict=True)
    # Of a huge token file, `ids` are only a sample, in which the selection windows' places mean nothing.
    is_sample = not all(np.array_equal(tokens[start : start + length + 1], window) for start, window in placed)
    taken = [] if is_sample else sorted(selection.starts)
    stretches = zip([0, *(start + length + 1 for start in taken)], [*taken, len(ids)], strict=True)
    starts = [start for first, end in stretches for start in range(first, end - length + 1, length)]
    windows: NDArray[np.int64] = tokens[np.array(starts, np.int64)[:, None] + np.arange(length)]
    return _without_overlaps(windows, selection) if is_sample else windows


def _without_overlaps(windows: NDArray[np.int64], selection: Windows) -> NDArray[np.int64]:
    """Leave out the windows that begin or end with a phrase of a selection window, as any that overlaps one does."""
    size = min(MATCHED_TOKENS, selection.length)
    phrases = {tuple(ids[start : start + size]) for ids in selection.tokens.tolist() for start in range(len(ids))}
    is_apart = [phrases.isdisjoint((tuple(ids[:size]), tuple(ids[-size:]))) for ids in windows]
    return np.compress(is_apart, windows, axis=0)


def _spread(windows: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Keep at most `count` of the windows, evenly spaced."""
    return windows if len(windows) <= count else windows[np.linspace(0, len(windows) - 1, count).astype(np.int64)]
