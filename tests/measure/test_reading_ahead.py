"""Hashing runs beside loading, and beside the sweep of the checkpoint before."""

import threading
from collections import Counter
from pathlib import Path

import pytest
from sweeps import TEXT, measured, numbers, profile, wait_for_threads
from tiny import query, save, save_run, tiny_model, write_text

from bbp.core.threads import in_parallel
from bbp.core.weights import StoredTensor
from bbp.engine import devices, heap, loading
from bbp.inputs.checkpoints import checksums
from bbp.measure.measuring import Measurer


@pytest.fixture
def out():
    write_text()
    return save_run("out", (10, 20), blocks=3)


def after_each_sweep(monkeypatch, act):
    """Once the work on the next checkpoint has ended."""
    save_batch = Measurer._save

    def waiting_save(*arguments):
        wait_for_threads("bbp-fetch-ahead", "bbp-hash")
        act()
        save_batch(*arguments)

    monkeypatch.setattr(Measurer, "_save", waiting_save)


@pytest.mark.parametrize(("options", "times"), [([], 1), (["--max-memory", "2GB", "--device", "cpu"], 2)])
def test_next_checkpoint_is_read_during_the_sweep_and_held_only_without_a_budget(bbp, out, monkeypatch, options, times):
    reads, seen, fill = Counter(), [], StoredTensor._fill

    def counted(tensor, *arguments):
        if tensor.shape == (32, 48):
            reads[tensor] += 1
        fill(tensor, *arguments)

    monkeypatch.setattr(StoredTensor, "_fill", counted)
    after_each_sweep(monkeypatch, lambda: seen.append({x.pieces[0].path.parent.name for x in list(reads)}))
    bbp("eval", out, *TEXT, *options)
    assert seen[0] == {"checkpoint-10", "checkpoint-20"}
    assert list(reads.values()) == [times] * 6


def test_checkpoint_that_is_replaced_after_it_was_read_ahead_is_read_again(bbp, out, monkeypatch):
    replacements = [tiny_model(blocks=3, seed=7)]
    with monkeypatch.context() as patch:
        after_each_sweep(patch, lambda: replacements and save(replacements.pop(), out / "checkpoint-20"))
        bbp("eval", out, *TEXT)
    assert numbers() == profile(bbp, out, db="after.db")
    identities = "SELECT weights_sha256 FROM checkpoints ORDER BY step"
    assert query(identities) == query(identities, db="after.db")


def test_model_loads_while_it_is_hashed_and_no_row_is_stored_before_the_checksum(bbp, out, monkeypatch):
    is_loaded, load, checksum, stored = threading.Event(), loading.load_weights, checksums._tensor_checksum, []

    def watched_load(*arguments, **options):
        module = load(*arguments, **options)
        is_loaded.set()
        return module

    def late_checksum(*arguments):
        assert is_loaded.wait(120)
        stored.extend(query("SELECT id FROM measurements"))
        return checksum(*arguments)

    monkeypatch.setattr(loading, "load_weights", watched_load)
    monkeypatch.setattr(checksums, "_tensor_checksum", late_checksum)
    bbp("eval", out / "checkpoint-10", *TEXT)
    assert (stored, measured()) == ([], ["checkpoint-10"])


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_file_that_changes_while_loading_fails_its_checkpoint(bbp, out, monkeypatch, file):
    other, load = save(tiny_model(blocks=3, seed=7, rms_norm_eps=0.1), "other"), loading.load_weights

    def changing_load(*arguments, **options):
        Path(out, "checkpoint-10", file).write_bytes((other / file).read_bytes())
        return load(*arguments, **options)

    monkeypatch.setattr(loading, "load_weights", changing_load)
    assert f"{file} changed while it was being read" in bbp("eval", out / "checkpoint-10", *TEXT, fails=True).stderr
    assert query("SELECT id FROM measurements") == []


def test_parallel_work_keeps_its_order_and_passes_errors_on():
    assert in_parallel(lambda x: -x, range(100)) == [-x for x in range(100)]
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda x: 1 / (x - 50), range(100))


@pytest.mark.parametrize(("options", "kept"), [([], True), (["--max-memory", "2GB", "--device", "cpu"], False)])
def test_freed_memory_is_kept_between_checkpoints_only_without_a_budget(bbp, out, monkeypatch, options, kept):
    seen = set()
    after_each_sweep(monkeypatch, lambda: seen.add(heap._keeps_all))
    bbp("eval", out, *TEXT, *options)
    assert seen == {kept}
    assert not heap._keeps_all


def test_freed_memory_is_kept_no_longer_after_an_interruption(bbp, out, monkeypatch):
    def interrupt():
        assert heap._keeps_all
        raise KeyboardInterrupt

    after_each_sweep(monkeypatch, interrupt)
    assert "Interrupted" in bbp("eval", out, *TEXT, fails=True).stderr
    assert not heap._keeps_all


def test_freed_memory_is_handed_back_once_the_process_nears_its_limit(bbp, out, monkeypatch):
    seen = []
    monkeypatch.setattr(devices, "_cgroup_limits", lambda: [10**9])
    monkeypatch.setattr(heap, "resident_bytes", lambda: 10**9 if seen else 0)
    after_each_sweep(monkeypatch, lambda: seen.append(heap._keeps_all))
    bbp("eval", out, *TEXT)
    assert (seen[0], seen[-1]) == (True, False)
