"""Walking a folder: its images with their caption files, and the tables and tars within it."""

import posixpath
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from latentsmith.data import captions, layouts, left_out, names
from latentsmith.data.columns import FIRST_ROLES, HELD_ROLES
from latentsmith.data.files import File
from latentsmith.data.image_search import ImageSearch
from latentsmith.data.patterns import Selection
from latentsmith.data.records import Deferred, Item, Record, Remark, Sample, Skipped, Uncaptioned
from latentsmith.data.rows import NotADatasetError, holds_images
from latentsmith.data.settings import Preprocessing
from latentsmith.data.tables import Table, TableRow
from latentsmith.data.tars import read_tar
from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import is_local
from latentsmith.files.run_folder import RUN_CONTENTS, RUN_MARKER
from latentsmith.files.scratch import scratch_database
from latentsmith.files.text import well_formed

MAX_DEPTH = 100
MOST_DOCUMENTS = 10  # More JSON files than this with no image are captions that have lost theirs, and not tables.
OF_CAPTIONS = "caption|prompt|text|tag|description"  # In the name of a file.
STORE_FOLDER = r".*/(latents|text|uses)/[0-9a-f]{32}"
SCHEMA = """
CREATE TABLE listed (identity PRIMARY KEY, tabled_in, guessed_from, caption) WITHOUT ROWID;
CREATE TABLE control_images (identity PRIMARY KEY, unread_in) WITHOUT ROWID;
CREATE TABLE uncaptioned (path, name, tabled_in, repeats, fallback);
CREATE TABLE apart (key, path, name, reason, is_used);
CREATE INDEX by_key ON apart (key);
"""
Kohya = tuple[int, str]  # The repeats and the fallback caption of a `10_name` folder.


@dataclass(frozen=True)
class FolderContext:
    """A folder, with what it inherits: the nearest metadata table, the nearest `10_name` folder, and its parents."""

    folder: File
    prefix: str = ""
    table: str | None = None
    kohya: Kohya | None = None
    parents: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageFiles:
    """An image and its caption files, best first. Calling it reads them."""

    name: str
    image: File
    sidecars: list[File]
    kohya: Kohya | None
    extension: str | None

    def __call__(self) -> Iterator[Record]:
        named = [(each.name, each) for each in self.sidecars]
        yield captions.with_sidecars(self.name, self.image, named, self.kohya, self.extension)


