"""Profiling a model that is in memory: once, or again and again while it trains."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from bbp.core.declaring import WHOLE, Setting, naming_arguments
from bbp.core.settings import database_path
from bbp.engine.model.opened import Findings
from bbp.live.bypassing import skipping
from bbp.live.measuring import FUNCTION, fitted, measure_model, plan_measurement
from bbp.live.monitoring import CHEAP_WINDOWS, Recorder
from bbp.live.profile import Profile

__all__ = ["Monitor", "Profile", "bypassed", "profile"]


def profile(
    model: Any,
    tokens: Any = None,
    *,
    text: str | os.PathLike[str] | None = None,
    task: str | os.PathLike[str] | None = None,
    items: int | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    answers_only: bool = False,
    tokenizer: Any = None,
    interventions: Sequence[str] = (),
    ends: bool = False,
    blocks: Any = None,
    forward: Callable[[Any], Any] | None = None,
    windows_per_seed: int | None = None,
    length: int | None = None,
    text_seeds: Sequence[int] | None = None,
    text_field: str | Sequence[str] = (),
    batch_size: int | None = None,
    bos: int | str | None = None,
) -> Profile:
    """Skip each block of `model` in turn, and return how its predictions change. The model is left as it was.

    Args:
        model: Any module that turns token ids into logits through a sequence of blocks.
        tokens: Integers of shape [window, length + 1], or one long sequence to cut windows from.
        text: A file as for `bbp eval`, in place of `tokens`.
        task: A file of items or a task of lm-evaluation-harness, as for `bbp eval`, in place of `tokens`.
        items: How many items of the task, or records with answers, to draw.
        num_fewshot: How many solved examples go before each item of a task of lm-evaluation-harness.
        apply_chat_template: Whether to put a task's items to the model as conversations.
        answers_only: Whether to score only the assistant's turns, completions or labelled tokens of `text`.
        tokenizer: The transformers tokenizer for `text` or `task`. For one long sequence, it tells the BOS token.
        interventions: What to measure beside the bypass, such as "mlp" or "span:3".
        ends: Whether to measure the first and the last block too.
        blocks: The model's blocks in the order that they run, where bbp cannot find them.
        forward: A function from token ids to the logits of every position, where calling the model is not one.
        windows_per_seed: How many windows each text seed places. This and the next two default as in `bbp eval`.
        length: The number of predictions in a window. The default is shortened to the model's context, if known.
        text_seeds: The seeds that place the windows.
        text_field: The field or column that holds the text. Several are joined.
        batch_size: The windows in a batch. It is lowered if memory runs out. In a sharded model, each skipped
            block's copy of a window counts as one.
        bos: The id of the token to put before each window, or "none". By default the tokenizer says.

    Raises:
        BbpError: For bad input, and if a numerical check fails.
    """
    measurement = plan_measurement(**locals())
    return measure_model(model, fitted(measurement, model), Findings()).profile


def bypassed(
    model: Any,
    numbers: int | Iterable[int],
    *,
    part: str | None = None,
    blocks: Any = None,
    forward: Callable[[Any], Any] | None = None,
) -> AbstractContextManager[None]:
    """Skip some blocks of `model` inside a `with` statement, for any evaluation of your own, such as `generate`.

    On entry, bbp runs a few tokens through the model to check that its blocks can be skipped. The model is as it was
    once the statement ends, even after an exception. It runs no faster meanwhile, and is not compiled.

    Args:
        model: Any module that `profile` takes.
        numbers: The blocks to skip, counted from 0.
        part: "attention" or "mlp", to skip only that part of each block.
        blocks: As for `profile`.
        forward: As for `profile`. Only the check uses it.
    """
    with naming_arguments():
        numbers = Setting(WHOLE, several="repeated").read("numbers", numbers)
        return skipping(model, numbers, part, blocks, FUNCTION.read("forward", forward))


class Monitor(Recorder):
    """Profiles a model during training, into the database that `bbp stats` and `bbp report` read.

    It takes the arguments of `profile`, but by default cuts only three windows of 128 tokens from a text. With
    torchrun, use it on every rank.

    Args:
        db: The database. The default is that of BBP_DB, or else bbp.db.
        trajectory: The name to store the records under.
        run: Which training run of the trajectory this is.
        domain: The name to store the text or the tokens under.
    """

    def __init__(
        self,
        tokens: Any = None,
        *,
        db: str | os.PathLike[str] | None = None,
        trajectory: str = "training",
        run: str | int = "0",
        domain: str | None = None,
        text: str | os.PathLike[str] | None = None,
        task: str | os.PathLike[str] | None = None,
        items: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
        answers_only: bool = False,
        tokenizer: Any = None,
        interventions: Sequence[str] = (),
        ends: bool = False,
        blocks: Any = None,
        forward: Callable[[Any], Any] | None = None,
        windows_per_seed: int | None = None,
        length: int | None = None,
        text_seeds: Sequence[int] | None = None,
        text_field: str | Sequence[str] = (),
        batch_size: int | None = None,
        bos: int | str | None = None,
    ) -> None:
        measurement = plan_measurement(None, defaults=CHEAP_WINDOWS, **locals())
        with naming_arguments():
            super().__init__(database_path(db).absolute(), measurement)
