"""The analyses of profiles, against SciPy, statsmodels, worked examples and their own invariants."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from scipy.stats import ttest_1samp
from simulated import drifting_counts, one, series_of

from bbp.analyses.questions.bootstrap import bootstrap
from bbp.analyses.questions.concentration import concentration
from bbp.analyses.questions.idle import idle, idle_blocks
from bbp.analyses.questions.persistence import persistence
from bbp.analyses.questions.regions import regions
from bbp.analyses.questions.replicates import replicates
from bbp.analyses.questions.retention import retention
from bbp.analyses.questions.summary import summary
from bbp.analyses.questions.transfer import transfer
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import CheckpointStep, Unsupported
from bbp.stats.ranks import spearman
from bbp.stats.resampling import interval

QUICK = Options(draws=200, splits=200)
EXACT = "endpoint_change adjacent_rho endpoint_rho affine_r2 concentration shallow_share high_retention low_retention"


def rows_of(series, options=QUICK):
    return [
        row
        for analysis in (bootstrap, persistence, concentration, regions, retention)
        for row in analysis(series, options)
    ]


def values(series):
    return {row.name: row.estimate for row in rows_of(series)}


def test_persistence_agrees_with_scipy_and_statsmodels():
    counts = drifting_counts(0, windows=2)
    counts[1, 3] = counts[1, 4]  # a tie
    profiles, rows = counts.mean(-1) / 256, list(persistence(series_of(counts), QUICK))
    rho = scipy.stats.spearmanr(profiles.T).statistic
    assert [row.estimate for row in rows if row.name == "rho"] == pytest.approx(rho.ravel())
    assert one(rows, "lag_rho", lag=2).estimate == pytest.approx((rho[0, 2] + rho[1, 3]) / 2)
    fit = sm.OLS(profiles[-1], sm.add_constant(profiles[0])).fit()
    assert [row.estimate for row in rows if row.name.startswith("affine")] == pytest.approx(
        [fit.rsquared, *fit.params, *fit.resid]
    )
    halves = scipy.stats.spearmanr(counts[2, :, 0], counts[2, :, 1]).statistic  # two windows split one way
    assert one(rows, "checkpoint_split_half_rho", checkpoint="step2").estimate == pytest.approx(halves)


def test_bootstrap_intervals_agree_with_scipys_paired_bootstrap():
    counts = drifting_counts(1) + 5 * np.arange(18)  # windows differ alike everywhere, which pairing cancels
    rows = list(bootstrap(series_of(counts), Options(draws=20_000)))
    for row, sample in [
        (one(rows, "endpoint_change"), (counts[-1] - counts[0]).mean(0)),
        (one(rows, "change", block=3), counts[-1, 2] - counts[0, 2]),
        (one(rows, "response", block=3, checkpoint="step1"), counts[1, 2]),
    ]:
        low, high = scipy.stats.bootstrap([sample / 256], np.mean, method="percentile", rng=0).confidence_interval
        assert [row.low, row.high] == pytest.approx([low, high], abs=0.03 * (high - low))


def test_same_seed_gives_the_same_numbers_and_domains_draw_independently():
    counts = drifting_counts(2)
    first = rows_of(series_of(counts))
    assert rows_of(series_of(counts)) == first
    assert rows_of(series_of(counts, domain="other"))[0].low != first[0].low
    assert rows_of(series_of(counts), Options(draws=200, splits=200, seed=1))[0].low != first[0].low


@pytest.mark.parametrize("seed", range(8))
def test_invariants(seed):
    generator = np.random.default_rng(seed)
    counts = drifting_counts(seed, blocks=generator.integers(3, 40), windows=generator.integers(2, 20))
    original = values(series_of(counts))
    moved = values(series_of(counts * generator.integers(1, 9, (4, 1, 1)) + generator.integers(0, 99, (4, 1, 1))))
    for name in ("adjacent_rho", "endpoint_rho", "rho_gap", "split_half_rho", "high_retention", "low_overlap_across"):
        assert moved[name] == original[name], name
    shuffled = values(series_of(generator.permutation(counts, axis=2)))
    assert [shuffled[name] for name in EXACT.split()] == [original[name] for name in EXACT.split()]
    for suffix in ("", "_without_first"):
        assert sum(original[f"{x}_share{suffix}"] for x in ("shallow", "middle", "deep")) == pytest.approx(1)


def test_on_pure_noise_only_the_same_sample_concentration_beats_chance():
    results = [values(series_of(np.random.default_rng(seed).binomial(256, 0.3, (2, 30, 18)))) for seed in range(20)]
    assert np.mean([x["concentration"] for x in results]) > 0.4
    assert np.mean([x["heldout_concentration"] for x in results]) == pytest.approx(6 / 30, abs=0.025)


def test_equal_changes_in_counts_tie_exactly_and_go_to_the_lower_block():
    first = np.array([1393, 1475, 1001, 1354, 7])
    assert len(set((first + 9) / 4608 - first / 4608)) > 1, "shares alone would not tie"
    rows = list(concentration(series_of(np.stack([first, first + 9])[..., None].repeat(2, -1), 4608), QUICK))
    assert one(rows, "top_block_share").block == 1
    assert [row.estimate for row in rows if row.name == "picked"] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(("blocks", "k"), [(1, 1), (14, 3), (15, 3), (22, 5), (30, 6), (35, 7), (38, 8)])
def test_k_is_a_fifth_rounded_up(blocks, k):
    assert Options().k(blocks) == k


@pytest.mark.parametrize(
    ("counts", "name", "reason"),
    [
        (drifting_counts(0, checkpoints=1), "endpoint_rho", "only one checkpoint"),
        (drifting_counts(0, checkpoints=1), "high_retention", "only one checkpoint"),
        (drifting_counts(0, checkpoints=1).repeat(3, 0), "concentration", "no block changed"),
        (drifting_counts(0, checkpoints=1).repeat(3, 0), "deep_share", "no block changed"),
        (drifting_counts(0, blocks=1).repeat(7, 1), "affine_r2", "constant"),
        (drifting_counts(0, blocks=1).repeat(7, 1), "low_retention", "constant"),
        (drifting_counts(0, blocks=1), "adjacent_rho", "constant"),
        (drifting_counts(0, checkpoints=2, windows=7), "rho_gap", "two checkpoints"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_undefined_statistics_have_a_reason_and_nothing_is_nan(counts, name, reason):
    rows = rows_of(series_of(counts))
    assert all(row.estimate is None and reason in row.note for row in rows if row.name == name)
    assert all(row.note for row in rows if row.estimate is None)
    assert np.isfinite([x for row in rows for x in (row.estimate, row.low, row.high) if x is not None]).all()


def changed_by(delta, **labels):
    return series_of(np.array([[50] * len(delta), np.add(50, delta)])[..., None].repeat(2, -1), **labels)


def test_transfer_on_a_worked_example():
    deltas = {"a": [6, 1, 1, 1, 1], "b": [2, -5, 1, 1, 1], "c": [10, 0, 12, 9, 9]}
    rows = list(transfer([changed_by(x, domain=name) for name, x in deltas.items()], QUICK))
    assert one(rows, "transfer_share", domain="b", versus="a").estimate == pytest.approx(0.2)
    assert one(rows, "transfer_share", domain="a", versus="b").estimate == pytest.approx(0.1)
    assert one(rows, "change_rho", domain="b", versus="c").estimate == pytest.approx(
        scipy.stats.spearmanr(deltas["b"], deltas["c"])[0]
    )
    # By mean share, b and c pick the second block (0.25 against 0.225); by mean size, the third.
    assert one(rows, "leave_one_out_share", domain="a").estimate == pytest.approx(0.1)
    assert one(rows, "leave_one_out_share", domain="c").estimate == pytest.approx(0.25)


def test_replicates_compare_runs_only_on_steps_that_all_have():
    counts = [drifting_counts(seed) for seed in range(3)]
    runs = [series_of(counts[0], run="a"), series_of(counts[1][:3], run="b"), series_of(counts[2][:1], run="c")]
    rows = list(replicates(runs, QUICK))
    changes = [(x[2] - x[0]).mean() / 256 for x in counts[:2]]
    result = one(rows, "endpoint_change")
    assert [result.low, result.high] == pytest.approx(list(ttest_1samp(changes, 0).confidence_interval()))
    assert "over 2 runs" in result.method
    assert one(rows, "leave_one_out_change", part="a").estimate == pytest.approx(changes[1])
    assert [row.note.split()[:3] for row in rows if row.name == "left_out"] == [
        ["step3", "of", "run"],
        ["run", "c", "has"],
    ]
    assert "18 windows resampled (10,000 draws, seed 20260923)" in next(replicates(runs[:1], Options())).method


def test_summary_counts_a_trajectory_once_however_many_domains_it_has():
    given = {"wide": {"x": [0.1], "y": [0.2], "z": [0.3]}, "narrow": {"x": [0.8, 1.0]}, "third": {"x": [0.7]}}
    results = {
        name: [Estimate("endpoint_rho", x, domain=d) for d, runs in own.items() for x in runs]
        for name, own in given.items()
    }
    found = [(row.estimate, row.low, row.high) for row in summary(results, QUICK) if row.name == "endpoint_rho"]
    np.testing.assert_allclose(found, [(0.3, 0.1, 0.9), (0.7, 0.2, 0.9)])


def test_runs_whose_steps_only_record_an_order_are_not_matched_by_it():
    def named(run, *names):
        series = series_of(drifting_counts(0, checkpoints=len(names)), run=run)
        return replace(series, checkpoints=tuple(CheckpointStep(name, 0, step) for step, name in enumerate(names)))

    with pytest.raises(Unsupported, match="different checkpoints"):
        list(replicates([named("a", "base", "mid", "final"), named("b", "base", "final")], QUICK))
    assert next(replicates([named(run, "base", "final") for run in "ab"], QUICK)).note == "final against base"


def test_tied_blocks_share_a_rank_and_a_missing_value_spoils_only_its_profile():
    profiles = np.array([[1, 5, 5, 9], [1, np.nan, 2, 3], [4, 3, 2, 1]])
    # Centred, the ranks 1, 2.5, 2.5, 4 and 1, 2, 3, 4 have the product 4.5, and squared lengths of 4.5 and 5.
    np.testing.assert_allclose(spearman(profiles, np.arange(4.0)), [4.5 / (4.5 * 5) ** 0.5, np.nan, -1])


def test_an_interval_of_counted_draws_is_numpys_of_the_draws_written_out():
    generator = np.random.default_rng(0)
    draws, counts = generator.normal(size=60), generator.integers(1, 4, 60)
    draws[0] = np.nan
    found = interval(draws, {}, counts=counts)
    assert [found["low"], found["high"]] == pytest.approx(np.nanpercentile(draws.repeat(counts), (2.5, 97.5)))


def test_one_flat_checkpoint_is_named_and_spoils_only_what_needs_it():
    counts = drifting_counts(0)
    counts[1] = 7
    rows = list(persistence(series_of(counts), QUICK))
    assert one(rows, "adjacent_rho").note == "the profile is constant at step1"
    assert one(rows, "endpoint_rho").estimate is not None


def test_a_very_long_run_keeps_a_grid_of_pairs_and_every_lag(monkeypatch):
    monkeypatch.setattr("bbp.analyses.questions.persistence.MOST_PAIRED", 4)
    counts = drifting_counts(0, checkpoints=10, windows=2)
    rho, rows = scipy.stats.spearmanr(counts.sum(-1).T).statistic, list(persistence(series_of(counts), QUICK))
    assert [row.estimate for row in rows if row.name == "rho"] == pytest.approx(rho[::3, ::3].ravel())
    assert one(rows, "rho", checkpoint="step3", versus="step9").note == "pairs of 4 evenly spaced checkpoints of the 10"
    assert [x.estimate for x in rows if x.name == "lag_rho"] == pytest.approx(
        [rho.diagonal(n).mean() for n in range(1, 10)]
    )


@pytest.mark.parametrize(
    ("r_nat", "expected"),
    [
        ([0.127, 0.0003, 0.13, 0.2], [1]),
        ([1.0, 0.3, 0.2, 0.15, 0.1, 0.1, 0.12, 0.9], []),
        ([0.0003, 0.0002, 0.0004, 0.0003], []),
        ([0, 0, 0], []),
        ([0, 0, 0, 0, 0.2, 0.3], [0, 1, 2, 3]),
        ([0.0], []),
    ],
    ids=["one dead", "healthy and uneven", "all small", "zero initialization", "most dead", "one block"],
)
@pytest.mark.filterwarnings("error")
def test_a_block_is_idle_only_against_busy_ones(r_nat, expected):
    assert np.flatnonzero(idle_blocks(np.array(r_nat))).tolist() == expected


def test_a_block_is_idle_since_the_start_of_its_last_idle_stretch():
    sizes = np.full((6, 5, 1), 30.0)
    sizes[[1, 3, 4, 5], 2] = sizes[0, 4] = 0.01
    rows = list(idle(series_of(sizes), QUICK))
    assert [(x.block, x.estimate, x.checkpoint) for x in rows if x.name == "idle_since"] == [(3, 3, "step3")]
    assert {x.block: x.estimate for x in rows if x.name == "idle_checkpoints"} == {3: 4, 5: 1}
