"""Reading the documented views."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bbp.store.database import Database, open_database, snapshot
from bbp.store.failures import copying
from bbp.store.migrations import schema_statements

_PLACE = "trajectory, run, domain, stage, step"
_ORDERS = {
    "profiles": f"ORDER BY {_PLACE}, block",
    "window_counts": f"ORDER BY {_PLACE}, block, window",
    "responses": f"ORDER BY {_PLACE}, intervention, setting, partner, block, dropped",
    "results": "",
}


@contextmanager
def private_copy(path: Path, view: str) -> Iterator[Database]:
    """The database as it is now, as far as `view` needs it. However long this is read, no writer has to wait.

    Temporary tables hide the file's own, lie on disk, and go with the connection.
    """
    needed = ("analyses", "estimates") if view == "results" else ("contexts", "checkpoints", "measurements")
    tables = ("trajectories", *needed)
    with open_database(path, read_only=True) as db:
        db.execute("PRAGMA query_only = OFF")
        db.execute("PRAGMA foreign_keys = OFF")
        with copying():
            with snapshot(db):
                for table in tables:
                    [statement] = (x for x in schema_statements() if x.startswith(f"CREATE TABLE {table} "))
                    db.execute(statement.replace("CREATE", "CREATE TEMP", 1))
                    columns = ", ".join(view_columns(db, table))
                    db.execute(f"INSERT INTO temp.{table} SELECT {columns} FROM main.{table}")
            for statement in schema_statements():
                if statement.startswith("CREATE VIEW"):
                    db.execute(statement.replace("CREATE", "CREATE TEMP", 1))
                elif (index := re.match(r"CREATE (?:UNIQUE )?INDEX \w+ ON (\w+)", statement)) and index[1] in tables:
                    db.execute(statement.replace("INDEX ", "INDEX temp.", 1))
            yield db


def view_columns(db: Database, view: str) -> list[str]:
    return [column[0] for column in db.execute(f"SELECT * FROM {view} LIMIT 0").description]


def view_rows(db: Database, view: str, **equal: str | int) -> Iterator[dict[str, Any]]:
    where = " AND ".join(f"{column} = :{column}" for column in equal) or "1"
    return db.query(f"SELECT * FROM {view} WHERE {where} {_ORDERS[view]}", equal)
