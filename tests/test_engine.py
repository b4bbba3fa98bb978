import json

import numpy as np
import plain
import pytest
import torch
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.core.memory import estimate_needs
from bbp.core.shapes import Shape
from bbp.engine import interventions, metrics, sweep
from bbp.engine.kernels import linear, native
from bbp.engine.model import Model
from bbp.engine.streaming import Stream
from bbp.engine.weights import Deferred

EVAL = ["eval", "model", "--text", "text.txt", *SMALL]


@pytest.fixture(autouse=True)
def _text():
    write_text()


def checks():
    return dict(query("SELECT name, passed FROM checks"))


def test_checks_and_provenance_are_stored(bbp):
    save(tiny_model(), "model")
    bbp(*EVAL, "--device", "cpu")
    names = "finite_logits normalized_probabilities repeated_pass identity token_counts fast_engine"
    assert checks() == dict.fromkeys(names.split(), 1)
    [(device, environment)] = query("SELECT device, environment FROM executions")
    assert device.startswith("cpu")
    assert json.loads(environment).items() >= {"torch": torch.__version__, "attention": "sdpa", "tf32": False}.items()


def bypass_that_leaks(monkeypatch):
    monkeypatch.setattr(interventions, "bypass", lambda step: (0.9 * step.h + 0.1 * step.h_plus, {}))


def block_with_a_neighbours_mask(monkeypatch):
    run = Model.run_block
    shifted = lambda entry: type(entry)(entry.state, entry.arguments[1:] + entry.arguments[:1])  # noqa: E731
    monkeypatch.setattr(Model, "run_block", lambda self, block, state, entry: run(self, block, state, shifted(entry)))


def swapped_divergences(monkeypatch):
    monkeypatch.setattr(metrics, "KL", metrics.JS)


def wrong_runner_up(monkeypatch):
    reduce, column = metrics._reduce, torch.tensor([metrics.RUNNER_UP])
    monkeypatch.setattr(metrics, "_reduce", lambda *arguments: reduce(*arguments).index_fill(1, column, 7))


@pytest.mark.parametrize(
    "breakage", [wrong_runner_up, bypass_that_leaks, block_with_a_neighbours_mask, swapped_divergences]
)
def test_broken_fast_engine_is_caught_and_stores_nothing(bbp, monkeypatch, breakage):
    layer_types = ["sliding_attention", "full_attention"] * 2 + ["full_attention"]
    save(tiny_model("olmo3", sliding_window=8, layer_types=layer_types), "model")
    with monkeypatch.context() as patch:
        breakage(patch)
        assert "disagrees with a plain hooked forward" in bbp(*EVAL, fails=True).stderr
    assert checks()["fast_engine"] == 0
    assert query("SELECT count(*) FROM measurements") == [(0,)]
    assert "fast_engine" in bbp("status").stdout
    bbp(*EVAL)
    assert checks()["fast_engine"] == 1


def test_pass_that_does_not_repeat_is_caught(bbp, monkeypatch):
    save(tiny_model(), "model")
    run = Model.run_block
    monkeypatch.setattr(Model, "run_block", lambda *args: run(*args) + 1e-4 * torch.randn(32))
    assert "repeated_pass" in bbp(*EVAL, fails=True).stderr


def test_non_finite_logits_stop_the_trajectory_and_advise_float32(bbp):
    save_run("model")
    overflowing = tiny_model().requires_grad_(False)
    overflowing.model.norm.weight.fill_(6e4)
    save(overflowing, "model/checkpoint-30")
    result = bbp(*EVAL, "--dtype", "float16", fails=True)
    assert "not finite" in result.stderr
    assert "--dtype float32" in result.stderr
    assert query("SELECT DISTINCT checkpoint FROM profiles") == [("checkpoint-10",)]
    bbp(*EVAL, "--trajectory", "again")


def test_tied_logits_are_counted_as_ambiguous_and_warned_of(bbp):
    model = tiny_model().requires_grad_(False)
    model.lm_head.weight[1:201:2] = model.lm_head.weight[0:200:2]
    save(model, "model")
    assert "ambiguous" in bbp(*EVAL, "--dtype", "bfloat16").stderr
    model, tokens = plain.load("model", "bfloat16"), plain.stored_windows()[0]
    intact, changed = (plain.forward(model, tokens[:-1], edits)[0] for edits in ({}, plain.bypassing(2)))
    tops = np.sort([intact, changed])[..., -2:]
    ambiguous = (tops[..., 1] - tops[..., 0] <= np.spacing(abs(tops[..., 1]).astype(np.float32)) * 2**16).any(0)
    differs = intact.argmax(1) != changed.argmax(1)
    stored = query(
        "SELECT disagreements, ambiguous, clear_disagreements FROM window_counts WHERE block = 2 AND window = 0"
    )
    assert stored == [(differs.sum(), ambiguous.sum(), (differs & ~ambiguous).sum())]
    assert ambiguous.sum() > 12


