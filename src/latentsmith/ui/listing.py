"""A dataset as training finds it. Only names are read at first, so a large one opens as fast as it can be listed."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from xxhash import xxh3_64_hexdigest

from latentsmith.data import captions, names
from latentsmith.data.dataset import Dataset, Labeller
from latentsmith.data.files import File, fold
from latentsmith.data.folders import ImageFiles
from latentsmith.data.records import Deferred, Item, Record, Remark, Sample, Skipped, Uncaptioned
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import open_filesystem
from latentsmith.files.text import well_formed
from latentsmith.ui.logs import modified
from latentsmith.ui.workspace import Workspace


@dataclass
class ListedImage:
    """A sample, or a file that is skipped. `image` is None if there is none to show, and `files` for a table's row."""

    name: str
    item: Item
    image: File | None
    files: ImageFiles | None

    @property
    def sidecars(self) -> list[File]:
        """Those of its caption files that are there now, best first."""
        known = self.files.sidecars if self.files else []
        return [each for each in known if os.path.lexists(each.path) and not each.is_folder()]

    def record(self) -> Record:
        """With the caption that is on the disk now."""
        if self.files and self.files.sidecars:
            return next(replace(self.files, sidecars=self.sidecars)())
        return next(self.item.read()) if isinstance(self.item, Deferred) else self.item

    def caption(self) -> str:
        return record.caption if isinstance(record := self.record(), Sample) else ""

    @cached_property
    def searched(self) -> str:
        """Its name and its caption, as they were first searched or last edited here."""
        return fold(f"{self.name}\n{self.caption()}")

    def read_again(self, *also: File) -> None:
        """`also` has caption files of its own, which may be newer than the listing."""
        assert self.files
        endings = names.caption_suffixes(self.files.extension)
        known = dict.fromkeys([*also, *self.files.sidecars])
        ranked = [each for ending in endings for each in known if names.has_suffix(each.name, (ending,))]
        self.files = replace(self.files, sidecars=list(dict.fromkeys(ranked)))
        self.item = self.record()
        vars(self).pop("searched", None)


class Listing:
    """`stamp` changes when a file is added, removed or replaced. The images within `archives` are not listed."""

    def __init__(
        self, workspace: Workspace, source: str, preprocessing: Preprocessing, most: int | None = None
    ) -> None:
        self.path, self.preprocessing = workspace.admit(source), preprocessing
        if not os.path.exists(self.path):
            raise LatentsmithError(f"There is no {source}. Check the path. The command line takes patterns.")
        self.folder = self.path if self.path.is_dir() else self.path.parent
        others = map(workspace.admit, filter(None, [*(preprocessing.references or ()), preprocessing.masks]))
        tops = [self.folder, *filter(os.path.isdir, others)]
        self._folders = [folder for top in tops for folder in workspace.walk(top)]
        self.stamp = self.stamp_now()
        self.images: dict[str, ListedImage] = {}
        self.archives: list[str] = []
        self.repeated: set[tuple[str, str]] = set()  # Names and reasons of rows that are skipped for an earlier one.
        self._labeller: Labeller | None = None
        root = File(*open_filesystem(self.folder))
        for unit in Dataset(self.path, preprocessing).units():
            self._labeller = unit.labeller
            for item in unit.items:
                self._add(workspace, root, item)
            if most and len(self.images) > most:
                raise LatentsmithError(
                    f"{source} has over {most:,} images, which is the most. Open a folder within it."
                )

    def _add(self, workspace: Workspace, root: File, item: Item) -> None:
        image, files, name = None, None, well_formed(item.name)
        if isinstance(item, Deferred):
            if not isinstance(item.read, ImageFiles):
                self.archives.append(name)
                return
            image, files, name = item.read.image, item.read, well_formed(item.read.name)
        elif isinstance(item, Sample | Uncaptioned):
            blobs = [item.blob, *(each.blob for each in item.references)]
            for file in (each for each in blobs if isinstance(each, File)):  # A table may name any file.
                if (
                    not file.path.startswith(f"{root.path}/")
                    or ".." in file.path
                    or "/." in file.path[len(root.path) :]
                ):
                    workspace.admit(file.path)
            image = item.blob if isinstance(item.blob, File) else None
            # A caption file may not be read for a table's blank row, or may cost the row its references.
            if image and isinstance(item, Uncaptioned) and item.reason.endswith(captions.OR_TRIGGER):
                kohya = None if item.fallback is None else (item.repeats, item.fallback)
                files = ImageFiles(name, image, [], kohya, self.preprocessing.caption_extension)
        elif names.has_suffix(name, names.IMAGES) and (root / item.name).is_file():
            image = root / item.name
        if isinstance(item, Skipped) and name in self.images:
            self.repeated.add((name, well_formed(item.reason)))
        elif not isinstance(item, Remark):
            self.images.setdefault(name, ListedImage(name, item, image, files))

    def stamp_now(self) -> str:
        return xxh3_64_hexdigest(repr(list(map(modified, self._folders))).encode())

    def named(self, name: str) -> ListedImage:
        if name not in self.images:
            raise LatentsmithError(f"{name} is no longer in {self.path}.")
        return self.images[name]

    def as_trained(self, record: Record) -> Sample | Skipped:
        """With its trigger, references and mask, even if it is left out or has no caption."""
        assert self._labeller
        reading = self.preprocessing.model_copy(update={"default_caption": self.preprocessing.default_caption or ""})
        return replace(self._labeller, preprocessing=reading, unwanted=()).finish(record)
