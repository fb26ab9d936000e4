"""Where files live, and writing them so that a kill leaves the old one or the new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from latentsmith.errors import LatentsmithError, explain_os_errors

PathLike = str | os.PathLike[str]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentsmith"


def is_url(location: PathLike) -> bool:
    return "://" in os.fspath(location)


def absolute(location: PathLike) -> str:
    """A spelling of a path or URL that means the same from any working folder."""
    return os.fspath(location) if is_url(location) else os.path.abspath(os.path.expanduser(location))


def local_path(location: PathLike, flag: str) -> Path:
    if is_url(location):
        raise LatentsmithError(f"{flag} must be on this machine, and {location} is a URL.")
    return Path(absolute(location))


def nearest_folder(path: Path) -> Path:
    """The folder that a new file or folder would be made under. Fails now, and not after the work, if it cannot be."""
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise LatentsmithError(f"Cannot write {path}: {folder} is not a folder that can be written to.")
    return folder


def open_filesystem(location: PathLike) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    if not is_url(location):
        return LocalFileSystem(), Path(absolute(location)).as_posix()
    try:
        filesystem, path = fsspec.url_to_fs(os.fspath(location))
    except ImportError as error:
        is_s3 = os.fspath(location).startswith("s3")
        advice = "In the latentsmith checkout, run: pip install '.[s3]'" if is_s3 else str(error)
        raise LatentsmithError(f"Reading {location} needs a package that is not installed. {advice}") from error
    except Exception as error:  # Each kind of file system has errors of its own.
        raise LatentsmithError(f"Cannot open {location}: {error}.") from error
    return filesystem, path


def is_local(filesystem: Any) -> bool:
    return isinstance(filesystem, LocalFileSystem)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write a file or folder at, and give it its real name once it is whole and on disk."""
    path = path.resolve() if path.is_symlink() else path  # The link stays, and what it leads to is replaced.
    scratch, old = (path.with_name(f".{path.name}.{state}") for state in ("partial", "old"))
    with explain_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)
        try:
            yield scratch
            for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
                if file.is_file():
                    with file.open("rb+") as stream:
                        os.fsync(stream.fileno())
            if scratch.is_dir() and path.exists():  # A folder cannot be renamed over another.
                remove(old)
                path.rename(old)
            scratch.replace(path)
            remove(old)
        finally:
            remove(scratch)


def write_atomically(path: Path, data: str | bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
