"""Options that the user has given, and that nothing in a run makes use of. bbp refuses them."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from bbp.core.declaring import declared, option
from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.core.sources import DataSource
from bbp.inputs.data.reading import LoadedText
from bbp.inputs.data.token_files import TokenFiles
from bbp.measure.planning import Plan

Unused = dict[str, str]  # by the option as it is typed, why it has no effect

_KINDS = {
    "text": "a text that is scored whole",
    "task": "a task",
    "answers": "a text whose answers are scored",
    "replies": "generated replies",
}
_REASONS = {
    "text_seeds": "items are drawn with one seed, and the others would be dropped",
    "text_field": "no text or task is read from records with fields",
    "num_fewshot": "only the tasks of lm-evaluation-harness have examples to draw from",
    "token_dtype": "no text is a file of token ids",
}


def settings_in_use(source: DataSource, kind: str, settings: Evaluation, reading: LoadedText | None) -> set[str]:
    """Name the settings that bear on a domain with this kind of windows. `reading` is None if it was not read."""
    used = set(settings.shaping(kind))
    if kind != "text" and len(settings.text_seeds) > 1:
        used.remove("text_seeds")
    if source.form in ("corpus", "harness", "self") or (reading and kind == "text" and not reading.fields):
        used.remove("text_field")
    if source.form != "harness":
        used.discard("num_fewshot")
    if reading and not isinstance(reading.content, TokenFiles):
        used.discard("token_dtype")
    return used


def unused_by_domains(evaluation: Evaluation, used: Collection[str]) -> Unused:
    """Find the settings that were given for texts and tasks, and are not among those `used` by any."""
    unused = {}
    for name, setting in declared(Evaluation).items():
        if setting.shapes and name in evaluation.explicit and getattr(evaluation, name) and name not in used:
            unused[option(name)] = _REASONS.get(name) or f"it is for {' or '.join(_KINDS[x] for x in setting.shapes)}"
    return unused


def unused_options(plan: Plan, used: Collection[str]) -> Unused:
    """Find the options that bear on none of a run's checkpoints or domains. Those have `used` these settings."""
    evaluation = plan.evaluation
    unused = unused_by_domains(evaluation, used)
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


def refuse_unused(unused: Mapping[str, str]) -> None:
    for typed, why in unused.items():
        raise BbpError(f"The option {typed} has no effect, because {why}. Correct it, or leave it out.")
