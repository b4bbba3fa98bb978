"""A failure stops only what it must, and leaves no doubtful row and no broken file."""

import resource
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from sweeps import TEXT, measured, rows
from tiny import query, save, save_run, tiny_model, write_text

from bbp.core.files import whole_file
from bbp.errors import BbpError
from bbp.evaluate import evaluate
from bbp.measure.progress import Failures
from bbp.store import measurements

WEIGHTS = Path("out/checkpoint-10/model.safetensors")


@pytest.fixture(autouse=True)
def _text():
    write_text()


def after_first_batch(monkeypatch, action):
    save_batch, actions = measurements.save_batch, [action]
    monkeypatch.setattr(measurements, "save_batch", lambda *x: (save_batch(*x), actions and actions.pop()()))


def replace_weights():
    shutil.copy("other/model.safetensors", "new")
    Path("new").replace(WEIGHTS)


def overwrite_weights():
    with WEIGHTS.open("r+b") as file:
        file.write(Path("other/model.safetensors").read_bytes())


@pytest.mark.parametrize("change", [replace_weights, overwrite_weights])
def test_weights_that_change_while_streamed_fail_their_checkpoint_and_keep_no_row(
    bbp, monkeypatch, start_streaming, change
):
    save_run("out", (10, 20), blocks=3)
    save(tiny_model(blocks=3, seed=77), "other")
    start_streaming()
    after_first_batch(monkeypatch, change)
    assert "changed while it was being read" in bbp("eval", "out", *TEXT, "--batch-size", 1, fails=True).stderr
    assert query("SELECT DISTINCT checkpoint FROM window_counts") == [("checkpoint-20",)]
    bbp("eval", "out", *TEXT)
    bbp("eval", "out", *TEXT, "--db", "fresh.db")
    assert rows() == rows("fresh.db")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_deleted_checkpoint_stops_only_itself_and_only_if_it_is_streamed(
    bbp, monkeypatch, start_streaming, is_streamed
):
    save_run("out", blocks=3)
    if is_streamed:
        start_streaming()
    after_first_batch(monkeypatch, lambda: shutil.rmtree(WEIGHTS.parent))
    bbp("eval", "out", *TEXT, "--batch-size", 1, fails=is_streamed)
    assert measured() == ["checkpoint-10", "checkpoint-20", "checkpoint-30"][is_streamed:]
    assert ["deleted" in message for (message,) in query("SELECT message FROM failures")] == [True] * is_streamed


def test_missing_checkpoint_stops_only_its_own_pair_and_suggests_another(bbp):
    for seed, name in enumerate("ab"):
        bbp("eval", save_run(name, blocks=3, seed=seed), *TEXT)
    shutil.rmtree("a/checkpoint-10")
    result = bbp("perturb", "matched", "--scales", 1, fails=True)
    assert "checkpoint-10 is gone" in result.stderr and "--pair" in result.stderr
    assert query("SELECT DISTINCT trajectory FROM responses WHERE intervention = 'matched'") == [("b",)]
    bbp("perturb", "matched", "--scales", 1, "--pair", 20, 30)
    assert "6 done, 0 missing, 0 failed" in bbp("status").stdout


def test_python_takes_the_commands_options(bbp):
    save_run("out", blocks=4)
    bbp("eval", "out", *TEXT, "--intervention", "mlp", "--ends", "--exclude", "*-20", "--text-seeds", "1,2")
    options = {"texts": {"text": "text.txt"}, "windows_per_seed": 2, "length": 24, "text_seeds": [1, 2], "db": "api.db"}
    [forecast] = evaluate("out", **options, dry_run=True)
    assert (forecast["measurements"], Path("api.db").exists()) == (6, False)
    evaluate("out", **options, interventions="mlp", ends=True, exclude="*-20", max_memory=2e9)
    assert set(query("SELECT * FROM responses", db="api.db")) == set(query("SELECT * FROM responses"))
    with pytest.raises(BbpError, match=r"use bbp\.profile"):
        evaluate(tiny_model())
    with pytest.raises(BbpError, match="not a size"):
        evaluate("out", max_memory=float("nan"))


def test_evaluate_has_an_argument_for_every_option_of_the_command():
    import inspect

    from bbp.cli.commands.eval import command

    assert {x.name for x in command.params} == inspect.signature(evaluate).parameters.keys()


def test_dry_run_follows_the_threads_and_the_device(bbp, monkeypatch):
    save(tiny_model(vocab_size=50_000), "model")
    needs = []
    for workers in (1, 8):
        monkeypatch.setattr("bbp.engine.hardware.workers.worker_count", lambda _, workers=workers: workers)
        needs.append(evaluate("model", length=64, device="cpu", dry_run=True)[0]["memory"])
    assert needs[1] - needs[0] > 7 * 2 * 64 * 50_000 * 4  # two tiles of logits for each further worker


def test_full_disk_keeps_the_earlier_report_and_names_it(bbp):
    bbp("import", "--example")
    bbp("stats")
    Path("report.html").write_text("the earlier report")
    before = sorted(Path().iterdir())
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    command = [sys.executable, "-B", "-m", "bbp", "report"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert "Error: Cannot write report.html (File too large)" in result.stderr
    assert (Path("report.html").read_text(), sorted(Path().iterdir())) == ("the earlier report", before)


def test_output_follows_a_link_and_keeps_its_permissions():
    Path("text.txt").chmod(0o640)
    Path("link").symlink_to("text.txt")
    with whole_file(Path("link")) as file:
        file.write(b"new")
    assert (Path("link").is_symlink(), Path("text.txt").read_text()) == (True, "new")
    assert Path("text.txt").stat().st_mode & 0o777 == 0o640


def test_noted_failure_does_not_keep_its_traceback_alive():
    failures, error = Failures(), BbpError("Out of memory.")
    failures.note("run 1: ", error)
    still_there = weakref.ref(error)
    del error
    assert (failures.failures, still_there()) == (["run 1: Out of memory."], None)
