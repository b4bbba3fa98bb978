import csv
import io
import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from databases import files
from tiny import query

from bbp.core.metrics import MEAN_COLUMNS
from bbp.inputs.csv.cells import protect, unprotect
from bbp.store import VIEWS

RISKY = ["=cmd()", "-1+1", "@x", "+1", "007", "1e5", "1.10", "1-2", "MAR1", "TRUE", "'tis", "''", " x", "x ", "\t=1"]
HARMLESS = ['a "b", c', "a;b", "two\nlines", "cr\rlf\r\nend", "général 🙂", "160m", "12", "NA", "block", "it's"]


def execute(script, *parameters):
    with closing(sqlite3.connect("bbp.db")) as connection, connection:
        connection.execute(script, parameters)


def table(result):
    return list(csv.DictReader(io.StringIO(result.stdout_bytes.decode(), newline="")))


@pytest.fixture
def filled(bbp):
    """Windows at two steps, pooled rows at a third, and floats of every size and length."""
    generator = random.Random(0)
    lines = ["trajectory,domain,step,block,window,positions,disagreements,ambiguous,clear_disagreements,"]
    lines[0] += ",".join(MEAN_COLUMNS)
    for step, windows in ((1, range(3)), (2, range(3)), (3, [""])):
        for window in windows:
            for block in (1, 2):
                means = [1.234, *(generator.uniform(-1, 1) * 10.0 ** generator.randint(-20, 20) for _ in range(8))]
                count = generator.randrange(1, 20)
                lines.append(f"m,web,{step},{block},{window},23,{count},2,{count - 1}," + ",".join(map(repr, means)))
    Path("in.csv").write_text("\n".join(lines))
    bbp("import", "in.csv")


@pytest.mark.parametrize("view", VIEWS)
def test_both_formats_hold_the_view(bbp, filled, view):
    stored = query(f"SELECT * FROM {view}")
    records = json.loads(bbp("export", view, "--format", "json").stdout)
    assert {tuple(record.values()) for record in records} == set(stored) and len(records) == len(stored)
    assert table(bbp("export", view)) == [{k: "" if x is None else str(x) for k, x in r.items()} for r in records]


@pytest.mark.parametrize("views", [("profiles", "window_counts"), ("window_counts", "profiles")])
def test_export_then_import_loses_nothing(bbp, filled, views):
    for view in views:
        bbp("export", view, "--out", "out.csv")
        bbp("import", "out.csv", "--db", "copy.db")
    for view in views:
        assert set(query(f"SELECT * FROM {view}", db="copy.db")) == set(query(f"SELECT * FROM {view}"))


def test_an_imports_own_export_changes_nothing(bbp, filled):
    before = Path("bbp.db").read_bytes()
    for view in ("profiles", "window_counts"):
        bbp("export", view, "--out", "out.csv")
        bbp("import", "out.csv")
    assert Path("bbp.db").read_bytes() == before


def test_names_stay_text_and_come_back_exactly(bbp):
    names = RISKY + HARMLESS
    rows = [f"t{index},web,1,{block},23,5" for index in range(len(names)) for block in (1, 2)]
    Path("in.csv").write_text("\n".join(["trajectory,domain,step,block,positions,disagreements", *rows]))
    bbp("import", "in.csv")
    for index, name in enumerate(names):
        [(number,)] = query("SELECT id FROM trajectories WHERE name = ?", f"t{index}")
        execute("UPDATE trajectories SET name = ? WHERE id = ?", name, number)
        execute("UPDATE contexts SET domain = ? WHERE trajectory_id = ?", name, number)
        execute("UPDATE checkpoints SET run = ?1, name = ?1 WHERE trajectory_id = ?2", name, number)
    result = bbp("export", "profiles")
    for column in ("trajectory", "run", "domain", "checkpoint"):
        assert {row[column] for row in table(result)} == {*(f"'{name}" for name in RISKY), *HARMLESS}
    Path("out.csv").write_bytes(result.stdout_bytes)
    bbp("import", "out.csv", "--db", "copy.db")
    assert set(query("SELECT * FROM profiles", db="copy.db")) == set(query("SELECT * FROM profiles"))
    assert {row["run"] for row in json.loads(bbp("export", "profiles", "--format", "json").stdout)} == set(names)


def test_any_name_survives_protection():
    generator = random.Random(0)
    for _ in range(5000):
        name = "".join(generator.choices("'= \t\n\u00a0-01.eax", k=generator.randrange(5)))
        assert unprotect(protect(name)) == name
    assert unprotect("'tis") == "'tis"  # typed by hand, so the apostrophe is the name's own


@pytest.mark.parametrize(
    "command",
    [
        ["reorder", "step143000", "step72000", "step14000"],
        ["stats", "persistence", "--exclude", "step14000"],
        ["figure", "correlation", "--exclude", "step14000"],
    ],
)
def test_exported_results_are_those_of_all_the_stored_measurements(bbp, command):
    bbp("import", "--example")
    assert "Run bbp stats" in bbp("export", "results").stderr
    bbp("stats", "persistence")
    bbp(*command)
    assert query("SELECT 1 FROM results WHERE stale OR note LIKE '%--exclude%'")
    before = Path("bbp.db").read_bytes()
    exported = json.loads(bbp("export", "results", "--format", "json").stdout)
    assert Path("bbp.db").read_bytes() == before
    assert exported == json.loads(bbp("stats", "persistence", "--json").stdout)


@pytest.mark.parametrize("out", ["bbp.db", "link.csv", "other.sqlite", "bbp.db-journal"])
def test_out_never_overwrites_a_database(bbp, filled, out):
    Path("link.csv").symlink_to("bbp.db")
    with closing(sqlite3.connect("other.sqlite")) as connection:
        connection.execute("CREATE TABLE t (x)")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would overwrite a database" in bbp("export", "profiles", "--out", out, fails=True).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_export_keeps_the_earlier_file(bbp, filled):
    bbp("export", "profiles", "--out", "out.json")
    bbp("export", "profiles", "--out", "out.json", "--db", "absent.db", fails=True)
    assert len(json.loads(Path("out.json").read_text())) == 6


def test_a_full_disk_keeps_the_earlier_file_and_names_it(bbp):
    bbp("import", "--example")
    Path("out.json").write_text("earlier")
    before = files()
    command = ["sh", "-c", 'ulimit -f 20; exec "$0" -m bbp export profiles --out out.json', sys.executable]
    assert subprocess.run(command, capture_output=True, text=True).stderr.startswith("Error: Cannot write out.json")
    assert files() == before
