"""From a branch's residuals and logits to its values at each position. Both ways of measuring end here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.interventions import PERTURBATIONS, Condition
from bbp.core.windows import Batch
from bbp.engine.hardware.kernels.scores import BEST, RUNNER_UP
from bbp.engine.model.blocks import image_blocks
from bbp.engine.model.opened import Model
from bbp.engine.passes import metrics
from bbp.engine.passes.interventions import INTACT, Branch, branch_of
from bbp.engine.passes.perturbations import Targets, perturbed_branch

Values = dict[str, NDArray[Any]]  # each [prediction], or after `by_window` [window, position]
Tile = dict[Branch, dict[str, Tensor]]  # each [position of the tile, ...]


@dataclass
class Sample:
    """What the checks want to see of a batch's first windows: these branches' values and last residuals."""

    branches: list[Branch]
    values: dict[Branch, Values] = field(default_factory=dict)
    states: dict[Branch, Tensor] = field(default_factory=dict)
    batch: Batch = field(init=False)  # those windows


def branches_of(model: Model, conditions: Sequence[Condition], targets: Targets | None) -> dict[Condition, Branch]:
    unused = image_blocks(model.known) if model.known is not None else ()
    every = [block for block in range(len(model.blocks)) if block not in unused]
    return {
        x: perturbed_branch(x, targets) if targets and x.intervention in PERTURBATIONS else branch_of(x, every)
        for x in conditions
    }


def keep_sizes(branch: Branch, block: int, state: Tensor, intact: Tensor, kept: dict[str, Tensor]) -> None:
    """Add to `kept` how far a branch's residual is from the intact one, at its last edit's block or a later one."""
    if branch[-1][0] < block:
        kept[f"r_after_{block}"] = metrics.relative_size(state, intact)
    elif "r_nat" not in kept:  # a perturbation has kept its own
        kept["r_nat"] = metrics.relative_size(state, intact)
        kept.update(metrics.angle_proxies(state, intact), residual_rms=metrics.rms(intact))


def end_sizes(end: str, h: Tensor, h_plus: Tensor) -> dict[str, Tensor]:
    """Measure the intact update and residual at the first or the last block, which a profile usually leaves out."""
    return {f"{end}_block_r_nat": metrics.relative_size(h, h_plus), f"{end}_block_residual_rms": metrics.rms(h_plus)}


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


def collect(model: Model, tiles: Sequence[Tile], branches: Sequence[Branch]) -> dict[Branch, Values]:
    """Join tiles, in order, into each branch's values. One copy brings them to the host, so nothing before it waits."""
    names = [(branch, name) for branch in (INTACT, *branches) for name in tiles[0][branch]]
    columns = [torch.cat([tile[branch][name] for tile in tiles]) for branch, name in names]
    columns = [column.view(len(column), -1) for column in columns]
    host = torch.cat(columns, dim=1).cpu().numpy()
    parts = np.split(host, np.cumsum([column.shape[1] for column in columns])[:-1], axis=-1)
    values: dict[Branch, Values] = defaultdict(dict)
    for (branch, name), part in zip(names, parts, strict=True):
        values[branch][name] = part if name == "scores" else part[..., 0]
    intact = values.pop(INTACT)
    intact_scores = intact.pop("scores")
    for arrays in values.values():
        arrays.update(metrics.position_metrics(intact_scores, arrays.pop("scores"), model.dtype), **intact)
    return values


def by_window(batch: Batch, values: Values, dtype: torch.dtype) -> Values:
    """Divide values [prediction] among the batch's windows, and add what is known only of a whole window."""
    values = {name: _without_first_position(batch, x) if "residual_rms" in name else x for name, x in values.items()}
    if batch.kind == "text":
        most = [np.unique(tokens, return_counts=True)[1].max() for tokens in batch.by_window(values["intact_token"])]
        values = {**values, "top_token_share": np.repeat(np.array(most, np.float32) / batch.room, batch.room)}
    sizes = np.array([len(scored) for window in batch.contents for scored in window.scored])  # of each sequence
    starts = sizes.cumsum() - sizes
    if batch.kind == "answers":
        kl = values["kl"]
        values = {**values, "first_kl": kl[starts].repeat(sizes), "last_kl": kl[starts + sizes - 1].repeat(sizes)}
    if batch.kind == "task":
        if batch.contents[0].characters:
            return {name: x[:, None] for name, x in _over_choices(batch, values, starts, dtype).items()}
        for which in ("", "intact_"):
            is_right = np.logical_and.reduceat(values[f"{which}token"] == batch.targets, starts)
            values = {**values, f"{which}accuracy": is_right.repeat(sizes).astype(np.float32)}
    return {name: batch.by_window(x) for name, x in values.items()}


def _without_first_position(batch: Batch, sizes: NDArray[Any]) -> NDArray[Any]:
    """Put each window's mean over the others in the place of its first input position, where many models are huge."""
    windows = zip(batch.by_window(sizes), batch.by_window(batch.scored[1] > 0), strict=True)
    return np.concatenate([np.where(later, x, x[later].mean() if later.any() else np.nan) for x, later in windows])


def _over_choices(batch: Batch, values: Values, starts: NDArray[np.intp], dtype: torch.dtype) -> Values:
    """Give values [item], with the choices' log probabilities in the place of logits. `starts` is [sequence].

    What is known of the residual is averaged over all the choices' tokens.
    """
    items = batch.contents
    counts = np.array([len(item.sequences) for item in batch.contents])
    intact, change = (np.add.reduceat(values[name], starts, dtype=np.float64) for name in ("intact_nll", "nll_change"))
    is_choice = np.arange(counts.max()) < counts[:, None]
    scores = np.full((2, *is_choice.shape), -np.inf, np.float32)
    characters = np.ones(is_choice.shape)
    scores[:, is_choice] = (-intact, -intact - change)
    characters[is_choice] = [n for x in items for n in x.characters]
    normalized = scores / characters
    scores = np.where([[item.is_normalized] for item in items], normalized, scores).astype(np.float32)
    # An item with no right choice is always wrong. For its loss, the intact model's answer stands in.
    targets = [item.gold[0] if item.gold else int(x.argmax()) for item, x in zip(items, scores[0], strict=True)]
    scorer = metrics.Scorer(torch.from_numpy(scores[0]), torch.tensor(targets, device="cpu"))
    changed = scorer(torch.from_numpy(scores[1]))
    of_items = metrics.position_metrics(scorer.intact_scores.numpy(), changed.numpy(), dtype)
    for name, tables in (("accuracy", scores), ("accuracy_norm", normalized)):
        for which, best in zip(("intact_", ""), tables.argmax(2), strict=True):
            of_items[which + name] = np.array([x in item.gold for x, item in zip(best, items, strict=True)], np.float32)
    means = {name: np.array([x.mean() for x in batch.by_window(values[name])]) for name in values.keys() - of_items}
    return means | of_items
