"""Conversations are rendered with the model's chat template."""

import gzip
import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import transformers
from pyarrow import parquet
from sweeps import WITHOUT_TORCH, in_new_process, read_text, refusal
from tiny import SMALL, query, save, tiny_model, tokenizer_with

from bbp.errors import BbpError
from bbp.inputs.data import transcripts
from bbp.inputs.data.tokenizer import Tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
ANSWERS = [f"At {i}:15, é" for i in range(60)]
RENDERED = [f"[user]When?</s>[assistant]{answer}</s>" for answer in ANSWERS]
MESSAGES = [
    {"id": "c", "messages": [{"role": "user", "content": "When?"}, {"role": "assistant", "content": x}]}
    for x in ANSWERS
]
SHAREGPT = [
    {"id": "c", "conversations": [{"from": "human", "value": "When?"}, {"from": "GPT", "value": x}]} for x in ANSWERS
]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chat_tokenizer(template=TEMPLATE, specials="<s> $A"):
    tokenizer = tokenizer_with(specials)
    tokenizer.chat_template = template
    return tokenizer


def render(name, tokenizer, limit=8_000_000, **options):
    return transcripts.render(read_text(name, limit=limit, **options), Tokenizer.in_memory(tokenizer))


def saved(name):
    import datasets

    datasets.Dataset.from_list(MESSAGES).save_to_disk(name)


WRITERS = {
    "messages.jsonl": lambda name: Path(name).write_text(jsonl(MESSAGES)),
    "sharegpt.jsonl": lambda name: Path(name).write_text(jsonl(SHAREGPT)),
    "sharegpt.json": lambda name: Path(name).write_text(json.dumps(SHAREGPT, indent=2)),
    "sharegpt.parquet": lambda name: parquet.write_table(pyarrow.Table.from_pylist(SHAREGPT), name),
    "saved": saved,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_is_rendered_with_the_template_and_without_its_bos(name):
    WRITERS[name](name)
    assert render(name, chat_tokenizer()) == "\n\n".join(RENDERED)


def test_templates_bos_stays_where_windows_get_none():
    Path("chat.jsonl").write_text(jsonl(MESSAGES))
    assert render("chat.jsonl", chat_tokenizer(specials="$A")) == "\n\n".join(f"<s>{text}" for text in RENDERED)


def test_system_prompt_tools_and_parts_reach_the_template_without_parquets_nulls():
    template = (
        "{{ tools[0].name }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% if 'tool_calls' in m %}call {{ m.tool_calls[0].name }}{% endif %}{% endfor %}"
    )
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "When?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]},
    ]
    record = {"system": "Be brief.", "tools": '[{"name": "T"}]', "chosen": turns}
    parquet.write_table(pyarrow.Table.from_pylist([record]), "chat.parquet")
    expected = "T[system]Be brief.[user]When?[assistant]call clock"
    assert render("chat.parquet", chat_tokenizer(template), fields=["chosen"]) == expected


def test_template_that_writes_the_date_gives_the_same_text_every_day():
    Path("chat.jsonl").write_text(jsonl(MESSAGES[:1]))
    assert render("chat.jsonl", chat_tokenizer("{{ strftime_now('%d %m %Y') }}" + TEMPLATE)).startswith("01 01 2025")


@pytest.mark.parametrize(
    ("template", "records", "cause"),
    [
        (None, MESSAGES, "no chat template.*--tokenizer"),
        ("{{ raise_exception('Roles must alternate') }}", MESSAGES, r"\(Roles must alternate\).*When\?"),
        (TEMPLATE, [*MESSAGES, {"messages": [{"role": "user"}]}], "line 61"),
        (TEMPLATE.replace("in messages", "in messages[1:]"), MESSAGES, r"leaves out .*role user\) of message 1"),
        (TEMPLATE, [{"conversations": [{"from": "function_call", "value": '{"name": "f"}'}]}], "function_call"),
        (TEMPLATE, [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "line 1"),
        (TEMPLATE, [*MESSAGES, {"messages": [1, 2]}], "mixes conversations with token ids"),
    ],
)
def test_what_cannot_be_rendered_is_refused(template, records, cause):
    Path("chat.jsonl").write_text(jsonl(records))
    with pytest.raises(BbpError, match=cause):
        render("chat.jsonl", chat_tokenizer(template))


@pytest.mark.parametrize("name", ["sought.jsonl", "read-through.jsonl.gz"])
def test_long_file_is_sampled_evenly_in_whole_conversations(name):
    content = jsonl({"messages": [{"role": "user", "content": f"{i:05} filler"}]} for i in range(9000)).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    sample = render(name, chat_tokenizer(), limit=8000).split("\n\n")
    places = [int(re.fullmatch(r"\[user\]([0-9]{5}) filler</s>", text)[1]) for text in sample]
    assert 100 < len(places) < 8000 / 50
    assert all(0 < after - before < 9000 / 5 for before, after in pairwise([-1, *places, 9000]))


def test_eval_measures_the_rendered_text_and_notices_a_new_template(bbp):
    tokenizer = chat_tokenizer()
    tokenizer.save_pretrained(save(tiny_model(blocks=3), "model", tokenizer=False))
    Path("chat.jsonl").write_text(jsonl(MESSAGES))
    command = ["eval", "model", "--text", "chat.jsonl", *SMALL]
    bbp(*command)
    ids = tokenizer("\n\n".join(RENDERED), add_special_tokens=False)["input_ids"]
    assert query("SELECT bos, text_tokens FROM contexts") == [(256, len(ids))]
    for start, stored in query("SELECT token_start, token_ids FROM windows"):
        assert np.frombuffer(stored, "<i4").tolist() == ids[start : start + 25]
    assert in_new_process(WITHOUT_TORCH, *command).returncode == 0
    chat_tokenizer(TEMPLATE.replace("[", "(")).save_pretrained("model")
    assert "another tokenizer" in refusal(bbp(*command, fails=True))


def test_mistral_tokenizer_keeps_its_bos_where_mistral_common_is_installed():
    data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    transformers.MistralConfig().save_pretrained("model")
    shutil.copy(max(data.glob("tekken*.json")), "model/tekken.json")
    tokenizer = Tokenizer("model", Path("model"))
    assert (tokenizer.opening, tokenizer.encode("Hello")) == ((1,), [22177])
