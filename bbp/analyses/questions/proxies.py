"""How well do the cheap proxies of the intact pass rank the measured response? This comparison is bbp's own."""

from collections.abc import Iterator, Mapping

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader, series_group
from bbp.analyses.phrases import (
    QUANTITIES,
    RHO,
    capitalized,
    checkpoint_labels,
    defined,
    highest,
    means_by,
    typical_amount,
)
from bbp.analyses.tables.results import table_by_place
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.metrics import PROXIES
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import spearman, why_unranked
from bbp.stats.resampling import WindowBootstrap, make_row


def read(reader: TrajectoryReader, metric: str, _options: Options) -> list[Group]:
    return [series_group(stored, metric, stored.by_metric) for stored in reader.profiles]


def proxies(response: ProfileSeries, by_metric: Mapping[str, ProfileSeries], options: Options) -> Iterator[Estimate]:
    """Correlate the response with each other stored proxy, across blocks."""
    stored = [by_metric[name] for name in PROXIES if name in by_metric and name != response.metric]
    usable = {proxy.metric: proxy for proxy in stored if proxy.checkpoints == response.checkpoints}
    if not usable:
        raise Unsupported("no proxies are stored")
    draws = WindowBootstrap(response, options)
    last = draws.sums(response, -1).means
    for name, proxy in usable.items():
        rho = spearman(response.profiles, proxy.profiles)
        yield make_row("proxy_rho", rho.mean(), why_unranked(response, range(len(rho))), part=name)
        drawn = draws.sums(proxy, -1).means
        why = why_unranked(response, [-1])
        yield draws.row("last_proxy_rho", spearman(last[: len(drawn)], drawn), why, is_mean=False, part=name)
        for index, checkpoint in enumerate(response.checkpoints):
            why = why_unranked(response, [index])
            yield make_row("checkpoint_proxy_rho", rho[index], why, part=name, checkpoint=checkpoint.name)


CLOSELY, ROUGHLY = 0.9, 0.6


def _best(evidence: Evidence) -> Rows:
    """Give the rows of the proxy whose correlation at the last checkpoint is highest on average."""
    rows = defined(evidence.find("proxies", "last_proxy_rho"))
    return rows and select(rows, "last_proxy_rho", part=highest(means_by("part", rows)))


def judge(evidence: Evidence) -> str | None:
    if not (rows := _best(evidence)):
        return None
    low, high = (np.median(column(rows, end)) for end in ("low", "high"))
    if np.isnan(low):
        return "untested"
    return "closely" if low >= CLOSELY else "roughly" if low >= ROUGHLY else "poorly" if high < ROUGHLY else "unclear"


def answer(evidence: Evidence) -> str:
    rows = _best(evidence)
    words = {"unclear": "Not clearly", "untested": "There is no interval to judge that by"}
    size = typical_amount(rows, RHO)
    return (
        f"{words.get(evidence.verdict, capitalized(evidence.verdict))}. At the last checkpoint, the best one is"
        f" {QUANTITIES[rows[0].part or ''].name}, whose ranking correlates with the response's at {size}."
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
    version=5,
    read=read,
    compute=proxies,
    labels={
        "proxy_rho": Label("Mean rank correlation with the response", Unit.CORRELATION),
        "last_proxy_rho": Label("Rank correlation with the response, last checkpoint", Unit.CORRELATION),
        "checkpoint_proxy_rho": Label("Rank correlation with the response", Unit.CORRELATION, is_detail=True),
    },
    judge=judge,
    answer=answer,
    table=lambda evidence: table_by_place("That correlation", _best(evidence), Unit.CORRELATION),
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
    f" The correlations are Spearman's, across blocks. “Closely” means that the 95% interval lies above {CLOSELY:g},"
    f" “roughly” above {ROUGHLY:g}, and “poorly” below {ROUGHLY:g}. Of several runs and texts, the median counts.",
    needs_two_checkpoints=False,
)
