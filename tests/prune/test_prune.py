import json
import re
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
import transformers
from families import HOOKED
from prunings import (  # noqa: F401
    cost,
    every_repair_fixture,
    halves,
    mean_metrics,
    no_rehearsal_fixture,
    prune_fixture,
    prune_ids_fixture,
    save_bare,
    shrink,
)
from task_items import choice_items, expected_item, write_jsonl
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.analyses.questions import VERSIONS
from bbp.core.interventions import Condition
from bbp.core.windows import cut_windows
from bbp.engine.loading import pretrained
from bbp.engine.model.opened import opened
from bbp.engine.passes import sweep


def test_planted_near_identity_blocks_are_dropped_and_costs_come_from_the_other_half(bbp, prune):
    model = tiny_model(blocks=7).requires_grad_(False)
    shrink(model.model.layers[4], 0.01)
    shrink(model.model.layers[2], 0.03)
    save(model, "model")
    result = prune("--drop", 2)
    assert result["dropped"] == cost(result, "block_influence", 2)["dropped"] == [4, 2]
    assert cost(result, "best_span", 2)["kl_over_greedy"]["low"] > 0

    text, tokenizer = Path("text.txt").read_text(), transformers.AutoTokenizer.from_pretrained("model")
    parts = dict(zip(("text-selection", "text-report"), map("\n\n".join, halves(text)), strict=True))
    assert all(tokenizer.decode(x) in half for name, half in parts.items() for x in plain.stored_windows(name))
    mean = mean_metrics(model, model, bypassed=(2, 4))
    found = cost(result, "greedy", 2)
    assert found["kl"]["estimate"] == pytest.approx(mean["kl"], rel=1e-3)
    assert found["agreement"]["estimate"] == pytest.approx(1 - mean["disagreement"])
    assert found["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"] + mean["nll_change"]), rel=1e-4)
    assert cost(result, "intact", 0)["perplexity"]["estimate"] == pytest.approx(np.exp(mean["intact_nll"]), rel=1e-4)
    assert query("SELECT count(*) FROM profiles") == [(0,)]
    assert query("SELECT DISTINCT given_name, role FROM results WHERE domain LIKE 'text%'") == [
        ("text", "report"),
        ("text", "long"),
    ]
    verdicts = json.loads(bbp("stats", "verdicts", "--json").stdout)
    assert {x["versus"]: x["part"] for x in verdicts} == {
        "lowest_blocks": "same",
        "best_span": "worse",
        "block_influence": "same",
    }
    assert "Blocks to drop: 4, 2." in bbp("prune", "model", "--text", "text.txt", *SMALL, "--drop", 2).stdout


def test_joint_cost_of_two_blocks_that_cancel_is_measured_not_summed(prune_ids):
    model = tiny_model(blocks=6, mlp_bias=True).requires_grad_(False)
    shift = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 4
    for block, sign in ((2, 1), (3, -1)):
        shrink(model.model.layers[block], 0)
        model.model.layers[block].mlp.down_proj.bias.copy_(sign * shift)
    save_bare(model)
    result = prune_ids("--drop", 2)
    assert sorted(result["dropped"]) == [2, 3]
    assert cost(result, "greedy", 1)["kl"]["low"] > 1e-3
    assert cost(result, "greedy", 2)["kl"]["high"] < 1e-8


def test_greedy_measures_again_where_the_lowest_singles_would_add_up(prune_ids):
    model = tiny_model(blocks=5, mlp_bias=True).requires_grad_(False)
    shift = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 300
    for block, factor in ((1, 1), (2, 1.1), (3, -1.3)):
        shrink(model.model.layers[block], 0)
        model.model.layers[block].mlp.down_proj.bias.copy_(factor * shift)
    save_bare(model)
    result = prune_ids("--drop", 2)
    assert (result["dropped"], cost(result, "lowest_blocks", 2)["dropped"]) == ([1, 3], [1, 2])


