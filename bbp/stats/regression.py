"""Regressions. Least squares works on sums of products per window, which resample cheaply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.estimates import Options
from bbp.core.profiles import Floats, Pair, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import EXPERIMENT_SEED, RUN_DRAWS, Estimates, run_draws, window_draws

COLLINEAR = "a term of the regression is constant or repeats others"
HELD_OUT_WINDOWS = (2, 5)  # of each text seed
SMALLEST_EIGENVALUE = 1e-11  # of the terms' cosines; below it rounding would decide the coefficients


def cross_products(columns: Sequence[Any], kept: NDArray[np.bool_]) -> Floats:
    """Sum the columns' products over the kept positions, as [window, column, column].

    The columns broadcast to [window, position].
    """
    table = np.empty((len(kept), len(columns), kept.shape[1]))
    for index, column in enumerate(columns):
        table[:, index] = np.where(kept, column, 0)
    return table @ table.transpose(0, 2, 1)


def weighted(weights: Floats, sums: Floats) -> Floats:
    """Add up sums [unit, ...] under weights [draw, unit], which gives [draw, ...]."""
    return np.tensordot(weights, sums, 1)


def solve(matrix: Floats, right: Floats) -> Floats:
    """Solve normal equations [..., term, term] for [..., term, target]. Singular ones give NaN."""
    scale = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1).clip(min=0))[..., None]
    cosines = np.nan_to_num(divide(matrix, scale * np.swapaxes(scale, -1, -2)))
    regular = (np.linalg.eigvalsh(cosines)[..., 0] > SMALLEST_EIGENVALUE)[..., None, None]
    solution = np.linalg.solve(
        np.where(regular, cosines, np.eye(matrix.shape[-1])), np.nan_to_num(divide(right, scale))
    )
    return np.where(regular, divide(solution, scale), np.nan)


def least_squares(sums: Floats, targets: int = 1) -> Floats:
    """Fit coefficients [..., term, target] from sums of products whose last columns are the targets."""
    return solve(sums[..., :-targets, :-targets], sums[..., :-targets, -targets:])


def logistic(terms: Floats, outcome: Floats, start: Floats | None = None) -> Floats:
    """Fit a logistic regression on terms [row, term] by Newton's method.

    The coefficients are NaN if the terms are collinear or separate the outcomes perfectly.
    """
    from scipy.special import expit

    coefficients = np.zeros(terms.shape[1]) if start is None else start
    for _ in range(30):  # under separation the steps never shrink
        fitted = expit(terms @ coefficients)
        curvature = (terms * (fitted * (1 - fitted))[:, None]).T @ terms
        step = solve(curvature, (terms.T @ (outcome - fitted))[:, None])[:, 0]
        if not np.isfinite(step).all():
            break
        coefficients = coefficients + step
        if abs(step).max() < 1e-7:
            return coefficients
    return np.full(terms.shape[1], np.nan)


@dataclass(frozen=True)
class HeldOut:
    """Regressions that are fitted on some windows and scored on the others.

    `sums` holds the sums of products [run, window, column, column]. Column 0 is the constant, and the last the target.
    The held-out windows are those of Tao, Cheng and Xie (arXiv:2610.01165).
    """

    sums: Floats
    is_test: NDArray[np.bool_]  # [window]
    no_windows: str = ""  # why one run's windows cannot be resampled, if they cannot

    @classmethod
    def of(cls, pairs: Sequence[Pair], sums: Sequence[Floats]) -> "HeldOut":
        is_test = np.isin(pairs[0].seed_index, HELD_OUT_WINDOWS)
        if not is_test.any():
            raise Unsupported("held-out R² needs --windows-per-seed 3 or more")
        return cls(np.array(sums), is_test, pairs[0].no_windows)

    def r2(self, models: Sequence[Sequence[int]], options: Options) -> Estimates:
        """Compute each model's held-out R². A model is a list of its columns, beside the constant and the run."""
        train, test = (self.sums * mask[:, None, None] for mask in (~self.is_test, self.is_test))
        target = test[..., [0, -1], :][..., [0, -1]]
        # Taking out each run's training means equals fitting its indicator, and leaves runs additive.
        means = np.nan_to_num(divide(train.sum(1)[:, 0], train.sum(1)[:, :1, 0]))
        centring = np.tile(np.eye(self.sums.shape[-1]), (len(means), 1, 1, 1))
        centring[:, 0, 1:, 0] = -means[:, 1:]
        train, test = (centring @ x @ np.swapaxes(centring, -1, -2) for x in (train, test))
        if len(means) > 1:
            draws = run_draws(len(means), options.draws or RUN_DRAWS, options.seed_or(EXPERIMENT_SEED))
            train = train.sum(1)
            test = test.sum(1)
            target = target.sum(1)
        else:
            draws = window_draws(options, self.is_test.astype(np.int64), self.no_windows)
            train = train[0]
            test = test[0]
            target = target[0]
        raw = self.sums.sum((0, 1)).diagonal()
        # Centring leaves rounding errors in a constant column, which would pass for a signal.
        is_constant = (train + test).sum(0).diagonal() <= 1e-12 * raw
        weights = np.vstack([np.ones(len(train)), draws.weights])
        train, test, target = (weighted(weights, x) for x in (train, test, target))
        spread = target[:, 1, 1] - divide(target[:, 0, 1] ** 2, target[:, 0, 0])
        spread[spread <= 1e-12 * target[:, 1, 1]] = np.nan
        scores = []
        for model in models:
            columns = np.array([0, *model, -1])
            fitted = least_squares(train[:, columns[:, None], columns])[..., 0]
            residual = np.hstack([-fitted, np.ones((len(fitted), 1))])
            error = np.einsum("di,dij,dj->d", residual, test[:, columns[:, None], columns], residual)
            scores.append(np.where(is_constant[list(model)].any(), np.nan, 1 - error / spread))
        table = np.stack(scores, axis=1)
        return Estimates(table[0], table[:1], table[1:], draws, are_means=False)


def log_size(x: NDArray[np.float32]) -> Floats:
    return np.log(x.astype(np.float64) + 1e-12)
