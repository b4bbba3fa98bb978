"""Prompts for a model to reply to, from a user's records or lines of text."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.inputs.data import demo_text
from bbp.inputs.data.conversations import BadConversation, conversation_of
from bbp.inputs.data.forms import rows_of
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.recipes import require_no_saved_list
from bbp.inputs.data.records import Row
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.transcripts import TemplateFault, transcribe

FIELDS = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "query", "input", "text")
UNREAD = ("choices", "options", "system_prompt")  # which would be a part of the prompt


def read_prompts(source: DataSource, named: Sequence[str], count: int, seed: int) -> ItemTexts:
    """Draw `count` distinct prompts, each as a conversation. For self there are none, since the model writes them."""
    if source.form == "self":
        return ItemTexts(source.address, "replies", (), "self-written prompts")
    fields = [name.casefold() for name in named]
    if source.form == "corpus" and source.address in demo_text.NAMES:
        raise BbpError(f"{source.address} holds no prompts. Give {option('generate')} a file of them, or self.")
    seen = set[bytes]()  # a repeated prompt has the same reply, and would count as further evidence
    used = dict[str, None]()

    def distinct() -> Iterator[Row]:
        for row in rows_of(source, [*named, *FIELDS], line_field="prompt"):
            used.update(dict.fromkeys(of_row := fields or _evident_fields(row)))
            prompt = _prompt(row, of_row)
            if (digest := hashlib.sha256(json.dumps(prompt.values).encode()).digest()) not in seen:
                seen.add(digest)
                yield prompt

    rows, total = sample_of(distinct(), count, seed, source.address)
    return ItemTexts(
        source.address, "replies", rows, f"{len(rows):,} of {total:,} distinct prompts ({', '.join(used)})"
    )


def _evident_fields(row: Row) -> list[str]:
    """Give the field of the prompt, with any that are a part of it. A passage comes first, and an input last."""
    present = [name for name in (*FIELDS, "context", "passage", *UNREAD) if row.values.get(name) is not None]
    if not (main := [x for x in present if x in FIELDS][:1]) or not set(present).isdisjoint(UNREAD):
        raise row.fault(
            f"cannot tell which fields make the prompt. Name each with {option('text_field')}."
            f" The fields are: {', '.join(row.values)}"
        )
    if isinstance(row.values[main[0]], list):
        return main
    return list(dict.fromkeys(x for x in ("context", "passage", *main, "input") if x in present))


def _prompt(row: Row, fields: list[str]) -> Row:
    record = row.values
    require_no_saved_list(row, fields)
    turns = record.get(fields[0])
    for name in (x for x in fields if x not in record or not isinstance(record[x], str | None)):
        if len(fields) > 1 or not isinstance(turns, list):
            raise row.fault(f"{name} is missing, or is no text or conversation. The fields are: {', '.join(record)}")
    if not isinstance(turns, list):
        turns = [{"role": "user", "content": "\n".join(filter(None, map(record.get, fields)))}]
    try:
        conversation = json.loads(conversation_of(turns, record | {"chosen": None}).json) if turns else {"messages": []}
    except (BadConversation, UnicodeError) as fault:
        raise row.fault(f"in {fields[0]}, {fault}") from None
    messages = conversation["messages"]
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not (last := messages[-1]["content"]) or str(last).isspace():
        raise row.fault("the prompt is empty")
    return row._replace(values=conversation)


def prompt_tokens(row: Row, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Tokenize a prompt, with the chat template if there is one. Without one, only a single text can be a prompt."""
    [first, *others] = row.values["messages"]
    if not tokenizer.loaded.chat_template and not others and isinstance(first["content"], str):
        return tokenizer.with_opening(tokenizer.encode(first["content"]))
    try:
        transcript = transcribe(row.values, tokenizer, add_generation_prompt=True)
    except TemplateFault as fault:
        raise row.fault(f"the chat template of {tokenizer.source} {fault}") from None
    return tokenizer.with_opening(tokenizer.encode(transcript.text))
