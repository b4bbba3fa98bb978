"""`bbp eval --answers-only`"""

import json
from pathlib import Path

import numpy as np
import plain
import pytest
import transformers
from sweeps import refusal, windows_of_text
from task_items import write_jsonl
from tiny import query, save, tiny_model, tokenizer_with, write_text

import bbp as package
from bbp.core.settings import Evaluation
from bbp.engine.loading.demo import byte_tokenizer
from bbp.errors import BbpError
from bbp.inputs.data import corpora
from bbp.inputs.data.tokenizer import Tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes? Now no."},
    {"role": "assistant", "content": "no, café"},
]
IDS = [5, 6, 7, 8, 9, 10]
HEADER = "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}" + HEADER,
    "with BOS": "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}" + HEADER,
    "marked": "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}[end]"
    "{% endgeneration %}{% else %}{{ m.content }}[end]{% endif %}{% endfor %}" + HEADER,
    # Like Phi-3's, it ends a whole conversation with a token of its own.
    "closing": "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% else %}!{% endif %}",
    # Like Qwen3's, it opens only the last turn with an empty thought.
    "thinking": "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
    "{{ m.content }}[end]{% endfor %}" + HEADER,
    # Like Mistral's, it moves the system prompt into the last question.
    "moving": "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
    "{{ messages[0].content if loop.revindex < 3 and m.role == 'user' }}{{ m.content }}[end]{% endfor %}" + HEADER,
    # Like OLMo-3's, it ends the last turn with another token.
    "stopping": "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{{ '[stop]' if loop.last and m.role == 'assistant' else '[end]' }}{% endfor %}" + HEADER,
    "adding to the last question": "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{{ ' Think.' if loop.last and m.role == 'user' }}[end]{% endfor %}" + HEADER,
    "of parts": "{% for m in messages %}[{{ m.role }}]{% for x in m.content %}{{ x.text }}{% endfor %}[end]{% endfor %}"
    + HEADER,
}


def answers_of(records, tokenizer, **settings):
    evaluation = Evaluation(("x",), answers_only=True, **settings, explicit=frozenset(settings))
    path = str(write_jsonl(records, "chat.jsonl"))
    return windows_of_text(path, tokenizer, None, None, evaluation.for_domain(is_task=False), is_task=False)[0].contents


def scored_text(records, template=None, **settings):
    tokenizer = tokenizer_with("<s> $A")
    tokenizer.chat_template = template
    windows = answers_of(records, tokenizer, **settings)
    assert all(x.sequences[0].tolist().count(256) == 1 for x in windows)
    return [tokenizer.decode(x.sequences[0][x.scored[0] + 1]) for x in windows]


@pytest.mark.parametrize("name", TEMPLATES)
def test_assistants_turns_are_found_with_their_endings(name):
    lasts = {"closing": "no, café[end]!", "thinking": "(hm)no, café[end]", "stopping": "no, café[stop]"}
    last = lasts.get(name, "no, café[end]")
    unlearned = [*CHAT[:2], CHAT[2] | {"weight": 0}, CHAT[3] | {"weight": 0}, CHAT[4] | {"role": "GPT", "weight": 1}]
    assert scored_text([{"messages": unlearned}], TEMPLATES[name]) == [last]
    assert scored_text([{"messages": CHAT}], TEMPLATES[name]) == ["yes[end]" + last]
    tags = [x | {"content": "<b>" if x["role"] == "user" else x["content"]} for x in CHAT]
    assert scored_text([{"messages": tags}], TEMPLATES[name]) == ["yes[end]" + last]


@pytest.mark.parametrize("prompt", ["", "[assistant]"])
def test_header_is_not_scored_where_the_template_never_or_always_prompts(prompt):
    template = TEMPLATES["plain"].replace(HEADER, prompt)
    assert scored_text([{"messages": CHAT}], template) == ["yes[end]no, café[end]"]


def test_switch_that_the_template_cuts_out_of_the_system_prompt():
    template = TEMPLATES["plain"].replace("m.content", "m.content.replace('/no_think', '').strip()")
    messages = [{"role": "system", "content": "Be brief. /no_think"}, *CHAT[1:3]]
    assert scored_text([{"messages": messages}], template) == ["yes[end]"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[1:2], "chosen": CHAT[2:3]},
        {"prompt": "Say yes.", "chosen": CHAT[1:3]},
        {"conversations": CHAT[1:2], "chosen": CHAT[2]},
        {"prompt": "[user]Say yes.[end][assistant]", "chosen": "yes[end]"},
    ],
)
def test_named_side_of_a_preference_keeps_its_prompt(record):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES["plain"]
    [window] = answers_of([record | {"rejected": "no"}], tokenizer, text_field=("chosen",))
    assert tokenizer.decode(window.sequences[0]) == "[user]Say yes.[end][assistant]yes[end]"
    assert len(window.scored[0]) == len("yes[end]")


