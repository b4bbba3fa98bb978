"""From items to windows: their token ids, and which of the predictions count."""

import json
import logging
import re
from contextlib import suppress
from functools import cache, partial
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
from bbp.inputs.data.transcripts import TemplateFault
from bbp.inputs.data.turns import answer_tokens, has_trls_template

log = logging.getLogger(__name__)

MOST_CHOICES = 256
LONGEST_ITEM = 1_000_000  # characters
# By default, bbp takes at least so many records with answers, and more until they hold so many tokens.
FEWEST_RECORDS = 18
ENOUGH_TOKENS = 8_192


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
        # A context that the choices share counts once.
        parts = {id(x): x for pair in row.values.get("pairs", ()) for x in pair}.values() or [row.values]
        written = "".join({json.dumps(x, ensure_ascii=False) for x in parts})
        if len(written) > LONGEST_ITEM and "ids" not in row.values:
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
        reach = f"no answer, or none in the first {length:,} tokens ({option('length')})"
        if not windows:
            raise BbpError(f"The records of {texts.source} have {reach}.")
        log.warning(f"Left out {len(unanswered):,} of the drawn records, such as {unanswered[0].where}, with {reach}.")
    windows.sort(key=lambda pair: pair[0].number)
    return Items.of(texts.kind, settings.text_seeds[0], [row.number for row, _ in windows], [x for _, x in windows])


def _task_window(row: Row, tokenizer: Tokenizer, context: int | None) -> Window:
    """Tokenize as lm-evaluation-harness does, so that the intact scores are its scores."""
    loaded = tokenizer.loaded
    prefix = [x for x in (loaded.bos_token_id, loaded.eos_token_id) if x is not None][:1]
    encode = cache(tokenizer.encode)
    sequences = []
    scored = []
    for given, continuation in row.values["pairs"]:
        before = given if isinstance(given, str) else _as_chat(row, given, tokenizer)
        own = encode(before.rstrip())
        answer = encode(before + continuation)[len(own) :]
        opening = [] if prefix and own[:1] == prefix else tokenizer.opening
        # The first token needs something before it.
        start = [*opening, *own] if own else prefix or list(opening)
        if not start or not answer:
            raise row.fault("the context or a continuation has no token of its own")
        if context and len(answer) > context:
            raise row.fault(f"a continuation has {len(answer):,} tokens, and the model's context is {context:,}")
        sequences.append(np.array([*start, *answer][-(context + 1) if context else 0 :], np.int64))
        scored.append(np.arange(len(sequences[-1]) - 1)[-len(answer) :])
    gold, characters = (tuple(row.values.get(key, ())) for key in ("gold", "characters"))
    return Window(tuple(sequences), tuple(scored), gold, characters, row.values.get("is_normalized", False))


def _as_chat(row: Row, chat: dict[str, Any], tokenizer: Tokenizer) -> str:
    """Write an item's messages out as the harness does, which drops the system prompt if the template takes none."""
    options = {"add_generation_prompt": chat["prompts"], "continue_final_message": not chat["prompts"]}
    write = partial(tokenizer.chat, chat_template=tokenizer.chat_template(), **options)
    with suppress(Exception):
        return write(chat["messages"])
    try:
        return write([message for message in chat["messages"] if message["role"] != "system"])
    except Exception as error:  # a template may raise anything
        raise row.fault(
            f"the chat template of {tokenizer.source} refuses the item ({first_line(error)[:120]})"
        ) from None


def _answer_window(ids: list[int], is_answer: list[bool], context: int | None, settings: Evaluation) -> Window:
    """Keep a record's beginning, up to its last answer token that is within reach."""
    scored = np.flatnonzero(is_answer[1 : min(settings.length, context or settings.length) + 1])
    return Window((np.array(ids[: scored.max(initial=0) + 2], np.int64),), (scored,))


def _answer_tokens(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """Tokenize a record and mark its answers, as TRL's SFTTrainer does."""
    loaded = tokenizer.loaded
    if "messages" in row.values:
        try:
            ids, is_answer = answer_tokens(row.values, tokenizer)
        except TemplateFault as fault:
            raise row.fault(f"the chat template of {tokenizer.source} {fault}") from None
        whole = ids if has_trls_template(row.values, tokenizer) else list(tokenizer.with_opening(ids))
        return whole, [False] * (len(whole) - len(ids)) + is_answer
    prompt = row.values["prompt"]
    end = loaded.eos_token or ""
    has_bos = bool(loaded.bos_token) and prompt.startswith(loaded.bos_token)
    texts = [prompt, prompt + row.values["completion"].removesuffix(end) + end]
    before, ids = loaded(texts, add_special_tokens=not has_bos, verbose=False)["input_ids"]
    shared = len(commonprefix([before, ids]))  # noqa: RUF071
    return ids, [False] * shared + [True] * (len(ids) - shared)
