"""What `bbp eval` and `evaluate` share: from their options to a dry run, a watch or an evaluation."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation, Mode, Resources, database_path
from bbp.inputs.data.sources import with_sources
from bbp.inputs.launchers import Shard, parse_shard
from bbp.inputs.study import read_study
from bbp.measure import watching
from bbp.measure.dry_run import Forecast, forecast
from bbp.measure.evaluate import Evaluated, run_evaluations

log = logging.getLogger(__name__)


def carry_out(
    options: Mapping[str, Any], *, is_db_named: bool, on_outcome: Callable[[Path, Evaluated], object] = lambda *_: None
) -> list[Forecast] | None:
    """Measure, watch a folder, or make a dry run and return its forecast. `options` are those that the user gave.

    `on_outcome` sees what was measured before any failure is raised.
    """
    mode = Mode.among(options)
    resources = Resources.among(options)
    evaluations = _evaluations(mode.study, with_sources(Evaluation, options))
    path = database_path(options.get("db"))
    shard = Shard() if mode.shard is None else parse_shard(mode.shard)
    if mode.shard == "auto" or (mode.shard and not is_db_named):
        path = shard.database(path)
        log.info(f"Shard {shard.index} of {shard.count} writes to {path}.")
    with ExitStack() as stack:
        if shard.gpu is not None:  # a launcher started this process
            from bbp.engine.hardware.devices import device_for_rank
            from bbp.engine.hardware.distributed import failing_last

            stack.enter_context(failing_last())
            if resources.device in ("auto", "cuda"):
                resources = replace(resources, device=device_for_rank(resources.device, shard.gpu))
        if mode.dry_run:
            return list(forecast(path, evaluations, resources, shard))
        if mode.watch:
            outcome = watching.watch(path, evaluations, resources, mode.idle)
        else:
            outcome = run_evaluations(path, evaluations, resources, shard)
        if outcome.profiles:
            on_outcome(path, outcome)
        outcome.require_success()
    return None


def _evaluations(study: str | None, given: dict[str, Any]) -> list[Evaluation]:
    sources = given.pop("sources", ())
    if study is None:
        if not sources:
            raise BbpError("Give a SOURCE, as in bbp eval EleutherAI/pythia-70m, or a --study.")
        return [Evaluation.of({"sources": sources, **given})]
    if sources or given.keys() & {"trajectory", "run"}:
        raise BbpError("A study names its own sources, trajectories and runs. Give those or --study, not both.")
    return read_study(study, **given)
