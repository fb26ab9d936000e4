"""What a dataset yields."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from PIL import Image

from latentsmith.data import images
from latentsmith.data.files import Blob, UnusableError
from latentsmith.errors import LatentsmithError


@dataclass(frozen=True)
class ControlImage:
    """A reference or a mask."""

    name: str
    blob: Blob = field(repr=False)


@dataclass(frozen=True)
class Sample:
    """An image and its caption. `variants` are its other captions."""

    name: str
    caption: str
    blob: Blob = field(repr=False)
    repeats: int = 1
    variants: tuple[str, ...] = ()
    references: tuple[ControlImage, ...] = ()
    mask: ControlImage | None = None
    remarks: tuple[str, ...] = field(default=(), repr=False, compare=False)  # Each as the reason of a `Remark`.

    def read(self) -> bytes:
        return self.blob.read(images.MAX_BYTES)

    def image(self) -> Image.Image:
        """The image: upright, in sRGB, at full size."""
        try:
            return images.decode(self.read())
        except UnusableError as error:
            raise LatentsmithError(f"{self.name} {error}.") from error


@dataclass(frozen=True)
class Uncaptioned:
    """An image that needs a default caption, its kohya folder's `fallback` or a trigger to become a sample."""

    name: str
    reason: str
    blob: Blob
    repeats: int = 1
    references: tuple[ControlImage, ...] = ()
    fallback: str | None = None
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Skipped:
    """A file or row that is left out, and why."""

    name: str
    reason: str


@dataclass(frozen=True)
class Damaged(Skipped):
    """A tar or table that broke off part-way, so that an unknown number of samples is lost."""


@dataclass(frozen=True)
class WithoutCaption(Skipped):
    """An uncaptioned image, where no trigger was given."""


@dataclass(frozen=True)
class Remark(Skipped):
    """Something to say about a file that costs no sample. `reason` is the heading of a list of such files."""


class Remarks:
    """A count of the files that each remark is about, and the first of their names."""

    SHOWN = 3

    def __init__(self) -> None:
        self._counts, self._names = Counter[str](), defaultdict[str, list[str]](list)

    def add(self, name: str, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._counts[reason] += 1
            self._names[reason] += [name] * (self._counts[reason] <= self.SHOWN)

    def sentences(self, shown: Callable[[str], str] = str) -> list[str]:
        """`shown` gives a file's whole name."""
        more = {reason: f" and {n - self.SHOWN:,} more" * (n > self.SHOWN) for reason, n in self._counts.items()}
        return [f"{reason}: {', '.join(map(shown, self._names[reason]))}{more[reason]}." for reason in more]


Record = Sample | Uncaptioned | Skipped


@dataclass(frozen=True)
class Deferred:
    """Records that have not been read yet: one image's, or if `is_large`, a whole archive's."""

    read: Callable[[], Iterator[Record]]
    is_large: bool = False
    name: str = ""  # An archive's.


Item = Record | Deferred
