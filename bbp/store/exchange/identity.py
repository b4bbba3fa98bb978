"""What makes two databases' trajectories, texts and checkpoints the same. An import's unknowns match anything."""

from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]


def _differences(ours: Record, theirs: Record, columns: Sequence[str]) -> list[str]:
    def shown(value: Any, column: str) -> str:
        return str(value)[:12] if column.endswith("sha256") else str(value)

    return [
        f"{x} ({shown(ours[x], x)} here, {shown(theirs[x], x)} there)"
        for x in columns
        if ours[x] is not None and theirs[x] is not None and ours[x] != theirs[x]
    ]


def trajectory_difference(ours: Record, theirs: Record) -> str:
    return " and ".join(_differences(ours, theirs, ["blocks", "dtype"]))


def context_difference(ours: Record, theirs: Record) -> str:
    """The token ids decide; the rest only tells why they differ."""
    if not _differences(ours, theirs, ["context_sha256"]):
        return ""
    ours, theirs = ({**x, "bos": "none" if x["bos"] is None else x["bos"]} for x in (ours, theirs))
    causes = _differences(ours, theirs, ["text_sha256", "length", "windows", "text_seeds", "bos", "tokenizer_sha256"])
    return "token ids, through " + " and ".join(causes or _differences(ours, theirs, ["context_sha256"]))


def checkpoint_difference(ours: Record, theirs: Record) -> str:
    return " and ".join(_differences(ours, theirs, ["weights_sha256", "config_sha256"]))
