"""Finding the datasets and the runs in the folders that were given."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from latentsmith.data import layouts, names
from latentsmith.files.memo import local_stamp
from latentsmith.files.run_folder import RUN_MARKER
from latentsmith.ui.workspace import Workspace

MAX_FOLDERS, MAX_DEPTH = 3000, 6  # The folder may be somebody's home.
COVERS = 4
SOFTWARE = {"pyvenv.cfg", "__init__.py", "package.json", "latentsmith.js"}  # A folder with one holds no datasets.


class _Contents(NamedTuple):
    folders: tuple[str, ...] = ()
    covers: tuple[str, ...] = ()
    images: int = 0
    archives: int = 0
    is_run: bool = False
    is_software: bool = False


@dataclass
class FoundDataset:
    """`images` are counted by their names, with those of its folders."""

    path: Path
    images: int = 0
    covers: list[Path] = field(default_factory=list)


@dataclass
class Survey:
    datasets: list[FoundDataset] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    is_partial: bool = False


def survey(workspace: Workspace) -> Survey:
    """A dataset is the topmost folder with images, their table or their folders. One that was given hides none."""
    found, roots = Survey(), dict.fromkeys([workspace.folder, *workspace.allowed])
    waiting: list[tuple[Path, int, FoundDataset | None]] = [(root, 0, None) for root in roots]
    seen = {*roots, workspace.models_dir, workspace.store}
    for place, (folder, depth, owner) in enumerate(waiting):
        if place == MAX_FOLDERS:
            found.is_partial = True
            break
        contents = _contents(folder)
        found.runs += [folder] * contents.is_run
        if contents.is_run or (contents.is_software and depth):
            continue
        if not owner and (contents.images or contents.archives or _is_laid_out(contents.folders)):
            found.datasets.append(owner := FoundDataset(folder))
        if owner:
            owner.images += contents.images
            owner.covers += [folder / name for name in contents.covers[: COVERS - len(owner.covers)]]
        for name, inner in _inner(workspace, folder, contents) if depth < MAX_DEPTH else ():
            if inner not in seen:
                seen.add(inner)
                waiting.append((inner, depth + 1, owner if depth or names.kohya_folder(name) else None))
    found.datasets.sort(key=lambda each: str(each.path).lower())
    return found


def folders_in(folder: Path) -> list[Path]:
    return [folder / name for name in _contents(folder).folders]


def _is_laid_out(folders: tuple[str, ...]) -> bool:
    """As `10_name`, or as `images` beside `captions`."""
    kinds = (layouts.SUBJECT_FOLDER, layouts.CAPTION_FOLDER)
    is_apart = all(any(kind.fullmatch(name.lower()) for name in folders) for kind in kinds)
    return is_apart or any(map(names.kohya_folder, folders))


def _is_archive(name: str) -> bool:
    is_table = names.is_metadata(name) and names.has_suffix(name, names.TABLES)
    return is_table or names.has_suffix(name, (".tar", ".parquet"))


def _inner(workspace: Workspace, folder: Path, contents: _Contents) -> Iterator[tuple[str, Path]]:
    for name in contents.folders[:MAX_FOLDERS]:
        if not (inner := folder / name).is_symlink():
            yield name, inner
        elif inner in workspace:
            yield name, inner.resolve()


def _contents(folder: Path) -> _Contents:
    try:
        stamp = local_stamp(folder.stat())
        return (_list if stamp else _list.__wrapped__)(folder, stamp)
    except OSError:
        return _Contents()


@lru_cache(maxsize=2 * MAX_FOLDERS)
def _list(folder: Path, stamp: str | None) -> _Contents:
    with os.scandir(folder) as entries:
        kinds = {entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir() for entry in entries}
    usable = sorted(name for name in kinds if not name.startswith(".") and name.lower() not in names.CLUTTER)
    images = [name for name in usable if not kinds[name] and names.has_suffix(name, names.IMAGES)]
    return _Contents(
        folders=tuple(name for name in usable if kinds[name] and name not in ("node_modules", "__pycache__")),
        covers=tuple(images[:COVERS]),
        images=len(images),
        archives=sum(map(_is_archive, usable)),
        is_run=RUN_MARKER in kinds or {"config.toml", "metrics.jsonl", "manifest.parquet"} <= kinds.keys(),
        is_software=not SOFTWARE.isdisjoint(kinds),
    )
