"""A run's texts and tasks, each with its own settings. What the user did not name is as it was stored."""

import json
from dataclasses import dataclass, replace
from typing import Any

from bbp.core.declaring import declared
from bbp.core.settings import USUAL_PROMPTS, Evaluation
from bbp.core.sources import DataSource
from bbp.core.windows import Windows
from bbp.inputs.data.sources import DEFAULT_TEXT, OWN_PROMPTS, source_at
from bbp.measure.stored import RunInDatabase
from bbp.store.catalog import Context


@dataclass(frozen=True)
class Domain:
    """One text or task of a run, with the settings that it is to be cut with and whatever is stored of it."""

    source: DataSource
    settings: Evaluation
    is_named: bool  # else the user named no text, so that the stored windows go on
    stored: Context | None
    is_measured: bool
    taken: dict[str, Any]  # the settings that came from the database

    @property
    def name(self) -> str:
        return self.source.domain

    def kind_of(self, windows: Windows) -> str:
        """Name the kind of its windows, as the settings' declarations do."""
        return "replies" if self.source.is_prompts else windows.kind

    @property
    def changed(self) -> dict[str, Any]:
        """The stored value of each setting that differs now. The tokenizer is compared by its files instead."""
        stored = _stored_settings(self.stored) if self.stored else {}
        stored.pop("tokenizer", None)
        changed = {name: old for name, old in stored.items() if getattr(self.settings, name) not in (old, None)}
        if "text_seeds" in changed and "windows_per_seed" not in stored:  # items are drawn with the first seed alone
            changed["text_seeds"] = changed["text_seeds"][:1]
        return changed

    @property
    def kept(self) -> Context | None:
        """The stored context, if it is known to have been cut with these settings."""
        if not self.stored or self.changed:
            return None
        asked = self.settings.explicit.intersection(self.settings.shaping(self.kind_of(self.stored.windows)))
        return self.stored if asked <= _stored_settings(self.stored).keys() else None


def domains_of(evaluation: Evaluation, run: RunInDatabase) -> list[Domain]:
    """List the texts and tasks that were named, or else the stored ones, or else the default text."""
    if evaluation.data or not run.contexts:
        return [merge_domain(source, evaluation, run) for source in evaluation.data or [DEFAULT_TEXT]]
    return [merge_domain(_source_of(x), evaluation, run, is_named=False) for x in run.contexts.values()]


def _source_of(context: Context) -> DataSource:
    address = context.origin.text_source
    source = OWN_PROMPTS if address == "self" else source_at(address, is_task=context.windows.kind == "task")
    return replace(source, domain=context.domain, is_prompts="new_tokens" in _stored_settings(context))


def merge_domain(source: DataSource, evaluation: Evaluation, run: RunInDatabase, *, is_named: bool = True) -> Domain:
    """Fill in a domain's settings from the database.

    One without measurements starts afresh if its text is named, since its settings may be why it has none. But
    replies are written only once.
    """
    asked = evaluation.for_domain(is_task=source.is_task)
    if source.is_prompts:
        asked = replace(asked, items=asked.items or USUAL_PROMPTS)
    is_measured = source.domain in run.measured_domains
    context = run.contexts.get(source.domain) if is_measured or not is_named or source.is_prompts else None
    stored = _stored_settings(context) if context else {}
    taken = {name: old for name, old in stored.items() if name not in asked.explicit and old != getattr(asked, name)}
    return Domain(source, replace(asked, **taken), is_named, context, is_measured, taken)


def options_to_store(settings: Evaluation, kind: str, named_tokenizer: str | None, description: str) -> str:
    """Write the JSON that is stored with windows of this kind. `named_tokenizer` is where --tokenizer led."""
    return json.dumps({**settings.shaping(kind), "tokenizer": named_tokenizer, "read_as": description})


def _stored_settings(context: Context) -> dict[str, Any]:
    """Give the settings that the stored windows were cut with, as far as those are known."""
    windows = context.windows
    options = context.origin.options
    if windows.kind == "text":  # whose windows show where they lie
        options |= {"length": windows.length, "windows_per_seed": windows.per_seed, "text_seeds": windows.seeds}
        options |= {"answers_only": False, "bos": windows.bos}
    known = {name: options[name] for name in declared(Evaluation) if name in options}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}


def as_options(settings: dict[str, Any]) -> str:
    """Write settings as the user would give them."""
    return " ".join(declared(Evaluation)[name].as_typed(name, value) for name, value in settings.items())
