"""`bbp eval --task`, and what the other commands make of a task."""

import csv
import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from families import FAMILIES, HOOKED
from sweeps import TEXT, assert_close, refusal
from task_items import choice_items, expected_item, words, write_jsonl
from tiny import query, save, save_run, tiny_model, write_text

import bbp as package
from bbp.analyse import analyse, read_run
from bbp.core import windows
from bbp.engine.loading.demo import byte_tokenizer
from bbp.evaluate import evaluate

NUMBERS = "SELECT kl, js, nll_change, r_nat, accuracy, disagreement FROM responses ORDER BY step, intervention, block"


def assert_as_plain_passes(model, items, blocks=(1, 2, 3)):
    for block in blocks:
        for window, item in enumerate(items):
            expected = expected_item(model, item, plain.bypassing(block))
            sql = f"SELECT {', '.join(expected)} FROM window_counts WHERE block = ? AND window = ?"
            assert query(sql, block, window)[0] == pytest.approx(list(expected.values()), rel=1e-3, abs=2e-4)


def method():
    return {x for (x,) in query("SELECT json_extract(environment, '$.method') FROM executions")}


@pytest.mark.parametrize("name", [*FAMILIES, *HOOKED])
def test_choices_agree_with_unpadded_passes_in_every_family(bbp, name):
    family, items = (FAMILIES | HOOKED)[name], choice_items(6)
    folder = save(tiny_model(family.model_type, **family.settings), "model")
    bbp("eval", folder, "--task", write_jsonl(items))
    assert method() == {"hooks" if name in HOOKED else "sweep"}
    if name != "RWKV":  # the reference does not follow its rescaled residual
        assert_as_plain_passes(plain.load(folder), items, blocks=[2])


def test_short_items_keep_their_position_encoding_beside_long_ones(bbp):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    folder = save(tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32), "model")
    items = [{"context": words(random.Random(size), 30)[:size], "target": "ab"} for size in (50, 12)]
    bbp("eval", folder, "--task", write_jsonl(items))
    assert_as_plain_passes(plain.load(folder), items, blocks=[1])


def test_targets_agree_with_plain_passes_and_accuracy_counts_items(bbp):
    model, generator = tiny_model(), random.Random(0)
    # It learns one phrase, so that some targets are right.
    optimizer, ids = (
        torch.optim.Adam(model.parameters(), 0.02),
        torch.tensor([byte_tokenizer().encode("x ab ab ab ab")]),
    )
    for _ in range(12):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    items = [{"context": "x" + " ab" * (x % 3), "target": words(generator, 3) if x % 2 else "ab"} for x in range(12)]
    bbp("eval", save(model, "model"), "--task", write_jsonl(items))
    assert_as_plain_passes(model, items)
    assert len(set(query("SELECT positions FROM window_counts"))) > 1
    assert query("SELECT DISTINCT intact_accuracy FROM profiles") == [(0.5,)]
    assert [x["estimate"] for x in analyse("tasks") if x["name"] == "intact_accuracy"] == [0.5]
    found = package.profile(model, task="task.jsonl", tokenizer=byte_tokenizer())
    assert list(found["intact_accuracy"]) == [0.5] * 3
    assert found["kl"] == pytest.approx(np.ravel(query("SELECT kl FROM profiles ORDER BY block")), rel=1e-3)


def test_packing_streaming_and_resuming_change_nothing(bbp, monkeypatch, start_streaming):
    command = ["eval", save_run("out", [1, 2], blocks=4), "--task", write_jsonl(choice_items(12)), "--ends"]
    command += [x for name in ("attention", "mlp", "swap", "repeat", "span:2") for x in ("--intervention", name)]
    bbp(*command, "--db", "packed.db")
    monkeypatch.setattr(windows, "LEAST_ROOM", 1)
    start_streaming()
    for shard in ("0/2", "1/2"):
        bbp(*command, "--batch-size", 1, "--shard", shard)
    bbp("merge", *Path().glob("bbp.shard-*.db"))
    assert_close(query(NUMBERS), query(NUMBERS, db="packed.db"))
    assert json.loads(bbp("compare", "packed.db", "--json").stdout)["conflict"] == 0


