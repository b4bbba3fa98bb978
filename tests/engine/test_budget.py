"""--max-memory, by the real peak of a whole process."""

import os
import subprocess
import sys

import pytest
from families import HOOKED
from tiny import save, tiny_model, write_text

LARGE = {"blocks": 4, "vocab_size": 128_000, "max_position_embeddings": 1024, "tie_word_embeddings": True}
PROGRAM = """import re, sys
from bbp.cli import main
main(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1])"""


def peak(*arguments):
    """In megabytes, with two workers."""
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments), "--text", "text.txt", "--text-seeds", "1"]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1]) * 1024 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_budget_holds_with_a_large_vocabulary():
    write_text()
    libraries = peak("eval", save(tiny_model(), "small"), "--length", 24)
    work = ["--length", 512, "--windows-per-seed", 2, "--max-memory", "400MB"]
    for family in ("llama", "gemma2"):  # the second caps its logits, in temporaries of its own
        model = save(tiny_model(family, **LARGE), family)
        assert peak("eval", model, *work, "--dtype", "bfloat16", "--ends") - libraries < 400
    assert peak("prune", "llama", *work, "--blocks", 1, "--repair", "--fit-tokens", 2048) - libraries < 400
    deep = save(tiny_model(blocks=24, hidden_size=512, intermediate_size=2048).bfloat16(), "deep")  # 390 MB in float32
    for model in ("llama", deep):
        work = ["--length", 32, "--windows-per-seed", 1, "--max-memory", "250MB", "--export", f"{model}-pruned"]
        work += ["--db", f"{model}.db"]
        assert peak("prune", model, *work, "--blocks", 1, "--long-length", 64) - libraries < 250


def test_whole_forward_passes_that_the_budget_cannot_hold_are_refused(bbp):
    family = HOOKED["Gemma-3n"]
    model = save(tiny_model(family.model_type, **family.settings | LARGE | {"blocks": 5}), "model")
    said = bbp("eval", model, "--text", write_text(), "--length", 1000, "--max-memory", "500MB", fails=True).stderr
    assert "needs a whole forward pass for each block" in said and "more than --max-memory" in said
