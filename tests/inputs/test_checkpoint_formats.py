"""Checkpoints in the forms that training code writes, by the libraries that write them."""

import copy
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_writers import WRITERS, assert_holds, optimizer_state, prefixed, run_folder
from databases import execute
from safetensors.torch import load_file, save_file, save_model
from sweeps import (
    TEXT,
    WITHOUT_TORCH,
    assert_close,
    in_new_process,
    load,
    measured,
    numbers,
    profile,
    refusal,
    streaming_budget,
)
from tiny import query, save, save_run, tiny_model, write_text

from bbp.core import weights
from bbp.errors import BbpError
from bbp.inputs.checkpoints.checksums import Hasher
from bbp.inputs.checkpoints.contents import is_complete
from bbp.inputs.checkpoints.snapshots import describe
from bbp.inputs.checkpoints.sources import default_trajectory, find_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def _text():
    write_text(words=400)


# GPT-NeoX's head has another name in memory than on disk, and GPT-2's is tied.
FAMILIES = [("gpt_neox", torch.bfloat16), ("gpt2", torch.float32)]


def identity(path):
    return Hasher({}).fingerprint(describe(str(Path(path).absolute()))).weights


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family[0])
def usual(request, tmp_path_factory):
    """A model, and the folder that save_pretrained has written it to."""
    family, dtype = request.param
    model = tiny_model(family, blocks=3).to(dtype)
    folder = save(model, tmp_path_factory.mktemp("usual"), tokenizer=False)
    assert identity(folder) != identity(save(tiny_model(family, blocks=3, seed=1).to(dtype), folder / "other"))
    return model, folder


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_weights_and_identity(name, usual, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 1000)
    model = copy.deepcopy(usual[0])
    shutil.copy(usual[1] / "config.json", ".")
    WRITERS[name](model, path := Path(name))
    assert identity(path) == identity(usual[1])
    assert is_complete(str(path.absolute()))
    assert_holds(path, model)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the ranks are forked")
def test_checkpoint_of_three_ranks_is_read_without_its_optimizer(monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 1000)
    model = tiny_model(blocks=3)
    folder = run_folder(model) / "step-10"
    script = Path(__file__).parents[1] / "helpers/save_on_ranks.py"
    subprocess.run([sys.executable, script, save(model, "usual"), folder], check=True, timeout=300)
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    others = [place for index, place in places.items() if not index.fqn.startswith("app.model.")]
    assert len({place.relative_path for place in others}) == 3
    for place in others:
        with (folder / place.relative_path).open("r+b") as file:
            file.seek(place.offset)
            file.write(bytes(place.length))
    assert_holds(folder, model)
    assert identity(folder) == identity("usual")
    (folder / "__1_0.distcp").unlink()
    assert not is_complete(str(folder.absolute()))
    with pytest.raises(BbpError, match=r"lacks __1_0\.distcp"):
        load(folder)

    for shards in folder.parent.glob("*-shards"):  # which only newer releases of torch write
        assert_holds(shards, model)
        assert identity(shards) == identity("usual")
        assert is_complete(str(shards.absolute()))
        first, _, last = sorted(shards.glob("shard-*"))
        last.rename("last")
        with pytest.raises(BbpError, match="misshapen"):
            load(shards)
        Path("last").rename(last)
        first.unlink()
        assert not is_complete(str(shards.absolute()))


