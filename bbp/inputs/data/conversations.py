"""Conversations, from the layouts that data sets use to the one that chat templates take."""

import json
from typing import Any

from bbp.inputs.data.contents import Conversation

# Other names of the roles, in ShareGPT's and similar data.
ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("human", "prompter"), "user"),
}
CALLING_ROLES = ("function_call", "tool_call")  # of an assistant's turn whose text is the JSON of its calls
BESIDE_TURNS = ("system", "tools", "chat_template_kwargs", "chosen")


class BadConversation(Exception):
    """Says which part of a record cannot be read as a conversation."""


def conversation_of(turns: list[Any], record: dict[str, Any]) -> Conversation:
    """Make a conversation of a record's turns."""
    messages: list[dict[str, Any]] = []
    conversation: dict[str, Any] = {"messages": messages}
    try:
        for number, turn in enumerate(turns, 1):
            fault = f"message {number} must have a role, and as its content a text or calls in JSON"
            messages.append(_message({key: x for key, x in _decoded(turn).items() if x is not None}))
        fault = "tools must be a list of objects, and chat_template_kwargs an object"
        if tools := _decoded(record.get("tools") or None):
            conversation["tools"] = [_decoded(tool) for tool in tools]
        if options := _decoded(record.get("chat_template_kwargs") or None):
            conversation["chat_template_kwargs"] = {**options}
    except (LookupError, TypeError, AttributeError, ValueError):
        raise BadConversation(fault) from None
    if record.get("chosen") and messages[-1]["role"] != "assistant":
        raise BadConversation("the conversation lacks its answer, which is in chosen. Append that to it")
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    written = json.dumps(conversation, ensure_ascii=False, separators=(",", ":"))
    written.encode()  # JSON can spell half a character
    return Conversation(written)


def _decoded(value: Any) -> Any:
    """Decode a string of JSON, which is how tables keep objects of uneven shape."""
    return json.loads(value) if isinstance(value, str) else value


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role_field, content_field = ("role", "content") if "role" in turn else ("from", "value")
    role = turn.pop(role_field).strip().lower()
    if role in CALLING_ROLES:
        role = "assistant"
        turn["function_call"] = turn.pop(content_field)
    if calls := _decoded(turn.pop("function_call", None) or None):  # also OpenAI's older form
        turn["tool_calls"] = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
    if calls := _decoded(turn.pop("tool_calls", None) or None):
        turn["tool_calls"] = [{**call} for call in calls]
        turn.setdefault(content_field, "")
    content = turn.pop(content_field)
    if not isinstance(content, str) and not all(x["type"] == "text" and isinstance(x["text"], str) for x in content):
        raise TypeError("a message that is not text")
    return {"role": ROLES.get(role, role), "content": content, **turn}
