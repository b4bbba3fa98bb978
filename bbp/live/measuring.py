"""Measuring a model that the caller holds in memory: the work behind `bbp.profile`."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from bbp.core.checks import Check, require_passed
from bbp.core.declaring import NAME, Setting, ValueType, given_for, naming_arguments
from bbp.core.errors import BbpError, CheckpointError, ForwardError
from bbp.core.interventions import Condition, conditions_of
from bbp.core.metrics import ALL_MEANS
from bbp.core.settings import LONGEST_WINDOW, MOST_POSITIONS, MOST_WINDOWS, Evaluation, Resources
from bbp.core.sources import DataSource
from bbp.core.windows import Windows, require_no_bos, require_no_padding
from bbp.engine.hardware.devices import device_name
from bbp.engine.model.blocks import context_of, possible_bos, transformers_model
from bbp.engine.model.opened import Findings
from bbp.engine.profiler import profiling
from bbp.inputs.data.reading import TextReader
from bbp.inputs.data.sources import named_source, split_argument
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.live.profile import Profile, WindowMeans
from bbp.measure.cutting import Cut, place_windows, windows_of_text
from bbp.measure.unused import refuse_unused, settings_in_use, unused_by_domains
from bbp.store.catalog import Origin

log = logging.getLogger(__name__)

T = TypeVar("T")
LEAST_OVERLAP = 8  # tokens, which two windows do not share by chance
_TOKENS = "tokens must be integers of shape [window, length + 1], or one long sequence of them"
FUNCTION = Setting(ValueType("a function from token ids to logits", Callable | None, lambda function: function))


@dataclass(frozen=True)
class Measurement:
    """What to measure, on any model."""

    settings: Evaluation
    options: dict[str, Any]  # for `profiling`
    domain: str
    windows: Windows
    origin: Origin
    cut_again: Callable[[int | None, Evaluation], Cut] | None  # for a context, unless the user chose the length
    is_bos_unknown: bool  # the windows were cut from token ids, and nothing says what should come before them


@dataclass(frozen=True)
class Outcome:
    """One model's profile, with all that a monitor stores of it."""

    profile: Profile
    values: Mapping[Condition, Any]  # each metric's [window, position]
    checks: list[Check]
    blocks: int
    dtype: str
    device: str
    environment: dict[str, Any]


