"""Changing a database from outside, as a user's sqlite3 shell would."""

import sqlite3
from contextlib import closing
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"


def execute(script, db="bbp.db"):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(script)


def restore(version, db="bbp.db"):
    """A database as the release with that format wrote it."""
    execute((FORMATS / f"{version}.sql").read_text(), db)
    return Path(db)


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
