"""Writing a conversation out with a chat template, so that no message is lost.

Templates pass over what they do not know, without an error. So bbp writes each conversation a second time, with a
numbered mark in each of its texts. The marks show that every message has arrived, and where it stands.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

from bbp.core.errors import BbpError, first_line
from bbp.inputs.data.contents import SEPARATOR, Conversations
from bbp.inputs.data.tokenizer import Tokenizer

# It is no longer a mark if a template prints a list or an object as Python does, or encodes JSON a second time.
MARK = re.compile(r'(?:\x7f|\\u007f)([0-9]+)"?(?:\x7f|\\u007f)')
# If possible outside tags, which templates look for.
_UP_TO_LAST_CHARACTER = re.compile(r".*[^\s<>](?![^\s<>]{0,40}>)|.*\S", re.DOTALL)

Message = dict[str, Any]


class TemplateFault(Exception):
    """Says why a chat template cannot be used for a conversation, as a clause about the template."""

    def __init__(self, clause: str, lost: float = math.inf) -> None:
        super().__init__(clause)
        self.lost = lost  # how many of the conversation's texts did not arrive


@dataclass(frozen=True)
class Transcript:
    """A conversation as `write` gives it: the `text` of its `messages`, in the form that the template takes."""

    write: partial[str]
    messages: list[Message]
    text: str
    marked: list[Message]
    anchors: dict[int, tuple[int, str]]  # by a message's number, the place in `text` and the number of its last mark


def render(conversations: Conversations, tokenizer: Tokenizer) -> str:
    """Write conversations out as one text. Where every window gets a BOS, the template's is left out."""
    opening = "".join(tokenizer.loaded.convert_ids_to_tokens(list(tokenizer.opening)))
    texts = []
    for item in conversations.items:
        try:
            texts.append(transcribe(json.loads(item.json), tokenizer).text.removeprefix(opening))
        except TemplateFault as fault:
            raise BbpError(
                f"The chat template of {tokenizer.source} {fault}, in a conversation of {conversations.source}."
                f" Mend or remove the one that begins {item.json[:100]}"
            ) from None
    return SEPARATOR.join(texts)


def transcribe(
    conversation: dict[str, Any], tokenizer: Tokenizer, *, as_trained: bool = False, **further: bool
) -> Transcript:
    """Write a conversation out in the first form in which all of it arrives.

    `as_trained` is as for `chat_template`, and `further` are options of `apply_chat_template`.
    """
    options = {"tools": conversation.get("tools"), **conversation.get("chat_template_kwargs", {}), **further}
    template = tokenizer.chat_template(options["tools"], as_trained=as_trained)
    options["chat_template"] = template
    write = partial(tokenizer.chat, **options)
    faults = []
    for messages in _forms(conversation["messages"]):
        try:
            return _checked(write, messages)
        except TemplateFault as fault:
            faults.append(fault)
        except Exception as error:  # a template may raise anything
            faults.append(TemplateFault(f"refuses the messages ({first_line(error)[:120]})"))
    raise min(faults, key=lambda fault: fault.lost)


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the messages as they are, and then with their contents and their calls' arguments in the other forms."""
    tried = []
    for form in product((None, str, list), (None, dict, str), (False, True)):
        with suppress(ValueError):  # arguments that are no JSON
            if (changed := [_in_form(message, *form) for message in messages]) not in tried:
                tried.append(changed)
                yield changed


def _in_form(message: Message, content_type: type | None, arguments_type: type | None, has_null: bool) -> Message:
    def with_arguments(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments")
        wanted = arguments_type or (dict if given == "{}" else None)  # which can take no mark
        if given is None or wanted in (None, type(given)):
            return function
        return {
            **function,
            "arguments": json.loads(given) if type(given) is str else json.dumps(given, ensure_ascii=False),
        }

    content = message["content"]
    if content_type not in (None, type(content)):
        content = [{"type": "text", "text": content}] if content_type is list else "".join(x["text"] for x in content)
    if has_null and "tool_calls" in message and not message["content"]:
        content = None
    return _changed(message, content, with_arguments)


def _changed(message: Message, content: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """Copy a message, with another content, and with a change to the function of each call."""
    calls = [
        {**call, "function": change(call["function"])} if "function" in call else change(call)
        for call in message.get("tool_calls", ())
    ]
    return {**message, "content": content} | ({"tool_calls": calls} if calls else {})


def _checked(write: partial[str], messages: list[Message]) -> Transcript:
    marks: list[tuple[int, str]] = []
    marked = [_with_marks(message, number, marks) for number, message in enumerate(messages)]
    text = write(messages)
    unmarked, places = _without_marks(write(marked))
    if lost := [f"{what} of message {x + 1}" for mark, (x, what) in enumerate(marks) if what and mark not in places]:
        raise TemplateFault(f"leaves out {lost[0]}", len(lost))
    if unmarked != text and messages[0]["role"] == "system":  # templates cut switches such as /no_think out of it
        marked[0] = messages[0]
        unmarked, places = _without_marks(write(marked))
    if unmarked != text:
        raise TemplateFault("changes the content of a message in a way that bbp cannot follow", 0)
    anchors = {marks[mark][0]: (place, str(mark)) for mark, place in places.items()}
    return Transcript(write, messages, text, marked, anchors)


def _without_marks(text: str) -> tuple[str, dict[int, int]]:
    """Remove the marks from a text, and give the place where each first stood."""
    pieces = MARK.split(text)
    places: dict[int, int] = {}
    for mark, place in zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False):
        places.setdefault(int(mark), place)
    return "".join(pieces[::2]), places


def _with_marks(message: Message, number: int, marks: list[tuple[int, str]]) -> Message:
    """Mark a message's texts. Each adds to `marks` the message's `number`, and what it is if it must arrive."""

    def marked(text: Any, what: str, quote: str = "") -> Any:
        if not isinstance(text, str) or not (head := _UP_TO_LAST_CHARACTER.match(text)):
            return text
        marks.append((number, what))
        return f"{head[0]}\x7f{len(marks) - 1}{quote}\x7f{text[head.end() :]}"

    def marked_function(function: dict[str, Any]) -> dict[str, Any]:
        call = "the call (function_call or tool_calls)"
        changed = {"name": marked(function.get("name"), call)}
        if isinstance(arguments := function.get("arguments"), dict):
            changed["arguments"] = {key: marked(value, call) for key, value in arguments.items()}
        elif arguments not in (None, "{}"):
            changed["arguments"] = marked(arguments, call, '"')
        return function | changed

    role = "tool or observation" if message["role"] == "tool" else message["role"]
    what = "" if "tool_calls" in message else f"the content (role {role})"  # many drop the words before a call
    if isinstance(content := message["content"], list):
        content = [part | {"text": marked(part["text"], what)} for part in content]
    return _changed(message, marked(content, what), marked_function)
