"""The two halves of a VAE, each loaded without the other. Latents outside them are always normalised."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn import functional

from latentsmith.compute.devices import Placement
from latentsmith.errors import LatentsmithError
from latentsmith.weights.component import Component
from latentsmith.weights.loader import build_stock, check_weights, fill, stock_meta_model

ENCODING, DECODING = ("encoder", "quant_conv"), ("decoder", "post_quant_conv")
STANDARDISING = ("latents_mean", "latents_std")
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}  # As SD1.5 was released.


def current_name(key: str) -> str:
    return re.sub(r"(?<=attentions\.0\.)\w+", lambda match: OLD_ATTENTION.get(match[0], match[0]), key)


@dataclass(frozen=True)
class Autoencoder(ABC):
    """A model's VAE, described without weights. A kind of VAE gives its sizes, its statistics and how it is called.

    `patch` folds patch×patch cells into channels. `sampled` models train on the posterior, and others on its mode.
    With `tile`, an image is worked on in overlapping squares of that many pixels, which are blended.
    """

    component: Component
    patch: int = 1
    sampled: bool = True
    tile: int | None = None
    class_name: ClassVar[str]  # In diffusers.
    has_alpha: ClassVar[bool] = False  # Whether it decodes to RGBA, and can encode that.
    config_statistics: ClassVar[tuple[str, ...]] = ()  # Those that it takes from its config, if they are there.

    def __post_init__(self) -> None:
        found = self.component.config.get("_class_name", "something else")
        with suppress(KeyError):
            if found == self.class_name and self.widths:
                return
        raise LatentsmithError(f"This model needs a VAE of class {self.class_name}, but {self.component} is {found}.")

    @property
    @abstractmethod
    def widths(self) -> Sequence[int]:
        """The encoder's channels at each resolution, which halves from one to the next."""

    @property
    def decoder_width(self) -> int:
        """The decoder's channels at the image's own resolution."""
        return self.widths[0]

    @property
    @abstractmethod
    def latent_channels(self) -> int:
        """Before any are folded."""

    @abstractmethod
    def statistics(self, vae: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The `shift` and `scale` by which folded latents are normalised: one of each, or one for each channel."""

    @abstractmethod
    def encode(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """BCHW pixels to the BCHW mean and log variance of the posterior."""

    @abstractmethod
    def decode(self, vae: Any, latents: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def enable_tiling(self, vae: Any, tile: int) -> None: ...

    @property
    def reduction(self) -> int:
        """Pixels along one side of a latent cell."""
        return int(2 ** (len(self.widths) - 1) * self.patch)

    @property
    def channels(self) -> int:
        return self.latent_channels * self.patch**2

    def recipe(self) -> dict[str, Any]:
        tiling = {"tile": self.tile} if self.tile else {}
        return {"vae": self.component.identity(), "patch": self.patch, "sampled": self.sampled} | tiling

    def tiled(self, tile: int | None) -> Self:
        """Tiles overlap by a quarter, which must be a whole number of latent cells."""
        multiple = 4 * self.reduction // self.patch
        if tile is not None and (tile < multiple or tile % multiple):
            raise LatentsmithError(f"--vae-tile must be a multiple of {multiple} pixels, such as 512, and not {tile}.")
        return replace(self, tile=tile)

    def load_encoder(self, placement: Placement) -> "VaeEncoder":
        return VaeEncoder(self._load(placement, without=DECODING), self)

    def load_decoder(self, placement: Placement) -> "VaeDecoder":
        return VaeDecoder(self._load(placement, without=ENCODING), self)

    def empty(self, without: Sequence[str] = ()) -> nn.Module:
        """With no weights, and `without` the modules of one half."""
        vae = build_stock(self.component.config, self.component)
        for name in without:
            setattr(vae, name, nn.Identity())
        return vae

    def meta_model(self) -> nn.Module:
        return stock_meta_model(self.component.config, self.component)

    def check_weights(self) -> None:
        check_weights(self.component, self.meta_model, current_name)

    @property
    def knows_recipe(self) -> bool:
        """Whether `recipe` has no weights to download."""
        return self.component.knows_identity()

    def _load(self, placement: Placement, without: Sequence[str]) -> nn.Module:
        def rename(key: str) -> str | None:
            return None if key.partition(".")[0] in without else current_name(key)

        vae = self.empty(without)
        if self.tile:
            self.enable_tiling(vae, self.tile)
        return fill(vae, self.component, Placement(placement.device, placement.dtype), rename)


class KLAutoencoder(Autoencoder):
    """The VAE of Stable Diffusion and FLUX.1."""

    class_name = "AutoencoderKL"
    config_statistics: ClassVar[tuple[str, ...]] = ("shift_factor", "latents_mean")

    @property
    def widths(self) -> Sequence[int]:
        return list(self.component.config["block_out_channels"])

    @property
    def latent_channels(self) -> int:
        return int(self.component.config.get("latent_channels", 4))

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.component.config
        if (config.get("in_channels", 3), config.get("out_channels", 3)) != (3, 3):
            raise LatentsmithError(f"{self.component} is not for RGB images: see its in_channels and out_channels.")
        if self._standardises:
            lists = [config.get(key) for key in STANDARDISING]
            is_whole = all(isinstance(each, list) and len(each) == self.latent_channels for each in lists)
            if not is_whole or config.get("shift_factor"):
                raise LatentsmithError(
                    f"In the config of {self.component}, latents_mean and latents_std need {self.latent_channels} "
                    "numbers each, and cannot go with a shift_factor."
                )

    @property
    def _standardises(self) -> bool:
        return any(self.component.config.get(key) is not None for key in STANDARDISING)

    def recipe(self) -> dict[str, Any]:
        """A store may hold latents of such a VAE that were not standardised."""
        return super().recipe() | ({"standardised": True} if self._standardises else {})

    def statistics(self, vae: Any) -> tuple[torch.Tensor, torch.Tensor]:
        config = vae.config
        if self._standardises:
            return torch.tensor(config.latents_mean), config.scaling_factor / torch.tensor(config.latents_std)
        return torch.tensor(config.shift_factor or 0.0), torch.tensor(config.scaling_factor)

    def encode(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        posterior = vae.encode(pixels).latent_dist
        return posterior.mean, posterior.logvar

    def decode(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        pixels: torch.Tensor = vae.decode(latents).sample
        return pixels

    def enable_tiling(self, vae: Any, tile: int) -> None:
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = tile, tile * self.patch // self.reduction


class _VaeHalf(nn.Module):
    shift: torch.Tensor
    scale: torch.Tensor

    def __init__(self, vae: nn.Module, autoencoder: Autoencoder) -> None:
        super().__init__()
        self.vae: Any = vae
        self.autoencoder, self.patch = autoencoder, autoencoder.patch
        self.dtype, device = next((parameter.dtype, parameter.device) for parameter in vae.parameters())
        for name, values in zip(("shift", "scale"), autoencoder.statistics(vae), strict=True):
            self.register_buffer(name, values.view(1, -1, 1, 1).to(device), persistent=False)


class VaeEncoder(_VaeHalf):
    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        """Pixels in [-1, 1] to the posterior's `mean`, and its `std` if training draws from it."""
        mean, logvar = self.autoencoder.encode(self.vae, pixels.to(self.dtype))
        result = {"mean": (functional.pixel_unshuffle(mean.float(), self.patch) - self.shift) * self.scale}
        if self.autoencoder.sampled:
            result["std"] = functional.pixel_unshuffle((logvar.float() / 2).exp(), self.patch) * self.scale
        return {name: tensor.to(self.dtype) for name, tensor in result.items()}


class VaeDecoder(_VaeHalf):
    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        unfolded = functional.pixel_shuffle(latents / self.scale + self.shift, self.patch)
        return self.autoencoder.decode(self.vae, unfolded.to(self.dtype))
