"""`bbp.profile` on models in memory."""

import copy
import os
import random
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import own_models as own
import pandas as pd
import plain
import pytest
import torch
from own_models import GPT, assert_matches, expected, tokens
from tiny import SMALL, query, save, tiny_model, write_text
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from bbp import BbpError, profile
from bbp.engine.hardware import heap
from bbp.engine.hardware.kernels import linear
from bbp.engine.loading.demo import byte_tokenizer
from bbp.engine.passes import hooked


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (GPT, "sweep"),
        (own.DictOfBlocks, "sweep"),
        (own.UNet, "hooks"),
        (own.UntrainedUNet, "hooks"),
        (own.SkipAsArgument, "hooks"),
        (own.StateBesideResidual, "hooks"),
        (own.ValueResidual, "hooks"),
        (own.NamedOutputs, "sweep"),
        (own.FusedResidual, "hooks"),
        (own.InPlace, "hooks"),
        (own.PositionsFirst, "hooks"),
        (own.EmbeddingReachesTheHead, "hooks"),
    ],
)
def test_own_model_agrees_with_leaving_the_block_out(kind, method):
    model = kind()
    found = profile(model, tokens())
    assert (found.blocks, found.method) == ([1, 2, 3], method)
    assert_matches(found, expected(model, tokens()))


def test_logits_are_found_in_a_tuple_and_need_no_head_module():
    model = own.TiedAndCapped().eval()
    assert_matches(profile(model, tokens()), expected(model, tokens(), lambda ids: model(ids)[1]))


def test_logits_are_told_from_hidden_states_or_else_asked_for():
    model = GPT().eval()
    wide = torch.zeros(1, 1, own.VOCABULARY + 9)
    found = profile(model, tokens(), forward=lambda ids: (wide.expand(*ids.shape, -1), model(ids)))
    assert_matches(found, expected(model, tokens()))
    with pytest.raises(BbpError, match="needs one tensor"):
        profile(model, tokens(), forward=lambda ids: (model(ids),) * 2)


def test_swap_is_refused_where_skip_connections_would_make_it_wrong():
    with pytest.raises(BbpError, match="cannot exchange"):
        profile(own.UNet(), tokens(), interventions=["swap"])


def test_users_hook_on_a_block_counts_and_sees_no_nan():
    model, sizes = GPT(), []
    model.layers[0].register_forward_hook(lambda _block, _args, output: sizes.append(output.norm()) or 2 * output)
    assert_matches(profile(model, tokens()), expected(model, tokens()))
    assert np.isfinite(sizes).all()


def test_blocks_are_found_inside_one_sequential():
    model = GPT()
    model.positions.weight.data.zero_()
    assert_matches(
        profile(nn.Sequential(model.tokens, *model.layers, model.norm, model.head), tokens()), expected(model, tokens())
    )


def test_last_positions_logits_get_an_error_that_says_what_to_pass():
    model = own.NanoGPT().eval()
    with pytest.raises(BbpError, match=r"logits of every position.*forward="):
        profile(model, tokens())
    forward = lambda ids: model(ids, ids)[0]  # noqa: E731
    found = profile(model, tokens(), blocks=model.layers, forward=forward)
    assert found.method == "sweep"
    assert_matches(found, expected(model, tokens(), forward))


def test_doubt_about_the_blocks_is_an_error_that_blocks_settles():
    model = GPT()
    model.drafts = nn.ModuleList(own.Block() for _ in range(3))
    with pytest.raises(BbpError, match="finds layers and drafts"):
        profile(model, tokens())
    assert_matches(profile(model, tokens(), blocks=model.layers), expected(model, tokens()))
    with pytest.raises(BbpError, match="never runs"):
        profile(model, tokens(), blocks=model.drafts)
    with pytest.raises(BbpError, match="in the order listed"):
        profile(model, tokens(), blocks=list(model.layers)[::-1])


def test_blocks_that_return_only_their_update_are_refused():
    with pytest.raises(BbpError, match="only their update"):
        profile(own.BareUpdates(), tokens())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either tokens, or text"),
        ({"tokens": tokens().float()}, "must be integers"),
        ({"tokens": [[1, 2, 3], [1, 2]]}, "differ in length"),
        ({"tokens": tokens() - 100}, "-100"),
        ({"tokens": tokens() + 50}, "not from its tokenizer"),
        ({"tokens": torch.cat([tokens(), tokens(1) + 50])}, "outside the vocabulary of the model, which has 50 tokens"),
        ({"tokens": tokens().repeat(1, 2)}, "longer than its context"),
        ({"tokens": np.ones((3001, 3), int)}, "up to 3,000 windows"),
        ({"tokens": np.ones((1, 32_770), int)}, "up to 32,768"),
        ({"tokens": np.ones((2000, 2502), np.uint8)}, "5,000,000 predictions"),
        ({"tokens": tokens().flatten()[:9]}, "lower length= or windows_per_seed="),
        ({"tokens": tokens(), "length": 8}, "already cut"),
        ({"tokens": {"input_ids": tokens(), "attention_mask": tokens() > 3}}, "padded"),
        ({"tokens": tokens(), "interventions": ["skip"]}, "Unknown intervention"),
        ({"tokens": tokens(), "interventions": "span:4"}, "does not fit"),
        ({"tokens": tokens(), "blocks": 5}, "blocks must be a list"),
        ({"tokens": tokens(), "blocks": []}, "blocks must be a list"),
        ({"tokens": "val.txt"}, "goes after text="),
        ({"text": "Some words.\nAnd more."}, "names a file"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message):
    with pytest.raises(BbpError, match=message):
        profile(GPT(), **arguments)


def test_one_long_sequence_is_cut_into_windows_as_a_text_is():
    stream, model = tokens(100).flatten().numpy().astype(np.uint16), GPT()
    generator = random.Random(5)
    starts = [i * 1237 + generator.randrange(1237 - 24) for i in range(2)]
    windows = torch.tensor(np.array([stream[x : x + 25] for x in starts], np.int64))
    assert_matches(profile(model, stream, length=24, windows_per_seed=2, text_seeds=[5]), expected(model, windows))


def test_wrappers_are_seen_through_and_nothing_is_compiled():
    model, compiled = GPT(), []
    reference = expected(model, tokens())
    backend = lambda graph, _: compiled.append(graph) or graph.forward  # noqa: E731
    for index, block in enumerate(model.layers):
        model.layers[index] = torch.compile(checkpoint_wrapper(block), backend=backend)
    found = profile(torch.compile(model, backend=backend), tokens(), interventions=["mlp"])
    assert (found.method, compiled) == ("sweep", [])
    assert_matches(found, reference)


def test_peft_model_gives_the_profile_of_its_merged_weights():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_dropout=0.3)
    base = profile(tiny_model(), tokens())
    tuned = get_peft_model(tiny_model(), lora).train()
    getattr(tuned, "activation_checkpointing_enable", tuned.gradient_checkpointing_enable)()
    found = profile(tuned, tokens())
    assert found.method == "sweep"
    np.testing.assert_allclose(found["kl"], profile(tuned.merge_and_unload(), tokens())["kl"], rtol=1e-3)
    assert not np.allclose(found["kl"], base["kl"], rtol=1e-2)


def test_text_gives_the_numbers_and_intervals_of_the_commands(bbp):
    model = plain.load(save(tiny_model(), "model"))
    bbp("eval", "model", "--text", write_text(), *SMALL, "--intervention", "swap", "--ends")
    bbp("stats", "bootstrap", "--metric", "kl")
    options = {"windows_per_seed": 2, "length": 24, "interventions": ["swap"], "ends": True}
    found = profile(model, text="text.txt", tokenizer=byte_tokenizer(), **options)
    table = pd.DataFrame(found.records())
    columns = ["intervention", "block", "disagreement", "kl", "margin_loss", "r_nat", "intact_nll"]
    stored = query(f"SELECT {', '.join(columns)} FROM responses ORDER BY 1, 2")
    assert table[columns].values.tolist() == [[x[0], *map(pytest.approx, x[1:])] for x in stored]
    assert list(found.of("swap")["kl"]) == list(table[table.intervention == "swap"].kl)
    intervals = query("SELECT low, high FROM results WHERE name = 'response' ORDER BY block")
    np.testing.assert_allclose(np.transpose(found.interval("kl"))[1:-1], intervals)


def test_result_can_be_read_plotted_and_logged():
    found = profile(GPT(), tokens(), interventions=["mlp"])
    assert repr(found).splitlines()[3].split()[:2] == ["2", f"{found['disagreement'][1]:.1%}"]
    bypass, mlp = found.plot("kl").axes[0].lines
    assert (list(bypass.get_ydata()), list(mlp.get_ydata())) == (list(found["kl"]), list(found.of("mlp")["kl"]))
    scalars = found.scalars()
    assert all(type(value) is float for value in scalars.values())
    assert (scalars["bbp/kl/block_03"], scalars["bbp/mlp_kl/block_01"]) == (found["kl"][2], found.of("mlp")["kl"][0])
    with pytest.raises(BbpError, match="attention was not measured"):
        found.of("attention")


