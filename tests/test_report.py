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
    """The report's sentences by topic, for these counts. Figures take most of the time, and are left out."""
    monkeypatch.setattr("bbp.jobs.report.PLOTS", {})

    def run(*arguments, **counts):
        if not Path("bbp.db").exists():
            bbp("import", write_counts(**counts))
        bbp("report", *arguments)
        pairs = re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", Path("report.html").read_text())
        return {topic: unescape(text) for topic, text in pairs}

    return run


def test_a_clear_trajectory_is_described(findings):
    said = findings()
    assert "At step3000, the highest response is at block 6" in said["Most and least"]
    assert "The lowest is at block 1" in said["Most and least"]
    assert said["Most and least"].count("clear of every other block's") == 2
    assert "The order persists from step1000" in said["Order"]
    assert "That is a rise." in said["Change"]
    assert "resample windows" in said["How sure"]


def test_the_order_persists_only_from_after_its_last_upset(findings):
    said = findings(checkpoints=5, share=lambda checkpoint, block: 0.1 + 0.7 * abs((checkpoint == 0.25) - block))
    assert "persists from step3000" in said["Order"]


def test_a_reversed_order_and_a_fall_are_called_so(findings):
    said = findings(
        checkpoints=2, share=lambda checkpoint, block: 0.3 + 0.6 * abs(checkpoint - block) - 0.2 * checkpoint
    )
    assert "It is below zero." in said["Order"]
    assert "not shown to persist" in said["Order"]
    assert "That is a fall." in said["Change"]


def test_a_planted_change_is_located(findings):
    said = findings(blocks=12, share=lambda checkpoint, block: 0.2 + 0.5 * checkpoint * (block > 0.85))
    assert "The 2 largest changes (blocks 9 and 10)" in said["Where"]
    assert "is above chance" in said["Where"]


def test_pure_noise_supports_no_claim(findings):
    said = findings(blocks=32, windows=18, share=lambda checkpoint, block: 0.3)
    assert said["Most and least"].count("not certain") == 2
    assert "cannot be told from zero" in said["Order"]
    assert "not shown to persist" in said["Order"]
    assert "cannot be told from zero" in said["Change"]
    assert "even on pure noise" in said["Where"]
    assert "no concentration is shown" in said["Where"]


def test_without_intervals_nothing_is_claimed(findings):
    said = findings(windows=0)
    assert "may be chance" in said["Most and least"]
    assert "persists" not in said["Order"]
    assert "has no interval" in said["Order"]
    assert "has no interval" in said["Change"]
    assert "no concentration is shown" in said["Where"]
    assert "there are no window counts" in said["How sure"]


def test_an_interval_over_few_runs_is_tentative(findings):
    said = findings(runs="123")
    assert "tentative" in said["Change"]
    assert "too narrow" in said["How sure"]


def test_the_published_change_is_reported_with_its_credit(bbp, findings):
    bbp("import", "--example")
    assert "7.93 percentage points [6.77, 8.85]. That is a rise." in findings()["Change"]
    assert "Measurements published by Tao" in Path("report.html").read_text()


def test_one_checkpoint_says_nothing_about_training(findings):
    assert list(findings(checkpoints=1)) == ["Measured", "Most and least", "How sure"]


def test_constant_profiles_give_reasons(findings):
    said = findings(share=lambda checkpoint, block: 0.25, noise=False)
    assert said["Most and least"] == "No block differs from another at the last checkpoint."
    assert "undefined, because a profile is constant" in said["Order"]


def test_findings_stay_short_with_many_runs_and_domains(findings):
    said = findings(runs=range(8), domains="abcde", windows=2, share=lambda checkpoint, block: 0.3 + 0.1 * checkpoint)
    assert "40 combinations" in said["Order"]
    assert len(" ".join(said.values()).split()) < 400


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
    assert f"{abs(adjusted):.3g} nats [" in html.partition("At a matched size")[2][:60]
    assert "The conditions for targeted compensation" in html
    assert "dropping 2 blocks greedily" in html
    assert html.count("<td>kl (checkpoint-20, greedy") == 2
    assert html.count("<img") == 17  # all but transfer
    assert "Not drawn: transfer (it needs two domains)" in html
    assert Path("bbp.db").read_bytes() == before


def test_a_trajectory_can_be_chosen(bbp, findings):
    bbp("import", "--example")
    bbp("import", write_counts())
    assert "KL divergence (nats)" in findings("--trajectory", "model", "--metric", "kl")["Measured"]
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
    assert f"<h3>{MARKUP}</h3>" in unescape(html)
    assert set(re.findall(r'<\w[^>]* (?:src|href)="?(#|\w+)', html)) == {"#", "data"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_chromium_shows_every_figure_within_a_narrow_window(report_with_markup):
    probe = """<script>onload = () => document.body.textContent = [
        document.images.length, [...document.images].every(x => x.naturalWidth > 0),
        document.documentElement.scrollWidth <= innerWidth, document.querySelector('h3').textContent.length,
    ].join()</script>"""
    # The report forbids scripts; the probe is the only one allowed.
    html = report_with_markup.read_text().replace("default-src 'none';", "default-src 'none'; script-src 'nonce-a';")
    Path("probed.html").write_text(html + probe.replace("<script>", "<script nonce=a>"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync user-data-dir=profile window-size=500,900 dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), Path("probed.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert f"<body>2,true,true,{len(MARKUP)}</body>" in shown
