"""One reader for each checkpoint format.

A reader is a function of a `Folder`. It returns the `Part`s that hold the model's weights, or None if the folder
is not in its format. It chooses by the files' names, so that nothing unwanted is downloaded.
"""

from bbp.core.errors import CheckpointError
from bbp.inputs.checkpoints.formats import distributed, pretrained, single_file
from bbp.inputs.checkpoints.formats.parts import Folder, Incomplete, Part

READERS = (pretrained.find, distributed.find, single_file.find)  # in order of preference


def find_parts(folder: Folder) -> list[Part] | None:
    for reader in READERS:
        if parts := reader(folder):
            return parts
    return None


def require_parts(folder: Folder) -> list[Part]:
    if parts := find_parts(folder):
        return parts
    if "zero_to_fp32.py" in folder.names:
        raise CheckpointError(
            f"{folder.address} has no weights but DeepSpeed's ZeRO partitions. Gather them with the zero_to_fp32.py"
            " that lies there, and put the result in that folder."
        )
    raise Incomplete(
        f"{folder.address} has no weights: no model.safetensors or pytorch_model.bin, no distributed checkpoint,"
        " and no .pt, .ckpt or .safetensors file. Is it still being written?"
    )
