"""A task's items, in the forms that people save them in."""

import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
from sweeps import refusal, windows_of_text
from task_items import write_jsonl
from tiny import save, tiny_model, tokenizer_with

from bbp import BbpError
from bbp.core.settings import Evaluation
from bbp.inputs.data.sources import source_at
from bbp.inputs.data.tasks import read_task

QUESTIONS = [("Sky?", ["red", "blue, or so", "7"], 1), ("Two?", ["one", "it's two"], 1), ("A?", ["yes", "no", "é"], 0)]


def read(path, named=()):
    return [
        row.values
        for row in sorted(read_task(source_at(str(path), is_task=True), named, 100, 0).rows, key=lambda row: row.number)
    ]


def expected():
    return [
        {"pairs": [[question, f" {x}"] for x in choices], "gold": [gold], "characters": list(map(len, choices))}
        for question, choices, gold in QUESTIONS
    ]


FORMS = {
    "own": lambda q, c, g: {"context": q, "choices": c, "gold": g},
    "from 0": lambda q, c, g: {"id": 4, "Query": q, "options": c, "label": str(g)},
    "from 1": lambda q, c, g: {"prompt": q, "endings": c, "label": g + 1},
    "letter": lambda q, c, g: {"question": q, "choices": c, "answer": "ABC"[g]},
    "text": lambda q, c, g: {"question": q, "choices": c, "answer": c[g]},
    "columns": lambda q, c, g: {"question": q, **dict(zip("ABC", c, strict=False)), "answer": "abc"[g]},
    "ARC": lambda q, c, g: {
        "question": q,
        "choices": {"text": c, "label": [*"123"][: len(c)]},
        "answerKey": str(g + 1),
    },
}
SAVERS = {
    "task.csv": lambda table, path: table.to_csv(path),
    "task.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "task.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "task.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    "task.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("path", SAVERS)
@pytest.mark.parametrize("form", FORMS)
def test_usual_layouts_give_the_same_items(form, path):
    SAVERS[path](pd.DataFrame([FORMS[form](*x) for x in QUESTIONS]), path)
    assert read(path) == expected()


def test_space_is_added_only_where_there_is_none():
    records = [{"context": x, "target": y} for x, y in (("a", "b"), ("a ", "b"), ("a", "\nb"), ("", "b"))]
    assert [x["pairs"] for x in read(write_jsonl(records))] == [
        [["a", " b"]],
        [["a ", "b"]],
        [["a", "\nb"]],
        [["", "b"]],
    ]


def test_two_contexts_must_be_named():
    path = write_jsonl([{"context": "A passage.", "question": "Why?", "target": "So."}])
    with pytest.raises(BbpError, match="which field is the context"):
        read(path)
    assert read(path, ["context", "question"])[0]["pairs"] == [["A passage.\nWhy?", " So."]]


GOOD = {"question": "Q", "choices": ["a1", "b1", "c1"], "label": 0}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{**GOOD, "label": 1}, {**GOOD, "label": 2}], "by counting from 0 or by counting from 1"),
        ([{**GOOD, "choices": ["3", "1", "0"], "label": 0}], "by its text or by counting from 0"),
        ([GOOD, {**GOOD, "label": 3}], "line 2: the answer '3' does not name one of the 3 choices"),
        ([GOOD, {**GOOD, "label": -1}], "line 2: the answer '-1'"),
        ([GOOD, {**GOOD, "label": None}], "line 2: label is missing"),
        ([GOOD, {**GOOD, "choices": ["a"]}], "line 2: the choices must be"),
        ([GOOD, {**GOOD, "choices": ["a", " "]}], "line 2: the choices must be"),
        ([{**GOOD, "choices": "['a' 'b'\n 'c']"}], "line 1: the choices must be"),
        ([{"question": "Q", "choices": ["a", "b"]}], "no field holds the right choice"),
        ([{"text": "Q"}], "which field is the context"),
        ([], "no records"),
    ],
)
def test_bad_item_is_named_by_its_line(records, message):
    with pytest.raises(BbpError, match=message):
        read(write_jsonl(records))


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ({"choices": [f"c{x}" for x in range(257)], "gold": 0}, [], "more than 256 choices"),
        ({"target": "x" * 1_000_001}, [], "more than 1,000,000 characters"),
        ({"target": "x" * 70}, [], "71 tokens, and the model's context is 64"),
        ({"target": "\ud800"}, [], "broken"),
        ({"target": "x"}, ["--items", 20_001], "from 1 to 20,000"),
    ],
)
def test_limits_are_named(bbp, item, options, message):
    task = write_jsonl([{"context": "a", **item}])
    assert message in refusal(bbp("eval", save(tiny_model(), "model"), "--task", task, *options, fails=True))


