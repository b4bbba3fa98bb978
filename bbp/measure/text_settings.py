"""Which texts a run is measured on, and with which settings. What the user did not name is as it was stored."""

import json
import shlex
from dataclasses import dataclass, replace
from typing import Any

from bbp.core.settings import Evaluation
from bbp.inputs.text.reading import name_texts
from bbp.measure.planning import Plan
from bbp.store import catalog

PLACING = ("length", "windows_per_seed", "text_seeds")
READING = ("text_field", "max_text", "token_dtype")


@dataclass(frozen=True)
class Domain:
    name: str
    source: str | None  # None if the user named no text, so that the stored windows go on
    settings: Evaluation
    stored: catalog.Context | None
    taken: tuple[str, ...]  # the settings that came from the database

    @property
    def placed_alike(self) -> catalog.Context | None:
        """The stored context, if its windows were placed as the settings ask."""
        return None if set(self.changed) & set(PLACING) else self.stored

    @property
    def changed(self) -> dict[str, Any]:
        """The stored value of each setting that differs now. The tokenizer is compared by its files instead."""
        stored = stored_settings(self.stored) if self.stored else {}
        return {key: old for key, old in stored.items() if key != "tokenizer" and old != getattr(self.settings, key)}


def stored_settings(context: catalog.Context) -> dict[str, Any]:
    """Format 1 of the database kept only those that place the windows."""
    windows, options = context.windows, json.loads(context.origin.text_options or "{}")
    settings = {"length": windows.length, "windows_per_seed": windows.per_seed, "text_seeds": windows.seeds}
    for key in (*READING, "tokenizer"):
        if key in options:
            settings[key] = tuple(options[key]) if key == "text_field" else options[key]
    return settings


def text_options(settings: Evaluation, named_tokenizer: str | None) -> str:
    """What `stored_settings` will need. `named_tokenizer` is where --tokenizer led, whatever the working folder."""
    return json.dumps({**{key: getattr(settings, key) for key in READING}, "tokenizer": named_tokenizer})


def names_no_text(evaluation: Evaluation) -> bool:
    return not evaluation.texts and "texts" not in evaluation.explicit


def domain_of(plan: Plan, name: str, source: str | None) -> Domain:
    """A domain without measurements starts afresh if its text is named: its settings may be why it has none."""
    asked, context = plan.evaluation, plan.stored.contexts.get(name)
    stored = stored_settings(context) if context and (name in plan.stored.measured_domains or source is None) else {}
    taken = {key: old for key, old in stored.items() if key not in asked.explicit and old != getattr(asked, key)}
    if asked.tokenizer:
        taken.pop("tokenizer", None)
    return Domain(name, source, replace(asked, **taken), context, tuple(taken))


def domains(plan: Plan) -> list[Domain]:
    if names_no_text(plan.evaluation) and plan.stored.contexts:
        return [domain_of(plan, name, None) for name in plan.stored.contexts]
    return [domain_of(plan, name, source) for name, source in name_texts(plan.evaluation.texts).items()]


def as_options(settings: dict[str, Any]) -> str:
    """As they would be typed."""
    words = []
    for key, value in settings.items():
        flag = f"--{key.replace('_', '-')}"
        if not value:
            words.append(f"no {flag}")
        elif key == "text_field":
            words += [f"{flag} {shlex.quote(field)}" for field in value]
        elif key == "text_seeds":
            words.append(f"{flag} {','.join(map(str, value))}")
        elif key == "max_text":
            words.append(f"{flag} {value / 1e6:.10g}MB" if value >= 1e6 else f"{flag} {value / 1e3:.10g}kB")
        else:
            words.append(f"{flag} {shlex.quote(str(value))}")
    return " ".join(words)
