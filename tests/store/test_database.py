import json
from pathlib import Path

import pytest
from databases import execute
from sweeps import TEXT, measured, refusal, stored_files
from tiny import query, save, save_run, tiny_model, write_text

from bbp.errors import BbpError
from bbp.store.database import insert, job_lock, open_database, transaction

DB = Path("bbp.db")


def newer():
    with open_database(DB, create=True):
        execute("PRAGMA user_version = 99")


def damaged():
    with open_database(DB, create=True):
        pass
    DB.write_bytes(DB.read_bytes()[:200])


@pytest.fixture(scope="module")
def _model(tmp_path_factory):
    return save(tiny_model(blocks=3), tmp_path_factory.mktemp("saved") / "model")


@pytest.fixture
def model(_model):
    write_text(words=400)
    return _model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "written by a newer bbp"),
        (damaged, "it is damaged"),
        (lambda: execute("CREATE TABLE notes (text)"), "not a bbp database"),
        (lambda: DB.write_text("block,disagreement\n" * 50), "not a bbp database"),
        (lambda: DB.write_text("\n"), "not a bbp database"),
    ],
)
def test_other_files_are_refused_and_left_untouched(bbp, model, make, message):
    make()
    before = DB.read_bytes()
    for command in (["status"], ["eval", model, *TEXT], ["eval", "--study", "paper", "--dry-run"]):
        assert message in refusal(bbp(*command, fails=True))
    assert DB.read_bytes() == before
    assert stored_files() == ["bbp.db"]


def test_study_reports_an_unusable_database_once(bbp, model):
    newer()
    Path("study.toml").write_text('[[trajectory]]\nname = "t"\nruns = { a = ["model"], b = ["model"] }')
    assert "newer bbp" in refusal(bbp("eval", "--study", "study.toml", fails=True))


def test_reading_never_creates_a_database(bbp):
    assert "No database at typo.db" in refusal(bbp("status", "--db", "typo.db", fails=True))
    assert stored_files() == []


def test_empty_file_left_by_an_interrupted_start_is_taken_up(bbp, model):
    DB.touch()
    assert "is empty" in refusal(bbp("status", fails=True))
    bbp("eval", model, *TEXT)
    assert measured() == ["model"]
    assert query("PRAGMA journal_mode") == [("delete",)]  # WAL is unsafe on network file systems


def test_database_is_named_by_the_environment_and_may_have_any_name(bbp, model):
    name = "50% of #1?.db"
    bbp("eval", model, *TEXT, env={"BBP_DB": name})
    assert stored_files() == [name]
    assert "1 done" in bbp("status", "--db", name).stdout


def test_transaction_is_all_or_nothing_even_when_nested():
    with open_database(DB, create=True) as db, pytest.raises(KeyboardInterrupt), transaction(db):
        with transaction(db):
            insert(db, "trajectories", {"name": "t", "blocks": 3})
        raise KeyboardInterrupt
    assert query("SELECT * FROM trajectories") == []


def test_lock_holds_under_another_name_for_the_file_and_is_freed():
    Path("link.db").symlink_to(DB)
    with job_lock(DB), pytest.raises(BbpError, match="Another bbp"), job_lock(Path("link.db")):
        pass
    with job_lock(DB):
        pass
    assert stored_files() == ["link.db"]


def test_status_tells_done_missing_and_failed_apart(bbp):
    write_text(words=400)
    save_run("out", blocks=4)
    Path("out/checkpoint-30/model.safetensors").unlink()
    bbp("eval", "out", *TEXT, fails=True)
    execute(
        "DELETE FROM measurements WHERE window = 5 AND checkpoint_id = (SELECT id FROM checkpoints WHERE step = 20)"
    )
    lines = bbp("status").stdout.splitlines()
    assert [line.split()[2:] for line in lines[1:4]] == [
        ["checkpoint-10", "done", "bypass", "12", "0"],
        ["checkpoint-20", "missing", "bypass", "10", "2"],
        ["checkpoint-30", "failed", "bypass", "0", "12"],
    ]
    assert "has no weights" in lines[-1]
    status = json.loads(bbp("status", "--json").stdout)
    assert [(x["done"], x["missing"]) for x in status["progress"]] == [(12, 0), (10, 2), (0, 12)]
    assert [x["checkpoint"] for x in status["failures"]] == ["checkpoint-30"]


def test_status_warns_where_over_a_twentieth_of_positions_are_ambiguous(bbp, model):
    bbp("eval", model, *TEXT)
    execute("UPDATE measurements SET ambiguous = 1")
    assert "ambiguous" not in bbp("status").stderr
    execute("UPDATE measurements SET ambiguous = 2")
    assert "8% of positions are ambiguous" in bbp("status").stderr


def test_status_of_a_database_without_work(bbp):
    with open_database(DB, create=True):
        assert "0 done, 0 missing, 0 failed" in bbp("status").stdout
