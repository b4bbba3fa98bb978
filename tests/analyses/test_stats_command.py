import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from inspect import signature
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from shapes import experiments, load
from simulated import drifting_counts
from tiny import SMALL, query, save_run, write_text

from bbp.analyse import analyse, diff, figure, read_run
from bbp.analyses import verdicts
from bbp.analyses.questions import ANALYSES, COMPUTED, VERSIONS
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.cli import main
from bbp.core.errors import log_once
from bbp.core.estimates import Estimate
from bbp.errors import BbpError
from bbp.store.database import open_database

COUNTS = drifting_counts(0, blocks=6, windows=5)


def stats(bbp, *arguments):
    return json.loads(bbp("stats", *arguments, "--json").stdout)


def test_synthetic_counts_give_the_expected_statistics(bbp, reference):
    bbp("import", reference / "synthetic-counts.csv")
    rows = stats(bbp)
    expected = list(csv.DictReader((reference / "synthetic-expected.csv").read_text().splitlines()))
    assert len(expected) == 15
    for wanted in expected:
        found = [row for row in rows if row["name"] == wanted["name"]]
        assert found, wanted["name"]
        for row in found:
            for column in filter(wanted.get, ("estimate", "low", "high")):
                assert row[column] == pytest.approx(float(wanted[column]), abs=float(wanted["tolerance"])), row


def test_published_measurements_give_the_papers_figures(bbp):
    bbp("import", "--example")
    bbp("stats")
    sql = """SELECT estimate, low, high FROM results
        WHERE analysis = ? AND metric = 'disagreement' AND name = ? AND run IS NULL"""
    assert query(sql, "replicates", "endpoint_change") == [pytest.approx((0.0792643, 0.0676722, 0.0885091), abs=1e-7)]
    assert query(sql, "replicates", "endpoint_rho")[0][0] == pytest.approx(0.86667, abs=1e-5)
    assert query(sql, "replicates", "median_run_rho")[0][0] == pytest.approx(0.90303, abs=1e-5)
    assert query(sql, "replicates", "runs_rising")[0][0] == 6


def test_json_api_and_results_view_hold_the_same_rows_and_a_rerun_writes_nothing(bbp):
    load(bbp, COUNTS)
    load(bbp, drifting_counts(1, blocks=6, windows=5), domain="code")
    rows = stats(bbp)
    assert {row["analysis"] for row in rows} == {*list(ANALYSES)[:6], "health", "replicates", "verdicts", "summary"}
    assert [tuple(row.values()) for row in rows] == query("SELECT * FROM results")
    before = Path("bbp.db").read_bytes()
    assert analyse() == stats(bbp) == rows
    assert Path("bbp.db").read_bytes() == before
    with pytest.raises(BbpError, match="Unknown analysis"):
        analyse("nonsense")


def test_new_measurements_make_results_stale_until_they_are_computed_again(bbp):
    load(bbp, COUNTS[:3])
    load(bbp, COUNTS, name="other")
    bbp("stats")
    load(bbp, COUNTS[3:], first_step=3)
    assert set(query("SELECT trajectory, stale FROM results")) == {("model", 1), ("other", 0), (None, 1)}
    change = stats(bbp, "persistence", "--trajectory", "model")[0]
    assert change["estimate"] == pytest.approx((COUNTS[3] - COUNTS[0]).mean() / 256)
    bbp("stats")
    assert query("SELECT max(stale) FROM results") == [(0,)]


def test_other_options_are_not_served_from_stored_results(bbp):
    load(bbp, np.tile(COUNTS, 2))
    assert stats(bbp, "bootstrap")[0]["low"] != stats(bbp, "bootstrap", "--seed", 5, "--draws", 300)[0]["low"]
    assert query("SELECT DISTINCT method FROM results") == [("95% interval, 10 windows resampled (300 draws, seed 5)",)]
    assert "--draws must be" in bbp("stats", "--draws", 10**9, fails=True).stderr


