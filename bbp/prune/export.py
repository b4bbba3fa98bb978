"""Exporting the pruned model to a folder, and proving that the folder holds the model that was measured."""

import copy
import gc
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import metadata_load
from numpy.typing import NDArray
from torch import Tensor, nn

from bbp.core.errors import BbpError, first_line
from bbp.core.files import whole_folder
from bbp.core.sizes import format_size
from bbp.core.windows import Batch
from bbp.engine import heap, loading
from bbp.engine.blocks import find_blocks
from bbp.engine.devices import available_memory, choose_device, is_out_of_memory
from bbp.engine.loading import quiet_transformers
from bbp.engine.model import Model, opened
from bbp.engine.reference import hooked_forward
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.text.tokenizer import Tokenizer
from bbp.measure.checkpoints import CheckpointFiles
from bbp.prune.folds import Repair, put_weights
from bbp.prune.saving import save_with_all_tensors
from bbp.prune.search import spans
from bbp.prune.subject import Subject
from bbp.prune.summary import model_card
from bbp.prune.terms import Blocks, Impossible, Pruning, Request

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
CHECKED_LENGTH, CHECKED_POSITIONS, GENERATED_TOKENS = 256, 32, 4
LOSS_POSITIONS = 512  # whose logits exist at one time
LOSS_TOLERANCE = 1e-3  # nats, so a thousandth of the perplexity
# In lower case. A list of what to leave out would let an optimizer's state or a stale index of weights through.
SIDE_FILES = (
    *("generation_config.json", "*processor*.json", "chat_template*"),
    *("licen[cs]e*", "*[-_]licen[cs]e*", "copying*", "notice*", "*use_policy*", "*terms*"),
)
# Lists in a configuration that name blocks, as against those with an entry for each block.
BLOCK_NUMBER_LISTS = ("mlp_only_layers", "attn_layer_indices", "full_attn_idxs", "moe_layers", "cross_attention_layers")
# Settings that count the leading blocks of some kind.
LEADING_COUNTS = ("first_k_dense_replace", "max_window_layers")

Losses = Sequence[tuple[Batch, float]]  # single windows, each with the mean loss that was measured on it


class _Rehearsed(Exception):
    """Discards a folder that was written only to see that it can be."""


