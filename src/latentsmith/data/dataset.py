"""`open_dataset`: any source as a stream of samples, with every file that was left out named."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from glob import has_magic
from itertools import groupby, islice

from braceexpand import braceexpand

from latentsmith.data import captions, images, names
from latentsmith.data.files import File, UnusableError
from latentsmith.data.folders import Walk
from latentsmith.data.records import Damaged, Record, Sample, Skipped
from latentsmith.errors import LatentsmithError, explain_os_errors, some
from latentsmith.runtime.files import PathLike, open_filesystem
from latentsmith.runtime.text import well_formed
from latentsmith.runtime.threads import map_ahead

MAX_EXPANSION = 10**6


class Dataset:
    """Iterate for samples, any number of times. Afterwards, `skipped` lists what that pass left out."""

    def __init__(self, source: PathLike, trigger: str | None = None) -> None:
        self.source = os.fspath(source)
        self.trigger = captions.tidy(trigger) if trigger else None
        self.skipped: list[Skipped] = []
        self._uncaptioned = 0
        with explain_os_errors(f"read {self.source}"):
            self._parts = _expand(self.source)

    def __iter__(self) -> Iterator[Sample]:
        count = 0
        for checked in map_ahead(_check_decodes, self.scan()):
            if isinstance(checked, Skipped):
                self.skipped.append(checked)
            else:
                count += 1
                yield checked
        self.refuse_damage()
        if not count and (self._uncaptioned or not self.skipped):
            raise self.nothing_usable()

    def scan(self) -> Iterator[Sample]:
        """The same pass without opening the pictures, for callers that decode them anyway."""
        self.skipped, self._uncaptioned = [], 0
        for record in self._records():
            name = well_formed(record.name)
            if isinstance(record, Sample):
                yield Sample(name, captions.with_trigger(record.caption, self.trigger), record.blob, record.repeats)
            elif isinstance(record, Skipped):
                self.skipped.append(replace(record, name=name, reason=well_formed(record.reason)))
            elif self.trigger:
                yield Sample(name, self.trigger, record.blob, record.repeats)
            else:
                self._uncaptioned += 1
                self.skipped.append(Skipped(name, well_formed(record.reason)))

    def _records(self) -> Iterator[Record]:
        def folder_of_picture(part: tuple[File, str]) -> File | None:
            return part[0].parent if names.has_suffix(part[1], names.PICTURES) else None

        with closing(Walk()) as walk:
            for folder, group in groupby(self._parts, folder_of_picture):
                parts = list(group)
                if folder is None:
                    for file, name in parts:
                        yield from walk.source(file, name)
                else:
                    prefix = parts[0][1].removesuffix(parts[0][0].name)
                    yield from walk.pictures(folder, prefix, [file.name for file, _ in parts])

    def refuse_damage(self) -> None:
        """Fail if the last pass met a tar or table that broke off: the samples it lost cannot even be named."""
        if damaged := [f"{item.name} {item.reason}" for item in self.skipped if isinstance(item, Damaged)]:
            raise LatentsmithError(f"In {self.source}: {some(damaged)}. Mend it, get it again, or take it out.")

    def nothing_usable(self) -> LatentsmithError:
        """The error for a pass that gave no samples."""
        if self._uncaptioned:
            return LatentsmithError(
                f"No captions found for the {self._uncaptioned} picture(s) in {self.source}. Looked for a .txt, "
                ".caption or .json file beside each, and for metadata.jsonl, metadata.csv or metadata.parquet. "
                'Add captions, or give every picture the same one with --trigger "WORDS".'
            )
        if self.skipped:
            reasons = some(f"{item.name} {item.reason}" for item in self.skipped)
            return LatentsmithError(f"No usable pictures in {self.source}: {reasons}.")
        return LatentsmithError(f"No pictures in {self.source}. Looked in it and its folders, and in tables and tars.")


def open_dataset(source: PathLike, *, trigger: str | None = None) -> Dataset:
    """Open a folder, a table, a tar, a glob or brace pattern, or an fsspec URL.

    `trigger` is added to every caption that lacks it, and is the whole caption of a picture that has none.
    """
    return Dataset(source, trigger)


def _check_decodes(sample: Sample) -> Sample | Skipped:
    try:
        images.decode(sample.read(), at_least=(1, 1))
    except UnusableError as error:
        return Skipped(sample.name, str(error))
    return sample


def _expand(source: str) -> list[tuple[File, str]]:
    """The files and folders that a source stands for, each with its name in the dataset."""
    if not source:
        raise LatentsmithError("The source is empty. Give a folder, a table, a tar, a pattern or a URL.")
    filesystem, path = open_filesystem(source)
    filesystem.invalidate_cache()
    if filesystem.exists(path):  # A real name is never a pattern, even with brackets in it.
        file = File(filesystem, path)
        return [(file, "" if file.is_folder() else file.name)]
    try:
        patterns = list(islice(braceexpand(path, escape=False), MAX_EXPANSION + 1))
    except ValueError:  # A brace that is never closed is just part of a name.
        patterns = [path]
    if len(patterns) > MAX_EXPANSION:
        raise LatentsmithError(f"{source} stands for more than {MAX_EXPANSION:,} names. Give their folder instead.")
    if missing := [pattern for pattern in patterns if not has_magic(pattern) and not filesystem.exists(pattern)]:
        raise LatentsmithError(f"{some(missing) if len(patterns) > 1 else source} does not exist. Check the path.")
    paths = [p for pattern in patterns for p in (sorted(filesystem.glob(pattern)) if has_magic(pattern) else [pattern])]
    # `photos/*` also matches the caption files, which are read with their pictures.
    paths = [p for p in dict.fromkeys(paths) if not names.is_clutter(posixpath.basename(p))]
    paths = [p for p in paths if not names.has_suffix(p, names.CAPTIONS)]
    if not paths:
        raise LatentsmithError(f"Nothing matches {source}. Check the pattern.")
    root = posixpath.commonpath([posixpath.dirname(p) for p in paths])
    parts: list[tuple[File, str]] = []
    folders: set[str] = set()
    for p in paths:
        if not folders.intersection(_ancestors(p)):  # `photos/**` matches a folder and what is in it.
            parts.append((File(filesystem, p), p.removeprefix(root).lstrip("/")))
            folders.add(p)
    return parts


def _ancestors(path: str) -> Iterator[str]:
    while (parent := posixpath.dirname(path)) != path:
        yield (path := parent)