@pytest.mark.parametrize(
    ("records", "named", "message"),
    [
        ([{"question": "q", "candidates": ["x", "y"], "answer": 0}], (), "no field holds choices"),
        ([{"question": "q", "sol1": "x", "sol2": "y", "answer": "A"}], (), "no field holds choices"),
        ([{"question": "q", "target": "x"}, {"question": "q", "choices": ["x", "y"], "target": "x"}], (), "own file"),
        ([{"question": "q", "passage": "p", "answer": "yes"}], (), "which field is the context"),
        ([{"question": "q", "passage": "p", "answer": "yes"}], ("pasage", "question"), "pasage is missing"),
        ([{"instruction": "Translate.", "input": "chat", "target": "cat"}], (), "instruction may be a part"),
        ([GOOD, GOOD | {"facts": "The sky is blue today."}], (), "line 2: facts may be a part"),
        ([{"question": "q", "A": "x", "B": "y", "D": "z", "answer": "A"}], (), "d looks like a choice"),
        ([{"question": "q", "option1": "x", "answer": "yes"}], ("question",), "option1 looks like a choice"),
        ([GOOD | {"options": ["x", "y"]}], (), "options looks like a choice"),
        ([{"prompt": "q", "answer": "four", "completion": "five"}], (), "completion looks like"),
        ([{"input": "q", "target_scores": {"cat": 1, "dog": 0}, "target": "cat"}], ("input",), "target_scores looks"),
        ([{"input": "q", "choices": {"cat": 1, "dog": 0}, "target": "cat"}], (), "plain list of texts"),
        ([GOOD | {"choices": {"text": ["x", "y"], "label": list("ABCD")}}], (), "one label for each"),
        ([GOOD | {"background": ["Foxes."]}], (), "background may be a part"),
        ([GOOD | {"线索": "狐狸是红色的小动物"}], (), "线索 may be a part"),
        ([GOOD | {"answer": "C"}], (), "label and answer name different choices"),
        ([{"question": "max(2, 7)", "a": 2, "b": 7, "target": 7}], (), "only values in the question"),
        ([{"question": "1+1", "choices": ["2", "3", "5"], "gold": "2"}], (), "by its text or by counting from 0"),
        ([{"question": "1+1", "choices": [2, 3, 5], "gold": 2}], (), "by its text or by counting from 0"),
    ],
)
def test_part_of_an_item_is_never_dropped_silently(records, named, message):
    with pytest.raises(BbpError, match=message):
        read(write_jsonl(records), named)


def test_what_is_in_no_doubt_is_read():
    about = {"id": "q 1", "subject": "the history of the world", "explanation": "It is the third of them."}
    assert read(write_jsonl([{"question": "1+1", "choices": ["2", "3", "5"], "gold": 2, **about}]))[0]["gold"] == [2]
    longer = [
        {"question": "q", "A": "u", "B": "v", "answer": "A"},
        {"question": "q", **dict.fromkeys("ABCD", "w"), "answer": "D"},
    ]
    assert [(len(x["pairs"]), x["gold"]) for x in read(write_jsonl(longer))] == [(2, [0]), (4, [3])]
    path = write_jsonl([{"instruction": "Translate.", "input": "chat", "target": "cat"}])
    assert read(path, ["instruction", "input"])[0]["pairs"] == [["Translate.\nchat", " cat"]]


def test_shared_context_counts_once_against_the_limit():
    task = write_jsonl([{"context": "ab " * 90_000, "choices": list("wxyz"), "gold": 0}])
    items, _ = windows_of_text(str(task), tokenizer_with("$A"), None, 64, Evaluation(("x",)), is_task=True)
    assert list(map(len, items.contents[0].sequences)) == [65] * 4


def test_own_item_can_be_put_as_a_conversation():
    tokenizer, task = tokenizer_with("<s> $A"), write_jsonl([{"context": "Why?", "target": "So."}])
    tokenizer.chat_template = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    items, _ = windows_of_text(
        str(task), tokenizer, None, 64, Evaluation(("x",), apply_chat_template=True), is_task=True
    )
    assert tokenizer.decode(items.contents[0].sequences[0]) == "<s>[user]Why?[assistant]So."


def test_plain_text_is_no_task():
    Path("task.txt").write_text("Some prose.\n")
    with pytest.raises(BbpError, match="plain text"):
        read("task.txt")


def test_bos_comes_first_and_white_space_moves_to_the_continuation():
    tokenizer, task = tokenizer_with("<s> $A"), write_jsonl([{"context": x, "target": "b"} for x in ("a \n", "")])
    items, _ = windows_of_text(str(task), tokenizer, None, None, Evaluation(("x",)), is_task=True)
    assert [tokenizer.decode(x.sequences[0]) for x in items.contents] == ["<s>a \nb", "<s>b"]
    assert [tokenizer.decode(x.sequences[0][x.scored[0] + 1]) for x in items.contents] == [" \nb", "b"]


def test_memory_does_not_grow_with_the_file():
    peaks = []
    for count in (200, 1500):
        path = write_jsonl({**GOOD, "question": f"{x} " * 100} for x in range(count))
        tracemalloc.start()
        read_task(source_at(str(path), is_task=True), (), 20, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.1 * path.stat().st_size
