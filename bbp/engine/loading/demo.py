"""Pretrains the demo model: a byte-level GPT-NeoX, small enough for a minute on a CPU."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bbp.core.files import whole_folder
from bbp.engine.loading.pretrained import quiet_transformers

BATCH = 4
LENGTH = 128
LEARNING_RATE = 3e-3
WARM_UP = 30
SIZES: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 12,
    "max_position_embeddings": 512,
}


def byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def train_demos(
    folders: Mapping[int, Path],
    steps: tuple[int, ...],
    corpora: list[str],
    on_step: Callable[[], object] = lambda: None,
) -> None:
    """Train a model for each seed, and save it at these steps. A seed has one thread, so its weights repeat."""
    tokenizer = byte_tokenizer()
    texts = [torch.tensor(tokenizer(corpus)["input_ids"]) for corpus in corpora]
    config = transformers.GPTNeoXConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None, **SIZES)
    threads = torch.get_num_threads()
    with (
        torch.random.fork_rng([]),
        quiet_transformers(),
        ExitStack() as drafts,
        ThreadPoolExecutor(len(folders)) as pool,
    ):
        torch.set_num_threads(1)
        try:
            runs = []
            for seed, folder in folders.items():
                torch.manual_seed(seed)
                draft = drafts.enter_context(whole_folder(folder, may_appear=True))  # shards train the same seeds
                runs.append(_Training(transformers.GPTNeoXForCausalLM(config), seed, draft))
            for step in range(1, steps[-1] + 1):
                rate = LEARNING_RATE * min(step / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / steps[-1]))
                list(pool.map(_Training.learn, runs, [texts] * len(runs), [rate] * len(runs)))
                on_step()
                for run in runs if step in steps else []:
                    run.model.save_pretrained(run.folder / f"step{step}")
            for run in runs:
                tokenizer.save_pretrained(run.folder)
        finally:
            torch.set_num_threads(threads)


class _Training:
    """One seed's model, optimizer and stream of batches."""

    def __init__(self, model: Any, seed: int, folder: Path) -> None:
        self.model = model.train()
        self.folder = folder
        self.optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        self.generator = torch.Generator().manual_seed(seed)

    def learn(self, texts: list[torch.Tensor], rate: float) -> None:
        choices = torch.randint(2**31, (BATCH, 2), generator=self.generator).tolist()
        chosen = [(texts[text % len(texts)], start) for text, start in choices]
        ids = torch.stack([text[start % (len(text) - LENGTH) :][:LENGTH] for text, start in chosen])
        self.model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
