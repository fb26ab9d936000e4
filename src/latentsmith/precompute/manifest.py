"""A dataset's samples, each pinned to the bytes of its entries: one ranged read per tensor, and no index."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import pyarrow

from latentsmith.store.commits import PART_FIELDS
from latentsmith.store.entries import Entry, Part

ENTRY = pyarrow.struct(
    [("key", pyarrow.string()), ("shard", pyarrow.string()), ("parts", pyarrow.list_(pyarrow.struct(PART_FIELDS)))]
)
SCHEMA = pyarrow.schema(
    [
        *((name, pyarrow.large_string()) for name in ("name", "caption")),
        *((name, pyarrow.int32()) for name in ("repeats", "width", "height")),
        *((name, ENTRY) for name in ("latents", "text")),
    ]
)
CHUNK_ROWS = 4096


class Row(NamedTuple):
    """`width` and `height` are the bucket's."""

    name: str
    caption: str
    repeats: int
    width: int
    height: int
    latents: Entry
    text: Entry


class Manifest:
    """An Arrow table: a few hundred bytes a sample, and no Python objects."""

    def __init__(self, table: pyarrow.Table) -> None:
        self.table = table

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> "Manifest":
        rows, chunks = iter(rows), []
        while chunk := [tuple(row) for row in islice(rows, CHUNK_ROWS)]:
            columns = [
                pyarrow.array(column, field.type)
                for column, field in zip(zip(*chunk, strict=True), SCHEMA, strict=True)
            ]
            chunks.append(pyarrow.record_batch(columns, schema=SCHEMA))
        return cls(pyarrow.Table.from_batches(chunks, SCHEMA))

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, index: int) -> Row:
        [row] = self.table.slice(index, 1).to_pylist()
        return Row(**row | {kind: _entry(row[kind]) for kind in ("latents", "text")})

    def contents(self) -> pyarrow.Table:
        """What each sample is, apart from where it is stored: `name`, `latents` and `text` keys, and `repeats`."""
        flat = self.table.flatten().select(["name", "latents.key", "text.key", "repeats"])
        return flat.rename_columns(["name", "latents", "text", "repeats"])


def _entry(fields: dict[str, Any]) -> Entry:
    return Entry(fields["key"], fields["shard"], [Part(**part) for part in fields["parts"]])