class ChecksFailed(CheckpointError):
    """A numerical check has failed, as when training has diverged. `outcome` has the checks, for a monitor to store."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.profile.error)
        self.outcome = outcome


@naming_arguments()
def plan_measurement(
    model: Any,
    tokens: Any,
    text: str | os.PathLike[str] | None,
    task: str | os.PathLike[str] | None,
    tokenizer: Any,
    blocks: Any,
    forward: Any,
    domain: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    **options: Any,
) -> Measurement:
    """Check the arguments of `bbp.profile` or of a monitor, and cut the windows. The `model` may be None."""
    given = given_for(Evaluation, options)
    asked = Evaluation(("a model in memory",), **{**(defaults or {}), **given}, explicit=frozenset(given))
    settings = asked.for_domain(is_task=task is not None)
    batch_size = Resources.among(options).batch_size
    engine_options = {"blocks": blocks, "forward": FUNCTION.read("forward", forward), "batch_size": batch_size}
    if sum(source is not None for source in (tokens, text, task)) != 1:
        raise BbpError("Give either tokens, or text= or task= with its tokenizer=.")
    if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise BbpError("tokenizer must be a loaded transformers tokenizer. With any other, pass its ids as tokens.")
    if tokens is not None:
        tokens = as_array(tokens)
        source = DataSource("tokens", False, "pipe", "tokens")
        reading = None
        cut = partial(_windows_of_tokens, tokens, tokenizer)
    else:
        source = _source_named(text if task is None else task, is_task=task is not None)
        reading = TextReader().read(source, settings)
        vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
        cut = partial(windows_of_text, reading, tokenizer, vocabulary)
    windows, origin = cut(None, settings)
    used = settings_in_use(source, windows.kind, settings, reading)
    refuse_unused(unused_by_domains(asked, used if reading else used - {"text_field"}))
    is_cut = windows.kind == "text" and (tokens is None or tokens.ndim == 1)
    is_chosen = windows.kind == "text" and ("length" in given or not is_cut)
    is_bos_unknown = is_cut and tokenizer is None and settings.bos is None
    name = Setting(NAME).read("domain", source.domain if domain is None else domain)
    return Measurement(settings, engine_options, name, windows, origin, None if is_chosen else cut, is_bos_unknown)


def _source_named(path: Any, *, is_task: bool) -> DataSource:
    if not isinstance(path, str | os.PathLike) or "\n" in os.fspath(path) or len(os.fspath(path)) > 1000:
        raise BbpError(
            "text= or task= names a file or folder. For text in memory, tokenize it and pass the ids as tokens."
        )
    return named_source(*split_argument(os.fspath(path)), is_task=is_task)


@naming_arguments()
def fitted(measurement: Measurement, model: Any) -> Measurement:
    """Settle the windows' length. A default one is shortened to the model's context, where the model states that."""
    if not isinstance(model, torch.nn.Module):
        raise BbpError(f"The model must be a torch module, not {type(model).__name__}. For saved ones, use bbp eval.")
    if measurement.is_bos_unknown and (known := transformers_model(model)) is not None:
        require_no_bos(possible_bos(known), "these tokens")
    if measurement.cut_again and (context := context_of(model)) and measurement.windows.batch().longest > context:
        settings = measurement.settings
        if measurement.windows.kind == "text":
            settings = replace(settings, length=context - len(measurement.windows.opening))
            log.warning(
                f"bbp shortens its windows to {settings.length} tokens to fit the model. To choose, pass length=."
            )
        windows, origin = measurement.cut_again(context, settings)
        measurement = replace(measurement, settings=settings, windows=windows, origin=origin)
    return replace(measurement, cut_again=None)


def _windows_of_tokens(ids: Any, tokenizer: Any, _context: int | None, settings: Evaluation) -> Cut:
    opening = settings.opening(() if tokenizer is None else Tokenizer.in_memory(tokenizer).opening)
    if settings.answers_only:
        raise BbpError("answers_only needs a file of records as text=. Save input_ids and labels as JSONL.")
    if ids.ndim == 1:
        windows = place_windows(ids, settings, opening, "The sequence of tokens")
    elif tokenizer is not None or settings.explicit & {"windows_per_seed", "length", "text_seeds"}:
        raise BbpError(
            "These tokens are already cut, and are used as they are. Leave out windows_per_seed=, length=, text_seeds="
            " and tokenizer=. To put a BOS token before each window, pass bos=."
        )
    elif len(ids) > MOST_WINDOWS or not 2 <= ids.shape[1] - 1 <= LONGEST_WINDOW or ids[:, 1:].size > MOST_POSITIONS:
        raise BbpError(
            f"These tokens are {len(ids):,} windows of {ids.shape[1] - 1:,} predictions. bbp takes up to"
            f" {MOST_WINDOWS:,} windows of at least 2 and up to {LONGEST_WINDOW:,}, and {MOST_POSITIONS:,} predictions"
            " in all. Cut them otherwise, or pass a slice of them."
        )
    else:
        windows = Windows((0,), _starts(ids), ids.astype(np.int64), opening)
    if not 0 <= windows.tokens.min() <= windows.tokens.max() < 2**31:
        raise BbpError("Token ids must be from 0 to 2^31 - 1. Pass input ids, not labels that mark padding with -100.")
    require_no_padding(windows, "these tokens", tokenizer, are_ids=True)
    return windows, Origin("token ids given in Python", windows.sha256, ids.size, "", "")


def _starts(ids: Any) -> tuple[int, ...]:
    """Lay windows [window, token] end to end, but overlapping where each goes on from within the one before."""
    starts = [0]
    width = ids.shape[1]
    for earlier, later in pairwise(ids):
        shifts = np.flatnonzero(earlier[: max(0, width - LEAST_OVERLAP)] == later[0]).tolist()
        shift = next((x for x in shifts if np.array_equal(earlier[x:], later[: width - x])), width)
        starts.append(starts[-1] + shift)
    return tuple(starts)


def _on_host(values: Any) -> Any:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def as_array(tokens: Any) -> Any:
    if isinstance(tokens, Mapping) and "input_ids" in tokens:  # a tokenizer's output
        if "attention_mask" in tokens and not all(np.ravel(_on_host(tokens["attention_mask"]))):
            raise BbpError("These tokens are padded, and bbp scores every position. Give windows without padding.")
        tokens = tokens["input_ids"]
    try:
        ids = _on_host(tokens)
    except (ValueError, TypeError, RuntimeError):
        raise BbpError(f"{_TOKENS}. These windows differ in length, or are not numbers.") from None
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise BbpError(f"{_TOKENS}, not {ids.dtype.name} of shape {list(ids.shape)}. A file goes after text=.")
    return ids


@naming_arguments()
def measure_model(model: Any, measurement: Measurement, findings: Findings) -> Outcome:
    """Measure a model that stays the caller's, and raise if a check fails."""
    return with_autocast_if_needed(model, findings, partial(_measure, model, measurement))


