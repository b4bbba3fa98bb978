import numpy as np
import plain
import pytest
import torch

from bbp.engine import metrics
from bbp.engine.kernels import native


@pytest.fixture(params=["native", "torch"])
def score(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "library", lambda: None)
    elif native.library() is None:
        pytest.skip("no C compiler")

    def run(intact, changed, targets=None, dtype=torch.float32):
        intact, changed = (torch.as_tensor(x, dtype=torch.float32) for x in (intact, changed))
        scorer = metrics.Scorer(intact, torch.zeros(len(intact), dtype=torch.long) if targets is None else targets)
        with np.errstate(invalid="ignore"):
            return metrics.position_metrics(scorer.intact_scores.numpy(), scorer(changed).numpy(), dtype)

    return run


@pytest.mark.parametrize("vocabulary", [3, 261, 50_304, 262_144])
@pytest.mark.parametrize(("offset", "sharpness"), [(0, 1), (780, 4), (-50, 30)])
def test_metrics_agree_with_float64_from_tiny_changes_to_huge_ones(score, vocabulary, offset, sharpness):
    generator = torch.Generator().manual_seed(vocabulary)
    sizes = torch.logspace(-6, 2, 17)[:, None]
    intact = offset + sharpness * torch.randn(len(sizes), vocabulary, generator=generator)
    changed = intact + sizes * torch.randn(intact.shape, generator=generator)
    targets = torch.randint(vocabulary, (len(sizes),), generator=generator)
    found = score(intact, changed, targets)
    for name, expected in plain.metrics(intact.double().numpy(), changed.double().numpy(), targets.numpy()).items():
        np.testing.assert_allclose(
            found[name], expected, rtol=1e-3, atol=1e-7 if name in ("js", "kl") else 1e-5, err_msg=name
        )
    assert found["js"].min() >= 0
    assert found["kl"].min() >= 0
    assert found["mass_error"].max() < 1e-5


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


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_one_non_finite_logit_on_either_path_is_noticed(score, broken):
    intact, changed = np.zeros((2, 3, 37))
    intact[0, 36] = changed[1, 7] = broken
    assert np.isfinite(score(intact, changed)["largest_logit"]).tolist() == [False, False, True]


def test_masked_tokens_at_the_lowest_float_do_no_harm(score):
    lowest = np.finfo(np.float32).min
    found = score([[1, 0, lowest]], [[0, 1, lowest]])
    assert found["kl"] == pytest.approx([np.tanh(0.5)], rel=1e-5)
