"""`open_dataset`: any source as a stream of samples, with every file that was left out named."""

import inspect
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, cast

from latentsmith.compute.threads import map_ahead
from latentsmith.data import captions, images, layouts, left_out
from latentsmith.data.caption_transforms import PLACEHOLDER, transform_captions
from latentsmith.data.control_images import ControlImageFolder
from latentsmith.data.files import Blob, File, UnusableError
from latentsmith.data.folders import FolderWalk
from latentsmith.data.paths import corrected_path, refuse_windows_path
from latentsmith.data.patterns import locate, select
from latentsmith.data.records import Damaged, Deferred, Item, Record, Remark, Remarks, Sample, Skipped, WithoutCaption
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError, explain_os_errors, some
from latentsmith.files.paths import PathLike, open_filesystem
from latentsmith.files.text import well_formed
from latentsmith.redaction import without_secrets
from latentsmith.settings import Location, of_type

UNIT_ITEMS = 32


@dataclass(frozen=True)
class Labeller:
    """The step that gives each image its final captions, its references and its mask."""

    preprocessing: Preprocessing
    references: tuple[ControlImageFolder, ...]
    masks: ControlImageFolder | None
    pins_trigger: bool = True
    unwanted: Container[Blob] = field(default_factory=left_out.LeftOut)

    def finish(self, record: Record) -> Sample | Skipped:
        name, default = well_formed(record.name), captions.tidy(self.preprocessing.default_caption or "")
        if isinstance(record, Skipped):
            return replace(record, name=without_secrets(name), reason=without_secrets(well_formed(record.reason)))
        if record.blob in self.unwanted:
            return Skipped(name, left_out.REASON)
        if isinstance(record, Sample):
            given = [record.caption or default, *record.variants]
        elif record.fallback is not None:
            given = [default or captions.tidy(record.fallback)]
        elif self.preprocessing.default_caption is not None or captions.tidy(self.preprocessing.trigger or ""):
            given = [default]
        else:
            return WithoutCaption(name, well_formed(record.reason))
        caption, *variants = transform_captions(given, self.preprocessing, self.pins_trigger)
        matched = [each for folder in self.references for each in folder.find_all(name)]
        listed = {each.blob.identity for each in record.references if matched and isinstance(each.blob, File)}
        references = (
            *record.references,
            *(e for e in matched if not (listed and cast(File, e.blob).identity in listed)),
        )
        mask = self.masks.find(name) if self.masks else None
        remarks = [*map(well_formed, record.remarks), *layouts.doubts(name)]
        if len(given) > 1 and not self.preprocessing.caption_variants:
            remarks.append("Only the first of their captions is used, without --caption-variants")
        if PLACEHOLDER in caption:
            remarks.append(f"{PLACEHOLDER} is trained on as it is written, since there is no --trigger for it")
        if "|||" in caption:
            remarks.append("||| is trained on as it is written, without --keep-tokens-separator '|||'")
        unique = tuple(dict.fromkeys(remarks))
        return Sample(name, caption, record.blob, record.repeats, tuple(variants), references, mask, unique)


@dataclass(frozen=True)
class Unit:
    """A share of a dataset that can be sent to a worker, and read again in the same order: a tar, or some files."""

    items: tuple[Item, ...]
    labeller: Labeller
    is_large: bool = False

    def __iter__(self) -> Iterator[Sample | Skipped]:
        return map(self.labeller.finish, self.records())

    def records(self) -> Iterator[Record]:
        """As the files have them: with no trigger, default caption, or control images from other folders."""
        for item in self.items:
            yield from item.read() if isinstance(item, Deferred) else [item]


