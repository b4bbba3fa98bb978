import numpy as np
import plain
import pytest
import torch
from tiny import save, tiny_model, write_text

from bbp.engine.kernels import linear, native


@pytest.fixture
def noise():
    if native.library() is None:
        pytest.skip("no C compiler")
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 33, 65), (8, 800, 64), (23, 1600, 130)])
@pytest.mark.parametrize("depth", [100, 192])
def test_linear_kernel_agrees_with_float64(noise, rows, inputs, outputs, depth):
    x, transposed, bias = noise(1, rows, inputs), noise(inputs, outputs), noise(outputs)
    for weight, own_bias in ((transposed.T, bias), (transposed.T.contiguous(), None)):
        expected = x.double() @ transposed.double() + (0 if own_bias is None else bias)
        np.testing.assert_allclose(linear.PackedLinear(weight, own_bias)(x, depth), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("heads", "shared", "length", "size"), [(4, 4, 1, 8), (6, 2, 67, 64), (2, 1, 257, 80), (1, 1, 130, 128)]
)
def test_attention_kernel_agrees_with_float64(noise, heads, shared, length, size):
    query, key, value = (2 * noise(1, length, count, size).transpose(1, 2) for count in (heads, shared, shared))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), is_causal=True, scale=0.2, enable_gqa=True
    )
    np.testing.assert_allclose(linear.attend(query, key, value, 0.2, 192), expected.transpose(1, 2), atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "gpt2"])
def test_choice_of_matrix_kernels_changes_no_bit(bbp, noise, monkeypatch, family):
    sizes = {"hidden_size": 256, "intermediate_size": 640, "head_dim": 64} if family != "gpt2" else {"n_embd": 256}
    save(tiny_model(family, blocks=3, initializer_range=0.05, **sizes), "model")
    for db, own_kernels in (("ours.db", True), ("torchs.db", False)):
        monkeypatch.setattr(linear, "are_faster", lambda own_kernels=own_kernels: own_kernels)
        bbp("eval", "model", "--text", write_text(), "--windows-per-seed", 1, "--length", 64, "--per-token", "--db", db)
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
