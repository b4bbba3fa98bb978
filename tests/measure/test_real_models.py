"""Downloaded models: make test-models."""

import csv
import itertools
import json

import numpy as np
import plain
import pytest
from tiny import query

pytestmark = pytest.mark.download

METRICS = ["kl", "js", "nll_change", "margin_loss", "intact_nll"]
SHORT = ["--text-seeds", 11, "--windows-per-seed", 3, "--length", 48]
MARGIN_LOSS = 4 + METRICS.index("margin_loss")
NEAR_TIE = 5e-3  # float32 rounding moves the gaps between Pythia-70M's top logits by up to 7e-3


def tie_break_shifts(model, tokens, blocks):
    """[choice, block]: how a window's mean margin_loss moves if its near ties go each possible way."""
    intact = plain.forward(model, tokens[:-1])[0]
    leaders = np.argsort(-intact, axis=1, kind="stable")[:, :4]
    edits = [{}, *map(plain.bypassing, blocks)]
    logits = np.array([np.take_along_axis(plain.forward(model, tokens[:-1], x)[0], leaders, 1) for x in edits])
    choices = []
    for z, drop in zip(logits[0], (logits[0] - logits[1:]).swapaxes(0, 1), strict=True):
        pairs = [[a, b] for a, b in itertools.permutations(range(4), 2) if abs(z[[a, b]] - z[:2]).max() < NEAR_TIE]
        choices.append([drop[:, a] - drop[:, b] - (drop[:, 0] - drop[:, 1]) for a, b in pairs])
    return np.array([sum(choice) for choice in itertools.product(*choices)]) / len(intact)


@pytest.mark.parametrize("name", ["pythia-70m", "pythia-160m"])
def test_pythia_matches_the_reference_measurements(bbp, shared, reference, name):
    bbp("eval", f"EleutherAI/{name}", "--text", shared / "corpora/wikitext-2-valid.txt")
    rows = list(csv.DictReader((reference / f"{name}-wikitext.csv").read_text().splitlines()))
    columns = ["block", "window", "positions", "disagreements", *METRICS]
    expected = np.array([[float(row[column]) for column in columns] for row in rows]).reshape(-1, 18, len(columns))
    found = np.reshape(query(f"SELECT {', '.join(columns)} FROM window_counts ORDER BY block, window"), expected.shape)
    assert (found[..., :3] == expected[..., :3]).all()
    assert abs(found - expected)[..., 3].max() <= 3
    assert abs((found - expected)[..., 3].sum(1)).max() <= 5
    # Another processor's rounding can pick another runner-up. One way of breaking ties must explain every block.
    misses = (expected - found)[..., MARGIN_LOSS]
    for window in np.flatnonzero(abs(misses).max(0) > 1e-3):
        model, tokens = plain.load(f"EleutherAI/{name}"), plain.stored_windows()[window]
        shifts = tie_break_shifts(model, tokens, found[:, 0, 0].astype(int))
        shift = shifts[abs(shifts - misses[:, window]).max(1).argmin()]
        assert shift == pytest.approx(misses[:, window], abs=1e-3)
        found[:, window, MARGIN_LOSS] += shift
    assert found[..., 4:].mean(1) == pytest.approx(expected[..., 4:].mean(1), rel=1e-3, abs=1e-3)
    assert len(query("SELECT hub_commit FROM checkpoints")[0][0]) == 40


def test_pythia_matches_the_reference_on_a_text_that_needs_no_download(bbp, reference):
    bbp("eval", "EleutherAI/pythia-70m", "--text", "demo-math")
    header, *rows = csv.reader((reference / "pythia-70m-arithmetic.csv").read_text().splitlines())
    expected, found = np.array(rows, float), np.array(query(f"SELECT {', '.join(header)} FROM profiles ORDER BY block"))
    assert (found[:, :2] == expected[:, :2]).all()
    assert abs(found - expected)[:, 2].max() <= 10  # of 4,608 positions, at which numbers are often nearly tied
    assert found[:, 3:] == pytest.approx(expected[:, 3:], rel=1e-3)


@pytest.mark.parametrize("source", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_profile_agrees_with_a_hooked_forward(bbp, source):
    bbp("eval", source, *SHORT, "--per-token")
    model, tokens = plain.load(source), plain.stored_windows()[1]
    expected = plain.metrics(*(plain.forward(model, tokens[:-1], x)[0] for x in ({}, plain.bypassing(3))), tokens[1:])
    stored = plain.stored_tokens(source.split("/")[1], "bypass", 3, 1)
    for metric in METRICS:
        np.testing.assert_allclose(stored[metric], expected[metric], rtol=1e-3, atol=1e-3)
    assert stored["intact_nll"].mean() < 6, "a language model's loss, not a wrong tokenizer's"


def test_pythia_passes_its_checks_in_half_precision(bbp):
    for dtype in ("float16", "bfloat16"):
        result = bbp("eval", "EleutherAI/pythia-70m", *SHORT, "--dtype", dtype, "--trajectory", dtype)
        assert "ambiguous" in result.stderr
    assert query("SELECT count(*), min(passed) FROM checks") == [(16, 1)]


def test_real_model_is_pruned_and_exported(bbp):
    result = json.loads(
        bbp("prune", "EleutherAI/pythia-70m", *SHORT, "--drop", 1, "--export", "pruned", "--json").stdout
    )
    ids = plain.stored_windows()[0]
    expected = plain.forward(plain.load("EleutherAI/pythia-70m"), ids, plain.bypassing(*result["dropped"]))[0]
    np.testing.assert_array_equal(plain.forward(plain.load("pruned"), ids)[0], expected)
