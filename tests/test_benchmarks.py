"""Every script in benchmarks/ runs at a tiny size, and computes what it says. Its times are not judged.

A script that has parts is given none by name, so that it runs them all, and any new one too.
"""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from task_items import choice_items, expected_item, write_jsonl
from tiny import save, tiny_model, write_text

from bbp.core.interventions import BYPASS
from bbp.engine.hardware import memory
from bbp.engine.loading.demo import byte_tokenizer
from bbp.engine.loading.pretrained import outline_model, shape_of

pytestmark = pytest.mark.benchmark

ROOT = Path(__file__).resolve().parents[1]
BLOCKS = 5
INTERIOR = range(1, BLOCKS - 1)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """The scripts get this checkout's bbp, and no model from the hub or from the user's cache."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def model(tmp_path):
    """Its context holds the scripts' windows of 256 tokens."""
    folder = save(tiny_model(blocks=BLOCKS, max_position_embeddings=512), tmp_path / "tiny", tokenizer=False)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>"})  # the harness needs one
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def text():
    return write_text().absolute()


@pytest.fixture
def on_gpu():
    """What goes before a script to give it a GPU."""
    if torch.cuda.is_available():
        return []
    if sys.platform != "linux" or torch.backends.cuda.is_built():
        pytest.skip("no GPU, and the pretend one needs a CPU build of torch on Linux")
    return [ROOT / "tests/helpers/pretend_gpu.py"]


@pytest.fixture
def corpora():
    """Stand-ins for the four files that pruning.py reads."""
    folder = Path("corpora")
    folder.mkdir()
    write_text(folder / "wikitext-2-valid.txt")
    code = write_text("code.txt", seed=1).read_text()
    record = {"prompt": code[:10_000], "canonical_solution": code[10_000:]}
    (folder / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(record).encode()))
    write_jsonl(target_items(24), folder / "lambada-test.jsonl")
    write_jsonl(choice_items(24), folder / "arc-easy-test.jsonl")
    return folder


def target_items(count):
    return [{"context": item["context"], "target": "e"} for item in choice_items(count, seed=1)]


