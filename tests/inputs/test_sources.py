from pathlib import Path

import pytest

from bbp.core.settings import Evaluation
from bbp.core.steps import Place
from bbp.errors import BbpError
from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.order import choose_checkpoints, matching
from bbp.inputs.checkpoints.sources import default_trajectory, find_checkpoints


def models(*folders):
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text("{}")


def ordered(*arguments, stored=None, **choice):
    evaluation, places = Evaluation(arguments, **choice), {name: Place(*x) for name, x in (stored or {}).items()}
    found = matching(find_checkpoints(arguments), evaluation.match, evaluation.exclude)
    return [
        (x.name, x.step)
        for x in choose_checkpoints(found, places, {x.name: x.address for x in found}, evaluation, ())[0]
    ]


def steps(*arguments, **choice):
    return [step for _, step in ordered(*arguments, **choice)]


def test_trainer_folder_gives_its_checkpoints_in_numeric_order(caplog):
    caplog.set_level("INFO", "bbp")
    models("out/checkpoint-1000", "out/checkpoint-500", "out/tmp-checkpoint-2000", "out/best")
    Path("out/runs").mkdir()
    Path("out/checkpoint-1500").mkdir()  # half-written
    assert steps("out") == [500, 1000, 1500]
    assert "best" in caplog.text


def test_stages_come_before_steps():
    names = ["stage1-step900-tokens4B", "stage1-step10000-tokens42B", "stage2-ingredient1-step50-tokens1B"]
    assert [name for name, _ in ordered(*(f"lab/model@{name}" for name in reversed(names)))] == names


@pytest.mark.parametrize("count", [None, 2])
def test_ingredients_are_parallel_runs(count):
    models("out/stage1-step9", "out/stage2-ingredient1-step5", "out/stage2-ingredient2-step5")
    with pytest.raises(BbpError, match="ingredient1 and ingredient2 are parallel runs"):
        ordered("out", count=count)
    assert ordered("out", match="*ingredient2*", count=count) == [("stage2-ingredient2-step5", 5)]


def test_count_spreads_over_steps_and_keeps_both_ends():
    models(*(f"out/step{step}" for step in (0, 1, 2, 4, 8, 16, 250, 400, 500, 750, 1000)))
    assert steps("out", count=5) == [0, 250, 500, 750, 1000]
    assert steps("out", count=1) == [1000]
    assert len(steps("out", count=10)) == 10
    assert len(steps("out", count=99)) == 11
    assert steps("out", match="step*00", count=2) == [400, 1000]


def test_count_runs_on_through_a_stage_that_restarts_its_steps():
    models(*(f"out/stage{stage}-step{step}" for stage in (1, 2) for step in (100, 200, 300)), "out/stage1-step0")
    assert [name for name, _ in ordered("out", count=3)] == ["stage1-step0", "stage1-step300", "stage2-step300"]


def test_match_and_count_also_choose_among_sources_listed_one_by_one():
    folders = [f"out/checkpoint-{step}" for step in (100, 20, 60, 80, 40)]  # as a shell would expand them
    models(*folders, "a", "b", "c")
    assert steps(*folders, count=3) == [20, 60, 100]
    assert steps(*folders, match="*-?0") == [20, 40, 60, 80]
    assert ordered("c", "a", "b", count=2, order="given") == [("c", 0), ("b", 1)]
    with pytest.raises(BbpError, match="No checkpoint matches 'step"):
        ordered("out", match="step*")


def test_names_without_steps_follow_a_base_model_as_they_are_listed():
    models("base", "tuned", "aligned")
    everything = [("base", 0), ("tuned", 1), ("aligned", 2)]
    assert ordered("base", "tuned", "aligned") == everything
    assert ordered("base", "tuned", "aligned", stored={"tuned": (0, 1)}) == everything  # a shard's rerun
    assert ordered("aligned", stored={"base": (0, 0), "tuned": (0, 1)}, order="given") == [("aligned", 2)]


def test_order_that_contradicts_the_stored_one_is_refused():
    models("base", "tuned")
    assert ordered("base", "tuned", stored={"tuned": (0, 0)}) == [("base", 0), ("tuned", 1)]
    with pytest.raises(BbpError, match="already has tuned before base"):
        ordered("base", "tuned", stored={"tuned": (0, 0), "base": (0, 1)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/step1", "b/step1"], "both called step1"),
        (["a/step1", "b/checkpoint-1"], "would both be step 1"),
        (["c"], "List them in training order"),
        (["a/step1/config.json"], "is a file"),
        (["a/step2"], "No folder a/step2"),
        (["./absent"], "No folder"),
        ([""], "No folder"),
    ],
)
def test_unclear_sources_are_refused(arguments, message):
    models("a/step1", "b/step1", "b/checkpoint-1", "c/early", "c/late")
    with pytest.raises(BbpError, match=message):
        ordered(*arguments)


def test_revision_marks_a_hub_id_even_beside_a_folder_of_its_owners_name():
    Path("lab").mkdir()
    assert address_of("lab/model@step1") == "lab/model@step1"
    assert address_of("other/model") == "other/model@main"


def test_default_trajectory_is_the_same_however_the_run_is_named():
    models("out/checkpoint-2", "to-step9", "to-step9/checkpoint-1")
    Path("out/checkpoint-1").mkdir()
    assert {default_trajectory(x) for x in ("out", "out/", "out/checkpoint-1", "out/checkpoint-2")} == {"out"}
    assert default_trajectory("to-step9") == "to-step9"
    assert default_trajectory("lab/model@step1") == "model"
