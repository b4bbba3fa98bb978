import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from tiny import query, save_run, write_text

from bbp.analyses.questions import COMPUTED, PLOTS
from bbp.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_generated_pages_are_current():
    for name, page in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page(), "run make docs"


def options_in(help_text):
    """Each long flag of a help text, with its entry, less the white space that wrapping changes."""
    entries = re.findall(r"^ {0,2}((?:-\w, )?(--[\w-]+).*(?:\n {3,}.*)*)", help_text, re.MULTILINE)
    return {flag: "".join(entry.split()) for entry, flag in entries}


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_the_page_of_commands_describes_each_option_as_the_help_does(bbp, command):
    sections = dict(x.split("\n", 1) for x in (ROOT / "docs/cli.md").read_text().split("\n## "))
    shared = options_in(sections["Shared options"])
    help_text, _, shared_flags = sections[f"bbp {command}"].partition("[Shared options]")
    documented = options_in(help_text) | {flag: shared[flag] for flag in re.findall(r"`(--.*?)`", shared_flags)}
    printed = options_in(bbp(command, "--help").stdout)
    del printed["--help"]
    assert printed
    assert documented == printed


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (
                    page.name,
                    anchor,
                )


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="no sqlite3 shell")
def test_documented_queries_return_rows_and_every_result_is_defined_in_the_method(bbp):
    texts = ["--text", f"general={write_text('a.txt')}", "--text", f"code={write_text('b.txt', seed=1)}"]
    for run in (1, 2):
        names = ["--trajectory", "demo", "--run", run, "--text-seeds", 11, "--windows-per-seed", 3]
        bbp("eval", save_run(f"run{run}", (40, 400), seed=run), *texts, "--length", 24, *names, "--per-token")
    bbp("perturb", "matched", "--scales", "0.5,1", "--domain", "general")
    bbp("perturb", "directions", "--seeds", 1, "--domain", "general")
    bbp("import", "--example")
    bbp("stats", "--draws", 100)
    queries = blocks("database.md", "sql")
    assert len(queries) >= 8
    for sql in queries:
        assert subprocess.run(["sqlite3", "bbp.db", sql], capture_output=True, check=True).stdout.strip(), sql
    method = (ROOT / "docs/method.md").read_text()
    names = {name.removesuffix("_without_first") for (name,) in query("SELECT name FROM results")}
    assert len(names) > 60
    assert not {name for name in names if f"`{name}`" not in method}


def test_the_documented_answers_are_what_bbp_prints(bbp):
    bbp("import", "--example")
    assert blocks("figures.md", "console")[0].partition("$ bbp stats\n")[2] == bbp("stats").stdout


def test_the_gallery_and_the_method_cover_every_figure_and_statistic():
    figures, method = ((ROOT / "docs" / page).read_text() for page in ("figures.md", "method.md"))
    assert [name for name in PLOTS if f"(gallery/{name}.png)" not in figures] == []
    names = {name.removesuffix("_without_first") for analysis in COMPUTED.values() for name in analysis.labels}
    assert {name for name in names if f"`{name}`" not in method} == set()
