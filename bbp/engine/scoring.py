"""From a branch's residuals and logits to its values at each position. Both ways of measuring end here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.interventions import PERTURBATIONS, Condition
from bbp.engine import metrics
from bbp.engine.interventions import INTACT, Branch, branch_of
from bbp.engine.kernels.scores import AT_BEST, BEST, LOG_TOTAL, RUNNER_UP, TOP
from bbp.engine.model import Model
from bbp.engine.perturbations import Targets, perturbed_branch

Values = dict[str, NDArray[np.float32]]  # each [window, scored position]
Tile = dict[Branch, dict[str, Tensor]]  # each [position of the tile, ...]


@dataclass
class Sample:
    """What the checks want to see of a batch's first windows: these branches' values and last residuals."""

    branches: list[Branch]
    values: dict[Branch, Values] = field(default_factory=dict)
    states: dict[Branch, Tensor] = field(default_factory=dict)

    @property
    def windows(self) -> int:
        return len(self.values[self.branches[0]]["kl"])


def branches_of(conditions: Sequence[Condition], targets: Targets | None) -> dict[Condition, Branch]:
    return {
        x: perturbed_branch(x, targets) if targets and x.intervention in PERTURBATIONS else branch_of(x)
        for x in conditions
    }


def keep_sizes(branch: Branch, block: int, state: Tensor, intact: Tensor, kept: dict[str, Tensor]) -> None:
    """Add to `kept` how far a branch's residual is from the intact one, at its last edit's block or a later one."""
    if branch[-1][0] < block:
        kept[f"r_after_{block}"] = metrics.relative_size(state, intact)
    elif "r_nat" not in kept:  # a perturbation has kept its own
        kept["r_nat"] = metrics.relative_size(state, intact)
        kept.update(metrics.angle_proxies(state, intact))


def score(model: Model, scorer: metrics.Scorer, logits: Tensor, kept: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Score one branch on one tile. All tensors are [position of the tile, ...]."""
    values = {**kept, "scores": scorer(logits)}
    if "injected" in values:
        values["readout_cosine"] = _readout_cosine(model, values.pop("injected"), scorer.intact_scores)
    return values


def _readout_cosine(model: Model, injected: Tensor, intact_scores: Tensor) -> Tensor:
    """Compute the absolute cosine of [row, width] with the intact top token's unembedding less the runner-up's."""
    unembedding = model.head.get_parameter("weight")
    if unembedding.shape[1] != injected.shape[1]:
        raise model.unsupported("their unembedding is not as wide as the residual, which directions need")
    best, runner_up = (unembedding[intact_scores[:, k].long()].float() for k in (BEST, RUNNER_UP))
    return metrics.cosine(injected, best - runner_up).abs()


def collect(model: Model, tiles: Sequence[Tile], branches: Sequence[Branch], length: int) -> dict[Branch, Values]:
    """Turn tiles that cover whole windows, in order, into each branch's values.

    One copy brings them to the host, so that nothing before it waits.
    """
    names = [(branch, name) for branch in (INTACT, *branches) for name in tiles[0][branch]]
    columns = [torch.cat([tile[branch][name] for tile in tiles]) for branch, name in names]
    columns = [column.view(len(column), -1) for column in columns]
    host = torch.cat(columns, dim=1).cpu().numpy().reshape(len(columns[0]) // length, length, -1)
    parts = np.split(host, np.cumsum([column.shape[1] for column in columns])[:-1], axis=-1)
    values: dict[Branch, Values] = defaultdict(dict)
    for (branch, name), part in zip(names, parts, strict=True):
        values[branch][name] = part if name == "scores" else part[..., 0]
    intact_scores = values.pop(INTACT)["scores"]
    for arrays in values.values():
        with np.errstate(invalid="ignore"):  # non-finite logits are the checks' to report
            scores = arrays.pop("scores")
            arrays.update(
                metrics.position_metrics(intact_scores, scores, model.dtype), **_predictions(intact_scores, scores)
            )
    return values


def _predictions(intact: NDArray[np.float32], changed: NDArray[np.float32]) -> Values:
    """Give each pass's top token and its probability, from [window, position, score]."""
    below_top = changed[..., AT_BEST] - changed[..., TOP]
    return {
        "intact_token": intact[..., BEST],
        "intact_probability": np.exp(-intact[..., LOG_TOTAL]),
        "token": changed[..., BEST],
        "probability": np.exp(-changed[..., LOG_TOTAL]),
        "probability_of_intact_token": np.exp(below_top - changed[..., LOG_TOTAL]),
    }
