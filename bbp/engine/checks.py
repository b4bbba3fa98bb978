"""The numerical checks: once per checkpoint for the engine, and on every position of a batch."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from bbp.core.checks import Check
from bbp.core.interventions import Condition
from bbp.core.metrics import METRICS
from bbp.core.windows import Batch
from bbp.engine import metrics, reference
from bbp.engine.model import Model
from bbp.engine.sweep import Values, measure

CHECKED_POSITIONS = 32
# Per-position values that are checks, and the bound on each.
POSITION_BOUNDS = {
    "mass_error": ("normalized_probabilities", 1e-4),
    "ideal_target_error": ("ideal_target_error", 1.0),  # in units of max(1e-7, 1e-5 r*)
    "observed_target_error": ("observed_target_error", 5e-7),
    "ideal_cosine": ("orthogonal_before_rounding", 1e-5),
    "executed_cosine": ("orthogonal_after_rounding", 0.01),
}
# How far, relative to a response, another matrix kernel may move it.
RELATIVE_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.1}


def check_batch(batch: Batch, measured: Collection[Values]) -> list[Check]:
    """Finiteness comes first: two broken passes can agree on everything else."""
    not_finite = sum(np.count_nonzero(~np.isfinite(values["largest_logit"])) for values in measured)
    checks = [Check("finite_logits", float(not_finite), 0)]
    if not_finite:
        return checks
    miscounted = sum(x.shape != batch.targets.shape for values in measured for x in values.values())
    checks.append(Check("token_counts", miscounted, 0))
    for field, (name, bound) in POSITION_BOUNDS.items():
        if arrays := [values[field] for values in measured if field in values]:
            checks.append(Check(name, float(np.max(arrays)), bound))
    return checks


def check_engine(model: Model, window: Batch) -> list[Check]:
    """On one real window, with an early and a late block."""
    late = len(model.blocks) - 2
    bypasses = [Condition("bypass", block) for block in sorted({1, late})]
    identity = Condition("identity", late)
    measured, repeated = (measure(model, window, [*bypasses, identity], trace=True) for _ in range(2))
    checks = check_batch(window, measured.values())
    if not all(check.passed for check in checks):
        return checks
    drift = [abs(repeated[key][name] - x).max() for key, values in measured.items() for name, x in values.items()]
    return [
        *checks,
        Check("repeated_pass", float(np.max(drift)), 0),
        Check("identity", float(np.max([abs(measured[identity][name]) for name in METRICS])), 0),
        Check("fast_engine", _engine_error(model, window, {key: measured[key] for key in bypasses}), 1),
    ]


def _engine_error(model: Model, window: Batch, measured: Mapping[Condition, Values]) -> float:
    """The largest difference from a hooked forward, in units of its tolerance."""
    length = window.targets.shape[1]
    scored = np.unique(np.linspace(0, length - 1, CHECKED_POSITIONS).astype(np.int64))
    ids = torch.from_numpy(window.inputs).to(model.device)
    positions = torch.from_numpy(scored + window.unscored).to(model.device)
    intact_normed, intact = reference.hooked_forward(model, ids, [], positions)
    errors = []
    for condition, values in measured.items():
        normed, logits = reference.hooked_forward(model, ids, [condition.block], positions)
        targets = torch.from_numpy(window.targets[0, scored])
        expected = reference.plain_metrics(intact, logits, targets)
        # On the very same logits, every metric must agree at every position.
        scorer = metrics.Scorer(intact, targets.to(model.device))
        found = metrics.position_metrics(scorer.intact_scores.cpu().numpy(), scorer(logits).cpu().numpy(), model.dtype)
        errors += [
            (abs(found[name] - x.numpy()) / (1e-4 + 1e-3 * abs(x.numpy()))).max() for name, x in expected.items()
        ]
        # Across two passes these two can jump, where rounding decides a near tie.
        del expected["disagreement"], expected["margin_loss"]
        # Rounding alone moves a logit by a few spacings, and a divergence by that times its slope.
        noise = 4 * float(metrics.spacing(values["largest_logit"].astype(np.float64), model.dtype).max())
        divergence_noise = 1e-7 + noise * (noise + float(expected["kl"].clamp(min=0).sqrt().mean()))
        floors = {"kl": divergence_noise, "js": divergence_noise, "r_final": 4 * torch.finfo(model.dtype).eps}
        expected["r_final"] = metrics.relative_size(normed, intact_normed).cpu()
        for name, plain in expected.items():
            want: NDArray[np.float64] = plain.double().numpy()
            tolerance = RELATIVE_TOLERANCE[model.dtype] * abs(want).mean() + floors.get(name, noise + 1e-5)
            errors.append(abs(values[name][0, scored] - want).mean() / tolerance)
    return float(np.max(errors))
