"""Repair on a real GPU, or on the pretend one."""

import numpy as np
import plain
import pytest
import torch
from families import FAMILIES
from prunings import every_repair_fixture, force_streaming, prune_fixture  # noqa: F401
from tiny import query, save, tiny_model

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize(("name", "is_streamed"), [("GPT-2", False), ("Llama (SmolLM2)", True), ("Mixtral", False)])
@pytest.mark.usefixtures("every_repair")
def test_repair_agrees_with_the_cpu_and_exports(prune, monkeypatch, name, is_streamed):
    save(tiny_model(FAMILIES[name].model_type, **FAMILIES[name].settings), "model")
    command = ["--drop", 2, "--repair", "--fit-tokens", 480]
    on_cpu = prune(*command, "--device", "cpu", "--db", "cpu.db", "--export", "cpu")
    if is_streamed:
        force_streaming(monkeypatch)
    on_gpu = prune(*command, "--device", "cuda", "--export", "cuda")
    executions = "SELECT DISTINCT substr(device, 1, 4), json_extract(environment, '$.streamed') FROM executions"
    assert query(executions) == [("cuda", is_streamed)]
    assert on_gpu["dropped"] == on_cpu["dropped"]
    found, expected = ([cost["kl"]["estimate"] for cost in x["costs"]] for x in (on_gpu, on_cpu))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(plain.load("cuda").state_dict(), plain.load("cpu").state_dict(), rtol=0, atol=1e-3)
