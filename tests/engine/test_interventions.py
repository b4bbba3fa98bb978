"""Interventions other than the bypass, against plain hooks or models that really have their blocks in that order."""

import copy
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from databases import execute
from families import FAMILIES, HOOKED
from scipy.stats import spearmanr
from sweeps import TEXT
from task_items import write_jsonl
from tiny import query, save, tiny_model, tokenizer_with, write_text

from bbp.analyse import figure
from bbp.core.interventions import Condition
from bbp.engine.passes.interventions import branch_of
from bbp.errors import BbpError

ONE_WINDOW = ["--text", "text.txt", "--text-seeds", 11, "--windows-per-seed", 1, "--length", 24, "--per-token"]
ORDERS = {
    "repeat": {1: [0, 1, 1, 2, 3, 4], 2: [0, 1, 2, 2, 3, 4], 3: [0, 1, 2, 3, 3, 4]},
    "repeat:2": {1: [0, 1, 2, 1, 2, 3, 4], 2: [0, 1, 2, 3, 2, 3, 4]},
    "swap": {1: [0, 2, 1, 3, 4], 2: [0, 1, 3, 2, 4]},
}


def rebuilt(model, order):
    """A new model with these of its blocks. Each keeps its own kind of attention."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = len(order)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[block] for block in order]
    other = type(model)(config).eval()
    outside = {name: x for name, x in model.state_dict().items() if not any(map(str.isdigit, name.split(".")))}
    other.load_state_dict(outside, strict=False)
    for new, block in zip(plain.blocks_of(other), order, strict=True):
        new.load_state_dict(plain.blocks_of(model)[block].state_dict())
    return other


@pytest.mark.parametrize("family", ["OLMo-3", "GPT-NeoX (Pythia)"])
def test_it_equals_a_model_with_the_blocks_in_that_order_also_when_streamed(bbp, start_streaming, family):
    write_text()
    model = plain.load(save(tiny_model(FAMILIES[family].model_type, **FAMILIES[family].settings), "model"))
    command = ["eval", "model", *ONE_WINDOW, *(f"--intervention={name}" for name in ORDERS)]
    bbp(*command)
    [tokens] = plain.stored_windows()
    intact = plain.forward(model, tokens[:-1])[0]
    for name, orders in ORDERS.items():
        kind, _, span = name.partition(":")
        setting = int(span) if span else None
        blocks = query("SELECT block FROM responses WHERE intervention = ? AND setting IS ? ORDER BY 1", kind, setting)
        assert blocks == [(x,) for x in orders]
        for block, order in orders.items():
            expected = plain.metrics(intact, plain.forward(rebuilt(model, order), tokens[:-1])[0], tokens[1:])
            assert expected["kl"].mean() > 1e-4
            stored = plain.stored_tokens("model", kind, block, 0, setting)
            for metric, values in expected.items():
                np.testing.assert_allclose(stored[metric], values, rtol=1e-3, atol=3e-5, err_msg=f"{name} {metric}")
    start_streaming()
    bbp(*command, "--db", "streamed.db")
    assert plain.all_rows("streamed.db") == plain.all_rows("bbp.db")
    environment = json.loads(query("SELECT environment FROM executions", db="streamed.db")[0][0])
    assert (environment["method"], environment["streamed"]) == ("sweep", True)


def plain_kl(model, inputs, name, block, scored=slice(None)):
    """The KL divergence of one of the new interventions on each of these windows, by plain hooks."""
    intact, kind = [plain.forward(model, ids) for ids in inputs], name.partition(":")[0]
    mean = torch.cat([(states[block][1] - states[block][0])[1:] for _, states, _ in intact]).mean(0)
    edits = {block: lambda h, h_plus: torch.cat([h_plus[:, :1], h[:, 1:] + mean * (kind == "mean")], dim=1)}
    with ExitStack() as hooks:
        for one in plain.blocks_of(model)[block : block + 2] if ":" in name else ():
            sublayer, edits = (one.mlp if kind == "mlp" else one.self_attn), None
            hooks.enter_context(
                sublayer.register_forward_hook(lambda _, __, x: 0 * x if torch.is_tensor(x) else (0 * x[0], *x[1:]))
            )
        changed = [plain.forward(model, ids, edits)[0] for ids in inputs]
    return [plain.metrics(x[0], y, 0)["kl"][scored].mean() for x, y in zip(intact, changed, strict=True)]


def stored_kl(name, block):
    sql = "SELECT kl FROM measurements WHERE intervention = ? AND block = ? ORDER BY window"
    return np.ravel(query(sql, name.partition(":")[0], block))


@pytest.mark.parametrize("way", ["sweep", "streamed", "hooks", "with BOS", "resumed"])
def test_gentler_skips_and_ranges_agree_with_plain_hooks(bbp, start_streaming, monkeypatch, way):
    write_text()
    names, model = ("keep-first", "mean", "attention:2", "mlp:2"), plain.load(save(tiny_model(), "model"))
    command = ["eval", "model", *TEXT, "--batch-size", 4, *(x for name in names for x in ("--intervention", name))]
    if way == "streamed":
        start_streaming()
    elif way == "hooks":
        monkeypatch.setattr("bbp.engine.model.probing._has_users_hooks", lambda _: True)
    elif way == "with BOS":
        tokenizer_with("<s> $A").save_pretrained("model")
    elif way == "resumed":
        bbp(*command)
        execute("DELETE FROM measurements WHERE window > 3")
    bbp(*command)
    environment = json.loads(query("SELECT environment FROM executions")[0][0])
    assert (environment["method"] == "hooks", environment["streamed"]) == (way == "hooks", way == "streamed")
    bos = [256] * (way == "with BOS")
    inputs = [bos + ids[:-1].tolist() for ids in plain.stored_windows()]
    for name in names:
        for block in (1, 2):
            expected = plain_kl(model, inputs, name, block, slice(len(bos), None))
            np.testing.assert_allclose(stored_kl(name, block), expected, rtol=1e-3, err_msg=name)


def test_mean_over_items_leaves_out_their_padding(bbp):
    contexts, model = ["a longer one", "brief", "in between"], plain.load(save(tiny_model(), "model"))
    task = write_jsonl([{"context": context, "target": "x"} for context in contexts])
    bbp("eval", "model", "--task", task, "--intervention", "mean")
    expected = plain_kl(model, [ids[:-1] for ids in plain.stored_windows()], "mean", 2, slice(-2, None))
    np.testing.assert_allclose(stored_kl("mean", 2), expected, rtol=1e-3)


@pytest.mark.parametrize("name", HOOKED)
def test_gentler_skips_keep_the_first_position_in_any_layout(bbp, name):
    write_text()
    save(tiny_model(HOOKED[name].model_type, **HOOKED[name].settings), "model")
    bbp("eval", "model", *ONE_WINDOW, "--intervention", "keep-first", "--intervention", "mean")
    for kind in ("keep-first", "mean"):
        first, *later = plain.stored_tokens("model", kind, 2, 0)["r_nat"]
        assert first == 0 < min(later)


def test_answer_and_figures_compare_the_skips_and_the_lengths(bbp):
    write_text()
    options = [x for name in ("keep-first", "mean", "span:2", "span:3") for x in ("--intervention", name)]
    bbp("eval", save(tiny_model(blocks=8), "model"), *TEXT, *options)
    kl = {x: np.ravel(query("SELECT kl FROM responses WHERE intervention = ?", x)) for x in ("bypass", "mean")}
    text, top = " ".join(bbp("stats", "--metric", "kl").stdout.split()), kl["bypass"].argmax()
    assert f"Block {top + 1} has the highest KL divergence: {kl['bypass'][top]:.3g} nats if it is skipped" in text
    assert f"{kl['mean'][top]:.3g} nats if it acts on the first token and adds only its mean" in text
    assert f"with the bypass's at {spearmanr(*kl.values()).statistic:.2f}" in text
    assert Path(bbp("figure", "why").stdout.strip()).exists()
    cells = figure("ranges", metric="kl").axes[0].collections[0].get_array()
    spans = query("SELECT kl FROM responses WHERE intervention = 'span' AND setting = 3")
    assert cells.shape == (3, 6) and cells[2].compressed() == pytest.approx(np.ravel(spans))


@pytest.mark.parametrize("name", ["skip", "matched"])
def test_engine_refuses_an_intervention_that_it_does_not_know(name):
    with pytest.raises(BbpError, match=f"Unknown intervention '{name}'"):
        branch_of(Condition(name, 1))


@pytest.mark.parametrize("text", ["span", "span:1", "swap:2", "mean:2", "span:" + "9" * 30, "Bypass"])
def test_malformed_intervention_gets_a_message(bbp, text):
    assert "Unknown intervention" in bbp("eval", "model", "--intervention", text, fails=True).stderr
