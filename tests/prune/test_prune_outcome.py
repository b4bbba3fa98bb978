"""A repair is delivered only where it does no harm. The model is trained a little, so that it has something to lose."""

from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from databases import execute
from prunings import cost, mean_metrics, no_rehearsal_fixture, prune_fixture, prune_ids_fixture, save_bare, word_ids  # noqa: F401
from tiny import SMALL, query, save, tiny_model, write_text

from bbp.engine.loading.demo import byte_tokenizer
from bbp.prune import fitting

REPAIR = ["--repair", "--fit-tokens", 1500]


@pytest.fixture(name="trained", scope="module")
def trained_fixture():
    model = tiny_model(blocks=6)
    ids = torch.from_numpy(word_ids()[:4096]).view(64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return model


@pytest.fixture(name="model")
def model_fixture(trained):
    return plain.load(save_bare(trained))


def spoil(monkeypatch, first):
    """Make the repair of the gap that begins at this block far too strong, and the wrong way round."""
    solve = fitting.solve

    def spoiled(*arguments):
        solution, fit = solve(*arguments)
        return solution * (-300 if arguments[-1].first == first else 1), fit

    monkeypatch.setattr(fitting, "solve", spoiled)


def test_only_the_harmful_repair_is_left_out_and_the_costs_are_the_exports(prune_ids, model, monkeypatch):
    spoil(monkeypatch, 3)
    result = prune_ids("--blocks", "1,3", *REPAIR, "--export", "pruned")
    assert [(gap["harms"], gap["ridge"] is None) for gap in result["repair"]["gaps"]] == [(None, False), ("text", True)]
    pruned = plain.load("pruned")
    hosts = zip(pruned.model.layers[:2], (model.model.layers[0], model.model.layers[2]), strict=True)
    assert [torch.equal(new.mlp.down_proj.weight, old.mlp.down_proj.weight) for new, old in hosts] == [False, True]
    mean = mean_metrics(model, pruned)
    perplexity = cost(result, "given", 2)["perplexity"]["estimate"]
    assert perplexity == pytest.approx(np.exp(mean["intact_nll"] + mean["nll_change"]), rel=1e-5)
    assert "left out a repair that raised the loss on text" in Path("pruned/README.md").read_text()


def test_without_any_repair_left_the_costs_are_the_unrepaired_ones(prune_ids, model, monkeypatch):
    spoil(monkeypatch, 2)
    result = prune_ids("--blocks", 2, *REPAIR, "--export", "pruned")
    assert cost(result, "given", 1)["kl"] == cost(result, "unrepaired", 1)["kl"]
    assert "WORSE" not in Path("pruned/README.md").read_text()


def test_harm_that_only_the_reported_costs_show_stops_the_export(bbp, prune_ids, model, monkeypatch):
    spoil(monkeypatch, 2)
    monkeypatch.setattr("bbp.prune.repairs.Repairs.harmless", lambda repairs, _: repairs)
    assert "Leave out --repair" in prune_ids("--blocks", 2, *REPAIR, "--export", "pruned", fails=True)
    assert not Path("pruned").exists()
    printed = bbp("prune", "model", "--text", "text.npy", "--bos", "none", *SMALL, "--blocks", 2, *REPAIR).stdout
    [(worse,)] = query("SELECT count(*) FROM results WHERE name = 'loss_over_greedy' AND high < 0")
    assert printed.count("WORSE THAN NONE") == worse > 0


@pytest.mark.parametrize("suffix", [".txt", ".npy"])
def test_both_halves_of_a_sorted_file_have_both_sources(bbp, suffix):
    save(tiny_model(), "model")
    text = write_text().read_text()
    text += text.upper()
    np.save("sorted.npy", byte_tokenizer().encode(text))
    Path("sorted.txt").write_text(text)
    bbp("prune", "model", "--text", f"sorted{suffix}", *SMALL, "--blocks", 2)
    for domain in ("sorted-selection", "sorted-report"):
        assert {byte_tokenizer().decode(x).isupper() for x in plain.stored_windows(domain)} == {False, True}


def test_halves_of_an_earlier_release_are_not_mixed_with_the_new(prune):
    save(tiny_model(), "model")
    prune("--blocks", 2)
    execute("UPDATE contexts SET text_sha256 = 'another'; UPDATE windows SET token_ids = zeroblob(length(token_ids))")
    assert "--trajectory" in prune("--blocks", 2, *REPAIR, fails=True)
