import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import torch
from families import FAMILIES, HOOKED
from prunings import (  # noqa: F401
    cost,
    every_repair_fixture,
    force_streaming,
    halves,
    mean_metrics,
    no_rehearsal_fixture,
    prune_fixture,
    prune_ids_fixture,
    save_bare,
    shrink,
)
from sweeps import watch_loads
from tiny import query, save, tiny_model, write_text

from bbp.core.windows import cut_windows
from bbp.engine.model.opened import opened
from bbp.prune import fitting, folds, walk
from bbp.prune.samples import mixture, outside
from bbp.prune.terms import Gap

pytestmark = pytest.mark.usefixtures("every_repair", "no_rehearsal")

REPAIR = ["--repair", "--fit-tokens", 1500]
NORM_AFTER_MLP = ["OLMo-2", "OLMo-3", "Gemma-2", "Gemma-3", "Gemma-3, multimodal", "OPT-350m (post-norm)"]
LIKE_OTHERS = ["Qwen2", "Qwen3", "Qwen3-MoE", "Mistral", "Phi-3", "Cohere"]  # their MLPs are as Llama's or Mixtral's


def random_ids(windows, seed=0):
    return np.random.default_rng(seed).integers(256, size=(windows, 24))


def test_fit_is_weighted_ridge_regression_at_the_best_held_out_strength(monkeypatch):
    monkeypatch.setattr(fitting, "PANEL", 20)
    monkeypatch.setattr(fitting, "BATCH_TOKENS", 120)
    module, fitted, held_out = tiny_model(blocks=6), random_ids(23), random_ids(6, seed=1)
    gaps = [Gap(2, 2), Gap(2, 4), Gap(3, 3)]
    with opened(module) as model:
        found = list(fitting.fit(model, folds.find_folds(model, fitted[:1]), gaps, fitted, held_out))

    def rows(gap, windows):
        x, y = [], []
        with module.model.layers[gap.host].mlp.down_proj.register_forward_pre_hook(
            lambda _, args: x.append(args[0][0])
        ):
            for ids in windows:
                states = plain.forward(module, ids)[1]
                size = states[gap.host][1].norm(dim=1, keepdim=True)
                x[-1] = x[-1] / size
                y.append((states[gap.last][1] - states[gap.host][1]) / size)
        return torch.cat(x).double().numpy(), torch.cat(y).double().numpy()

    assert [gap for gap, _, _ in found] == gaps
    for gap, repair, fit in found:
        (x, y), (other_x, other_y) = rows(gap, fitted), rows(gap, held_out)
        unit = np.square(x).sum(0).mean() * np.eye(48)
        maps = {strength: np.linalg.solve(x.T @ x + strength * unit, x.T @ y) for strength in fitting.STRENGTHS}
        errors = {strength: np.square(other_y - other_x @ own).sum() for strength, own in maps.items()}
        assert fit.ridge == min(errors, key=errors.get)
        assert fit.recovered == pytest.approx(1 - errors[fit.ridge] / np.square(other_y).sum(), abs=1e-4)
        np.testing.assert_allclose(repair.map, maps[fit.ridge], atol=1e-4)


@pytest.mark.parametrize("sign", [-1, 0])
def test_repair_that_does_not_help_on_held_out_tokens_is_left_out(sign):
    x = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    workers = SimpleNamespace(map=lambda function, items: list(map(function, items)))
    sums = [fitting.RidgeSums(8, x.device) for _ in range(2)]
    for own, y in zip(sums, (x[:, :4], sign * x[:, :4]), strict=True):
        own.add_inputs(x, workers)
        own.add_target(Gap(1, 1), x, y, workers)
    solution, fit = fitting.solve(*sums, Gap(1, 1))
    assert (solution, fit.ridge) == (None, None)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NORM_AFTER_MLP + LIKE_OTHERS])
