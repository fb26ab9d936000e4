"""A job's samples, and the distinct entries that they want, in a table on disk so that memory stays level.

The pickles in it are our own, and never leave this process.
"""

import pickle
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from typing import Any

from latentsmith.data.crops import CropConfig
from latentsmith.data.dataset import Unit
from latentsmith.data.records import Damaged, Remark, Remarks, Skipped
from latentsmith.files.scratch import scratch_database
from latentsmith.precompute.dataset_scan import PlannedSample, ReferencedCaption, ScanResult, ScanTask, text_key
from latentsmith.precompute.work import CHANGED, EncodeTask, MissingEntry

POSITIONS = 2**32  # A sample's id is its unit's number times this, plus its position: so ids are in source order.
SCHEMA = f"""
CREATE TABLE units (number INTEGER PRIMARY KEY, subset, unit);
CREATE TABLE samples (id INTEGER PRIMARY KEY, name, planned, is_cut, has_references);
CREATE TABLE needs (sample, kind, key, label, value);
CREATE TABLE wanted (kind, key, sample, need, is_missing, PRIMARY KEY (kind, key)) WITHOUT ROWID;
CREATE TABLE failures (key PRIMARY KEY, reason) WITHOUT ROWID;
CREATE VIEW lost AS SELECT sample, label, reason FROM needs JOIN failures USING (key);
CREATE VIEW usable AS SELECT subset, samples.* FROM samples JOIN units ON number = id / {POSITIONS}
    WHERE id NOT IN (SELECT sample FROM lost);
"""
STILL_NEEDED = "FROM needs WHERE kind = ?1 AND sample NOT IN (SELECT sample FROM lost)"


class CachePlan:
    """A job's samples and the entries that they need, in a scratch SQLite database."""

    def __init__(self) -> None:
        self._database = scratch_database(SCHEMA)
        self._skipped: list[tuple[int, Skipped]] = []
        self.records = 0  # Everything that the scan met, usable or not.
        self.remarks = defaultdict[int, Remarks](Remarks)  # By subset.

    def close(self) -> None:
        self._database.close()

    def scan_tasks(self, subset: int, units: Iterable[Unit], crop_config: CropConfig) -> Iterator[ScanTask]:
        """Keep each unit, for the second pass."""
        for unit in units:
            row = self._database.execute("INSERT INTO units VALUES (NULL, ?, ?)", (subset, pickle.dumps(unit)))
            yield ScanTask(row.lastrowid or 0, unit, crop_config)

    def add(self, subset: int, found: ScanResult) -> None:
        place, sample = found.unit * POSITIONS + found.position, found.record
        if isinstance(sample, Remark):
            self.remarks[subset].add(sample.name, [sample.reason])
            return
        self.records += 1
        if isinstance(sample, Skipped):
            self._skipped.append((place, sample))
            return
        views = [view for flips in sample.sizes for view in flips]
        captions = [each for view in views for each in sample.referenced_captions(view)] or sample.captions
        needs = [(place, "latents", each.key, each.label, pickle.dumps(each)) for view in views for each in view]
        needs += [(place, "text", text_key(caption), "", pickle.dumps(caption)) for caption in captions]
        self.remarks[subset].add(sample.name, sample.remarks)
        row = place, sample.name, pickle.dumps(sample), bool(sample.cut), any(e.slot > 0 for e in sample.sizes[0][0])
        self._database.execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", row)
        self._database.executemany("INSERT INTO needs VALUES (?, ?, ?, ?, ?)", needs)

    def want(self, kind: str, held: Container[str]) -> None:
        """List the distinct entries of a kind that usable samples need, each with the first sample that does."""
        self._database.create_function("is_held", 1, held.__contains__)
        self._database.execute("DELETE FROM wanted WHERE kind = ?", (kind,))
        query = f"INSERT INTO wanted SELECT kind, key, min(sample), rowid, NOT is_held(key) {STILL_NEEDED} GROUP BY key"
        self._database.execute(query, (kind,))

    def keys(self, kind: str) -> Iterator[str]:
        for (key,) in self._database.execute("SELECT key FROM wanted WHERE kind = ?", (kind,)):
            yield key

    def missing(self, kind: str) -> Iterator[tuple[int, str, Any]]:
        """The sample, key and image or caption of each entry that the store lacked and that has not failed."""
        query = (
            "SELECT w.sample, w.key, value FROM wanted w JOIN needs ON needs.rowid = need "
            "WHERE w.kind = ? AND is_missing AND w.key NOT IN (SELECT key FROM failures) ORDER BY w.sample, need"
        )
        return ((sample, key, pickle.loads(value)) for sample, key, value in self._database.execute(query, (kind,)))

    def image_tasks(self) -> Iterator[EncodeTask]:
        return self._by_unit(self.missing("latents"))

    def referenced_caption_tasks(self) -> Iterator[EncodeTask]:
        return self._by_unit(row for row in self.missing("text") if isinstance(row[2], ReferencedCaption))

    def _by_unit(self, missing: Iterable[tuple[int, str, Any]]) -> Iterator[EncodeTask]:
        for number, group in groupby(missing, lambda row: row[0] // POSITIONS):
            [(unit,)] = self._database.execute("SELECT unit FROM units WHERE number = ?", (number,))
            wanted = [MissingEntry(key, (place % POSITIONS, value)) for place, key, value in group]
            yield EncodeTask(wanted, pickle.loads(unit))

    def fail(self, key: str, reason: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO failures VALUES (?, ?)", (key, reason))

    def count(self, kind: str, is_missing: bool) -> int:
        query = (
            "SELECT count(*) FROM wanted WHERE kind = ?1 AND is_missing = ?2 "
            f"AND (NOT EXISTS (SELECT 1 FROM failures) OR key IN (SELECT key {STILL_NEEDED}))"
        )
        return int(self._database.execute(query, (kind, is_missing)).fetchone()[0])

    def samples(self, only_cut: bool = False) -> Iterator[tuple[int, PlannedSample]]:
        """The usable samples, each after its subset's number, in the order of the sources."""
        rows = self._database.execute("SELECT subset, planned FROM usable WHERE is_cut >= ? ORDER BY id", (only_cut,))
        return ((subset, pickle.loads(planned)) for subset, planned in rows)

    def has_references(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM usable WHERE has_references").fetchone())

    def without_references(self) -> list[tuple[int, str]]:
        """The subset and name of each sample that has none, where another of its subset has."""
        edits = "SELECT subset FROM usable WHERE has_references"
        query = f"SELECT subset, name FROM usable WHERE NOT has_references AND subset IN ({edits}) ORDER BY id"
        return self._database.execute(query).fetchall()

    def subset_sizes(self) -> dict[int, int]:
        return dict(self._database.execute("SELECT subset, count(*) FROM usable GROUP BY subset"))

    def __len__(self) -> int:
        return sum(self.subset_sizes().values())

    def skipped(self, subset: int) -> list[Skipped]:
        units = {number for (number,) in self._database.execute("SELECT number FROM units WHERE subset = ?", (subset,))}
        query = "SELECT id, name, label, reason FROM lost JOIN samples ON id = sample GROUP BY id"
        placed = self._skipped + [
            (place, (Damaged if reason == CHANGED else Skipped)(name, label + reason))
            for place, name, label, reason in self._database.execute(query)
        ]
        return [item for place, item in sorted(placed, key=lambda pair: pair[0]) if place // POSITIONS in units]
