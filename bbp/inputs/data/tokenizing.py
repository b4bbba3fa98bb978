"""From items to windows: their token ids, and which of the predictions count."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any

import numpy as np

from bbp.core.declaring import option
from bbp.core.errors import BbpError, first_line
from bbp.core.settings import LONGEST_WINDOW, MOST_POSITIONS, Evaluation
from bbp.core.windows import Items, Window
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.records import Row
from bbp.inputs.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_CHOICES = 256
LONGEST_ITEM = 1_000_000  # characters
# By default, bbp takes at least so many records with answers, and more until they hold so many tokens.
FEWEST_RECORDS = 18
ENOUGH_TOKENS = 8_192
_MARK = "\ue000"  # a private character, which stands for a message's content


def tokenize_items(texts: ItemTexts, tokenizer: Tokenizer | None, context: int | None, settings: Evaluation) -> Items:
    """Make windows that fit into a model's `context`, in the order of their source."""
    windows: list[tuple[Row, Window]] = []
    unanswered: list[Row] = []
    tokens = 0
    for row in texts.rows:
        if (
            texts.kind == "answers"
            and not settings.items
            and len(windows) >= FEWEST_RECORDS
            and tokens >= ENOUGH_TOKENS
        ):
            break
        if len(row.values.get("pairs", ())) > MOST_CHOICES:
            raise row.fault(f"the item has more than {MOST_CHOICES} choices, which is bbp's limit")
        if len(written := json.dumps(row.values, ensure_ascii=False)) > LONGEST_ITEM and "ids" not in row.values:
            raise row.fault(f"the item has more than {LONGEST_ITEM:,} characters, which is bbp's limit")
        if re.search("[\ud800-\udfff]", written):  # JSON can spell half a character
            raise row.fault("the text is broken")
        if "ids" in row.values:
            window = _answer_window(row.values["ids"], row.values["is_answer"], context, settings)
        elif tokenizer is None:
            raise BbpError(f"{texts.source} needs a tokenizer. Pass {option('tokenizer')}.")
        elif texts.kind == "task":
            window = _task_window(row, tokenizer, context)
        else:
            window = _answer_window(*_answer_tokens(row, tokenizer), context, settings)
        if not len(window.scored[0]):
            unanswered.append(row)
            continue
        if (size := len(window.rows[0]) * window.longest) > LONGEST_WINDOW:
            raise row.fault(f"the item has {size:,} tokens in all its choices, and bbp's limit is {LONGEST_WINDOW:,}")
        if (tokens := tokens + size) > MOST_POSITIONS:
            raise BbpError(
                f"The items of {texts.source} are over the limit of {MOST_POSITIONS:,} tokens. Lower {option('items')}."
            )
        windows.append((row, window))
    if unanswered:
        length = min(settings.length, context or settings.length)
        reach = f"no answer in the first {length:,} tokens ({option('length')})"
        if not windows:
            raise BbpError(
                f"The records of {texts.source} have {reach}. In a conversation, its role must be assistant."
            )
        log.warning(f"Left out {len(unanswered):,} of the drawn records, such as {unanswered[0].where}, with {reach}.")
    windows.sort(key=lambda pair: pair[0].number)
    return Items.of(texts.kind, settings.text_seeds[0], [row.number for row, _ in windows], [x for _, x in windows])


def _task_window(row: Row, tokenizer: Tokenizer, context: int | None) -> Window:
    """Tokenize as lm-evaluation-harness does, so that the intact scores are its scores."""
    loaded = tokenizer.loaded
    bos = next(iter(tokenizer.opening), None)
    sequences = []
    scored = []
    for before, continuation in row.values["pairs"]:
        start = tokenizer.encode(before.rstrip())
        whole = tokenizer.encode(before + continuation)
        answer = whole[len(start) :]
        if not start or bos not in (None, start[0]):  # the first token needs something before it
            start.insert(0, next((x for x in (bos, loaded.bos_token_id, loaded.eos_token_id) if x is not None), -1))
        if start[0] < 0 or not answer:
            raise row.fault("the context or a continuation has no token of its own")
        if context and len(answer) > context:
            raise row.fault(f"a continuation has {len(answer):,} tokens, and the model's context is {context:,}")
        sequences.append(np.array([*start, *answer][-(context + 1) if context else 0 :], np.int64))
        scored.append(np.arange(len(sequences[-1]) - 1)[-len(answer) :])
    gold, characters = (tuple(row.values.get(key, ())) for key in ("gold", "characters"))
    return Window(tuple(sequences), tuple(scored), gold, characters)


def _answer_window(ids: list[int], is_answer: list[bool], context: int | None, settings: Evaluation) -> Window:
    """Keep a record's beginning, up to its last answer token that is within reach."""
    scored = np.flatnonzero(is_answer[1 : min(settings.length, context or settings.length) + 1])
    return Window((np.array(ids[: scored.max(initial=0) + 2], np.int64),), (scored,))


def _answer_tokens(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Tokenize a record, and mark its answers. A token across an answer's start counts, but none across its end."""
    if "prompt" in row.values:
        text = row.values["prompt"] + row.values["completion"]
        spans = [(len(row.values["prompt"]), len(text))]
    else:
        try:
            text = tokenizer.chat(row.values["messages"], row.values.get("tools"))
            spans = list(_assistant_spans(text, row.values, tokenizer))
        except BbpError:
            raise
        except Exception as error:  # a template may raise anything
            raise row.fault(f"bbp cannot find the answers with the chat template ({first_line(error)[:120]})") from None
    ids = tokenizer.encode(text)
    is_answer = np.zeros(len(ids), bool)
    for span in spans:
        first, end = (len(commonprefix([tokenizer.encode(text[:place]), ids])) for place in span)  # noqa: RUF071
        is_answer[first:end] = True
    opening = [] if (bos := next(iter(tokenizer.opening), None)) in (None, *ids[:1]) else [bos or 0]
    return [*opening, *ids], [False] * len(opening) + is_answer.tolist()


def _assistant_spans(text: str, record: dict[str, Any], tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Find the characters of each assistant's turn in a written conversation: after its header, and with its ending."""
    messages = record["messages"]
    tools = record.get("tools")
    if (marked := tokenizer.marked_spans(messages, tools)) is not None:
        skipped = sum(message["role"] == "assistant" for message in messages[: record["first"]])
        yield from marked[skipped:]
        return
    for index in (x for x in range(record["first"], len(messages)) if messages[x]["role"] == "assistant"):
        header = _MARK
        with suppress(Exception):  # some templates refuse a conversation that is empty, or has only a system prompt
            header = tokenizer.chat(messages[:index], tools, add_generation_prompt=True)
        if (so_far := tokenizer.chat(messages[: index + 1], tools)).startswith(header) and text.startswith(so_far):
            yield len(header), len(so_far)
            continue
        # This template writes a turn otherwise when it is the last, so a mark in place of its content finds it.
        with_mark = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        before, after = tokenizer.chat(with_mark, tools).split(_MARK)
        ending = tokenizer.chat(with_mark[: index + 1], tools).split(_MARK)[1]
        if not text.endswith(after):
            raise ValueError("what follows a turn depends on its content")
        start = len(header) if text.startswith(header) else len(commonprefix([before, text]))  # noqa: RUF071
        yield start, len(text) - len(after) + len(commonprefix([ending, after]))  # noqa: RUF071
