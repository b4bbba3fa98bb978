"""Which files of a folder hold its text."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.inputs.text import token_files

# What tools write beside their data, by the data's suffix.
_BESIDE_TABLES = ("readme*", "license*", "dataset_info*.json", "state.json", "_*")
_BESIDE_TOKENS = ("readme*", "license*", "*.idx", "*.pkl", "*.json", "*.csv.gz", "*.py")
_COMPANIONS = {".parquet": _BESIDE_TABLES, ".arrow": _BESIDE_TABLES} | dict.fromkeys(
    token_files.SUFFIXES, _BESIDE_TOKENS
)


def head_of(path: Path) -> bytes:
    """Read a file's first bytes. A pipe gives none, since it can be read only once."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if isinstance(splits := _entry(path / "dataset_dict.json", "splits"), list) and splits:
        if len(splits) > 1:
            raise BbpError(
                f"{path} holds the splits {', '.join(map(str, splits))}."
                f" Name one, as in --text {path / str(splits[-1])}."
            )
        return files_of(path / str(splits[0]))
    # The folder of a saved data set may also hold the cache files of its map() calls.
    if isinstance(shards := _entry(path / "state.json", "_data_files"), list):
        files = [path / str(shard.get("filename")) for shard in shards if isinstance(shard, dict)]
        if absent := [file for file in files if not file.is_file()]:
            raise BbpError(f"{absent[0]} is missing from its data set. Copy the whole folder, or save it again.")
        return files
    visible = (x for x in path.rglob("*") if not any(part.startswith(".") for part in x.relative_to(path).parts))
    files = sorted(x for x in visible if x.is_file())
    data = {x for x in files if x.suffix.lower() in _COMPANIONS and _is_data(x)}
    patterns = {pattern for x in data for pattern in _COMPANIONS[x.suffix.lower()]}
    return [x for x in files if x in data or not any(fnmatchcase(x.name.lower(), pattern) for pattern in patterns)]


def _is_data(path: Path) -> bool:
    return path.suffix.lower() not in token_files.SUFFIXES or token_files.is_token_file(path, head_of(path))


def _entry(path: Path, key: str) -> object:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, LookupError, TypeError):
        return None
