"""Having a run's last checkpoint write replies, which then are windows of answer tokens like any others."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.core.declaring import option
from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import USUAL_PROMPTS, Evaluation
from bbp.core.windows import Items, Window
from bbp.inputs.checkpoints.formats.files import read_json
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.prompts import prompt_tokens
from bbp.inputs.data.records import Row
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.transcripts import MARK, transcribe
from bbp.measure.measuring import loaded_alone
from bbp.measure.planning import Plan
from bbp.measure.progress import ProgressBar
from bbp.stats.replies import stops

if TYPE_CHECKING:
    from bbp.engine.passes.generation import Start
    from bbp.engine.profiler import Profiler

LONGEST_QUESTION = 48  # tokens of a user's turn that the model writes
LONGEST_BEGINNING = 16  # tokens of a text that a model with no chat template goes on from

Prompt = tuple[int, ...]


def write(profiler: "Profiler", starts: Sequence["Start"], ends: Collection[int], title: str) -> list[list[int]]:
    """Generate within the profiler's memory budget, under a progress bar."""
    from bbp.engine.passes.generation import generate

    with ProgressBar(len(starts), title) as bar:
        return generate(profiler.model, starts, ends, profiler.spare_memory, bar.advance)


def split_reply(window: Window) -> tuple[Prompt, list[int]]:
    """Give the prompt and the reply of a window that `Writer.replies` has made."""
    ids = window.sequences[0].tolist()
    start = window.scored[0][0] + 1
    return tuple(ids[:start]), ids[start:]