def test_later_checkpoints_need_no_file_and_other_items_are_refused(bbp):
    task = write_jsonl(choice_items(30))
    bbp("eval", save_run("out", [1]), "--task", task, "--items", 8)
    assert "--items 8" in refusal(bbp("eval", "out", "--task", task, "--items", 9, fails=True))
    bbp("eval", save_run("out", [2]), "--task", task)
    task.unlink()
    bbp("eval", save_run("out", [3]))
    assert query("SELECT step, positions FROM profiles WHERE block = 1") == [(1, 8), (2, 8), (3, 8)]


def test_smaller_sample_is_part_of_a_larger_one(bbp):
    task, model = write_jsonl(choice_items(40)), save(tiny_model(blocks=3), "model")
    lines = []
    for count, seed in ((5, 11), (15, 11), (15, 12)):
        bbp("eval", model, "--task", task, "--items", count, "--text-seeds", seed, "--db", (db := f"{count}-{seed}.db"))
        lines.append({line for (line,) in query("SELECT token_start FROM windows", db=db)})
    assert lines[0] < lines[1] != lines[2] and len(lines[0]) == 5


def test_long_item_loses_the_start_of_its_context(bbp):
    model, item = tiny_model(), {"context": "abcdefghij" * 20, "choices": ["xy", "zw"], "gold": 1}
    bbp("eval", save(model, "model"), "--task", write_jsonl([item]))
    assert_as_plain_passes(model, [{**item, "context": item["context"][-62:]}])


@pytest.fixture
def measured_run(bbp):
    """A task whose gold answers are those of the last checkpoint, beside a text."""
    items, last = choice_items(60), plain.load(save_run("out", (1, 2, 3)) / "checkpoint-3")
    for item in items:
        item["gold"] = next(x for x in range(4) if expected_item(last, {**item, "gold": x}, None)["accuracy"])
    write_text()
    printed = bbp("eval", "out", "--task", f"quiz={write_jsonl(items)}", *TEXT, "--per-token").stdout
    assert "intact accuracy" in printed and "100.0%" in printed
    return items


def test_answers_lead_with_the_task_and_every_command_takes_it(bbp, measured_run):
    said = " ".join(bbp("stats").stdout.split())
    assert "1 text and 1 task" in said and said.index("each task need") < said.index("matter most")
    assert (
        "beats guessing: of 60 items, it gets 100.0%" in said
        and "ranking correlates with that on the text text" in said
    )
    rows = analyse("tasks")
    [chance] = [x["estimate"] for x in rows if x["name"] == "chance"]
    assert chance == pytest.approx(np.mean([1 / len(x["choices"]) for x in measured_run]))
    losses = [x for x in rows if x["name"] == "accuracy_loss" and x["checkpoint"] == "checkpoint-3"]
    lost = 1 - read_run(domain="quiz")["accuracy"][-1]  # [block, item]
    for row, of_block in zip(losses, lost, strict=True):
        assert (row["estimate"], row["resampled"]) == (pytest.approx(of_block.mean()), "items")
        assert row["high"] - row["low"] == pytest.approx(2 * 1.96 * of_block.std() / 60**0.5, abs=0.03)
    for name in ("persistence", "concentration", "retention", "transfer"):
        assert any(x["domain"] == "quiz" and x["estimate"] is not None for x in analyse(name))
    assert "loss of accuracy" in bbp("diff", "1", "3", "--metric", "accuracy_loss").stdout
    assert "The loss of accuracy of block" in " ".join(bbp("stats", "--metric", "accuracy_loss").stdout.split())
    assert "accuracy.png" in bbp("figure", "all").stdout
    assert "each task need" in Path(bbp("report").stdout.strip()).read_text()
    assert "(quiz): it needs whole windows of text" in bbp("stats", "strata").stdout
    assert "Leaving out quiz" in bbp("perturb", "matched").stderr
    bbp("export", "window_counts", "--out", "counts.csv")
    assert "Ignoring" not in bbp("import", "counts.csv", "--db", "imported.db").stderr
    sql = "SELECT accuracy, accuracy_norm FROM profiles WHERE domain = 'quiz' ORDER BY step, block"
    assert query(sql, db="imported.db") == query(sql)


def test_task_at_chance_is_said_to_show_nothing(bbp):
    items = [{"context": f"item {x}", "choices": ["w", "x"], "gold": x % 2} for x in range(40)]
    bbp("eval", save(tiny_model(), "model"), "--task", write_jsonl(items))
    said = " ".join(bbp("stats").stdout.split())
    assert "not clearly better than guessing" in said and "loses most" not in said


