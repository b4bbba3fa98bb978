"""Changing a database from outside, as a user's sqlite3 shell would."""

import sqlite3
from contextlib import closing


def execute(script, db="bbp.db"):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(script)
