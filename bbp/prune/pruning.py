"""Choosing blocks to drop and measuring what that costs: the work behind `bbp prune`."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bbp.analyses.questions import VERSIONS
from bbp.analyses.questions.prune import BASELINES, judge_costs, text_of
from bbp.core.estimates import Estimate, select
from bbp.core.interventions import BYPASS
from bbp.core.settings import USUAL_ITEMS, Evaluation, Resources
from bbp.inputs.checkpoints.sources import default_trajectory, one_checkpoint
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.planning import Plan
from bbp.measure.windows import WindowCutter
from bbp.prune.export import Exporter
from bbp.prune.preview import measure_preview, replies_of
from bbp.prune.repairs import Repairs
from bbp.prune.samples import Samples
from bbp.prune.search import Search
from bbp.prune.subject import Costs, Means, Subject, cost_of
from bbp.prune.terms import Blocks, Impossible, Preview, Pruning, Request
from bbp.stats.resampling import make_row, window_means
from bbp.store import catalog, results
from bbp.store.catalog import Context
from bbp.store.database import job_lock, open_database, transaction

Choices = dict[str, list[Blocks]]  # each method's blocks, from the fewest to the most. The first is the one delivered.
Steps = dict[str, list[tuple[Blocks, Means]]]  # the same, with their costs on one text


def prune(path: Path, evaluation: Evaluation, resources: Resources, request: Request, *, preview: bool) -> Pruning:
    """Choose the blocks to drop, measure what that costs, store the result in the database at `path`, and export.

    With `preview`, the result also has the pruned model's size, speed and continuations.
    """
    plan = _plan(path, evaluation, resources)
    samples = Samples(plan, request)
    request.require_within(plan.layout.blocks, plan.layout.image_blocks)
    texts = samples.fitting_texts() if request.repair else ()
    cutter = samples.cutter
    [source] = plan.sources
    with open_database(path, create=True) as db, job_lock(path):
        trajectory, contexts = plan.register(db, samples.cuts, plan.sources)
        [checkpoint] = [x for x in catalog.checkpoints(db, trajectory, evaluation.run) if x.name == source.name]
        loader = CheckpointLoader(db, trajectory, resources, plan.evaluation)
        subject = Subject(
            loader, source.address, contexts, checkpoint.id, samples.length if texts else None, samples.writes
        )
        exporter = Exporter(subject, request, request.export, cutter.optional_tokenizer) if request.export else None
        repairs = Repairs(subject, path, texts[0], is_narrow=False) if texts else None
        search_repairs = Repairs(subject, path, texts[1], is_narrow=True) if texts else None
        with subject.at_work():
            choices, repairs = _choose(subject, request, exporter, repairs, search_repairs)
            steps = _measure_all(subject, choices, repairs)
            pruning = _store(subject, request, steps, repairs, cutter if preview or samples.writes else None)
            by_block = repairs.by_block(pruning.dropped) if repairs and exporter else {}
        if search_repairs:
            search_repairs.discard()
        if exporter:
            _require_no_harm(pruning, samples.named)
            copied = exporter.export(pruning, by_block, list(_first_losses(subject, steps, pruning.method)))
            pruning = replace(pruning, copied=copied)
    return pruning


def _plan(path: Path, evaluation: Evaluation, resources: Resources) -> Plan:
    source, alone = one_checkpoint(evaluation)
    # A trajectory holds one pruning's results, so each checkpoint gets its own.
    words = dict.fromkeys((default_trajectory(evaluation.sources[0]), source.name, "prune"))
    name = evaluation.trajectory or "-".join(words)
    items = evaluation.items or 2 * USUAL_ITEMS  # for two halves
    return Plan(path, replace(alone, trajectory=name, items=items), resources)


def _choose(
    subject: Subject, request: Request, exporter: Exporter | None, repairs: Repairs | None, for_search: Repairs | None
) -> tuple[Choices, Repairs | None]:
    """Choose the blocks to drop and the repairs to keep, on the selection windows, with the choices to compare."""
    if exporter:
        exporter.require_possible()
        if not subject.checkpoint.is_measured:
            exporter.rehearse()

    def delivered(blocks: Blocks) -> Means:
        measure = repairs.harmless(blocks) if repairs else subject
        return measure.costs(subject.selection, [blocks], f"Checking {len(blocks)} blocks")[blocks]

    def searched(ranking: Repairs | Subject) -> Choices:
        can_build = exporter.can_build if exporter else lambda blocks: True
        can_lead_to = exporter.can_lead_to if exporter else lambda blocks, count: True
        measure = partial(ranking.costs, subject.selection)
        search = Search(subject.interior, request.metric, measure, can_build, can_lead_to, with_spans=repairs is None)
        greedy = search.within(request.max_kl, delivered) if request.max_kl else search.dropping(request.drop or 0)
        return {"greedy": greedy} if repairs else {"greedy": greedy, **search.baselines(len(greedy))}

    choices = {"given": [request.blocks]} if request.blocks else searched(for_search or subject)
    [(method, sets), *_] = choices.items()
    if not repairs:
        return choices, None
    if not request.blocks and repairs.harmless(sets[-1]).harmful:  # those blocks were chosen for their repair
        with suppress(Impossible):
            rivals = sets, searched(subject)[method]
            sets = min(rivals, key=lambda x: (-len(x), cost_of(delivered(x[-1]), request.metric)))
    return {method: sets, "unrepaired": sets}, repairs.harmless(sets[-1])


def _require_no_harm(pruning: Pruning, named: Collection[str]) -> None:
    """Refuse to export a repair that the reported costs show to be worse than none, on a text that the user named.

    Leaving it out would be a choice made on those costs, which would then be too good.
    """
    for row in select(judge_costs(pruning.rows), "repair_harms", estimate=1):
        if row.given_name in named:
            raise Impossible(
                f"The repair makes the model worse on {text_of(row)}, so nothing was exported. Leave out --repair, or"
                f" give more data like {row.given_name} to fit it on, with --text or --task."
            )


def _measure_all(subject: Subject, choices: Choices, repairs: Repairs | None) -> dict[str, Steps]:
    """Measure every choice on the other halves, and the delivered one on the remaining windows too, by domain."""
    final = {method: sets[-1:] for method, sets in choices.items() if method not in BASELINES}
    steps = {context.domain: _measure(subject, context, choices, repairs) for context in subject.report}
    long = _measure(subject, subject.long, final, repairs)
    length = subject.long.windows.length
    for start, end in ((0, length // 2), (length // 2, length)):
        steps[f"{subject.long.origin.given_name} at positions {start:,} to {end - 1:,}"] = {
            method: [(blocks, {name: x[:, start:end].mean(1) for name, x in values.items()})]
            for method, [(blocks, values)] in long.items()
        }
    return steps | {context.domain: _measure(subject, context, final, repairs) for context in subject.others}


def _measure(subject: Subject, context: Context, choices: Choices, repairs: Repairs | None) -> Steps:
    """Measure every choice on one text's reporting windows. Only the delivered choice is repaired."""
    stage = f"Measuring {context.origin.given_name}"
    delivered, *others = choices
    costs: dict[str, Costs] = {}
    if repairs:
        costs[delivered] = repairs.costs([context], choices[delivered], stage)
    plain = others if repairs else [delivered, *others]
    costs |= dict.fromkeys(plain, subject.costs([context], [x for method in plain for x in choices[method]], stage))
    return {method: [(blocks, costs[method][blocks]) for blocks in sets] for method, sets in choices.items()}


