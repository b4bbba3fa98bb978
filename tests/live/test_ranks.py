"""Monitors on two processes. `helpers/two_ranks.py` does the training, and checks that they change no weight."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import own_models as own
import pytest
import torch
from own_models import GPT, tokens
from tiny import query
from two_ranks import INTERVENTIONS, LAST_STEP

from bbp import profile


def test_two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", *torchrun, Path(__file__).parents[1] / "helpers/two_ranks.py"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "writes to" not in result.stderr
    results = json.loads(Path("results.json").read_text())
    for wrapper in ("ddp", "fsdp2", "fsdp1"):
        assert_records_are_one_processes(wrapper)
    assert_cheap(results["costs"])
    assert_batches_change_nothing(results["profiles"])
    np.testing.assert_allclose(*results["task"], rtol=1e-3, atol=1e-5)
    assert "different work" in results["different"]


def assert_records_are_one_processes(wrapper):
    method, stored = ("sweep", range(LAST_STEP + 1)) if wrapper == "ddp" else ("hooks", (0, LAST_STEP))
    model = GPT()
    model.load_state_dict(torch.load(f"{wrapper}.pt"))
    alone = profile(model, tokens(), interventions=INTERVENTIONS)
    for db, names in ((f"{wrapper}.db", alone.interventions), (f"{wrapper}-bypass.db", ["bypass"])):
        assert query("SELECT DISTINCT step FROM profiles ORDER BY 1", db=db) == [(step,) for step in stored]
        assert query("SELECT DISTINCT json_extract(environment, '$.method') FROM executions", db=db) == [(method,)]
        for name in names:
            sql = "SELECT kl FROM responses WHERE step = ? AND intervention = ? ORDER BY block"
            assert np.ravel(query(sql, LAST_STEP, name, db=db)) == pytest.approx(alone.of(name)["kl"], rel=1e-4)


def assert_cheap(costs):
    for counts in costs.values():
        assert (step := counts["training"]["allgather"]) in (64, 65)
        assert counts["later record"]["allgather"] < counts["first record"]["allgather"] <= 4 * step
        assert counts["later record"]["allreduce"] < counts["later record"]["allgather"] + 20


def assert_batches_change_nothing(profiles):
    for name, found in profiles.items():
        model, tolerance = (own.NeedsAutocast(), 0.1) if name == "autocast" else (GPT(), 1e-4)
        with torch.autocast("cpu", enabled=name == "autocast"):
            np.testing.assert_allclose(found["kl"], own.expected(model, tokens())["kl"], rtol=tolerance, err_msg=name)
        np.testing.assert_allclose(found["r_nat"], profile(model, tokens()).per_window("r_nat"), rtol=tolerance)
