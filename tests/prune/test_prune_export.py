"""An export is the model that was measured, or it is refused."""

import copy
import errno
import json
import os
import runpy
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import plain
import pytest
import torch
import transformers
from families import FAMILIES
from prunings import (  # noqa: F401
    cost,
    edit_config,
    every_repair_fixture,
    mean_metrics,
    names,
    no_rehearsal_fixture,
    prune_fixture,
    prune_ids_fixture,
    save_bare,
    shrink,
)
from safetensors.torch import load_file, save_file
from tiny import SMALL, query, save, tiny_model

from bbp.prune.configs import pruned_config


@pytest.mark.parametrize("name", ["GPT-2", "OLMo-2", "OLMo-3", "Gemma-2"])
def test_export_is_a_plain_model_with_the_bypassed_logits(prune_ids, name):
    """Families that can be repaired are also exported in test_prune_repair.py."""
    family = FAMILIES[name]
    save_bare(tiny_model(family.model_type, **family.settings).bfloat16())
    dropped = prune_ids("--drop", 2, "--any-pattern", "--export", "pruned")["dropped"]
    original, pruned, ids = plain.load("model"), plain.load("pruned"), plain.stored_windows()[0]
    assert len(plain.blocks_of(pruned)) == 3
    assert json.loads(Path("pruned/config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_array_equal(
        plain.forward(pruned, ids)[0], plain.forward(original, ids, plain.bypassing(*dropped))[0]
    )
    prompt = torch.tensor(ids[None, :4]).long()
    cached, uncached = (pruned.generate(prompt, max_new_tokens=12, do_sample=False, use_cache=x) for x in (True, False))
    assert torch.equal(cached, uncached)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its attention ignores the setting")
def test_model_whose_blocks_depend_on_their_number_is_not_exported(prune):
    save(tiny_model("gpt2", scale_attn_by_inverse_layer_idx=True), "model")
    assert "cannot be exported faithfully" in prune("--drop", 1, "--export", "pruned", fails=True)
    assert names() == ["bbp.db", "model", "text.txt"]
    assert query("SELECT count(*) FROM measurements") == [(0,)]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_blocks_of_a_tested_family_can_be_exported(name):
    family = FAMILIES[name]
    model = tiny_model(family.model_type, **family.settings)
    assert all(pruned_config(model, dropped) for dropped in [(1,), (2,), (1, 3), (1, 2, 3)])


def test_tensors_that_text_does_not_use_are_kept_and_a_changed_one_is_refused(prune_ids, monkeypatch):
    save_bare(tiny_model())
    head = {"mtp.layers.0.weight": torch.randn(3, 4)}
    save_file(load_file("model/model.safetensors") | head, "model/model.safetensors", {"format": "pt"})
    prune_ids("--blocks", 2, "--export", "pruned")
    assert torch.equal(load_file("pruned/model.safetensors")["mtp.layers.0.weight"], head["mtp.layers.0.weight"])
    monkeypatch.setattr("bbp.prune.saving._narrowed", lambda tensor, _: tensor.half())
    assert "it would change the tensor" in prune_ids("--blocks", 2, "--export", "other", fails=True)


def test_search_keeps_a_hybrids_only_attention_block(prune_ids):
    model = tiny_model("lfm2", blocks=6, layer_types=["conv"] * 2 + ["full_attention"] + ["conv"] * 3)
    for layer in (model.model.layers[2].self_attn.out_proj, model.model.layers[2].feed_forward.w2):
        torch.nn.init.zeros_(layer.weight)
    save_bare(model)
    assert prune_ids("--drop", 1)["dropped"] == [2] != prune_ids("--drop", 1, "--export", "pruned")["dropped"]
    assert "leave no attention" in prune_ids("--blocks", 2, "--export", "other", fails=True)


def test_search_avoids_blocks_that_cannot_be_exported(prune_ids):
    """Every second block is a mixture of experts, so only neighbouring pairs can go."""
    model = tiny_model("qwen3_moe", blocks=7, decoder_sparse_step=2, **FAMILIES["Qwen3-MoE"].settings)
    for block in (2, 4):
        shrink(model.requires_grad_(False).model.layers[block], 0.01)
    save_bare(model)
    for arguments in (["--drop", 1], ["--blocks", "2,4"]):
        assert "cannot be exported faithfully" in prune_ids(*arguments, "--export", "pruned", fails=True)
    assert query("SELECT count(*) FROM measurements") == [(0,)]
    assert sorted(prune_ids("--drop", 2)["dropped"]) == [2, 4]
    first, second = sorted(prune_ids("--drop", 2, "--export", "pruned")["dropped"])
    assert second == first + 1
    ids = plain.stored_windows()[0]
    # In a mapped file the weights are unaligned, which can change the last bits of an expert's product.
    original, pruned = (copy.deepcopy(plain.load(folder)) for folder in ("model", "pruned"))
    expected = plain.forward(original, ids, plain.bypassing(first, second))[0]
    np.testing.assert_array_equal(plain.forward(pruned, ids)[0], expected)
    assert len(prune_ids("--max-kl", 1000, "--export", "smallest")["dropped"]) == 4


def test_export_that_does_not_cost_what_was_reported_is_refused(prune_ids):
    save_bare(tiny_model())
    prune_ids("--blocks", 2)
    with closing(sqlite3.connect("bbp.db")) as db, db:
        db.execute("UPDATE measurements SET nll_change = nll_change + 0.01")
    assert "was measured" in prune_ids("--blocks", 2, "--export", "pruned", fails=True)
    assert names() == ["bbp.db", "model", "text.npy"]


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_full_disk_names_the_folder_before_the_search_and_leaves_nothing(prune):
    """The system itself refuses to write the weights, as it does on a full disk."""
    import resource

    save(tiny_model(intermediate_size=2000), "model")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        said = prune("--drop", 1, "--export", "pruned", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert said.splitlines()[-1].startswith("Error: Cannot write pruned (File too large)")
    assert names() == ["bbp.db", "model", "text.txt"]
    assert query("SELECT (SELECT count(*) FROM measurements), count(*) FROM failures") == [(0, 0)]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), Exception("No space left on device (os error 28)")]
)
def test_disk_that_fills_up_during_the_search_blames_no_model_and_loses_nothing(prune_ids, monkeypatch, error):
    save_bare(tiny_model())
    write = transformers.PreTrainedModel.save_pretrained

    def filling_up(module, folder, **options):
        write(module, folder, **options)
        if query("SELECT count(*) FROM measurements") != [(0,)]:
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", filling_up)
        message = prune_ids("--drop", 1, "--export", "pruned", fails=True).splitlines()[-1]
    assert "Cannot write pruned (No space left on device)" in message
    assert "model" not in message
    assert names() == ["bbp.db", "model", "text.npy"]
    assert query("SELECT count(*) FROM failures") == [(0,)]
    stored = query("SELECT * FROM measurements")
    prune_ids("--drop", 1, "--export", "pruned")
    assert query("SELECT * FROM measurements") == stored


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mapped files")
def test_folder_is_renamed_as_windows_requires(prune_ids, monkeypatch):
    """There the new name must be free, and no file in the folder may be in use."""
    save_bare(tiny_model())
    rename, seen = Path.rename, []

    def watched(draft, target):
        seen.append((Path(target).name, Path(target).exists(), draft.name in Path("/proc/self/maps").read_text()))
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", watched)
    prune_ids("--blocks", 2, "--export", "pruned")
    assert seen[-1] == ("pruned", False, False)


