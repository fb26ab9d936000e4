"""The dataset as the model sees it: real crops, with the captions that are trained on."""

import base64
import io
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from latentsmith.compute.threads import map_ahead
from latentsmith.data import images
from latentsmith.data.buckets import Crop
from latentsmith.data.colour import to_srgb
from latentsmith.data.crops import CropConfig
from latentsmith.data.dataset import Dataset
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample

MAX_IMAGES = 120
MAX_SCANNED = 5000  # Samples of a dataset that are looked through for a few of them. Tars have to be read to do that.
THUMBNAIL_SIDE = 256
LOSSLESS_SIDE = 128  # Smaller images are shown enlarged, where JPEG's blocks would be taken for the model's.
Place = tuple[int, str]  # A sample's subset and name.
Subsets = Sequence[tuple[Dataset, CropConfig]]


@dataclass(frozen=True)
class Card:
    name: str
    caption: str
    variants: int
    repeats: int
    original: tuple[int, int]
    size: tuple[int, int]
    uri: str
    references: list[tuple[str, str]]  # The name and image of each.
    mask: tuple[str, str] | None
    lost: str = ""  # The end of the caption, if the model does not read it.

    @property
    def is_enlarged(self) -> bool:
        return self.size[0] > self.original[0] or self.size[1] > self.original[1]


@dataclass(frozen=True)
class Gallery:
    """`total` counts those that are `held_out` too."""

    cards: dict[Place, Card]
    total: int
    buckets: list[tuple[tuple[int, int], int]]
    skipped: Sequence[Mapping[str, Any]]
    notes: Sequence[str] = ()
    held_out: list[Place] = field(default_factory=list)


def data_uri(image: Image.Image, side: int, is_lossless: bool | None = None) -> str:
    small, stream = to_srgb(image), io.BytesIO()
    small.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind = "png" if (max(small.size) <= LOSSLESS_SIDE if is_lossless is None else is_lossless) else "jpeg"
    small.save(stream, kind, **({"quality": 88 if side >= THUMBNAIL_SIDE else 75} if kind == "jpeg" else {}))
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def uri_bytes(size: tuple[int, int], side: int) -> float:
    """About how long `data_uri` is for a photograph."""
    scale = min(side / max(size), 1)
    return math.prod(size) * scale**2 * (2.3 if max(size) * scale <= LOSSLESS_SIDE else 0.4)


def gather_gallery(
    subsets: Subsets,
    manifest: Any,
    repeats: Any,
    cached: Mapping[str, Any],
    lost: Callable[[str], str],
    held_out: Any = (),
) -> Gallery:
    """Crop the first samples of each subset, those that are held out before the rest.

    `manifest` is an Arrow table, `repeats` has an item for each row, and `held_out` has numbers of rows. `cached` is
    the cache job's summary, and `lost` gives the end of a caption that the model does not read.
    """
    numbers, share, total = manifest["subset"].to_numpy(), math.ceil(MAX_IMAGES / len(subsets)), 0
    shown: dict[Place, tuple[list[str], int]] = {}
    held: list[Place] = []
    for number, (_, crop_config) in enumerate(subsets):
        rows = np.flatnonzero(numbers == number)[:: len(crop_config.buckets)]
        is_held, total = np.isin(rows, held_out), total + len(rows)
        held += [(number, name) for name in manifest["name"].take(rows[is_held]).to_pylist()]
        first = np.concatenate([rows[is_held][: share // 2], rows[~is_held]])[:share]
        for index, row in zip(first, manifest.select(["name", "captions"]).take(first).to_pylist(), strict=True):
            shown.setdefault((number, row["name"]), ([each["text"] for each in row["captions"]], int(repeats[index])))
    found, cards = find_cards(subsets, shown), {}
    for place, ((caption, *variants), count) in shown.items():
        if card := found.get(place):
            cards[place] = replace(card, caption=caption, variants=len(variants), repeats=count, lost=lost(caption))
    counts = manifest.select(["width", "height"]).group_by(["width", "height"]).aggregate([([], "count_all")])
    sizes = sorted(((row["width"], row["height"]), row["count_all"]) for row in counts.to_pylist())
    return Gallery(cards, total, sizes, cached["skipped"], cached["notes"], held)


def find_cards(subsets: Subsets, wanted: Collection[Place]) -> dict[Place, Card]:
    """Of those that are among the first `MAX_SCANNED` of their dataset, and can still be read."""

    def samples() -> Iterator[tuple[int, Sample]]:
        for number, (dataset, _) in enumerate(subsets):
            names = {name for subset, name in wanted if subset == number}
            for sample in islice(dataset.scan(), MAX_SCANNED) if names else ():
                if sample.name in names:
                    names.remove(sample.name)
                    yield number, sample
                if not names:
                    break

    return {(number, card.name): card for number, card in cards_of(subsets, samples()) if card}


def cards_of(
    subsets: Subsets, samples: Iterable[tuple[int, Sample]], side: int = THUMBNAIL_SIDE
) -> Iterator[tuple[int, Card | None]]:
    """Each sample and card comes after its subset's number. There is no card for one that no longer decodes."""
    return map_ahead(lambda each: (each[0], _card(subsets[each[0]][1], each[1], side)), samples)


def _card(crop_config: CropConfig, sample: Sample, side: int) -> Card | None:
    def uri(data: bytes, crop: Crop) -> str:
        return data_uri(images.decode_crop(data, reduced(crop, side)), side, None if side == THUMBNAIL_SIDE else False)

    references = sample.references if crop_config.takes_references else ()
    try:
        files = [sample.read(), *(each.blob.read(images.MAX_BYTES) for each in references)]
        original, *others = map(images.upright_size, files)
        crops = crop_config.largest(original, others)
        own, *uris = map(uri, files, crops)
        mask = (sample.mask.name, uri(sample.mask.blob.read(images.MAX_BYTES), crops[0])) if sample.mask else None
    except UnusableError:
        return None
    named = [(each.name, shown) for each, shown in zip(references, uris, strict=True)]
    return Card(
        sample.name, sample.caption, len(sample.variants), sample.repeats, original, crops[0].size, own, named, mask
    )


def reduced(crop: Crop, side: int) -> Crop:
    """The same part of the image at a thumbnail's size, for which a JPEG decodes several times as fast."""
    scale = min(side / max(crop.size), 1)
    left, top = int(crop.left * scale), int(crop.top * scale)
    width, height, whole_width, whole_height = (max(round(each * scale), 1) for each in (*crop.size, *crop.resized))
    return Crop(
        (max(whole_width, left + width), max(whole_height, top + height)), left, top, (width, height), crop.flip
    )
