"""The first pass over a dataset: which entries its samples need. No image is decoded and no model is loaded."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from latentsmith.compute.threads import map_ahead
from latentsmith.data import images
from latentsmith.data.buckets import Crop
from latentsmith.data.crops import CropConfig, check_reference
from latentsmith.data.dataset import Unit
from latentsmith.data.files import Blob, UnusableError
from latentsmith.data.records import Sample, Skipped
from latentsmith.encoders.base import Prompt
from latentsmith.events.jobs import check_stop
from latentsmith.files.memo import Memo
from latentsmith.store.entries import content_key

MASK = -1  # The slot of a sample's mask. Its target is in slot 0, and its references follow.
NO_REFERENCES = "Their references are not used, since this model takes none"


class ImageEntry(NamedTuple):
    """One entry of the latents' namespace. `label` says which of a sample's files it is, where it is not the target."""

    slot: int
    label: str
    digest: str
    crop: Crop

    @property
    def key(self) -> str:
        crop = self.crop
        kind = "mask" if self.slot == MASK else "picture"  # These words are in every stored key.
        return content_key(kind, self.digest, crop.resized, crop.left, crop.top, crop.size, *["flipped"] * crop.flip)


class ReferencedCaption(NamedTuple):
    """A caption whose entry depends on references too, since the text encoder sees them."""

    text: str
    references: list[ImageEntry]


class PlannedSample(NamedTuple):
    """A sample, with its full size. `sizes` has, for each resolution, unflipped and then flipped, all of its images."""

    name: str
    captions: tuple[str, ...]
    repeats: int
    width: int
    height: int
    sizes: list[list[list[ImageEntry]]]
    remarks: tuple[str, ...] = ()
    cut: tuple[int, int, str] | None = None  # Of its longest caption, if not all is read: tokens, limit and text.
    shows_references: bool = False  # Whether it has some, and the text encoder sees them.

    def referenced_captions(self, view: Sequence[ImageEntry]) -> list[ReferencedCaption]:
        """Those of one size and way round, if it `shows_references`. The empty one is for dropout and guidance."""
        texts = dict.fromkeys((*self.captions, "")) if self.shows_references else ()
        return [ReferencedCaption(text, [image for image in view if image.slot > 0]) for text in texts]


class ScanTask(NamedTuple):
    number: int
    unit: Unit
    crop_config: CropConfig


class ScanResult(NamedTuple):
    unit: int
    position: int
    record: PlannedSample | Skipped


@dataclass
class SampleFile:
    """One of a sample's images. `label` has the words that begin an error message about it."""

    slot: int
    label: str
    blob: Blob
    digest: str = ""  # This and the size are filled in from the file, or from the memo.
    size: tuple[int, int] = (0, 0)

    def identify(self, data: bytes) -> None:
        self.digest, self.size = image_digest(data), images.upright_size(data)


class _Probe(NamedTuple):
    task: ScanTask
    position: int
    record: Sample | Skipped
    files: list[SampleFile]
    new: list[tuple[SampleFile, tuple[str, str | None]]]  # Those that the memo lacks, each with its version.


def image_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def text_key(caption: Prompt | ReferencedCaption) -> str:
    """A reference counts by its file and crop, or by its pixels if it has been cut already."""
    if isinstance(caption, str):
        return content_key("caption", caption)
    if isinstance(caption, ReferencedCaption):
        return content_key("caption", caption.text, images.VERSION, [image.key for image in caption.references])
    return content_key("caption", caption.text, list(map(images.pixel_digest, caption.images)))


def text_of(caption: Prompt | ReferencedCaption) -> str:
    return caption if isinstance(caption, str) else caption.text


def files_of(sample: Sample, with_references: bool = True) -> list[SampleFile]:
    files = [SampleFile(0, "", sample.blob)]
    for slot, reference in enumerate(sample.references if with_references else (), 1):
        files.append(SampleFile(slot, f"its reference {reference.name} ", reference.blob))
    return files + ([SampleFile(MASK, f"its mask {sample.mask.name} ", sample.mask.blob)] if sample.mask else [])


def scan(tasks: Iterable[ScanTask]) -> Generator[ScanResult, None, None]:
    """One result for every record of every unit. Images that are unchanged since an earlier scan are not read."""
    with Memo(f"image {images.VERSION}") as memo:
        probes = (_recall(memo, task, *placed) for task in tasks for placed in enumerate(task.unit))
        for task, position, record, files, new in map_ahead(_identify, probes, only=lambda probe: bool(probe.new)):
            if isinstance(record, Skipped):
                yield ScanResult(task.number, position, record)
                continue
            for file, version in new:
                memo.remember(*version, (file.digest, *file.size))
            yield ScanResult(task.number, position, plan_sample(record, files, task.crop_config))


def _recall(memo: Memo, task: ScanTask, position: int, record: Sample | Skipped) -> _Probe:
    check_stop()
    files, new = files_of(record, task.crop_config.takes_references) if isinstance(record, Sample) else [], []
    for file in files:
        if known := memo.recall(*(version := file.blob.version)):
            file.digest, file.size = known[0], tuple(known[1:])
        else:
            new.append((file, version))
    return _Probe(task, position, record, files, new)


def _identify(probe: _Probe) -> _Probe:
    for file, _ in probe.new:
        try:
            file.identify(file.blob.read(images.MAX_BYTES))
        except UnusableError as error:
            return probe._replace(record=Skipped(probe.record.name, f"{file.label}{error}"))
    return probe


def plan_sample(sample: Sample, files: list[SampleFile], crop_config: CropConfig) -> PlannedSample | Skipped:
    target, *references = (file for file in files if file.slot != MASK)
    for file in references:
        try:
            check_reference(file.size)
        except UnusableError as error:
            return Skipped(sample.name, f"{file.label}{error}")

    def entries(crops: Sequence[Crop]) -> list[ImageEntry]:
        return [ImageEntry(file.slot, file.label, file.digest, crops[max(file.slot, 0)]) for file in files]

    sizes = [list(map(entries, flips)) for flips in crop_config.crops(target.size, [file.size for file in references])]
    remarks = (*sample.remarks, *[NO_REFERENCES] * (len(references) < len(sample.references)))
    captions, shows = (sample.caption, *sample.variants), bool(references) and crop_config.sees_references
    return PlannedSample(sample.name, captions, sample.repeats, *target.size, sizes, remarks, shows_references=shows)
