"""Merging a LoRA adapter into a model's weights, each only when it is read. The result is the model as trained."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bbp.core.errors import CheckpointError
from bbp.core.weights import Adapter, LowRank, StoredTensor, bare_name
from bbp.engine.loading.weights import Deferred, read_tensor, value_of


def with_names_of(model: Any, adapter: Adapter, saved: Iterable[str]) -> Adapter:
    """Give an adapter the model's own names. It may be from an older transformers, or from the model's other class.

    What it does to parts that are `saved` with the model but not loaded, such as a vision tower, is left out.
    """
    renamed = _renaming(model)
    modules = {bare_name(name): name for name, _ in model.named_modules()}
    absent = {bare_name(renamed(name)).partition(".")[0] for name in saved} - modules.keys()

    def own_name(name: str) -> str:
        words = bare_name(renamed(f"{name}.")).split(".")[:-1]  # some patterns end with the dot
        known = next((n for n in range(len(words), 0, -1) if ".".join(words[:n]) in modules), 0)
        if known:
            return ".".join([modules[".".join(words[:known])], *words[known:]])
        return "" if words[0] in absent else name

    fields = {field: table for field, table in vars(adapter).items() if isinstance(table, dict) and field != "config"}
    tables: Any = {
        field: {own: x for name, x in table.items() if (own := own_name(name))} for field, table in fields.items()
    }
    return replace(adapter, **tables)


def _renaming(model: Any) -> Callable[[str], str]:
    """Give transformers' own function from a saved name to today's. Release 4 renames only what `bare_name` drops."""
    if transformers.__version__.startswith("4."):
        return str
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    return lambda name: rename_source_key(name, renamings, [])[0]


def can_merge(model: Any, adapter: Adapter) -> bool:
    """Say whether `apply_adapter` covers the adapter, which must be LoRA on linear layers and embeddings."""
    modules = dict(model.named_modules())
    kinds = [modules.get(name) for name in adapter.low_rank]
    return bool(kinds) and all(isinstance(module, nn.Linear | nn.Embedding | Conv1D) for module in kinds)


def apply_adapter(model: Any, adapter: Adapter) -> None:
    """Change a transformers model, whose weights may be `Deferred`, as the adapter says."""
    merger = _AdapterMerger(model, adapter)
    for name, stored in adapter.overwritten.items():
        merger.put(name, stored, with_tied=True)
    for name, stored in adapter.replaced.items():
        merger.put(name, stored, with_tied=adapter.keeps_ties)
    for name, (tokens, stored) in adapter.rows.items():
        merger.put_rows(name, tokens, stored)
    for name, change in adapter.low_rank.items():
        merger.add(name, change)
    merger.update_config()


def embedding_rows(model: Any, adapter: Adapter) -> int | None:
    """Count the rows of an adapter's own embedding, which it brings if it was trained with added tokens."""
    embedding = next(name for name, part in model.named_modules() if part is model.get_input_embeddings())
    stored = (adapter.overwritten | adapter.replaced).get(f"{embedding}.weight")
    return stored.shape[0] if stored else None


class _AdapterMerger:
    """Makes an adapter's changes to a model, one weight at a time."""

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self._model = model
        self._where = adapter.where
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
        self._rows = self._embeddings[0].weight.shape[0]

    def put(self, name: str, stored: StoredTensor, *, with_tied: bool) -> None:
        path, _, attribute = name.rpartition(".")
        module, old = self._find(path, attribute)
        is_resized = module in self._embeddings and stored.shape[1:] == old.shape[1:]
        self._require(is_resized or stored.shape == old.shape, name)
        self._swap(module, old, stored.shape, partial(read_tensor, stored), with_tied=with_tied)

    def put_rows(self, name: str, tokens: list[int], stored: StoredTensor) -> None:
        module, weight = self._find(name, "weight")
        fits = stored.shape == (len(tokens), weight.shape[-1]) and all(0 <= x < weight.shape[0] for x in tokens)
        self._require(fits, name)
        self._change(module, weight, lambda value: value.index_copy(0, torch.tensor(tokens), self._float(stored)))

    def add(self, name: str, change: LowRank) -> None:
        module, weight = self._find(name, "weight")
        is_transposed = not isinstance(module, nn.Linear)  # [input, output]
        outputs, inputs = reversed(weight.shape) if is_transposed else weight.shape
        self._require((change.up.shape[0], change.down.shape[1]) == (outputs, inputs), name)
        self._require(all(x is None or x.shape == (outputs,) for x in (change.bias, change.magnitude)), name)
        # In training, the adapter adds to what this module gives, and leaves alone any that shares its weight.
        self._change(module, weight, partial(self._merged, change, is_transposed), with_tied=False)
        if bias := change.bias:
            self._change(*self._find(name, "bias"), lambda value: value + self._float(bias) * change.scale)

    def _merged(self, change: LowRank, is_transposed: bool, weight: Tensor) -> Tensor:
        delta = (self._float(change.up) @ self._float(change.down)).mul_(change.scale)  # [output, input]
        merged = delta.add_(weight.T if is_transposed else weight)
        if change.magnitude:
            merged *= (self._float(change.magnitude) / torch.linalg.norm(merged, dim=1))[:, None]
        return merged.T.contiguous() if is_transposed else merged

    def update_config(self) -> None:
        embedding, head = self._embeddings
        config = self._model.config.get_text_config()
        rows = embedding.weight.shape[0]
        if rows != self._rows:
            self._require(rows == head.weight.shape[0], "the embeddings")
            config.vocab_size = self._model.vocab_size = embedding.num_embeddings = head.out_features = rows
        if embedding.weight is not head.weight:
            config.tie_word_embeddings = self._model.config.tie_word_embeddings = False

    def _float(self, stored: StoredTensor) -> Tensor:
        return read_tensor(stored).float()

    def _change(
        self, module: nn.Module, old: Tensor, change: Callable[[Tensor], Tensor], *, with_tied: bool = True
    ) -> None:
        """Replace a weight by `change` of it, which works in float32 and must leave its argument as it is."""
        self._swap(module, old, old.shape, lambda: change(value_of(old).detach().float()), with_tied=with_tied)

    def _swap(
        self, module: nn.Module, old: Tensor, shape: tuple[int, ...], read: Callable[[], Tensor], *, with_tied: bool
    ) -> None:
        """Replace a weight by one of this shape, whose value `read` makes when it is needed."""
        outline = torch.empty(shape, dtype=old.dtype, device="meta")
        new = Deferred(outline, lambda: read().to(outline.dtype))
        for owner in self._embeddings if with_tied and module in self._embeddings else [module]:
            for table in (owner._parameters, owner._buffers):
                table.update({name: new for name, tensor in table.items() if tensor is old})

    def _find(self, path: str, name: str) -> tuple[nn.Module, Tensor]:
        tensor = getattr(self._modules.get(path), name, None)
        if not isinstance(tensor, Tensor):
            raise CheckpointError(
                f"The adapter in {self._where} changes {path}.{name}, which its base model does not have."
                " Give the model that it was trained on with --base, or merge it with peft and save that."
            )
        return self._modules[path], tensor

    def _require(self, fits: bool, name: str) -> None:
        if not fits:
            raise CheckpointError(
                f"The adapter in {self._where} does not fit the shape of {name} in its base model."
                " Give the model that it was trained on with --base."
            )
