import json
import shutil

import numpy as np
import plain
import pytest
import torch
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.engine.passes import perturbations
from bbp.store import measurements

EARLY, FINAL = "checkpoint-10", "checkpoint-30"
EVAL = ["eval", "run", "--text", "text.txt", "--device", "cpu"]


@pytest.fixture
def perturb(bbp):
    write_text()
    save_run("run", (10, 30), blocks=6)
    return lambda *arguments, **options: bbp("perturb", *arguments, "--device", "cpu", **options)


def common_target(models, ids, block):
    return np.minimum(*(plain.relative(*plain.forward(model, ids)[1][block]) for model in models))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3), ("bfloat16", 4e-2)])
def test_matched_values_agree_with_a_hooked_forward(bbp, perturb, dtype, tolerance):
    bbp(*EVAL, *SMALL, "--dtype", dtype)
    perturb("matched")
    models = {name: plain.load(f"run/{name}", dtype) for name in (EARLY, FINAL)}
    tokens = plain.stored_windows()[3]
    for name, block, scale in [(EARLY, 1, 0.25), (FINAL, 2, 0.75), (FINAL, 4, 1.0)]:
        target = scale * common_target(models.values(), tokens[:-1], block)

        def edit(h, h_plus, target=target):
            beta = torch.tensor(target / plain.relative(h[0], h_plus[0]))[:, None]
            return (h_plus.double() + beta * (h.double() - h_plus.double())).to(h.dtype)

        intact, before, intact_normed = plain.forward(models[name], tokens[:-1])
        changed, after, normed = plain.forward(models[name], tokens[:-1], {block: edit})
        sizes = [plain.relative(a[1], b[1]) for a, b in zip(after[block:], before[block:], strict=True)]
        expected = {"js": plain.metrics(intact, changed, tokens[1:])["js"], "r_target": target, "r_exec": sizes[0]}
        expected |= {f"r_after_{index}": size for index, size in enumerate(sizes[1:], block + 1)}
        expected["r_final"] = plain.relative(normed, intact_normed)
        stored = plain.stored_tokens(name, "matched", block, 3, scale)
        assert stored.keys() - expected.keys() == {"excluded", "r_nat"}
        for field, values in expected.items():
            np.testing.assert_allclose(
                stored[field], values, rtol=tolerance * (3 if field == "js" else 1), err_msg=field
            )
    stored_checks = dict(query("SELECT name, min(passed) FROM checks WHERE job = 'matched' GROUP BY 1"))
    assert stored_checks["ideal_target_error"] == stored_checks["observed_target_error"] == 1


