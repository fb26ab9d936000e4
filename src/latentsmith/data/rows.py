"""The rows of CSV, JSON Lines and Parquet files, streamed."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from latentsmith.data import captions, names
from latentsmith.data.files import File, UnusableError
from latentsmith.runtime.text import decode_text, unicode_encoding

PICTURE_COLUMNS = (
    *("file_name", "image", "image_path", "image_file", "image_name", "image_filename"),
    *("file", "file_path", "path", "img", "img_path", "picture", "photo", "jpg", "png", "webp"),
)
# Numbered or not, and with the ending that the datasets library asks for or without.
REFERENCE_COLUMN = re.compile(
    r"(reference|ref|control|ctrl|conditioning|condition|source(?=im))(image|img)?s?(path|filename)?s?(\d*)(filename)?"
)
SEPARATORS = ",;\t|"
HEADER_SEARCH = 50  # Lines of titles and notes that may stand above the header.
MAX_LINE = 32 * 10**6  # Far above the limit for a caption, which is checked by name.
PARQUET_BATCH = 32  # Rows may hold whole pictures.

Row = tuple[str, Any]  # Where it is, and its cells by column, or an `UnusableError` that says why it has none.
Roles = Mapping[str, Sequence[str]]  # The columns that a table must have, each with the names that it may go by.
DATASET: Roles = {"picture": PICTURE_COLUMNS, "caption": captions.COLUMNS}
END = "\0the end\0"  # A line added after the last. If it turns up inside a cell, a quotation was still open.


class NotADatasetError(UnusableError):
    """The table lacks a column that is needed."""


def read_rows(file: File, roles: Roles = DATASET) -> Iterator[Row]:
    if names.has_suffix(file.name, (".parquet",)):
        return _parquet_rows(file, roles)
    return (_csv_rows if names.has_suffix(file.name, (".csv", ".tsv")) else _json_rows)(file, roles)


def holds_pictures(file: File) -> bool:
    """Whether a table is a dataset with the pictures' bytes in it."""
    import pyarrow.parquet

    if names.has_suffix(file.name, (".parquet",)):
        with suppress(pyarrow.ArrowException, OSError), file.open() as stream:
            schema = pyarrow.parquet.read_schema(stream)
            return bool(_held_column(schema) and captions.find_column(schema.names, captions.COLUMNS))
    return False


@lru_cache(maxsize=64)
def reference_columns(columns: tuple[str, ...]) -> list[str]:
    """In the order of their numbers."""
    matches = {column: REFERENCE_COLUMN.fullmatch(re.sub(r"[\W_]", "", column).lower()) for column in columns}
    numbers = {column: int(match[4] or 0) for column, match in matches.items() if match}
    return sorted(numbers, key=numbers.__getitem__)


def _held_column(schema: Any) -> str | None:
    return captions.find_column([field.name for field in schema if "binary" in str(field.type)], PICTURE_COLUMNS)


def _needed_columns(header: list[str], roles: Roles) -> list[str]:
    needed = []
    for role, wanted in roles.items():
        if (column := captions.find_column(header, wanted)) is None:
            found = ", ".join(repr(name[:40]) for name in header[:12]) or "none"
            raise NotADatasetError(f"has no {role} column: name one {wanted[0]!r} (its columns are {found})")
        needed.append(column)
    return needed


def lines(file: File) -> Iterator[str]:
    with file.open() as stream:
        encoding = unicode_encoding(stream.read(1024))
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise UnusableError(f"has a line over {MAX_LINE // 10**6} MB, line {number}")
            yield line


