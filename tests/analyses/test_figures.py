import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from drawings import drawn_texts, faults, first_page, maker
from shapes import experiments, write_counts
from tiny import query

from bbp.analyse import figure
from bbp.analyses.figures.style import shorten
from bbp.analyses.questions import PLOTS
from bbp.store.database import open_database

LONG = "an-organisation/a-model-with-a-very-long-name-WWWWWWWWWW-deduplicated-v2"
ON_CHECKPOINTS = ["profiles", "field", "correlation", "replicates"]
FROM_PROFILES = [*ON_CHECKPOINTS, "affine", "change", "regions", "concentration", "retention"]
# How to write the counts, and the figures that the shape strains.
SHAPES = {
    "80 blocks, 40 checkpoints": ({"blocks": 80, "checkpoints": 40, "windows": 2}, [*ON_CHECKPOINTS, "change"]),
    "4 blocks, 2 checkpoints": ({"blocks": 4, "checkpoints": 2}, FROM_PROFILES),
    "3 blocks, 1 checkpoint": ({"blocks": 3, "checkpoints": 1}, ["profiles", "field"]),
    "11 combinations": ({"domains": [f"domain-{x}" for x in range(11)]}, ["change", "transfer"]),
    "long names, pooled": (
        {
            "trajectory": LONG,
            "domains": [f"{LONG}-a", f"b-{LONG}"],
            "windows": 0,
            "checkpoints": 12,
            "columns": lambda index: {"checkpoint": f"{LONG}-{'abcdefghijkl'[index]}-final"},
        },
        [*ON_CHECKPOINTS, "transfer", "retention"],
    ),
    "a constant profile": (
        {"share": lambda checkpoint, block: 0.5 * block * checkpoint, "noise": False},
        [*ON_CHECKPOINTS, "change", "regions", "concentration"],
    ),
}


def words(page):
    return " ".join(" ".join(text.split()) for text, _ in drawn_texts(page))


def stored(analysis, name, where="1"):
    sql = f"SELECT estimate, low, high FROM results WHERE analysis = ? AND name = ? AND {where}"
    return np.array(query(sql, analysis, name), float)


def intervals(axes, index=0):
    return np.array([segment[:, 1] for segment in axes.collections[index].get_segments()])


@pytest.fixture
def with_experiments(tmp_path_factory):
    shutil.copy(experiments(tmp_path_factory), "bbp.db")


@pytest.mark.parametrize("shape", SHAPES)
def test_no_text_overlaps_or_leaves_the_page(bbp, shape):
    settings, names = SHAPES[shape]
    bbp("import", write_counts(**settings))
    with maker() as figures:
        for name in names:
            assert [fault for page in figures.pages(name) for fault in faults(page)] == [], name


@pytest.mark.parametrize("name", ["field", "correlation"])
def test_long_names_fit_a_papers_column(bbp, name):
    def columns(index):
        return {"checkpoint": f"{'ABCDEFGHIJKL'[index]}-OLMO2-DPO-MERGED-WARMDOWN"}

    bbp("import", write_counts(trajectory=LONG, domains="ab", windows=0, checkpoints=12, blocks=40, columns=columns))
    assert faults(SimpleNamespace(figure=figure(name, paper=True))) == []


def test_the_overlap_test_can_fail(bbp):
    bbp("import", write_counts())
    page = first_page("change")
    page.figure.axes[0].set_xticks([1, 1.01], ["one", "two"])
    assert faults(page) == [("one", "two")]


def test_profiles_fields_and_changes_show_the_stored_numbers(bbp):
    bbp("import", write_counts())
    measured = np.array(query("SELECT kl FROM profiles ORDER BY step, block")).reshape(3, 6)
    [axes] = first_page("profiles", "kl").figure.axes
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines[:3]], measured)
    assert list(axes.lines[0].get_xdata()) == [1, 2, 3, 4, 5, 6]
    assert axes.get_ylabel() == "KL divergence (nats)"
    band = axes.collections[-1].get_paths()[0].vertices[:, 1]
    assert set(band) == set(stored("bootstrap", "response")[-6:, 1:].ravel())
    np.testing.assert_allclose(first_page("field", "kl").figure.axes[0].collections[0].get_array(), measured)

    [axes], expected = first_page("change", "kl").figure.axes, stored("bootstrap", "change")
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), expected[:, 0])
    np.testing.assert_array_equal(intervals(axes), expected[:, 1:])


