"""Whether the later blocks damp a block's own update more than other directions."""

from collections.abc import Iterator

from bbp.core.estimates import FEW_RUNS, Estimate
from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, Rows, select
from bbp.report.phrases import (
    among,
    defined,
    estimates,
)
from bbp.stats.directions import directions


def has_few_runs(rows: Rows) -> bool:
    """For the verdict, one of whose conditions is that the runs agree. `rows` are those of one domain."""
    return not any(row.resampled == "runs" and not row.rests_on_few_runs for row in rows)


def answer(evidence: Evidence) -> Iterator[str]:
    rows = evidence.rows("directions")
    if not (verdicts := select(rows, "targeted_compensation", checkpoint=None)):
        return
    judged = [x for x in verdicts if not has_few_runs(select(rows, "specificity", domain=x.domain))]
    met = sum(estimates(judged))
    if not judged:
        yield f"There are too few runs to say: the test for such targeted compensation needs {FEW_RUNS}."
    elif not defined(judged):
        yield f"That cannot be tested, because {judged[0].note}."
    elif met:
        yield f"Yes. Every condition for such targeted compensation is met{among(round(met), judged)}."
    else:
        yield "That is not shown: the conditions for such targeted compensation are not all met."


def _is_detail(row: Estimate) -> bool:
    return row.block is not None or not row.checkpoint


ANALYSIS = Analysis(
    name="directions",
    question="Do later blocks undo a missing update better than other changes of its size?",
    version=1,
    takes=Input.DIRECTIONS,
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
    answer=answer,
    figures=(
        Plot(
            "specificity",
            "A block's own direction against controls",
            "Each point compares removing a block's own update with a perturbation of the same size in another"
            " direction. Below zero, the later blocks damp the loss of the update more than they damp the control,"
            " which would suggest targeted compensation. Permuted directions are the block's updates at other"
            " positions, and “pooled” is the mean over the blocks shown.",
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
