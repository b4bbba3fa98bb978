"""Training order: from names where they are certain, and otherwise from the user."""

import json
import random
import shutil
from itertools import permutations
from pathlib import Path

import pytest
from databases import execute
from sweeps import TEXT, measured, refusal, rows, watch_loads
from tiny import query, save, save_run, tiny_model, write_text

from bbp.core.settings import Evaluation
from bbp.core.steps import Place, step_in_name
from bbp.errors import BbpError
from bbp.inputs.checkpoints.order import Source, choose_checkpoints, named_source

FINAL, BASE = Source("final", "/run", role="final"), Source("step9000", "/pretrained/step9000", step=0, role="base")
LONG_CONTEXT = ["step50000-tokens210B", "step2627139-tokens15T", "longctx-step125"]
HEADER = "trajectory,run,domain,checkpoint,step,block,positions,disagreements"
GIVEN = ["--order", "given"]


def places(names, stored=None, **choice):
    sources = [named_source(x, f"/run/{x}") if isinstance(x, str) else x for x in names]
    addresses = {name: f"/run/{name}" for name in stored or {}}
    return choose_checkpoints(
        sources, stored or {}, addresses, Evaluation(("/run",), **choice), [x.address for x in sources]
    )[1]


def save_series(names, blocks=3):
    write_text(words=400)
    return [save(tiny_model(blocks=blocks, seed=seed), Path("run", name)) for seed, name in enumerate(names)]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500", 500),
        ("iter_0000500", 500),
        ("global_step500", 500),
        ("500", 500),
        ("epoch=3-step=500", 500),
        ("step500_2024", 500),
        ("step14k", 14_000),
        ("step1M", 1_000_000),
        ("step1.5M", 1_500_000),
        ("step-1431k-3T", 1_431_000),
        ("step1e5", 100_000),
        ("step_10_000", 10_000),
        ("step1,200,000", 1_200_000),
        ("step100-350M", 100),
        ("step100_350M", 100),
        ("step12main", 12),
        ("model_000500.pt", 500),
        ("model-2", None),
        ("epoch1.5", None),
        ("llama-7b", None),
        ("footstep5", None),
    ],
)
def test_step_in_a_name(name, step):
    assert step_in_name(name) == step


@pytest.mark.parametrize(
    "names",
    [
        ["step250k", "step500k", "step1M"],
        ["step_500", "step_9_000", "step_10_000"],
        ["phase1_checkpoint_055500", "phase2_checkpoint_214387", "phase3_checkpoint_027728"],
        ["stage1-step900-tokens4B", "stage1-step10000-tokens1.1T", "stage2-ingredient1-step50-tokens1B"],
        ["step900", "stage2-step100"],
        ["step0", "model-step5", "model-step10-final"],
        ["epoch=0-step=90-val_loss=2.31", "epoch=1-step=180-val_loss=2.05"],
        ["2024-01-05-step90", "2024-01-06-step180"],
        ["step90-a1b2c3d", "step180-00ff1e2"],
    ],
)
def test_certain_names_give_the_order_however_they_are_listed(names):
    for listed in permutations(names):
        assert list(places(listed)) == names


@pytest.mark.parametrize(
    "names",
    [
        LONG_CONTEXT[1:],
        ["lc-4k-to-32k-step-8000", "lc-32k-to-64k-step-4000"],
        ["step0750000", "extension_step0000250"],
        ["stage2-step47684", "stage2-step47000-mix-round5-from-2T-ckpt"],
        ["stage1-step900", "longctx-step125"],
        ["stage1-step900", "phase2-step100"],
        ["epoch1-step900", "epoch2-step100"],
        ["step900-tokens4B", "step100-tokens5T"],
        ["step900", "epoch2"],
        ["step900-seed1", "step100-seed2"],
        ["checkpoint-100", "mid"],
        ["checkpoint-100", "llama"],
        ["annealed", "checkpoint-100"],
        ["dpo", "sft"],
        ["tuned", "llama"],
        ["ep1", "ep2"],
    ],
)
def test_uncertain_names_are_refused_until_the_order_is_given(names):
    with pytest.raises(BbpError, match=r"do not say whether .* --order given"):
        places(names)
    for listed in permutations(names):
        found = places(listed, order="given")
        assert tuple(found) == listed
        assert all(step_in_name(name) in (None, place.step) for name, place in found.items())


