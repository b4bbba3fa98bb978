"""Interventions that run blocks in another order, against models that really have that order."""

import copy

import numpy as np
import plain
import pytest
from families import FAMILIES
from tiny import query, save, tiny_model, write_text

from bbp.core.interventions import Condition
from bbp.engine.interventions import branch_of
from bbp.errors import BbpError

ONE_WINDOW = ["--text", "text.txt", "--text-seeds", 11, "--windows-per-seed", 1, "--length", 24, "--per-token"]
ORDERS = {
    "repeat": {1: [0, 1, 1, 2, 3, 4], 2: [0, 1, 2, 2, 3, 4], 3: [0, 1, 2, 3, 3, 4]},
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


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("family", ["OLMo-3", "GPT-NeoX (Pythia)"])
def test_it_equals_a_model_with_the_blocks_in_that_order_also_when_streamed(bbp, start_streaming, family, name):
    write_text()
    model = plain.load(save(tiny_model(FAMILIES[family].model_type, **FAMILIES[family].settings), "model"))
    bbp("eval", "model", *ONE_WINDOW, "--intervention", name)
    assert query("SELECT block FROM responses WHERE intervention = ?", name) == [(x,) for x in ORDERS[name]]
    [tokens] = plain.stored_windows()
    intact = plain.forward(model, tokens[:-1])[0]
    for block, order in ORDERS[name].items():
        expected = plain.metrics(intact, plain.forward(rebuilt(model, order), tokens[:-1])[0], tokens[1:])
        assert expected["kl"].mean() > 1e-4
        stored = plain.stored_tokens("model", name, block, 0)
        for metric, values in expected.items():
            np.testing.assert_allclose(stored[metric], values, rtol=1e-3, atol=3e-5, err_msg=metric)
    start_streaming()
    assert "Streaming" in bbp("eval", "model", *ONE_WINDOW, "--intervention", name, "--db", "streamed.db").stderr
    assert plain.all_rows("streamed.db") == plain.all_rows("bbp.db")
    assert '"method": "sweep"' in query("SELECT environment FROM executions", db="streamed.db")[0][0]


@pytest.mark.parametrize("name", ["skip", "matched"])
def test_engine_refuses_an_intervention_that_it_does_not_know(name):
    with pytest.raises(BbpError, match=f"Unknown intervention '{name}'"):
        branch_of(Condition(name, 1))


@pytest.mark.parametrize("text", ["span", "span:1", "mlp:2", "span:" + "9" * 30, "Bypass"])
def test_malformed_intervention_gets_a_message(bbp, text):
    assert "Unknown intervention" in bbp("eval", "model", "--intervention", text, fails=True).stderr
