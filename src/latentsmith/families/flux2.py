"""FLUX.2: three layers of a language model (Qwen3 for klein, Mistral for dev), and a flow transformer."""

from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl
from latentsmith.checkpoints.released_configs import MISTRAL_SMALL, qwen3, vae
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder, KLAutoencoder
from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.language_model import PromptConfig
from latentsmith.encoders.specs import LanguageModelSpec, TextModel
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
from latentsmith.families.flux_layers import use_lean_flux2_blocks
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.repository import APACHE, NON_COMMERCIAL, Licence
from latentsmith.weights.single_file import Config

KLEIN_PROMPT = PromptConfig(
    template="<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    length=512,
    layers=(9, 18, 27),
)
DEV_PROMPT = PromptConfig(
    template="<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses "
    "focusing on object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT]"
    "[INST]{prompt}[/INST]",
    length=512,
    layers=(10, 20, 30),
    padding="left",
    removes="[IMG]",
)
LORA_FORMATS = LoraFormats(
    portable=LoraFormat({DENOISER: "transformer."}, "A and B", has_original_names=False),
    # Under this prefix, diffusers converts A and B, loads nothing of down and up, and fails on an alpha.
    comfy=LoraFormat(
        {DENOISER: "diffusion_model.", "text_encoder": "text_encoders.transformer.model."},
        "A and B",
        has_original_names=True,
    ),
    kohya=LoraFormat({DENOISER: "lora_unet.", "text_encoder": "lora_te."}, "kohya", has_original_names=True),
)
PARTS = {
    "transformer": "Flux2Transformer2DModel",
    "vae": "AutoencoderKLFlux2",
    "scheduler": "FlowMatchEulerDiscreteScheduler",
}
KLEIN_INDEX = pipeline_index(
    "Flux2KleinPipeline",
    diffusers=PARTS,
    transformers={"text_encoder": "Qwen3ForCausalLM", "tokenizer": "Qwen2TokenizerFast"},
)
DEV_INDEX = pipeline_index(
    "Flux2Pipeline",
    diffusers=PARTS,
    transformers={"text_encoder": "Mistral3ForConditionalGeneration", "tokenizer": "PixtralProcessor"},
)
RESTRICTED = Licence("the FLUX Non-Commercial License", is_gated=True, caveat=NON_COMMERCIAL)


def _release(alias: str, index: Config, heads: int, double: int, single: int, text: Config) -> Release:
    sizes = {
        "num_attention_heads": heads,
        "num_layers": double,
        "num_single_layers": single,
        "joint_attention_dim": 3 * text.get("text_config", text)["hidden_size"],
    }
    is_dev = index is DEV_INDEX
    kind = {"_class_name": "Flux2Transformer2DModel", "in_channels": 128, "guidance_embeds": is_dev}
    parts = {"text_encoder": text, "vae": vae(PARTS["vae"], 32)}
    return Release(alias, kind | sizes, index, bfl.SHIFTED_SCHEDULE, {"sample_size": 1024}, parts=parts)


def _klein(alias: str, heads: int, double: int, single: int, text: Config) -> tuple[Release, Release]:
    base = _release(alias, KLEIN_INDEX, heads, double, single, text)
    return base, base._replace(alias=f"{alias}-distilled", pipeline=KLEIN_INDEX | {"is_distilled": True})


def _job_names(arch: str, file: str, versions: tuple[str, ...], double: int, single: int) -> JobNames:
    """musubi-tuner counts a single block as half of one."""
    names = JobNames((arch,), file, module="lora_flux_2", versions=versions, shift="flux_shift flux2_shift")
    return names._replace(blocks=double + single / 2, takes_guidance="dev" in versions)


