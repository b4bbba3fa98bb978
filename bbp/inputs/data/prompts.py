"""Prompts for a model to reply to, from a user's records or lines of text."""

import json
from collections.abc import Sequence

from bbp.core.declaring import option
from bbp.core.sources import DataSource
from bbp.inputs.data.conversations import BadConversation, conversation_of
from bbp.inputs.data.forms import rows_of
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.recipes import require_no_saved_list
from bbp.inputs.data.records import Row
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.transcripts import TemplateFault, transcribe

FIELDS = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "query", "input", "text")


def read_prompts(source: DataSource, named: Sequence[str], count: int, seed: int) -> ItemTexts:
    """Draw `count` prompts. Their values are those of a `Conversation`. The model's own are not written yet."""
    if source.form == "self":
        return ItemTexts(source.address, "replies", (), "its own prompts")
    fields = [name.casefold() for name in named]
    records = (_prompt(row, fields) for row in rows_of(source, [*named, *FIELDS], line_field="prompt"))
    rows, total = sample_of(records, count, seed, source.address)
    return ItemTexts(source.address, "replies", rows, f"a sample of its {total:,} prompts")


def _prompt(row: Row, named: list[str]) -> Row:
    record = {key: value for key, value in row.values.items() if value is not None}
    fields = [name for name in named if name in record] or [name for name in FIELDS if name in record][:1]
    if not named:  # a passage goes before its question, and Alpaca's input after its instruction
        fields = [x for x in ("context", "passage") if x in record and fields == ["question"]] + fields
        fields += ["input"] * (fields == ["instruction"] and "input" in record)
    require_no_saved_list(row, fields)
    if not fields or not (isinstance(turns := record[fields[0]], list) or all(type(record[x]) is str for x in fields)):
        has = f"The fields are: {', '.join(record)}"
        raise row.fault(f"no field holds a prompt or a conversation. Name it with {option('text_field')}. {has}")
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