def _store(
    subject: Subject, request: Request, steps: Mapping[str, Steps], repairs: Repairs | None, cutter: WindowCutter | None
) -> Pruning:
    """Store the costs, from each domain's `steps`, as the trajectory's results, and return the outcome.

    With `cutter`, a preview is made too. It is stored, so that the same command need not load the model again.
    """
    db = subject.loader.db
    trajectory = subject.loader.trajectory
    checkpoint = subject.checkpoint
    method, delivered = next(iter(steps[subject.report[0].domain].items()))
    dropped, _ = delivered[-1]
    labels: dict[str, Any] = {"run": checkpoint.run, "checkpoint": checkpoint.name, "metric": request.metric}
    contexts = {context.domain: context for context in subject.contexts}
    rows = []
    for domain, of_domain in steps.items():
        context = contexts.get(domain, subject.long)  # whose two halves have names of their own
        labels |= {"domain": domain, "role": context.origin.role, "given_name": context.origin.given_name}
        rows += [replace(row, **labels) for row in _cost_rows(of_domain, context.windows.dependence)]
    key = results.AnalysisKey("prune", trajectory.id, "", str(BYPASS))
    windows = [context.windows.sha256 for context in subject.report]
    identity = [checkpoint.weights_sha256, sorted(dropped), repairs and repairs.identity, windows]
    stored = results.load(db, key)
    preview = Preview(**stored.options["preview"]) if stored and stored.options.get("preview_of") == identity else None
    if cutter and not preview:
        preview = measure_preview(subject, dropped, repairs, cutter)
    if preview and preview.writing:
        context = replies_of(subject)
        labels |= {"domain": context.domain, "role": context.origin.role, "given_name": context.origin.given_name}
        rows += [replace(row, **labels) for row in _writing_rows(preview.writing, method, dropped)]
    fits, fit_tokens = (repairs.fits(dropped), repairs.ids.size) if repairs else ({}, None)
    options: dict[str, Any] = {"drop": len(dropped), "fit_tokens": fit_tokens}
    if preview:
        options |= {"preview": asdict(preview), "preview_of": identity}
    with transaction(db):
        results.save(db, key, options, results.revision(db, trajectory.id), rows, VERSIONS["prune"])
    about = (trajectory.name, subject.address, trajectory.blocks)
    pruned_on = [x.domain for x in subject.report]
    return Pruning(
        *about, request, method, dropped, rows, pruned_on, subject.long.windows.length, fit_tokens, fits, preview
    )