def test_correlations_fits_and_shares_show_the_stored_numbers(bbp):
    bbp("import", write_counts(share=lambda checkpoint, block: 0.3 + 0.2 * np.sin(5 * block + 2 * checkpoint)))
    matrix, by_lag = first_page("correlation").figure.axes
    assert list(matrix.collections[0].get_array().ravel()) == list(stored("persistence", "rho")[:, 0])
    assert list(by_lag.lines[0].get_ydata()) == list(stored("persistence", "lag_rho")[:, 0])
    assert by_lag.lines[1].get_ydata()[0] == stored("persistence", "split_half_rho")[0, 0]
    fit, residuals = first_page("affine").figure.axes
    off_the_line = fit.lines[0].get_ydata() - np.interp(fit.lines[0].get_xdata(), *fit.lines[1].get_data())
    np.testing.assert_allclose(residuals.lines[0].get_ydata(), off_the_line)
    for name, rows in {
        "concentration": ["concentration", "heldout_concentration"],
        "regions": ["shallow_share", "middle_share", "deep_share", "shallow_share_without_first"],
        "retention": ["high_retention", "low_retention", "high_overlap_across", "low_overlap_across"],
    }.items():
        heights = [bar.get_height() for bar in first_page(name).figure.axes[0].patches]
        assert heights[: len(rows)] == [stored(name, row)[0, 0] for row in rows]


def test_transfer_puts_the_picking_domain_across_and_the_measured_one_up(bbp):
    bbp("import", write_counts(domains="abc"))
    axes = first_page("transfer").figure.axes[0]
    assert [x.get_text() for x in axes.get_xticklabels()] == ["a", "b", "c", "all others"]
    expected = stored("transfer", "transfer_share", "domain = 'a' AND versus = 'c'")[0, 0]
    assert axes.collections[0].get_array()[0, 2] == expected


def test_shares_are_labelled_in_per_cent(bbp):
    bbp("import", write_counts())
    page = first_page("profiles")
    assert "Disagreement (% of positions)" in words(page)
    assert all(
        float(x.get_text()) == round(100 * x.get_position()[1]) for x in page.figure.axes[0].get_yticklabels()[1:]
    )


def test_the_experiments_show_the_stored_numbers_without_overlap(with_experiments):
    for name, panel, line, expected in [
        ("strata", 0, 0, ("strata", "stratum_change", "metric = 'disagreement'")),
        ("proxies", 0, 1, ("proxies", "checkpoint_proxy_rho", "part = 'block_influence'")),
        ("matched", 1, 0, ("matched", "natural_level", "metric = 'r_nat'")),
        ("scales", 0, 0, ("matched", "scale_change")),
        ("propagation", 0, 1, ("propagation", "size", "checkpoint = 'checkpoint-20'")),
        ("specificity", 1, 1, ("directions", "specificity", "checkpoint = 'checkpoint-20' AND part = 'permuted'")),
        ("prune", 0, 2, ("prune", "perplexity_ratio", "part IN ('intact', 'best_span') AND domain = 'text-report'")),
        ("replicates", 2, 0, ("replicates", "run_response", "metric = 'js'")),
    ]:
        page = first_page(name)
        assert faults(page) == [], name
        assert list(page.figure.axes[panel].lines[line].get_ydata()) == list(stored(*expected)[:, 0]), name
    page = first_page("prediction")
    assert faults(page) == []
    assert [x.get_width() for x in page.figure.axes[0].patches] == list(stored("prediction", "heldout_r2")[::-1, 0])


