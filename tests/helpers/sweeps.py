"""What the tests of `bbp eval` share."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from tiny import SMALL, query

from bbp.inputs.checkpoints.addresses import Companions
from bbp.inputs.checkpoints.contents import Contents
from bbp.inputs.checkpoints.snapshots import describe
from bbp.inputs.data import reading as reading_module
from bbp.inputs.data.sources import source_at
from bbp.measure import cutting

TEXT = ["--text", "text.txt", *SMALL]


def read_text(source, **options):
    reading = reading_module.read_text(source_at(source), **options)
    reading.announce()
    return reading.content


def rows(db="bbp.db"):
    return query("SELECT * FROM window_counts ORDER BY trajectory, run, domain, stage, step, block, window", db=db)


def measured(db="bbp.db"):
    """The checkpoints that have whole profiles, in training order."""
    return [name for (name,) in query("SELECT checkpoint FROM profiles GROUP BY run, stage, step", db=db)]


def refusal(result):
    """The message of a command that failed with one line, and printed nothing else but what it read."""
    assert result.stdout == ""
    (line,) = (
        x
        for x in result.stderr.strip().splitlines()
        if not x.startswith(("Reading ", "Every token of ", "Running on "))
    )
    assert line.startswith("Error: ")
    return line


def stored_files():
    return sorted(path.name for path in Path().glob("*.db*"))


def watch_loads(monkeypatch):
    """A list that gains a checkpoint folder's name whenever its weights are loaded."""
    from bbp.engine.loading import pretrained

    loads, load = [], pretrained.load_weights

    def watched(outline, weights, *arguments, **options):
        loads.append((weights.adapter or weights).where.name)
        return load(outline, weights, *arguments, **options)

    monkeypatch.setattr(pretrained, "load_weights", watched)
    return loads


def wait_for_threads(*names):
    for name in names:
        for thread in threading.enumerate():
            if thread.name == name:
                thread.join()


def in_new_process(prelude, *arguments):
    """Run some Python and then bbp."""
    program = f"{prelude}\nfrom bbp.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"


def profile(bbp, *arguments, db):
    """Every stored number of one `bbp eval`, without the names."""
    bbp("eval", *arguments, *TEXT, "--db", db)
    return numbers(db)


def numbers(db="bbp.db"):
    columns = "disagreements, kl, js, nll_change, intact_nll"
    return query(f"SELECT {columns} FROM window_counts ORDER BY stage, step, block, window", db=db)


def assert_close(found, expected):
    assert len(found) == len(expected) > 0
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def streaming_budget(bbp, *arguments):
    """The least --max-memory that bbp accepts, at which it streams."""
    result = bbp(*arguments, "--max-memory", "1kB", "--db", "too-little.db", fails=True)
    return re.search(r"needs ([0-9.]+ ?[kMG]?B)", result.stderr)[1]


def load(address, *, stream=False, **companions):
    """The model that bbp would measure."""
    import torch

    from bbp.engine.loading.pretrained import load_weights, outline_model

    snapshot = describe(str(Path(address).absolute()), companions=Companions(**companions))
    weights = Contents.of(snapshot).weights()
    return load_weights(outline_model(snapshot.config), weights, "float32", torch.device("cpu"), stream=stream)


def other_tokenizer():
    shutil.copytree("out/checkpoint-10", "tokens")
    tokenizer = json.loads(Path("tokens/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    Path("tokens/tokenizer.json").write_text(json.dumps(tokenizer))


def windows_of_text(source, tokenizer, vocabulary, context, settings, *, is_task):
    reading = reading_module.TextReader().read(source_at(source, is_task=is_task), settings)
    return cutting.windows_of_text(reading, tokenizer, vocabulary, context, settings)
