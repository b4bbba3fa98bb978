"""The names by which users refer to stored runs and checkpoints: TRAJECTORY/RUN@CHECKPOINT, or a part of that."""

from pathlib import Path

from bbp.analyses.phrases import listed
from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.steps import step_in_name
from bbp.store import catalog
from bbp.store.database import Database


def run_name(db: Database, trajectory: catalog.Trajectory, run: str) -> str:
    """Name a run as users do. A trajectory's only run goes by the trajectory's name."""
    has_several = len({checkpoint.run for checkpoint in catalog.checkpoints(db, trajectory)}) > 1
    return f"{trajectory.name}/{run}" if has_several else trajectory.name


def resolve(db: Database, text: str, only: str | None) -> tuple[catalog.Trajectory, list[catalog.Checkpoint]]:
    """Find the checkpoints that the text can mean, all of one run. Names may hold / and @, so none is parsed."""
    stored = [(x, saved) for x in catalog.require_trajectories(db, only) for saved in catalog.checkpoints(db, x)]
    folder = str(Path(text).absolute())

    def spellings(trajectory: catalog.Trajectory, checkpoint: catalog.Checkpoint) -> list[set[str]]:
        """List the ways to name a checkpoint, from the most binding to the least."""
        runs = {trajectory.name, f"{trajectory.name}/{checkpoint.run}"}
        ends = (checkpoint.name, str(checkpoint.step))
        return [
            runs | {f"{run}@{end}" for run in runs for end in ends},
            {checkpoint.run, *(f"{checkpoint.run}@{end}" for end in ends)},
            {checkpoint.name, text if checkpoint.source in (text, folder) else checkpoint.name},
            {str(checkpoint.step)} if checkpoint.source is None or step_in_name(checkpoint.name) is not None else set(),
        ]

    meanings: list[tuple[tuple[catalog.Trajectory, str], list[catalog.Checkpoint]]] = []
    for level in zip(*(spellings(*place) for place in stored), strict=True):
        if matches := [place for place, names in zip(stored, level, strict=True) if text in names]:
            meanings += grouped(((x, saved.run), saved) for x, saved in matches).items()
    models = {found[-1].weights_sha256 or found[-1].id for _, found in meanings}
    if len(models) > 1:
        choices = listed((f"{run_name(db, *run)}@{found[-1].name}" for run, found in meanings), 6)
        raise BbpError(f"{text} could be several runs or checkpoints. Name one of {choices}.")
    if meanings:
        (trajectory, _), checkpoints = meanings[0]
        return trajectory, checkpoints
    runs = dict.fromkeys((trajectory, checkpoint.run) for trajectory, checkpoint in stored)
    raise BbpError(
        f"No run or checkpoint {text!r} is stored. Name a run ({listed((run_name(db, *run) for run in runs), 6)}),"
        " with @CHECKPOINT for other than its last. bbp status lists the checkpoints."
    )
