"""Finding the model's state dict among all that a training script saved, and its names among the wrappers'."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor, plain_name
from bbp.inputs.checkpoints.formats import safetensors, torch_save

Value = TypeVar("Value")

HEADS = ("lm_head.weight", "embed_out.weight", "output_projection.weight")
USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights", "app", "state")
_DEEPEST = 4


def read_state_dict(path: Path) -> dict[str, StoredTensor]:
    """Of a safetensors file or one from torch.save."""
    if path.suffix == ".safetensors":
        return {plain_name(name): x for name, x in safetensors.read_header(path)[0].items()}
    saved = torch_save.load(path)
    if isinstance(saved, torch_save.Foreign) and not saved:
        raise _pickled_code(path, saved)
    found = find_state_dict(saved, StoredTensor, path)
    for value in found.values():
        if isinstance(value, torch_save.Foreign):
            raise _pickled_code(path, value)
    return tensors_of(found, StoredTensor)


def _pickled_code(path: Path, found: torch_save.Foreign) -> CheckpointError:
    if found.origin.startswith("torch._"):
        return CheckpointError(
            f"{path} holds sharded or quantized tensors ({found.origin}). Save the whole model's unquantized"
            " state dict, or use torch.distributed.checkpoint."
        )
    return CheckpointError(
        f"{path} holds a {found.origin} in place of tensors, and bbp runs no pickled code."
        " Save the model's state_dict() under a key of its own."
    )


def tensors_of(state_dict: Mapping[Any, Any], kind: type[Value]) -> dict[str, Value]:
    return {plain_name(str(name)): x for name, x in state_dict.items() if isinstance(x, kind)}


def find_state_dict(saved: Any, kind: type, where: Path) -> Mapping[Any, Any]:
    """`kind` is the class of the tensors. A usual key wins over others, such as that of a moving average."""
    found = dict(_state_dicts(saved, kind, ()))
    usual = [keys for keys in found if set(keys) <= set(USUAL_KEYS)]
    candidates = usual or list(found)
    if len(candidates) == 1:
        return found[candidates[0]]
    if candidates:
        listed = " and ".join(".".join(keys) for keys in candidates)
        raise CheckpointError(f"{where} holds several state dicts: {listed}. Save the one to measure under 'model'.")
    for value in saved.values() if isinstance(saved, dict) else ():
        if isinstance(value, torch_save.Foreign):
            raise _pickled_code(where, value)
    raise CheckpointError(f"{where} holds no model's state dict. Is it an optimizer's, or another kind of file?")


def _state_dicts(saved: Any, kind: type, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    if not isinstance(saved, dict) or len(keys) > _DEEPEST:
        return
    if any(isinstance(x, kind) and "." in str(name) for name, x in saved.items()):
        yield keys, saved
        return
    for key, value in saved.items():
        if not str(key).lower().startswith("optim"):
            yield from _state_dicts(value, kind, (*keys, str(key)))


def unwrapped(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Without the prefix of a module that held the model, such as a LightningModule's `model.`.

    Tensors whose names have no dot, such as a random generator's state, are not the model's.
    """
    tensors = {name: x for name, x in tensors.items() if "." in name}
    columns = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    common = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns)]
    if not any(name.endswith(HEADS) for name in tensors):
        # With a tied head left out, the last words are the model's own: `transformer`, or `model.decoder`.
        common = common[:-2] if common[-1:] == ["decoder"] else common[:-1]
    return {name.split(".", len(common))[-1]: x for name, x in tensors.items()}