def test_interrupted_pruning_resumes_and_a_finished_one_loads_nothing(bbp, prune_ids, monkeypatch):
    save_bare(tiny_model(blocks=6))
    whole = prune_ids("--drop", 3, "--db", "whole.db")
    measure, calls = sweep.measure, []

    def interrupted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return measure(*arguments, **options)

    monkeypatch.setattr(sweep, "measure", interrupted)
    prune_ids("--drop", 3, fails=True)
    assert "0 done, 1 missing" in bbp("status").stdout
    assert prune_ids("--drop", 3) == whole
    assert "1 done, 0 missing" in bbp("status").stdout
    monkeypatch.delattr(pretrained, "load_weights")
    assert prune_ids("--drop", 3) == whole


def test_bad_requests_are_refused_before_any_work(prune):
    save(tiny_model(), "model")
    assert "never writes over" in prune("--drop", 1, "--export", "model", fails=True)
    assert "from 1 to 3" in prune("--drop", 4, fails=True)
    for arguments, message in [
        ([], "exactly one"),
        (["--drop", 1, "--blocks", 2], "exactly one"),
        (["--drop", 0], "from 1 to 3"),
        (["--blocks", "0,2"], "from 1 to 3"),
        (["--blocks", "4"], "from 1 to 3"),
        (["--blocks", "2,2"], "twice"),
        (["--blocks", "2-3"], "commas"),
        (["--max-kl", "nan"], "--max-kl"),
        (["--max-kl", 0], "above 0"),
        (["--drop", 1, "--fit-tokens", 500], "Add --repair"),
        (["--drop", 1, "--repair", "--fit-tokens", 0], "at least 1"),
    ]:
        assert message in prune(*arguments, fails=True)
    assert not Path("bbp.db").exists()


def test_each_checkpoint_keeps_its_own_results(bbp):
    save_run("out", (1, 2))
    for step in (1, 2):
        bbp("prune", f"out/checkpoint-{step}", "--text", write_text(), *SMALL, "--drop", 1)
    assert query("SELECT DISTINCT checkpoint, stale FROM results ORDER BY 1") == [
        ("checkpoint-1", 0),
        ("checkpoint-2", 0),
    ]


def test_results_are_stored_with_the_version_of_their_analysis(bbp, prune_ids, monkeypatch):
    monkeypatch.setitem(VERSIONS, "prune", 7)
    save_bare(tiny_model())
    prune_ids("--blocks", 2)
    assert query("SELECT name, version FROM analyses") == [("prune", 7)]
    bbp("export", "results")  # which marks the results of any other version as stale
    assert query("SELECT DISTINCT stale FROM results") == [(0,)]


def test_json_has_the_released_keys(prune_ids):
    save_bare(tiny_model())
    result = prune_ids("--drop", 1)
    assert list(result)[:8] == [
        "dropped",
        "numbering",
        "blocks",
        "metric",
        "trajectory",
        "intervals",
        "export",
        "costs",
    ]
    assert list(cost(result, "best_span", 1))[:6] == [
        "method",
        "dropped",
        "perplexity",
        "kl",
        "agreement",
        "kl_over_greedy",
    ]


def test_given_blocks_are_measured_with_no_search(prune_ids):
    save_bare(model := tiny_model(blocks=6))
    result = prune_ids("--blocks", "4,1")
    assert [(x["method"], x["dropped"]) for x in result["costs"]] == [("intact", []), ("given", [4, 1])]
    expected = mean_metrics(model, model, bypassed=(1, 4))["kl"]
    assert cost(result, "given", 2)["kl"]["estimate"] == pytest.approx(expected, rel=1e-4)
    assert query("SELECT DISTINCT dropped, domain = 'text-selection' FROM responses") == [("[1, 4]", 0)]


