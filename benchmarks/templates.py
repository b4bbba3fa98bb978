"""Compares the tokens that --answers-only scores with TRL's, for each chat template that TRL can train with.

    python benchmarks/templates.py [--show]

It does so with TRL's own copies of the templates, which bbp takes if TRL is installed, and as if TRL were absent. Then
it times long conversations.
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import trl
from trl.chat_template_utils import get_training_chat_template

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation
from bbp.engine.loading.demo import byte_tokenizer
from bbp.inputs.data.answers import read_answers
from bbp.inputs.data.sources import source_at
from bbp.inputs.data.tokenizer import Tokenizer, _with_fixed_date
from bbp.inputs.data.tokenizing import tokenize_items

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
ASKED = {"role": "user", "content": "Is it warm?"}
ANSWERED = {"role": "assistant", "content": "No."}
THOUGHT = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "It is winter.")
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "3 degrees"}
RECORDS = {
    "one turn": {"messages": [ASKED, ANSWERED]},
    "two turns": {"messages": [{"role": "system", "content": "Be brief."}, ASKED, ANSWERED, ASKED, ANSWERED]},
    "reasoning": {"messages": [ASKED, ANSWERED | THOUGHT]},
    "a tool": {"messages": [ASKED, CALLED, RESULT, ANSWERED], "tools": TOOLS},
}


def tokenizer_for(template: str) -> Any:
    """Make a tokenizer of bytes in which, as in the real ones, each tag and a blank line are single tokens."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted({"\n\n", *re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+]", template)}))
    tokenizer.chat_template = template
    return tokenizer


def shown(tokenizer: Any, ids: list[int], scored: set[int]) -> str:
    """Write tokens up to the last that is scored, with the scored ones in brackets."""
    pieces = [tokenizer.decode([x]) for x in ids[: max(scored) + 1]]
    return "".join(f"⟦{x}⟧" if place in scored else x for place, x in enumerate(pieces)).replace("⟧⟦", "")


def by_bbp(record: dict[str, Any], tokenizer: Any, *, has_trl: bool) -> str:
    wrapped = Tokenizer.in_memory(tokenizer)
    if not has_trl:
        vars(wrapped)["training_template"] = None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chat.jsonl")
        path.write_text(json.dumps(record))
        texts = read_answers(source_at(str(path)), (), 1, 0)
    [window] = tokenize_items(texts, wrapped, None, Evaluation(("model",), length=32_768)).contents
    return shown(tokenizer, window.sequences[0].tolist(), set(window.scored[0] + 1))


def by_trl(record: dict[str, Any], tokenizer: Any) -> list[str]:
    """Give what TRL scores, in each form of the messages that its template takes."""
    template = _with_fixed_date(get_training_chat_template(tokenizer))
    options = {"chat_template": template, "tools": record.get("tools"), "return_assistant_tokens_mask": True}
    as_parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in record["messages"]]
    as_json = {**CALL, "function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    with_json = [x | {"tool_calls": [as_json]} if x == CALLED else x for x in record["messages"]]
    with_null = [x | {"content": None} if "tool_calls" in x else x for x in with_json]
    found = []
    for messages in (record["messages"], as_parts, with_json, with_null):
        with suppress(Exception):
            encoded = tokenizer.apply_chat_template(messages, return_dict=True, **options)
            scored = {place for place, is_answer in enumerate(encoded["assistant_masks"]) if is_answer}
            found.append(shown(tokenizer, encoded["input_ids"], scored))
    return found


def compare(record: dict[str, Any], tokenizer: Any, *, has_trl: bool) -> tuple[str, str]:
    """Give the outcome, and both sides where they differ."""
    try:
        ours = by_bbp(record, tokenizer, has_trl=has_trl)
    except BbpError as error:
        return "refused", str(error)[-150:]
    if ours in (theirs := by_trl(record, tokenizer)):
        return "exact", ""
    plain = [re.sub("[⟦⟧]", "", x).strip() for x in (ours, *theirs)]
    outcome = "another border" if plain[0] in plain[1:] else "TRL's copy writes another text"
    return outcome, f"\n  bbp {ours[-250:]!r}\n  TRL {theirs[0][-250:] if theirs else ''!r}"


def originals() -> dict[str, str]:
    """Give by name the models' own templates for which TRL has a copy to train with."""
    paths = sorted(x for x in TEMPLATES.glob("*.jinja") if not x.stem.endswith("_training"))
    templates = {path.stem: path.read_text(encoding="utf-8") for path in paths}
    return {x: text for x, text in templates.items() if Tokenizer.in_memory(tokenizer_for(text)).training_template}


def seconds_for(turns: int, tokenizer: Any) -> float:
    start = time.perf_counter()
    by_bbp({"messages": [ASKED, ANSWERED] * (turns // 2)}, tokenizer, has_trl=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--show", action="store_true", help="print each conversation that is not exact")
    arguments = parser.parse_args()
    tokenizers = {name: tokenizer_for(x) for name, x in originals().items()}
    for has_trl in (True, False):
        outcomes = Counter[str]()
        for name, tokenizer in tokenizers.items():
            for kind, record in RECORDS.items():
                outcome, detail = compare(record, tokenizer, has_trl=has_trl)
                outcomes[outcome] += 1
                if arguments.show and detail:
                    print(f"{name}, {kind}: {outcome}: {detail}")
        print(f"{len(tokenizers)} templates, {'with' if has_trl else 'without'} TRL: {dict(outcomes)}", flush=True)
    chatml = tokenizer_for((TEMPLATES / "qwen2_5.jinja").read_text())
    for turns in (200, 2_000):
        print(f"{turns:,} turns: {min(seconds_for(turns, chatml) for _ in range(3)):.3f} s")
