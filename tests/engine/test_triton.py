"""The Triton kernel without a GPU. test_metrics.py compares its numbers with float64."""

import os
import subprocess
import sys

import pytest
import torch

from bbp.engine.hardware.kernels import scores, triton_probe

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

from bbp.engine.hardware.kernels import triton_scores  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
runs = pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="no GPU and no interpreter")

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from bbp.engine.hardware.kernels.triton_scores import BLOCK, OPTIONS, score_rows

for capability in (80, 90):
    for dtype in ("fp32", "fp16", "bf16"):
        types = [f"*{dtype}", f"*{dtype}", "*fp32", "*fp32", "i32", "i32", "i32", "i32", "constexpr"]
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(7)}
        signature = dict(zip(score_rows.arg_names, types))
        source = triton.compiler.ASTSource(score_rows, signature, {"BLOCK": BLOCK}, aligned)
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)
        ptx = built.asm["ptx"]
        print(built.asm["cubin"][1:4].decode(), *(x in ptx for x in (f"sm_{capability}", "ld.global.v4", "atom.")))
"""


def test_kernel_compiles_for_ampere_and_hopper_with_wide_loads_and_no_atomics(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["ELF True True False"] * 6, result.stderr


@runs
def test_rows_beyond_two_to_the_31_are_found():
    """Only the pages that hold the three rows are ever touched."""
    stride = 2**30 + 16
    near = torch.randn(2, 3, 300, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    far = torch.empty(2 * stride + 600, dtype=torch.float16, device=DEVICE).as_strided(near.shape, (300, stride, 1))
    far.copy_(near)
    found, expected = (
        triton_scores.reduce(changed, scores.Intact(intact, triton_scores.reduce(intact, None)))
        for intact, changed in (far, near)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's loads and stores")
def test_branch_is_read_three_times_and_only_scores_are_written(monkeypatch):
    from triton.runtime import interpreter

    intact, changed = torch.randn(2, 2, 2500, generator=torch.Generator().manual_seed(0))
    known = scores.Intact(intact, triton_scores.reduce(intact, None))
    read, written = [], []
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def noting_load(self, pointers, mask, *rest):
        read.extend(pointers.data[mask.data].tolist())
        return load(self, pointers, mask, *rest)

    def noting_store(self, pointers, value, mask, *rest):
        written.extend(pointers.data[mask.data].tolist())
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", noting_load)
    monkeypatch.setattr(builder, "create_masked_store", noting_store)
    out = triton_scores.reduce(changed, known)

    def passes(addresses, tensor):
        return sum(0 <= x - tensor.data_ptr() < tensor.nbytes for x in addresses) / tensor.numel()

    assert (passes(read, changed), passes(read, intact)) == (3, 1)
    assert (passes(written, out), len(written)) == (1, out.numel())


@pytest.fixture
def probe(monkeypatch):
    monkeypatch.delenv("BBP_NATIVE", raising=False)
    return lambda: triton_probe.working_kernel.__wrapped__(DEVICE)


@runs
def test_probe_accepts_the_kernel_in_silence(probe, caplog):
    assert probe() is triton_scores.reduce
    assert caplog.messages == []


@runs
@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out.index_fill(1, torch.tensor([scores.BEST], device=out.device), 2053),
        lambda out: out * out.new_tensor([1, 1, 1, 1, 1, 1, 1.01, 1]),
        lambda out: out.nan_to_num(),
    ],
    ids=["another tie wins", "js is 1% off", "nan is lost"],
)
def test_probe_refuses_a_kernel_that_disagrees(probe, monkeypatch, caplog, spoil):
    reduce = triton_scores.reduce
    monkeypatch.setattr(triton_scores, "reduce", lambda *arguments: spoil(reduce(*arguments)))
    assert probe() is None
    assert "disagrees with torch" in caplog.text


@runs
def test_probe_survives_a_kernel_that_cannot_be_built(probe, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(triton_scores, "reduce", fail)
    assert probe() is None
    assert "failed (Failed to find C compiler" in caplog.text
