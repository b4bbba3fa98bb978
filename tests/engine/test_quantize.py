"""Rounding blocks to fewer bits, against copies of the model that really have the rounded weights."""

import copy
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import own_models
import plain
import pytest
import torch
from databases import execute
from drawings import faults
from families import FAMILIES, HOOKED, Family
from sweeps import TEXT
from task_items import choice_items, write_jsonl
from tiny import query, save, save_run, tiny_model, write_text
from torch import nn

import bbp as package
from bbp.analyse import analyse, figure
from bbp.core.interventions import Intervention
from bbp.engine.hardware import memory
from bbp.engine.hardware.kernels import linear
from bbp.engine.loading.pretrained import outline_model, shape_of
from bbp.engine.passes import rounding
from bbp.errors import BbpError

IDS = np.random.default_rng(0).integers(256, size=(2, 17))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 8}
GEMMA4 = {"vocab_size_per_layer_input": 261, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
# Each with the parameters that are rounded, and those of them whose inputs come before their outputs.
CASES = {
    "llama": (Family("llama", {"hidden_size": 40}), r"_proj\.weight", None),
    "neox": (FAMILIES["GPT-NeoX (Pythia)"], r"(dense\w*|query_key_value)\.weight", None),
    "falcon": (FAMILIES["Falcon"], r"(dense\w*|query_key_value)\.weight", None),
    "gpt2": (FAMILIES["GPT-2"], r"\bc_\w+\.weight", "."),
    "mixtral": (FAMILIES["Mixtral"], r"_proj(\.weight)?$", None),
    "shared experts": (Family("qwen2_moe", SHARED), r"_proj(\.weight)?$", None),
    "gpt-oss": (Family("gpt_oss", {**EXPERTS, "intermediate_size": 32}), r"_proj(\.weight)?$", r"\.experts"),
    "llama4": (Family("llama4_text", {**EXPERTS, "intermediate_size_mlp": 48}), r"_proj(\.weight)?$", r"\.experts"),
    "hunyuan": (Family("hunyuan_v1_moe", {"num_experts": 4, "moe_topk": 2}), r"_proj(\.weight)?$", None),
    "a gate that is no router": (Family("gemma4_text", GEMMA4), r"(_proj|_gate|_projection)\.weight", None),
    "mamba": (FAMILIES["Mamba"], r"_proj\.weight", None),
    "hooked": (HOOKED["RWKV"], r"(key|value|receptance|output)\.weight", None),
}


def by_definition(matrix, bits):
    """Round [..., output, input], one group at a time."""
    out = matrix.numpy().astype(np.float32)
    for row in np.ndindex(out.shape[:-1]):
        for start in range(0, out.shape[-1], 32):
            group = out[row][start : start + 32]
            if scale := (group.max() - group.min()) / np.float32(2**bits - 1):
                group[:] = group.min() + scale * np.round((group - group.min()) / scale)
    return torch.from_numpy(out)


def really_rounded(model, blocks, bits, names=r"_proj\.weight", transposed=None):
    other = copy.deepcopy(model)
    for block in blocks:
        for name, weight in plain.blocks_of(other)[block].named_parameters():
            if re.search(names, name):
                view = weight.data.mT if transposed and re.search(transposed, name) else weight.data
                view.copy_(by_definition(view, bits))
    return other


@torch.no_grad()
def kl_of(model, other, windows=IDS):
    logits = [[x(torch.tensor(np.array(ids[None, :-1]))) for x in (model, other)] for ids in windows]
    pairs = ([getattr(x, "logits", x)[0].double().numpy() for x in pair] for pair in logits)
    return np.array([plain.metrics(*pair, 0)["kl"].mean() for pair in pairs])


@pytest.mark.parametrize("bits", [2, 5, 8])
@pytest.mark.parametrize("shape", [(5, 7), (3, 64), (2, 9, 75)])
def test_rounding_follows_the_definition(monkeypatch, bits, shape):
    monkeypatch.setattr(rounding, "AT_ONCE", 150)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[..., 0, :32] = 0.3
    expected = by_definition(weight, bits)
    assert torch.equal(rounding.rounded(weight, bits, -1), expected)
    assert torch.equal(rounding.rounded(weight.mT.contiguous(), bits, -2).mT, expected)
    assert torch.equal(rounding.rounded(weight.half(), bits, -1), by_definition(weight.half(), bits).half())


@pytest.mark.parametrize("case", CASES)
def test_it_equals_a_copy_with_rounded_weights(case):
    family, *rule = CASES[case]
    model = tiny_model(family.model_type, **family.settings)
    for name, weight in model.named_parameters():
        if "bias" in name or "router" in name or ".gate." in name:  # so that rounding these would show
            nn.init.normal_(weight, std=0.3)
    profile = package.profile(model, IDS, interventions=["quantize:3"], bos="none")
    assert profile.method == ("hooks" if case == "hooked" else "sweep")
    choices = [*([block] for block in range(5)), range(5)]
    expected = np.array([kl_of(model, really_rounded(model, blocks, 3, *rule)) for blocks in choices])
    found = np.vstack([profile.of(name).per_window("kl") for name in ("quantize:3", "quantize-all:3")])
    assert expected.min() > 1e-5
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-7)