@pytest.mark.parametrize("name", ["lightning.ckpt", "distributed-under-a-key"])
def test_run_with_its_config_elsewhere_is_streamed_resumed_perturbed_and_pruned(bbp, name):
    def write(step):
        path = Path("out", f"epoch=0-step={step}{Path(name).suffix}")
        WRITERS[name](tiny_model(seed=step, blocks=3), path)
        return path

    usual = save_run("usual", (10, 200), blocks=3)
    Path("out").mkdir()
    Path("out/config.json").write_text('{"lr": 0.1}')
    write(10)
    assert "give one with --config" in refusal(bbp("eval", "out", *TEXT, "--tokenizer", usual, fails=True))
    command = ["eval", "out", *TEXT, "--config", usual / "checkpoint-10"]
    assert "Streaming" in bbp(*command, "--max-memory", streaming_budget(bbp, *command)).stderr
    last = write(200)
    finished = bbp("eval", "out", *TEXT)
    assert measured() == ["epoch=0-step=10", "epoch=0-step=200"]
    assert_close(numbers(), profile(bbp, usual, db="usual.db"))
    rerun = in_new_process(WITHOUT_TORCH, "eval", "out", *TEXT)
    assert (rerun.returncode, rerun.stdout) == (0, finished.stdout), rerun.stderr
    if name != "lightning.ckpt":  # what follows sees only tensors, whatever format they came from
        return
    found, expected = (bbp("perturb", "matched", "--scales", 1, "--db", db).stdout for db in ("bbp.db", "usual.db"))
    assert found.split()[-1] == expected.split()[-1]

    config = shutil.copy(usual / "checkpoint-10/config.json", "small.json")
    tokenizer = ["--tokenizer", usual / "checkpoint-10"]
    bbp("prune", last, "--drop", 1, *TEXT, "--config", config, *tokenizer, "--export", "pruned")
    expected = tiny_model(seed=200, blocks=3).model.layers[2].mlp.up_proj.weight
    assert torch.equal(load_file("pruned/model.safetensors")["model.layers.1.mlp.up_proj.weight"], expected)


def test_folders_of_files_are_found_with_their_steps():
    def found(*paths):
        shutil.rmtree("out", ignore_errors=True)
        for path in paths:
            Path("out", path).parent.mkdir(parents=True, exist_ok=True)
            Path("out", path).touch()
        return [(x.name, x.step, os.path.relpath(x.address, "out")) for x in find_checkpoints(["out"])]

    assert found("config.json", "ckpt_20.pt", "ckpt_100.pt", "optimizer_20.pt", "last.ckpt", "val.bin") == [
        ("ckpt_20", 20, "ckpt_20.pt"),
        ("ckpt_100", 100, "ckpt_100.pt"),
    ]
    assert default_trajectory("out/ckpt_20.pt") == "out"
    assert found("model_000500.safetensors") == [("model_000500.safetensors", 500, "model_000500.safetensors")]
    assert found("step-5/model.pt", "step-5/optimizer.pt") == [("step-5", 5, "step-5")]
    assert [x.name for x in find_checkpoints(["out/step-5/model.pt"])] == ["step-5"]
    assert found("config.json", "model.safetensors", "global_step5/mp_rank_00_model_states.pt") == [("out", None, ".")]
    with pytest.raises(BbpError, match="List them in training order"):
        found("early.pt", "late.pt")
    with pytest.raises(BbpError, match=r"No file step9\.pt"):
        find_checkpoints(["step9.pt"])


def test_names_of_another_code_base_point_to_profile(bbp):
    model = tiny_model(blocks=3)
    renamed = {
        name.replace("self_attn", "attention").replace("model.", "my."): x for name, x in prefixed(model, "").items()
    }
    torch.save(renamed, run_folder(model) / "step1.pt")
    message = bbp("eval", "out", *TEXT, fails=True).stderr
    assert "do not match its config.json" in message or "does not load" in message  # by transformers' release
    assert "bbp.profile" in message


