"""`bbp eval --watch`"""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from sweeps import TEXT, measured, refusal, rows, watch_loads
from tiny import query, save, save_run, tiny_model, write_text
from trainers import trainer_for

from bbp.measure import evaluate, watching
from bbp.measure.checkpoints import CheckpointLoader
from bbp.store.database import job_lock


@pytest.fixture
def watch(bbp, monkeypatch):
    """Each of `events` happens during one of the watcher's pauses. After them comes Ctrl-C."""
    write_text()

    def run(*events, fails=False):
        waiting = [*events, *[lambda: None] * 3]

        def pause(_):
            if not waiting:
                raise KeyboardInterrupt
            waiting.pop(0)()

        monkeypatch.setattr(watching, "pause", pause)
        return bbp("eval", "out", "--watch", *TEXT, fails=fails)

    return run


def test_oldest_comes_first_and_a_folder_may_appear_later(watch, monkeypatch):
    loads = watch_loads(monkeypatch)
    result = watch(lambda: None, lambda: save_run("out", (30, 5, 100), blocks=3))
    assert loads == measured() == ["checkpoint-5", "checkpoint-30", "checkpoint-100"]
    assert "Measured checkpoint-100" in result.stderr


def test_half_written_checkpoint_is_waited_for(watch):
    weights = save_run("out", [1], blocks=3) / "checkpoint-1/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    result = watch(lambda: None, lambda: None, lambda: weights.write_bytes(whole))
    assert measured() == ["checkpoint-1"]
    assert "failed" not in result.stderr


def test_checkpoint_that_is_rotated_away_as_it_is_read_leaves_no_failure(bbp, watch, monkeypatch):
    save_run("out", (1, 2), blocks=3)
    fetch = CheckpointLoader.fetch

    def too_late(self, checkpoint, *arguments):
        shutil.rmtree("out/checkpoint-1", ignore_errors=True)
        return fetch(self, checkpoint, *arguments)

    monkeypatch.setattr(CheckpointLoader, "fetch", too_late)
    assert "checkpoint-1 was deleted" in watch().stderr
    assert "1 done, 0 missing, 0 failed" in bbp("status").stdout


def test_broken_checkpoint_is_reported_and_the_watch_goes_on(watch):
    save_run("out", [1], blocks=3)
    result = watch(lambda: save_run("out", [2], blocks=4), lambda: save_run("out", [3], blocks=3), fails=True)
    assert measured() == ["checkpoint-1", "checkpoint-3"]
    assert "checkpoint-2 has 4 blocks" in result.stderr.splitlines()[-1]


def test_it_stops_when_training_goes_back_and_overwrites_a_measured_checkpoint(watch):
    save_run("out", (1, 2), blocks=3)

    def resume():
        shutil.rmtree("out/checkpoint-2")
        save_run("new", (7, 8), blocks=3)
        shutil.move("new/checkpoint-7", "out/checkpoint-2")
        shutil.move("new/checkpoint-8", "out/checkpoint-3")

    result = watch(lambda: None, lambda: None, resume, fails=True)
    assert "gone back to an earlier step" in result.stderr
    assert measured() == ["checkpoint-1", "checkpoint-2"]


def test_lone_last_file_is_no_step_0_unless_nothing_follows_it(bbp, watch):
    save(model := tiny_model(blocks=3), "out").joinpath("model.safetensors").unlink()
    torch.save(model.state_dict(), "out/last.ckpt")
    bbp("eval", "out", "--watch", "--idle", "0s", *TEXT, "--db", "alone.db")
    assert measured("alone.db") == ["out"]
    result = watch(lambda: None, lambda: None, lambda: shutil.copy("out/last.ckpt", "out/step=5.ckpt"))
    bbp("eval", "out", *TEXT, "--db", "plain.db")
    assert rows() == rows("plain.db")
    assert "deleted" not in result.stderr


def test_step_whose_model_appears_later_in_a_folder_below_leaves_no_failure(bbp, watch):
    Path("out/global_step_5").mkdir(parents=True)
    torch.save({"position": 5}, "out/global_step_5/data.pt")
    watch(lambda: None, lambda: None, lambda: save(tiny_model(blocks=3), "out/global_step_5/actor/huggingface"))
    assert "1 done, 0 missing, 0 failed" in bbp("status").stdout


def test_another_job_is_waited_for(watch):
    save_run("out", [1], blocks=3)
    with ExitStack() as other:
        other.enter_context(job_lock(Path("bbp.db")))
        result = watch(lambda: None, lambda: None, other.close)
    assert measured() == ["checkpoint-1"]
    assert result.stderr.count("Waiting for another bbp") == 1


def test_backlog_is_planned_once_and_so_is_a_restart(watch, monkeypatch):
    save_run("out", range(1, 5), blocks=3)
    plans, plan = [], evaluate.Plan
    monkeypatch.setattr(evaluate, "Plan", lambda *arguments: plans.append(1) or plan(*arguments))
    watch()
    assert (len(plans), len(measured())) == (1, 4)
    assert "checkpoint-4" in watch().stdout
    assert len(plans) == 2


def test_idle_time_ends_it_and_misuse_is_refused(bbp):
    write_text()
    assert "No checkpoint was measured" in bbp("eval", "out", "--watch", "--idle", "0s", *TEXT).stderr
    assert "not a duration" in refusal(bbp("eval", "out", "--watch", "--idle", "soon", fails=True))
    assert "Give both" in refusal(bbp("eval", "out", "--idle", "5m", fails=True))
    assert "No text at" in refusal(bbp("eval", "out", "--watch", "--text", "absent.txt", fails=True))


def test_it_follows_a_real_trainer_that_keeps_only_its_last_checkpoint(bbp):
    write_text()
    command = [sys.executable, "-m", "bbp", "eval", "out", "--watch", *map(str, TEXT)]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731 (background jobs ignore it)

    class SlowTraining(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            name = f"checkpoint-{state.global_step}"
            shutil.copytree(Path("out", name), Path("kept/out", name))
            while f"Measured {name}" not in Path("watch.log").read_text():
                assert watcher.poll() is None, Path("watch.log").read_text()
                time.sleep(0.1)

    with (
        Path("watch.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=restore) as watcher,
    ):
        try:
            trainer_for([SlowTraining()], save_steps=2, save_total_limit=1).train()
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 0
    assert [x.name for x in Path("out").glob("checkpoint-*")] == ["checkpoint-6"]
    bbp("eval", "kept/out", *TEXT, "--db", "kept.db")
    assert rows() == rows("kept.db")
    assert query("SELECT * FROM failures") == []
