"""From what a user calls a model to its files."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.runtime.files import PathLike, absolute
from latentsmith.weights.component import Component
from latentsmith.weights.repository import Folder, Repository
from latentsmith.weights.runs import RunFolder

HUB_ID = r"\w[\w.-]*/\w[\w.-]*(@\S+)?"
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".bin", ".gguf")


@dataclass(frozen=True)
class Located:
    """A pipeline's files, with the VAE that replaces its own, and the LoRA of the run that it was named by."""

    repository: Repository
    vae: Component
    loras: tuple[Path, ...] = ()

    @property
    def has_own_vae(self) -> bool:
        return self.vae.repository is self.repository


def locate(model: PathLike, aliases: Mapping[str, str], vae: PathLike | None = None) -> Located:
    """A model or run folder of that name comes first, then an alias, then the Hub."""
    name, run = os.fspath(model), RunFolder(Path(absolute(model)))
    is_pipeline = os.path.isfile(run.path / "model_index.json")
    if not is_pipeline and (config := run.read_config()) is not None:
        return _locate_run(run, config, aliases, vae)
    if not is_pipeline and (target := aliases.get(name.lower())):
        repository = Folder(Path(target), name.lower()) if os.path.isabs(target) else _open(target, {})
    else:
        repository = _open(name, aliases)
    if "model_index.json" not in repository.files:
        raise repository.missing("model_index.json")
    if vae is None:
        return Located(repository, Component(repository, "vae"))
    other = _open(os.fspath(vae), {})
    return Located(repository, Component(other, "vae" if "vae/config.json" in other.files else ""))


def _locate_run(
    run: RunFolder, config: Mapping[str, object], aliases: Mapping[str, str], vae: PathLike | None
) -> Located:
    if not (run.model if config.get("full") else run.lora).exists():
        raise LatentsmithError(f"The run {run.path} has saved no weights yet. Run its train command again.")
    if config.get("full"):
        return locate(run.model, aliases, vae)
    try:
        base = locate(str(config["model"]), aliases, vae or (str(config["vae"]) if "vae" in config else None))
    except LatentsmithError as error:
        raise LatentsmithError(f"{error} (It is the base model named in {run.config}.)") from error
    return replace(base, loras=(run.lora,))


def _open(name: str, aliases: Mapping[str, str]) -> Repository:
    path = Path(absolute(name))
    if name and os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        raise LatentsmithError(
            f"{name} is a single file, and models are read from folders in the diffusers layout. Convert a "
            "checkpoint with diffusers' from_single_file and save_pretrained. A LoRA goes after --lora."
        )
    if re.fullmatch(HUB_ID, name) and not name.endswith(WEIGHT_SUFFIXES) and "--" not in name and ".." not in name:
        from latentsmith.weights.hub import open_hub

        return open_hub(name)
    known = f", or one of these names: {', '.join(aliases)}" if aliases else ""
    raise LatentsmithError(
        f"There is no model {name!r}.{did_you_mean(name, aliases)} Give a folder, a Hub id like owner/model{known}."
    )
