"""Do the blocks that change most on one domain also change most on another? The statistics are bbp's own."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import permutations

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import across
from bbp.analyses.phrases import RHO, SHARE, defined, mean_amount, written
from bbp.analyses.questions.replicates import on_common_checkpoints
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import UNCHANGED, divide, share_of_top, spearman
from bbp.stats.resampling import make_row


def transfer(domains: Sequence[ProfileSeries], options: Options) -> Iterator[Estimate]:
    """Compare one run's domains. A row's `domain` is where it is measured, and `versus` where blocks are picked."""
    if len(domains) < 2:
        raise Unsupported("it needs two domains")
    domains, notes = on_common_checkpoints(domains, "domain")
    yield from notes
    k = options.k(len(domains[0].blocks))
    deltas = {series.domain: series.delta for series in domains}
    for picked, measured in permutations(deltas, 2):
        share = share_of_top(deltas[picked], deltas[measured], k)
        yield make_row("transfer_share", share, UNCHANGED, domain=measured, versus=picked)
    for picked, measured in permutations(deltas, 2):
        rho = spearman(deltas[picked], deltas[measured])
        yield make_row("change_rho", rho, "every block changed alike", domain=measured, versus=picked)
    for domain, delta in deltas.items():
        others = np.mean([divide(abs(x), abs(x).sum()) for name, x in deltas.items() if name != domain], axis=0)
        yield make_row("leave_one_out_share", share_of_top(others, delta, k), UNCHANGED, domain=domain)
        yield make_row("chance", k / len(delta), domain=domain)


def answer(evidence: Evidence) -> str:
    if not (rhos := defined(evidence.find("transfer", "change_rho"))):
        return ""
    kinds = "texts or tasks" if evidence.tasks else "texts"
    return f"The blocks' changes on two {kinds} correlate at {mean_amount(rhos, RHO)} on average."


def draw_transfer(data: FigureData, page: Page) -> None:
    """Draw how much of the change on one domain is held by the blocks picked on another."""
    data.require("transfer_share")
    domains = [row.domain or "" for row in data.find("leave_one_out_share")]

    def cells(name: str) -> Floats:
        known = {(row.domain, row.versus): row.estimate for row in data.find(name)}
        return np.array([[known.get((y, x)) for x in domains] for y in domains], np.float64)

    shares = np.column_stack([cells("transfer_share"), column(data.find("leave_one_out_share"))])
    panel = page.panel(data, f"an even share is {written(data.one('chance').estimate or 0, SHARE)}")
    panel.heat(range(len(domains) + 1), shares, SHARE, (0, 1))
    panel.categories("x", "Top blocks picked on", [*domains, "all others"], ordered=True)
    panel.categories("y", "Measured on", domains, ordered=True)

    panel = page.panel(data, "correlation of the blocks' changes")
    panel.heat(range(len(domains)), cells("change_rho"), RHO, (-1, 1))
    panel.categories("x", "Text", domains, ordered=True)
    panel.categories("y", "Text", domains, ordered=True)


ANALYSIS = Analysis(
    name="transfer",
    question="Do the same blocks change on every text?",
    version=2,
    read=partial(across, "domain"),
    options=("top",),
    compute=transfer,
    labels={
        "transfer_share": Label("Share held by the top blocks of another text", Unit.SHARE),
        "change_rho": Label("Rank correlation of the changes", Unit.CORRELATION),
        "leave_one_out_share": Label("Share held by the top blocks of all other texts", Unit.SHARE),
        "chance": Label("An even share", Unit.SHARE),
    },
    answer=answer,
    figures=(
        Plot(
            "transfer",
            draw_transfer,
            "The change on one text against another",
            "In the first map, the blocks that change most are picked on one text, and each cell gives their share of"
            " the change on another. The second correlates two texts' changes, block by block.",
            caption="The change is in {metric}. These values have no confidence intervals.",
            by=("run",),
            panels=2,
        ),
    ),
    method="Texts are compared on the steps that all of them have. These values have no intervals.",
    covers_tasks=True,
    summarised=("leave_one_out_share",),
)
