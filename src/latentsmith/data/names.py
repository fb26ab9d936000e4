"""What a file's name says about it."""

import posixpath
import re
from collections.abc import Iterable

from latentsmith.data.files import fold

PICTURES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".tga", ".psd", ".ppm", ".pgm", ".pbm", ".pnm", ".qoi"),
)
CAPTIONS = (".txt", ".caption", ".json")  # In order of preference.
TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# What operating systems and other trainers leave beside pictures.
CLUTTER = {"thumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "_latent_cache", "_t_e_cache", "_controls"}


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes)


def is_clutter(name: str) -> bool:
    is_hidden = name.startswith("._") or (name.startswith(".") and not has_suffix(name, PICTURES + CAPTIONS))
    return is_hidden or name.lower() in CLUTTER or has_suffix(name, (".npz",))


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def kohya_folder(name: str) -> tuple[int, str] | None:
    """The repeats and fallback caption of a folder like `10_sks dog`.

    A year (`2024_trip`), a numbering (`01_intro`) and a camera's folder (`100_FUJI`) are not repeats.
    """
    match = re.fullmatch(r"(?![0-9]{3}_[A-Z0-9_]{4}$)([1-9][0-9]{0,2})_(.+)", name)
    return (int(match[1]), match[2].strip()) if match else None


class Sidecars:
    """The caption files among some names. Remembers which were claimed, so that the rest can be reported."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        self.unclaimed: set[str] = set()
        for name in names:
            if has_suffix(name, CAPTIONS):
                self._by_stem.setdefault(fold(stem(name)), []).append(name)
                self.unclaimed.add(name)

    def claim(self, picture: str) -> list[str]:
        """The picture's caption files, best first: `a.jpg.txt` before `a.txt`, and `.txt` before `.json`."""
        found = []
        for wanted in (picture, stem(picture)):
            near = self._by_stem.get(fold(wanted), [])
            exact = [name for name in near if stem(name) == wanted]
            found += exact or near
        self.unclaimed.difference_update(found)
        return sorted(found, key=lambda name: CAPTIONS.index(posixpath.splitext(name)[1].lower()))