def test_main_branch_listed_before_its_own_steps_is_refused():
    main, early = named_source("model", "lab/model@main"), named_source("step5", "lab/model@step5")
    with pytest.raises(BbpError, match="do not say"):
        places([main, early])
    assert list(places([early, main])) == ["step5", "model"]


def test_a_name_of_another_series_is_refused_in_a_later_call_too():
    stored = places(LONG_CONTEXT[:2])
    with pytest.raises(BbpError, match="do not say"):
        places(LONG_CONTEXT[2:], stored)
    assert list(places(LONG_CONTEXT[2:], stored, order="given")) == LONG_CONTEXT


def test_later_checkpoints_join_their_series_in_a_given_order():
    stored = places(["step100", "step900", "long-step50"], order="given")
    expected = ["step100", "step900", "step1000", "long-step25", "long-step50"]
    assert list(places(["long-step25", "step1000"], stored)) == expected
    assert list(places(["step100", "step1000", "long-step25", "long-step50"], stored, order="given")) == expected
    with pytest.raises(BbpError, match="do not say"):
        places(["sft-step10"], stored)


def test_count_spreads_over_the_given_order_and_can_be_raised_later():
    names = ["z-step100", "z-step200", "y-step100", "y-step200", "x-step100"]
    few = places(names, order="given", count=3)
    assert list(few) == ["z-step100", "y-step100", "x-step100"]
    assert places(names, places(names, order="given", count=2), order="given") == places(names, order="given")


def test_any_stored_share_of_a_given_list_gives_the_same_places():
    generator = random.Random(0)
    pool = [f"{series}-step" for series in ("short", "long", "sft") for _ in range(3)] + ["llama", "tuned"]
    for _ in range(100):
        drawn = generator.sample(pool, 6)  # the series interleave, and the steps of each rise
        names = [f"{x}{(0, 1, 50)[drawn[:i].count(x)]}" if "step" in x else x for i, x in enumerate(drawn)]
        whole = places(names, order="given")
        part = generator.sample(names, 3)
        assert list(whole) == names
        assert places(names, {name: whole[name] for name in part}, order="given") == whole
        assert places(names, places([x for x in names if x in part], order="given"), order="given") == whole


@pytest.mark.parametrize(
    "names",
    [
        ["step1000", "step200"],
        ["checkpoint-100", "mid", "checkpoint-20"],
        ["step1000", "longctx-step5", "step200"],
        ["longctx-step5", "stage2-step5", "stage1-step900"],
        ["final", "step100", "step200"],
        ["checkpoint-10", "base"],
        ["tuned", "base_model"],
        ["best", "checkpoint-10", "checkpoint-20"],
        ["last.ckpt", "step=5.ckpt"],
        ["model-1000", "model-200"],
        ["ep1", "ep10", "ep2"],
        ["tokens1T", "tokens500B"],
    ],
)
def test_a_given_order_that_the_names_contradict_is_refused(names):
    with pytest.raises(BbpError, match="the other way round"):
        places(names, order="given")


@pytest.mark.parametrize(
    "names",
    [
        ["base", "tuned"],
        ["base", "sft", "dpo"],
        ["base", "checkpoint-10", "aligned"],
        ["llama", "checkpoint-10"],
        ["checkpoint-10", "last"],
        ["Qwen2.5-0.5B", "Qwen2.5-0.5B-Instruct"],
    ],
)
def test_names_without_steps_need_no_option_where_their_place_is_known(names):
    assert list(places(names)) == names


def test_a_pattern_behind_a_base_model_is_not_taken_for_an_order():
    with pytest.raises(BbpError, match="whether dpo or sft"):
        places(["base", "dpo", "sft"])


@pytest.mark.parametrize("order", ["names", "given"])
def test_base_stays_first_and_the_final_model_last(order):
    stored = places([BASE, "checkpoint-10", FINAL], order=order)
    assert [place.step for place in stored.values()] == [0, 10, 11]
    for later in (["checkpoint-11"], [BASE, "checkpoint-10", "checkpoint-11", FINAL]):
        assert list(places(later, stored, order=order)) == ["step9000", "checkpoint-10", "checkpoint-11", "final"]


