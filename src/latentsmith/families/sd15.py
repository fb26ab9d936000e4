"""Stable Diffusion 1.5, and models of its shape: one CLIP text encoder and a UNet, predicting noise or v."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from latentsmith.diffusion.ddpm import Ddpm
from latentsmith.encoders import clip
from latentsmith.encoders.base import Conditioning, TextEncoder
from latentsmith.families.autoencoder import Autoencoder
from latentsmith.families.base import Denoiser, Family, Spec
from latentsmith.lora.adapter import KeyMap
from latentsmith.runtime.devices import Placement
from latentsmith.weights.loading import build_empty, fill, load_tokenizer


class UNetDenoiser(Denoiser):
    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        hidden = conditioning["hidden"].to(self.dtype)
        prediction: torch.Tensor = self.network(latents.to(self.dtype), time, hidden).sample
        return prediction.float()


class StableDiffusion(Family):
    name = "sd15"
    aliases: ClassVar = {
        "sd15": "stable-diffusion-v1-5/stable-diffusion-v1-5",
        "starter": str(Path(__file__).parents[1] / "starter"),
    }
    denoiser_class = UNetDenoiser
    lora_targets = r".*\.attentions\..*"  # Every linear and 1×1 layer of the transformer blocks, as kohya adapts.
    lora_keys = KeyMap("unet", saves_kohya=True)  # ComfyUI does not know diffusers' spelling for UNets.

    @classmethod
    def recognises(cls, configs: dict[str, dict[str, Any]]) -> bool:
        unet = configs.get("unet", {})
        takes_more = any(unet.get(key) for key in ("addition_embed_type", "time_cond_proj_dim", "class_embed_type"))
        is_clip = configs.get("text_encoder", {}).get("model_type") == "clip_text_model"
        return unet.get("_class_name") == "UNet2DConditionModel" and is_clip and not takes_more

    @cached_property
    def spec(self) -> Spec:
        text, cells = self.component("text_encoder").config, self.denoiser_files.config.get("sample_size") or 64
        return Spec(
            resolution=(cells if isinstance(cells, int) else min(cells)) * self.autoencoder.reduction,
            steps=50,
            guidance=7.5,
            text_shapes={"hidden": (text.get("max_position_embeddings", 77), text.get("hidden_size", 512))},
            half_dtype=torch.float16,
        )

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.located.vae, "AutoencoderKL", patch=1, sampled=True)

    @cached_property
    def process(self) -> Ddpm:
        return Ddpm(self.scheduler_config | {"steps_offset": 1})  # diffusers' pipeline corrects old configs likewise.

    def text_recipe(self) -> dict[str, Any]:
        return {
            "encoder": self.component("text_encoder").identity(),
            "tokenizer": self.component("tokenizer").tokenizer_identity(),
            "length": self.spec.text_shapes["hidden"][0],
            "padding": "right",
            "output": "last layer, normed",
        }

    def empty_text_encoder(self) -> nn.Module:
        files = self.component("text_encoder")
        return build_empty(files, lambda: clip.build_network(files.config))

    def load_text_encoder(self, placement: Placement) -> TextEncoder:
        tokenizer = load_tokenizer(self.component("tokenizer"))
        network = fill(self.empty_text_encoder(), self.component("text_encoder"), placement, clip.rename)
        return clip.ClipEncoder(network, tokenizer, self.spec.text_shapes["hidden"][0])
