"""From pixels to an image's file, which says how it was made."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from latentsmith.data.colour import to_srgb
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.families.base import Family
from latentsmith.files import seals, unsealed
from latentsmith.files.ownership import FileOutput
from latentsmith.files.paths import PathLike, local_path, nearest_folder
from latentsmith.redaction import redacted, shareable
from latentsmith.sampling.request import Request
from latentsmith.sampling.settings import GenerationSettings

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}
NEARLY_OPAQUE = 240  # A VAE gives back an opaque image with an alpha that wavers just under 255.
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{}"/>'


def _is_unsealed_sample(path: Path) -> bool:
    [(key, _, text)] = (each.partition(b"\0") for each in unsealed.png_text(path))
    return key == b"latentsmith" and json.dumps(json.loads(text)).encode() == text


SAMPLE = FileOutput("sample", "--out", "sample", _is_unsealed_sample)


def check_output(out: PathLike | None) -> Path | None:
    """Fail now, and not after minutes of sampling."""
    if out is None:
        return None
    path = local_path(out, "--out")
    if path.suffix.lower() not in FORMATS or os.path.isdir(path):
        raise LatentsmithError(f"Cannot write an image to {out}. Give a file name ending in {', '.join(FORMATS)}.")
    nearest_folder(path)
    SAMPLE.check(path)
    return path


def to_pixels(image: Image.Image) -> torch.Tensor:
    """To (channels, height, width) in [-1, 1]."""
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1


def to_image(pixels: torch.Tensor) -> Image.Image:
    """From (channels, height, width) in [-1, 1]. A fourth channel is alpha."""
    levels = ((pixels / 2 + 0.5).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).numpy())


def describe(
    family: Family, request: Request, settings: GenerationSettings, loras: Iterable[tuple[str, float]]
) -> dict[str, Any]:
    return {
        "prompt": settings.prompt,
        "negative": settings.negative,
        "family": family.name,
        "loras": [{"name": name, "strength": strength} for name, strength in loras],
        "size": list(request.size),
        "sampler": request.sampler,
        "steps": len(request.schedule.steps),
        "guidance": request.guidance,
        "seed": request.seed,
    }


def finish_image(image: Image.Image, description: dict[str, Any], path: Path | None) -> Image.Image:
    """Put the description in `info["settings"]`, and save the image if there is a path. A PNG holds it too."""
    image.info["settings"] = description
    if path is not None:
        save_image(image, path, SAMPLE, description)
        image.info["out"] = str(path)
    return image


def save_image(image: Image.Image, path: Path, output: FileOutput, description: dict[str, Any] | None = None) -> None:
    text, kind = PngImagePlugin.PngInfo(), FORMATS[path.suffix.lower()]
    text.add_text(seals.KEY, output.blank)
    if description:  # The newline tells it from a sample that never had a seal, should an edit drop the seal.
        text.add_text("latentsmith", json.dumps(redacted(description, shareable)) + "\n")
    if parameters := image.info.get("parameters"):
        text.add_text("parameters", parameters)
    options: dict[str, dict[str, Any]] = {
        "PNG": {"pnginfo": text},
        "JPEG": {"quality": 95, "comment": output.blank},
        "WEBP": {"quality": 95, "xmp": XMP.format(output.blank).encode()},
        "TIFF": {"software": output.blank},
    }
    if kind == "JPEG" and image.mode == "RGBA":
        if np.asarray(image.getchannel("A")).min() < NEARLY_OPAQUE:
            note(f"The image is partly transparent, so {path.name} has it on white. A PNG would keep that.")
        image = to_srgb(image)
    with output.replacing(path) as scratch:
        image.save(scratch, kind, **options[kind])
