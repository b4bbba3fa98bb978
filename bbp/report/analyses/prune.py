"""What dropping blocks costs. `bbp prune` computes and stores these rows."""

import json
from collections import defaultdict
from collections.abc import Iterator

from bbp.report.declaration import Analysis, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import QUANTITIES, Quantity, counted
from bbp.report.phrases import (
    amount,
    sign,
)

METHODS = {
    "greedy": "greedy",
    "lowest_blocks": "lowest single blocks",
    "best_span": "best span",
    "block_influence": "lowest Block Influence",
}
COSTS = {
    "perplexity": Quantity("perplexity", "per token"),
    "kl": QUANTITIES["kl"],
    "agreement": Quantity("top-1 agreement", "% of positions", 100),
}


def answer(evidence: Evidence) -> Iterator[str]:
    if not evidence.find("prune", "kl", part="greedy"):
        return
    last = {name: evidence.find("prune", name, part="greedy")[-1:] for name in COSTS}
    dropped = json.loads(last["kl"][0].dropped or "[]")
    before = amount(evidence.find("prune", "perplexity", part="intact"), COSTS["perplexity"])
    perplexity, kl, agreement = (amount(last[name], quantity) for name, quantity in COSTS.items())
    yield (
        f"At {last['kl'][0].checkpoint}, dropping {counted(len(dropped), 'block')}"
        f" greedily ({', '.join(map(str, dropped))}, original numbers)"
        f" takes perplexity from {before} to {perplexity} on text that played no part in the choice,"
        f" with a KL divergence of {kl} and a top-1 agreement of {agreement}."
    )
    outcomes = {
        1: "costs more KL",
        -1: "costs less KL",
        0: "costs a KL that cannot be told from it",
        None: "is untested",
    }
    compared = defaultdict(list)
    for method, label in list(METHODS.items())[1:]:
        row = evidence.find("prune", "kl_over_greedy", part=method)[-1]
        is_same = sorted(json.loads(row.dropped or "[]")) == sorted(dropped)
        compared["drops the same blocks" if is_same else outcomes[sign(row)]].append(label)
    verdicts = (f"choosing by {', or by '.join(labels)} {outcome}" for outcome, labels in compared.items())
    yield f"Compared with that, {'; '.join(verdicts)}."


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
        "kl_over_greedy": Label("KL divergence minus the greedy choice's"),
    },
    answer=answer,
    figures=(
        Plot(
            "prune",
            "Cost against blocks dropped",
            "Each line is one way of choosing the blocks to drop. Lower perplexity and KL divergence, and higher"
            " agreement with the intact model, are better.",
            by=(),
            panels=3,
        ),
    ),
    method="Blocks are chosen on one half of the text, and the cost is measured on the other.",
    main_place=7,
    needs_two_checkpoints=False,
)
