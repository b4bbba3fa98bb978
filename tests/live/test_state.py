"""What a measurement restores, beyond modes and buffers, and what it says where it cannot."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import own_models as own
import pytest
import torch
from own_models import GPT, assert_matches, expected, tokens
from tiny import tiny_model
from torch import nn

from bbp import BbpError, Monitor, profile


class Losses:
    def __init__(self):
        self.terms, self.count = [1.0], 1

    def add(self, term):
        self.terms.append(term)
        self.count += 1


SHARED = Losses()


class Keeper(GPT):
    calls_of_all = deque()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.losses, self.nested = Losses(), {"stats": SimpleNamespace(total=torch.zeros(1))}
        self.generators = [torch.Generator(), random.Random(), np.random.default_rng(), np.random.RandomState()]

    def forward(self, ids):
        self.losses.add(2.0)
        SHARED.add(2.0)
        self.calls_of_all.append(1)
        self.nested["stats"].total += 1
        torch.rand(1, generator=self.generators[0])
        for generator in self.generators[1:]:
            generator.random()
        return super().forward(ids)

    def state(self):
        of_torch, of_python, of_numpy, legacy = self.generators
        draws = of_torch.get_state().tolist(), of_python.getstate(), of_numpy.bit_generator.state, legacy.get_state()
        return repr([vars(self.losses), vars(SHARED), self.calls_of_all, self.nested, draws])


def test_generators_and_other_objects_lists_are_restored(caplog):
    model = Keeper()
    before = model.state()
    profile(model, tokens())
    assert model.state() == before
    assert caplog.messages == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.tensor([torch.nan]).expand(4),
        lambda: torch.zeros(3).to(torch.float8_e4m3fn),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.inference_mode()(torch.ones)(3),
        lambda: torch.empty(0),
        lambda: torch.tensor(True),
        lambda: torch.ones(3, device="meta"),
        nn.UninitializedBuffer,
    ],
)
def test_unusual_buffer_costs_nothing(caplog, make):
    model = GPT()
    model.register_buffer("unusual", buffer := make())
    model.plain = make()
    assert_matches(profile(model, tokens()), expected(model, tokens()))
    assert model.unusual is buffer and caplog.messages == []


class Clamps(GPT):
    def forward(self, *arguments):
        self.tokens.weight.data.clamp_(-0.5, 0.5)
        return super().forward(*arguments)


def with_max_norm(model):
    next(x for x in model.modules() if isinstance(x, torch.nn.Embedding)).max_norm = 0.1
    return model


@pytest.mark.parametrize("make", [Clamps, lambda: with_max_norm(GPT()), lambda: with_max_norm(tiny_model())])
def test_weights_that_the_forward_pass_writes_to_are_restored(make):
    model, monitor = make(), Monitor(tokens())
    before = {name: (x.data_ptr(), x.clone()) for name, x in model.named_parameters()}
    records = [monitor.record(model, step) for step in (0, 1)]
    for name, weight in model.named_parameters():
        assert weight.data_ptr() == before[name][0] and torch.equal(weight, before[name][1])
    model(tokens()[:, :-1])
    assert not all(torch.equal(x, before[name][1]) for name, x in model.named_parameters())
    assert records[1]["kl"] == pytest.approx(profile(model, tokens())["kl"], rel=1e-3)


def test_write_that_cannot_be_undone_is_refused(monkeypatch):
    class Decays(GPT):
        def forward(self, *arguments):
            self.tokens.weight.clamp_(-0.5, 0.5)
            return super().forward(*arguments)

    monkeypatch.setattr("bbp.engine.model.borrowing.MOST_COPIED", 0)
    with pytest.raises(BbpError, match=r"has written to tokens\.weight"):
        profile(Decays(), tokens())


class OwnModes(GPT):
    """Scales its embedding while it trains, by a value that only `train` sets."""

    def train(self, mode=True):
        self.scale = 3.0 if mode else 1.0
        return super().train(mode)

    def embed(self, ids):
        return self.scale * super().embed(ids)


def test_model_that_overrides_train_is_measured_in_its_eval_behaviour():
    model = OwnModes().train()
    assert_matches(profile(model, tokens()), expected(GPT(), tokens()))
    assert (model.scale, model.training) == (3.0, True)


class MergingLora(nn.Linear):
    """As in loralib, where adding the update and taking it away again changes the last bits."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        return super().train(mode)


def test_lora_layer_that_merges_in_eval_mode_keeps_its_bits():
    model = GPT()
    model.head = MergingLora(own.WIDTH, own.VOCABULARY)
    before = model.head.weight.clone()
    profile(model, tokens())
    assert torch.equal(model.head.weight, before)
    assert "train" not in vars(model.head)
