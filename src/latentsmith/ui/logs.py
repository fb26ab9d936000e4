"""Reading the files of lines that a job is adding to, without reading them whole each time."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from latentsmith.events.types import Event

KINDS = {kind.kind: TypeAdapter(kind) for kind in Event.__subclasses__()}
TAIL_BYTES = 2**14
OVERLAP_BYTES = 256


class Activity(NamedTuple):
    stage: str
    done: int = 0
    total: int | None = None


class Follower:
    """Gives the whole lines that were added since it was last asked."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._overlap = path, 0, b""

    def read(self) -> tuple[bytes, bool]:
        """And whether they are from the start, as when a run that resumes has rewritten the file."""
        try:
            with self._path.open("rb") as stream:
                stream.seek(self._offset - len(self._overlap))
                if stream.read(len(self._overlap)) != self._overlap:
                    self._offset, self._overlap = stream.seek(0), b""
                data = stream.read()
        except FileNotFoundError:
            self._offset, self._overlap, data = 0, b"", b""
        lines, is_from_start = data[: data.rfind(b"\n") + 1], not self._offset
        self._offset, self._overlap = (
            self._offset + len(lines),
            (self._overlap + lines[-OVERLAP_BYTES:])[-OVERLAP_BYTES:],
        )
        return lines, is_from_start


def last_lines(path: Path) -> list[bytes]:
    with suppress(OSError), path.open("rb") as stream:
        start = stream.seek(max(stream.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return stream.read().splitlines()[bool(start) :]
    return []


def events_in(lines: list[bytes]) -> list[dict[str, Any]]:
    """Without the lines that a kill cut short, or that are no event of this version."""
    events = []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            event = KINDS[(fields := json.loads(line))["kind"]].validate_python(fields)
            events.append({"kind": event.kind} | vars(event))
    return events


def activity_in(events: list[dict[str, Any]]) -> Activity | None:
    """The innermost stage that has not ended."""
    ended = set()
    for event in reversed(events):
        if event["kind"] == "failure":  # What came before was another job's.
            break
        if event["kind"] == "progress" and event["stage"] not in ended:
            return Activity(event["stage"], event["done"], event["total"])
        if event["kind"] == "stage" and event["name"] not in ended:
            if event["state"] == "started":
                return Activity(event["name"])
            ended.add(event["name"])
    return None


def modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0
