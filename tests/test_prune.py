import json
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
import transformers
from families import FAMILIES
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.engine import loading, sweep


@pytest.fixture
def prune(bbp):
    write_text()

    def run(*arguments, fails=False):
        result = bbp("prune", "model", "--text", "text.txt", *SMALL, "--json", *arguments, fails=fails)
        return result.stderr if fails else json.loads(result.stdout)

    return run


def cost(result, method, count):
    return next(x for x in result["costs"] if x["method"] == method and len(x["dropped"]) == count)


def shrink(layer, factor):
    for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
        projection.weight *= factor


def test_planted_near_identity_blocks_are_dropped_and_costs_come_from_the_other_half(bbp, prune):
    model = tiny_model(blocks=7).requires_grad_(False)
    shrink(model.model.layers[4], 0.01)
    shrink(model.model.layers[2], 0.03)
    save(model, "model")
    result = prune("--drop", 2)
    assert result["dropped"] == cost(result, "block_influence", 2)["dropped"] == [4, 2]
    assert cost(result, "best_span", 2)["kl_over_greedy"]["low"] > 0

    text, tokenizer = Path("text.txt").read_text(), transformers.AutoTokenizer.from_pretrained("model")
    halves = {"text-selection": text[: len(text) // 2], "text-report": text[len(text) // 2 :]}
    assert all(tokenizer.decode(x) in half for name, half in halves.items() for x in plain.stored_windows(name))
    measured = [
        plain.metrics(*(plain.forward(model, x[:-1], edits)[0] for edits in ({}, plain.bypassing(2, 4))), x[1:])
        for x in plain.stored_windows("text-report")
    ]
    mean = {name: np.mean([window[name] for window in measured]) for name in measured[0]}
    found = cost(result, "greedy", 2)
    assert found["kl"]["estimate"] == pytest.approx(mean["kl"], rel=1e-3)
    assert found["agreement"]["estimate"] == pytest.approx(1 - mean["disagreement"])
    assert found["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"] + mean["nll_change"]), rel=1e-4)
    assert cost(result, "intact", 0)["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"]), rel=1e-4)
    assert query("SELECT count(*) FROM profiles") == [(0,)]
    assert "Blocks to drop: 4, 2." in bbp("prune", "model", "--text", "text.txt", *SMALL, "--drop", 2).stdout


def test_joint_cost_of_two_blocks_that_cancel_is_measured_not_summed(prune):
    model = tiny_model(blocks=6, mlp_bias=True).requires_grad_(False)
    shift = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 4
    for block, sign in ((2, 1), (3, -1)):
        shrink(model.model.layers[block], 0)
        model.model.layers[block].mlp.down_proj.bias.copy_(sign * shift)
    save(model, "model")
    result = prune("--drop", 2)
    assert sorted(result["dropped"]) == [2, 3]
    assert cost(result, "greedy", 1)["kl"]["low"] > 1e-3
    assert cost(result, "greedy", 2)["kl"]["high"] < 1e-8


def test_greedy_measures_again_where_the_lowest_singles_would_add_up(prune):
    model = tiny_model(blocks=5, mlp_bias=True).requires_grad_(False)
    shift = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 300
    for block, factor in ((1, 1), (2, 1.1), (3, -1.3)):
        shrink(model.model.layers[block], 0)
        model.model.layers[block].mlp.down_proj.bias.copy_(factor * shift)
    save(model, "model")
    result = prune("--drop", 2)
    assert (result["dropped"], cost(result, "lowest_blocks", 2)["dropped"]) == ([1, 3], [1, 2])


def test_interrupted_pruning_resumes_and_a_finished_one_loads_nothing(bbp, prune, monkeypatch):
    save(tiny_model(blocks=6), "model")
    whole = prune("--drop", 3, "--db", "whole.db")
    measure, calls = sweep.measure, []

    def interrupted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(sweep, "measure", interrupted)
    prune("--drop", 3, fails=True)
    assert "0 done, 1 missing" in bbp("status").stdout
    assert prune("--drop", 3) == whole
    assert "1 done, 0 missing" in bbp("status").stdout
    monkeypatch.delattr(loading, "load_weights")
    assert prune("--drop", 3) == whole


@pytest.mark.parametrize(
    "name", ["Llama (SmolLM2)", "GPT-NeoX (Pythia)", "GPT-2", "OLMo-2", "OLMo-3", "Gemma-2", "Mixtral"]
)
def test_export_is_a_plain_model_with_the_bypassed_logits(prune, name):
    family = FAMILIES[name]
    save(tiny_model(family.model_type, **family.settings).bfloat16(), "model")
    dropped = prune("--drop", 2, "--export", "pruned")["dropped"]
    original, pruned, ids = plain.load("model"), plain.load("pruned"), plain.stored_windows()[0]
    assert len(plain.blocks_of(pruned)) == 3
    assert json.loads(Path("pruned/config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_array_equal(
        plain.forward(pruned, ids)[0], plain.forward(original, ids, plain.bypassing(*dropped))[0]
    )
    prompt = transformers.AutoTokenizer.from_pretrained("pruned")("seat", return_tensors="pt")["input_ids"]
    cached, uncached = (pruned.generate(prompt, max_new_tokens=12, do_sample=False, use_cache=x) for x in (True, False))
    assert torch.equal(cached, uncached)


def test_model_whose_blocks_depend_on_their_number_is_not_exported(prune):
    save(tiny_model("gpt2", scale_attn_by_inverse_layer_idx=True), "model")
    assert "cannot be exported faithfully" in prune("--drop", 1, "--export", "pruned", fails=True)
    assert sorted(x.name for x in Path().iterdir()) == ["bbp.db", "model", "text.txt"]


def test_bad_requests_are_refused_before_any_work(prune):
    save(tiny_model(), "model")
    assert "never writes over" in prune("--drop", 1, "--export", "model", fails=True)
    assert "from 1 to 3" in prune("--drop", 4, fails=True)
    assert not Path("bbp.db").exists()


def test_each_checkpoint_keeps_its_own_results(bbp):
    save_run("out", (1, 2))
    for step in (1, 2):
        bbp("prune", f"out/checkpoint-{step}", "--text", write_text(), *SMALL, "--drop", 1)
    assert query("SELECT DISTINCT checkpoint, stale FROM results ORDER BY 1") == [
        ("checkpoint-1", 0),
        ("checkpoint-2", 0),
    ]
