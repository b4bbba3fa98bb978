"""Readers beside a writer, and systems on which SQLite cannot work."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from databases import files, restore
from sweeps import TEXT, measured, refusal
from tiny import query, save_run, write_text

from bbp.cli.commands import export
from bbp.store import VIEWS, compare, connection, measurements
from bbp.store.database import StoreError, insert, open_database, transaction

DB = Path("bbp.db")


@contextmanager
def holding(statement="BEGIN"):
    """A lock such as a sqlite3 shell holds."""
    with closing(sqlite3.connect(DB, isolation_level=None)) as shell:
        shell.execute(statement)
        shell.execute("SELECT * FROM trajectories").fetchall()
        yield shell


def write_at_once(name):
    with open_database(DB, patience=0) as db, transaction(db):
        insert(db, "trajectories", {"name": name, "blocks": 3})


@pytest.mark.parametrize("statement", ["BEGIN", "BEGIN EXCLUSIVE"])
def test_an_evaluation_waits_out_another_program_with_one_notice(bbp, monkeypatch, statement):
    write_text(words=400)
    monkeypatch.setattr(connection, "BUSY_TIMEOUT", 0)
    save_batch, pauses = measurements.save_batch, []

    def interrupted(*arguments):
        def pause(_seconds):
            pauses.append(
                statement == "BEGIN EXCLUSIVE" or query("SELECT 1 FROM trajectories")
            )  # others can still read
            if len(pauses) == 50:
                shell.rollback()

        monkeypatch.setattr(measurements, "save_batch", save_batch)
        with holding(statement) as shell, monkeypatch.context() as patch:
            patch.setattr(connection.time, "sleep", pause)
            save_batch(*arguments)

    monkeypatch.setattr(measurements, "save_batch", interrupted)
    assert bbp("eval", save_run("out", [1], blocks=3), *TEXT).stderr.count("Waiting for another program") == 1
    assert len(pauses) >= 50 and measured() == ["checkpoint-1"]


def test_ctrl_c_ends_a_wait_within_seconds(bbp):
    bbp("import", "--example")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    start = time.monotonic()
    try:
        with holding("BEGIN EXCLUSIVE"):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            assert bbp("status", fails=True).exit_code == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 10


def test_limited_patience_ends_in_a_message_and_writes_nothing(bbp):
    bbp("import", "--example")
    with holding(), pytest.raises(StoreError, match="keeps it locked"):
        write_at_once("late")
    write_at_once("late")  # which would be a duplicate otherwise


@pytest.mark.parametrize("view", VIEWS)
def test_export_holds_no_lock_while_it_writes_and_shows_one_state(bbp, monkeypatch, view):
    restore(1)
    write_at_once("migrated")
    expected, protect = bbp("export", view).stdout, export._text

    def meanwhile(name):
        with open_database(DB, patience=0) as db, transaction(db):
            db.execute("UPDATE trajectories SET name = name || '!'")
        return protect(name)

    monkeypatch.setattr(export, "_text", meanwhile)
    assert bbp("export", view).stdout == expected
    assert query("SELECT count(*) FROM trajectories WHERE name LIKE '%!!'") == [(2,)]


def test_compare_holds_no_lock_while_it_works(bbp, monkeypatch):
    bbp("import", "--example")
    shutil.copy(DB, "other.db")
    judge = compare._judge
    names = ["meanwhile"]

    def writing_judge(*arguments):
        if names:
            write_at_once(names.pop())
        return judge(*arguments)

    monkeypatch.setattr(compare, "_judge", writing_judge)
    assert json.loads(bbp("compare", "other.db", "--json").stdout)["equal"] == 180
    assert names == []


@pytest.mark.parametrize("command", [["status"], ["import", "--example", "--db", "new.db"], ["eval", "lab/model"]])
def test_an_old_sqlite_is_named_and_no_file_is_blamed(bbp, monkeypatch, command):
    restore(1)
    before = files()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    assert "uses SQLite 3.34.1, and bbp's databases need 3.37" in refusal(bbp(*command, fails=True))
    assert files() == before


WITHOUT_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
int flock(int file, int operation) { errno = ERROR; return -1; }
int fcntl64(int file, int command, void *argument) {
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) { errno = ERROR; return -1; }
    return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, "fcntl"))(file, command, argument);
}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS"])  # NFS without its lock service, and Lustre without flock
def test_a_file_system_without_locks_is_named(error):
    compiler = ["cc", "-shared", "-fPIC", f"-DERROR={error}", "-xc", "-", "-o", "unlocked.so", "-ldl"]
    subprocess.run(compiler, input=WITHOUT_LOCKS, text=True, check=True)
    restore(1)
    before, environment = files(), {**os.environ, "LD_PRELOAD": str(Path("unlocked.so").absolute())}
    for command in (["status"], ["import", "--example", "--db", "new.db"]):
        arguments = [sys.executable, "-m", "bbp", *command]
        result = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=120)
        assert "its file system has no file locks" in refusal(result)
    assert files() == before
