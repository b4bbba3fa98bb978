"""Tiny random-weight models, and text for them."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

# Six windows of 24 predictions: longer than the models' sliding windows, and quick.
SMALL = ["--windows-per-seed", 2, "--length", 24]

SIZES = {
    "vocab_size": 261,  # no multiple of a vector's width
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # large enough that bypassing a block changes predictions
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def tiny_model(family="llama", *, blocks=5, seed=0, **settings):
    import torch
    import transformers

    kind = type(transformers.AutoConfig.for_model(family))
    known = {key: value for key, value in SIZES.items() if key in kind().to_dict() or key in kind.attribute_map}
    config = kind(**{**known, "num_hidden_layers": blocks, **settings})
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(model, folder, *, tokenizer=True, **options):
    from bbp.engine.loading.demo import byte_tokenizer
    from bbp.engine.loading.pretrained import quiet_transformers

    with quiet_transformers():
        model.save_pretrained(folder, **options)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_run(folder, steps=(10, 20, 30), *, seed=0, **settings):
    """A Trainer-like folder: checkpoint-N folders with different weights."""
    for step in steps:
        save(tiny_model(seed=1000 * seed + step, **settings), Path(folder) / f"checkpoint-{step}")
    return Path(folder)


def write_text(path="text.txt", *, seed=0, words=4000):
    generator = random.Random(seed)
    Path(path).write_text(" ".join("".join(generator.choices("etaoinshrdlu", k=4)) for _ in range(words)))
    return Path(path)


def query(sql, *parameters, db="bbp.db"):
    with closing(sqlite3.connect(f"file:{db}?mode=rw", uri=True, timeout=30)) as connection:
        return connection.execute(sql, parameters).fetchall()


def tokenizer_with(template):
    from tokenizers import processors

    from bbp.engine.loading.demo import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    specials = [("<s>", 256), ("</s>", 257)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    return tokenizer