def test_idle_block_shows_in_the_scalars():
    model = GPT().requires_grad_(False)
    assert profile(model, tokens()).scalars()["bbp/idle_blocks"] == 0
    for weight in (*model.layers[2].attn.out.parameters(), *model.layers[2].mlp[2].parameters()):
        weight *= 1e-3
    scalars = profile(model, tokens()).scalars()
    assert [scalars[f"bbp/idle{x}"] for x in ("_blocks", "/block_01", "/block_02")] == [1, 0, 1]


class Stateful(GPT):
    """Counts its calls, caches a table that training multiplies with, and draws random numbers in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.table, self.fails_after = None, None
        self.load, self.lengths = torch.zeros(2), []

    def embed(self, ids):
        self.calls += 1
        self.load += 1
        self.lengths.append(ids.shape[1])
        torch.rand(1), random.random(), np.random.rand()
        if self.fails_after and self.calls > self.fails_after:
            raise KeyboardInterrupt
        if self.table is None:
            self.table = torch.linspace(1, 2, own.WIDTH)
        return super().embed(ids) * self.table


def everything_about(model):
    modules = [
        (
            x.training,
            sorted(vars(x)),
            list(x._forward_hooks),
            list(x._forward_pre_hooks),
            list(x._forward_hooks_with_kwargs),
        )
        for x in model.modules()
    ]
    weights = [
        (x.requires_grad, x.data_ptr(), x._version, x.grad is None or x.grad.tolist()) for x in model.parameters()
    ]
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    flags = torch.get_float32_matmul_precision(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()
    return (
        modules,
        weights,
        (model.calls.item(), model.load.tolist(), list(model.lengths)),
        model.table,
        generators,
        flags,
        torch.get_num_threads(),
        dict(os.environ),
    )


@pytest.mark.parametrize("fails_after", [None, 1, 3, 6])
def test_it_leaves_no_trace_even_after_an_exception(monkeypatch, request, threads, fails_after):
    monkeypatch.setattr(heap, "_glibc", lambda: pytest.fail("the allocator was touched"))
    monkeypatch.setattr(linear, "PackedLinear", lambda *_: pytest.fail("weights were copied"))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model = Stateful()
    reference = expected(copy.deepcopy(model), tokens())
    model.layers[1].eval().requires_grad_(False)
    model.head.weight.grad, model.fails_after = torch.ones_like(model.head.weight), fails_after
    torch.set_float32_matmul_precision("medium")
    with torch.autocast("cpu", torch.bfloat16):
        before = everything_about(model)
        if fails_after:
            with pytest.raises(KeyboardInterrupt):
                profile(model, tokens())
        else:
            assert_matches(profile(model, tokens(), interventions=["attention"]), reference)
        assert everything_about(model) == before


@pytest.mark.parametrize(("kind", "threads"), [(Stateful, 1), (Stateful, 2), (own.UNet, 1)], indirect=["threads"])
def test_training_with_dropout_ends_on_the_same_bits(threads, kind):
    def trained(is_profiled):
        model = kind()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(4):
            if is_profiled:
                profile(model, tokens())
            own.train_step(model, optimizer, tokens(4, step))
        return torch.cat([x.flatten() for x in model.state_dict().values()])

    assert torch.equal(trained(True), trained(False))


def test_rwkv_gets_back_the_weights_that_it_rescales_in_eval_mode():
    model = tiny_model("rwkv", attention_hidden_size=32, rescale_every=2).train()
    before = copy.deepcopy(model.state_dict())
    assert profile(model, tokens()).method == "hooks"
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert not model.rwkv.layers_are_rescaled


def test_import_is_light_and_a_plain_model_needs_no_transformers():
    script = f"""
import atexit, sys, os
hooks, atexit.register = [], lambda function, *_: hooks.append(str(function.__module__)) or function
import bbp
assert not {{"torch", "numpy"}} & sys.modules.keys()
sys.path.insert(0, {str(Path(own.__file__).parent)!r})
sys.modules["plain"] = sys.modules["transformers"] = sys
import own_models
sys.modules["transformers"] = None
os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
assert bbp.profile(own_models.GPT(), own_models.tokens()).blocks == [1, 2, 3]
assert "THP_MEM_ALLOC_ENABLE" not in os.environ
assert not [name for name in hooks if name.startswith("bbp")], hooks
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_hooks_hold_the_logits_of_the_intact_pass_and_of_one_other_only(monkeypatch):
    model, made, alive = own.InPlace(), [], []

    def note(_module, _args, logits):
        made.append(weakref.ref(logits.untyped_storage()))
        alive.append(sum(x() is not None for x in made))

    def count_in_one_window(*arguments):
        with model.register_forward_hook(note):
            return measure_window(*arguments)

    measure_window = hooked._measure_windows
    monkeypatch.setattr(hooked, "_measure_windows", count_in_one_window)
    profile(model, tokens())
    assert max(alive) == 2
