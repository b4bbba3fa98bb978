"""What the perturbations and a pruning say, in words."""

import json
from collections import defaultdict
from collections.abc import Iterator

from bbp.report.figures.prune import COSTS, METHODS
from bbp.report.findings import Evidence
from bbp.report.labels import QUANTITIES, counted, listed
from bbp.report.phrases import among, amount, caveat, defined, sign, signs


def mechanism(evidence: Evidence) -> Iterator[str]:
    if not (adjusted := evidence.find("matched", "adjusted_change")):
        return
    natural, size = (evidence.find("matched", "natural_change", metric=name) for name in ("js", "r_nat"))
    pair = listed(row.note for row in evidence.find("matched", "perturbed"))
    yield (
        f"For {pair}, the plain bypass's JS divergence changes by {amount(natural, QUANTITIES['js'])},"
        f" which {signs(natural, 'is a rise', 'is a fall', 'domain')}."
    )
    growth = signs(size, "means that the updates grew", "means that the updates shrank", "domain")
    yield f"The missing update's relative size changes by {amount(size, QUANTITIES['r_nat'])}, which {growth}."
    if not defined(adjusted):
        yield f"The change at a matched size is undefined, because {adjusted[0].note}."
        return
    meaning = signs(adjusted, "means more sensitive later blocks", "means less sensitive later blocks", "domain")
    yield f"At a matched size, JS divergence changes by {amount(adjusted, QUANTITIES['js'])}, which {meaning}."


def directions(evidence: Evidence) -> Iterator[str]:
    if not (rows := evidence.find("directions", "targeted_compensation")):
        return
    verdicts = [row.estimate for row in rows if row.checkpoint is None]
    where = listed(row.checkpoint for row in rows if row.checkpoint and row.estimate)
    words = {1: f"are met (at {where})", 0: "are not met", None: "cannot be tested"}
    found = listed(text + among(verdicts.count(x), verdicts, "domain") for x, text in words.items() if x in verdicts)
    yield (
        "The conditions for targeted compensation, where the natural direction is damped more than controls,"
        f" {found}{caveat(evidence.find('directions', 'specificity'))}."
    )
    if 1 in verdicts and any(row.run is not None for row in rows):
        yield "With a single run, the condition that runs agree tests nothing."


def pruning(evidence: Evidence) -> Iterator[str]:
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
