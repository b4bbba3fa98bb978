"""Choosing blocks to drop and measuring what that costs: the work behind `bbp prune`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS
from bbp.core.settings import Evaluation, Resources
from bbp.inputs.checkpoints.sources import default_trajectory, one_checkpoint
from bbp.measure.planning import Plan
from bbp.measure.register import register_run
from bbp.measure.texts import TextReader, WindowCutter
from bbp.prune.cost import pruning_cost
from bbp.prune.exporting import Exporter, require_new
from bbp.prune.fitting_text import FittingText, fitting_text
from bbp.prune.preview import measure_preview, preview_as_options, preview_from_options
from bbp.prune.repairs import Fitter, Repairs
from bbp.prune.search import Search
from bbp.prune.sentences import model_card
from bbp.prune.subject import Costs, Means, Subject
from bbp.prune.terms import Blocks, Pruning, Request
from bbp.store import results
from bbp.store.catalog import Context
from bbp.store.database import job_lock, open_database, transaction

Choices = dict[str, list[Blocks]]  # each method's blocks, from the fewest to the most. The first is the one delivered.
Steps = dict[str, list[tuple[Blocks, Means]]]  # the same, with their costs on one text


def prune(path: Path, evaluation: Evaluation, resources: Resources, request: Request, *, preview: bool) -> Pruning:
    """With `preview`, the result also has the pruned model's size, speed and continuations."""
    if request.export:
        require_new(request.export)
    plan = _plan(path, evaluation, resources)
    cutter = WindowCutter(plan, TextReader())
    windows = cutter.halves()
    request.require_within(plan.blocks)
    text = _fitting_text(plan, cutter, windows, request) if request.repair else None
    with open_database(path, create=True) as db, job_lock(path):
        loader, contexts, [checkpoint] = register_run(db, plan, windows, plan.sources)
        subject = Subject(loader, checkpoint.id, plan.sources[0].address, contexts[0::2], contexts[1::2])
        exporter = Exporter(subject, request, request.export, cutter.optional_tokenizer) if request.export else None
        repairs = search_repairs = None
        if text:
            fitter = Fitter(subject, path)
            repairs, search_repairs = Repairs(fitter, text), Repairs(fitter, text.for_search(plan.model[0].width))
        with subject.at_work():
            choices = _choose(subject, request, exporter, repairs, search_repairs)
            steps = {context.domain: _measure(subject, context, choices, repairs) for context in subject.report}
            pruning = _store(subject, request, steps, repairs, cutter if preview else None)
            by_block = repairs.by_block(pruning.dropped) if repairs and exporter else {}
        if repairs and search_repairs and search_repairs.identity != repairs.identity:
            search_repairs.discard()
        if exporter:
            losses = list(_first_losses(subject, steps, pruning.method))
            exporter.export(pruning.dropped, by_block, losses, partial(model_card, pruning))
    return pruning


def _plan(path: Path, evaluation: Evaluation, resources: Resources) -> Plan:
    source, alone = one_checkpoint(evaluation)
    # A trajectory holds one pruning's results, so each checkpoint gets its own.
    words = dict.fromkeys((default_trajectory(evaluation.sources[0]), source.name, "prune"))
    return Plan(path, replace(alone, trajectory=evaluation.trajectory or "-".join(words)), resources)


def _fitting_text(plan: Plan, cutter: WindowCutter, windows: Mapping[str, Any], request: Request) -> FittingText:
    selection = list(windows.items())[0::2]
    halves = [(cutter.first_half_ids(name.removesuffix("-selection")), own) for name, (own, _) in selection]
    return fitting_text(halves, request.fit_tokens, plan.model[0].width)


