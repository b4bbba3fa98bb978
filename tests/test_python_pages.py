"""The examples of docs/training.md and docs/python.md run as they are printed."""

import json
import re
from pathlib import Path

import pytest
from tiny import query, save_run, tiny_model, write_text
from trainers import trainer_for

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = (DOCS / "training.md").read_text()
LOOP, TRAINER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_plain_loop_prints_what_the_page_shows(capsys):
    exec(LOOP, {})
    assert query("SELECT step, count(*) FROM profiles GROUP BY step") == [(0, 4), (20, 4), (40, 4), (60, 4)]
    printed, shown = capsys.readouterr().out, re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[0]
    assert printed.splitlines()[0] == shown.splitlines()[0]
    kl = [[float(line.split()[-2]) for line in text.splitlines()[2:]] for text in (printed, shown)]
    assert kl[0] == pytest.approx(kl[1], rel=0.5)  # training amplifies another processor's rounding


def test_trainer_example_records_each_save():
    Path("val.jsonl").write_text(json.dumps({"text": write_text().read_text()}))
    parts = trainer_for([])
    parts.processing_class.pad_token = "!"
    model = tiny_model(max_position_embeddings=128)
    exec(
        TRAINER,
        {"model": model, "arguments": parts.args, "dataset": parts.train_dataset, "tokenizer": parts.processing_class},
    )
    assert query("SELECT DISTINCT trajectory, domain, step FROM profiles") == [
        ("out-live", "val", 0),
        ("out-live", "val", 3),
        ("out-live", "val", 6),
    ]


def test_examples_of_the_python_page_run(capsys):
    save_run("out", (1, 2), max_position_embeddings=256)
    Path("val.jsonl").write_text(json.dumps({"text": write_text().read_text()}))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL):
        exec(example, names)
    printed = tuple(map(float, capsys.readouterr().out.split()[-3:]))
    assert printed in query("SELECT estimate, low, high FROM results WHERE name = 'endpoint_rho' AND metric = 'kl'")
    assert names["kl"][-1] == pytest.approx(names["p"].per_window("kl"), rel=1e-6)
    assert Path("profile.png").exists() and Path("profiles.pdf").exists()
