import shutil
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import chdir, closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from tiny import SMALL, query, save_run, write_text

from bbp.cli import main
from bbp.store.database import job_lock, open_database

HEADER = "trajectory,domain,step,block,window,positions,disagreements,kl"
FIRST = "(SELECT min(id) FROM measurements)"
NAMES = {"checkpoint_id": ("checkpoints", "name"), "partner_id": ("checkpoints", "name")}
NAMES |= {"context_id": ("contexts", "domain"), "trajectory_id": ("trajectories", "name")}
TABLES = ("trajectories", "contexts", "windows", "checkpoints", "update_sizes", "requests", "checks", "failures")


@pytest.fixture(scope="module")
def _measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    with chdir(folder):
        evaluate = ["eval", save_run("run", blocks=4), "--text", write_text(words=400), *SMALL, "--device", "cpu"]

        def run(*arguments):
            result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
            assert result.exit_code == 0, result.output

        run(*evaluate, "--per-token", "--db", "whole.db")
        run(*evaluate, "--per-token", "--shard", "0/2", "--db", "a.db")
        run(*evaluate, "--per-token", "--shard", "1/2", "--db", "b.db")
        shutil.copy("whole.db", "perturbed.db")
        run("perturb", "matched", "--scales", "1", "--device", "cpu", "--db", "perturbed.db")
    return folder


@pytest.fixture
def measured(_measured):
    """whole.db, its shards a.db and b.db, and perturbed.db, which adds an experiment."""
    for path in _measured.glob("*.db"):
        shutil.copy(path, path.name)


def execute(db, script):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(f"PRAGMA foreign_keys = ON; {script}")


def contents(db):
    """Every row, with names in place of ids."""
    found = {}
    for table in (*TABLES, "measurements"):
        columns = [
            f"(SELECT {NAMES[x][1]} FROM {NAMES[x][0]} WHERE id = t.{x})" if x in NAMES else x
            for (x,) in query("SELECT name FROM pragma_table_info(?)", table, db=db)
            if x not in ("id", "revision", "execution_id")
        ]
        if table == "measurements":
            columns.append("(SELECT fields || hex(data) FROM token_values WHERE measurement_id = t.id)")
            columns.append("(SELECT device FROM executions WHERE id = t.execution_id)")
        found[table] = sorted(query(f"SELECT {', '.join(columns)} FROM {table} t", db=db), key=repr)
    return found


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def refusal(bbp, *arguments):
    before = files()
    message = bbp("merge", *arguments, fails=True).stderr
    assert len(message.splitlines()) == 1
    assert files() == before
    return message


def imported(bbp, db, *rows, note=""):
    Path("in.csv").write_text("\n".join([HEADER, *rows]))
    bbp("import", "in.csv", "--db", db, "--note", note)
    return db


@pytest.mark.parametrize("shards", [("a.db", "b.db"), ("b.db", "a.db")])
def test_two_shards_merged_equal_one_unsharded_run(bbp, measured, shards):
    before = files()
    bbp("merge", *shards)
    assert contents("bbp.db") == contents("whole.db")
    assert query("SELECT count(*) FROM token_values") == [(3 * 2 * 6,)]
    assert files() == {**before, Path("bbp.db"): Path("bbp.db").read_bytes()}


def test_perturbations_keep_their_partners_under_new_ids(bbp, measured):
    bbp("merge", "b.db", "perturbed.db")
    assert contents("bbp.db") == contents("perturbed.db")
    partners = "SELECT DISTINCT partner_id FROM measurements ORDER BY 1"
    assert query(partners) != query(partners, db="perturbed.db")


def test_merging_again_leaves_the_bytes_alone(bbp, measured):
    others = ["a.db", "perturbed.db", imported(bbp, "i.db", "m,web,1,1,0,10,1,0.5", note="Theirs.")]
    bbp("merge", *others)
    before = files()
    bbp("merge", *others, "bbp.db", "b.db")
    assert files() == before


@pytest.mark.parametrize("table", ["contexts", "checkpoints", "windows", "measurements"])
def test_a_column_that_merge_has_never_heard_of_is_copied(bbp, measured, table):
    with open_database(Path("bbp.db"), create=True) as db:
        db.execute(f"ALTER TABLE {table} ADD COLUMN novelty TEXT")
    execute("a.db", f"ALTER TABLE {table} ADD COLUMN novelty TEXT DEFAULT 'kept'")
    bbp("merge", "a.db")
    assert query(f"SELECT DISTINCT novelty FROM {table}") == [("kept",)]


