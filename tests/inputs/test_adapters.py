"""LoRA adapters, written by peft and compared with the models that peft merges."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from databases import execute
from mock_hub import mock_hub
from safetensors.torch import load_file, save_file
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
from tiny import SMALL, query, save, tiny_model, write_text

from bbp.core.weights import StoredTensor
from bbp.engine.loading.weights import value_of
from bbp.errors import BbpError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

LINEAR = ["q_proj", "down_proj"]
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture(autouse=True)
def _text():
    write_text(words=400)


@pytest.fixture(scope="module")
def _base(tmp_path_factory):
    return save(tiny_model(blocks=3), tmp_path_factory.mktemp("base"))


@pytest.fixture
def base(_base):
    return shutil.copytree(_base, Path("base").absolute())


def pretrained(folder, vocabulary=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def train(base, folder, *, seed=0, vocabulary=None, safe_serialization=True, **options):
    """Save an adapter whose every trainable weight has moved."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LINEAR, **options})
    torch.manual_seed(seed)
    tuned = peft.get_peft_model(pretrained(base, vocabulary), config)
    with torch.no_grad():
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder, safe_serialization=safe_serialization)
    return Path(folder)


def merged(base, adapter, vocabulary=None):
    return peft.PeftModel.from_pretrained(pretrained(base, vocabulary), adapter).merge_and_unload().eval()


def set_options(adapter, **options):
    path = Path(adapter, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


CASES = {
    "plain": ({}, {}),
    "pickled": ({}, {"safe_serialization": False}),
    "rslora": ({}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"down_proj": 2, r"^model\.layers\.1\..*": 7}, "alpha_pattern": {"q_proj": 20}}),
    "some layers": ({}, {"layers_to_transform": [1], "lora_dropout": 0.5, "task_type": "CAUSAL_LM"}),
    "all linear": ({"family": "gpt_neox"}, {"target_modules": "all-linear"}),
    "transposed": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"]}),
    "dora": ({}, {"use_dora": True}),
    "transposed dora": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "saved modules": ({}, {"modules_to_save": ["lm_head", "input_layernorm", "layers.1.self_attn.o_proj"]}),
    "saved tied head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "both saved": (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "all biases": (BIASED, {"bias": "all"}),
    "own biases": (BIASED, {"bias": "lora_only"}),
    "lora bias": (BIASED, {"lora_bias": True}),
    "added tokens": ({}, {"vocabulary": 270}),
    "added tied tokens": (TIED, {"vocabulary": 270}),
    "added and saved tokens": (TIED, {"vocabulary": 270, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "added and adapted tokens": ({}, {"vocabulary": 270, "target_modules": ["embed_tokens", "lm_head"]}),
    "trainable tokens": ({}, {"trainable_token_indices": [7, 3]}),
    "trainable tied tokens": (TIED, {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
    "trainable added tokens": (TIED, {"vocabulary": 270, "trainable_token_indices": [269, 3]}),
    "gaussian": ({}, {"init_lora_weights": "gaussian"}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_equal_those_that_peft_merges(case):
    settings, options = CASES[case]
    base = save(tiny_model(blocks=3, **settings), "base", tokenizer=False).absolute()
    expected = merged(base, train(base, "adapter", **options), options.get("vocabulary"))
    for stream in (True, False):
        model = load("adapter", stream=stream)
        found = {name: value_of(x) for name, x in model.named_parameters(remove_duplicate=False)}
        torch.testing.assert_close(found, dict(expected.named_parameters(remove_duplicate=False)))
    ids = torch.arange(20)[None]
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(model(ids).logits[..., :261], pretrained(base)(ids).logits, atol=0.01)
    for setting in ("vocab_size", "tie_word_embeddings"):
        assert getattr(model.config, setting) == getattr(expected.config, setting)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["embed_tokens"]),
        peft.LoraConfig(target_modules=["lm_head", "q_proj"]),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], use_dora=True),
        peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True),
        peft.LoHaConfig(target_modules=["lm_head", "q_proj"]),
    ],
    ids=["embedding", "head", "both", "kept tied", "merged by peft"],
)
def test_adapter_on_tied_weights_gives_the_model_as_it_was_trained(config):
    base = save(tiny_model(blocks=3, **TIED), "base").absolute()
    trained = peft.get_peft_model(pretrained(base), config).eval()
    for weight in (x for x in trained.parameters() if x.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained("adapter")
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load("adapter", stream=False)(ids).logits, trained(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "olora"),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("an_option_of_next_year", 3),
        ("r", 8),
        ("use_dora", True),
        ("lora_bias", True),
    ],
)
def test_option_that_cannot_be_applied_is_refused_by_name(base, option, value):
    set_options(train(base, "adapter"), **{option: value})
    with pytest.raises(BbpError, match=rf"(sets |`|'){option}\b"):
        load("adapter")


EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FUSED = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "target_modules": ["q_proj"]}
needs_fused_experts = pytest.mark.skipif(
    transformers.__version__ < "5", reason="release 4 has a module for each expert"
)


@needs_fused_experts
@pytest.mark.parametrize("vocabulary", [None, 270])
def test_lora_on_experts_is_merged_by_peft(bbp, monkeypatch, vocabulary):
    base = save(tiny_model(blocks=3, **EXPERTS), "base").absolute()
    expected = merged(base, train(base, "adapter", vocabulary=vocabulary, **FUSED), vocabulary)
    torch.testing.assert_close(load("adapter").state_dict(), expected.state_dict())
    assert_close(profile(bbp, "adapter", db="bbp.db"), profile(bbp, save(expected, "merged"), db="merged.db"))
    with pytest.raises(BbpError, match="cannot be streamed"):
        load("adapter", stream=True)
    set_options("adapter", lora_alpha=7)
    assert "changed since it was measured" in bbp("eval", "adapter", *TEXT, fails=True).stderr
    monkeypatch.setattr("bbp.engine.loading.peft_merge.find_spec", lambda _: None)
    with pytest.raises(BbpError, match="pip install peft"):
        load("adapter")


@pytest.mark.parametrize("settings", [EXPERTS, {"family": "mixtral", "num_local_experts": 4}], ids=["qwen", "mixtral"])
def test_lora_on_each_expert_from_before_they_were_fused(settings):
    base = save(tiny_model(blocks=3, **settings), "base").absolute()
    weights, adapter = load_file(base / "model.safetensors"), {}
    for name in [x for x in weights if ".experts." in x]:
        down, up = torch.randn(4, weights[name].shape[1]), 0.1 * torch.randn(weights[name].shape[0], 4)
        weights[name] += 1.5 * up @ down
        module = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    targets = sorted({name.split(".")[-3] for name in adapter})
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, base_model_name_or_path=str(base)).save_pretrained(
        "adapter"
    )
    save_file(adapter, "adapter/adapter_model.safetensors")
    save_file(weights, shutil.copytree(base, "merged") + "/model.safetensors", {"format": "pt"})
    torch.testing.assert_close(load("adapter").state_dict(), pretrained("merged").state_dict())


@pytest.mark.parametrize(
    "config",
    [peft.IA3Config(), peft.AdaLoraConfig(total_step=9, target_modules=LINEAR)],
    ids=["ia3", "adalora"],
)
def test_adapter_of_another_kind_is_merged_by_peft(base, config):
    tuned = peft.get_peft_model(pretrained(base), config)
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained("adapter")
    torch.testing.assert_close(load("adapter").state_dict(), tuned.merge_and_unload().state_dict())


def test_tuned_prompt_is_refused(base):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(pretrained(base), config).save_pretrained("adapter")
    with pytest.raises(BbpError, match="tunes a prompt"):
        load("adapter")


@needs_fused_experts
def test_scale_that_matches_nothing_is_refused():
    base = save(tiny_model(blocks=3, **EXPERTS), "base").absolute()
    set_options(train(base, "adapter", **FUSED), alpha_pattern={"decoder.q_proj": 20})
    with pytest.raises(BbpError, match=r"alpha_pattern decoder\.q_proj matches nothing"):
        load("adapter")


@pytest.mark.parametrize("options", [{}, {"layers_to_transform": [2], "modules_to_save": ["lm_head"]}])
def test_whole_weights_beside_an_adapter_are_told_apart_by_its_base(bbp, base, options):
    for name in ("base", "merged", "other"):
        train(base, shutil.copytree(base, f"beside-{name}"), **options)
    expected = profile(bbp, save(merged(base, "beside-base"), "merged"), db="merged.db")
    save(merged(base, "beside-base"), "beside-merged")
    save(tiny_model(blocks=3, seed=1), "beside-other")
    for name, words in (("base", "an adapter on the weights beside it"), ("merged", "include the adapter beside")):
        assert words in bbp("eval", f"beside-{name}", *TEXT, "--db", name + ".sqlite").stderr
        assert_close(numbers(name + ".sqlite"), expected)
    assert "--beside-adapter merged" in refusal(bbp("eval", "beside-other", *TEXT, fails=True))
    if options:  # which play no part once the base is gone
        return
    shutil.rmtree(base)
    bbp("eval", "beside-merged", "--per-token", "--db", "merged.sqlite")  # what was found then still holds
    assert "--beside-adapter merged" in refusal(bbp("eval", "beside-merged", *TEXT, fails=True))
    assert_close(profile(bbp, "beside-merged", "--beside-adapter", "merged", db="bbp.db"), expected)


