"""Which of an Apple device's processors an export is for, and the form of attention that they want."""

import math
from collections.abc import Sequence

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.coreml.manifest import CoreMLManifest, ModelEntry, Size

UNITS = {"gpu": "CPU_AND_GPU", "ane": "CPU_AND_NE", "cpu": "CPU_ONLY"}  # As coremltools and Apple's flags have them.
WORDS = {"gpu": "the GPU", "ane": "the Neural Engine", "cpu": "the CPU"}
# The largest images that Apple runs on the Neural Engine: with Stable Diffusion, and with SDXL in palettes.
ANE_AREA, XL_ANE_AREA = 512**2, 768**2


def check_device(device: str | None) -> None:
    if device not in (None, *UNITS):
        raise LatentsmithError(f"For Core ML, --device takes gpu, ane (the Neural Engine) or cpu, not {device}.")


def unet_suits_ane(sizes: Sequence[Size], is_xl: bool, has_palettes: bool) -> bool:
    largest = max(map(math.prod, sizes))
    return has_palettes and largest <= XL_ANE_AREA if is_xl else largest <= ANE_AREA


def device_of_form(attention: str) -> str:
    """As Mochi Diffusion chooses."""
    return "gpu" if attention == "original" else "ane"


def device_for(manifest: CoreMLManifest, model: ModelEntry, chosen: str | None) -> str:
    """Apple's Swift pipelines give every network the same units, except that SDXL's gives its VAE the GPU."""
    device = chosen or device_of_form(manifest.options["attention"])
    is_xl_vae = model.name.startswith("vae_") and manifest.source["family"] == "sdxl"
    return "gpu" if is_xl_vae and device == "ane" else device
