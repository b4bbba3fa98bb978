"""Conversations, from the layouts that data sets use to the one that chat templates take."""

import json
from typing import Any

from bbp.inputs.data.contents import Conversation

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}


def conversation_of(turns: list[Any], record: dict[str, Any]) -> Conversation:
    """Make a conversation of a record's turns.

    If they are not messages, this raises LookupError, TypeError, AttributeError or ValueError.
    """
    messages = [_message(_decoded(turn)) for turn in turns]
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    conversation: dict[str, Any] = {"messages": messages}
    if record.get("tools") and (tools := _decoded(record["tools"])):
        conversation["tools"] = [_without_nulls(_decoded(tool)) for tool in tools]
    written = json.dumps(conversation, ensure_ascii=False, separators=(",", ":"))
    written.encode()  # JSON can spell half a character
    return Conversation(written)


def _decoded(value: Any) -> Any:
    """Decode a string of JSON, which is how tables keep objects of uneven shape."""
    return json.loads(value) if isinstance(value, str) else value


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" not in turn:
        speaker = turn["from"].strip().lower()
        turn = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn["value"]}
    message: dict[str, Any] = _without_nulls(turn)
    if "tool_calls" in message:
        message.setdefault("content", "")
    role = message.pop("role")
    content = message.pop("content")
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)  # most templates would print the list itself
    if not isinstance(role, str) or not isinstance(content, str):
        raise TypeError("a message that is not text")
    return {"role": role, "content": content, **message}


def _without_nulls(value: Any) -> Any:
    """Remove null values. Parquet gives every object every key, and templates test whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
