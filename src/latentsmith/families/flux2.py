"""FLUX.2: three layers of a language model (Qwen3 for klein, Mistral for dev), and a flow transformer."""

from functools import cached_property
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.language_model import Reading
from latentsmith.families.autoencoder import Autoencoder
from latentsmith.families.base import Configs, Denoiser, Family, Spec
from latentsmith.families.flux_layers import use_lean_layers
from latentsmith.families.text import LanguageTower, TextModel
from latentsmith.lora.adapter import KeyMap

KLEIN_READING = Reading(
    template="<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    length=512,
    layers=(9, 18, 27),
)
DEV_READING = Reading(
    template="<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses "
    "focusing on object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT]"
    "[INST]{prompt}[/INST]",
    length=512,
    layers=(10, 20, 30),
    padding="left",
    removes="[IMG]",
)
BFL_TOP_LEVEL = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "proj_out": "final_layer.linear",
    **{
        f"{stream}.linear": f"{stream}.lin"
        for stream in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
    },
    **{
        f"time_guidance_embed.{ours}_embedder.linear_{number}": f"{theirs}_in.{layer}_layer"
        for ours, theirs in (("timestep", "time"), ("guidance", "guidance"))
        for number, layer in ((1, "in"), (2, "out"))
    },
}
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
        return BFL_TOP_LEVEL.get(path)
    (index, _, module), (their_blocks, modules) = rest.partition("."), BFL_BLOCKS[blocks]
    return f"{their_blocks}.{index}.{modules[module]}"


def empirical_mu(tokens: int, steps: int) -> float:
    """Black Forest Labs' fit of the log shift: one line for 200 steps, one for 10, and a blend between them."""
    many, few = 0.00016927 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333
    return many if tokens > 4300 else few + (many - few) * (steps - 10) / 190


def _position_ids(index: int, latents: torch.Tensor) -> torch.Tensor:
    """(Picture, row, column, place in the text). The target is picture 0, and its references follow in tens."""
    grid = torch.cartesian_prod(*(torch.arange(n, device=latents.device) for n in latents.shape[2:]))
    return functional.pad(functional.pad(grid, (0, 1)), (1, 0), value=10 * index)


class Flux2Denoiser(Denoiser):
    """References are tokens after the target's. They are never noised, and nothing is predicted for them."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        hidden, (height, width) = conditioning["hidden"], latents.shape[2:]
        count = sum(name.startswith("reference_") for name in conditioning)
        pictures = [latents, *(conditioning[f"reference_{index}"] for index in range(count))]
        tokens = [each.flatten(2).transpose(1, 2).to(self.dtype) for each in pictures]
        ids = [_position_ids(index, each) for index, each in enumerate(pictures)]
        prediction: torch.Tensor = self.network(
            hidden_states=torch.cat(tokens, dim=1),
            encoder_hidden_states=hidden.to(self.dtype),
            timestep=time,
            guidance=conditioning.get("guidance"),
            img_ids=torch.cat(ids),
            txt_ids=functional.pad(torch.arange(hidden.shape[1], device=latents.device)[:, None], (3, 0)),
        ).sample
        return torch.unflatten(prediction[:, : height * width].transpose(1, 2), 2, (height, width)).float()


class Flux2(Family):
    denoiser_class = Flux2Denoiser
    lora_keys = KeyMap("transformer", saves_kohya=False, foreign_names=bfl_name)
    lora_targets = r"(single_)?transformer_blocks\..*"
    takes_references = True
    language_model: ClassVar[str]
    reading: ClassVar[Reading]

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_flux2 = configs.get("transformer", {}).get("_class_name") == "Flux2Transformer2DModel"
        return is_flux2 and configs.get("text_encoder", {}).get("model_type") == cls.language_model

    @property
    def resolution(self) -> int:
        return int(self.component("vae").config.get("sample_size", 1024))

    @cached_property
    def text(self) -> TextModel:
        return TextModel([LanguageTower(self.component("text_encoder"), self.reading)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.located.vae, "AutoencoderKLFlux2", patch=2, sampled=False)

    @cached_property
    def process(self) -> Flow:
        return Flow(self.scheduler_config, empirical_mu)

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_layers(network)

    def step_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        batch, channels, height, width = shape  # diffusers' latents are tokens by then, with channels last.
        return torch.randn((batch, height, width, channels), generator=generator).permute(0, 3, 1, 2)


class Flux2Klein(Flux2):
    name = "flux2-klein"
    aliases: ClassVar = {
        "klein-4b": "black-forest-labs/FLUX.2-klein-base-4B",
        "klein-9b": "black-forest-labs/FLUX.2-klein-base-9B",
        "klein-4b-distilled": "black-forest-labs/FLUX.2-klein-4B",
        "klein-9b-distilled": "black-forest-labs/FLUX.2-klein-9B",
    }
    language_model, reading = "qwen3", KLEIN_READING

    def _spec(self) -> Spec:
        if not self.pipeline_config.get("is_distilled"):
            return Spec(self.resolution, steps=50, guidance=4.0)
        base = "the base model of the same size (klein-4b or klein-9b)"
        return Spec(self.resolution, steps=4, guidance=1.0, guided="never", trains_better_as=base)


class Flux2Dev(Flux2):
    name = "flux2-dev"
    aliases: ClassVar = {"flux2-dev": "black-forest-labs/FLUX.2-dev"}
    language_model, reading = "mistral3", DEV_READING

    def _spec(self) -> Spec:
        return Spec(self.resolution, steps=50, guidance=4.0, guided="as input")
