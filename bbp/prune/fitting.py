"""Fitting the linear maps that stand in for dropped blocks, by ridge regression on the intact model.

The idea is ReplaceMe's. X [token, column] is what the fold of the block before a gap reads (see `Fold`), and
Y [token, width] is what the gap's blocks add to the residual. The map T [column, width] makes X T close to Y.

The search only has to rank candidates, so its fit is narrow: it uses only X's largest columns, about as many as the
residual has. That makes the sums several times smaller, and each solve far cheaper. A random projection of X to the
same size ranks much worse. Dropping three blocks of GPT-2 or SmolLM2-135M, narrow fits chose as well as whole ones: the
KL was 0.260 against 0.264, and 0.145 for both (`benchmarks/ranking.py MODEL wikitext-2 --length 128
--windows-per-seed 2 --long-length 128 --fit-tokens 16384`).
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.hardware.memory import chunk_windows
from bbp.engine.hardware.workers import Workers
from bbp.engine.model.opened import Entry, Model
from bbp.prune.folds import Fold, Repair, observing
from bbp.prune.terms import Gap, RepairFit

BATCH_TOKENS = 4096  # fixed, so that no sum depends on the memory that is free
CHUNK_TOKENS = 256  # shorter windows go through the model together
FEWEST_COLUMNS = 256  # in a narrow fit
PANEL = 384  # columns of X whose products one worker makes
HELD_OUT_EVERY = 8  # windows
# The ridge strengths to try, as multiples of the mean of the diagonal of X'X.
STRENGTHS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
FIRST_TRIED = STRENGTHS.index(0.1)


@dataclass(frozen=True)
class FitMemory:
    """The memory that fitting takes, for X with `columns`, a residual of `width`, and windows of `length` tokens.

    For Llama-3 8B, a narrow fit needs at least 1.5 GB and a whole one 8.5 GB. The 30 candidates of a search's first
    step then take 1 or 10 passes over the text in 20 GB, and 3 or 30 in 9 GB.
    """

    columns: int
    width: int
    length: int
    is_narrow: bool = False

    @property
    def fitted_columns(self) -> int:
        return min(self.columns, max(self.width, FEWEST_COLUMNS)) if self.is_narrow else self.columns

    def bytes_for(self, gaps: Collection[Gap]) -> int:
        """Return the bytes on the device that it takes to fit these gaps in one pass over the text."""
        columns = self.fitted_columns
        width = self.width
        tokens = max(BATCH_TOKENS, self.length)
        hosts = len({gap.host for gap in gaps})
        sums = 2 * 8 * columns * (hosts * columns + len(gaps) * width)  # the fitted and the held-out, in float64
        at_once = max(len({x.host for x in gaps if x.host <= gap.host <= x.last}) for gap in gaps)
        waiting = 4 * tokens * at_once * (columns + width)  # each host's X and residual, until its gaps have run
        solving = 8 * columns * (columns + 5 * width)
        running = 4 * tokens * (self.columns + 5 * width)
        return sums + waiting + max(solving, running)

    def passes(self, gaps: Iterable[Gap], room: int) -> list[list[Gap]]:
        """Sort the gaps into as few groups as `room` bytes allow. Each group takes one pass over the text."""
        groups: list[list[Gap]] = []
        for gap in sorted(gaps):
            if groups and self.bytes_for([*groups[-1], gap]) <= room:
                groups[-1].append(gap)
            else:
                groups.append([gap])
        return groups


class RidgeSums:
    """The sums that ridge regression needs, in float64: X'X, and for each gap X'Y and the sum of Y's squares.

    The gaps are those that follow one block, so they share X.
    """

    def __init__(self, columns: int, device: torch.device) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float64, device=device)
        self._panels = [slice(start, start + PANEL) for start in range(0, columns, PANEL)]
        self.cross: dict[Gap, Tensor] = {}  # each [column, width]
        self.squares: dict[Gap, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=device))

    def add_inputs(self, x: Tensor, workers: Workers) -> None:
        """Add a batch's X [token, column]. X'X is symmetric, so only half of it is made."""

        def add(panel: slice) -> None:
            self._lower[panel, : panel.stop] += x[:, panel].T @ x[:, : panel.stop]

        workers.map(add, reversed(self._panels))

    def add_target(self, gap: Gap, x: Tensor, y: Tensor, workers: Workers) -> None:
        """Add a gap's Y [token, width] for the batch whose X is `x`."""
        if gap not in self.cross:
            self.cross[gap] = self._lower.new_zeros(x.shape[1], y.shape[1])

        def add(panel: slice) -> None:
            self.cross[gap][panel] += x[:, panel].T @ y

        workers.map(add, self._panels)
        self.squares[gap] += y.square().sum(dtype=torch.float64)

    def gram(self) -> Tensor:
        """Return the whole of X'X, [column, column]."""
        for panel in self._panels:
            self._lower[: panel.start, panel] = self._lower[panel, : panel.start].T
        return self._lower