def test_weights_that_differ_from_the_base_by_another_adapter_are_not_taken_as_merged(base):
    save(merged(base, train(base, "first", seed=1)), "both")
    train(base, "both", seed=2)
    with pytest.raises(BbpError, match="--beside-adapter"):
        load("both")


def test_weights_that_may_have_been_saved_over_the_adapters_base_need_the_users_word(base):
    expected = merged(base, train(base, base))
    with pytest.raises(BbpError, match="--beside-adapter"):
        load(base)
    torch.testing.assert_close(load(base, beside_adapter="base").state_dict(), expected.state_dict())


def test_dry_run_names_each_reading_of_a_run(bbp, base):
    said = bbp("eval", base, train(base, "out/checkpoint-1"), *TEXT, "--dry-run").stderr
    assert f"model.safetensors in {base}." in said
    assert f"as an adapter on {base}." in said


def test_run_that_applied_its_adapter_twice_is_not_continued(bbp, base):
    save(merged(base, train(base, "both")), "both")
    bbp("eval", "both", "--beside-adapter", "base", *TEXT)
    execute("UPDATE checkpoints SET companions = NULL")
    assert "bbp forget" in refusal(bbp("eval", "both", *TEXT, fails=True))


@pytest.mark.parametrize("whole_tokenizer", [True, False])
def test_chat_template_of_the_adapters_wins_over_that_of_their_base(bbp, base, whole_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    train(base, "out/checkpoint-1")
    if whole_tokenizer:
        tokenizer.save_pretrained("out")
    for folder, word in ((base, "old"), (Path("out"), "new")):
        (folder / "chat_template.jinja").write_text(word + ": {{ messages[0].content }}")
    Path("chat.jsonl").write_text(50 * (json.dumps({"messages": [{"role": "user", "content": "Hello there"}]}) + "\n"))
    command = ["eval", base, "out", "--text", "chat.jsonl", *SMALL]
    assert "which begins 'new: Hello" in bbp(*command).stderr
    assert whole_tokenizer or in_new_process(WITHOUT_TORCH, *command).returncode == 0


def test_adapter_alone_or_beside_its_base_or_streamed_gives_the_merged_profile(bbp, base):
    train(base, "alone/checkpoint-10")
    set_options(train(base, shutil.copytree(base, "beside")), base_model_name_or_path="/not/here")
    expected = profile(bbp, save(merged(base, "beside"), "merged"), db="merged.db")
    assert expected != profile(bbp, base, db="base.db")
    assert_close(profile(bbp, "alone", db="alone.db"), expected)
    assert_close(profile(bbp, "beside", "--beside-adapter", "base", db="beside.db"), expected)
    budget = streaming_budget(bbp, "eval", "alone", *TEXT)
    assert "Streaming" in bbp("eval", "alone", *TEXT, "--max-memory", budget).stderr
    assert_close(numbers(), expected)
    alone, beside = (query("SELECT weights_sha256 FROM checkpoints", db=f"{x}.db") for x in ("alone", "beside"))
    assert alone == beside


def test_run_of_adapters_has_its_base_as_step_0_and_hashes_it_once(bbp, base, monkeypatch):
    base = base.rename(base.with_name("step5000"))
    for step in (10, 20):
        train(base, f"out/checkpoint-{step}", seed=step)
    train(base, "out", seed=30)
    reads, chunks = [], StoredTensor.chunks
    monkeypatch.setattr(StoredTensor, "chunks", lambda self: reads.append(self) or chunks(self))
    bbp("eval", "out", *TEXT, "--db", "adapters.db")
    of_base = [x for x in reads if x.pieces[0].path.parent == base and x.shape != (261, 32)]  # those are compared too
    assert len(of_base) == len(set(of_base)) == len(load_file(base / "model.safetensors")) - 2

    assert "SHARE" not in bbp("eval", "out", base, *TEXT).stderr
    assert measured() == ["base", "checkpoint-10", "checkpoint-20", "final"]
    assert query("SELECT step FROM checkpoints WHERE name = 'base'") == [(0,)]
    assert numbers() == profile(bbp, base, db="base.db") + numbers("adapters.db")
    assert_close(numbers()[-6:], profile(bbp, save(merged(base, "out"), "merged"), db="merged.db"))


def test_base_is_given_once_for_resuming_and_perturbing(bbp, base, monkeypatch):
    for step in (10, 20):
        adapter = train(base, f"later/checkpoint-{step}", seed=step)
        save(merged(base, adapter), f"merged/checkpoint-{step}")
        set_options(adapter, base_model_name_or_path="/cluster/llama")
    shutil.copytree("later/checkpoint-10", "out/checkpoint-10")
    assert "/cluster/llama. Give that model with --base" in refusal(bbp("eval", "out", *TEXT, fails=True))
    bbp("eval", "out", "--base", "base", *TEXT)
    shutil.copytree("later/checkpoint-20", "out/checkpoint-20")
    bbp("eval", "out", *TEXT)
    bbp("eval", "merged", *TEXT, "--db", "merged.db")
    monkeypatch.chdir("later")
    for db in ("../bbp.db", "../merged.db"):
        bbp("perturb", "matched", "--scales", 1, "--db", db)
    everything = "SELECT kl, intact_nll FROM measurements ORDER BY checkpoint_id, intervention, setting, block, window"
    assert_close(query(everything, db="../bbp.db"), query(everything, db="../merged.db"))


def test_pruned_adapter_exports_the_merged_weights(bbp, base):
    train(base, "out/checkpoint-10", seed=1)
    train(base, "out", seed=2, modules_to_save=["lm_head"])
    bbp("prune", "out", "--drop", 1, "--text", "text.txt", *SMALL, "--export", "pruned")
    expected, pruned = merged(base, "out"), pretrained("pruned")
    torch.testing.assert_close(pruned.model.layers[1].state_dict(), expected.model.layers[2].state_dict())
    torch.testing.assert_close(pruned.lm_head.weight, expected.lm_head.weight)


@pytest.mark.parametrize(
    "change",
    [lambda: save(tiny_model(blocks=3, seed=1), "base"), lambda: set_options("adapter", lora_alpha=7)],
    ids=["base", "scale"],
)
def test_identity_covers_the_base_and_the_arithmetic(bbp, base, change):
    bbp("eval", train(base, "adapter"), *TEXT)
    set_options("adapter", lora_dropout=0.3)
    bbp("eval", "adapter", *TEXT)
    change()
    assert "changed since it was measured" in bbp("eval", "adapter", *TEXT, fails=True).stderr


def test_added_tokens_of_the_adapter_fit_its_larger_embedding(bbp, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"{x} " for x in "etaoinshrdlu"])
    tokenizer.save_pretrained(train(base, "adapter", vocabulary=len(tokenizer)))
    tokenizer.save_pretrained(save(merged(base, "adapter", len(tokenizer)), "merged", tokenizer=False))
    assert_close(profile(bbp, "adapter", db="bbp.db"), profile(bbp, "merged", db="merged.db"))
    assert query("SELECT tokenizer_source FROM contexts") == [(str(Path("adapter").absolute()),)]


