"""The file that says what an export holds, what it was made from and how it was checked. It needs no coremltools."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Self

import xxhash
from pydantic import AfterValidator, BaseModel, model_validator

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.files import write_atomically

FORMAT = 1
MANIFEST, CHECKS, PIPELINE, RESOURCES = "coreml.json", "checks", "pipeline", "Resources"
VOCABULARY = ("vocab.json", "merges.txt")
Size = tuple[int, int]


def _inside(name: str) -> str:
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{name} is outside the export")
    return name


Name = Annotated[str, AfterValidator(_inside)]


class Model(BaseModel):
    """One network at one size, or at every size. `check` is the file of its inputs and of PyTorch's results."""

    name: str
    size: Size | None
    packages: list[Name]
    compiled: list[Name]
    check: Name | None
    bits_per_weight: float

    @property
    def label(self) -> str:
        return f"{self.name} at {self.size[0]}x{self.size[1]}" if self.size else self.name


class Variant(BaseModel):
    size: Size
    folder: Name


class Latents(BaseModel):
    """The decoder takes `pixel_shuffle(latents / scale + shift, patch)`."""

    scale: list[float]
    shift: list[float]
    patch: int


class Manifest(BaseModel):
    """`recipe` is a digest of all the weights, configs and options. `files` has the checksum of each file."""

    format: int = FORMAT
    source: dict[str, Any]
    recipe: str
    options: dict[str, Any]
    variants: list[Variant]
    models: list[Model]
    latents: Latents | None
    files: dict[Name, str]
    verdict: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        sizes = {variant.size for variant in self.variants}
        if not sizes or "layout" not in self.options or any(model.size not in (None, *sizes) for model in self.models):
            raise ValueError("its sizes or options are incomplete")
        return self

    def models_at(self, size: Size) -> list[Model]:
        return [model for model in self.models if model.size in (None, size)]

    def folder_of(self, model: Model) -> str:
        return next(variant.folder for variant in self.variants if model.size in (None, variant.size))

    def write(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST, self.model_dump_json(indent=2) + "\n")


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_export(folder):
        raise LatentsmithError(f"{folder} is not a Core ML export. Make one with `latentsmith export --to coreml`.")
    with explain_os_errors(f"read {path}"):
        data = path.read_bytes()
    try:
        if (found := json.loads(data)["format"]) > FORMAT:
            raise LatentsmithError(f"{path} has format {found}, and this latentsmith reads {FORMAT}. Upgrade it.")
        return Manifest.model_validate_json(data)
    except (ValueError, KeyError, TypeError) as error:
        raise LatentsmithError(f"{path} is damaged. Remove {folder}, and export the model again.") from error


def checksums(folder: Path) -> dict[str, str]:
    """Of each file that was written. A package's own manifest is left out, since Xcode rewrites it."""
    by_file: dict[object, str] = {}  # Linked files are read once.
    found = {}
    for name in sorted(_files(folder)):
        if name != MANIFEST and not name.endswith(".mlpackage/Manifest.json"):
            found[name] = _checksum(folder / name, by_file)
    return found


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    by_file: dict[object, str] = {}
    return [
        name
        for name, checksum in manifest.files.items()
        if not (folder / name).is_file() or _checksum(folder / name, by_file) != checksum
    ]


def holds_only_an_export(folder: Path) -> bool:
    """Whether replacing it would lose nothing that an export did not put there."""
    if not is_export(folder):
        return False
    manifest = read_manifest(folder)
    whole = {
        PurePosixPath(variant.folder, name)
        for variant in manifest.variants
        for model in manifest.models_at(variant.size)
        for name in (*model.packages, *(f"{RESOURCES}/{each}" for each in (*model.compiled, *VOCABULARY)))
    }
    paths = (PurePosixPath(name) for name in _files(folder) if name not in (MANIFEST, *manifest.files))
    return all(path.name == ".DS_Store" or not whole.isdisjoint([path, *path.parents]) for path in paths)


def size_on_disk(folder: Path) -> int:
    return sum({_identity(folder / name): (folder / name).stat().st_size for name in _files(folder)}.values())


def _files(folder: Path) -> Iterator[str]:
    return (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _identity(path: Path) -> object:
    return path.stat().st_ino or path  # Some file systems number every file 0.


def _checksum(path: Path, by_file: dict[object, str]) -> str:
    with explain_os_errors(f"read {path}"):
        if (identity := _identity(path)) not in by_file:
            with path.open("rb") as stream:
                by_file[identity] = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    return by_file[identity]
