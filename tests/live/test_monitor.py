"""`bbp.Monitor` and `bbp.TrainerCallback`, during real training."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import own_models as own
import pytest
import scipy.stats
import torch
from own_models import GPT, drifted, tokens
from tiny import SMALL, query, save, tiny_model, write_text
from trainers import trainer_for

from bbp import BbpError, Monitor, TrainerCallback, profile
from bbp.engine.loading.demo import byte_tokenizer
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
    monitor, wide = Monitor(tokens(8)), lambda steps: drifted(tiny_model(blocks=9), steps)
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
    assert "locked" in caplog.text and "will try again" in caplog.text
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
        first.record(drifted(GPT(), step), step)
        other_text.record(drifted(GPT(), step), step)
    sql = "SELECT step, block, window, kl FROM window_counts WHERE domain = 'tokens' AND step > 20 ORDER BY 1, 2, 3"
    old, resumed = query(sql), Monitor(tokens())
    if says_start:
        resumed.start(drifted(GPT(), 20), 20)
    new = resumed.record(drifted(drifted(GPT(), 20), 10, seed=1), 35 if says_start else 30)
    assert [row[3] for row in query(sql)] == pytest.approx(list(new.per_window("kl").ravel()))
    assert query(sql, db="bbp.abandoned.db") == old
    assert query("SELECT count(DISTINCT step) FROM profiles WHERE domain = 'other'") == [(4,)]
    assert "bbp.abandoned.db" in caplog.text


def test_same_step_twice_loses_no_record():
    monitor, broken = Monitor(tokens()), GPT()
    diverged(broken, None)
    for model in (GPT(0), GPT(0), broken):
        monitor.record(model, 5)
    assert steps() == [5]
    assert not Path("bbp.abandoned.db").exists()
    later = monitor.record(GPT(1), torch.tensor(5))
    stored = np.reshape(query("SELECT kl FROM profiles ORDER BY trajectory, block"), (2, -1))
    np.testing.assert_allclose(stored, [profile(GPT(0), tokens())["kl"], later["kl"]], rtol=1e-6)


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
    names = [name for (name,) in query("SELECT name FROM trajectories")]
    assert len(names) == 2 and all(re.fullmatch("out-[0-9a-f]{6}-live", name) for name in names)
    assert [(x["step"], "loss" in x, "bbp/seconds" in x) for x in trainer.state.log_history[:2]] == [
        (3, False, True),
        (3, True, False),
    ]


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
    [
        ({"text": "text.txt", "length": 65}, {}, "length=64 or less"),
        ({"tokens": tokens()}, {"save_strategy": "no"}, "every=N"),
    ],
)
def test_callback_with_a_wrong_set_up_fails_before_the_first_step(options, arguments, message):
    write_text()
    trainer = trainer_for([TrainerCallback(**options)], **arguments)
    with pytest.raises(BbpError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_record_that_is_dropped_does_not_promise_another_try(caplog):
    monitor = Monitor(tokens())
    monitor.record(GPT(), 0)
    monitor.record(tiny_model(blocks=6), 1)
    assert "could not store step 1" in caplog.text and "try again" not in caplog.text
    assert steps() == [0]


def test_trainer_still_writes_its_model_card():
    trainer = trainer_for([TrainerCallback(tokens())], eval_strategy="steps", eval_steps=3)
    trainer.train()
    trainer.create_model_card()
    card = Path("out/README.md").read_text()
    assert "Validation Loss" in card and "bbp" not in card.lower()


def test_callback_records_before_training_but_not_again_on_resuming():
    trainer_for([TrainerCallback(tokens(), record_on_start=True)], report_to=["tensorboard"]).train()
    untrained = profile(tiny_model(), tokens())
    assert logged("train/bbp/update_size/block_02")[0] == pytest.approx(untrained["r_nat"][1])
    assert np.ravel(query("SELECT kl FROM profiles WHERE step = 0 ORDER BY block")) == pytest.approx(untrained["kl"])
    trainer_for([TrainerCallback(tokens(), record_on_start=True)]).train("out/checkpoint-3")
    assert (steps(), steps("bbp.abandoned.db")) == ([0, 3, 6], [6])


def test_schedule_free_run_is_measured_on_the_weights_that_are_saved_and_is_not_changed():
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "save_steps": 6}
    options |= {"eval_strategy": "steps", "eval_steps": 6}
    without = trainer_for([], output_dir="plain", **options)
    monitored = trainer_for([TrainerCallback(tokens(), every=2)], **options)
    for trainer in (without, monitored):
        torch.manual_seed(0)
        trainer.train()
    assert all(map(torch.equal, without.model.parameters(), monitored.model.parameters()))
    saved = profile(type(trainer.model).from_pretrained("out/checkpoint-6"), tokens())
    assert np.ravel(query("SELECT kl FROM profiles WHERE step = 6 ORDER BY block")) == pytest.approx(saved["kl"])


def test_run_that_needs_autocast_is_recorded_and_says_how(caplog):
    trainer = trainer_for([TrainerCallback(tokens())], bf16=True)
    trainer.model.model.embed_tokens.to(torch.bfloat16)
    for name, part in trainer.model.named_modules():
        if "norm" in name:
            part.to(torch.bfloat16)
    trainer.train()
    assert steps() == [3, 6]
    assert query("SELECT DISTINCT json_extract(environment, '$.autocast') FROM executions") == [("bfloat16",)]
    assert caplog.text.count("under autocast to bfloat16") == 1


def test_default_windows_are_shortened_to_the_context_also_after_a_restart(caplog):
    model, stream = GPT(), tokens(100).flatten()
    with pytest.raises(BbpError, match="length="):
        Monitor(stream).record(model, 0)
    model.config = SimpleNamespace(block_size=own.CONTEXT)
    chosen = profile(model, stream, length=own.CONTEXT, windows_per_seed=1)
    for step in (0, 1):
        assert list(Monitor(stream).record(model, step)["kl"]) == list(chosen["kl"])
    assert "shortens its windows to 24 tokens" in caplog.text
    with pytest.raises(BbpError, match="other tokens"):
        Monitor(stream.flip(0)).record(model, 0)
    assert steps() == [0, 1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"length": "64"},
        {"length": 6.4},
        {"text_seeds": [1.5]},
        {"batch_size": "auto"},
        {"interventions": [3]},
        {"trajectory": ["a"]},
        {"domain": ["a"]},
        {"db": 3},
        {"forward": "logits"},
        {"ends": "no"},
    ],
    ids=str,
)
def test_argument_of_a_wrong_type_is_named(wrong):
    with pytest.raises(BbpError, match=f"{min(wrong)} takes"):
        Monitor(tokens(100).flatten(), **wrong)
