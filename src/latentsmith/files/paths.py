"""Paths and URLs: where a file is, and whether it can be written."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from rich.filesize import decimal

from latentsmith.errors import LatentsmithError
from latentsmith.extras import install_command
from latentsmith.files.atomic import refuse_unfinished
from latentsmith.files.urls import refuse_redacted

PathLike = str | os.PathLike[str]
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
MAX_NAME_BYTES = 120  # Of the 255 that a file's name may have.


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentsmith"


def is_url(location: PathLike) -> bool:
    """One letter is a Windows drive, and not a protocol."""
    return bool(re.match(r"([a-z][\w+.-]+::)*[a-z][\w+.-]+://", os.fspath(location), re.IGNORECASE))


def absolute(location: PathLike) -> str:
    """A spelling of a path or URL that means the same from any working folder."""
    return os.fspath(location) if is_url(location) else os.path.abspath(os.path.expanduser(location))


def local_path(location: PathLike, flag: str) -> Path:
    if is_url(location):
        raise LatentsmithError(f"{flag} must be on this machine, and {location} is a URL.")
    refuse_unfinished(path := Path(absolute(location)))
    return path


def file_stem(name: str, step: int | None = None) -> str:
    """Such as `cat-step000400`. It is safe on every system, in a URL, and in A1111's `<lora:NAME:1>`."""
    safe = re.sub(r"[^\w.-]+", "-", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip("-.")
    return (safe or "lora") + ("" if step is None else f"-step{step:06d}")


def nearest_folder(path: Path) -> Path:
    """The folder that a new file or folder would be made under. Fails now, and not after the work, if it cannot be."""
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        cause = "it is read-only" if folder.is_dir() else "it is a file"
        raise LatentsmithError(f"Cannot write {path}: {folder} is not a folder that can be written to, as {cause}.")
    return folder


def check_room(path: Path, size: int, what: object, advice: str) -> None:
    """For `size` more bytes at `path`."""
    if size > (free := shutil.disk_usage(nearest_folder(Path(os.path.realpath(path)))).free):
        raise LatentsmithError(f"{what} needs {decimal(size)}, and its disk has {decimal(free)} free. {advice}")


def open_filesystem(location: PathLike, **options: Any) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    if not is_url(location):
        return LocalFileSystem(), Path(absolute(location)).as_posix()
    refuse_redacted(os.fspath(location))
    try:
        filesystem, path = fsspec.url_to_fs(os.fspath(location), **options)
    except ImportError as error:
        is_s3 = os.fspath(location).startswith("s3")
        advice = f"Run: {install_command('s3')}" if is_s3 else str(error)
        raise LatentsmithError(f"Reading {location} needs a package that is not installed. {advice}") from error
    except Exception as error:  # Each kind of file system has errors of its own.
        raise LatentsmithError(f"Cannot open {location}: {error}.") from error
    return filesystem, path


def is_local(filesystem: Any) -> bool:
    return isinstance(filesystem, LocalFileSystem)
