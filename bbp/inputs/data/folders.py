"""Which files a source consists of, and which of them hold token ids."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.sources import DataSource
from bbp.inputs.data import corpora, token_files
from bbp.inputs.text_files import STANDARD_INPUT, head_of

# What tools write beside their data.
_BESIDE_TABLES = ("readme*", "license*", "dataset_info*.json", "state.json", "_*")
_BESIDE_TOKENS = ("readme*", "license*", "*.idx", "*.pkl", "*.json", "*.csv.gz", "*.py")
_TEXTS = ("*.txt", "*.md", "*.py", "*json*", "*.csv", "*.tsv", "*.gz", "*.zst*", "*.parquet", "*.arrow")


def files_at(source: DataSource) -> list[Path]:
    if source.form == "corpus":
        return [corpora.fetch(source.address)]
    return [STANDARD_INPUT] if source.address == "-" else _files_of(Path(source.address))


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if isinstance(splits := _entry(path / "dataset_dict.json", "splits"), list) and splits:
        if len(splits) > 1:
            raise BbpError(
                f"{path} holds the splits {', '.join(map(str, splits))}."
                f" Name one, as in --text {path / str(splits[-1])}."
            )
        return _files_of(path / str(splits[0]))
    # The folder of a saved data set may also hold the cache files of its map() calls.
    if isinstance(shards := _entry(path / "state.json", "_data_files"), list):
        files = [path / str(shard.get("filename")) for shard in shards if isinstance(shard, dict)]
        if absent := [file for file in files if not file.is_file()]:
            raise BbpError(f"{absent[0]} is missing from its data set. Copy the whole folder, or save it again.")
        return files
    visible = (x for x in path.rglob("*") if not any(part.startswith(".") for part in x.relative_to(path).parts))
    files = sorted(x for x in visible if x.is_file())
    tables = {x for x in files if x.suffix.lower() in (".parquet", ".arrow")}
    return [x for x in files if x in tables or not (tables and _is_named(x, _BESIDE_TABLES))]


def token_files_among(files: list[Path], dtype: str | None, source: str) -> list[Path]:
    """Pick the files of token ids, unless they are only a small part of a folder of text, such as a test's data."""
    if len(files) == 1 and dtype == "uint8" and not _is_named(files[0], _TEXTS):
        return files
    tokens = {x: x.stat().st_size for x in files if token_files.is_token_file(x, head_of(x), dtype)}
    others = [x for x in files if x not in tokens and not _is_named(x, _BESIDE_TOKENS)]
    texts = {*others, *(x for x in files if x.suffix == ".py")}
    is_small = 4 * sum(tokens.values()) < sum(x.stat().st_size for x in texts)
    if is_small or all(x.parent.name == "__pycache__" for x in tokens):
        return []
    if others:
        raise BbpError(
            f"{source} mixes token ids, as in {min(tokens).name}, with other files, such as {others[0].name}."
            " Name one file, or a folder that holds only one kind."
        )
    return list(tokens)


def _is_named(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _entry(path: Path, key: str) -> object:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, LookupError, TypeError):
        return None
