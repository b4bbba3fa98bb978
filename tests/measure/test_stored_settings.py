"""A run that is continued keeps the text and the settings that the user does not name again."""

import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from sweeps import TEXT, WITHOUT_TORCH, in_new_process, measured, other_tokenizer, refusal
from tiny import SMALL, query, save_run, write_text

from bbp.core.settings import Evaluation, Resources
from bbp.measure.planning import Plan

FIRST = ["eval", "out", "--match", "*-10"]
BOTH = ["checkpoint-10", "checkpoint-20"]


@pytest.fixture(autouse=True)
def _run():
    words = write_text().read_text().split()
    Path("val.jsonl").write_text("".join(json.dumps({"left": word, "right": word.upper()}) + "\n" for word in words))
    save_run("out", [10, 20], blocks=3, max_position_embeddings=256)


def contexts():
    return query("SELECT domain, length, windows, text_seeds FROM contexts ORDER BY id")


def as_format_1():
    """What a migration leaves: format 1 did not store how a text was read."""
    connection = sqlite3.connect("bbp.db", isolation_level=None)
    connection.execute("UPDATE contexts SET text_options = NULL")
    connection.close()


def test_each_domain_keeps_its_own_settings_and_a_new_one_gets_the_defaults(bbp):
    bbp(*FIRST, *TEXT)
    bbp(*FIRST, "--text", "val.jsonl", "--length", 16, "--text-seeds", 5, "--text-field", "right", "--max-text", "9kB")
    result = bbp("eval", "out", "--text", "text.txt", "--text", "val.jsonl", "--text", "new=text.txt")
    assert contexts() == [("text", 24, 6, "[11, 23, 37]"), ("val", 16, 6, "[5]"), ("new", 256, 18, "[11, 23, 37]")]
    assert query("SELECT count(*) FROM profiles") == [(6,)]
    assert [line for line in result.stderr.splitlines() if "database" in line] == [
        "Taken from the database for domain text of out: --length 24 --windows-per-seed 2.",
        "Taken from the database for domain val of out: --length 16 --text-seeds 5 --text-field right --max-text 9kB.",
    ]


def test_default_that_is_named_is_not_replaced(bbp):
    bbp(*FIRST, *TEXT)
    message = bbp("eval", "out", "--text", "text.txt", "--length", 256, fails=True).stderr
    assert "measured with --length 24" in message


def test_changed_reading_is_named_rather_than_blamed_on_the_text(bbp):
    bbp(*FIRST, "--text", "val.jsonl", "--text-field", "right", *SMALL)
    message = refusal(bbp("eval", "out", "--text", "val.jsonl", "--text-field", "left", *SMALL, fails=True))
    assert "measured with --text-field right." in message


def test_without_text_the_stored_windows_go_on_even_if_the_text_is_gone(bbp):
    bbp(*FIRST, *TEXT, "--text", "piped=-", input="Words from a pipe. " * 99)
    Path("text.txt").unlink()
    result = bbp("eval", "out")
    assert "domain piped of out: the windows of standard input, with --length 24" in result.stderr
    assert [row[0] for row in contexts()] == ["text", "piped"]
    assert query("SELECT count(*) FROM profiles") == [(4,)]
    assert in_new_process(WITHOUT_TORCH, "eval", "out").returncode == 0
    assert "was stored with --length 24" in refusal(bbp("eval", "out", "--length", 20, fails=True))


def test_without_text_a_checkpoint_with_another_tokenizer_is_still_refused(bbp):
    bbp(*FIRST, *TEXT)
    other_tokenizer()
    shutil.copy("tokens/tokenizer.json", "out/checkpoint-20")
    assert "Its tokenizer differs" in bbp("eval", "out", fails=True).stderr
    shutil.rmtree("out/checkpoint-10")
    assert "another tokenizer" in bbp("eval", "out", fails=True).stderr
    assert measured() == ["checkpoint-10"]


def test_standard_input_is_read_with_the_stored_settings(bbp):
    content = Path("val.jsonl").read_text()
    bbp(*FIRST, "--text", "val=-", "--text-field", "left", "--max-text", "9kB", *SMALL, input=content)
    bbp("eval", "out", "--text", "val=-", input=content)
    assert measured() == BOTH


def test_named_tokenizer_is_kept_although_the_checkpoints_have_their_own(bbp):
    other_tokenizer()
    bbp(*FIRST, *TEXT, "--tokenizer", "tokens")
    assert f"--tokenizer {Path('tokens').absolute()}" in bbp("eval", "out", *TEXT).stderr
    assert measured() == BOTH


def test_stored_tokenizer_serves_checkpoints_that_have_none(bbp):
    shutil.copytree("out/checkpoint-10", "tokens")
    for file in Path("out").glob("*/tokenizer*"):
        file.unlink()
    bbp(*FIRST, *TEXT, "--tokenizer", "tokens")
    as_format_1()
    result = bbp("eval", "out", *TEXT, "--text", "new=text.txt")
    assert f"domain new of out: --tokenizer {Path('tokens').absolute()}" in result.stderr
    assert query("SELECT count(DISTINCT context_sha256), count(*) FROM contexts") == [(1, 2)]
    assert measured() == BOTH


def test_token_dtype_is_kept(bbp):
    np.tile([7, 0, 9, 0, 5, 0, 3, 1], 99).astype(np.uint16).tofile("val.bin")
    assert "--token-dtype" in refusal(bbp(*FIRST, "--text", "val.bin", *SMALL, fails=True))
    bbp(*FIRST, "--text", "val.bin", "--token-dtype", "uint16", *SMALL)
    assert "--token-dtype uint16" in bbp("eval", "out", "--text", "val.bin").stderr
    assert measured() == BOTH


def test_settings_that_never_measured_anything_are_not_kept(bbp):
    bbp(*FIRST, *TEXT)
    bbp(*FIRST, "--text", "val.jsonl", "--text-field", "left", *SMALL, "--max-memory", "1kB", fails=True)
    bbp(*FIRST, "--text", "val.jsonl", "--text-field", "right", "--length", 20)
    assert contexts()[1] == ("val", 20, 18, "[11, 23, 37]")


def test_old_database_that_lacks_the_reading_options_goes_on_with_them_or_without_a_text(bbp):
    bbp(*FIRST, *TEXT, "--max-text", "9kB")
    as_format_1()
    assert "read it in another way" in bbp("eval", "out", *TEXT, fails=True).stderr
    bbp("eval", "out", "--max-text", "8kB", fails=True)
    bbp(*FIRST)
    bbp("eval", "out", "--text", "text.txt", "--max-text", "9kB")
    assert measured() == BOTH


def test_plan_knows_the_stored_domains_and_lengths_without_reading_a_text(bbp):
    bbp(*FIRST, *TEXT)
    Path("text.txt").unlink()
    plan = Plan(Path("bbp.db"), Evaluation(("out",)), Resources())
    assert {x.name: x.settings.length for x in plan.domains} == {"text": 24}
    assert plan.domains[0].kept.windows.length == 24
    changed = Plan(Path("bbp.db"), Evaluation(("out",), length=20, explicit=frozenset({"length"})), Resources())
    assert changed.domains[0].kept is None
