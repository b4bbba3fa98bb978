import csv
import os
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
from tiny import query

from bbp.inputs.data import delimited

HEADER = "trajectory,domain,step,block,positions,disagreements,kl"
POOLED = [
    "m,web,1000,1,4608,1393,0.335867",
    "m,web,1000,2,4608,475,1.358",
    "m,web,1000,3,4608,12,0.00001",
    "m,web,14000,1,4608,2000,2.5",
    "m,web,14000,2,4608,0,0",
    "m,web,14000,3,4608,4608,0.25",
]
EXPECTED = [
    ("m", "0", "web", "step1000", 0, 1000, 1, 4608, 1393, 0.335867),
    ("m", "0", "web", "step1000", 0, 1000, 2, 4608, 475, 1.358),
    ("m", "0", "web", "step1000", 0, 1000, 3, 4608, 12, 1e-5),
    ("m", "0", "web", "step14000", 0, 14000, 1, 4608, 2000, 2.5),
    ("m", "0", "web", "step14000", 0, 14000, 2, 4608, 0, 0.0),
    ("m", "0", "web", "step14000", 0, 14000, 3, 4608, 4608, 0.25),
]
PLAIN = "\n".join([HEADER, *POOLED]) + "\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")
BY_WINDOW = "trajectory,domain,step,block,window,positions,disagreements,kl"
WINDOWS = ["m,web,5,1,0,10,1,0.1", "m,web,5,1,1,30,6,0.5"]  # pooled: 7 of 40, and kl 0.4


def write(*lines, name="in.csv"):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def profiles():
    columns = "trajectory, run, domain, checkpoint, stage, step, block, positions, disagreements, kl"
    return query(f"SELECT {columns} FROM profiles ORDER BY 1, 2, 3, 5, 6, 7")