def with_autocast_if_needed(model: Any, findings: Findings, work: Callable[[Findings], T]) -> T:
    """Do the work in the precision of the weights if that runs, and else under autocast, which `findings` remembers."""
    try:
        return work(findings)
    except ForwardError:
        if findings.autocast:
            raise
        trial = replace(findings, autocast=_autocast_dtype(model), takes_batches=True)
        with suppress(ForwardError):
            outcome = work(trial)
            vars(findings).update(vars(trial))
            dtype = str(findings.autocast).removeprefix("torch.")
            findings.warn(f"This model fails without autocast, so bbp measures it under autocast to {dtype}.")
            return outcome
        raise


def half_precision(device_type: str) -> torch.autocast:
    """Give the autocast of a run that trains in float16."""
    return torch.autocast(device_type, torch.float16)


def _autocast_dtype(model: torch.nn.Module) -> torch.dtype:
    """Choose the dtype of the caller's own autocast, or else the half precision that suits the weights."""
    for kind in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
        return torch.get_autocast_dtype(kind)
    return torch.float16 if any(x.dtype == torch.float16 for x in model.parameters()) else torch.bfloat16


def _measure(model: Any, measurement: Measurement, findings: Findings) -> Outcome:
    start = time.perf_counter()
    windows = measurement.windows
    interventions = measurement.settings.chosen_interventions()
    with profiling(model, findings=findings, **measurement.options) as profiler:
        count = len(profiler.model.blocks)
        measured = profiler.measure(windows.batch(), conditions_of(interventions, count))
        dtype = str(profiler.model.dtype).removeprefix("torch.")
        device = device_name(profiler.model.device)
        about = measured.values, measured.checks, count, dtype, device, profiler.environment()
        try:
            require_passed(measured.checks, dtype, is_saved=False)  # in here, so that other ranks learn of it
        except CheckpointError as error:
            raise ChecksFailed(Outcome(Profile.failed(str(error)), *about)) from None
    if profiler.why_hooks:
        log.info(f"Using one forward pass for each block, which is slower, because {profiler.why_hooks}.")
    first = next(iter(measured.values.values()))
    means = {
        intervention: WindowMeans(
            list(intervention.blocks(count)),
            {
                name: np.array(
                    [
                        [y.mean(dtype=np.float64) for y in measured.values[x][name]]
                        for x in intervention.conditions(count)
                    ]
                )
                for name in filter(first.__contains__, ("disagreement", *ALL_MEANS))
            },
        )
        for intervention in interventions
    }
    sizes = np.array(list(map(len, first["kl"])), np.float64)
    seconds = time.perf_counter() - start
    profile = Profile(means, measurement.domain, sizes, windows, profiler.method, seconds)
    return Outcome(profile, *about)
