"""How well do the cheap proxies of the intact pass rank the measured response? This comparison is bbp's own."""

from collections.abc import Iterator, Mapping

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader, series_group
from bbp.analyses.phrases import QUANTITIES, RHO, capitalized, checkpoint_labels, highest, means_by
from bbp.core.estimates import Estimate, Options
from bbp.core.metrics import PROXIES
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import spearman, why_unranked
from bbp.stats.resampling import make_row


def read(reader: TrajectoryReader, metric: str, _options: Options) -> list[Group]:
    return [series_group(stored, metric, stored.by_metric) for stored in reader.profiles]


def proxies(response: ProfileSeries, by_metric: Mapping[str, ProfileSeries], _options: Options) -> Iterator[Estimate]:
    """Correlate the response with each other stored proxy, across blocks."""
    stored = [by_metric[name] for name in PROXIES if name in by_metric and name != response.metric]
    usable = {proxy.metric: proxy for proxy in stored if proxy.checkpoints == response.checkpoints}
    if not usable:
        raise Unsupported("no proxies are stored")
    for name, proxy in usable.items():
        rho = spearman(response.profiles, proxy.profiles)
        yield make_row("proxy_rho", rho.mean(), why_unranked(response, range(len(rho))), part=name)
        for index, checkpoint in enumerate(response.checkpoints):
            yield make_row(
                "checkpoint_proxy_rho",
                rho[index],
                why_unranked(response, [index]),
                part=name,
                checkpoint=checkpoint.name,
            )


def judge(evidence: Evidence) -> str | None:
    if not (means := means_by("part", evidence.find("proxies", "proxy_rho"))):
        return None
    return "closely" if max(means.values()) >= 0.9 else "roughly" if max(means.values()) >= 0.6 else "poorly"


def answer(evidence: Evidence) -> str:
    means = means_by("part", evidence.find("proxies", "proxy_rho"))
    best = highest(means)
    return (
        f"{capitalized(evidence.verdict)}. The best one, {QUANTITIES[best].name}, correlates with the response at"
        f" {RHO.number(means[best])}."
    )


def draw_proxies(data: FigureData, page: Page) -> None:
    """Draw how well each proxy ranks the measured response, through training."""
    data.require("checkpoint_proxy_rho")
    panel = page.panel(data)
    for index, name in enumerate(PROXIES):
        if rows := data.find("checkpoint_proxy_rho", part=name):
            # Proxies often rank alike, and would hide one another.
            panel.points(np.arange(len(rows)) + 0.1 * (index - 1), rows, QUANTITIES[name].name, index, join=True)
    panel.categories("x", *checkpoint_labels(data.series.checkpoints), ordered=True)
    panel.from_zero(RHO, (-1.05, 1.05))


ANALYSIS = Analysis(
    name="proxies",
    question="Do cheap proxies rank the blocks the same way?",
    version=4,
    read=read,
    options=(),
    compute=proxies,
    labels={
        "proxy_rho": Label("Mean rank correlation with the response", Unit.CORRELATION),
        "checkpoint_proxy_rho": Label("Rank correlation with the response", Unit.CORRELATION, is_detail=True),
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "proxies",
            draw_proxies,
            "How well cheap proxies rank the blocks",
            "A proxy only compares a block's input with its output, so it costs one forward pass for all blocks."
            " At 1 it ranks the blocks exactly as the measured response does.",
            caption="Each proxy against {metric}, across blocks. There are no confidence intervals.",
        ),
    ),
    method="Block Influence is 1 minus the cosine between a block's input and output, angular distance is the angle"
    " between them, and missing-update size is the relative size of their difference. The best is the one with the"
    " highest mean, however small its lead."
    " The correlations are Spearman's, across blocks, and the answer gives their mean over checkpoints, runs and"
    " texts. “Closely” means 0.9 or more, and “roughly” 0.6 or more.",
    needs_two_checkpoints=False,
)
