"""Models in a bucket, or behind any fsspec URL, copied to this machine one file at a time as stages need them."""

import hashlib
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.files import atomic, cache_home, open_filesystem, write_atomically
from latentsmith.runtime.memo import listed_stamp
from latentsmith.runtime.progress import note
from latentsmith.weights.repository import Repository

NOTED_BYTES = 10**8


class Remote(Repository):
    """With `only`, just that file of the folder is looked for."""

    def __init__(self, url: str, downloads: Path | None, only: str | None = None) -> None:
        self.name = url.rstrip("/")
        self._filesystem, root = open_filesystem(url)
        self._root = root.rstrip("/")
        self._folder = (downloads or cache_home() / "models") / hashlib.sha256(self.name.encode()).hexdigest()[:32]
        self._filesystem.invalidate_cache()
        with explain_os_errors(f"read {url}/{only}" if only else f"read {url}"):
            if only:
                listing = {f"{self._root}/{only}": self._filesystem.info(f"{self._root}/{only}")}
            else:
                listing = self._filesystem.find(self._root, maxdepth=2, detail=True)
        relative = {path.removeprefix(f"{self._root}/"): info for path, info in listing.items()}
        self._details = {file: info for file, info in relative.items() if not {"", ".."} & set(file.split("/"))}
        if not self._details:
            raise LatentsmithError(f"There is no model folder at {url}. Check the address and the credentials.")

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(self._details)

    def fetch(self, file: str) -> Path:
        path, info = self._folder / file, self._details[file]
        record, stamp = path.with_name(f".{path.name}.version"), listed_stamp(info)
        with explain_os_errors(f"download {self.name}/{file}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):  # Several workers on one machine share one copy.
                if not (stamp and path.exists() and record.exists() and record.read_text() == stamp):
                    if (info["size"] or 0) > NOTED_BYTES:
                        note(f"Downloading {self.name}/{file}")
                    with atomic(path) as scratch:
                        self._filesystem.get_file(f"{self._root}/{file}", str(scratch))
                    write_atomically(record, stamp or "")
        return path