def _tiny_klein() -> Release:
    """Its heads have the released width, and so get the same attention kernels. Its text encoder has the depth."""
    text = qwen3(32, 64, is_tied=True) | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    release = _release("tiny klein", KLEIN_INDEX, heads=2, double=1, single=2, text=text | {"vocab_size": 256})
    narrow = vae(PARTS["vae"], 32, (16, 16, 32, 64)) | {"layers_per_block": 1, "norm_num_groups": 8}
    return release._replace(
        scheduler=bfl.PLAIN_SCHEDULE, vae={"sample_size": 64}, parts={**release.parts, "vae": narrow}
    )


def empirical_mu(tokens: int, steps: int) -> float:
    """Black Forest Labs' fit of the log shift: one line for 200 steps, one for 10, and a blend between them."""
    many, few = 0.00016927 * tokens + 0.45666666, 8.73809524e-5 * tokens + 1.89833333
    return many if tokens > 4300 else few + (many - few) * (steps - 10) / 190


def _position_ids(index: int, latents: torch.Tensor) -> torch.Tensor:
    """(Image, row, column, place in the text). The target is image 0, and its references follow in tens."""
    grid = torch.cartesian_prod(*(torch.arange(n, device=latents.device) for n in latents.shape[2:]))
    return functional.pad(functional.pad(grid, (0, 1)), (1, 0), value=10 * index)


