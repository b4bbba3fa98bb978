"""Keeping the period in which a model repeats its kinds of block."""

import json
from itertools import chain, combinations
from pathlib import Path

from families import FAMILIES
from prunings import no_rehearsal_fixture, prune_ids_fixture, save_bare  # noqa: F401
from tiny import tiny_model

from bbp.prune.configs import Pattern


def gemma(blocks=11):
    kinds = (["sliding_attention"] * 2 + ["full_attention"]) * 4
    settings = FAMILIES["Gemma-3"].settings | {"layer_types": kinds[:blocks]}
    return tiny_model("gemma3_text", blocks=blocks, **settings).requires_grad_(False), kinds


def test_search_keeps_the_pattern_of_the_blocks_kinds_unless_told_not_to(prune_ids):
    model, kinds = gemma()
    for block in (3, 5, 7):  # they are of three kinds, and do nothing
        model.model.layers[block].post_attention_layernorm.weight.fill_(-1)
        model.model.layers[block].post_feedforward_layernorm.weight.fill_(-1)
    save_bare(model)
    for arguments in (["--blocks", 3], ["--drop", 2]):
        assert "N among 1, 3, 4, 6, 7, 9, or add --any-pattern" in prune_ids(
            *arguments, "--export", "pruned", fails=True
        )
    assert prune_ids("--drop", 3, "--export", "pruned")["dropped"] == [3, 5, 7]
    assert json.loads(Path("pruned/config.json").read_text())["layer_types"] == kinds[:8]
    assert prune_ids("--drop", 1, "--export", "one")["dropped"] == [9]
    assert len(prune_ids("--max-kl", 1e-6, "--export", "budget")["dropped"]) == 3
    assert prune_ids("--drop", 1, "--any-pattern", "--export", "any")["dropped"] == [3]
    assert ["--any-pattern" in Path(x, "README.md").read_text() for x in ("one", "any")] == [False, True]


def test_pattern_allows_exactly_the_choices_that_can_still_give_the_sources_first_kinds():
    model, kinds = gemma(9)
    pattern, interior = Pattern(model), range(1, 8)
    for count in range(1, 7):
        sets = combinations(interior, count)
        right = [x for x in sets if [kinds[n] for n in range(9) if n not in x] == kinds[: 9 - count]]
        for some in chain(combinations(interior, 1), combinations(interior, min(2, count))):
            found = pattern.completed(some, count)
            assert found in right if any(set(some) <= set(x) for x in right) else found is None
