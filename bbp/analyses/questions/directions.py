"""Is the natural direction damped more than control directions of the same size?

The experiment and its verdict are those of Tao, Cheng and Xie (arXiv:2610.01165). docs/method.md marks the details that
bbp has filled in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, agreement
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import each_text_in_pairs
from bbp.analyses.phrases import Quantity, defined, has_few_runs
from bbp.analyses.tables.results import format_estimate
from bbp.core.estimates import FEW_RUNS, Estimate, Options, select
from bbp.core.profiles import Floats, Pair, Tokens, Unsupported
from bbp.stats.regression import COLLINEAR, HeldOut, cross_products, least_squares, log_size, weighted
from bbp.stats.resampling import Statistic, left_out, make_row, over_pairs

FAMILIES = ("random", "permuted")
PLACES = ("specificity", "specificity_before_norm", "norm_effect")
# Columns of `_prediction_sums`, beside magnitude, checkpoint and depth.
PREDICTORS = {"generic_propagation": [3], "readout": [4], "direction_identity": [5, 6]}
FIRST_DEPTH_COLUMN = 7


def directions(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Compute the specificity against each family of controls, the gains in R², and each condition of the verdict."""
    first = pairs[0]
    blocks = sorted({condition.block for condition in first.values})
    estimates = over_pairs([_specificity(pair, blocks) for pair in pairs], pairs, options, are_means=False)
    cells = product([first.early.name, first.final.name, None], FAMILIES, [*blocks, None], PLACES)
    rows = [
        estimates.row(index, place, COLLINEAR, checkpoint=checkpoint, part=family, block=block)
        for index, (checkpoint, family, block, place) in enumerate(cells)
    ]
    yield from sorted(rows, key=lambda x: PLACES.index(x.name))

    try:
        gains = list(_gains(pairs, options))
    except Unsupported as reason:
        gains = [left_out(str(reason)), make_row("adjusted_identity_gain", None, str(reason), metric="js")]
    yield from gains
    gain = gains[-1]
    identity = None if gain.low is None else (gain.estimate or 0) >= options.min_gain and gain.low > 0
    rule = f"direction identity adds {options.min_gain:g} held-out R² or more, with an interval above 0"
    yield make_row("meets_identity", identity, "the gain or its interval is undefined", method=rule)

    verdicts = []
    for checkpoint in (first.early.name, first.final.name):
        met = [identity]
        for family in FAMILIES:
            *by_block, pooled = select(rows, "specificity", checkpoint=checkpoint, part=family)
            [before] = select(rows, "specificity_before_norm", checkpoint=checkpoint, part=family, block=None)
            runs = estimates.per_run[:, rows.index(pooled)]
            for name, (holds, rule) in _conditions(pooled, before, by_block, runs, options).items():
                met.append(holds)
                yield make_row(
                    name, holds, "what it tests is undefined", checkpoint=checkpoint, part=family, method=rule
                )
        verdicts.append(False if False in met else None if None in met else True)
        yield make_row("targeted_compensation", verdicts[-1], "a condition is undefined", checkpoint=checkpoint)
    verdict = True if True in verdicts else None if None in verdicts else False
    yield make_row(
        "targeted_compensation", verdict, "a condition is undefined", method="every condition, at either checkpoint"
    )
    kept = [_kept(pair, condition.block) for pair in pairs for condition in pair.values]
    yield make_row("excluded", sum(np.count_nonzero(~x) for x in kept))
    yield make_row("perturbed", sum(map(np.count_nonzero, kept)))


def _conditions(
    pooled: Estimate, before: Estimate, by_block: Sequence[Estimate], runs: Floats, options: Options
) -> dict[str, tuple[bool | None, str]]:
    highs = [x.high for x in by_block if x.high is not None]
    return {
        "meets_size": (
            None if pooled.high is None else (pooled.estimate or 0) <= -options.min_specificity and pooled.high < 0,
            f"a mean of {-options.min_specificity:g} or lower, with an interval below 0",
        ),
        "meets_runs": (
            bool(6 * np.count_nonzero(runs < 0) >= 5 * len(runs)) if np.isfinite(runs).all() else None,
            "negative in five sixths of the runs or more",
        ),
        "meets_blocks": (
            3 * sum(high < 0 for high in highs) >= 2 * len(highs) if len(highs) == len(by_block) else None,
            "an interval below 0 in two of the three blocks or more",
        ),
        "meets_localization": (
            None if before.estimate is None else before.estimate < 0,
            "already negative before the final normalization",
        ),
    }


