"""How much of the response do a perturbation's size and its propagation predict on held-out windows?"""

from collections.abc import Iterator, Sequence

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, Pair
from bbp.stats.options import Options
from bbp.stats.regression import COLLINEAR, HeldOut, cross_products, log_size
from bbp.stats.resampling import row

# Each model's columns of `_sums`, beside depth.
MODELS = {"base": [], "magnitude": [1], "propagation": [2], "joint": [1, 2], "checkpoint_aware": [1, 2, 3, 4, 5]}
FIRST_DEPTH_COLUMN = 6


def prediction(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Least squares predicts the same however its terms are standardized, so they are only centred."""
    sums = [_sums(pair) for pair in pairs]
    depth = list(range(FIRST_DEPTH_COLUMN, sums[0].shape[-1] - 1))
    estimates = HeldOut.of(pairs, sums).r2([columns + depth for columns in MODELS.values()], options)
    for index, model in enumerate(MODELS):
        yield estimates.row(index, "heldout_r2", COLLINEAR, metric="js", part=model)
    joint = estimates.values[list(MODELS).index("joint")]
    adequate = joint > options.adequate_r2 if np.isfinite(joint) else None
    yield row("adequate", adequate, COLLINEAR, metric="js", method=f"joint R² above {options.adequate_r2:g}")


def _sums(pair: Pair) -> Floats:
    parts = []
    for condition, values in pair.values.items():
        # A perturbation that rounding has erased has no ratio.
        kept = ((values["excluded"] == 0) & (values["r_exec"] > 0) & (values["r_final"] > 0)).all(0)
        for final in (0, 1):
            magnitude = log_size(values["r_exec"][final])
            growth = log_size(values["r_final"][final]) - magnitude
            features = [magnitude, growth, final, final * magnitude, final * growth]
            parts.append(
                cross_products([1, *features, *pair.depth_terms(condition.block), log_size(values["js"][final])], kept)
            )
    return np.asarray(np.sum(parts, axis=0))
