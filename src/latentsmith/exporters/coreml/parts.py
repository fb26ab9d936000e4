"""The networks that become packages: each one's weights, its inputs, and how it is called on them.

The networks are diffusers' and transformers' own, and are never loaded whole. They are captured without their weights,
and run with each weight read as it is used.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import nn

from latentsmith.compute.devices import DTYPES
from latentsmith.encoders.autoencoder import VaeDecoder, current_name
from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.specs import ClipSpec, TextEncoderSpec
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.capture import EXAMPLE_PROMPT, Stage, Tensors, capture, latent_shape, stoppable
from latentsmith.exporters.common.graph import Shape, UnsupportedError
from latentsmith.exporters.coreml import interface
from latentsmith.exporters.coreml.manifest import Latents, Size
from latentsmith.exporters.coreml.mil.lowering import lower
from latentsmith.exporters.coreml.mil.program import Program, Weight
from latentsmith.exporters.coreml.mil.site import GroupScales
from latentsmith.exporters.coreml.options import CoreMLOptions, is_unet, takes_sizes
from latentsmith.families.base import Family
from latentsmith.files.state_dict import Weights, shapes_of
from latentsmith.weights.component import Component
from latentsmith.weights.loader import build_stock, matching_weights
from latentsmith.weights.streaming import streamed

Randn = Callable[..., torch.Tensor]  # Seeded normal noise of a shape.


@dataclass(frozen=True)
class CoreMLPart(ABC):
    """One network of an export. `name` is the one that `--components` takes."""

    name: str
    files: Component
    family: Family
    options: CoreMLOptions

    has_size: ClassVar = True
    denoises: ClassVar = False  # Only these take the split forms of attention.
    takes_palettes: ClassVar = True

    @abstractmethod
    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors: ...

    @abstractmethod
    def call(self, module: Any, given: Tensors) -> Tensors:
        """It computes in the network's dtype, whatever those of the inputs."""

    def wrap(self, network: Any) -> nn.Module:
        """The module that `call` is given."""
        return network  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.options.dtype]

    @property
    def is_tuned(self) -> bool:
        """Whether the bits of its layers are chosen by measuring it."""
        return self.takes_palettes and self.options.target_psnr is not None

    def empty(self) -> nn.Module:
        return build_stock(self.files.config, self.files)

    def rename(self, key: str) -> str | None:
        return key

    @cached_property
    def weights(self) -> Weights:
        """They are checked by name and shape, and not yet read."""
        return stoppable(matching_weights(self.files, shapes_of(self.empty().state_dict()), self.rename))

    def inputs(self, size: Size, text: Conditioning | None = None) -> Tensors:
        """Inputs to check it on, in the package's own shapes and dtypes. `text` is that of a real prompt."""
        return self._inputs(size, text, partial(torch.randn, generator=torch.Generator().manual_seed(0)))

    def reference(self, inputs: Tensors, weights: Weights | None = None) -> Stage:
        """The network in PyTorch, in float32."""
        return Stage(self.name, self.wrap(streamed(self.empty(), weights or self.weights)), self.call, inputs)

    def translate(self, inputs: Tensors, group_scales: GroupScales | None = None) -> Program:
        network, never_widens = self.empty(), self.options.attention != "original" and self.dtype == torch.float16
        if never_widens:
            _use_torch_rms_norms(network)
        placeholders = {
            name: torch.zeros((), dtype=self.dtype).expand(p.shape) for name, p in network.named_parameters()
        }
        buffers = {name: lazy.read() for name, lazy in self.weights.items() if name not in placeholders}
        network.load_state_dict(placeholders | buffers, assign=True)
        stage = Stage(self.name, self.wrap(network.eval().requires_grad_(False)), self.call, inputs)
        names = {each: name for name, each in network.named_parameters()}  # The stage may have wrapped the network.
        weights = {
            path: Weight(names[each], tuple(each.shape), self.dtype, self.weights[names[each]].read)
            for path, each in stage.module.named_parameters()
        }
        form = self.options.attention if self.denoises else "original"
        try:
            return lower(capture(stage, functional=False), weights, form, never_widens, group_scales)
        except UnsupportedError as error:
            raise LatentsmithError(f"The Core ML exporter does not support {error} in {self.files}.") from error


