"""Models that are not what bbp assumes get a refusal with the cure, or a warning."""

import numpy as np
import own_models as own
import pytest
import torch
from own_models import GPT, assert_matches, expected, tokens
from tiny import tiny_model

from bbp import BbpError, Monitor, profile


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level("WARNING", "bbp")


class PositionThenBatch(GPT):
    def forward(self, ids):
        return super().forward(ids.T).transpose(0, 1)


class Probabilities(GPT):
    def forward(self, ids):
        return super().forward(ids).softmax(-1)


@pytest.mark.parametrize("kind", [PositionThenBatch, Probabilities])
def test_refusal_gives_the_forward_that_is_right(kind):
    model = kind()
    with pytest.raises(BbpError, match="forward=lambda") as refusal:
        profile(model, tokens())
    cure = str(refusal.value).partition("forward=")[2].split(". ")[0].rstrip(".")
    found = profile(model, tokens(), forward=eval(cure, {"model": model}))
    assert_matches(found, expected(GPT(), tokens()))


class SeesAhead(GPT):
    def embed(self, ids):
        return super().embed(ids) + 0.1 * self.tokens(ids.roll(-1, 1))


class MixesWindows(GPT):
    def embed(self, ids):
        x = super().embed(ids)
        return x + 0.1 * (x - x.mean(0))  # nothing, for one window


class NoHead(GPT):
    def forward(self, ids):
        return self.norm(self.body(self.embed(ids)))


def test_windows_that_affect_each_other_get_one_warning(caplog):
    monitor, model = Monitor(tokens() % own.WIDTH), MixesWindows()
    for step in range(2):
        assert monitor.record(model, step).error is None
    assert ["affect each other" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("kind", "cure"), [(SeesAhead, "check the causal mask"), (NoHead, "applies the head")])
def test_what_is_no_causal_language_model_is_refused(kind, cure):
    with pytest.raises(BbpError, match=cure):
        Monitor(tokens() % own.WIDTH).record(kind(), 0)


@pytest.mark.parametrize("kind", [MixesWindows, own.OneWindowOnly])
def test_model_that_needs_one_window_at_a_time_gets_that(kind):
    found = profile(kind(), tokens())
    assert found.method == "hooks"
    assert_matches(found, expected(GPT(), tokens()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_usual_models_get_no_warning(caplog, dtype):
    for model in (GPT(), own.UNet(), own.PositionsFirst(), tiny_model(), tiny_model("mixtral")):
        profile(model.to(dtype), tokens())
    assert caplog.messages == []


def test_fresh_model_with_projections_at_zero_is_measured_and_probed_again_later():
    model, monitor = PositionThenBatch().requires_grad_(False), Monitor(tokens())
    model.positions.weight.zero_()
    for block in model.layers:
        for weight in (*block.attn.out.parameters(), *block.mlp[2].parameters()):
            weight.zero_()
    assert monitor.record(model, 0)["kl"] == pytest.approx(np.zeros(3), abs=1e-9)
    assert "[position, batch]" in monitor.record(PositionThenBatch(), 1).error


class UpdateFirst(GPT):
    class block(own.Block):
        def forward(self, update, residual):
            return update + residual

    def body(self, x):
        for block in self.layers:
            x = block(4 * block.mlp(x), x)
        return x


class NormedFirst(GPT):
    class block(own.Block):
        def forward(self, normed, x):
            return x + self.attn(normed)

    def body(self, x):
        for block in self.layers:
            x = block(self.norm(x), x)
        return x


class PairUnderAnotherName(GPT):
    class block(own.Block):
        def forward(self, update, stream):
            return self.mlp(self.norm1(stream + update)), stream + update

    def body(self, x):
        update = torch.zeros_like(x)
        for block in self.layers:
            update, x = block(update, x)
        return x + update


@pytest.mark.parametrize("kind", [UpdateFirst, NormedFirst, PairUnderAnotherName])
def test_blocks_whose_first_argument_is_not_the_residual_are_refused(kind):
    with pytest.raises(BbpError, match="does not seem to be the residual"):
        profile(kind(), tokens())


@pytest.mark.parametrize("callers", [None, torch.float16])
def test_model_that_needs_autocast_runs_under_the_callers_or_bfloat16(caplog, callers):
    model, dtype = own.NeedsAutocast(), callers or torch.bfloat16
    with torch.autocast("cpu", dtype, enabled=callers is not None):
        found = profile(model, tokens())
    with torch.autocast("cpu", dtype):
        reference = [expected(model, window[None])["kl"][:, 0] for window in tokens()]
    np.testing.assert_allclose(found.per_window("kl").T, reference, rtol=1e-3)
    assert f"autocast to {str(dtype).removeprefix('torch.')}" in caplog.text


def test_failure_that_autocast_does_not_cure_is_reported_as_it_first_came():
    def forward(ids):
        raise ValueError(f"autocast is {torch.is_autocast_enabled('cpu')}")

    with pytest.raises(BbpError, match="autocast is False"):
        profile(GPT(), tokens(), forward=forward)
