"""A checkpoint's own weights, where stale files or other kinds of weights lie beside them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mock_hub import mock_hub, set_offline
from sweeps import TEXT, measured, numbers, profile, refusal
from tiny import save, tiny_model, write_text


@pytest.fixture(autouse=True)
def _text():
    write_text(words=400)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path) as served:
        served.publish("lab/run", "main", save(tiny_model(blocks=3, seed=9), "final"))
        yield served


def beside_main(form):
    """A folder with main's model.safetensors, and an early model in another form."""
    early = tiny_model(blocks=3)
    save(early, "early")
    if form == "shards":
        save(early, "branch", max_shard_size="40KB")
        shutil.copy("final/model.safetensors", "branch")
    else:
        torch.save(early.state_dict(), shutil.copytree("final", Path("branch")) / "pytorch_model.bin")
    return "branch"


@pytest.mark.parametrize(("form", "has_checksums"), [("shards", True), ("bin", False)])
def test_branch_gives_its_own_weights_and_not_those_that_it_inherited(bbp, hub, monkeypatch, form, has_checksums):
    hub.has_checksums = has_checksums
    hub.publish("lab/run", "step5", beside_main(form))
    bbp("eval", "lab/run@step5", *TEXT)
    assert numbers() == profile(bbp, "early", db="early.db")
    assert has_checksums == all(name != "model.safetensors" for _, name in hub.weight_downloads())
    set_offline(monkeypatch, True)
    assert profile(bbp, "lab/run@step5", db="offline.db") == numbers()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_only_the_last_step_may_hold_nothing_but_the_weights_of_main(bbp, hub, has_checksums):
    hub.has_checksums = has_checksums
    hub.publish("lab/run", "step1", save(tiny_model(blocks=3), "early"))
    for branch in ("step5", "step9"):
        hub.publish("lab/run", branch, "final")
    said = bbp("eval", "lab/run", "--match", "step*", *TEXT, fails=True).stderr
    assert "lab/run@step5 is the file of the main branch" in said
    assert measured() == ["step1", "step9"]


def test_rate_limit_does_not_let_the_weights_of_main_pass(bbp, hub):
    hub.publish("lab/run", "step5", beside_main("bin"))
    hub.limits["/revision/main"] = 20 * [{}]
    assert "HTTP 429" in bbp("eval", "lab/run@step5", *TEXT, fails=True).stderr
    assert measured() == []


def test_branch_with_one_shard_of_main_is_refused(bbp, hub):
    hub.publish("lab/big", "main", save(tiny_model(blocks=3, seed=9), "whole", max_shard_size="40KB"))
    save(tiny_model(blocks=3), "mixed", max_shard_size="40KB")
    shutil.copy(shard := min(Path("whole").glob("model-*")), "mixed")
    hub.publish("lab/big", "step5", "mixed")
    assert f"{shard.name} in lab/big@step5" in refusal(bbp("eval", "lab/big@step5", *TEXT, fails=True))


def test_folder_whose_two_formats_disagree_is_refused(bbp):
    final = save(tiny_model(blocks=3, seed=9), "final")
    assert "hold different weights" in refusal(bbp("eval", beside_main("bin"), *TEXT, fails=True))
    torch.save(tiny_model(blocks=3, seed=9).bfloat16().state_dict(), "branch/pytorch_model.bin")
    assert profile(bbp, "branch", db="both.db") == profile(bbp, final, db="final.db")


def save_kinds(step, *keys):
    Path("out").mkdir(exist_ok=True)
    saved = {key: tiny_model(blocks=3, seed=step + len(key)).state_dict() for key in keys}
    torch.save(saved, f"out/step{step}.pt")


@pytest.mark.parametrize(
    ("first", "second"),
    [(["model", "ema"], ["ema"]), (["state_dict"], ["state_dict", "current_model_state"])],
)
def test_a_run_takes_one_kind_of_weights(bbp, first, second):
    save_kinds(1, *first), save_kinds(2, *second)
    said = bbp("eval", "out", "--config", save(tiny_model(blocks=3), "base"), *TEXT, fails=True).stderr
    assert "A run has one kind" in said and measured() == ["step1"]


def test_weights_key_must_apply_to_all_but_the_model_that_the_run_began_from(bbp):
    base = save(tiny_model(blocks=3), "base")
    assert "does not apply" in refusal(bbp("eval", base, "--weights-key", "ema", *TEXT, "--db", "x.db", fails=True))
    save_kinds(1, "model", "ema")
    bbp("eval", base, "out", "--config", base, "--weights-key", "ema", *TEXT)
    assert measured() == ["base", "step1"]
    later = save(tiny_model(blocks=3, seed=2), "out/step2")
    assert "does not apply" in bbp("eval", later, "--trajectory", "base", fails=True).stderr


def test_a_trained_head_is_not_lost_to_a_config_that_ties_it(bbp):
    expected = profile(bbp, save(tiny_model(blocks=3), "model"), db="untied.db")
    tiny_model(blocks=3, tie_word_embeddings=True).config.save_pretrained("model")
    if int(pytest.importorskip("transformers").__version__[0]) < 5:
        assert "differs from the embedding" in refusal(bbp("eval", "model", *TEXT, fails=True))
    else:
        assert profile(bbp, "model", db="tied.db") == expected


def test_the_host_programs_partial_files_are_left_alone():
    program = "import bbp.evaluate, bbp.inputs.checkpoints.hub; file = open('mine.incomplete', 'w')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Path("mine.incomplete").exists()
