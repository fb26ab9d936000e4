"""diffusers' modular pipelines. Their index has another name and form, and says which folder each part is in."""

import json
import os
from pathlib import Path

from latentsmith.errors import LatentsmithError
from latentsmith.files.state_dict import LazyStateDict
from latentsmith.weights.repository import MAX_DOCUMENT_BYTES, Download, Repository
from latentsmith.weights.single_file import Config, Documents

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"


def is_pipeline_folder(path: Path | str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in (INDEX, MODULAR_INDEX))


def as_pipeline(repository: Repository) -> Repository:
    return (
        ModularRepo(repository) if MODULAR_INDEX in repository.files and INDEX not in repository.files else repository
    )


def modular_index(index: Config) -> Config:
    """Of a folder that has each part of that ordinary index under its own name."""
    parts = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    located = {name: [*entry, {"type_hint": entry, "subfolder": name}] for name, entry in parts.items() if all(entry)}
    return {key: value for key, value in index.items() if key not in parts} | located


class ModularRepo(Repository):
    """A modular pipeline, seen as an ordinary one: with a model_index.json, and each part in a folder of its name."""

    def __init__(self, holder: Repository) -> None:
        self.name, self.lists_digests, self._holder = holder.name, holder.lists_digests, holder
        index, self._places = holder.read_json(MODULAR_INDEX), dict[str, str]()
        for name, entry in index.items():
            if isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict):
                index[name], folder = entry[:2], f"{entry[2].get('subfolder')}/"
                inside = (file for file in holder.files if file.startswith(folder))
                self._places |= {f"{name}/{file.removeprefix(folder)}": file for file in inside}
        self._index = Documents(holder.name, {INDEX: json.dumps(index).encode()})
        self.files = holder.files | {INDEX, *self._places}

    def _owner(self, file: str) -> Repository:
        return self._index if file == INDEX else self._holder

    def read_bytes(self, file: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        return self._owner(file).read_bytes(self._places.get(file, file), limit)

    def fetch(self, file: str) -> Path:
        return self._owner(file).fetch(self._places.get(file, file))

    def size(self, file: str) -> int:
        return self._owner(file).size(self._places.get(file, file))

    def to_download(self, file: str) -> Download:
        return self._owner(file).to_download(self._places.get(file, file))

    def open(self, file: str) -> LazyStateDict:
        return self._owner(file).open(self._places.get(file, file))

    def knows_digest(self, file: str) -> bool:
        return self._owner(file).knows_digest(self._places.get(file, file))

    def digest(self, file: str) -> str:
        return self._owner(file).digest(self._places.get(file, file))

    def missing(self, what: str) -> LatentsmithError:
        return self._holder.missing(what)
