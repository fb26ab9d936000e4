"""WebDataset tars, and tars made from ordinary folders, read once from front to back."""

import bz2
import gzip
import lzma
import posixpath
import re
import sqlite3
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from typing import IO, Any, Self

from latentsmith.data import captions, images, names
from latentsmith.data.files import File, Held, fold
from latentsmith.data.records import Damaged, Record, Skipped, Uncaptioned
from latentsmith.runtime.scratch import scratch_database
from latentsmith.runtime.text import well_formed

DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh.1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open}
BROKEN = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError)
MAX_PADDING = 2**20  # More zeros than this are not padding, but a download that was never filled in.
FIELD = r"[^.]*(\.(image|img|rgb|caption|text|prompt))?\.\w+"  # WebDataset's `0001.image.jpg`, `0001.caption.txt`.
MAX_STRAY_BYTES = 900 * 10**6  # SQLite holds no value over a gigabyte.

Member = tuple[str, Held]


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive, and would drop the rest in silence.

    A real end is zeros and then nothing. More may follow the zeros, where archives were joined with `cat`.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        zeros = getattr(archive, "zeros", 0)
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError" and zeros < MAX_PADDING:
                archive.zeros = zeros + tarfile.BLOCKSIZE
                raise
            if zeros and kind in ("EmptyHeaderError", "TruncatedHeaderError"):
                raise
            raise tarfile.ReadError("a long run of zeros" if kind == "EOFHeaderError" else str(error)) from error
        archive.zeros = 0
        return header


def read_tar(file: File, name: str) -> Iterator[Record]:
    """Neighbours are paired as they pass. Members whose partner is elsewhere wait on disk until the end."""
    schema = "CREATE TABLE strays (family, name, size, place, data); CREATE INDEX by_family ON strays (family)"
    damage: list[Damaged] = []
    with closing(scratch_database(schema)) as strays:
        for _, neighbours in groupby(_members(file, name, damage), lambda member: _key(member[0])):
            members = list(neighbours)
            records, orphans = _pair(members)
            too_large = any(len(blob.data) > MAX_STRAY_BYTES for _, blob in members)
            if too_large or not (orphans or any(isinstance(record, Uncaptioned) for record in records)):
                yield from records
            else:
                rows = [(_family(member), member, b.size, b.version[0], b.data) for member, b in members]
                strays.executemany("INSERT INTO strays VALUES (?, ?, ?, ?, ?)", rows)
        yield from _pair_strays(strays, file.version[1])
    yield from damage


def _members(file: File, name: str, damage: list[Damaged]) -> Iterator[Member]:
    path, stamp = file.version
    last = "its start"
    try:
        with file.open() as raw:
            stream = _decompressed(raw)
            with tarfile.open(
                fileobj=stream, mode="r|", tarinfo=_StrictHeader, ignore_zeros=True, bufsize=2**16
            ) as archive:
                while info := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would remember every header.
                    last = well_formed(posixpath.normpath(info.name).lstrip("/"))
                    if info.isdir() or any(names.is_clutter(part) for part in last.split("/") if part != ".."):
                        continue
                    wanted = names.has_suffix(last, names.PICTURES + names.CAPTIONS) and info.isfile()
                    limit = captions.MAX_BYTES if names.has_suffix(last, names.CAPTIONS) else images.MAX_BYTES
                    content = archive.extractfile(info) if wanted and info.size <= limit else None
                    place = well_formed(f"{path}@{info.offset}")
                    held = Held(content.read() if content else b"", info.size, (place, stamp))
                    yield f"{name}/{last}" + ("" if info.isfile() else " (a link)"), held
    except BROKEN as error:
        damage.append(Damaged(name, f"is truncated or damaged at {last} ({error})"))


def _decompressed(raw: IO[bytes]) -> IO[bytes]:
    head = raw.read(10)
    raw.seek(0)
    return next((opener(raw) for magic, opener in DECOMPRESSORS.items() if re.match(magic, head)), raw)


def _key(name: str) -> str:
    """What `a.b.jpg`, `a.b.txt` and `a.b.jpg.txt` share, and `a.c.jpg` does not."""
    key = names.stem(name)
    return fold(names.stem(key) if names.has_suffix(key, names.PICTURES) else key)


def _family(name: str) -> str:
    """WebDataset's key, which ends at the first dot."""
    folder, file = posixpath.split(name)
    return fold(f"{folder}/{file.partition('.')[0]}")


def _pair(members: list[Member]) -> tuple[list[Record], list[str]]:
    """The records of some members, and the names of the captions that no picture claimed."""
    blobs = dict(members)
    pictures = [member for member in members if names.has_suffix(member[0], names.PICTURES)]
    sidecars = names.Sidecars(blobs)
    records: list[Record] = []
    for name, blob in pictures:
        kohya = names.kohya_folder(posixpath.basename(posixpath.dirname(name)))
        found = [(file, blobs[file]) for file in sidecars.claim(name)]
        records.append(captions.with_sidecars(name, blob, found, kohya if found else None))
    if not pictures:  # Beside a picture, other members are that sample's extra fields.
        others = (name for name in blobs if not names.has_suffix(name, names.CAPTIONS))
        records += [Skipped(name, "is not a picture or a caption") for name in others]
    return records, sorted(sidecars.unclaimed)


def _pair_strays(strays: sqlite3.Connection, stamp: str | None) -> Iterator[Record]:
    def fetch(row: int) -> Held:
        data, size, place = strays.execute("SELECT data, size, place FROM strays WHERE rowid = ?", (row,)).fetchone()
        return Held(data, size, (place, stamp))

    for _, rows in groupby(strays.execute("SELECT family, name, rowid FROM strays ORDER BY family"), lambda r: r[0]):
        members = sorted((name, row) for _, name, row in rows)
        rows_by_name = dict(members)
        pictures = [member for member in members if names.has_suffix(member[0], names.PICTURES)]
        sidecars = names.Sidecars(rows_by_name)
        for name, row in pictures:
            found = sidecars.claim(name)
            if not found and len(pictures) == 1 and re.fullmatch(FIELD, posixpath.basename(name)):
                found = sorted(
                    (f for f in sidecars.unclaimed if re.fullmatch(FIELD, posixpath.basename(f))), reverse=True
                )
                sidecars.unclaimed.difference_update(found)
            kohya = names.kohya_folder(posixpath.basename(posixpath.dirname(name)))
            yield captions.with_sidecars(name, fetch(row), ((f, fetch(rows_by_name[f])) for f in found), kohya)
        yield from (Skipped(name, "is a caption with no picture") for name in sorted(sidecars.unclaimed))
