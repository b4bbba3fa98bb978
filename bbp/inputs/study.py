"""Study files: several evaluations in one TOML file. Their keys are the settings of `Evaluation`, and a few more."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bbp.core.declaring import NAME, STRING, Setting, SettingError, ValueType, declared
from bbp.core.errors import BbpError
from bbp.core.files import expanded
from bbp.core.settings import Evaluation
from bbp.core.sources import DataSource
from bbp.inputs.data.sources import DEFAULT_TEXT, with_sources
from bbp.inputs.text_files import read_small_text

SHIPPED = Path(__file__).parents[1] / "studies"

_TABLE = ValueType("a table", dict, dict)
_STRINGS = Setting(STRING, several="repeated")
SHARED_KEYS = {name: x for name, x in declared(Evaluation).items() if name not in ("sources", "trajectory", "run")}
SHARED_KEYS |= dict.fromkeys(("texts", "tasks", "generate"), Setting(_TABLE)) | {"revisions": _STRINGS}
TOP_KEYS = SHARED_KEYS | {
    "description": Setting(STRING),
    "include": _STRINGS,
    "trajectory": Setting(_TABLE, several="repeated"),
}
TRAJECTORY_KEYS = SHARED_KEYS | {"name": Setting(NAME), "sources": _STRINGS, "runs": Setting(_TABLE)}


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def read_study(name: str, **changes: Any) -> list[Evaluation]:
    """Read a study, and apply the command line's settings. Its `texts` replace those of the domains that they name."""
    texts = {source.domain: source for source in changes.pop("texts", ())}
    evaluations = _read_study(name, texts, ())
    domains = {source.domain for evaluation in evaluations for source in evaluation.texts}
    if unknown := texts.keys() - domains:
        raise BbpError(
            f"With --study, --text must be DOMAIN=TEXT for one of its domains ({', '.join(sorted(domains))}),"
            f" not {min(unknown)}."
        )
    return [evaluation.changing(changes) for evaluation in evaluations]


def _read_study(name: str, texts: Mapping[str, DataSource], within: tuple[Path, ...]) -> list[Evaluation]:
    """Read the evaluations of a shipped study or a TOML file. `within` holds the files that include it."""
    if name in shipped_studies() and (own := (within[-1].parent if within else Path()) / name).is_file():
        raise BbpError(f"{name} could be bbp's study of that name, or your file. Write ./{name}, or rename {own}.")
    path = SHIPPED / f"{name}.toml" if name in shipped_studies() else expanded(name)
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
    with _located(str(path)):
        study = _checked(study, TOP_KEYS)
    evaluations = [
        x for other in study.get("include", ()) for x in _read_study(other, texts, (*within, path.resolve()))
    ]
    defaults = {key: value for key, value in study.items() if key in SHARED_KEYS}
    if defaults and evaluations and "trajectory" not in study:
        raise BbpError(f"{path}: `{min(defaults)}` does not reach included studies. Set it on the command line.")
    for number, table in enumerate(study.get("trajectory", ()), 1):
        with _located(f"{path}, [[trajectory]] {number}"):
            evaluations += _runs(defaults | _checked(table, TRAJECTORY_KEYS), texts, path.absolute().parent)
    if not evaluations:
        raise BbpError(f"{path} has no [[trajectory]] table and no `include`, so there is nothing to do.")
    return evaluations


@contextmanager
def _located(where: str) -> Iterator[None]:
    """Say in the body's errors where in the file the fault lies, and name a setting by its key."""
    try:
        yield
    except SettingError as error:
        raise BbpError(f"{where}: `{'runs' if error.name == 'run' else error.name}` {error.problem}.") from None
    except BbpError as error:
        raise BbpError(f"{where}: {error}") from None


def _checked(table: Mapping[str, Any], keys: Mapping[str, Setting]) -> dict[str, Any]:
    for key in table.keys() - keys.keys():
        close = get_close_matches(key, keys, n=1)
        cure = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(keys)}."
        raise BbpError(f"unknown key `{key}`. {cure}")
    for key in ("revisions", "texts", "tasks", "generate", "runs"):
        if key in table and not table[key]:
            raise SettingError(key, "must not be empty")
    return {key: keys[key].read(key, value) for key, value in table.items()}


def _runs(table: dict[str, Any], texts: Mapping[str, DataSource], folder: Path) -> Iterator[Evaluation]:
    def near(source: str) -> str:
        """Resolve a path from the study file's folder. Anything else is a hub id, and stays as it is."""
        is_path = (folder / source.split("/")[0]).exists() and not source.startswith(("/", "~"))
        return os.path.normpath(folder / source) if is_path else source

    if "name" not in table:
        raise SettingError("name", "is missing")
    if ("sources" in table) == ("runs" in table):
        raise SettingError("sources", "or `runs` must be given, and not both")
    own_texts = table.get("texts", {} if table.keys() & {"tasks", "generate"} else {DEFAULT_TEXT.domain: DEFAULT_TEXT})
    table["texts"] = {domain: texts.get(domain, text) for domain, text in own_texts.items()}
    given = with_sources(Evaluation, table, folder)
    for key in given.keys() & {"tokenizer", "base", "config"}:
        given[key] = near(given[key])
    for run, listed in (table.get("runs") or {"0": table["sources"]}).items():
        sources = _STRINGS.read("runs", listed)
        at_revisions = [f"{source}@{revision}" for source in sources for revision in table.get("revisions", ())]
        names = {"trajectory": table["name"], "run": run, "sources": at_revisions or list(map(near, sources))}
        yield Evaluation.of(given | names)
