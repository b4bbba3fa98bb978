"""Records that mark their answers: conversations, prompts with completions, and token ids with labels."""

import json
from collections.abc import Iterator, Sequence

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.inputs.data.conversations import conversation_of
from bbp.inputs.data.corpora import ALIASES
from bbp.inputs.data.forms import rows_of
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.recipes import LIST_FIELDS
from bbp.inputs.data.records import Row

MASKS = ("assistant_masks", "completion_mask")  # as TRL writes them
IGNORED = -100
# The field of the prompt, what follows that, and the field of the answer.
_CORPORA = {"gsm8k": ("question", "\n", "answer"), "humaneval": ("prompt", "", "canonical_solution")}


def read_answers(source: DataSource, named: Sequence[str], count: int, seed: int) -> ItemTexts:
    """Check every record of a file, and draw `count` of them. `named` are the user's fields, if any.

    A record's values are `ids` and `is_answer`, or `prompt` and `completion`, or `messages`, any `tools`, and `first`,
    the number of the first message that may be an answer.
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
    try:
        *prompt, answer = (row.values[name] for name in fields)
        if prompt and isinstance(answer, str):
            gap = "" if fields[-1] == "completion" else "\n"  # a completion goes on where its prompt stops
            return row._replace(values={"prompt": "\n".join(filter(None, prompt)) + gap, "completion": answer})
        if isinstance(answer[0], int):
            return row._replace(values=_labelled(row, answer))
        turns = [turn for part in prompt for turn in part]
        conversation = json.loads(conversation_of([*turns, *answer], record).json)
    except (LookupError, TypeError, AttributeError, ValueError):
        raise row.fault(
            f"{option('answers_only')} needs messages, a prompt and a completion, or input_ids with labels. Name other"
            f" fields with {option('text_field')}, the answer's last. The fields are: {', '.join(record)}"
        ) from None
    return row._replace(values={**conversation, "first": len(conversation["messages"]) - len(answer)})


def _labelled(row: Row, ids: list[int]) -> dict[str, list[int]]:
    record = row.values
    if not (masks := [record[name] for name in MASKS if record.get(name)]) or record.get("labels"):
        if any(label not in (IGNORED, token) for label, token in zip(record["labels"], ids, strict=True)):
            raise row.fault(
                f"a label is neither {IGNORED} nor the token at its position. Give labels that are not shifted"
            )
        masks.append([label != IGNORED for label in record["labels"]])
    columns = zip(ids, record.get("attention_mask") or [1] * len(ids), *masks, strict=True)
    kept = [(token, all(marks)) for token, is_real, *marks in columns if is_real]
    if not all(type(token) is int and 0 <= token < 2**31 for token, _ in kept):
        raise row.fault("token ids must be whole numbers from 0 to 2^31 - 1")
    return {"ids": [token for token, _ in kept], "is_answer": [is_answer for _, is_answer in kept]}