def stored_kl(name, bits, db="bbp.db"):
    sql = "SELECT kl FROM measurements WHERE intervention = ? AND setting = ? ORDER BY block, window"
    return np.ravel(query(sql, name, bits, db=db))


@pytest.mark.parametrize("method", ["sweep", "hooks"])
def test_eval_rounds_past_its_own_kernels_and_when_streamed(bbp, monkeypatch, start_streaming, method):
    write_text()
    monkeypatch.setattr(linear, "are_faster", lambda: True)
    if method == "hooks":
        monkeypatch.setattr("bbp.engine.passes.sweep.measure", None)
    model = tiny_model(blocks=3, hidden_size=128, intermediate_size=128, initializer_range=0.05)
    command = ["eval", save(model, "model"), *TEXT, "--intervention", "quantize:4", "--intervention", "quantize:2"]
    bbp(*command)
    windows = np.array(plain.stored_windows(), np.int64)
    for bits in (2, 4):
        expected = [kl_of(model, really_rounded(model, x, bits), windows) for x in ([0], [1], [2], range(3))]
        found = np.concatenate([stored_kl("quantize", bits), stored_kl("quantize-all", bits)])
        np.testing.assert_allclose(found, np.ravel(expected), rtol=2e-3)
    start_streaming()
    bbp(*command, "--db", "streamed.db")
    assert plain.all_rows("streamed.db") == plain.all_rows("bbp.db")


def test_a_task_is_scored_as_the_rounded_copy_scores_it(bbp):
    model = tiny_model()
    items = write_jsonl(choice_items(12))
    bbp("eval", save(model, "model"), "--task", items, "--intervention", "quantize:2")
    bbp("eval", save(really_rounded(model, range(5), 2), "copy"), "--task", items, "--db", "copy.db")
    ours = query("SELECT accuracy, intact_nll + nll_change FROM measurements WHERE intervention = 'quantize-all'")
    theirs = query("SELECT intact_accuracy, intact_nll FROM measurements WHERE block = 1", db="copy.db")
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_the_weights_are_never_touched_and_each_block_is_rounded_once_for_a_batch(monkeypatch):
    model = tiny_model().train()
    before = {name: (x, x._version, x.clone()) for name, x in model.named_parameters()}
    seen = []

    def look(*_):
        with torch._C.DisableTorchFunction():
            now = dict(model.named_parameters())
            seen.append(all(now[k] is x and x._version == v and torch.equal(x, y) for k, (x, v, y) in before.items()))

    model.model.layers[2].mlp.register_forward_hook(look)
    calls = []
    rounded = rounding.rounded
    monkeypatch.setattr(rounding, "rounded", lambda *x: calls.append(1) or rounded(*x))
    scalars = package.Monitor(IDS, interventions=["quantize:4"], bos="none").record(model, 0).scalars()
    assert seen and all(seen) and len(calls) == 5 * 7
    assert scalars["bbp/quantize4_kl/block_04"] == pytest.approx(stored_kl("quantize", 4)[-2:].mean())


