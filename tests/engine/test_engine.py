import json
from dataclasses import replace
from functools import partial

import numpy as np
import plain
import pytest
import torch
from tiny import SMALL, query, save, save_run, tiny_model, write_text
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama.modeling_llama import LlamaMLP

from bbp.core.shapes import Shape
from bbp.engine.hardware.devices import precision_settings
from bbp.engine.hardware.kernels import linear, native
from bbp.engine.hardware.memory import estimate_needs, fit_budget
from bbp.engine.loading.streaming import Stream
from bbp.engine.loading.weights import Deferred
from bbp.engine.model.opened import Model
from bbp.engine.passes import interventions, metrics, reference, sweep

EVAL = ["eval", "model", "--text", "text.txt", *SMALL]


@pytest.fixture(autouse=True)
def _text():
    write_text()


def checks():
    return dict(query("SELECT name, passed FROM checks"))


def test_checks_and_provenance_are_stored(bbp):
    save(tiny_model(), "model")
    bbp(*EVAL, "--device", "cpu")
    names = "finite_logits finite_metrics normalized_probabilities repeated_pass identity token_counts fast_engine"
    names += " finite_residual"
    assert checks() == dict.fromkeys(names.split(), 1)
    [(device, environment)] = query("SELECT device, environment FROM executions")
    assert device.startswith("cpu")
    assert json.loads(environment).items() >= {"torch": torch.__version__, "attention": "sdpa", "tf32": False}.items()


def bypass_that_leaks(monkeypatch):
    edit = interventions.Replacement.__call__
    leaky = lambda self, step: (edit(self, step)[0].lerp(step.h_plus, 0.1), {})  # noqa: E731
    monkeypatch.setattr(interventions.Replacement, "__call__", leaky)


def swapped_divergences(monkeypatch):
    monkeypatch.setattr(metrics, "KL", metrics.JS)


def wrong_runner_up(monkeypatch):
    reduce, column = metrics._reduce, torch.tensor([metrics.RUNNER_UP])
    monkeypatch.setattr(metrics, "_reduce", lambda *arguments: reduce(*arguments).index_fill(1, column, 7))


@pytest.mark.parametrize("breakage", [wrong_runner_up, bypass_that_leaks, swapped_divergences])
def test_broken_engine_is_caught_and_stores_nothing(bbp, monkeypatch, breakage):
    save(tiny_model(), "model")
    with monkeypatch.context() as patch:
        breakage(patch)
        assert "disagree with a plain hooked forward" in bbp(*EVAL, fails=True).stderr
    assert checks()["fast_engine"] == 0
    assert query("SELECT count(*) FROM measurements") == [(0,)]
    assert "fast_engine" in bbp("status").stdout
    bbp(*EVAL)
    assert checks()["fast_engine"] == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_sweep_that_goes_wrong_gives_way_to_hooks(bbp, monkeypatch, start_streaming, is_streamed):
    layer_types = ["sliding_attention", "full_attention"] * 2 + ["full_attention"]
    save(tiny_model("olmo3", sliding_window=8, layer_types=layer_types), "model")
    bbp(*EVAL, "--db", "right.db")
    if is_streamed:
        start_streaming()
    run = Model.run_block
    shifted = lambda entry: type(entry)(entry.state, entry.arguments[1:] + entry.arguments[:1])  # noqa: E731
    monkeypatch.setattr(Model, "run_block", lambda self, block, state, entry: run(self, block, state, shifted(entry)))
    assert "the sweep did not pass its checks" in bbp(*EVAL).stderr
    ours, right = ([row[5:-1] for row in plain.all_rows(db)] for db in ("bbp.db", "right.db"))
    np.testing.assert_allclose(ours, right, rtol=1e-4)


@pytest.mark.parametrize(("size", "matters"), [(1e-6, False), (0.05, True)])
def test_noise_between_passes_is_reported_and_fails_only_if_it_could_change_the_results(
    bbp, monkeypatch, size, matters
):
    save(tiny_model(), "model")
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda *args: (x := forward(*args)) + size * torch.randn(x.shape))
    result = bbp(*EVAL, fails=matters)
    assert ("repeated_pass check failed" if matters else "Repeated passes differ") in result.stderr
    [(noise,)] = query("SELECT value FROM checks WHERE name = 'repeated_pass'")
    assert noise > 1 if matters else 0 < noise < 0.01


