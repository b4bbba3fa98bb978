"""Bringing a database of an earlier format up to date, one format at a time.

A migration changes tables, indexes and triggers. Views hold no data, so they are simply made again from schema.sql.
"""

import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from importlib import resources


def schema_statements() -> Iterator[str]:
    """One by one, because `executescript` would commit the transaction around them."""
    statement = ""
    for line in resources.files("bbp").joinpath("schema.sql").read_text(encoding="utf-8").splitlines(keepends=True):
        if statement or line.startswith("CREATE"):
            statement += line
        if statement and sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _to_format_2(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE trajectories ADD COLUMN was_moved INTEGER NOT NULL DEFAULT 0")
    connection.execute("ALTER TABLE contexts ADD COLUMN text_options TEXT")
    connection.execute("ALTER TABLE checkpoints ADD COLUMN companions TEXT")
    connection.execute("ALTER TABLE checkpoints ADD COLUMN placement TEXT NOT NULL DEFAULT 'name'")
    connection.execute("ALTER TABLE analyses ADD COLUMN version INTEGER NOT NULL DEFAULT 1")
    connection.execute("ALTER TABLE estimates ADD COLUMN resampled TEXT")
    connection.execute("ALTER TABLE estimates ADD COLUMN resampled_count INTEGER")
    # Format 1 said these two only in the wording of `method`.
    units = {}
    for (method,) in connection.execute("SELECT DISTINCT method FROM estimates WHERE method IS NOT NULL").fetchall():
        if found := re.match(r"95% interval, ([0-9]+) (runs|windows) resampled", method):
            units[method] = (found[2], int(found[1]))
    connection.create_function("unit_of", 2, lambda method, index: units[method][index])
    connection.execute(
        """UPDATE estimates SET resampled = unit_of(method, 0), resampled_count = unit_of(method, 1)
        WHERE method IN (SELECT value FROM json_each(?))""",
        [json.dumps(list(units))],
    )


# The entry at index i leads from format i + 1 to the next. A released one never changes.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_to_format_2]
FORMAT_VERSION = len(MIGRATIONS) + 1


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Call this in one transaction, so that a kill leaves the earlier format whole."""
    pending = MIGRATIONS[format_of(connection) - 1 :]
    if not pending:  # another process was quicker
        return
    views = {found[1]: x for x in schema_statements() if (found := re.match(r"CREATE VIEW (\w+)", x))}
    for migration in pending:
        migration(connection)
    for name, statement in views.items():
        connection.execute(f"DROP VIEW IF EXISTS {name}")
        connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
