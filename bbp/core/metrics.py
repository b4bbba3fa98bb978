"""The quantities that are measured for each block. All but the loss of accuracy are columns of `measurements`.

The first six are those of Tao, Cheng and Xie (arXiv:2610.01165). docs/method.md has the formulas.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A quantity that is measured for each block, and how to show it."""

    name: str
    label: str
    unit: str
    meaning: str  # for a reader who has never met it
    is_share: bool = False  # stored from 0 to 1, and shown in per cent
    is_proxy: bool = False  # known from the residual alone, without running the later blocks
    is_per_item: bool = False  # of tasks or answers only. Each item counts once, however many positions it has.
    is_intact: bool = False  # it describes the intact model, and is no response


ENDS = ("first", "last")  # the blocks that a profile leaves out, whose sizes are stored with every other's
DEFINITIONS = {
    metric.name: metric
    for metric in (
        Metric(
            "disagreement",
            "disagreement",
            "% of positions",
            "the share of positions at which the top prediction changes",
            is_share=True,
        ),
        Metric("kl", "KL divergence", "nats", "how far the predicted distribution moves from the intact one"),
        Metric(
            "js", "JS divergence", "nats", "a symmetric and bounded distance between the two predicted distributions"
        ),
        Metric("nll_change", "NLL increase", "nats", "how much the loss on the true next token rises"),
        Metric(
            "margin_loss", "margin loss", "logits", "how much of its lead over the runner-up the intact top token loses"
        ),
        Metric(
            "r_nat",
            "missing-update size",
            "relative RMS",
            "the size of what the block adds, relative to the residual stream",
            is_proxy=True,
        ),
        Metric(
            "block_influence",
            "Block Influence",
            "1 \N{MINUS SIGN} cosine",
            "one minus the cosine between the block's input and output",
            is_proxy=True,
        ),
        Metric(
            "angular_distance",
            "angular distance",
            "share of π",
            "the angle between the block's input and output",
            is_proxy=True,
        ),
        Metric(
            "accuracy_loss",
            "loss of accuracy",
            "percentage points",
            "how far the share of a task's items that are right falls",
            is_share=True,
            is_per_item=True,
        ),
        Metric(
            "accuracy", "accuracy", "% of items", "the share of items that are right", is_share=True, is_per_item=True
        ),
        Metric(
            "first_kl",
            "KL at the first token",
            "nats",
            "the KL divergence at an answer's first token",
            is_per_item=True,
        ),
        Metric(
            "last_kl", "KL at the last token", "nats", "the KL divergence at an answer's last token", is_per_item=True
        ),
        Metric("intact_nll", "loss", "nats", "the intact model's loss on the true next token", is_intact=True),
        Metric("residual_rms", "residual size", "RMS", "the size of the residual after the block", is_intact=True),
        Metric(
            "top_token_share",
            "share of the commonest prediction",
            "% of positions",
            "the share of a window's positions at which the intact model predicts its commonest token",
            is_share=True,
            is_intact=True,
        ),
        *(Metric(f"{x}_block_r_nat", f"{x} block's update size", "relative RMS", "", is_intact=True) for x in ENDS),
        *(Metric(f"{x}_block_residual_rms", f"residual after the {x} block", "RMS", "", is_intact=True) for x in ENDS),
    )
}
METRICS = tuple(name for name, x in DEFINITIONS.items() if not (x.is_proxy or x.is_per_item or x.is_intact))
PROXIES = tuple(name for name, metric in DEFINITIONS.items() if metric.is_proxy)
INTACT_METRICS = tuple(name for name, metric in DEFINITIONS.items() if metric.is_intact)
RESPONSES = (*METRICS, *PROXIES, "accuracy_loss", "first_kl", "last_kl")  # the higher, the more a block matters
# The columns that hold a mean over positions. Disagreement is stored as a count, so that ties stay exact.
MEAN_COLUMNS = (*METRICS[1:], "intact_nll", "intact_margin", *PROXIES, *INTACT_METRICS[1:])
# These are means over the items or windows, each of which counts once.
ITEM_COLUMNS = ("accuracy", "intact_accuracy", "accuracy_norm", "intact_accuracy_norm", "first_kl", "last_kl")
ALL_MEANS = (*MEAN_COLUMNS, *ITEM_COLUMNS)
NEAR_CHANCE = 0.95  # of the loss of a uniform guess
COLLAPSED_FROM = 0.9  # of top_token_share