def run(script, *arguments, launcher=(), status=0):
    command = [sys.executable, *launcher, ROOT / "benchmarks" / script, *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def numbers(pattern, output):
    """Each number that stands where the pattern has a #."""
    found = re.findall(pattern.replace("#", r"(-?\d[\d,.]*)"), output)
    return [float(number.replace(",", "")) for number in found]


def test_every_script_is_run_here():
    tested = set(re.findall(r'\brun\(\s*"(\w+\.py)"', Path(__file__).read_text()))
    tested.add("ways.py")  # by peers.py
    assert {path.name for path in (ROOT / "benchmarks").rglob("*.py")} == tested


def test_commands(model, text):
    shape = shape_of(outline_model(model))
    needs = memory.needs_on(torch.device("cpu"), shape, "float32", 256, BYPASS.conditions(BLOCKS))
    kilobytes = needs(memory.FEWEST_TILE_ROWS).least // 1000 + 1  # enough only with streaming
    sizes = ["--repeats", 1, "--checkpoints", 3, "--max-memory", f"{kilobytes}kB"]
    output = run("commands.py", "--model", model, "--text", text, *sizes)
    whole = numbers(r"tiny, 18 windows +# s", output)[0]
    [outside] = numbers("outside its sweep: # s", output)
    assert 0 < outside < whole
    scaling = [18 * len(INTERIOR), 180 * len(INTERIOR)]
    watching = 3 * 18 * 2  # checkpoints, windows and interior blocks
    assert numbers("which stores # rows", output) == [*scaling, watching]
    assert "identical rows: True" in output
    assert "--watch --idle 0s, finished" in output


def test_peers_agree_with_bbp(model, text):
    """The script itself fails unless the counts and the other four metrics agree."""
    output = run("peers.py", "--model", model, "--text", text, "--peer", "hook", "--windows", 2, "--repeats", 1)
    rows = {line.split()[0]: line.split() for line in output.splitlines() if line}
    assert rows["bbp"][1] == "2"
    assert int(rows["hook"][-1]) <= 3  # the largest gap in a count
    assert [rate > 0 for rate in numbers("# GFLOP/s", output)] == [True, True]


def test_peers_as_whole_programs(text):
    output = run("peers.py", "--model", "random-tiny", "--text", text, "--peer", "hook", "--whole")
    [ours] = numbers("bbp eval +# s", output)
    [theirs] = numbers("a script with hook: # s", output)
    assert numbers("# times bbp's", output) == pytest.approx([theirs / ours], abs=0.1)


def test_pruning_scores_as_bbp_prune_does(model, corpora):
    arguments = ["work", corpora, "--model", model, "--drop", 2]
    output = run("pruning.py", *arguments)
    header, _, *table = ([cell.strip() for cell in line.strip("|").split("|")] for line in output.strip().splitlines())
    rows = {row[1]: dict(zip(header, row, strict=True)) for row in table}
    assert list(rows) == ["intact", "bbp", "ShortGPT", "SLEB", "ReplaceMe"]
    for method in list(rows)[1:]:
        assert len(set(numbers("#", rows[method]["Blocks"])) & set(INTERIOR)) == 2, method

    # The script scores the exported folder in its own way, on the items that bbp prune reported on.
    pruning = json.loads(Path("work/tiny-drop-2/bbp.json").read_text())
    costs = {(x["text"], x["method"], len(x["dropped"])): x["perplexity"]["estimate"] for x in pruning["costs"]}
    assert float(rows["intact"]["LAMBADA"]) == pytest.approx(costs["LAMBADA", "intact", 0], rel=1e-3)
    assert float(rows["bbp"]["LAMBADA"]) == pytest.approx(costs["LAMBADA", "greedy", 2], rel=1e-3)


def test_pruning_timed(model, corpora):
    output = run("pruning.py", "work", corpora, "--model", model, "--drop", 1, "--time")
    [without] = numbers(": # s, and", output)
    [repaired] = numbers("# s with --repair", output)
    [ratio] = numbers("# times", output)
    assert abs(ratio * without - repaired) <= 1 + ratio  # the seconds are rounded


def test_families():
    output = run("families.py", "llama", "rwkv")
    assert re.search(r"llama +exported.*\nrwkv +refused.*\n1 exported, 1 refused, 0 wrong", output)


def test_ranking_is_the_same_where_a_narrow_fit_has_every_column(model, text):
    options = ["--drop", 1, "--length", 32, "--long-length", 32, "--fit-tokens", 900]
    narrow, whole = (line.split("|")[2:] for line in run("ranking.py", model, text, *options).splitlines()[2:4])
    assert narrow == whole and int(narrow[0]) in INTERIOR


def test_overheads(model, text):
    output = run("overheads.py", "--model", model, "--text", text, "--repeats", 1)
    # Another number would mean that the script's wrapper misses a checkpoint's sweep, or counts it twice.
    assert numbers("the median of #", output) == [5]
    [tokens] = numbers("training on # tokens", output)
    assert tokens > 0
    [correlation] = numbers("six other windows: #", output)
    assert correlation > 0


def test_analyses():
    output = run("analyses.py", "--copies", 1, "--checkpoints", 3, "--blocks", 6)
    found = [set(names.split(", ")) for names in re.findall("with results of (.*)", output)]
    profiles, experiments, large, *long = found
    assert profiles >= {"persistence", "bootstrap", "transfer"}
    assert experiments >= {"matched", "directions", "strata"}
    assert large >= {"persistence", "replicates", "transfer"}
    assert long == [{"persistence"}] * 2
    assert "bbp report" in output


def test_writing_agrees_with_transformers(model):
    sizes = ["--prompts", 3, "--new-tokens", 5]
    assert "12 of 12 replies are the same" in run("writing.py", model, "--time", *sizes)
    assert len(numbers("# stop", run("writing.py", model, model, *sizes))) == 2


def test_templates_agree_with_trls():
    output = run("templates.py")
    assert numbers("# templates, with TRL", output)[0] > 100
    assert re.findall(r"'([^:]+)':", output.splitlines()[0]) in (["exact", "refused"], ["refused", "exact"])
    assert len(numbers("turns: # s", output)) == 2


def test_tasks_agree_with_the_harness(model):
    choices = choice_items(12)
    files = [write_jsonl(choices, "choices.jsonl"), write_jsonl(target_items(12), "targets.jsonl")]
    output = run("tasks.py", *files, "--model", model, "--items", 12)
    assert re.findall(r"the accuracies agree: (\w+)", output) == ["True", "True"]
    module = plain.load(model)
    expected = [[expected_item(module, item, plain.bypassing(x))["accuracy"] for item in choices] for x in INTERIOR]
    printed = re.findall("without each block: (.*)", output)[0]
    assert numbers("#", printed) == pytest.approx(np.mean(expected, axis=1), abs=1e-3)


def test_tasks_without_the_harness(model):
    output = run("tasks.py", write_jsonl(choice_items(12)), "--model", model, "--items", 5, "--without-harness")
    assert numbers("# items", output) == [5]
    assert "harness" not in output


def test_gpu_agrees_with_a_hook(on_gpu):
    dtypes = ["float32", "float16", "bfloat16"]
    flags = [f"--dtype={dtype}" for dtype in dtypes]
    run("gpu.py", "--shape", "tiny", "--windows", 2, "--length", 16, *flags, launcher=on_gpu)
    cases = json.loads(Path("gpu-benchmark.json").read_text())["cases"]
    assert list(cases) == [f"tiny {dtype}" for dtype in dtypes]
    for case in cases.values():
        assert case["passed"]
        assert case["method"] == "sweep"
        assert case["torch_reduction_ms"] > 0


def test_gpu_stops_on_time(on_gpu):
    output = run("gpu.py", "--shape", "tiny", "--seconds", 0, launcher=on_gpu, status=1)
    assert "The time ran out" in output
    cases = json.loads(Path("gpu-benchmark.json").read_text())["cases"]
    assert list(cases.values()) == [{"skipped": "the time ran out"}] * 2


def test_growth():
    output = run("growth.py", "--checkpoints", 1)
    rows = 3 * 3 * 30 * 90  # runs, texts, interior blocks and windows
    assert numbers("bbp import, # rows", output) == [rows]
    assert numbers("which leaves # rows", output) == [rows]  # after merging twice
    assert "a plain INSERT" in output


def test_texts():
    lines = run("texts.py", "--megabytes", 1).splitlines()
    assert len(lines) >= 17
    for line in lines:
        form, *_, amount, unit = line.split()
        assert unit == {"chat": "conversations", "ids": "ids"}.get(form.partition(".")[0], "characters"), line
        assert int(amount.replace(",", "")) >= (500 if unit == "conversations" else 250_000), line


def test_quantize_spares_blocks_on_one_half_and_reports_on_the_other(model, text):
    output = run("quantize.py", model, text, "--repeats", 1, "--windows-per-seed", 1)
    [ratio] = numbers("takes # times as long", output)
    [nothing] = numbers(r"nothing \| +\| #", output)
    spared = numbers(r"\d \| # \|", output)
    assert ratio > 0 and len(spared) == 3 and all(0 < kl < nothing for kl in spared)
