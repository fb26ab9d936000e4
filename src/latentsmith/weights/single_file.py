"""Models that are one file: its networks as components, and the configs that a diffusers folder would have."""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import note
from latentsmith.files.atomic import write_atomically, writing
from latentsmith.files.memo import Memo, local_stamp
from latentsmith.files.model_files import check_size
from latentsmith.files.paths import cache_home
from latentsmith.files.state_dict import LazyStateDict, Shapes, Weights, shapes_of
from latentsmith.files.tensor_files import as_stored, size_in_bytes, tensor_bytes
from latentsmith.weights.component import Component, essential
from latentsmith.weights.configs import checked
from latentsmith.weights.key_conversion import Naming, to_diffusers, unfused
from latentsmith.weights.loader import plain_weights, stock_meta_model
from latentsmith.weights.repository import MAX_DOCUMENT_BYTES, Download, Repository

Config = dict[str, Any]
Value = TypeVar("Value")

DOCUMENTS_KEY = "latentsmith.documents"
DOCUMENT_NAME = r"(\w+/)?\w+\.(json|txt|model|jinja)"


class InferredConfig(NamedTuple):
    """A network's config. Settings that leave no mark on shapes are sure only if it is of a released size."""

    config: Config
    is_released: bool


@dataclass(frozen=True)
class StateDictAdapter:
    """The key map between a single-file checkpoint and one kind of network.

    `marks` matches a key that only this kind has, as other programs name it, and `diffusers_marks` as diffusers does
    where that differs. `naming` is then given diffusers' keys. `describe` reads other programs' names and shapes.
    `tidy` settles a key in either naming, and gives None for what is not a weight. `variants` are substitutions that
    settle other programs' names. `fused` has layers that some of their files hold in place of several equal ones.
    """

    kind: str
    marks: str
    describe: Callable[[Shapes], InferredConfig]
    diffusers_marks: str | None = None
    naming: Callable[[Collection[str]], Naming] | None = None
    tidy: Callable[[str], str | None] = str
    variants: Mapping[str, str] = field(default_factory=dict, compare=False)
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)

    def tidied(self, named: Mapping[str, Value], is_renamed: bool = False) -> dict[str, Value]:
        tidy = {name: value for key, value in named.items() if (name := self.tidy(key)) is not None}
        for pattern, settled in self.variants.items() if is_renamed else ():
            tidy = {re.sub(pattern, settled, key): value for key, value in tidy.items()}
        return tidy


class _Proxy(Repository):
    """A repository that passes its calls on to another."""

    _holder: Repository

    def fetch(self, file: str) -> Path:
        return self._holder.fetch(file)

    def size(self, file: str) -> int:
        return self._holder.size(file)

    def to_download(self, file: str) -> Download:
        return self._holder.to_download(file)

    def open(self, file: str) -> LazyStateDict:
        return self._holder.open(file)


class SingleFile(_Proxy):
    """One file of another repository."""

    def __init__(self, name: str, holder: Repository, file: str) -> None:
        self.name, self._holder, self.file, self.files = name, holder, file, frozenset({file})

    @property
    def path(self) -> Path | None:
        """If the user named it by one."""
        return Path(self.name) if Path(self.name).is_absolute() else None

    def contents(self) -> LazyStateDict:
        """With its weights dequantized. If it is still to be downloaded, they are good only for their shapes."""
        stored = self.open(self.file)
        return stored._replace(tensors=plain_weights(stored, self.name, not self.to_download(self.file).bytes))


