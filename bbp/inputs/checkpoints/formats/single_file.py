"""A state dict in one file of any name, as training scripts and Lightning save it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor, plain_name
from bbp.inputs.checkpoints.formats import safetensors
from bbp.inputs.checkpoints.formats.parts import Folder, Incomplete, Part
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict, unwrapped

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_NOT_A_MODEL = re.compile(
    r"^(?:\.|tmp-|adapter_model)|optim(?:izer)?(?![a-z])|scheduler|scaler|rng_state|random_states|-of-[0-9]+\."
)
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.(?:safetensors|bin)$")


def weight_files(names: Iterable[str]) -> list[str]:
    """Those that could each hold a whole model. Most .bin files hold tokens or settings."""
    files = (name for name in names if name.endswith(SUFFIXES) or re.search(r"model.*\.bin$", name))
    return [name for name in files if not _NOT_A_MODEL.search(name)]


def find(folder: Folder) -> list[Part] | None:
    if any(_SHARD.search(name) for name in folder.names):
        raise Incomplete(f"{folder.address} has shards but not their index. Is it still being written?")
    files = weight_files(folder.names)
    named = [name for name in files if Path(name).stem == "model"] or files
    if len(named) > 1:
        raise CheckpointError(
            f"{folder.address} has several weight files, such as {named[0]} and {named[1]}."
            " Name the files to measure, in training order."
        )
    return [part(name) for name in named] or None


def part(name: str) -> Part:
    return Part((name,), _describe, "unwrapped")


def _describe(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    if paths[0].suffix != ".safetensors":
        return unwrapped(read_state_dict(paths[0]))
    tensors, metadata = safetensors.read_header(paths[0])
    # safetensors' save_model keeps one of the tied tensors, and notes the names of the others.
    tensors |= {name: tensors[kept] for name, kept in metadata.items() if kept in tensors}
    return unwrapped({plain_name(name): x for name, x in tensors.items()})
