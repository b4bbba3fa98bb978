"""Telling a checkpoint's own weights from stale files beside them.

A branch on the hub begins as a copy of main, so it keeps any of main's files that its upload did not replace. Many
of Pythia-2.8B's steps hold the final model in that way.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import CheckpointError
from bbp.core.steps import are_of_one_series, parse_name, step_in_name
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.formats import weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, tensors_in
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict
from bbp.inputs.checkpoints.snapshots import Snapshot

COMPARED_TENSORS = 4
ROUNDING = 2**-7  # of bfloat16, relative to a number


def with_own_weights(snapshot: Snapshot, into: Path | None = None, *, may_download: bool = True) -> Snapshot:
    """Narrow a revision on the hub down to the weight files that are its own, and not copies of main's.

    Where the hub gives no checksums, files of equal size are downloaded `into` a folder to compare them.
    """
    listing = snapshot.listing
    revision = snapshot.address.partition("@")[2]
    if not listing or revision == "main" or snapshot.base:
        return snapshot
    sets = [x for x in weight_files.weight_sets(snapshot.files) if set(x) <= set(listing.files)]
    if not sets or not (main := _main(listing.repository)) or main.commit == listing.commit:
        return snapshot

    def is_copy(name: str) -> bool:
        if name not in main.files:
            return False
        ours = hub.checksum(listing, name)
        theirs = hub.checksum(main, name)
        matters = not (ours and theirs) and may_download and (sets[1:] or _has_later_step(listing.repository, revision))
        if matters and _may_be_equal(listing, main, name):
            ours = ours or hub.downloaded_checksum(listing, name, into)
            theirs = theirs or hub.downloaded_checksum(main, name, into and into / "main")
        return ours is not None and ours == theirs

    for names in sets:
        if not any(map(is_copy, names)):
            # Beside a later set of the same format that is its own too, neither can be trusted.
            rivals = [x for x in sets[sets.index(names) + 1 :] if Path(x[0]).suffix == Path(names[0]).suffix]
            is_certain = all(any(map(is_copy, x)) for x in rivals)
            return replace(snapshot, files=replace(snapshot.files, own_weights=names)) if is_certain else snapshot
    copies = list(filter(is_copy, sets[0]))
    if step_in_name(revision) is not None and (copies != sets[0] or _has_later_step(listing.repository, revision)):
        raise CheckpointError(
            f"{copies[0]} in {snapshot.address} is the file of the main branch, so it does not hold that step's own"
            " weights. Leave the step out with --exclude. If the file is right, download the revision and give its"
            " folder."
        )
    return replace(snapshot, files=replace(snapshot.files, own_weights=sets[0]))


def _main(repository: str) -> hub.Listing | None:
    with suppress(hub.Unavailable):
        return hub.list_revision(f"{repository}@main", None)
    return None


def _may_be_equal(listing: hub.Listing, main: hub.Listing, name: str) -> bool:
    """Say whether two files have the same size. Offline, neither is known, and neither could be fetched."""
    size = hub.file_size(main, name)
    return size is not None and size == hub.file_size(listing, name)


def _has_later_step(repository: str, revision: str) -> bool:
    with suppress(hub.Unavailable):  # not every mirror lists branches
        series = (x for x in hub.revisions(repository) if are_of_one_series(x, revision))
        return any(parse_name(x).order > parse_name(revision).order for x in series)
    return False


def require_one_model(snapshot: Snapshot) -> None:
    """Refuse a folder whose safetensors and .bin files hold different weights, as a download of such a branch does.

    A few small matrices are enough to tell.
    """
    if snapshot.listing or snapshot.single or not (sets := weight_files.weight_sets(snapshot.files))[1:]:
        return
    try:
        others = tensors_in(FileGroup(snapshot.files, (name,), read_state_dict) for name in sets[1])
    except (CheckpointError, OSError):  # such as a Git LFS pointer, which cannot be the model
        return
    tensors = snapshot.tensors
    shared = [name for name, x in tensors.items() if len(x.shape) == 2 and name in others]
    smallest = sorted(shared, key=lambda name: tensors[name].size)[:COMPARED_TENSORS]
    if snapshot.weight_names() == sets[0] and not all(
        _are_close(tensors[x].as_float32(), others[x].as_float32()) for x in smallest
    ):
        raise CheckpointError(
            f"{sets[0][0]} and {sets[1][0]} in {snapshot.address} hold different weights, so one is stale. Remove it."
        )


def _are_close(one: NDArray[np.float32], other: NDArray[np.float32]) -> bool:
    return one.shape == other.shape and np.allclose(one, other, rtol=ROUNDING, atol=1e-6, equal_nan=True)
