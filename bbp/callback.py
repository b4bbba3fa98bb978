"""Profiling a model while transformers' Trainer trains it."""

import hashlib
import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler

from bbp.core.declaring import FLAG, WHOLE, Setting, naming_arguments
from bbp.core.errors import BbpError, first_line
from bbp.core.settings import database_path
from bbp.live.measuring import as_array, half_precision
from bbp.training import Monitor

__all__ = ["TrainerCallback"]

log = logging.getLogger(__name__)


class TrainerCallback(transformers.TrainerCallback):
    """Records profiles while transformers' Trainer trains, and hands their scalars to the Trainer's trackers.

    Args:
        tokens: Token ids to measure on, as for `bbp.profile`. Give these, `text` or `task`.
        every: The number of steps between records. By default there is a record at each save.
        record_on_start: Whether to record the model before its first step too, as step 0.
        options: The other arguments of `Monitor`. The tokenizer is by default the Trainer's, and the trajectory is
            named after the output folder, as in out-live.
    """

    def __init__(
        self, tokens: Any = None, *, every: int | None = None, record_on_start: bool = False, **options: Any
    ) -> None:
        inspect.signature(Monitor).bind(tokens, **options)  # a mistyped argument fails here
        with naming_arguments():
            self._every = None if every is None else Setting(WHOLE, least=1).read("every", every)
            self._record_on_start = Setting(FLAG).read("record_on_start", record_on_start)
        self._tokens = tokens
        self._options = {name: value for name, value in options.items() if value is not None}
        self._monitor: Monitor | None = None
        self._trackers: list[Any] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._every is None and args.save_strategy == "no":
            raise BbpError("The Trainer never saves, so bbp would never record. Pass every=N to the callback.")
        options = {"trajectory": _name_of(args.output_dir, database_path(self._options.get("db"))), **self._options}
        if options.get("tokenizer") is None and (self._tokens is None or as_array(self._tokens).ndim == 1):
            processor = trainer.get("processing_class")
            options["tokenizer"] = getattr(processor, "tokenizer", processor)
        self._monitor = Monitor(self._tokens, **options)
        # Should the model need autocast, bbp takes the dtype of its caller's, and otherwise bfloat16.
        with half_precision(args.device.type) if args.fp16 else nullcontext():
            self._monitor.start(trainer["model"], state.global_step)
        self._trackers = [x for x in _callbacks_of_caller() if type(x).__module__ != CallbackHandler.__module__]
        if self._record_on_start and state.global_step == 0:
            self._record(args, state, control, trainer)

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._every and state.global_step % self._every == 0:
            with _evaluated_weights(trainer.get("optimizer")):
                self._record(args, state, control, trainer)

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._every is None:
            self._record(args, state, control, trainer)

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._monitor is not None:
            self._monitor.flush()

    def _record(self, args: Any, state: Any, control: Any, trainer: dict[str, Any]) -> None:
        if self._monitor is None:  # a save outside training
            return
        scalars = self._monitor.record(trainer["model"], state.global_step).scalars()
        # A row of its own, before this step's others: model cards read the Trainer's rows, and people its last one.
        place = sum(row.get("step", 0) < state.global_step for row in state.log_history)
        state.log_history.insert(place, {**scalars, "step": state.global_step})
        for tracker in self._trackers:
            try:
                tracker.on_log(args, state, control, logs=dict(scalars), **trainer)
            except Exception as error:  # someone's own callback may expect a loss in every log
                log.warning(f"{type(tracker).__name__} did not take bbp's values ({first_line(error)}).")


@contextmanager
def _evaluated_weights(optimizer: Any) -> Iterator[None]:
    """Have a schedule-free optimizer put its averaged weights, which are the ones to evaluate, into the model."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper always has the method
    if not hasattr(optimizer, "eval"):
        yield
        return
    weights = [weight.data for group in optimizer.param_groups for weight in group["params"]]
    copies = [weight.to("cpu", copy=True) for weight in weights]  # the optimizer's own way back rounds
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for weight, copy in zip(weights, copies, strict=True):
            weight.copy_(copy)


def _name_of(output: str, db: Path) -> str:
    """Name a trajectory after its folder. Unless that lies beside the database, a checksum tells a/out from b/out."""
    folder = Path(output).resolve()
    home = db.resolve().parent
    if home in (folder, folder.parent):
        return f"{folder.name}-live"
    way = os.path.relpath(folder, home) if folder.anchor == home.anchor else folder
    return f"{folder.name}-{hashlib.sha256(os.fsencode(way)).hexdigest()[:6]}-live"


def _callbacks_of_caller() -> list[Any]:
    """Find the Trainer's callbacks, in the handler that is calling this one.

    The Trainer gives a callback no way to log, and its trackers have seen a log before any user's callback has.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(handler := frame.f_locals.get("self"), CallbackHandler):
            return list(handler.callbacks)
        frame = frame.f_back
    log.warning("bbp cannot find the Trainer's trackers. Its values go only to the database and the log history.")
    return []
