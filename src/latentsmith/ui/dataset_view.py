"""A dataset as one visit to its page shows it: the findings about each image, and the filters that follow from them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from latentsmith.data import left_out
from latentsmith.data.crops import CropConfig
from latentsmith.data.files import File, fold
from latentsmith.data.records import Item, Sample, Skipped, Uncaptioned
from latentsmith.preflight.flags import ImageFlag, flags_of
from latentsmith.preflight.summary import USUAL_MULTIPLE, USUAL_RESOLUTION
from latentsmith.ui.jobs import Job
from latentsmith.ui.listing import ListedImage, Listing

MAX_REREAD = 1000  # Of the captions that a check found empty, which may have been written since.


class ImageFilter(NamedTuple):
    label: str
    names: list[str]
    is_doubt: bool = True


class ImageCard(NamedTuple):
    """`trained` is its caption with the trigger, and `controls` has each reference and mask, after its role."""

    listed: ListedImage
    image: Path | None
    caption: str
    trained: str
    controls: list[tuple[str, Path]]
    remarks: list[str]
    is_out: bool
    is_editable: bool
    is_skipped: bool
    needs_caption: bool


@dataclass
class DatasetView:
    """`check` is the latest that finished, of this dataset with these settings."""

    listing: Listing
    check: Job | None
    _left_out: left_out.LeftOut = field(default_factory=left_out.LeftOut)

    def _own(self, words: str) -> str:
        """A check of a kohya project has its regularisation images too, so each name begins with its dataset's."""
        return words.replace(f"{self.listing.path}/", "")

    @cached_property
    def _flags(self) -> list[ImageFlag]:
        flags = flags_of(self.check.result) if self.check else []
        return [
            flag._replace(remarks={self._own(name): remark for name, remark in flag.remarks.items()})
            for flag in flags
            if flag.is_doubt and flag.key != "no-caption"  # That is read from the files, and so is never stale.
        ]

    @cached_property
    def _unusable(self) -> dict[str, str]:
        skipped = self.check.result["skipped"] if self.check else []
        found = ((self._own(each["name"]), each["reason"]) for each in skipped if each["reason"] != left_out.REASON)
        reasons = dict(each for each in found if each not in self.listing.repeated)
        listed = self.listing.images.values()
        return reasons | {each.name: each.item.reason for each in listed if isinstance(each.item, Skipped)}

    @cached_property
    def crops(self) -> str:
        usual = CropConfig.of(self.listing.preprocessing, USUAL_RESOLUTION, USUAL_MULTIPLE, takes_references=True)
        return json.dumps(self.check.result["crops"][0] if self.check else usual.identity(), separators=(",", ":"))

    @cached_property
    def filters(self) -> dict[str, ImageFilter]:
        """By their keys. Duplicates are side by side, and what is skipped comes last."""
        images, unusable = self.listing.images, self._unusable
        emptied = map(self._own, self.check.result["missing_captions"][:MAX_REREAD] if self.check else [])
        bare = {name for name, each in images.items() if _is_bare(each.item)}
        bare |= {name for name in emptied if name in images and name not in bare and not images[name].caption()}
        out = [name for name, each in images.items() if self.is_out(each)]
        return {
            "": ImageFilter("All", sorted(images, key=lambda name: (name in unusable, name)), is_doubt=False),
            "no-caption": ImageFilter("No caption", sorted(bare.difference(unusable, out))),
            **{
                f.key: ImageFilter(f.label or f.openings[0], [n for n in f.remarks if n in images]) for f in self._flags
            },
            "skipped": ImageFilter("Skipped", [name for name in images if name in unusable]),
            "left-out": ImageFilter("Left out", out, is_doubt=False),
        }

    def is_out(self, listed: ListedImage) -> bool:
        return listed.image in self._left_out

    def chosen(self, key: str, words: str) -> list[ListedImage]:
        """Those of a filter whose name or caption has the words."""
        names = self.filters[key].names if key in self.filters else []
        listed, wanted = [self.listing.images[name] for name in names], fold(words)
        return [each for each in listed if not wanted or wanted in each.searched]

    def card(self, listed: ListedImage) -> ImageCard:
        record = listed.record()
        trained, controls = self.listing.as_trained(record), list[tuple[str, Any]]()
        total = self.check.result["samples"] if self.check else 0
        own = (flag for flag in self._flags if listed.name in flag.remarks)
        # What is true of every image is said by its filter, and would only hide them.
        remarks = [
            self._own(flag.remarks[listed.name].text)
            for flag in own
            if flag.key == "duplicate" or len(flag.remarks) < total
        ]
        if reason := record.reason if isinstance(record, Skipped) else self._unusable.get(listed.name):
            remarks.insert(0, f"Skipped: {reason}")
        if isinstance(trained, Sample):
            controls = [*(("reference", each) for each in trained.references), ("mask", trained.mask)]
        return ImageCard(
            listed,
            Path(listed.image.path) if listed.image else None,
            record.caption if isinstance(record, Sample) else "",
            trained.caption if isinstance(trained, Sample) else "",
            [(role, Path(each.blob.path)) for role, each in controls if each and isinstance(each.blob, File)],
            remarks,
            self.is_out(listed),
            bool(listed.files),
            bool(reason),
            isinstance(record, Uncaptioned) and record.fallback is None and not self.listing.preprocessing.trigger,
        )


def _is_bare(item: Item) -> bool:
    return isinstance(item, Uncaptioned) or (isinstance(item, Sample) and not item.caption)
