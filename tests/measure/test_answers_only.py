"""`bbp eval --answers-only`"""

import numpy as np
import plain
import pytest
from sweeps import refusal, windows_of_text
from task_items import write_jsonl
from tiny import query, save, tiny_model, tokenizer_with, write_text

import bbp as package
from bbp.core.settings import Evaluation
from bbp.engine.loading.demo import byte_tokenizer
from bbp.inputs.data import corpora

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes? Now no."},
    {"role": "assistant", "content": "no, café"},
]
HEADER = "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}" + HEADER,
    "with BOS": "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}" + HEADER,
    "marked": "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}[end]"
    "{% endgeneration %}{% else %}{{ m.content }}[end]{% endif %}{% endfor %}",
    # Like Phi-3's, it ends a whole conversation with a token of its own.
    "closing": "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% else %}!{% endif %}",
    # Like Qwen3's, it opens only the last turn with an empty thought.
    "thinking": "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
    "{{ m.content }}[end]{% endfor %}" + HEADER,
    # Like Mistral's, it moves the system prompt into the last question.
    "moving": "{% for m in messages[1:] %}[{{ m.role }}]{% if loop.last and m.role == 'user' %}"
    "{{ messages[0].content }}{% endif %}{{ m.content }}[end]{% endfor %}" + HEADER,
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
    last = {"closing": "no, café[end]!", "thinking": "(hm)no, café[end]"}.get(name, "no, café[end]")
    assert scored_text([{"messages": CHAT}], TEMPLATES[name]) == ["yes[end]" + last]
    assert scored_text([{"prompt": CHAT[:4], "completion": CHAT[4:]}], TEMPLATES[name]) == [last]


def test_completions_named_fields_and_the_length(caplog):
    assert scored_text([{"prompt": "2 + 2 =", "completion": " 4"}]) == [" 4"]
    assert scored_text([{"q": "Why?", "a": " So."}], text_field=("q", "a")) == [" So."]
    records = [{"prompt": "ab", "completion": "cdefgh"}, {"prompt": "too long", "completion": "x"}]
    assert scored_text(records, length=5) == ["cde"]
    assert "line 2, with no answer in the first 5 tokens" in caplog.text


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
        ({"input_ids": [1, 2, 3], "labels": [1, -100, -100]}, "no answer in the first 64 tokens"),
        ({"messages": CHAT}, "no chat template"),
    ],
)
def test_records_without_answers_are_refused(bbp, record, message):
    command = ["eval", save(tiny_model(), "model"), "--text", write_jsonl([record]), "--answers-only"]
    assert message in refusal(bbp(*command, fails=True))


@pytest.mark.download
def test_smollm2s_answers_are_those_that_transformers_marks():
    import transformers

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
    assert tokenizer.decode(window.sequences[0]) == "<s>Name one\nParis"
    assert tokenizer.decode(window.sequences[0][window.scored[0] + 1]) == "Paris"
