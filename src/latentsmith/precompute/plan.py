"""The first pass over a dataset: which entries its samples need. No picture is decoded and no model is loaded."""

import hashlib
from collections.abc import Container, Iterator
from dataclasses import astuple
from typing import NamedTuple

from latentsmith.data import images
from latentsmith.data.buckets import Buckets, Crop
from latentsmith.data.dataset import Dataset
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample, Skipped
from latentsmith.runtime.memo import Memo
from latentsmith.runtime.progress import progress_bar
from latentsmith.runtime.scratch import scratch_database
from latentsmith.runtime.threads import map_ahead
from latentsmith.store.entries import content_key

SCHEMA = """
CREATE TABLE samples (name, caption, repeats, digest, width, height, latents, text, visited DEFAULT 0);
CREATE INDEX by_name ON samples (name, visited);
CREATE TABLE wanted (kind, key, sample, is_missing, failure, PRIMARY KEY (kind, key)) WITHOUT ROWID;
"""
COLUMNS = "name, caption, repeats, digest, width, height, latents, text"
FAILURE = "(SELECT failure FROM wanted WHERE kind = '{0}' AND key = samples.{0})"
REASON = f"coalesce({FAILURE.format('latents')}, {FAILURE.format('text')})"


class Picture(NamedTuple):
    digest: str
    width: int
    height: int


class Planned(NamedTuple):
    """A sample, its picture at full size, and the keys of its two entries."""

    name: str
    caption: str
    repeats: int
    digest: str
    width: int
    height: int
    latents: str
    text: str


def picture_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def latents_key(digest: str, crop: Crop) -> str:
    return content_key("picture", digest, astuple(crop))


def text_key(caption: str) -> str:
    return content_key("caption", caption)


class Plan:
    """The samples of a dataset, and the distinct entries that they want, in a table on disk."""

    def __init__(self, dataset: Dataset, buckets: Buckets) -> None:
        self._database = scratch_database(SCHEMA)
        unreadable = []
        with Memo(f"picture {images.VERSION}") as memo, progress_bar("Reading the dataset") as bar:
            versions = ((sample, sample.blob.version) for sample in dataset.scan())
            recalled = ((sample, version, memo.recall(*version)) for sample, version in versions)
            for sample, version, picture in map_ahead(_identify, recalled):
                if isinstance(picture, UnusableError):
                    unreadable.append(Skipped(sample.name, str(picture)))
                    continue
                if version:
                    memo.remember(*version, picture)
                keys = (
                    latents_key(picture.digest, buckets.crop(picture.width, picture.height)),
                    text_key(sample.caption),
                )
                row = (sample.name, sample.caption, sample.repeats, *picture, *keys)
                self._database.execute(f"INSERT INTO samples ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                bar.advance()
        self._skipped = dataset.skipped + unreadable

    def close(self) -> None:
        self._database.close()

    def want(self, kind: str, held: Container[str]) -> None:
        """List the distinct entries of a kind that usable samples need, each with the first sample that does."""
        self._database.create_function("is_held", 1, held.__contains__)
        self._database.execute("DELETE FROM wanted WHERE kind = ?", (kind,))
        self._database.execute(
            f"INSERT INTO wanted SELECT ?, {kind}, min(rowid), NOT is_held({kind}), NULL "
            f"FROM samples WHERE {REASON} IS NULL GROUP BY {kind}",
            (kind,),
        )

    def missing(self, kind: str) -> Iterator[Planned]:
        """One sample for each entry that the store lacked and that has not failed."""
        query = (
            f"SELECT {COLUMNS} FROM wanted JOIN samples ON samples.rowid = sample "
            "WHERE kind = ? AND is_missing AND failure IS NULL ORDER BY sample"
        )
        return map(Planned._make, self._database.execute(query, (kind,)))

    def visit(self, name: str) -> Planned | None:
        """In a second pass, the plan for the next sample of this name, if it is the one to encode for its entry."""
        query = f"SELECT rowid, {COLUMNS} FROM samples WHERE name = ? AND visited = 0 ORDER BY rowid LIMIT 1"
        if (row := self._database.execute(query, (name,)).fetchone()) is None:
            return None
        self._database.execute("UPDATE samples SET visited = 1 WHERE rowid = ?", (row[0],))
        planned = Planned._make(row[1:])
        query = "SELECT 1 FROM wanted WHERE kind = 'latents' AND key = ? AND sample = ? AND is_missing"
        return planned if self._database.execute(query, (planned.latents, row[0])).fetchone() else None

    def fail(self, kind: str, key: str, reason: str) -> None:
        self._database.execute("UPDATE wanted SET failure = ? WHERE kind = ? AND key = ?", (reason, kind, key))

    def count(self, kind: str, is_missing: bool) -> int:
        query = (
            f"SELECT count(*) FROM wanted WHERE kind = ? AND is_missing = ? "
            f"AND key IN (SELECT {kind} FROM samples WHERE {REASON} IS NULL)"
        )
        return int(self._database.execute(query, (kind, is_missing)).fetchone()[0])

    def samples(self) -> Iterator[Planned]:
        """The usable samples, in the order of the source."""
        return map(Planned._make, self._database.execute(f"SELECT {COLUMNS} FROM samples WHERE {REASON} IS NULL"))

    def __len__(self) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM samples WHERE {REASON} IS NULL").fetchone()[0])

    def skipped(self) -> list[Skipped]:
        failed = self._database.execute(f"SELECT name, {REASON} AS reason FROM samples WHERE reason IS NOT NULL")
        return self._skipped + [Skipped(*row) for row in failed]


Version = tuple[str, str | None]


def _identify(
    job: tuple[Sample, Version, list[str | int] | None],
) -> tuple[Sample, Version | None, Picture | UnusableError]:
    """The version comes back only with a picture that had to be read."""
    sample, version, recalled = job
    if recalled is not None:
        return sample, None, Picture._make(recalled)
    try:
        data = sample.read()
        return sample, version, Picture(picture_digest(data), *images.upright_size(data))
    except UnusableError as error:
        return sample, None, error