def test_pooled_data_gives_what_profiles_allow_and_says_what_is_left_out(bbp):
    load(bbp, COUNTS, pooled=True)
    rows = {(row["analysis"], row["name"]): row for row in stats(bbp)}
    rho = scipy.stats.spearmanr(COUNTS[0].sum(-1), COUNTS[-1].sum(-1))[0]
    assert rows["bootstrap", "endpoint_rho"]["estimate"] == pytest.approx(rho)
    assert rows["bootstrap", "endpoint_rho"]["low"] is None
    assert rows["concentration", "heldout_concentration"]["note"] == "there are no window counts"
    load(bbp, COUNTS[:2])
    assert "window counts are missing at step2, step3" in bbp("stats", "retention").stdout
    assert "no kl is stored" in bbp("stats", "persistence", "--metric", "kl", fails=True).stderr
    assert "two domains" in bbp("stats", "transfer", fails=True).stderr


def test_checkpoint_with_only_some_windows_is_left_out_by_name(bbp):
    load(bbp, COUNTS, keep=lambda step, block, window: step < 3 or window < 2)
    rows = stats(bbp, "persistence")
    assert rows[0]["note"].startswith("step3, which is not measured on every")
    assert rows[1]["estimate"] == pytest.approx((COUNTS[2] - COUNTS[0]).mean() / 256)


def test_tables_escape_names(bbp):
    load(bbp, COUNTS, domain="a|b_$&<i>")
    assert (
        "| Statistic | a\\|b\\_\\$\\&\\<i\\> |\n| :-- | --: |\n| Share of the change in shallow blocks |"
        in bbp("stats", "regions", "--format", "markdown").stdout
    )
    latex = bbp("stats", "regions", "--format", "latex").stdout
    assert "Statistic & a\\textbar{}b\\_\\$\\&\\textless{}i\\textgreater{} \\\\\n\\hline\nShare of the change" in latex


def test_metrics_interventions_and_proxies_of_an_evaluation(bbp):
    bbp("eval", save_run("run", (1, 2), blocks=7), "--text", write_text(), *SMALL, "--intervention", "span:2", "--ends")
    sql = "SELECT {} FROM responses WHERE step = ? AND intervention = ? AND block BETWEEN ? AND ? ORDER BY block"
    for flag, selection in [
        ("bypass", ("bypass", 1, 5)),
        ("bypass+ends", ("bypass", 0, 6)),
        ("span:2", ("span", 1, 4)),
    ]:
        early, final = (np.ravel(query(sql.format("kl"), step, *selection)) for step in (1, 2))
        assert stats(bbp, "persistence", "--metric", "kl", "--intervention", flag)[0]["estimate"] == pytest.approx(
            (final - early).mean()
        )
    rho = scipy.stats.spearmanr(query(sql.format("js, block_influence"), 2, "bypass", 1, 5))[0]
    rows = stats(bbp, "proxies", "--metric", "js")
    assert [x["estimate"] for x in rows if (x["part"], x["checkpoint"]) == ("block_influence", "checkpoint-2")] == [
        pytest.approx(rho)
    ]
    assert "--per-token" in bbp("stats", "strata", fails=True).stderr


