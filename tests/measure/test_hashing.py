"""Hashing runs beside loading, and nothing is stored before it has ended."""

import threading
from pathlib import Path

import pytest
from sweeps import TEXT, measured, numbers, profile, wait_for_threads
from tiny import query, save, save_run, tiny_model, write_text

from bbp.engine.loading import pretrained
from bbp.inputs.checkpoints import checksums
from bbp.measure.measuring import Measurer


@pytest.fixture
def out():
    write_text(words=400)
    return save_run("out", (10, 20), blocks=3)


def test_checkpoint_that_is_replaced_after_it_was_fetched_ahead_is_measured_as_it_is_then(bbp, out, monkeypatch):
    replacements, save_batch = [tiny_model(blocks=3, seed=7)], Measurer.save

    def replacing_save(*arguments):
        wait_for_threads("bbp-fetch-ahead")
        if replacements:
            save(replacements.pop(), out / "checkpoint-20")
        save_batch(*arguments)

    monkeypatch.setattr(Measurer, "save", replacing_save)
    bbp("eval", out, *TEXT)
    assert numbers() == profile(bbp, out, db="after.db")
    identities = "SELECT weights_sha256 FROM checkpoints ORDER BY step"
    assert query(identities) == query(identities, db="after.db")


def test_explain_hashes_no_weights(bbp, out, monkeypatch):
    hashed = []
    monkeypatch.setattr(checksums.Hasher, "fingerprint", lambda *arguments: hashed.append(arguments))
    bbp("explain", out / "checkpoint-10", "--prompt", "one two")
    wait_for_threads("bbp-hash")
    assert hashed == []


def test_model_loads_while_it_is_hashed_and_no_row_is_stored_before_the_checksum(bbp, out, monkeypatch):
    is_loaded, load, checksum, stored = threading.Event(), pretrained.load_weights, checksums.Hasher._checksum, []

    def watched_load(*arguments, **options):
        module = load(*arguments, **options)
        is_loaded.set()
        return module

    def late_checksum(*arguments):
        assert is_loaded.wait(120)
        stored.extend(query("SELECT id FROM measurements"))
        return checksum(*arguments)

    monkeypatch.setattr(pretrained, "load_weights", watched_load)
    monkeypatch.setattr(checksums.Hasher, "_checksum", late_checksum)
    bbp("eval", out / "checkpoint-10", *TEXT)
    assert (stored, measured()) == ([], ["checkpoint-10"])


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_file_that_changes_while_loading_fails_its_checkpoint(bbp, out, monkeypatch, file):
    other, load = save(tiny_model(blocks=3, seed=7, rms_norm_eps=0.1), "other"), pretrained.load_weights

    def changing_load(*arguments, **options):
        Path(out, "checkpoint-10", file).write_bytes((other / file).read_bytes())
        return load(*arguments, **options)

    monkeypatch.setattr(pretrained, "load_weights", changing_load)
    assert f"{file} changed while it was being read" in bbp("eval", out / "checkpoint-10", *TEXT, fails=True).stderr
    assert query("SELECT id FROM measurements") == []
