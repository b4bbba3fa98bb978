"""The checks on a measurement: of every position's numbers, and of the method against plain forward passes."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.checks import Check
from bbp.core.interventions import Condition
from bbp.core.metrics import METRICS
from bbp.core.windows import Batch
from bbp.engine.hardware.memory import CHECKED_POSITIONS
from bbp.engine.model.opened import Model
from bbp.engine.passes import metrics, reference
from bbp.engine.passes.interventions import INTACT, Branch, branch_of
from bbp.engine.passes.scoring import Sample, Values

FINITENESS = ("finite_logits", "finite_residual", "finite_metrics")
# Per-position values that are checks, and the bound on each.
POSITION_BOUNDS = {
    "mass_error": ("normalized_probabilities", 1e-4),
    "ideal_target_error": ("ideal_target_error", 1.0),  # in units of max(1e-7, 1e-5 r*)
    "observed_target_error": ("observed_target_error", 5e-7),
    "ideal_cosine": ("orthogonal_before_rounding", 1e-5),
    "executed_cosine": ("orthogonal_after_rounding", 0.01),
}


def check_batch(batch: Batch, measured: Collection[Values]) -> list[Check]:
    """Check every position of the batch. Finiteness comes first: two broken passes can agree on everything else."""
    if not measured:
        return []
    largest = np.array([values["largest_logit"] for values in measured])
    checks = [Check("finite_logits", float(np.isnan(largest).sum()), 0)]
    if checks[0].passed:
        # A norm turns a residual whose square overflows into zeros, so the logits can be finite all the same.
        sizes = [x for values in measured for name, x in values.items() if "residual_rms" in name]
        checks.append(Check("finite_residual", float(np.isinf(sizes).any(0).sum()), 0))
        checks.append(Check("finite_metrics", float(np.isinf(largest).sum()), 0))
    if not all(check.passed for check in checks):
        return checks
    miscounted = sum(x.shape != batch.targets.shape for values in measured for x in values.values())
    checks.append(Check("token_counts", miscounted, 0))
    for field, (name, bound) in POSITION_BOUNDS.items():
        if arrays := [values[field] for values in measured if field in values]:
            checks.append(Check(name, float(np.max(arrays)), bound))
    return checks


SCORED_AT_ONCE = 4  # of the checked positions, so that the check needs little memory
# How far, relative to a response, another matrix kernel may move it.
RELATIVE_TOLERANCE = {torch.float64: 0.01, torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.1}
# Noise of a tenth of the spread between positions adds 1% to the variance of a mean.
TOLERATED_NOISE = 0.1
TOLERATED_FLIPS = 0.01


class SelfCheck:
    """Compares the bypass of an early and a late block with plain forward passes, on the first windows of a real batch.

    The batch's own measurement fills in `sample`, and then `run` makes the plain passes.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        late = len(model.blocks) - 2
        self._bypasses = {block: branch_of(Condition("bypass", block)) for block in sorted({1, late})}
        self._identity = branch_of(Condition("identity", late))
        self.sample = Sample([*self._bypasses.values(), self._identity])

    def run(self, measure: Callable[..., object]) -> list[Check]:
        """Check the sample. `measure` is the method that made it, with which it may be made a second time."""
        model = self._model
        sample = self.sample
        batch = self.sample.batch
        checks = check_batch(batch, sample.values.values())
        if not all(check.passed for check in checks):
            return checks
        scored = np.unique(np.linspace(0, len(batch.contents[0].scored[0]) - 1, CHECKED_POSITIONS).astype(np.int64))
        ids, positions = (torch.from_numpy(x).to(model.device) for x in (batch.inputs, batch.scored[1, scored]))
        passes = {INTACT: reference.hooked_forward(model, ids, [], positions)}
        for block, branch in self._bypasses.items():
            passes[branch] = reference.hooked_forward(model, ids, [block], positions)
        targets = torch.from_numpy(batch.targets[scored])
        errors = model.workers.map(partial(self._error, passes, scored, targets), self._bypasses.values())

        # Where the plain passes gave the same bits, they are a repeated pass too.
        identity = sample.values[self._identity]
        noise = 0.0
        change = float(np.max([abs(identity[name]) for name in METRICS]))
        is_same = all(torch.equal(sample.states[branch], x.last_state) for branch, x in passes.items())
        if (change or not is_same) and not model.is_sharded:  # every rank must make the same passes
            again = Sample(sample.branches)
            measure(model, batch, [], sample=again)
            noise = max(self._noise(sample.values[x], again.values[x]) for x in sample.branches)
        identity_check = Check("identity", change, 0)
        # Atomic adds differ only now and then, and so do the rows of one batch.
        if change and (noise or model.device.type == "cuda" or model.is_sharded):
            noise = max(noise, drift := self._noise(identity, {name: np.zeros_like(x) for name, x in identity.items()}))
            identity_check = Check("identity", drift, 1)
        return [
            *checks,
            Check("repeated_pass", noise, 1),
            identity_check,
            Check("fast_engine", float(np.max(errors)), 1),
        ]

    def _noise(self, one: Values, other: Values) -> float:
        """Say how much two passes differ, in units of what could begin to change the results."""
        flips = (one["disagreement"] != other["disagreement"]) & (one["ambiguous"] + other["ambiguous"] == 0)
        sizes = [flips.mean() / TOLERATED_FLIPS]
        for name in ("kl", "js", "nll_change"):
            spread = max(self.sample.values[branch][name].std() for branch in self._bypasses.values())
            difference = np.sqrt(np.mean(np.square(one[name] - other[name], dtype=np.float64)))
            sizes.append(difference / (TOLERATED_NOISE * spread + 1e-9))
        return float(np.max(sizes))

    def _error(
        self, passes: Mapping[Branch, reference.PlainPass], scored: NDArray[np.int64], targets: Tensor, branch: Branch
    ) -> float:
        """Give the largest difference from a plain forward, in units of its tolerance."""
        model = self._model
        states = self.sample.states
        values = self.sample.values[branch]
        intact = passes[INTACT].logits
        logits = passes[branch].logits
        expected = {name: x.numpy() for name, x in reference.plain_metrics(intact, logits, targets).items()}
        # On the very same logits, every metric must agree at every position.
        scores = []
        for before, after, true in zip(*(x.split(SCORED_AT_ONCE) for x in (intact, logits, targets)), strict=True):
            scorer = metrics.Scorer(before.clone(), true.to(intact.device))  # another thread is reading them
            scores.append(torch.stack([scorer.intact_scores, scorer(after)]))
        intact_scores, changed_scores = torch.cat(scores, dim=1).cpu().numpy()
        measured = metrics.position_metrics(intact_scores, changed_scores, model.dtype)
        errors = [(abs(measured[name] - x) / (1e-4 + 1e-3 * abs(x))).max() for name, x in expected.items()]
        # Across two passes these two can jump, where rounding decides a near tie.
        del expected["disagreement"], expected["margin_loss"]
        measured = {name: values[name][scored] for name in expected}
        measured["size"] = metrics.relative_size(states[branch], states[INTACT]).cpu().numpy()
        expected["size"] = metrics.relative_size(passes[branch].last_state, passes[INTACT].last_state).cpu().numpy()
        if self.sample.batch.kind != "text" and len(self.sample.batch.inputs) > 1:  # padding holds whatever is quickest
            measured["size"], expected["size"] = (
                x["size"][tuple(self.sample.batch.scored)] for x in (measured, expected)
            )
        # Rounding alone moves a logit by a few spacings, and a divergence by that times its slope.
        noise = 4 * float(metrics.spacing(values["largest_logit"].astype(np.float64), model.dtype).max())
        divergence_noise = 1e-7 + noise * (noise + np.sqrt(expected["kl"].clip(min=0)).mean())
        floors = {"kl": divergence_noise, "js": divergence_noise, "size": 4 * torch.finfo(model.dtype).eps + 1e-7}
        for name, want in expected.items():
            tolerance = RELATIVE_TOLERANCE[model.dtype] * abs(want).mean() + floors.get(name, noise + 1e-5)
            errors.append(abs(measured[name] - want).mean() / tolerance)
        return float(np.max(errors))
