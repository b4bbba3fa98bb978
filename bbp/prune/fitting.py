"""Fitting, on the intact model, the linear maps that stand in for gaps. The idea is ReplaceMe's.

X is what the fold of the block before a gap reads, and Y is what the gap's blocks add to the residual.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.model import Entry, Model
from bbp.engine.sweep import chunk_windows
from bbp.prune import ridge
from bbp.prune.folds import Fold, Repair, observing
from bbp.prune.terms import Gap, RepairFit

BATCH_TOKENS = 4096  # fixed, so that no sum depends on the memory that is free
CHUNK_TOKENS = 256  # shorter windows go through the model together

Hosts = dict[int, list[Gap]]  # the gaps that follow each block


@dataclass(frozen=True)
class Sizes:
    """What the memory of a fit depends on. Results are bytes on the device."""

    columns: int
    width: int
    length: int

    def per_host(self, gaps: int) -> int:
        """Its fitted and held-out sums, and one batch of its X."""
        sums = 2 * 8 * self.columns * (self.columns + gaps * self.width)
        return sums + 4 * max(BATCH_TOKENS, self.length) * (self.columns + self.width)

    @property
    def working(self) -> int:
        """For solving, or for the batch on its way through the model."""
        solving = 8 * self.columns * (self.columns + 5 * self.width)
        return max(solving, 4 * max(BATCH_TOKENS, self.length) * (self.columns + 5 * self.width))


def passes(gaps: Iterable[Gap], sizes: Sizes, room: int) -> list[Hosts]:
    """The gaps in as few groups as `room` bytes allow. Each group takes one pass over the text."""
    groups: list[Hosts] = []
    for gap in sorted(gaps):
        joined = {host: list(own) for host, own in groups[-1].items()} if groups else {}
        joined.setdefault(gap.host, []).append(gap)
        if groups and sizes.working + sum(sizes.per_host(len(own)) for own in joined.values()) <= room:
            groups[-1] = joined
        else:
            groups.append({gap.host: [gap]})
    return groups


def depth(hosts: Hosts) -> int:
    """How many blocks a pass runs."""
    return 1 + max(gap.last for gaps in hosts.values() for gap in gaps)


def fit(
    model: Model,
    folds: Mapping[int, Fold],
    hosts: Hosts,
    fitted: NDArray[np.int64],
    held_out: NDArray[np.int64],
    on_block: Callable[[int], object] = lambda windows: None,
) -> Iterator[tuple[Gap, Repair | None, RepairFit]]:
    """Each gap's repair, from input ids [window, position]. The ridge strength is chosen on `held_out`."""
    fitted_sums, held_out_sums = (_gather(model, folds, hosts, ids, on_block) for ids in (fitted, held_out))
    for host, gaps in hosts.items():
        own = fitted_sums.pop(host), held_out_sums.pop(host)
        for target, gap in enumerate(gaps):
            solution, outcome = ridge.solve(*own, target)
            yield gap, None if solution is None else Repair(folds[host], solution.cpu()), outcome


def _gather(
    model: Model, folds: Mapping[int, Fold], hosts: Hosts, ids: NDArray[np.int64], on_block: Callable[[int], object]
) -> dict[int, ridge.Sums]:
    ends = defaultdict(list)
    for gaps in hosts.values():
        for target, gap in enumerate(gaps):
            ends[gap.last].append((target, gap))
    sums: dict[int, ridge.Sums] = {}
    size = max(1, BATCH_TOKENS // ids.shape[1])
    for start in range(0, len(ids), size):
        batch = torch.from_numpy(ids[start : start + size]).to(model.device)
        waiting: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for block, residual, x in _intact_pass(model, batch, {host: folds[host] for host in hosts}, depth(hosts)):
            for target, gap in ends[block]:
                host_x, host_residual, weight = (
                    waiting.pop(gap.host) if gap == hosts[gap.host][-1] else waiting[gap.host]
                )
                sums[gap.host].add_target(target, host_x, (residual - host_residual) * weight, model.workers)
            if x is not None:
                # Unweighted, a few tokens with very large activations would decide the fit.
                weight = 1 / residual.norm(dim=1, keepdim=True).clamp(min=1e-12)
                if block not in sums:
                    sums[block] = ridge.Sums(x.shape[1], residual.shape[1], len(hosts[block]), model.device)
                waiting[block] = x.mul_(weight), residual, weight
                sums[block].add_inputs(x, model.workers)
            on_block(len(batch))
    return sums


def _intact_pass(
    model: Model, ids: Tensor, folds: Mapping[int, Fold], blocks: int
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """After each block: its number, the residual [token, width], and X [token, column] where it has a fold."""

    def run(block: int, take: Callable[[], Tensor] | None, lane: tuple[Tensor, Entry]) -> tuple[Tensor, Tensor | None]:
        return model.run_block(block, *lane), take() if take else None

    length = ids.shape[1]
    entries = [model.enter(x) for x in ids.split(max(chunk_windows(model.device, length), CHUNK_TOKENS // length))]
    states = [entry.state for entry in entries]
    for block, module in enumerate(model.blocks[:blocks]):
        watch = observing(module, folds[block]) if block in folds else nullcontext()
        with model.resident(block), model.accelerated(module), watch as take:
            outputs = model.workers.map(partial(run, block, take), zip(states, entries, strict=True))
        states = [state for state, _ in outputs]
        x = torch.cat([own for _, own in outputs if own is not None]) if block in folds else None
        del outputs
        yield block, torch.cat(states).flatten(0, 1).float(), x
