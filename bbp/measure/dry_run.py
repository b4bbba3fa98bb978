"""What an evaluation would do and need, without doing or storing any of it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import CheckpointError, log_warnings
from bbp.core.groups import grouped
from bbp.core.interventions import Condition
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import DTYPE_BYTES
from bbp.inputs.checkpoints.addresses import is_local
from bbp.inputs.checkpoints.order import Source
from bbp.inputs.checkpoints.stale import with_own_weights
from bbp.inputs.data.reading import TextReader
from bbp.inputs.launchers import Shard
from bbp.measure.planning import Plan
from bbp.measure.unused import refuse_unused, unused_options
from bbp.measure.windows import WindowCutter
from bbp.store import measurements
from bbp.store.database import open_database

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    """The work that one run has left, and the bytes that it needs.

    A measurement is one condition at one checkpoint on one domain.
    """

    trajectory: str
    run: str
    checkpoints: int
    domains: int
    measurements: int
    done: int
    perturbations: tuple[str, ...]
    downloads: list[int]  # per checkpoint that has work left
    memory: int
    streamed_memory: int | None


def forecast(path: Path, evaluations: Sequence[Evaluation], resources: Resources, shard: Shard) -> Iterator[Forecast]:
    """Say for each evaluation what this shard would do, and refuse the data that it would. It fetches no weights."""
    reader = TextReader()
    for number, evaluation in enumerate(evaluations):
        plan = Plan(path, evaluation, resources)
        share = shard.share(plan.sources, number)
        texts = plan.domains
        if evaluation.blocks and evaluation.parameters:  # the study's word, which needs no network
            blocks = evaluation.blocks
            weights = evaluation.parameters
            shape = None
            for domain in (x for x in texts if x.is_named and x.source.form == "files"):
                reader.read(domain.source, domain.settings)
        else:
            shape = plan.model[0]
            blocks = shape.blocks
            weights = shape.weights
            errors: list[CheckpointError] = []
            for first, *_ in grouped((x.reading({}), x) for x in plan.snapshots(errors)).values():
                with suppress(CheckpointError):  # measuring it will say what is wrong
                    own = with_own_weights(first, may_download=False)
                    log.info(own.announcement(own.reading({} if own.listing else own.tensors)))
            log_warnings(map(str, errors))
            cutter = WindowCutter(plan, reader, may_write=False)
            cutter.windows()
            if len(evaluations) == 1:  # else another run may use the option
                refuse_unused(unused_options(plan, cutter.settings_used))
        conditions = plan.conditions(blocks, shape.image_blocks if shape else ())
        done = [_done(path, plan, source, conditions) for source in share]
        pending = [source for source, count in zip(share, done, strict=True) if count < len(texts) * len(conditions)]
        dtype = plan.evaluation.dtype
        memory = int(1.15 * weights * DTYPE_BYTES[dtype])
        streamed = None
        if shape:
            from bbp.engine.hardware.devices import choose_device
            from bbp.engine.hardware.memory import FEWEST_TILE_ROWS, needs_on

            needs_of = needs_on(
                choose_device(resources.device), shape, dtype, max(x.settings.length for x in texts), conditions
            )
            needs = needs_of(None)
            memory = needs.in_memory + needs.per_window
            streamed = needs_of(FEWEST_TILE_ROWS).least
        yield Forecast(
            plan.name,
            evaluation.run,
            len(share),
            len(texts),
            len(share) * len(texts) * len(conditions),
            sum(done),
            evaluation.perturbations,
            [_download(plan, source, weights, ask=bool(shape)) for source in pending],
            memory,
            streamed,
        )


def _done(path: Path, plan: Plan, source: Source, conditions: tuple[Condition, ...]) -> int:
    """Count the checkpoint's measurements that are stored for every window."""
    checkpoint = plan.stored.checkpoints.get(source.name)
    done = 0
    if checkpoint is None:
        return 0
    with open_database(path, read_only=True) as db:
        for context in filter(None, (domain.kept for domain in plan.domains)):
            task = measurements.Task(checkpoint, context, conditions, per_token=plan.evaluation.per_token)
            done += len(set(conditions).difference(*measurements.missing(db, task)))
    return done


def _download(plan: Plan, source: Source, weights: int, *, ask: bool) -> int:
    """Give the bytes to download. Where the hub does not say, that is the most it could be, four for each weight."""
    if is_local(source.address):
        return 0
    try:
        size = with_own_weights(plan.describe(source), may_download=False).bytes_to_fetch() if ask else None
    except CheckpointError:
        size = None
    return 4 * weights if size is None else size
