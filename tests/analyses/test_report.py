import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest
from shapes import experiments, write_counts
from tiny import query

from bbp.store.database import open_database

MARKUP = "<script>document.title='x'</script><img src=x>\"&"


@pytest.fixture
def findings(bbp, monkeypatch):
    """The report's sentences by analysis, for these counts. Figures take most of the time, and are left out."""
    monkeypatch.setattr("bbp.analyses.report._pictures", lambda *arguments, **options: [])

    def run(*arguments, **counts):
        if not Path("bbp.db").exists():
            bbp("import", write_counts(**counts))
        bbp("report", *arguments)
        pattern = r"<section id=(?!recipes)(\w+)>.*?<div class=card>(.*?)</div>"
        sections = re.findall(pattern, Path("report.html").read_text(), re.S)
        return {name: " ".join(unescape(re.sub("<.*?>", " ", text)).split()) for name, text in sections}

    return run


def test_a_clear_trajectory_is_described(findings):
    said = findings(windows=12)
    assert said["bootstrap"].startswith("Block 6 matters most. Skipping block 6 changes")
    assert said["persistence"].startswith("The order lasts.")
    assert "From step1000 on" in said["persistence"]
    assert said["replicates"].startswith("Yes. The mean disagreement rises by")


def test_the_order_is_settled_only_from_after_its_last_upset(findings):
    said = findings(
        windows=12, checkpoints=5, share=lambda checkpoint, block: 0.1 + 0.7 * abs((checkpoint == 0.25) - block)
    )
    assert "From step3000 on" in said["persistence"]


def test_a_reversed_order_and_a_fall_are_called_so(findings):
    said = findings(
        checkpoints=2,
        noise=False,
        share=lambda checkpoint, block: 0.25 + 0.625 * abs(checkpoint - block) - checkpoint / 8,
    )
    assert said["persistence"].startswith("The order reverses.")
    assert said["replicates"].startswith("No. The mean disagreement falls by 12.5 percentage points")


def test_a_planted_change_is_located(findings):
    said = findings(windows=12, blocks=12, share=lambda checkpoint, block: 0.2 + 0.5 * checkpoint * (block > 0.85))
    assert said["regions"].startswith("Mostly in the deep blocks.")
    assert said["concentration"].startswith("Yes. The 2 blocks that change most")


def test_pure_noise_supports_no_claim(findings):
    said = findings(blocks=32, windows=18, share=lambda checkpoint, block: 0.3)
    assert said["bootstrap"].startswith("No block clearly matters most")
    assert said["persistence"].startswith(
        "The data cannot say, because no checkpoint before the last has an established"
    )
    assert said["replicates"].startswith("Not clearly.")
    assert "no place can be named" in said["regions"]
    assert said["concentration"].startswith("Not clearly.")


def test_a_perfect_correlation_of_three_blocks_is_no_evidence(findings):
    assert findings(blocks=5)["persistence"].startswith("With only 3 blocks, an order says little.")


def test_without_intervals_no_direction_is_claimed(findings):
    said = findings(windows=0)
    assert said["bootstrap"].startswith("The response is highest at block 6.")
    assert "there are no window counts" in Path("report.html").read_text().partition("<section id=health")[0]
    assert said["replicates"].startswith("The data cannot say.")
    assert said["concentration"].startswith("That cannot be tested")


def test_that_few_windows_give_only_means_an_interval_is_said_once(findings):
    said = findings(runs="123", domains="ab")
    assert said["replicates"].startswith("Yes.") and "From step" not in said["persistence"]
    assert Path("report.html").read_text().count("only means have intervals") == 1


def test_the_published_results_are_stated_with_their_credit(bbp, findings):
    bbp("import", "--example")
    said = findings()
    assert said["bootstrap"].startswith("Blocks 3 and 4 matter most.")
    sql = "SELECT run, block, max(disagreement) FROM profiles WHERE step = 143000 GROUP BY run"
    assert all(f"run {run} block {block}, {share:.1%}" in said["bootstrap"] for run, block, share in query(sql))
    assert said["persistence"].startswith(
        "The order lasts. In the mean of the runs, the rankings at step14000 and at the last checkpoint"
        " correlate at 0.87"
    )
    assert "rises by 7.93 percentage points (95% interval: 6.77 to 8.85)" in said["replicates"]
    assert "Measurements published by Tao" in Path("report.html").read_text()


def test_the_terminal_gives_the_same_answers_in_few_lines(bbp, findings, tmp_path_factory):
    shutil.copy(experiments(tmp_path_factory), "bbp.db")
    findings("--trajectory", "tiny")
    verdicts = re.findall("<p class=answer>(.*?)</p>", unescape(re.sub("</?b>", "", Path("report.html").read_text())))
    printed = bbp("stats", "--trajectory", "tiny", "--draws", 200).stdout
    assert len(verdicts) > 10
    assert all(verdict in " ".join(printed.split()) for verdict in verdicts if "Every block from" not in verdict)
    assert len(printed.splitlines()) <= 55


def test_one_checkpoint_says_nothing_about_training(findings):
    assert list(findings(checkpoints=1)) == ["health", "bootstrap"]
    html = Path("report.html").read_text()
    assert all(f"<td class=n>{share:.1%}</td>" in html for (share,) in query("SELECT disagreement FROM profiles"))
    assert "undefined" not in html.partition("<section id=bootstrap>")[2]


def test_constant_profiles_give_reasons(findings):
    said = findings(share=lambda checkpoint, block: 0.25, noise=False)
    assert said["bootstrap"].startswith("No block differs from another at step3000")
    assert "the profile is constant at step1000, step3000" in said["persistence"]


