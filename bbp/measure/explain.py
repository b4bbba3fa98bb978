"""Which predictions a block changes: the work behind `bbp explain`. Nothing is stored."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.checks import require_passed
from bbp.core.errors import BbpError
from bbp.core.interventions import Condition, Intervention, conditions_of
from bbp.core.settings import Evaluation, Resources
from bbp.core.windows import Window, Windows, require_fit
from bbp.inputs.checkpoints.fetching import Fetcher
from bbp.inputs.checkpoints.sources import one_checkpoint
from bbp.inputs.data.reading import TextReader
from bbp.measure.checkpoints import CheckpointFiles
from bbp.measure.planning import Plan
from bbp.measure.progress import ProgressBar
from bbp.measure.unused import refuse_unused, unused_options
from bbp.measure.windows import WindowCutter

CONTEXT_TOKENS = 12  # shown before a prediction
QUESTION_TOKENS = 32  # shown before an item's choices
_AS_IT_IS = {"clean_up_tokenization_spaces": False}


@dataclass(frozen=True)
class Change:
    """What one intervention does to one prediction. A token is its text."""

    block: int
    intact_token: str
    intact_probability: float
    token: str
    probability: float
    probability_of_intact_token: float
    kl: float


@dataclass(frozen=True)
class ChangedPosition:
    """A position in a window, the text around it, and how its prediction changes. A choice counts as a token."""

    window: int
    position: int
    context: str
    next_token: str
    change: Change
    line: int | None  # an item's line or number in its source


class Explainer:
    """Shows what an intervention does to single predictions of one checkpoint."""

    def __init__(self, evaluation: Evaluation, resources: Resources, intervention: Intervention) -> None:
        self._plan = Plan(Path(os.devnull), one_checkpoint(evaluation)[1], resources)
        self._cutter = WindowCutter(self._plan, TextReader())
        self._intervention = intervention
        self._conditions = conditions_of([intervention], self._plan.layout.blocks, self._plan.layout.image_blocks)

    def prompt(self, text: str) -> list[Change]:
        """Say for each block how the prediction of the token after the prompt changes."""
        refuse_unused(unused_options(self._plan, ()))
        text.encode()  # which names a stray byte, where the tokenizer would only report a wrong type
        tokenizer = self._cutter.tokenizer
        if not (ids := list(tokenizer.encode(text))):
            raise BbpError("The prompt is empty. Give some text after --prompt.")
        # A window ends with the token to predict. That is unknown here, and any will do.
        windows = Windows((0,), (0,), np.array([[*ids, ids[-1]]], np.int64), tokenizer.opening)
        shape, where = self._plan.model
        if shape.context and len(ids) + len(tokenizer.opening) > shape.context:
            raise BbpError(f"The prompt has {len(ids):,} tokens, which is too long for {where}. Shorten it.")
        require_fit(windows.batch(), shape.vocabulary, shape.context, where)
        values = self._measure(windows, self._conditions)
        return [self._change(condition, values[condition], (0, -1), self._token) for condition in self._conditions]

    def text(self, block: int, count: int) -> tuple[list[ChangedPosition], float]:
        """Give the positions with the largest KL divergence, and the share of all predictions that change.

        Of a task, only answers that change are given.
        """
        every = Intervention(self._intervention.name, self._intervention.span, ends=True).conditions(
            self._plan.layout.blocks
        )
        if not 0 <= block < len(every):
            raise BbpError(f"--block must be from 0 to {len(every) - 1} for this model.")
        if block in self._plan.layout.image_blocks:
            raise BbpError(f"Block {block} attends to images, and never runs on text. Choose another --block.")
        [(windows, _)] = self._cutter.windows().values()
        refuse_unused(unused_options(self._plan, self._cutter.settings_used))
        decode = partial(self._cutter.tokenizer.loaded.decode, **_AS_IT_IS)
        batch = windows.batch()
        values = self._measure(windows, [every[block]])[every[block]]
        contents = dict(zip(batch.windows, batch.contents, strict=True))
        ends = np.cumsum([0, *map(len, values["kl"])])
        kl, is_changed = (np.concatenate(values[name]) for name in ("kl", "disagreement"))
        order = np.argsort(-kl, kind="stable")
        is_text = windows.kind == "text"
        places: dict[int, ChangedPosition] = {}  # by the token's place in the text, since windows can overlap
        for index in (order[is_changed[order] > 0] if windows.kind == "task" else order).tolist():
            if len(places) == count:
                break
            window = int(np.searchsorted(ends, index, side="right")) - 1
            content = contents[window]
            position = index - int(ends[window])
            tokens = content.sequences[0].tolist()
            at = content.scored[0][position] + 1
            word = partial(self._choice, content) if content.characters else self._token
            context = decode(
                tokens[max(batch.unscored, at - (QUESTION_TOKENS if content.characters else CONTEXT_TOKENS)) : at]
            )
            truth = next(map(word, content.gold if content.characters else [tokens[at]]), "")
            line = None if is_text else windows.starts[window]
            change = self._change(every[block], values, (window, position), word)
            place = ChangedPosition(window, position, context, truth, change, line)
            places.setdefault(windows.starts[window] + position if is_text else index, place)
        return list(places.values()), float(is_changed.mean(dtype=np.float64))

    def _choice(self, item: Window, choice: Any) -> str:
        ids = item.sequences[int(choice)]
        scored = item.scored[int(choice)]
        return str(self._cutter.tokenizer.loaded.decode(ids[scored + 1].tolist(), **_AS_IT_IS)).strip()

    def _token(self, token_id: Any) -> str:
        """Decode a token with its leading space, which some tokenizers drop from the first token of a text."""
        loaded = self._cutter.tokenizer.loaded
        number = int(token_id)
        if number >= len(loaded):
            return f"<unused {number}>"
        before = list(self._cutter.tokenizer.encode("a"))
        return str(loaded.decode([*before, number], **_AS_IT_IS)).removeprefix(loaded.decode(before, **_AS_IT_IS))

    def _change(self, condition: Condition, values: Any, where: tuple[int, int], word: Callable[[Any], str]) -> Change:
        at = {name: x[where[0]][where[1]] for name, x in values.items()}
        return Change(
            condition.block,
            word(at["intact_token"]),
            float(at["intact_probability"]),
            word(at["token"]),
            *(float(at[name]) for name in ("probability", "probability_of_intact_token", "kl")),
        )

    def _measure(self, windows: Windows, conditions: Sequence[Condition]) -> dict[Condition, Any]:
        from bbp.engine.hardware import devices, memory
        from bbp.engine.profiler import profiling_saved

        [source] = self._plan.sources
        resources = self._plan.resources
        dtype = self._plan.evaluation.dtype
        device = devices.choose_device(resources.device)
        fetcher = Fetcher(delete=resources.delete_downloads)
        try:
            files = CheckpointFiles(fetcher.fetch(lambda: self._plan.describe(source)), resources)
            files.require_key_applies()
            fit = memory.fit_model(files.shape, dtype, windows.room, conditions, resources)
            with (
                files.blaming_changes(),
                profiling_saved(files.outline, files.weights, dtype, device, fit) as profiler,
                ProgressBar(len(windows), "Measuring") as bar,
            ):
                measured = profiler.measure(windows.batch(), conditions, on_progress=bar.advance)
            files.contents.require_unchanged()
        finally:
            fetcher.release(source.address)
        require_passed(measured.checks, dtype, is_saved=False)
        return measured.values