def test_completions_named_fields_and_the_length(caplog):
    assert scored_text([{"prompt": "2 + 2 =", "completion": " 4"}]) == [" 4</s>"]
    assert scored_text([{"q": "Why?", "a": " So."}], text_field=("q", "a")) == [" So.</s>"]
    records = [{"prompt": "ab", "completion": "cdefgh"}, {"prompt": "too long", "completion": "x"}]
    assert scored_text(records, length=5) == ["cde"]
    assert "line 2, with no answer, or none in the first 5 tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "record", "whole"),
    [
        ("math", {"question": "1 + 1?", "answer": "2"}, "1 + 1?\n2"),
        ("humaneval", {"prompt": "return ", "canonical_solution": "2", "test": "no"}, "return 2"),
    ],
)
def test_named_corpus_gives_the_answers_in_its_file(bbp, monkeypatch, name, record, whole):
    monkeypatch.setattr(corpora, "fetch", {name: write_jsonl([record])}.get)
    bbp("eval", save(tiny_model(blocks=3), "model"), "--text", name, "--answers-only")
    [(ids,)] = query("SELECT token_ids FROM windows")
    assert byte_tokenizer().decode(np.frombuffer(ids, "<i4")) == whole
    assert query("SELECT positions FROM profiles") == [(1,)]


@pytest.mark.parametrize("name", ["wikitext-2", "demo-math"])
def test_named_corpus_without_answers_is_refused(bbp, name):
    command = ["eval", save(tiny_model(blocks=3), "model"), "--text", name, "--answers-only"]
    assert f"{name} marks no answers" in refusal(bbp(*command, fails=True))


def labelled_records():
    generator = np.random.default_rng(0)
    for length in generator.integers(6, 60, 9):
        ids = generator.integers(256, size=length)
        labels = np.where(generator.random(length) < 0.5, ids, -100)
        labels[-1] = ids[-1]
        yield {
            "input_ids": [*ids.tolist(), 0],
            "labels": [*labels.tolist(), -100],
            "attention_mask": [1] * length + [0],
        }


def test_profile_is_the_mean_over_all_labelled_tokens(bbp):
    model, records = tiny_model(), list(labelled_records())
    save(model, "model", tokenizer=False)
    bbp("eval", "model", "--text", path := write_jsonl(records), "--answers-only")
    parts = []
    for record in records:
        ids, labels = record["input_ids"][:-2], np.array(record["labels"][1:-1])
        intact, changed = (plain.forward(model, ids, x)[0][labels != -100] for x in (None, plain.bypassing(2)))
        parts.append(plain.metrics(intact, changed, labels[labels != -100]))
    expected = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    [stored] = query(f"SELECT positions, {', '.join(expected)} FROM profiles WHERE block = 2")
    assert stored == pytest.approx([len(expected["kl"]), *(x.mean() for x in expected.values())], rel=1e-4)
    assert package.profile(model, text=path, answers_only=True)["kl"][1] == pytest.approx(
        expected["kl"].mean(), rel=1e-4
    )


