"""The verdict on each question about a trajectory, as result rows.

A verdict rests on several analyses, runs and texts, so the verdicts are an analysis of their own, which is computed
from the others' rows. The row `NAME_verdict` has the outcome in `part`, and the other rows lead up to it.
"""

from collections.abc import Iterator
from dataclasses import replace

from bbp.analyses.declaration import Analysis, Input, Label, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.questions import ANALYSES, IN_READING_ORDER
from bbp.core.estimates import VERDICTS, Estimate, Options
from bbp.core.profiles import Unsupported

COLLAPSED = "collapsed"  # the outcome of a question that only collapsed runs could answer


def asked(evidence: Evidence) -> Iterator[tuple[Analysis, Evidence]]:
    """Give the questions that the trajectory has results for, in reading order, each with the evidence that counts.

    The questions about blocks leave out runs that have collapsed, and beside a text most of them leave out tasks.
    """
    has_text = any(series.domain not in evidence.tasks for series in evidence.series)
    for analysis in IN_READING_ORDER:
        if analysis.spans_trajectories or (analysis.needs_two_checkpoints and not evidence.spans_training):
            continue
        source = analysis.rests_on or analysis.name
        if not evidence.has_results(source):
            continue
        if analysis.takes in (None, Input.INTACT):
            yield analysis, evidence
            continue
        pooled = evidence.without((), evidence.tasks if has_text and not analysis.covers_tasks else ())
        if pooled.has_results(source):
            yield analysis, pooled.without(evidence.collapsed_runs, ())


def verdicts(evidence: Evidence, _options: Options) -> Iterator[Estimate]:
    """Judge every question that the evidence allows."""
    for analysis, own in asked(evidence):
        name = f"{analysis.name}_verdict"
        if not own.has_results(analysis.rests_on or analysis.name):
            yield Estimate(name, None, part=COLLAPSED)
            continue
        findings = list(analysis.find(own)) if analysis.find else []
        try:
            if analysis.judge and (outcome := analysis.judge(replace(own, findings=findings))):
                yield Estimate(name, None, part=outcome)
        except Unsupported as reason:
            yield Estimate(name, None, note=str(reason))
        yield from findings


ANALYSIS = Analysis(
    name=VERDICTS,
    question="What is the verdict on each question?",
    version=1,
    options=Options.__annotations__.keys() - {"pair"},
    compute=verdicts,
    labels={
        **{name: label for x in ANALYSES.values() if x.find for name, label in x.labels.items()},
        **{f"{name}_verdict": Label(x.question, Unit.OUTCOME) for name, x in ANALYSES.items()},
    },
    answer=lambda _evidence: "",
    needs_two_checkpoints=False,
)
