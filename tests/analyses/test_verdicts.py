"""The verdicts are result rows, and the printed answers only put them into words."""

import json
import re
import shutil
from pathlib import Path

import pytest
from shapes import experiments, write_counts
from tiny import query

from bbp.analyse import analyse
from bbp.analyses import verdicts
from bbp.analyses.evidence import Evidence
from bbp.analyses.questions import ANALYSES, regions, tasks
from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS

# How the answer begins, for each verdict that these tests meet.
BEGINNINGS = {
    "health": {"not_measured": "bbp cannot say", "too_early": "It is too early"},
    "bootstrap": {
        "stand_out": r"Blocks? [\d, and]+ matters? most\.",
        "too_close": "No block clearly matters most",
        "usually_one": r"Block \d+ matters most in",
        "varies": "No one block always",
        "untested": "The response is highest at",
        "all_equal": "No block differs",
    },
    "persistence": {
        "lasts": r"The order lasts\.",
        "reverses": "The order reverses",
        "too_few_blocks": "With only 3 blocks",
        None: "The data cannot say",
    },
    "replicates": {
        "rises": r"Yes\..* rises by",
        "falls": r"No\..* falls by",
        "unclear": "Not clearly",
        "mixed": "Not throughout.* clearly rises",
        "untested": "The data cannot say",
    },
    "regions": {"deep": "Mostly in the deep", "middle": "Mostly in the middle", "shallow": "Mostly in the shallow"}
    | {"spread": "No third", "noise": "No block's change stands clear"},
    "concentration": {"yes": "Yes", "to_a_degree": "To a degree", "unclear": "Not clearly", "untested": "That cannot"},
    "proxies": {"closely": "Closely", "roughly": "Roughly", "poorly": "Poorly"},
    "strata": dict.fromkeys(("rises", "falls", "mixed", "unclear"), "With predictions sorted"),
    "matched": {"rises": ".*more sensitive", "falls": ".*less sensitive", "unclear": ".*blocks did not clearly"},
    "propagation": {"rises": ".* rises by", "falls": ".* falls by", "unclear": ".* could be noise"},
    "prediction": {"yes": "Yes", "no": r"No\."},
    "directions": {"too_few_runs": "There are too few runs"},
}
# How to write the counts, and the verdicts that they must give.
CASES = {
    "rising": ({"windows": 12}, {"bootstrap": "stand_out", "persistence": "lasts", "replicates": "rises"}),
    "reversed": (
        {"checkpoints": 2, "noise": False, "share": lambda time, block: 0.25 + 0.625 * abs(time - block) - time / 8},
        {"persistence": "reverses", "replicates": "falls"},
    ),
    "planted": (
        {"windows": 12, "blocks": 12, "share": lambda time, block: 0.2 + 0.5 * time * (block > 0.85)},
        {"regions": "deep", "concentration": "yes"},
    ),
    "noise": (
        {"blocks": 32, "windows": 18, "share": lambda time, block: 0.3},
        {"bootstrap": "too_close", "persistence": None, "replicates": "unclear", "regions": "noise"},
    ),
    "pooled": ({"windows": 0}, {"bootstrap": "untested", "replicates": "untested", "concentration": "untested"}),
    "constant": ({"share": lambda time, block: 0.25, "noise": False}, {"bootstrap": "all_equal", "persistence": None}),
    "three blocks": ({"blocks": 5}, {"persistence": "too_few_blocks"}),
}


