"""What the analyses take. Profiles are laid out [checkpoint, block, window]."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bbp.core.interventions import Condition
from bbp.core.steps import step_in_name

Floats = NDArray[np.float64]
Tokens = Mapping[str, NDArray[np.float32]]


class Unsupported(Exception):
    """The data cannot support an analysis or a figure. The message says why."""


@dataclass(frozen=True)
class CheckpointStep:
    """A checkpoint's place in training."""

    name: str
    stage: int
    step: int

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step

    @property
    def has_true_step(self) -> bool:
        """Say whether the step is a training step, and not only the order in which checkpoints were given."""
        return step_in_name(self.name) == self.step


@dataclass(frozen=True)
class MetricSums:
    """A metric summed over positions, and how many there were. Counts are exact in float64."""

    totals: Floats
    positions: Floats

    @property
    def means(self) -> Floats:
        return self.totals / self.positions

    def __getitem__(self, index: int | Sequence[int]) -> "MetricSums":
        return MetricSums(self.totals[index], self.positions[index])

    def plus(self, other: "MetricSums") -> "MetricSums":
        """Add another metric's sums over the same positions."""
        return MetricSums(self.totals + other.totals, self.positions)

    def minus(self, other: "MetricSums") -> Floats:
        """Subtract the other's means in one division of whole numbers, so that equal changes stay exact ties."""
        return (self.totals * other.positions - other.totals * self.positions) / (self.positions * other.positions)

    def weighted(self, weights: Floats) -> "MetricSums":
        """Add up sums [block, window] under window weights [draw, window], which gives [draw, block]."""
        return MetricSums(weights @ self.totals.T, weights @ self.positions.T)


@dataclass(frozen=True)
class ProfileSeries:
    """One run's profiles on one domain, in one metric."""

    run: str
    domain: str
    metric: str
    checkpoints: tuple[CheckpointStep, ...]
    blocks: tuple[int, ...]
    pooled: MetricSums  # [checkpoint, block]
    windows: MetricSums | None  # [checkpoint, block, window]; None if they are not stored, or there is only one
    no_windows: str = ""  # why they cannot be resampled, if they cannot
    unit: str = "windows"  # what its windows are called: "items" in a task, or with answers only

    @property
    def profiles(self) -> Floats:
        return self.pooled.means

    @property
    def delta(self) -> Floats:
        """The last checkpoint's profile minus the first's, as [block]."""
        return self.if_several(self.pooled[-1].minus(self.pooled[0]))

    @cached_property
    def is_flat(self) -> NDArray[np.bool_]:
        """Whether every block has the same response, as [checkpoint]."""
        return np.asarray(np.ptp(self.profiles, axis=-1) == 0)

    def if_several(self, comparison: Floats) -> Floats:
        """Pass on a comparison of the first checkpoint with the last, or NaN if they are the same one."""
        return comparison if len(self.checkpoints) > 1 else np.full(np.shape(comparison), np.nan)

    def why_undefined(self, otherwise: str) -> str:
        return "there is only one checkpoint" if len(self.checkpoints) < 2 else otherwise

    def at(self, orders: Collection[tuple[int, int]]) -> "ProfileSeries":
        """Keep only the checkpoints at these (stage, step)."""
        chosen = [index for index, checkpoint in enumerate(self.checkpoints) if checkpoint.order in orders]
        return replace(
            self,
            checkpoints=tuple(self.checkpoints[index] for index in chosen),
            pooled=self.pooled[chosen],
            windows=self.windows and self.windows[chosen],
        )


@dataclass(frozen=True)
class Pair:
    """One run's per-token values at an early and a final checkpoint, each [2, window, position]."""

    run: str
    early: CheckpointStep
    final: CheckpointStep
    n_blocks: int
    seed_index: NDArray[np.int64]  # [window]: its number within its text seed
    values: Mapping[Condition, Tokens]
    no_windows: str = ""  # why its windows cannot be resampled, if they cannot

    def depth_terms(self, block: int) -> list[float]:
        """Give a block's depth and its square for a regression, or fewer terms if few blocks were measured."""
        degree = min(2, len({condition.block for condition in self.values}) - 1)
        return [(block / (self.n_blocks - 1)) ** power for power in range(1, degree + 1)]
