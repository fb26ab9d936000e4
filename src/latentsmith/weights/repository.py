"""A model's files, wherever they are."""

import hashlib
import os
from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import check_stop
from latentsmith.files.memo import Memo, local_stamp
from latentsmith.files.model_files import MAX_JSON_BYTES, parse_json, read_small
from latentsmith.files.state_dict import LazyStateDict, open_elsewhere, open_state_dict
from latentsmith.weights.configs import checked

MAX_DOCUMENT_BYTES = 10**8  # The largest released tokenizers have a third of this.
NOTED_BYTES = 10**8  # A download is announced from this size.


class Download(NamedTuple):
    """What is still to be fetched, and the folder that it would go to."""

    bytes: int = 0
    folder: Path | None = None


class Licence(NamedTuple):
    """The terms of a model on the Hub. A gated one is given only to those who have accepted them there."""

    name: str  # As it would follow "is under".
    is_gated: bool = False
    caveat: str = ""  # A sentence on what it forbids.

    def words(self, repo: str) -> str:
        gate = f"It is gated: accept that at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN."
        return " ".join(filter(None, [f"{repo} is under {self.name}.", self.caveat, gate * self.is_gated]))


APACHE = Licence("the Apache 2.0 licence")
NON_COMMERCIAL = "It does not allow commercial use of the model."


class Repository(ABC):
    """A set of files: a folder, a repo on the Hub or a bucket. File names use forward slashes."""

    name: str  # It finds the same files again from any working folder.
    files: frozenset[str]  # Down to one folder deep at least.
    lists_digests = True  # Whether its weights can be identified without downloading them.

    @cached_property
    def variants(self) -> dict[str, list[str]]:
        """What each folder's `Component.variants` came to. It is kept here to go along to other processes."""
        return {}

    @abstractmethod
    def fetch(self, file: str) -> Path:
        """A local path to the file, downloading it if need be."""

    def size(self, file: str) -> int:
        with explain_os_errors(f"read {self.name}/{file}"):
            return self.fetch(file).stat().st_size

    def to_download(self, file: str) -> Download:
        return Download()

    def read_start(self, file: str, count: int) -> bytes:
        """The file's first bytes. A remote repository gets them without downloading the rest."""
        with self.fetch(file).open("rb") as stream:
            return stream.read(count)

    def open(self, file: str) -> LazyStateDict:
        """Of a safetensors or GGUF file that has not been downloaded, only the header is, until a tensor is read."""
        if self.to_download(file).bytes:
            read_start, fetch = partial(self.read_start, file), partial(self.fetch, file)
            return open_elsewhere(f"{self.name}/{file}", self.size(file), read_start, fetch)
        return open_state_dict(self.fetch(file))

    def knows_digest(self, file: str) -> bool:
        """Whether `digest` has nothing to download."""
        return not self.to_download(file).bytes

    def digest(self, file: str) -> str:
        """The file's SHA-256, which is also how the Hub identifies weights."""
        path = self.fetch(file).resolve()
        with explain_os_errors(f"read {path}"), Memo("sha256") as memo:
            stamp = local_stamp(path.stat())
            if (digest := memo.recall(str(path), stamp)) is None:
                check_stop()
                with path.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                memo.remember(str(path), stamp, digest)
        return str(digest)

    def read_bytes(self, file: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        return read_small(self.fetch(file), limit, f"{self.name}/{file}")

    def read_json(self, file: str) -> dict[str, Any]:
        if file not in self.files:
            raise self.missing(file)
        name = f"{self.name}/{file}"
        return checked(parse_json(self.read_bytes(file, MAX_JSON_BYTES), name), name)

    def missing(self, what: str) -> LatentsmithError:
        return LatentsmithError(f"{self.name} has no {what}. Is it a whole model in the diffusers layout?")


class Folder(Repository):
    patterns: tuple[str, ...] = ("*", "*/*")

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)

    @cached_property
    def files(self) -> frozenset[str]:  # type: ignore[override]
        paths = (path for pattern in self.patterns for path in self.path.glob(pattern))
        return frozenset(path.relative_to(self.path).as_posix() for path in paths if os.path.isfile(path))

    def fetch(self, file: str) -> Path:
        return self.path / file
