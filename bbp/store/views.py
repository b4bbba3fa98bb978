"""Reading the documented views."""

from collections.abc import Iterator
from typing import Any

from bbp.store.database import Database

_PLACE = "trajectory, run, domain, stage, step"
_ORDERS = {
    "profiles": f"ORDER BY {_PLACE}, block",
    "window_counts": f"ORDER BY {_PLACE}, block, window",
    "responses": f"ORDER BY {_PLACE}, intervention, setting, partner, block, dropped",
    "results": "",
}


def view_columns(db: Database, view: str) -> list[str]:
    return [column.name for column in db.view(view).columns]


def view_rows(db: Database, view: str, **equal: str | int) -> Iterator[dict[str, Any]]:
    where = " AND ".join(f"{column} = :{column}" for column in equal) or "1"
    return db.query(f"SELECT * FROM {view} WHERE {where} {_ORDERS[view]}", equal)
