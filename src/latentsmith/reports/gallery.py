"""The dataset as the model sees it: real crops, with the captions that are trained on."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from PIL import Image

from latentsmith.data import images
from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import Dataset
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample
from latentsmith.runtime.threads import map_ahead

MAX_PICTURES = 120
THUMBNAIL_SIDE = 256
LOSSLESS_SIDE = 128  # Smaller pictures are shown enlarged, where JPEG's blocks would be taken for the model's.


@dataclass(frozen=True)
class Card:
    name: str
    caption: str
    repeats: int
    original: tuple[int, int]
    size: tuple[int, int]
    uri: str

    @property
    def is_enlarged(self) -> bool:
        return self.size[0] > self.original[0] or self.size[1] > self.original[1]


@dataclass(frozen=True)
class Gallery:
    cards: list[Card]
    total: int
    buckets: list[tuple[tuple[int, int], int]]
    skipped: Sequence[Mapping[str, Any]]


def data_uri(image: Image.Image, side: int) -> str:
    small, stream = image.convert("RGB"), io.BytesIO()
    small.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind = "png" if max(small.size) <= LOSSLESS_SIDE else "jpeg"
    small.save(stream, kind, **({"quality": 88} if kind == "jpeg" else {}))
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def gather_gallery(dataset: Dataset, buckets: Buckets, manifest: Any, skipped: Sequence[Mapping[str, Any]]) -> Gallery:
    """Crop the first samples of `manifest`, an Arrow table with `name`, `width` and `height`."""

    def card(sample: Sample) -> Card | None:
        try:
            data = sample.read()
            original = images.upright_size(data)
            crop = buckets.crop(*original)
            uri = data_uri(images.decode_crop(data, crop), THUMBNAIL_SIDE)
        except UnusableError:
            return None
        return Card(sample.name, sample.caption, sample.repeats, original, crop.size, uri)

    names = Counter(manifest["name"].slice(0, MAX_PICTURES).to_pylist())
    shown: Iterator[Sample] = islice((sample for sample in dataset.scan() if sample.name in names), names.total())
    counts = manifest.select(["width", "height"]).group_by(["width", "height"]).aggregate([([], "count_all")])
    sizes = sorted(((row["width"], row["height"]), row["count_all"]) for row in counts.to_pylist())
    return Gallery([each for each in map_ahead(card, shown) if each], manifest.num_rows, sizes, skipped)
