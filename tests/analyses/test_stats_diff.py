"""bbp diff."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from drawings import faults
from shapes import load, write_counts
from simulated import drifting_counts
from tiny import SMALL, query, save_run, write_text

from bbp.analyse import diff, figure

COUNTS = drifting_counts(0, blocks=6, windows=18) // 2 + 6 * np.arange(
    18
)  # windows differ alike, which pairing cancels


def named(rows, name):
    return [row for row in rows if row["name"] == name]


def half_width(row):
    return (row["high"] - row["low"]) / 2


def test_differences_are_paired_as_in_scipys_bootstrap(bbp):
    load(bbp, COUNTS)
    rows = json.loads(bbp("diff", "step1", "model", "--json", "--draws", 20_000).stdout)
    assert rows == diff("model@1", "model/0@step3", draws=20_000)
    assert [x["estimate"] for x in named(rows, "difference")] == pytest.approx((COUNTS[3] - COUNTS[1]).mean(-1) / 256)
    assert named(rows, "rho")[0]["estimate"] == pytest.approx(scipy.stats.spearmanr(*COUNTS[1::2].sum(-1)).statistic)
    sample, row = (COUNTS[3, 2] - COUNTS[1, 2]) / 256, named(rows, "difference")[2]
    low, high = scipy.stats.bootstrap([sample], np.mean, method="percentile", rng=0).confidence_interval
    assert [row["low"], row["high"]] == pytest.approx([low, high], abs=0.04 * (high - low))
    assert Path("figures/diff.png").read_bytes().startswith(b"\x89PNG")


def test_windows_that_are_not_known_to_be_the_same_are_not_paired(bbp):
    load(bbp, COUNTS)
    load(bbp, COUNTS, name="copy")
    [row] = named(diff("model", "copy"), "mean_difference")
    assert (row["estimate"], row["shared_windows"]) == (0, 0)
    expected = 1.96 * np.sqrt(2 / 18) * (COUNTS[-1].mean(0) / 256).std()
    assert half_width(row) == pytest.approx(expected, rel=0.1)
    assert "not known to share their windows" in bbp("diff", "model", "copy").stdout


def test_models_of_different_depth_are_compared_by_relative_depth(bbp):
    for name, blocks in (("shallow", 5), ("deep", 9)):
        depths = np.arange(1, blocks - 1) / (blocks - 1)
        load(bbp, (128 * depths + 8 * (name == "deep")).astype(int)[None, :, None].repeat(2, -1), name=name)
    rows = named(diff("deep", "shallow"), "difference")
    assert [(row["block"], row["estimate"]) for row in rows] == [
        (block, pytest.approx(-8 / 256)) for block in (1, 2, 3)
    ]
    overlay = figure("diff", "deep", "shallow")
    assert [list(line.get_xdata()[:2]) for line in overlay.axes[0].lines[:2]] == [[0.125, 0.25], [0.25, 0.5]]
    assert faults(SimpleNamespace(figure=overlay)) == []
    assert "The block numbers are B's" in bbp("diff", "deep", "shallow").stdout


def test_two_trajectories_are_paired_on_the_windows_that_they_share(bbp):
    run, text = save_run("run", (1,)), ["--text", write_text(), *SMALL]
    bbp("eval", run, *text, "--trajectory", "all")
    bbp("eval", run, *text, "--trajectory", "some", "--text-seeds", 23)
    assert query("SELECT windows FROM contexts") == [(6,), (2,)]
    rows = named(diff("all", "some", metric="kl"), "difference")
    assert {row["shared_windows"] for row in rows} == {2}
    np.testing.assert_allclose([[row[x] for x in ("estimate", "low", "high")] for row in rows], 0, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["model", "2"], "Both model and 2 take in model/2@step3000"),
        (["1", "3"], "No run or checkpoint '3'"),
        (["1", "model/1@3000"], "Both"),
        (["1", "2", "--metric", "js"], "no whole profile"),
        (["1", "2", "--domain", "code"], "Choose from: web"),
        (["1", "2", "--intervention", "mlp", "--intervention", "bypass"], "--intervention"),
        (["1", "2", "--out", "diff.jpg"], "must end in"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_a_one_line_error(bbp, arguments, reason):
    bbp("import", write_counts(runs="12"))
    [line] = bbp("diff", *arguments, fails=True).stderr.splitlines()
    assert reason in line
