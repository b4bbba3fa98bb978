"""transformers' real Trainer, on a tiny model."""

import torch
from tiny import tiny_model
from transformers import Trainer, TrainingArguments

from bbp.engine.loading.demo import byte_tokenizer


def trainer_for(callbacks, **arguments):
    ids = torch.randint(256, (32, 16), generator=torch.Generator().manual_seed(0))
    usual = {"output_dir": "out", "max_steps": 6, "save_steps": 3, "report_to": [], "learning_rate": 0.01}
    quiet = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2}
    return Trainer(
        tiny_model(attention_dropout=0.1),
        TrainingArguments(**{**usual, **quiet, **arguments}),
        data_collator=torch.utils.data.default_collate,
        train_dataset=(rows := [{"input_ids": row, "labels": row} for row in ids]),
        eval_dataset=rows[:4],
        processing_class=byte_tokenizer(),
        callbacks=callbacks,
    )
