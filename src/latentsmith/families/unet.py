"""What the UNet families share: the denoiser, the VAE and the noise schedule."""

import math
from functools import cached_property
from typing import Any

import torch

from latentsmith.diffusion.ddpm import Ddpm
from latentsmith.encoders.base import Conditioning
from latentsmith.families.autoencoder import Autoencoder
from latentsmith.families.base import Configs, Denoiser, Family
from latentsmith.lora.adapter import KeyMap


class UNetDenoiser(Denoiser):
    """Takes `hidden`; `guidance` if it was distilled with it; and `pooled` and `time_ids` if it is told sizes."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        extras: dict[str, Any] = {}
        if width := self.network.config.time_cond_proj_dim:
            extras["timestep_cond"] = _guidance_embedding(conditioning["guidance"], width).to(self.dtype)
        if self.network.config.addition_embed_type:
            extras["added_cond_kwargs"] = {
                "text_embeds": conditioning["pooled"].to(self.dtype),
                "time_ids": conditioning["time_ids"],
            }
        hidden = conditioning["hidden"].to(self.dtype)
        prediction: torch.Tensor = self.network(latents.to(self.dtype), time, hidden, **extras).sample
        return prediction.float()


def _guidance_embedding(guidance: torch.Tensor, width: int) -> torch.Tensor:
    """LCM's sinusoid of 1000 × (guidance − 1), sines first (Luo et al. 2023)."""
    stride = torch.tensor(math.log(10_000)) / (width // 2 - 1)
    angles = ((guidance - 1) * 1000)[:, None] * (torch.arange(width // 2) * -stride).exp().to(guidance.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def unet_inputs(configs: Configs) -> set[str] | None:
    """The extra inputs of a pipeline's UNet, or None if it has no UNet with CLIP text encoders."""
    unet, encoders = configs.get("unet", {}), [config for name, config in configs.items() if "text" in name]
    if unet.get("_class_name") != "UNet2DConditionModel" or {c.get("model_type") for c in encoders} != {
        "clip_text_model"
    }:
        return None
    return {key for key in ("addition_embed_type", "time_cond_proj_dim", "class_embed_type") if unet.get(key)}


class UNetFamily(Family):
    denoiser_class = UNetDenoiser
    lora_keys = KeyMap("unet", saves_kohya=True)  # ComfyUI does not know diffusers' spelling for UNets.
    lora_targets = r".*\.attentions\..*"  # Every linear and 1×1 layer of the transformer blocks, as kohya adapts.
    convolution_targets = r".*\.(resnets|downsamplers|upsamplers)\.\d+\.conv.*"

    @property
    def resolution(self) -> int:
        cells = self.denoiser_files.config.get("sample_size") or 64
        return int(cells if isinstance(cells, int) else min(cells)) * self.autoencoder.reduction

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.located.vae, "AutoencoderKL", patch=1, sampled=True)

    @cached_property
    def process(self) -> Ddpm:
        return Ddpm(self.scheduler_config)
