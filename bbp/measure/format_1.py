"""Going on with a run that an earlier release stored, above all bbp 0.1 in format 1 of the database.

The migration gives such a database the current tables, but cannot add what bbp 0.1 never recorded. It also
misread some names, which the general checks of a stored order catch, in `store.reorder` and `inputs.checkpoints.order`.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.steps import Place
from bbp.core.weights import Fingerprint
from bbp.inputs.checkpoints.checksums import add_checksums
from bbp.inputs.checkpoints.order import Source
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.store.catalog import Checkpoint, Context


def comparable_fingerprint(fingerprint: Fingerprint, checkpoint: Checkpoint) -> Fingerprint:
    """Keep the checksum of format 1, which counted the output head otherwise, where that is the one stored."""
    old_checksum = add_checksums(fingerprint.files.values())
    return replace(fingerprint, weights=old_checksum) if checkpoint.weights_sha256 == old_checksum else fingerprint


def require_same_reading(snapshot: Snapshot, fingerprint: Fingerprint, checkpoint: Checkpoint) -> None:
    """Refuse merged weights that were measured with their adapter on top, as earlier releases always did."""
    is_changed = checkpoint.is_measured and checkpoint.weights_sha256 != fingerprint.weights
    was_decided = json.loads(checkpoint.companions or "{}").get("found_beside")
    if is_changed and not was_decided and snapshot.companions.found_beside == "merged":
        raise BbpError(
            f"An earlier bbp applied the adapter in {snapshot.address} to weights that already include it, so the"
            f" rows of {checkpoint.name} are wrong. Remove them with bbp forget --run {checkpoint.run} --checkpoint"
            f" {checkpoint.name}, and run this again."
        )


def was_named_after_itself(address: str, stored: Iterable[Checkpoint]) -> bool:
    """Say whether a model below its step's folder was measured under its own name, which it then keeps."""
    return any(x.is_measured and x.source == address and x.name == Path(address).stem for x in stored)


def place_with_role(place: Place, source: Source | None) -> Place:
    """Give a stored checkpoint the role that its name has, such as final. Format 1 knew no roles."""
    return place._replace(placement=source.role) if source and source.role and place.placement == "name" else place


def lacks_text_settings(context: Context | None) -> bool:
    """Say whether the windows were stored without the settings, such as --text-field, that their text was read with."""
    return context is not None and context.origin.text_options is None


def why_windows_differ(text_source: str, *, has_table: bool) -> str:
    """Go on from "The domain was measured", for a file that now gives other windows. It ends before a last cure."""
    if has_table:
        return (
            f"by an earlier bbp, which read CSV and TSV in {text_source} as plain text, with the header, the other"
            " columns and the quotes. Now only the text column is read, so the windows differ."
            " Leave out --text to go on with the stored windows"
        )
    return (
        f"with another text: either {text_source} has changed, or it was read with a --text-field or --max-text,"
        " which an earlier bbp did not store. Repeat those, leave out --text to go on with the stored windows"
    )