def _cost_rows(steps: Steps, obstacle: str) -> Iterator[Estimate]:
    """Turn one domain's measurements into result rows: the intact model's, and then every method's at each step.

    `obstacle` says why its windows allow no interval, if they do not.
    """
    delivered = next(iter(steps))
    first = steps[delivered][0][1]
    unchanged = dict.fromkeys(("nll_change", "kl", "disagreement"), np.zeros_like(first["kl"]))
    yield from _estimates("intact", (), {**first, **unchanged}, None, obstacle)
    for index, (_, delivered_means) in enumerate(steps[delivered]):
        for method, choices in steps.items():
            yield from _estimates(method, *choices[index], None if method == delivered else delivered_means, obstacle)


def _estimates(
    method: str, dropped: Blocks, means: Means, delivered: Means | None, obstacle: str
) -> Iterator[Estimate]:
    """Estimate one model's costs from each window's means, with intervals from resampling the windows.

    Given the `delivered` model's means, also estimate how much more this model costs on the same windows.
    """
    is_task = np.isfinite(means.get("accuracy", np.nan)).all()
    size = means["positions"] if is_task else 1  # a task's perplexity is for each item, as in lm-evaluation-harness
    rise = size * means["nll_change"]
    labels = dict[str, Any](part=method, dropped=json.dumps(dropped))
    columns = {
        "perplexity": size * means["intact_nll"] + rise,
        "kl": means["kl"],
        "agreement": 1 - means["disagreement"],
    }
    if delivered:
        columns["kl_over_greedy"] = means["kl"] - delivered["kl"]
        columns["loss_over_greedy"] = rise - size * delivered["nll_change"]
    columns["perplexity_ratio"] = rise
    if is_task:
        columns["accuracy"] = means["accuracy" if dropped else "intact_accuracy"]
        columns["accuracy_change"] = change = columns["accuracy"] - means["intact_accuracy"]
    table = np.stack(list(columns.values()), axis=1)
    estimates = window_means(table, obstacle, "items" if is_task else "windows")
    is_even = "positions" in means and not is_task and not np.ptp(means["positions"])
    length = float(means["positions"][0]) if is_even else None
    for index, name in enumerate(columns):
        row = estimates.row(index, name, "it overflows", **labels, scale=length if name == "perplexity_ratio" else None)
        yield _exponentiated(row) if name.startswith("perplexity") else row
    for name, direction in (("answers_lost", -1), ("answers_gained", 1)) if is_task else ():
        yield make_row(name, np.count_nonzero(change == direction), **labels)


def _writing_rows(writing: Mapping[str, list[list[bool]]], method: str, dropped: Blocks) -> Iterator[Estimate]:
    """Estimate how often the replies stop and loop, and the change, which is paired on the same prompts."""
    for name, outcomes in writing.items():
        intact, pruned = np.array(outcomes, np.float64)
        estimates = window_means(np.stack([intact, pruned, pruned - intact], axis=1), "", "items")
        yield estimates.row(0, name, "", part="intact", dropped="[]")
        yield estimates.row(1, name, "", part=method, dropped=json.dumps(dropped))
        yield estimates.row(2, f"{name}_change", "", part=method, dropped=json.dumps(dropped))


def _exponentiated(row: Estimate) -> Estimate:
    """Turn the row of a mean loss into that of a perplexity."""
    with np.errstate(over="ignore"):
        ends = np.exp(np.array([row.estimate, row.low, row.high], np.float64)).tolist()
    estimate, low, high = (x if np.isfinite(x) else None for x in ends)
    return replace(row, estimate=estimate, low=high and low, high=high, note=row.note if estimate else "it overflows")


def _first_losses(subject: Subject, steps: Mapping[str, Steps], method: str) -> Iterator[tuple[Any, float]]:
    """Yield each text's first reporting window and the pruned model's loss on it, which the export must match."""
    if subject.loader.trajectory.dtype == "float32":  # the export is checked in float32
        for context in (x for x in subject.report if x.windows.kind == "text"):
            _, means = steps[context.domain][method][-1]
            yield context.windows.batch([0]), float(means["intact_nll"][0] + means["nll_change"][0])
