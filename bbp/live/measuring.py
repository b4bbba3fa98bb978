"""Measuring a model that the caller holds in memory: the work behind `bbp.profile`."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbp.core.checks import Check, require_passed
from bbp.core.errors import BbpError
from bbp.core.interventions import Condition, conditions_of
from bbp.core.metrics import MEAN_COLUMNS
from bbp.core.settings import Evaluation, Resources, SettingError
from bbp.core.windows import Windows, cut_windows, padding_warning
from bbp.engine.devices import device_name
from bbp.engine.profiler import profiling
from bbp.inputs.text.reading import name_texts
from bbp.live.profile import Profile, WindowMeans
from bbp.measure.windows import windows_of_text
from bbp.store.catalog import Origin

log = logging.getLogger(__name__)

_TOKENS = "tokens must be integers of shape [window, length + 1], or one long sequence of them"


@dataclass(frozen=True)
class Measurement:
    """What to measure, on any model."""

    settings: Evaluation
    batch_size: int | None
    domain: str
    windows: Windows
    origin: Origin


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


def plan_measurement(
    tokens: Any,
    text: str | os.PathLike[str] | None,
    tokenizer: Any,
    model: Any,
    placing: Mapping[str, Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    domain: str | None = None,
    batch_size: int | None,
    **options: Any,
) -> Measurement:
    """Check the caller's settings and cut the windows. `placing` has None for a setting that was not given."""
    if (tokens is None) == (text is None):
        raise BbpError("Give either tokens, or text= with its tokenizer=.")
    placing = {name: value for name, value in placing.items() if value is not None}
    options = {**(defaults or {}), **placing, **options}
    for name in options.keys() & {"interventions", "text_field", "text_seeds"}:
        options[name] = (options[name],) if isinstance(options[name], str | int) else tuple(options[name])
    try:
        settings, resources = Evaluation(("a model in memory",), **options), Resources(batch_size=batch_size)
    except SettingError as error:
        raise BbpError(f"{error.key} {error.problem}.") from None
    if text is None:
        name, (windows, origin) = "tokens", _windows_of_tokens(tokens, settings, placing)
    else:
        if not isinstance(text, str | os.PathLike) or "\n" in os.fspath(text) or len(os.fspath(text)) > 1000:
            raise BbpError("text names a file or folder. For text in memory, tokenize it and pass the ids as tokens.")
        if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise BbpError("tokenizer must be a loaded transformers tokenizer. With any other, pass its ids as tokens.")
        [(name, source)] = name_texts([os.fspath(text)]).items()
        vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
        windows, origin = windows_of_text(source, tokenizer, vocabulary, settings)
    return Measurement(settings, resources.batch_size, domain or name, windows, origin)


def _windows_of_tokens(tokens: Any, settings: Evaluation, placing: Mapping[str, Any]) -> tuple[Windows, Origin]:
    ids = _as_array(tokens)
    if ids.ndim == 1:
        windows = cut_windows(
            ids,
            seeds=settings.text_seeds,
            per_seed=settings.windows_per_seed,
            length=settings.length,
            bos=None,
            name="The sequence of tokens",
        )
    elif placing:
        raise BbpError(f"{min(placing)} says how to cut windows, and these tokens are already cut. Leave it out.")
    elif ids.shape[1] < 3:
        raise BbpError(f"A window needs at least three tokens, and these have {ids.shape[1]}.")
    else:
        windows = Windows((0,), tuple(range(0, ids.size, ids.shape[1])), ids.astype(np.int64), None)
    if not 0 <= windows.tokens.min() <= windows.tokens.max() < 2**31:
        raise BbpError("Token ids must be from 0 to 2^31 - 1. Pass input ids, not labels that mark padding with -100.")
    if warning := padding_warning(windows, "the tokens"):
        log.warning(warning)
    return windows, Origin("token ids given in Python", windows.sha256, ids.size, "", "")


def _on_host(values: Any) -> Any:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _as_array(tokens: Any) -> Any:
    if isinstance(tokens, Mapping) and "input_ids" in tokens:  # a tokenizer's output
        if "attention_mask" in tokens and not all(np.ravel(_on_host(tokens["attention_mask"]))):
            raise BbpError("These tokens are padded, and bbp scores every position. Give windows without padding.")
        tokens = tokens["input_ids"]
    try:
        ids = _on_host(tokens)
    except (ValueError, TypeError):
        raise BbpError(f"{_TOKENS}. These windows differ in length, or are not numbers.") from None
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        cure = " A file goes after text=." if isinstance(tokens, str | os.PathLike) else ""
        raise BbpError(f"{_TOKENS}, not {ids.dtype.name} of shape {list(ids.shape)}.{cure}")
    return ids


def measure_model(model: Any, measurement: Measurement, blocks: Any, forward: Any) -> Outcome:
    """Measure a model that stays the caller's, and raise if a check fails."""
    if not hasattr(model, "named_modules"):
        raise BbpError(f"The model must be a torch module, not {type(model).__name__}. For saved ones, use bbp eval.")
    start, windows = time.perf_counter(), measurement.windows
    options = {"blocks": blocks, "forward": forward, "batch_size": measurement.batch_size}
    with profiling(model, is_borrowed=True, **options) as profiler:
        count, interventions = len(profiler.model.blocks), measurement.settings.chosen_interventions()
        measured = profiler.measure(windows.batch(), conditions_of(interventions, count))
        dtype = str(profiler.model.dtype).removeprefix("torch.")
        require_passed(measured.checks, dtype, is_saved=False)  # in here, so that other ranks learn of it
        environment, device = profiler.environment(), device_name(profiler.model.device)
    if profiler.why_hooks:
        log.info(f"Using one forward pass for each block, which is slower, because {profiler.why_hooks}.")
    means = {
        intervention: WindowMeans(
            list(intervention.blocks(count)),
            {
                name: np.array([measured.values[x][name].mean(1, np.float64) for x in intervention.conditions(count)])
                for name in ("disagreement", *MEAN_COLUMNS)
            },
        )
        for intervention in interventions
    }
    profile = Profile(means, measurement.domain, windows.length, profiler.method, time.perf_counter() - start)
    return Outcome(profile, measured.values, measured.checks, count, dtype, device, environment)
