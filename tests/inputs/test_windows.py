import csv
from pathlib import Path

import numpy as np
import pytest
from sweeps import TEXT, refusal, stored_files
from tiny import query, save, tiny_model, tokenizer_with, write_text

from bbp.core.windows import cut_windows, padding_warning, window_starts
from bbp.errors import BbpError
from bbp.inputs.data.tokenizer import Tokenizer


def cut(tokens, *, per_seed=2, length=4, opening=()):
    return cut_windows(
        range(tokens), seeds=(11, 23), per_seed=per_seed, length=length, opening=opening, name="the text"
    )


def test_window_rule_gives_the_authors_starts(reference):
    with (reference / "window-starts.csv").open() as file:
        expected = [int(row["token_start"]) for row in csv.DictReader(file)]
    assert window_starts(860_324, (11, 23, 37), 6, 256) == expected


def test_each_seed_starts_where_the_authors_did():
    assert window_starts(860_324, (11, 23, 37), 6, 256)[::6] == [118_588, 75_999, 24_013]


@pytest.mark.parametrize("opening", [(), (0,), (999, 998)])
def test_every_input_predicts_the_next_token_with_or_without_bos(opening):
    windows = cut(100, opening=opening)
    batch, start = windows.batch([3]), windows.starts[3]
    assert batch.inputs.tolist() == [list(opening) + list(range(start, start + 4))]
    assert batch.targets.tolist() == list(range(start + 1, start + 5))


def test_bos_is_part_of_the_identity():
    assert len({cut(100, opening=x).sha256 for x in ((), (0,), (1,), (1, 0))}) == 4


def test_every_accepted_text_gives_whole_windows():
    for tokens in range(7, 40):
        assert cut(tokens).tokens.shape == (4, 5)
    assert cut(5, per_seed=1).tokens.tolist() == [[0, 1, 2, 3, 4]] * 2
    with pytest.raises(BbpError, match=r"the text is too short: 6 tokens.* at least 7"):
        cut(6)


@pytest.mark.parametrize(
    ("template", "bos"), [("$A", ()), ("$A </s>", ()), ("<s> $A </s>", (256,)), ("</s> <s> $A", (257, 256))]
)
def test_bos_is_used_only_where_the_tokenizer_adds_it(tmp_path, template, bos):
    tokenizer_with(template).save_pretrained(tmp_path)
    tokenizer = Tokenizer("test", tmp_path)
    assert tokenizer.opening == bos
    assert len(tokenizer.encode("abc")) == 3


def test_stored_windows_are_spans_of_the_text_and_bos_is_recorded(bbp):
    tokenizer = tokenizer_with("<s> $A")
    tokenizer.save_pretrained(save(tiny_model(blocks=3), "model", tokenizer=False))
    text = write_text(words=40_000).read_text()
    bbp("eval", "model", *TEXT)
    stored = query("SELECT text_seed, seed_index, token_start, token_ids FROM windows ORDER BY window")
    assert [row[:2] for row in stored] == [(seed, index) for seed in (11, 23, 37) for index in (0, 1)]
    for *_, start, ids in stored:
        assert tokenizer.decode(np.frombuffer(ids, "<i4").tolist()) == text[start : start + 25]
    assert query("SELECT bos, text_tokens FROM contexts") == [(256, len(text))]
    assert query("SELECT positions FROM profiles") == [(6 * 24,)]
    longest = refusal(bbp("eval", "model", "--text", "text.txt", "--length", 64, "--db", "other.db", fails=True))
    assert "--length 63 or less" in longest  # BOS takes a place


def test_overlapping_windows_give_no_interval_and_the_reason_counts_the_repeats(bbp):
    save(tiny_model(blocks=4), "model")
    write_text(words=30)
    bbp("eval", "model", *TEXT)
    distinct = {start + i for (start,) in query("SELECT token_start FROM windows") for i in range(24)}
    assert f"overlap in {1 - len(distinct) / 144:.0%} of their positions" in " ".join(bbp("stats").stdout.split())
    assert query("SELECT count(*), count(low) FROM results WHERE name = 'response'") == [(2, 0)]


@pytest.mark.parametrize(
    ("period", "warning"),
    [
        ([7], "3 of the 3 windows of val are mostly padding or one repeated token (most often id 7)"),
        ([1, 2, *[9] * 10, *[8] * 8], "(most often id 9)"),
        ([*range(20)] * 1000 + [3] * 10_000, "1 of the 3 windows"),
        ([1, 2, 3, 4, 5, 6, 9, 9, 9, 9], None),  # like indented code
    ],
)
def test_padding_is_told_by_repeats(period, warning):
    windows = cut_windows((period * 999)[:30_000], seeds=(1,), per_seed=3, length=20, opening=(), name="val")
    assert (padding_warning(windows, "val") is None) if warning is None else warning in padding_warning(windows, "val")


def test_padding_is_measured_with_a_warning_that_the_database_repeats(bbp):
    save(tiny_model(blocks=3), "model")
    Path("padded.txt").write_text("".join(f"Train {i} left.".ljust(2000) + "\n" for i in range(9)))
    write_text()
    warnings = bbp("eval", "model", "--text", "padded.txt", *TEXT).stderr
    assert "windows of padded are mostly padding" in warnings
    assert "windows of text are mostly" not in warnings
    assert "windows of padded are mostly padding" in bbp("status").output


@pytest.mark.parametrize("text", ["demo-code", "demo-general"])
def test_bbps_own_texts_are_never_called_padded(bbp, monkeypatch, text):
    monkeypatch.setattr("bbp.core.windows.MOSTLY_REPEATS", -1)
    save(tiny_model(blocks=3), "model")
    write_text()
    warnings = bbp("eval", "model", "--text", text, *TEXT).stderr
    assert "windows of text are mostly" in warnings
    assert "windows of demo" not in warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--windows-per-seed", 0], "--windows-per-seed"),
        (["--windows-per-seed", 1001], "--windows-per-seed must give 1 to 3,000 windows"),
        (["--length", 1], "--length must be from 2 to 32,768"),
        (["--length", 32_769], "--length must be from 2 to 32,768"),
        (["--length", 2000, "--windows-per-seed", 1000], "exceeds 5,000,000"),
        (["--text-seeds", "1,1"], "--text-seeds must be distinct"),
        (["--text-seeds", "-1"], "--text-seeds must be from 0"),
        (["--max-text", "1GB"], "--max-text must be from 1kB to 64MB"),
        (["--count", 0], "--count must be at least 1"),
        (["--batch-size", 0], "--batch-size must be at least 1"),
        (["--run", " "], "--run is wrong"),
    ],
)
def test_limits_are_enforced_before_the_model_is_looked_for(bbp, options, message):
    assert message in refusal(bbp("eval", "./absent", *options, fails=True))
    assert stored_files() == []
