"""Krea 2: twelve layers of Qwen3-VL, which its single-stream flow transformer fuses, and Qwen-Image's VAE."""

from dataclasses import replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl, krea, wan
from latentsmith.checkpoints.text_encoders import qwen3_vl
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import TEXT_MASK, Conditioning
from latentsmith.encoders.qwen_autoencoder import QwenImageAutoencoder
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import (
    Configs,
    Denoiser,
    Family,
    Layout,
    ModelDefaults,
    Release,
    kohya_tags,
    pipeline_index,
)
from latentsmith.families.flux1 import pack, unpack
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.repository import Licence
from latentsmith.weights.single_file import Config

# diffusers pads between the caption and the ending. That padding is masked and takes no position, so it is left out.
PROMPT = UnpaddedPrompt(
    template="<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n"
    "<|im_start|>assistant\n",
    length=34 + 512,
    layers=tuple(range(2, 36, 3)),
    dropped=34,
    keeps_ending=True,
)
SHIFT, TURBO_MU = {"max_image_seq_len": 6400}, 1.15  # Raw's log shift reaches Turbo's at 1280×1280.
TURBO_ADAPTER = "ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors"
LORA_FORMATS = LoraFormats(
    portable=LoraFormat({DENOISER: "transformer."}, "A and B", has_original_names=False),
    # Under this prefix, diffusers converts A and B, and fails on down and up or on an alpha.
    comfy=LoraFormat({DENOISER: "diffusion_model."}, "A and B", has_original_names=True),
    kohya=LoraFormat({DENOISER: "lora_unet."}, "kohya", has_original_names=True),
)
# The class's other defaults are the released sizes too.
TRANSFORMER: Config = {"_class_name": "Krea2Transformer2DModel", "in_channels": 64}
TRANSFORMER |= {"text_hidden_dim": 2560, "num_text_layers": 12}
VAE = {"_class_name": QwenImageAutoencoder.class_name} | QwenImageAutoencoder.released
INDEX = pipeline_index(
    "Krea2Pipeline",
    diffusers={
        "transformer": TRANSFORMER["_class_name"],
        "vae": VAE["_class_name"],
        "scheduler": "FlowMatchEulerDiscreteScheduler",
    },
    transformers={"text_encoder": "Qwen3VLModel", "tokenizer": "Qwen2Tokenizer"},
)
RAW = Release(
    "krea2",
    TRANSFORMER,
    INDEX,
    bfl.PLAIN_SCHEDULE | SHIFT | {"use_dynamic_shifting": True},
    vae={},
    parts={"text_encoder": qwen3_vl(2560, 9728, is_tied=True), "vae": VAE},
)
LICENCE = Licence(
    "the Krea 2 Community License",
    is_gated=True,
    caveat="It limits commercial use by revenue, and requires content filters of those who deploy the model.",
)


def _norm_in_float32(norm: Any, values: torch.Tensor) -> torch.Tensor:
    """Its weight is the scale less one. In bfloat16, adding the one would round most of the weight away."""
    return functional.rms_norm(values.float(), (norm.dim,), norm.weight.float() + 1, norm.eps).to(values.dtype)


def _fuse_text(network: Any, hidden: torch.Tensor, attention_mask: torch.Tensor | None) -> torch.Tensor:
    """diffusers never checkpoints the blocks that attend across layers, which see twelve rows for each token."""
    fusion, rows = network.text_fusion, hidden.flatten(0, 1)
    for block in fusion.layerwise_blocks:
        is_checkpointed = network.gradient_checkpointing and torch.is_grad_enabled()
        rows = network._gradient_checkpointing_func(block, rows) if is_checkpointed else block(rows)
    fused: torch.Tensor = fusion.projector(rows.view_as(hidden).transpose(2, 3)).squeeze(-1)
    for block in fusion.refiner_blocks:
        fused = block(fused, attention_mask)
    return fused


