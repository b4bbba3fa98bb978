"""Letting a model write, intact or with blocks skipped.

Many replies are written at once, with a cache, and each may skip blocks of its own. Every batch is checked against a
plain forward pass. A model that fails the check writes one reply at a time, and if need be with no cache.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.errors import BbpError, CheckpointError, first_line, log_once
from bbp.core.interventions import Call, Condition
from bbp.engine.hardware import devices, heap
from bbp.engine.model.opened import Model
from bbp.engine.model.residual import first_of, with_first
from bbp.engine.passes.interventions import sublayers_of
from bbp.engine.passes.reference import hooked_forward

TOP_K = 50  # tokens that a sample is drawn from
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family, and by release of transformers
MOST_ROWS = {"cpu": 128, "cuda": 512}  # in a batch, where memory allows


@dataclass(frozen=True)
class Start:
    """What a reply goes on from, and how: for at most `limit` tokens, and without the updates that are `skipped`.

    Each of those is a whole block, or the sublayer that it is `without`. A reply is greedy, unless it has a
    `temperature`. Then its `seed` alone decides the draws.
    """

    ids: tuple[int, ...]
    limit: int
    skipped: frozenset[Call] = frozenset()
    temperature: float = 0
    seed: tuple[int, ...] = ()

    def choose(self, logits: Tensor, tokens: Tensor, step: int) -> int:
        """Choose the token at this step, from the likeliest `tokens` and their `logits`."""
        if not self.temperature:
            return int(tokens[logits == logits[0]].min())  # as argmax breaks a tie
        shares = (logits / self.temperature).softmax(0).cumsum(0)
        return int(tokens[int((shares[:-1] < np.random.default_rng([*self.seed, step]).random()).sum())])


def generate(
    model: Model,
    starts: Sequence[Start],
    ends: Collection[int],
    room: int | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> list[list[int]]:
    """Write a reply to each start. It stops after one of the tokens `ends`, or at its limit.

    `room` is the bytes that this may take, beside the weights. `on_progress` is told each further number of replies.
    """
    waiting = sorted((x for x, start in enumerate(starts) if start.limit > 0), key=lambda x: -len(starts[x].ids))
    replies: list[list[int]] = [[] for _ in starts]
    room = devices.available_memory(model.device) // 2 if room is None else room
    has_cache = True
    if model.block_output is None:
        model.learn_block_output(torch.zeros(1, 2, dtype=torch.long, device=model.device))
    while waiting:
        rows = waiting[: _rows_within(model, [starts[x] for x in waiting], room)]
        try:
            with torch.inference_mode():
                written = _write(model, [starts[x] for x in rows], ends, on_progress, has_cache=has_cache)
        except Exception as error:
            if len(rows) > 1 and devices.is_out_of_memory(error):
                room //= 2
                continue
            if not has_cache or isinstance(error, BbpError | OSError) or devices.is_device_error(error):
                raise
            has_cache = len(rows) > 1  # it may be only the padding that the model cannot take
            room = 0
            how = "one reply at a time" if has_cache else "without a cache"
            log_once(logging.INFO, f"Writing {how}, which is slower ({first_line(error)[:100]}).")
            continue
        for row, reply in zip(rows, written, strict=True):
            replies[row] = reply
        waiting = waiting[len(rows) :]
    return replies


def after_departures(
    prompts: Sequence[tuple[int, ...]],
    intact: Sequence[list[int]],
    limits: Sequence[int],
    predicted: Mapping[Condition, Any],
    ends: Collection[int],
    go_on: Callable[[Sequence[Start]], list[list[int]]],
) -> dict[Condition, list[list[int]]]:
    """Give each condition's greedy replies, and have `go_on` write only what follows their first change.

    `predicted` has its top tokens [reply, position] along the `intact` replies, as a sweep finds them.
    """
    replies = {condition: list(intact) for condition in predicted}
    starts = {}
    for condition, tokens in predicted.items():
        skipped = frozenset(calls[0] if calls else Call(block) for block, calls in condition.replacements().items())
        for number, prompt in enumerate(prompts):
            for place in np.flatnonzero(tokens[number] != intact[number])[:1].tolist():
                reply = replies[condition][number] = [*intact[number][:place], int(tokens[number][place])]
                left = 0 if reply[-1] in ends else limits[number] - len(reply)
                starts[condition, number] = Start((*prompt, *reply), left, skipped)
    for (condition, number), rest in zip(starts, go_on(list(starts.values())), strict=True):
        replies[condition][number] += rest
    return replies


def _rows_within(model: Model, starts: Sequence[Start], room: int) -> int:
    """Say how many of these starts, the longest first, fit into one batch."""
    config = model.known.config.get_text_config()
    most = MOST_ROWS[model.device.type]
    prompt = len(starts[0].ids)
    length = prompt + max(start.limit for start in starts[:most])
    # A config raises for an attribute that differs between blocks, which must then be estimated.
    given = (vars(config).get(config.attribute_map.get(x, x)) for x in ("num_attention_heads", "num_key_value_heads"))
    heads, key_heads = (x if isinstance(x, int) else 0 for x in given)
    heads = heads or -(-config.hidden_size // 64)
    key_width = config.hidden_size * (key_heads or heads) // heads
    cache = 2 * (len(model.blocks) + 2) * key_width * length * model.dtype.itemsize
    inside_block = 96 * config.hidden_size * prompt + 10 * heads * prompt * length
    checked = 4 * 4 * model.vocabulary * (length - prompt)
    return max(1, min(most, (room - checked) // (cache + inside_block + 16 * model.vocabulary)))


def _write(
    model: Model,
    starts: Sequence[Start],
    ends: Collection[int],
    on_progress: Callable[[float], object],
    *,
    has_cache: bool,
) -> list[list[int]]:
    replies: list[list[int]] = [[] for _ in starts]
    checked: dict[int, list[Tensor]] = {0: [], len(starts) - 1: []}  # the longest prompt, and the one most padded
    rows = list(range(len(starts)))
    cached = _CachedPasses(model, starts)
    while rows:
        heap.shrink_if_over()
        if has_cache:
            with _skipping(model, [starts[x] for x in rows]), model.weights_on_demand():
                logits = cached.next_logits(rows, [replies[x][-1:] for x in rows]).float()
        else:
            logits = _plain_logits(model, starts[0], replies[0], 1).float()
        top_logits, top_tokens = (x.cpu() for x in logits.topk(min(TOP_K, logits.shape[1])))
        if not top_logits[:, 0].isfinite().all():
            raise CheckpointError("Its logits are not finite.")
        for index, row in enumerate(rows):
            replies[row].append(starts[row].choose(top_logits[index], top_tokens[index], len(replies[row])))
            if row in checked:
                checked[row].append(logits[index].clone())
            has_ended = replies[row][-1] in ends
            on_progress((1 + has_ended * (starts[row].limit - len(replies[row]))) / starts[row].limit)
        rows = [x for x in rows if replies[x][-1] not in ends and len(replies[x]) < starts[x].limit]
    for row, seen in checked.items() if has_cache else ():
        plain = _plain_logits(model, starts[row], replies[row][:-1], len(seen)).float()
        error = (torch.stack(seen) - plain).nan_to_num(0, 0, 0).std(1) / plain.nan_to_num(0, 0, 0).std(1)
        if not error.max() <= max(0.005, 32 * torch.finfo(model.dtype).eps):
            raise ValueError("the quicker way gives other predictions")
    return replies


class _CachedPasses:
    """Forward passes over a batch whose prompts are padded on the left, and from which finished rows drop out."""

    def __init__(self, model: Model, starts: Sequence[Start]) -> None:
        self._model = model
        self._parameters = inspect.signature(type(model.known).forward).parameters
        longest = max(len(start.ids) for start in starts)
        tensor = partial(torch.tensor, device=model.device)
        self._prompts = tensor([start.ids[:1] * (longest - len(start.ids)) + start.ids for start in starts])
        self._mask = tensor([[0] * (longest - len(start.ids)) + [1] * len(start.ids) for start in starts])
        self._rows = list(range(len(starts)))
        self._cache: dict[str, Any] = {}

    def next_logits(self, rows: list[int], last_tokens: list[list[int]]) -> Tensor:
        """Give the logits [row, vocabulary] after each of these rows' last token, or at first after their prompts."""
        ids = self._prompts
        if last_tokens[0]:
            ids = torch.tensor(last_tokens, device=ids.device)
            [cache] = self._cache.values()
            if rows != self._rows:
                kept = torch.tensor([self._rows.index(x) for x in rows], device=ids.device)
                cache.reorder_cache(kept)
                self._mask = self._mask[kept]
                self._rows = rows
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], dim=1)
        options = {
            "attention_mask": self._mask,
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
        }
        # A single row has no padding, and the model's own defaults are then the surest.
        options = {name: x for name, x in options.items() if name in self._parameters and len(self._prompts) > 1}
        with self._model.head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):
            output = self._model.module(input_ids=ids, use_cache=True, **self._cache, **options)
        self._cache = {name: x for name, x in output.items() if name in CACHE_NAMES}
        logits: Tensor = output.logits[:, -1]
        return logits