def test_without_the_flag_every_token_counts_and_there_is_a_hint(bbp):
    records = [{"prompt": f"What is {x} + 1? ", "completion": f"It is {x + 1}."} for x in range(60)]
    command = ["eval", save(tiny_model(), "model"), "--text", write_jsonl(records), "--length", 40]
    assert "pass --answers-only" in bbp(*command).stderr
    assert query("SELECT DISTINCT positions FROM window_counts") == [(40,)]
    assert "1? It is" in byte_tokenizer().decode(np.concatenate(plain.stored_windows()))
    assert "no --answers-only" in refusal(bbp(*command, "--answers-only", fails=True))
    assert "--answers-only" not in bbp("eval", "model", "--text", write_text(), "--length", 40).stderr


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Prose."}, "line 1: --answers-only needs"),
        ({"input_ids": [1, 2, 3]}, "line 1: --answers-only needs"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1, -100, -100]}, "none in the first 64 tokens"),
        ({"messages": CHAT}, "no chat template"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}, "weight 0.5"),
        ({"messages": [CHAT[1] | {"train": True}, CHAT[2]]}, "train True"),
        ({"messages": [CHAT[1], CHAT[2] | {"role": "tutor"}]}, "'tutor'"),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT[:3]}, "chosen shows"),
        ({"prompt": "2 + 2 =", "completion": " 5", "label": False}, "label"),
        ({"prompt": str(CHAT[:2]), "completion": str(CHAT[2:3])}, "prompt holds a list"),
        ({"input_ids": str([*IDS, 200]), "labels": str([*IDS, 200])}, "input_ids holds a list"),
        ({"messages": CHAT, "loss_mask": [0, 0, 0, 0, 1]}, "loss_mask"),
        ({"messages": [CHAT[1], CHAT[2] | {"content": {"a": 1}}]}, "message 2"),
        ({"input_ids": IDS, "loss_mask": [0.5] * 6}, "loss_mask"),
        ({"input_ids": IDS, "labels": IDS, "spans": "[[0, 3], [3, 6]]"}, "spans"),
        ({"input_ids": IDS, "labels": IDS, "seq_lengths": [3, 3]}, "seq_lengths"),
        ({"input_ids": IDS, "labels": IDS, "position_ids": [0, 1, 2, 3, 0, 1]}, "position_ids"),
        ({"input_ids": IDS, "labels": IDS, "attention_mask": [1, 1, 2, 2, 2, 0]}, "attention_mask"),
        ({"input_ids": IDS, "labels": IDS, "cu_seqlens": [0, 2, 6]}, "cu_seqlens"),
        ({"input_ids": IDS, "labels": IDS, "completion_mask": [0, 0, 0, 1, 1, 1]}, "completion_mask"),
        ({"input_ids": IDS + [0] * 9, "labels": IDS + [0] * 9}, "padding"),
    ],
)
def test_records_without_answers_are_refused(bbp, record, message):
    command = ["eval", save(tiny_model(), "model"), "--text", write_jsonl([record]), "--answers-only"]
    assert message in refusal(bbp(*command, fails=True))
    assert message in refusal(bbp(*command, "--dry-run", fails=True))


def test_fields_that_divide_nothing_are_let_through():
    record = {"input_ids": [*IDS, 0], "loss_mask": [0, 0, 0, 0, 1, 1, 1], "attention_mask": [1] * 6 + [0]}
    record |= {"position_ids": [*range(6), 0], "seq_lengths": [6], "token_type_ids": [0] * 7}
    [window] = answers_of([record], None)
    assert window.sequences[0][window.scored[0] + 1].tolist() == [9, 10]


def calling(arguments):
    return (
        "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}" + arguments + "{% endfor %}[end]{% endfor %}" + HEADER
    )


@pytest.mark.parametrize("given", [{"city": "Oslo"}, '{"city": "Oslo"}'])
@pytest.mark.parametrize("written", ["| tojson", "+ ''", ""])
def test_calls_arguments_are_given_in_the_form_that_the_template_takes(given, written):
    call = json.dumps({"name": "weather", "arguments": given})
    turns = {"human": "Warm?", "function_call": call, "observation": "3 degrees", "gpt": "No."}
    record = {"conversations": [{"from": who, "value": what} for who, what in turns.items()]}
    template = calling("{{ c.function.arguments " + written + " }}")
    assert scored_text([record], template) == ['weather{"city": "Oslo"}[end]No.[end]']
    with pytest.raises(BbpError, match="leaves out the call"):
        scored_text([record], calling(""))
    with pytest.raises(BbpError, match="observation"):
        scored_text([record], template.replace(", 'tool'", ""))


@pytest.mark.parametrize("given", ["{}", {"city": None}])
def test_empty_and_null_arguments_are_kept(given):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": given}}]}
    expected = f"f{given if isinstance(given, str) else json.dumps(given)}[end]"
    assert scored_text([{"messages": [CHAT[1], call]}], calling("{{ c.function.arguments | tojson }}")) == [expected]


def test_options_reach_the_template_and_reasoning_counts_where_the_prompt_switches_it_off():
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ '(' + m.reasoning + ')' if m.role == 'assistant' }}"
        "{{ m.content }}{{ stop }}{% endfor %}{{ '[assistant]()' if add_generation_prompt }}"
    )
    record = {"messages": [CHAT[1], CHAT[2] | {"reasoning": "Easy"}], "chat_template_kwargs": '{"stop": "[over]"}'}
    assert scored_text([record], template) == ["Easy)yes[over]"]
    assert scored_text([record], template.partition("{{ '[assistant]")[0]) == ["Easy)yes[over]"]


