"""FLUX.1 dev and schnell: T5 for the tokens, CLIP-L for the pooled vector, and a flow transformer."""

from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl, ldm, released_configs
from latentsmith.checkpoints.text_encoders import CLIP, T5
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder, KLAutoencoder
from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.clip import ClipPromptConfig
from latentsmith.encoders.specs import ClipSpec, T5Spec, TextModel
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
from latentsmith.families.flux_layers import use_lean_norms
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.repository import APACHE, NON_COMMERCIAL, Licence

INDEX = pipeline_index(
    "FluxPipeline",
    diffusers={
        "transformer": "FluxTransformer2DModel",
        "vae": "AutoencoderKL",
        "scheduler": "FlowMatchEulerDiscreteScheduler",
    },
    transformers={
        "text_encoder": "CLIPTextModel",
        "tokenizer": "CLIPTokenizer",
        "text_encoder_2": "T5EncoderModel",
        "tokenizer_2": "T5TokenizerFast",
    },
)
TRANSFORMER = {"_class_name": "FluxTransformer2DModel", "in_channels": 64}  # The class's other defaults are FLUX.1's.
VAE = {"scaling_factor": 0.3611, "shift_factor": 0.1159, "sample_size": 1024}
SIZES = {
    "text_encoder": released_configs.CLIP_L,
    "text_encoder_2": released_configs.T5_XXL,
    "vae": released_configs.vae("AutoencoderKL", 16) | {"use_quant_conv": False, "use_post_quant_conv": False},
}
COMFY_ENCODERS = {
    "text_encoder": "text_encoders.clip_l.transformer.",
    "text_encoder_2": "text_encoders.t5xxl.transformer.",
}
LORA_FORMATS = LoraFormats(
    portable=LoraFormat(
        {DENOISER: "transformer.", "text_encoder": "text_encoder.text_model."}, "A and B", has_original_names=False
    ),
    # Under this prefix, diffusers converts down and up, and loads nothing of A and B.
    comfy=LoraFormat(
        COMFY_ENCODERS | {DENOISER: "diffusion_model.", "text_encoder": COMFY_ENCODERS["text_encoder"] + "text_model."},
        "down and up",
        has_original_names=True,
    ),
    kohya=LoraFormat(
        {DENOISER: "lora_unet.", "text_encoder": "lora_te1.text_model.", "text_encoder_2": "lora_te3."},
        "kohya",
        has_original_names=True,
    ),
)