class Flux2Autoencoder(KLAutoencoder):
    class_name, config_statistics = "AutoencoderKLFlux2", ()

    def statistics(self, vae: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return vae.bn.running_mean, (vae.bn.running_var + vae.config.batch_norm_eps).rsqrt()


class Flux2Denoiser(Denoiser):
    """References are tokens after the target's. They are never noised, and nothing is predicted for them."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        hidden, (height, width) = conditioning["hidden"], latents.shape[2:]
        count = sum(name.startswith("reference_") for name in conditioning)
        images = [latents, *(conditioning[f"reference_{index}"] for index in range(count))]
        tokens = [each.flatten(2).transpose(1, 2).to(self.dtype) for each in images]
        ids = [_position_ids(index, each) for index, each in enumerate(images)]
        prediction: torch.Tensor = self.network(
            hidden_states=torch.cat(tokens, dim=1),
            encoder_hidden_states=hidden.to(self.dtype),
            timestep=time,
            guidance=conditioning.get("guidance"),
            img_ids=torch.cat(ids),
            txt_ids=functional.pad(torch.arange(hidden.shape[1], device=latents.device)[:, None], (3, 0)),
        ).sample
        return torch.unflatten(prediction[:, : height * width].transpose(1, 2), 2, (height, width)).float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        conditioning = {"hidden": randn(1, 8, config.joint_attention_dim)}
        conditioning |= {"guidance": torch.tensor([4.0])} if config.guidance_embeds else {}
        return self.forward(randn(1, config.in_channels, 4, 4), torch.tensor([0.5]), conditioning)


class Flux2(Family):
    denoiser_class = Flux2Denoiser
    denoiser_folder, state_dict_adapter, lora_formats = "transformer", bfl.FLUX2, LORA_FORMATS
    lora_targets = r"(single_)?transformer_blocks\..*"
    takes_references = True
    language_model: ClassVar[str]
    prompt_config: ClassVar[PromptConfig]

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_flux2 = configs.get("transformer", {}).get("_class_name") == "Flux2Transformer2DModel"
        return is_flux2 and configs.get("text_encoder", {}).get("model_type") == cls.language_model

    @property
    def lora_tags(self) -> dict[str, str]:
        klein = "klein-9b" if self.denoiser_files.config.get("num_attention_heads") == 32 else "klein-4b"
        name = f"Flux.2-{klein if self.language_model == 'qwen3' else 'dev'}"
        return kohya_tags("lora_flux_2", "flux2", name, "https://github.com/black-forest-labs/flux2")

    def layout(self, with_text: bool) -> Layout:
        return {"transformer": ("", bfl.FLUX2)}  # diffusers fails on any prefix.

    @cached_property
    def text(self) -> TextModel:
        return TextModel([LanguageModelSpec(self.component("text_encoder"), self.prompt_config)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Flux2Autoencoder(self.model_files.vae, patch=2, sampled=False)

    @cached_property
    def process(self) -> Flow:
        return Flow(self.scheduler_config, empirical_mu)

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_flux2_blocks(network)

    def arrange_step_noise(self, drawn: torch.Tensor) -> torch.Tensor:
        batch, channels, height, width = drawn.shape  # diffusers' latents are tokens by then, with channels last.
        return drawn.view(batch, height, width, channels).permute(0, 3, 1, 2)


class Flux2Klein(Flux2):
    name = "flux2-klein"
    aliases: ClassVar = {
        "klein-4b": "black-forest-labs/FLUX.2-klein-base-4B",
        "klein-9b": "black-forest-labs/FLUX.2-klein-base-9B",
        "klein-4b-distilled": "black-forest-labs/FLUX.2-klein-4B",
        "klein-9b-distilled": "black-forest-labs/FLUX.2-klein-9B",
    }
    licences: ClassVar = {alias: APACHE if "4b" in alias else RESTRICTED for alias in aliases}
    language_model, prompt_config = "qwen3", KLEIN_PROMPT
    releases = (
        *_klein("klein-4b", heads=24, double=5, single=20, text=qwen3(2560, 9728, is_tied=True)),
        *_klein("klein-9b", heads=32, double=8, single=24, text=qwen3(4096, 12288, is_tied=False)),
    )
    tiny_release = _tiny_klein()
    job_names = (
        _job_names("flux2_klein_4b", "flux-2-klein-base-4b.safetensors", ("klein-4b", "klein-base-4b"), 5, 20),
        _job_names("flux2_klein_9b", "flux-2-klein-base-9b.safetensors", ("klein-9b", "klein-base-9b"), 8, 24),
    )
    # The first config of docs.bfl.ai/flux_2/flux2_klein_training_example. The steps are our line through that page's
    # table: 800 for ten images, 1,200 to 2,000 for twenty to forty, and at most 3,000.
    training_recipe = TrainingRecipe(
        source="after Black Forest Labs' for klein", rank=32, lr=1e-4, steps=400, steps_per_image=40, max_steps=3000
    )

    def _defaults(self) -> ModelDefaults:
        if not self.pipeline_config.get("is_distilled"):
            heads = self.denoiser_files.config.get("num_attention_heads")
            sibling = "klein-9b-distilled" if heads == 32 else "klein-4b-distilled"
            return ModelDefaults(self.native_resolution, steps=50, guidance=4.0, distilled=sibling)
        base = "the base model of the same size (klein-4b or klein-9b)"
        return ModelDefaults(self.native_resolution, steps=4, guidance=1.0, guided="never", trains_better_as=base)


class Flux2Dev(Flux2):
    name = "flux2-dev"
    aliases: ClassVar = {"flux2-dev": "black-forest-labs/FLUX.2-dev"}
    licences: ClassVar = {"flux2-dev": RESTRICTED}
    language_model, prompt_config = "mistral3", DEV_PROMPT
    releases = (_release("flux2-dev", DEV_INDEX, heads=48, double=8, single=48, text=MISTRAL_SMALL),)
    job_names = (_job_names("flux2", "flux2-dev.safetensors", ("dev", ""), 8, 48),)
    # The rank and the rate are both musubi-tuner's (docs/flux_2.md) and ai-toolkit's, and the alpha and the most steps
    # are the latter's. That fewer images get klein's steps is our rule.
    training_recipe = TrainingRecipe(
        source="after ai-toolkit's for FLUX.2", rank=32, lr=1e-4, steps=400, steps_per_image=40, max_steps=3000
    )

    def _defaults(self) -> ModelDefaults:
        return ModelDefaults(self.native_resolution, steps=50, guidance=4.0, guided="as input")