def test_an_execution_is_carried_once(bbp, measured):
    shutil.copy("whole.db", "bbp.db")
    execute("bbp.db", "DELETE FROM measurements WHERE window > 2")
    bbp("merge", "whole.db")
    assert query("SELECT * FROM executions") == query("SELECT * FROM executions", db="whole.db")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE trajectories SET dtype = 'float16'", "dtype (float32 here, float16 there)"),
        ("UPDATE trajectories SET dtype = NULL", "dtype (float32 here, imported there)"),
        ("UPDATE trajectories SET blocks = 9", "blocks (4 here, 9 there)"),
        ("UPDATE contexts SET context_sha256 = 'x', length = 9", "token ids, through length (24 here, 9 there)"),
        ("UPDATE checkpoints SET weights_sha256 = 'x'", "checkpoint-10 of run (run 0) differs in weights_sha256"),
        ("UPDATE checkpoints SET config_sha256 = 'x'", "config_sha256"),
        ("UPDATE checkpoints SET step = step + 1", "step (10 here, 11 there)"),
        ("UPDATE checkpoints SET name = step", "name (checkpoint-10 here, 10 there)"),
        (f"UPDATE measurements SET disagreements = abs(disagreements - 2) WHERE id = {FIRST}", "in disagreements"),
        (f"UPDATE measurements SET kl = kl + 0.001 WHERE id = {FIRST}", "bbp compare"),
    ],
)
@pytest.mark.parametrize("target_exists", [False, True])
def test_a_conflict_in_the_last_file_is_named_and_nothing_is_merged(bbp, measured, change, message, target_exists):
    if target_exists:
        shutil.copy("b.db", "bbp.db")
    execute("whole.db", change)
    found = refusal(bbp, "a.db", "whole.db")
    assert message in found and "whole.db" in found


def test_ours_is_kept_where_means_differ_by_rounding(bbp, measured):
    shutil.copy("whole.db", "bbp.db")
    execute("whole.db", "UPDATE measurements SET kl = kl * (1 + 1e-6)")
    before = files()
    bbp("merge", "whole.db")
    assert files() == before


def test_per_token_values_join_our_rows_and_make_results_stale(bbp, measured):
    shutil.copy("whole.db", "bbp.db")
    execute("bbp.db", "DELETE FROM token_values")
    [(revision,)] = query("SELECT revision FROM trajectories")
    bbp("merge", "whole.db")
    assert contents("bbp.db") == contents("whole.db")
    assert query("SELECT revision > ? FROM trajectories", revision) == [(1,)]


def test_analyses_are_not_carried(bbp, measured):
    bbp("stats", "persistence", "--db", "a.db")
    bbp("merge", "a.db")
    assert query("SELECT * FROM analyses") == []


@pytest.mark.parametrize("order", [("b.db", "whole.db"), ("whole.db", "b.db")])
@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM measurements WHERE window > 2",
        "DELETE FROM measurements; UPDATE checkpoints SET weights_sha256 = NULL, config_sha256 = NULL, shards = NULL",
        "DELETE FROM measurements; UPDATE checkpoints SET weights_sha256 = 'x'; UPDATE checks SET passed = 0",
        "DELETE FROM measurements; UPDATE trajectories SET dtype = 'float16'",
    ],
)
def test_a_failure_is_carried_until_another_file_has_done_the_work(bbp, measured, order, damage):
    execute("b.db", f"{damage}; INSERT INTO failures SELECT id, 'eval', '2026', 'cut short' FROM checkpoints")
    bbp("merge", "b.db", "--db", "alone.db")
    assert query("SELECT message FROM failures", db="alone.db") == [("cut short",)]
    bbp("merge", *order)
    assert contents("bbp.db") == contents("whole.db")


def test_imported_windows_add_up_and_both_credits_stay(bbp):
    imported(bbp, "bbp.db", "m,web,1,1,0,10,1,", note="Ours.")
    bbp("merge", imported(bbp, "b.db", "m,web,1,1,0,10,1,0.5", "m,web,1,1,1,10,4,1.5", note="Theirs."))
    assert query("SELECT positions, disagreements, kl FROM profiles") == [(20, 5, 1.0)]
    assert query("SELECT dtype, note FROM trajectories") == [(None, "Ours. Theirs.")]


