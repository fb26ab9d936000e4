"""A dataset's samples, each pinned to the bytes of its entries: one ranged read per tensor, and no index."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import torch
from numpy.typing import NDArray

from latentsmith.errors import LatentsmithError
from latentsmith.precompute.dataset_scan import MASK, ImageEntry, PlannedSample, ReferencedCaption
from latentsmith.store.commits import PART_FIELDS
from latentsmith.store.entries import Entry, TensorSpan, content_key

NUMBER, KEY, TEXT = pyarrow.int32(), pyarrow.string(), pyarrow.large_string()
ENTRY = pyarrow.struct({"key": KEY, "shard": KEY, "parts": pyarrow.list_(pyarrow.struct(PART_FIELDS))})
CAPTIONS = pyarrow.list_(pyarrow.struct({"text": TEXT, "entry": ENTRY}))
VIEW = pyarrow.struct(
    {"left": NUMBER, "top": NUMBER, "latents": ENTRY, "references": pyarrow.list_(ENTRY), "mask": ENTRY}
    | {"captions": CAPTIONS}
)
SCHEMA = pyarrow.schema(
    {"name": TEXT, "picture": KEY, "content": KEY, "shapes": pyarrow.int64()}
    | dict.fromkeys(("pixels", "subset", "repeats", "original_width", "original_height", "width", "height"), NUMBER)
    | {"views": pyarrow.list_(VIEW), "captions": CAPTIONS}
)
CHUNK_ROWS = 4096
MAX_EPOCH = 200 * 10**6  # An epoch's order is held in memory.
Indices = NDArray[np.int64]


class Caption(NamedTuple):
    text: str
    entry: Entry | None  # None where text is not stored, or each view has an entry of its own.


class CachedView(NamedTuple):
    """A sample, flipped or not. `left` and `top` are where it was cropped, once it had been resized."""

    left: int
    top: int
    latents: Entry
    references: list[Entry]
    mask: Entry | None
    captions: Sequence[Caption] = ()  # If the text encoder saw its references: its row's, and the empty one.

    def caption(self, plain: Caption) -> Caption:
        """One of its row's, or the empty one, as it goes with these references."""
        return {each.text: each for each in self.captions}[plain.text] if self.captions else plain


class ManifestRow(NamedTuple):
    """A sample at one resolution. `width` and `height` are its bucket's.

    Three hashes say what it is, wherever it is stored: of its image (the column `picture`), of its whole
    `content`, and of the `shapes` that other rows must have to share a batch with it.
    """

    name: str
    picture: str
    content: str
    shapes: int
    pixels: int  # With those of its references.
    subset: int
    repeats: int
    original_width: int
    original_height: int
    width: int
    height: int
    views: list[CachedView]
    captions: list[Caption]


def rows_of(
    subset: int,
    sample: PlannedSample,
    entry: Callable[[ImageEntry], Entry],
    caption: Callable[[str], Caption],
    referenced: Callable[[ReferencedCaption], Caption] = lambda each: Caption(each.text, None),
) -> Iterator[ManifestRow]:
    def cached_view(images: list[ImageEntry]) -> CachedView:
        crop, entries = images[0].crop, {image.slot: entry(image) for image in images}
        left = crop.resized[0] - crop.size[0] - crop.left if crop.flip else crop.left
        references = [entries[slot] for slot in entries if slot > 0]
        captions = list(map(referenced, sample.referenced_captions(images)))
        return CachedView(left, crop.top, entries[0], references, entries.get(MASK), captions)

    for flips in sample.sizes:
        keys, target = [[image.key for image in view] for view in flips], flips[0][0]
        sizes = [image.crop.size for image in flips[0] if image.slot != MASK]
        yield ManifestRow(
            *(sample.name, target.digest[:32], content_key(subset, keys, sample.captions, sample.repeats)),
            *(int(content_key(sizes)[:15], 16), sum(map(math.prod, sizes)), subset, sample.repeats),
            *(sample.width, sample.height, *target.crop.size),
            list(map(cached_view, flips)),
            [Caption(text, None) if sample.shows_references else caption(text) for text in sample.captions],
        )


class Manifest:
    """A dataset's rows, in an Arrow table: a few hundred bytes a sample, and no Python objects."""

    def __init__(self, table: pyarrow.Table) -> None:
        self.table = table

    @classmethod
    def from_rows(cls, rows: Iterable[ManifestRow]) -> "Manifest":
        rows, chunks = iter(rows), []
        while chunk := [row._asdict() for row in islice(rows, CHUNK_ROWS)]:
            chunks.append(pyarrow.RecordBatch.from_pylist(chunk, SCHEMA))
        return cls(pyarrow.Table.from_batches(chunks, SCHEMA))

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, index: int) -> ManifestRow:
        [row] = self.table.slice(index, 1).to_pylist()
        return ManifestRow(**row | {"views": list(map(_view, row["views"])), "captions": _captions(row)})

    def column(self, name: str) -> Indices:
        return np.array(self.table[name].to_numpy(), np.int64)

    def shuffled_batches(self, slots: Indices, size: int, rng: np.random.Generator) -> Indices:
        """One epoch over some rows: a batch to a line, each of one shape, padded with -1.

        A shape's remainder is a short batch, so that no image is left out.
        """
        shuffled = rng.permutation(slots)
        shapes = self.column("shapes")[shuffled]
        by_shape = np.argsort(shapes, kind="stable")
        groups = np.split(by_shape, np.flatnonzero(np.diff(shapes[by_shape])) + 1)
        size = min(size, max(map(len, groups)))
        lines = np.concatenate([np.pad(g, (0, -len(g) % size), constant_values=-1).reshape(-1, size) for g in groups])
        lines = lines[np.argsort(lines[:, 0])]
        return np.where(lines < 0, -1, shuffled[lines])


def check_epoch(count: int) -> None:
    if count > MAX_EPOCH:
        raise LatentsmithError(f"With its repeats, an epoch has {count:,} samples; the limit is {MAX_EPOCH:,}.")


def repeated(rows: Indices, repeats: Indices) -> Indices:
    """The slots of one epoch: each row as often as its item of `repeats` says."""
    check_epoch(int(repeats.sum()))
    return np.repeat(rows, repeats)


def sample_latents(posterior: dict[str, torch.Tensor], generator: torch.Generator | None = None) -> torch.Tensor:
    """A float32 sample from a stored posterior, or its mode if the family stores no deviation."""
    mean = posterior["mean"].float()
    return mean + posterior["std"] * torch.randn(mean.shape, generator=generator) if "std" in posterior else mean


def _view(fields: dict[str, Any]) -> CachedView:
    images = _entry(fields["latents"]), list(map(_entry, fields["references"])), _entry(fields["mask"])
    return CachedView(fields["left"], fields["top"], *images, _captions(fields))


def _captions(fields: dict[str, Any]) -> list[Caption]:
    return [Caption(each["text"], _entry(each["entry"])) for each in fields["captions"]]


def _entry(fields: dict[str, Any] | None) -> Any:
    return fields and Entry(fields["key"], fields["shard"], [TensorSpan(**part) for part in fields["parts"]])
