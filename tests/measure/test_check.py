import json
import sqlite3
from pathlib import Path

import pytest
import torch

from bbp.engine.passes import metrics
from bbp.measure import check


def test_check_names_what_is_in_use_and_leaves_nothing_behind(bbp):
    found = json.loads(bbp("check", "--device", "cpu", "--json").stdout)
    assert found["versions"]["SQLite"] == sqlite3.sqlite_version
    assert torch.__version__.startswith(found["versions"]["torch"])
    assert found["kernels"]["metric"] == "bbp"
    assert [x["dtype"] for x in found["trials"]] == ["float32", "float16", "bfloat16"]
    assert all(0 < x["difference"] < x["tolerance"] / 2 for x in found["trials"])
    assert list(Path().iterdir()) == []


@pytest.fixture
def _only_float32(monkeypatch):
    for dtype in ("float16", "bfloat16"):
        monkeypatch.delitem(check.TOLERANCES, dtype)


@pytest.mark.usefixtures("_only_float32")
def test_device_whose_products_are_as_rough_as_tf32_fails(bbp, monkeypatch):
    """bbp's other checks compare the device with itself, and cannot see this."""
    profiling = check.profiling

    def with_ten_bits(module):
        module.lm_head.weight.data = module.lm_head.weight.half().float()
        for block in module.model.layers:
            block.mlp.down_proj.weight.data = block.mlp.down_proj.weight.half().float()
        return profiling(module)

    monkeypatch.setattr(check, "profiling", with_ten_bits)
    result = bbp("check", "--device", "cpu", fails=True)
    assert "In float32, the results differ" in result.stderr
    assert "All checks passed" not in result.stdout


@pytest.mark.usefixtures("_only_float32")
def test_failures_are_listed_after_the_versions(bbp, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(metrics, "_reduce", fail)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    result = bbp("check", "--device", "cpu", fails=True)
    assert "Versions: bbp" in result.stdout
    assert "In float32: CUDA error: no kernel image" in result.stderr
    assert "3.34.1" in result.stderr
