"""`sample`: one picture from a prompt, holding one network at a time."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, PngImagePlugin

from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.families.base import Family
from latentsmith.families.registry import open_model
from latentsmith.lora.adapter import Adapter, attach
from latentsmith.lora.spellings import read_lora
from latentsmith.runtime.devices import Placement, explain_out_of_memory, release_memory
from latentsmith.runtime.files import PathLike, absolute, atomic
from latentsmith.runtime.progress import note, progress_bar
from latentsmith.runtime.text import well_formed
from latentsmith.sampling.generate import decode, generate
from latentsmith.sampling.request import LoraChoice, Request, Size, make_request, parse_loras

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}
Loras = list[tuple[dict[str, Adapter], float]]


def sample(
    model: PathLike,
    prompt: str,
    *,
    out: PathLike | None = None,
    lora: LoraChoice | Sequence[LoraChoice] = (),
    size: Size | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    negative: str = "",
    sampler: str | None = None,
    seed: int = 0,
    vae: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Image.Image:
    """Draw a picture, and write it to `out` if given. `info["settings"]` of the result says how it was made."""
    path = None if out is None else _check_output(out)
    family = open_model(model, vae)
    placement = family.placement(device, dtype)
    request = make_request(family, seed, size, steps, guidance, sampler)
    if negative and not request.is_guided:
        note("The negative prompt is not used, because it needs guidance above 1.")
    chosen = parse_loras(lora)
    # Naming a run's own LoRA sets its strength, rather than applying it twice.
    files = [(own, 1.0) for own in family.located.loras if not any(own.samefile(f) for f, _ in chosen)] + chosen
    loras = _read_loras(family, files)

    with explain_out_of_memory("sampling", "Try a smaller --size, or --dtype bfloat16."):
        conditionings = _encode(family, placement, loras, [well_formed(prompt), well_formed(negative or "")])
        release_memory()
        latents = _denoise(family, placement, loras, request, conditionings)
        release_memory()
        [image] = decode(family, placement, [latents])

    image.info["settings"] = {
        "prompt": prompt,
        "negative": negative,
        "family": family.name,
        "loras": [{"name": file.name, "strength": strength} for file, strength in files],
        "size": list(request.size),
        "sampler": request.sampler,
        "steps": len(request.schedule.steps),
        "guidance": request.guidance,
        "seed": seed,
    }
    if path is not None:
        text = PngImagePlugin.PngInfo()
        text.add_text("latentsmith", json.dumps(image.info["settings"]))
        with atomic(path) as scratch:
            kind = FORMATS[path.suffix.lower()]
            image.save(scratch, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {"pnginfo": text}))
    return image


def _check_output(out: PathLike) -> Path:
    """Fail now, and not after minutes of sampling."""
    path = Path(absolute(out))
    if path.suffix.lower() not in FORMATS or os.path.isdir(path):
        raise LatentsmithError(f"Cannot write a picture to {out}. Give a file name ending in {', '.join(FORMATS)}.")
    with explain_os_errors(f"write {path}"):
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is not a folder that can be written to")
    return path


def _read_loras(family: Family, files: list[tuple[Path, float]]) -> Loras:
    if not files:
        return []
    networks = {"text_encoder": family.empty_text_encoder(), "denoiser": family.empty_denoiser()}
    return [(read_lora(file, networks, family.lora_keys), strength) for file, strength in files]


def _encode(family: Family, placement: Placement, loras: Loras, captions: list[str]) -> list[Conditioning]:
    encoder = family.load_text_encoder(placement)
    for adapters, strength in loras:
        attach(encoder.network, adapters["text_encoder"], strength)
    return [{name: tensor[0] for name, tensor in encoder.encode([caption]).items()} for caption in captions]


def _denoise(
    family: Family, placement: Placement, loras: Loras, request: Request, conditionings: list[Conditioning]
) -> torch.Tensor:
    denoiser = family.load_denoiser(placement)
    for adapters, strength in loras:
        attach(denoiser.network, adapters["denoiser"], strength)
    with progress_bar("Sampling", len(request.schedule.steps)) as bar:
        for latents in generate(family, denoiser, request, *conditionings):
            result = latents.cpu()  # This waits for the device, so that the bar tells the truth.
            bar.advance()
    return result.to(placement.device)