def split(ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Split ids [window, position] into the windows to fit on, and those kept out to choose the ridge strength."""
    held_out = np.arange(len(ids)) % HELD_OUT_EVERY == min(HELD_OUT_EVERY // 2, len(ids) - 1)
    return ids[~held_out], ids[held_out]


def depth(gaps: Iterable[Gap]) -> int:
    """Count the blocks that a pass over the text must run in order to fit these gaps."""
    return 1 + max(gap.last for gap in gaps)


def fit(
    model: Model,
    folds: Mapping[int, Fold],
    gaps: Sequence[Gap],
    fitted: NDArray[np.int64],
    held_out: NDArray[np.int64],
    on_block: Callable[[int], object] = lambda windows: None,
    most_columns: int = sys.maxsize,
) -> Iterator[tuple[Gap, Repair | None, RepairFit]]:
    """Fit a repair for each of the sorted `gaps` in one pass over the text. It is None where it would not help.

    `fitted` and `held_out` are input ids [window, position], and the ridge strength is chosen on the second.
    `on_block` is told how many windows have gone through another block. Only the `most_columns` largest of X are used.
    """
    columns: dict[int, _Columns] = defaultdict(lambda: _Columns(most_columns))
    fitted_sums, held_out_sums = (
        _gather_sums(model, folds, gaps, ids, on_block, columns) for ids in (fitted, held_out)
    )
    for gap in gaps:
        solution, outcome = solve(fitted_sums[gap.host], held_out_sums[gap.host], gap)
        whole = None if solution is None else columns[gap.host].widen(solution.cpu())
        yield gap, None if whole is None else Repair(folds[gap.host], whole), outcome


class _Columns:
    """At most `size` columns of one block's X: those that are largest in the first batch."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._all = 0
        self._chosen: Tensor | None = None

    def narrow(self, x: Tensor) -> Tensor:
        if x.shape[1] <= self._size:
            return x
        if self._chosen is None:
            self._all = x.shape[1]
            self._chosen = x.norm(dim=0).topk(self._size).indices
        return x.index_select(1, self._chosen)

    def widen(self, narrow: Tensor) -> Tensor:
        """Turn a map from the chosen columns into one from all of them."""
        if self._chosen is None:
            return narrow
        return narrow.new_zeros(self._all, narrow.shape[1]).index_copy_(0, self._chosen.cpu(), narrow)


def _gather_sums(
    model: Model,
    folds: Mapping[int, Fold],
    gaps: Sequence[Gap],
    ids: NDArray[np.int64],
    on_block: Callable[[int], object],
    columns: Mapping[int, _Columns],
) -> dict[int, RidgeSums]:
    """Run the intact model over ids [window, position], and return the sums of each block that a gap follows."""
    longest = {gap.host: gap for gap in gaps}
    sums: dict[int, RidgeSums] = {}
    for batch in torch.from_numpy(ids).split(max(1, BATCH_TOKENS // ids.shape[1])):
        waiting: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for block, residual, whole_x in _intact_pass(
            model, batch, {host: folds[host] for host in longest}, depth(gaps)
        ):
            for gap in (gap for gap in gaps if gap.last == block):
                host_x, host_residual, weight = waiting.pop(gap.host) if gap == longest[gap.host] else waiting[gap.host]
                sums[gap.host].add_target(gap, host_x, (residual - host_residual) * weight, model.workers)
            if whole_x is not None:
                # Unweighted, a few tokens with very large activations would decide the fit.
                weight = 1 / residual.norm(dim=1, keepdim=True).clamp(min=1e-12)
                x = columns[block].narrow(whole_x.mul_(weight))
                if block not in sums:
                    sums[block] = RidgeSums(x.shape[1], model.device)
                waiting[block] = x, residual, weight
                sums[block].add_inputs(x, model.workers)
            on_block(len(batch))
    return sums


def _intact_pass(
    model: Model, ids: Tensor, folds: Mapping[int, Fold], blocks: int
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Run the first `blocks` blocks. After each, yield its number, the residual [token, width], and X if it has one."""

    def run(block: int, take: Callable[[], Tensor] | None, lane: tuple[Tensor, Entry]) -> tuple[Tensor, Tensor | None]:
        return model.run_block(block, *lane), take() if take else None

    size = max(chunk_windows(ids.shape[1], on_gpu=model.device.type == "cuda"), CHUNK_TOKENS // ids.shape[1])
    entries = [model.enter(chunk) for chunk in ids.to(model.device).split(size)]
    states = [entry.state for entry in entries]
    for block, module in enumerate(model.blocks[:blocks]):
        watch = observing(module, folds[block]) if block in folds else nullcontext()
        with model.resident(block), model.accelerated(module), watch as take:
            outputs = model.workers.map(partial(run, block, take), zip(states, entries, strict=True))
        states = [state for state, _ in outputs]
        x = torch.cat([chunk_x for _, chunk_x in outputs if chunk_x is not None]) if block in folds else None
        del outputs
        yield block, torch.cat(states).flatten(0, 1).float(), x


def solve(fitted: RidgeSums, held_out: RidgeSums, gap: Gap) -> tuple[Tensor | None, RepairFit]:
    """Solve for the map [column, width] at the strength that does best on the held-out tokens, or None if none helps.

    The search goes downhill from a typical strength. Its three or four Cholesky factors cost less than one
    eigendecomposition.
    """
    attempt = partial(_solve_at, fitted.gram(), fitted.cross[gap], held_out.gram(), held_out.cross[gap])
    best = FIRST_TRIED
    (solution, gain) = attempt(STRENGTHS[FIRST_TRIED])
    for step in (1, -1):
        while 0 <= best + step < len(STRENGTHS):
            other, other_gain = attempt(STRENGTHS[best + step])
            if not other_gain > gain:
                break
            best = best + step
            solution = other
            gain = other_gain
        if best != FIRST_TRIED:
            break
    if not gain > 0:
        return None, RepairFit(None, 0.0)
    return solution, RepairFit(STRENGTHS[best], gain / float(held_out.squares[gap]))


def _solve_at(
    gram: Tensor, cross: Tensor, held_out_gram: Tensor, held_out_cross: Tensor, strength: float
) -> tuple[Tensor | None, float]:
    """Return the map at one ridge strength, and by how much it lowers the held-out squared error."""
    diagonal = gram.diagonal().clone()
    gram.diagonal().add_(strength * diagonal.mean())  # in place, since a copy can take gigabytes
    factor, failed = torch.linalg.cholesky_ex(gram)
    gram.diagonal().copy_(diagonal)
    if failed:
        return None, -torch.inf
    half = torch.linalg.solve_triangular(factor, cross, upper=False)
    solution = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return solution.float(), float((solution * (2 * held_out_cross - held_out_gram @ solution)).sum())
