import numpy as np
import plain
import pytest
import torch
from families import FAMILIES
from tiny import SMALL, query, save_run, write_text

from bbp.engine import sweep
from bbp.jobs import measuring

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def measure(bbp, device, db, dtype="float32"):
    bbp("eval", "run", "--text", write_text(), *SMALL, "--dtype", dtype, "--device", device, "--db", db)
    for experiment in ("matched", "directions"):
        bbp("perturb", experiment, "--device", device, "--db", db)
    return plain.all_rows(db)


@pytest.mark.parametrize("name", ["GPT-NeoX (Pythia)", "OLMo-3", "Gemma-2", "GPT-2", "Mixtral"])
def test_gpu_agrees_with_the_cpu(bbp, name):
    save_run("run", (1, 2), family=FAMILIES[name].model_type, **FAMILIES[name].settings)
    on_cpu, on_gpu = measure(bbp, "cpu", "cpu.db"), measure(bbp, "auto", "bbp.db")
    assert query("SELECT DISTINCT substr(device, 1, 4) FROM executions") == [("cuda",)]
    np.testing.assert_allclose([x[6] for x in on_gpu], [x[6] for x in on_cpu], atol=1)
    np.testing.assert_allclose([x[7:-1] for x in on_gpu], [x[7:-1] for x in on_cpu], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_streaming_to_the_gpu_changes_nothing(bbp, monkeypatch, dtype):
    save_run("run", (1, 2))
    in_memory = measure(bbp, "cuda", "whole.db", dtype)
    monkeypatch.setattr(measuring, "_fit", lambda *_: (True, 6))
    assert measure(bbp, "cuda", "bbp.db", dtype) == in_memory


def test_no_branch_makes_the_host_wait(bbp, monkeypatch):
    def strict(function):
        def run(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run

    for name in ("_advance", "_keep_sizes", "_score_tile"):
        monkeypatch.setattr(sweep, name, strict(getattr(sweep, name)))
    bbp("eval", save_run("run", (1,)), "--text", write_text(), *SMALL, "--device", "cuda")
    assert query("SELECT count(*) FROM window_counts") == [(18,)]
