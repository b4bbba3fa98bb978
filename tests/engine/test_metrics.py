"""Every way of reducing logits, against float64."""

import os

import numpy as np
import plain
import pytest
import torch

from bbp.engine.hardware.kernels import native, scores, triton_probe
from bbp.engine.passes import metrics

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MASKS = [-np.inf, np.finfo(np.float32).min]
WAYS = [
    "c",
    "torch",
    pytest.param("torch on the GPU", marks=pytest.mark.cuda),
    pytest.param("triton", marks=pytest.mark.triton),
]


class Way:
    """Scores logits through `metrics.Scorer`, and asserts that the function meant to reduce them did."""

    def __init__(self, monkeypatch, owner, function, device="cpu", interpreted=False):
        self.device, self.interpreted, self._calls = device, interpreted, 0
        real = getattr(owner, function)

        def counted(*arguments):
            self._calls += 1
            return real(*arguments)

        self.reduce = counted
        monkeypatch.setattr(owner, function, counted)

    def __call__(self, intact, changed, targets=None, dtype=torch.float32):
        intact, changed = (x if torch.is_tensor(x) else torch.tensor(np.float32(x)) for x in (intact, changed))
        targets = torch.zeros(len(intact), dtype=torch.long) if targets is None else torch.as_tensor(targets)
        self._calls = 0
        scorer = metrics.Scorer(intact.to(self.device), targets.to(self.device))
        found = scorer(changed.to(self.device))
        assert self._calls == 2
        return metrics.position_metrics(scorer.intact_scores.cpu().numpy(), found.cpu().numpy(), dtype)


@pytest.fixture(params=WAYS)
def score(request, monkeypatch):
    if request.param == "c":
        assert native.library() is not None, "this test needs a C compiler"
        return Way(monkeypatch, scores, "reduce_in_c")
    if request.param == "torch":
        monkeypatch.setattr(native, "library", lambda: None)
        return Way(monkeypatch, scores, "reduce_with_torch")
    if request.param == "triton":
        pytest.importorskip("triton")
        from bbp.engine.hardware.kernels import triton_scores

        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if not interpreted and not torch.cuda.is_available():
            pytest.skip("no GPU, and TRITON_INTERPRET is not set")
        way = Way(monkeypatch, triton_scores, "reduce", "cpu" if interpreted else "cuda", interpreted)
        monkeypatch.setattr(metrics, "_reduce", way.reduce)
        monkeypatch.setattr(metrics, "_laid_out", lambda logits, *_: logits)
        return way
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(triton_probe, "working_kernel", lambda _: None)
    return Way(monkeypatch, scores, "reduce_with_torch", "cuda")


def assert_agrees_with_float64(found, intact, changed, targets):
    """The reference is given masks as finite logits whose probability is 0 all the same."""
    intact, changed = (x.double().clamp(min=-1e6).numpy() for x in (intact, changed))
    for name, expected in plain.metrics(intact, changed, targets.numpy()).items():
        np.testing.assert_allclose(
            found[name], expected, rtol=1e-3, atol=1e-7 if name in ("js", "kl") else 1e-5, err_msg=name
        )
    assert found["js"].min() >= 0
    assert found["kl"].min() >= 0
    assert found["mass_error"].max() < 1e-5
    assert np.isfinite(found["largest_logit"]).all()


@pytest.mark.parametrize("vocabulary", [3, 261, 50_257, 262_144])
@pytest.mark.parametrize(("offset", "sharpness"), [(0, 1), (780, 4), (-50, 30)])
def test_metrics_agree_with_float64_from_tiny_changes_to_huge_ones(score, vocabulary, offset, sharpness):
    if score.interpreted and vocabulary > 5000 and (vocabulary, offset) != (50_257, 780):
        vocabulary = vocabulary // 50  # the interpreter is slow
    generator = torch.Generator().manual_seed(vocabulary)
    sizes = torch.logspace(-6, 2, 17 if vocabulary < 10_000 else 5)[:, None]
    intact = offset + sharpness * torch.randn(len(sizes), vocabulary, generator=generator)
    changed = intact + sizes * torch.randn(intact.shape, generator=generator)
    targets = torch.randint(vocabulary, (len(sizes),), generator=generator)
    found = score(intact, changed, targets)
    assert_agrees_with_float64(found, intact, changed, targets)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_of_every_type_with_many_ties_agree_with_float64(score, dtype):
    generator = torch.Generator().manual_seed(0)
    intact, changed = (torch.randint(200, (2, 9, 4099), generator=generator) / 16).to(dtype)
    targets = torch.randint(4099, (9,), generator=generator)
    originals = intact.clone(), changed.clone()
    found, again = (score(intact, changed, targets) for _ in range(2))
    assert_agrees_with_float64(found, *originals, targets)
    np.testing.assert_equal(again, found)


