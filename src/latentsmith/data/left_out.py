"""The list, in a folder of images, of those that are not to be trained on. It has a file's name on each line."""

import os
import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from latentsmith.data.files import File, fold
from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import is_local
from latentsmith.files.text import decode_text, well_formed

LIST = ".latentsmith-left-out"
REASON = f"is left out, by the {LIST} beside it"


def listed_in(folder: Path) -> list[str]:
    if not os.path.isfile(path := folder / LIST):
        return []
    try:
        return [name for line in decode_text(path.read_bytes()).split("\n") if (name := line.removesuffix("\r"))]
    except ValueError as error:
        raise LatentsmithError(f"{path} {error}.") from error


@dataclass(frozen=True)
class LeftOut:
    """Each worker reads a list once for each `visit`, so that none is stale."""

    visit: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __contains__(self, image: object) -> bool:
        if not (isinstance(image, File) and is_local(image.filesystem)):
            return False
        return fold(well_formed(image.name)) in _folded(self, image.parent.path)


@lru_cache(maxsize=256)
def _folded(_: LeftOut, folder: str) -> frozenset[str]:
    return frozenset(map(fold, listed_in(Path(folder))))