class Exporter:
    """Writes the folder that `--export` names. It also tells the search which choices of blocks can be exported."""

    def __init__(self, subject: Subject, request: Request, folder: Path, tokenizer: Tokenizer | None) -> None:
        self._subject, self._request, self._folder, self._tokenizer = subject, request, folder, tokenizer
        self._trust_remote_code = subject.loader.resources.trust_remote_code

    def allows(self, dropped: Blocks) -> bool:
        """Say whether the model can be exported without these blocks."""
        return keeps_other_blocks(self._subject.outline, dropped)

    def require_possible(self) -> Blocks:
        """Return some choice of blocks that meets the request and can be exported, or raise if there is none."""
        request, interior = self._request, self._subject.interior
        counts = [request.drop] if request.drop else range(1, len(interior) + 1)
        sets = [request.blocks] if request.blocks else [span for count in counts for span in spans(interior, count)]
        if allowed := next(filter(self.allows, sets), None):
            return allowed
        which = "those blocks" if request.blocks else f"{request.drop} of them" if request.drop else "any"
        fault = f"dropping {which} would change the other blocks, which depend on their numbers, or leave no attention"
        raise _unfaithful(self._subject.outline, fault)

    def rehearse(self) -> None:
        """Try a whole export, which finds every obstacle, from a full disk to a cache that breaks, before a search."""
        log.info("Trying an export first, so that nothing stops it after the measurements.")
        files = self._subject.verified_files()
        with suppress(_Rehearsed), whole_folder(self._folder) as draft:
            self._write_model(files, draft, self.require_possible(), {}, [])
            self._copy_side_files(files.snapshot, draft)
            raise _Rehearsed

    def export(self, pruning: Pruning, repairs: Mapping[int, Repair], losses: Losses) -> None:
        """Write the folder, which appears only if every check passes. `repairs` are by the block that they change."""
        files = self._subject.verified_files()
        with whole_folder(self._folder) as draft:
            self._write_model(files, draft, pruning.dropped, repairs, losses)
            self._copy_side_files(files.snapshot, draft)
            (draft / "README.md").write_text(model_card(pruning, self._licence(files.snapshot)), encoding="utf-8")
        self._subject.loader.fetcher.release(self._subject.address)

    def _write_model(
        self, files: CheckpointFiles, draft: Path, dropped: Blocks, repairs: Mapping[int, Repair], losses: Losses
    ) -> None:
        """Write the pruned model and the tokenizer, load the model again, and check it in float32 on the CPU."""
        if (needed := 4 * sum(weight.numel() for weight in self._subject.outline.parameters())) > available_memory(CPU):
            raise BbpError(
                f"Checking the export needs {format_size(needed)} of main memory. Export on a larger machine."
            )
        resources = self._subject.loader.resources
        if resources.max_memory and choose_device(resources.device) == CPU:
            # Saving and reloading hold the weights up to two and a half times. Then come some logits and their softmax.
            needed += (
                needed + 2 * 4 * min(LOSS_POSITIONS, self._subject.report[0].windows.length) * files.shape.vocabulary
            )
            if needed > resources.max_memory:
                raise Impossible(
                    f"Checking the export needs {format_size(needed)}, which is over --max-memory. Prune without"
                    " --export, and then add it with a higher --max-memory, which measures nothing again."
                )
        dtype, tokenizer = files.stored_dtype, self._tokenizer.loaded if self._tokenizer else None
        outline, window = self._subject.outline, self._subject.long.windows.batch([0]).inputs[0, :CHECKED_LENGTH]
        tokens = _checked_tokens(outline, window)
        with ExitStack() as stack:
            stack.enter_context(heap.kept_within(needed))
            with files.blaming_changes():
                module = loading.load_weights(outline, files.weights, "float32", CPU, stream=False)
            stack.callback(loading.release_weights, module)
            files.contents.require_unchanged()
            blocks = find_blocks(module)
            for block, repair in repairs.items():
                put_weights(blocks[block], repair.weights(blocks[block], dtype))
            with opened(module) as model:
                expected = _checked_logits(model, tokens, dropped)
            try:
                with quiet_transformers():
                    _take_out(module, dropped, dtype)
                    lacking = save_with_all_tensors(module, files.weights, dropped, repairs, draft)
                    if tokenizer is not None:
                        tokenizer.save_pretrained(draft)
                    loading.release_weights(module)
                    heap.return_freed_memory()
                    fault = lacking and f"it would lack or change the tensor {lacking}"
                    fault = fault or _fault_of(_reload(draft, self._trust_remote_code), tokens, expected, losses)
            except Exception as error:  # a configuration that no longer fits raises every kind
                if is_out_of_memory(error):
                    raise BbpError(
                        "Out of main memory while checking the export. Export on a larger machine."
                    ) from None
                if isinstance(error, OSError) and error.errno:
                    raise
                if code := re.search(r"os error ([0-9]+)", str(error)):  # safetensors and tokenizers say it in words
                    raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
                fault = f"it cannot be saved and loaded again ({first_line(error)})"
        # The reloaded weights may map their file, and Windows can neither rename nor delete a folder with one in use.
        gc.collect()
        if fault:
            raise _unfaithful(outline, f"with blocks dropped, {fault}")

    def _copy_side_files(self, source: Snapshot, draft: Path) -> None:
        """Copy the licence, the generation settings and the like. An adapter's take the place of its base model's."""
        patterns = (*SIDE_FILES, "*.py") if self._trust_remote_code else SIDE_FILES
        for name, fetch in {**(self._files_of(source.base) if source.base else {}), **self._files_of(source)}.items():
            # bbp loads weights without the source's generation settings, so what it wrote for those is a default.
            is_lacking = name == "generation_config.json" or not (draft / name).exists()
            if is_lacking and any(fnmatchcase(name.lower(), pattern) for pattern in patterns):
                shutil.copyfile(fetch(name), draft / name)
        if self._tokenizer:  # transformers no longer writes these, which other tools read
            for path in (*self._tokenizer.folder.glob("*.model"), *self._tokenizer.folder.glob("*.tiktoken")):
                shutil.copyfile(path, draft / path.name)

    def _licence(self, source: Snapshot) -> dict[str, Any]:
        """Read the licence from the header of the source's model card, where alone many models on the hub state it."""
        for snapshot in filter(None, (source.base, source)):
            if fetch := self._files_of(snapshot).get("README.md"):
                card = fetch("README.md")
                try:
                    header = metadata_load(card) or {}
                except Exception:  # YAML raises its own kinds
                    log.warning(f"The header of {card} cannot be read. Add its licence to the export's README.md.")
                    continue
                if licence := {name: value for name, value in header.items() if str(name).startswith("license")}:
                    return licence
        return {}

    def _files_of(self, source: Snapshot) -> dict[str, Callable[[str], Path]]:
        """List the source's files by name, each with the function that fetches it, given that name."""
        folders = [source.folder]  # of the config, which may lie elsewhere
        if not source.listing:
            checkpoint, above = (folder for _, folder in source.tokenizer_places[:2])
            # A Trainer keeps some files only in the folder above its checkpoints, with the tokenizer.
            folders += [above, checkpoint] if self._tokenizer and self._tokenizer.folder == above else [checkpoint]
        local = {path.name: folder.joinpath for folder in folders for path in folder.iterdir() if path.is_file()}
        return {**local, **dict.fromkeys(source.listing.files if source.listing else (), source.files.path_of)}


