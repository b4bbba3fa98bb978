"""From a checkpoint's files to a transformers model, refusing whatever would load wrongly."""

import logging
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from bbp.core.errors import BbpError, CheckpointError, first_line, log_once
from bbp.core.shapes import DTYPE_BYTES, Shape
from bbp.core.weights import HEADS, Adapter, StoredTensor, Weights, bare_name
from bbp.engine.hardware import heap
from bbp.engine.hardware.devices import is_out_of_memory
from bbp.engine.loading.adapters import apply_adapter, can_merge, embedding_rows, with_names_of
from bbp.engine.loading.peft_merge import merge_with_peft, require_peft
from bbp.engine.loading.weights import Deferred, deferred_weights, read_tensor, torch_dtype, value_of, value_on
from bbp.engine.model.blocks import find_blocks, image_blocks, limits_of, possible_bos

# What may be saved beside a language model, and plays no part in its predictions of text.
_BESIDE = re.compile(r"vis(ion|ual)|image|audio|modal|mm_|projector|mtp|head|score|value|reward|classifier|loss|metric")

FURTHER_BLOCKS = "num_nextn_predict_layers"  # a head for further tokens may be stored as so many more blocks
# These say how the weights once were stored. The tensors show how they are now.
_STORAGE_SETTINGS = ("quantization_config", "compression_config", "distributed_config", "transformers_weights")
_MISFIT = (
    "Give the config that it was trained with. To measure a model whose tensors have names or parts of your own, build"
    " it with your own code and pass it to bbp.profile."
)


def is_constant(name: str) -> bool:
    """Say whether a tensor is one of the masks and tables that old releases of transformers saved with the weights."""
    masks = (".masked_bias", ".attn.bias", ".attention.bias", ".causal_mask")
    return name.endswith((*masks, ".inv_freq", ".position_ids", ".cos_cached", ".sin_cached", "._extra_state"))


def outline_model(folder: Path, *, trust_remote_code: bool = False, whole: bool = False) -> Any:
    """Build the model that a config file, or a folder's config.json, describes, with no memory behind its weights.

    A vision-language model may be built without its vision tower, unless it is to be `whole`.
    """
    try:
        with quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            _require_causal(config, folder)
            for part, name in product((config, config.get_text_config()), _STORAGE_SETTINGS):
                vars(part).pop(name, None)
            with torch.device("meta"):
                return _auto_class(config, whole=whole).from_config(config, trust_remote_code=trust_remote_code)
    except BbpError:
        raise
    except Exception as error:  # configurations raise every kind
        if "trust_remote_code" in str(error):
            raise CheckpointError(
                f"{folder} needs its own Python code. If you trust that, pass --trust-remote-code."
            ) from error
        cause = first_line(error).partition(". ")[0]  # transformers goes on to list every model that it knows
        raise CheckpointError(
            f"{folder} is not a causal language model that transformers {transformers.__version__} knows ({cause})."
            " Upgrade transformers, or build the model in Python and call bbp.profile."
        ) from error


def _auto_class(config: Any, *, whole: bool) -> Any:
    """Choose the class that loads a model: that of language models, or else of vision-language models.

    Where both fit, `whole` takes the second, unless the model was saved from the first.
    """
    is_text_only = not whole or any(name.endswith("ForCausalLM") for name in config.architectures or ())
    is_causal = is_text_only and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _require_causal(config: Any, folder: Path) -> None:
    bidirectional = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if bidirectional or config.is_encoder_decoder:
        raise CheckpointError(f"{folder} holds a {config.model_type} model. bbp measures causal decoders.")


def shape_of(module: Any, adapter: Adapter | None = None) -> Shape:
    """Give the sizes of a transformers model, as they are with the adapter applied."""
    config = module.config.get_text_config()
    per_block = [sum(weight.numel() for weight in block.parameters()) for block in find_blocks(module)]
    weights = sum(weight.numel() for weight in module.parameters())
    rows, context = limits_of(module)
    adapted_rows = adapter and embedding_rows(module, with_names_of(module, adapter, ()))
    names = (config.attribute_map.get(name, name) for name in ("num_attention_heads", "num_key_value_heads"))
    heads, shared_heads = map(vars(config).get, names)  # a config raises for an attribute that differs between blocks
    heads = heads if isinstance(heads, int) else 0
    return Shape(
        blocks=len(per_block),
        width=config.hidden_size,
        vocabulary=adapted_rows or min(rows, config.vocab_size),
        context=context,
        weights=weights,
        block_weights=max(per_block, default=0),
        outer_weights=weights - sum(per_block),
        heads=heads,
        grouped_queries=isinstance(shared_heads, int) and shared_heads < heads,
        eager_attention="eager" in (_load_options(module).get("attn_implementation"), config._attn_implementation),
        possible_bos=possible_bos(module),
        image_blocks=image_blocks(module),
    )


