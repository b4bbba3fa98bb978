"""A dump of each released format, made from a tiny evaluated and perturbed run, must open whole."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from tiny import query

from bbp.store import VIEWS
from bbp.store.database import open_database
from bbp.store.migrations import FORMAT_VERSION

SCHEMA = "SELECT s.name, c.* FROM sqlite_schema s, pragma_table_info(s.name) c ORDER BY 1, 2"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_released_format_opens_whole_and_as_todays_schema(bbp, version):
    with closing(sqlite3.connect("bbp.db")) as db:
        db.executescript((Path(__file__).parent / f"formats/{version}.sql").read_text())
        db.row_factory = sqlite3.Row
        released = {view: list(map(dict, db.execute(f"SELECT * FROM {view}"))) for view in VIEWS}
    for view, rows in released.items():
        today = json.loads(bbp("export", view, "--format", "json").stdout)
        assert len(today) == len(rows) > 0
        assert all(any(row.items() <= other.items() for other in today) for row in rows)
    assert "unadjusted_change" in bbp("stats", "matched").stdout
    with open_database(Path("new.db"), create=True):
        pass
    assert query(SCHEMA) == query(SCHEMA, db="new.db"), "a changed schema needs a new version and a migration"
