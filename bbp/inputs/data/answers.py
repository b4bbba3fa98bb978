"""Records that mark their answers: conversations, prompts with completions, and token ids with labels."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.core.windows import PADDED_RUN
from bbp.inputs.data.conversations import BadConversation, conversation_of
from bbp.inputs.data.corpora import ALIASES
from bbp.inputs.data.forms import rows_of
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.recipes import LIST_FIELDS, require_no_saved_list
from bbp.inputs.data.records import Row

MASKS = ("assistant_masks", "completion_mask", "loss_mask")
PREFERENCES = ("chosen", "rejected", "kto_tag")
UNREAD = ("enable_thinking", "functions", "system_prompt")  # which some trainers give to the template
OTHER_ROLES = ("system", "developer", "user", "tool", "ipython", "environment")  # than the assistant
_TRAINING_FLAG = re.compile(
    r"(.*_)?(weight|train|training|trainable|learn|loss|label|mask|masked)(_.*)?"
)  # of a turn, in one trainer or another
IGNORED = -100
# The field of the prompt, what follows that, and the field of the answer.
_CORPORA = {"gsm8k": ("question", "\n", "answer"), "humaneval": ("prompt", "", "canonical_solution")}


def read_answers(source: DataSource, named: Sequence[str], count: int, seed: int) -> ItemTexts:
    """Check every record of a file, and draw `count` of them. `named` are the user's fields, if any.

    A record's values are `ids` and `is_answer`, or `prompt` and `completion`, or those of a `Conversation`. That
    also has `first`, the number of the first message that may be an answer, the numbers of any that are `skipped`, and
    perhaps `is_completion`.
    """
    fields = [name.casefold() for name in named]
    if source.form == "corpus":
        records = _corpus_records(source)
    else:
        records = (_record(row, fields) for row in rows_of(source, [*named, "prompt"]))
    rows, total = sample_of(records, count, seed, source.address)
    kinds = {"ids": "labelled tokens", "prompt": "completions", "messages": "assistant's turns"}
    description = f"the {kinds[next(iter(rows[0].values))]} in a sample of its {total:,} records"
    return ItemTexts(source.address, "answers", rows, description)


def _corpus_records(source: DataSource) -> Iterator[Row]:
    if (name := ALIASES.get(source.address, source.address)) not in _CORPORA:
        raise BbpError(
            f"{source.address} marks no answers. Leave out {option('answers_only')}, or give your own records,"
            f" {' or '.join(_CORPORA)}."
        )
    prompt, gap, answer = _CORPORA[name]
    for row in rows_of(source, [prompt]):
        yield row._replace(values={"prompt": row.values[prompt] + gap, "completion": row.values[answer]})


def _record(row: Row, named: list[str]) -> Row:
    record = {key: value for key, value in row.values.items() if value is not None}
    fields = named or (["prompt", "completion"] if "completion" in record and "input_ids" not in record else [])
    fields = fields or [name for name in LIST_FIELDS if name in record][:1]
    if not named:
        _require_nothing_unread(row, record)
    elif len(named) == 1 and named[0] in ("completion", *PREFERENCES) and not _has_own_prompt(record.get(named[0])):
        fields = [*[name for name in ("prompt", *LIST_FIELDS) if name in record][:1], *named]
    # Numbers in brackets may well be the answer to a question.
    require_no_saved_list(row, (x for x in fields if x == fields[0] or "{" in str(record.get(x))[:9]))
    try:
        *prompt, answer = (row.values[name] for name in fields)
        if prompt and isinstance(answer, str):
            gap = "" if fields[-1] in ("completion", *PREFERENCES) else "\n"  # those go on where their prompt stops
            return row._replace(values={"prompt": "\n".join(filter(None, prompt)) + gap, "completion": answer})
        answer = [answer] if isinstance(answer, dict | str) else answer
        if isinstance(answer[0], int):
            return row._replace(values=_labelled(row, fields[-1]))
        turns = [turn for part in prompt for turn in (part if isinstance(part, list) else [part])]
        conversation = json.loads(conversation_of([*turns, *answer], record).json)
    except BadConversation as fault:
        raise row.fault(f"in {' and '.join(fields)}, {fault}") from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise row.fault(
            f"{option('answers_only')} needs messages, a prompt and a completion, or input_ids with labels. Name other"
            f" fields with one {option('text_field')} each, the answer's last. The fields are: {', '.join(record)}"
        ) from None
    messages = conversation["messages"]
    first = conversation["first"] = len(messages) - len(answer)
    skipped = [number for number, message in enumerate(messages) if _is_skipped(row, message) and number >= first]
    extras = {"skipped": skipped, "is_completion": bool(prompt) and not skipped}
    return row._replace(values=conversation | {key: value for key, value in extras.items() if value})


def _has_own_prompt(answer: Any) -> bool:
    """Say whether one side of a preference is a whole conversation."""
    first = answer[0] if isinstance(answer, list) and answer else None
    return isinstance(first, dict) and first.get("role", first.get("from")) in ("system", "user", "human")


def _require_nothing_unread(row: Row, record: dict[str, Any]) -> None:
    """Refuse a record with a field by which some trainer would score it otherwise."""
    for name, value in record.items():
        is_flag = _TRAINING_FLAG.fullmatch(name) and "input_ids" not in record
        if name in PREFERENCES or (name == "label" and value in (0, 1) and "completion" in record):
            raise row.fault(
                f"{name} shows that this is preference data, in which not every answer is to be learned."
                f" Name the field to score with {option('text_field')}"
            )
        if name in UNREAD or (is_flag and name != "label" and (value == 0 or isinstance(value, list))):
            raise row.fault(
                f"some trainers heed the field {name}, and bbp does not. Put it into the messages, tools or"
                f" chat_template_kwargs, or to score the record without it, name the others with {option('text_field')}"
            )


def _is_skipped(row: Row, message: dict[str, Any]) -> bool:
    """Say whether this is an assistant's turn that is not to be learned. Refuse one that may be meant otherwise."""
    is_assistant = message["role"] == "assistant"
    if not is_assistant and message["role"] not in OTHER_ROLES:
        raise row.fault(
            f"bbp cannot tell if the role {message['role'][:40]!r} answers. Call it assistant, user or tool"
        )
    flags = {name: value for name, value in message.items() if _TRAINING_FLAG.fullmatch(name)}
    if "masked" in flags:  # torchtune's, which means the opposite
        flags["masked"] = not flags["masked"]
    for name, value in flags.items():
        if value not in (0, is_assistant) or (name == "mask" and is_assistant):
            raise row.fault(
                f"a turn of the {message['role']} has the {name} {repr(message[name])[:40]}. bbp scores the"
                " assistant's turns, whole and equally. Remove that field, or to leave a turn out, give it the number"
                " 0 as its weight"
            )
    return is_assistant and not all(flags.values())