def refusal(bbp, *arguments):
    """Its message, having checked that this is one line and that no file was touched or left."""
    before = {path: path.read_bytes() for path in Path().iterdir()}
    message = bbp("import", *arguments, fails=True).stderr
    assert len(message.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return message


def test_pooled_rows_become_profiles_with_default_names(bbp):
    bbp("import", write(PLAIN), "--note", "From a colleague.")
    assert profiles() == EXPECTED
    assert query("SELECT blocks, dtype, note FROM trajectories") == [(5, None, "From a colleague.")]
    assert query("SELECT windows FROM contexts") == [(0,)]
    assert query("SELECT DISTINCT window, js FROM measurements") == [(None, None)]


def test_windows_are_pooled_by_their_positions(bbp):
    bbp("import", write(BY_WINDOW, *WINDOWS))
    assert query("SELECT positions, disagreements, kl FROM profiles") == [(40, 7, pytest.approx(0.4))]
    assert query("SELECT windows FROM contexts") == [(2,)]


SAVED = {
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": PLAIN.replace("\n", "\r"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": SEMICOLONS,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "thousands with points": SEMICOLONS.replace("4608", "4.608").replace("14000", "14.000"),
    "thousands with commas": PLAIN.replace("4608", '"4,608"').replace("14000", '"14,000"'),
    "thousands with spaces": SEMICOLONS.replace("4608", "4\u202f608"),
    "counts as floats": PLAIN.replace("4608", "4608.0").replace(",1000,", ",1e+03,"),
    "header case and spaces": PLAIN.replace(HEADER, HEADER.upper().replace(",", " , ")),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in [HEADER, *POOLED[::-1]]),
    "title and empty rows": "Table 1, by step,,\n,,,,,,\n\n" + PLAIN.replace("\n", "\n,,,,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in [HEADER, *POOLED]),
    "last cells left off, and a padded comment": "\n".join([HEADER + ",js,r_nat", "# first,,,", *POOLED]),
    "two files joined": "\n".join([HEADER, *POOLED[:3], "# later", "\ufeff" + HEADER, *POOLED[3:]]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_spreadsheets_save_it_gives_the_same_rows(bbp, content):
    Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    bbp("import", "in.csv")
    assert profiles() == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("m,web,1000,2,4608,4609,1", "line 5: 4609 disagreements in only 4608"),
        ("m,web,1000,2,4608,-1,1", "line 5: disagreements '-1' is not a whole number"),
        ("m,web,1000,2,4608,1.393,1", "line 5: disagreements '1.393' is not a whole number"),
        ("m,web,1000,2,4608,,1", "line 5: disagreements is empty"),
        ("m,web,1000,2,0,0,1", "line 5: positions is 0"),
        ("m,web,1000,2,46080,475,1", "step 1000) has 4608 positions at one block and 46080 at another"),
        ("m,web,1000,2,4608,475,NaN", "line 5: kl 'NaN' is not a number"),
        ("m,web,1000,2,4608,475,1.0000e999", "line 5: kl '1.0000e999' is too large"),
        ("m,web,1.43E+05,2,4608,475,1", "line 5: step '1.43E+05' may have been rounded"),
        ("m,web,1000,2,4608,475,1,358", "line 5: 8 cells, but the header has 7"),
        ("m,web,1000,2,4608,47", "line 5: 6 of 7 cells"),
        ('m,"web,1000,2,4608,475,1', "line 5: the quotes"),
        ('m,web,1000,2,4608,475,"1,358"', "line 5: kl '1,358' could be 1358 or 1.358"),
        ("m,web,1000,1,4608,1393,0.335867", "line 5: a duplicate of line 4"),
        ("m,web,1000,0,4608,475,1", "line 5: block 0 is not interior"),
        ("", "line 4: 'm' (run '0', domain 'web', step 1000) lacks block 2"),
        ("m,Web,1000,2,4608,475,1", "line 5: 'm' (run '0', domain 'Web', step 1000) lacks block 1"),
        ('m,"w\neb",1000,2,4608,475,1', "line 5: 'm' (run '0', domain 'w\\neb'"),
    ],
)
def test_a_bad_row_is_named_with_its_line_and_creates_no_database(bbp, row, message):
    assert message in refusal(bbp, write("A title", "", HEADER, POOLED[0], row, *POOLED[2:]))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "is empty"),
        ([HEADER], "no rows"),
        (['[{"block": 1}]'], "no header"),
        ([HEADER + ",KL"], "two columns called kl"),
        ([HEADER.replace("step", "time"), *POOLED], "lacks step"),
        ([HEADER, *POOLED[:-1]], "step 14000) lacks block 3"),
        ([HEADER + ",intervention", POOLED[0] + ",mlp"], "line 2: only whole-block bypass"),
        ([HEADER + ",disagreement", POOLED[0] + ",31.2%"], "line 2: disagreement '31.2%' is not 1393 / 4608"),
        ([HEADER + ",ambiguous,clear_disagreements", POOLED[0] + ",2,1390"], "line 2: ambiguous and clear"),
        ([HEADER + ",checkpoint", POOLED[0] + ",a", POOLED[1] + ",b"], "line 3: step 1000 is checkpoint 'b'"),
        ([HEADER + ",checkpoint", POOLED[0] + ",a", POOLED[3] + ",a"], "line 3: step 14000 is checkpoint 'a'"),
    ],
)
def test_a_file_that_is_not_whole_profiles_is_refused(bbp, lines, message):
    assert message in refusal(bbp, write(*lines))


@pytest.mark.parametrize(("mark", "step"), [("comma", 14000), ("point", 14)])
@pytest.mark.parametrize("separator", ",;")
def test_an_ambiguous_number_is_refused_until_the_mark_is_named(bbp, separator, mark, step):
    write(*(line.replace(",", separator) for line in [HEADER, "m,web,14.000,1,256,9,1"]))
    assert "line 2: step '14.000' could be 14000 or 14." in refusal(bbp, "in.csv")
    bbp("import", "in.csv", "--decimal", mark)
    assert query("SELECT step FROM checkpoints") == [(step,)]


def test_an_unknown_column_is_named_in_a_warning(bbp):
    assert "'jsd'" in bbp("import", write(HEADER + ",jsd,Disagreement", POOLED[0] + ",0.1,30.2%")).stderr


def test_two_spellings_of_an_accent_are_one_name(bbp):
    bbp("import", write(PLAIN.replace("web", "cafe\u0301", 1).replace("web", "caf\u00e9")))
    assert query("SELECT domain FROM contexts") == [("caf\u00e9",)]


