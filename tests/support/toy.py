"""A family and a kind of adapter that the package has never heard of, written only against its interfaces.

The family has masked text, a 5-D VAE and no single-file format. Its networks are Qwen-Image's, so that a stock pipeline
is the reference.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import diffusers
import torch
from torch import nn
from torch.nn import functional

from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import TEXT_MASK
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.families.base import Denoiser, Family, ModelDefaults
from latentsmith.lora.adapter import AdapterSize, ModuleAdapter
from support import stock

OPENING, DROPPED, LENGTH = "<|im_start|>user\n", 5, 48


def pipeline():
    text = stock.reason1().components
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1),
        text_encoder=text["model"],
        tokenizer=text["tokenizer"],
        transformer=diffusers.QwenImageTransformer2DModel(joint_attention_dim=16, **sizes),
    )


def load(folder):
    loaded = stock.load(folder)
    loaded.prompt_template_encode, loaded.prompt_template_encode_start_idx = OPENING + "{}<|im_end|>", DROPPED
    return loaded


class VideoAutoencoder(Autoencoder):
    class_name = "AutoencoderKLQwenImage"

    @property
    def widths(self):
        return [self.component.config["base_dim"] * factor for factor in self.component.config["dim_mult"]]

    @property
    def latent_channels(self):
        return self.component.config["z_dim"]

    def statistics(self, vae):
        return torch.tensor(vae.config.latents_mean), 1 / torch.tensor(vae.config.latents_std)

    def encode(self, vae, pixels):
        posterior = vae.encode(pixels[:, :, None]).latent_dist
        return posterior.mean[:, :, 0], posterior.logvar[:, :, 0]

    def decode(self, vae, latents):
        return vae.decode(latents[:, :, None]).sample[:, :, 0]

    def enable_tiling(self, vae, tile):
        vae.enable_tiling(tile, tile, tile * 3 // 4, tile * 3 // 4)


class ToyDenoiser(Denoiser):
    def forward(self, latents, time, conditioning):
        packed = functional.pixel_unshuffle(latents, 2)
        prediction = self.network(
            hidden_states=packed.flatten(2).transpose(1, 2).to(self.dtype),
            encoder_hidden_states=conditioning["hidden"].to(self.dtype),
            encoder_hidden_states_mask=conditioning.get(TEXT_MASK),
            timestep=time,
            img_shapes=[[(1, *packed.shape[2:])]] * len(latents),
        ).sample
        return functional.pixel_shuffle(prediction.transpose(1, 2).reshape(packed.shape), 2).float()

    def probe(self, generator):
        text = {"hidden": torch.randn(1, 8, 16, generator=generator), TEXT_MASK: torch.arange(8)[None] < 5}
        return self(torch.randn(1, 16, 4, 4, generator=generator), torch.tensor([0.5]), text)


class ToyFamily(Family):
    name, denoiser_class, denoiser_folder, packing = "toy", ToyDenoiser, "transformer", 2
    lora_targets = r"transformer_blocks\..*\.attn\.(to_[qkv]|add_[kv]_proj)"

    @classmethod
    def recognises(cls, configs):
        return configs.get("transformer", {}).get("_class_name") == "QwenImageTransformer2DModel"

    def _defaults(self):
        return ModelDefaults(resolution=64, steps=3, guidance=1.0)

    @cached_property
    def text(self):
        prompt = UnpaddedPrompt(OPENING + "{prompt}<|im_end|>", LENGTH, layers=(28,), dropped=DROPPED)
        return TextModel([UnpaddedTextSpec(self.component("text_encoder"), prompt)], torch.bfloat16)

    @cached_property
    def autoencoder(self):
        return VideoAutoencoder(self.model_files.vae)

    @cached_property
    def process(self):
        return Flow(self.scheduler_config, packing=2)


@dataclass(frozen=True)
class Gain(ModuleAdapter):
    """Each weight is multiplied by one plus its own gain. Like DoRA's, the change depends on the weight."""

    gain: torch.Tensor
    title: ClassVar = "gain adapter"
    key_endings: ClassVar = {"gain": "gain"}

    @classmethod
    def measure(cls, shapes):
        return AdapterSize(*shapes["gain"], 1)

    @classmethod
    def initial(cls, weight, rank, generator=None):
        return cls(torch.zeros(weight))

    @classmethod
    def inject(cls, network, start, scale, device):
        for path, each in start.items():
            layer = network.get_submodule(path)
            layer.gain = nn.Parameter(each.gain.to(device, copy=True))
            layer.register_forward_hook(lambda layer, inputs, output: cls(layer.gain).output(layer, *inputs, output))

    @classmethod
    def extract(cls, network):
        return {path: cls(layer.gain.clone()) for path, layer in network.named_modules() if hasattr(layer, "gain")}

    @classmethod
    def ranks(cls, parameters):
        return {name.removesuffix(".gain"): 1 for name in parameters if name.endswith(".gain")}

    @property
    def size(self):
        return AdapterSize(*self.gain.shape, 1)

    def apply(self, weight):
        return weight.float() * (1 + self.gain)

    def scaled(self, strength):
        return Gain(self.gain * strength)

    def to(self, *where):
        return Gain(self.gain.to(*where))

    def state_dict(self, style):
        return {"gain": self.gain}

    def output(self, module, inputs, output):
        return output + functional.linear(inputs, module.weight * self.gain)