@dataclass(frozen=True, kw_only=True, eq=False)
class FilePart(Component):
    """The tensors of a file that are called `keys`, less `prefix`. With `is_renamed` they have the original names."""

    repository: SingleFile
    within: str = ""
    prefix: str
    keys: frozenset[str]
    state_dict_adapter: StateDictAdapter
    is_renamed: bool
    settings: Config

    def __str__(self) -> str:
        return f"the {self.state_dict_adapter.kind} in {self.repository.name}"

    @cached_property
    def config(self) -> Config:
        return checked(self.settings | self.overrides, f"the config of {self}")

    def weight_files(self, wanted: Callable[[str], bool] = lambda key: True) -> list[str]:
        return [self.repository.file]

    def size(self) -> int:
        """Of its own tensors, as they would be written."""
        return size_in_bytes(self.arrange(self.repository.contents().tensors))

    def arrange(self, stored: Weights) -> Weights:
        own = {key.removeprefix(self.prefix): tensor for key, tensor in stored.items() if key in self.keys}
        weights = self.state_dict_adapter.tidied(own, self.is_renamed)
        if self.is_renamed and self.state_dict_adapter.naming:
            shapes = shapes_of(stock_meta_model(self.config, self).state_dict())
            weights = unfused(weights, self.state_dict_adapter.fused)
            weights = to_diffusers(weights, shapes, self.state_dict_adapter.naming(shapes), str(self))
        return super().arrange(weights)

    def identity(self, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
        """Only this part's tensors count, so checkpoints that hold the same VAE or encoder share a store's entries."""
        path = self.fetch(self.repository.file).resolve()
        with explain_os_errors(f"read {path}"), Memo("part-sha256") as memo:
            name, stamp = f"{self.prefix}:{path}", local_stamp(path.stat())
            if (digest := memo.recall(name, stamp)) is None:
                digest = self._digest(self.repository.contents().tensors)
                memo.remember(name, stamp, digest)
        return {"config": essential(self.config), "weights": [digest]}

    def _digest(self, weights: Weights) -> str:
        """Of the tensors as they are stored, with their scales and the forms that they are quantized in."""
        (stored, forms), digest = as_stored({key: weights[key] for key in self.keys}), hashlib.sha256()
        for key, (shape, dtype, read) in sorted(stored.items()):
            digest.update(f"{key.removeprefix(self.prefix)} {shape} {dtype}\n".encode())
            digest.update(tensor_bytes(read()))
        for key, form in sorted(forms):
            digest.update(f"{key.removeprefix(self.prefix)} {form}\n".encode())
        return digest.hexdigest()


class Documents(Repository):
    """The small files of a diffusers folder, held in memory. They reach the disk only for a library that needs that."""

    def __init__(self, name: str, contents: Mapping[str, bytes]) -> None:
        self.name, self._contents = name, dict(contents)
        self.files = frozenset(contents)

    def read_bytes(self, file: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        check_size(f"{self.name}/{file}", len(self._contents[file]), limit)
        return self._contents[file]

    def digest(self, file: str) -> str:
        return hashlib.sha256(self._contents[file]).hexdigest()

    def fetch(self, file: str) -> Path:
        beside = sorted(name for name in self._contents if name.rpartition("/")[0] == file.rpartition("/")[0])
        version = hashlib.sha256(str([(name, self.digest(name)) for name in beside]).encode()).hexdigest()[:32]
        path = cache_home() / "documents" / version / file
        with writing(path, wait=True), explain_os_errors(f"read {path}"):  # Workers on one machine share one copy.
            if not path.exists() or path.read_bytes() != self._contents[file]:
                write_atomically(path, self._contents[file])
        return path


def pack_documents(contents: Mapping[str, bytes]) -> dict[str, str]:
    """For a safetensors header, whose values are strings."""
    texts = {name: data.decode("latin-1") for name, data in contents.items()}
    return {DOCUMENTS_KEY: base64.b64encode(zlib.compress(json.dumps(texts).encode())).decode()}


def unpack_documents(metadata: Mapping[str, str], whose: str) -> dict[str, bytes]:
    if DOCUMENTS_KEY not in metadata:
        return {}
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(metadata[DOCUMENTS_KEY]), MAX_DOCUMENT_BYTES)
        texts = json.loads(text)
        return {name: data.encode("latin-1") for name, data in texts.items() if re.fullmatch(DOCUMENT_NAME, name)}
    except (ValueError, AttributeError, RecursionError, zlib.error) as error:
        raise LatentsmithError(f"The configs in the header of {whose} are damaged. Get the file again.") from error


class FallbackRepo(_Proxy):
    """A model on the Hub that has what a single file lacks. It is asked only when that is needed."""

    def __init__(self, name: str, connect: Callable[[str], Repository], lacks: str = "", advice: str = "") -> None:
        self.name, self._connect, self._lacks, self._advice = name, connect, lacks, advice

    @cached_property
    def _holder(self) -> Repository:  # type: ignore[override]
        try:
            repository = self._connect(self.name)
        except LatentsmithError as error:
            raise self._explained(error) from error
        if self._lacks:
            note(f"{self._lacks}, so it is taken from {self.name}.")
        return repository

    def _explained(self, error: LatentsmithError) -> LatentsmithError:
        return LatentsmithError(f"{self._lacks}, so it is taken from {self.name}. {error} Or {self._advice}.")

    @cached_property
    def files(self) -> frozenset[str]:  # type: ignore[override]
        return self._holder.files

    def knows_digest(self, file: str) -> bool:
        return self._holder.knows_digest(file)

    def digest(self, file: str) -> str:
        return self._holder.digest(file)

    def missing(self, what: str) -> LatentsmithError:
        return self._explained(self._holder.missing(what))