def _unfaithful(outline: Any, fault: str) -> BbpError:
    return BbpError(
        f"This {outline.config.model_type} model cannot be exported faithfully: {fault}. Nothing was written."
        " Run without --export for the measurements."
    )


def _take_out(module: Any, dropped: Blocks, dtype: torch.dtype) -> None:
    """Take the blocks out of the transformers model, and put what is left in `dtype`."""
    blocks = find_blocks(module)
    for block in sorted(dropped, reverse=True):
        del blocks[block]
    module.config = _config_without(module.config, dropped)
    for weight in module.parameters():
        weight.data = weight.data.to(dtype)
    module.config.dtype = module.config.get_text_config().dtype = dtype


def _config_without(original: Any, dropped: Blocks) -> Any:
    """Return a copy of a transformers configuration that describes the model without these blocks."""
    pruned = copy.deepcopy(original)
    config = pruned.get_text_config()
    count = config.num_hidden_layers
    kept = [block for block in range(count) if block not in dropped]
    for name, value in list(vars(config).items()):
        if name in BLOCK_NUMBER_LISTS and value:
            setattr(config, name, [kept.index(block) for block in value if block in kept])
        elif (
            isinstance(value, list | tuple)
            and len(value) == count
            and not name.endswith(("_id", "_ids", "architectures"))
        ):
            setattr(config, name, [value[block] for block in kept])
        elif name in LEADING_COUNTS and isinstance(value, int):
            setattr(config, name, sum(block < value for block in kept))
    if hasattr(config, "attention_types"):  # GPT-Neo makes its list of layers from this pattern as it loads
        config.attention_types = [[list(config.attention_layers), 1]]
    config.num_hidden_layers = len(kept)
    return pruned


def keeps_other_blocks(outline: Any, dropped: Blocks) -> bool:
    """Say whether transformers would build the kept blocks as they are now, from the pruned configuration.

    It would not where, say, every second block is a mixture of experts and one block is dropped. No weights are needed.
    """
    before = _describe_blocks(outline, ())
    try:
        after = _describe_blocks(outline, tuple(sorted(dropped)))
    except Exception:  # a configuration that no longer fits raises every kind
        return False
    if _has_attention(before) and not _has_attention(after):  # a hybrid's cache needs some
        return False
    kept = [number for number in range(len(before)) if number not in dropped]
    return len(after) == len(kept) and all(_is_same(before[old], after[new], new - old) for new, old in enumerate(kept))


def _has_attention(blocks: list[dict[str, Any]]) -> bool:
    return any(isinstance(x, type) and x.__name__.endswith("Attention") for block in blocks for x in block.values())


