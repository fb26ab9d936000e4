"""What was asked for, checked against the model before any weights are read."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from latentsmith.encoders.specs import LanguageModelSpec
from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.exporters.common.sizes import distinct_sizes
from latentsmith.exporters.coreml.manifest import Size
from latentsmith.exporters.coreml.palettes import BITS
from latentsmith.exporters.coreml.units import check_device, unet_suits_ane
from latentsmith.exporters.settings import AttentionForm, CoreMLSettings, Layout
from latentsmith.families.base import Family
from latentsmith.families.unet import UNetFamily
from latentsmith.sampling.settings import Size as SizeChoice

MAX_BATCH = 64
MAX_AREA = (2048, 2048)  # There the attention of a VAE already has 2³² scores, and they grow as the area squared.


@dataclass(frozen=True)
class CoreMLOptions:
    """The settings that change the packages, with their defaults filled in. They enter the recipe and the manifest."""

    sizes: tuple[Size, ...]
    batch_size: int
    attention: AttentionForm
    layout: Layout
    bits: int
    target_psnr: float | None
    chunks: bool
    controlnet_inputs: bool
    dtype: str


def resolve_options(family: Family, settings: CoreMLSettings) -> CoreMLOptions:
    _check_family(family)
    check_device(settings.device)
    layout, dtype = settings.layout or "apple", settings.dtype or "float16"
    bits, batch = 16 if settings.bits is None else settings.bits, settings.batch_size
    if batch is None:  # Apple's pipelines run both prompts together. ComfyUI-CoreMLSuite splits any batch to fit.
        batch = 2 if is_unet(family) and layout == "apple" else 1
    sizes = _checked_sizes(family, settings.size)
    attention = settings.attention or ("split-einsum" if _is_for_ane(family, settings, sizes) else "original")
    if settings.device == "ane" and dtype == "float32":
        raise LatentsmithError("The Neural Engine takes no float32. Leave out --dtype, or use --device gpu.")
    check_choice("--attention", attention, get_args(AttentionForm))
    check_choice("--dtype", dtype, ("float16", "float32"))
    check_choice("--bits", bits, (*BITS, 16))
    if not 1 <= batch <= MAX_BATCH:
        raise LatentsmithError(f"--batch-size must be from 1 to {MAX_BATCH}, not {batch}.")
    if settings.target_psnr is not None and bits != 16:
        raise LatentsmithError("--target-psnr picks the bits of each layer. Give it or --bits, not both.")
    if settings.chunks and layout == "comfy":
        raise LatentsmithError("ComfyUI-CoreMLSuite loads no chunks. Leave out --chunks, or use --layout apple.")
    psnr, chunks = settings.target_psnr, settings.chunks
    return CoreMLOptions(sizes, batch, attention, layout, bits, psnr, chunks, settings.controlnet_inputs, dtype)


def _is_for_ane(family: Family, settings: CoreMLSettings, sizes: Sequence[Size]) -> bool:
    if settings.device in ("gpu", "ane"):
        return settings.device == "ane"
    has_palettes = settings.bits not in (None, 16) or settings.target_psnr is not None
    suits = is_unet(family) and unet_suits_ane(sizes, takes_sizes(family), has_palettes)
    return (suits or settings.chunks) and settings.dtype != "float32"


def check_choice(flag: str, value: object, known: Collection[Any]) -> None:
    if value not in known:
        names = list(map(str, known))
        raise LatentsmithError(
            f"For this Core ML export, {flag} takes {', '.join(names)}, not {value}.{did_you_mean(str(value), names)}"
        )


def is_unet(family: Family) -> bool:
    return isinstance(family, UNetFamily)


def takes_sizes(family: Family) -> bool:
    return bool(_time_ids(family))


def is_refiner(family: Family) -> bool:
    return _time_ids(family) == 5  # An aesthetic score takes the place of the target's size.


def _time_ids(family: Family) -> int:
    return len(family.settings_conditioning((1, 1), 1.0, is_negative=False).get("time_ids", ()))


def _check_family(family: Family) -> None:
    has_language_models = all(isinstance(encoder, LanguageModelSpec) for encoder in family.text.encoders)
    if not (is_unet(family) or (has_language_models and not family.text.shares_rows)):
        raise LatentsmithError(
            f"{family.name} cannot be exported to Core ML, because its text encoders are not supported there. "
            "docs/coreml.md lists the models that can."
        )


def _checked_sizes(family: Family, chosen: SizeChoice | Sequence[SizeChoice]) -> tuple[Size, ...]:
    sizes = distinct_sizes(family, chosen)
    for width, height in sizes:
        if width * height > math.prod(MAX_AREA):
            raise LatentsmithError(
                f"Core ML takes at most the pixels of {MAX_AREA[0]}x{MAX_AREA[1]}, and {width}x{height} has more."
                " Give a smaller --size."
            )
    halvings = len(family.meta_denoiser().get_submodule("down_blocks")) - 1 if is_unet(family) else 0  # type: ignore[arg-type]
    multiple = family.size_multiple * 2**halvings
    for width, height in sizes:
        if width % multiple or height % multiple:
            near = "x".join(str(max(round(side / multiple), 1) * multiple) for side in (width, height))
            raise LatentsmithError(
                f"This UNet halves its latents {halvings} times, so for Core ML its sides must be multiples of "
                f"{multiple}. Try {near} in place of {width}x{height}."
            )
    return sizes