def test_budget_drops_as_many_blocks_as_it_allows_on_the_selection_windows(prune_ids):
    save_bare(model := tiny_model(blocks=6))
    two = prune_ids("--drop", 2)
    kl = mean_metrics(model, model, "text-selection", bypassed=two["dropped"])["kl"]
    assert prune_ids("--max-kl", 1.001 * kl) == two
    assert prune_ids("--max-kl", 0.999 * kl)["dropped"] == two["dropped"][:1]
    assert sorted(prune_ids("--max-kl", 1000)["dropped"]) == [1, 2, 3, 4]
    assert "No block can be dropped" in prune_ids("--max-kl", 1e-9, "--db", "new.db", fails=True)
    assert query("SELECT count(*) FROM failures", db="new.db") == [(0,)]


def test_mixture_chooses_on_all_texts_and_reports_on_each(prune):
    model = tiny_model(blocks=6).requires_grad_(False)
    digits = transformers.AutoTokenizer.from_pretrained(save(model, "model"))("0123456789")["input_ids"]
    # Block 1 acts only on digits, which alone have a first coordinate. Block 3 does a little everywhere.
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[digits, 0] = 1
    for block, factor in ((0, 0), (3, 0.1)):
        shrink(model.model.layers[block], factor)
    model.model.layers[1].self_attn.o_proj.weight.zero_()
    model.model.layers[1].mlp.up_proj.weight[:, 1:] = 0
    save(model, "model")
    Path("digits.txt").write_text("".join(map(str, range(2000))))
    alone, result = prune("--drop", 1, "--db", "alone.db"), prune("--drop", 1, "--text", "digits.txt")

    def kl(domain, block):
        return mean_metrics(model, model, domain, bypassed=[block])["kl"]

    best = min(range(1, 5), key=lambda block: kl("text-selection", block) + kl("digits-selection", block))
    assert result["dropped"] == [best] != alone["dropped"]
    found = {x["text"]: x["kl"]["estimate"] for x in result["costs"] if x["method"] == "greedy"}
    assert found == pytest.approx({text: kl(f"{text}-report", best) for text in ("text", "digits")}, rel=1e-4)


def test_costs_at_early_and_late_positions_and_on_unseen_text_are_those_of_the_export(bbp, prune):
    save(model := tiny_model(), "model")
    options = ["--blocks", 2, "--repair", "--fit-tokens", 900, "--report-text", write_text("other.txt", seed=1)]
    result = prune(*options, "--export", "pruned")
    found = {x["text"]: x["perplexity_ratio"]["estimate"] for x in result["other_costs"] if x["method"] == "given"}
    pruned, long = plain.load("pruned"), plain.stored_windows("text-long-64")
    rises = np.array(
        [
            plain.metrics(*(plain.forward(x, ids[:-1])[0] for x in (model, pruned)), ids[1:])["nll_change"]
            for ids in long
        ]
    )
    expected = {"text at positions 0 to 31": rises[:, :32].mean(), "text at positions 32 to 63": rises[:, 32:].mean()}
    for text in ("other", "demo-code", "demo-general"):
        expected[text] = mean_metrics(model, pruned, f"{text}-report")["nll_change"]
    assert found == pytest.approx({text: np.exp(rise) for text, rise in expected.items()}, rel=1e-4)
    assert "checked have 64 tokens" in Path("pruned/README.md").read_text()
    assert prune(*options[:-2], "--db", "alone.db")["costs"] == result["costs"]
    assert "bbp prune drops block 2 of model and repairs the gaps." in " ".join(bbp("stats").stdout.split())


@pytest.mark.usefixtures("every_repair", "no_rehearsal")
@pytest.mark.parametrize("options", [["--task"], ["--text", "text.txt", "--task"], ["--report-task"]])
def test_task_is_reported_on_items_that_played_no_part(bbp, options):
    write_text()
    save(model := tiny_model(), "model")
    items = choice_items(40)
    command = ["prune", "model", *SMALL, "--drop", 1, "--repair", "--fit-tokens", 900, *options, write_jsonl(items)]
    printed = bbp(*command, "--export", "pruned").stdout
    sql = "SELECT token_start - 1 FROM windows JOIN contexts ON id = context_id WHERE domain = ?"
    chosen, reported = ({line for (line,) in query(sql, f"task-{half}")} for half in ("selection", "report"))
    assert (len(chosen), len(reported)) == ((20, 20) if "--task" in options else (0, 40)) and not chosen & reported
    before, after = (
        np.array([expected_item(x, items[line], {})["intact_accuracy"] for line in reported])
        for x in (model, plain.load("pruned"))
    )
    assert f"On task ({len(reported)} items), accuracy goes from {before.mean():.1%} to {after.mean():.1%}" in printed
    assert re.search(f"it loses {(before > after).sum()} right answers? and gains {(before < after).sum()}", printed)
    assert bool(re.search(rf"greedy +[0-9] +{100 * after.mean():.0f}(\.0+)?%? \[", printed)) == ("--task" in options)
    assert printed.index("On task") < printed.index("Parameters go") < printed.index("top-1 agreement")


