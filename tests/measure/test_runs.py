"""Which trajectory a folder belongs to, and what it keeps from earlier calls."""

import shutil
from pathlib import Path

import pytest
from sweeps import TEXT, measured, refusal, rows, watch_loads
from tiny import query, save, save_run, tiny_model, write_text


@pytest.fixture(autouse=True)
def _text(_own_folder):
    write_text()


def trajectories():
    return [name for (name,) in query("SELECT name FROM trajectories ORDER BY 1")]


def test_unrelated_folders_of_one_name_are_joined_only_on_the_users_word(bbp):
    save_run("A/out", (0, 100, 200), blocks=3)
    save_run("B/out", (300,), seed=1, blocks=3)
    shutil.copytree("A/out/checkpoint-0", "B/out/checkpoint-0")  # the same initial weights prove nothing
    bbp("eval", "A/out", "--exclude", "*-100", *TEXT)
    before = rows()
    for source in ("B/out/checkpoint-300", "B/out"):
        assert "add --trajectory out" in refusal(bbp("eval", source, *TEXT, fails=True))
    assert rows() == before
    Path("link").symlink_to("A")
    bbp("eval", "link/out/checkpoint-100", *TEXT)
    bbp("eval", "B/out", "--run", "2", *TEXT)
    bbp("eval", "B/out", "--trajectory", "out", *TEXT)
    assert query("SELECT run, count(*) FROM checkpoints GROUP BY 1") == [("0", 4), ("2", 2)]


def test_a_fork_under_the_same_name_is_not_joined(bbp):
    bbp("eval", save_run("A/out", (10, 20), blocks=3), *TEXT)
    shutil.copytree("A/out/checkpoint-10", save_run("B/out", (25,), seed=1, blocks=3) / "checkpoint-10")
    assert "nothing shows" in refusal(bbp("eval", "B/out", *TEXT, fails=True))


@pytest.mark.parametrize("new", ["elsewhere/out", "renamed"])
def test_a_moved_folder_continues_its_trajectory(bbp, monkeypatch, new):
    bbp("eval", save_run("out", (10, 20), blocks=3), *TEXT)
    Path("elsewhere").mkdir()
    Path("out").rename(new)
    loads = watch_loads(monkeypatch)
    bbp("eval", save_run(new, (30,), blocks=3), *TEXT)
    bbp("eval", save_run(new, (40,), blocks=3) / "checkpoint-40", *TEXT)
    bbp("eval", Path(new).rename("again"), *TEXT)
    assert trajectories() == ["out"]
    assert loads == ["checkpoint-30", "checkpoint-40"]
    bbp("perturb", "matched", "--scales", "1")  # which finds the files where they are now


def test_a_renamed_model_is_not_measured_twice(bbp):
    bbp("eval", save(tiny_model(blocks=3), "model"), *TEXT)
    before = rows()
    Path("model").rename("renamed")
    for _ in range(2):
        assert "holds trajectory model" in bbp("eval", "renamed", *TEXT).stderr
    assert rows() == before


def test_other_weights_under_the_same_checkpoint_names_are_another_trajectory(bbp):
    bbp("eval", save_run("first", (10, 20), blocks=3), *TEXT)
    shutil.rmtree("first")
    bbp("eval", save_run("second", (10, 20), seed=1, blocks=3), *TEXT)
    assert trajectories() == ["first", "second"]
    assert "same weights" not in bbp("status").stderr


def test_a_copy_or_a_named_trajectory_stays_apart_and_counts_once(bbp):
    bbp("eval", save_run("out", (10, 20), blocks=3), *TEXT)
    bbp("eval", shutil.copytree("out", "copy"), *TEXT)
    bbp("eval", Path("out").rename("moved"), "--trajectory", "mine", *TEXT)
    assert trajectories() == ["copy", "mine", "out"]
    bbp("stats", "summary")
    sql = "SELECT coalesce(note, method) FROM results WHERE analysis = 'summary' AND name IN (?, ?)"
    assert set(query(sql, "left_out", "endpoint_change")) == {
        ("copy, which has the weights of out",),
        ("mine, which has the weights of out",),
        ("median and range over 1 combinations, of out",),
        ("median and range over 1 trajectories, of out",),
    }


def test_a_run_goes_on_in_its_stored_dtype_unless_another_is_asked_for(bbp):
    save_run("out", (10, 20), blocks=3)
    bbp("eval", "out", "--dtype", "bfloat16", *TEXT, "--db", "whole.db")
    bbp("eval", "out/checkpoint-10", "--dtype", "bfloat16", *TEXT)
    assert "dtype bfloat16, not float32" in refusal(bbp("eval", "out", "--dtype", "float32", *TEXT, fails=True))
    assert measured() == ["checkpoint-10"]
    assert "Going on in bfloat16" in bbp("eval", "out", *TEXT).stderr
    assert rows() == rows("whole.db")
