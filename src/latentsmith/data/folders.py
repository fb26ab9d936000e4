"""Walking a folder: its pictures with their caption files, and the tables and tars within it."""

from collections.abc import Iterator
from dataclasses import replace

from latentsmith.data import captions, names
from latentsmith.data.files import File
from latentsmith.data.records import Record, Skipped, Uncaptioned
from latentsmith.data.rows import NotADatasetError
from latentsmith.data.tables import Table
from latentsmith.data.tars import read_tar
from latentsmith.errors import LatentsmithError
from latentsmith.runtime.files import RUN_MARKER
from latentsmith.runtime.scratch import scratch_database
from latentsmith.runtime.text import well_formed

METADATA = ("metadata", "captions")  # A table by one of these names must be a dataset. Others may be anything.


class Walk:
    """One pass over a source, in sorted order. Names are relative to the source, with forward slashes."""

    def __init__(self) -> None:
        self._listed = scratch_database("CREATE TABLE files (identity PRIMARY KEY) WITHOUT ROWID")

    def close(self) -> None:
        self._listed.close()

    def source(self, file: File, name: str) -> Iterator[Record]:
        """Read a folder, a table, a tar or a single picture that the user named."""
        if file.is_folder():
            yield from self._folder(file, f"{name}/" if name else "", None, None, ())
        elif names.has_suffix(file.name, names.TARS):
            yield from read_tar(file, name)
        elif names.has_suffix(file.name, names.TABLES):
            yield from self._table(file, name, required=True)
        else:
            yield Skipped(name, "is not a picture, a table or a tar")

    def pictures(self, folder: File, prefix: str, chosen: list[str]) -> Iterator[Record]:
        """Read some of a folder's pictures, as a glob picks them."""
        sidecars = names.Sidecars(folder.children()[0])
        for name in chosen:
            yield self._picture(folder, prefix, name, sidecars.claim(name), names.kohya_folder(folder.name))

    def _picture(self, folder: File, prefix: str, name: str, found: list[str], kohya: tuple[int, str] | None) -> Record:
        return captions.with_sidecars(prefix + name, folder / name, [(file, folder / file) for file in found], kohya)

    def _table(self, file: File, name: str, required: bool, repeats: int = 1) -> Iterator[Record]:
        try:
            for record, picture in Table(file, name):
                if picture is not None:
                    self._listed.execute("INSERT OR IGNORE INTO files VALUES (?)", (well_formed(picture.identity),))
                yield record if isinstance(record, Skipped) else replace(record, repeats=repeats)
        except NotADatasetError as error:
            if required:
                raise LatentsmithError(f"{file.path} {error}.") from error
            yield Skipped(name, str(error))

    def _is_listed(self, file: File) -> bool:
        query = "SELECT 1 FROM files WHERE identity = ?"
        return self._listed.execute(query, (well_formed(file.identity),)).fetchone() is not None

    def _folder(
        self, folder: File, prefix: str, table: str | None, kohya: tuple[int, str] | None, parents: tuple[str, ...]
    ) -> Iterator[Record]:
        """`table` names the nearest metadata table above: it is empty under other tables, and None under none.

        `kohya` comes from the nearest `10_name` folder. `parents` stops a link from leading in a circle.
        """
        try:
            files, folders = folder.children()
        except OSError as error:
            yield Skipped(prefix or folder.path, f"cannot be listed: {error.strerror or error}")
            return
        if folder.identity in parents or (parents and RUN_MARKER in files):
            return
        kohya = names.kohya_folder(folder.name) or kohya
        files = [name for name in files if not names.is_clutter(name)]
        tars = [name for name in files if names.has_suffix(name, names.TARS)]
        # img2dataset leaves `00000.parquet` and `00000_stats.json` beside `00000.tar`.
        of_tars = {names.stem(tar) + ending for tar in tars for ending in (".parquet", "_stats.json")}
        files = [name for name in files if name not in of_tars]

        metadata = None
        for name in _tables(files):
            if metadata is not None:  # Reading both would count each picture twice.
                yield Skipped(prefix + name, f"is not read, because {metadata} is")
                continue
            if _is_metadata(name):
                metadata = prefix + name
            table = metadata or table or ""
            yield from self._table(folder / name, prefix + name, _is_metadata(name), kohya[0] if kohya else 1)

        sidecars = names.Sidecars(files)
        for name in files:
            if names.has_suffix(name, names.PICTURES):
                found = sidecars.claim(name)
                if table is not None and self._is_listed(folder / name):
                    continue
                record = self._picture(folder, prefix, name, found, kohya)
                if table and isinstance(record, Uncaptioned):
                    record = Skipped(record.name, f"is not listed in {table}, and has no caption file")
                yield record
            elif names.has_suffix(name, names.TARS):
                yield from read_tar(folder / name, prefix + name)
            elif not names.has_suffix(name, names.CAPTIONS + names.TABLES):
                yield Skipped(prefix + name, "is not a picture, a caption, a table or a tar")
        yield from (Skipped(prefix + name, "is a caption with no picture") for name in sorted(sidecars.unclaimed))
        for name in folders:
            if not names.is_clutter(name):
                yield from self._folder(folder / name, f"{prefix}{name}/", table, kohya, (*parents, folder.identity))


def _is_metadata(name: str) -> bool:
    return names.stem(name).lower() in METADATA


def _tables(files: list[str]) -> list[str]:
    tables = [name for name in files if names.has_suffix(name, names.TABLES)]
    return sorted(tables, key=lambda name: not _is_metadata(name))
