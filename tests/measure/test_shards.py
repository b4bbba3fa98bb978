import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from sweeps import TEXT, measured, rows, stored_files
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.errors import BbpError
from bbp.evaluate import evaluate
from bbp.inputs.launchers import Shard, parse_shard

SHARDS = ["bbp.shard-0-of-2.db", "bbp.shard-1-of-2.db"]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    write_text()
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name in (
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "GROUP_WORLD_SIZE",
        ):
            monkeypatch.delenv(name)


def array(task, first, last, step=1, count=None):
    values = {"ID": task, "MIN": first, "MAX": last, "STEP": step, "COUNT": count or len(range(first, last + 1, step))}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def ranks(rank, local, count):
    return {"RANK": str(rank), "LOCAL_RANK": str(local), "WORLD_SIZE": str(count)}


def srun(rank, local, count):
    values = {"PROCID": rank, "LOCALID": local, "NTASKS": 64, "STEP_ID": 0, "STEP_NUM_TASKS": count}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def assert_shards_add_up_to_the_whole(bbp):
    assert sorted(row for db in SHARDS for row in rows(db)) == sorted(rows())
    bbp("merge", *SHARDS, "--db", "merged.db")
    assert rows("merged.db") == rows()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (array(0, 0, 7), Shard(0, 8)),
        (array(4, 1, 4), Shard(3, 4)),
        (array(20, 10, 40, step=10), Shard(1, 4)),
        (ranks(5, 1, 8), Shard(5, 8, gpu=1)),
        (array(2, 0, 2) | ranks(1, 1, 4), Shard(9, 12, gpu=1)),
        (array(1, 0, 2) | srun(3, 1, 4), Shard(7, 12, gpu=1)),
        (array(1, 0, 2) | srun(0, 0, 4), Shard(4, 12, gpu=0)),
        (array(1, 0, 2) | srun(0, 0, 1), Shard(1, 3)),
        (array(1, 0, 2) | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, Shard(1, 3)),  # the batch script itself
        (srun(2, 0, 3), Shard(2, 3, gpu=0)),
        (srun(1, 0, 2) | ranks(5, 1, 8) | {"GROUP_WORLD_SIZE": "2"}, Shard(5, 8, gpu=1)),
        (srun(1, 0, 2) | ranks(1, 1, 4) | {"GROUP_WORLD_SIZE": "1"}, Shard(5, 8, gpu=1)),  # --standalone on each node
        (array(0, 0, 0), Shard(0, 1)),
        (array(3, 3, 3), "from --array=3 alone"),
        (array(3, 3, 3) | ranks(1, 1, 4), "from --array=3 alone"),
        (ranks(2, 0, 2), "process 2 of 2"),
        (array(3, 1, 7, count=3), "without gaps"),
        (ranks("x", 0, 2), "RANK is not a number"),
        ({}, "found neither"),
    ],
)
def test_auto_reads_the_launchers_environment(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, Shard):
        assert parse_shard("auto") == expected
    else:
        with pytest.raises(BbpError, match=expected):
            parse_shard("auto")


@pytest.mark.parametrize("part", [array(0, 0, 0), array(3, 3, 3), array(3, 2, 3), array(5, 3, 5, step=2)])
def test_resubmitted_part_of_an_array_is_refused_before_any_work(bbp, part):
    Path("bbp.shard-1-of-8.db").touch()
    result = bbp("eval", "out", *TEXT, "--shard", "auto", env=part, fails=True)
    assert "Submit the whole array again" in result.stderr
    assert stored_files() == ["bbp.shard-1-of-8.db"]


def test_smaller_array_may_be_new_work_and_gets_a_warning(monkeypatch, caplog):
    Path("bbp.shard-1-of-8.db").touch()
    for name, value in array(1, 0, 3).items():
        monkeypatch.setenv(name, value)
    assert parse_shard("auto").database(Path("other.db")).name == "other.shard-1-of-4.db"
    assert caplog.messages == []
    assert parse_shard("auto").database(Path("bbp.db")).name == "bbp.shard-1-of-4.db"
    assert "databases of 8 shards" in caplog.text


@pytest.mark.parametrize("text", ["2/2", "1", "0/0", "-1/2", "a/b"])
def test_impossible_shard_is_refused(text):
    with pytest.raises(BbpError, match="I from 0 to N-1"):
        parse_shard(text)


