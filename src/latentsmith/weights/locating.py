"""From what a user calls a model to its files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.runtime.files import PathLike, absolute, is_url
from latentsmith.runtime.progress import note
from latentsmith.runtime.runs import RunFolder
from latentsmith.weights.component import Component
from latentsmith.weights.remote import Remote
from latentsmith.weights.repository import Folder, Repository

HUB_ID = r"\w[\w.-]*/\w[\w.-]*(@\S+)?"
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".bin", ".gguf")


@dataclass(frozen=True)
class Located:
    """A model's files, the parts that replace or complete its own, and the LoRA of the run that it was named by.

    `named` has the arguments that find the same parts again from any working folder.
    """

    repository: Repository
    named: dict[str, Any]
    parts: dict[str, Component]
    loras: tuple[Path, ...] = ()

    def component(self, folder: str) -> Component:
        return self.parts.get(folder) or Component(self.repository, folder)

    @property
    def vae(self) -> Component:
        return self.component("vae")

    @property
    def has_own_vae(self) -> bool:
        return self.vae.repository is self.repository


@dataclass(frozen=True)
class Locator:
    """`downloads` is where files from the Hub or a bucket are kept, in place of the usual folders."""

    aliases: Mapping[str, str]
    downloads: PathLike | None = None

    def locate(
        self,
        model: PathLike,
        vae: PathLike | None = None,
        text_encoder: Sequence[PathLike] = (),
        model_yaml: PathLike | None = None,
    ) -> Located:
        """A diffusers folder of that name comes first, then an alias, a run folder, and the Hub."""
        name, run = os.fspath(model), RunFolder(Path(absolute(model)))
        is_pipeline = os.path.isfile(run.path / "model_index.json")
        if not is_pipeline and (target := self.aliases.get(name.lower())):
            if os.path.isfile(run.config):
                note(f"{name} is the model of that name. For the run in the folder {name}, write ./{name}")
            repository = Folder(Path(target), name.lower()) if os.path.isabs(target) else self._open(target)
        elif not is_pipeline and (config := run.read_config()) is not None:
            return self._locate_run(run, config, vae)
        else:
            repository = self._open(name)
        if text_encoder or model_yaml:
            raise LatentsmithError("--text-encoder and --model-yaml go with a single-file checkpoint.")
        named = {"model": repository.name, "vae": None, "text_encoder": None, "model_yaml": None}
        if vae is None:
            return Located(repository, named, {})
        other = self.locate(vae).repository
        part = Component(other, "vae", "vae" if "vae/config.json" in other.files else "")
        return Located(repository, named | {"vae": other.name}, {"vae": part})

    def _locate_run(self, run: RunFolder, config: Mapping[str, object], vae: PathLike | None) -> Located:
        if not (run.model if config.get("full") else run.lora).exists():
            raise LatentsmithError(f"The run {run.path} has saved no weights yet. Run its train command again.")
        if config.get("full"):
            return self.locate(run.model, vae)
        try:
            base = self.locate(str(config["model"]), vae or (str(config["vae"]) if "vae" in config else None))
        except LatentsmithError as error:
            raise LatentsmithError(f"{error} (It is the base model named in {run.config}.)") from error
        return replace(base, loras=(run.lora,))

    def _open(self, name: str) -> Repository:
        path, downloads = Path(absolute(name)), Path(absolute(self.downloads)) if self.downloads else None
        if is_url(name):
            return Remote(name, downloads)
        if name and os.path.isdir(path):
            return Folder(path)
        if os.path.isfile(path):
            raise LatentsmithError(
                f"{name} is a single file, and models are read from folders in the diffusers layout. Convert a "
                "checkpoint with diffusers' from_single_file and save_pretrained. A LoRA goes after --lora."
            )
        if re.fullmatch(HUB_ID, name) and not name.endswith(WEIGHT_SUFFIXES) and "--" not in name and ".." not in name:
            from latentsmith.weights.hub import open_hub

            return open_hub(name, downloads)
        raise LatentsmithError(
            f"There is no model {name!r}.{did_you_mean(name, self.aliases)} Give a folder, a Hub id like "
            f"owner/model, or one of these names: {', '.join(self.aliases)}."
        )
