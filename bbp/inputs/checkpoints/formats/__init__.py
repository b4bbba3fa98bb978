"""The formats in which checkpoints are saved.

Each has a function that takes a `Folder` and lists the `FileGroup`s that hold the model's weights, or none if the
folder is not in that format. It goes by the files' names, so that nothing unwanted is downloaded.
"""

from bbp.core.errors import CheckpointError
from bbp.inputs.checkpoints.formats import distributed, weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete


def find_weights(folder: Folder) -> list[FileGroup]:
    """List the files that hold a whole model's weights, in the first format that the folder has."""
    if groups := weight_files.find_pretrained(folder) or distributed.find(folder) or weight_files.find_single(folder):
        return groups
    if "zero_to_fp32.py" in folder.names:
        raise CheckpointError(
            f"{folder.address} has no weights but DeepSpeed's ZeRO partitions. Gather them with the zero_to_fp32.py"
            " that lies there, and put the result in that folder."
        )
    raise Incomplete(
        f"{folder.address} has no weights: no model.safetensors or pytorch_model.bin, no distributed checkpoint,"
        " and no .pt, .ckpt or .safetensors file. Is it still being written?"
    )