def test_captions_say_what_was_resampled_and_carry_the_note(bbp):
    bbp("import", "--example")
    bbp("import", write_counts(runs="12"))
    profiles, replicates = words(first_page("profiles")), words(first_page("replicates"))
    assert "Student's t interval over 6 windows" in profiles
    assert "no interval: there are no window counts (pythia-160m-published)" in profiles
    assert "Tao, Cheng and Xie" in profiles
    assert "change +7.9 [+6.8, +8.9] points rises in 6 of 6 runs" in replicates
    assert "6 runs resampled" in replicates
    assert "Student's t interval over 2 runs (model)" in replicates


def test_an_undefined_value_is_marked_and_explained(bbp):
    bbp("import", write_counts(windows=0))
    page = first_page("concentration")
    assert "Held-out: undefined, because there are no window counts" in words(page)
    assert [list(x.get_xdata()) for x in page.figure.axes[0].lines if x.get_label() == "undefined"] == [[1]]


@pytest.mark.parametrize(
    ("columns", "label", "ticks"),
    [
        (lambda index: {}, "Checkpoint (step)", ["1k", "2k"]),
        (lambda index: {"checkpoint": ["base", "chat"][index]}, "Checkpoint", ["base", "chat"]),
        (lambda index: {"stage": index + 1, "step": 50 - index}, "Checkpoint (stage: step)", ["1: 50", "2: 49"]),
    ],
)
def test_only_true_steps_are_called_steps(bbp, columns, label, ticks):
    bbp("import", write_counts(checkpoints=2, columns=columns))
    [axes] = first_page("field").figure.axes
    assert (axes.get_ylabel(), [x.get_text() for x in axes.get_yticklabels()]) == (label, ticks)


def test_shortened_names_stay_distinct():
    for names in ([f"{LONG}{x}{LONG}" for x in "ab"], [f"x{LONG}", f"{LONG}1{LONG}", f"{LONG}2{LONG}"]):
        assert len(set(short := shorten(names))) == len(names)
        assert max(map(len, short)) <= 20


