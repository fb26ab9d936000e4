"""Refuses a size that cannot be exported, before any weights are read."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from latentsmith.encoders.autoencoder import VaeDecoder
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.capture import decoder_stage, denoiser_stage, latent_shape
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.families.base import Family

MIN_LATENTS = 16  # PyTorch samples fewer numbers than this by another method.
SAFE_PIXELS = 2**20  # Every released model's attention fits at this size.


def check_sizes(family: Family, sizes: Sequence[tuple[int, int]]) -> None:
    width, height = min(sizes, key=math.prod)
    if math.prod(latent_shape(family, (width, height))) < MIN_LATENTS:
        raise LatentsmithError(f"{width}x{height} is too small to export. Give a larger --size.")
    width, height = max(sizes, key=math.prod)
    if width * height > SAFE_PIXELS and (needed := key_bytes(family, (width, height))) > BINDING_BYTES:
        most = math.ceil(10 * width * height / 1e6 * BINDING_BYTES / needed) / 10
        raise LatentsmithError(
            f"{width}x{height} is too large for WebGPU: this model's attention would need {math.ceil(needed / 2**20)} "
            f"MiB of keys, and a shader can bind {BINDING_BYTES >> 20} MiB. Give a --size under {most} megapixels."
        )


@torch.no_grad()
def key_bytes(family: Family, size: tuple[int, int], references: int = 0) -> int:
    """Of the largest attention. The networks run on the meta device, so nothing is held or computed."""
    vae = family.autoencoder
    denoiser = family.denoiser_class(family.empty_denoiser().to("meta"))
    decoder = VaeDecoder(vae.empty().to("meta"), vae)
    with torch.device("meta"):
        stages = [denoiser_stage(family, denoiser, size, references=references), decoder_stage(family, decoder, size)]
    with _KeyCounter() as keys:
        for stage in stages:
            stage.call(stage.module, stage.inputs)
    return 4 * int(keys.most)


class _KeyCounter(TorchFunctionMode):
    most = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self.most = max(self.most, (named["key"] if "key" in named else args[1]).numel())
        return func(*args, **named)
