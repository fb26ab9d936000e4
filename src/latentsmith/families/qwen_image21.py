"""Qwen-Image 2.1 and its Turbo: Qwen3-VL, which sees the references too, an RGBA VAE, and block-causal attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from types import MethodType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl, qwen_image21, wan
from latentsmith.checkpoints.text_encoders import qwen3_vl
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import IMAGE_PLACES, Conditioning
from latentsmith.encoders.batching import by_length
from latentsmith.encoders.qwen_autoencoder import QwenImage21Autoencoder
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt
from latentsmith.encoders.vision_language import VisionLanguageSpec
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
from latentsmith.families.flux_layers import Rotation, rotated, use_lean_norms
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.component import Component, tokenizer_folder
from latentsmith.weights.repository import NON_COMMERCIAL, Licence
from latentsmith.weights.single_file import Config

SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
PROMPT = UnpaddedPrompt(
    SYSTEM + "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
    length=4096,  # Its pipeline cuts nothing. This is half of the positions that it has.
    layers=(36,),
    dropped=SYSTEM,
    keeps_ending=True,
    normed=False,
    empty=" ",
)
MARKER = "<image{number}><|vision_start|><|image_pad|><|vision_end|>"
# ComfyUI finds the halves of `gate_up` only under this prefix, and the whole of it only under its own.
PORTABLE = LoraFormat({DENOISER: "transformer."}, "A and B", has_original_names=False)
LORA_FORMATS = LoraFormats(
    portable=PORTABLE,
    comfy=PORTABLE,
    kohya=LoraFormat({DENOISER: "lora_unet."}, "kohya", has_original_names=True),
    fused=LoraFormat({DENOISER: "diffusion_model."}, "A and B", has_original_names=True),
)
PARTS = {
    "transformer": "QwenImage21Transformer2DModel",
    "vae": "AutoencoderKLQwenImage21",
    "scheduler": "FlowMatchEulerDiscreteScheduler",
}
INDEX = pipeline_index(
    "QwenImage21Pipeline",
    diffusers=PARTS,
    transformers={"text_encoder": "Qwen3VLForConditionalGeneration", "processor": "Qwen3VLProcessor"},
)
SIZES = {"in_channels": 64, "context_in_dim": 4096, "num_layers": 32, "num_attention_heads": 32}
SHIFTS = bfl.PLAIN_SCHEDULE | {"max_shift": 0.9, "max_image_seq_len": 8192}
TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]
# Fizgig finds that the base's LoRAs collapse midway without one, and that the loss does not show it.
ADAPTER = "ShootTheSound/Fizgig-Qwen-Image-2.1-Training-Adapter/fizgig_qwen_image_2.1_training_adapter_v2.safetensors"
TURBO_ADAPTER = "ostris/qwen_image_2_turbo_training_adapter/qwen_image_2_turbo_training_adapter_v1.safetensors"
BASE = Release(
    "qwen-image-2.1",
    {"_class_name": PARTS["transformer"], **SIZES},
    INDEX,
    SHIFTS | {"use_dynamic_shifting": True, "shift_terminal": 0.02},
    {},
    parts={
        "text_encoder": qwen3_vl(4096, 12288, is_tied=False),
        "vae": {"_class_name": PARTS["vae"], **QwenImage21Autoencoder.released},
    },
)
TURBO = BASE._replace(alias="qwen-image-2.1-turbo", pipeline=INDEX | {"sample_sigmas": TURBO_SIGMAS}, scheduler=SHIFTS)


def _rotation(network: Any, texts: Sequence[torch.Tensor], images: Sequence[torch.Tensor]) -> Rotation:
    """Text counts along all three axes. An image stays at one place on the first, and is centred on the others."""
    arange, positions, start = partial(torch.arange, device=images[0].device), [], 0
    for text, image in zip(texts, images, strict=True):
        end, sides = start + text.shape[1], image.shape[2:]
        grid = torch.cartesian_prod(*(arange(side) - (side - side // 2) for side in sides))
        positions += [arange(start, end)[:, None].expand(-1, 3), functional.pad(grid, (1, 0), value=end)]
        start = end + max(sides)
    rope, axes = network.pos_embed, torch.cat(positions).unbind(1)
    rates = (1 / rope.theta ** (arange(0, width, 2) / width) for width in rope.axes_dim)
    angles = torch.cat([axis[:, None] * rate for axis, rate in zip(axes, rates, strict=True)], 1)
    return angles.cos().repeat_interleave(2, 1), angles.sin().repeat_interleave(2, 1)


def _attend(
    attention: Any, hidden: torch.Tensor, rotary_emb: Rotation, segments: Sequence[torch.Tensor], **_: None
) -> Any:
    """Texts and images take turns. Each sees all that is before it, and an image also sees the whole of itself."""
    layers = attention.to_q, attention.to_k, attention.to_v
    query, key, value = (layer(hidden).unflatten(-1, (attention.heads, -1)) for layer in layers)
    query, key = rotated(attention.norm_q(query), rotary_emb), rotated(attention.norm_k(key), rotary_emb)
    query, key, value = (each.to(value.dtype).transpose(1, 2) for each in (query, key, value))
    attended, end = [], 0
    for number, own in enumerate(query.split([each.shape[0] for each in segments], 2)):
        start, end = end, end + own.shape[2]
        mask = None if number % 2 else own.new_ones(end - start, end, dtype=torch.bool).tril(start)
        attended.append(functional.scaled_dot_product_attention(own, key[:, :, :end], value[:, :, :end], mask))
    return attention.to_out[0](torch.cat([each.transpose(1, 2) for each in attended], 1).flatten(2))


def _forward(
    network: Any, images: Sequence[torch.Tensor], text: torch.Tensor, places: list[int], time: torch.Tensor
) -> Any:
    """The last image is the one that is drawn. Each other goes before its row of the text, and both are at time 0."""
    texts = network.txt_in(text).tensor_split(places, 1)
    tokens = [network.img_in(each.flatten(2).transpose(1, 2)) for each in images]
    parts = [part for pair in zip(texts, tokens, strict=True) for part in pair]
    hidden, drawn, is_drawn = torch.cat(parts, 1), tokens[-1].shape[1], None
    if network.config.causal_condition:
        time = functional.pad(time, (0, 1))
        is_drawn = (torch.arange(hidden.shape[1], device=text.device) >= hidden.shape[1] - drawn)[:, None]
    embedded = network.time_text_embed(time, hidden)
    segments = [hidden.new_empty(part.shape[1], 1) for part in parts]  # As shapes, one compiled block serves any sizes.
    shared = network.modulation(embedded), _rotation(network, texts, images), None, is_drawn, None, None, None, segments
    for block in network.transformer_blocks:
        is_checkpointed = network.gradient_checkpointing and torch.is_grad_enabled()
        hidden = (partial(network._gradient_checkpointing_func, block) if is_checkpointed else block)(hidden, *shared)
    return network.proj_out(network.norm_out(hidden[:, -drawn:], embedded[: len(hidden)]))


class QwenImage21Denoiser(Denoiser):
    """diffusers' modules, laid out from shapes. Its own pass reads masks on the host, and rotates in complex numbers.

    Neither the compiler nor the memory plan's meta device could follow that.
    """

    replaces = "forward pass"

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.network.forward = MethodType(_forward, network)
        for block in self.network.transformer_blocks:
            block.attn.set_processor(_attend)

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        """An image's position follows the text's last row, so a caption that was padded would move it."""
        return by_length(self._predict, self.network, latents, time, conditioning)

    def _predict(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        count = sum(name.startswith("reference_") for name in conditioning)
        images = [each.to(self.dtype) for each in (*(conditioning[f"reference_{n}"] for n in range(count)), latents)]
        places = conditioning[IMAGE_PLACES][0].tolist() if count and not latents.is_meta else [*range(1, count + 1)]
        prediction: torch.Tensor = self.network(images, conditioning["hidden"].to(self.dtype), places, time)
        return torch.unflatten(prediction.transpose(1, 2), 2, latents.shape[2:]).float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        conditioning = {"hidden": randn(1, 8, config.context_in_dim)}
        return self.forward(randn(1, config.in_channels, 4, 4), torch.tensor([0.5]), conditioning)


class QwenImage21(Family):
    name = "qwen-image-2.1"
    aliases: ClassVar = {BASE.alias: "Qwen/Qwen-Image-2.1", TURBO.alias: "Qwen/Qwen-Image-2.1-Turbo"}
    licences: ClassVar = dict.fromkeys(aliases, Licence("the Qwen Research License", caveat=NON_COMMERCIAL))
    denoiser_class = QwenImage21Denoiser
    denoiser_folder, state_dict_adapter, lora_formats = "transformer", qwen_image21.TRANSFORMER, LORA_FORMATS
    vae_adapter, latent_statistics = wan.QWEN_IMAGE_21_VAE, ("latents_mean",)
    releases = (BASE, TURBO)
    lora_targets = r"transformer_blocks\..*"
    takes_references = scales_references = True
    # Fizgig's one preset with a constant rate (docs/QWEN_IMAGE.md), and its 30 epochs. The steps' limits are ours.
    training_recipe = TrainingRecipe(
        source="after Fizgig's for Qwen-Image 2.1", rank=16, lr=1.5e-4, steps=100, steps_per_image=30, max_steps=3000
    )
    job_names = (
        JobNames(
            ("qwen_image_2", "qwen_image_21"),
            repacks={"Comfy-Org/Qwen-Image-2.1": BASE.alias},
            matches_target=True,
            module="lora_qwen_image_21",
            blocks=32,
            shift="qwen_shift",
        ),
    )

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        config, text = configs.get("transformer", {}), configs.get("text_encoder", {})
        is_unpatched = config.get("_class_name") == PARTS["transformer"] and config.get("patch_size", 1) == 1
        return bool(is_unpatched and text.get("model_type") == "qwen3_vl")

    @classmethod
    def latent_channels(cls, denoiser: Config) -> int:
        return int((SIZES | denoiser)["in_channels"])

    @classmethod
    def text_width(cls, denoiser: Config) -> object:
        return (SIZES | denoiser)["context_in_dim"]

    @cached_property
    def _sample_sigmas(self) -> list[float] | None:
        """The noise levels that a model was distilled to."""
        if (sigmas := self.pipeline_config.get("sample_sigmas")) is None:
            return None
        is_list = isinstance(sigmas, list) and sigmas and all(isinstance(each, int | float) for each in sigmas)
        if not (is_list and sigmas[0] <= 1 and all(now > then for now, then in pairwise([*sigmas, 0]))):
            raise LatentsmithError(
                f"In {self.model_files.repository.name}/model_index.json, sample_sigmas must be a list of numbers "
                "that fall from at most 1 to more than 0."
            )
        return list(sigmas)

    def _sigmas(self, steps: int) -> list[float] | None:
        """Another number of steps follows the same curve, where diffusers would ignore it."""
        if own := self._sample_sigmas:
            return list(np.interp(np.arange(steps) * len(own) / steps, range(len(own) + 1), [*own, 0]))
        return None

    def _defaults(self) -> ModelDefaults:
        own = ModelDefaults(self.native_resolution, 40, 1.0, advised_adapter=ADAPTER, distilled=TURBO.alias)
        if sigmas := self._sample_sigmas:
            own = ModelDefaults(own.resolution, len(sigmas), 1.0, guided="never", training_adapter=TURBO_ADAPTER)
        is_released = all(self.denoiser_files.config.get(key, size) == size for key, size in SIZES.items())
        return own if is_released else replace(own, training_adapter=None, advised_adapter=None)

    @property
    def size_multiple(self) -> int:
        """The text encoder has one row for each 2×2 latent cells of a reference."""
        return 2 * self.autoencoder.reduction

    @property
    def lora_tags(self) -> dict[str, str]:
        home = f"https://huggingface.co/{self.aliases[BASE.alias]}"
        return kohya_tags("lora_qwen_image_21", "qwen_image_21", "Qwen-Image-2.1", home)

    def layout(self, with_text: bool) -> Layout:
        return {"transformer": ("", qwen_image21.TRANSFORMER)}

    @cached_property
    def text(self) -> TextModel:
        files = self.component("text_encoder")
        tokenizer = files.tokenizer or Component(files.repository, tokenizer_folder(files.folder, self.pipeline_config))
        return TextModel([VisionLanguageSpec(replace(files, tokenizer=tokenizer), PROMPT, MARKER)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return QwenImage21Autoencoder(self.model_files.vae, sampled=False)

    @cached_property
    def process(self) -> Flow:
        return Flow(self.scheduler_config, sigmas=self._sigmas)

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_norms(network)
