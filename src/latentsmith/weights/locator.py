"""From what a user calls a model to its files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.events.jobs import note
from latentsmith.files.atomic import refuse_unfinished
from latentsmith.files.paths import WEIGHT_SUFFIXES, PathLike, absolute, is_url, local_path
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_weights import run_of, saved_weights
from latentsmith.weights.component import Component
from latentsmith.weights.modular import as_pipeline, is_pipeline_folder
from latentsmith.weights.remote import open_url
from latentsmith.weights.repository import Folder, Licence, Repository
from latentsmith.weights.single_file import FallbackRepo, SingleFile

HUB_ID = r"(?a)\w[\w.-]*/\w[\w.-]*(@\S+)?"
HUB_FILE = r"(?a)(?P<model>(?P<owner>\w[\w.-]*)/\w[\w.-]*(@[^\s/]+)?)/(?P<file>\S+)"


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, the parts that replace or complete its own, and the LoRA of the run that it was named by.

    `named` has the arguments that find the same parts again from any working folder.
    """

    repository: Repository
    named: dict[str, Any]
    parts: dict[str, Component]
    loras: tuple[Path, ...] = ()

    def component(self, folder: str) -> Component:
        return self.parts.get(folder) or Component(self.repository, folder)

    def is_from_fallback(self, folder: str) -> bool:
        return isinstance(self.component(folder).repository, FallbackRepo)

    @property
    def vae(self) -> Component:
        return self.component("vae")

    @property
    def has_own_vae(self) -> bool:
        return self.named["vae"] is None


class ModelLocation(NamedTuple):
    """What was named, before anything in it is read."""

    repository: Repository
    vae: Repository | None = None
    text_encoders: tuple[Repository, ...] = ()
    model_yaml: Path | None = None
    loras: tuple[Path, ...] = ()
    clip_skip: int | None = None
    spacing: str | None = None
    checkpoint: Path | None = None  # Of a full fine-tune, whose denoiser replaces the repository's.
    max_token_length: int | None = None
    release: str | None = None  # The alias of the model that a single file is.

    @property
    def named(self) -> dict[str, Any]:
        return {
            "model": str(self.checkpoint or self.repository.name),
            "vae": self.vae and self.vae.name,
            "text_encoder": [each.name for each in self.text_encoders] or None,
            "model_yaml": self.model_yaml and str(self.model_yaml),
            "clip_skip": self.clip_skip,
            "spacing": self.spacing,
        } | {key: value for key in ("max_token_length", "release") if (value := getattr(self, key))}


@dataclass(frozen=True)
class Locator:
    """A resolver of models' names. `downloads` keeps files from the Hub or a bucket, in place of the usual folders."""

    aliases: Mapping[str, str]
    downloads: PathLike | None = None
    licences: Mapping[str, Licence] = field(default_factory=dict)  # By Hub id, in lower case.
    _on_hub: dict[str, Repository | None] = field(default_factory=dict, compare=False)  # Several parts may share one.

    def locate(
        self,
        model: PathLike,
        vae: PathLike | None = None,
        text_encoder: PathLike | Sequence[PathLike] | None = None,
        model_yaml: PathLike | None = None,
        clip_skip: int | None = None,
        spacing: str | None = None,
        max_token_length: int | None = None,
        release: str | None = None,
    ) -> ModelLocation:
        """A diffusers folder of that name comes first, then an alias, a run or checkpoint, a file, and the Hub."""
        name, path = os.fspath(model), Path(absolute(model))
        encoders = [text_encoder] if isinstance(text_encoder, str | os.PathLike) else list(text_encoder or ())
        reading: dict[str, Any] = {"clip_skip": clip_skip, "spacing": spacing, "max_token_length": max_token_length}
        reading["release"] = release.lower() if release else None
        is_pipeline = is_pipeline_folder(path)
        if not is_pipeline and (target := self.aliases.get(name.lower())):
            if os.path.isfile(RunFolder(path).config):
                note(f"{name} is the model of that name. For the run in the folder {name}, write ./{name}")
            repository = Folder(Path(target), name.lower()) if os.path.isabs(target) else self.open(target)
        elif not is_pipeline and (run := run_of(path) or run_of(path := Path(os.path.realpath(path)))):
            parts = {"vae": vae, "text_encoder": encoders, "model_yaml": model_yaml}
            return self._locate_run(run, path, **parts, **reading)
        elif not is_pipeline and os.path.isfile(RunFolder(path).lora) and not os.path.isfile(path / "config.json"):
            raise LatentsmithError(
                f"{name} holds a LoRA, and is not in a run. Name its base model, and give it after --lora."
            )
        else:
            repository = self.open(name)
        other_vae = None if vae is None else self.locate(vae).repository
        other_encoders = tuple(self.locate(each).repository for each in encoders)
        yaml = None if model_yaml is None else local_path(model_yaml, "--model-yaml")
        return ModelLocation(repository, other_vae, other_encoders, yaml, **reading)

    def _locate_run(self, run: RunFolder, path: Path, **flags: Any) -> ModelLocation:
        """`path` is the run, or one of its checkpoints. A flag replaces what the run recorded for it."""
        config = run.read_config() or {}
        weights = saved_weights(run, path)
        if weights == run.model:
            return self.locate(run.model, **flags)
        try:
            base = self.locate(str(config["model"]), **{key: given or config.get(key) for key, given in flags.items()})
        except LatentsmithError as error:
            raise LatentsmithError(f"{error} (It is the base model named in {run.config}.)") from error
        return base._replace(checkpoint=weights.parent) if config.get("full") else base._replace(loras=(weights,))

    def open(self, name: str) -> Repository:
        return as_pipeline(self._find(name))

    def _find(self, name: str) -> Repository:
        path, downloads = Path(absolute(name)), Path(absolute(self.downloads)) if self.downloads else None
        if is_url(name):
            return open_url(name, downloads, WEIGHT_SUFFIXES)
        refuse_unfinished(path)
        if name and os.path.isdir(path):
            return Folder(path)
        if os.path.isfile(path):
            return SingleFile(str(path), Folder(path.parent), path.name)
        if "--" not in name and ".." not in name and name not in self._on_hub:
            self._on_hub[name] = _on_the_hub(name, downloads, self.licences)
        if repository := self._on_hub.get(name):
            return repository
        raise LatentsmithError(
            f"There is no model '{name}'.{did_you_mean(name, self.aliases)} Give a folder, a file, a Hub id like "
            f"owner/model, or one of these names: {', '.join(self.aliases)}."
        )


def _on_the_hub(name: str, downloads: Path | None, licences: Mapping[str, Licence]) -> Repository | None:
    from latentsmith.weights.hub import open_hub

    licence = licences.get("/".join(re.split("[/@]", name.lower())[:2]))
    if not name.lower().endswith(WEIGHT_SUFFIXES):
        return open_hub(name, downloads, licence=licence) if re.fullmatch(HUB_ID, name) else None
    match = re.fullmatch(HUB_FILE, name)
    if not match or os.path.isdir(match["owner"]):  # Under a folder that is here, it is a mistyped path.
        return None
    holder = open_hub(match["model"], downloads, (match["file"],), licence)
    if match["file"] not in holder.files:
        raise LatentsmithError(f"{match['model']} has no file {match['file']}. Check the name.")
    return SingleFile(name, holder, match["file"])
