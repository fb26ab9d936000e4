"""The families, and finding a model's family from its configs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from latentsmith.encoders import standalone
from latentsmith.encoders.specs import TextModel
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family, has_part
from latentsmith.families.flux1 import Flux1
from latentsmith.families.flux2 import Flux2Dev, Flux2Klein
from latentsmith.families.flux3 import Flux3Klein
from latentsmith.families.krea2 import Krea2
from latentsmith.families.lcm import LatentConsistency
from latentsmith.families.qwen_image21 import QwenImage21
from latentsmith.families.sd15 import StableDiffusion
from latentsmith.families.sdxl import StableDiffusionXL
from latentsmith.families.z_image import ZImage
from latentsmith.files.paths import PathLike
from latentsmith.models.comfy_folder import MODELS, TEXT_ENCODERS, VAES, ComfyFolder, open_comfy_folder
from latentsmith.models.loader import LONE_DENOISER, ModelLoader
from latentsmith.models.lora_hints import suggest
from latentsmith.settings import Settings
from latentsmith.weights.checkpoint_part import CheckpointPart
from latentsmith.weights.component import Component
from latentsmith.weights.locator import Locator, ModelFiles, ModelLocation
from latentsmith.weights.single_file import SingleFile

FAMILIES: tuple[type[Family], ...] = (
    Flux2Klein,
    Flux2Dev,
    Flux1,
    Flux3Klein,
    ZImage,
    Krea2,
    QwenImage21,
    StableDiffusion,
    StableDiffusionXL,
    LatentConsistency,
)
ALIASES = {alias: target for family in FAMILIES for alias, target in family.aliases.items()} | standalone.ALIASES
LICENCES = {family.aliases[alias].lower(): each for family in FAMILIES for alias, each in family.licences.items()}
MODEL_SETTINGS = {
    "model",
    "vae",
    "text_encoder",
    "model_yaml",
    "release",
    "clip_skip",
    "max_token_length",
    "spacing",
    "models_dir",
}
NETWORK_FOLDERS = ("unet", "transformer", "text_encoder", "text_encoder_2")


def open_model(
    model: PathLike,
    vae: PathLike | None = None,
    downloads: PathLike | None = None,
    *,
    text_encoder: Sequence[PathLike] = (),
    model_yaml: PathLike | None = None,
    clip_skip: int | None = None,
    max_token_length: int | None = None,
    spacing: str | None = None,
    models_dir: PathLike | None = None,
    resumed: Mapping[str, Any] | None = None,
    release: str | None = None,
) -> Family:
    """Open an alias, a Hub id, a URL, a diffusers folder, a single file, or a run. Only configs are read.

    `models_dir` is ComfyUI's `models` folder: None for the environment's, and "" for none. Given the config of a run
    that is being `resumed`, only the parts that it recorded are taken from there.
    """
    recorded = None if resumed is None else [resumed.get("vae", ""), *resumed.get("text_encoder", ())]
    locator, comfy = Locator(ALIASES, downloads, LICENCES), open_comfy_folder(models_dir, recorded)
    found = locator.locate(
        *_resolved(comfy, model, vae, text_encoder), model_yaml, clip_skip, spacing, max_token_length, release
    )
    if _is_standalone(found):
        raise LatentsmithError(
            f"{found.repository.name} is one network, not a whole model with a model_index.json. "
            "A text encoder by itself serves `latentsmith embed`."
        )
    return _family(found, locator, comfy)


def open_named(
    settings: Settings, downloads: PathLike | None = None, resumed: Mapping[str, Any] | None = None
) -> Family:
    """The model that a command's settings name."""
    named = settings.model_dump(include=MODEL_SETTINGS, exclude_none=True)
    return open_model(downloads=downloads, resumed=resumed, **named)


