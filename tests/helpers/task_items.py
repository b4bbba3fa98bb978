"""Small tasks, and the tests' own way of scoring them: one unpadded forward pass for each choice."""

import json
import random
from pathlib import Path

import numpy as np
import plain
from scipy.special import log_softmax

from bbp.engine.loading.demo import byte_tokenizer


def words(generator, most):
    count = generator.randint(1, most)
    return " ".join("".join(generator.choices("etaoin", k=generator.randint(1, 4))) for _ in range(count))


def choice_items(count=12, seed=0):
    """Of many lengths, with two to four choices. Every third has choices of one byte after the space."""
    generator, items = random.Random(seed), []
    for index in range(count):
        size = generator.randint(2, 4)
        choices = list("wxyz"[:size]) if index % 3 == 0 else [f"{words(generator, 3)}{x}" for x in "wxyz"[:size]]
        items.append({"context": words(generator, 8), "choices": choices, "gold": index % size})
    return items


def write_jsonl(records, path="task.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def scored_logits(model, ids, count, edits):
    return plain.forward(model, ids[:-1], edits)[0][-count:], np.array(ids[-count:])


def expected_item(model, item, edits):
    """The values of one row of `measurements`."""
    encode, passes = byte_tokenizer().encode, []
    for these in (None, edits):
        texts = [f" {x}" for x in item.get("choices") or [item["target"]]]
        passes.append([scored_logits(model, encode(item["context"] + x), len(encode(x)), these) for x in texts])
    if "target" in item:
        [(intact, targets)], [(changed, _)] = passes
        extra = {"intact_accuracy": all(intact.argmax(1) == targets), "accuracy": all(changed.argmax(1) == targets)}
    else:
        intact, changed = (np.array([[log_softmax(z, 1)[range(len(y)), y].sum() for z, y in x]]) for x in passes)
        targets, sizes, extra = [item["gold"]], np.array(list(map(len, item["choices"]))), {}
        for prefix, scores in (("intact_", intact), ("", changed)):
            extra[f"{prefix}accuracy"] = scores.argmax() == item["gold"]
            extra[f"{prefix}accuracy_norm"] = (scores / sizes).argmax() == item["gold"]
    means = {name: x.mean() for name, x in plain.metrics(intact, changed, targets).items()}
    return {**means, **{name: float(x) for name, x in extra.items()}, "positions": len(targets)}