def test_results_do_not_depend_on_batch_size_threads_or_other_interventions(bbp, request):
    save(tiny_model(hidden_size=256, intermediate_size=256), "model")
    bbp(*EVAL, "--device", "cpu")
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(4)
    bbp(*EVAL, "--device", "cpu", "--batch-size", 1, "--intervention", "span:2", "--db", "other.db")
    assert [row for row in plain.all_rows("other.db") if row[1] == "bypass"] == plain.all_rows("bbp.db")


def test_chunks_of_several_windows_and_torchs_kernels_give_the_same(bbp, monkeypatch):
    """What a GPU runs, here on the CPU."""
    save_run("model", (1, 2))
    for db in ("bbp.db", "other.db"):
        bbp(*EVAL, "--device", "cpu", "--db", db)
        bbp("perturb", "directions", "--device", "cpu", "--db", db)
        monkeypatch.setattr(sweep, "chunk_windows", lambda *_: 4)
        monkeypatch.setattr(sweep, "tile_rows", lambda *_, **__: 20)
        monkeypatch.setattr(native, "library", lambda: None)
        monkeypatch.setattr(linear, "are_faster", lambda: False)
    ours, theirs = ([row[5:-1] for row in plain.all_rows(db)] for db in ("bbp.db", "other.db"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def test_out_of_memory_halves_the_batch_and_then_says_what_to_change(bbp, monkeypatch):
    save(tiny_model(), "model")
    bbp(*EVAL, "--device", "cpu", "--db", "whole.db")
    measure, most = sweep.measure, [2]

    def limited(model, batch, *args, **options):
        if len(batch.windows) > most[0]:
            raise torch.OutOfMemoryError("out of memory")
        return measure(model, batch, *args, **options)

    monkeypatch.setattr(sweep, "measure", limited)
    assert "batches of 1" in bbp(*EVAL, "--device", "cpu").stderr
    assert plain.all_rows("bbp.db") == plain.all_rows("whole.db")
    most[0] = 0
    assert "--max-memory" in bbp(*EVAL, "--db", "none.db", fails=True).stderr


def test_budget_streams_sharded_weights_with_one_block_resident_and_the_same_results(bbp, monkeypatch):
    for step in (1, 2):
        model = tiny_model(blocks=6, seed=step, hidden_size=128, intermediate_size=1024).half()
        save(model, f"model/step{step}", max_shard_size="1MB")
    resident, counts = Stream.resident, []

    def counting(self, index):
        counts.append(sum(not isinstance(table[name], Deferred) for block in self._slots for table, name, _ in block))
        return resident(self, index)

    monkeypatch.setattr(Stream, "resident", counting)
    monkeypatch.setattr("bbp.engine.workers.worker_count", lambda _: 1)
    for flags in (["--db", "whole.db"], ["--max-memory", "7MB"]):
        first = bbp(*EVAL, "--device", "cpu", *flags)
        second = bbp("perturb", "matched", "--scales", 0.5, "--device", "cpu", *flags)
    assert "Streaming" in first.stderr
    assert "Streaming" in second.stderr
    assert set(counts) == {0}
    assert plain.all_rows("bbp.db") == plain.all_rows("whole.db")
    assert "even streamed" in bbp(*EVAL, "--max-memory", "1MB", "--db", "tight.db", fails=True).stderr


def test_batch_size_follows_the_budget():
    pythia_1_4b = Shape(24, 2048, 50_304, 2048, 1_414_647_808, 50_358_272, 206_049_280)
    needs = estimate_needs(pythia_1_4b, "float32", length=256, branches=22, on_gpu=False, workers=2)
    fits = [needs.fit(int(gigabytes * 1e9), on_gpu=False) for gigabytes in (1.8, 2, 3, 20)]
    assert [stream for stream, _ in fits] == [True, True, True, False]
    assert 1 <= fits[0][1] < fits[1][1] < fits[2][1]
    assert needs.streamed + fits[1][1] * needs.per_window <= 2e9


def test_callers_torch_settings_are_overridden_and_restored(bbp, monkeypatch, request):
    save(tiny_model(), "model")
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    seen, measure, threads = set(), sweep.measure, torch.get_num_threads()
    spy = lambda *args, **options: seen.add(torch.backends.cuda.matmul.fp32_precision) or measure(*args, **options)  # noqa: E731
    monkeypatch.setattr(sweep, "measure", spy)
    bbp(*EVAL)
    assert seen == {"ieee"}
    assert (torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()) == ("tf32", threads)
