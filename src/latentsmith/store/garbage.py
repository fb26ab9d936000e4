"""`store gc`: removing the shards that nothing uses."""

import time
from contextlib import closing
from typing import TypedDict

from latentsmith.errors import explain_os_errors
from latentsmith.runtime.files import PathLike
from latentsmith.runtime.scratch import scratch_database
from latentsmith.store.shelf import Shelf, Store, written_at
from latentsmith.store.upkeep import open_existing
from latentsmith.store.uses import Use, list_uses, used_keys

UNFINISHED_SECONDS = 24 * 3600  # A younger shard with no commit may be one that a job is still writing.


class Collection(TypedDict):
    store: str
    deleted: bool
    shards: list[str]
    entries: int
    bytes: int
    kept_for: list[str]
    forgotten: list[str]


def gc(store: PathLike | None = None, *, delete: bool = False, runs_only: bool = False) -> Collection:
    """List, and with `delete` remove, every shard that holds nothing in use.

    In use is whatever a run, a dataset or a list of captions needs, for as long as it exists. With `runs_only`, only
    runs count. Shards are never rewritten, since running jobs read them by offset: one used entry keeps its shard.
    """
    opened = open_existing(store)
    result = Collection(store=opened.location, deleted=delete, shards=[], entries=0, bytes=0, kept_for=[], forgotten=[])
    # Shards are listed before uses. A job records its use before it writes, so no listed shard's use can be missed.
    shelves = [(shelf, shelf.listing("shards", ".safetensors")) for shelf in opened.shelves()]
    doomed: list[tuple[Shelf, str]] = []
    forgotten: list[Use] = []
    with closing(scratch_database("CREATE TABLE used (shelf, key, PRIMARY KEY (shelf, key)) WITHOUT ROWID")) as used:
        for use in list_uses(opened):
            is_kept = not use.users or any(not u.is_gone and (u.kind == "run" or not runs_only) for u in use.users)
            result["kept_for" if is_kept else "forgotten"] += [
                f"{u.kind} {u.location or '(a list)'}" for u in use.users[:1]
            ]
            if is_kept:
                used.executemany("INSERT OR IGNORE INTO used VALUES (?, ?)", used_keys(opened, use))
            else:
                forgotten.append(use)
        query = "SELECT 1 FROM used WHERE shelf = ? AND key = ?"
        for shelf, shards in shelves:
            damaged = shelf.damaged()
            for shard, info in shards.items():
                if commit := shelf.commit(shard):
                    sound = (entry.key for entry in commit.entries if (shard, entry.key) not in damaged)
                    if any(used.execute(query, (shelf.address, key)).fetchone() for key in sound):
                        continue
                elif time.time() - written_at(shard) < UNFINISHED_SECONDS:
                    continue
                doomed.append((shelf, shard))
                result["shards"].append(shelf.shard_path(shard))
                result["entries"] += len(commit.entries) if commit else 0
                result["bytes"] += info["size"]
    if delete:
        _delete(opened, doomed, forgotten)
    return result


def _delete(store: Store, shards: list[tuple[Shelf, str]], uses: list[Use]) -> None:
    with explain_os_errors(f"delete from {store.location}"):
        for shelf, shard in shards:  # The commit goes first, so that a kill leaves no commit without its shard.
            for path in (shelf.commit_path(shard), shelf.shard_path(shard)):
                if store.filesystem.exists(path):
                    store.filesystem.rm_file(path)
        for use in uses:
            store.filesystem.rm(use.folder, recursive=True)