def test_unclear_or_absent_state_dict_is_refused():
    model = tiny_model(blocks=3)
    out = run_folder(model)
    torch.save({"student": model.state_dict(), "teacher": model.state_dict()}, out / "two.pt")
    torch.save(optimizer_state(model), out / "none.pt")
    (out / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, cause in {
        "two": "student and teacher",
        "none": "no model's state dict",
        "pointer": "git lfs pull",
    }.items():
        with pytest.raises(BbpError, match=cause):
            load(out / f"{name}.pt")


def test_ungathered_zero3_save_is_named(bbp):
    path = save(tiny_model(blocks=3), "model") / "model.safetensors"
    save_file({name: x.clone() if "norm" in name else torch.empty(0) for name, x in load_file(path).items()}, path)
    message = bbp("eval", "model", *TEXT, fails=True).stderr
    assert all(words in message for words in ("ZeRO-3", "zero_to_fp32.py", "stage3_gather_16bit_weights_on_model_save"))
    assert "save_pretrained" not in message
    assert is_complete(str(path.parent.absolute()))  # waiting would not mend it


def edit_config(folder, **settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_config_may_name_the_weights_file():
    named = tiny_model(blocks=3, seed=1)
    folder = save(tiny_model(blocks=3), "model")
    edit_config(folder, transformers_weights="tuned.safetensors")
    with pytest.raises(BbpError, match="transformers_weights"):
        load(folder)
    save_model(named, folder / "tuned.safetensors")
    assert torch.equal(type(named).from_pretrained(folder).lm_head.weight, named.lm_head.weight)
    assert_holds(folder, named)

    shutil.copytree(folder, "out/step-1", ignore=shutil.ignore_patterns("config.json"))
    shutil.copy(folder / "config.json", "out")
    with pytest.raises(BbpError, match="transformers_weights"):
        load("out/step-1")
    (folder / "model.safetensors").rename(folder / "step1.safetensors")
    assert [x.name for x in find_checkpoints(["model"])] == ["model"]


@pytest.mark.parametrize("model_type", ["invented", "vit"])
def test_unknown_model_type_is_named_and_points_to_profile(bbp, model_type):
    edit_config(save(tiny_model(blocks=3), "model"), model_type=model_type)
    message = refusal(bbp("eval", "model", *TEXT, fails=True))
    assert model_type in message and message.endswith("call bbp.profile.")


def test_final_model_is_measured_last_unless_it_repeats_a_checkpoint(bbp):
    out = save_run("out", (10, 20), blocks=3)
    for step in (10, 20):
        save(tiny_model(seed=step, blocks=3), out, max_shard_size="1GB")
        assert f"equals checkpoint-{step}" in bbp("eval", out, *TEXT).stderr
        assert measured() == ["checkpoint-10", "checkpoint-20"]
    bbp("prune", out, "--drop", 1, *TEXT, "--db", "pruned.db")
    assert query("SELECT name, source FROM checkpoints", db="pruned.db") == [("final", str(out.absolute()))]

    final = tiny_model(seed=20, blocks=3)
    final.lm_head.weight.data[-1, -1] += 1  # the last number that is compared
    save(final, out)
    (out / "checkpoint-20/trainer_state.json").write_text('{"global_step": 20, "max_steps": 25}')
    bbp("eval", out, *TEXT)
    assert query("SELECT name, step FROM checkpoints ORDER BY step")[-1] == ("final", 25)
    assert numbers()[-6:] == profile(bbp, save(final, "alone"), db="alone.db")


def test_pruning_needs_one_checkpoint_or_a_final_model(bbp):
    assert "no final model" in refusal(bbp("prune", save_run("out", blocks=3), "--drop", 1, *TEXT, fails=True))


def released_checksum(state):
    """As the first release computed it, of float32 tensors."""
    digests = (
        hashlib.sha256(json.dumps([name, "F32", x.shape]).encode() + x.numpy().tobytes()) for name, x in state.items()
    )
    return f"{sum(int(digest.hexdigest(), 16) for digest in digests) % 2**256:064x}"


def test_checksums_of_the_first_release_are_recognized(bbp):
    model = tiny_model("gpt2", blocks=3)
    assert identity(save(model, "usual")) == released_checksum(load_file("usual/model.safetensors"))
    torch.save(model.state_dict(), run_folder(model) / "pytorch_model.bin")  # which repeats the tied head
    bbp("eval", "out", *TEXT)
    released = released_checksum(model.state_dict())
    assert released != identity("out")
    execute(f"UPDATE checkpoints SET weights_sha256 = '{released}'; DELETE FROM file_checksums")
    bbp("eval", "out", *TEXT, "--per-token")
    assert query("SELECT weights_sha256 FROM checkpoints") == [(released,)]


@pytest.mark.parametrize("name", ["usual", "plain.pt", "old.pt", "distributed"])
def test_checkpoint_is_incomplete_while_any_file_is_cut_short(name):
    model, path = tiny_model(blocks=3), Path(name).absolute()
    assert not is_complete(str(path))
    WRITERS.get(name, lambda model, path: save(model, path, max_shard_size="60KB"))(model, path)
    files = [path] if path.is_file() else [x for x in path.iterdir() if x.name != "generation_config.json"]
    for file in files:
        whole = file.read_bytes()
        for length in (0, len(whole) // 2, len(whole) - 9):
            file.write_bytes(whole[:length])
            assert not is_complete(str(path)), file
        file.write_bytes(whole)
    assert is_complete(str(path))
