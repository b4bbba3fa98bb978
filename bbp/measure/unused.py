"""Options that the user has given, and that nothing in a run makes use of. bbp refuses them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.measure.planning import Plan
from bbp.measure.texts import Usage
from bbp.measure.windows import WindowCutter

Unused = dict[str, str]  # by the option as it is typed, why it has no effect

# The kinds of domain that each setting bears on, and those in words.
_KINDS = {
    "items": ({"task", "answers"}, "a task, or a text with --answers-only"),
    "length": ({"text", "answers"}, "a text"),
    "windows_per_seed": ({"text"}, "a text that is scored whole"),
    "bos": ({"text"}, "a text that is scored whole"),
    "answers_only": ({"answers"}, "a text"),
}


def unused_options(plan: Plan, cutter: WindowCutter | None) -> Unused:
    """Find the options that bear on none of a run's checkpoints, or on none of the domains that were cut."""
    evaluation = plan.evaluation
    unused = unused_by_domains(evaluation, cutter.usage()) if cutter else {}
    for pattern in evaluation.exclude:
        if not any(fnmatchcase(name, pattern) for name in (*plan.found, *plan.stored.checkpoints)):
            unused[f"--exclude {pattern!r}"] = f"it fits no checkpoint, whose names are like {plan.found[-1]}"
    errors: list[CheckpointError] = []  # a broken checkpoint might have used the option
    if evaluation.base and not any(x.base for x in plan.snapshots(errors)):
        unused["--base"] = "no source is an adapter"
    if evaluation.beside_adapter and not any(x.companions.found_beside for x in plan.snapshots(errors)):
        unused["--beside-adapter"] = "no source holds both an adapter and whole weights"
    if evaluation.config and not any(x.companions.config for x in plan.snapshots(errors)):
        unused["--config"] = "every source was saved with a config.json of its own"
    return {} if errors else unused


def unused_by_domains(evaluation: Evaluation, domains: Iterable[Usage]) -> Unused:
    """Find the settings that none of these texts and tasks is read or cut with."""
    domains, given = list(domains), {x for x in evaluation.explicit if getattr(evaluation, x, None)}
    kinds = {domain.kind for domain in domains}
    unused = {name: f"it is for {words}" for name, (users, words) in _KINDS.items() if not kinds & users}
    if "text" not in kinds and len(evaluation.text_seeds) > 1:
        unused["text_seeds"] = "items are drawn with one seed, and the others would be dropped"
    if not any(domain.may_have_fields for domain in domains):
        unused["text_field"] = "no text or task is read from records with fields"
    if not any(domain.may_be_bare_ids for domain in domains):
        unused["token_dtype"] = "no text is a file of token ids"
    return {f"--{name.replace('_', '-')}": why for name, why in unused.items() if name in given}


def refuse_unused(unused: Mapping[str, str]) -> None:
    for option, why in unused.items():
        raise BbpError(f"The option {option} has no effect, because {why}. Correct it, or leave it out.")
