"""No option is ignored, no name means two things, and token ids get the opening that their model needs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sweeps import TEXT, refusal
from tiny import SMALL, query, save, save_run, tiny_model, tokenizer_with, write_text

from bbp import BbpError, profile

TASK = ["--task", "quiz.jsonl"]


@pytest.fixture(autouse=True)
def _files():
    write_text()
    Path("quiz.jsonl").write_text(json.dumps({"context": "a", "choices": ["b", "c"], "gold": 0}))
    save(tiny_model(blocks=3), "model")


@pytest.mark.parametrize(
    ("command", "others", "option"),
    [
        ("eval", TEXT, ["--items", 5]),
        ("eval", TEXT, ["--text-field", "body"]),
        ("eval", ["--text", "demo-math", *SMALL], ["--text-field", "body"]),
        ("eval", TEXT, ["--token-dtype", "uint16"]),
        ("eval", TEXT, ["--base", "elsewhere/model"]),
        ("eval", TEXT, ["--config", "model"]),
        ("eval", TEXT, ["--beside-adapter", "base"]),
        ("eval", TASK, ["--answers-only"]),
        ("eval", TASK, ["--length", 8]),
        ("eval", TASK, ["--windows-per-seed", 2]),
        ("eval", TASK, ["--text-seeds", "1,2"]),
        ("eval", TASK, ["--bos", 1]),
        ("eval", TASK, ["--num-fewshot", 1]),
        ("eval", TASK, ["--max-text", "1MB"]),
        ("explain", ["--prompt", "a"], ["--top", 3]),
        ("explain", ["--prompt", "a"], ["--config", "model"]),
        ("explain", ["--prompt", "a"], ["--weights-key", "ema"]),
        ("explain", ["--block", 1, *TEXT], ["--ends"]),
        ("explain", ["--block", 1, *TEXT], ["--items", 5]),
        ("prune", ["--blocks", 1, *TEXT], ["--metric", "js"]),
        ("prune", ["--blocks", 1, *TEXT], ["--items", 5]),
        ("prune", ["--blocks", 1, *TEXT], ["--long-length", 65]),
    ],
    ids=str,
)
def test_option_that_would_have_no_effect_is_refused_before_any_work(bbp, command, others, option):
    assert option[0] in refusal(bbp(command, "model", *others, *option, fails=True))
    assert not Path("bbp.db").exists()


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (["stats", "--metric", "kl", "--metric=js"], "--metric"),
        (["table", "--metric", "kl", "--metric", "js"], "--metric"),
        (["export", "profiles", "--db", "a.db", "--db", "bbp.db"], "--db"),
        (["stats", "--json", "--format", "latex"], "--format"),
        (["diff", "1", "4", "--json", "--format", "latex"], "--format"),
        (["stats", "regions", "--top", 2], "--top"),
        (["stats", "persistence", "--draws", 200], "--draws"),
        (["stats", "idle", "--metric", "kl"], "--metric"),
        (["figure", "affine", "--typical"], "--typical"),
        (["table", "--run", 1, "--run", 77], "'77'"),
        (["perturb", "matched", "--shift", 3], "--shift"),
        (["perturb", "directions", "--scales", 1], "--scales"),
    ],
    ids=str,
)
def test_option_that_would_be_dropped_is_refused(bbp, arguments, option):
    bbp("import", "--example")
    assert option in refusal(bbp(*arguments, fails=True))


def test_the_seed_that_a_refusal_names_is_accepted(bbp):
    Path("quiz.jsonl").write_text("\n".join(json.dumps({"context": "a" * n, "target": "b"}) for n in range(1, 20)))
    bbp("eval", "model", *TASK, "--items", 3)
    assert "with --text-seeds 11." in refusal(bbp("eval", "model", *TASK, "--text-seeds", 5, fails=True))
    bbp("eval", "model", *TASK, "--text-seeds", 11)


def test_a_setting_of_a_study_need_bear_on_only_one_of_its_runs(bbp):
    tables = (f'[[trajectory]]\nname = "{x}"\nsources = ["model"]\n{x} = {{ a = "{y}" }}\n' for x, y in KINDS.items())
    Path("study.toml").write_text("items = 1\nlength = 8\n" + "".join(tables))
    bbp("eval", "--study", "study.toml")
    assert query("SELECT kind, length FROM contexts ORDER BY 1") == [("task", None), ("text", 8)]


KINDS = {"texts": "text.txt", "tasks": "quiz.jsonl"}


def test_arguments_of_profile_that_would_have_no_effect_are_refused():
    for argument in ({"items": 3}, {"text_field": "body"}, {"tokenizer": tokenizer_with("<s> $A")}):
        with pytest.raises(BbpError, match=f"{min(argument)}="):
            profile(tiny_model(), torch.arange(50).view(2, 25), **argument)


@pytest.mark.parametrize(
    ("own", "arguments"),
    [
        ("code", ["eval", "model", "--text", "code"]),
        ("demo-math", ["eval", "model", "--text", "sums=demo-math"]),
        ("gsm8k", ["prune", "model", "--drop", 1, *TEXT, "--report-text", "gsm8k"]),
        ("general", ["explain", "model", "--block", 1, "--text", "general"]),
        ("a=text.txt", ["eval", "model", "--text", "a=text.txt"]),
        ("arc_easy", ["eval", "model", "--task", "arc_easy"]),
        ("demo", ["eval", "--study", "demo"]),
        ("demo:1", ["eval", "demo:1", *TEXT]),
    ],
)
def test_name_of_a_file_that_bbp_knows_as_something_else_is_refused(bbp, own, arguments, monkeypatch):
    monkeypatch.setattr("bbp.inputs.data.sources.has_task", lambda name: name == "arc_easy")  # its index is slow
    save(tiny_model(blocks=3), own) if ":" in own else write_text(own)
    assert f"./{own}" in refusal(bbp(*arguments, fails=True))


def test_folder_with_the_name_of_a_cached_model_is_refused(bbp, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    save(tiny_model(blocks=3), "hub/models--model/snapshots/abc")
    assert "./model for the folder, or model@main" in refusal(bbp("eval", "model", *TEXT, fails=True))
    bbp("eval", "./model", *TEXT)


def test_the_default_text_has_a_name_of_its_own(bbp):
    bbp("eval", "model", *SMALL)
    assert query("SELECT domain, text_source FROM contexts") == [("demo-general", "demo-general")]


def test_name_of_both_a_trajectory_and_its_first_checkpoint_is_refused_by_diff(bbp):
    bbp("eval", "model", save_run("out", (10, 20), blocks=3), *TEXT)
    assert "model@checkpoint-20 and model@model" in refusal(bbp("diff", "model", "checkpoint-10", fails=True))
    bbp("diff", "model@model", "checkpoint-10")


IDS = np.random.default_rng(0).integers(256, size=4000)


@pytest.mark.parametrize(("family", "asks"), [("llama", True), ("gemma2", True), ("opt", True), ("gpt2", False)])
def test_ids_without_a_tokenizer_ask_whether_the_model_needs_its_bos(bbp, family, asks):
    np.save("val.npy", IDS)
    model = tiny_model(family, blocks=3, bos_token_id=256)
    command = ["eval", save(model, "bare", tokenizer=False), "--text", "val.npy", *SMALL]
    if not asks:
        bbp(*command)
        assert query("SELECT bos FROM contexts") == [(None,)]
        return
    assert "--tokenizer, or say --bos 256 or --bos none" in refusal(bbp(*command, fails=True))
    with pytest.raises(BbpError, match='tokenizer=, or say bos=256 or bos="none"'):
        profile(model, IDS, length=24)
    bbp(*command, "--bos", 256)
    stored = [kl for (kl,) in query("SELECT kl FROM profiles")]
    for told in ({"bos": 256}, {"tokenizer": tokenizer_with("<s> $A")}):
        assert profile(model, IDS, length=24, windows_per_seed=2, **told)["kl"] == pytest.approx(stored, rel=1e-4)
    assert profile(model, IDS, length=24, windows_per_seed=2, bos="none")["kl"] != pytest.approx(stored, rel=1e-4)
    bbp(*command)
    assert "measured with --bos 256" in refusal(bbp(*command, "--bos", "none", fails=True))


def test_padded_ids_are_refused(bbp):
    np.save("val.npy", np.where(np.arange(len(IDS)) % 40 < 25, IDS, 260))
    assert "token 260, which must be padding" in refusal(bbp("eval", "model", "--text", "val.npy", *SMALL, fails=True))
    with pytest.raises(BbpError, match="must be padding"):
        profile(tiny_model(), np.load("val.npy").reshape(-1, 40)[:4])
