"""Intervals over few windows or runs, against scipy and against their own claim to cover 95%."""

import numpy as np
import pytest
import torch
from scipy.stats import ttest_1samp, ttest_ind
from simulated import drifting_counts, one, series_of
from tiny import query, tiny_model

import bbp
from bbp.analyses.diff.difference import Side, difference
from bbp.analyses.questions.bootstrap import bootstrap
from bbp.analyses.questions.replicates import replicates
from bbp.core.estimates import Options


def ends(row):
    return pytest.approx([row.low, row.high])


@pytest.mark.parametrize("windows", [2, 3, 9])
def test_a_mean_gets_students_interval_and_a_correlation_none(windows):
    counts = drifting_counts(0, windows=windows)
    rows, shares = list(bootstrap(series_of(counts), Options())), counts / 256
    for row, values in (
        (one(rows, "response", block=3, checkpoint="step1"), shares[1, 2]),
        (one(rows, "change", block=3), shares[-1, 2] - shares[0, 2]),
        (one(rows, "endpoint_change"), (shares[-1] - shares[0]).mean(0)),
    ):
        assert list(ttest_1samp(values, 0).confidence_interval()) == ends(row)
    assert {row.low for row in rows if "rho" in row.name} == {None}


def test_ten_windows_and_five_runs_are_still_resampled():
    runs = [series_of(drifting_counts(seed, windows=10), run=str(seed)) for seed in range(5)]
    assert "10 windows resampled" in one(list(bootstrap(runs[0], Options())), "endpoint_rho").method
    assert "5 runs resampled" in one(list(replicates(runs, Options())), "endpoint_change").method


def test_two_profiles_on_few_different_windows_get_welchs_interval():
    a, b = (drifting_counts(seed, 1, windows=windows) for seed, windows in ((0, 3), (1, 7)))
    sides = (Side(name, name, 16, [series_of(counts)]) for name, counts in (("a", a), ("b", b)))
    rows = list(difference(*sides, Options(), is_paired=False))
    for row, pick in ((one(rows, "difference", block=1), [0]), (one(rows, "mean_difference"), slice(None))):
        welch = ttest_ind(b[0, pick].mean(0) / 256, a[0, pick].mean(0) / 256, equal_var=False)
        assert list(welch.confidence_interval()) == ends(row)


def test_intervals_over_three_windows_or_runs_cover_95_percent():
    generator, over_windows, over_runs = np.random.default_rng(0), [], []
    for _ in range(400):
        counts = generator.normal(100, 10, (3, 2, 2, 3))  # [run, checkpoint, block, window]
        runs = [series_of(x, run=str(number)) for number, x in enumerate(counts)]
        row = one(list(bootstrap(runs[0], Options())), "response", block=1, checkpoint="step0")
        over_windows.append(row.low < 100 / 256 < row.high)
        row = next(replicates(runs, Options()))
        over_runs.append(row.low < 0 < row.high)
    assert (np.mean(over_windows), np.mean(over_runs)) == pytest.approx((0.95, 0.95), abs=0.025)


def test_the_monitors_default_intervals_cover_95_percent():
    model, ids = tiny_model(max_position_embeddings=128), torch.randint(261, (120, 129))
    whole = bbp.profile(model, ids)
    low, high = ttest_1samp(whole.per_window("kl").reshape(-1, 40, 3), 0, axis=-1).confidence_interval()
    np.testing.assert_allclose(bbp.profile(model, ids[:3]).interval("kl"), [low[:, 0], high[:, 0]], atol=1e-4)
    assert np.mean((whole["kl"] > low.T) & (whole["kl"] < high.T)) > 0.9


def test_overlapping_windows_in_memory_give_no_interval(bbp):
    from bbp import Monitor

    stream = torch.randint(261, (600,), generator=torch.Generator().manual_seed(0))
    for stride, has_interval in ((8, False), (24, True)):
        record = Monitor(stream.unfold(0, 25, stride)[:12], trajectory=str(stride)).record(tiny_model(), 0)
        assert np.isfinite(record.interval("kl")).all() == has_interval
    bbp("stats", "bootstrap")
    assert query("SELECT trajectory, count(low) FROM results WHERE name = 'response' GROUP BY 1") == [
        ("24", 3),
        ("8", 0),
    ]
