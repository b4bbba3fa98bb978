"""Which predictions a block changes: the work behind `bbp explain`. Nothing is stored."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.checks import require_passed
from bbp.core.errors import BbpError
from bbp.core.interventions import Condition, Intervention, conditions_of
from bbp.core.settings import Evaluation, Resources
from bbp.core.windows import Items, Window, Windows, require_fit
from bbp.inputs.checkpoints.sources import one_checkpoint
from bbp.inputs.data.reading import TextReader
from bbp.measure.measuring import loaded_alone
from bbp.measure.planning import Plan
from bbp.measure.progress import ProgressBar
from bbp.measure.unused import refuse_unused, unused_options
from bbp.measure.windows import WindowCutter
from bbp.measure.writing import split_reply, write
from bbp.stats.replies import loops, stops

CONTEXT_TOKENS = 12  # shown before a prediction
QUESTION_TOKENS = 32  # shown before an item's choices
SKIPS = ("bypass", "span", "attention", "mlp")  # the interventions that a model can write under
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


@dataclass(frozen=True)
class Replies:
    """What the model writes without a block, or intact if that is None, and the shares of the replies that do what."""

    block: int | None
    stops: float
    loops: float
    same: float
    replies: list[str]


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
        condition = self._at(block)
        windows = self._windows()
        decode = partial(self._cutter.tokenizer.loaded.decode, **_AS_IT_IS)
        batch = windows.batch()
        values = self._measure(windows, [condition])[condition]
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
            change = self._change(condition, values, (window, position), word)
            place = ChangedPosition(window, position, context, truth, change, line)
            places.setdefault(windows.starts[window] + position if is_text else index, place)
        return list(places.values()), float(is_changed.mean(dtype=np.float64))

    def writing(self, block: int | None) -> tuple[list[str], list[Replies]]:
        """Give the prompts, and the model's free replies: intact, and without each block or only this one."""
        from bbp.engine.passes.generation import after_departures

        if self._intervention.name not in SKIPS:
            raise BbpError(f"--generate takes only the interventions {', '.join(SKIPS)}.")
        conditions = self._conditions if block is None else [self._at(block)]
        windows = self._windows()
        assert isinstance(windows, Items)
        writer = self._cutter.writer
        prompts, intact = zip(*map(split_reply, windows.contents), strict=True)
        limits = [writer.limit_after(x, self._plan.evaluation.new_tokens) for x in prompts]
        with loaded_alone(self._plan, self._plan.sources[0], windows.room, conditions) as profiler:
            tokens = {x: values["token"] for x, values in self._sweep(profiler, windows, conditions).items()}
            go_on = partial(write, profiler, ends=writer.ends, title="Writing without each block")
            changed = after_departures(prompts, intact, limits, tokens, writer.ends, go_on)
        decode = partial(self._cutter.tokenizer.loaded.decode, **_AS_IT_IS)
        return [decode(x) for x in prompts], [
            Replies(
                condition.block if condition else None,
                float(np.mean([stops(x, writer.ends) for x in replies])),
                float(np.mean(list(map(loops, replies)))),
                float(np.mean(list(map(operator.eq, replies, intact)))),
                [decode(x) for x in replies],
            )
            for condition, replies in [(None, intact), *changed.items()]
        ]

    def _at(self, block: int) -> Condition:
        every = replace(self._intervention, ends=True).conditions(self._plan.layout.blocks)
        if not 0 <= block < len(every):
            raise BbpError(f"--block must be from 0 to {len(every) - 1} for this model.")
        if block in self._plan.layout.image_blocks:
            raise BbpError(f"Block {block} attends to images, and never runs on text. Choose another --block.")
        return every[block]

    def _windows(self) -> Windows:
        refuse_unused(unused_options(self._plan, self._cutter.used_before_writing()))
        [(windows, _)] = self._cutter.windows().values()
        return windows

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
        with loaded_alone(self._plan, self._plan.sources[0], windows.room, conditions) as profiler:
            return self._sweep(profiler, windows, conditions)

    def _sweep(self, profiler: Any, windows: Windows, conditions: Sequence[Condition]) -> dict[Condition, Any]:
        with ProgressBar(len(windows), "Measuring") as bar:
            measured = profiler.measure(windows.batch(), conditions, on_progress=bar.advance)
        require_passed(measured.checks, self._plan.evaluation.dtype, is_saved=False)
        return dict(measured.values)
