"""Counts the replies that stop and that loop, for some chat models, or times bbp's writing without each block.

    python benchmarks/writing.py HuggingFaceTB/SmolLM2-135M-Instruct small
    python benchmarks/writing.py HuggingFaceTB/SmolLM2-135M-Instruct --time

The counts come from transformers' own generate, on 24 short questions that no pruning has seen. The timing compares
the whole of bbp explain --generate with that generate, batched over the prompts and run once for each hooked block.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bbp.core.interventions import BYPASS
from bbp.core.settings import Evaluation, Resources
from bbp.engine.hardware import heap
from bbp.engine.model.blocks import find_blocks
from bbp.inputs.data.sources import with_sources
from bbp.measure.explain import Explainer
from bbp.stats.replies import loops

QUESTIONS = """What is the capital of Japan?
Who wrote Romeo and Juliet?
How many legs does a spider have?
What is 7 times 8?
Why is the sky blue?
Translate "good morning" into French.
What is the largest planet?
Name three fruits.
At what temperature does water boil?
What does a thermometer measure?
Which ocean is the deepest?
Say hello to my friend.
What is the opposite of cold?
Is a whale a fish?
Which language is spoken in Brazil?
How many days are in a leap year?
What do bees make?
Give me a synonym for happy.
Who painted the Mona Lisa?
What is the square root of 81?
Thank you for your help!
Which gas do plants take in?
Correct this sentence: She go to school.
What colour do blue and yellow make?""".splitlines()


def replies_of(model: Any, tokenizer: Any, prompts: list[str], limit: int) -> list[list[int]]:
    """Write greedy replies in one batch, and cut each after its end token."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt", return_token_type_ids=False)
    end = tokenizer.eos_token_id
    written = model.generate(**batch, max_new_tokens=limit, do_sample=False, eos_token_id=end, pad_token_id=end)
    return [x[: x.index(end) + 1] if end in x else x for x in written[:, batch["input_ids"].shape[1] :].tolist()]


def compare_times(name: str, model: Any, tokenizer: Any, prompts: list[str], limit: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.txt").write_text("\n".join(prompts))
        given = {"sources": (name,), "generate": f"{folder}/prompts.txt", "new_tokens": limit}
        start = time.perf_counter()
        _, ours = Explainer(Evaluation.of(with_sources(Evaluation, given)), Resources("cpu"), BYPASS).writing(None)
        our_seconds = time.perf_counter() - start
    start = time.perf_counter()
    theirs = [replies_of(model, tokenizer, prompts, limit)]
    for block in find_blocks(model)[1:-1]:
        with block.register_forward_hook(lambda _, args, x: args[0] if torch.is_tensor(x) else (args[0], *x[1:])):
            theirs.append(replies_of(model, tokenizer, prompts, limit))
    seconds = time.perf_counter() - start
    same = sum(
        text == tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for row, replies in zip(ours, theirs, strict=True)
        for text, ids in zip(row.replies, replies, strict=True)
    )
    print(f"bbp {our_seconds:.1f} s, generate {seconds:.1f} s, which is {seconds / our_seconds:.2f} times as long")
    print(f"{same} of {len(prompts) * len(ours)} replies are the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=len(QUESTIONS))
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    heap.keep_freed_memory()
    asked = QUESTIONS[: arguments.prompts]
    for name in arguments.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if arguments.time:
            compare_times(name, model, tokenizer, asked, arguments.new_tokens)
        else:
            replies = replies_of(model, tokenizer, asked, arguments.new_tokens)
            stopped = sum(reply[-1] == tokenizer.eos_token_id for reply in replies)
            print(f"{name}: of {len(asked)} replies, {stopped} stop and {sum(map(loops, replies))} loop", flush=True)
