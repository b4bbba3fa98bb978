"""What a model writes: `--generate` in eval, explain and prune, beside a plain greedy loop with no cache."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from databases import execute
from families import FAMILIES, HOOKED
from sweeps import refusal
from task_items import write_jsonl
from tiny import query, save, save_run, tiny_model, tokenizer_with, write_text

from bbp.analyse import analyse
from bbp.core.interventions import Call
from bbp.engine.model.blocks import find_blocks
from bbp.engine.model.opened import opened
from bbp.engine.passes import generation
from bbp.engine.passes.generation import Start, generate
from bbp.evaluate import evaluate
from bbp.measure import writing
from bbp.stats.replies import loops

ENDS = list(range(1, 256, 5))  # so many that a random model's replies often end
CHAT = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
PROMPTS = ["Why?", "Is it warm today?", "a", "Name one fruit.", "How?", "So"]
PRUNE = ["--length", 24, "--windows-per-seed", 1, "--long-length", 32, "--new-tokens", 8]


def greedy(model, prompt, limit, ends=ENDS, skipped=()):
    def skip(_block, args, kwargs, output):
        state = args[0] if args else kwargs["hidden_states"]
        return state if torch.is_tensor(output) else (state, *output[1:])

    reply = []
    with ExitStack() as hooks, torch.no_grad():
        for block in skipped:
            hooks.enter_context(find_blocks(model)[block].register_forward_hook(skip, with_kwargs=True))
        while len(reply) < limit and not set(reply) & set(ends):
            reply.append(int(model(torch.tensor([[*prompt, *reply]]), use_cache=False).logits[0, -1].argmax()))
    return reply


def as_writer(folder, template=CHAT, ends=ENDS):
    tokenizer = tokenizer_with("<s> $A")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "do_sample": True}))
    return tokenizer


def stored(domain, db="bbp.db"):
    """Each window's prompt and reply."""
    sql = "SELECT token_ids, layout FROM windows JOIN contexts ON id = context_id WHERE domain GLOB ? ORDER BY window"
    split = [
        (np.frombuffer(x, "<i4").tolist(), json.loads(y)["scored"][0][0] + 1) for x, y in query(sql, domain, db=db)
    ]
    return [(ids[:start], ids[start:]) for ids, start in split]


def ends_of(folder):
    return [*ENDS, 257, *filter(None, [plain.load(folder).config.eos_token_id])]


@pytest.fixture
def prompts():
    Path("asked.txt").write_text("\n".join(PROMPTS) + "\n\n")
    return "asked.txt"


@pytest.fixture
def no_more_writing(monkeypatch):
    return lambda: monkeypatch.setattr(writing.Writer, "loaded", lambda _: pytest.fail("it writes again"))


@pytest.mark.parametrize("name", [*FAMILIES, *HOOKED])
def test_replies_equal_a_plain_loops_in_every_family(name):
    family = (FAMILIES | HOOKED)[name]
    model = tiny_model(family.model_type, **family.settings)
    ids = np.random.default_rng(0).integers(3, 256, 40).tolist()
    cases = [(ids[:20], ()), (ids[20:23], (2,)), (ids[25:34], (1, 3))]
    starts = [Start(tuple(prompt), 9, frozenset(map(Call, skipped))) for prompt, skipped in cases]
    with opened(model) as module:
        found = generate(module, starts, ENDS)
    assert found == [greedy(model, prompt, 9, skipped=skipped) for prompt, skipped in cases]