def test_help_imports_nothing_slow_and_reading_commands_never_import_torch(bbp):
    load(bbp, COUNTS)
    script = """
import sys
from bbp.cli import main
for arguments in (["--help"], ["stats", "--help"], ["figure", "--help"]):
    main(arguments, standalone_mode=False)
assert not {"torch", "scipy", "matplotlib"} & sys.modules.keys()
for arguments in (["status"], ["stats"], ["figure", "field"], ["export", "results"]):
    main(arguments, standalone_mode=False)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(x.question in " ".join(result.stdout.split()) for x in COMPUTED.values())
    assert "bootstrap_verdict" in result.stdout


def test_summary_is_stale_once_a_part_is_replaced_and_never_mixes_sizes_of_top(bbp):
    load(bbp, COUNTS)
    load(bbp, COUNTS, name="other")
    bbp("stats")
    bbp("stats", "concentration", "--trajectory", "other", "--top", 1)
    assert query("SELECT DISTINCT stale FROM results WHERE analysis = 'summary'") == [(1,)]
    with open_database(Path("bbp.db")) as db:  # as the report does, which keeps each analysis's options
        assert "different --top" in AnalysisRunner(db, Selection()).result("summary", None).reason


def test_demo_stays_out_of_a_summary_of_real_trajectories(bbp):
    load(bbp, COUNTS)
    bbp("import", "counts.csv", "--trajectory", "toy", "--note", "DEMO: a toy")
    rows = stats(bbp, "summary")
    assert rows[0]["note"] == "toy, a demo"
    assert rows[1]["method"].endswith("of model")


def test_options_that_would_be_ignored_are_refused(bbp):
    load(bbp, COUNTS)
    assert "--pair goes with" in bbp("stats", "persistence", "--pair", 0, 1, fails=True).stderr
    assert "--pair goes with" in bbp("stats", "--pair", 0, 1, fails=True).stderr
    assert "more than the 6 blocks" in bbp("stats", "concentration", "--top", 7, fails=True).stderr


def test_results_of_other_code_become_stale_and_are_computed_again(bbp, monkeypatch):
    load(bbp, COUNTS)
    load(bbp, COUNTS, name="other")
    bbp("stats")
    newer = replace(ANALYSES["regions"], version=99, compute=lambda series, options: [Estimate("deep_share", 0.125)])
    for table, entry in ((ANALYSES, newer), (COMPUTED, newer), (VERSIONS, 99)):
        monkeypatch.setitem(table, "regions", entry)
    bbp("stats", "persistence")
    assert set(query("SELECT analysis FROM results WHERE stale")) == {("regions",), ("verdicts",), ("summary",)}
    assert [row["estimate"] for row in stats(bbp, "regions")] == [0.125, 0.125]
    assert query("SELECT DISTINCT estimate, stale FROM results WHERE analysis = 'regions'") == [(0.125, 0)]


def test_every_statistic_has_a_label_and_every_interval_its_unit(bbp, tmp_path_factory):
    shutil.copy(experiments(tmp_path_factory), "bbp.db")
    bbp("import", "--example")
    load(bbp, COUNTS)
    load(bbp, COUNTS, domain="code")
    rows = [x for x in stats(bbp, "--draws", 200) if x["name"] != "left_out" and x["trajectory"]]
    analyses = {**ANALYSES, "verdicts": verdicts.ANALYSIS}
    assert {(x["analysis"], x["name"]) for x in rows if x["name"] not in analyses[x["analysis"]].labels} == set()
    with_interval = [x for x in rows if x["low"] is not None and x["name"] != "heldout_concentration"]
    assert all(f"{x['resampled_count']} {x['resampled']}" in x["method"] for x in with_interval)
    assert {x["resampled"] for x in with_interval} == {"runs", "windows"}


def test_excluded_checkpoints_are_left_out_and_the_stored_rows_say_so(bbp):
    load(bbp, COUNTS)
    assert analyse("persistence", exclude="step[03]") == stats(bbp, "persistence", "--exclude", "step[03]")
    sql = "SELECT estimate, note FROM results WHERE name IN ('left_out', 'endpoint_change')"
    assert query(sql) == [
        (None, "step0 and step3, by --exclude step[03]"),
        (pytest.approx((COUNTS[2] - COUNTS[1]).mean() / 256), None),
    ]
    bbp("figure", "correlation", "--format", "svg", "--exclude", "step0")
    assert "by --exclude step0" in " ".join(ElementTree.parse("figures/correlation.svg").getroot().itertext())
    assert stats(bbp, "persistence")[0]["estimate"] == pytest.approx((COUNTS[3] - COUNTS[0]).mean() / 256)
    assert "matches no checkpoint" in bbp("stats", "--exclude", "stpe0", fails=True).stderr
    assert "by --exclude *" in bbp("stats", "--exclude", "*", fails=True).stderr


@pytest.mark.parametrize("name", ["span:" + "9" * 30, "span:", "nonsense"])
def test_a_bad_intervention_is_a_one_line_error(bbp, name):
    load(bbp, COUNTS)
    [line] = bbp("stats", "--intervention", name, fails=True).stderr.splitlines()
    assert "Unknown intervention" in line


def test_one_checkpoint_gives_its_profile_and_no_change(bbp):
    load(bbp, COUNTS[:1])
    printed = " ".join(bbp("stats", "bootstrap").stdout.split())
    assert all(f"block {block}) {share:.1%} [" in printed for block, share in enumerate(COUNTS[0].mean(-1) / 256, 1))
    assert "undefined" not in bbp("stats").stdout
    assert "there is only one checkpoint" in bbp("stats", "persistence").stdout


def test_tables_use_words_and_the_units_of_eval(bbp):
    load(bbp, COUNTS)
    printed = " ".join(bbp("stats", "bootstrap", "--details").stdout.split())
    assert f"Mean change, first checkpoint to last {100 * (COUNTS[3] - COUNTS[0]).mean() / 256:+.1f} [" in printed
    assert f"Response (step1, block 2) {COUNTS[1, 1].mean() / 256:.1%} [" in printed
    lines = [line.split() for line in bbp("table", "--count", 2).stdout.splitlines()]
    assert lines[1:3] == [["block", "step0", "step3"], ["1", *(f"{x:.1%}" for x in COUNTS[::3, 0].mean(-1) / 256)]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_whatever_the_names(bbp):
    for domain in ("[a]_$&%#{~^\\", "*é模型"):
        load(bbp, COUNTS, name="a_b%", domain=domain)
    load(bbp, COUNTS[1:], name="other")
    commands = (["stats"], ["table"], ["diff", "a_b%@step0", "a_b%"])
    tables = "".join(bbp(*command, "--format", "latex").stdout for command in commands)
    assert r"\caption{Does the order of the blocks last" in tables
    Path("paper.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}\n{tables}\\end{{document}}\n")
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout


def test_a_run_that_grows_while_it_is_analysed_gets_results_that_fit_its_profiles(bbp):
    load(bbp, COUNTS[:3])
    bbp("stats")
    with open_database(Path("bbp.db")) as db:
        runner = AnalysisRunner(db, Selection())
        runner.result("bootstrap", "model")
        load(bbp, COUNTS[3:], first_step=3)
        assert len(runner.evidence("model").find("bootstrap", "response", block=1)) == 4
    assert query("SELECT min(stale) FROM results") == [(1,)]


def test_a_stored_run_reads_as_arrays(bbp):
    load(bbp, COUNTS)
    run = read_run(exclude="step1")
    assert (run.checkpoints, run.steps, run.blocks) == (["step0", "step2", "step3"], [0, 2, 3], [1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(run["disagreement"], COUNTS[[0, 2, 3]] / 256)
    load(bbp, COUNTS, name="pooled", pooled=True)
    with pytest.raises(BbpError, match="trajectory='pooled'"):
        read_run()
    np.testing.assert_allclose(read_run(trajectory="pooled")["disagreement"], COUNTS.mean(-1, keepdims=True) / 256)


def test_python_finds_the_database_as_the_command_line_does(bbp, monkeypatch):
    monkeypatch.setenv("BBP_DB", "chosen.db")
    load(bbp, COUNTS)
    assert analyse("regions") == stats(bbp, "regions")
    assert read_run().steps == [0, 1, 2, 3]
    assert diff("step0", "step3") == diff("step0", "step3", db="chosen.db")
    with pytest.raises(BbpError, match="Unknown figure"):  # which is found out only once the database is open
        figure("nonsense")
    with pytest.raises(BbpError, match=r"other\.db"):
        analyse(db="other.db")
    assert not Path("bbp.db").exists()


def test_python_takes_every_option_of_the_command(bbp):
    flags = {x.name for x in main.get_command(None, "stats").params} - {"as_json", "layout", "details"}
    assert {x.removesuffix("s") for x in flags} == {x.removesuffix("s") for x in signature(analyse).parameters}
    load(bbp, COUNTS)
    assert analyse("concentration", top=3, splits=100, seed=4) == stats(
        bbp, "concentration", "--top", 3, "--splits", 100, "--seed", 4
    )


def test_read_only_database_gives_the_same_results_and_says_once_that_none_is_stored(bbp, reference, caplog):
    bbp("import", reference / "synthetic-counts.csv")
    log_once.cache_clear()
    with open_database(Path("bbp.db"), read_only=True) as db, caplog.at_level("INFO", "bbp"):
        results = AnalysisRunner(db, Selection()).run(None)
    assert caplog.text.count("The database is read-only") == 1
    assert query("SELECT * FROM analyses") == []
    assert [row for result in results if result.is_supported for row in result.records()] == analyse()