def test_control_directions_agree_with_a_hooked_forward(bbp, perturb):
    bbp(*EVAL, *SMALL)
    perturb("directions")
    assert query("SELECT DISTINCT block FROM responses WHERE intervention = 'random' ORDER BY 1") == [(1,), (2,), (4,)]
    models = [plain.load(f"run/{name}") for name in (EARLY, FINAL)]
    tokens = plain.stored_windows()[5]
    intact, states, intact_normed = plain.forward(models[1], tokens[:-1])
    h, h_plus = (x.double().numpy() for x in states[2])
    natural, draw = h - h_plus, np.random.default_rng([3103, 2, 5]).standard_normal(h.shape, np.float32)
    size = common_target(models, tokens[:-1], 2)[:, None] * np.linalg.norm(h_plus, axis=1, keepdims=True)
    best, runner_up = np.argsort(-intact, axis=1)[:, :2].T
    unembedding = models[1].lm_head.weight.detach()
    for kind, setting, direction in [
        ("natural", 1, natural),
        ("random", 3103, draw - natural * ((draw * natural).sum(1) / (natural**2).sum(1))[:, None]),
        ("permuted", 137, natural[(np.arange(24) + 137) % 24]),
    ]:
        delta = torch.tensor(size * direction / np.linalg.norm(direction, axis=1, keepdims=True)).float()
        changed, _, normed = plain.forward(models[1], tokens[:-1], {2: lambda h, h_plus, delta=delta: h_plus + delta})
        stored = plain.stored_tokens(FINAL, kind, 2, 5, setting)
        np.testing.assert_allclose(stored["js"], plain.metrics(intact, changed, tokens[1:])["js"], rtol=1e-3)
        np.testing.assert_allclose(stored["r_final"], plain.relative(normed, intact_normed), rtol=1e-3)
        cosine = torch.cosine_similarity(delta, unembedding[best] - unembedding[runner_up]).abs()
        np.testing.assert_allclose(stored["readout_cosine"], cosine, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_beta_0_and_1_give_the_intact_and_bypassed_state_bit_for_bit(dtype):
    generator = torch.Generator().manual_seed(0)
    h, h_plus = (torch.randn(2, 50, 64, generator=generator) * torch.logspace(-3, 3, 64)).to(dtype)
    h = h.flip(1)
    assert not torch.equal((h_plus.float() + (h.float() - h_plus.float())).to(dtype), h), "the plain formula misses"
    assert torch.equal(perturbations.interpolate(h, h_plus, torch.zeros(50)).to(dtype), h_plus)
    assert torch.equal(perturbations.interpolate(h, h_plus, torch.ones(50)).to(dtype), h)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_checkpoint_paired_with_its_copy_gives_exactly_zero_and_the_natural_bypass(bbp, perturb, dtype):
    shutil.copytree(f"run/{EARLY}", f"run/{FINAL}", dirs_exist_ok=True)
    bbp(*EVAL, *SMALL, "--dtype", dtype)
    pair = ["--pair", EARLY, FINAL]
    assert "two different checkpoints" in perturb("matched", fails=True).stderr
    perturb("matched", *pair)
    rows = [x for name in ("matched", "propagation") for x in json.loads(bbp("stats", name, *pair, "--json").stdout)]
    contrasts = [(x["estimate"], x["low"] or 0, x["high"] or 0) for x in rows if x["name"].endswith("_change")]
    assert contrasts == [(0, 0, 0)] * 13
    sql = "SELECT checkpoint, block, disagreements, kl, js, margin_loss FROM responses WHERE {} ORDER BY 1, 2"
    assert query(sql.format("intervention = 'matched' AND setting = 1")) == query(sql.format("intervention = 'bypass'"))


def test_random_directions_depend_on_neither_batch_size_nor_resumption(bbp, perturb, monkeypatch):
    bbp(*EVAL, *SMALL)
    shutil.copy("bbp.db", "whole.db")
    perturb("directions", "--db", "whole.db")
    save_batch, calls = measurements.save_batch, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        save_batch(*arguments)

    monkeypatch.setattr(measurements, "save_batch", interrupted)
    perturb("directions", "--batch-size", 1, fails=True)
    assert "has not been run for" in bbp("stats", "directions", fails=True).stderr
    perturb("directions", "--batch-size", 3)
    assert plain.all_rows("bbp.db") == plain.all_rows("whole.db")
    shutil.rmtree("run")
    perturb("directions")  # finished, so it needs no weights


def test_later_checkpoint_never_reuses_the_old_pairs_results(bbp, perturb):
    bbp(*EVAL, *SMALL)
    perturb("matched", "--scales", 1)
    old = json.loads(bbp("stats", "matched", "--json").stdout)
    save(tiny_model(blocks=6, seed=7), "run/checkpoint-40")
    bbp(*EVAL, *SMALL)
    assert query("SELECT min(stale) FROM results") == [(1,)]
    assert json.loads(bbp("stats", "matched", "--json").stdout) == old  # the only pair that was perturbed
    perturb("matched", "--scales", 1)
    sql = "SELECT partner, js FROM responses WHERE checkpoint = ? AND block = 1 AND intervention = 'matched'"
    assert len(set(dict(query(sql, EARLY)).values())) == 2
    assert json.loads(bbp("stats", "matched", "--json").stdout) != old
    assert json.loads(bbp("stats", "matched", "--json", "--pair", 10, 30).stdout) == old


def test_positions_without_an_update_are_excluded_at_both_checkpoints(bbp, perturb):
    model = tiny_model(blocks=6).requires_grad_(False)
    for layer in (model.model.layers[2].self_attn.o_proj, model.model.layers[2].mlp.down_proj):
        layer.weight.zero_()
    save(model, f"run/{EARLY}")
    bbp(*EVAL, *SMALL)
    assert perturb("matched", "--scales", 1).stdout.split()[-2:] == ["432", "144"]
    rows = query("SELECT positions, excluded, js FROM responses WHERE intervention = 'matched' AND block = 2")
    assert rows == [(0, 144, None)] * 2
    assert not plain.stored_tokens(FINAL, "matched", 2, 0, 1)["js"].any()
    perturb("directions")
    results = json.loads(bbp("stats", "--json").stdout)
    assert [x["estimate"] for x in results if x["name"] == "excluded"] == [144, 6 * 144]


def test_perturbation_that_misses_its_target_stops_the_run(bbp, perturb, monkeypatch):
    bbp(*EVAL, *SMALL)
    interpolate = perturbations.interpolate
    monkeypatch.setattr(perturbations, "interpolate", lambda h, h_plus, beta: interpolate(h, h_plus, beta * 1.0001))
    assert "ideal_target_error check" in perturb("matched", fails=True).stderr
    assert query("SELECT name FROM checks WHERE NOT passed") == [("ideal_target_error",)]
    assert query("SELECT count(*) FROM measurements WHERE intervention = 'matched'") == [(0,)]


def test_refusals(bbp, perturb):
    bbp("eval", f"run/{EARLY}", *EVAL[2:], *SMALL)
    assert "two different checkpoints" in perturb("matched", fails=True).stderr
    bbp(*EVAL, *SMALL)
    assert "its own direction back" in perturb("directions", "--shift", 48, fails=True).stderr
    assert "early checkpoint first" in perturb("matched", "--pair", FINAL, EARLY, fails=True).stderr
    assert "--scales" in perturb("matched", "--scales", "0,nan", fails=True).stderr
    save(tiny_model(blocks=6, seed=7), f"run/{FINAL}")
    assert "changed since it was measured" in perturb("matched", fails=True).stderr


def test_statistics_follow_the_last_commands_settings(bbp, perturb):
    bbp(*EVAL, *SMALL)
    scales = lambda: [x["scale"] for x in json.loads(bbp("stats", "matched", "--json").stdout) if x["scale"]]  # noqa: E731
    for asked, expected in (("0.5,1", [0.5, 1]), ("0.1", [0.1]), ("0.5,1", [0.5, 1])):
        perturb("matched", "--scales", asked)
        assert scales() == expected