def test_wrong_base_and_broken_adapters_are_refused(base):
    weights = train(base, "adapter") / "adapter_model.safetensors"
    for settings, cause in [
        ({"hidden_size": 16}, "does not fit the shape"),
        ({"blocks": 2}, "layers.2.* is on one side only"),
    ]:
        with pytest.raises(BbpError, match=cause):
            load("adapter", base=str(save(tiny_model(**settings), "other").absolute()))
    with pytest.raises(BbpError, match="holds an adapter itself"):
        load("adapter", base=str(train(base, shutil.copytree(base, "beside")).absolute()))
    for tensors in ({name: torch.empty(0) for name in load_file(weights)}, {}):
        save_file(tensors, weights)
        with pytest.raises(BbpError, match="ZeRO-3"):
            load("adapter")
    Path("beside/adapter_config.json").unlink()
    with pytest.raises(BbpError, match=r"no adapter_config\.json"):
        load("beside")


def test_base_on_the_hub_stays_at_its_commit(bbp, base, monkeypatch, tmp_path):
    for step in (1, 2):
        adapter = train(base, f"step{step}", seed=step)
        save(merged(base, adapter), f"merged/step{step}")
        set_options(adapter, base_model_name_or_path="lab/base", revision="v1")
    with mock_hub(monkeypatch, tmp_path) as hub:
        first = hub.publish("lab/base", "v1", base)
        for step in (1, 2):
            hub.publish("lab/tuned", f"step{step}", f"step{step}")
        bbp("eval", "lab/tuned@step1", *TEXT, "--delete-downloads")
        hub.publish("lab/base", "v1", save(tiny_model(blocks=3, seed=1), "other"))
        bbp("eval", "lab/tuned", "--match", "step*", *TEXT, "--per-token", "--delete-downloads")
    assert [commit for commit, name in hub.downloads if name == "model.safetensors"] == [first]
    assert_close(numbers(), profile(bbp, "merged", db="merged.db"))
