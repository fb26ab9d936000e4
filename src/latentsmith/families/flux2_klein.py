"""FLUX.2 klein, base and distilled, 4B and 9B: three layers of Qwen3, and a flow transformer."""

from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.base import Conditioning, TextEncoder
from latentsmith.encoders.language_model import LanguageModelEncoder, Reading
from latentsmith.families.autoencoder import Autoencoder
from latentsmith.families.base import Denoiser, Family, Spec
from latentsmith.lora.adapter import KeyMap
from latentsmith.runtime.devices import Placement
from latentsmith.weights.loading import build_empty, fill, load_tokenizer

READING = Reading(
    template="<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    length=512,
    layers=(9, 18, 27),
)
# Black Forest Labs' names for the modules of each kind of block, which ai-toolkit and kohya files use.
BFL_BLOCKS = {
    "transformer_blocks": (
        "double_blocks",
        dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "img_attn.qkv")
        | dict.fromkeys(("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), "txt_attn.qkv")
        | {"attn.to_out.0": "img_attn.proj", "ff.linear_in": "img_mlp.0", "ff.linear_out": "img_mlp.2"}
        | {
            "attn.to_add_out": "txt_attn.proj",
            "ff_context.linear_in": "txt_mlp.0",
            "ff_context.linear_out": "txt_mlp.2",
        },
    ),
    "single_transformer_blocks": ("single_blocks", {"attn.to_qkv_mlp_proj": "linear1", "attn.to_out": "linear2"}),
}


def bfl_name(path: str) -> str | None:
    blocks, _, rest = path.partition(".")
    if blocks not in BFL_BLOCKS:
        return None
    (index, _, module), (their_blocks, modules) = rest.partition("."), BFL_BLOCKS[blocks]
    return f"{their_blocks}.{index}.{modules[module]}"


def empirical_mu(tokens: int, steps: int) -> float:
    """Black Forest Labs' fit of the log shift: one line for 200 steps, one for 10, and a blend between them."""
    many, few = 0.00016927 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333
    return many if tokens > 4300 else few + (many - few) * (steps - 10) / 190


class Flux2Denoiser(Denoiser):
    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        hidden, (height, width) = conditioning["hidden"], latents.shape[2:]
        rows, columns, places = (torch.arange(n, device=latents.device) for n in (height, width, hidden.shape[1]))
        # Position ids are (reference, row, column, place in the text).
        prediction: torch.Tensor = self.network(
            hidden_states=latents.flatten(2).transpose(1, 2).to(self.dtype),
            encoder_hidden_states=hidden.to(self.dtype),
            timestep=time,
            img_ids=functional.pad(torch.cartesian_prod(rows, columns), (1, 1)),
            txt_ids=functional.pad(places[:, None], (3, 0)),
        ).sample
        return prediction.transpose(1, 2).unflatten(2, (height, width)).float()


class Flux2Klein(Family):
    name = "flux2-klein"
    aliases: ClassVar = {
        "klein-4b": "black-forest-labs/FLUX.2-klein-base-4B",
        "klein-9b": "black-forest-labs/FLUX.2-klein-base-9B",
        "klein-4b-distilled": "black-forest-labs/FLUX.2-klein-4B",
        "klein-9b-distilled": "black-forest-labs/FLUX.2-klein-9B",
    }
    denoiser_class = Flux2Denoiser
    lora_targets = r"(single_)?transformer_blocks\..*"
    lora_keys = KeyMap("transformer", saves_kohya=False, foreign_names=bfl_name)

    @classmethod
    def recognises(cls, configs: dict[str, dict[str, Any]]) -> bool:
        is_flux2 = configs.get("transformer", {}).get("_class_name") == "Flux2Transformer2DModel"
        return is_flux2 and configs.get("text_encoder", {}).get("model_type") == "qwen3"

    @cached_property
    def spec(self) -> Spec:
        distilled = self.located.repository.read_json("model_index.json").get("is_distilled", False)
        width = self.component("text_encoder").config["hidden_size"] * len(READING.layers)
        return Spec(
            resolution=self.component("vae").config.get("sample_size", 1024),
            steps=4 if distilled else 50,
            guidance=1.0 if distilled else 4.0,
            text_shapes={"hidden": (READING.length, width)},
            half_dtype=torch.bfloat16,
            trains_better_as="the base model of the same size (klein-4b or klein-9b)" if distilled else None,
        )

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.located.vae, "AutoencoderKLFlux2", patch=2, sampled=False)

    @cached_property
    def process(self) -> Flow:
        return Flow(self.scheduler_config, empirical_mu)

    def text_recipe(self) -> dict[str, Any]:
        return {
            "encoder": self.component("text_encoder").identity(lambda key: READING.rename(key) is not None),
            "tokenizer": self.component("tokenizer").tokenizer_identity(),
            "padding": "right",
            **asdict(READING),
        }

    def empty_text_encoder(self) -> nn.Module:
        files = self.component("text_encoder")
        return build_empty(files, lambda: READING.build_network(files.config))

    def load_text_encoder(self, placement: Placement) -> TextEncoder:
        tokenizer = load_tokenizer(self.component("tokenizer"))
        network = fill(self.empty_text_encoder(), self.component("text_encoder"), placement, READING.rename)
        return LanguageModelEncoder(network, tokenizer, READING)

    def step_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        batch, channels, height, width = shape  # diffusers' latents are tokens by then, with channels last.
        return torch.randn((batch, height, width, channels), generator=generator).permute(0, 3, 1, 2)
