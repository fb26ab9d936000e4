"""Tables whose rows name or hold a picture, and give its caption."""

import csv
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from latentsmith.data import captions, names
from latentsmith.data.files import Blob, File, Held, UnusableError, fold
from latentsmith.data.records import Damaged, Record, Sample, Skipped, Uncaptioned
from latentsmith.data.rows import PICTURE_COLUMNS, NotADatasetError, read_rows


class Table:
    """`name` is the table's own name within the dataset. Pictures are found relative to its folder."""

    def __init__(self, file: File, name: str) -> None:
        self._file, self._name = file, name
        self._listing = lru_cache(maxsize=256)(self._list)

    def __iter__(self) -> Iterator[tuple[Record, File | None]]:
        """Each row's record, with the picture file that it names. Raises `NotADatasetError` for other tables."""
        try:
            for where, row in read_rows(self._file):
                if isinstance(row, UnusableError):
                    yield Skipped(f"{self._name} {where}", str(row)), None
                else:
                    yield self._record(where, row)
        except NotADatasetError:
            raise
        except UnusableError as error:
            yield Damaged(self._name, str(error)), None
        except (OSError, UnicodeError, csv.Error) as error:
            yield Damaged(self._name, f"cannot be read: {error}"), None

    def _record(self, where: str, row: dict[str, Any]) -> tuple[Record, File | None]:
        name, file = f"{self._name} {where}", None
        value = row.get(captions.find_column(row, PICTURE_COLUMNS) or "")
        if isinstance(value, dict):  # The datasets library's image type.
            value = value.get("bytes") or value.get("path")
        blob: Blob
        if isinstance(value, bytes):
            path, stamp = self._file.version
            blob = Held(value, len(value), (f"{path} {where}", stamp))
        elif value is None or not (listed := str(value).strip()):
            return Skipped(name, "names no picture"), None
        elif "://" in listed:
            return Skipped(listed, f"is an address ({name}); download the pictures first"), None
        else:
            relative = posixpath.normpath(listed.replace("\\", "/"))
            if file := self._find(relative):
                relative = file.path.removeprefix(self._file.parent.path + "/")
            name = posixpath.normpath(posixpath.join(posixpath.dirname(self._name), relative))
            if file is None:
                return Skipped(name, f"is listed in {self._name} ({where}) but does not exist"), None
            blob = file
        try:
            caption = captions.from_row(row)
        except UnusableError as error:
            return Skipped(name, f"its caption in {self._name} ({where}) {error}"), file
        if caption is None:
            return Uncaptioned(name, f"has no caption in {self._name} ({where})", blob), file
        return Sample(name, caption, blob), file

    def _find(self, relative: str) -> File | None:
        """The file as listed, or as another system spells it, or without its extension."""
        if "\0" in relative:
            return None
        folder = self._file.parent
        absolute = re.match(r"/|[A-Za-z]:/", relative)
        exact = File(folder.filesystem, relative if absolute else posixpath.normpath((folder / relative).path))
        if exact.is_file():
            return exact
        parts = relative.split("/")
        # An absolute path may be from the machine that the table was written on: try ever shorter tails of it.
        for start in range(1, len(parts)) if absolute else [0]:
            found: File | None = folder
            for part in parts[start:]:
                match = found and self._listing(found.path).get(fold(part))
                found = found / match if found and match else None
            if found and found.is_file():
                return found
        return None

    def _list(self, path: str) -> dict[str, str]:
        with suppress(OSError):
            files, folders = File(self._file.filesystem, path).children()
            stems = {fold(names.stem(file)): file for file in files if names.has_suffix(file, names.PICTURES)}
            return stems | {fold(child): child for child in files + folders}
        return {}
