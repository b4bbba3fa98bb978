"""Telling a resumed training from another one, by a small sample of the weights that each record keeps.

Another seed gives unrelated weights. Another training from the same start gives related ones, which have moved
another way. The thresholds are bbp's own, and lean towards keeping two trainings apart, which loses nothing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

TENSORS = 32  # that are sampled
NUMBERS = 64  # from the start of each
LEAST_CORRELATION = 0.15  # five standard errors above that of unrelated weights
ROUNDING = 0.01  # the share of a move between two records that counts as no difference
LEAST_PROGRESS = 0.8  # the share of its stored move that a resumed training's typical tensor still has
LONGEST_MOVE = 1.5  # times the stored training's own move over the same steps
MOST_ALIGNED = 0.35  # the cosine between a resumed training's deviation and the move that it shares

WeightSample = NDArray[np.float32]  # [tensor * number]


def sample_weights(model: Any) -> WeightSample:
    """Take the first few numbers of some trainable weights. The first rank holds those however a model is sharded."""
    weights = [x for x in model.parameters() if x.requires_grad] or list(model.parameters())
    local = (getattr(x, "ds_tensor", x).detach() for x in weights)  # DeepSpeed keeps its shard there
    local = (x.to_local() if hasattr(x, "to_local") else x for x in local)
    large = [x for x in local if x.numel() >= NUMBERS and not x.is_meta]
    chosen = np.linspace(0, len(large) - 1, min(TENSORS, len(large))).round().astype(int)
    parts = [large[index].flatten()[:NUMBERS].float().cpu() for index in chosen]
    return torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *parts]).numpy()


def is_same_training(stored: Mapping[int, bytes | None], step: int, sample: WeightSample, *, is_resuming: bool) -> bool:
    """Say whether there is reason to think that these weights go on from a run's records, which are given by step.

    `is_resuming` says that the weights were just loaded from a checkpoint of this step, or that the monitor which
    made the records has gone back itself.
    """
    if not any(stored.values()):  # releases up to 0.2 kept no sample
        return not stored or step > max(stored) or (is_resuming and step > 0)
    known = _usable(stored, sample)
    earlier = [at for at in known if at < step]
    later = [at for at in known if at >= step]
    if step in known:
        nearest = min((_distance(known[step], x) for at, x in known.items() if at != step), default=0)
        if _distance(sample, known[step]) <= ROUNDING * nearest:
            return True
    if not earlier or not _are_related(sample, previous := known[earlier[-1]]):
        return False
    if _progress(sample - known[earlier[0]], previous - known[earlier[0]]) < LEAST_PROGRESS:
        return False
    if not later:
        return True
    stored_move = _distance(known[later[0]], previous)
    if earlier == [0]:  # which every training from the same start shares
        return is_resuming and step not in known and _distance(sample, known[later[0]]) < stored_move
    if step in known and not is_resuming:
        # Another learning rate would have stretched the earlier move too, which a resumed training has as it was.
        deviation = sample - known[step]
        shared = previous - known[earlier[0]]
        if abs(deviation @ shared) > MOST_ALIGNED * np.linalg.norm(deviation) * np.linalg.norm(shared):
            return False
    return _distance(sample, previous) <= LONGEST_MOVE * stored_move


def distance_to(stored: Mapping[int, bytes | None], step: int, sample: WeightSample) -> float:
    """Say how far these weights are from a run's latest earlier record, which decides between runs that both fit."""
    if stored.get(step) == sample.tobytes():
        return 0.0
    earlier = [x for at, x in _usable(stored, sample).items() if at < step]
    return _distance(sample, earlier[-1]) if earlier else np.inf


def _usable(stored: Mapping[int, bytes | None], like: WeightSample) -> dict[int, NDArray[np.float64]]:
    alike = {at: np.frombuffer(x, "<f4") for at, x in sorted(stored.items()) if x and len(x) == like.nbytes}
    return {at: x.astype(np.float64) for at, x in alike.items() if np.isfinite(x).all()}


def _progress(move: NDArray[Any], stored_move: NDArray[Any]) -> float:
    """Say how far the typical tensor has gone along its stored move, where all of that is 1."""
    pairs = zip(move.reshape(-1, NUMBERS), stored_move.reshape(-1, NUMBERS), strict=True)
    shares = [x @ y / (y @ y) for x, y in pairs if y.any()]
    return float(np.median(shares)) if shares else 1.0


def _distance(one: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.linalg.norm(one - other))


def _are_related(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Say whether the typical tensor correlates. Some start alike under every seed, and a constant one says nothing."""
    pairs = zip(one.reshape(-1, NUMBERS), other.reshape(-1, NUMBERS), strict=True)
    correlations = [np.corrcoef(x, y)[0, 1] for x, y in pairs if np.ptp(x) > 0 and np.ptp(y) > 0]
    return bool(correlations and np.median(correlations) > LEAST_CORRELATION)
