"""A dataset's samples, each pinned to the bytes of its entries: one ranged read per tensor, and no index."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray

from latentsmith.store.commits import PART_FIELDS
from latentsmith.store.entries import Entry, Part

ENTRY = pyarrow.struct(
    [("key", pyarrow.string()), ("shard", pyarrow.string()), ("parts", pyarrow.list_(pyarrow.struct(PART_FIELDS)))]
)
SCHEMA = pyarrow.schema(
    [
        *((name, pyarrow.large_string()) for name in ("name", "caption")),
        *((name, pyarrow.int32()) for name in ("repeats", "original_width", "original_height", "width", "height")),
        *((name, ENTRY) for name in ("latents", "text")),
    ]
)
CHUNK_ROWS = 4096
Indices = NDArray[np.int64]


class Row(NamedTuple):
    """`width` and `height` are the bucket's."""

    name: str
    caption: str
    repeats: int
    original_width: int
    original_height: int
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

    def shuffled_batches(self, rows: Indices, size: int, rng: np.random.Generator) -> Indices:
        """One epoch over `rows`, with their repeats: a batch to a line, each from one bucket, padded with -1.

        A bucket's remainder is a short batch, so that no picture is left out.
        """
        repeats, width, height = (
            self.table[name].to_numpy().astype(np.int64) for name in ("repeats", "width", "height")
        )
        slots = rng.permutation(np.repeat(rows, repeats[rows]))
        buckets = (width << 32 | height)[slots]
        members = [slots[buckets == bucket] for bucket in np.unique(buckets)]
        lines = [np.pad(each, (0, -len(each) % size), constant_values=-1).reshape(-1, size) for each in members]
        return rng.permutation(np.concatenate(lines))

    def contents(self) -> pyarrow.Table:
        """What each sample is, apart from where it is stored: `name`, `latents` and `text` keys, and `repeats`."""
        flat = self.table.flatten().select(["name", "latents.key", "text.key", "repeats"])
        return flat.rename_columns(["name", "latents", "text", "repeats"])


def draw_latents(posterior: dict[str, torch.Tensor], generator: torch.Generator | None = None) -> torch.Tensor:
    """A float32 draw from a stored posterior, or its mode if the family stores no deviation."""
    mean = posterior["mean"].float()
    return mean + posterior["std"] * torch.randn(mean.shape, generator=generator) if "std" in posterior else mean


def _entry(fields: dict[str, Any]) -> Entry:
    return Entry(fields["key"], fields["shard"], [Part(**part) for part in fields["parts"]])