def pack(latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """BCHW to tokens of 2×2 cells, row by row, and their position ids: (0, row, column)."""
    folded = functional.pixel_unshuffle(latents, 2)
    grid = torch.cartesian_prod(*(torch.arange(n, device=latents.device) for n in folded.shape[2:]))
    return folded.flatten(2).transpose(1, 2), functional.pad(grid, (1, 0)).float()


def unpack(tokens: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (shape[2] // 2, shape[3] // 2)), 2)


class Flux1Denoiser(Denoiser):
    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        (tokens, ids), hidden = pack(latents), conditioning["hidden"]
        prediction = self.network(
            hidden_states=tokens.to(self.dtype),
            encoder_hidden_states=hidden.to(self.dtype),
            pooled_projections=conditioning["pooled"].to(self.dtype),
            timestep=time,
            guidance=conditioning.get("guidance"),
            img_ids=ids,
            txt_ids=ids.new_zeros(hidden.shape[1], 3),
        ).sample
        return unpack(prediction, latents.shape).float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        conditioning = {
            "hidden": randn(1, 8, config.joint_attention_dim),
            "pooled": randn(1, config.pooled_projection_dim),
        }
        conditioning |= {"guidance": torch.tensor([4.0])} if config.guidance_embeds else {}
        return self.forward(randn(1, config.in_channels // 4, 8, 8), torch.tensor([0.5]), conditioning)


class Flux1(Family):
    name = "flux1"
    aliases: ClassVar = {
        "flux1-dev": "black-forest-labs/FLUX.1-dev",
        "flux1-schnell": "black-forest-labs/FLUX.1-schnell",
    }
    licences: ClassVar = {
        "flux1-dev": Licence("the FLUX.1 [dev] Non-Commercial License", is_gated=True, caveat=NON_COMMERCIAL),
        "flux1-schnell": APACHE._replace(is_gated=True),
    }
    denoiser_class = Flux1Denoiser
    denoiser_folder, state_dict_adapter, lora_formats = "transformer", bfl.FLUX1, LORA_FORMATS
    releases = (
        Release("flux1-dev", TRANSFORMER | {"guidance_embeds": True}, INDEX, bfl.SHIFTED_SCHEDULE, VAE, parts=SIZES),
        Release("flux1-schnell", TRANSFORMER, INDEX, bfl.PLAIN_SCHEDULE, VAE, parts=SIZES),
    )
    lora_targets = r"(single_)?transformer_blocks\..*"
    # ai-toolkit's config/examples/train_lora_flux_24gb.yaml, which takes 2,000 steps and advises 500 to 4,000. That
    # twenty images get the 2,000 is our rule.
    training_recipe = TrainingRecipe(
        source="after ai-toolkit's for FLUX.1", rank=16, lr=1e-4, steps=500, steps_per_image=75, max_steps=4000
    )
    latent_statistics = ("shift_factor",)
    packing = 2

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_flux = configs.get("transformer", {}).get("_class_name") == "FluxTransformer2DModel"
        return is_flux and {"text_encoder", "text_encoder_2"} <= configs.keys()

    @property
    def _is_dev(self) -> bool:
        return bool(self.denoiser_files.config.get("guidance_embeds"))

    def _defaults(self) -> ModelDefaults:
        resolution = self.native_resolution
        if self._is_dev:
            return ModelDefaults(resolution, steps=28, guidance=3.5, guided="as input")
        return ModelDefaults(resolution, steps=4, guidance=1.0, guided="never", trains_better_as="flux1-dev")

    @property
    def lora_tags(self) -> dict[str, str]:
        name = "flux-1-dev" if self._is_dev else "flux-1-schnell"
        return kohya_tags("lora_flux", "flux1", name, "https://github.com/black-forest-labs/flux")

    def layout(self, with_text: bool) -> Layout:
        """The transformer alone, as it was released, or else ComfyUI's checkpoint of every part."""
        if not with_text:
            return {"transformer": ("", bfl.FLUX1)}
        return {
            "transformer": ("model.diffusion_model.", bfl.FLUX1),
            "vae": ("vae.", ldm.VAE),
            "text_encoder": (COMFY_ENCODERS["text_encoder"], CLIP),
            "text_encoder_2": (COMFY_ENCODERS["text_encoder_2"], T5),
        }

    @cached_property
    def text(self) -> TextModel:
        pooled = ClipSpec(self.component("text_encoder"), ClipPromptConfig(None, "plain"))
        return TextModel(
            [pooled, T5Spec(self.component("text_encoder_2"), 512 if self._is_dev else 256)], torch.bfloat16
        )

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return KLAutoencoder(self.model_files.vae)

    @cached_property
    def process(self) -> Flow:
        return Flow(self.scheduler_config, packing=self.packing)

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_norms(network)

    def arrange_step_noise(self, drawn: torch.Tensor) -> torch.Tensor:
        batch, channels, height, width = drawn.shape  # diffusers' latents are tokens by then.
        return unpack(drawn.view(batch, height * width // 4, channels * 4), drawn.shape)

    def dump_record(self, latents: torch.Tensor, conditioning: Conditioning) -> dict[str, torch.Tensor]:
        tokens, ids = pack(latents[None])
        return {
            "packed_latents": tokens[0].bfloat16().contiguous(),
            "pooled_prompt_embeds": conditioning["pooled"].bfloat16(),
            "encoder_hidden_states": conditioning["hidden"].bfloat16(),
            "img_ids": ids,
            "txt_ids": ids.new_zeros(len(conditioning["hidden"]), 3),
        }