def test_usual_model_writes_in_one_batch_and_a_wrong_cache_is_noticed(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    generation.log_once.cache_clear()
    model, starts = tiny_model(), [Start((5, 6, 7), 8), Start((9,), 3), Start((4, 4), 8)]
    expected = [greedy(model, x.ids, x.limit, ()) for x in starts]
    with opened(model) as module:
        assert generate(module, starts, ()) == expected and "slower" not in caplog.text
        assert generate(module, starts, (), room=0) == expected and "slower" not in caplog.text
        right = generation._CachedPasses.next_logits
        monkeypatch.setattr(generation._CachedPasses, "next_logits", lambda *x: right(*x).roll(1, 1))
        assert generate(module, starts, ()) == expected and "without a cache" in caplog.text


def test_samples_follow_the_models_probabilities_whatever_the_batch():
    model = tiny_model()
    starts = [Start((5, 6), 1, temperature=0.7, seed=(x,)) for x in range(600)]
    with opened(model) as module, torch.no_grad():
        drawn = np.ravel(generate(module, starts, ()))
        assert np.ravel(generate(module, starts[:9], (), room=0)).tolist() == drawn[:9].tolist()
        logits, tokens = model(torch.tensor([[5, 6]])).logits[0, -1].topk(50)
    assert [np.mean(drawn == x) for x in tokens.tolist()] == pytest.approx((logits / 0.7).softmax(0).tolist(), abs=0.04)


@pytest.mark.parametrize(
    ("reply", "expected"), [("abc", False), ("aaaaa", True), ("abcdabcdab", False), ("abcdabcdabc", True)]
)
def test_loop_is_half_of_the_runs_of_four_repeated(reply, expected):
    assert loops(reply) == expected


@pytest.mark.parametrize("template", [CHAT, None])
def test_last_checkpoint_writes_once_and_all_are_measured_on_that(bbp, prompts, template, no_more_writing):
    tokenizer = as_writer(save_run("out", [1, 2]) / "checkpoint-2", template)
    as_writer("out/checkpoint-1", template)
    command = ["eval", "out", "--generate", prompts, "--new-tokens", 7]
    bbp(*command, "--dry-run")
    assert "last_kl" in bbp("eval", "out/checkpoint-2", *command[2:], "--db", "one.db").stdout
    bbp(*command)
    last, first = plain.load("out/checkpoint-2"), plain.load("out/checkpoint-1")
    asked = [tokenizer.encode(f"u:{x}</s>a:" if template else x) for x in PROMPTS]
    assert stored("asked") == [(x, greedy(last, x, 7, ends_of("out/checkpoint-2"))) for x in asked]
    kls = []
    for prompt, reply in stored("asked"):
        passes = (plain.forward(first, [*prompt, *reply[:-1]], x)[0][-len(reply) :] for x in (None, plain.bypassing(2)))
        kls.append(plain.metrics(*passes, np.array(reply))["kl"])
    expected = [np.concatenate(kls).mean(), np.mean([x[0] for x in kls]), np.mean([x[-1] for x in kls])]
    assert len(set(map(len, kls))) > 1
    [found] = query("SELECT kl, first_kl, last_kl FROM profiles WHERE step = 1 AND block = 2")
    assert found == pytest.approx(expected, rel=1e-3)
    no_more_writing()
    as_writer(save_run("out", [3]) / "checkpoint-3", template)
    bbp(*command)
    as_writer(save_run("out", [4]) / "checkpoint-4", template)
    bbp("eval", "out")
    assert query("SELECT count(DISTINCT step), count(DISTINCT positions) FROM profiles") == [(4, 1)]
    assert "--new-tokens 7" in refusal(bbp(*command[:-1], 8, fails=True))


@pytest.mark.parametrize("template", [CHAT, None])
def test_own_prompts_are_seeded_and_shared_by_runs_and_shards(bbp, template, start_streaming):
    for step in (1, 2):
        as_writer(save_run("out", [step]) / f"checkpoint-{step}", template)
    evaluate("out", generate="self", items=5, new_tokens=6, db="whole.db")
    assert len({tuple(prompt) for prompt, _ in stored("self", "whole.db")}) > 2
    start_streaming()
    for shard in ("0/2", "1/2"):
        bbp("eval", "out", "--generate", "self", "--items", 5, "--new-tokens", 6, "--shard", shard)
    bbp("merge", *Path().glob("bbp.shard-*.db"))
    bbp("eval", "out/checkpoint-1", "--generate", "self", "--trajectory", "out", "--run", "other")
    assert stored("self") == stored("self", "whole.db")


def test_stats_names_the_blocks_that_starting_and_ending_lean_on(bbp):
    as_writer(save(tiny_model(), "model"))
    bbp("eval", "model", "--generate", "self", "--new-tokens", 30)
    execute("UPDATE measurements SET first_kl = kl + 5 * (block = 1) - 1, last_kl = kl + 9 * (block = 3) - 1")
    rows = analyse("writing")
    assert [(x["name"], x["block"]) for x in rows if "leans" in x["name"]] == [
        ("starting_leans_on", 1),
        ("ending_leans_on", 3),
    ]
    assert "Ending a reply leans on block 3" in " ".join(bbp("stats").stdout.split())
    bbp("eval", "model", "--generate", "short=self", "--new-tokens", 1, "--db", "short.db")
    assert "too few to show" in " ".join(bbp("stats", "--db", "short.db").stdout.split())
    assert "in order to write" in Path(bbp("report").stdout.strip()).read_text()


def test_explain_equals_free_writing_without_each_block(bbp, prompts):
    tokenizer = as_writer(save(tiny_model(), "model"))
    model, ends = plain.load("model"), ends_of("model")
    command = ["explain", "model", "--generate", prompts, "--new-tokens", 12]
    found = json.loads(bbp(*command, "--json").stdout)
    assert [x["block"] for x in found] == [None, 1, 2, 3]
    asked = [tokenizer.encode(f"u:{x}</s>a:") for x in PROMPTS]
    intact = [greedy(model, x, 12, ends) for x in asked]
    for row in found:
        replies = [greedy(model, x, 12, ends, [row["block"]] if row["block"] else []) for x in asked]
        assert row["replies"] == [tokenizer.decode(x, clean_up_tokenization_spaces=False) for x in replies]
        shares = [[x[-1] in ends, loops(x), x == y] for x, y in zip(replies, intact, strict=True)]
        assert [row["stops"], row["loops"], row["same"]] == pytest.approx(np.mean(shares, axis=0))
    assert "▸" in bbp(*command, "--block", 2).stdout
    [_, without_mlp] = json.loads(bbp(*command, "--block", 2, "--intervention", "mlp", "--json").stdout)
    with model.model.layers[2].mlp.register_forward_hook(lambda *x: x[2] * 0):
        replies = [greedy(model, x, 12, ends) for x in asked]
    assert without_mlp["replies"] == [tokenizer.decode(x, clean_up_tokenization_spaces=False) for x in replies]
    assert "only the interventions" in refusal(bbp(*command, "--intervention", "swap", fails=True))


def test_stored_replies_do_not_outlast_other_end_tokens_or_unmeasured_weights(bbp, prompts):
    as_writer(save(tiny_model(), "model"))
    command = ["eval", "model", "--generate", prompts, "--new-tokens", 9]
    bbp(*command)
    before = stored("asked")
    as_writer("model", ends=[3])
    assert "other end tokens" in refusal(bbp(*command, fails=True))
    execute("DELETE FROM measurements; UPDATE checkpoints SET weights_sha256 = NULL")  # as if it had been interrupted
    as_writer(save(tiny_model(seed=7), "model"))
    bbp(*command)
    assert before != stored("asked") == [(x, greedy(plain.load("model"), x, 9, ends_of("model"))) for x, _ in before]


def test_conversation_loses_its_last_answer(bbp):
    tokenizer = as_writer(save(tiny_model(), "model"))
    turns = [{"from": who, "value": "Hi"} for who in ("human", "gpt", "human", "gpt")]
    records = [{"conversations": turns}, *[{"instruction": "Add", "input": "1 2", "output": "3"}] * 2]
    bbp("eval", "model", "--generate", write_jsonl(records), "--new-tokens", 2)
    assert [tokenizer.decode(x) for x, _ in stored("*")] == ["<s>u:Hi</s>a:Hi</s>u:Hi</s>a:", "<s>u:Add\n1 2</s>a:"]


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_what_cannot_be_replied_to_is_refused(bbp, prompts, dry_run):
    def said(model, records):
        return refusal(bbp("eval", model, "--generate", write_jsonl(records), *dry_run, fails=True))

    as_writer(save(tiny_model(), "model"))
    assert "line 2: the prompt is empty" in said("model", [{"prompt": "a"}, {"prompt": " "}])
    assert "context is 64" in said("model", [{"prompt": "a" * 70}])
    assert "--text-field" in said("model", [{"ask": "a"}])
    assert "choices" in said("model", [{"question": "a", "choices": ["b", "c"]}])
    typo = ["--generate", write_jsonl([{"text": "a", "ask": "b"}]), "--text-field", "aks"]
    assert "aks is missing" in refusal(bbp("eval", "model", *typo, *dry_run, fails=True))
    assert "no end token" in said(save(tiny_model(eos_token_id=None), "endless"), [{"prompt": "a"}])
    assert "No tokenizer" in said(save(tiny_model(), "bare", tokenizer=False), [{"prompt": "a"}])


def test_mistakes_show_before_anything_is_written(bbp, prompts, no_more_writing):
    as_writer(save(tiny_model(), "model"))
    no_more_writing()
    for command in ("eval", "explain"):
        assert "--length has no effect" in refusal(
            bbp(command, "model", "--generate", prompts, "--length", 9, fails=True)
        )
    Path(save(tiny_model(eos_token_id=None), "endless"), "chat_template.jinja").write_text(CHAT)
    assert "no end token" in refusal(bbp("prune", "endless", "--drop", 1, *PRUNE, fails=True))


def test_a_json_list_of_texts_is_as_many_prompts(bbp):
    as_writer(save(tiny_model(), "model"))
    Path("list.json").write_text(json.dumps(["Why?", 'Say "a\nb".']))
    records = write_jsonl([{"prompt": "Why?"}, {"prompt": 'Say "a\nb".'}])
    bbp("eval", "model", "--generate", "list.json", "--generate", f"records={records}", "--new-tokens", 5)
    assert len(stored("list")) == 2 and stored("list") == stored("records")


def test_chat_model_is_pruned_on_its_conversations_and_judged_by_its_replies(bbp, no_more_writing):
    as_writer(save(tiny_model(), "model"))
    command = ["prune", "model", "--text", write_text(), "--drop", 1, "--repair", "--fit-tokens", 900, *PRUNE]
    printed = bbp(*command).stdout
    assert "48 prompts that played no part" in printed.splitlines()[1]
    ends = ends_of("model")
    assert all(reply[-1] in ends for _, reply in stored("self-selection")) and stored("self-fitting-*")
    no_more_writing()
    [own] = [x for x in json.loads(bbp(*command, "--export", "small", "--json").stdout)["costs"] if "stops_change" in x]
    replies = [greedy(plain.load("small"), prompt, 8, ends) for prompt, _ in stored("self-report")]
    before = np.mean([reply[-1] in ends for _, reply in stored("self-report")])
    after = np.mean([reply[-1] in ends for reply in replies])
    assert [own[x]["estimate"] for x in ("stops", "stops_change")] == pytest.approx([after, after - before])
    assert own["loops"]["estimate"] == pytest.approx(np.mean(list(map(loops, replies))))
    card = Path("small/README.md").read_text()
    assert card.index("stop with an end token") < card.index("## Repair")


def test_search_weighs_the_ends_of_replies(bbp):
    as_writer(save(tiny_model(), "model"))
    command = ["prune", "model", "--drop", 1, *PRUNE, "--json"]
    [first] = json.loads(bbp(*command).stdout)["dropped"]
    execute(f"UPDATE measurements SET last_kl = 99 WHERE block = {first}")
    assert json.loads(bbp(*command).stdout)["dropped"] != [first]


@pytest.mark.parametrize(
    ("template", "options", "chosen_on"),
    [
        (None, [], ["self"]),
        (None, ["--text", "text.txt"], ["text"]),
        (None, ["--no-generate"], ["demo-general"]),
        (CHAT, ["--text", "text.txt", "--no-generate"], ["text"]),
        (CHAT, ["--generate", "asked.txt"], ["asked"]),
    ],
)
def test_mixture_is_what_the_model_will_meet(bbp, prompts, template, options, chosen_on):
    as_writer(save(tiny_model(), "model"), template)
    write_text()
    bbp("prune", "model", "--blocks", 2, "--repair", "--fit-tokens", 400, *PRUNE[:-2], *options)
    assert [x for (x,) in query("SELECT given_name FROM contexts WHERE role = 'selection'")] == chosen_on
    assert not {tuple(x + y) for x, y in stored("asked-report")} & {tuple(x + y) for x, y in stored("asked-[sf]*")}
