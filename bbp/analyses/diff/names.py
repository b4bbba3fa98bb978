"""The names by which users refer to stored runs and checkpoints: TRAJECTORY/RUN@CHECKPOINT, or a part of that."""

from collections.abc import Sequence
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


def resolve(db: Database, text: str, only: Sequence[str]) -> tuple[catalog.Trajectory, dict[str, list[str]]]:
    """Find the checkpoints that the text can mean, by run, all of one trajectory. It is one of `only`, if any is given.

    Names may hold / and @, so none is parsed.
    """
    stored = [(x, saved) for x in catalog.chosen_trajectories(db, only) for saved in catalog.checkpoints(db, x)]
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

    meanings = []
    for level in zip(*(spellings(*place) for place in stored), strict=True):
        matches = grouped(place for place, names in zip(stored, level, strict=True) if text in names)
        meanings += [(trajectory, grouped((x.run, x) for x in found)) for trajectory, found in matches.items()]
    if len({frozenset(x[-1].weights_sha256 or x[-1].id for x in by_run.values()) for _, by_run in meanings}) > 1:
        choices = (
            f"{run_name(db, x, run)}@{found[-1].name}" for x, by_run in meanings for run, found in by_run.items()
        )
        raise BbpError(f"{text} could be several runs or checkpoints. Name one of {listed(choices, 6)}.")
    for trajectory, by_run in meanings[:1]:
        return trajectory, {run: [x.name for x in found] for run, found in by_run.items()}
    names = [
        *(x.name for x, _ in stored),
        *(run_name(db, x, run) for x, run in dict.fromkeys((x, y.run) for x, y in stored)),
    ]
    raise BbpError(
        f"No run or checkpoint {text!r} is stored. Name a trajectory or a run ({listed(names, 8)}),"
        " with @CHECKPOINT for other than its last. bbp status lists the checkpoints."
    )
