import json

import numpy as np
import plain
import pytest
import torch
from families import FAMILIES, HOOKED
from tiny import query, save, save_run, tiny_model, tokenizer_with, write_text

from bbp.core.interventions import KINDS
from bbp.engine import profiler
from bbp.engine.hardware.kernels import packing

ONE_WINDOW = ["--text", "text.txt", "--text-seeds", 11, "--windows-per-seed", 1, "--length", 24]


@pytest.fixture(autouse=True)
def _fast_kernels_for_tiny_layers(monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST_PACKED_LAYER", 1)
    write_text()


def methods(db="bbp.db"):
    return {json.loads(x)["method"] for (x,) in query("SELECT environment FROM executions", db=db)}


def saved(family):
    return save(tiny_model(family.model_type, **family.settings), "model")


@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_a_hooked_forward_in_memory_and_streamed(bbp, name, start_streaming):
    model = plain.load(saved(FAMILIES[name]))
    bbp("eval", "model", *ONE_WINDOW, "--per-token", "--ends")
    assert methods() == {"sweep"}
    [tokens] = plain.stored_windows()
    intact, states, _ = plain.forward(model, tokens[:-1])
    for block in range(5):
        changed = plain.forward(model, tokens[:-1], plain.bypassing(block))[0]
        expected = {**plain.metrics(intact, changed, tokens[1:]), "r_nat": plain.relative(*states[block])}
        assert expected["kl"].mean() > 1e-4, "the bypass must matter, or anything would pass"
        for metric, values in plain.stored_tokens("model", "bypass", block, 0).items():
            np.testing.assert_allclose(values, expected[metric], rtol=1e-3, atol=3e-5, err_msg=metric)

    start_streaming()
    bbp("eval", "model", *ONE_WINDOW, "--per-token", "--ends", "--db", "streamed.db")
    assert plain.all_rows("streamed.db") == plain.all_rows("bbp.db")

    supported = FAMILIES[name].sublayers
    result = bbp("eval", "model", *ONE_WINDOW, "--intervention", "mlp", fails=not supported)
    assert ("neither can be bypassed alone" in result.stderr) != supported
    assert query("SELECT count(*) FROM responses WHERE intervention = 'mlp'") == [(3 * supported,)]


@pytest.mark.parametrize("name", HOOKED)
def test_family_that_the_sweep_would_get_wrong_gets_a_forward_pass_for_each_block(bbp, name):
    model = plain.load(saved(HOOKED[name]))
    assert "one forward pass for each block" in bbp("eval", "model", *ONE_WINDOW, "--per-token").stderr
    assert methods() == {"hooks"}
    [tokens] = plain.stored_windows()
    for block in (1, 2, 3):
        intact, changed = (plain.forward(model, tokens[:-1], edits)[0] for edits in ({}, plain.bypassing(block)))
        expected, stored = plain.metrics(intact, changed, tokens[1:]), plain.stored_tokens("model", "bypass", block, 0)
        assert expected["kl"].mean() > 1e-4
        for metric, values in expected.items():
            np.testing.assert_allclose(stored[metric], values, rtol=1e-3, atol=3e-5, err_msg=metric)


def test_hooks_give_the_sweeps_rows_for_every_intervention_and_experiment(bbp, monkeypatch):
    save_run("run", (1, 2), family="olmo3", **FAMILIES["OLMo-3"].settings)
    names = [x.name for x in KINDS.values() if x.summary] + [f"{x.name}:2" for x in KINDS.values() if x.range_summary]
    kinds = [f"--intervention={name}" for name in names]

    def unsuited(*_):
        raise profiler.Unsuited("of this test")

    for db in ("bbp.db", "hooks.db"):
        bbp("eval", "run", *ONE_WINDOW, *kinds, "--ends", "--per-token", "--db", db)
        bbp("perturb", "matched", "--scales", 0.5, "--db", db)
        bbp("perturb", "directions", "--seeds", 1, "--db", db)
        monkeypatch.setattr(profiler, "probe", unsuited)
    assert (methods(), methods("hooks.db")) == ({"sweep"}, {"hooks"})
    for ours, theirs in zip(plain.all_rows("bbp.db"), plain.all_rows("hooks.db"), strict=True):
        assert ours[:7] == theirs[:7]
        place = (*ours[:2], *ours[3:5], ours[2])
        expected, found = (plain.stored_tokens(*place, db=db) for db in ("bbp.db", "hooks.db"))
        assert found.keys() == expected.keys()
        np.testing.assert_allclose([found[name] for name in expected], list(expected.values()), rtol=1e-3, atol=1e-5)


def test_residual_of_parallel_streams_cannot_be_perturbed(bbp):
    family = HOOKED["Gemma-3n"]
    bbp("eval", save_run("run", (1, 2), family=family.model_type, **family.settings), *ONE_WINDOW)
    assert "not one vector for each token" in bbp("perturb", "matched", fails=True).stderr


def test_bidirectional_model_is_refused(bbp):
    save(tiny_model("bert"), "model")
    assert "causal decoders" in bbp("eval", "model", *ONE_WINDOW, fails=True).stderr


@pytest.mark.parametrize(
    ("family", "attention", "mlp"),
    [("llama", "self_attn.o_proj", "mlp.down_proj"), ("gpt_neox", "attention.dense", "mlp.dense_4h_to_h")],
)
def test_bypassing_a_sublayer_equals_zeroing_its_output_weights(bbp, family, attention, mlp):
    save(tiny_model(family), "model")
    bbp("eval", "model", *ONE_WINDOW, "--per-token", "--intervention", "attention", "--intervention", "mlp")
    [tokens] = plain.stored_windows()
    for intervention, projection in (("attention", attention), ("mlp", mlp)):
        model = plain.load("model").requires_grad_(False)
        intact = plain.forward(model, tokens[:-1])[0]
        for weight in plain.blocks_of(model)[2].get_submodule(projection).parameters():
            weight.zero_()
        expected = plain.metrics(intact, plain.forward(model, tokens[:-1])[0], tokens[1:])
        np.testing.assert_allclose(plain.stored_tokens("model", intervention, 2, 0)["kl"], expected["kl"], rtol=1e-3)


def test_spans_ends_and_proxies_are_in_responses_and_never_in_profiles(bbp):
    model = plain.load(save(tiny_model(), "model"))
    bbp("eval", "model", *ONE_WINDOW, "--intervention", "span:2", "--ends")
    assert query("SELECT block FROM profiles ORDER BY 1") == [(1,), (2,), (3,)]
    assert query("SELECT count(*) FROM window_counts") == [(3,)]
    [tokens] = plain.stored_windows()
    intact, states, _ = plain.forward(model, tokens[:-1])
    rows = query("SELECT block, coalesce(setting, 1), kl, block_influence, angular_distance FROM responses")
    assert sorted(row[:2] for row in rows) == sorted([(b, 1) for b in range(5)] + [(b, 2) for b in range(4)])
    for block, span, *stored in rows:
        last = block + int(span) - 1
        changed = plain.forward(model, tokens[:-1], plain.bypassing(*range(block, last + 1)))[0]
        cosine = torch.cosine_similarity(states[block][0].double(), states[last][1].double(), dim=-1).numpy()
        expected = [plain.metrics(intact, changed, tokens[1:])["kl"], 1 - cosine, np.arccos(cosine) / np.pi]
        assert stored == pytest.approx([x.mean() for x in expected], rel=1e-4)


@pytest.mark.parametrize(("template", "opening"), [("<s> $A", [256]), ("</s> <s> $A", [257, 256])])
def test_opening_tokens_are_put_first_and_not_scored(bbp, template, opening):
    model = plain.load(save(tiny_model(), "model"))
    tokenizer_with(template).save_pretrained("model")
    bbp("eval", "model", *ONE_WINDOW, "--per-token")
    assert "Taken from the database" in bbp("eval", "model", "--per-token").stderr
    [tokens] = plain.stored_windows()
    intact, changed = (
        plain.forward(model, [*opening, *tokens[:-1]], x)[0][len(opening) :] for x in ({}, plain.bypassing(2))
    )
    expected = plain.metrics(intact, changed, tokens[1:])["nll_change"]
    np.testing.assert_allclose(plain.stored_tokens("model", "bypass", 2, 0)["nll_change"], expected, atol=1e-4)