def recode(text: str) -> str:
    """Decode again any text that turned out not to be UTF-8."""
    if text.isascii() or not re.search("[\udc80-\udcff]", text):
        return text
    try:
        return decode_text(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise UnusableError(str(error)) from error


def _json_rows(file: File, roles: Roles) -> Iterator[Row]:
    rows = _json_objects(file)
    head = list(islice(rows, HEADER_SEARCH))  # Any one row may lack a key, but some early row must have each.
    if not any(isinstance(row, str) for _, row in head):  # A list of prompts may be bare strings.
        _needed_columns(list({key: None for _, row in head if isinstance(row, dict) for key in row}), roles)
    yield from chain(head, rows)


def _json_objects(file: File) -> Iterator[Row]:
    for number, line in enumerate(lines(file), 1):
        if not line.strip():
            continue
        if number == 1 and line.lstrip().startswith("["):
            raise NotADatasetError("is one JSON list, but should have one JSON object on each line")
        try:
            row = json.loads(recode(line).lstrip("\ufeff"))
            if not isinstance(row, dict | str):
                raise UnusableError("is not a JSON object")
        except UnusableError as error:
            row = error
        except (ValueError, RecursionError) as error:
            row = UnusableError(f"is not valid JSON ({error})")
        yield f"line {number}", row


def _find_header(head: list[str], roles: Roles) -> tuple[int, str, list[str]]:
    """The first line that names the needed columns under some separator: its index, the separator and the names."""
    tries = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(head)
        for separator in SEPARATORS
    ]

    def likeness(attempt: tuple[int, str, list[str]]) -> tuple[int, bool]:
        found = sum(captions.find_column(attempt[2], wanted) is not None for wanted in roles.values())
        return found, len(attempt[2]) > 1

    return max(tries, key=likeness, default=(0, ",", []))


def _csv_rows(file: File, roles: Roles) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    rest = lines(file)
    head = list(islice(rest, HEADER_SEARCH))
    index, separator, header = _find_header(head, roles)
    while header and not header[-1].strip():
        header.pop()
    caption_column = _needed_columns(header, roles)[-1]
    suffixes, mark = "|".join(map(re.escape, names.PICTURES)), re.escape(separator)
    swallowed_row = re.compile(rf"[\r\n](?=[^\r\n]*{mark})[^\r\n]*(?:{suffixes})(?:{mark}|[\r\n]|$)", re.IGNORECASE)
    # Spaces are kept, because a caption that was typed without quotes is put together again below.
    reader = csv.reader(map(_unpadded(mark), chain(head[index + 1 :], rest, [END])), delimiter=separator)
    number = index + 2
    for cells in reader:
        where, number = f"line {number}", index + 2 + reader.line_num
        if cells == [END]:
            return
        if any(END in cell or swallowed_row.search(cell) for cell in cells):
            raise UnusableError(f"has a quotation mark that is never closed, on {where}")
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or [cell.strip() for cell in cells] == [name.strip() for name in header]:
            continue
        if len(cells) > len(header):
            if header[-1] != caption_column:
                yield where, UnusableError(f"has more cells than the header; put its caption in quotes ({cells[0]})")
                continue
            cells[len(header) - 1 :] = [separator.join(cells[len(header) - 1 :])]
        try:
            padded = [*map(recode, cells), *[""] * len(header)]
            yield where, dict(reversed(list(zip(header, padded, strict=False))))
        except UnusableError as error:
            yield where, error


def _unpadded(mark: str) -> Callable[[str], str]:
    """Drop the spaces between a separator and an opening quote, which the csv module would take for text."""
    pattern = re.compile(rf'^([^"]*?{mark}) +(?="[^"]*"\s*(?:{mark}|$))')
    return lambda line: pattern.sub(r"\1", line) if ' "' in line else line


def _parquet_rows(file: File, roles: Roles) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with file.open() as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            schema = table.schema_arrow
            needed = dict(zip(roles, _needed_columns(schema.names, roles), strict=True))
            if "picture" in needed:  # Pictures that are held come before a column that says what they were called.
                needed["picture"] = _held_column(schema) or needed["picture"]
            columns = [*needed.values(), *(reference_columns(tuple(schema.names)) if "picture" in needed else ())]
            batches = table.iter_batches(PARQUET_BATCH, columns=columns, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"row {number}", row
        except pyarrow.ArrowException as error:
            raise UnusableError(f"is truncated or is not Parquet ({error})") from error