def test_names_stay_text_whatever_the_users_matplotlib_settings(bbp):
    name = r"_$\bad{$ <b>&模型"
    bbp("import", write_counts(trajectory=name, domains=["$a_1$"]))
    with matplotlib.rc_context({"text.usetex": True}):
        bbp("figure", "change", "--format", "svg")
    assert f"{name}, $a_1$" in ElementTree.parse("figures/change.svg").getroot().itertext()


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_the_same_results_give_the_same_file(bbp, kind, start):
    bbp("import", write_counts())
    paths = [Path(bbp("figure", "field", "--format", kind, "--out", out).stdout.strip()) for out in ("a/b", "c")]
    assert paths[0] == Path(f"a/b/field.{kind}")
    assert paths[0].read_bytes().startswith(start)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_all_skips_what_the_data_cannot_support_and_says_why(bbp):
    bbp("import", write_counts(checkpoints=1))
    result = bbp("figure", "all", "--metric", "kl")
    assert result.stdout.split() == ["figures/profiles-kl.png", "figures/field-kl.png"]
    assert result.stderr.startswith(f"{len(PLOTS) - 2} other figures need other measurements.")
    assert "only one checkpoint" in bbp("figure", "change", fails=True).stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["nothing"], "Unknown figure 'nothing'"),
        (["transfer"], "it needs two domains"),
        (["prune"], "bbp prune has not finished"),
        (["profiles", "--metric", "js"], "no js is stored"),
        (["all", "--intervention", "mlp"], "nothing is measured for mlp"),
        (["profiles", "--run", "7"], "No run '7'. Choose from: 1, 2."),
        (["profiles", "--domain", "code"], "No domain 'code'. Choose from: web."),
        (["replicates", "--run", "1"], "leave out --run"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_a_one_line_error(bbp, arguments, reason):
    bbp("import", write_counts(runs="12", windows=0))
    [line] = bbp("figure", *arguments, fails=True).stderr.splitlines()
    assert reason in line
    assert not Path("figures").exists()


def test_many_combinations_take_more_pages_and_a_filter_leaves_none_of_them_behind(bbp):
    bbp("import", write_counts(runs=range(10), domains="ab", windows=0, checkpoints=2, blocks=5))
    paths = bbp("figure", "regions", "--format", "svg").stdout.split()
    assert paths == ["figures/regions.svg", "figures/regions-page2.svg"]
    assert sum(Path(path).read_text().count("model, run") for path in paths) == 20
    bbp("figure", "regions", "--format", "svg", "--run", 3, "--domain", "b")
    [path] = Path("figures").iterdir()
    assert path.read_text().count("model, run") == path.read_text().count("model, run 3, b") == 1


def test_a_figure_that_the_data_no_longer_allows_is_renamed(bbp):
    bbp("import", write_counts(checkpoints=2))
    Path("figures").mkdir()
    Path("figures/change.png").write_text("earlier")
    assert "change-old.png" in bbp("figure", "change", "--exclude", "step1000", fails=True).stderr
    assert {path.name: path.read_text() for path in Path("figures").iterdir()} == {"change-old.png": "earlier"}


def test_what_a_figure_leaves_out_is_named(bbp):
    bbp("import", write_counts())
    bbp("import", write_counts(trajectory="lone", checkpoints=1))
    result = bbp("figure", "change", "--format", "svg")
    assert "lone, web: there is only one checkpoint" in result.stderr
    assert "Not drawn: lone" in " ".join(ElementTree.parse("figures/change.svg").getroot().itertext())


def test_another_intervention_goes_in_the_file_name(bbp, with_experiments):
    query_db = "UPDATE measurements SET intervention = 'span', setting = 2 WHERE intervention = 'bypass'"
    with open_database(Path("bbp.db")) as db, db.conn:
        db.execute(query_db)
    result = bbp("figure", "profiles", "--intervention", "span:2", "--format", "svg")
    assert result.stdout == "figures/profiles-span2.svg\n"
    assert "First of 2 blocks" in Path("figures/profiles-span2.svg").read_text()


def test_drawing_current_results_neither_writes_the_database_nor_imports_torch(with_experiments):
    before = Path("bbp.db").read_bytes()
    script = "import sys; from bbp.cli import main; main(['figure', 'scales'], standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True)
    assert Path("bbp.db").read_bytes() == before


def test_the_typical_picture_is_the_mean_with_the_range(bbp):
    bbp("import", write_counts(runs="123", domains="ab"))
    page = first_page("change", is_typical=True)
    [axes], changes = page.figure.axes, stored("bootstrap", "change")[:, 0].reshape(6, -1)
    np.testing.assert_allclose(axes.lines[0].get_ydata(), changes.mean(0))
    np.testing.assert_array_equal(intervals(axes), np.c_[changes.min(0), changes.max(0)])
    assert "mean of 3 runs and 2 texts. Dotted lines" in words(page)
    assert "Dotted lines" not in words(first_page("transfer", is_typical=True))


def test_a_run_with_other_checkpoints_stays_out_of_the_typical_picture(bbp):
    bbp("import", write_counts(runs="12"))
    bbp("import", write_counts(runs="3", checkpoints=2))
    said = words(first_page("profiles", is_typical=True))
    assert "mean of 2 runs" in said
    assert "Left out: model, run 3, web, whose checkpoints are not those" in said


@pytest.mark.parametrize(("name", "width"), [("profiles", None), ("correlation", None), ("correlation", 6.75)])
def test_a_figure_for_a_paper_has_its_width_and_no_title_or_footnotes(bbp, name, width):
    bbp("import", write_counts(), "--note", "A credit")
    page = SimpleNamespace(figure=figure(name, paper=True, width=width))
    assert page.figure.get_figwidth() == (width or 3.25)
    assert faults(page) == []
    assert not any(text in words(page) for text in (PLOTS[name].title, "A credit", "resampled", "model"))


def test_the_correlation_map_tells_high_values_apart(bbp):
    bbp("import", write_counts())
    mesh = figure("correlation").axes[0].collections[0]
    colours = mesh.to_rgba(np.array([0.75, 0.85, 0.92, 0.96, 0.99]))
    assert np.linalg.norm(np.diff(colours, axis=0), axis=1).min() > 0.1
