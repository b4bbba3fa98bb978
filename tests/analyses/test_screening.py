"""Checkpoints that are no evidence of what training does: untrained ones, copies and mislabelled ones."""

import shutil
from pathlib import Path

import pytest
from databases import execute
from sweeps import TEXT
from tiny import query, save, save_run, tiny_model, write_text

from bbp.analyse import analyse, figure, read_run


@pytest.fixture(autouse=True)
def _text():
    write_text()


def change(**options):
    return [x["estimate"] for x in analyse("persistence", **options) if x["name"] == "endpoint_change"]


def change_between(first, last, run="0"):
    sql = "SELECT avg(disagreement) FROM profiles WHERE step = ? AND run = ?"
    return [pytest.approx(query(sql, last, run)[0][0] - query(sql, first, run)[0][0])]


def trained_from(step):
    execute(
        f"""UPDATE measurements SET intact_nll = 2
        WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE step >= {step})"""
    )


def test_changes_are_counted_from_the_first_trained_checkpoint_if_two_remain(bbp):
    bbp("eval", save_run("out", (0, 1, 20, 30)), *TEXT)
    trained_from(30)
    assert change() == change_between(0, 30)
    trained_from(20)
    assert change() == change_between(20, 30)
    assert change(untrained=True) == change_between(0, 30)
    assert len([x for x in analyse("health") if x["name"] == "loss"]) == len(read_run().steps) == 4
    assert "Left out: checkpoint-0, which predicts no better" in bbp("table", "--intervals").stdout
    assert "Left out" not in bbp("table", "--untrained").stdout
    assert "checkpoint-20  checkpoint-30" in bbp("perturb", "matched", "--scales", 1).stdout
    assert {x["note"] for x in analyse("matched") if x["name"] == "perturbed"} == {
        "checkpoint-30 against checkpoint-20"
    }
    for name in ("residual", "matched"):  # these name checkpoints of their own
        figure(name)


def test_the_same_model_counts_once_whatever_its_files_are(bbp):
    save_run("out", (10,))
    model = tiny_model().half()
    save(model, "out/checkpoint-20"), save(model.float(), "out/checkpoint-30")
    shutil.copytree("out/checkpoint-10", "out/checkpoint-40")
    bbp("eval", "out", *TEXT)
    assert change() == change_between(10, 20)
    assert [x["note"] for x in analyse("persistence") if x["name"] == "left_out"] == [
        "checkpoint-30, whose weights are identical to those of checkpoint-20",
        "checkpoint-40, whose weights are identical to those of checkpoint-10",
    ]


def test_a_copy_of_a_run_is_no_replicate_but_runs_may_share_their_start(bbp):
    for run, seed in (("a", 1), ("b", 2), ("c", 1)):
        shutil.copytree(save(tiny_model(), "start"), save_run(run, (10,), seed=seed) / "checkpoint-0")
        bbp("eval", run, *TEXT, "--trajectory", "t", "--run", run)
    assert change() == change_between(0, 10, "a") + change_between(0, 10, "b")
    assert {x["estimate"] for x in analyse("replicates") if x["name"] == "runs"} == {2}


@pytest.mark.parametrize(("sharing", "first"), [((10,), 20), ((20,), 10)])
def test_a_shard_of_a_later_checkpoint_is_left_out_unless_it_may_be_frozen(bbp, sharing, first):
    for step in (10, 20, 30):
        save(tiny_model(seed=step), f"out/checkpoint-{step}", max_shard_size="60KB")
    for step in sharing:
        shutil.copy(min(Path("out/checkpoint-30").glob("model-*")), f"out/checkpoint-{step}")
    bbp("eval", "out", *TEXT)
    assert change() == change_between(first, 30)