@cache
def _describe_blocks(outline: Any, dropped: Blocks) -> list[dict[str, Any]]:
    """Build the pruned model without weights, and describe each of its blocks."""
    config = _config_without(outline.config, dropped)
    with quiet_transformers(), torch.device("meta"):
        reloaded = type(config).from_dict(json.loads(config.to_json_string(use_diff=False)))
        return [_describe(block) for block in find_blocks(type(outline)(reloaded))]


def _describe(block: nn.Module) -> dict[str, Any]:
    """Describe a block by each part's class and simple settings, and each weight's shape."""
    facts: dict[str, Any] = {name: tuple(weight.shape) for name, weight in block.named_parameters()}
    for name, part in block.named_modules():
        facts[name] = type(part)
        settings = {key: x for key, x in vars(part).items() if isinstance(x, int | float | str | None)}
        facts |= {f"{name}:{key}": x for key, x in settings.items() if not key.endswith("num_hidden_layers")}
    return facts


def _is_same(old: dict[str, Any], new: dict[str, Any], shift: int) -> bool:
    """Say whether two descriptions are of the same block, whose number may have moved by `shift`."""
    return old.keys() == new.keys() and all(
        new[key] == value or (type(value) is int and new[key] == value + shift) for key, value in old.items()
    )


def _checked_tokens(outline: Any, ids: NDArray[np.int64]) -> Tensor:
    """Repeat ids [position] into a [1, position] beyond any sliding window, where alone a shifted layer type shows."""
    config = outline.config.get_text_config()
    window = max(getattr(config, name, None) or 0 for name in ("sliding_window", "window_size", "attention_chunk_size"))
    context = loading.shape_of(outline).context or 2**31
    length = max(len(ids), window + 64) if window < context - 1 else len(ids)
    return torch.from_numpy(np.resize(ids, min(length, context)))[None]


def _checked_logits(model: Model, tokens: Tensor, bypassed: Blocks) -> Tensor:
    """Return the logits [position, vocabulary] at a few evenly spaced positions, with these blocks bypassed."""
    return hooked_forward(model, tokens, bypassed, torch.linspace(0, tokens.shape[1] - 1, CHECKED_POSITIONS).long())[1]


def _reload(folder: Path, trust_remote_code: bool) -> Any:
    """Load the exported model as its user will."""
    outline = loading.outline_model(folder, trust_remote_code=trust_remote_code, whole=True)
    loaded: Any = loading.auto_class(outline.config, whole=True).from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=trust_remote_code,
        **loading.load_options(outline),
    )
    module, report = loaded
    loading.require_every_weight(module, report, folder)
    loading.run_every_block(module)
    for weight in module.parameters():  # in a mapped file they are unaligned, which can change a product's last bits
        weight.data = weight.data.clone()
    return module


def _fault_of(module: Any, tokens: Tensor, expected_logits: Tensor, losses: Losses) -> str | None:
    """Say how the reloaded model differs from the one that was measured, or return None if it does not."""
    with opened(module) as model:
        if not torch.equal(_checked_logits(model, tokens, ()), expected_logits):
            return "its logits differ from the bypassed model's, so its blocks depend on their own numbers"
        for window, measured in losses:
            if not abs((loss := _mean_loss(model, window)) - measured) <= LOSS_TOLERANCE * max(1, measured / 10):
                return f"its loss on a reporting window is {loss:.5g}, where {measured:.5g} was measured"
        prompt = tokens[:, : min(16, tokens.shape[1] // 2)]
        generated = module.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=GENERATED_TOKENS,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        cached = torch.cat(generated.logits)
        uncached = model.logits(generated.sequences[:, :-1])[0, -len(cached) :]
    if not (cached.log_softmax(1) - uncached.log_softmax(1)).abs().mean() < 0.01:
        return "generation with a cache differs from generation without one"
    return None


def _mean_loss(model: Model, window: Batch) -> float:
    ids, targets = torch.from_numpy(window.inputs), torch.from_numpy(window.targets)
    total = 0.0
    for positions in torch.arange(len(targets)).split(LOSS_POSITIONS):
        _, logits = hooked_forward(model, ids, [], positions + window.unscored)
        total += float(torch.nn.functional.cross_entropy(logits, targets[positions], reduction="sum"))
    return total / len(targets)