@contextmanager
def loaded(outline: Any, weights: Weights, dtype: str, device: torch.device, *, stream: bool) -> Iterator[Any]:
    """Load a model as `load_weights` does, and free its weights at the end.

    A traceback or a reference cycle could otherwise keep them beside the next model's.
    """
    module = load_weights(outline, weights, dtype, device, stream=stream)
    try:
        yield module
    finally:
        for part in module.modules():
            part._parameters.update(dict.fromkeys(part._parameters))
        heap.return_freed_memory()


def load_weights(outline: Any, weights: Weights, dtype: str, device: torch.device, *, stream: bool) -> Any:
    """Load the outlined model onto the device. With `stream`, its blocks' weights stay `Deferred`."""
    deferred: Mapping[str, Tensor] = deferred_weights(weights)
    where = weights.where
    adapter = weights.adapter and with_names_of(outline, weights.adapter, weights.tensors)
    _require_unquantized(outline, weights)
    merge = apply_adapter
    if adapter and not can_merge(outline, adapter):
        merge = merge_with_peft
        require_peft(adapter, stream=stream)
        deferred = {key: value_of(x) for key, x in deferred.items()}  # peft changes them in place
    if (
        stream
        and device.type == "cpu"
        and any(piece.content is not None for x in weights.tensors.values() for piece in x.pieces)
    ):
        raise CheckpointError(
            f"{where} is in torch's format from before release 1.6, which can only be read whole, and so cannot"
            " be streamed. Give it more memory, or load the file with torch and save it again."
        )
    try:
        module, report = _from_weights(outline, deferred, dtype)
    except Exception as error:  # some families compute on their weights as they load
        if stream:
            raise CheckpointError(f"{where} cannot be streamed ({first_line(error)}). Give it more memory.") from error
        try:
            module, report = _from_weights(outline, {key: value_of(x) for key, x in deferred.items()}, dtype)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CheckpointError(f"{where} does not load ({first_line(error)}). {_MISFIT}") from error
    _require_matching_tensors(module, report, weights)
    _require_tied_alike(module, weights)
    if adapter:
        merge(module, adapter)
        if weights.rounds_adapter:
            _round_weights(module, weights)
    _run_every_block(module)
    _place(module, device, streamed=set(find_blocks(module).modules()) if stream else set())
    return module


def _require_unquantized(outline: Any, weights: Weights) -> None:
    """Refuse weights that are packed into integers. Floats of one byte were refused when the files were read."""
    tables = {bare_name(name) for name, _ in outline.named_buffers()}
    for name, stored in weights.tensors.items():
        is_packed = len(stored.shape) > 1 and not torch_dtype(stored).is_floating_point
        if is_packed and re.search("weight|proj", name) and not is_constant(name) and bare_name(name) not in tables:
            raise CheckpointError(
                f"{weights.where} is quantized. Give the unquantized model; for an adapter, with --base."
            )


def _round_weights(module: nn.Module, weights: Weights) -> None:
    """Round a model's weights to the dtype of its files, apart from those of a shape that is stored in another."""
    dtype = stored_dtype(weights)
    others = {x.shape for name, x in weights.tensors.items() if torch_dtype(x) != dtype and not is_constant(name)}
    rounded: dict[Tensor, Any] = {}  # tied weights stay tied
    for table in (part._parameters for part in module.modules()):
        for name, weight in table.items():
            if weight is not None and weight.shape not in others:
                table[name] = rounded.setdefault(weight, weight.detach().to(dtype).to(weight.dtype))


def _run_every_block(module: Any) -> None:
    """Make the blocks that a model leaves out without an image hand their input on, so that all keep their numbers."""
    blocks = find_blocks(module)
    decoder = next(part for part in module.modules() if blocks in part._modules.values())
    for block in image_blocks(module):
        decoder.cross_attention_layers = []
        blocks[block].forward = lambda hidden_states, *_, **__: hidden_states


