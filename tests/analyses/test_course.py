"""The signs of trouble anywhere in a run, and the timeline that marks them."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import own_models
import pytest
import torch
from drawings import faults
from shapes import load_course, write_counts
from sweeps import TEXT
from task_items import write_jsonl
from tiny import query, save, save_run, tiny_model, write_text

import bbp as package
from bbp.analyse import analyse, figure
from bbp.analyses.troubles import TROUBLES


def troubles():
    return [(x["name"], x["checkpoint"], x["block"]) for x in analyse("health") if x["name"] in TROUBLES]


def health(bbp):
    """The answer, and the stored verdict."""
    text = " ".join(bbp("stats").stdout.split()).partition("healthy? ")[2].partition(" run text ")[0]
    return text, query("SELECT part FROM results WHERE name = 'health_verdict'")[0][0]


def over_time(values):
    return np.repeat(np.array(values, float)[:, None], 6, axis=1)


@pytest.mark.parametrize(
    ("losses", "stages", "expected", "verdict"),
    [
        ([5, 3, 3.2, 2.8, 2.9], None, [], "no_sign_of_trouble"),
        ([1, 0.02, 0.06, 0.02], None, [], "no_sign_of_trouble"),
        ([5, 3, 3.5, 4.5, 2.9, 3.6, 2.5], None, [("loss_spike", 300), ("loss_spike", 500)], "recovered"),
        ([5, 3, 4, 2.5, 3, 3.1], None, [("loss_spike", 200), ("loss_has_risen_since", 300)], "perhaps_not"),
        ([5, 3, 3.6, 4.0, 4.3], "11222", [("stage_loss_rise", 200)], "no_sign_of_trouble"),
        ([5, 3, 3.6, 3.5, 4.4, 3.4], "112222", [("stage_loss_rise", 200), ("loss_spike", 400)], "recovered"),
        ([5, 3, 3.6, 3.7, 8], "11222", [("stage_loss_rise", 200), ("loss_has_risen_since", 300)], "perhaps_not"),
        ([4, 3, 2.5, 5, 4, 2.8], None, [("loss_spike", 300), ("loss_has_risen_since", 200)], "perhaps_not"),
        ([5, 3, 4, 5], "1112", [("loss_has_risen_since", 100)], "perhaps_not"),
    ],
)
def test_rises_in_the_loss_are_dated_and_told_apart(bbp, losses, stages, expected, verdict):
    load_course(bbp, intact_nll=over_time(losses), stages=stages)
    assert troubles() == [(name, f"step{step}", None) for name, step in expected]
    text, stored = health(bbp)
    assert stored == verdict
    assert all(f"step{step}" in text for _, step in expected)
    assert ("probably a change of data" in text) == any(name == "stage_loss_rise" for name, _ in expected)


def test_a_collapse_in_the_middle_is_named_but_not_one_on_the_way_to_learning(bbp):
    shares = over_time([0.1, 1, 0.3, 0.95, 1, 0.2])
    load_course(bbp, intact_nll=over_time([5, 3.2, 3, 3.2, 3.2, 2.8]), top_token_share=shares)
    assert troubles() == [("passing_collapse", "step300", None)]
    assert "collapsed at step300 and recovered" in health(bbp)[0]


@pytest.mark.parametrize(("last_share", "name"), [(1, "collapsed_since"), (0.2, "passing_collapse")])
def test_a_collapse_that_follows_on_a_harmless_one_is_dated_by_its_loss(bbp, last_share, name):
    shares = over_time([0.1, 1, 1, 1, last_share])
    load_course(bbp, intact_nll=over_time([5, 3.2, 3.21, 4, 3.2]), top_token_share=shares)
    assert (name, "step300", None) in troubles()


@pytest.mark.parametrize(
    ("steps", "blocks", "expected"),
    [
        ([1, 2], [1], [("passing_idle", "step100", 2)]),
        ([0, 1], [1], []),
        ([0], range(6), []),
        ([2, 3], range(6), [("idle_since", "step200", block) for block in range(1, 7)]),
    ],
)
def test_blocks_that_stop_are_named_unless_they_began_so(bbp, steps, blocks, expected):
    updates = np.full((4, 6), 0.3)
    updates[np.ix_(steps, blocks)] = 0
    load_course(bbp, intact_nll=3, r_nat=updates)
    assert troubles() == expected


def test_a_leap_at_block_1_is_not_blamed_on_a_growing_block_0_and_a_dead_block_after_it_is_named():
    model = tiny_model()
    monitor = package.Monitor(np.random.default_rng(0).integers(256, size=900), length=16, bos="none")
    monitor.record(model, 0)
    model.model.embed_tokens.weight.data *= 40
    for block, factor in enumerate([40, 4000, 40, 0, 40]):
        for layer in (model.model.layers[block].mlp.down_proj, model.model.layers[block].self_attn.o_proj):
            layer.weight.data *= factor
    monitor.record(model, 1)
    assert [x for x in troubles() if x[2] is not None] == [("residual_leap", "step1", 1), ("idle_since", "step1", 3)]


def test_the_timeline_uses_the_steps_that_an_import_states(bbp):
    load_course(bbp, intact_nll=over_time([5, 4, 3]), steps=[100, 200, 700], names=lambda _run, step: f"m1-x{step}y")
    assert list(figure("timeline").axes[0].lines[0].get_xdata()) == [100, 200, 700]


def test_a_leap_is_dated_from_its_onset_and_one_at_a_few_positions_is_none(bbp):
    sizes = np.ones((2, 5, 6))
    sizes[:, :, 2:] *= np.array([1, 1, 4, 50, 90])[:, None]
    updates = np.full(sizes.shape, 0.3)
    updates[0, 2:, 2:] = [0.99, 0.001, 0.001, 0.001]
    load_course(bbp, runs="12", intact_nll=3, residual_rms=sizes, r_nat=updates)
    assert troubles() == [("residual_leap", "step200", 3)]  # and the blocks that it drowns are not blamed
    assert health(bbp)[0] == "Probably not. In run 1, the residual stream leaps 90-fold at block 3 since step200."


@pytest.mark.parametrize("method", ["sweep", "hooks"])
@pytest.mark.parametrize(
    ("block", "factor", "name"),
    [(0, 1e3, "residual_leap"), (4, 1e3, "residual_leap"), (0, 0, "idle_since"), (4, 0, "idle_since")],
)
def test_the_first_and_last_blocks_are_seen_without_being_bypassed(monkeypatch, method, block, factor, name):
    if method == "hooks":
        monkeypatch.setattr("bbp.engine.passes.sweep.measure", None)
    model = tiny_model()
    monitor = package.Monitor(np.random.default_rng(0).integers(256, size=900), length=16, bos="none")
    changed = copy.deepcopy(model)
    for layer in (changed.model.layers[block].mlp.down_proj, changed.model.layers[block].self_attn.o_proj):
        layer.weight.data *= factor
    profiles = [monitor.record(x, step) for step, x in enumerate((model, changed))]
    assert profiles[1].method == method
    assert (name, "step1", block) in troubles()
    assert {x[2] for x in troubles()} <= {block, None}
    assert [x.scalars()[f"bbp/idle/block_0{block}"] for x in profiles] == [0, factor == 0]


@pytest.mark.parametrize("factor", [0, 1e-6])
def test_dead_blocks_are_idle_even_where_most_are(factor):
    model = tiny_model(blocks=10)
    for block in model.model.layers[2:]:
        block.self_attn.o_proj.weight.data *= factor
        block.mlp.down_proj.weight.data *= factor
    assert package.profile(model, list(range(200)), length=16, bos="none").scalars()["bbp/idle_blocks"] == 7


@pytest.mark.parametrize("pattern", [[7] * 7 + [8], [7, 8]])
def test_a_repetitive_text_is_not_the_models_collapse(bbp, pattern):
    model = own_models.GPT()
    model.register_forward_hook(lambda _module, _args, logits: logits + 99 * (torch.arange(logits.shape[-1]) == 7))
    scalars = package.Monitor(pattern * 500, length=16).record(model, 0).scalars()
    assert (scalars["bbp/top_token_share"], scalars["bbp/collapsed"]) == (1, 0)
    text, _ = health(bbp)
    assert "one repeated token" in text and "collapsed" not in text


@pytest.mark.parametrize("block", [2, 4])
def test_a_residual_that_overflows_is_the_models_fault(bbp, block):
    write_text()
    model = tiny_model()
    save(model, "out/step1")
    model.model.layers[block].mlp.down_proj.weight.data *= 1e25
    said = bbp("eval", save(model, "out/step2").parent, *TEXT, fails=True).stderr
    assert "its residual stream overflows" in said and "diverged" in said and "installation" not in said
    assert troubles() == [("not_finite", "step2", None)]


def test_the_timeline_draws_the_stored_numbers_at_their_steps(bbp):
    write_text()
    items = write_jsonl([{"context": f"a{x}", "choices": ["b", "c"], "gold": x % 2} for x in range(9)])
    bbp("eval", save_run("out", (10, 20, 70)), *TEXT, "--task", items, "--ends")
    loss, response, residual, accuracy = figure("timeline", metric="kl").axes
    sql = "SELECT {} FROM responses WHERE (accuracy IS NULL) = ? AND block {} ORDER BY block, step"
    np.testing.assert_allclose(loss.lines[0].get_xydata(), query(sql.format("step, intact_nll", "= 1"), 1))
    np.testing.assert_allclose(accuracy.lines[0].get_xydata(), query(sql.format("step, intact_accuracy", "= 1"), 0))
    for axes, column, blocks in ((response, "kl", "BETWEEN 1 AND 3"), (residual, "residual_rms", ">= 0")):
        np.testing.assert_allclose(
            axes.collections[0].get_array().ravel(), np.ravel(query(sql.format(column, blocks), 1))
        )
        assert list(axes.collections[0].get_coordinates()[0, :, 0]) == [5, 15, 45, 95]
    assert len({(*x.get_xlim(), x.bbox.x0, x.bbox.x1) for x in (loss, response, residual, accuracy)}) == 1
    assert bbp("figure", "timeline", "--metric", "kl").stdout == f"{Path('figures/timeline-kl.png')}\n"


@pytest.mark.parametrize("paper", [False, True])
def test_a_long_timeline_marks_its_troubles_and_stages_and_stays_legible(bbp, paper):
    losses = np.linspace(4, 2, 200) + 2 * (np.arange(200) == 50)
    sizes = np.ones((200, 78))
    sizes[150:, 40:] = 500
    steps = [*range(1000, 101_000, 1000)] * 2
    course = {"intact_nll": losses[:, None], "residual_rms": sizes, "r_nat": 0.8}
    stages = [1] * 100 + [2] * 100
    names = (f"stage{stage}-step{step}" for stage, step in zip(stages, steps, strict=True) for _ in range(156))
    load_course(bbp, steps=steps, stages=stages, names=lambda *_: next(names), **course)
    drawn = figure("timeline", paper=paper)
    loss, _, residual = drawn.axes
    marks = {x.get_label(): x.get_xdata()[0] for x in loss.lines if x.get_label() in ("loss spike", "residual leaps")}
    assert marks == {"loss spike": 51_000, "residual leaps": 151_000}
    assert [[151_000, 41]] in [x.get_xydata().tolist() for x in residual.lines]
    assert [100_500] * 2 in [list(x.get_xdata()) for x in residual.lines]
    assert faults(SimpleNamespace(figure=drawn)) == []


def test_steps_that_double_get_a_logarithmic_axis_and_one_checkpoint_no_timeline(bbp):
    load_course(bbp, steps=[0, *(2**x for x in range(12))], disagreement=over_time(np.linspace(0.1, 0.5, 13)))
    assert figure("timeline").axes[0].get_xscale() == "symlog"
    bbp("import", write_counts(trajectory="single", checkpoints=1))
    assert "it needs two checkpoints" in bbp("figure", "timeline", "--trajectory", "single", fails=True).stderr


def test_few_lines_get_a_legend_and_one_towering_block_a_logarithmic_axis(bbp):
    load_course(
        bbp, disagreement=over_time([0.2, 0.3, 0.4]), kl=np.array([0.1, 9, 0.1, 0, 0.2, 0.1]) * over_time([1, 2, 3])
    )
    [plain], [towering] = (figure("profiles", metric=x).axes for x in ("disagreement", "kl"))
    assert (plain.get_yscale(), towering.get_yscale()) == ("linear", "symlog")
    assert [x.get_text() for x in plain.artists[0].get_texts()] == ["200", "100", "0"] and not plain.child_axes