def test_a_model_listed_after_a_run_follows_its_final_model_as_the_run_grows():
    stored = places(["checkpoint-10", FINAL, "aligned"], order="given")
    grown = places(["checkpoint-10", "checkpoint-20", FINAL, "aligned"], stored, order="given")
    assert list(grown) == ["checkpoint-10", "checkpoint-20", "final", "aligned"]
    assert list(places(["checkpoint-30"], grown))[2:] == ["checkpoint-30", "final", "aligned"]
    with pytest.raises(BbpError, match="whether aligned or checkpoint-30"):
        places(["checkpoint-30"], places(["checkpoint-10", "aligned"], order="given"))


def test_new_checkpoints_are_not_placed_beside_misread_ones():
    with pytest.raises(BbpError, match=r"step1M before step500k.*bbp reorder"):
        places(["step500k"], {"step1M": Place(0, 1)})


def test_eval_refuses_a_doubtful_folder_and_honours_the_order_given(bbp):
    folders = save_series(LONG_CONTEXT)
    assert "--order given" in refusal(bbp("eval", "run", *TEXT, fails=True))
    assert "is only one" in refusal(bbp("eval", "run", *GIVEN, *TEXT, fails=True))
    bbp("eval", *folders, *GIVEN, *TEXT)
    assert measured() == LONG_CONTEXT
    assert "order" not in bbp("eval", "run", *TEXT).stderr  # the order is stored now

    bbp("eval", "run", "--exclude", "long*", *TEXT, "--db", "parts.db")
    bbp("eval", "run", "--match", "long*", *GIVEN, *TEXT, "--db", "parts.db")
    for shard in ("0/2", "1/2"):
        bbp("eval", *folders, *GIVEN, *TEXT, "--shard", shard)
    bbp("merge", *Path().glob("bbp.shard*.db"), "--db", "merged.db")
    assert rows("parts.db") == rows("merged.db") == rows()


def test_folders_that_each_count_their_own_steps_are_not_interleaved(bbp):
    sft, dpo = ["checkpoint-10", "checkpoint-30"], ["checkpoint-5", "checkpoint-20"]
    for seed, folder in enumerate([*(f"sft/{x}" for x in sft), *(f"dpo/{x}" for x in dpo), "more/checkpoint-40"]):
        save(tiny_model(blocks=3, seed=seed), folder)
    write_text(words=400)
    assert "--order given" in refusal(bbp("eval", "sft", "dpo", *TEXT, fails=True))
    bbp("eval", "sft", *TEXT)
    assert "--order given" in refusal(bbp("eval", "dpo", "--trajectory", "sft", *TEXT, fails=True))
    bbp("eval", "sft", "dpo", *GIVEN, *TEXT)
    assert measured() == sft + dpo
    assert "checkpoint-10 to checkpoint-20" in bbp("stats").stdout
    bbp("eval", "sft", "more", *TEXT, "--db", "resumed.db")
    assert [x for (x,) in query("SELECT step FROM checkpoints ORDER BY stage, step", db="resumed.db")] == [10, 30, 40]


def test_reorder_without_names_does_not_confirm_a_base_model_at_the_end(bbp):
    Path("in.csv").write_text(f"{HEADER}\nm,a,web,checkpoint-10,10,1,10,1\nm,a,web,base,11,1,10,1")
    bbp("import", "in.csv")
    execute("UPDATE checkpoints SET source = '/run/' || name, placement = 'name'")
    assert "List the checkpoints" in refusal(bbp("reorder", fails=True))
    bbp("reorder", "base", "checkpoint-*")
    assert measured() == ["base", "checkpoint-10"]


def test_exclude_takes_several_patterns_and_must_leave_something(bbp):
    save_series(["step1", "step2", "step30", "step4"])
    assert "leaves no checkpoint" in refusal(bbp("eval", "run", "--exclude", "*", *TEXT, fails=True))
    patterns = ["--exclude", "step3*", "--exclude", "step1", "--exclude", "stpe4"]
    assert "--exclude 'stpe4' has no effect" in bbp("eval", "run", *patterns, *TEXT, fails=True).stderr
    bbp("eval", "run", *patterns[:4], "--count", 2, *TEXT)
    assert query("SELECT name FROM checkpoints ORDER BY step") == [("step2",), ("step4",)]