class FolderWalk:
    """One pass over a source, in sorted order. Whatever is slow to read is deferred, for any worker to take."""

    def __init__(
        self,
        selection: Selection,
        without: Sequence[File],
        preprocessing: Preprocessing,
        metadata: File | None = None,
        as_first_read: bool = False,
    ) -> None:
        """`without` has folders within the source that hold something else. `metadata` is the only table to read."""
        self._selection, self._preprocessing, self._metadata = selection, preprocessing, metadata
        self._extension, self._as_first_read, self._has_tables = preprocessing.caption_extension, as_first_read, False
        self._without = {folder.identity for folder in without}
        self._database = scratch_database(SCHEMA)
        self._companions, self._search = layouts.Companions(self._database), ImageSearch(selection.root, self._without)

    def close(self) -> None:
        self._database.close()

    def __iter__(self) -> Iterator[Item]:
        root = self._selection.root
        if self._selection.archives:  # Named one by one, so that no folder need be listed.
            for path in self._selection.archives:
                yield from self._archive(File(root.filesystem, path), path.removeprefix(root.path).lstrip("/"))
            return
        if self._metadata:
            yield from self._table(self._metadata, self._metadata.name, None)
        yield from self._folder(FolderContext(root, table=self._metadata.name if self._metadata else None))
        # Images with no caption file come last, when every table that might list them has been read.
        for path, name, table, repeats, fallback in self._database.execute("SELECT * FROM uncaptioned"):
            if not self._listing(file := self._file_at(path)):
                yield from self._uncaptioned(file, name, table, (repeats, fallback) if repeats else None)
        yield from (Skipped(*row) for row in self._database.execute("SELECT name, reason FROM apart WHERE NOT is_used"))

    def _file_at(self, path: bytes) -> File:
        return File(self._selection.root.filesystem, path.decode(errors="surrogatepass"))

    def _uncaptioned(self, file: File, name: str, table: str | None, kohya: Kohya | None) -> Iterator[Item]:
        if (control := self._named_as_control(file)) and not control[0]:
            return
        reason = f"is named only in a column of {control[0]} that is not read" if control else None
        if not self._as_first_read and (reason := reason or self._companions.why_left_out(name)):
            yield Skipped(name, reason)
        elif self._metadata:
            yield Skipped(name, f"is not listed in {table}")
        elif sidecars := self._captions_apart(name):
            yield Deferred(ImageFiles(name, file, sidecars, kohya, self._extension))
        elif table and not kohya:
            yield Skipped(name, f"is not listed in {table}, and has no caption file")
        else:
            yield captions.with_sidecars(name, file, (), kohya, self._extension)

    def _captions_apart(self, name: str) -> list[File]:
        """An image's caption files in a folder of their own, as `captions/a.txt` is for `images/a.jpg`."""
        keys = layouts.caption_key(name), layouts.caption_key(names.stem(name))
        paths = self._database.execute("SELECT path FROM apart WHERE key IN (?, ?) ORDER BY rowid DESC", keys)
        files = {well_formed(file.name): file for file in (self._file_at(path) for (path,) in paths)}
        found = [files[each] for each in names.Sidecars(files, self._extension).claim(posixpath.basename(name))]
        for file in found:
            self._database.execute(
                "UPDATE apart SET is_used = 1 WHERE key IN (?, ?) AND path = ?", (*keys, _path(file))
            )
        return found

    def _archive(self, file: File, name: str) -> Iterator[Item]:
        if self._metadata and names.has_suffix(name, names.TARS + names.TABLES):
            yield Skipped(name, f"is not read, since only what {self._metadata.name} lists is used")
        elif names.has_suffix(name, names.TARS):
            read = partial(read_tar, file, name, self._extension, self._as_first_read)
            yield Deferred(read, is_large=True, name=name)
        elif names.has_suffix(name, (*names.TABLES, ".json", ".txt")):
            yield from self._table(file, name, None)
        elif names.has_suffix(name, names.IMAGES):  # On a server that lists no folders.
            endings = (self._extension,) if self._extension else names.CAPTIONS
            beside = (file.parent / (names.stem(file.name) + ending) for ending in endings)
            yield Deferred(ImageFiles(name, file, list(filter(File.is_file, beside)), None, self._extension))
        else:
            yield Skipped(name, names.why_not_read(name, "is not an image, a caption, a table or a tar"))

    def _listing(self, file: File) -> tuple[str, str, int] | None:
        query = "SELECT tabled_in, guessed_from, caption FROM listed WHERE identity = ?"
        return self._database.execute(query, (file.identity,)).fetchone() if self._has_tables else None

    def _named_as_control(self, file: File) -> tuple[str] | None:
        """The table that names it only in a column that is not read, which is blank if it is a row's reference."""
        query = "SELECT unread_in FROM control_images WHERE identity = ?"
        return self._database.execute(query, (file.identity,)).fetchone() if self._has_tables else None

    def _open_table(self, file: File, name: str) -> Table:
        folder = self._selection.root if self._metadata else None
        return Table(file, name, self._preprocessing, self._as_first_read, self._search, folder)

    def _table(self, file: File, name: str, place: FolderContext | None) -> Generator[Item, None, bool]:
        """Returns whether it is a dataset. `place` is None for a table that the user named, whose word is final."""
        repeats = place.kohya[0] if place and place.kohya else 1
        if holds_images(file, FIRST_ROLES if self._as_first_read else HELD_ROLES):
            if self._selection.includes(file.path):
                read = partial(_held_images, file, name, self._preprocessing, repeats)
                yield Deferred(read, is_large=True, name=name)
            return True
        self._has_tables, table = True, self._open_table(file, name)
        try:
            for row in table:
                record, references = row.record, () if isinstance(row.record, Skipped) else row.record.references
                known = [(each.blob.identity, "") for each in references if isinstance(each.blob, File)]
                self._database.executemany("INSERT OR REPLACE INTO control_images VALUES (?, ?)", known)
                unread = [(each.identity, well_formed(name)) for each in row.unread_images]
                self._database.executemany("INSERT OR IGNORE INTO control_images VALUES (?, ?)", unread)
                if not (self._selection.includes(file.path) or (row.file and self._selection.includes(row.file.path))):
                    continue
                # A caption file says more than an empty cell, or than a table that may be about something else.
                is_weak = isinstance(record, Uncaptioned) or not (names.is_metadata(file.name) or references)
                if not (place and row.file and is_weak and table.has_sidecar(row.file, self._extension)):
                    yield _repeated(self._once(row, well_formed(name)), repeats)
                elif isinstance(record, Sample) or references:
                    yield Remark(record.name, f"Their rows in {name} are not read, since they have caption files")
        except NotADatasetError as error:
            # Many programs write a metadata.json, as Google Photos does for each album.
            if place is None or (names.is_metadata(file.name) and not names.has_suffix(file.name, (".json",))):
                raise LatentsmithError(f"{file.path} {error}.") from error
            if self._selection.includes(file.path):
                yield Skipped(name, str(error))
            return False
        return True

    def _once(self, row: TableRow, table: str) -> Record:
        """One table may list an image twice, with two captions. Two tables, or two old paths, may not."""
        if row.file is None:
            return row.record
        guess, caption = (
            well_formed(row.guessed_from),
            hash(row.record.caption if isinstance(row.record, Sample) else ""),
        )
        if (before := self._listing(row.file)) is None:
            self._database.execute("INSERT INTO listed VALUES (?, ?, ?, ?)", (row.file.identity, table, guess, caption))
        elif before[0] != table:
            is_tie = all(
                names.has_suffix(each, (".json",)) and not names.is_metadata(each) for each in (before[0], table)
            )
            if is_tie and before[2] != caption:  # As the stages of kohya's preparation do.
                raise LatentsmithError(
                    f"{before[0]} and {table} give {row.record.name} different captions. "
                    "Choose one with --metadata-file."
                )
            return Skipped(row.record.name, f"is listed again in {table}; its row in {before[0]} is used")
        elif before[1] != guess:
            return Skipped(guess or row.record.name, f"may not be the same image as {before[1] or row.record.name}")
        return row.record

    def _folder(self, place: FolderContext) -> Iterator[Item]:
        folder = place.folder
        try:
            files, folders = folder.children()
        except OSError as error:
            yield Skipped(place.prefix or folder.path, f"cannot be listed: {error.strerror or error}")
            return
        if folder.identity in place.parents:  # A link that leads in a circle.
            return
        if len(place.parents) > MAX_DEPTH:
            yield Skipped(place.prefix, f"is more than {MAX_DEPTH} folders deep")
            return
        ours = RUN_CONTENTS if RUN_MARKER in files else ()
        # img2dataset leaves `00000.parquet` and `00000_stats.json` beside `00000.tar`.
        tars = (names.stem(name) for name in files if names.has_suffix(name, names.TARS))
        ignored = {tar + ending for tar in tars for ending in (".parquet", "_stats.json")}
        for name in (name for name in files + folders if names.is_cache(name) or name in ignored):
            if self._selection.includes((folder / name).path):
                yield Remark(place.prefix + name, "Other programs' caches, which are not read")
        if left_out.LIST in files and not is_local(folder.filesystem):
            yield Remark(place.prefix + left_out.LIST, "Not read, since images can be left out only of a local folder")
        ignored.update(ours)
        if self._metadata and self._metadata.parent.identity == folder.identity:
            ignored.add(self._metadata.name)
        files = [name for name in files if name not in ignored and not names.is_clutter(name)]
        place = replace(place, kohya=names.kohya_folder(folder.name) or place.kohya)

        tables = set[str]() if self._metadata else _tables_among(files) | self._other_tables(place, files)
        for name in sorted(tables, key=lambda name: (not names.is_metadata(name), name)):
            if names.is_metadata(name) or self._selection.includes((folder / name).path):
                is_dataset = yield from self._table(folder / name, place.prefix + name, place)
                place = replace(place, table=place.prefix + name) if is_dataset and names.is_metadata(name) else place
        yield from self._files(place, [name for name in files if name not in tables])
        yield from self._folders(place, files, [name for name in folders if name not in ours])

    def _other_tables(self, place: FolderContext, files: list[str]) -> set[str]:
        """Files that pass for captions, have no image, and list images: kohya's `meta_lat.json`, or `captions.txt`."""
        images = [name for name in files if names.has_suffix(name, names.IMAGES)]
        taken = {*images, *map(names.stem, images)}
        alone = (name for name in files if names.stem(name) not in taken and not name.startswith("."))
        found = [name for name in alone if names.has_suffix(name, (".txt",) if names.is_metadata(name) else (".json",))]
        if self._as_first_read or len(found) > MOST_DOCUMENTS:
            return set()
        tables = {name: self._open_table(place.folder / name, name) for name in found}
        return {name for name in found if tables[name].lists_images(bool(re.search(OF_CAPTIONS, name.lower())))}

    def _folders(self, place: FolderContext, files: list[str], folders: list[str]) -> Iterator[Item]:
        others = {} if self._as_first_read or place.table else layouts.other_folders(place.folder, files, folders)
        for name in folders:
            child, shown = place.folder / name, f"{place.prefix}{name}/"
            is_excluded = re.fullmatch(STORE_FOLDER, child.path) or (self._without and child.identity in self._without)
            if is_excluded or not self._selection.enters(child.path):
                continue
            if name.startswith("."):
                yield from [Remark(shown, "Hidden folders, which are not read")] * layouts.has_images(child, depth=1)
            elif name in others and layouts.has_images(child):
                yield Skipped(shown, others[name])
            elif name in others:
                yield Remark(shown, "Not read, as parts of another trainer's project")
            elif not names.is_clutter(name):
                parents = (*place.parents, place.folder.identity)
                yield from self._folder(replace(place, folder=child, prefix=shown, parents=parents))

    def _files(self, place: FolderContext, files: list[str]) -> Iterator[Item]:
        sidecars, endings = names.Sidecars(files, self._extension), names.caption_suffixes(self._extension)
        for name in files:
            file, shown = place.folder / name, place.prefix + name
            found = sidecars.claim(name) if names.has_suffix(name, names.IMAGES) else None
            is_suspect = found is not None and self._companions.add(shown, bool(found or self._listing(file)))
            if names.has_suffix(name, endings) or not self._selection.includes(file.path):
                continue
            if found is None:
                yield from self._archive(file, shown)
            elif listing := self._listing(file) if found else None:
                yield Remark(shown, f"Their caption files are not read, since {listing[0]} comes first")
            elif self._metadata or (not found and (is_suspect or not place.kohya)):
                table, (repeats, fallback) = place.table and well_formed(place.table), place.kohya or (0, "")
                row = _path(file), well_formed(shown), table, repeats, well_formed(fallback)
                self._database.execute("INSERT INTO uncaptioned VALUES (?, ?, ?, ?, ?)", row)
            elif not self._listing(file):
                if self._named_as_control(file) == ("",):
                    yield Remark(shown, "Trained on with their caption files, though a table gives them as references")
                beside = [place.folder / each for each in found]
                yield Deferred(ImageFiles(shown, file, beside, place.kohya, self._extension))
        for name in sorted(sidecars.passed_over):
            if self._selection.includes((place.folder / name).path):
                yield Remark(place.prefix + name, f"Not read, since caption_extension is {self._extension}")
        is_apart = not self._as_first_read and any(
            map(layouts.CAPTION_FOLDER.fullmatch, place.prefix.lower().split("/"))
        )
        for name, reason in sidecars.left_over():
            file, shown = place.folder / name, well_formed(place.prefix + name)
            if is_apart and self._selection.includes(file.path):
                key = layouts.caption_key(names.stem(shown))
                self._database.execute("INSERT INTO apart VALUES (?, ?, ?, ?, 0)", (key, _path(file), shown, reason))
            elif self._selection.includes(file.path):
                yield Skipped(shown, reason)


def _path(file: File) -> bytes:
    return file.path.encode(errors="surrogatepass")


def _tables_among(files: list[str]) -> set[str]:
    """A `.json` file is a table only if it is called metadata or captions, and no image is."""
    named = [name for name in files if names.is_metadata(name)]
    taken = {names.stem(name) for name in named if names.has_suffix(name, names.IMAGES)}
    documents = {name for name in named if names.has_suffix(name, (".json",)) and names.stem(name) not in taken}
    return documents | {name for name in files if names.has_suffix(name, names.TABLES)}


def _held_images(file: File, name: str, preprocessing: Preprocessing, repeats: int) -> Iterator[Record]:
    return (_repeated(row.record, repeats) for row in Table(file, name, preprocessing))


def _repeated(record: Record, repeats: int) -> Record:
    return record if isinstance(record, Skipped) else replace(record, repeats=repeats)
