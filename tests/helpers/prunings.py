"""What the tests of `bbp prune` share."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import plain
import pytest
from tiny import SMALL, save, write_text

from bbp.engine.hardware import memory


def _pruner(bbp, *text):
    def run(*arguments, fails=False):
        result = bbp("prune", "model", "--text", *text, *SMALL, "--json", *arguments, fails=fails)
        return result.stderr if fails else json.loads(result.stdout)

    return run


@pytest.fixture(name="prune")
def prune_fixture(bbp):
    """Prunes the folder `model`, and gives the JSON or the refusal."""
    return _pruner(bbp, write_text())


@pytest.fixture(name="no_rehearsal")
def no_rehearsal_fixture(monkeypatch):
    """Writes an export only once, at the end."""
    monkeypatch.setattr("bbp.prune.export.Exporter.rehearse", lambda _: None)


@pytest.fixture(name="prune_ids")
def prune_ids_fixture(bbp, no_rehearsal):
    """As `prune`, but quicker: on token ids, for a model from `save_bare`, and with no rehearsal."""
    np.save("text.npy", word_ids())
    return _pruner(bbp, "text.npy", "--bos", "none")


def word_ids():
    """Random words of four tokens, with a fifth between them."""
    return np.insert(np.random.default_rng(0).integers(64, 76, (4000, 4)), 4, 220, axis=1).ravel()


def save_bare(model):
    """Save it as `model` without a tokenizer, so that bbp neither reports on texts of its own nor generates."""
    return save(model, "model", tokenizer=False)


@pytest.fixture(name="every_repair")
def every_repair_fixture(monkeypatch):
    """Keeps repairs whatever they do to the loss, which in a model with random weights is a matter of chance."""
    monkeypatch.setattr("bbp.prune.repairs.Repairs.harmless", lambda repairs, _: repairs)
    monkeypatch.setattr("bbp.prune.pruning.judge_costs", lambda _: [])


def halves(sequence):
    """Of a short text: eight stretches, dealt in turn."""
    stretches = [sequence[n * len(sequence) // 8 : (n + 1) * len(sequence) // 8] for n in range(8)]
    return stretches[::2], stretches[1::2]


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def edit_config(**changes):
    Path("model/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | changes))


def force_streaming(monkeypatch):
    """A tiny model's weights are too small a part of its needs for any budget to do that reliably."""
    fit = memory.fit_model
    monkeypatch.setattr(memory, "fit_model", lambda *arguments: replace(fit(*arguments), stream=True))


def cost(result, method, count):
    return next(x for x in result["costs"] if x["method"] == method and len(x["dropped"]) == count)


def shrink(layer, factor):
    for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
        projection.weight *= factor


def mean_metrics(original, pruned, domain="text-report", bypassed=()):
    """By plain forwards over the stored windows."""
    measured = [
        plain.metrics(
            plain.forward(original, x[:-1])[0], plain.forward(pruned, x[:-1], plain.bypassing(*bypassed))[0], x[1:]
        )
        for x in plain.stored_windows(domain)
    ]
    return {name: np.mean([window[name] for window in measured]) for name in measured[0]}
