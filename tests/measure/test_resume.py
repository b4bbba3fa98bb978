"""Running the same command again does what is missing, and nothing else."""

import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from sweeps import TEXT, WITHOUT_TORCH, in_new_process, measured, other_tokenizer, rows, watch_loads
from tiny import query, save, save_run, tiny_model, write_text

from bbp.inputs.checkpoints import checksums
from bbp.store import measurements
from bbp.store.connection import PatientConnection

COMMAND = ["eval", "out", *TEXT, "--batch-size", 2]
BATCH = 2 * 2  # rows: two blocks on two windows

# Killed with the fifth batch half inserted, and spilled into the file so that the journal is needed.
KILL = """
import os, signal
from bbp.store import measurements

insert, count = measurements.insert, 0

def insert_and_die(db, table, row):
    global count
    count += table == "measurements"
    if count == 19:
        db.execute("PRAGMA cache_size = 1")
        db.execute("CREATE TABLE ballast AS SELECT zeroblob(1000000)")
        os.kill(os.getpid(), signal.SIGKILL)
    return insert(db, table, row)

measurements.insert = insert_and_die
"""


@pytest.fixture(autouse=True)
def _run():
    write_text()
    save_run("out", blocks=4)


def assert_resumes_to_an_uninterrupted_result(bbp, *options):
    assert query("PRAGMA integrity_check") == [("ok",)]
    kept = query("SELECT * FROM measurements")
    bbp(*COMMAND, *options)
    bbp(*COMMAND, *options, "--db", "whole.db")
    assert query("SELECT * FROM measurements")[: len(kept)] == kept
    assert rows() == rows("whole.db")
    assert len(rows()) == 3 * 2 * 6


def before_each_row(monkeypatch, action):
    insert, seen = measurements.insert, []

    def watched(db, table, row):
        if table == "measurements":
            action(db, len(seen))
            seen.append(row)
        return insert(db, table, row)

    monkeypatch.setattr(measurements, "insert", watched)


def test_kill_9_loses_only_the_batch_at_work(bbp):
    assert in_new_process(KILL, *COMMAND).returncode == -signal.SIGKILL
    assert Path("bbp.db-journal").exists()
    assert "1 done, 2 missing, 0 failed" in bbp("status").stdout
    assert len(rows()) == 4 * BATCH
    assert_resumes_to_an_uninterrupted_result(bbp)


def test_ctrl_c_loses_only_the_batch_at_work(bbp, monkeypatch):
    with monkeypatch.context() as patch:
        before_each_row(patch, lambda _, count: count == BATCH + 2 and signal.raise_signal(signal.SIGINT))
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        try:
            result = bbp(*COMMAND, fails=True)
        finally:
            signal.signal(signal.SIGINT, handler)
    assert result.exit_code == 130
    assert "run the same command" in result.stderr
    assert len(rows()) == BATCH
    assert measured() == []  # part of a profile is no profile
    assert_resumes_to_an_uninterrupted_result(bbp)


def test_full_disk_stops_with_advice_and_keeps_whole_batches(bbp, monkeypatch):
    with monkeypatch.context() as patch:
        before_each_row(patch, lambda db, count: count == BATCH and db.execute("PRAGMA max_page_count = 1"))
        result = bbp(*COMMAND, "--per-token", fails=True)
    assert "the disk is full. Free some space" in result.stderr
    assert len(rows()) in range(BATCH, 9 * BATCH, BATCH)
    assert_resumes_to_an_uninterrupted_result(bbp, "--per-token")


def test_finished_rerun_reads_no_weights_imports_no_torch_and_writes_nothing(bbp):
    first = bbp(*COMMAND)
    before = Path("bbp.db").read_bytes(), Path("bbp.db").stat().st_mtime_ns
    no_hashing = "from bbp.inputs.checkpoints import checksums; del checksums.Hasher._checksum"
    assert hasattr(checksums.Hasher, "_checksum")
    rerun = in_new_process(f"{WITHOUT_TORCH}\n{no_hashing}", *COMMAND)
    assert (rerun.returncode, rerun.stdout) == (0, first.stdout), rerun.stderr
    assert (Path("bbp.db").read_bytes(), Path("bbp.db").stat().st_mtime_ns) == before


