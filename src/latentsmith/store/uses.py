"""Who uses which entries. Each job says so before it encodes anything, and `store gc` keeps what they name."""

import hashlib
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from glob import has_magic
from itertools import islice
from typing import Any, Literal, NamedTuple

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.files import is_url
from latentsmith.store.entries import content_key
from latentsmith.store.shelf import Store

CHUNK_KEYS = 100_000


class User(NamedTuple):
    """A run keeps all that it has ever used. Any other user's latest job replaces its earlier ones."""

    kind: Literal["run", "dataset", "captions"]
    location: str | None
    settings: Any = None
    host: str = ""

    @property
    def is_gone(self) -> bool:
        """True only where this machine can tell: for its own jobs, on a plain path."""
        place = self.location
        is_plain = place is not None and not is_url(place) and not has_magic(place) and "{" not in place
        return is_plain and self.host == socket.gethostname() and not os.path.exists(str(place))


def _name(data: bytes) -> str:
    """Files are named for their contents, so that one that was cut short can be told from a whole one."""
    return hashlib.sha256(data).hexdigest()[:32]


def record_use(store: Store, user: User, keys: Mapping[str, Iterable[str]]) -> None:
    """`keys` are by shelf address. A store that cannot be written to can still be read from, so that is no error."""
    folder, written = f"{store.root}/uses/{content_key(*user[:3])}", set()
    present = store.list(folder)

    def put(suffix: str, data: bytes) -> None:
        written.add(name := _name(data) + suffix)
        if present.get(name, {}).get("size") != len(data):
            store.write(f"{folder}/{name}", data)

    with suppress(LatentsmithError, OSError):
        put(".json", json.dumps(user._replace(host=socket.gethostname())._asdict()).encode())
        for address, each in keys.items():
            remaining = iter(each)
            while chunk := list(islice(remaining, CHUNK_KEYS)):
                put(".keys", "\n".join([address, *chunk]).encode())
        for name in present.keys() - written if user.kind != "run" else ():
            store.filesystem.rm_file(f"{folder}/{name}")


class Use(NamedTuple):
    """One user's records. It has several `users` if it ran on several machines."""

    folder: str
    users: list[User]


def _whole_files(store: Store, folder: str, suffix: str) -> Iterator[bytes]:
    for name in store.list(folder):
        if name.endswith(suffix):
            with explain_os_errors(f"read {folder}/{name}"):
                data = store.filesystem.cat_file(f"{folder}/{name}")
            if _name(data) + suffix != name:
                raise LatentsmithError(
                    f"The record {folder}/{name} is unfinished or damaged, so what it keeps is not known. "
                    "Let its job finish, or run that job again, or delete the file."
                )
            yield data


def list_uses(store: Store) -> Iterator[Use]:
    for name in store.list(f"{store.root}/uses"):
        if not name.startswith("."):
            folder = f"{store.root}/uses/{name}"
            yield Use(folder, [User(**json.loads(data)) for data in _whole_files(store, folder, ".json")])


def used_keys(store: Store, use: Use) -> Iterator[tuple[str, str]]:
    """Each key with its shelf's address."""
    for data in _whole_files(store, use.folder, ".keys"):
        address, *keys = data.decode().split("\n")
        yield from ((address, key) for key in keys)