def test_assistant_may_speak_first_or_say_nothing():
    messages = [CHAT[2], CHAT[3], CHAT[4] | {"content": ""}, CHAT[1], CHAT[2]]
    assert scored_text([{"messages": messages}], TEMPLATES["plain"]) == ["yes[end][end]yes[end]"]


def test_tokenizer_without_offsets_finds_the_same_answers():
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = TEMPLATES["plain"]
    [window] = answers_of([{"messages": CHAT}], tokenizer)
    assert tokenizer.decode(window.sequences[0][window.scored[0] + 1]) == "yes[end]no, café[end]"


@pytest.mark.parametrize("record", [{"messages": CHAT}, {"prompt": "2 + 2 =", "completion": " 4"}])
def test_several_opening_tokens_are_kept(record):
    tokenizer = tokenizer_with("</s> <s> $A")
    tokenizer.chat_template = TEMPLATES["plain"]
    assert answers_of([record], tokenizer)[0].sequences[0][:3].tolist() in ([257, 256, x] for x in range(256))


def test_writing_grows_with_the_turns_and_not_with_their_square(monkeypatch):
    written = []
    chat = Tokenizer.chat
    monkeypatch.setattr(
        Tokenizer, "chat", lambda self, x, **options: written.append(len(x)) or chat(self, x, **options)
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    messages = [CHAT[1], *[call, {"role": "tool", "content": "3"}] * 100, *CHAT[2:4] * 100]
    assert scored_text([{"messages": messages}], calling(""), length=9000) == ["f[end]" * 100 + "yes[end]" * 100]
    assert sum(written) < 6 * len(messages)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "olmo3_think", "glm4moe", "tinyllama"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False}},
        {"prompt": CHAT[:4], "completion": CHAT[4:]},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"prompt": "2 + 2 =", "completion": " 4"},
    ],
    ids=["messages", "one turn", "several turns", "completion"],
)
def test_tokens_are_those_on_which_trl_takes_its_loss(name, record):
    import datasets
    import trl

    tokenizer = tokenizer_with("<s> $A" if isinstance(record.get("prompt"), str) or "messages" in record else "$A")
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()
    [window] = answers_of([record], tokenizer, length=2000)
    settings = trl.SFTConfig("out", assistant_only_loss="messages" in record, use_cpu=True, bf16=False, max_length=None)
    trainer = trl.SFTTrainer(tiny_model(), settings, None, datasets.Dataset.from_list([record]), None, tokenizer)
    [theirs] = trainer.train_dataset
    assert (window.scored[0] + 1).tolist() == np.flatnonzero(np.array(theirs["labels"]) != -100).tolist() != []
    assert window.sequences[0].tolist() == theirs["input_ids"][: len(window.sequences[0])]


@pytest.mark.download
def test_smollm2s_answers_are_those_that_transformers_marks():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    rest = "{{message['content'] + '<|im_end|>' + '\n'}}"
    marked = tokenizer.chat_template.replace(
        turn,
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
        f"{{% generation %}}{rest}{{% endgeneration %}}{{% else %}}{rest}{{% endif %}}",
    )
    for messages in (CHAT, CHAT[1:], [CHAT[1], {"role": "assistant", "content": "\n  def f():\n    return '😀'\n"}]):
        options = {"chat_template": marked, "return_dict": True, "return_assistant_tokens_mask": True}
        theirs = tokenizer.apply_chat_template(messages, **options)
        [ours] = answers_of([{"messages": messages}], tokenizer)
        assert ours.sequences[0].tolist() == theirs["input_ids"]
        assert (ours.scored[0] + 1).tolist() == np.flatnonzero(theirs["assistant_masks"]).tolist() != []


def test_named_answer_begins_a_line_of_its_own():
    tokenizer, record = tokenizer_with("<s> $A"), {"instruction": "Name one", "input": None, "output": "Paris"}
    [window] = answers_of([record], tokenizer, text_field=tuple(record))
    assert tokenizer.decode(window.sequences[0]) == "<s>Name one\nParis</s>"
    assert tokenizer.decode(window.sequences[0][window.scored[0] + 1]) == "Paris</s>"