def _at_block(pair: Pair, block: int) -> list[tuple[str, Tokens]]:
    return [(condition.intervention, values) for condition, values in pair.values.items() if condition.block == block]


def _kept(pair: Pair, block: int) -> NDArray[np.bool_]:
    """Mark the positions that every direction perturbs at both checkpoints, as [window, position]."""
    sizes = ("r_exec", f"r_after_{pair.n_blocks - 1}", "r_final")
    tests = [test for _, x in _at_block(pair, block) for test in (x["excluded"] == 0, *(x[name] > 0 for name in sizes))]
    return np.asarray(np.all(tests, axis=(0, 1)))


def _amplification(values: Tokens, name: str = "r_final") -> Floats:
    """Compute the log of a perturbation's later size over its first, as [2, window, position]."""
    return log_size(values[name]) - log_size(values["r_exec"])


def _specificity(pair: Pair, blocks: Sequence[int]) -> Statistic:
    """Make one run's statistic, in the order [checkpoint and their mean, family, block and their mean, place]."""
    sums = np.zeros((len(pair.seed_index), 2, len(FAMILIES), len(blocks), 6, 6))
    for (index, block), final in product(enumerate(blocks), (0, 1)):
        kept = _kept(pair, block)
        for kind, values in _at_block(pair, block):
            targets = [_amplification(values, name)[final] for name in ("r_final", f"r_after_{pair.n_blocks - 1}")]
            terms = [1, kind == "natural", log_size(values["r_exec"][final]), values["readout_cosine"][final]]
            products = cross_products([*terms, *targets], kept)
            for family, name in enumerate(FAMILIES):
                if kind in ("natural", name):
                    sums[:, final, family, index] += products

    def statistic(weights: Floats) -> Floats:
        effect = least_squares(weighted(weights, sums), targets=2)[..., 1, :]
        effect = np.concatenate([effect, effect[..., :1] - effect[..., 1:]], axis=-1)
        for axis in (3, 1):
            effect = np.concatenate([effect, effect.mean(axis, keepdims=True)], axis=axis)
        return effect.reshape(len(weights), -1)

    return statistic


def _prediction_sums(pair: Pair) -> Floats:
    parts = []
    for block in {condition.block for condition in pair.values}:
        kept = _kept(pair, block)
        perturbed = _at_block(pair, block)
        generic = np.mean([_amplification(values) for kind, values in perturbed if kind == "random"], axis=0)
        for (kind, values), final in product(perturbed, (0, 1)):
            base = [1, log_size(values["r_exec"][final]), final]
            added = [generic[final], values["readout_cosine"][final], kind == "natural", kind == "permuted"]
            parts.append(cross_products([*base, *added, *pair.depth_terms(block), log_size(values["js"][final])], kept))
    return np.asarray(np.sum(parts, axis=0))


