"""Exporting the pruned model to a folder, and proving that the folder holds the model that was measured."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.errors import BbpError, first_line
from bbp.core.files import whole_folder
from bbp.core.shapes import Shape
from bbp.core.sizes import format_size
from bbp.core.weights import Weights
from bbp.core.windows import Batch
from bbp.engine.hardware import heap
from bbp.engine.hardware.devices import available_memory, choose_device, is_out_of_memory
from bbp.engine.loading import pretrained
from bbp.engine.loading.pretrained import quiet_transformers
from bbp.engine.model.blocks import find_blocks
from bbp.engine.model.opened import Model, opened
from bbp.engine.passes.reference import hooked_forward
from bbp.inputs.checkpoints.contents import groups_on_disk
from bbp.inputs.checkpoints.formats.files import tensors_in
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.measure.checkpoints import CheckpointFiles
from bbp.prune.configs import Pattern, match_to_weights, outline_of, pruned_config
from bbp.prune.folds import Repair, put_weights
from bbp.prune.saving import PrunedTensors, Unfaithful, write_shards
from bbp.prune.search import spans
from bbp.prune.side_files import SideFiles
from bbp.prune.subject import Subject
from bbp.prune.summary import model_card
from bbp.prune.terms import Blocks, Impossible, Pruning, Request

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
CHECKED_LENGTH = 256
CHECKED_POSITIONS = 32
GENERATED_TOKENS = 4
LOSS_TOLERANCE = 1e-3  # nats, so a thousandth of the perplexity
LARGEST_SHARD = 5 * 10**9  # bytes

Losses = Sequence[tuple[Batch, float]]  # single windows, each with the mean loss that was measured on it


class _Rehearsed(Exception):
    """Discards a folder that was written only to see that it can be."""


class Exporter:
    """Writes the folder that `--export` names. It also tells the search which choices of blocks can be exported."""

    def __init__(self, subject: Subject, request: Request, folder: Path, tokenizer: Tokenizer | None) -> None:
        self._subject = subject
        self._request = request
        self._folder = folder
        self._tokenizer = tokenizer
        self._resources = subject.loader.resources
        self._has_config = cache(lambda dropped: pruned_config(subject.outline, dropped) is not None)
        self._pattern = Pattern(subject.outline)

    def can_build(self, dropped: Blocks) -> bool:
        """Say whether transformers can build the model without these blocks."""
        return self._has_config(tuple(sorted(dropped)))

    def can_lead_to(self, dropped: Blocks, count: int) -> bool:
        """Say whether these can be among `count` dropped blocks, as far as the pattern of the blocks' kinds goes."""
        return self._request.any_pattern or self._pattern.completed(dropped, count) is not None

    def require_possible(self) -> Blocks:
        """Return some choice of blocks that meets the request and can be exported, or raise if there is none."""
        request = self._request
        interior = self._subject.interior
        counts = [request.drop] if request.drop else range(1, len(interior) + 1)
        sets = [request.blocks] if request.blocks else [span for count in counts for span in spans(interior, count)]
        which = "those blocks" if request.blocks else f"{request.drop} of its blocks" if request.drop else "any block"
        if allowed := next((x for x in sets if self.can_lead_to(x, len(x)) and self.can_build(x)), None):
            return allowed
        if not any(map(self.can_build, sets)):
            why = "would change the other blocks, which depend on their numbers, or leave no attention"
            raise self._refusal(f"dropping {which} {why}")
        possible = [str(count) for count in self._pattern.possible_counts()][:6]
        cure = f"Let bbp choose with --drop N, for N among {', '.join(possible)}, or add" if possible else "Add"
        raise Impossible(
            f"Dropping {which} would break the pattern in which this model repeats its kinds of block. llama.cpp and"
            f" vLLM assume that pattern for some families, and would run such an export wrongly. {cure} --any-pattern"
            " if you will run it only with transformers."
        )

    def rehearse(self) -> None:
        """Try a whole export, which finds every obstacle, from a full disk to a cache that breaks, before a search."""
        log.info("Trying an export first, so that nothing stops it after the measurements.")
        with suppress(_Rehearsed), whole_folder(self._folder) as draft:
            self._write(draft, self.require_possible(), {}, [])
            raise _Rehearsed

    def export(self, pruning: Pruning, repairs: Mapping[int, Repair], losses: Losses) -> list[str]:
        """Write the folder, which appears only if every check passes, and list the files that are copies.

        `repairs` are by the block that they change.
        """
        with whole_folder(self._folder) as draft:
            copied, licence = self._write(draft, pruning.dropped, repairs, losses)
            card = model_card(pruning, licence, keeps_pattern=self._pattern.is_kept(pruning.dropped))
            (draft / "README.md").write_text(card, encoding="utf-8")
        self._subject.loader.fetcher.release(self._subject.address)
        return copied

    def _write(
        self, draft: Path, dropped: Blocks, repairs: Mapping[int, Repair], losses: Losses
    ) -> tuple[list[str], dict[str, Any]]:
        """Write all but the model card, and check the model in float32 on the CPU. Give the copies and the licence."""
        files = self._subject.verified_files()
        shape = pretrained.shape_of(self._subject.outline)  # with any vision tower, unlike the one that is measured
        budget = self._budget(shape, files.stored_dtype)
        stream = 3 * 4 * shape.weights > budget  # unless the float32 weights take at most a third of it
        tokens = _checked_tokens(self._subject.outline, shape.context, self._subject.long.windows.batch([0]).inputs[0])
        loaded = partial(pretrained.loaded, dtype="float32", device=CPU, stream=stream)
        side_files = SideFiles(files.snapshot, self._tokenizer)
        with heap.kept_within(budget):
            with files.blaming_changes(), loaded(self._subject.outline, files.weights) as module:
                blocks = find_blocks(module)
                for block, repair in repairs.items():
                    put_weights(blocks[block], repair.weights(blocks[block], files.stored_dtype))
                with opened(module, stream=stream) as model:
                    expected = _checked_logits(model, tokens, dropped)
                with self._refusing_faults(draft):
                    self._save(module, files, dropped, repairs, draft, min(LARGEST_SHARD, budget // 8))
            files.contents.require_unchanged()
            copied = side_files.copy(draft, with_code=self._resources.trust_remote_code)
            with self._refusing_faults(draft):
                outline = pretrained.outline_model(
                    draft, trust_remote_code=self._resources.trust_remote_code, whole=True
                )
                weights = Weights(draft, tensors_in(groups_on_disk(draft)))
                with loaded(outline, weights) as module, opened(module, stream=stream) as model:
                    _require_same_model(model, tokens, expected, losses, budget // 8)
        return copied, side_files.licence

    def _budget(self, shape: Shape, dtype: torch.dtype) -> int:
        """Give the main memory to work in. It must hold the weights outside the blocks, and a few blocks."""
        is_limited = self._resources.max_memory and choose_device(self._resources.device) == CPU
        budget = (self._resources.max_memory if is_limited else 0) or available_memory(CPU)
        copy = dtype.itemsize * max(shape.outer_weights, shape.block_weights)  # of the part that is being saved
        if (needed := 4 * (shape.outer_weights + 2 * shape.block_weights) + 2 * copy) > budget:
            cure = "Raise --max-memory" if is_limited else "Export on a larger machine"
            raise Impossible(f"Writing and checking the export needs {format_size(needed)} of main memory. {cure}.")
        return budget

    def _save(
        self,
        module: Any,
        files: CheckpointFiles,
        dropped: Blocks,
        repairs: Mapping[int, Repair],
        draft: Path,
        most: int,
    ) -> None:
        """Write the weights, in files of about `most` bytes, with their config and the tokenizer."""
        config = pruned_config(module, dropped)  # of the loaded model, since an adapter may have changed it
        tensors = PrunedTensors(module, outline_of(module, config), files.weights, dropped, repairs)
        write_shards(tensors.by_block(files.stored_dtype, draft), draft, most)
        with_code = self._resources.trust_remote_code
        match_to_weights(
            config, module, files.stored_dtype, has_further_head=tensors.has_further_head, with_code=with_code
        )
        config.save_pretrained(draft)
        if module.can_generate():
            module.generation_config.save_pretrained(draft)
        if self._tokenizer:
            self._tokenizer.loaded.save_pretrained(draft)

    @contextmanager
    def _refusing_faults(self, draft: Path) -> Iterator[None]:
        """Turn whatever goes wrong in saving and loading into one sentence, unless the machine is at fault."""
        try:
            with quiet_transformers():
                yield
        except Unfaithful as fault:
            raise self._refusal(f"with blocks dropped, {fault}") from None
        except Exception as error:  # a configuration that no longer fits raises every kind
            if is_out_of_memory(error):
                raise BbpError("Out of main memory while checking the export. Export on a larger machine.") from None
            if isinstance(error, OSError) and error.errno:
                raise
            if code := re.search(r"os error ([0-9]+)", str(error)):  # safetensors and tokenizers say it in words
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            cause = first_line(error).replace(str(draft), "the export").partition(". ")[0]
            raise self._refusal(f"with blocks dropped, it does not load or run ({cause})") from error

    def _refusal(self, fault: str) -> BbpError:
        return BbpError(
            f"This {self._subject.outline.config.model_type} model cannot be exported faithfully: {fault}."
            " Nothing was written. Run without --export for the measurements."
        )


def _checked_tokens(outline: Any, context: int | None, ids: NDArray[np.int64]) -> Tensor:
    """Repeat ids [position] into a [1, position] beyond any sliding window, where alone a shifted layer type shows."""
    config = outline.config.get_text_config()
    ids = ids[:CHECKED_LENGTH]
    window = max(vars(config).get(name) or 0 for name in ("sliding_window", "window_size", "attention_chunk_size"))
    context = context or 2**31
    length = max(len(ids), window + 64) if window < context - 1 else len(ids)
    return torch.from_numpy(np.resize(ids, min(length, context)))[None]


def _checked_logits(model: Model, tokens: Tensor, bypassed: Blocks) -> Tensor:
    """Return the logits [position, vocabulary] at a few evenly spaced positions, with these blocks bypassed."""
    return hooked_forward(model, tokens, bypassed, torch.linspace(0, tokens.shape[1] - 1, CHECKED_POSITIONS).long())[1]


def _require_same_model(model: Model, tokens: Tensor, expected_logits: Tensor, losses: Losses, room: int) -> None:
    """Check the reloaded model against the one that was measured. Logits may take `room` bytes at a time."""
    if not torch.equal(_checked_logits(model, tokens, ()), expected_logits):
        raise Unfaithful("its logits differ from the bypassed model's, so its blocks depend on their own numbers")
    for window, measured in losses:
        if not abs((loss := _mean_loss(model, window, room)) - measured) <= LOSS_TOLERANCE * max(1, measured / 10):
            raise Unfaithful(f"its loss on a reporting window is {loss:.5g}, where {measured:.5g} was measured")
    prompt = tokens[:, : min(16, tokens.shape[1] // 2)]
    with model.weights_on_demand():
        generated = model.module.generate(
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
        raise Unfaithful("generation with a cache differs from generation without one")


def _mean_loss(model: Model, window: Batch, room: int) -> float:
    ids = torch.from_numpy(window.inputs)
    targets = torch.from_numpy(window.targets)
    total = 0.0
    for positions in torch.arange(len(targets)).split(max(CHECKED_POSITIONS, room // (4 * model.vocabulary))):
        heap.shrink_if_over()
        logits = hooked_forward(model, ids, [], positions + window.unscored).logits
        total += float(torch.nn.functional.cross_entropy(logits, targets[positions], reduction="sum"))
    return total / len(targets)
