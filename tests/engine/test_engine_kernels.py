from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from tiny import save, tiny_model, write_text

from bbp.engine.hardware.kernels import linear, native


@pytest.fixture
def noise():
    if native.library() is None:
        pytest.skip("no C compiler")
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 33, 65), (8, 800, 64), (23, 1600, 130), (3, 20, 8200)]
)
@pytest.mark.parametrize("depth", [100, 192])
def test_linear_kernel_agrees_with_float64(noise, rows, inputs, outputs, depth):
    x, transposed, bias = noise(1, rows, inputs), noise(inputs, outputs), noise(outputs)
    for weight, own_bias in ((transposed.T, bias), (transposed.T.contiguous(), None)):
        expected = x.double() @ transposed.double() + (0 if own_bias is None else bias)
        np.testing.assert_allclose(linear.PackedLinear(weight, own_bias)(x, depth), expected, atol=2e-4)


def test_linear_kernel_is_exact_on_whole_numbers_and_writes_only_its_output(noise):
    """Every way in which rows fall into tiles, and outputs into panels and their groups."""
    sizes = np.random.default_rng(0)
    for rows in range(1, 33):
        inputs, outputs = int(sizes.choice([8, 50, 776, 1601])), int(sizes.integers(1, 300))
        x, weight, bias = (x.round() for x in (noise(rows, inputs), noise(outputs, inputs), noise(outputs)))
        for depth in (192, 100, inputs):
            out = torch.full((rows + 1, outputs), torch.inf)
            linear.PackedLinear(weight, bias)(x, depth, out[:rows])
            np.testing.assert_array_equal(out[:rows], x.long() @ weight.long().T + bias.long())
            assert out[rows].isinf().all()


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "gpt2"])
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the kernel copies the order of MKL's sums")
def test_choice_of_matrix_kernels_changes_no_bit(bbp, noise, monkeypatch, family):
    sizes = {"hidden_size": 256, "intermediate_size": 640, "head_dim": 64} if family != "gpt2" else {"hidden_size": 256}
    save(tiny_model(family, blocks=3, initializer_range=0.05, **sizes), "model")
    calls, call = [], linear.PackedLinear.__call__
    # Only a real layer passes `out`, even as None; a probe does not.
    spy = lambda self, x, *rest: calls.append(len(rest) == 2) or call(self, x, *rest)  # noqa: E731
    monkeypatch.setattr(linear.PackedLinear, "__call__", spy)
    for db, own_kernels in (("ours.db", True), ("torchs.db", False)):
        monkeypatch.setattr(linear, "are_faster", lambda own_kernels=own_kernels: own_kernels)
        bbp("eval", "model", "--text", write_text(), "--windows-per-seed", 1, "--length", 64, "--per-token", "--db", db)
        assert any(calls) == own_kernels, "bbp's kernel gives torch's bits on no layer, so it never ran"
        calls.clear()
    assert plain.all_rows("ours.db") == plain.all_rows("torchs.db")


def test_kernel_that_rounds_otherwise_than_torch_is_not_used(noise, monkeypatch):
    torchs = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *x: torchs(*(y.double() for y in x)).float())
    assert linear.linear_depth.__wrapped__(64, 500, 128, True) is None


def test_missing_compiler_means_torchs_kernels_and_no_error(monkeypatch, tmp_path):
    monkeypatch.setenv("BBP_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    assert native.library() is None
    assert not linear.are_faster.__wrapped__()


def test_damaged_library_in_the_cache_is_built_again(noise, monkeypatch, tmp_path):
    whole = Path(native.library()._name)
    monkeypatch.setenv("BBP_CACHE", str(tmp_path))
    content = whole.read_bytes()
    for damaged in (b"", content[:5000] + bytes(64) + content[5064:], content[: len(content) // 2]):
        (tmp_path / whole.name).write_bytes(damaged)
        assert not native._is_whole(tmp_path / whole.name)
    assert native.library.__wrapped__() is not None
    assert (tmp_path / whole.name).stat().st_size == whole.stat().st_size
    assert native._is_whole(tmp_path / whole.name)
