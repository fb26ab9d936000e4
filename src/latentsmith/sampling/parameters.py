"""The `parameters` text that A1111 puts in a PNG, and that it, its forks and Civitai read settings from."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentsmith import __version__
from latentsmith.files.paths import file_stem
from latentsmith.files.run_weights import run_of
from latentsmith.files.state_dict import open_state_dict
from latentsmith.files.text import well_formed
from latentsmith.lora.metadata import last_part, step_in

SAMPLER_NAMES = {"euler": "Euler", "euler-a": "Euler a", "dpmpp-2m": "DPM++ 2M", "ddim": "DDIM", "lcm": "LCM"}
# Readers take these for the start of a field, wherever a prompt has them.
MARKERS = r"(Negative prompt|^Steps|^Template|^Negative Template):"
HASH_DIGITS = 12


def parameters_text(
    description: Mapping[str, Any], model: str, loras: list[tuple[str, str | None, float]], is_distilled: bool
) -> str:
    """From an image's `settings`, and each LoRA's name, hash and strength.

    Forge has a field of its own for the guidance that a distilled model takes as an input.
    """
    (width, height), guidance = description["size"], f"{description['guidance']:g}"
    hashes = ", ".join(f"{_plain(name)}: {digest}" for name, digest, _ in loras if digest)
    fields = {
        "Steps": description["steps"],  # Civitai finds the line by its beginning.
        "Sampler": SAMPLER_NAMES[description["sampler"]],
        "CFG scale": 1 if is_distilled else guidance,
        "Distilled CFG Scale": guidance if is_distilled else None,
        "Seed": description["seed"],
        "Size": f"{width}x{height}",
        "Model": _plain(last_part(model.partition("?")[0])) or None,
        "Denoising strength": description.get("strength"),
        "Clip skip": description.get("clip_skip"),
        "RNG": "CPU",
        "Lora hashes": f'"{hashes}"' if hashes else None,
        "Version": f"latentsmith {__version__}",
    }
    tags = [f"<lora:{_plain(name)}:{strength:g}>" for name, _, strength in loras]
    lines = [" ".join(filter(None, [_one_line(description["prompt"]), *tags]))]
    lines += [f"Negative prompt: {negative}"] if (negative := _one_line(description["negative"])) else []
    lines += [", ".join(f"{key}: {value}" for key, value in fields.items() if value is not None)]
    return well_formed("\n".join(lines))


def identify_lora(file: Path) -> tuple[str, str | None]:
    """As A1111 and Civitai know a LoRA: by its file's name, and by the SHA-256 of what follows its header.

    A run's has the name that `export` gives it.
    """
    name = file_stem(run.path.name, step_in(open_state_dict(file).metadata)) if (run := run_of(file)) else file.stem
    if file.suffix != ".safetensors":
        return name, None
    with file.open("rb") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        return name, hashlib.file_digest(stream, "sha256").hexdigest()[:HASH_DIGITS]


def _one_line(prompt: str) -> str:
    return re.sub(MARKERS, r"\1 :", " ".join(prompt.replace("\0", " ").split()))


def _plain(name: str) -> str:
    """Without the characters that divide fields, and with a hyphen for the @ of a checkpoint."""
    return re.sub(r'[\x00-\x1f,:"<>\\@]', "-", name.removesuffix(".safetensors"))
