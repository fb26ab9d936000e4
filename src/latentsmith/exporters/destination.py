"""Whether an export may be written where it was asked for. Nothing that is not an earlier export is replaced."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.source import Source
from latentsmith.runtime.files import nearest_folder


def check_destination(out: Path, source: Source, size: int, is_earlier_export: Callable[[Path], bool]) -> None:
    """Fail now, and not after the work. An earlier export stays until the new one is whole, so frees no room."""
    place = out.resolve()
    for each in source.inputs:
        if each.resolve().is_relative_to(place) or (out.exists() and out.samefile(each)):
            raise LatentsmithError(f"Writing {out} would replace {each}, which it is made from. Choose another --out.")
    is_empty = out.is_dir() and not any(out.iterdir())
    if os.path.lexists(out) and not is_empty and not is_earlier_export(out):
        raise LatentsmithError(
            f"{out} exists, and is not just an earlier export of this kind. Remove it, or choose another --out."
        )
    if size > (free := shutil.disk_usage(nearest_folder(out)).free):
        raise LatentsmithError(
            f"{out} needs {size / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free. "
            "Make room, or choose another --out or a smaller --dtype."
        )