class Dataset:
    """Captioned images, to iterate over any number of times.

    Afterwards, `skipped` has the files that the pass left out, and `notes` says what else was not read or is doubtful.
    """

    def __init__(
        self, source: PathLike, preprocessing: Preprocessing, without: Iterable[str] = (), as_first_read: bool = False
    ) -> None:
        """`without` has other datasets' folders, which are not read even if they lie within this one.

        `as_first_read` is for a run that the first release began: it finds, leaves out and shuffles what that did.
        """
        self.source, self.preprocessing = corrected_path(os.fspath(source)), preprocessing
        self.name, self.as_first_read = without_secrets(self.source), as_first_read
        self.skipped: list[Skipped] = []
        self._remarks = Remarks()
        with self.reading():
            self._selection = select(self.source)
            self._metadata = self._open_metadata(preprocessing.metadata_file) if preprocessing.metadata_file else None
            references = tuple(
                ControlImageFolder.open(each, "--references", takes_several=True)
                for each in preprocessing.references or ()
            )
            masks = ControlImageFolder.open(preprocessing.masks, "--masks") if preprocessing.masks else None
            self.control_images = [*references, *filter(None, [masks])]
            others = [File(*open_filesystem(corrected_path(folder))) for folder in without]
            self._without = [each.folder for each in self.control_images] + others
        self._labeller = Labeller(preprocessing, references, masks, pins_trigger=not as_first_read)

    def _open_metadata(self, location: str) -> File:
        refuse_windows_path(location)
        if not (file := locate(corrected_path(location))).is_file():
            raise LatentsmithError(f"The --metadata-file {location} is not a file. Check the path.")
        if self._selection.archives:
            raise LatentsmithError(f"--metadata-file goes with a folder of images, and {self.source} is not one.")
        return file

    @property
    def notes(self) -> list[str]:
        return self._remarks.sentences()

    def reading(self) -> AbstractContextManager[None]:
        return explain_os_errors(f"read {self.source}")

    def __iter__(self) -> Iterator[Sample]:
        count = 0
        with self.reading():
            for checked in map_ahead(_check_decodes, self.scan()):
                if isinstance(checked, Skipped):
                    self.skipped.append(checked)
                else:
                    count += 1
                    yield checked
        self.refuse_damage(self.skipped)
        if not count and (not self.skipped or any(isinstance(item, WithoutCaption) for item in self.skipped)):
            raise self.nothing_usable(self.skipped)

    def scan(self) -> Iterator[Sample]:
        """The same pass without opening the images."""
        self.skipped, self._remarks = [], Remarks()
        with self.reading():
            for record in (record for unit in self.units() for record in unit):
                if isinstance(record, Sample):
                    self._remarks.add(record.name, record.remarks)
                    yield record
                elif isinstance(record, Remark):
                    self._remarks.add(record.name, [record.reason])
                else:
                    self.skipped.append(record)

    def units(self, part: int = 0, parts: int = 1) -> Iterator[Unit]:
        """The dataset in order. With `parts`, only every so many of its files, rows and tars."""
        small: list[Item] = []
        # Tars, samples and other files each take their own turns, or a sidecar after every tar would starve a part.
        turns: dict[tuple[bool, bool], Iterator[int]] = defaultdict(lambda: cycle(range(parts)))
        walk = FolderWalk(self._selection, self._without, self.preprocessing, self._metadata, self.as_first_read)
        with self.reading(), closing(walk):
            for item in walk:
                is_large = isinstance(item, Deferred) and item.is_large
                if next(turns[is_large, isinstance(item, Skipped)]) != part:
                    continue
                if small and (is_large or len(small) == UNIT_ITEMS):
                    yield Unit(tuple(small), self._labeller)
                    small = []
                if is_large:
                    yield Unit((item,), self._labeller, is_large=True)
                else:
                    small.append(item)
        if small:
            yield Unit(tuple(small), self._labeller)

    def refuse_damage(self, skipped: Iterable[Skipped]) -> None:
        """Fail if a pass met a tar or table that broke off: the samples it lost cannot even be named."""
        if damaged := [f"{item.name} {item.reason}" for item in skipped if isinstance(item, Damaged)]:
            raise LatentsmithError(f"In {self.source}: {some(damaged)}. Fix or remove it, and run the command again.")

    def nothing_usable(self, skipped: list[Skipped]) -> LatentsmithError:
        """The error for a pass that gave no samples."""
        if count := sum(isinstance(item, WithoutCaption) for item in skipped):
            endings = self.preprocessing.caption_extension or ".txt, .caption or .json"
            others = some((f"{s.name} {s.reason}" for s in skipped if not isinstance(s, WithoutCaption)), 3)
            is_class = getattr(self.preprocessing, "is_regularisation", False)
            return LatentsmithError(
                f"No captions found for the {count} image(s) in {self.source}. Looked for a {endings} "
                "file beside each, and in metadata.jsonl, metadata.csv or metadata.parquet. "
                "Add captions, as `latentsmith caption` does, or give every image the same one with "
                f'--{"regularisation-caption" if is_class else "trigger"} "WORDS".' + f" Also, {others}." * bool(others)
            )
        if skipped:
            reasons = some(f"{item.name} {item.reason}" for item in skipped)
            return LatentsmithError(f"No usable images in {self.source}: {reasons}.")
        return LatentsmithError(f"No images in {self.source}. Looked in it and its folders, and in tables and tars.")


def open_dataset(source: PathLike, *, trigger: str | None = None, **preprocessing: Any) -> Dataset:
    """Open a folder, a table, a tar, a glob or brace pattern, or an fsspec URL.

    `trigger` is added to every caption that lacks it, and is the whole caption of an image that has none. The other
    keywords are the fields of `Preprocessing`.
    """
    return Dataset(of_type(Location, "source", source), Preprocessing.given(trigger=trigger, **preprocessing))


# Not a `command`: nothing is read until the caller iterates, so there is no job for `on_event` or `stop`.
_SOURCE = inspect.signature(open_dataset).parameters["source"]
_KEYWORDS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
    for name, field in Preprocessing.model_fields.items()
]
vars(open_dataset)["__signature__"] = inspect.Signature([_SOURCE, *_KEYWORDS], return_annotation=Dataset)


def _check_decodes(sample: Sample) -> Sample | Skipped:
    try:
        images.decode(sample.read(), at_least=(1, 1))
    except UnusableError as error:
        return Skipped(sample.name, str(error))
    return sample
