import errno
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
import transformers
from families import FAMILIES
from huggingface_hub import metadata_load
from mock_hub import mock_hub
from prunings import cost, prune_fixture, shrink  # noqa: F401
from safetensors.torch import load_file, save_file
from sweeps import TEXT, in_new_process
from tiny import query, save, tiny_model, write_text

from bbp.prune.configs import pruned_config


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    "name", ["Llama (SmolLM2)", "GPT-NeoX (Pythia)", "GPT-2", "OLMo-2", "OLMo-3", "Gemma-2", "Mixtral"]
)
def test_export_is_a_plain_model_with_the_bypassed_logits(prune, name):
    family = FAMILIES[name]
    save(tiny_model(family.model_type, **family.settings).bfloat16(), "model")
    dropped = prune("--drop", 2, "--any-pattern", "--export", "pruned")["dropped"]
    original, pruned, ids = plain.load("model"), plain.load("pruned"), plain.stored_windows()[0]
    assert len(plain.blocks_of(pruned)) == 3
    assert json.loads(Path("pruned/config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_array_equal(
        plain.forward(pruned, ids)[0], plain.forward(original, ids, plain.bypassing(*dropped))[0]
    )
    prompt = transformers.AutoTokenizer.from_pretrained("pruned")("seat", return_tensors="pt")["input_ids"]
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


def test_tensors_that_text_does_not_use_are_kept_and_a_changed_one_is_refused(prune, monkeypatch):
    save(tiny_model(), "model")
    head = {"mtp.layers.0.weight": torch.randn(3, 4)}
    save_file(load_file("model/model.safetensors") | head, "model/model.safetensors", {"format": "pt"})
    prune("--blocks", 2, "--export", "pruned")
    assert torch.equal(load_file("pruned/model.safetensors")["mtp.layers.0.weight"], head["mtp.layers.0.weight"])
    write = transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(
        transformers.PreTrainedModel, "save_pretrained", lambda module, folder, **_: write(module, folder)
    )
    assert "lack or change the tensor mtp.layers.0.weight" in prune("--blocks", 2, "--export", "other", fails=True)


def test_search_keeps_a_hybrids_only_attention_block(prune):
    model = tiny_model("lfm2", blocks=6, layer_types=["conv"] * 2 + ["full_attention"] + ["conv"] * 3)
    for layer in (model.model.layers[2].self_attn.out_proj, model.model.layers[2].feed_forward.w2):
        torch.nn.init.zeros_(layer.weight)
    save(model, "model")
    assert prune("--drop", 1)["dropped"] == [2] != prune("--drop", 1, "--export", "pruned")["dropped"]
    assert "leave no attention" in prune("--blocks", 2, "--export", "other", fails=True)


def test_model_without_a_tokenizer_is_exported(bbp):
    save(tiny_model(), "model", tokenizer=False)
    np.save("ids.npy", np.random.default_rng(0).integers(256, size=3000))
    bbp("prune", "model", "--text", "ids.npy", "--length", 24, "--blocks", 2, "--repair", "--export", "pruned")
    assert len(plain.blocks_of(plain.load("pruned"))) == 4


def test_search_avoids_blocks_that_cannot_be_exported(prune):
    """Every second block is a mixture of experts, so only neighbouring pairs can go."""
    model = tiny_model("qwen3_moe", blocks=7, decoder_sparse_step=2, **FAMILIES["Qwen3-MoE"].settings)
    for block in (2, 4):
        shrink(model.requires_grad_(False).model.layers[block], 0.01)
    save(model, "model")
    for arguments in (["--drop", 1], ["--blocks", "2,4"]):
        assert "cannot be exported faithfully" in prune(*arguments, "--export", "pruned", fails=True)
    assert query("SELECT count(*) FROM measurements") == [(0,)]
    assert sorted(prune("--drop", 2)["dropped"]) == [2, 4]
    first, second = sorted(prune("--drop", 2, "--export", "pruned")["dropped"])
    assert second == first + 1
    ids = plain.stored_windows()[0]
    expected = plain.forward(plain.load("model"), ids, plain.bypassing(first, second))[0]
    np.testing.assert_array_equal(plain.forward(plain.load("pruned"), ids)[0], expected)
    assert len(prune("--max-kl", 1000, "--export", "smallest")["dropped"]) == 4


def test_export_keeps_side_files_and_the_licence_and_has_a_card(prune):
    save(tiny_model(), "model")
    kept = {
        "preprocessor_config.json": '{"size": 224}',
        "processor_config.json": "{}",
        "chat_template.json": '{"chat_template": "x"}',
        "generation_config.json": '{"max_length": 77}',
        "LICENSE.txt": "Do as you like.",
        "USE_POLICY.md": "Be kind.",
    }
    left = {"optimizer.pt": "", "trainer_state.json": "{}", "notes.py": ""}
    card = "---\nlicense: other\nlicense_name: 'kind: very'\nmodel-index: [1]\n---\nIt scores 99."
    for name, content in {**kept, **left, "README.md": card}.items():
        Path("model", name).write_text(content)
    result = prune("--blocks", "2,3", "--repair", "--fit-tokens", 960, "--export", "pruned")
    assert {name: Path("pruned", name).read_text() for name in kept} == kept
    assert not left.keys() & set(names("pruned"))
    header, card = metadata_load("pruned/README.md"), Path("pruned/README.md").read_text()
    assert (header["license"], header["license_name"], "model-index" in header) == ("other", "kind: very", False)
    ratio = cost(result, "given", 2)["perplexity_ratio"]["estimate"]
    for fact in (
        "3 of its 5 blocks",
        "Block 1 stands in for blocks 2 to 3",
        "960 tokens",
        f"a ratio of {ratio:.2f} (95% interval",
        "lm_eval",
    ):
        assert fact in card
    assert str(Path.cwd()) not in card


def test_hub_model_is_exported_with_its_side_files_and_its_download_is_deleted(bbp, monkeypatch, tmp_path):
    save(tiny_model(), "model")
    write_text()
    for name, content in {"LICENSE": "Ours.", "processor_config.json": "{}", "optimizer.pt": ""}.items():
        Path("model", name).write_text(content)
    Path("model/README.md").write_text("---\nlicense: mit\n---\n")
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.publish("lab/model", "main", "model")
        bbp("prune", "lab/model", *TEXT, "--blocks", 2, "--export", "pruned", "--delete-downloads")
    assert {"LICENSE", "processor_config.json"} <= set(names("pruned"))
    header = metadata_load("pruned/README.md")
    assert (header["license"], header["base_model"]) == ("mit", "lab/model")
    assert {name for _, name in hub.weight_downloads()} == {"model.safetensors"}
    assert not list(Path("hf").rglob("*.safetensors"))


def test_export_that_does_not_cost_what_was_reported_is_refused(prune):
    save(tiny_model(), "model")
    prune("--blocks", 2)
    with closing(sqlite3.connect("bbp.db")) as db, db:
        db.execute("UPDATE measurements SET nll_change = nll_change + 0.01")
    assert "was measured" in prune("--blocks", 2, "--export", "pruned", fails=True)
    assert names() == ["bbp.db", "model", "text.txt"]


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_full_disk_names_the_folder_before_the_search_and_leaves_nothing():
    """The system itself refuses to write the weights, as it does on a full disk."""
    save(tiny_model(intermediate_size=2000), "model")
    write_text()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))"
    result = in_new_process(limit, "prune", "model", *TEXT, "--drop", 1, "--export", "pruned")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: Cannot write pruned (File too large)")
    assert names() == ["bbp.db", "model", "text.txt"]
    assert query("SELECT (SELECT count(*) FROM measurements), count(*) FROM failures") == [(0, 0)]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), Exception("No space left on device (os error 28)")]
)
def test_disk_that_fills_up_during_the_search_blames_no_model_and_loses_nothing(prune, monkeypatch, error):
    save(tiny_model(), "model")
    write = transformers.PreTrainedModel.save_pretrained

    def filling_up(module, folder):
        write(module, folder)
        if query("SELECT count(*) FROM measurements") != [(0,)]:
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", filling_up)
        message = prune("--drop", 1, "--export", "pruned", fails=True).splitlines()[-1]
    assert "Cannot write pruned (No space left on device)" in message
    assert "model" not in message
    assert names() == ["bbp.db", "model", "text.txt"]
    assert query("SELECT count(*) FROM failures") == [(0,)]
    stored = query("SELECT * FROM measurements")
    prune("--drop", 1, "--export", "pruned")
    assert query("SELECT * FROM measurements") == stored


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mapped files")
def test_folder_is_renamed_as_windows_requires(prune, monkeypatch):
    """There the new name must be free, and no file in the folder may be in use."""
    save(tiny_model(), "model")
    rename, seen = Path.rename, []

    def watched(draft, target):
        seen.append((Path(target).name, Path(target).exists(), draft.name in Path("/proc/self/maps").read_text()))
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", watched)
    prune("--blocks", 2, "--export", "pruned")
    assert seen == [("pruned", False, False)]
