"""`bbp.Monitor` and `bbp.TrainerCallback`, during real training."""

import json
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import own_models as own
import pytest
import scipy.stats
import torch
from own_models import GPT, tokens
from tiny import SMALL, query, save, tiny_model, write_text
from trainers import trainer_for

from bbp import BbpError, Monitor, TrainerCallback, profile
from bbp.engine.demo import byte_tokenizer
from bbp.live import monitoring
from bbp.store import measurements


def steps(db="bbp.db"):
    return [step for (step,) in query("SELECT DISTINCT step FROM profiles ORDER BY step", db=db)]


def test_rows_equal_those_of_eval_on_the_saved_weights(bbp):
    write_text()
    monitor = Monitor(text="text.txt", tokenizer=byte_tokenizer(), windows_per_seed=2, length=24, interventions=["mlp"])
    for step in (5, 10):
        monitor.record(model := tiny_model(seed=step).train(), step)
        save(model, f"training/step{step}")
    bbp("eval", "training", "--text", "text.txt", *SMALL, "--intervention", "mlp", "--db", "saved.db")
    for view in ("window_counts", "responses"):
        rows = set(query(f"SELECT * FROM {view}"))
        assert rows == set(query(f"SELECT * FROM {view}", db="saved.db")) and rows
    assert bbp("stats", "bootstrap", "--json").stdout == bbp("stats", "bootstrap", "--json", "--db", "saved.db").stdout


def test_commands_work_on_a_run_that_is_still_training(bbp):
    monitor = Monitor(tokens(), trajectory="lr-3e-4")
    for step in range(3):
        monitor.record(GPT(step), step)
    assert Path(bbp("report").stdout.strip()).exists()
    assert "3 done" in bbp("status").stdout
    assert "recorded during training" in bbp("perturb", "matched", fails=True).stderr
    monitor.record(GPT(3), 3)
    assert query("SELECT min(stale) FROM results") == [(1,)]


def test_scalars_correlate_with_the_previous_and_first_record_also_after_a_restart():
    monitor, wide = Monitor(tokens(8)), lambda seed: tiny_model(blocks=9, seed=seed)
    found = [monitor.record(wide(step), step) for step in (0, 1)] + [Monitor(tokens(8)).record(wide(2), 2)]
    assert "bbp/rho_first" not in found[0].scalars()
    scalars, profiles = found[2].scalars(), [x["disagreement"].round(9) for x in found]
    assert scalars["bbp/rho_first"] == pytest.approx(scipy.stats.spearmanr(profiles[0], profiles[2])[0])
    assert scalars["bbp/rho_previous"] == pytest.approx(scipy.stats.spearmanr(profiles[1], profiles[2])[0])
    assert scalars["bbp/seconds"] > 0


def test_wrong_set_up_fails_at_once_and_keeps_earlier_records():
    with pytest.raises(BbpError, match="folder"):
        Monitor(tokens(), db="absent/bbp.db")
    with pytest.raises(BbpError, match="No text at"):
        Monitor(text="absent.txt", tokenizer=byte_tokenizer())
    Monitor(tokens()).record(GPT(), 7)
    with pytest.raises(BbpError, match="other tokens"):
        Monitor(tokens(seed=1))
    for begin in (lambda model: Monitor(tokens()).start(model), lambda model: Monitor(tokens()).record(model, 0)):
        with pytest.raises(BbpError, match="forward="):
            begin(own.NanoGPT())
        with pytest.raises(BbpError, match="5 blocks in float32, and this one has 6"):
            begin(tiny_model(blocks=6))
    assert steps() == [7]


def diverged(model, monkeypatch):
    model.head.bias.data[3] = torch.nan


