"""Choosing blocks to drop and measuring what that costs: the work behind `bbp prune`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS, Condition
from bbp.core.metrics import MEAN_COLUMNS
from bbp.core.profiles import Floats
from bbp.core.settings import Evaluation, Resources
from bbp.inputs.checkpoints.sources import default_trajectory, find_checkpoints
from bbp.jobs.checkpoints import CheckpointLoader
from bbp.jobs.measuring import Measurer, measuring
from bbp.jobs.planning import Plan
from bbp.jobs.progress import amount_missing, progress_bar
from bbp.jobs.register import register_run
from bbp.jobs.texts import TextReader, WindowCutter
from bbp.stats.pruning import pruning_cost
from bbp.store import catalog, measurements, results
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import job_lock, open_database, transaction
from bbp.store.measurements import Task

Blocks = tuple[int, ...]


@dataclass(frozen=True)
class Pruning:
    trajectory: str
    blocks: int
    dropped: Blocks  # in the order chosen
    rows: list[Estimate]


class _Costs:
    """Measures sets of dropped blocks, loading the model only once something is missing."""

    def __init__(self, loader: CheckpointLoader, checkpoint: Checkpoint, address: str, stack: ExitStack) -> None:
        self._loader, self._checkpoint, self._address, self._stack = loader, checkpoint, address, stack
        self._measurer: Measurer | None = None

    def __call__(self, context: Context, sets: Sequence[Blocks], stage: str) -> dict[Blocks, dict[str, Floats]]:
        """Each set's [window] means."""
        db, conditions = self._loader.db, {blocks: Condition.dropping(blocks) for blocks in sets}
        task = Task(self._checkpoint, context, tuple(dict.fromkeys(conditions.values())))
        if amount := amount_missing(db, [task]):
            with transaction(db):
                measurements.request_only(db, task)
            if self._measurer is None:
                # The largest later round: every candidate and every span, or the report's four sets a step.
                interior = BYPASS.conditions(self._loader.trajectory.blocks)
                sizing = replace(task, conditions=tuple(interior * 4))
                self._measurer = self._stack.enter_context(
                    measuring(self._loader, "prune", [sizing], address=self._address)
                )
            with progress_bar(amount, stage) as bar:
                self._measurer.fill(task, bar)
        stored = measurements.stored_rows(db, task)
        return {blocks: _means(list(stored[condition].values())) for blocks, condition in conditions.items()}


def _means(rows: Sequence[Mapping[str, Any]]) -> dict[str, Floats]:
    means = {name: np.array([row[name] for row in rows]) for name in (*MEAN_COLUMNS, "disagreements", "positions")}
    return {**means, "disagreement": means["disagreements"] / means["positions"]}


def prune(
    path: Path, evaluation: Evaluation, resources: Resources, *, drop: int, metric: str, export: Path | None
) -> Pruning:
    if export and (export.exists() or export.is_symlink()):
        raise BbpError(f"{export} exists, and bbp never writes over it. Name a new folder with --export.")
    source, *others = find_checkpoints(evaluation.sources)
    if others:
        raise BbpError(f"{evaluation.sources[0]} holds {1 + len(others)} checkpoints. Name the one to prune.")
    # A trajectory holds one pruning's results, so each checkpoint gets its own.
    words = dict.fromkeys((default_trajectory(evaluation.sources[0]), source.name, "prune"))
    name = evaluation.trajectory or "-".join(words)
    plan = Plan(path, replace(evaluation, trajectory=name), resources)
    cutter = WindowCutter(plan, TextReader())
    windows = cutter.halves()
    if not 1 <= drop <= plan.blocks - 2:
        raise BbpError(f"--drop must be from 1 to {plan.blocks - 2}: of {plan.blocks} blocks, the first and last stay.")
    with open_database(path, create=True) as db, job_lock(path):
        loader, (selection, report), [checkpoint] = register_run(db, plan, windows, plan.sources)
        with ExitStack() as stack:
            costs = _Costs(loader, checkpoint, plan.sources[0].address, stack)
            choices = _choose(costs, selection, BYPASS.blocks(plan.blocks), drop, metric)
            means = costs(report, [x for sets in choices.values() for x in sets], "Measuring on the other half")
        labels: dict[str, Any] = {"run": checkpoint.run, "domain": report.domain, "checkpoint": checkpoint.name}
        rows = [replace(row, metric=metric, **labels) for row in _cost_rows(choices, means)]
        key = results.AnalysisKey("prune", loader.trajectory.id, "", str(BYPASS))
        with transaction(db):
            results.save(db, key, {"drop": drop}, results.revision(db, loader.trajectory.id), rows)
        if export:
            _export(plan, cutter, loader, checkpoint, report, choices["greedy"][-1], export)
    return Pruning(name, plan.blocks, choices["greedy"][-1], rows)


