"""The first pass over a dataset: which entries its samples need. No picture is decoded and no model is loaded."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from latentsmith.data import images
from latentsmith.data.buckets import Buckets, Crop
from latentsmith.data.dataset import Unit
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample, Skipped
from latentsmith.runtime.memo import Memo
from latentsmith.runtime.threads import map_ahead
from latentsmith.store.entries import content_key


class Planned(NamedTuple):
    """A sample, its picture's digest and full size, and the keys of its two entries."""

    name: str
    caption: str
    repeats: int
    digest: str
    width: int
    height: int
    latents: str
    text: str


class Found(NamedTuple):
    unit: int
    position: int
    record: Planned | Skipped


class _Probe(NamedTuple):
    unit: int
    position: int
    record: Sample | Skipped
    version: tuple[str, str | None] | None  # Set only where the picture has to be read.
    picture: Any  # Its digest, width and height, once they are known.


def picture_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def latents_key(digest: str, crop: Crop) -> str:
    return content_key("picture", digest, crop.resized, crop.left, crop.top, crop.size)


def text_key(caption: str) -> str:
    return content_key("caption", caption)


def scan(units: Iterable[tuple[int, Unit]], buckets: Buckets) -> Iterator[Found]:
    """One result for every record of every unit. Pictures that are unchanged since an earlier scan are not read."""
    with Memo(f"picture {images.VERSION}") as memo:

        def probes() -> Iterator[_Probe]:
            for number, unit in units:
                for position, record in enumerate(unit):
                    version = record.blob.version if isinstance(record, Sample) else None
                    picture = memo.recall(*version) if version else None
                    yield _Probe(number, position, record, None if picture else version, picture)

        for number, position, record, version, picture in map_ahead(
            _identify, probes(), only=lambda p: bool(p.version)
        ):
            if isinstance(record, Skipped):
                yield Found(number, position, record)
                continue
            if version:
                memo.remember(*version, picture)
            digest, width, height = picture
            keys = latents_key(digest, buckets.crop(width, height)), text_key(record.caption)
            yield Found(
                number, position, Planned(record.name, record.caption, record.repeats, digest, width, height, *keys)
            )


def _identify(probe: _Probe) -> _Probe:
    assert isinstance(probe.record, Sample)
    try:
        data = probe.record.read()
        return probe._replace(picture=(picture_digest(data), *images.upright_size(data)))
    except UnusableError as error:
        return probe._replace(record=Skipped(probe.record.name, str(error)))
