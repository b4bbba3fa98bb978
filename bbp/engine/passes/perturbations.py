"""Perturbations of a set relative size: along the missing update, or in a control direction.

They are the matched perturbations and the direction controls of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.interventions import Condition
from bbp.engine.passes.interventions import Branch, Step
from bbp.engine.passes.metrics import cosine, relative_size, rms

SMALLEST_UPDATE = 1e-4  # r_nat
SMALLEST_STATE = 1e-6  # RMS(h+)


class Targets:
    """The update size that two checkpoints have in common, and what is excluded, as [window, block, input position]."""

    def __init__(self, early: NDArray[np.float32], final: NDArray[np.float32], device: torch.device) -> None:
        """Each checkpoint's sizes are [window, (r_nat, RMS(h+)), block, input position]."""
        r_nat, state = torch.from_numpy(np.minimum(early, final)).to(device).unbind(1)
        self.size = r_nat
        self.excluded = (r_nat < SMALLEST_UPDATE) | (state < SMALLEST_STATE)


def interpolate(h: Tensor, h_plus: Tensor, beta: Tensor) -> Tensor:
    """Compute h+ + beta (h - h+) in float32. It is exactly h at beta = 1, which rounding would miss."""
    h = h.float()
    h_plus = h_plus.float()
    beta = beta[..., None]
    return torch.where(beta == 1, h, torch.where(beta == 0, h_plus, h_plus + beta * (h - h_plus)))


@dataclass(frozen=True)
class Perturbation:
    """The edit that perturbs a block's output. `setting` is its scale, or the seed or the shift of a control."""

    kind: str
    setting: float
    targets: Targets

    def __call__(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        h_plus = step.h_plus.float()
        natural = step.h.float() - step.h_plus.float()
        is_control = self.kind in ("random", "permuted")
        excluded = self.targets.excluded[step.chunk.rows, step.block]
        if self.kind == "permuted":
            excluded = excluded | self._permute(excluded, step)  # it would borrow no direction
        common = self.targets.size[step.chunk.rows, step.block]
        target = torch.where(excluded, 0, common * (1 if is_control else self.setting))
        r_nat = relative_size(step.h, h_plus)
        beta = torch.where(excluded, 0, target / r_nat)
        if is_control:
            direction = self._random(natural, step) if self.kind == "random" else self._permute(natural, step)
            gain = torch.where(excluded, 0, beta * rms(natural) / rms(direction))
            ideal = h_plus + gain[..., None] * direction
        else:
            ideal = interpolate(step.h, h_plus, beta)
        executed = ideal.to(step.h_plus.dtype)

        r_exec = relative_size(executed, h_plus)
        ideal_error = (relative_size(ideal, h_plus) - target).abs()
        bound = rms(executed.float() - ideal) / (rms(h_plus) + 1e-8)
        values = {
            "excluded": excluded.float(),
            "r_nat": r_nat,
            "r_target": target,
            "r_exec": r_exec,
            "ideal_target_error": ideal_error / (1e-5 * target).clamp(min=1e-7),
            "observed_target_error": (r_exec - target).abs() - ideal_error - bound,
        }
        if self.kind != "matched":
            values["injected"] = executed.float() - h_plus  # kept until the top tokens are known
        if self.kind == "random":
            values["ideal_cosine"] = torch.where(excluded, 0, cosine(direction, natural).abs())
            values["executed_cosine"] = cosine(values["injected"], natural).abs()
        return executed, values

    def _random(self, natural: Tensor, step: Step) -> Tensor:
        """Draw a direction orthogonal to the natural one, on the CPU and from the seed, block and window alone."""
        generators = (np.random.default_rng([int(self.setting), step.block, w]) for w in step.chunk.batch.windows)
        draws = torch.from_numpy(np.stack([g.standard_normal(natural.shape[1:], np.float32) for g in generators]))
        direction = draws.to(natural.device, non_blocking=True)
        unit = torch.nn.functional.normalize(natural, dim=-1, eps=1e-30)
        return direction - (direction * unit).sum(-1, keepdim=True) * unit

    def _permute(self, x: Tensor, step: Step) -> Tensor:
        """Give scored position p the value of p + shift. BOS keeps its own."""
        first = step.chunk.batch.unscored
        return torch.cat([x[:, :first], x[:, first:].roll(-int(self.setting), dims=1)], dim=1)


def perturbed_branch(condition: Condition, targets: Targets) -> Branch:
    return ((condition.block, Perturbation(condition.intervention, condition.setting or 0, targets)),)