def test_equal_logits_give_exactly_zero(score):
    logits = 780 + 5 * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    found = score(logits, logits.clone())
    assert not any(found[name].any() for name in ("disagreement", "kl", "js", "nll_change", "margin_loss"))


def test_lowest_index_wins_a_tie_on_both_paths(score):
    intact, changed = np.zeros((2, 4, 100))
    intact[0, [70, 21, 5]], changed[0, [5, 70]] = 3, 2  # both pick 5
    intact[1, [70, 21]], changed[1, [21, 4]] = 3, 2  # 21 against 4
    intact[2, [40, 24, 8]], changed[2, [40, 8, 24]] = (3, 1, 1), (3, 2, 0.5)  # the runner-up is 8
    intact[3, [3, 19]], changed[3, [3, 19]] = 3, (3, 1)  # tied in one lane of a vector
    found = score(intact, changed)
    assert found["disagreement"].tolist() == [0, 1, 0, 0]
    assert found["margin_loss"].tolist() == [-2, -2, 1, -2]
    assert found["ambiguous"].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(("dtype", "spacing"), [(torch.float32, 2**-14), (torch.float16, 0.5), (torch.bfloat16, 4)])
def test_ambiguous_means_within_one_spacing_on_either_path(score, dtype, spacing):
    near, far = [780, 780 - spacing, 0], [780, 780 - 2 * spacing, 0]
    assert score([near, far, far], [far, near, far], dtype=dtype)["ambiguous"].tolist() == [1, 1, 0]


def test_tiny_js_keeps_its_digits(score):
    """Analyses take its logarithm."""
    intact, noise = torch.randn(2, 4, 3000, generator=torch.Generator().manual_seed(0))
    changed = intact + 1e-4 * noise
    expected = plain.metrics(intact.double().numpy(), changed.double().numpy(), np.zeros(4, int))["js"]
    assert expected.max() < 1e-8
    np.testing.assert_allclose(score(intact, changed)["js"], expected, rtol=0.01)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_one_broken_logit_on_either_path_is_noticed(score, broken):
    intact, changed = np.zeros((2, 5, 37))
    intact[0, 36] = changed[1, 7] = intact[2] = changed[3] = broken
    assert np.isnan(score(intact, changed)["largest_logit"]).tolist() == [True, True, True, True, False]


def test_row_with_every_token_masked_is_broken(score):
    intact, changed = np.zeros((2, 3, 37))
    intact[0] = changed[1] = -np.inf
    assert np.isnan(score(intact, changed)["largest_logit"]).tolist() == [True, True, False]


@pytest.mark.parametrize(("mask", "dtype"), [*((-np.inf, x) for x in DTYPES), (MASKS[1], torch.float32)])
def test_masked_tokens_are_valid(score, mask, dtype):
    intact, noise = 3 * torch.randn(2, 4, 2500, generator=torch.Generator().manual_seed(0))
    intact, changed = intact.to(dtype), (intact + noise * torch.tensor([[0], [0.01], [1], [1]])).to(dtype)
    intact[:, :2100] = changed[:, :2100] = intact[:, -1] = changed[:, -1] = float(mask)
    intact[3, 2200:2400] = float(mask)  # in the intact pass alone, which leaves KL finite
    targets = torch.full((4,), 2150)
    found = score(intact, changed, targets)
    assert_agrees_with_float64(found, intact, changed, targets)
    assert found["kl"][0] == found["js"][0] == 0


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("case", "infinite"),
    [
        (lambda m: ([2, 1, 0], [2, 1, m]), "kl"),
        (lambda m: ([m, 1, 0], [m, 0, 1]), "intact_nll"),
        (lambda m: ([1, m, m], [1, m, m]), "intact_margin"),
    ],
)
def test_mask_that_makes_a_metric_infinite_is_flagged(score, mask, case, infinite):
    intact, changed = case(mask)
    found = score([intact], [changed])
    assert found[infinite][0] > 1e30
    assert np.isposinf(found["largest_logit"][0])
    assert 0 <= found["js"][0] < np.log(2)