@pytest.mark.parametrize(
    ("names", "misread", "warning", "arguments"),
    [
        (["step250k", "step500k", "step1M"], "step = iif(name = 'step1M', 1, step)", "WRONG ORDER", []),
        (LONG_CONTEXT, "stage = 0", "do not say which came first", ["step*", "run/longctx-step125/"]),
    ],
)
def test_an_order_stored_by_format_1_is_flagged_and_corrected(bbp, monkeypatch, names, misread, warning, arguments):
    bbp("eval", *save_series(names, blocks=5), *GIVEN, *TEXT)
    right = rows(), json.loads(bbp("stats", "persistence", "--json").stdout)
    execute(f"UPDATE checkpoints SET placement = 'name', {misread}")
    loads = watch_loads(monkeypatch)
    assert measured()[0] == names[-1]
    assert warning in bbp("status").stderr and warning in bbp("eval", "run", *TEXT).stderr
    assert warning in refusal(bbp("stats", "persistence", fails=True))
    bbp("reorder", *arguments)
    assert query("SELECT 1 FROM results WHERE NOT stale") == []
    assert "reorder" not in bbp("eval", "run", *TEXT).stderr
    assert (rows(), json.loads(bbp("stats", "persistence", "--json").stdout)) == right
    assert loads == []


def test_reordered_run_equals_one_given_rightly_even_after_the_wrong_command_again(bbp):
    early, late = save_series(["early", "late"])
    for db, sources in (("bbp.db", (late, early)), ("right.db", (early, late))):
        bbp("eval", *sources, *GIVEN, "--trajectory", "t", *TEXT, "--db", db)
        bbp("perturb", "matched", "--scales", "1", "--db", db)
    assert "bbp reorder" in refusal(bbp("eval", early, late, "--trajectory", "t", *TEXT, fails=True))
    bbp("reorder", "early", "late")
    for order in ([], GIVEN):
        bbp("eval", late, early, "--trajectory", "t", *order, *TEXT)
    assert rows() == rows("right.db")
    assert bbp("stats", "matched", "--json").stdout == bbp("stats", "matched", "--json", "--db", "right.db").stdout
    bbp("reorder", "late", "early")
    bbp("eval", shutil.copytree(early, "run/aligned"), *GIVEN, "--trajectory", "t", *TEXT)
    bbp("reorder", "early", "late", "aligned")
    assert "unadjusted_change" in bbp("stats", "matched", "--json").stdout  # though the pair is not the run's ends


def test_reorder_keeps_imported_steps_and_refuses_an_unclear_list(bbp):
    lines = [f"m,{run},web,{name},{step},1,10,1" for run in "ab" for name, step in (("long", 125), ("main", 9000))]
    Path("in.csv").write_text("\n".join([HEADER, *lines]))
    bbp("import", "in.csv")
    before = Path("bbp.db").read_bytes()
    assert "leaves out long of run a" in refusal(bbp("reorder", "main", fails=True))
    assert "like 'lung'" in refusal(bbp("reorder", "main", "lung", fails=True))
    assert "like 'main'" in refusal(bbp("reorder", "main", "long", "main", fails=True))
    assert "has no run 'c'" in refusal(bbp("reorder", "--run", "c", fails=True))
    assert Path("bbp.db").read_bytes() == before
    bbp("reorder", "main", "long")
    assert query("SELECT DISTINCT name, stage, step FROM checkpoints ORDER BY 2") == [
        ("main", 0, 9000),
        ("long", 1, 125),
    ]


def test_base_model_joins_a_stored_run_only_in_front(bbp):
    write_text(words=400)
    bbp("eval", save_run("out", (1, 2), blocks=3), *TEXT)
    base = save(tiny_model(blocks=3), "llama")
    for sources in ([base], ["out", base]):
        assert "--order given" in refusal(bbp("eval", *sources, "--trajectory", "out", fails=True))
    bbp("eval", base, "out", "--trajectory", "out")
    assert measured() == ["llama", "checkpoint-1", "checkpoint-2"]
