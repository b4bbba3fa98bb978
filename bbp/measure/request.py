"""What `bbp eval` and `evaluate` share: from their options to a dry run, a watch or an evaluation."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation, Resources
from bbp.inputs.ambiguity import require_one_meaning
from bbp.inputs.launchers import Shard, parse_shard
from bbp.inputs.study import read_study, with_changes
from bbp.measure import watching
from bbp.measure.dry_run import Forecast, forecast
from bbp.measure.evaluate import Evaluated, run_evaluations

log = logging.getLogger(__name__)


def evaluations_of(sources: tuple[str, ...], study: str | None, given: Mapping[str, Any]) -> list[Evaluation]:
    """Make the evaluations of some sources or of a study. `given` holds only the settings that the user named."""
    require_one_meaning(given.get("texts", ()), given.get("tasks", ()))
    if study is None:
        if not sources:
            raise BbpError("Give a SOURCE, as in bbp eval EleutherAI/pythia-70m, or a --study.")
        return [Evaluation(sources, **given, explicit=frozenset(given))]
    if sources or given.keys() & {"trajectory", "run"}:
        raise BbpError("A study names its own sources, trajectories and runs. Give those or --study, not both.")
    return with_changes(read_study(study), given)


def carry_out(
    path: Path,
    evaluations: Sequence[Evaluation],
    resources: Resources,
    *,
    shard: str | None,
    is_db_named: bool,
    watch: bool,
    idle: float | None,
    on_forecast: Callable[[list[Forecast]], object] | None,
    on_outcome: Callable[[Path, Evaluated], object] = lambda *_: None,
) -> None:
    """Measure, watch a folder, or with `on_forecast` make a dry run.

    `on_outcome` sees what was measured before any failure is raised.
    """
    if idle is not None and not watch:
        raise BbpError("--idle says when --watch stops. Give both, or neither.")
    if watch and (shard or on_forecast or len(evaluations) > 1):
        raise BbpError("--watch follows one folder in one process. Leave out --study, --shard and --dry-run.")
    share = Shard() if shard is None else parse_shard(shard)
    if shard == "auto" or (shard and not is_db_named):
        path = share.database(path)
        log.info(f"Shard {share.index} of {share.count} writes to {path}.")
    with ExitStack() as stack:
        if share.gpu is not None:  # a launcher started this process
            from bbp.engine.hardware.devices import device_for_rank
            from bbp.engine.hardware.distributed import failing_last

            stack.enter_context(failing_last())
            if resources.device in ("auto", "cuda"):
                resources = replace(resources, device=device_for_rank(resources.device, share.gpu))
        if on_forecast:
            on_forecast(list(forecast(path, evaluations, resources, share)))
            return
        if watch:
            outcome = watching.watch(path, evaluations[0], resources, idle)
        else:
            outcome = run_evaluations(path, evaluations, resources, share)
        if outcome.profiles:
            on_outcome(path, outcome)
        outcome.require_success()
