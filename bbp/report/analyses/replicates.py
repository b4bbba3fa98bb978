"""Whether the mean response rises, run by run."""

from collections.abc import Iterator
from dataclasses import replace

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import listed
from bbp.report.phrases import (
    MIXED,
    UNCLEAR,
    among,
    common_sign,
    defined,
    estimates,
    is_tentative,
    trend,
)
from bbp.stats.replicates import replicates


def answer(evidence: Evidence) -> Iterator[str]:
    over_runs = evidence.find("replicates", "endpoint_change", metric=evidence.metric, resampled="runs")
    sole_run = [x for x in evidence.find("replicates", "endpoint_change", metric=evidence.metric) if x.run is not None]
    rows = over_runs or sole_run or defined(evidence.find("bootstrap", "endpoint_change"))
    if not rows:
        return
    yes, no = ("Probably.", "Probably not.") if is_tentative(rows) else ("Yes.", "No.")
    verdicts = {1: yes, -1: no, UNCLEAR: "Not clearly.", MIXED: "Not throughout.", None: "The data cannot say."}
    change = f"The mean {evidence.quantity.name} {trend(rows, evidence.quantity)}"
    yield f"{verdicts[common_sign(rows)]} {change}."
    if not over_runs:
        yield "That is the mean over blocks at the last checkpoint, minus that at the first."
        return
    yield f"That is the mean over blocks and runs, for {listed(row.note for row in rows)}."
    changes = evidence.find("replicates", "run_change", metric=evidence.metric)
    rising = sum(value > 0 for value in estimates(changes))
    yield f"It rises{among(rising, [replace(row, run=row.part) for row in changes])}."


ANALYSIS = Analysis(
    name="replicates",
    question="Do the blocks matter more as training goes on?",
    version=2,
    takes=Input.RUNS,
    compute=replicates,
    labels={
        "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
        "runs_rising": Label("Runs in which it rises"),
        "runs": Label("Runs"),
        "endpoint_rho": Label("First and last rank correlation, of the runs' mean", Unit.CORRELATION),
        "median_run_rho": Label("First and last rank correlation, median run", Unit.CORRELATION),
        "run_change": Label("Mean change", Unit.CHANGE, is_detail=True, part="run {}"),
        "run_rho": Label("First and last rank correlation", Unit.CORRELATION, is_detail=True, part="run {}"),
        "leave_one_out_change": Label("Mean change", Unit.CHANGE, is_detail=True, part="without run {}"),
        "run_response": Label("Mean response", Unit.METRIC, is_detail=True, part="run {}"),
    },
    answer=answer,
    figures=(
        Plot(
            "replicates",
            "Mean response over blocks, run by run",
            "Each line is one training run, averaged over its blocks. A rising line means that the predictions come"
            " to depend more on single blocks.",
            by=("domain",),
            panels=3,
            panel_per_metric=True,
        ),
    ),
    method="With several runs, the interval comes from drawing whole runs again with replacement, on the steps that"
    " all of them have. With one run it comes from drawing windows of text.",
    main_place=3,
)
