"""The analyses of per-token values, against statsmodels on the rows and against planted effects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from simulated import bypass_pair, directions_pair, matched_pair, one, series_of

from bbp.analyses.evidence import Evidence
from bbp.analyses.questions import ANALYSES
from bbp.analyses.questions.directions import directions
from bbp.analyses.questions.matched import matched
from bbp.analyses.questions.prediction import prediction
from bbp.analyses.questions.propagation import propagation
from bbp.analyses.questions.strata import strata
from bbp.core.estimates import Options
from bbp.core.interventions import BYPASS

QUICK = Options(draws=500)
SMALL = (2, 12, 4)  # checkpoints, windows and positions, where the comparison is exact


def frame(pairs):
    parts = []
    for pair in pairs:
        for condition, values in pair.values.items():
            final, window, position = np.indices(values["js"].shape).reshape(3, -1)
            columns = {name: x.ravel().astype(float) for name, x in values.items()}
            labels = {
                "run": pair.run,
                "kind": condition.intervention,
                "scale": condition.setting,
                "block": condition.block,
            }
            parts.append(pd.DataFrame({**columns, **labels, "final": final, "window": window, "position": position}))
    table = pd.concat(parts, ignore_index=True)
    table["depth"] = table.block / (pairs[0].n_blocks - 1)
    if "r_exec" in table:
        table = table[table.excluded == 0]
        table = table.assign(size=np.log(table.r_exec), growth=np.log(table.r_final / table.r_exec), y=np.log(table.js))
    return table


def adjusted_by_statsmodels(table):
    table = table.assign(z=(table["size"] - table["size"].mean()) / table["size"].std())
    fit = smf.ols("js ~ final * (z + I(z**2)) + depth + I(depth**2) + C(scale)", table).fit()
    return fit.predict(table.assign(final=1)).mean() - fit.predict(table.assign(final=0)).mean()


def heldout_r2(table, terms):
    is_test = (table.window % 6).isin([2, 5])
    test = table[is_test]
    error = test.y - smf.ols(f"y ~ depth + I(depth**2) + C(run){terms}", table[~is_test]).fit().predict(test)
    return 1 - (error**2).sum() / ((test.y - test.y.mean()) ** 2).sum()


def test_matched_contrasts_agree_with_statsmodels():
    pairs = [matched_pair(run, effect=0.01, larger=0.3, shape=SMALL) for run in range(3)]
    rows, table = list(matched(pairs, {}, QUICK)), frame(pairs)
    expected = np.mean([adjusted_by_statsmodels(own) for _, own in table.groupby("run")])
    assert one(rows, "adjusted_change").estimate == pytest.approx(expected, rel=1e-8)
    means = table[table.scale == 0.5].groupby(["final", "run"]).js.mean()
    assert one(rows, "scale_change", scale=0.5).estimate == pytest.approx((means[1] - means[0]).mean())


def test_window_bootstrap_from_sums_equals_refitting_on_rows(monkeypatch):
    from bbp.stats import resampling

    drawn = np.array([[3, 0, 1, 0, 2, 1, 0, 0, 1, 1, 2, 1.0]])
    monkeypatch.setattr(resampling, "multiplicities", lambda _, draws, __: drawn.repeat(draws, 0))
    pair = matched_pair(0, effect=0.01, larger=0.3, shape=SMALL)
    table = frame([pair])
    refitted = adjusted_by_statsmodels(table.loc[table.index.repeat(drawn[0, table.window].astype(int))])
    assert one(list(matched([pair], {}, QUICK)), "adjusted_change").low == pytest.approx(refitted, rel=1e-8)


@pytest.mark.parametrize("runs", [1, 6])
@pytest.mark.parametrize("effect", [0, -0.01, 0.02])
def test_adjusted_contrast_recovers_the_planted_effect_whatever_the_magnitudes(runs, effect):
    rows = list(matched([matched_pair(run, effect=effect, larger=0.4) for run in range(runs)], {}, QUICK))
    adjusted = one(rows, "adjusted_change")
    assert [adjusted.low, adjusted.estimate, adjusted.high] == pytest.approx([effect] * 3, abs=1e-3)
    assert one(rows, "unadjusted_change").low > effect + 0.01
    assert ("windows" if runs == 1 else "6 runs") in adjusted.method


@pytest.mark.filterwarnings("error")
def test_constant_column_makes_a_regression_undefined():
    pair = matched_pair(0)
    pair = replace(pair, values={key: {**x, "r_exec": np.full_like(x["js"], 0.3)} for key, x in pair.values.items()})
    for row in (
        one(list(matched([pair], {}, QUICK)), "adjusted_change"),
        one(list(prediction([pair], QUICK)), "heldout_r2", part="magnitude"),
    ):
        assert row.estimate is None
        assert "constant" in row.note


@pytest.mark.parametrize("runs", [1, 3])
def test_heldout_r2_agrees_with_statsmodels(runs):
    pairs = [matched_pair(run, effect=0.02, shape=SMALL) for run in range(runs)]
    rows = list(prediction(pairs, QUICK))
    terms = ["", "+ size", "+ growth", "+ size + growth", "+ final * (size + growth)"]
    assert [x.estimate for x in rows[:5]] == pytest.approx([heldout_r2(frame(pairs), x) for x in terms], rel=1e-6)
    assert one(rows, "adequate").estimate == 1
    assert one(list(prediction(pairs, Options(draws=100, adequate_r2=0.999))), "adequate").estimate == 0


def test_propagation_puts_each_boundary_in_its_third():
    pair = matched_pair(0, blocks=6)
    ones = lambda x: {name: (array / x["r_exec"] if name.startswith("r_") else 0 * array) for name, array in x.items()}  # noqa: E731
    pair = replace(pair, values={key: ones(x) for key, x in pair.values.items()})
    changes = [row.estimate for row in propagation([pair], QUICK) if row.name == "size_change"]
    # The change after j later blocks is j. With 4, 3, 2 and 1 of them, the thirds hold
    # (1 | 2 | 3, 4), (1 | 2 | 3), ( | 1 | 2) and ( | | 1).
    assert changes[:4] == pytest.approx([0, 1, 5 / 3, 9.5 / 4])
    last_only = replace(pair, values={key: x for key, x in pair.values.items() if key.block == 4})
    assert one(list(propagation([last_only], QUICK)), "size_change", part="first_third").estimate is None


def test_specificity_and_gains_agree_with_statsmodels():
    pairs = [directions_pair(run, damping=-0.2, shape=SMALL) for run in range(2)]
    rows, table = list(directions(pairs, QUICK)), frame(pairs)
    table["natural"] = 1.0 * (table.kind == "natural")
    cell = table[(table.final == 1) & (table.block == 3) & (table.kind != "permuted")]
    fits = [smf.ols("growth ~ natural + size + readout_cosine", own).fit() for _, own in cell.groupby("run")]
    found = one(rows, "specificity", checkpoint="step2", part="random", block=3)
    assert found.estimate == pytest.approx(np.mean([fit.params["natural"] for fit in fits]), rel=1e-6)

    place = ["run", "final", "block", "window", "position"]
    table = table.join(table[table.kind == "random"].groupby(place).growth.mean().rename("generic"), on=place)
    r2 = lambda terms: heldout_r2(table, "+ size + final" + terms)  # noqa: E731
    expected = [r2(x) - r2("") for x in ("+ generic", "+ readout_cosine", "+ C(kind)")]
    expected.append(r2("+ generic + readout_cosine + C(kind)") - r2("+ generic + readout_cosine"))
    assert [row.estimate for row in rows if row.name.endswith("_gain")] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("runs", [1, 6])
@pytest.mark.parametrize(
    ("planted", "unmet"),
    [
        ({"damping": -0.2}, set()),
        ({"damping": -0.03}, {"meets_size"}),
        ({"damping": -0.2, "before_norm": 0.1}, {"meets_localization"}),
        ({"damping": -0.2, "identity": 0}, {"meets_identity"}),
        ({"damping": 0.1}, {"meets_size", "meets_runs", "meets_blocks", "meets_localization"}),
    ],
)
def test_specificity_is_recovered_and_the_verdict_follows_its_conditions(runs, planted, unmet):
    rows = list(directions([directions_pair(run, **planted) for run in range(runs)], QUICK))
    for family in ("random", "permuted"):
        pooled = {
            name: one(rows, name, part=family, checkpoint=None, block=None).estimate
            for name in ("specificity", "norm_effect")
        }
        effects = [planted["damping"], planted["damping"] - planted.get("before_norm", planted["damping"])]
        assert list(pooled.values()) == pytest.approx(effects, abs=0.01)
    assert {row.name for row in rows if row.name.startswith("meets_") and not row.estimate} == unmet
    assert one(rows, "targeted_compensation", checkpoint=None).estimate == (not unmet)


def test_strata_agree_with_pandas_and_statsmodels():
    pairs = [bypass_pair(run) for run in range(3)]
    rows, table = list(strata(pairs, QUICK)), frame(pairs)
    cutpoints = table[(table.final == 0) & (table.block == 1)].intact_margin.quantile([0.2, 0.4, 0.6, 0.8]).tolist()
    assert [row.estimate for row in rows if row.name == "margin_cutpoint"] == pytest.approx(cutpoints)
    means = table[table.intact_margin.between(*cutpoints[1:3], "right")].groupby(["final", "run"]).kl.mean()
    assert one(rows, "stratum_change", metric="kl", stratum=3).estimate == pytest.approx((means[1] - means[0]).mean())
    table["m"] = np.log(table.intact_margin + 1e-3)
    for found, own in [
        (one(rows, "checkpoint_log_odds"), table),
        (one(rows, "leave_one_out_log_odds", part="1"), table[table.run != "1"]),
    ]:
        fit = smf.logit("disagreement ~ final + m + I(m**2) + depth + I(depth**2) + C(run)", own).fit(disp=0)
        assert found.estimate == pytest.approx(fit.params["final"], rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"disagreement": 1.0 * (x["intact_margin"] < 1)},
        lambda x: {"disagreement": x["disagreement"] * np.arange(2)[:, None, None]},
        lambda x: {"intact_margin": 0 * x["intact_margin"] + 2},
    ],
    ids=["separated by margin", "none at one checkpoint", "constant margin"],
)
@pytest.mark.filterwarnings("error")
def test_logistic_regression_is_undefined_without_a_finite_answer(change):
    pair = bypass_pair(0)
    rows = list(strata([replace(pair, values={key: {**x, **change(x)} for key, x in pair.values.items()})], QUICK))
    assert one(rows, "checkpoint_log_odds").estimate is None
    assert "separated" in one(rows, "checkpoint_log_odds").note


def test_an_excluded_block_is_left_out_of_the_natural_response_too():
    pair = matched_pair(0)
    excluded = {key: {**x, "excluded": np.full_like(x["js"], key.block == 2)} for key, x in pair.values.items()}
    natural = np.array([[0.4, 0, 0.5, 0.6], [0.5, 0, 0.8, 0.8]])[..., None].repeat(12, -1)
    rows = list(matched([replace(pair, values=excluded)], {"js": [series_of(natural, 1)]}, QUICK))
    assert [row.estimate for row in rows if row.name == "natural_level"] == pytest.approx([0.5, 0.7])
    assert one(rows, "natural_change").estimate == pytest.approx(0.2)


@pytest.mark.parametrize(("runs", "damping", "verdict"), [(4, -0.2, "too_few_runs"), (5, -0.2, "yes"), (5, 0.1, "no")])
def test_the_verdict_needs_five_runs(runs, damping, verdict):
    rows = list(directions([directions_pair(run, damping=damping) for run in range(runs)], QUICK))
    assert ANALYSES["directions"].judge(Evidence("", None, [], "js", BYPASS, lambda _: rows)) == verdict
