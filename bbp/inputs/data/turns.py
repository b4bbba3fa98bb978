"""Finding the answers in a written conversation: the assistant's turns, after their headers and with their endings.

Unless the template marks them itself, a turn starts where the generation prompt would stop, and ends where a
conversation would that ended with it. Both are read off a short excerpt, from a message's mark onwards. So it does not
matter how the template rewrites earlier turns, and the time is proportional to the number of turns.
"""

import re
from collections.abc import Iterable
from itertools import accumulate, takewhile
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import first_line
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.transcripts import MARK, TemplateFault, Transcript, transcribe

_TAG = re.compile(r"\s*(<[^<>\s]*>|\[[^][\s]*])(\s*)")  # how special tokens are spelled
_PART_OF_A_TAG = re.compile(r"(<[^<>\s]{0,40}|\[[^][\s]{0,40})\Z")


def has_trls_template(record: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Say whether a record is written with the template that TRL puts in place of the model's own."""
    return "messages" in record and "is_completion" not in record and bool(tokenizer.training_template)


def answer_tokens(record: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Tokenize a conversation of `read_answers`, and say of each token whether it belongs to an answer."""
    transcript = transcribe(record, tokenizer, as_trained=has_trls_template(record, tokenizer))
    first = record["first"]
    turns = [number for number, message in enumerate(record["messages"]) if message["role"] == "assistant"]
    unwanted = {*range(first), *record.get("skipped", ())}
    try:
        if "is_completion" in record:
            return _completion_tokens(transcript, first, tokenizer)
        if (marked := _marked_spans(transcript, tokenizer)) is None:
            spans = list(map(_TurnFinder(transcript).span, (x for x in turns if x not in unwanted)))
        else:
            spans = _outside(marked, transcript, unwanted.intersection(turns))
    except Exception as error:  # a template may raise anything
        raise TemplateFault(f"does not show where the answers are ({first_line(error)[:120]})") from None
    return tokenizer.encode_marked(transcript.text, _within(spans, transcript.text))


def _completion_tokens(transcript: Transcript, first: int, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Mark all from the first token that the prompt alone does not have, as TRL does."""
    prompt = transcript.write(transcript.messages[:first], add_generation_prompt=True)
    if max((at for x, (at, _) in transcript.anchors.items() if x < first), default=0) > _shared(
        prompt, transcript.text
    ):
        raise ValueError("it rewrites the prompt once the completion follows, so save both as messages")
    ids = tokenizer.encode(transcript.text)
    shared = len(commonprefix([tokenizer.encode(prompt), ids]))  # noqa: RUF071
    return ids, [False] * shared + [True] * (len(ids) - shared)


def _within(spans: Iterable[tuple[int, int]], text: str) -> NDArray[np.bool_]:
    is_within = np.zeros(len(text), bool)
    for start, end in spans:
        is_within[start:end] = True
    return is_within


def _marked_spans(transcript: Transcript, tokenizer: Tokenizer) -> list[tuple[int, int]] | None:
    from transformers.utils.chat_template_utils import render_jinja_template

    options = tokenizer.loaded.special_tokens_map | transcript.write.keywords
    if not re.search(r"\{%-?\s*generation\s*-?%\}", options["chat_template"]):
        return None
    rendered: Any = render_jinja_template([transcript.messages], return_assistant_tokens_mask=True, **options)
    return list(rendered[1][0])


def _outside(spans: list[tuple[int, int]], transcript: Transcript, turns: set[int]) -> list[tuple[int, int]]:
    """Leave out the spans that touch any of these turns."""
    if not turns:
        return spans
    is_in_turn = _within(map(_TurnFinder(transcript).span, turns), transcript.text)
    return [(start, end) for start, end in spans if not is_in_turn[start:end].any()]


class _TurnFinder:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._text = transcript.text
        self._system = list(takewhile(lambda message: message["role"] == "system", transcript.marked))
        roles = [message["role"] for message in transcript.marked]
        self._last_user = _latest(role == "user" for role in roles)
        self._last_assistant = _latest(role == "assistant" for role in roles)
        self._last_anchored = _latest(x in transcript.anchors and role != "system" for x, role in enumerate(roles))
        after_question = self._example(["user"])[-1]
        prompt = self._example(["user"], add_generation_prompt=True)[-1]
        *_, between, _, self._ending = self._example(["user", "assistant"])
        self._prompt = prompt[_shared(prompt, after_question) :]
        # A template may have no generation prompt, or always write one.
        self._missing_prompt = (
            "" if self._prompt else between[_shared(between, prompt) :].removesuffix("So").rstrip(" ")
        )
        self._always_prompts = not self._prompt and bool(prompt.strip()) and self._ending.endswith(prompt)

    def span(self, number: int) -> tuple[int, int]:
        """Give the first character of the assistant's message with this number, and the one after its last."""
        start = self._start(number)
        end = self._end(number)
        if not start <= self._transcript.anchors.get(number, (start, ""))[0] <= end:
            raise ValueError(f"message {number + 1} is not where its turn is")
        return start, end

    def _start(self, number: int) -> int:
        place, prompt = self._rest(number, add_generation_prompt=True)
        header = self._prompt or self._missing_prompt
        prompt += self._missing_prompt
        shared = self._shared_at(place, prompt)
        if number == len(self._system) or (shared < len(prompt) and shared <= len(prompt.removesuffix(header))):
            # The assistant speaks first, or the template ends the message before otherwise when that is the last.
            if not (prompt := header.lstrip()):
                raise ValueError(f"message {number + 1} has no header")
            place = self._text.index(prompt.partition("\n")[0], place)
            shared = self._shared_at(place, prompt)
        # A prompt that opens a thought may meet a turn without one. TRL then draws the border so.
        if prompt.endswith("\n<think>\n") and shared == len(prompt) - 1:
            return place + shared - len("<think>")
        return place + shared + (prompt.endswith("<think>\n") and self._text.startswith("\n</", place + shared))

    def _end(self, number: int) -> int:
        place, rest = self._rest(number + 1)
        shared = self._shared_at(place, rest)
        body = len(rest.removesuffix(self._ending))
        is_alike = shared == len(rest) or bool(rest[body:shared].strip())
        # With no ending of its own, as in GLM, a turn ends with the token that begins the next.
        if (not is_alike or not self._ending or self._always_prompts) and (
            tag := _TAG.match(self._text, place + min(shared, body))
        ):
            return tag.end(2 if self._ending else 1)
        if not is_alike:
            raise ValueError(f"the end of message {number + 1} depends on what follows it")
        return place + shared

    def _rest(self, count: int, **options: bool) -> tuple[int, str]:
        """Give the place of the last mark in the first `count` messages, and what would follow it if they were all."""
        if (anchored := self._last_anchored[count]) < 0:
            is_empty = count == len(self._system)
            return 0, "" if is_empty else self._transcript.write(self._transcript.messages[:count], **options)
        user = self._last_user[anchored + 1]
        marked = self._transcript.marked
        first = max(user + 1, self._last_assistant[anchored + 1], len(self._system))
        excerpt = [*self._system, *marked[max(user, 0) : user + 1], *marked[first:count]]
        place, mark = self._transcript.anchors[anchored]
        pieces = MARK.split(self._transcript.write(excerpt, **options))
        return place, "".join(pieces[2 * pieces[1::2].index(mark) + 2 :: 2])

    def _example(self, roles: list[str], **options: bool) -> list[str]:
        """Write a short conversation, and split it at the mark that ends each message."""
        messages = self._transcript.messages
        text = "So\x7f0\x7f"
        content = [{"type": "text", "text": text}] if any(type(x["content"]) is list for x in messages) else text
        # The template may need the other fields that these messages have, such as one for reasoning.
        like = {x["role"]: {key: "" for key in x if isinstance(x[key], str)} for x in messages}
        example = [{**like.get(role, {}), "role": role, "content": content} for role in roles]
        return MARK.split(self._transcript.write(example, **options))

    def _shared_at(self, place: int, text: str) -> int:
        return _shared(text, self._text[place : place + len(text)])


def _latest(are_wanted: Iterable[bool]) -> list[int]:
    """Give for each count of messages the number of the last wanted one among them, or -1."""
    return list(accumulate((x if is_wanted else -1 for x, is_wanted in enumerate(are_wanted)), max, initial=-1))


def _shared(text: str, other: str) -> int:
    """Count the characters with which both begin. Two different special tokens share none."""
    common = commonprefix([text, other])  # noqa: RUF071
    return len(text if common == text else _PART_OF_A_TAG.sub("", common))
