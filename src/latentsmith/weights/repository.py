"""A model's files, wherever they are."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.memo import Memo, local_stamp


class Repository(ABC):
    """`name` finds the same files again from any working folder. File names use forward slashes."""

    name: str

    @property
    @abstractmethod
    def files(self) -> frozenset[str]:
        """Every file, down to one folder deep at least."""

    @abstractmethod
    def fetch(self, file: str) -> Path:
        """A local path to the file, downloading it if need be."""

    def digest(self, file: str) -> str:
        """The file's SHA-256, which is also how the Hub identifies weights."""
        path = self.fetch(file).resolve()
        with explain_os_errors(f"read {path}"), Memo("sha256") as memo:
            stamp = local_stamp(path.stat())
            if (digest := memo.recall(str(path), stamp)) is None:
                with path.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                memo.remember(str(path), stamp, digest)
        return str(digest)

    def read_bytes(self, file: str) -> bytes:
        path = self.fetch(file)
        with explain_os_errors(f"read {path}"):
            return path.read_bytes()

    def read_json(self, file: str) -> dict[str, Any]:
        if file not in self.files:
            raise self.missing(file)
        path = f"{self.name}/{file}"
        try:
            document = json.loads(self.read_bytes(file))
        except ValueError as error:
            raise LatentsmithError(f"{path} is not valid JSON ({error}).") from error
        if not isinstance(document, dict):
            raise LatentsmithError(f"{path} should hold a JSON object.")
        return document

    def missing(self, what: str) -> LatentsmithError:
        return LatentsmithError(f"{self.name} has no {what}. Is it a whole model in the diffusers layout?")


class Folder(Repository):
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)

    @cached_property
    def files(self) -> frozenset[str]:
        paths = (*self.path.glob("*"), *self.path.glob("*/*"))
        return frozenset(path.relative_to(self.path).as_posix() for path in paths if os.path.isfile(path))

    def fetch(self, file: str) -> Path:
        return self.path / file