@pytest.mark.parametrize(("block", "run"), [("1.0", "2"), ("1", "2.0")])
def test_a_run_loses_its_point_only_where_every_integer_has_gained_one(bbp, block, run):
    bbp("import", write(HEADER + ",run", f"m,web,7,{block},10,1,0,2.0"))
    assert query("SELECT run FROM checkpoints") == [(run,)]


def test_stages_may_repeat_a_step(bbp):
    bbp("import", write(HEADER + ",stage", POOLED[0] + ",1", POOLED[0] + ",2"))
    assert query("SELECT name FROM checkpoints ORDER BY stage") == [("stage1-step1000",), ("stage2-step1000",)]


def test_the_trajectory_option_supplies_or_replaces_one_name(bbp):
    nameless = write(*(line.partition(",")[2] for line in [HEADER, *POOLED]), name="nameless.csv")
    assert "--trajectory" in refusal(bbp, nameless)
    assert "several trajectories" in refusal(bbp, write(PLAIN, "n,web,7,1,10,1,0"), "--trajectory", "x")
    bbp("import", nameless, "--trajectory", "a")
    bbp("import", write(PLAIN), "--trajectory", "b")
    assert profiles() == [(name, *row[1:]) for name in "ab" for row in EXPECTED]


def test_importing_twice_leaves_the_bytes_alone(bbp):
    write(BY_WINDOW, *WINDOWS, "m,web,5,1,,40,7,0.4001", "m,web,9,1,,40,9,")
    bbp("import", "in.csv", "--note", "Ours.")
    before = Path("bbp.db").read_bytes()
    bbp("import", "in.csv", "--note", "Ours.")
    bbp("import", "in.csv")
    assert Path("bbp.db").read_bytes() == before


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("m,web,1000,2,4608,476,1.358", "block 2 differs in disagreements (475 here, 476 there)"),
        (
            "m,web,1000,2,4608,475,1.35801",
            "step1000 of m (run 0, web), bypass of block 2 differs in kl (1.358 here, 1.35801 there)",
        ),
    ],
)
def test_a_conflict_with_a_stored_row_keeps_out_the_whole_file(bbp, row, message):
    bbp("import", write(HEADER, *POOLED[:3]))
    assert message in refusal(bbp, write(HEADER, *POOLED[3:], POOLED[0], row, POOLED[2]))


def test_another_depth_cannot_join_a_trajectory(bbp):
    bbp("import", write(PLAIN))
    assert "has 5 blocks, not 3" in refusal(bbp, write(HEADER, "m,web,7,1,10,1,0"))


def test_rows_cannot_join_a_measured_trajectory(bbp):
    bbp("import", write(HEADER, *POOLED[:3]))
    with closing(sqlite3.connect("bbp.db")) as connection, connection:
        connection.execute("UPDATE trajectories SET dtype = 'float32'")
    assert "m was measured here" in refusal(bbp, write(PLAIN))


def test_a_later_file_can_add_a_metric_and_marks_results_stale(bbp):
    bbp("import", write(*(line.rpartition(",")[0] for line in [HEADER, *POOLED])))
    [(revision,)] = query("SELECT revision FROM trajectories")
    assert bbp("import", write(PLAIN)).stdout.split()[-4:] == ["m", "0", "6", "0"]
    assert profiles() == EXPECTED
    assert query("SELECT revision > ? FROM trajectories", revision) == [(1,)]


def test_each_trajectory_has_its_own_tally(bbp):
    bbp("import", write(HEADER, *POOLED[:3]))
    lines = bbp("import", write(PLAIN, "n,web,7,1,10,1,0")).stdout.splitlines()
    assert [line.split() for line in lines[1:]] == [["m", "3", "0", "3"], ["n", "1", "0", "0"]]


def test_a_pooled_row_that_only_repeats_its_windows_hides_none_of_their_means(bbp):
    bbp("import", write(BY_WINDOW, "m,web,5,1,,40,7,", *WINDOWS))
    assert query("SELECT kl FROM profiles") == [(pytest.approx(0.4),)]


def test_pooled_rows_may_have_windows_at_some_checkpoints_only(bbp):
    rows = [*WINDOWS, "m,web,5,1,,40,7,0.4", "m,web,7,1,,40,8,1", "m,web,9,1,,40,9,2", "m,web,9,1,0,10,3,1"]
    assert not bbp("import", write(BY_WINDOW, *rows)).stderr
    assert query("SELECT step, disagreements FROM profiles ORDER BY step") == [(5, 7), (7, 8), (9, 9)]