def _gains(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Compute each predictor's gain in held-out R² for log JS, and last direction identity's over all the rest."""
    sums = [_prediction_sums(pair) for pair in pairs]
    base = [1, 2, *range(FIRST_DEPTH_COLUMN, sums[0].shape[-1] - 1)]
    generic, readout, identity = PREDICTORS.values()
    models = [[], generic, readout, identity, generic + readout, generic + readout + identity]
    r2 = HeldOut.of(pairs, sums).r2([base + added for added in models], options)
    larger = [1, 2, 3, 5]
    smaller = [0, 0, 0, 4]
    gains = replace(
        r2, values=r2.values[larger] - r2.values[smaller], resampled=r2.resampled[:, larger] - r2.resampled[:, smaller]
    )
    for index, name in enumerate(PREDICTORS):
        yield gains.row(index, "r2_gain", COLLINEAR, metric="js", part=name)
    yield gains.row(len(PREDICTORS), "adjusted_identity_gain", COLLINEAR, metric="js")


def judge(evidence: Evidence) -> str:
    verdicts = evidence.find("directions", "targeted_compensation", checkpoint=None)
    judged = [x for x in verdicts if not has_few_runs(evidence.find("directions", "specificity", domain=x.domain))]
    if judged and not defined(judged):
        raise Unsupported(judged[0].note)
    return agreement(judged) if judged else "too_few_runs"


def answer(evidence: Evidence) -> str:
    return {
        "yes": "Yes. Every condition for such targeted compensation is met.",
        "some": "On some texts, every condition for such targeted compensation is met.",
        "no": "That is not shown: the conditions for such targeted compensation are not all met.",
        "too_few_runs": f"There are too few runs to say: the test for such targeted compensation needs {FEW_RUNS}.",
    }[evidence.verdict]


def _is_detail(row: Estimate) -> bool:
    return row.block is not None or not row.checkpoint


def draw_specificity(data: FigureData, page: Page) -> None:
    """Draw the natural direction's specificity against each family of controls, block by block."""
    data.require("specificity")
    for verdict in data.find("targeted_compensation")[:2]:
        subtitle = verdict.checkpoint or ""
        if not data.mean_of:
            said = format_estimate(verdict, Unit.VERDICT_OVER_RUNS, few_runs=has_few_runs(data.rows))
            subtitle += f"\ntargeted compensation: {said}"
        panel = page.panel(data, subtitle, scale="specificity")
        for index, family in enumerate(FAMILIES):
            rows = data.find("specificity", checkpoint=verdict.checkpoint, part=family)
            panel.points(np.arange(len(rows)) + 0.24 * (index - 0.5), rows, f"against {family} directions", index)
        panel.categories("x", "Block", ["pooled" if row.block is None else str(row.block) for row in rows])
        panel.from_zero(Quantity("specificity", "log amplification"))


ANALYSIS = Analysis(
    name="directions",
    question="Do later blocks undo a missing update better than other changes of its size?",
    version=3,
    takes=Input.OWN_METRICS,
    read=partial(each_text_in_pairs, experiment="directions"),
    options=("draws", "seed", "pair", "min_specificity", "min_gain"),
    compute=directions,
    labels={
        "specificity": Label("Specificity", part="against {}"),
        "specificity_before_norm": Label("Specificity before the final norm", is_detail=_is_detail, part="against {}"),
        "norm_effect": Label("Effect of the final norm", is_detail=_is_detail, part="against {}"),
        "r2_gain": Label("Held-out R² gained", Unit.CORRELATION, part="by {}"),
        "adjusted_identity_gain": Label("Held-out R² gained by direction, after the others", Unit.CORRELATION),
        "meets_identity": Label("Condition: the direction adds to the prediction", Unit.VERDICT),
        "meets_size": Label("Condition: the effect is large enough", Unit.VERDICT, part="against {}"),
        "meets_runs": Label("Condition: the runs agree", Unit.VERDICT_OVER_RUNS, part="against {}"),
        "meets_blocks": Label("Condition: the blocks agree", Unit.VERDICT, part="against {}"),
        "meets_localization": Label("Condition: it precedes the final norm", Unit.VERDICT, part="against {}"),
        "targeted_compensation": Label("Targeted compensation", Unit.VERDICT_OVER_RUNS),
        "excluded": Label("Positions excluded"),
        "perturbed": Label("Positions perturbed"),
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "specificity",
            draw_specificity,
            "A block's own direction against controls",
            "Each point compares removing a block's own update with a perturbation of the same size in another"
            " direction. Below zero, the later blocks damp the loss of the update more than they damp the control,"
            " which would suggest targeted compensation. Permuted directions are the block's updates at other"
            " positions, and “pooled” is the mean over the blocks shown.",
            caption="Natural minus control: below zero, the natural direction is damped more.",
            by=("domain",),
            panels=2,
        ),
    ),
    method="A perturbation's log amplification is the logarithm of its relative size at the output over that at the"
    " start. Specificity is that of the block's own update minus that of a control. The R² gains are for predicting"
    " the log JS divergence from the growth of random directions (generic_propagation), from the alignment with the"
    " top two tokens' logit gap (readout), or from the kind of direction (direction_identity)."
    " The verdict needs five conditions to hold at one checkpoint against both the random and the permuted controls;"
    " the table shows each. The paper did not find targeted compensation.",
)
