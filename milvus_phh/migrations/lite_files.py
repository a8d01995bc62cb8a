"""Lite files of format 2 replace a row by a trigger, which leaves the old row's text in the file."""

import sqlite3


def upgrade_lite_file(database: sqlite3.Connection) -> None:
    """Drop those triggers, and rewrite the file once without the text of the rows that were deleted earlier."""
    query = "select name from sqlite_master where type = 'trigger' and name = tbl_name || ':replace'"
    if triggers := database.execute(query).fetchall():
        for (name,) in triggers:
            database.execute(f'drop trigger "{name}"')
        database.execute("vacuum")
