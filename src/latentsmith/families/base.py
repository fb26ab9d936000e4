"""What a family describes. It holds no weights, and loads each of its three networks separately."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn

from latentsmith.diffusion.process import Process
from latentsmith.encoders.base import Conditioning, TextEncoder
from latentsmith.errors import LatentsmithError
from latentsmith.families.autoencoder import Autoencoder
from latentsmith.lora.adapter import KeyMap
from latentsmith.runtime.devices import Placement, choose_placement
from latentsmith.weights.component import Component
from latentsmith.weights.loading import build_empty, fill
from latentsmith.weights.locating import Located


@dataclass(frozen=True)
class Spec:
    """A model's defaults and sizes."""

    resolution: int
    steps: int
    guidance: float
    text_shapes: dict[str, tuple[int, ...]]  # Of one caption's conditioning.
    half_dtype: torch.dtype  # The default on a GPU.
    sampler: str = "euler"
    trains_better_as: str | None = None  # Set for distilled models, which take no guidance.


class Denoiser(nn.Module, ABC):
    """Wraps a diffusers network, whose module paths are the ones that LoRAs and saved models use."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        self.dtype = next(network.parameters()).dtype

    @abstractmethod
    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        """Normalised BCHW latents and one time per sample, to a float32 prediction of the same shape."""


class Family(ABC):
    name: ClassVar[str]
    aliases: ClassVar[dict[str, str]]  # To a Hub id or a folder.
    denoiser_class: ClassVar[type[Denoiser]]
    lora_targets: ClassVar[str]  # Matches the whole path of each module that a LoRA adapts.
    lora_keys: ClassVar[KeyMap]  # Its prefix is also the denoiser's folder.

    def __init__(self, located: Located) -> None:
        self.located = located
        self.denoiser_files = self.component(self.lora_keys.prefix)
        wanted = self.denoiser_files.config.get("in_channels")
        if self.autoencoder.channels != wanted:
            raise LatentsmithError(
                f"{self.denoiser_files} takes {wanted} latent channels, but {located.vae} gives "
                f"{self.autoencoder.channels}. Use a text-to-image model, with a VAE made for it."
            )

    @classmethod
    @abstractmethod
    def recognises(cls, configs: dict[str, dict[str, Any]]) -> bool:
        """Whether the configs of a pipeline's networks, by folder, are this family's."""

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @property
    @abstractmethod
    def autoencoder(self) -> Autoencoder: ...

    @property
    @abstractmethod
    def process(self) -> Process: ...

    @abstractmethod
    def text_recipe(self) -> dict[str, Any]:
        """All that decides a caption's conditioning, but for the dtype."""

    @abstractmethod
    def empty_text_encoder(self) -> nn.Module:
        """The text encoder's network, without weights."""

    @abstractmethod
    def load_text_encoder(self, placement: Placement) -> TextEncoder: ...

    def empty_denoiser(self) -> nn.Module:
        import diffusers

        config = self.denoiser_files.config
        kind = getattr(diffusers, config["_class_name"])
        network: nn.Module = build_empty(
            self.denoiser_files, lambda: kind.from_config(config, return_unused_kwargs=True)[0]
        )
        return network

    def load_denoiser(self, placement: Placement) -> Denoiser:
        return self.denoiser_class(fill(self.empty_denoiser(), self.denoiser_files, placement))

    def step_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        """The noise that a sampler adds between steps, drawn as the family's diffusers pipeline draws it."""
        return torch.randn(shape, generator=generator)

    def placement(self, device: str | None, dtype: str | None) -> Placement:
        return choose_placement(device, dtype, self.spec.half_dtype)

    def component(self, folder: str) -> Component:
        return Component(self.located.repository, folder)

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        return self.component("scheduler").read_json("scheduler_config.json")
