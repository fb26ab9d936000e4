"""Changing a dataset's small files so that each change can be undone, and none overwrites what was not seen."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from latentsmith.errors import LatentsmithError
from latentsmith.files.atomic import remove, write_atomically, writing
from latentsmith.ui.workspace import Workspace


class Change(NamedTuple):
    """None is a file that is not there."""

    path: Path
    before: bytes | None
    after: bytes | None


def bytes_in(path: Path) -> bytes | None:
    return path.read_bytes() if os.path.lexists(path) else None


class EditHistory:
    """A dataset's edits, each a file with every byte that it replaced."""

    def __init__(self, workspace: Workspace, dataset: Path) -> None:
        self._workspace = workspace
        self._folder = workspace.state / "edits" / xxh3_64_hexdigest(os.fsencode(workspace.shown(dataset)))

    def _numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.json") if path.stem.isdecimal())

    def _latest(self) -> Path | None:
        return self._folder / f"{numbers[-1]}.json" if (numbers := self._numbers()) else None

    def _next(self) -> Path:
        return self._folder / f"{max(self._numbers(), default=0) + 1}.json"

    def last(self) -> str | None:
        """What `undo` would undo."""
        with suppress(FileNotFoundError):  # It is being undone.
            return str(json.loads(path.read_bytes())["what"]) if (path := self._latest()) else None
        return None

    def record(self, what: str, changes: Sequence[Change]) -> None:
        with writing(self._folder, wait=True):
            self._keep(self._next(), what, changes)

    def _keep(self, record: Path, what: str, changes: Sequence[Change]) -> None:
        if rows := [[self._workspace.shown(path), *(_text(data) for data in both)] for path, *both in changes]:
            write_atomically(record, json.dumps({"format": 1, "what": what, "changes": rows}))
        else:
            remove(record)

    def apply(self, what: str, changes: Sequence[Change]) -> list[str]:
        """Gives the names of the files that have changed meanwhile, and are left so.

        The record is made first, and then loses what was not written.
        """
        with writing(self._folder, wait=True):
            self._keep(record := self._next(), what, changes := [each for each in changes if each.before != each.after])
            try:
                return self._write(changes)
            finally:
                if len(done := [each for each in changes if bytes_in(each.path) == each.after]) < len(changes):
                    self._keep(record, what, done)

    def undo(self) -> tuple[str, list[str]]:
        """What was undone, and the files that have changed since, and are left so."""
        with writing(self._folder, wait=True):
            if not (path := self._latest()):
                raise LatentsmithError("There is nothing to undo.")
            edit = json.loads(path.read_bytes())
            rows = edit["changes"]
            left = self._write([Change(self._workspace.admit(name), _data(new), _data(old)) for name, old, new in rows])
            remove(path)
        return edit["what"], left

    def _write(self, changes: Sequence[Change]) -> list[str]:
        left = []
        for path, before, after in changes:
            with writing(path):
                if (found := bytes_in(path)) != before:
                    left += [path.name] * (found != after)
                elif after is None:
                    remove(path)
                else:
                    write_atomically(path, after)
        return left


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="surrogateescape")


def _data(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogateescape")
