"""Ridge regression from sums that are gathered batch by batch."""

from functools import partial

import torch
from torch import Tensor

from bbp.engine.workers import Workers
from bbp.prune.terms import RepairFit

# As multiples of the mean of the diagonal of X'X.
STRENGTHS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
FIRST_TRIED = STRENGTHS.index(0.1)
PANEL = 384  # columns of X whose products one worker makes


class Sums:
    """X'X, and X'Y and the sum of Y's squares for each of several targets, in float64."""

    def __init__(self, columns: int, width: int, targets: int, device: torch.device) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float64, device=device)
        self.cross = torch.zeros(targets, columns, width, dtype=torch.float64, device=device)
        self.squares = torch.zeros(targets, dtype=torch.float64, device=device)
        self._panels = [slice(start, start + PANEL) for start in range(0, columns, PANEL)]

    def add_inputs(self, x: Tensor, workers: Workers) -> None:
        """x is [token, column]. X'X is symmetric, so only half of it is made."""

        def add(panel: slice) -> None:
            self._lower[panel, : panel.stop] += x[:, panel].T @ x[:, : panel.stop]

        workers.map(add, reversed(self._panels))

    def add_target(self, target: int, x: Tensor, y: Tensor, workers: Workers) -> None:
        """y is [token, width]."""

        def add(panel: slice) -> None:
            self.cross[target, panel] += x[:, panel].T @ y

        workers.map(add, self._panels)
        self.squares[target] += y.square().sum(dtype=torch.float64)

    def gram(self) -> Tensor:
        """X'X [column, column]"""
        for panel in self._panels:
            self._lower[: panel.start, panel] = self._lower[panel, : panel.start].T
        return self._lower


def solve(fitted: Sums, held_out: Sums, target: int) -> tuple[Tensor | None, RepairFit]:
    """The map [column, width] at the strength that does best on the held-out tokens; None if it does not help there.

    The search goes downhill from a typical strength. Its three or four Cholesky factors cost less than one
    eigendecomposition.
    """
    attempt = partial(_attempt, fitted.gram(), fitted.cross[target], held_out.gram(), held_out.cross[target])
    best, (solution, gain) = FIRST_TRIED, attempt(STRENGTHS[FIRST_TRIED])
    for step in (1, -1):
        while 0 <= best + step < len(STRENGTHS):
            other, other_gain = attempt(STRENGTHS[best + step])
            if not other_gain > gain:
                break
            best, solution, gain = best + step, other, other_gain
        if best != FIRST_TRIED:
            break
    if not gain > 0:
        return None, RepairFit(None, 0.0)
    return solution, RepairFit(STRENGTHS[best], gain / float(held_out.squares[target]))


def _attempt(
    gram: Tensor, cross: Tensor, held_out_gram: Tensor, held_out_cross: Tensor, strength: float
) -> tuple[Tensor | None, float]:
    """The map, and by how much it lowers the held-out squared error."""
    diagonal = gram.diagonal().clone()
    gram.diagonal().add_(strength * diagonal.mean())  # in place, since a copy can take gigabytes
    factor, failed = torch.linalg.cholesky_ex(gram)
    gram.diagonal().copy_(diagonal)
    if failed:
        return None, -torch.inf
    half = torch.linalg.solve_triangular(factor, cross, upper=False)
    solution = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return solution.float(), float((solution * (2 * held_out_cross - held_out_gram @ solution)).sum())