def _use_torch_rms_norms(network: nn.Module) -> None:
    """transformers spells its own out, with squares that only float32 holds."""
    for name, norm in list(network.named_modules()):
        if eps := getattr(norm, "variance_epsilon", None):
            network.set_submodule(name, nn.RMSNorm(norm.get_parameter("weight").shape[0], eps, device="meta"))


def _in_dtype(network: nn.Module, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(next(network.parameters()).dtype)


@dataclass(frozen=True)
class TextPart(CoreMLPart):
    encoder: TextEncoderSpec
    has_size: ClassVar = False

    @cached_property
    def _whole(self) -> TextEncoderSpec:
        """Every CLIP package gives a pooled output, whether or not its family reads that."""
        if isinstance(self.encoder, ClipSpec) and not self.encoder.prompt_config.pooled:
            return replace(self.encoder, prompt_config=replace(self.encoder.prompt_config, pooled="plain"))
        return self.encoder

    def empty(self) -> nn.Module:
        return self._whole.empty()

    def rename(self, key: str) -> str | None:
        return self._whole.rename(key)

    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        return interface.text_inputs(self.encoder.around(self.empty()), EXAMPLE_PROMPT)

    def wrap(self, network: Any) -> nn.Module:
        return self._whole.around(network)

    def call(self, module: Any, given: Tensors) -> Tensors:
        names = {"hidden": interface.hidden_name(self.encoder), "pooled": interface.POOLED}
        tokens = {ours: given[theirs].long() for ours, theirs in interface.TOKENS.items() if theirs in given}
        return {names[name]: each for name, each in module(**tokens).items()}


class DenoisingPart(CoreMLPart):
    denoises: ClassVar = True

    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        """The rows of a batch differ in every input, so that mixing them up shows."""
        family, rows = self.family, range(self.options.batch_size)
        texts = [{name: randn(shape) for name, shape in family.text.shapes.items()} for _ in rows]
        texts[-1] = text or texts[-1]
        each_row = [
            texts[n] | family.settings_conditioning(size, family.defaults.guidance + n, n % 2 == 0) for n in rows
        ]
        conditioning = {name: torch.stack([each[name] for each in each_row]) for name in each_row[0]}
        time = torch.tensor([float(family.process.time_after((n + 0.6) / (len(rows) + 1))) for n in rows])
        latents = randn(latent_shape(family, size, len(rows)))
        return interface.denoiser_inputs(family, self.options.layout, latents, time, conditioning)


class TransformerPart(DenoisingPart):
    def wrap(self, network: Any) -> nn.Module:
        return self.family.denoiser_class(network)

    def call(self, module: Any, given: Tensors) -> Tensors:
        conditioning = {"hidden": interface.hidden_of(given)}
        return {interface.PREDICTION: module(given["sample"], given["timestep"], conditioning)}


class UNetPart(DenoisingPart):
    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        inputs = super()._inputs(size, text, randn)
        shapes = residual_shapes(self.empty(), tuple(inputs["sample"].shape)) if self.options.controlnet_inputs else []
        return inputs | {f"{interface.RESIDUAL}{n}": (2 * randn(shape)).half() for n, shape in enumerate(shapes)}

    def call(self, module: Any, given: Tensors) -> Tensors:
        arguments = _unet_arguments(module, given)
        if residuals := [_in_dtype(module, v) for name, v in given.items() if name.startswith(interface.RESIDUAL)]:
            arguments["down_block_additional_residuals"] = tuple(residuals[:-1])
            arguments["mid_block_additional_residual"] = residuals[-1]
        return {interface.PREDICTION: module(**arguments).sample}


class ControlNetPart(DenoisingPart):
    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        inputs = super()._inputs(size, text, randn)
        inputs.pop("timestep_cond", None)
        embedding: Any = self.empty().controlnet_cond_embedding
        batch, _, height, width = inputs["sample"].shape
        cell = 2 ** (len(embedding.blocks) // 2)  # Every second convolution halves the image.
        image = randn(batch, embedding.conv_in.in_channels, height * cell, width * cell).sigmoid()
        return inputs | {"controlnet_cond": image.half()}

    def call(self, module: Any, given: Tensors) -> Tensors:
        image = _in_dtype(module, given["controlnet_cond"])
        down, middle = module(**_unet_arguments(module, given), controlnet_cond=image, return_dict=False)
        return {f"{interface.RESIDUAL}{n}": each for n, each in enumerate([*down, middle])}


def _unet_arguments(network: nn.Module, given: Tensors) -> dict[str, Any]:
    arguments: dict[str, Any] = {"timestep": given["timestep"].float()}
    arguments |= {name: _in_dtype(network, given[name]) for name in ("sample", "timestep_cond") if name in given}
    if "time_ids" in given:
        pooled = _in_dtype(network, given["text_embeds"])
        arguments["added_cond_kwargs"] = {"time_ids": given["time_ids"].float(), "text_embeds": pooled}
    return arguments | {interface.TEXT: _in_dtype(network, interface.hidden_of(given))}


def residual_shapes(network: Any, latents: Shape) -> list[Shape]:
    """Of a UNet or ControlNet: after the first convolution, each resnet and downsampler, and the middle block."""
    batch, _, height, width = latents
    shapes: list[Shape] = [(batch, network.conv_in.out_channels, height, width)]
    for block in network.down_blocks:
        shapes += [(batch, resnet.out_channels, height, width) for resnet in block.resnets]
        if block.downsamplers:
            height, width = height // 2, width // 2
            shapes.append((batch, shapes[-1][1], height, width))
    return [*shapes, shapes[-1]]


class VaePart(CoreMLPart):
    """Half of a VAE. Latents here are the VAE's own. The caller scales them, as Apple's pipelines do."""

    takes_palettes: ClassVar = False

    def rename(self, key: str) -> str | None:
        return current_name(key)

    @property
    def input_dtype(self) -> torch.dtype:
        """Swift's pipeline for UNets that are conditioned on sizes sends float32."""
        return torch.float32 if takes_sizes(self.family) else torch.float16

    @property
    def dtype(self) -> torch.dtype:
        """The VAE that those UNets come with overflows float16. A replacement that does not says so in its config."""
        fits_float16 = self.input_dtype == torch.float16 and self.files.config.get("force_upcast") is False
        return torch.float32 if takes_sizes(self.family) and not fits_float16 else super().dtype


class DecoderPart(VaePart):
    @property
    def input_dtype(self) -> torch.dtype:
        return super().input_dtype if self.family.model_files.has_own_vae else torch.float16

    @cached_property
    def latents(self) -> Latents:
        vae = VaeDecoder(streamed(self.empty(), self.weights), self.family.autoencoder)
        return Latents(scale=vae.scale.flatten().tolist(), shift=vae.shift.flatten().tolist(), patch=vae.patch)

    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        latents = interface.for_decoder(randn(latent_shape(self.family, size)), self.latents)
        return {"z": latents.to(self.input_dtype)}

    def call(self, module: Any, given: Tensors) -> Tensors:
        return {"image": module.decode(_in_dtype(module, given["z"])).sample}


class EncoderPart(VaePart):
    def _inputs(self, size: Size, text: Conditioning | None, randn: Randn) -> Tensors:
        """Patches of colour with a little grain, which is more like an image than noise is."""
        patches = nn.functional.interpolate(randn(1, 3, 8, 8), size[::-1], mode="bilinear")
        return {"x": (patches + randn(patches.shape) / 10).tanh().to(self.input_dtype)}

    def call(self, module: Any, given: Tensors) -> Tensors:
        return {"latent": module.encode(_in_dtype(module, given["x"])).latent_dist.parameters}


def own_parts(family: Family, options: CoreMLOptions) -> list[CoreMLPart]:
    """Text encoders come first, so that the denoiser is checked on what they give."""
    denoiser = UNetPart if is_unet(family) else TransformerPart
    return [
        *(TextPart(encoder.files.folder, encoder.files, family, options, encoder) for encoder in family.text.encoders),
        denoiser(family.denoiser_folder, family.denoiser_files, family, options),
        DecoderPart("vae_decoder", family.model_files.vae, family, options),
        EncoderPart("vae_encoder", family.model_files.vae, family, options),
    ]
