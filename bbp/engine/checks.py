"""The numerical checks on every position of a batch."""

from collections.abc import Collection

import numpy as np

from bbp.core.checks import Check
from bbp.core.windows import Batch
from bbp.engine.scoring import Values

FINITENESS = ("finite_logits", "finite_metrics")
# Per-position values that are checks, and the bound on each.
POSITION_BOUNDS = {
    "mass_error": ("normalized_probabilities", 1e-4),
    "ideal_target_error": ("ideal_target_error", 1.0),  # in units of max(1e-7, 1e-5 r*)
    "observed_target_error": ("observed_target_error", 5e-7),
    "ideal_cosine": ("orthogonal_before_rounding", 1e-5),
    "executed_cosine": ("orthogonal_after_rounding", 0.01),
}


def check_batch(batch: Batch, measured: Collection[Values]) -> list[Check]:
    """Finiteness comes first: two broken passes can agree on everything else."""
    largest = np.array([values["largest_logit"] for values in measured])
    checks = [Check("finite_logits", float(np.isnan(largest).sum()), 0)]
    if checks[0].passed:
        checks.append(Check("finite_metrics", float(np.isinf(largest).sum()), 0))
    if not all(check.passed for check in checks):
        return checks
    miscounted = sum(x.shape != batch.targets.shape for values in measured for x in values.values())
    checks.append(Check("token_counts", miscounted, 0))
    for field, (name, bound) in POSITION_BOUNDS.items():
        if arrays := [values[field] for values in measured if field in values]:
            checks.append(Check(name, float(np.max(arrays)), bound))
    return checks
