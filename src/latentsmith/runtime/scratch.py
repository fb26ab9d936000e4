"""Tables that grow with a dataset, kept on disk so that memory does not."""

import sqlite3


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private database with a fixed page cache. It has no name, so it vanishes even when the process is killed."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000; {schema}")
    return database