@pytest.mark.parametrize("order", ["together", "pooled first", "windows first"])
@pytest.mark.parametrize(
    ("pooled", "column"), [("40,8,0.4", "disagreements"), ("50,7,0.4", "positions"), ("40,7,0.3", "kl")]
)
def test_a_pooled_row_must_agree_with_its_windows(bbp, order, pooled, column):
    row = [f"m,web,5,1,,{pooled}"]
    first, second = {"together": ([], row + WINDOWS), "pooled first": (row, WINDOWS)}.get(order, (WINDOWS, row))
    if first:
        bbp("import", write(BY_WINDOW, *first))
    assert f"step5 of m (run 0, web), bypass of block 1, {column} is" in refusal(bbp, write(BY_WINDOW, *second))


def test_some_windows_cannot_exceed_their_pooled_row(bbp):
    rows = [*WINDOWS, "m,web,9,1,,40,2,1", "m,web,9,1,0,10,3,1"]
    assert "step9 of m" in refusal(bbp, write(BY_WINDOW, *rows))


def test_a_profile_with_some_windows_is_kept_with_a_warning(bbp):
    assert "step9 (run 0) has 1 of the 2" in bbp("import", write(BY_WINDOW, *WINDOWS, "m,web,9,1,0,10,3,1")).stderr
    assert query("SELECT step FROM profiles") == [(5,)]


def test_the_example_is_credited_and_gives_the_papers_change(bbp):
    bbp("import", "--example")
    [(note,)] = query("SELECT note FROM trajectories")
    assert "Tao, Cheng and Xie" in note and "arXiv:2610.01165" in note
    means = [mean for (mean,) in query("SELECT avg(disagreement) FROM profiles GROUP BY step ORDER BY step")]
    assert means[-1] - means[0] == pytest.approx(0.0792643, abs=1e-7)


def test_a_file_or_the_example_is_needed_but_not_both(bbp):
    assert "either" in refusal(bbp)
    assert "either" in refusal(bbp, write(PLAIN), "--example")
    assert "absent.csv" in refusal(bbp, "absent.csv")
    assert "folder" in refusal(bbp, "in.csv", "--db", "absent/bbp.db")
    assert "not a bbp database" in refusal(bbp, "--example", "--db", "in.csv")


def test_the_reference_counts_arrive_row_for_row(bbp, reference):
    path = reference / "synthetic-counts.csv"
    bbp("import", path)
    header, *rows = csv.reader(path.read_text().splitlines())
    stored = query(f"SELECT {', '.join(header)} FROM window_counts")
    assert sorted(list(map(str, row)) for row in stored) == sorted(rows)


def test_none_of_the_four_commands_imports_torch():
    script = """
import sys
from bbp.cli import main
for line in ("import --example", "export profiles", "merge bbp.db --db b.db", "compare b.db"):
    main(line.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def window_rows(steps):
    """Sorted by window, so that every profile is spread over the whole file."""
    keys = product(range(50), range(steps), range(1, 11))
    return [f"m,web,{step},{block},{window},256,{window + block},1.{step:02}5" for window, step, block in keys]


def test_memory_does_not_grow_with_the_file(bbp, monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE", 1000)
    bbp("import", "--example", "--db", "warm.db")
    write(BY_WINDOW, *window_rows(10))
    tracemalloc.start()
    try:
        bbp("import", "in.csv")
        assert tracemalloc.get_traced_memory()[1] < 1e6  # holding these 5,000 rows takes 2 MB
    finally:
        tracemalloc.stop()
    assert query("SELECT count(*), sum(disagreements = window + block) FROM window_counts") == [(5000, 5000)]
    assert query("SELECT DISTINCT kl FROM window_counts WHERE step = 7") == [(1.075,)]


def test_a_duplicate_is_found_however_far_from_its_twin(bbp):
    rows = window_rows(1)
    assert "line 502: a duplicate of line 2." in refusal(bbp, write(BY_WINDOW, *rows, rows[0]))


def test_a_pipe_is_refused(bbp):
    os.mkfifo("pipe")
    assert "Save the rows to a file" in bbp("import", "pipe", fails=True).stderr
