"""Whether a checkpoint on disk has been wholly written."""

import os
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.inputs.checkpoints.contents import parts_on_disk, tensors_in
from bbp.inputs.checkpoints.formats.parts import Incomplete, read_json
from bbp.inputs.checkpoints.snapshots import CONFIG

_TOKENIZER_JSON = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


def is_complete(address: str) -> bool:
    """All its files are there and whole. Only headers are read.

    One that is whole but of no use counts as complete, so that measuring it can say what is wrong.
    """
    folder = Path(address)
    try:
        if not folder.exists():
            return False
        if (folder / CONFIG).exists():
            read_json(folder / CONFIG)
        tensors_in(parts_on_disk(folder))
        return all(_ends_whole(folder / name) for name in _TOKENIZER_JSON if (folder / name).exists())
    except (Incomplete, OSError):
        return False
    except CheckpointError:
        return True


def _ends_whole(path: Path) -> bool:
    """A tokenizer can be too large to parse again and again."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
        return file.read().rstrip().endswith(b"}")