def test_explain_shows_the_items_whose_answer_changes(bbp):
    model, items = tiny_model(), choice_items(20)
    command = ["explain", save(model, "model"), "--task", write_jsonl(items), "--block", 1, "--top", 99]
    shown = json.loads(bbp(*command, "--json").stdout)
    changed = [n for n, x in enumerate(items, 1) if expected_item(model, x, plain.bypassing(1))["disagreement"]]
    assert sorted(x["line"] for x in shown) == changed != []
    for row in shown:
        item = items[row["line"] - 1]
        assert row["next_token"] == item["choices"][item["gold"]] and item["context"].endswith(row["context"])
        assert row["token"] != row["intact_token"] and row["token"] in item["choices"]
    assert "right answer" in bbp(*command).stdout


def test_study_python_and_the_monitor_give_the_same_numbers(bbp):
    model, task = tiny_model(), write_jsonl([*choice_items(), {"context": "a" * 99, "choices": ["b", "c"], "gold": 0}])
    save(model, "out/step1")
    Path("study.toml").write_text('tasks = {task = "task.jsonl"}\n[[trajectory]]\nname = "out"\nsources = ["out"]')
    assert "13 items" in bbp("eval", "--study", "study.toml", "--dry-run").stderr
    bbp("eval", "--study", "study.toml")
    evaluate("out", tasks={"task": task}, db="python.db")
    recorded = package.Monitor(task=task, tokenizer=byte_tokenizer(), db="live.db").record(model, 1)
    for db in ("python.db", "live.db"):
        assert_close(query(NUMBERS, db=db), query(NUMBERS))
    found = package.profile(model, task=task, tokenizer=byte_tokenizer())
    assert [(x,) for x in found["accuracy"]] == query("SELECT accuracy FROM profiles ORDER BY block")
    assert found.per_window("kl") == pytest.approx(read_run()["kl"][0], rel=1e-3, abs=1e-5)
    assert recorded.scalars()["bbp/accuracy/block_02"] == found["accuracy"][1]
    assert "13 items" in repr(found) and "accuracy" in repr(found)


@pytest.mark.download
@pytest.mark.parametrize("task", ["arc-easy", "lambada"])
def test_pythia_gives_the_harnesss_scores_for_every_item(shared, reference, task):
    import transformers
    from sweeps import windows_of_text

    from bbp.core.interventions import BYPASS
    from bbp.core.settings import Evaluation
    from bbp.engine.model.opened import opened
    from bbp.engine.passes import sweep

    with (shared / f"corpora/{task}-test.jsonl").open() as lines:
        Path("first.jsonl").write_text("".join(islice(lines, 60)))
    name = "EleutherAI/pythia-70m"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    items, _ = windows_of_text("first.jsonl", tokenizer, None, 2048, Evaluation((name,)), is_task=True)
    batch, found = items.batch(), {}
    with opened(plain.load(name)) as model:
        values = sweep.measure(model, batch, BYPASS.conditions(6))
    keys = [(x, c) for x, item in zip(batch.windows, batch.contents, strict=True) for c in range(len(item.scored))]
    ends = np.cumsum([len(scored) for item in batch.contents for scored in item.scored])[:-1]
    for condition, x in values.items():
        passes = {"": (x["intact_nll"], "intact_token"), condition.block: (x["intact_nll"] + x["nll_change"], "token")}
        for block, (nll, top) in passes.items():
            for key, loss, hits in zip(keys, np.split(nll, ends), np.split(x[top] == batch.targets, ends), strict=True):
                found[str(block), *key] = (-loss.sum(), hits.all())
    with (reference / "pythia-70m-tasks.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["task"] == task]
    assert len(rows) == len(found)
    scores, are_greedy = zip(*(found[row["block"], int(row["item"]), int(row["choice"])] for row in rows), strict=True)
    assert list(are_greedy) == [row["is_greedy"] == "1" for row in rows]
    # Pythia amplifies float32's rounding, so plain passes on another processor differ from the reference as much.
    errors = abs(np.array(scores) - [float(row["log_likelihood"]) for row in rows])
    assert np.quantile(errors, 0.99) < 0.01 and errors.max() < 0.02