def test_shards_add_up_and_can_be_run_again_without_steps_in_the_names(bbp):
    sources = [save(tiny_model(blocks=3, seed=seed), name) for seed, name in enumerate(["base", "tuned", "aligned"])]
    bbp("eval", *sources, *TEXT)
    for _ in range(2):
        bbp("eval", *sources, *TEXT, "--shard", "0/2")
        bbp("eval", *sources, *TEXT, "--shard", "auto", env=array(2, 1, 2))
    assert [measured(db) for db in SHARDS] == [["base", "aligned"], ["tuned"]]
    assert_shards_add_up_to_the_whole(bbp)


def test_named_database_is_used_as_it_is_except_with_auto(bbp):
    save_run("out", [1], blocks=3)
    bbp("eval", "out", *TEXT, "--shard", "1/3", "--db", "mine.db")
    bbp("eval", "out", *TEXT, "--shard", "auto", "--db", "mine.db", env=array(2, 0, 2))
    assert stored_files() == ["mine.db", "mine.shard-2-of-3.db"]
    assert rows("mine.db") == []  # more shards than checkpoints


def test_run_that_fails_in_one_shard_does_not_shift_the_later_shares(bbp):
    for seed, name in enumerate("ab"):
        save_run(f"runs/{name}", seed=seed, blocks=3)
    Path("study.toml").write_text("".join(f'[[trajectory]]\nname = "{x}"\nsources = ["runs/{x}"]\n' for x in "ab"))
    bbp("eval", "--study", "study.toml", *SMALL, "--shard", "0/2")
    shutil.rmtree("runs/a")
    bbp("eval", "--study", "study.toml", *SMALL, "--shard", "1/2", fails=True)
    shares = [query("SELECT step FROM profiles WHERE trajectory = 'b' ORDER BY step", db=db) for db in SHARDS]
    assert shares == [[(20,)], [(10,), (30,)]]


def test_study_after_merging_runs_only_the_perturbations(bbp):
    save_run("out", [1, 2], blocks=3)
    Path("study.toml").write_text('[[trajectory]]\nname = "t"\nsources = ["out"]\nperturbations = ["matched"]')
    command = ["eval", "--study", "study.toml", *SMALL]
    for index in (0, 1):
        assert "Shards leave out the perturbations" in bbp(*command, "--shard", f"{index}/2").stderr
    bbp("merge", *SHARDS)
    merged = query("SELECT * FROM measurements")
    bbp(*command)
    assert query("SELECT * FROM measurements WHERE intervention = 'bypass'") == merged
    assert query("SELECT count(*) FROM responses WHERE intervention = 'matched'") == [(2 * 4,)]


def test_torchrun_ranks_add_up_even_though_one_has_a_failed_checkpoint(bbp):
    save_run("out", [1, 2, 3, 4], blocks=3)
    Path("out/checkpoint-3/model.safetensors").unlink()
    command = ["eval", "out", *TEXT, "--run", "seed1", "--device", "cpu"]
    bbp(*command, fails=True)
    # Rank 1 starts only once rank 0 has said that it is finished, when torchrun would otherwise kill it.
    Path("launch.py").write_text(
        "import os, runpy\n"
        "if os.environ['RANK'] == '1':\n"
        "    import torch.distributed as d, bbp.engine.passes.sweep\n"
        "    d.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])).wait(['bbp/0/0'])\n"
        "runpy.run_module('bbp')\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    # Without the --, torchrun takes --run for an abbreviation of its own --run-path.
    arguments = [sys.executable, "-m", *torchrun, "-m", "launch", "--", *command, "--shard", "auto"]
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    assert result.returncode != 0
    assert "checkpoint-3 failed" in result.stderr
    assert [measured(db) for db in SHARDS] == [["checkpoint-1"], ["checkpoint-2", "checkpoint-4"]]
    assert_shards_add_up_to_the_whole(bbp)


@pytest.mark.parametrize("kind", [str, Path])
def test_python_shards_write_where_the_command_does_whether_the_database_is_a_path_or_a_string(kind):
    model, settings = save(tiny_model(blocks=3), "model"), {"texts": {"text": write_text()}, "length": 8}
    for name in ("bbp.db", "named.db"):
        evaluate(model, db=kind(name), shard="0/2", **settings)
    assert sorted(path.name for path in Path().glob("*.db")) == [SHARDS[0], "named.db"]
