"""The VAEs of Qwen-Image and Qwen-Image 2.1. Both descend from Wan's for video, and take an image as one frame."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.encoders.autoencoder import STANDARDISING, Autoencoder
from latentsmith.errors import LatentsmithError

OPAQUE = 1.0


def _convolve_one_frame(layer: nn.Conv3d, frame: torch.Tensor) -> torch.Tensor:
    """The frames before the first are zeros, so two thirds of a causal kernel's products are too."""
    kernel = layer.weight[:, :, -1]
    return functional.conv2d(frame[:, :, 0], kernel, layer.bias, padding=kernel.shape[-1] // 2)[:, :, None]


def _without_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """It would keep every convolution's input for a next frame, which takes most of the memory."""
    return args, kwargs | {"feat_cache": None}


class QwenImageAutoencoder(Autoencoder):
    """Its latents are standardised channel by channel. `released` has diffusers' defaults, which a config may omit."""

    class_name = "AutoencoderKLQwenImage"
    released: ClassVar[dict[str, Any]] = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4]}
    assumed: ClassVar[dict[str, Any]] = {"input_channels": 3}

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.component.config
        for key, value in self.assumed.items():
            if config.get(key, value) != value:
                raise LatentsmithError(f"In the config of {self.component}, {key} must be {value}, as released.")
        counts = {len(config[key] or ()) if key in config else self.released["z_dim"] for key in STANDARDISING}
        if counts != {self.latent_channels}:
            raise LatentsmithError(
                f"In the config of {self.component}, latents_mean and latents_std need {self.latent_channels} "
                "numbers each."
            )

    @property
    def widths(self) -> Sequence[int]:
        sizes = self.released | self.component.config
        return [sizes["base_dim"] * multiple for multiple in sizes["dim_mult"]]

    @property
    def decoder_width(self) -> int:
        sizes = self.released | self.component.config
        return int((sizes.get("decoder_base_dim") or sizes["base_dim"]) * sizes["dim_mult"][0])

    @property
    def latent_channels(self) -> int:
        return int((self.released | self.component.config)["z_dim"])

    def empty(self, without: Sequence[str] = ()) -> nn.Module:
        vae = super().empty(without)
        for half in ("encoder", "decoder"):
            vae.get_submodule(half).register_forward_pre_hook(_without_cache, with_kwargs=True)
        for layer in vae.modules():
            if isinstance(layer, nn.Conv3d):
                layer.forward = MethodType(_convolve_one_frame, layer)  # type: ignore[method-assign]
        return vae

    def statistics(self, vae: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(vae.config.latents_mean), 1 / torch.tensor(vae.config.latents_std)

    def encode(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        posterior = vae.encode(pixels[:, :, None]).latent_dist
        return posterior.mean[:, :, 0], posterior.logvar[:, :, 0]

    def decode(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        pixels: torch.Tensor = vae.decode(latents[:, :, None]).sample
        return pixels[:, :, 0]

    def enable_tiling(self, vae: Any, tile: int) -> None:
        vae.enable_tiling(tile, tile, tile * 3 // 4, tile * 3 // 4)
        vae.spatial_compression_ratio = self.reduction // self.patch


class QwenImage21Autoencoder(QwenImageAutoencoder):
    """It decodes to RGBA. It encodes RGBA, and takes RGB to be opaque."""

    class_name, has_alpha = "AutoencoderKLQwenImage21", True
    released: ClassVar = {"base_dim": 96, "decoder_base_dim": 144, "z_dim": 64, "dim_mult": [1, 2, 4, 8, 8]}
    assumed: ClassVar = {"in_channels": 4, "out_channels": 4, "patch_size": None}

    def encode(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return super().encode(vae, functional.pad(pixels, (0, 0, 0, 0, 0, 4 - pixels.shape[1]), value=OPAQUE))