def _plain_logits(model: Model, start: Start, reply: list[int], count: int) -> Tensor:
    """Give the logits [position, vocabulary] at the last `count` positions of a prompt and its reply so far."""
    ids = torch.tensor([[*start.ids, *reply]], device=model.device)
    with _skipping(model, [start]):
        return hooked_forward(model, ids, (), torch.arange(ids.shape[1], device=model.device)[-count:]).logits


@contextmanager
def _skipping(model: Model, starts: Sequence[Start]) -> Iterator[None]:
    """Discard in each row the updates that its start skips. The blocks still run, so that the cache stays whole."""
    inputs: dict[nn.Module, Tensor] = {}

    def in_rows(call: Call, new: Tensor, old: Tensor) -> Tensor:
        if len(starts) == 1:
            return new
        is_skipping = torch.tensor([call in start.skipped for start in starts], device=old.device)
        return torch.where(is_skipping[:, None, None], new, old)

    def before(block: nn.Module, *arguments: Any) -> None:
        inputs[block] = model.residual.read(arguments).clone()  # the block may add to it in place

    def after_block(call: Call, block: nn.Module, _args: Any, output: Any) -> Any:
        state = model.residual.of(output)
        return model.residual.replace(output, in_rows(call, inputs.pop(block).to(state), state))

    def after_sublayer(call: Call, _sublayer: nn.Module, _args: Any, output: Any) -> Any:
        return with_first(output, in_rows(call, torch.zeros_like(first_of(output)), first_of(output)))

    with ExitStack() as hooks:
        for call in {call for start in starts for call in start.skipped}:
            block = model.blocks[call.block]
            if call.without:
                hooks.enter_context(
                    sublayers_of(block)[call.without].register_forward_hook(partial(after_sublayer, call))
                )
            else:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(after_block, call)))
        yield
