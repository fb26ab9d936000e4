"""How a sample's images are cut: its target at each resolution, mirrored or not, and its references."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from latentsmith.data.buckets import Buckets, Crop
from latentsmith.data.files import UnusableError
from latentsmith.data.settings import Preprocessing

Size = tuple[int, int]
# Black Forest Labs' limits for a reference.
REFERENCE_AREA, MIN_REFERENCE_SIDE, MAX_REFERENCE_ASPECT = 1024**2, 64, 8


def check_reference(size: Size) -> None:
    if min(size) < MIN_REFERENCE_SIDE or max(size) > MAX_REFERENCE_ASPECT * min(size):
        raise UnusableError(
            f"is {size[0]}x{size[1]}, and a reference needs sides of {MIN_REFERENCE_SIDE} pixels or more, "
            f"with neither over {MAX_REFERENCE_ASPECT} times the other"
        )


def reference_crop(size: Size, multiple: int, target: Size | None = None) -> Crop:
    """Shrink to the limit, or resize to the area of `target`; then trim each side to a multiple."""
    scale = math.sqrt((math.prod(target) if target else REFERENCE_AREA) / math.prod(size))
    width, height = (max(round(side * scale), multiple) if target else int(side * min(scale, 1)) for side in size)
    spare_x, spare_y = width % multiple, height % multiple
    return Crop((width, height), spare_x // 2, spare_y // 2, (width - spare_x, height - spare_y))


def stretched_crop(size: Size, multiple: int, target: Size) -> Crop:
    """Resize to the area of `target`, with each side at the nearest multiple. Nothing is trimmed."""
    ratio = size[0] / size[1]
    across = math.sqrt(math.prod(target) * ratio)
    width, height = (max(round(side / multiple), 1) * multiple for side in (across, across / ratio))
    return Crop((width, height), 0, 0, (width, height))


@dataclass(frozen=True)
class CropConfig:
    """The settings that decide a sample's crops, and whether its captions are encoded with those of its references."""

    buckets: tuple[Buckets, ...]
    flip: bool = False
    match_target_size: bool = False
    takes_references: bool = False
    scales_references: bool = False  # They then always match their target's size.
    sees_references: bool = False

    @classmethod
    def of(cls, preprocessing: Preprocessing, resolution: int, multiple: int, takes_references: bool) -> Self:
        """`resolution` is the default."""
        sides = preprocessing.resolution or [resolution]
        buckets = tuple(Buckets(side, multiple, preprocessing.square) for side in sides)
        return cls(buckets, preprocessing.flip, preprocessing.match_target_size, takes_references)

    def identity(self) -> dict[str, Any]:
        """It names a dataset's pin in the store, so what format 1 did not have is there only if it is set."""
        later = ("scales_references", "sees_references")
        return {name: value for name, value in asdict(self).items() if value or name not in later}

    def crops(self, target: Size, references: Sequence[Size]) -> list[list[list[Crop]]]:
        """For each resolution, and each way round: the crop of the target, and then of each reference."""
        plain = [[b.crop(*target), *(self._reference(b, target, size) for size in references)] for b in self.buckets]
        return [[crops] + [[replace(crop, flip=True) for crop in crops]] * self.flip for crops in plain]

    def largest(self, target: Size, references: Sequence[Size]) -> list[Crop]:
        """Those that a page shows: at the largest resolution, and not mirrored."""
        return max((ways[0] for ways in self.crops(target, references)), key=lambda crops: crops[0].size)

    def _reference(self, buckets: Buckets, target: Size, size: Size) -> Crop:
        crop = buckets.crop(*target)
        is_same_shape = math.isclose(size[0] * target[1], size[1] * target[0], rel_tol=0.005)
        if (self.match_target_size or self.scales_references) and is_same_shape and not buckets.square:
            return crop  # The two halves of an edit then line up, pixel for pixel.
        if self.scales_references:
            return stretched_crop(size, buckets.multiple, crop.size)
        return reference_crop(size, buckets.multiple, crop.size if self.match_target_size else None)
