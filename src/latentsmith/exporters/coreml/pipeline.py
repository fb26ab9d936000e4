"""A whole image from the packages of an export, holding one network at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from latentsmith.compute.devices import all_finite, explain_out_of_memory
from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.exporters.coreml import interface
from latentsmith.exporters.coreml.contents import find_damage
from latentsmith.exporters.coreml.manifest import PIPELINE, CoreMLManifest, Latents, read_manifest
from latentsmith.exporters.coreml.mil.program import Var
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.runner import Predict, Runner, engine
from latentsmith.exporters.coreml.units import check_device
from latentsmith.exporters.coreml.verification import open_runner
from latentsmith.exporters.settings import Layout
from latentsmith.families.base import Family
from latentsmith.models.registry import open_model
from latentsmith.sampling.generation import encode_prompts, generate, last_latents
from latentsmith.sampling.images import check_output, describe, finish_image, to_image
from latentsmith.sampling.parameters import parameters_text
from latentsmith.sampling.request import request_for
from latentsmith.sampling.settings import GenerationSettings


def sample_packages(folder: Path, settings: GenerationSettings) -> Image.Image:
    """By default the size is the first that was exported."""
    path = check_output(settings.out)
    check_device(settings.device)
    manifest = read_manifest(folder)
    coremltools()
    family, normalisation = _open_family(folder, manifest)
    request = request_for(family, settings, manifest.variants[0].size)
    if request.size not in (sizes := [variant.size for variant in manifest.variants]):
        held = some(f"{width}x{height}" for width, height in sizes)
        raise LatentsmithError(
            f"{folder} generates images only at {held}. Use that --size, or export the model at this one."
        )
    models = {model.name: model for model in manifest.models_at(request.size)}
    _refuse_damage(folder, manifest, [path for name in _needed(family) for path in manifest.paths_of(models[name])])
    note(how := f"The packages are run {engine().description}.")

    def runner(name: str, repeated: bool = False) -> Runner:
        return open_runner(folder, manifest, models[name], settings.device, repeated=repeated)

    with explain_out_of_memory("sampling", "Export the model at a smaller --size."):
        encode = _text_encoder(family, [runner(encoder.files.folder) for encoder in family.text.encoders])
        texts = encode_prompts(family, request, settings, encode)
        del encode
        run = runner(family.denoiser_folder, repeated=True)
        denoiser = PackageDenoiser(
            family, manifest.options["layout"], run.inputs, partial(_finite, run, name="denoiser")
        )
        latents = last_latents(request, generate(family, denoiser, request, *texts))
        del denoiser, run
        inputs = {"z": interface.for_decoder(latents, normalisation)}
        image = to_image(_finite(runner("vae_decoder"), inputs, "decoder")["image"][0])

    loras = [(each["name"], each["strength"]) for each in manifest.source["loras"]]
    description = describe(family, request, settings, loras) | {"engine": engine().name, "how": how}
    image.info["parameters"] = parameters_text(description, folder.name, [], family.defaults.guided == "as input")
    return finish_image(image, description, path)


def _open_family(folder: Path, manifest: CoreMLManifest) -> tuple[Family, Latents]:
    """From the configs and tokenizers that the export holds, which is all that a family reads until it loads a part."""
    missing = ["text encoders"]
    if any(name.startswith(f"{PIPELINE}/") for name in manifest.files):
        _refuse_damage(folder, manifest, [PIPELINE])
        family, held = open_model(folder / PIPELINE), {model.name for model in manifest.models}
        if not (missing := [name for name in _needed(family) if name not in held]) and manifest.latents:
            return family, manifest.latents
    raise LatentsmithError(
        f"{folder} cannot generate images: it has no {some(missing)}. Export it without --components."
    )


def _refuse_damage(folder: Path, manifest: CoreMLManifest, within: list[str]) -> None:
    if damage := find_damage(folder, manifest, within):
        raise LatentsmithError(f"{folder} cannot generate images. {damage}")


def _needed(family: Family) -> list[str]:
    return [*(encoder.files.folder for encoder in family.text.encoders), family.denoiser_folder, "vae_decoder"]


def _text_encoder(family: Family, runners: list[Runner]) -> Callable[[str], Conditioning]:
    encoders = family.text.encoders
    tokenizers = [encoder.around(encoder.empty()) for encoder in encoders]

    def encode(words: str) -> Conditioning:
        inputs = [interface.text_inputs(each, words) for each in tokenizers]
        outputs = [_finite(runner, given, "text encoder") for runner, given in zip(runners, inputs, strict=True)]
        return interface.text_conditioning(encoders, outputs)

    return encode


class PackageDenoiser(nn.Module):
    """A denoiser that runs a package, cutting or padding any batch to fit it. ControlNet residuals are zero."""

    def __init__(self, family: Family, layout: Layout, inputs: Sequence[Var], predict: Predict) -> None:
        super().__init__()
        self._family, self._layout, self._predict = family, layout, predict
        self._batch = next(var.shape[0] for var in inputs if var.name == "sample")
        residuals = (var for var in inputs if var.name.startswith(interface.RESIDUAL))
        self._residuals = {var.name: torch.zeros(var.shape, dtype=var.dtype) for var in residuals}

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        inputs = interface.denoiser_inputs(self._family, self._layout, latents, time, conditioning)
        batch, predictions = self._batch, []
        for start in range(0, len(latents), batch):
            rows = torch.arange(start, start + batch).clamp(max=len(latents) - 1)
            given = {name: each[rows] for name, each in inputs.items()} | self._residuals
            predictions.append(self._predict(given)[interface.PREDICTION])
        return torch.cat(predictions)[: len(latents)]


def _finite(runner: Runner, inputs: dict[str, torch.Tensor], name: str) -> dict[str, torch.Tensor]:
    outputs = runner(inputs)
    if runner.overflows or not all_finite(outputs):  # A norm whose squares overflow gives zeros.
        where = f", first in {runner.overflows[0]}" if runner.overflows else ""
        scaling = "without --no-verify, so that its group norms are scaled, or " * ("in square" in where)
        raise LatentsmithError(f"The {name} overflows on this prompt{where}. Export it {scaling}with --dtype float32.")
    return outputs
