"""A job's samples, and the distinct entries that they want, in a table on disk so that memory stays level."""

import pickle
from collections.abc import Container, Iterable, Iterator
from itertools import groupby

from latentsmith.data.dataset import Unit
from latentsmith.data.records import Damaged, Skipped
from latentsmith.precompute.scanning import Found, Planned
from latentsmith.precompute.work import CHANGED, Task, Wanted
from latentsmith.runtime.scratch import scratch_database

SCHEMA = """
CREATE TABLE units (unit);
CREATE TABLE samples (id INTEGER PRIMARY KEY, name, caption, repeats, digest, width, height, latents, text);
CREATE TABLE wanted (kind, key, sample, is_missing, PRIMARY KEY (kind, key)) WITHOUT ROWID;
CREATE TABLE failures (key PRIMARY KEY, reason) WITHOUT ROWID;
"""
COLUMNS = ", ".join(Planned._fields)
REASON = "(SELECT reason FROM failures WHERE failures.key IN (samples.latents, samples.text))"
POSITIONS = 2**32  # A sample's id is its unit's number times this, plus its position: so ids are in source order.


class Plan:
    def __init__(self) -> None:
        self._database = scratch_database(SCHEMA)
        self._skipped: list[tuple[int, Skipped]] = []
        self.records = 0  # Everything that the scan met, usable or not.

    def close(self) -> None:
        self._database.close()

    def numbered(self, units: Iterable[Unit]) -> Iterator[tuple[int, Unit]]:
        """Keep each unit, for the second pass. These pickles are our own, and never leave this process's table."""
        for unit in units:
            number = self._database.execute("INSERT INTO units VALUES (?)", (pickle.dumps(unit),)).lastrowid
            yield number or 0, unit

    def add(self, found: Found) -> None:
        self.records += 1
        place = found.unit * POSITIONS + found.position
        if isinstance(found.record, Skipped):
            self._skipped.append((place, found.record))
        else:
            self._database.execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (place, *found.record))

    def want(self, kind: str, held: Container[str]) -> None:
        """List the distinct entries of a kind that usable samples need, each with the first sample that does."""
        self._database.create_function("is_held", 1, held.__contains__)
        self._database.execute("DELETE FROM wanted WHERE kind = ?", (kind,))
        self._database.execute(
            f"INSERT INTO wanted SELECT ?, {kind}, min(id), NOT is_held({kind}) "
            f"FROM samples WHERE {REASON} IS NULL GROUP BY {kind}",
            (kind,),
        )

    def keys(self, kind: str) -> Iterator[str]:
        for (key,) in self._database.execute("SELECT key FROM wanted WHERE kind = ?", (kind,)):
            yield key

    def missing(self, kind: str) -> Iterator[tuple[int, Planned]]:
        """One sample, with its id, for each entry that the store lacked and that has not failed."""
        query = (
            f"SELECT id, {COLUMNS} FROM wanted JOIN samples ON id = sample "
            f"WHERE kind = ? AND is_missing AND key NOT IN (SELECT key FROM failures) ORDER BY id"
        )
        return ((row[0], Planned._make(row[1:])) for row in self._database.execute(query, (kind,)))

    def picture_tasks(self) -> Iterator[Task]:
        for number, group in groupby(self.missing("latents"), lambda row: row[0] // POSITIONS):
            [(unit,)] = self._database.execute("SELECT unit FROM units WHERE rowid = ?", (number,))
            yield Task(
                [Wanted(sample.latents, (place % POSITIONS, sample)) for place, sample in group], pickle.loads(unit)
            )

    def fail(self, key: str, reason: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO failures VALUES (?, ?)", (key, reason))

    def count(self, kind: str, is_missing: bool) -> int:
        query = (
            "SELECT count(*) FROM wanted WHERE kind = ? AND is_missing = ? AND (NOT EXISTS (SELECT 1 FROM failures) "
            f"OR key IN (SELECT {kind} FROM samples WHERE {REASON} IS NULL))"
        )
        return int(self._database.execute(query, (kind, is_missing)).fetchone()[0])

    def samples(self) -> Iterator[Planned]:
        """The usable samples, in the order of the source."""
        query = f"SELECT {COLUMNS} FROM samples WHERE {REASON} IS NULL ORDER BY id"
        return map(Planned._make, self._database.execute(query))

    def __len__(self) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM samples WHERE {REASON} IS NULL").fetchone()[0])

    def skipped(self) -> list[Skipped]:
        failed = self._database.execute(f"SELECT id, name, {REASON} AS reason FROM samples WHERE reason IS NOT NULL")
        placed = self._skipped + [
            (place, (Damaged if reason == CHANGED else Skipped)(name, reason)) for place, name, reason in failed
        ]
        return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