def test_ends_come_first_and_a_new_checkpoint_costs_one_checkpoint(bbp, monkeypatch):
    loads = watch_loads(monkeypatch)
    bbp(*COMMAND)
    assert loads == ["checkpoint-10", "checkpoint-30", "checkpoint-20"]
    shutil.rmtree("out/checkpoint-10")  # Trainer keeps only the latest
    save_run("out", [40], blocks=4)
    bbp(*COMMAND)
    assert loads[3:] == ["checkpoint-40"]
    assert len(measured()) == 4


def test_per_token_values_can_be_added_later(bbp, monkeypatch):
    bbp(*COMMAND)
    before = rows()
    assert query("SELECT count(*) FROM token_values") == [(0,)]
    bbp(*COMMAND, "--per-token")
    assert rows() == before
    loads = watch_loads(monkeypatch)
    bbp(*COMMAND)
    bbp(*COMMAND, "--per-token")
    assert query("SELECT count(*) FROM token_values") == [(len(before),)]
    assert loads == []


def replace_in(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "options", "named"),
    [
        (lambda: save(tiny_model(blocks=4, seed=7), "out/checkpoint-10"), [], "weights of checkpoint-10 changed"),
        (lambda: replace_in("out/checkpoint-10/config.json", "silu", "gelu"), [], "config.json of checkpoint-10"),
        (lambda: write_text(seed=1), [], "another text"),
        (other_tokenizer, ["--tokenizer", "tokens"], "another tokenizer"),
        (None, ["--dtype", "bfloat16"], "dtype float32, not bfloat16"),
        (None, ["--length", 20], "measured with --length 24"),
        (None, ["--windows-per-seed", 3], "measured with --windows-per-seed 2"),
        (None, ["--text-seeds", "1,2,3"], "measured with --text-seeds 11,23,37"),
    ],
)
def test_change_under_a_measured_name_is_refused_by_name(bbp, change, options, named):
    bbp(*COMMAND, "--match", "*-10")
    before = Path("bbp.db").read_bytes()
    if change:
        change()
    message = bbp("eval", "out", "--text", "text.txt", *options, fails=True).stderr.splitlines()[-1]
    assert named in message
    assert "--trajectory or --db" in message
    assert Path("bbp.db").read_bytes() == before


def test_moving_or_saving_again_is_no_change(bbp, monkeypatch):
    bbp(*COMMAND, "--match", "*-10")
    shutil.rmtree("out")
    save(tiny_model(blocks=4, seed=10), "moved/out/checkpoint-10", max_shard_size="40KB")
    Path("text.txt").write_bytes(Path("text.txt").read_text().encode("utf-16"))
    loads = watch_loads(monkeypatch)
    bbp("eval", "moved/out", *TEXT)
    assert loads == []
    assert query("SELECT source FROM checkpoints") == [(str(Path("moved/out/checkpoint-10").absolute()),)]


def test_settings_may_change_while_nothing_is_measured(bbp):
    bbp(*COMMAND, "--dtype", "bfloat16", "--length", 20, "--max-memory", "1kB", fails=True)
    bbp(*COMMAND, "--match", "*-10")
    assert measured() == ["checkpoint-10"]


def test_others_can_read_during_a_run_but_a_second_evaluation_is_refused(bbp, monkeypatch):
    seen, inserted, commit = [], [], PatientConnection.commit

    def commit_and_look(connection):
        commit(connection)
        if inserted and not seen:
            reader = sqlite3.connect("bbp.db", timeout=0)
            seen.append(reader.execute("SELECT count(*) FROM window_counts").fetchone()[0])
            reader.close()
            seen.extend(in_new_process(WITHOUT_TORCH, *command) for command in (["status"], COMMAND))

    before_each_row(monkeypatch, lambda _, count: inserted.append(count))
    monkeypatch.setattr(PatientConnection, "commit", commit_and_look)
    bbp(*COMMAND)
    count, status, second = seen
    assert count == BATCH
    assert "0 done, 3 missing" in status.stdout
    assert second.returncode == 1
    assert second.stderr.startswith("Error: Another bbp is adding measurements")
    assert len(measured()) == 3
