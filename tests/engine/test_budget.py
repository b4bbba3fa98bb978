"""--max-memory, by the real peak of a whole process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from families import HOOKED
from tiny import save, tiny_model, write_text

LARGE = {"blocks": 4, "vocab_size": 128_000, "max_position_embeddings": 1024, "tie_word_embeddings": True}
PROGRAM = """import json, re, sys
from bbp.cli import main
for command in json.loads(sys.argv[1]):
    main(command.split(), standalone_mode=False)
    print("peak", re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1])"""


def peaks(commands):
    """Run these in one process with two workers, and give its peak so far after each, in megabytes."""
    commands = [f"{x} --text ids.npy --text-seeds 1 --db {number}.db" for number, x in enumerate(commands)]
    program = [sys.executable, "-c", PROGRAM, json.dumps(commands)]
    done = subprocess.run(program, env=os.environ | {"OMP_NUM_THREADS": "2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(line.split()[1]) * 1024 / 1e6 for line in done.stdout.splitlines() if line.startswith("peak ")]


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_budget_holds_with_a_large_vocabulary():
    """One window's logits take 262 MB in float32, and the deep model's weights 128 MB."""
    np.save("ids.npy", np.random.default_rng(0).integers(256, size=16_000))
    save(tiny_model(), "small", tokenizer=False)
    for family in ("llama", "gemma2"):  # the second caps its logits, in temporaries of its own
        save(tiny_model(family, **LARGE), family, tokenizer=False)
    save(tiny_model(blocks=10, hidden_size=512, intermediate_size=2048).bfloat16(), "deep", tokenizer=False)
    short = "--blocks 1 --length 32 --windows-per-seed 1 --long-length 32"
    long = "--length 512 --windows-per-seed 1"
    budgets = {  # the smaller ones first, since a peak stays
        f"prune deep {short} --export deep-pruned": 100,
        f"prune llama {short} --export llama-pruned": 250,
        f"eval llama {long} --dtype bfloat16": 400,
        f"eval gemma2 {long} --dtype bfloat16": 400,
        f"prune llama {long} --blocks 1 --repair --fit-tokens 1024 --long-length 512": 400,
    }
    limited = [f"{command} --max-memory {budget}MB" for command, budget in budgets.items()]
    libraries, *found = peaks([f"prune small {short} --export small-pruned", *limited])
    for (command, budget), peak in zip(budgets.items(), found, strict=True):
        assert peak - libraries < budget, command


def test_whole_forward_passes_that_the_budget_cannot_hold_are_refused(bbp):
    family = HOOKED["Gemma-3n"]
    model = save(tiny_model(family.model_type, **family.settings | LARGE | {"blocks": 5}), "model")
    said = bbp("eval", model, "--text", write_text(), "--length", 1000, "--max-memory", "500MB", fails=True).stderr
    assert "needs a whole forward pass for each block" in said and "more than --max-memory" in said