def assert_is_the_bypassed_model(dropped, source="model"):
    ids = plain.stored_windows()[0]
    expected = plain.forward(plain.load(source), ids, plain.bypassing(*dropped))[0]
    np.testing.assert_array_equal(plain.forward(plain.load("pruned"), ids)[0], expected)


def test_config_of_an_earlier_state_of_the_weights_does_not_reach_the_export(prune_ids):
    save_bare(tiny_model().bfloat16())
    save(tiny_model().bfloat16(), "plain", tokenizer=False)
    Path("model/model.safetensors").rename("model/weights.safetensors")
    stale = {"quantization_config": {"quant_method": "fp8"}, "transformers_weights": "weights.safetensors"}
    stale["auto_map"] = {"AutoModelForCausalLM": "gone.Model"}
    edit_config(**stale, dtype="float16", num_nextn_predict_layers=1)
    prune_ids("--blocks", 2, "--export", "pruned")
    config = json.loads(Path("pruned/config.json").read_text())
    assert (stale.keys() & config.keys(), config["dtype"], config["num_nextn_predict_layers"]) == (set(), "bfloat16", 0)
    assert_is_the_bypassed_model([2], "plain")


def test_weights_that_really_are_quantized_are_refused(prune_ids):
    tensors = load_file(save_bare(tiny_model()) / "model.safetensors")
    packed = {name: x.to(torch.uint8) for name, x in tensors.items() if "proj" in name}
    save_file(tensors | packed, "model/model.safetensors", {"format": "pt"})
    assert "is quantized" in prune_ids("--blocks", 2, fails=True)


