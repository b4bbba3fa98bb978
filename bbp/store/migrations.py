"""Creating a database, and bringing one of an earlier format up to date.

A migration changes tables, indexes and triggers. Views hold no data, so they are simply made again from schema.sql.
"""

import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from importlib import resources

from sqlite_utils import Database

from bbp.store.connection import transaction

APPLICATION_ID = int.from_bytes(b"bbp1")


def schema_statements() -> Iterator[str]:
    """Yield the statements of schema.sql one by one, because `executescript` would commit an open transaction."""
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
        if match := re.match(r"95% interval, ([0-9]+) (runs|windows) resampled", method):
            units[method] = (match[2], int(match[1]))
    connection.create_function("unit_of", 2, lambda method, index: units[method][index])
    connection.execute(
        """UPDATE estimates SET resampled = unit_of(method, 0), resampled_count = unit_of(method, 1)
        WHERE method IN (SELECT value FROM json_each(?))""",
        [json.dumps(list(units))],
    )


def _to_format_3(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE contexts ADD COLUMN kind TEXT NOT NULL DEFAULT 'text'")
    connection.execute("ALTER TABLE windows ADD COLUMN layout TEXT")
    accuracies = ("accuracy", "intact_accuracy", "accuracy_norm", "intact_accuracy_norm")
    for column in (*accuracies, "residual_rms", "top_token_share"):
        connection.execute(f"ALTER TABLE measurements ADD COLUMN {column} REAL")


def _to_format_4(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE trajectories ADD COLUMN image_blocks TEXT NOT NULL DEFAULT '[]'")
    connection.execute("ALTER TABLE checkpoints ADD COLUMN weight_sample BLOB")
    # Earlier formats kept a pruning's roles in the endings of its domains' names.
    of_prunings = {
        "contexts": "trajectory_id IN (SELECT trajectory_id FROM contexts WHERE domain GLOB '*-selection')",
        "estimates": "analysis_id IN (SELECT id FROM analyses WHERE name = 'prune')",
    }
    ending = re.compile(r"(.+)(?:-(selection|report)|-long-[0-9]+| at positions [0-9,]+ to [0-9,]+)")
    for table, where in of_prunings.items():
        connection.execute(f"ALTER TABLE {table} ADD COLUMN role TEXT")
        connection.execute(f"ALTER TABLE {table} ADD COLUMN given_name TEXT")
        for row, domain in connection.execute(f"SELECT id, domain FROM {table} WHERE {where}").fetchall():
            if match := ending.fullmatch(domain or ""):
                values = [match[1], match[2] or "long", row]
                connection.execute(f"UPDATE {table} SET given_name = ?, role = ? WHERE id = ?", values)
    of_ends = ("first_block_r_nat", "last_block_r_nat", "first_block_residual_rms", "last_block_residual_rms")
    for column in ("first_kl", "last_kl", *of_ends):
        connection.execute(f"ALTER TABLE measurements ADD COLUMN {column} REAL")
    connection.execute("ALTER TABLE contexts ADD COLUMN opening TEXT NOT NULL DEFAULT '[]'")
    connection.execute("UPDATE contexts SET opening = json_array(bos) WHERE bos NOT NULL")


# The entry at index i leads from format i + 1 to the next. A released one never changes.
MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_to_format_2, _to_format_3, _to_format_4]
FORMAT_VERSION = len(MIGRATIONS) + 1


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Apply the pending migrations. Call this in one transaction, so that a kill leaves the earlier format whole."""
    pending = MIGRATIONS[format_of(connection) - 1 :]
    if not pending:  # another process was quicker
        return
    views = {match[1]: x for x in schema_statements() if (match := re.match(r"CREATE VIEW (\w+)", x))}
    for migration in pending:
        migration(connection)
    for name, statement in views.items():
        connection.execute(f"DROP VIEW IF EXISTS {name}")
        connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def create_schema(db: Database) -> None:
    with transaction(db):
        if not db.table_names():  # else another process was quicker
            for statement in schema_statements():
                db.conn.execute(statement)
            db.conn.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.conn.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
