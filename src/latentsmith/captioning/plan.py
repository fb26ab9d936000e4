"""Which images need a caption, and the file in which training will find it."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from latentsmith.captioning.settings import CaptionSettings
from latentsmith.data import layouts, left_out, names
from latentsmith.data.dataset import Dataset
from latentsmith.data.files import File, fold
from latentsmith.data.patterns import select
from latentsmith.data.records import Deferred, Record, Remark, Remarks, Sample, Skipped
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop
from latentsmith.files.paths import is_url, nearest_folder
from latentsmith.files.text import well_formed

MAX_NAME_BYTES = 255 - len("..01234567.partial")  # What most disks allow, less what a scratch name adds.
IS_ARCHIVE = "holds its images inside it, where no caption can be written; unpack it"
IN_TABLE = "Not replaced, since their captions are in a table"
IS_LINK = "Not replaced, since their caption files are links to what others may read; remove the links"
IS_EMPTY = "Left with their empty caption files; remove those, or give --overwrite"


class CaptionTask(NamedTuple):
    name: str
    image: File
    target: Path


@dataclass
class CaptionPlan:
    dataset: Dataset
    tasks: list[CaptionTask] = field(default_factory=list)
    kept: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    remarks: Remarks = field(default_factory=Remarks)

    def keep(self, name: str, remark: str | None = None) -> None:
        self.kept += 1
        self.remarks.add(name, filter(None, [remark]))


class CaptionFolder:
    """The names in one folder."""

    def __init__(self, folder: File, extension: str | None) -> None:
        files, self._ending = folder.children()[0], extension or ".txt"
        images = [name for name in files if names.has_suffix(name, names.IMAGES)]
        self._claims = Counter(fold(each) for name in images for each in (name, names.stem(name)))
        self._sidecars = names.Sidecars(files, self._ending)

    def caption_name(self, image: str) -> str:
        """The file that is read first for this image, and for no other: `a.jpg.txt`, where there is an `a.png` too."""
        stem = names.stem(image)
        is_shared = self._claims[fold(stem)] > 1
        present = self._sidecars.claim(image)
        own = (name for name in present if not is_shared or fold(name) == fold(image + self._ending))
        return next(own, (image if is_shared else stem) + self._ending)


def plan_captions(settings: CaptionSettings) -> CaptionPlan:
    """One pass of the walk that training makes. No image is opened."""
    dataset, root = _open(settings)
    plan, extension = CaptionPlan(dataset), dataset.preprocessing.caption_extension
    listing = lru_cache(maxsize=16)(lambda folder: CaptionFolder(folder, extension))
    unwanted = left_out.LeftOut()

    def add(record: Record, is_from_file: bool) -> None:
        name = well_formed(record.name)
        if isinstance(record, Remark):
            plan.remarks.add(name, [record.reason])
        elif isinstance(record, Skipped):
            plan.skipped.append(replace(record, name=name, reason=well_formed(record.reason)))
        elif record.blob in unwanted:
            plan.skipped.append(Skipped(name, left_out.REASON))
        elif isinstance(record, Sample) and not (settings.overwrite and is_from_file):
            plan.keep(name, IN_TABLE if settings.overwrite else None if record.caption else IS_EMPTY)
        elif not (isinstance(image := record.blob, File) and Path(image.path).is_relative_to(root.path)):
            plan.skipped.append(Skipped(name, "has no caption, and is not a file within the source"))
        else:
            target = Path(image.path).with_name(listing(image.parent).caption_name(image.name))
            if len(os.fsencode(target.name)) > MAX_NAME_BYTES:
                plan.skipped.append(Skipped(name, "has too long a name for a caption file; shorten it"))
            elif os.path.isdir(target):
                plan.skipped.append(Skipped(name, f"has a folder where {well_formed(target.name)} would go"))
            elif os.path.lexists(target) and not settings.overwrite:
                plan.keep(name, IS_EMPTY)
            elif os.path.islink(target):
                plan.keep(name, IS_LINK)
            else:
                plan.tasks.append(CaptionTask(name, image, target))
                plan.remarks.add(name, (doubt.replace("Trained on", "Captioned") for doubt in layouts.doubts(name)))

    with dataset.reading():
        for item in (item for unit in dataset.units() for item in unit.items):
            check_stop()
            if not isinstance(item, Deferred):
                add(item, is_from_file=False)
            elif item.is_large:
                plan.skipped.append(Skipped(well_formed(item.name), IS_ARCHIVE))
            else:
                add(next(item.read()), is_from_file=True)
    dataset.refuse_damage(plan.skipped)
    # A table may list an image twice. `a_before.jpg` goes first, since it is no sample once only `a.jpg` has a caption.
    unique = {task.target: task for task in plan.tasks}.values()
    plan.tasks = sorted(unique, key=lambda task: not layouts.doubts(task.name))
    for target in {task.target.parent: task.target for task in plan.tasks}.values():
        nearest_folder(target)
    return plan


def _open(settings: CaptionSettings) -> tuple[Dataset, File]:
    """And the folder that the source is in."""
    why = "Captions are written beside images on this machine."
    if is_url(settings.source):
        raise LatentsmithError(f"{settings.source} is a URL. {why} Download them, and give their folder.")
    preprocessing = Preprocessing.given(**settings.model_dump(include={"caption_extension", "references", "masks"}))
    if names.has_suffix(preprocessing.caption_extension or "", (".json",)):
        raise LatentsmithError("Captions are written as plain text. Give another --caption-extension than .json.")
    dataset = Dataset(settings.source, preprocessing)
    with dataset.reading():
        selection = select(dataset.source)
    for path in selection.archives:
        if names.has_suffix(path, names.TARS):
            raise LatentsmithError(f"{path} is a tar. {why} Unpack it, and give its folder.")
        kind = "is a table" if names.has_suffix(path, (*names.TABLES, ".json")) else "is not an image"
        raise LatentsmithError(f"{path} {names.why_not_read(path, kind)}. {why} Give the folder that they are in.")
    return dataset, selection.root
