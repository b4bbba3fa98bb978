"""Correcting the stored order of a run: the work behind `bbp reorder`."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.steps import (
    ROLES,
    ParsedName,
    Place,
    contradicted_pair,
    doubtful_pair,
    parse_name,
    places_in_sequence,
    with_final_last,
)
from bbp.store import catalog
from bbp.store.catalog import Checkpoint
from bbp.store.database import Database, job_lock, open_database, transaction


def reorder(path: Path, name: str | None, run: str | None, patterns: Sequence[str]) -> list[tuple[str, Checkpoint]]:
    """Reorder one run, or all of the trajectory's. Without patterns, the checkpoints' names decide.

    Return those runs' checkpoints in their new order, each beside the trajectory's name.
    """
    with open_database(path) as db, job_lock(path), transaction(db):
        trajectory = catalog.require_one_trajectory(db, name)
        for each, stored in grouped((x.run, x) for x in catalog.require_checkpoints(db, trajectory, run)).items():
            catalog.move_checkpoints(db, trajectory, each, _new_places(stored, patterns))
        return [(trajectory.name, checkpoint) for checkpoint in catalog.checkpoints(db, trajectory, run)]


def _new_places(stored: Sequence[Checkpoint], patterns: Sequence[str]) -> dict[str, Place]:
    sequence = _as_listed(stored, patterns) if patterns else _by_names(stored)
    orders = places_in_sequence([_parsed(checkpoint) for checkpoint in sequence])
    ends = {("base", sequence[0]), ("final", sequence[-1])}
    return {
        x.name: Place(*order, x.placement if (x.placement, x) in ends else "corrected")
        for x, order in zip(sequence, orders, strict=True)
    }


def _parsed(checkpoint: Checkpoint) -> ParsedName:
    if checkpoint.source is None:  # imported or recorded in training, with a step that its name need not show
        return ParsedName(checkpoint.stage, checkpoint.step)
    return ParsedName() if checkpoint.placement in ROLES else parse_name(checkpoint.name)


def _by_names(stored: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Sort checkpoints by their names. Those without a step stay where they are, if that is at either end."""
    numbered = [checkpoint for checkpoint in stored if _parsed(checkpoint).step is not None]
    cure = "List the checkpoints in training order, by name or by pattern, as in bbp reorder 'step*' 'longctx-*'."
    if pair := doubtful_pair(checkpoint.name for checkpoint in numbered if checkpoint.source):
        raise BbpError(f"The names do not say whether {pair[0]} or {pair[1]} comes first in training. {cure}")
    if not numbered and len(stored) > 1:
        raise BbpError(f"{stored[0].name} and {stored[1].name} have no steps in their names. {cure}")
    start = stored.index(numbered[0]) if numbered else 0
    end = start + len(numbered)
    if between := [checkpoint.name for checkpoint in stored[start:end] if checkpoint not in numbered]:
        raise BbpError(f"{between[0]} has no step in its name. {cure}")
    ordered = [*stored[:start], *sorted(numbered, key=lambda checkpoint: _parsed(checkpoint).order), *stored[end:]]
    if pair := contradicted_pair(_addresses(x for x in ordered if x.source and x.placement not in ROLES)):
        raise BbpError(f"{pair[0]} would stay before {pair[1]}, although their names say otherwise. {cure}")
    return ordered


def _addresses(checkpoints: Iterable[Checkpoint]) -> dict[str, str]:
    return {checkpoint.name: checkpoint.source or "" for checkpoint in checkpoints}


def _as_listed(stored: Sequence[Checkpoint], patterns: Sequence[str]) -> list[Checkpoint]:
    run = stored[0].run
    sequence = list[Checkpoint]()
    for pattern in patterns:
        name = Path(pattern).name  # a shell completes the names of folders
        matches = [x for x in stored if x.name in (pattern, name)] or [x for x in stored if fnmatchcase(x.name, name)]
        if not (matches := [checkpoint for checkpoint in matches if checkpoint not in sequence]):
            raise BbpError(f"Run {run} has no further checkpoint like {pattern!r}. bbp status lists the names.")
        sequence += _by_names(matches)
    if left_out := [checkpoint.name for checkpoint in stored if checkpoint not in sequence]:
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        raise BbpError(f"The list leaves out {left_out[0]}{more} of run {run}. List all of the run's checkpoints.")
    return sequence


def keep_final_last(db: Database, trajectory: catalog.Trajectory) -> None:
    for run, checkpoints in groupby(catalog.checkpoints(db, trajectory), lambda checkpoint: checkpoint.run):
        catalog.move_checkpoints(db, trajectory, run, with_final_last({x.name: x.place for x in checkpoints}))


def order_faults(db: Database, trajectory: catalog.Trajectory) -> dict[str, str]:
    """Say for each run whose stored order is doubtful or wrong what is the matter, and how to cure it.

    The stored order is not taken on trust, since merging can bring together names that no one has sorted.
    """
    faults = {}
    for run, stored in groupby(catalog.checkpoints(db, trajectory), lambda checkpoint: checkpoint.run):
        measured = [x for x in stored if x.is_measured and x.source]
        names = [x.name for x in measured if x.placement == "name"]
        if pair := doubtful_pair(names):
            first, second = sorted(pair, key=names.index)
            faults[run] = (
                f"run {run} has {first} before {second}, but their names do not say which came first in training."
                " Confirm or correct the order with bbp reorder NAME..., which measures nothing again"
            )
        elif pair := contradicted_pair(_addresses(x for x in measured if x.placement in ("name", "given"))):
            faults[run] = (
                f"run {run} is in the WRONG ORDER: it has {pair[0]} before {pair[1]}."
                " Correct it with bbp reorder, which measures nothing again"
            )
    return faults
