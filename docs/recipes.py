"""Trains the two recipes that the manual compares, and records them in a database: python docs/recipes.py [DATABASE].

Each has three seeds of a tiny model. From step 150 on, `faulty` has 30 times the learning rate in block 3's MLP.
"""

import sys

import torch
import transformers

import bbp
from bbp.inputs.data.demo_text import held_out, training_part

STEPS = 300
RATE = 3e-3
CONFIG = transformers.LlamaConfig(
    vocab_size=128, bos_token_id=None, hidden_size=48, intermediate_size=128, num_attention_heads=2, num_hidden_layers=8
)


def train(recipe: str, seed: int, db: str) -> None:
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(CONFIG)
    special = list(model.model.layers[3].mlp.parameters())
    others = [x for x in model.parameters() if all(x is not y for y in special)]
    optimizer = torch.optim.AdamW([{"params": special}, {"params": others}], RATE)
    windows = torch.tensor(list(training_part("demo-general").encode())).unfold(0, 48, 1)
    tokens = list(held_out("demo-general").encode())
    monitor = bbp.Monitor(tokens, db=db, trajectory=recipe, run=seed, domain="prose", length=48, windows_per_seed=4)
    for step in range(STEPS + 1):
        if step % 20 == 0:
            monitor.record(model, step)
        if recipe == "faulty" and step == STEPS // 2:
            optimizer.param_groups[0]["lr"] *= 30
        ids = windows[torch.randint(len(windows), (8,))]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    for recipe in ("baseline", "faulty"):
        for seed in (1, 2, 3):
            train(recipe, seed, [*sys.argv[1:], "bbp.db"][0])
