"""A dataset as training finds it. Only names are read at first, so a large one opens as fast as it can be listed."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from latentsmith.data import captions, names
from latentsmith.data.dataset import Dataset, Labeller
from latentsmith.data.files import File, fold
from latentsmith.data.records import Deferred, Item, Record, Remark, Sample, Skipped, Uncaptioned
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import open_filesystem
from latentsmith.files.text import well_formed
from latentsmith.ui.logs import modified
from latentsmith.ui.workspace import Workspace


@dataclass
class ListedImage:
    """A sample, or a file that is skipped. `image` is None if there is none to show."""

    name: str
    item: Item
    image: File | None

    @property
    def is_editable(self) -> bool:
        return self.image is not None and isinstance(self.item, Deferred | Uncaptioned)

    def record(self) -> Record:
        """With the caption that is on the disk now."""
        return next(self.item.read()) if isinstance(self.item, Deferred) else self.item

    def caption(self) -> str:
        return record.caption if isinstance(record := self.record(), Sample) else ""

    @cached_property
    def searched(self) -> str:
        """Its name and its caption, as they were first searched or last edited here."""
        return fold(f"{self.name}\n{self.caption()}")

    def read_from(self, path: Path) -> None:
        """Take the caption from that file, which may be newer than the listing."""
        vars(self).pop("searched", None)
        if (image := self.image) and path.exists():
            beside = [(path.name, File(image.filesystem, path.as_posix()))]
            self.item = Deferred(lambda: iter([captions.with_sidecars(self.name, image, beside, None, None)]))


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
        times = [modified(folder) for top in tops for folder in workspace.walk(top)]
        self.stamp = xxh3_64_hexdigest(repr(times).encode())
        self.images: dict[str, ListedImage] = {}
        self.archives: list[str] = []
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
        image, name = None, well_formed(item.name)
        if isinstance(item, Deferred) and item.is_large:
            self.archives.append(name)
            return
        if isinstance(item, Sample | Uncaptioned):
            blobs = [item.blob, *(each.blob for each in item.references)]
            for file in (each for each in blobs if isinstance(each, File)):  # A table may name any file.
                if (
                    not file.path.startswith(f"{root.path}/")
                    or ".." in file.path
                    or "/." in file.path[len(root.path) :]
                ):
                    workspace.admit(file.path)
            image = item.blob if isinstance(item.blob, File) else None
        elif isinstance(item, Deferred) or (names.has_suffix(name, names.IMAGES) and (root / item.name).is_file()):
            image = root / item.name
        if not isinstance(item, Remark):
            self.images.setdefault(name, ListedImage(name, item, image))

    def named(self, name: str) -> ListedImage:
        if name not in self.images:
            raise LatentsmithError(f"{name} is no longer in {self.path}.")
        return self.images[name]

    def as_trained(self, record: Record) -> Sample | Skipped:
        """With its trigger, references and mask, even if it is left out or has no caption."""
        assert self._labeller
        reading = self.preprocessing.model_copy(update={"default_caption": self.preprocessing.default_caption or ""})
        return replace(self._labeller, preprocessing=reading, unwanted=()).finish(record)
