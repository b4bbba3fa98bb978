import json
from pathlib import Path

import pytest
from databases import execute
from sweeps import TEXT, measured, refusal, rows
from tiny import query, save_run, write_text

from bbp.store.database import job_lock

HEADER = "trajectory,run,domain,step,block,positions,disagreements"


@pytest.fixture
def imported(bbp):
    lines = [
        f"{name},{run},web,{step},{block},100,{step + block**2}"
        for name in "mn"
        for run in "ab"
        for step in (1, 2, 30)
        for block in (1, 2, 3)
    ]
    Path("in.csv").write_text("\n".join([HEADER, *lines]))
    bbp("import", "in.csv")


def stored():
    return set(query("SELECT trajectory, run, step FROM profiles"))


@pytest.mark.parametrize(
    ("arguments", "runs", "steps"),
    [
        ([], "ab", (1, 2, 30)),
        (["--run", "a"], "a", (1, 2, 30)),
        (["--checkpoint", "step2"], "ab", (2,)),
        (["--run", "b", "--checkpoint", "step3*", "--checkpoint", "step1"], "b", (1, 30)),
    ],
)
def test_exactly_what_was_announced_goes(bbp, imported, arguments, runs, steps):
    bbp("stats", "persistence")
    before = stored()
    said = bbp("forget", "--trajectory", "m", *arguments, input="y\n").stdout
    assert stored() == before - {("m", run, step) for run in runs for step in steps}
    assert f"{3 * len(runs) * len(steps)} measurements" in said and f"step{steps[0]}" in said
    assert query("SELECT DISTINCT trajectory FROM results WHERE NOT stale") == [("n",)]
    assert query("SELECT count(*) FROM trajectories") == [(2 if arguments else 1,)]
    assert query("PRAGMA foreign_key_check") == []


@pytest.mark.parametrize(
    ("arguments", "answer", "message"),
    [
        (["--trajectory", "m"], "n\n", "Nothing was forgotten"),
        (["--trajectory", "m"], "\n", "Nothing was forgotten"),
        (["--trajectory", "m"], "", "add --yes"),
        (["--yes"], "", "Say what to forget"),
        (["--yes", "--run", "a"], "", "Name a trajectory"),
        (["--yes", "--trajectory", ""], "", "No trajectory"),
        (["--yes", "--trajectory", "m", "--run", ""], "", "has no run"),
        (["--yes", "--trajectory", "m", "--checkpoint", "step1", "--checkpoint", "step3"], "", "like 'step3'"),
        (["--yes", "--failures", "--db", "absent.db"], "", "No database"),
    ],
)
def test_nothing_goes_without_a_clear_choice_and_consent(bbp, imported, arguments, answer, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in bbp("forget", *arguments, input=answer, fails=True).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_nothing_goes_under_a_running_job(bbp, imported):
    with job_lock(Path("bbp.db")):
        assert "Another bbp" in refusal(bbp("forget", "--trajectory", "m", "--yes", fails=True))


def test_forgetting_failures_keeps_every_profile_and_leaves_nothing_missing(bbp):
    write_text(words=400)
    save_run("out", blocks=3)
    Path("out/checkpoint-30/model.safetensors").unlink()
    bbp("eval", "out", *TEXT, fails=True)
    Path("out/checkpoint-10/model.safetensors").unlink()  # after its profile was stored
    bbp("perturb", "matched", "--scales", "1", fails=True)
    before = rows()
    assert "matched at checkpoint-10" in bbp("forget", "--failures", "--checkpoint", "*-10", "--yes").stdout
    assert query("SELECT job FROM failures") == [("eval",)]
    bbp("forget", "--failures", "--yes")
    status = json.loads(bbp("status", "--json").stdout)
    assert status["failures"] == [] and [x["missing"] for x in status["progress"]] == [0, 0]
    assert rows() == before
    assert "no such failure" in bbp("forget", "--failures").stderr


def test_a_half_measured_checkpoint_does_not_show_as_done_once_its_failure_is_forgotten(bbp):
    write_text(words=400)
    bbp("eval", save_run("out", (10,), blocks=3), *TEXT)
    execute("DELETE FROM measurements WHERE window > 3; INSERT INTO failures VALUES (1, 'eval', '2026', 'deleted')")
    bbp("forget", "--failures", "--yes")
    assert "0 done, 1 missing, 0 failed" in bbp("status").stdout


def test_a_forgotten_checkpoint_takes_its_pair_along_and_may_return_with_other_weights(bbp):
    write_text(words=400)
    bbp("eval", save_run("out", (10, 20), blocks=3), *TEXT)
    bbp("perturb", "matched", "--scales", "1")
    assert "bbp forget" in refusal(bbp("eval", save_run("out", (20,), seed=1, blocks=3), *TEXT, fails=True))
    said = bbp("forget", "--checkpoint", "checkpoint-20", "--yes").stdout
    assert "18 measurements" in said and "perturbations of checkpoint-10" in said
    assert query("SELECT checkpoint, intervention FROM responses") == [("checkpoint-10", "bypass")]
    bbp("eval", "out", *TEXT)
    assert measured() == ["checkpoint-10", "checkpoint-20"]