def _load_options(outline: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"use_kernels": False}  # they are code from the hub
    if getattr(outline.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # in some releases sdpa silently drops the cap
    return options


def _from_weights(outline: Any, weights: Mapping[str, Tensor], dtype: str) -> Any:
    with quiet_transformers():
        return type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict=dict(weights),
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused by name
            **_load_options(outline),
        )


def _require_matching_tensors(module: Any, report: Mapping[str, Any], weights: Weights) -> None:
    """Refuse missing, misshapen and unused tensors, with any of which this is not the model that was trained."""
    faults = {
        "missing": report["missing_keys"],
        "unexpected": list(_without_place(module, report["unexpected_keys"], weights)),
        "misshapen": [key for key, *_ in report["mismatched_keys"]],
    }
    if described := [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]:
        raise CheckpointError(
            f"The weights in {weights.where} do not match its config.json: {'; '.join(described)}. {_MISFIT}"
            " If an unexpected tensor plays no part, save the weights without it."
        )


def _without_place(module: Any, unused: Iterable[str], weights: Weights) -> Iterator[str]:
    """Pick the unused tensors that may have changed a prediction of text, and tell the user of other whole parts."""
    blocks = find_blocks(module)
    path = bare_name(next(name for name, part in module.named_modules() if part is blocks))
    further = getattr(module.config.get_text_config(), FURTHER_BLOCKS, None) or 0
    of_further_head = tuple(f"{path}.{len(blocks) + number}." for number in range(further))
    parts = {bare_name(name) for name, _ in module.named_modules()}
    for name in sorted(x for x in unused if not is_constant(x) and not bare_name(x).startswith(of_further_head)):
        top = bare_name(name).partition(".")[0]
        stored = weights.tensors.get(name)
        if top not in parts and _BESIDE.search(top):
            log_once(logging.INFO, f"Leaving out {top}, which predictions of text do not use.")
        elif not (stored and _is_untrained(name, stored)):
            yield name


def _is_untrained(name: str, stored: StoredTensor) -> bool:
    """Say whether a tensor is a counter or a mask, or a bias that adds nothing."""
    return not torch_dtype(stored).is_floating_point or (name.endswith(".bias") and not read_tensor(stored).any())


def _require_tied_alike(module: Any, weights: Weights) -> None:
    """Refuse a saved output head that the config has tied to another embedding. transformers 5 unties it itself."""
    head = module.get_output_embeddings()
    if head is None or head.weight is not module.get_input_embeddings().weight:
        return
    alike = {name: x for name, x in weights.tensors.items() if x.shape == tuple(head.weight.shape)}
    for name in alike.keys() & set(HEADS) if len(alike) > 1 else ():
        if not any(alike[name].equals(x) for other, x in alike.items() if other != name):
            raise CheckpointError(
                f"{name} in {weights.where} differs from the embedding, to which the config ties it."
                " Give the config that it was trained with, in which tie_word_embeddings is false."
            )


def _place(module: nn.Module, device: torch.device, streamed: set[nn.Module]) -> None:
    module.requires_grad_(False)
    placed: dict[Tensor, Any] = {}  # tied weights stay tied
    for part in module.modules():
        tables: list[Any] = [part._buffers] if part in streamed else [part._buffers, part._parameters]
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor not in placed:
                    value = value_on(device, tensor)
                    placed[tensor] = value if table is part._buffers else nn.Parameter(value, False)
                    if isinstance(tensor, Deferred):
                        placed[tensor].deferred = tensor  # so that it can be streamed after all, if memory runs out
                table[name] = placed[tensor]


def stored_dtype(weights: Weights) -> torch.dtype:
    """Give the precision that most of the weights were saved in. For an adapter, that is its base model's."""
    sizes: Counter[torch.dtype] = Counter()
    for name, stored in weights.tensors.items():
        if torch_dtype(stored).is_floating_point and not is_constant(name):
            sizes[torch_dtype(stored)] += math.prod(stored.shape)
    [(usual, _)] = sizes.most_common(1)
    return usual if usual in {getattr(torch, x) for x in DTYPE_BYTES} else torch.float32


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers for a while, since bbp reports load problems itself and has its own progress bar."""
    logs = transformers.utils.logging
    verbosity = logs.get_verbosity()
    bars = logs.is_progress_bar_enabled()
    logs.set_verbosity(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            with warnings.catch_warnings(action="ignore"):
                logs.enable_progress_bar()