def test_answers_stay_short_with_many_runs_and_domains(findings):
    said = findings(runs=range(8), domains="abcde", windows=2, share=lambda checkpoint, block: 0.3 + 0.1 * checkpoint)
    sentences = re.findall("<p class=answer>(.*?)</p>", Path("report.html").read_text())
    assert len(" ".join(sentences).split()) < 250
    assert said["bootstrap"].count("%") == 40 and "a b c d e run 0 block" in said["bootstrap"]


def test_failed_checks_come_before_the_findings(bbp, findings):
    bbp("import", write_counts())
    with open_database(Path("bbp.db")) as db, db.conn:
        db.execute("INSERT INTO checks VALUES (1, 'eval', 'repeat', 0, 1.0, 0.0)")
    assert "FAILED" in bbp("report").stderr
    head = Path("report.html").read_text().partition("<section")[0]
    assert "model: the eval check repeat FAILED at 1 checkpoint." in head


def test_the_experiments_and_the_pruning_join_the_report(bbp, tmp_path_factory):
    before = Path(shutil.copy(experiments(tmp_path_factory), "bbp.db")).read_bytes()
    assert bbp("report", "--out", "new/r.html").stdout == "new/r.html\n"
    html = unescape(Path("new/r.html").read_text())
    [(adjusted,)] = query("SELECT estimate FROM results WHERE name = 'adjusted_change'")
    shown = re.search(r"Change at a matched size, adjusted</td><td class=n>(\S+) \[", html)[1]
    assert shown == f"{adjusted:.{len(shown) - 2}f}" and float(shown) > 0
    assert "There are too few runs to say" in html
    assert "<td>Targeted compensation</td><td class=n>too few runs to say" in html
    assert "bbp prune drops blocks " in html
    sections = dict(re.findall(r"<section id=(\w+)>(.*?)</section>", html, re.S))
    assert all("<img alt=" in text and "How to read" in text for name, text in sections.items() if name != "provenance")
    assert len(sections) == 17 and next(iter(sections)) == "timeline"
    assert "Do the same blocks change on every text? Not answered: it needs two domains" in html
    assert Path("bbp.db").read_bytes() == before


def test_a_trajectory_can_be_chosen(bbp, findings):
    bbp("import", "--example")
    bbp("import", write_counts())
    assert "KL divergence of block 6 is" in findings("--trajectory", "model", "--metric", "kl")["bootstrap"]
    assert "pythia" not in Path("report.html").read_text()


def test_a_selection_without_profiles_is_a_one_line_error(bbp):
    bbp("import", write_counts())
    [line] = bbp("report", "--metric", "js", fails=True).stderr.splitlines()
    assert "Nothing to report" in line
    assert not Path("report.html").exists()


@pytest.mark.parametrize("out", ["bbp.db", "bbp.db-journal", "other.html"])
def test_out_never_overwrites_a_database(bbp, out):
    bbp("import", write_counts())
    before = Path(shutil.copy("bbp.db", "other.html")).read_bytes()
    assert "would overwrite a database" in bbp("report", "--out", out, fails=True).stderr
    assert Path("bbp.db").read_bytes() == Path("other.html").read_bytes() == before


@pytest.fixture
def report_with_markup(bbp):
    names = {"trajectory": MARKUP, "runs": [MARKUP], "domains": [MARKUP]}
    counts = write_counts(checkpoints=1, columns=lambda index: {"checkpoint": MARKUP}, **names)
    bbp("import", counts, "--note", MARKUP)
    return Path(bbp("report").stdout.strip())


def test_names_are_escaped_and_nothing_is_fetched(report_with_markup):
    html = report_with_markup.read_text()
    assert "<script" not in html
    assert f"<b>{MARKUP}</b>" in unescape(html)
    assert set(re.findall(r'<\w[^>]* (?:src|href)="?(#|\w+)', html)) == {"#", "data"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_chromium_shows_every_figure_within_a_narrow_window(report_with_markup):
    probe = """<script>onload = () => document.body.textContent = [
        document.images.length, [...document.images].every(x => x.naturalWidth > 0),
        document.documentElement.scrollWidth <= innerWidth, document.querySelector('#overview b').textContent.length,
    ].join()</script>"""
    # The report forbids scripts; the probe is the only one allowed.
    html = report_with_markup.read_text().replace("default-src 'none';", "default-src 'none'; script-src 'nonce-a';")
    Path("probed.html").write_text(html + probe.replace("<script>", "<script nonce=a>"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync user-data-dir=profile window-size=500,900 dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), Path("probed.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert f"<body>1,true,true,{len(MARKUP)}</body>" in shown


def test_trajectories_have_a_row_each_and_share_a_figure_whose_notes_name_them(bbp):
    bbp("import", write_counts(checkpoints=1, runs="12"))
    bbp("import", write_counts(checkpoints=1, trajectory="pooled", windows=0))
    html = unescape(Path(bbp("report").stdout.strip()).read_text())
    assert re.findall("<td><b>(.*?)</b>", html.partition("<section")[0]) == ["model", "pooled"]
    assert re.findall("<p class=answer><b>(.*?)</b>", html)[2:] == [
        "Block 6 matters most.",
        "The response is highest at block 6.",
    ]
    section = html.partition("<section id=bootstrap>")[2].partition("</section>")[0]
    both, each_run = re.findall("<figcaption.*?</figcaption>", section)
    assert "mean of 2 runs (model)" in both and "no window counts (pooled)" in both
    assert "Student's t interval over 6 windows" in each_run