def test_reported_cost_is_that_of_the_exported_model_and_below_the_unrepaired(prune_ids, name):
    family = FAMILIES[name]
    save_bare(tiny_model(family.model_type, **family.settings).bfloat16())
    result = prune_ids("--blocks", "1,3", *REPAIR, "--long-length", 64, "--any-pattern", "--export", "pruned")
    original, pruned = plain.load("model"), plain.load("pruned")
    mean, found = mean_metrics(original, pruned), cost(result, "given", 2)
    assert found["kl"]["estimate"] == pytest.approx(mean["kl"], rel=1e-4)
    assert found["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"] + mean["nll_change"]), rel=1e-5)
    assert found["kl"]["estimate"] < cost(result, "unrepaired", 2)["kl"]["estimate"]
    assert result["preview"]["parameters_before"] == original.num_parameters()
    assert result["preview"]["parameters_after"] == pruned.num_parameters()
    assert json.loads(Path("pruned/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("name", LIKE_OTHERS)
def test_repair_is_measured_as_a_plain_forward_pass_with_its_weights_and_lowers_the_cost(name):
    module = tiny_model(FAMILIES[name].model_type, **FAMILIES[name].settings)
    batch = cut_windows(random_ids(40).ravel().tolist(), seeds=(1,), per_seed=8, length=24, opening=(), name="").batch()
    with opened(module) as model:
        found = folds.find_folds(model, batch.inputs[:1])
        [(_, repair, _)] = fitting.fit(model, found, [Gap(2, 2)], random_ids(80, seed=1), random_ids(8, seed=2))
        [repaired], [unrepaired] = (
            walk.measure(model, batch, [(2,)], lambda _, x=x: x, model.dtype) for x in (repair, None)
        )
    intact, host = plain.forward(module, batch.inputs[0])[0], module.model.layers[1]
    folds.put_weights(host, repair.weights(host, torch.float32))
    expected = plain.metrics(intact, plain.forward(module, batch.inputs[0], plain.bypassing(2))[0], 0)
    np.testing.assert_allclose(repaired["kl"][:24], expected["kl"], rtol=1e-3, atol=1e-6)
    assert repaired["kl"].mean() < unrepaired["kl"].mean()


@pytest.mark.parametrize("name", [*NORM_AFTER_MLP, *HOOKED])
def test_family_without_a_fold_is_refused_before_the_search(prune_ids, name):
    family = {**FAMILIES, **HOOKED}[name]
    save_bare(tiny_model(family.model_type, **family.settings))
    assert "Leave out --repair" in prune_ids("--drop", 1, *REPAIR, fails=True)
    for table in ("measurements", "requests", "failures"):
        assert query(f"SELECT count(*) FROM {table}") == [(0,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_folds_are_found_with_their_scale_in_every_dtype(dtype):
    found = {}
    for name in ("Granite", "GPT-2", "Mixtral", "Gemma-2"):
        family = FAMILIES[name]
        with opened(tiny_model(family.model_type, **family.settings).to(dtype)) as model:
            found[name] = [(x.layer, round(x.scale, 2)) for x in folds.find_folds(model, random_ids(1)).values()]
    assert found["Granite"] == [("mlp.down_proj", 0.5)] * 3
    assert found["GPT-2"] == [("mlp.c_proj", 1)] * 3
    assert [scale for _, scale in found["Mixtral"]] == [1] * 3
    assert found["Gemma-2"] == []


def test_search_scores_candidates_after_their_repair(prune_ids):
    """Block 3 does much, but only what block 2's MLP can do as well. Block 4 does little."""
    model = tiny_model(blocks=6).requires_grad_(False)
    layers = model.model.layers
    layers[2].mlp.down_proj.weight.zero_()
    layers[3].self_attn.o_proj.weight.zero_()
    for name in ("gate_proj", "up_proj"):
        getattr(layers[3].mlp, name).weight.copy_(getattr(layers[2].mlp, name).weight)
    shrink(layers[4], 0.1)
    save_bare(model)
    assert prune_ids("--drop", 1, "--db", "plain.db")["dropped"] == [4]
    result = prune_ids("--drop", 1, *REPAIR, "--db", "repair.db")
    assert result["dropped"] == [3]
    assert cost(result, "greedy", 1)["kl"]["high"] < 1e-3 * cost(result, "unrepaired", 1)["kl"]["low"]
    [gap] = result["repair"]["gaps"]
    assert (gap["folded_into"], gap["recovered"]) == (2, pytest.approx(1, abs=1e-3))


def test_a_map_from_the_largest_columns_acts_the_same_on_all_the_columns():
    x = torch.randn(50, 10, generator=torch.Generator().manual_seed(0)) * 2 ** torch.arange(10)
    columns, narrow_map = fitting._Columns(4), torch.arange(12.0).view(4, 3)
    narrow = columns.narrow(x.clone())
    assert torch.equal(narrow, x[:, [9, 8, 7, 6]])
    torch.testing.assert_close(x @ columns.widen(narrow_map), narrow @ narrow_map, rtol=1e-4, atol=1e-2)


def test_search_with_narrow_fits_still_finds_the_block_that_a_repair_replaces(prune_ids, monkeypatch):
    monkeypatch.setattr(fitting, "FEWEST_COLUMNS", 1)
    fit, sizes = fitting.fit, set()
    monkeypatch.setattr(fitting, "fit", lambda *x: sizes.add(x[-1]) or fit(*x))
    model = tiny_model(blocks=6).requires_grad_(False)
    layers = model.model.layers
    layers[3].self_attn.o_proj.weight.zero_()
    layers[3].mlp.load_state_dict(layers[2].mlp.state_dict())
    layers[2].mlp.down_proj.weight.zero_()
    save_bare(model)
    result = prune_ids("--drop", 1, *REPAIR)
    assert sizes == {model.config.hidden_size, model.config.intermediate_size}
    assert (result["dropped"], result["repair"]["gaps"][0]["recovered"]) == ([3], pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize(("room", "whole", "narrow"), [(20e9, 10, 1), (9e9, 30, 3)])
def test_passes_of_the_first_step_for_an_8b_model_are_as_documented(room, whole, narrow):
    gaps = [Gap(block, block) for block in range(1, 31)]
    passes = [len(fitting.FitMemory(14336, 4096, 257, x).passes(gaps, room)) for x in (False, True)]
    assert passes == [whole, narrow]


def test_every_step_of_a_search_costs_what_its_blocks_cost_alone(prune_ids):
    save_bare(tiny_model(blocks=7))
    searched = prune_ids("--drop", 4, *REPAIR)
    for count in (2, 4):
        alone = prune_ids("--blocks", ",".join(map(str, searched["dropped"][:count])), *REPAIR, "--db", f"{count}.db")
        assert cost(alone, "given", count)["kl"] == pytest.approx(cost(searched, "greedy", count)["kl"], rel=1e-5)


def test_candidates_share_the_blocks_before_their_first_difference():
    module, calls = tiny_model(blocks=7), []
    batch = cut_windows(list(range(100)), seeds=(1,), per_seed=1, length=24, opening=(), name="").batch([0])
    with opened(module) as model:
        for index, block in enumerate(model.blocks):
            block.mlp.register_forward_hook(lambda *_, index=index: calls.append(index))
        walk.measure(model, batch, [(2, 4), (2, 5)], lambda gap: None, torch.float32)
    assert np.bincount(calls)[1:].tolist() == [2, 1, 3, 2, 2, 3]


def test_fitting_windows_mix_the_texts_and_overlap_neither_the_selection_windows_nor_one_another():
    texts = range(50_000), range(100_000, 150_000), range(200_000, 201_000)
    chosen = [cut_windows(ids, seeds=(1, 2), per_seed=3, length=20, opening=(7,), name="") for ids in texts]
    text = mixture(list(map(outside, texts, chosen)), 16_384, 1024, (7,))
    assert text.shape == (16, 1025)
    assert set(text[:, 0]) == {7}
    tokens, selected = text[:, 1:].ravel().tolist(), {x for windows in chosen for x in windows.tokens.ravel().tolist()}
    assert len({*tokens, *selected}) == 16_384 + len(selected)
    first, second, short = np.bincount(np.array(tokens) // 100_000)
    assert short > 600 and abs(first - second) < 1000
    assert {0, 1} <= set(text[:, -1] // 100_000)


def test_sample_of_a_huge_text_leaves_out_the_selection_windows_by_their_content():
    selection = cut_windows(range(5000), seeds=(1, 2), per_seed=3, length=20, opening=(), name="")
    stretches = outside(np.arange(503, 5000), selection).reshape(-1, 20)
    assert 200 <= len(stretches) < 224
    assert max(np.isin(ids, selection.tokens).sum() for ids in stretches) < 4


def test_repair_is_fitted_on_long_windows_whatever_the_length(prune_ids, monkeypatch):
    save_bare(tiny_model())
    fit, shapes = fitting.fit, []
    monkeypatch.setattr(fitting, "fit", lambda *x: shapes.append(x[3].shape[1]) or fit(*x))
    assert prune_ids("--blocks", 2, *REPAIR)["longest_checked"] == 64
    assert prune_ids("--blocks", 2, *REPAIR, "--long-length", 40)["longest_checked"] == 40
    assert shapes == [64, 40]


def test_fit_never_sees_the_reporting_half(prune):
    save(tiny_model(), "model")
    first = prune("--blocks", 2, *REPAIR, "--export", "first")
    text = Path("text.txt").read_text()
    Path("text.txt").write_text("".join(x + y.upper() for x, y in zip(*halves(text), strict=True)))
    second = prune("--blocks", 2, *REPAIR, "--export", "second", "--db", "second.db")
    assert first["costs"] != second["costs"]
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


def test_rows_of_another_fitting_text_are_not_reused(prune_ids):
    save_bare(tiny_model())
    few, many = (prune_ids("--blocks", 2, "--repair", "--fit-tokens", tokens) for tokens in (200, 3000))
    assert (few["repair"]["fit_tokens"], many["repair"]["fit_tokens"]) == (256, 3008)
    assert cost(many, "given", 1) != cost(few, "given", 1)
    assert many["costs"] == prune_ids("--blocks", 2, "--repair", "--fit-tokens", 3000, "--db", "fresh.db")["costs"]


def test_interrupted_repair_resumes_and_a_finished_one_loads_nothing(prune_ids, monkeypatch):
    save_bare(tiny_model(blocks=6))
    whole = prune_ids("--drop", 2, *REPAIR, "--db", "whole.db")
    solve, solved = fitting.solve, []

    def interrupted(*arguments):
        solved.append(arguments[-1])
        if len(solved) == 4:
            raise KeyboardInterrupt
        return solve(*arguments)

    monkeypatch.setattr(fitting, "solve", interrupted)
    prune_ids("--drop", 2, *REPAIR, fails=True)
    resumed = prune_ids("--drop", 2, *REPAIR)
    assert (resumed["costs"], resumed["repair"]) == (whole["costs"], whole["repair"])
    assert len(solved) <= 4 + 1 + 2 + 3  # four single blocks, one again, two longer gaps, and the final fits
    loads = watch_loads(monkeypatch)
    assert prune_ids("--drop", 2, *REPAIR) == resumed
    assert loads == []
    for path in Path(os.environ["BBP_CACHE"], "repairs").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-5])
    assert prune_ids("--drop", 2, *REPAIR, "--export", "pruned")["costs"] == whole["costs"]


def test_least_memory_streams_fits_in_several_passes_and_changes_no_number(prune, monkeypatch):
    save(tiny_model(), "model")
    whole = prune("--drop", 2, *REPAIR, "--db", "whole.db")
    least = prune("--drop", 2, *REPAIR, "--max-memory", "1kB", fails=True).split("needs ")[1].split(". ")[0]
    fit, hosts_per_pass = fitting.fit, []
    monkeypatch.setattr(fitting, "fit", lambda *x: hosts_per_pass.append(len({gap.host for gap in x[2]})) or fit(*x))
    force_streaming(monkeypatch)
    streamed = prune("--drop", 2, *REPAIR, "--max-memory", least.replace(" ", ""))
    assert (streamed["costs"], streamed["repair"]) == (whole["costs"], whole["repair"])
    assert streamed["preview"]["continuations"] == whole["preview"]["continuations"]
    assert set(hosts_per_pass) == {1}
    assert all(json.loads(x)["streamed"] for (x,) in query("SELECT environment FROM executions"))


def test_budget_is_held_by_the_repair_that_is_delivered(prune_ids, monkeypatch):
    monkeypatch.setattr("bbp.prune.samples.SEARCH_SHARE", 300)  # so that the search's fit is poorer
    save_bare(tiny_model(blocks=7))
    order = prune_ids("--drop", 3, *REPAIR)["dropped"]
    prune_ids("--blocks", f"{order[0]},{order[1]}", *REPAIR, "--export", "two")
    kl = mean_metrics(plain.load("model"), plain.load("two"), "text-selection")["kl"]
    assert prune_ids("--max-kl", 1.001 * kl, *REPAIR)["dropped"] == order[:2]
    assert prune_ids("--max-kl", 0.999 * kl, *REPAIR)["dropped"] == order[:1]


def test_text_with_no_room_for_a_fit_is_refused(prune):
    save(tiny_model(), "model")
    write_text(words=40)
    assert "no room" in prune("--drop", 1, "--repair", fails=True)
    assert not Path("bbp.db").exists()
