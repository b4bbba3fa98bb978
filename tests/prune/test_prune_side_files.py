"""What an export holds beside the model: its settings, licence, code and card."""

import json
from pathlib import Path

import pytest
from huggingface_hub import metadata_load
from mock_hub import mock_hub
from prunings import cost, edit_config, every_repair_fixture, names, no_rehearsal_fixture, prune_fixture  # noqa: F401
from sweeps import TEXT, in_new_process
from tiny import save, tiny_model, write_text
from transformers import AutoTokenizer


@pytest.mark.usefixtures("every_repair", "no_rehearsal")
def test_export_keeps_side_files_and_the_licence_and_has_a_card(prune):
    save(tiny_model(), "model")
    kept = {
        "preprocessor_config.json": '{"size": 224}',
        "processor_config.json": "{}",
        "chat_template.json": '{"chat_template": "x"}',
        "generation_config.json": '{"max_length": 77}',
        "LICENSE.txt": "Do as you like.",
        "USE_POLICY.md": "Be kind.",
        "LICENSE-MODEL": "And the weights.",
        "LICENSE.Llama3": "Theirs.",
        "MODEL_LICENSE_AGREEMENT.txt": "We agree.",
        "Notice.txt": "Made by us.",
        "small print.md": "The card links to this.",
    }
    private = "search_terms.csv notice_to_staff.txt license_keys.txt driver_license.txt my_preprocessor_config.json"
    private += " chat_template_notes.txt churn.model optimizer.pt trainer_state.json notes.py"
    left = dict.fromkeys(private.split(), "{}")
    card = "---\nlicense: other\nlicense_name: 'kind: very'\nlicense_link: https://example.org/blob/main/small%20print.md\n"
    card += "model-index: [1]\n---\nIt scores 99."
    for name, content in {**kept, **left, "README.md": card}.items():
        Path("model", name).write_text(content)
    result = prune("--blocks", "2,3", "--repair", "--fit-tokens", 960, "--export", "pruned")
    assert {name: Path("pruned", name).read_text() for name in kept} == kept
    assert result["copied"] == sorted(kept)
    assert AutoTokenizer.from_pretrained("pruned")("seat") == AutoTokenizer.from_pretrained("model")("seat")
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


def test_only_the_code_that_the_config_names_is_exported(monkeypatch, tmp_path):
    save(tiny_model(), "model")
    imports = "import transformers\nfrom .parts import Base\n"
    classes = "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
    classes += "class Own(Base):\n    config_class = Config\n"
    Path("model/own.py").write_text(imports + classes)
    Path("model/parts.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    Path("model/train.py").write_text("PASSWORD = 'secret'\n")
    edit_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"})
    write_text()
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    # A process remembers the model code that it has imported, so other tests would get in the way.
    result = in_new_process("", "prune", "model", *TEXT, "--blocks", 2, "--trust-remote-code", "--export", "pruned")
    assert result.returncode == 0, result.stderr
    assert [name for name in names("pruned") if name.endswith(".py")] == ["own.py", "parts.py"]
    assert str(Path.cwd()) not in Path("pruned/config.json").read_text()
    assert json.loads(Path("pruned/config.json").read_text())["auto_map"]["AutoModelForCausalLM"] == "own.Own"


@pytest.mark.usefixtures("no_rehearsal")
def test_a_checkpoint_takes_the_licence_of_its_run(bbp):
    save(tiny_model(), "out/checkpoint-10")
    Path("out/LICENSE").write_text("Ours.")
    write_text()
    bbp("prune", "out/checkpoint-10", *TEXT, "--blocks", 2, "--export", "pruned")
    assert "LICENSE" in names("pruned")


@pytest.mark.usefixtures("no_rehearsal")
def test_names_in_the_card_are_text(bbp):
    save(tiny_model(), name := "<b>*x*\n# y")
    text = ["--text", f"[a](b)={write_text()}", *TEXT[2:]]
    bbp("prune", name, *text, "--blocks", 2, "--trajectory", "t", "--export", "out")
    card = Path("out/README.md").read_text()
    assert r"# \<b\>\*x\* # y, with" in card and "[a](b)" not in card
