"""What dropping blocks costs. `bbp prune` computes and stores these rows."""

import json
from collections.abc import Iterator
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
PERPLEXITY = Quantity("perplexity")
RATIO = Quantity("perplexity", "times the intact model's", decimals=2)
ACCURACY = replace(QUANTITIES["accuracy"], decimals=1)


def text_of(row: Estimate) -> str:
    """Name what a cost was measured on, as the user would. The long windows' names say which positions."""
    return (row.given_name if row.role == "report" else row.domain) or ""


def judge_costs(rows: Rows) -> Iterator[Estimate]:
    """Say on each domain whether the repair is clearly worse than none, and on the first how the baselines compare."""
    last = {row.domain: row for row in select(rows, "loss_over_greedy", part="unrepaired")}
    for row in last.values():
        yield Estimate(
            "repair_harms", float(sign(row) == -1), domain=row.domain, role=row.role, given_name=row.given_name
        )
    find = partial(select, rows, domain=rows[0].domain)
    for method in BASELINES if find("kl", part="best_span") else ():
        row = find("kl_over_greedy", part=method)[-1]
        is_same = sorted(json.loads(row.dropped or "[]")) == sorted(_dropped(rows))
        outcome = "same" if is_same else {1: "worse", -1: "better", 0: "unclear", None: "untested"}[sign(row)]
        yield Estimate("against_greedy", None, domain=row.domain, versus=method, part=outcome)


def _dropped(rows: Rows) -> list[int]:
    delivered = [row for row in rows if row.part in ("greedy", "given")]
    return list(json.loads(delivered[-1].dropped or "[]"))


def costs_in_words(rows: Rows, findings: Rows) -> Iterator[str]:
    """Say what the delivered model costs on each text and task. `findings` are from `judge_costs`."""
    for domain, of_domain in grouped((row.domain, row) for row in rows).items():
        intact, pruned, unrepaired = (
            {row.name: row for row in of_domain if row.part in parts}  # the last step's rows come last
            for parts in (["intact"], ["greedy", "given"], ["unrepaired"])
        )
        name = "accuracy" if "accuracy" in pruned else "perplexity"
        quantity = ACCURACY if name == "accuracy" else PERPLEXITY
        before, after = (amount(replace(x[name], resampled=None), quantity) for x in (intact, pruned))
        ratio = pruned.get("perplexity_ratio")  # which earlier releases did not store
        sample = counted(pruned[name].resampled_count or 1, "item" if name == "accuracy" else "window")
        sample += f" of {ratio.scale:,.0f} tokens" if ratio and ratio.scale else ""
        said = f"On {text_of(pruned[name])} ({sample}), {name} goes from {before} to {after}"
        if name == "accuracy":
            lost, gained = (round(pruned[f"answers_{x}"].estimate or 0) for x in ("lost", "gained"))
            change = amount(pruned["accuracy_change"], replace(ACCURACY.difference(), decimals=1))
            said += f", a change of {change}: it loses {counted(lost, 'right answer')} and gains {gained}"
        elif ratio:
            said += f", a ratio of {amount(ratio, RATIO)}"
        if unrepaired:
            said += f". Unrepaired, its {name} is {amount(replace(unrepaired[name], resampled=None), quantity)}"
        if select(findings, "repair_harms", domain=domain, estimate=1):
            said += ". By the loss, THE REPAIR IS WORSE THAN NONE here"
        yield f"{said}."


def writing_in_words(rows: Rows) -> Iterator[str]:
    """Say how often a pruned chat model's replies stop and loop, beside the intact model's."""
    if select(rows, "stops"):
        count = select(rows, "stops")[0].resampled_count or 1
        yield f"Both models replied greedily to {counted(count, 'prompt')} that played no part in the choice."
        for name, what in (("stops", "stop with an end token"), ("loops", "loop, repeating themselves")):
            before, after = (round(count * (row.estimate or 0)) for row in select(rows, name))
            change = amount(select(rows, f"{name}_change")[0], replace(ACCURACY.difference(), decimals=0))
            yield (
                f"{after} of the pruned model's replies {what}, and {before} of the intact model's."
                f" That is a change of {change}."
            )


def answer(evidence: Evidence) -> str:
    rows = evidence.rows("prune")
    repair = " and repairs the gaps" if select(rows, "kl", part="unrepaired") else ""
    lead = f"bbp prune drops {named_blocks(_dropped(rows), 99)} of {rows[0].checkpoint}{repair}."
    costs = [*writing_in_words(rows), *costs_in_words(rows, evidence.findings)]
    return "\n".join([f"{lead} The costs are on text that it did not see.", *costs])


def draw_prune(data: FigureData, page: Page) -> None:
    """Draw the cost of each method against the blocks dropped, and that of the delivered model on every domain."""
    name, quantity = ("perplexity_ratio", RATIO) if data.find("perplexity_ratio") else ("perplexity", PERPLEXITY)
    rows = data.require(name)
    methods = [method for method in METHODS if data.find(name, part=method)]
    domains = list(dict.fromkeys(map(text_of, rows)))
    steps = page.panel(data, domains[0])
    final = page.panel(data, "the final models")
    for series, method in enumerate(methods):
        shift = series - (len(methods) - 1) / 2  # methods often agree, and would hide one another
        own = [x for x in rows if text_of(x) == domains[0] and x.part in ("intact", method)]
        counts = np.array([len(json.loads(row.dropped or "[]")) for row in own])
        steps.points(np.where(counts > 0, counts + 0.08 * shift, 0), own, METHODS[method], series, join=True)
        last = {text_of(row): row for row in data.find(name, part=method)}
        final.points([domains.index(x) + 0.12 * shift for x in last], list(last.values()), METHODS[method], series)
    steps.whole_numbers("Blocks dropped", range(counts.max() + 1))
    labels = [x.replace(" at positions", ",") for x in domains]
    final.categories("x", "Text or task", shorten(labels, 26))
    for panel in (steps, final):
        panel.measure("y", quantity)
        panel.allow_logarithmic()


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
        "stops": Label("Replies that stop", Unit.SHARE),
        "stops_change": Label("Replies that stop, minus the intact model's", Unit.SHARE),
        "loops": Label("Replies that loop", Unit.SHARE),
        "loops_change": Label("Replies that loop, minus the intact model's", Unit.SHARE),
        "repair_harms": Label("The repair is clearly worse than none", Unit.VERDICT),
        "against_greedy": Label("Another way of choosing, against the greedy search", Unit.OUTCOME),
    },
    find=lambda evidence: judge_costs(evidence.rows("prune")),
    answer=answer,
    figures=(
        Plot(
            "prune",
            draw_prune,
            "Cost against blocks dropped",
            "Each line is one way of choosing the blocks to drop. The perplexity is compared with the intact model's"
            " on the same windows, and lower is better. The second panel has the final models on each text and task.",
            caption="The costs are measured on text that played no part in the choice or the repair.",
            by=(),
            panels=2,
        ),
    ),
    method="Blocks are chosen on one half of the text, and the cost is measured on the other.",
    main_place=10,
    needs_two_checkpoints=False,
)
