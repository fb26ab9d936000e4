"""One part of a model, such as its VAE or its tokenizer: a folder of a repository."""

import posixpath
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from latentsmith.compute.threads import map_ahead
from latentsmith.errors import LatentsmithError
from latentsmith.files.model_files import START_BYTES, refuse_mistaken
from latentsmith.files.state_dict import LazyStateDict, Weights
from latentsmith.weights.configs import checked
from latentsmith.weights.repository import Download, Repository

# In order of preference. The Hub often holds several of these for one network, and only one is downloaded.
WEIGHT_FILES = [
    name
    for stems, kind in (
        (("diffusion_pytorch_model", "model"), "safetensors"),
        (("diffusion_pytorch_model", "pytorch_model"), "bin"),
    )
    for variant in ("", ".bf16", ".fp16")
    for stem in stems
    for name in (f"{stem}{variant}.{kind}", f"{stem}.{kind}.index{variant}.json")
]
HALF = (0.4, 0.7)  # The size of a float16 copy of float32 weights, beside theirs. Headers and integers do not shrink.
TOKENIZER_FILES = (
    *("tokenizer.json", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
PROCESSOR_FILES = (
    *("chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
PROCESSOR = "processor"
# Keys that say who saved a config, from where, or in what precision, and change no result.
INCIDENTAL = ("_diffusers_version", "_name_or_path", "name_or_path", "transformers_version", "dtype", "torch_dtype")


@dataclass(frozen=True)
class Component:
    """The files of one network or tokenizer of a pipeline.

    `folder` is its name in the pipeline. One that came from elsewhere is `within` another folder there.
    A text encoder's `tokenizer` is given if it is not the one beside it. `edit` changes its tensors as they are read.
    """

    repository: Repository
    folder: str
    within: str | None = None
    tokenizer: "Component | None" = None
    overrides: dict[str, Any] = field(default_factory=dict, compare=False)  # Of its config.
    edit: Callable[[Weights], Weights] | None = None

    def __str__(self) -> str:
        return posixpath.join(self.repository.name, self._file("")).rstrip("/")

    def _file(self, name: str) -> str:
        return posixpath.join(self.folder if self.within is None else self.within, name)

    def arrange(self, stored: Weights) -> Weights:
        """From the tensors of its files to its own."""
        return self.edit(stored) if self.edit else stored

    def _has(self, name: str) -> bool:
        return self._file(name) in self.repository.files

    def fetch(self, name: str) -> Path:
        if not self._has(name):
            raise self.repository.missing(self._file(name))
        return self.repository.fetch(self._file(name))

    def open(self, name: str) -> LazyStateDict:
        return self.repository.open(self._file(name))

    def read_bytes(self, name: str) -> bytes:
        return self.repository.read_bytes(self._file(name))

    def read_json(self, name: str) -> dict[str, Any]:
        return self.repository.read_json(self._file(name))

    @cached_property
    def config(self) -> dict[str, Any]:
        return checked(self.read_json("config.json") | self.overrides, f"the config of {self}")

    def setting(self, name: str) -> Any:
        """One that has no default. It is the language model's, where the checkpoint also has a vision encoder."""
        if name not in (settings := self.config.get("text_config", self.config)):
            raise LatentsmithError(f"The config.json of {self} lacks {name!r}.")
        return settings[name]

    @property
    def variants(self) -> list[str]:
        """The weight files or indexes that would serve. The first is read, whatever is downloaded meanwhile."""
        known, folder = self.repository.variants, self._file("")
        if folder not in known:
            known[folder] = self._find_variants()
        return known[folder]

    def _find_variants(self) -> list[str]:
        """float32 weights and their `.fp16` copy, the lesser download first. With none to make, that is float32."""
        names = list(filter(self._has, WEIGHT_FILES))
        halves = [name for name in names[1:] if ".fp16" in name and (".bin" in name) == (".bin" in names[0])]
        whole: dict[str, list[str]] = {}
        for name in (names[0], halves[0]) if halves else ():
            with suppress(LatentsmithError):  # Offline, an index may be here without its shards.
                whole[name] = list(map(self._file, self._files_of(name)))
        if len(whole) < 2:
            return list(whole) or names[:1]
        repository = self.repository
        plain, half = (sum(map(repository.size, files)) for files in whole.values())
        # A bucket gives no digests, so there is no telling which of its variants a store or a run was made with.
        if not (repository.lists_digests and HALF[0] * plain < half < HALF[1] * plain):
            return names[:1]
        return sorted(whole, key=lambda name: sum(repository.to_download(file).bytes for file in whole[name]))

    def _weights_name(self) -> str:
        if not self.variants:
            raise self.repository.missing(self._file("*.safetensors"))
        return self.variants[0]

    @property
    def variant(self) -> str | None:
        """As `from_pretrained` takes it."""
        return next((each for each in ("fp16", "bf16") if f".{each}." in self._weights_name()), None)

    def weight_files(self, wanted: Callable[[str], bool] = lambda key: True) -> list[str]:
        """The files that hold the wanted tensors. Other shards are never downloaded."""
        return self._files_of(self._weights_name(), wanted)

    def _files_of(self, name: str, wanted: Callable[[str], bool] = lambda key: True) -> list[str]:
        if not name.endswith(".json"):
            return [name]
        shards = sorted({shard for key, shard in self.read_json(name).get("weight_map", {}).items() if wanted(key)})
        for shard in shards:
            if not self._has(shard):
                raise self.repository.missing(self._file(shard))
        return shards

    def size(self) -> int:
        """The bytes of its weight files. Nothing is downloaded."""
        return sum(self.repository.size(self._file(name)) for name in self.weight_files())

    def downloads(self, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Download]:
        """For those of its weight files that are not yet on this machine, by where they are."""
        files = map(self._file, self.weight_files(wanted))
        found = {f"{self.repository.name}/{file}": self.repository.to_download(file) for file in files}
        return {name: download for name, download in found.items() if download.bytes}

    def knows_identity(self, wanted: Callable[[str], bool] = lambda key: True) -> bool:
        """Whether `identity` has no weights to download."""
        return all(self.repository.knows_digest(self._file(name)) for name in self.weight_files(wanted))

    def check_files(self, wanted: Callable[[str], bool] = lambda key: True) -> bool:
        """Refuse any weight file on this machine that is not a whole one. Tells whether they all are here."""
        names = self.weight_files(wanted)
        opened = [self.open(name) for name in names if not self.repository.to_download(self._file(name)).bytes]
        return len(opened) == len(names)

    def fetch_network(self) -> Path:
        """The folder, with the config and all the weights in it, for a library that loads by itself."""
        return [self.fetch(name) for name in (self._weights_name(), *self.weight_files(), "config.json")][-1].parent

    def identity(self, wanted: Callable[[str], bool] = lambda key: True) -> dict[str, Any]:
        """All that makes this network compute what it does, found without loading it."""
        self.check_files(wanted)
        digests = list(map_ahead(self.repository.digest, map(self._file, self.weight_files(wanted))))
        return {"config": essential(self.config), "weights": digests}

    def weight_copies(self) -> dict[str, str]:
        """The files of one set of weights, and names for their copies with which diffusers needs no `variant`."""
        plain = self._weights_name().replace(".fp16", "").replace(".bf16", "")
        return {name: name for name in self.weight_files()} | {self._weights_name(): plain}

    def tokenizer_documents(self) -> list[str]:
        """With the files that only a pipeline's own tokenizer or processor reads."""
        return [*self.tokenizer_files(), *filter(self._has, PROCESSOR_FILES)]

    @property
    def has_vocabulary(self) -> bool:
        return any(self._has(name) for name in TOKENIZER_FILES[:5])

    def tokenizer_files(self) -> list[str]:
        if not self.has_vocabulary:
            raise self.repository.missing(self._file("tokenizer.json"))
        names = [name for name in TOKENIZER_FILES if self._has(name)]
        for name in names:
            refuse_mistaken(f"{self}/{name}", self.read_bytes(name)[:START_BYTES])
        return names

    def tokenizer_identity(self) -> dict[str, Any]:
        return {
            name: essential(self.read_json(name)) if "config" in name else self.repository.digest(self._file(name))
            for name in self.tokenizer_files()
        }


def keep_variants(parts: Sequence[Component], was_used: Callable[[], bool]) -> None:
    """Hold the parts, for good, to the first of their variants with which `was_used` is true. With none, do nothing."""
    offered = [list(part.variants) for part in parts]
    if all(len(names) < 2 for names in offered):
        return
    for choice in product(*([[name] for name in names] or [[]] for names in offered)):
        for part, names in zip(parts, choice, strict=True):
            part.variants[:] = names
        with suppress(LatentsmithError):  # A damaged file is reported if it is the one to be read.
            if was_used():
                return
    for part, names in zip(parts, offered, strict=True):
        part.variants[:] = names


def tokenizer_folder(encoder_folder: str, index: Container[str] = ()) -> str:
    """A pipeline whose `index` names no tokenizer may have it in its processor."""
    folder = encoder_folder.replace("text_encoder", "tokenizer")
    return PROCESSOR if PROCESSOR in index and folder not in index else folder


def essential(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in INCIDENTAL}
