"""What a source stands for: a path, or whatever a glob or brace pattern picks under some folder."""

import posixpath
from collections.abc import Iterator
from glob import has_magic
from itertools import islice, takewhile

from braceexpand import braceexpand

from latentsmith.data import names
from latentsmith.data.files import File
from latentsmith.errors import LatentsmithError, some
from latentsmith.runtime.files import open_filesystem

MAX_EXPANSION = 10**6


class Selection:
    """Some `paths` under `root`. `archives` lists them if they are all tars and tables, and is otherwise empty."""

    def __init__(self, root: File, paths: list[str], is_all_archives: bool) -> None:
        self.root, self.archives = root, paths if is_all_archives else []
        self._paths = set(paths)
        self._above = {folder for path in paths for folder in _ancestors(path)}

    def includes(self, path: str) -> bool:
        return self.root.path in self._paths or path in self._paths or not self._paths.isdisjoint(_ancestors(path))

    def enters(self, folder: str) -> bool:
        return folder in self._above or self.includes(folder)


def select(source: str) -> Selection:
    if not source:
        raise LatentsmithError("The source is empty. Give a folder, a table, a tar, a pattern or a URL.")
    filesystem, path = open_filesystem(source)
    filesystem.invalidate_cache()
    if filesystem.exists(path):  # A real name is never a pattern, even with brackets in it.
        file = File(filesystem, path)
        if file.is_folder():
            return Selection(file, [path], is_all_archives=False)
        return Selection(file.parent, [path], is_all_archives=not names.has_suffix(path, names.PICTURES))
    try:
        patterns = list(islice(braceexpand(path, escape=False), MAX_EXPANSION + 1))
    except ValueError:  # A brace that is never closed is just part of a name.
        patterns = [path]
    if len(patterns) > MAX_EXPANSION:
        raise LatentsmithError(f"{source} stands for more than {MAX_EXPANSION:,} names. Give their folder instead.")
    if missing := [pattern for pattern in patterns if not has_magic(pattern) and not filesystem.exists(pattern)]:
        raise LatentsmithError(f"{some(missing) if len(patterns) > 1 else source} does not exist. Check the path.")
    found = (p for pattern in patterns for p in (sorted(filesystem.glob(pattern)) if has_magic(pattern) else [pattern]))
    paths = [p.rstrip("/") for p in dict.fromkeys(found) if not names.is_clutter(posixpath.basename(p))]
    if not paths:
        raise LatentsmithError(f"Nothing matches {source}. Check the pattern.")
    root = "/".join(takewhile(lambda part: not has_magic(part) and "{" not in part, path.split("/")[:-1]))
    is_all_archives = all(names.has_suffix(p, names.TARS + names.TABLES) for p in paths)
    return Selection(File(filesystem, root or "/"), paths, is_all_archives)


def _ancestors(path: str) -> Iterator[str]:
    while (parent := posixpath.dirname(path)) != path:
        yield (path := parent)