def test_their_windows_must_agree_with_our_pooled_row(bbp):
    imported(bbp, "bbp.db", "m,web,1,1,,20,6,")
    other = imported(bbp, "b.db", "m,web,1,1,0,10,1,", "m,web,1,1,1,10,4,")
    assert "disagreements is 6 in the pooled row, but its windows give 5" in refusal(bbp, other)


def test_more_files_than_sqlite_can_attach(bbp):
    bbp("merge", *(imported(bbp, f"{step}.db", f"m,web,{step},1,,10,1,") for step in range(12)))
    assert query("SELECT count(*) FROM profiles") == [(12,)]


def test_memory_does_not_grow_with_the_blobs(bbp, measured):
    bbp("merge", "a.db", "--db", "warm.db")
    execute("whole.db", "UPDATE token_values SET data = zeroblob(300000)")  # 11 MB in all
    tracemalloc.start()
    try:
        bbp("merge", "whole.db")
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def test_a_wrong_file_or_a_busy_target_is_refused(bbp):
    imported(bbp, "a.db", "m,web,1,1,,10,1,")
    assert "No database at absent.db" in refusal(bbp, "a.db", "absent.db")
    assert "No database at in.csv" in refusal(bbp, "a.db", "in.csv")
    execute("foreign.db", "CREATE TABLE notes (text)")
    assert "foreign.db: it is not a bbp database" in refusal(bbp, "a.db", "foreign.db")
    assert "itself" in refusal(bbp, "a.db", "--db", "a.db")
    with job_lock(Path("bbp.db")):
        assert "Another bbp" in refusal(bbp, "a.db")


def test_a_full_disk_is_blamed_on_the_target_and_leaves_nothing(measured):
    execute("whole.db", "UPDATE token_values SET data = zeroblob(300000)")
    before = files()
    command = ["sh", "-c", 'ulimit -f 2000; exec "$0" -m bbp merge whole.db', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.startswith("Error: Cannot use bbp.db: the disk is full")
    assert files() == before


def pruning_results(db):
    return sorted(query("SELECT * FROM results WHERE analysis = 'prune'", db=db), key=repr)


def test_pruning_results_are_carried_and_stay_as_current_as_they_were(bbp, _measured):
    source = [_measured / "run/checkpoint-10", "--text", _measured / "text.txt", *SMALL]
    for drop in (1, 2):
        bbp("prune", *source, "--drop", drop, "--db", f"{drop}.db")
    bbp("merge", imported(bbp, "other.db", "m,web,1,1,,10,1,"), "1.db")
    assert pruning_results("bbp.db") == pruning_results("1.db") != []
    before = files()
    assert not bbp("merge", "1.db").stderr
    assert files() == before

    bbp("merge", "2.db")
    assert pruning_results("bbp.db") == pruning_results("1.db")
    execute("1.db", "UPDATE trajectories SET revision = revision + 1")
    bbp("merge", "1.db", "--db", "stale.db")
    assert query("SELECT DISTINCT stale FROM results", db="stale.db") == [(1,)]
    bbp("merge", "2.db", "--db", "stale.db")
    assert pruning_results("stale.db") == pruning_results("2.db")

    bbp(
        "eval",
        _measured / "run/checkpoint-20",
        *source[1:],
        "--trajectory",
        query("SELECT name FROM trajectories", db="2.db")[0][0],
        "--db",
        "2.db",
    )
    assert "pruning results" in bbp("forget", "--checkpoint", "checkpoint-10", "--yes", "--db", "2.db").stdout
    assert pruning_results("2.db") == []


@pytest.mark.parametrize("order", [("a.db", "whole.db"), ("whole.db", "a.db")])
def test_a_final_model_stays_last_though_each_side_gave_it_another_step(bbp, measured, order):
    final = "UPDATE checkpoints SET name = 'final', placement = 'final', step = {} WHERE step = 30"
    execute("a.db", final.format(11))
    execute("whole.db", final.format(21))
    bbp("merge", *order)
    assert contents("bbp.db") == contents("whole.db")