def out_of_memory(model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    model.layers[3].register_forward_hook(fail)


@pytest.mark.parametrize(("fault", "cause"), [(diverged, "not finite"), (out_of_memory, "out of memory")])
@pytest.mark.parametrize("bad_step", [0, 1])
def test_model_that_cannot_be_measured_gives_a_warning_and_an_empty_profile(
    monkeypatch, caplog, fault, cause, bad_step
):
    monitor = Monitor(tokens())
    for step in range(3):
        model = GPT(step)
        if step == bad_step:
            fault(model, monkeypatch)
        found = monitor.record(model, step)
        assert (found.scalars()["bbp/failed"], len(found["kl"])) == ((1, 0) if step == bad_step else (0, 3))
        assert (cause in repr(found)) == (step == bad_step)
    assert cause in caplog.text
    assert steps() == [step for step in range(3) if step != bad_step]


def test_locked_database_gives_a_warning_and_the_record_is_stored_later(monkeypatch, caplog):
    monkeypatch.setattr(monitoring, "RECORD_PATIENCE", 0.01)
    monitor = Monitor(tokens())
    with closing(sqlite3.connect("bbp.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert monitor.record(GPT(), 0).blocks == [1, 2, 3]
    assert "locked" in caplog.text
    monitor.record(GPT(1), 1)
    assert steps() == [0, 1]


def test_full_disk_gives_a_warning_and_the_record_is_stored_later(monkeypatch, caplog):
    monitor, request = Monitor(tokens(40)), measurements.request
    with monkeypatch.context() as patch:
        patch.setattr(
            measurements, "request", lambda db, task: db.execute("PRAGMA max_page_count = 1") and request(db, task)
        )
        assert monitor.record(GPT(), 0).blocks == [1, 2, 3]
    assert "disk is full" in caplog.text
    assert query("SELECT count(*) FROM checkpoints") == [(0,)]
    monitor.record(GPT(1), 1)
    assert steps() == [0, 1]


@pytest.mark.parametrize("says_start", [False, True])
def test_abandoned_records_move_to_another_database(says_start, caplog):
    first, other_text = Monitor(tokens()), Monitor(tokens(seed=1), domain="other")
    for step in (10, 20, 30, 40):
        first.record(GPT(step), step)
        other_text.record(GPT(step), step)
    sql = "SELECT step, block, window, kl FROM window_counts WHERE domain = 'tokens' AND step > 20 ORDER BY 1, 2, 3"
    old, resumed = query(sql), Monitor(tokens())
    if says_start:
        resumed.start(GPT(20), 20)
    new = resumed.record(GPT(99), 35 if says_start else 30)
    assert [row[3] for row in query(sql)] == pytest.approx(list(new.per_window("kl").ravel()))
    assert query(sql, db="bbp.abandoned.db") == old
    assert query("SELECT count(DISTINCT step) FROM profiles WHERE domain = 'other'") == [(4,)]
    assert "bbp.abandoned.db" in caplog.text


def test_same_step_twice_keeps_the_later_record_and_loses_none():
    monitor, broken = Monitor(tokens()), GPT()
    diverged(broken, None)
    for model in (GPT(0), GPT(0), broken):
        monitor.record(model, 5)
    assert steps() == [5]
    assert not Path("bbp.abandoned.db").exists()
    later = monitor.record(GPT(1), torch.tensor(5))
    assert np.ravel(query("SELECT kl FROM profiles ORDER BY block")) == pytest.approx(later["kl"])
    assert steps("bbp.abandoned.db") == [5]


def test_start_without_a_step_keeps_every_record():
    Monitor(tokens()).record(GPT(), 10)
    Monitor(tokens()).start(GPT())
    assert steps() == [10]


def test_last_record_that_met_a_lock_is_stored_at_exit(monkeypatch):
    monkeypatch.setattr(monitoring, "RECORD_PATIENCE", 0.01)
    monkeypatch.setattr(monitoring.atexit, "register", (at_exit := []).append)
    monitor = Monitor(tokens())
    with closing(sqlite3.connect("bbp.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        monitor.record(GPT(), 7)
    at_exit.pop()()
    assert steps() == [7]


def test_callbacks_in_two_folders_of_one_name_keep_apart():
    for folder in ("a/out", "b/out"):
        (trainer := trainer_for([TrainerCallback(tokens())], output_dir=folder, logging_steps=3)).train()
    assert query("SELECT name FROM trajectories ORDER BY 1") == [("a-out-live",), ("b-out-live",)]
    assert {"loss", "bbp/seconds"} <= trainer.state.log_history[0].keys()


def logged(tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [file] = Path().rglob("events.out.*")
    return {x.step: x.value for x in EventAccumulator(str(file)).Reload().Scalars(tag)}


@pytest.mark.parametrize(("every", "recorded"), [(None, [3, 6]), (2, [2, 4, 6])])
def test_callback_records_and_its_values_reach_tensorboard(every, recorded):
    callback = TrainerCallback(text=write_text(), length=24, every=every)
    trainer = trainer_for([callback], report_to=["tensorboard"], logging_steps=2, bf16=True)
    trainer.train()
    stored = dict(query("SELECT step, kl FROM profiles WHERE trajectory = 'out-live' AND block = 2"))
    assert list(stored) == recorded
    assert logged("train/bbp/kl/block_02") == pytest.approx(stored)
    assert list(logged("train/loss")) == [2, 4, 6], "the Trainer's own logs go on"
    saved = type(trainer.model).from_pretrained("out/checkpoint-6")
    options = {"text": "text.txt", "tokenizer": byte_tokenizer(), "length": 24, "windows_per_seed": 1}
    assert stored[6] == pytest.approx(profile(saved, **options)["kl"][1], rel=1e-6), "not under the Trainer's autocast"


def test_callback_changes_no_weight_and_follows_a_resumed_run():
    without, monitored = trainer_for([], output_dir="plain"), trainer_for([TrainerCallback(tokens(), every=1)])
    for trainer in (without, monitored):
        torch.manual_seed(0)
        trainer.train()
    assert all(map(torch.equal, without.model.parameters(), monitored.model.parameters()))
    trainer_for([TrainerCallback(tokens(), every=5)]).train("out/checkpoint-3")
    assert (steps(), steps("bbp.abandoned.db")) == ([1, 2, 3, 5], [4, 5, 6])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [({"text": "text.txt"}, {}, "length of 64 or less"), ({"tokens": tokens()}, {"save_strategy": "no"}, "every=N")],
)
def test_callback_with_a_wrong_set_up_fails_before_the_first_step(options, arguments, message):
    write_text()
    trainer = trainer_for([TrainerCallback(**options)], **arguments)
    with pytest.raises(BbpError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_two_ranks_under_ddp_and_fsdp_give_one_processes_numbers_and_survive_a_failure():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", *torchrun, Path(__file__).parents[1] / "helpers/two_ranks.py"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    for wrapper, method, stored in (("ddp", "sweep", [0, 1, 2, 3]), ("fsdp", "hooks", [0, 3])):
        assert steps(f"{wrapper}.db") == stored
        [(environment,)] = query("SELECT DISTINCT environment FROM executions", db=f"{wrapper}.db")
        assert json.loads(environment)["method"] == method
        model = GPT()
        model.load_state_dict(torch.load(f"{wrapper}.pt"))
        alone = profile(model, tokens(), interventions=["swap", "mlp"])
        for name in ("bypass", "swap", "mlp"):
            sql = "SELECT kl FROM responses WHERE step = 3 AND intervention = ? ORDER BY block"
            assert np.ravel(query(sql, name, db=f"{wrapper}.db")) == pytest.approx(alone.of(name)["kl"], rel=1e-5)
