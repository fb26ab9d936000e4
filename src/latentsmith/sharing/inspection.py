"""`inspect`: what a LoRA, a model, a run or an export is. Only headers and configs are read."""

import os
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.exporters.coreml import manifest as coreml
from latentsmith.exporters.webgpu import manifest as webgpu
from latentsmith.files.model_files import MAX_JSON_BYTES, parse_json, read_small
from latentsmith.files.ownership import RECORD
from latentsmith.files.paths import absolute, is_url
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import read_scores
from latentsmith.files.run_weights import run_of, saved_weights
from latentsmith.lora.metadata import last_part
from latentsmith.models.registry import ALIASES, open_model
from latentsmith.models.writer import networks
from latentsmith.sampling.request import FOLDER_LORAS
from latentsmith.settings import command
from latentsmith.sharing.headers import describe_file, prediction_of
from latentsmith.sharing.settings import InspectSettings
from latentsmith.weights.locator import Locator
from latentsmith.weights.modular import is_pipeline_folder
from latentsmith.weights.repository import Folder
from latentsmith.weights.single_file import SingleFile


@command(InspectSettings, "file")
def inspect(settings: InspectSettings) -> dict[str, Any]:
    """Tell what a LoRA, a model, a run or an export is, from its header or configs. No weights are read."""
    name, path = settings.file, Path(absolute(settings.file))
    is_alias = name.lower() in ALIASES and not is_pipeline_folder(path)
    if is_alias or is_url(name):
        return _describe(name, is_alias)
    if run := run_of(path):
        return _describe_run(run, saved_weights(run, path))
    if os.path.isdir(path):
        if compiled := _describe_compiled(path):
            return compiled
        loras = (path / file for file in (*FOLDER_LORAS, RunFolder(path).lora.name))
        if not is_pipeline_folder(path) and (lora := next(filter(Path.is_file, loras), None)):
            return _describe(str(lora))
        if (path / RECORD).is_file() and (parts := sorted(path.glob(f"*/{FOLDER_LORAS[0]}"))):
            return _describe_peft(path, parts)
        if not is_pipeline_folder(path):
            raise LatentsmithError(
                f"{name} is not a run, an export or a diffusers model. Give a file of weights in it."
            )
    elif not os.path.lexists(path) and "/" not in name:
        raise LatentsmithError(f"There is no file, folder or run called {name}.{did_you_mean(name, ALIASES)}")
    return _describe(name)


def _describe(name: str, is_alias: bool = False) -> dict[str, Any]:
    if not is_alias and isinstance(repository := Locator(ALIASES).open(name), SingleFile):
        return {"path": repository.name} | describe_file(repository)
    family = open_model(name, models_dir="")
    files = family.model_files.repository
    builders = {family.denoiser_folder: family.meta_denoiser, "vae": family.autoencoder.meta_model}
    builders |= {each.files.folder: each.whole for each in family.text.encoders}
    parts = [
        {"name": folder, "parameters": sum(each.numel() for each in builders[folder]().parameters())}
        for folder in networks(family)
    ]
    facts = {"path": files.name, "kind": "model", "family": family.name, "parts": parts}
    exported = _made_from(files.read_json(RECORD), "diffusers") if RECORD in files.files else {}
    return exported | facts | prediction_of(family.scheduler_config)


def _describe_run(run: RunFolder, weights: Path) -> dict[str, Any]:
    """The base model is not opened, so it need not be at hand."""
    config, scores = run.read_config() or {}, read_scores(run)
    if config.get("full") and weights != run.model:  # A state, with the optimizer's moments.
        facts = {"path": str(weights), "kind": "checkpoint of a full fine-tune", "family": None}
    else:
        facts = _describe(str(weights))
    recorded = {"base": last_part(str(config["model"]))} | (
        {"trigger": config["trigger"]} if "trigger" in config else {}
    )
    steps = [each["step"] for each in scores["checkpoints"]]
    own = {"folder": str(run.path), "checkpoints": steps, "best": scores["best"], "reason": scores["reason"]}
    return recorded | facts | {"run": own}


def _describe_peft(folder: Path, files: list[Path]) -> dict[str, Any]:
    """It has a folder for each network, and the denoiser's sorts last."""
    *encoders, denoiser = parts = [_describe(str(each)) for each in files]
    layers = {
        file.parent.name: sum(each.get("layers", {}).values()) for file, each in zip(files, encoders, strict=False)
    }
    whole = {key: sum(each[key] for each in parts) for key in ("bytes", "tensors", "parameters")}
    whole |= {"path": str(folder), "layers": denoiser.get("layers", {}) | layers}
    return denoiser | whole | _made_from(Folder(folder).read_json(RECORD), "peft")


def _describe_compiled(folder: Path) -> dict[str, Any] | None:
    """Each manifest is checked by its own reader first."""
    for to, kind, module in (("webgpu", "WebGPU export", webgpu), ("coreml", "Core ML export", coreml)):
        if module.is_export(folder):
            module.read_manifest(folder)
            manifest = parse_json(read_small(folder / module.MANIFEST, 2 * MAX_JSON_BYTES), folder / module.MANIFEST)
            made_from, options = manifest.get("source", manifest), manifest.get("options", manifest)
            sizes = [(each["width"], each["height"]) if isinstance(each, dict) else each for each in options["sizes"]]
            compiled = {"sizes": [f"{width}x{height}" for width, height in sizes], "bits": options.get("bits")}
            return {"path": str(folder), "kind": kind} | _made_from(made_from, to) | compiled
    return None


def _made_from(description: dict[str, Any], to: str) -> dict[str, Any]:
    """From `Source.description`. A run's own model has none."""
    if "base" not in description:
        return {}
    try:
        loras = ", ".join(f"{each['name']} at {each['strength']:g}" for each in description["loras"])
        software = "{name} {version}".format_map(description["software"])
        said = {"family": description["family"], "base": description["base"], "merged_from": loras}
    except (KeyError, TypeError, ValueError) as error:
        raise LatentsmithError("The export's record of what it was made from is damaged. Export it again.") from error
    return {"export": to, "software": software} | {key: str(value) for key, value in said.items() if value}
