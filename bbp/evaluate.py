"""Measuring saved checkpoints from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bbp.core.declaring import naming_arguments
from bbp.core.errors import BbpError
from bbp.core.settings import database_path
from bbp.measure.request import carry_out

__all__ = ["evaluate"]

PathLike = str | os.PathLike[str]


def evaluate(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    db: PathLike | None = None,
    texts: Mapping[str, PathLike] | None = None,
    tasks: Mapping[str, PathLike] | None = None,
    generate: Mapping[str, PathLike] | str | None = None,
    new_tokens: int | None = None,
    items: int | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool | None = None,
    answers_only: bool | None = None,
    study: PathLike | None = None,
    trajectory: str | None = None,
    run: str | int | None = None,
    match: str | None = None,
    exclude: str | Sequence[str] | None = None,
    count: int | None = None,
    order: str | None = None,
    base: PathLike | None = None,
    config: PathLike | None = None,
    weights_key: str | None = None,
    beside_adapter: str | None = None,
    tokenizer: PathLike | None = None,
    dtype: str | None = None,
    windows_per_seed: int | None = None,
    length: int | None = None,
    text_seeds: Sequence[int] | None = None,
    text_field: str | Sequence[str] | None = None,
    token_dtype: str | None = None,
    bos: int | str | None = None,
    max_text: str | float | None = None,
    per_token: bool | None = None,
    interventions: str | Sequence[str] | None = None,
    ends: bool | None = None,
    device: str = "auto",
    max_memory: str | float | None = None,
    batch_size: int | None = None,
    delete_downloads: bool = False,
    trust_remote_code: bool = False,
    shard: str | None = None,
    watch: bool = False,
    idle: str | float | None = None,
    dry_run: bool = False,
) -> list[dict[str, Any]] | None:
    """Measure whatever the database lacks, as `bbp eval` does with the options of the same names.

    A setting that is left at None takes the stored run's value, or else the command's default.

    Args:
        sources: Checkpoints, folders of checkpoints, or ids on the Hugging Face hub.
        db: The database. The default is that of BBP_DB, or else bbp.db.
        texts: The text of each domain, as in {"val": "val.jsonl"}.
        tasks: The task of each domain: a file of items, or a task of lm-evaluation-harness.
        generate: The prompts of each domain, to which the last checkpoint writes replies to measure on, or "self".
        new_tokens: The most tokens in such a reply.
        items: How many items of a task, records with answers, or prompts to draw.
        num_fewshot: How many solved examples go before each item of a task of lm-evaluation-harness.
        apply_chat_template: Whether to put a task's items to the model as conversations.
        answers_only: Whether to score only the assistant's turns, completions or labelled tokens of the texts.
        study: A shipped study or a TOML file, in place of `sources`.
        trajectory: The name to store under. The default is the first source's.
        run: Which training run of the trajectory this is.
        match: A pattern for the branches or checkpoint folders to take, such as "stage1-*".
        exclude: Patterns for the checkpoints to leave out.
        count: How many of the checkpoints to measure, spread over training.
        order: "names" reads the training order from the checkpoints' names, and "given" takes it from `sources`.
        base: The model that LoRA adapters apply to, if not the one that they name.
        config: The config.json for weights that were saved without one.
        weights_key: The key of the state dict to take, where a file holds several.
        beside_adapter: Whether whole weights in an adapter's folder are its "base", or are "merged" with it.
        tokenizer: The tokenizer, if not the checkpoint's or its folder's.
        dtype: The model's precision: "float32", "float16" or "bfloat16".
        windows_per_seed: How many windows each text seed places.
        length: The number of predictions in a window.
        text_seeds: The seeds that place the windows.
        text_field: The field or column that holds the text. Several are joined.
        token_dtype: "uint8", "uint16" or "uint32", for a file of token ids that has no header.
        bos: The id of the token to put before each window of a text, or "none". By default the tokenizer says.
        max_text: The size, such as "8MB", down to which a longer text is sampled evenly.
        per_token: Whether to keep each position's values, which the strata analysis needs.
        interventions: What to measure beside the bypass, such as "mlp" or "span:3".
        ends: Whether to measure the first and the last block too.
        device: "auto", "cpu", "cuda" or "cuda:N".
        max_memory: The budget on the device, such as "2GB". A larger model is streamed.
        batch_size: The windows in a batch, if not what the memory allows.
        delete_downloads: Whether to delete each checkpoint that bbp downloads, after use.
        trust_remote_code: Whether to run the Python code that comes with a model.
        shard: "I/N" or "auto", to measure a share of the checkpoints into a database of its own.
        watch: Whether to follow a training folder, and measure each checkpoint as it appears.
        idle: How long to watch without a new checkpoint before stopping, such as "30m".
        dry_run: Whether only to work out what there is to do.

    Returns:
        None, or from a dry run a dict for each run with its work and what that needs.

    Raises:
        BbpError: For bad input, and at the end if a checkpoint failed.
    """
    options = dict(locals())
    if hasattr(sources, "named_modules"):
        raise BbpError("evaluate takes saved checkpoints. For a model in memory, use bbp.profile or bbp.Monitor.")
    with naming_arguments():
        forecasts = carry_out(options, is_db_named=db is not None and database_path(db) != Path("bbp.db"))
    return None if forecasts is None else [dict(vars(forecast)) for forecast in forecasts]
