"""What any command does with signals, and with names that a terminal would obey."""

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mock_hub import mock_hub
from sweeps import TEXT, in_new_process, measured, refusal
from tiny import save, save_run, tiny_model, write_text

TITLE = "\x1b]0;title\x07\x9b2J"


def test_control_characters_in_names_are_shown_and_not_obeyed(bbp):
    write_text()
    run = save_run("out", (1, 2), blocks=3)
    for checkpoint in list(run.iterdir()):
        checkpoint.rename(run / f"{TITLE}-{checkpoint.name}")
    (run / f"{TITLE}-checkpoint-3").mkdir()
    results = [bbp("eval", "out", *TEXT, fails=True), bbp("status"), bbp("stats")]
    results.append(bbp("eval", "out", "--text", f"a=absent{TITLE}", fails=True))
    for result in results:
        assert not set(result.output) & set("\x1b\x07\x9b")
        assert r"\x1b]0;title\x07\x9b2J" in result.output


def test_argument_or_file_name_that_is_not_utf8_is_refused(bbp, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bbp"), "propagate", False)  # pytest cannot report such a name
    model, latin = save(tiny_model(blocks=3), "model"), os.fsdecode(b"caf\xe9")
    assert "is not valid UTF-8" in refusal(bbp("explain", model, "--prompt", latin, fails=True))
    result = bbp("eval", model, "--text", f"a={write_text(latin)}", "--length", 24, fails=True)
    assert r"caf\udce9' is not valid UTF-8" in result.stderr


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM"])
def test_signal_within_a_merge_ends_it_quietly_and_leaves_nothing(bbp, number):
    write_text()
    bbp("eval", save_run("out", [1], blocks=3), *TEXT, "--per-token")
    prelude = f"""
import signal
from bbp.store import merge
signal.signal(signal.SIGINT, signal.default_int_handler)
merge.Merger._checks = lambda *_: signal.raise_signal(signal.{number})
"""
    result = in_new_process(prelude, "merge", "bbp.db", "--db", "merged.db")
    assert (result.returncode, result.stderr.strip()[:12], len(result.stderr.strip().splitlines())) == (
        130,
        "Interrupted.",
        1,
    )
    assert list(Path().glob("merged*")) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's open files")
def test_download_in_the_background_leaves_no_partial_file(monkeypatch, tmp_path):
    write_text()
    run = save_run("out", (1, 2), blocks=3)
    with mock_hub(monkeypatch, tmp_path) as hub:
        commits = [hub.publish("lab/model", f"step{step}", run / f"checkpoint-{step}") for step in (1, 2)]
        hub.stalls.add(commits[1])
        hub.answering.clear()
        command = [sys.executable, "-m", "bbp", "eval", "lab/model@step1", "lab/model@step2", *map(str, TEXT)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while not (
                Path("bbp.db").exists() and hub.downloads.count((commits[1], "model.safetensors")) and measured()
            ):
                assert process.poll() is None
                threading.Event().wait(0.1)
            assert list(tmp_path.glob("hf/**/*.incomplete"))
            process.send_signal(signal.SIGTERM)
            assert "Interrupted" in process.stderr.read()
    assert list(tmp_path.glob("hf/**/*.incomplete")) == []