def test_a_further_head_follows_the_last_block_and_the_export_can_be_pruned_again(bbp, prune_ids):
    source = load_file(save_bare(tiny_model(blocks=7)) / "model.safetensors")
    edit_config(num_hidden_layers=6, num_nextn_predict_layers=1)
    prune_ids("--blocks", 2, "--export", "once")
    bbp("prune", "once", "--text", "text.npy", *SMALL, "--blocks", 1, "--export", "twice")
    exported = load_file("twice/model.safetensors")
    assert {int(name.split(".")[2]) for name in exported if ".layers." in name} == set(range(5))
    assert torch.equal(exported["model.layers.4.mlp.up_proj.weight"], source["model.layers.6.mlp.up_proj.weight"])


@pytest.mark.usefixtures("no_rehearsal")
def test_an_adapters_export_has_the_bases_dtype_and_other_tensors_and_costs_what_was_reported(prune):
    peft = pytest.importorskip("peft")
    base = save(tiny_model().bfloat16(), Path("base").absolute())
    head = {"mtp.layers.0.self_attn.q_proj.weight": torch.randn(3, 4).bfloat16()}
    head["model.norm.weight"] = load_file(base / "model.safetensors")["model.norm.weight"].float()
    save_file(load_file(base / "model.safetensors") | head, base / "model.safetensors", {"format": "pt"})
    tuned = peft.get_peft_model(plain.load(base), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained("model")
    for folder in ("base", "model"):
        Path(folder, "LICENSE").write_text(folder)
    result = prune("--blocks", 2, "--export", "pruned")
    assert [Path("pruned", x).read_text() for x in ("LICENSE", "LICENSE-adapter")] == ["base", "model"]
    exported = load_file("pruned/model.safetensors")
    assert [name for name, x in exported.items() if x.dtype != torch.bfloat16] == ["model.norm.weight"]
    assert head.keys() < exported.keys()
    merged = tuned.merge_and_unload().bfloat16().state_dict()
    name = "model.layers.1.self_attn.q_proj.weight"
    torch.testing.assert_close(exported[name], merged[name])
    mean = mean_metrics(plain.load("pruned"), plain.load("pruned"))
    assert cost(result, "given", 1)["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"]), rel=1e-5)


def test_a_few_float32_tensors_among_narrower_ones_stay_as_they_are(prune_ids):
    model = tiny_model().bfloat16()
    model.model.norm.weight.data = torch.rand(model.config.hidden_size)
    source = load_file(save_bare(model) / "model.safetensors")
    prune_ids("--blocks", 3, "--export", "pruned")
    exported = load_file("pruned/model.safetensors")
    for name in ("model.norm.weight", "model.layers.1.mlp.up_proj.weight"):
        torch.testing.assert_close(exported[name], source[name], rtol=0, atol=0)


@pytest.mark.usefixtures("every_repair")
@pytest.mark.parametrize("name", ["GPT-2", "Mixtral"])
def test_export_that_is_streamed_in_shards_equals_one_made_in_memory(prune_ids, monkeypatch, name):
    family = FAMILIES[name]
    save_bare(tiny_model(family.model_type, **family.settings).bfloat16())
    command = ["--blocks", 2, "--repair", "--fit-tokens", 900, "--export"]
    prune_ids(*command, "whole")
    monkeypatch.setattr("bbp.prune.export.Exporter._budget", lambda *_: 100_000)
    prune_ids(*command, "pruned")
    assert len(list(Path("pruned").glob("*.safetensors"))) > 1
    torch.testing.assert_close(plain.load("pruned").state_dict(), plain.load("whole").state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it lacks these families")
@pytest.mark.parametrize("family", ["nemotron_h", "gemma4_text", "deepseek_v3", "lfm2_moe", "zamba2"])
@pytest.mark.usefixtures("no_rehearsal")
def test_unusual_configs_are_exported_by_their_shape(family, tmp_path):
    with patch.dict(os.environ):  # the script switches the hub off
        script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/families.py"))
    (tmp_path / family).mkdir()
    outcome, detail = script["outcome"](family, tmp_path / family)
    assert outcome == "exported", detail