def test_non_finite_logits_stop_only_their_checkpoint_and_advise_float32(bbp):
    save_run("model")
    overflowing = tiny_model().requires_grad_(False)
    overflowing.model.norm.weight.fill_(6e4)
    save(overflowing, "model/checkpoint-30")
    result = bbp(*EVAL, "--dtype", "float16", fails=True)
    assert "not finite" in result.stderr
    assert "--dtype float32" in result.stderr
    assert query("SELECT DISTINCT checkpoint FROM profiles") == [("checkpoint-10",), ("checkpoint-20",)]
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
        monkeypatch.setattr(sweep, "chunk_windows", lambda *_, **__: 4)
        monkeypatch.setattr(Model, "tile_rows", 20)
        monkeypatch.setattr(native, "library", lambda: None)
        monkeypatch.setattr(linear, "are_faster", lambda: False)
    ours, theirs = ([row[5:-1] for row in plain.all_rows(db)] for db in ("bbp.db", "other.db"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("fits", "notice"),
    [
        (lambda model, batch: len(batch.windows) <= 2, "batches of 1"),
        (lambda model, batch: model.tile_rows <= 16, "16 positions at a time"),
        (lambda model, batch: model.is_streamed, "weights streamed"),
        (lambda model, batch: False, "Out of memory on cpu, even for one window"),
    ],
)
def test_out_of_memory_tries_smaller_batches_then_tiles_then_streaming(bbp, monkeypatch, fits, notice):
    save(tiny_model(), "model")
    bbp(*EVAL, "--device", "cpu", "--db", "whole.db")
    measure, is_hopeless = sweep.measure, "even" in notice

    def limited(model, batch, *args, **options):
        if not fits(model, batch):
            raise torch.OutOfMemoryError("out of memory")
        return measure(model, batch, *args, **options)

    monkeypatch.setattr(sweep, "measure", limited)
    assert notice in bbp(*EVAL, "--device", "cpu", fails=is_hopeless).stderr
    if not is_hopeless:
        ours, whole = ([row[5:-1] for row in plain.all_rows(db)] for db in ("bbp.db", "whole.db"))
        np.testing.assert_allclose(ours, whole, rtol=1e-5)


def test_budget_streams_sharded_weights_with_one_block_resident_and_the_same_results(bbp, monkeypatch):
    for step in (1, 2):
        model = tiny_model(blocks=6, seed=step, hidden_size=128, intermediate_size=1024).half()
        save(model, f"model/step{step}", max_shard_size="1MB")
    resident, counts = Stream.resident, []

    def counting(self, index):
        counts.append(sum(not isinstance(table[name], Deferred) for block in self._slots for table, name, _ in block))
        return resident(self, index)

    monkeypatch.setattr(Stream, "resident", counting)
    monkeypatch.setattr("bbp.engine.hardware.workers.worker_count", lambda _: 1)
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
    needs_of = partial(estimate_needs, pythia_1_4b, "float32", length=256, branches=22, on_gpu=False, workers=2)
    fits = [fit_budget(needs_of, 128, int(gigabytes * 1e9), on_gpu=False) for gigabytes in (1.8, 2, 3, 20)]
    assert [fit.stream for fit in fits] == [True, True, True, False]
    assert 1 <= fits[0].batch_size < fits[1].batch_size < fits[2].batch_size
    assert needs_of(128).streamed + fits[1].batch_size * needs_of(128).per_window <= 2e9
    tight = fit_budget(needs_of, 128, needs_of(32).least, on_gpu=False)
    assert (tight.stream, tight.batch_size, tight.tile_rows) == (True, 1, 32)


def test_tiny_model_needs_little_on_a_gpu():
    tiny = Shape(5, 32, 261, 64, 60_000, 8_000, 20_000)
    assert estimate_needs(tiny, "float32", length=24, branches=3, on_gpu=True, workers=1).least < 10e6


def test_estimate_covers_the_attention_scores_of_a_long_window():
    """Against the allocations of the kernel that a GPU uses for grouped queries in float32."""
    heads, length = 8, 1024
    query, key = torch.zeros(1, heads, length, 8), torch.zeros(1, 2, length, 8)
    with sdpa_kernel(SDPBackend.MATH), torch.profiler.profile(profile_memory=True) as trace:
        torch.nn.functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    events = sorted(
        (x for x in trace.profiler.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns()
    )
    peak = np.cumsum([x.nbytes() for x in events]).max()
    fused = Shape(5, 64, 261, length, 60_000, 8_000, 20_000, heads=heads)
    without, with_scores = (
        estimate_needs(shape, "float32", length=length, branches=3, on_gpu=True, workers=1).least
        for shape in (fused, replace(fused, grouped_queries=True))
    )
    assert 0.9 * peak < (with_scores - without) / 2 < 1.3 * peak  # two windows make a chunk


def test_callers_precision_is_overridden_and_restored(bbp, monkeypatch, request):
    save(tiny_model(), "model")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    seen, measure = [], sweep.measure
    spy = lambda *args, **options: seen.append(precision_settings(torch.device("cuda"))) or measure(*args, **options)  # noqa: E731
    monkeypatch.setattr(sweep, "measure", spy)
    bbp(*EVAL)
    assert [settings["tf32"] for settings in seen] == [False]
    assert torch.get_float32_matmul_precision() == "high"


def test_self_check_lets_no_scorer_touch_the_logits_that_its_threads_share(bbp, monkeypatch):
    save(tiny_model(), "model")
    shared, reduced, plain_metrics, reduce = [], [], reference.plain_metrics, metrics._reduce
    monkeypatch.setattr(reference, "plain_metrics", lambda x, *rest: shared.append(x) or plain_metrics(x, *rest))
    monkeypatch.setattr(metrics, "_reduce", lambda x, intact: reduced.append(x) or reduce(x, intact))
    bbp(*EVAL, "--device", "cpu")
    assert len(shared) == 2
    assert shared[0].data_ptr() not in {x.data_ptr() for x in reduced}
