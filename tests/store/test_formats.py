"""A dump of each format, made from a tiny evaluated and perturbed run, must open whole."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from databases import execute, files, restore
from tiny import query

from bbp.store import VIEWS
from bbp.store.database import open_database, view_rows
from bbp.store.migrations import FORMAT_VERSION, schema_statements

PRUNED = """INSERT INTO analyses (id, name, trajectory_id, metric, intervention, options, revision)
    SELECT 99, 'prune', id, '', 'bypass', '{"drop": 1}', revision FROM trajectories;
    INSERT INTO estimates (analysis_id, run, checkpoint, name, estimate, part, dropped, method)
    SELECT 99, '0', 'checkpoint-2', *, '95% interval, 18 windows resampled' FROM (VALUES
        ('perplexity', 20.0, 'intact', '[]'), ('perplexity', 25.0, 'greedy', '[2]'), ('kl', 0.25, 'greedy', '[2]'));"""


def tokens(sql):
    """Without comments, spacing, quotes around names, or case."""
    found = re.findall(r"'[^']*'|--[^\n]*|\w+|[^\s\"]", sql or "")
    return [x if x.startswith("'") else x.lower() for x in found if not x.startswith("--")]


def checks(words):
    for start in (index for index, word in enumerate(words) if word == "check"):
        ends = range(start + 3, len(words) + 1)
        yield next(words[start:end] for end in ends if words[start:end].count("(") == words[start:end].count(")"))


def structure(db):
    """What SQLite's pragmas tell, and the tokens of what they do not: expressions, triggers and views."""
    found = {}
    for kind, name, sql in query("SELECT type, name, sql FROM sqlite_schema", db=db):
        if kind != "table":
            found[name] = query("SELECT * FROM pragma_index_xinfo(?)", name, db=db), tokens(sql)
            continue
        found[name] = (
            query("SELECT * FROM pragma_table_xinfo(?)", name, db=db),
            query("SELECT wr, strict FROM pragma_table_list(?)", name, db=db),
            set(
                query('SELECT "from", "table", "to", on_update, on_delete FROM pragma_foreign_key_list(?)', name, db=db)
            ),
            sorted(checks(tokens(sql))),
            "autoincrement" in tokens(sql),
        )
    return found


def tables(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.row_factory = sqlite3.Row
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        return {name: list(map(dict, connection.execute(f"SELECT * FROM {name}"))) for name in names}


def upgrade(db="bbp.db"):
    with open_database(Path(db), create=True):
        return db


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_opens_whole_and_as_todays_schema(bbp, version):
    restore(version)
    before = tables("bbp.db")
    with closing(sqlite3.connect("bbp.db")) as db:
        db.row_factory = sqlite3.Row
        released = {view: list(map(dict, db.execute(f"SELECT * FROM {view}"))) for view in VIEWS}
    for view, rows in released.items():
        if view == "results":  # which an export computes again
            with open_database(Path("bbp.db"), read_only=True) as db:
                today = list(view_rows(db, view))
        else:
            today = json.loads(bbp("export", view, "--format", "json").stdout)
        assert len(today) == len(rows) > 0
        for row in rows:
            row.pop("stale", None)  # an analysis may have changed since
            assert any(row.items() <= other.items() for other in today)
    after = tables(upgrade())
    for name, rows in before.items():
        assert all(old.items() <= new.items() for old, new in zip(rows, after[name], strict=True))
    assert query("PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert query("PRAGMA integrity_check") == [("ok",)] and query("PRAGMA foreign_key_check") == []
    assert structure("bbp.db") == structure(upgrade("new.db")), "a changed schema needs a new format and a migration"
    assert "unadjusted_change" in bbp("stats", "matched", "--json").stdout


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("-- The token ids", "-- Other words for the token ids", True),
        ("name TEXT NOT NULL UNIQUE", '"name"   text NOT NULL\n UNIQUE', True),
        ("note TEXT,", "note BLOB,", False),
        ("revision INTEGER NOT NULL DEFAULT 0", "revision INTEGER NOT NULL DEFAULT 1", False),
        ("CHECK (blocks >= 3)", "CHECK (blocks >= 2)", False),
        (" ON DELETE CASCADE", "", False),
        (" AUTOINCREMENT", "", False),
        (" STRICT", "", False),
        ("UNIQUE (trajectory_id, run, name)", "UNIQUE (trajectory_id, name)", False),
        ("coalesce(dropped, ''), block", "dropped, block", False),
        ("revision + 1", "revision + 0", False),
        ("t.blocks - 2;", "t.blocks - 1;", False),
    ],
)
def test_schemas_are_compared_by_structure(old, new, is_same):
    schema = "".join(schema_statements())
    assert old in schema
    execute(schema.replace(old, new, 1), "changed.db")
    assert (structure("changed.db") == structure(upgrade())) == is_same


