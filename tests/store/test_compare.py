import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

HEADER = "trajectory,domain,step,block,window,positions,disagreements,ambiguous,clear_disagreements"
MEASURED = """UPDATE trajectories SET dtype = 'float32'; UPDATE contexts SET context_sha256 = 'c', text_sha256 = 't';
    UPDATE checkpoints SET weights_sha256 = 'w' || step, config_sha256 = 'k', name = 'checkpoint-' || step;"""


@pytest.fixture
def make(bbp):
    """A database from rows of `HEADER` that start at the step. `then` is SQL to run on it."""

    def build(db, *rows, then=""):
        Path("in.csv").write_text("\n".join([HEADER, *(f"m,web,{row}" for row in rows)]))
        bbp("import", "in.csv", "--db", db)
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(then)

    return build


def compared(bbp, *, fails=False):
    """The JSON, having checked that the verdicts do not depend on which side is ours."""
    found = json.loads(bbp("compare", "b.db", "--json", fails=fails).stdout)
    reverse = json.loads(bbp("compare", "bbp.db", "--db", "b.db", "--json", fails=fails).stdout)
    assert [x["verdict"] for x in found["blocks"]] == [x["verdict"] for x in reverse["blocks"]]
    return found


@pytest.mark.parametrize(
    ("count", "verdict"), [(39, "conflict"), (40, "admissible"), (41, "equal"), (43, "admissible"), (44, "conflict")]
)
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_count_is_admissible_from_d_to_d_plus_u(bbp, make, count, verdict, is_imported):
    make("bbp.db", "1,1,0,100,41,3,40", then=MEASURED)
    make("b.db", f"1,1,0,100,{count}," + ("," if is_imported else f"0,{count}"), then="" if is_imported else MEASURED)
    found = compared(bbp, fails=verdict == "conflict")
    assert [(x["verdict"], x["here"]["disagreements"], x["there"]["disagreements"]) for x in found["blocks"]] == [
        (verdict, 41, count)
    ]
    assert found[verdict] == 1


def test_without_ambiguity_figures_any_difference_conflicts(bbp, make):
    make("bbp.db", "1,1,,100,41,,", "1,2,,100,7,,")
    make("b.db", "1,1,,100,41,,", "1,2,,100,8,,")
    result = bbp("compare", "b.db", fails=True)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[1:3] == [["m", "bypass", "1", "1", "0", "0"], ["m", "bypass", "2", "0", "0", "1"]]
    assert ["m", "0", "web", "step1", "bypass", "pooled", "2", "7/100", "8/100"] in rows
    assert "1 of 2 counts conflict" in result.stderr


def test_equal_counts_of_other_positions_conflict(bbp, make):
    make("bbp.db", "1,1,,100,41,,")
    make("b.db", "1,1,,50,41,,")
    assert compared(bbp, fails=True)["conflict"] == 1


def test_opposite_errors_in_two_windows_do_not_cancel(bbp, make):
    make("bbp.db", "1,1,0,100,10,0,10", "1,1,1,100,20,0,20", "1,1,2,100,5,0,5")
    make("b.db", "1,1,0,100,20,0,20", "1,1,1,100,10,0,10", "1,1,2,100,5,0,5")
    assert compared(bbp, fails=True)["blocks"][0]["conflicting_windows"] == [0, 1]


def test_only_what_both_have_is_compared(bbp, make):
    make("bbp.db", "1,1,0,100,10,,", "1,1,1,100,20,,", "2,1,0,100,1,,", "2,1,1,100,2,,")
    make("b.db", "1,1,1,100,20,,")
    found = compared(bbp)
    assert [(x["verdict"], x["windows"], x["here"]["positions"]) for x in found["blocks"]] == [("equal", 1, 100)]
    assert found["not_compared"] == {"here": 1, "there": 0}


@pytest.mark.parametrize(("count", "verdict"), [(30, "equal"), (32, "admissible"), (33, "conflict")])
def test_a_pooled_import_is_compared_with_whole_profiles_only(bbp, make, count, verdict):
    make("bbp.db", "1,1,0,100,10,1,10", "1,1,1,100,20,2,19", "2,1,0,100,50,0,50", then=MEASURED)
    make("b.db", f"1,1,,200,{count},,", "2,1,,200,99,,")
    found = compared(bbp, fails=verdict == "conflict")
    assert [(x["step"], x["verdict"], x["windows"]) for x in found["blocks"]] == [(1, verdict, None)]


def test_a_shared_window_does_not_hide_a_conflict_in_the_pooled_rows(bbp, make):
    make("bbp.db", "1,1,0,100,10,,", "1,1,1,100,20,,")
    make("b.db", "1,1,0,100,10,,", "1,1,,200,35,,", "2,1,0,100,1,,", "2,1,1,100,1,,")
    assert compared(bbp, fails=True)["conflict"] == 1


@pytest.mark.parametrize(
    ("change", "message", "still_compared"),
    [
        ("UPDATE trajectories SET dtype = 'bfloat16'", "m differs in dtype (float32 here, bfloat16 there)", 0),
        ("UPDATE contexts SET context_sha256 = 'x', text_sha256 = 'y'", "token ids, through text_sha256", 0),
        ("UPDATE checkpoints SET weights_sha256 = 'x' WHERE step = 2", "checkpoint-2 of m (run 0) differs in weig", 1),
    ],
)
def test_another_identity_is_named_and_fails_even_with_equal_counts(bbp, make, change, message, still_compared):
    make("bbp.db", "1,1,0,100,10,,", "2,1,0,100,20,,", then=MEASURED)
    make("b.db", "1,1,0,100,10,,", "2,1,0,100,20,,", then=MEASURED + change)
    assert message in bbp("compare", "b.db", fails=True).stderr
    assert len(compared(bbp, fails=True)["blocks"]) == still_compared


@pytest.mark.parametrize(("partner", "expected"), [(2, [None, "step2", None, None]), (3, [None] * 3)])
def test_a_perturbation_is_compared_only_with_the_same_partner(bbp, make, partner, expected):
    rows = [f"{step},1,0,100,10,," for step in (1, 2, 3)]
    matched = """INSERT INTO measurements (checkpoint_id, context_id, intervention, setting, partner_id, block, window,
        positions, disagreements) SELECT a.id, 1, 'matched', 1, b.id, 1, 0, 100, 4
        FROM checkpoints a, checkpoints b WHERE a.step = 1 AND b.step = {}"""
    make("bbp.db", *rows, then=matched.format(2))
    make("b.db", *rows[1:], rows[0], then=matched.format(partner))  # in this order, the ids differ
    assert [x["partner"] for x in compared(bbp)["blocks"]] == expected


def test_nothing_comparable_is_a_failure(bbp, make):
    make("bbp.db", "1,1,0,100,10,,")
    make("b.db", "2,1,0,100,10,,")
    assert "Nothing to compare" in bbp("compare", "b.db", fails=True).stderr
    assert "itself" in bbp("compare", "bbp.db", fails=True).stderr
    assert "No database at absent.db" in bbp("compare", "absent.db", fails=True).stderr
    assert not Path("absent.db").exists()
