"""Captions: from files and cells, and with a trigger word."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from latentsmith.data import names
from latentsmith.data.files import Blob, UnusableError, check_size
from latentsmith.data.records import Record, Sample, Skipped, Uncaptioned
from latentsmith.runtime.text import decode_text, well_formed

MAX_BYTES = 10**6
COLUMNS = ("text", "caption", "prompt", "captions", "description", "txt", "tags")  # In order of preference.


def find_column(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first wanted column that is present, whatever its letter case, spaces or punctuation."""
    plain = {re.sub(r"[\W_]", "", column).lower(): column for column in reversed(list(present))}
    return next((plain[key] for key in (name.replace("_", "") for name in wanted) if key in plain), None)


def tidy(text: str) -> str:
    return well_formed(text).replace("\r\n", "\n").replace("\r", "\n").strip().lstrip("\ufeff")


def from_row(row: Mapping[str, Any]) -> str | None:
    """The caption in a table's row or a JSON object. Of several captions the first counts; tags are joined."""
    column = find_column(row, COLUMNS)
    value = None if column is None else row[column]
    if isinstance(value, list):
        value = ", ".join(map(str, value)) if find_column([str(column)], ["tags"]) else next(iter(value), None)
    if value is None:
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
        if caption is not None:
            return Sample(name, caption, picture, repeats)
    if fallback is not None:
        return Sample(name, fallback, picture, repeats)
    wanted = names.stem(posixpath.basename(name))
    return Uncaptioned(name, f"has no caption: add {wanted}.txt beside it, or pass --trigger", picture)


def with_trigger(caption: str, trigger: str | None) -> str:
    """Put the trigger where the caption says `[trigger]`, or else first, unless the caption has it already."""
    if not trigger:
        return caption
    caption = caption.replace("[trigger]", trigger)
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger
