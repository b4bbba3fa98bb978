"""Comparing trajectories that have several runs each, and choosing several trajectories or some domains."""

import html
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from drawings import faults
from shapes import load_course, write_counts
from simulated import drifting_counts, series_of
from statsmodels.stats.multitest import multipletests
from tiny import SMALL, query, save, tiny_model, write_text

from bbp.analyse import analyse, diff, figure
from bbp.analyses.diff.difference import Difference, Side, difference
from bbp.analyses.tables.results import format_estimate
from bbp.core.estimates import Estimate, Options

GENERATOR = np.random.default_rng(0)
# Each is [run, checkpoint, block]. B differs at block 3 in the end, and scatters more.
A = GENERATOR.normal(0.3, 0.01, (3, 2, 6)).round(6)
B = (GENERATOR.normal(0.3, 0.02, (4, 2, 6)) + 0.2 * np.outer([0, 1], np.arange(1, 7) == 3)).round(6)
LOSSES = {"a": np.array([2.0, 2.02, 2.03]), "b": np.array([2.5, 2.4, 2.45, 2.52])}


@pytest.fixture
def recipes(bbp):
    for name, values in (("a", A), ("b", B)):
        runs = "1234"[: len(values)]
        load_course(bbp, name, runs=runs, disagreement=values, intact_nll=LOSSES[name][:, None, None])


def columns(rows, name, *keys):
    return np.array([[row[key] for key in keys] for row in rows if row["name"] == name]).T


def as_scipy_has_it(test):
    return np.array(test.confidence_interval()).reshape(2, -1)


def test_recipes_get_welchs_interval_and_holms_stars(bbp, recipes):
    rows = diff("a", "b")
    assert rows == json.loads(bbp("diff", "a", "b@100", "--json").stdout)
    test = scipy.stats.ttest_ind(B[:, -1], A[:, -1], equal_var=False)
    np.testing.assert_allclose(columns(rows, "difference", "low", "high"), as_scipy_has_it(test))
    np.testing.assert_allclose(
        columns(rows, "corrected_p_value", "estimate")[0], multipletests(test.pvalue, method="holm")[1]
    )
    for name, (one, other) in {
        "mean_difference": (A[:, -1].mean(1), B[:, -1].mean(1)),
        "loss_difference": LOSSES.values(),
    }.items():
        expected = as_scipy_has_it(scipy.stats.ttest_ind(other, one, equal_var=False))
        np.testing.assert_allclose(columns(rows, name, "low", "high"), expected)
    printed = bbp("diff", "a", "b").stdout
    assert printed.splitlines()[1].startswith(
        "A and B differ by more than seeds do: in the intact loss and at block 3."
    )
    assert re.findall(r"(?m)^ +(\d) .*\*$", printed) == ["3"]
    assert "*" not in bbp("diff", "a@step0", "b@step0").stdout


def test_the_same_runs_at_two_steps_are_paired(recipes):
    expected = as_scipy_has_it(scipy.stats.ttest_rel(B[:, 1], B[:, 0]))
    np.testing.assert_allclose(columns(diff("b@step0", "b"), "difference", "low", "high"), expected)


@pytest.mark.parametrize("runs", [(3, 3), (6, 4)])
def test_one_comparison_in_twenty_of_a_recipe_with_itself_has_a_star(runs):
    generator = np.random.default_rng(0)

    def side(name, count):  # seeds differ far more than windows do
        counts = generator.normal(80, 8, (count, 1, 10, 1)) + generator.normal(0, 1, (count, 1, 10, 2))
        return Side(name, name, 12, [series_of(x, run=str(run)) for run, x in enumerate(counts)])

    def has_star():
        a, b = side("a", runs[0]), side("b", runs[1])
        return bool(Difference(a, b, 0, difference(a, b, Options(), is_paired=True), ()).starred)

    assert 0.015 < np.mean([has_star() for _ in range(600)]) < 0.075  # Welch's test is a little strict with three


def test_two_checkpoints_of_one_run_are_starred_after_holms_correction():
    counts = drifting_counts(1, checkpoints=2, windows=6)
    a, b = (Side(name, "t", 16, [series_of(x[None])]) for name, x in zip("ab", counts, strict=True))
    found = [x.estimate for x in difference(a, b, Options(), is_paired=True) if x.name == "corrected_p_value"]
    np.testing.assert_allclose(found, multipletests(scipy.stats.ttest_rel(*counts, axis=1).pvalue, method="holm")[1])


@pytest.mark.parametrize(("sides", "single"), [(("a/1", "a/2"), "A and one in B"), (("a", "b/1"), "B")])
@pytest.mark.parametrize("layout", ["text", "markdown"])
def test_one_run_on_a_side_supports_no_claim_and_gets_no_star(bbp, recipes, sides, single, layout):
    printed = bbp("diff", *sides, "--format", layout).stdout
    assert f"\nNothing follows about the recipes, because there is only one run in {single}." in printed
    assert "*" not in printed


def test_the_figure_shows_each_run_the_means_and_the_loss(recipes):
    drawn = figure("diff", "a", "b")
    profiles, change = drawn.axes
    faint = [line.get_ydata() for line in profiles.lines if line.get_alpha()]
    np.testing.assert_allclose(faint, [*A[:, -1], *B[:, -1]])
    means = [line.get_ydata() for line in profiles.lines if line.get_label()[0] in "AB"]
    np.testing.assert_allclose(means, [A[:, -1].mean(0), B[:, -1].mean(0)])
    assert f"intact loss: {LOSSES['b'].mean() - LOSSES['a'].mean():.3f} nats" in change.get_title("left")
    assert faults(SimpleNamespace(figure=drawn)) == []


def test_the_report_compares_recipes(bbp, recipes):
    bbp("import", "--example")
    page = html.unescape(Path(bbp("report").stdout.strip()).read_text())
    assert re.findall(r"<section id=(\w+)", page)[:3] == ["timeline", "recipes", "health"]
    assert page.count("<b>A and B differ by more than seeds do: in the intact loss and at block 3.</b>") == 1


def test_runs_may_name_their_checkpoints_differently_and_every_suggested_name_works(bbp):
    write_text()
    for number, model in enumerate(["m1", "m2", "m3", "n1", "n2"]):
        save(tiny_model(seed=number), model)
        bbp("eval", model, "--text", "text.txt", *SMALL, "--trajectory", "ab"[model[0] == "n"], "--run", model[1])
    bbp("eval", "m1", "--text", "text.txt", *SMALL, "--trajectory", "a", "--run", 4)
    printed = bbp("diff", "a", "b").stdout
    assert "A is a (3 runs), and B is b (2 runs)" in printed and "Run 4 of a is left out" in printed
    suggested = re.findall(r"[ab]/\d@\w+", bbp("diff", "2", "b/1", fails=True).stderr)
    suggested += (
        re.search(r"\((.*?)\)", bbp("diff", "nothing", "b", fails=True).stderr)[1].replace(" and", ",").split(", ")
    )
    assert len(suggested) == 10
    assert all(diff(name, "a/1" if name[0] == "b" else "b/1") for name in suggested)
    [mean] = figure("profiles", trajectory="a", typical=True).axes[0].lines[:1]
    sql = "SELECT avg(disagreement) FROM profiles WHERE trajectory = 'a' AND run < '4' GROUP BY block"
    np.testing.assert_allclose(mean.get_ydata(), np.ravel(query(sql)))


def test_runs_that_end_at_different_steps_are_pointed_out(bbp, recipes):
    load_course(bbp, "b", runs="5", disagreement=A[:1, :1], intact_nll=3)
    printed = " ".join(bbp("diff", "a", "b").stdout.split())
    assert "run 4 at step100 and run 5 at step0. Name a step with b@STEP." in printed
    assert "But the runs are at different steps (0 and 100)" in printed
    assert "Run 5 of b is left out, because it lacks that step." in bbp("diff", "a", "b@100").stdout


def test_chosen_trajectories_share_their_axes(bbp):
    for name, scale in (("low", 0.2), ("other", 0.5), ("high", 1)):
        bbp(
            "import",
            write_counts(trajectory=name, domains=[name], share=lambda at, block, x=scale: x * (0.1 + block / 2)),
        )
    assert len({axes.get_ylim() for axes in figure("profiles").axes}) == 3
    chosen = figure("profiles", trajectory=["low", "high"]).axes
    assert [x.get_title("left") for x in chosen] == ["low, low", "high, high"]
    assert chosen[0].get_ylim() == chosen[1].get_ylim()
    assert len({x.collections[0].get_clim() for x in figure("field", trajectory=["low", "high"]).axes}) == 1
    for command in ("stats", "table"):
        printed = bbp(command, "--trajectory", "low", "--trajectory", "high").stdout
        assert "low" in printed and "high," in printed.replace(":", ",") and "other" not in printed


def test_a_chosen_domain_gives_the_same_numbers_and_leaves_the_stored_results_whole(bbp):
    bbp("import", write_counts(domains=["web", "code"], windows=12))
    bbp("import", write_counts(trajectory="without", domains=["math"]))
    every = analyse()
    stored = query("SELECT * FROM results")
    assert analyse("bootstrap", domain="code") == [
        x for x in every if (x["analysis"], x["domain"]) == ("bootstrap", "code")
    ]
    printed = bbp("stats", "--domain", "code").stdout
    assert "1 run, 1 text" in printed and "web" not in printed and "without" not in printed
    assert "1 run, 1 text" in Path(bbp("report", "--domain", "code").stdout.strip()).read_text()
    assert query("SELECT * FROM results") == stored
    assert "Choose from: web, code, math" in bbp("stats", "--domain", "cod", fails=True).stderr


@pytest.mark.parametrize(
    ("numbers", "cell"),
    [
        ((0.24903, 0.22221, 0.27034), "0.249 [0.222, 0.270]"),
        ((1234.56, 1100.1, 1400.2), "1,235 [1,100, 1,400]"),
        ((0.5, 0.5, 0.5), "0.5000 [0.5000, 0.5000]"),
        ((-1e-5, -0.3, 0.31), "0.00 [-0.30, 0.31]"),
    ],
)
def test_an_estimate_has_the_digits_that_its_interval_supports(numbers, cell):
    assert format_estimate(Estimate("x", *numbers)) == cell