def open_text_model(
    model: PathLike,
    layers: Sequence[int] | None = None,
    pooling: str | None = None,
    length: int | None = None,
    *,
    text_encoder: Sequence[PathLike] = (),
    model_yaml: PathLike | None = None,
    clip_skip: int | None = None,
    max_token_length: int | None = None,
    models_dir: PathLike | None = None,
    release: str | None = None,
) -> TextModel:
    """The text side of any model, or a text encoder by itself."""
    locator, comfy = Locator(ALIASES, licences=LICENCES), open_comfy_folder(models_dir)
    found = locator.locate(
        *_resolved(comfy, model, None, text_encoder), model_yaml, clip_skip, None, max_token_length, release
    )
    if _is_standalone(found):
        if found.text_encoders or found.model_yaml or release or clip_skip:
            raise LatentsmithError(
                f"{model} is a text encoder itself, so --release, --text-encoder, --model-yaml and --clip-skip do "
                "not apply."
            )
        if max_token_length:
            raise LatentsmithError(f"{model} is not a CLIP, so --max-token-length does not apply. Use --length.")
        return standalone.standalone_text_model(Component(found.repository, ""), layers, pooling, length)
    family = _family(found, locator, comfy, with_vae=False)
    if layers or pooling or length:
        raise LatentsmithError(
            f"{family.name} reads text in one way, so --layers, --pooling and --length do not apply."
        )
    return family.text


def _resolved(
    comfy: ComfyFolder | None, model: PathLike, vae: PathLike | None, text_encoder: PathLike | Sequence[PathLike]
) -> tuple[PathLike, PathLike | None, PathLike | Sequence[PathLike]]:
    """With the path of each that is the name of a file in ComfyUI's folder. A checkpoint may lend its parts."""
    if comfy is None:
        return model, vae, text_encoder
    encoders = [text_encoder] if isinstance(text_encoder, str | os.PathLike) else text_encoder or ()
    return (
        comfy.resolve(model, MODELS),
        vae and comfy.resolve(vae, VAES + MODELS),
        [comfy.resolve(each, TEXT_ENCODERS + MODELS) for each in encoders],
    )


def _is_standalone(found: ModelLocation) -> bool:
    return "config.json" in found.repository.files and "model_index.json" not in found.repository.files


def _is_lone_denoiser(found: ModelLocation) -> bool:
    """A pipeline that has lost its index is not one."""
    configs = {file for file in found.repository.files if file.endswith(("config.json", "model_index.json"))}
    return configs == {f"{LONE_DENOISER}/config.json"}


def _family(found: ModelLocation, locator: Locator, comfy: ComfyFolder | None, with_vae: bool = True) -> Family:
    loader = ModelLoader(found, FAMILIES, locator.open)
    if isinstance(found.repository, SingleFile):
        kind, model_files = loader.single_file(found.repository)
    elif _is_lone_denoiser(found):
        kind, model_files = loader.lone_denoiser()
    else:
        kind = _recognise(model_files := loader.folder())
    if found.checkpoint:
        trained = CheckpointPart.of(found.checkpoint, model_files.component(kind.denoiser_folder))
        model_files = replace(model_files, parts=model_files.parts | {trained.folder: trained})
    if comfy:
        model_files = loader.completed(kind(model_files), comfy, with_vae)
    return kind(model_files, partial(suggest, tuple(FAMILIES)))


def _recognise(model_files: ModelFiles) -> type[Family]:
    index = model_files.repository.read_json("model_index.json")
    folders = [folder for folder in NETWORK_FOLDERS if has_part(index, folder)]
    configs = {folder: model_files.component(folder).config for folder in folders}
    for family in FAMILIES:
        if family.recognises(configs):
            return family
    kinds = [
        f"{f}/config.json is of {c.get('_class_name') or c.get('model_type') or 'no class'}" for f, c in configs.items()
    ]
    raise LatentsmithError(
        f"{model_files.repository.name} ({index.get('_class_name', 'an unknown pipeline')}) is not of a family that "
        f"latentsmith knows: {', '.join(family.name for family in FAMILIES)}. "
        f"Its {', and its '.join(kinds) or 'model_index.json names no denoiser'}."
    )