def test_pruning_results_and_a_users_own_views_survive(bbp):
    restore(1)
    execute(f"{PRUNED} CREATE VIEW mine AS SELECT dropped FROM results WHERE analysis = 'prune'")
    assert "perplexity goes from 20 to 25." in " ".join(bbp("stats").output.split())
    found = query("SELECT estimate, stale, resampled, resampled_count FROM results WHERE analysis = 'prune'")
    assert sorted(found) == [(x, 0, "windows", 18) for x in (0.25, 20, 25)]
    assert sorted(query("SELECT * FROM mine")) == [("[2]",), ("[2]",), ("[]",)]


def test_a_prunings_roles_move_from_its_domains_names_into_columns():
    restore(3)
    names = ["a-report-selection", "a-report-report", "a-report-long-64", "b-report", "other"]
    execute("".join(f"INSERT INTO contexts (trajectory_id, domain, windows) VALUES (1, '{x}', 0);" for x in names))
    execute("INSERT INTO contexts (trajectory_id, domain, windows) VALUES (2, 'annual-report', 0)")
    execute(PRUNED.replace("FROM trajectories", "FROM trajectories WHERE id = 1"))
    execute("UPDATE estimates SET domain = 'a-report'")
    execute("UPDATE estimates SET domain = 'a at positions 1,024 to 2,047' WHERE name = 'kl' AND analysis_id = 99")
    costs = query("SELECT DISTINCT analysis, given_name, role FROM results WHERE role IS NOT NULL", db=upgrade())
    assert costs == [("prune", "a", "report"), ("prune", "a", "long")]
    found = query("SELECT given_name, role FROM contexts WHERE role IS NOT NULL ORDER BY id", db=upgrade())
    assert found == [("a-report", "selection"), ("a-report", "report"), ("a-report", "long"), ("b", "report")]


def test_results_of_an_analysis_that_has_changed_since_format_1_do_not_pass_as_fresh(bbp):
    restore(1)
    execute(f"UPDATE estimates SET estimate = 123; {PRUNED}")
    before = files()
    exported = bbp("export", "results", "--format", "json")
    assert {(x["analysis"], x["stale"]) for x in json.loads(exported.stdout)} == {("persistence", 0), ("prune", 0)}
    assert 123 not in [x["estimate"] for x in json.loads(exported.stdout)] and files() == before
    bbp("stats", "persistence")
    assert query("SELECT * FROM results WHERE estimate = 123") == []


KILLING = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from bbp.store import database

def migrate_until(connection, statements):
    connection.execute("PRAGMA cache_size = 1")  # so that half-done pages reach the file
    count = itertools.count()
    connection.set_trace_callback(lambda _: next(count) == statements and os.kill(os.getpid(), signal.SIGKILL))
    migrate(connection)

migrate = database.migrate
for statements in itertools.count():
    path = Path(shutil.copy("bbp.db", f"killed-{statements}.db"))
    if os.fork() == 0:
        database.migrate = lambda connection: migrate_until(connection, statements)
        with database.open_database(path):
            os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        sys.exit(path.unlink())
"""


def test_a_kill_at_any_statement_of_a_migration_loses_nothing():
    restore(1)
    execute(PRUNED)
    subprocess.run([sys.executable, "-c", KILLING], check=True)
    killed, original = list(Path().glob("killed-*.db")), Path("bbp.db").read_bytes()
    assert len(killed) > 10 and any(path.read_bytes() != original for path in killed)
    before, after = tables("bbp.db"), tables(upgrade())
    for path in killed:
        with open_database(path, read_only=True):  # rolls back
            pass
        assert (tables(path), query("PRAGMA user_version", db=path)) in ((before, [(1,)]), (after, [(FORMAT_VERSION,)]))
        assert tables(upgrade(path)) == after


def test_commands_that_only_read_leave_an_old_file_as_it_is(bbp):
    Path("old").mkdir()
    old, twin = restore(1, "old/a.db"), restore(1, "old/b.db")
    before = files("old")
    for command in (["status"], ["export", "results"], ["compare", twin], ["eval", "--study", "paper", "--dry-run"]):
        bbp(*command, "--db", old)
    bbp("forget", "--run", "0", "--db", old, input="n\n", fails=True)
    bbp("merge", old, twin)
    assert files("old") == before
    expected = sorted(query("SELECT * FROM responses", db=old), key=repr)
    assert sorted((row[: len(expected[0])] for row in query("SELECT * FROM responses")), key=repr) == expected


@pytest.mark.parametrize("version", [1, FORMAT_VERSION])
@pytest.mark.parametrize("protected", ["archive", "archive/bbp.db"])
def test_a_read_only_file_or_folder_is_analysed_and_left_as_it_is(version, protected):
    command = [sys.executable, "-m", "bbp"]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("permissions do not bind root, and setpriv is absent")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]

    def run(*arguments):
        return subprocess.run([*command, *arguments, "--db", "archive/bbp.db"], capture_output=True, text=True)

    Path("archive").mkdir()
    restore(version, "archive/bbp.db")
    before = files("archive")
    Path(protected).chmod(0o555)
    try:
        assert "unadjusted_change" in run("stats", "matched", "--json").stdout
        assert run("export", "results").returncode == 0
        assert run("import", "--example").stderr.startswith(
            "Error: Cannot use archive/bbp.db: it or its folder is read-only"
        )
        assert files("archive") == before
    finally:
        Path(protected).chmod(0o755)