class ClosureBlock(own_models.Block):
    """Reaches its layers through a closure, and has a gated MLP whose gate is no router."""

    def __init__(self):
        super().__init__()
        self.gate = gate = nn.Linear(own_models.WIDTH, own_models.WIDTH)
        self.gated = lambda x: x * nn.functional.linear(x, weight=gate.weight).sigmoid()

    def forward(self, x):
        return super().forward(x) + self.gated(self.norm1(x))


def test_a_users_own_block_is_rounded_however_it_reaches_its_weights():
    kind = type("Own", (own_models.GPT,), {"block": ClosureBlock})
    model, other = kind().eval(), kind().eval()
    for weight in (x for x in other.layers[1].parameters() if x.ndim == 2):
        weight.data = by_definition(weight.data, 2)
    ids = own_models.tokens().numpy()
    found = package.profile(model, ids, interventions="quantize:2").of("quantize:2").per_window("kl")[1]
    np.testing.assert_allclose(found, kl_of(model, other, ids), rtol=2e-3)


class OwnMoE(nn.Module):
    """Has fused experts that are declared in the given order, and a router by another name."""

    def __init__(self, order, transposed):
        super().__init__()
        self.choose = nn.Linear(own_models.WIDTH, 3)
        self.transposed = transposed
        for name in order:
            weight = 0.2 * torch.randn((3, own_models.WIDTH, 40) if name == "w2" else (3, 40, own_models.WIDTH))
            setattr(self, name, nn.Parameter(weight.mT.contiguous() if transposed else weight))

    def forward(self, x):
        w1, w2, w3 = (w if self.transposed else w.mT for w in (self.w1, self.w2, self.w3))
        each = torch.stack([((x @ w1[e]).relu() * (x @ w3[e])) @ w2[e] for e in range(3)], -1)
        return (each * (9 * self.choose(x)).softmax(-1)[..., None, :]).sum(-1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("order", [("w1", "w2", "w3"), ("w2", "w1", "w3")])
def test_a_users_own_experts_are_rounded_along_their_inputs_and_their_router_is_not(order, transposed):
    model = own_models.GPT().eval()
    model.layers[1].mlp = OwnMoE(order, transposed)
    other = really_rounded(model, [1], 3, r"\.w\d|(qkv|out)\.weight", r"\.w\d" if transposed else None)
    ids = own_models.tokens().numpy()
    found = package.profile(model, ids, interventions="quantize:3").of("quantize:3").per_window("kl")[1]
    np.testing.assert_allclose(found, kl_of(model, other, ids), rtol=2e-3)


def test_explain_rounds_one_block_in_each_row(bbp):
    model = tiny_model()
    rows = json.loads(
        bbp("explain", save(model, "m"), "--prompt", "abc", "--intervention", "quantize:2", "--json").stdout
    )
    assert [row["block"] for row in rows] == [0, 1, 2, 3, 4]
    assert "takes only" in bbp("explain", "m", "--generate", "self", "--intervention", "quantize:2", fails=True).stderr


def test_blocks_that_cost_alike_do_not_stand_out(bbp):
    write_text()
    printed = bbp("eval", save(tiny_model(), "m"), *TEXT, "--intervention", "quantize:4").stdout
    assert re.search(r"(?m)^ +all ", printed)
    execute("UPDATE measurements SET kl = 0.01 + block / 1000.0 WHERE intervention LIKE 'quantize%'")
    said = " ".join(bbp("stats").stdout.split())
    assert (
        "No few blocks stand out." in said
        and re.search(r"sum to 600(\.0+)?%", said)
        and "does not say what sparing" in said
    )


class RawMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(0.1 * torch.randn(own_models.WIDTH, own_models.WIDTH))

    def forward(self, x):
        return x + x @ self.matrix


class StaleCopy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(own_models.WIDTH, own_models.WIDTH)
        self.fused = self.layer.weight.detach().clone()

    def forward(self, x):
        return x + x @ self.fused


@pytest.mark.parametrize(("block", "reason"), [(RawMatrices, "not in linear layers"), (StaleCopy, "other tensors")])
def test_a_block_that_cannot_be_rounded_is_refused(block, reason):
    model = own_models.GPT()
    model.layers[2] = block()
    with pytest.raises(BbpError, match=f"cannot round block 2, .*{reason}"):
        package.profile(model, own_models.tokens(), interventions="quantize:4", blocks=model.layers)


@pytest.mark.parametrize("name", ["quantize", "quantize:1", "quantize:9", "quantize:16"])
def test_other_numbers_of_bits_are_refused(name):
    with pytest.raises(BbpError, match="from 2 to 8"):
        Intervention.parse(name)


def test_each_rounded_copy_counts_against_the_budget():
    shape = shape_of(outline_model(save(tiny_model(), "model")))
    rounding_two = [*Intervention("quantize", 4).conditions(5), *Intervention("quantize", 8).conditions(5)]
    skipping = [replace(x, intervention="bypass", setting=None) for x in rounding_two]
    more, less = (memory.needs_on(torch.device("cpu"), shape, "float32", 16, x)(None) for x in (rounding_two, skipping))
    assert more.streamed - less.streamed == more.in_memory - less.in_memory == 2 * 4 * shape.block_weights


def test_the_answer_names_the_block_with_outliers_since_they_came(bbp):
    write_text()
    save_run("out", (10,))
    for step in (20, 30):
        model = tiny_model(seed=step)
        model.model.layers[4].mlp.down_proj.weight.data[:, 0] = 9  # which coarsens its groups, but gets no input
        model.model.layers[4].mlp.up_proj.weight.data[0] = 0
        save(model, f"out/checkpoint-{step}")
    bbp("eval", "out", *TEXT, "--intervention", "quantize:4", "--intervention", "span:2")
    rows = {x["name"]: x for x in analyse("quantize", untrained=True)}
    sql = "SELECT kl FROM responses WHERE intervention = ? AND step = ? ORDER BY block"
    single, whole, early = (
        np.ravel(query(sql, *x)) for x in (("quantize", 30), ("quantize-all", 30), ("quantize-all", 10))
    )
    expected = {
        "whole_kl": whole[0],
        "summed_kl": single.sum(),
        "whole_change": whole[0] - early[0],
        "sum_over_whole": single.sum() / whole[0],
        "spared_share": single[4] / single.sum(),
        "spare": single[4] / single.sum(),
        "spare_since": 20,
    }
    assert {name: rows[name]["estimate"] for name in expected} == pytest.approx(expected)
    said = " ".join(bbp("stats", "--untrained").stdout.split())
    assert (
        "Rounding costs most at block 4." in said
        and "since checkpoint-20 (block 4)" in said
        and "plain rounding" in said
    )
    [name] = json.loads(re.search(r"to spare: (\[.*?\])", said)[1])
    assert model.get_submodule(name) is model.model.layers[4]
    pattern = re.search(r'"re:(.*?)"', said)[1]
    assert [x for x, _ in model.named_modules() if re.match(pattern, x)] == [
        f"{name}.{x}" for x, _ in model.get_submodule(name).named_modules() if x
    ]
    assert re.match(pattern, "model.language_model.layers.4.mlp.up_proj")
    drawn = figure("quantize", untrained=True)
    np.testing.assert_allclose(drawn.axes[0].lines[2].get_ydata(), single)
    assert faults(SimpleNamespace(figure=drawn)) == []
    assert "<section id=quantize>" in Path(bbp("report").stdout.strip()).read_text()
    assert "Rounding costs most at block 4." in " ".join(bbp("stats", "--intervention", "quantize:4").stdout.split())
