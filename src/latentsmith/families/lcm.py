"""Latent consistency models: SD1.5 distilled to a few steps, with guidance as an input."""

from functools import cached_property
from typing import ClassVar

import torch

from latentsmith.encoders.clip import ClipReading
from latentsmith.families.base import Configs, Spec
from latentsmith.families.text import ClipTower, TextModel
from latentsmith.families.unet import UNetFamily, unet_inputs


class LatentConsistency(UNetFamily):
    name = "lcm"
    aliases: ClassVar = {"lcm": "SimianLuo/LCM_Dreamshaper_v7"}

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        return unet_inputs(configs) == {"time_cond_proj_dim"}

    def _spec(self) -> Spec:
        return Spec(self.resolution, steps=4, guidance=8.5, guided="as input", sampler="lcm", trains_better_as="sd15")

    @cached_property
    def text(self) -> TextModel:
        return TextModel([ClipTower(self.component("text_encoder"), ClipReading("last"))], torch.float16)