def test_search_runs_the_blocks_before_a_removal_only_once():
    module, calls = tiny_model(blocks=7), []
    batch = cut_windows(list(range(100)), seeds=(1,), per_seed=1, length=24, opening=(), name="").batch([0])
    with opened(module) as model:
        for index, block in enumerate(model.blocks):
            block.mlp.register_forward_hook(lambda *_, index=index: calls.append(index))
        sweep.measure(model, batch, [Condition.dropping((2, 4)), Condition.dropping((2, 5))])
    assert np.bincount(calls)[1:].tolist() == [1, 1, 2, 2, 2, 3]


def test_summary_gives_the_size_and_what_each_model_writes(bbp):
    save(tiny_model(), "model")
    arguments = ["--blocks", 2, "--repair", "--fit-tokens", 500, "--export", "my model"]
    printed = bbp("prune", "model", "--text", write_text(), *SMALL, *arguments).stdout
    models = {"intact": plain.load("model"), "pruned": plain.load("my model")}
    assert f"from {models['intact'].num_parameters():,} to {models['pruned'].num_parameters():,}" in printed
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    prompt = torch.tensor(plain.stored_windows("text-report")[0][None, :12]).long()
    for name, model in models.items():
        written = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, 12:]
        assert f"{name}  {tokenizer.decode(written)!r}" in printed
    assert "times as fast" in printed
    assert "understates" in printed
    assert "lm_eval --model hf --model_args 'pretrained=my model'" in printed


@pytest.mark.parametrize("name", HOOKED)
def test_model_that_needs_hooks_is_searched_too(bbp, name):
    save(tiny_model(HOOKED[name].model_type, **HOOKED[name].settings), "model")
    printed = bbp("prune", "model", "--text", write_text(), *SMALL, "--drop", 2).stdout
    dropped = [int(x) for x in printed.split("Blocks to drop: ")[1].split(".")[0].split(",")]
    [(kl,)] = query("SELECT kl FROM responses WHERE domain = 'text-report' AND dropped = ?", str(sorted(dropped)))
    assert kl == pytest.approx(mean_metrics(plain.load("model"), plain.load("model"), bypassed=dropped)["kl"], rel=1e-3)
    assert "Parameters go from" in printed


def test_trainer_folder_gives_its_final_model(prune):
    save_run("model", (1, 2))
    assert "Name the one" in prune("--blocks", 2, fails=True)
    save(final := tiny_model(), "model")
    found = cost(prune("--blocks", 2, "--export", "pruned"), "given", 1)["kl"]["estimate"]
    assert found == pytest.approx(mean_metrics(final, plain.load("pruned"))["kl"], rel=1e-4)


@pytest.mark.parametrize("choice", [["--blocks", "1,3"], ["--drop", 2, "--repair"]])
def test_every_kind_of_pruning_has_its_figure_and_report(bbp, prune, choice):
    save(tiny_model(), "model")
    write_text(words=500)
    prune(*choice, "--text", write_text("other.txt", seed=1, words=500))
    bbp("figure", "prune")
    assert list(Path().rglob("*prune*.p*"))
    bbp("report")
    [report] = Path().rglob("*.html")
    assert ("Unrepaired, its" in report.read_text()) == ("--repair" in choice)
