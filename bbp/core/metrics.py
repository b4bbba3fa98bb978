"""The quantities that are measured for each block. Each has a column in the `measurements` table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: str
    is_share: bool = False  # stored from 0 to 1, and shown in per cent
    is_proxy: bool = False  # known from the residual alone, without running the later blocks


DEFINITIONS = {
    metric.name: metric
    for metric in (
        Metric("disagreement", "disagreement", "% of positions", is_share=True),
        Metric("kl", "KL divergence", "nats"),
        Metric("js", "JS divergence", "nats"),
        Metric("nll_change", "NLL increase", "nats"),
        Metric("margin_loss", "margin loss", "logits"),
        Metric("r_nat", "missing-update size", "relative RMS", is_proxy=True),
        Metric("block_influence", "Block Influence", "1 \N{MINUS SIGN} cosine", is_proxy=True),
        Metric("angular_distance", "angular distance", "share of π", is_proxy=True),
    )
}
METRICS = tuple(name for name, metric in DEFINITIONS.items() if not metric.is_proxy)
PROXIES = tuple(name for name, metric in DEFINITIONS.items() if metric.is_proxy)
RESPONSES = (*METRICS, *PROXIES)
# The columns that hold a mean over positions. Disagreement is stored as a count, so that ties stay exact.
MEAN_COLUMNS = (*METRICS[1:], "intact_nll", "intact_margin", *PROXIES)
