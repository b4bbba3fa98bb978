"""Finding the blocks of any model, whatever it is wrapped in."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from bbp.core.errors import BbpError, CheckpointError

# Where torch.compile, activation checkpointing and the older FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_CONTEXT_NAMES = ("block_size", "max_seq_len", "sequence_len", "context_length", "n_positions", "n_ctx")
_WITHOUT_BOS = ("gpt2", "gpt_neo", "gptj", "gpt_bigcode", "qwen", "olmo", "bloom")
_CURE = "Pass them in the order that they run, as in blocks=model.layers."


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, DATA_PARALLEL):
        return unwrapped(module.module)
    for name in _WRAPPED:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def transformers_model(module: nn.Module) -> Any:
    """Find the transformers language model that this is, or that PEFT has wrapped. Other models give None."""
    inner: Any = unwrapped(module)
    if type(inner).__module__.startswith("peft.") and hasattr(inner, "get_base_model"):
        inner = unwrapped(inner.get_base_model())
    # By name, so that a model of another kind does not cost the import of transformers.
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(inner).__mro__):
        return None
    # A subclass of the user's own may have none of the usual interface, and is then like any other module.
    with suppress(NotImplementedError, AttributeError):
        names = list(inspect.signature(type(inner).forward).parameters)
        if hasattr(inner.get_input_embeddings(), "weight") and ("input_ids" in names or names[1:2] == ["args"]):
            return inner
    return None


def limits_of(model: Any) -> tuple[int, int | None]:
    """Give the rows of a transformers model's embedding, and the most positions that it takes, if it says."""
    embedding = model.get_input_embeddings()
    config = model.config.get_text_config()
    contexts = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    rows = getattr(embedding, "num_embeddings", 0) or embedding.weight.shape[0]  # a sharded weight may be empty
    return rows, next((context for context in contexts if context and context > 0), None)


def possible_bos(model: Any) -> int | None:
    """Give the BOS token of a transformers model, unless its family is known to put none before a text.

    Families cannot tell the opposite: SmolLM2 is a Llama that names a BOS token, and was trained without it.
    """
    config = model.config.get_text_config()
    return None if config.model_type.startswith(_WITHOUT_BOS) else getattr(config, "bos_token_id", None)


def image_blocks(model: Any) -> tuple[int, ...]:
    """List the blocks of a transformers model that attend to images and do not run on text, as some of Mllama's do."""
    return tuple(getattr(model.config.get_text_config(), "cross_attention_layers", None) or ())


def context_of(module: nn.Module) -> int | None:
    """Give the most positions that any model takes, if it or its config says so under one of the usual names."""
    if (known := transformers_model(module)) is not None:
        return limits_of(known)[1]
    inner = unwrapped(module)
    owners = [*(getattr(inner, name, None) for name in ("config", "cfg", "args", "model_args", "params")), inner]
    values = (getattr(owner, name, None) for owner in owners for name in _CONTEXT_NAMES)
    return next((value for value in values if isinstance(value, int) and value > 2), None)


def path_of_blocks(module: nn.Module, blocks: Sequence[nn.Module]) -> str | None:
    """Give the name of the module that lists these blocks, such as model.layers, if one does."""
    lists = (name for name, x in unwrapped(module).named_modules() if list(x.children()) == list(blocks))
    return next(lists, None)


def find_blocks(module: Any) -> nn.ModuleList:
    """Find a transformers decoder's list of blocks. A multimodal model may have a vision list of the same length."""
    count = getattr(module.config.get_text_config(), "num_hidden_layers", None)
    for root in (module.get_decoder(), module):
        for candidate in root.modules():
            if isinstance(candidate, nn.ModuleList) and len(candidate) == count:
                return candidate
    raise CheckpointError(f"bbp cannot find one list of blocks in a {module.config.model_type} model.")


def blocks_of(module: nn.Module, given: Iterable[nn.Module] | Mapping[str, nn.Module] | None = None) -> list[nn.Module]:
    """Find a model's blocks in the order that they run, or check those that the user has given."""
    if given is not None:
        return _checked(module, given)
    if (known := transformers_model(module)) is not None:
        with suppress(BbpError, AttributeError):  # the config of a user's own class may name things otherwise
            return _checked(module, find_blocks(known))
    candidates = {name: blocks for name, x in module.named_modules() if len(blocks := _as_blocks(x)) >= 2}
    inside = {part for blocks in candidates.values() for block in blocks for part in block.modules()}
    outermost = {name: blocks for name, blocks in candidates.items() if module.get_submodule(name) not in inside}
    if len(outermost) != 1:
        found = " and ".join(outermost) or "none"
        raise BbpError(f"bbp needs one list of blocks, and in this model it finds {found}. {_CURE}")
    [(name, blocks)] = outermost.items()
    kinds = Counter(type(unwrapped(block)) for block in blocks)
    if isinstance(module.get_submodule(name), nn.Sequential) and kinds[type(unwrapped(blocks[-1]))] == 1:
        raise BbpError(f"bbp cannot tell whether the last module of {name or 'the model'} is a block. {_CURE}")
    return _checked(module, blocks)


def _as_blocks(container: nn.Module) -> list[nn.Module]:
    """List a container's entries without the embedding, norm or head at either end, if the rest are all blocks."""
    if not isinstance(container, _CONTAINERS):
        return []
    entries = [entry for entry in container._modules.values() if entry is not None]
    are_blocks = [_may_be_block(unwrapped(entry)) for entry in entries]
    if True not in are_blocks:
        return []
    first = are_blocks.index(True)
    last = len(entries) - are_blocks[::-1].index(True)
    if _holds(entries[first], nn.Embedding) and not _holds(entries[last - 1], nn.Embedding):
        first += 1
    return entries[first:last] if all(are_blocks[first:last]) else []


def _may_be_block(module: nn.Module) -> bool:
    """Say whether a module holds a matrix, and is more than one of torch's single layers."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.ModuleList | nn.ModuleDict) or hasattr(module, "base_layer"):
        return False
    # A linear layer counts by its class too, because sharded weights may be flat or empty.
    return any(weight.ndim > 1 for weight in module.parameters()) or _holds(module, nn.Linear)


def _holds(module: nn.Module, kind: type) -> bool:
    return any(isinstance(part, kind) for part in module.modules())


def _checked(module: nn.Module, given: Any) -> list[nn.Module]:
    entries = given.values() if isinstance(given, Mapping | nn.ModuleDict) else given
    blocks = list(entries) if isinstance(entries, Iterable) else []
    parts = set(module.modules())
    if not blocks or not all(isinstance(block, nn.Module) and block in parts for block in blocks):
        raise BbpError(f"blocks must be a list of the model's own modules. {_CURE}")
    if len(set(blocks)) < len(blocks):
        raise BbpError("One module serves as several blocks, so bbp cannot bypass those one at a time.")
    return blocks