def _labelled(row: Row, field: str) -> dict[str, list[int]]:
    record = row.values
    ids = record[field]
    _require_one_example(row, field)
    masks = [record[name] for name in MASKS if record.get(name)]
    for name in (x for x in (*MASKS, "labels", "attention_mask") if record.get(x)):
        if len(record[name]) != len(ids) or (name in MASKS and not set(record[name]) <= {0, 1}):
            raise row.fault(f"{name} must have one value for each token, which in a mask is 0 or 1")
    if not masks or record.get("labels"):
        if any(label not in (IGNORED, token) for label, token in zip(record["labels"], ids, strict=True)):
            raise row.fault(
                f"a label is neither {IGNORED} nor the token at its position. Give labels that are not shifted"
            )
        is_labelled = [label != IGNORED for label in record["labels"]]
        if any(label and not all(marks) for label, *marks in zip(is_labelled, *masks, strict=True)):
            given = " and ".join(name for name in MASKS if record.get(name))
            raise row.fault(f"labels has tokens that {given} leaves out, and trainers differ on those. Keep one field")
        masks = [is_labelled]
    columns = zip(ids, record.get("attention_mask") or [1] * len(ids), *masks, strict=True)
    kept = [(token, all(marks)) for token, is_real, *marks in columns if is_real]
    if not all(type(token) is int and 0 <= token < 2**31 for token, _ in kept):
        raise row.fault("token ids must be whole numbers from 0 to 2^31 - 1")
    if any(end == [(end[0][0], True)] * PADDED_RUN for end in (kept[:PADDED_RUN], kept[-PADDED_RUN:]) if end):
        raise row.fault(f"{field} has padding that would be scored. Add an attention_mask, or label it {IGNORED}")
    return {"ids": [token for token, _ in kept], "is_answer": [is_answer for _, is_answer in kept]}


def _require_one_example(row: Row, field: str) -> None:
    """Refuse any other list of numbers that could divide the tokens, since trainers mark borders in many ways."""
    length = len(row.values[field])
    is_real = row.values.get("attention_mask") or [1] * length
    for name, given in row.values.items():
        if name in (field, "labels", "special_tokens_mask", "offset_mapping", *MASKS):
            continue
        if not re.fullmatch(r"\[[][0-9,.\s-]*", written := str(given)):
            continue
        value = [float(x) for x in re.findall(r"-?[0-9]+(?:\.[0-9]+)?", written)]
        if len(value) == length:  # one for each token: they must be all the same, or count the tokens
            real = [x for x, counts in zip(value, is_real, strict=True) if counts]
            is_whole = set(real) == set(real[:1]) or real == [real[0] + x for x in range(len(real))]
        else:  # lengths or borders
            is_whole = set(value) <= {0, length, sum(map(bool, is_real))}
        if not is_whole:
            raise row.fault(
                f"{name} may divide the tokens into packed examples, which must not see each other."
                " Give one example in each record, or else remove that field"
            )
