"""What each program expects a package to be called."""

import re
from pathlib import Path, PurePath

from latentsmith.exporters.common.source import Source
from latentsmith.exporters.coreml.manifest import Size
from latentsmith.exporters.coreml.options import CoreMLOptions, is_refiner, is_unet
from latentsmith.exporters.coreml.parts import ControlNetPart, CoreMLPart
from latentsmith.files.paths import is_url
from latentsmith.weights.repository import Repository
from latentsmith.weights.single_file import Documents, SingleFile

MAX_STEM_BYTES = 150  # A name may have 255, and the part, the size and the options need the rest.
FORMS = {"original": "orig", "split-einsum": "se", "split-einsum-v2": "se2"}  # In the Suite's names.
COMPILED = {  # From the end of a package's name to its name for Swift.
    "text_encoder": "TextEncoder",
    "text_encoder_2": "TextEncoder2",
    "unet": "Unet",
    "control-unet": "ControlledUnet",
    "refiner": "UnetRefiner",
    "transformer": "Transformer",
    "vae_decoder": "VAEDecoder",
    "vae_encoder": "VAEEncoder",
}


def version_of(repository: Repository) -> str:
    """A Hub id, or else the name of the folder or file, without the path that leads to it."""
    path = PurePath(repository.name)
    if isinstance(repository, SingleFile | Documents):  # A model in a single file has its configs in memory.
        return path.stem
    return path.name if path.is_absolute() or is_url(repository.name) else repository.name.partition("@")[0]


def model_id(repository: Repository) -> str:
    return _short(_safe(version_of(repository)))


def package_names(source: Source, part: CoreMLPart, size: Size | None) -> list[str]:
    """One name, or two for a denoiser in chunks."""
    if isinstance(part, ControlNetPart):
        stem = part.name + (f"_{size[0]}x{size[1]}" if size and part.options.layout == "comfy" else "")
    elif part.options.layout == "apple":
        stem = f"Stable_Diffusion_version_{model_id(source.base.model_files.repository)}_{_apple_part(part)}"
    else:
        stem = _comfy_name(source, part, size)
    return [f"{stem}{end}.mlpackage" for end in _chunk_ends(part, "_chunk")]


def compiled_names(part: CoreMLPart) -> list[str]:
    """Within Swift's Resources folder."""
    if isinstance(part, ControlNetPart):
        stem = "controlnet/" + "".join(word.title() for word in re.split("[_-]", part.name)[1:])
    else:
        stem = COMPILED[_apple_part(part)]
    return [f"{stem}{end}.mlmodelc" for end in _chunk_ends(part, "Chunk")]


def is_chunked(part: CoreMLPart) -> bool:
    return part.options.chunks and part.name == part.family.denoiser_folder


def folder_for(options: CoreMLOptions, size: Size) -> str:
    """Apple's names have no size in them, so several sizes get a folder each."""
    return f"{size[0]}x{size[1]}" if options.layout == "apple" and len(options.sizes) > 1 else ""


def _chunk_ends(part: CoreMLPart, word: str) -> list[str]:
    return [f"{word}1", f"{word}2"] if is_chunked(part) else [""]


def _apple_part(part: CoreMLPart) -> str:
    if not (part.denoises and is_unet(part.family)):
        return part.name
    return "refiner" if is_refiner(part.family) else "control-unet" if part.options.controlnet_inputs else "unet"


def _comfy_name(source: Source, part: CoreMLPart, size: Size | None) -> str:
    options = part.options
    # A run's LoRA is always lora.safetensors, so it goes by its run's name.
    loras = (each.path.parent.name if each.path.stem == "lora" else each.path.name for each in source.loras)
    model = _cut(Path(version_of(source.base.model_files.repository)).name)
    words = [_short("_".join([model, *sorted(map(_cut, loras))]))]
    if size:
        words.append(f"{options.batch_size if part.denoises else 1}x{size[0]}x{size[1]}")
    if part.denoises:
        words += [*(["cn"] if options.controlnet_inputs else []), FORMS[options.attention]]
    if part.takes_palettes and options.bits != 16:
        words.append(f"q{options.bits}")
    return "_".join([*words, part.name])


def _cut(name: str) -> str:
    return _safe(name.partition(".")[0]).replace(" ", "_")


def _short(name: str) -> str:
    return name.encode()[:MAX_STEM_BYTES].decode(errors="ignore")


def _safe(name: str) -> str:
    return re.sub(r'[\x00-\x1f\ud800-\udfff<>:"/\\|?*]', "_", name)