def agreed_verdicts(bbp, *options):
    """Read the verdicts through SQL, --json and the printed answers, and return them if all three agree."""
    printed = " ".join(bbp("stats", *options).stdout.split())
    sql = "SELECT name, part FROM results WHERE analysis = 'verdicts' AND name LIKE '%verdict' AND NOT stale"
    stored = dict(query(sql))
    rows = json.loads(bbp("stats", *options, "--json").stdout)
    assert {x["name"]: x["part"] for x in rows if x["name"].endswith("_verdict")} == stored
    outcomes = {name.removesuffix("_verdict"): outcome for name, outcome in stored.items()}
    for name, beginnings in BEGINNINGS.items():
        answer = printed.partition(f"- {ANALYSES[name].question} ")[2].partition(" - ")[0]
        assert re.match(beginnings[outcomes[name]], answer) if name in outcomes else not answer, (name, answer)
    return outcomes


@pytest.mark.parametrize("case", CASES)
def test_json_and_sql_give_the_verdicts_that_are_printed(bbp, case):
    settings, expected = CASES[case]
    bbp("import", write_counts(**settings))
    assert expected.items() <= agreed_verdicts(bbp).items()


def test_so_they_do_for_the_experiments(bbp, tmp_path_factory):
    shutil.copy(experiments(tmp_path_factory), "bbp.db")
    outcomes = agreed_verdicts(bbp, "--trajectory", "tiny", "--draws", 200)
    assert outcomes.keys() > {"strata", "matched", "propagation", "prediction", "directions", "proxies"}


def test_the_blocks_that_matter_most_are_rows(bbp):
    bbp("import", "--example")
    assert agreed_verdicts(bbp)["bootstrap"] == "stand_out"
    assert sorted(x["block"] for x in analyse("verdicts") if x["name"] == "leading_block") == [3, 4]


def test_an_answer_words_the_verdict_that_it_is_given(bbp, monkeypatch):
    bbp("import", write_counts(windows=12))
    before = agreed_verdicts(bbp)
    monkeypatch.setattr(regions, "CLEAR", 1000)
    assert agreed_verdicts(bbp) == before | {"regions": "noise"} != before


def test_verdicts_are_stale_once_what_they_rest_on_is_replaced(bbp):
    sql = "SELECT DISTINCT metric, stale FROM results WHERE analysis = 'verdicts'"
    bbp("import", write_counts())
    bbp("stats")
    bbp("stats", "verdicts", "--metric", "kl")
    assert dict(query(sql)) == {"disagreement": 0, "kl": 0}
    bbp("stats", "bootstrap", "--metric", "kl", "--seed", 1)
    assert dict(query(sql)) == {"disagreement": 0, "kl": 1}
    bbp("stats", "health", "--exclude", "step1000")
    assert dict(query(sql)) == {"disagreement": 1, "kl": 1}


@pytest.mark.parametrize(("beats", "outcome"), [((1, 1), "yes"), ((1, 0), "some"), ((0, 0), "no")])
def test_the_verdict_on_tasks_sums_up_each_one(beats, outcome):
    rows = [Estimate("beats_guessing", x) for x in beats]
    assert tasks.judge(Evidence("", None, [], "kl", BYPASS, lambda _: rows)) == outcome


def test_the_method_defines_every_verdict():
    method = (Path(__file__).parents[2] / "docs/method.md").read_text()
    judged = {f"{name}_verdict" for name, analysis in ANALYSES.items() if analysis.judge}
    outcomes = {outcome for beginnings in BEGINNINGS.values() for outcome in beginnings if outcome}
    assert [x for x in {*judged, *outcomes, verdicts.COLLAPSED} if f"`{x}`" not in method] == []


def test_an_outcome_is_a_word_in_the_table_and_no_number_and_names_what_was_excluded(bbp):
    bbp("import", "--example")
    table = " ".join(bbp("stats", "verdicts").stdout.split())
    assert "Is the model healthy? not measured" in table and "through training? lasts" in table
    sql = "SELECT DISTINCT estimate, note FROM results WHERE name LIKE '%_verdict' AND NOT stale"
    assert query(sql) == [(None, None)]
    assert "Note: Left out: step143000" in bbp("stats", "--exclude", "step143000").stdout
    [(_, note)] = query(sql)
    assert "--exclude step143000" in note
