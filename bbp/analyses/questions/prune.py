"""What dropping blocks costs. `bbp prune` computes and stores these rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bbp.core.estimates import Estimate
from bbp.report.declaration import Analysis, Label, Plot, Unit
from bbp.report.evidence import Evidence, column
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.phrases import QUANTITIES, Quantity, amount, counted, sign

BASELINES = {
    "lowest_blocks": "lowest single blocks",
    "best_span": "best span",
    "block_influence": "lowest Block Influence",
}
METHODS = {"greedy": "greedy", "given": "blocks given", **BASELINES, "unrepaired": "the same without repair"}
COSTS = {
    "perplexity": Quantity("perplexity", "per token"),
    "kl": QUANTITIES["kl"],
    "agreement": Quantity("top-1 agreement", "% of positions", 100),
}


def answer(evidence: Evidence) -> Iterator[str]:
    chosen = [row for row in evidence.find("prune", "perplexity") if row.part in ("greedy", "given")]
    domains = list(dict.fromkeys(row.domain or "" for row in chosen))
    for domain in domains:
        text = f"the half of {domain.removesuffix('-report')}" if len(domains) > 1 else "text"
        yield from _sentences(partial(evidence.find, "prune", domain=domain), text)


def _sentences(find: Callable[..., list[Estimate]], text: str) -> Iterator[str]:
    method = "greedy" if find("kl", part="greedy") else "given"
    last = {name: find(name, part=method)[-1:] for name in COSTS}
    dropped = json.loads(last["kl"][0].dropped or "[]")
    before = amount(find("perplexity", part="intact"), COSTS["perplexity"])
    perplexity, kl, agreement = (amount(last[name], quantity) for name, quantity in COSTS.items())
    unrepaired = find("perplexity", part="unrepaired")[-1:]
    action = f"dropping {counted(len(dropped), 'block')}" + (" greedily" if method == "greedy" else "")
    action += f" ({', '.join(map(str, dropped))}, original numbers)" + (" with repair" if unrepaired else "")
    yield (
        f"At {last['kl'][0].checkpoint}, {action} takes perplexity from {before} to {perplexity} on {text} that"
        f" played no part in the choice, with a KL divergence of {kl} and a top-1 agreement of {agreement}."
    )
    if unrepaired:
        yield f"Without the repair, perplexity would be {amount(unrepaired, COSTS['perplexity'])}."
    elif method == "greedy":
        yield _against_baselines(find, dropped)


def _against_baselines(find: Callable[..., list[Estimate]], dropped: list[int]) -> str:
    outcomes = {
        1: "costs more KL",
        -1: "costs less KL",
        0: "costs a KL that cannot be told from it",
        None: "is untested",
    }
    compared = defaultdict(list)
    for method, label in BASELINES.items():
        row = find("kl_over_greedy", part=method)[-1]
        is_same = sorted(json.loads(row.dropped or "[]")) == sorted(dropped)
        compared["drops the same blocks" if is_same else outcomes[sign(row)]].append(label)
    verdicts = (f"choosing by {', or by '.join(labels)} {outcome}" for outcome, labels in compared.items())
    return f"Compared with that, {'; '.join(verdicts)}."


def draw_prune(data: FigureData, page: Page) -> None:
    """Draw what dropping blocks costs, for the blocks chosen and for what they are compared with."""
    most = max(len(json.loads(row.dropped or "[]")) for row in data.require("kl"))
    methods = [method for method in METHODS if data.find("kl", part=method)]
    for name, quantity in COSTS.items():
        panel = page.panel(data)
        for series, method in enumerate(methods):
            rows = data.find(name, part="intact") + data.find(name, part=method)
            counts = np.array([len(json.loads(row.dropped or "[]")) for row in rows])
            offset = 0.08 * (series - (len(methods) - 1) / 2)  # methods often agree, and would hide one another
            panel.points(np.where(counts > 0, counts + offset, 0), rows, METHODS[method], series, join=True)
        panel.whole_numbers("Blocks dropped", range(most + 1))
        panel.measure("y", quantity)
        if name == "perplexity" and np.nanmax(every := column(data.find(name))) > 20 * np.nanmin(every):
            panel.logarithmic()
    page.explanation = "Blocks are chosen on one half of the text, and the cost is measured on the other."


ANALYSIS = Analysis(
    name="prune",
    question="What does dropping blocks cost?",
    version=1,
    takes=None,
    compute=None,
    labels={
        "perplexity": Label("Perplexity"),
        "kl": Label("KL divergence, in nats"),
        "agreement": Label("Top-1 agreement", Unit.SHARE),
        "kl_over_greedy": Label("KL divergence minus that of the chosen model"),
    },
    answer=answer,
    figures=(
        Plot(
            "prune",
            draw_prune,
            "Cost against blocks dropped",
            "Each line is one way of choosing the blocks to drop. Lower perplexity and KL divergence, and higher"
            " agreement with the intact model, are better.",
            by=(),
            panels=3,
        ),
    ),
    method="Blocks are chosen on one half of the text, and the cost is measured on the other.",
    main_place=10,
    needs_two_checkpoints=False,
)