def _choose(
    subject: Subject, request: Request, exporter: Exporter | None, repairs: Repairs | None, for_search: Repairs | None
) -> Choices:
    if exporter:
        exporter.require_possible()
    if request.blocks:
        choices = {"given": [request.blocks]}
    else:
        measure = partial((for_search or subject).costs, subject.selection)
        can_export = exporter.allows if exporter else lambda blocks: True
        search = Search(subject.interior, request.metric, measure, can_export, with_spans=repairs is None)
        if request.max_kl:
            greedy = search.within(request.max_kl, partial((repairs or subject).costs, subject.selection))
        else:
            greedy = search.dropping(request.drop or 0)
        choices = {"greedy": greedy} if repairs else {"greedy": greedy, **search.baselines(len(greedy))}
    return {**choices, "unrepaired": next(iter(choices.values()))} if repairs else choices


def _measure(subject: Subject, context: Context, choices: Choices, repairs: Repairs | None) -> Steps:
    stage, (delivered, *others) = "Measuring on the other half", choices
    costs: dict[str, Costs] = {}
    if repairs:
        costs[delivered] = repairs.costs([context], choices[delivered], stage)
    plain = others if repairs else [delivered, *others]
    costs |= dict.fromkeys(plain, subject.costs([context], [x for method in plain for x in choices[method]], stage))
    return {method: [(blocks, costs[method][blocks]) for blocks in sets] for method, sets in choices.items()}


def _store(
    subject: Subject, request: Request, steps: Mapping[str, Steps], repairs: Repairs | None, cutter: WindowCutter | None
) -> Pruning:
    """`steps` are by domain. With `cutter`, a preview is made unless the stored one is of the same model."""
    db, trajectory, checkpoint = subject.loader.db, subject.loader.trajectory, subject.checkpoint
    method, delivered = next(iter(steps[subject.report[0].domain].items()))
    dropped, _ = delivered[-1]
    labels: dict[str, Any] = {"run": checkpoint.run, "checkpoint": checkpoint.name, "metric": request.metric}
    rows = [replace(row, domain=domain, **labels) for domain, own in steps.items() for row in _cost_rows(own)]
    key = results.AnalysisKey("prune", trajectory.id, "", str(BYPASS))
    windows = [context.windows.sha256 for context in subject.report]
    identity = [checkpoint.weights_sha256, sorted(dropped), repairs and repairs.identity, windows]
    preview = preview_from_options(stored.options, identity) if (stored := results.load(db, key)) else None
    if cutter and not preview:
        preview = measure_preview(subject, dropped, repairs, cutter.optional_tokenizer)
    fits, fit_tokens = (repairs.fits(dropped), repairs.text.tokens) if repairs else ({}, None)
    options = {"drop": len(dropped), "fit_tokens": fit_tokens, **preview_as_options(preview, identity)}
    with transaction(db):
        results.save(db, key, options, results.revision(db, trajectory.id), rows)
    return Pruning(
        trajectory.name, subject.address, trajectory.blocks, request, method, dropped, rows, fit_tokens, fits, preview
    )


def _cost_rows(steps: Steps) -> Iterator[Estimate]:
    delivered = next(iter(steps))
    intact_nll = steps[delivered][0][1]["intact_nll"]
    unchanged = dict.fromkeys(("nll_change", "kl", "disagreement"), np.zeros_like(intact_nll))
    for row in pruning_cost({**unchanged, "intact_nll": intact_nll}):
        yield replace(row, part="intact", dropped="[]")
    for index, (_, own) in enumerate(steps[delivered]):
        for method, sets in steps.items():
            blocks, means = sets[index]
            for row in pruning_cost(means, None if method == delivered else own["kl"]):
                yield replace(row, part=method, dropped=json.dumps(blocks))


def _first_losses(subject: Subject, steps: Mapping[str, Steps], method: str) -> Iterator[tuple[Any, float]]:
    """Each text's first reporting window and the delivered model's loss on it, which the export must give again."""
    if subject.loader.trajectory.dtype == "float32":  # the export is checked in float32
        for context in subject.report:
            _, means = steps[context.domain][method][-1]
            yield context.windows.batch([0]), float(means["intact_nll"][0] + means["nll_change"][0])
