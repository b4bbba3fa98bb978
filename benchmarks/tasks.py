"""Times a task's profile with bbp, and with lm-evaluation-harness run once for each hooked block.

    python benchmarks/tasks.py arc-easy.jsonl lambada.jsonl

Both get the same items and the same loaded model. The harness gets the batch size at which its intact pass is quickest.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from bbp.core.interventions import BYPASS
from bbp.core.settings import Evaluation
from bbp.engine.hardware import heap
from bbp.engine.model.blocks import find_blocks
from bbp.engine.profiler import profiling
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.sources import source_at
from bbp.inputs.data.tasks import read_task
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.tokenizing import tokenize_items

BATCH_SIZES = (1, 4, 16, 64)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def with_bbp(model: Any, tokenizer: Any, texts: ItemTexts) -> list[float]:
    """Each block's accuracy, with tokenizing and bbp's own checks."""
    items = tokenize_items(texts, Tokenizer.in_memory(tokenizer), None, Evaluation(("model",)))
    with profiling(model) as profiler:
        measured = profiler.measure(items.batch(), BYPASS.conditions(len(profiler.model.blocks)))
    assert all(check.passed for check in measured.checks) and profiler.method == "sweep"
    return [float(np.mean([x[0] for x in values["accuracy"]], dtype=np.float64)) for values in measured.values.values()]


def harness_accuracy(model: Any, tokenizer: Any, texts: ItemTexts, batch_size: int) -> float:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for row in texts.rows for pair in row.values["pairs"]]
    results = iter(HFLM(model, tokenizer=tokenizer, batch_size=batch_size).loglikelihood(requests, disable_tqdm=True))
    right = []
    for row in texts.rows:
        scores, are_greedy = zip(*(next(results) for _ in row.values["pairs"]), strict=True)
        right.append(np.argmax(scores) in row.values["gold"] if "gold" in row.values else are_greedy[0])
    return float(np.mean(right))


def with_harness(model: Any, accuracy: Callable[[], float]) -> list[float]:
    accuracy()
    accuracies = []
    for block in find_blocks(model)[1:-1]:
        with block.register_forward_hook(lambda _, args, x: args[0] if torch.is_tensor(x) else (args[0], *x[1:])):
            accuracies.append(accuracy())
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--without-harness", action="store_true")
    arguments = parser.parse_args()
    heap.keep_freed_memory()  # as the command line does, and here for both
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    for task in arguments.tasks:
        texts = read_task(source_at(task, is_task=True), (), arguments.items, 11)
        ours, our_seconds = timed(partial(with_bbp, model, tokenizer, texts))
        print(f"{task}, {len(texts.rows)} items: bbp {our_seconds:.1f} s", flush=True)
        print(f"  the accuracy without each block: {' '.join(f'{x:.3f}' for x in ours)}", flush=True)
        if not arguments.without_harness:
            passes = {size: partial(harness_accuracy, model, tokenizer, texts, size) for size in BATCH_SIZES}
            seconds = {size: round(timed(one_pass)[1], 1) for size, one_pass in passes.items()}
            theirs, their_seconds = timed(partial(with_harness, model, passes[min(seconds, key=seconds.get)]))
            print(f"  harness {their_seconds:.1f} s, which is {their_seconds / our_seconds:.1f} times as long")
            print(f"  its intact pass by batch size: {seconds}; the accuracies agree: {ours == theirs}")
