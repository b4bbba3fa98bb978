"""Study files: several evaluations in one TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation, SettingError
from bbp.core.sizes import parse_size
from bbp.inputs.ambiguity import require_one_meaning
from bbp.inputs.data.corpora import is_corpus
from bbp.inputs.data.reading import DEFAULT_TEXT
from bbp.inputs.text_files import read_small_text

SHIPPED = Path(__file__).parents[1] / "studies"

# Each key's type; a list of one type stands for an array of it, and a dict for a table.
SETTINGS: dict[str, Any] = {
    "texts": {str: str},
    "tasks": {str: str},
    "items": int,
    "answers_only": bool,
    "revisions": [str],
    "match": str,
    "exclude": [str],
    "order": str,
    "count": int,
    "base": str,
    "config": str,
    "weights_key": str,
    "beside_adapter": str,
    "token_dtype": str,
    "tokenizer": str,
    "bos": str,
    "dtype": str,
    "windows_per_seed": int,
    "length": int,
    "text_seeds": [int],
    "text_field": [str],
    "max_text": str,
    "per_token": bool,
    "interventions": [str],
    "ends": bool,
    "perturbations": [str],
    "note": str,
    "blocks": int,
    "parameters": int,
}
TOP_KEYS = {**SETTINGS, "description": str, "include": [str], "trajectory": [dict]}
TRAJECTORY_KEYS = {**SETTINGS, "name": str, "sources": [str], "runs": {str: [str]}}


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def read_study(name: str, *, within: tuple[Path, ...] = ()) -> list[Evaluation]:
    """Read the evaluations of a shipped study or a TOML file. `within` holds the files that include it."""
    if name in shipped_studies() and (own := (within[-1].parent if within else Path()) / name).is_file():
        raise BbpError(f"{name} could be bbp's study of that name, or your file. Write ./{name}, or rename {own}.")
    path = SHIPPED / f"{name}.toml" if name in shipped_studies() else Path(name).expanduser()
    if within and not path.is_absolute():
        path = within[-1].parent / path
    if not path.is_file():
        raise BbpError(f"No study {name!r}. Give a TOML file, or one of {', '.join(shipped_studies())}.")
    if path.resolve() in within:
        raise BbpError(f"{path}: `include` goes round in a circle.")
    try:
        study = tomllib.loads(read_small_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BbpError(f"{path} is not valid TOML: {error}.") from None
    _check_keys(study, TOP_KEYS, str(path))
    evaluations = [x for other in study.get("include", []) for x in read_study(other, within=(*within, path.resolve()))]
    defaults = {key: value for key, value in study.items() if key in SETTINGS}
    if defaults and evaluations and "trajectory" not in study:
        raise BbpError(f"{path}: `{min(defaults)}` does not reach included studies. Set it on the command line.")
    for number, table in enumerate(study.get("trajectory", []), 1):
        where = f"{path}, [[trajectory]] {number}"
        _check_keys(table, TRAJECTORY_KEYS, where)
        try:
            evaluations += _runs({**defaults, **table}, path.absolute().parent)
        except SettingError as error:
            key = {"trajectory": "name", "run": "runs"}.get(error.key, error.key)
            raise BbpError(f"{where}: `{key}` {error.problem}.") from None
    if not evaluations:
        raise BbpError(f"{path} has no [[trajectory]] table and no `include`, so there is nothing to do.")
    return evaluations


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, Any], where: str) -> None:
    for key, value in table.items():
        if key not in kinds:
            close = get_close_matches(key, kinds, n=1)
            cure = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(kinds)}."
            raise BbpError(f"{where}: unknown key `{key}`. {cure}")
        if not _is_a(value, kinds[key]):
            raise BbpError(f"{where}: `{key}` must be {_describe(kinds[key])}.")


def _is_a(value: Any, kind: Any) -> bool:
    if isinstance(kind, list):
        return isinstance(value, list) and all(_is_a(item, kind[0]) for item in value)
    if isinstance(kind, dict):
        return isinstance(value, dict) and all(_is_a(item, kind[str]) for item in value.values())
    return type(value) is kind


def _describe(kind: Any) -> str:
    if isinstance(kind, list):
        return f"an array, each item {_describe(kind[0])}"
    if isinstance(kind, dict):
        return f"a table, each value {_describe(kind[str])}"
    return {str: "a string", int: "a whole number", bool: "true or false", dict: "a [[table]]"}[kind]


def _runs(table: dict[str, Any], folder: Path) -> list[Evaluation]:
    def near(source: str) -> str:
        """Resolve a path from the study file's folder. Anything else is a hub id, and stays as it is."""
        is_path = (folder / source.split("/")[0]).exists() and not source.startswith(("/", "~"))
        return os.path.normpath(folder / source) if is_path else source

    if "name" not in table:
        raise SettingError("name", "is missing")
    if ("sources" in table) == ("runs" in table):
        raise SettingError("sources", "or `runs` must be given, and not both")
    runs = table.pop("runs") if "runs" in table else {"0": table.pop("sources")}
    if not runs:
        raise SettingError("runs", "must name a run")
    for key in ("revisions", "texts", "tasks"):
        if key in table and not table[key]:
            raise SettingError(key, "must not be empty")
    texts, tasks = (
        [f"{number}={x}" for number, x in enumerate(table.get(key, {}).values()) if x] for key in ("texts", "tasks")
    )
    require_one_meaning(texts, tasks, folder)
    for key, is_name in (("texts", is_corpus), ("tasks", lambda task: not Path(task).suffix and near(task) == task)):
        named = table.pop(key, {})
        if any(not domain.strip() or not text or {"=", "/"} & set(domain) for domain, text in named.items()):
            raise SettingError(key, f"must give each domain a {key[:-1]}, and a name without = or /")
        table[key] = [f"{name}={x if is_name(x) else folder / Path(x).expanduser()}" for name, x in named.items()]
    revisions = table.pop("revisions", None)
    table["trajectory"] = table.pop("name")
    table["texts"] = table["texts"] or ([] if table["tasks"] else [DEFAULT_TEXT])
    for key in table.keys() & {"tokenizer", "base", "config"}:
        table[key] = near(table[key])
    for key, check in (("max_text", parse_size), ("interventions", _check_interventions)):
        if key in table:
            try:
                table[key] = check(table[key])
            except BbpError as error:
                raise SettingError(key, f"is wrong: {str(error).rstrip('.')}") from None
    settings: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in table.items()}
    return [
        Evaluation(
            tuple(f"{x}@{revision}" for x in sources for revision in revisions)
            if revisions
            else tuple(map(near, sources)),
            run=run,
            explicit=frozenset(settings),
            **settings,
        )
        for run, sources in runs.items()
    ]


def _check_interventions(names: list[str]) -> list[str]:
    Evaluation(("any",), interventions=tuple(names))
    return names


def with_changes(evaluations: list[Evaluation], changes: Mapping[str, Any]) -> list[Evaluation]:
    """Apply command-line settings to a study. `texts` replaces the domains that it names."""
    given = {text.partition("=")[0]: text for text in changes.get("texts", ())}
    domains = {text.partition("=")[0] for evaluation in evaluations for text in evaluation.texts}
    if unknown := given.keys() - domains:
        raise BbpError(
            f"With --study, --text must be DOMAIN=TEXT for one of its domains ({', '.join(sorted(domains))}),"
            f" not {min(unknown)}."
        )
    return [
        replace(
            x,
            explicit=x.explicit.union(changes),
            **{**changes, "texts": tuple(given.get(text.partition("=")[0], text) for text in x.texts)},
        )
        for x in evaluations
    ]