class Krea2Denoiser(Denoiser):
    """All text is at position 0, so masked padding changes nothing."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        (tokens, ids), hidden = pack(latents), conditioning["hidden"]
        prediction = self.network(
            hidden_states=tokens.to(self.dtype),
            encoder_hidden_states=hidden.to(self.dtype).unflatten(-1, (self.network.config.num_text_layers, -1)),
            timestep=time,
            position_ids=functional.pad(ids, (0, 0, hidden.shape[1], 0)),
            encoder_attention_mask=conditioning[TEXT_MASK].bool() if TEXT_MASK in conditioning else None,
        ).sample
        return unpack(prediction, latents.shape).float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        conditioning = {"hidden": randn(1, 8, Krea2.text_width(config))}
        return self.forward(randn(1, config.in_channels // 4, 8, 8), torch.tensor([0.5]), conditioning)


class Krea2(Family):
    name = "krea2"
    aliases: ClassVar = {"krea2": "krea/Krea-2-Raw", "krea2-turbo": "krea/Krea-2-Turbo"}
    licences: ClassVar = dict.fromkeys(aliases, LICENCE)
    releases = (RAW, RAW._replace(alias="krea2-turbo", pipeline=INDEX | {"is_distilled": True}))
    denoiser_class, denoiser_folder, packing = Krea2Denoiser, "transformer", 2
    state_dict_adapter, vae_adapter, lora_formats = krea.KREA2, wan.QWEN_IMAGE_VAE, LORA_FORMATS
    lora_targets = r".*"
    # Rank 32 on every linear layer is Krea's advice, and the rate is that of musubi-tuner's docs/krea2.md, which
    # reports it. The steps are klein's, by our rule.
    training_recipe = TrainingRecipe(
        source="after musubi-tuner's for Krea 2", rank=32, lr=1e-4, steps=400, steps_per_image=40, max_steps=3000
    )
    job_names = (JobNames(archs=("krea2",), module="lora_krea2", blocks=28, shift="krea2_shift"),)

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_krea = configs.get("transformer", {}).get("_class_name") == TRANSFORMER["_class_name"]
        return is_krea and configs.get("text_encoder", {}).get("model_type") == "qwen3_vl"

    @classmethod
    def text_width(cls, denoiser: Config) -> int:
        sizes = TRANSFORMER | denoiser
        return int(sizes["text_hidden_dim"] * sizes["num_text_layers"])

    @property
    def _is_turbo(self) -> bool:
        return bool(self.pipeline_config.get("is_distilled"))

    def _defaults(self) -> ModelDefaults:
        side = self.native_resolution
        if self._is_turbo:
            return ModelDefaults(side, 8, 1.0, "never", trains_better_as="krea2", training_adapter=TURBO_ADAPTER)
        return ModelDefaults(side, steps=28, guidance=5.5, distilled="krea2-turbo")  # diffusers counts it as 4.5.

    @property
    def lora_tags(self) -> dict[str, str]:
        return kohya_tags("lora_krea2", "krea2", "Krea-2", "https://github.com/krea-ai/krea-2")

    def layout(self, with_text: bool) -> Layout:
        return {"transformer": ("", krea.KREA2)}

    @cached_property
    def text(self) -> TextModel:
        layers = self.pipeline_config.get("text_encoder_select_layers") or list(PROMPT.layers)
        count = (TRANSFORMER | self.denoiser_files.config)["num_text_layers"]
        if not isinstance(layers, list) or len(layers) != count or not all(type(n) is int and n > 0 for n in layers):
            raise LatentsmithError(
                f"In {self.model_files.repository.name}/model_index.json, text_encoder_select_layers must be the "
                f"numbers of {count} layers, which is how many its transformer takes."
            )
        prompt = replace(PROMPT, layers=tuple(layers))
        return TextModel([UnpaddedTextSpec(self.component("text_encoder"), prompt)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return QwenImageAutoencoder(self.model_files.vae)

    @cached_property
    def process(self) -> Flow:
        if self._is_turbo:
            return Flow(self.scheduler_config, lambda *_: TURBO_MU, self.packing, training_mu=lambda _: TURBO_MU)
        return Flow(SHIFT | self.scheduler_config, packing=self.packing)

    def empty_denoiser(self) -> nn.Module:
        network = super().empty_denoiser()
        for module in network.modules():
            if type(module).__name__ == "Krea2RMSNorm":
                module.forward = MethodType(_norm_in_float32, module)
        return network

    def speed_up_training(self, network: Any) -> None:
        network.text_fusion.forward = partial(_fuse_text, network)

    def arrange_step_noise(self, drawn: torch.Tensor) -> torch.Tensor:
        return unpack(drawn.view(len(drawn), -1, 4 * drawn.shape[1]), drawn.shape)
