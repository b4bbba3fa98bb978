"""`bbp eval` on checkpoints as users have them."""

import argparse
import gc
import json
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from sweeps import TEXT, measured, refusal, rows, stored_files
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.engine.hardware import heap
from bbp.errors import BbpError
from bbp.evaluate import evaluate


@pytest.fixture(autouse=True)
def _text():
    write_text()


@pytest.fixture
def model():
    return save(tiny_model(blocks=3), "model")


@pytest.fixture
def out():
    return save_run("out", blocks=3)


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def edit_weights(folder, change):
    path = Path(folder, "model.safetensors")
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]


def test_one_checkpoint_prints_its_profile_and_records_its_provenance(bbp):
    save(tiny_model(), "model")
    lines = [line.split() for line in bbp("eval", "model", *TEXT).stdout.strip().splitlines()]
    assert lines[1] == ["block", "disagreement", "kl", "js", "nll_change", "margin_loss"]
    stored = query("SELECT block, disagreements, kl FROM profiles ORDER BY block")
    assert [line[:3] for line in lines[2:-2]] == [[str(b), f"{d / 144:.1%}", f"{kl:.4f}"] for b, d, kl in stored]
    assert [line[0] for line in lines[-2:]] == ["Disagreement", "Next,"]
    assert [block for block, *_ in stored] == [1, 2, 3]
    assert query("SELECT source, length(weights_sha256) FROM checkpoints") == [(str(Path("model").absolute()), 64)]
    assert query("SELECT min(passed) FROM checks") == [(1,)]
    assert torch.__version__ in query("SELECT environment FROM executions")[0][0]
    assert stored_files() == ["bbp.db"]


def test_checkpoints_print_side_by_side_for_each_text(bbp, out):
    records = json.dumps({"text": write_text("other.txt", seed=1).read_text()})
    output = bbp("eval", out, *TEXT, "--text", "piped=-", "--text", "demo-math", input=records).stdout
    assert [line.split()[1:] for line in output.splitlines() if line.split()[:1] == ["block"]] == [
        ["checkpoint-10", "checkpoint-20", "checkpoint-30"]
    ] * 3
    assert query("SELECT domain FROM contexts ORDER BY id") == [("text",), ("piped",), ("demo-math",)]


def test_python_api_stores_what_the_command_does(bbp, model):
    bbp("eval", model, *TEXT)
    evaluate(model, db="api.db", texts={"text": Path("text.txt")}, windows_per_seed=2, length=24)
    assert rows("api.db") == rows()
    with pytest.raises(BbpError, match="No folder"):
        evaluate("./absent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "--text", "short.txt", *SMALL], "too short: 14 tokens"),
        (["model", "--text", "absent.txt"], "No text at absent.txt"),
        (["./absent", *TEXT], "No folder ./absent"),
        (["empty", *TEXT], "has no config.json"),
        (["shallow", *TEXT], "has 2 blocks. A profile needs at least three"),
        (["model", "--text", "text.txt", "--length", 65], "--length 64 or less"),
        (["model", *TEXT, "--device", "tpu"], "Unknown device"),
        (["model", *TEXT, "--intervention", "span:2"], "does not fit"),
        (["model", *TEXT, "--db", "absent/bbp.db"], "its folder exists"),
    ],
)
def test_mistake_gets_one_line_and_stores_nothing(bbp, model, arguments, message):
    write_text("short.txt", words=3)
    save(tiny_model(blocks=2), "shallow")
    Path("empty").mkdir()
    before = sorted(Path().iterdir())
    assert message in refusal(bbp("eval", *arguments, fails=True))
    assert sorted(Path().iterdir()) == before


def test_tokenizer_comes_from_the_option_or_the_checkpoint_or_its_parent(bbp, model):
    checkpoint = save(tiny_model(blocks=3), "out/checkpoint-1", tokenizer=False)
    assert "No tokenizer" in refusal(bbp("eval", "out", *TEXT, fails=True))
    for number, (folder, options) in enumerate([(Path("out"), []), (checkpoint, []), (model, ["--tokenizer", model])]):
        for file in model.glob("tokenizer*") if folder != model else []:
            shutil.copy(file, folder)
        bbp("eval", "out", *TEXT, *options, "--db", f"{number}.db")
        assert query("SELECT tokenizer_source FROM contexts", db=f"{number}.db") == [(str(folder.absolute()),)]


def test_empty_tokenizer_is_refused(bbp):
    folder = save(tiny_model("gpt_neox", blocks=3), "model", tokenizer=False)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPTNeoXTokenizer"}')
    assert re.search("is empty|does not load", refusal(bbp("eval", folder, *TEXT, fails=True)))  # by the release
    assert stored_files() == []


def test_tokenizer_that_overflows_the_embedding_is_refused(bbp):
    save(tiny_model(blocks=3, vocab_size=250), "model")
    assert "256 tokens, and the embedding" in refusal(bbp("eval", "model", *TEXT, fails=True))
    assert stored_files() == []


def test_checkpoint_with_another_tokenizer_fails_alone(bbp, out):
    edit_json(out / "checkpoint-20/tokenizer.json", swap_two_tokens)
    assert "Its tokenizer differs" in bbp("eval", out, *TEXT, fails=True).stderr
    assert measured() == ["checkpoint-10", "checkpoint-30"]


