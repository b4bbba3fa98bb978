"""What dropping blocks costs. `bbp prune` computes and stores these rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import shorten
from bbp.analyses.phrases import QUANTITIES, Quantity, amount, counted, named_blocks, sign
from bbp.core.estimates import Estimate, Rows, select
from bbp.core.groups import grouped

BASELINES = {
    "lowest_blocks": "lowest single blocks",
    "best_span": "best span",
    "block_influence": "lowest Block Influence",
}
METHODS = {"greedy": "greedy", "given": "blocks given", **BASELINES, "unrepaired": "the same without repair"}
PERPLEXITY, RATIO = Quantity("perplexity"), Quantity("perplexity", "times the intact model's", decimals=2)
ACCURACY = replace(QUANTITIES["accuracy"], decimals=1)


def costs_in_words(rows: Rows) -> Iterator[str]:
    """Say what the delivered model costs on each text and task, and warn wherever its repair is worse than none."""
    for domain, of_domain in grouped((row.domain or "", row) for row in rows).items():
        intact, pruned, unrepaired = (
            {row.name: row for row in of_domain if row.part in parts}  # the last step's rows come last
            for parts in (["intact"], ["greedy", "given"], ["unrepaired"])
        )
        name, quantity = ("accuracy", ACCURACY) if "accuracy" in pruned else ("perplexity", PERPLEXITY)
        before, after = (amount([replace(x[name], resampled=None)], quantity) for x in (intact, pruned))
        ratio = pruned.get("perplexity_ratio")  # which earlier releases did not store
        count, unit = pruned[name].resampled_count or 1, "item" if name == "accuracy" else "window"
        sample = counted(count, unit) + (f" of {ratio.scale:,.0f} tokens" if ratio and ratio.scale else "")
        said = f"On {domain.removesuffix('-report')} ({sample}), {name} goes from {before} to {after}"
        if name == "accuracy":
            lost, gained = (round(pruned[f"answers_{x}"].estimate or 0) for x in ("lost", "gained"))
            change = amount([pruned["accuracy_change"]], replace(ACCURACY.difference(), decimals=1))
            said += f", a change of {change}: it loses {counted(lost, 'right answer')} and gains {gained}"
        elif ratio:
            said += f", a ratio of {amount([ratio], RATIO)}"
        if unrepaired:
            said += f". Unrepaired, its {name} is {amount([replace(unrepaired[name], resampled=None)], quantity)}"
            if harmed_domains(of_domain):
                said += ". By the loss, THE REPAIR IS WORSE THAN NONE here"
        yield f"{said}."


def harmed_domains(rows: Rows) -> list[str]:
    """Name the domains on which the delivered model's loss is clearly higher than without its repair."""
    last = {row.domain or "": row for row in select(rows, "loss_over_greedy", part="unrepaired")}
    return [domain for domain, row in last.items() if sign(row) == -1]


def answer(evidence: Evidence) -> Iterator[str]:
    rows = [row for row in evidence.rows("prune") if row.part]
    if not rows:
        return
    find = partial(select, rows, domain=rows[0].domain)
    last = (find("kl", part="greedy") or find("kl", part="given"))[-1]
    dropped, repair = json.loads(last.dropped or "[]"), " and repairs the gaps" if find("kl", part="unrepaired") else ""
    lead = f"bbp prune drops {named_blocks(dropped, 99)} of {last.checkpoint}{repair}."
    yield "\n".join([f"{lead} The costs are on text that it did not see.", *costs_in_words(rows)])
    if find("kl", part="best_span"):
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
    return f"On the first text or task, {'; '.join(verdicts)}."


def draw_prune(data: FigureData, page: Page) -> None:
    """Draw the cost of each method against the blocks dropped, and that of the delivered model on every domain."""
    name, quantity = ("perplexity_ratio", RATIO) if data.find("perplexity_ratio") else ("perplexity", PERPLEXITY)
    rows = data.require(name)
    methods = [method for method in METHODS if data.find(name, part=method)]
    domains = [domain or "" for domain in dict.fromkeys(row.domain for row in rows)]
    steps, final = page.panel(data, domains[0].removesuffix("-report")), page.panel(data, "the final models")
    for series, method in enumerate(methods):
        shift = series - (len(methods) - 1) / 2  # methods often agree, and would hide one another
        own = [x for x in rows if x.domain == domains[0] and x.part in ("intact", method)]
        counts = np.array([len(json.loads(row.dropped or "[]")) for row in own])
        steps.points(np.where(counts > 0, counts + 0.08 * shift, 0), own, METHODS[method], series, join=True)
        last = {row.domain or "": row for row in data.find(name, part=method)}
        final.points([domains.index(x) + 0.12 * shift for x in last], list(last.values()), METHODS[method], series)
    steps.whole_numbers("Blocks dropped", range(counts.max() + 1))
    labels = [x.removesuffix("-report").replace(" at positions", ",") for x in domains]
    final.categories("x", "Text or task", shorten(labels, 26))
    for panel in (steps, final):
        panel.measure("y", quantity)
        if panel.axes.dataLim.ymax > 20 * panel.axes.dataLim.ymin:
            panel.logarithmic()
    page.explanation = "The costs are measured on text that played no part in the choice or the repair."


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
        "loss_over_greedy": Label("Loss minus that of the chosen model, in nats"),
        "perplexity_ratio": Label("Perplexity over the intact model's"),
        "accuracy": Label("Accuracy", Unit.SHARE),
        "accuracy_change": Label("Accuracy minus the intact model's", Unit.SHARE),
        "answers_lost": Label("Right answers lost"),
        "answers_gained": Label("Right answers gained"),
    },
    answer=answer,
    figures=(
        Plot(
            "prune",
            draw_prune,
            "Cost against blocks dropped",
            "Each line is one way of choosing the blocks to drop. The perplexity is compared with the intact model's"
            " on the same windows, and lower is better. The second panel has the final models on each text and task.",
            by=(),
            panels=2,
        ),
    ),
    method="Blocks are chosen on one half of the text, and the cost is measured on the other.",
    main_place=10,
    needs_two_checkpoints=False,
)
