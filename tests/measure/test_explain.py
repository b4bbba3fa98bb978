"""`bbp explain`"""

import json
from pathlib import Path

import numpy as np
import plain
import pytest
from scipy.special import softmax
from sweeps import TEXT, refusal, stored_files
from tiny import save, tiny_model, write_text

from bbp.engine.loading.demo import byte_tokenizer


@pytest.fixture
def model():
    write_text()
    return plain.load(save(tiny_model(vocab_size=256), "model"))


@pytest.mark.parametrize("prompt", ["the rain in", "a"])
def test_prompt_shows_each_blocks_next_token_as_a_plain_forward_gives_it(bbp, model, prompt):
    tokenizer = byte_tokenizer()
    ids = tokenizer(prompt)["input_ids"]
    rows = json.loads(bbp("explain", "model", "--prompt", prompt, "--ends", "--json").stdout)
    p = softmax(plain.forward(model, ids)[0][-1])
    assert [row["block"] for row in rows] == [0, 1, 2, 3, 4]
    for row in rows:
        q = softmax(plain.forward(model, ids, plain.bypassing(row["block"]))[0][-1])
        assert (row["intact_token"], row["token"]) == (tokenizer.decode([p.argmax()]), tokenizer.decode([q.argmax()]))
        found = [row[name] for name in ("intact_probability", "probability", "probability_of_intact_token", "kl")]
        assert found == pytest.approx([p.max(), q.max(), q[p.argmax()], p @ np.log(p / q)], rel=1e-4)
    assert stored_files() == []


def test_text_lists_the_positions_that_change_most_in_context(bbp, model):
    rows = json.loads(bbp("explain", "model", *TEXT, "--block", 2, "--top", 3, "--json").stdout)
    bbp("eval", "model", *TEXT)
    windows = plain.stored_windows()
    kl = np.array(
        [
            plain.metrics(*(plain.forward(model, x[:-1], edits)[0] for edits in ({}, plain.bypassing(2))), x[1:])["kl"]
            for x in windows
        ]
    )
    assert [row["kl"] for row in rows] == pytest.approx(np.sort(kl.ravel())[::-1][:3], rel=1e-4)
    for row in rows:
        seen = byte_tokenizer().decode(windows[row["window"]][: row["position"] + 2].tolist())
        assert seen.endswith(row["context"] + row["next_token"])
        assert row["kl"] == pytest.approx(kl[row["window"], row["position"]], rel=1e-4)


def test_users_text_cannot_command_the_terminal(bbp, model):
    Path("text.txt").write_text("\x1b[2J\x07\u202e\r\n" * 400)
    for arguments in (["--prompt", "\x1b[2J\n"], [*TEXT, "--block", 1]):
        output = bbp("explain", "model", *arguments, color=True).stdout
        assert "\\x1b[2J" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give either"),
        (TEXT, "Give either"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "a" * 65], "65 tokens, which is too long"),
        ([*TEXT, "--block", 5], "from 0 to 4"),
    ],
)
def test_misuse_gets_one_line(bbp, model, arguments, message):
    assert message in refusal(bbp("explain", "model", *arguments, fails=True))