def test_second_run_of_a_study_cannot_bring_other_token_ids(bbp, out):
    edit_json(out / "checkpoint-20/tokenizer.json", swap_two_tokens)
    Path("study.toml").write_text(
        '[[trajectory]]\nname = "t"\nruns = { a = ["out/checkpoint-10"], b = ["out/checkpoint-20"] }'
    )
    assert "another tokenizer" in bbp("eval", "--study", "study.toml", *SMALL, fails=True).stderr
    assert measured() == ["checkpoint-10"]


def test_run_listed_twice_cannot_give_one_checkpoint_two_folders(bbp, out):
    shutil.copytree(out, "copy")
    entry = '[[trajectory]]\nname = "t"\nruns = {{ a = ["{}/checkpoint-10"] }}\n'
    Path("study.toml").write_text(entry.format("out") + entry.format("copy"))
    assert (
        "differ in checkpoint checkpoint-10 of run a" in bbp("eval", "--study", "study.toml", *SMALL, fails=True).stderr
    )
    assert query("SELECT source FROM checkpoints") == [(str(out.resolve() / "checkpoint-10"),)]


def test_prefixes_shards_and_pickles_hold_the_same_weights(bbp):
    module = tiny_model(blocks=3)
    for step in range(4):
        save(module, f"out/step{step}")
    save(module, "out/step4", max_shard_size="40KB")
    edit_weights("out/step1", lambda weights: {f"_orig_mod.{name}": x for name, x in weights.items()})
    edit_weights("out/step2", lambda weights: {f"module.{name}": x for name, x in weights.items()})
    torch.save(module.state_dict(), "out/step3/pytorch_model.bin")
    Path("out/step3/model.safetensors").unlink()
    result = bbp("eval", "out", *TEXT)
    assert "step0 and step1 and step2 and step3 and step4 have IDENTICAL WEIGHTS" in result.stderr
    assert query("SELECT count(*), count(DISTINCT kl), count(DISTINCT intact_nll) FROM profiles") == [(5, 1, 1)]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def pickle_with_an_object(folder):
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    torch.save({**weights, "args": argparse.Namespace()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def add_shards(folder):
    stale = (folder / "model.safetensors").read_bytes()
    save(tiny_model(blocks=3), folder, max_shard_size="40KB")
    (folder / "model.safetensors").write_bytes(stale)


def lose_a_shard(folder):
    add_shards(folder)
    (folder / "model.safetensors").unlink()
    next(folder.glob("model-00002-*")).unlink()


def leave_an_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')


DAMAGE = {
    "1 missing, such as model.norm.weight": lambda folder: edit_weights(
        folder, lambda weights: {name: x for name, x in weights.items() if name != "model.norm.weight"}
    ),
    "1 unexpected, such as model.layers.3.x": lambda folder: edit_weights(
        folder, lambda x: {**x, "model.layers.3.x": torch.ones(1)}
    ),
    "cut short": lambda folder: cut_short(folder / "model.safetensors"),
    "not valid JSON": lambda folder: cut_short(folder / "config.json"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "one of them is stale": add_shards,
    "lacks model-00002": lose_a_shard,
    "runs no pickled code": pickle_with_an_object,
    "holds an adapter and whole weights": leave_an_adapter,
    "has 4 blocks": lambda folder: save(tiny_model(blocks=4), folder),
    "does not load": lambda folder: cut_short(folder / "tokenizer.json"),
}


def test_broken_checkpoints_are_recorded_passed_over_and_retried(bbp):
    steps = range(len(DAMAGE) + 1)
    save_run("out", steps, blocks=3)
    for step, damage in enumerate(DAMAGE.values(), 1):
        damage(Path(f"out/checkpoint-{step}"))

    listed = bbp("eval", "out", *TEXT, fails=True).stderr.partition(f"Error: {len(DAMAGE)} failures")[2]

    assert measured() == ["checkpoint-0"]
    recorded = dict(query("SELECT step, message FROM failures JOIN checkpoints ON id = checkpoint_id"))
    for step, cause in enumerate(DAMAGE, 1):
        assert cause in recorded[step]
        assert f"checkpoint-{step} failed: {recorded[step]}" in listed
    assert f"1 done, 0 missing, {len(DAMAGE)} failed" in bbp("status").stdout

    shutil.rmtree("out")
    bbp("eval", save_run("out", steps, blocks=3), *TEXT)
    assert len(measured()) == len(steps)
    assert query("SELECT * FROM failures") == []


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_half_written_first_checkpoint_does_not_stop_the_others(bbp, out, file):
    cut_short(out / "checkpoint-10" / file)
    assert "checkpoint-10 failed" in bbp("eval", out, *TEXT, fails=True).stderr
    assert measured() == ["checkpoint-20", "checkpoint-30"]


def test_remote_code_runs_only_with_the_flag(bbp, model, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "open('code-ran', 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(model / "config.json", lambda config: config.update(model_type="own", auto_map=classes))
    assert "--trust-remote-code" in refusal(bbp("eval", model, *TEXT, fails=True, input="y\n"))
    assert not Path("code-ran").exists()
    bbp("eval", model, *TEXT, "--trust-remote-code")
    assert Path("code-ran").exists()
    assert measured() == ["model"]


def test_python_leaves_the_allocator_and_the_collector_as_they_were(monkeypatch):
    glibc = Mock()
    monkeypatch.setattr(heap, "_glibc", lambda: glibc)
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: pytest.fail("the collector was changed"))
    evaluate(save(tiny_model(blocks=3), "model"), texts={"text": write_text()}, length=8)
    assert {name for name, _, _ in glibc.method_calls} == {"malloc_trim"}
    assert "THP_MEM_ALLOC_ENABLE" not in os.environ
