"""Captions: from files and cells, and with a trigger word."""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from latentsmith.data import names
from latentsmith.data.files import Blob, UnusableError, check_size
from latentsmith.data.records import Record, Sample, Skipped, Uncaptioned
from latentsmith.runtime.text import decode_text, well_formed

MAX_BYTES = 10**6
COLUMNS = ("text", "caption", "prompt", "captions", "description", "txt", "tags")  # In order of preference.


def find_column(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first wanted column that is present, whatever its letter case, spaces or punctuation."""
    plain = _by_plain_name(tuple(present))
    return next((plain[key] for key in (name.replace("_", "") for name in wanted) if key in plain), None)


@lru_cache(maxsize=64)  # Every row of a table asks about the same columns.
def _by_plain_name(columns: tuple[str, ...]) -> dict[str, str]:
    return {re.sub(r"[\W_]", "", column).lower(): column for column in reversed(columns)}


def tidy(text: str) -> str:
    return well_formed(text).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip().lstrip("\ufeff")


def from_row(row: Mapping[str, Any]) -> str | None:
    """The caption in a table's row or a JSON object: the first of its caption columns that is not blank."""
    columns = (find_column(row, [name]) for name in COLUMNS)
    return next(filter(None, (_from_cell(row[column], column) for column in columns if column is not None)), None)


def _from_cell(value: Any, column: str) -> str | None:
    """Of several captions the first counts. Tags are joined."""
    if isinstance(value, list):
        value = ", ".join(map(str, value)) if find_column([column], ["tags"]) else next(iter(value), None)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes a blank as NaN.
        return None
    if isinstance(value, bytes):
        return _from_file(".txt", value)
    if isinstance(value, dict | list):
        raise UnusableError("is not text")
    text = str(value)
    check_size(len(text.encode(errors="replace")), MAX_BYTES)
    return tidy(text)


def _from_file(name: str, data: bytes) -> str | None:
    check_size(len(data), MAX_BYTES)
    try:
        text = decode_text(data)
        if not names.has_suffix(name, (".json",)):
            return tidy(text)
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UnusableError(f"is not valid JSON ({error})") from error
    except ValueError as error:
        raise UnusableError(str(error)) from error
    return from_row(document if isinstance(document, dict) else {"text": document})


def with_sidecars(
    name: str, picture: Blob, sidecars: Iterable[tuple[str, Blob]], kohya: tuple[int, str] | None = None
) -> Record:
    """Caption a picture from the first of its caption files that holds one, or else from its kohya folder."""
    repeats, fallback = kohya or (1, None)
    for file, blob in sidecars:
        try:
            caption = _from_file(file, blob.read(MAX_BYTES))
        except UnusableError as error:
            return Skipped(name, f"its caption {posixpath.basename(file)} {error}")
        if caption:
            return Sample(name, caption, picture, repeats)
        if caption is not None and fallback is None:
            fallback = caption  # An empty file asks for an empty caption, unless another file has words.
    if fallback is not None:
        return Sample(name, fallback, picture, repeats)
    wanted = names.stem(posixpath.basename(name))
    if wanted.startswith("."):
        return Skipped(name, "is hidden, and has no caption")
    return Uncaptioned(name, f"has no caption: add {wanted}.txt beside it, or pass --trigger", picture)


def with_trigger(caption: str, trigger: str | None) -> str:
    """Put the trigger where the caption says `[trigger]`, or else first, unless the caption has it already."""
    if not trigger:
        return caption
    caption = caption.replace("[trigger]", trigger)
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger
