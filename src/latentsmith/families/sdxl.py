"""SDXL and its refiner: CLIP-L and bigG (the refiner has only bigG), and a UNet that is told the picture's size."""

from functools import cached_property
from typing import ClassVar

import torch

from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.clip import ClipReading
from latentsmith.families.base import Configs, Origin, Spec
from latentsmith.families.text import ClipTower, TextModel
from latentsmith.families.unet import UNetFamily, unet_inputs

AESTHETIC_SCORE, NEGATIVE_AESTHETIC_SCORE = 6.0, 2.5  # diffusers' defaults for the refiner.


class StableDiffusionXL(UNetFamily):
    name = "sdxl"
    aliases: ClassVar = {
        "sdxl": "stabilityai/stable-diffusion-xl-base-1.0",
        "sdxl-refiner": "stabilityai/stable-diffusion-xl-refiner-1.0",
    }

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        return unet_inputs(configs) == {"addition_embed_type"} and "text_encoder_2" in configs

    def _spec(self) -> Spec:
        zero_negative = self.pipeline_config.get("force_zeros_for_empty_prompt", True)
        return Spec(self.resolution, steps=50, guidance=5.0, zero_negative=zero_negative)

    @cached_property
    def text(self) -> TextModel:
        readings = {
            "text_encoder": ClipReading("penultimate"),
            "text_encoder_2": ClipReading("penultimate", "projected"),
        }
        present = [folder for folder in readings if any(self.pipeline_config.get(folder) or ())]
        return TextModel([ClipTower(self.component(folder), readings[folder]) for folder in present], torch.float16)

    def settings_conditioning(
        self, size: tuple[int, int], guidance: float, is_negative: bool, origin: Origin | None = None
    ) -> Conditioning:
        """Original height and width, crop top and left, then the target's size or the refiner's score."""
        (width, height), origin = size, origin or Origin(*size, 0, 0)
        score = NEGATIVE_AESTHETIC_SCORE if is_negative else AESTHETIC_SCORE
        last = [score] if self.pipeline_config.get("requires_aesthetics_score") else [height, width]
        ids = [origin.height, origin.width, origin.top, origin.left, *last]
        return {"time_ids": torch.tensor(ids, dtype=torch.float32)}