class Writer:
    """The last checkpoint of a plan, as a writer of prompts and replies. It can write while `loaded` lasts."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer) -> None:
        self._plan = plan
        self._tokenizer = tokenizer
        self._source = plan.sources[-1]
        self._profiler: Profiler | None = None
        self.is_chat = bool(tokenizer.loaded.chat_template)

    @cached_property
    def ends(self) -> frozenset[int]:
        """The tokens that end a reply, by the tokenizer, the config and the generation settings."""
        snapshot = self._plan.describe(self._source)
        paths = [snapshot.config, *(x / "generation_config.json" for _, x in snapshot.tokenizer_places)]
        given = [self._tokenizer.loaded.eos_token_id, *(read_json(x).get("eos_token_id") for x in paths if x.exists())]
        return frozenset(token for x in given if x is not None for token in np.ravel(x).tolist())

    def require_ends(self) -> None:
        if not self.ends:
            raise BbpError(
                f"{self._source.address} has no end token, so bbp cannot tell when a reply stops. Set eos_token_id in"
                f" its generation_config.json, or name a tokenizer that has one with {option('tokenizer')}."
            )

    def signature(self, address: str) -> str:
        """Give what changes with the weights at an address, or with their dtype. No file is read for it."""
        try:
            snapshot = self._plan.describe(replace(self._source, address=address))
            files = snapshot.commit or [x for group in snapshot.groups for x in group.signatures.values()]
        except (BbpError, OSError):
            return ""
        return f"{files} {self._plan.evaluation.dtype}"

    def has_stopped(self, window: Window) -> bool:
        return stops(split_reply(window)[1], self.ends)

    def facts(self, items: Items) -> dict[str, Any]:
        """Give what is stored with its replies: who wrote them, the end tokens, and how many replies reach one."""
        address = self._source.address
        ended = sum(map(self.has_stopped, items.contents))
        return {
            "writer": address,
            "signature": self.signature(address),
            "end_tokens": sorted(self.ends),
            "ended": ended,
        }

    @cached_property
    def _context(self) -> int:
        return self._plan.model[0].context or 2**31

    @contextmanager
    def loaded(self) -> Iterator[None]:
        with loaded_alone(self._plan, self._source, LONGEST_QUESTION, ()) as self._profiler:
            try:
                yield
            except CheckpointError as error:
                raise CheckpointError(
                    f"{self._source.name} cannot write the replies. {error} If it has diverged, use an earlier one."
                ) from error

    def windows(self, prompts: ItemTexts, settings: Evaluation, *, may_write: bool) -> Items:
        """Write the greedy reply to each prompt, or to some of the model's own.

        Unless it `may_write`, this only checks the prompts.
        """
        self.require_ends()
        seed = settings.text_seeds[0]
        rows = sorted(prompts.rows, key=lambda row: row.number)
        given = list(map(self.tokens_of, rows))
        if may_write:
            with self.loaded():
                windows = self.replies(
                    given or self.own_prompts(settings.items or USUAL_PROMPTS, seed), settings.new_tokens
                )
        else:
            windows = [_window(prompt, [min(self.ends)]) for prompt in given or [self.first_tokens]]
        return Items.of("answers", seed, [row.number for row in rows] or range(1, len(windows) + 1), windows)

    def tokens_of(self, row: Row) -> Prompt:
        ids = prompt_tokens(row, self._tokenizer)
        if len(ids) > self._context:
            raise row.fault(f"the prompt has {len(ids):,} tokens, and the model's context is {self._context:,}")
        if max(ids) >= self._plan.model[0].vocabulary:
            raise row.fault(f"token {max(ids):,} is outside the model's vocabulary. Check {option('tokenizer')}")
        return ids

    @property
    def first_tokens(self) -> Prompt:
        """What a text begins with, for a model with no chat template."""
        usual = [x for x in (self._tokenizer.loaded.bos_token_id, *sorted(self.ends)) if x is not None][:1]
        return self._tokenizer.opening or tuple(usual or self._tokenizer.encode("\n"))

    def own_prompts(self, count: int, seed: int, wordings: Sequence[str] = ("{}",)) -> list[Prompt]:
        """Sample prompts: users' turns, each put into one of the `wordings`, or else the beginnings of texts."""
        if not self.is_chat:
            limit = min(LONGEST_BEGINNING, self._context // 4)
            beginnings = self._sample([self.first_tokens] * count, limit, 1, seed, (), "Writing prompts")
            return [(*self.first_tokens, *x) for x in beginnings]
        tokenizer = self._tokenizer
        transcript = transcribe({"messages": [{"role": "user", "content": "?"}]}, tokenizer, add_generation_prompt=True)
        before, _, after = MARK.split(transcript.write(transcript.marked))[:3]
        header = tokenizer.with_opening(tokenizer.encode(before.removesuffix("?").rstrip(" ")))
        ends = {*self.ends, *tokenizer.encode(after.lstrip(" "))[:1]}
        limit = min(LONGEST_QUESTION, (self._context - len(header)) // 8)
        turns = self._sample([header] * (count + count // 3), limit, 1, seed, ends, "Writing prompts")
        turns.sort(key=lambda turn: not ends.intersection(turn))  # whole ones first
        texts = (
            tokenizer.loaded.decode([x for x in turn if x not in ends], skip_special_tokens=True) for turn in turns
        )
        distinct = filter(None, dict.fromkeys(text.replace("\x7f", "").strip() for text in texts))  # that is a mark
        asked = (wording.format(text) for wording, text in zip(cycle(wordings), distinct))
        rows = (Row("its own prompt", 0, {"messages": [{"role": "user", "content": text}]}) for text in asked)
        if not (prompts := [x for row in rows if len(x := prompt_tokens(row, tokenizer)) < self._context]):
            raise BbpError(f"The model writes no prompt that fits its context. Give some with {option('generate')}.")
        return prompts[:count]

    def replies(self, prompts: Sequence[Prompt], limit: int, temperature: float = 0, seed: int = 0) -> list[Window]:
        written = self._sample(prompts, limit, temperature, seed, self.ends, "Writing replies")
        return list(map(_window, prompts, written))

    def limit_after(self, prompt: Sequence[int], new_tokens: int) -> int:
        """Give the most tokens that a reply can have, within the model's context."""
        return min(new_tokens, self._context + 1 - len(prompt))

    def _sample(
        self, prompts: Sequence[Prompt], limit: int, temperature: float, seed: int, ends: Collection[int], title: str
    ) -> list[list[int]]:
        from bbp.engine.passes.generation import Start

        assert self._profiler
        starts = [
            Start(prompt, self.limit_after(prompt, limit), temperature=temperature, seed=(seed, len(prompt), number))
            for number, prompt in enumerate(prompts)
        ]
        return write(self._profiler, starts, ends, title)


def _window(prompt: Prompt, reply: Sequence[int]) -> Window:
    return Window((np.array([*prompt, *reply], np.int64),), (np.arange(len(reply)) + len(prompt) - 1,))