def _choose(costs: _Costs, context: Context, interior: range, drop: int, metric: str) -> dict[str, list[Blocks]]:
    """Each method's blocks, for 1 to `drop` of them. Ties go to the lower block."""

    def ranked(sets: Sequence[Blocks], column: str) -> list[Blocks]:
        counted = "disagreements" if column == "disagreement" else column  # whole numbers tie exactly
        return sorted(sets, key=lambda blocks: measured[blocks][counted].sum())

    measured: dict[Blocks, dict[str, Floats]] = {}
    greedy: list[Blocks] = [()]
    best_spans = []
    for count in range(1, drop + 1):
        candidates = [(*greedy[-1], block) for block in interior if block not in greedy[-1]]
        spans = [tuple(interior[start : start + count]) for start in range(len(interior) - count + 1)]
        measured |= costs(context, candidates + spans, f"Choosing block {count} of {drop}")
        greedy.append(ranked(candidates, metric)[0])
        best_spans.append(ranked(spans, metric)[0])
    singles = [(block,) for block in interior]
    lowest, least_influence = (sum(ranked(singles, column), ()) for column in (metric, "block_influence"))
    return {
        "greedy": greedy[1:],
        "lowest_blocks": [lowest[: count + 1] for count in range(drop)],
        "best_span": best_spans,
        "block_influence": [least_influence[: count + 1] for count in range(drop)],
    }


def _cost_rows(choices: Mapping[str, list[Blocks]], means: Mapping[Blocks, dict[str, Floats]]) -> Iterator[Estimate]:
    intact_nll = means[choices["greedy"][0]]["intact_nll"]
    unchanged = dict.fromkeys(("nll_change", "kl", "disagreement"), np.zeros_like(intact_nll))
    for row in pruning_cost({**unchanged, "intact_nll": intact_nll}):
        yield replace(row, part="intact", dropped="[]")
    for index, greedy in enumerate(choices["greedy"]):
        for method, sets in choices.items():
            for row in pruning_cost(means[sets[index]], None if method == "greedy" else means[greedy]["kl"]):
                yield replace(row, part=method, dropped=json.dumps(sets[index]))


def _export(
    plan: Plan,
    cutter: WindowCutter,
    loader: CheckpointLoader,
    checkpoint: Checkpoint,
    context: Context,
    dropped: Blocks,
    folder: Path,
) -> None:
    from bbp.engine.export import CPU, export_without, require_memory

    address = plan.sources[0].address
    current = next(x for x in catalog.checkpoints(loader.db, loader.trajectory) if x.id == checkpoint.id)
    files = loader.verify(current, address)
    ids = context.windows.batch([0]).inputs[0]
    trust = plan.resources.trust_remote_code
    require_memory(files.shape)
    with files.loaded("float32", CPU, stream=False) as module:
        export_without(
            module,
            files.snapshot.folder,
            files.stored_dtype,
            dropped,
            cutter.tokenizer.loaded,
            ids,
            folder,
            trust_remote_code=trust,
        )
    loader.fetcher.release(address)
