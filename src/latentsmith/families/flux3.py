"""FLUX.3 klein: eight layers of Qwen3-VL, FLUX.2's VAE, and a flow transformer with early blocks for each input."""

import math
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl
from latentsmith.checkpoints.flux3 import FLUX3
from latentsmith.checkpoints.released_configs import vae
from latentsmith.checkpoints.text_encoders import qwen3_vl
from latentsmith.compute.devices import Placement
from latentsmith.diffusion.flow import Flow, FlowMap
from latentsmith.diffusion.schedule import TARGET_TIME
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import TEXT_MASK, Conditioning
from latentsmith.encoders.batching import by_length
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.families.base import (
    Box,
    Configs,
    Denoiser,
    Family,
    Layout,
    ModelDefaults,
    Release,
    kohya_tags,
    pipeline_index,
)
from latentsmith.families.flux2 import Flux2Autoencoder
from latentsmith.families.flux_layers import use_lean_flux3_layers
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.repository import Licence

PROMPT = UnpaddedPrompt(
    template="<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
    length=8192,
    layers=(4, 8, 12, 16, 20, 24, 28, 32),
    multiple=80,
)
SCHEDULE = bfl.PLAIN_SCHEDULE | {"shift": 6.93}  # diffusers has this in its code, and the release has no scheduler.
IMAGE_POSITION_SCALE = 0.5
# ComfyUI maps none of diffusers' names for this model, and diffusers converts these.
ORIGINAL_NAMES = LoraFormat({DENOISER: "diffusion_model."}, "A and B", has_original_names=True)
KOHYA = LoraFormat({DENOISER: "lora_unet.", "text_encoder": "lora_te."}, "kohya", has_original_names=True)
LICENCE = Licence("the FLUX Kommunity licence", is_gated=True, caveat="It restricts commercial use.")


def _release(alias: str, is_distilled: bool) -> Release:
    name, text = "Flux3Distilled" if is_distilled else "Flux3", qwen3_vl(2560, 9728, is_tied=True)
    index = pipeline_index(
        f"{name}ModularPipeline",
        diffusers={"transformer": "Flux3Transformer2DModel", "vae": "AutoencoderKLFlux2"},
        transformers={"text_encoder": "Qwen3VLForConditionalGeneration", "tokenizer": "Qwen3VLProcessor"},
    )
    sizes = {"in_channels": 128, "num_attention_heads": 24, "num_layers": 5, "num_single_layers": 28}
    return Release(
        alias,
        {"_class_name": "Flux3Transformer2DModel", "joint_attention_dim": 20480, "flow_map": is_distilled} | sizes,
        index | {"_blocks_class_name": f"{name}AutoBlocks"},
        SCHEDULE,
        {"sample_size": 1024},
        parts={"text_encoder": text, "vae": vae("AutoencoderKLFlux2", 32)},
    )


def _position_ids(index: int, latents: torch.Tensor) -> torch.Tensor:
    """(0, row, column, place in the text). The target is at place 0, and its references count down from there."""
    grid = torch.cartesian_prod(*(torch.arange(n, device=latents.device) for n in latents.shape[2:]))
    return functional.pad(functional.pad(grid * IMAGE_POSITION_SCALE, (1, 0)), (0, 1), value=-index)


class Flux3Denoiser(Denoiser):
    """It attends to its text's padding and takes no mask. The distilled one is a flow map.

    With no `TARGET_TIME`, as in training, a flow map is asked for the direction at its own time.
    """

    skips_layers = True  # Those of references, when there are none.

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        return by_length(self._predict, self.network, latents, time, conditioning)

    def _predict(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        hidden, count = conditioning["hidden"], sum(name.startswith("reference_") for name in conditioning)
        images = [latents, *(conditioning[f"reference_{index}"] for index in range(count))]
        tokens = [each.flatten(2).transpose(1, 2).to(self.dtype) for each in images]
        ids = [_position_ids(index, each) for index, each in enumerate(images)]
        prediction: torch.Tensor = self.network(
            hidden_states=tokens[0],
            encoder_hidden_states=hidden.to(self.dtype),
            timestep=time,
            target_timestep=conditioning.get(TARGET_TIME, time) if self.network.config.flow_map else None,
            img_ids=ids[0],
            txt_ids=functional.pad(torch.arange(hidden.shape[1], device=latents.device)[:, None], (3, 0)),
            image_cond_hidden_states=torch.cat(tokens[1:], dim=1) if count else None,
            image_cond_ids=torch.cat(ids[1:]) if count else None,
        ).sample
        return torch.unflatten(prediction.transpose(1, 2), 2, latents.shape[2:]).float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        given = {
            "hidden": randn(1, 8, config.joint_attention_dim),
            "reference_0": randn(1, config.cond_in_channels, 2, 2),
        }
        return self.forward(randn(1, config.in_channels, 4, 4), torch.tensor([0.5]), given)


class MaskedFlux3Denoiser(Flux3Denoiser):
    """The network's own pass, which has no place for a mask. Each input is modulated by one row, not one a token."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        network, hidden, mask = self.network, conditioning["hidden"], conditioning[TEXT_MASK]
        count = sum(name.startswith("reference_") for name in conditioning)
        images = [latents, *(conditioning[f"reference_{index}"] for index in range(count))]
        tokens = [each.flatten(2).transpose(1, 2) for each in images]
        places = [_position_ids(index, each) for index, each in enumerate(images)]
        # A constant 0 would be embedded at export, by weights that are not rounded as the export's are.
        now, zero = (network.timestep_embedder(network.time_proj(1000 * each)) for each in (time, 0 * time))
        if network.config.flow_map:
            target = network.target_timestep_embedder(network.time_proj(1000 * conditioning[TARGET_TIME]))
            now, zero = now + target, zero + target
        text_ids = functional.pad(torch.arange(hidden.shape[1], device=latents.device)[:, None].float(), (3, 0))
        modes = {"txt": (hidden, text_ids, zero), "image": (tokens[0], places[0], now)}
        modes |= {"image_cond": (torch.cat(tokens[1:], 1), torch.cat(places[1:]), zero)} if count else {}

        streams, joint = [], []
        for mode, (given, ids, embedding) in modes.items():
            is_text, row = mode == "txt", functional.silu(embedding)[:, None]
            blocks = network.txt_mode_blocks if is_text else network.mode_blocks[mode]
            stream = (network.context_embedder if is_text else network.x_embedders[mode])(given)
            early = network.early_stream_modulations[mode](row)
            streams += self._through(blocks, [stream], [early], ids, mask if is_text else None)
            joint.append(network.single_stream_modulations[mode](row))
        keys = torch.cat([mask, torch.ones(len(mask), sum(map(len, places)), device=latents.device)], 1)
        ids = torch.cat([text_ids, *places])
        image = self._through(network.single_transformer_blocks, streams, joint, ids, keys)[1]
        prediction = network.proj_out(network.norm_out(image, now[:, None]))
        return torch.unflatten(prediction.transpose(1, 2), 2, latents.shape[2:])

    def _through(
        self,
        blocks: nn.ModuleList,
        streams: list[torch.Tensor],
        modulations: list[torch.Tensor],
        ids: torch.Tensor,
        keys: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        """Streams of tokens that attend to one another, each with its own shift, scale and gate."""
        rotation, mask = self.network.pos_embed(ids), None if keys is None else keys.bool()[:, None, None]
        shifts, scales, gates = zip(*(each.chunk(3, -1) for each in modulations), strict=True)
        block: Any
        for block in blocks:
            modulated = zip(streams, scales, shifts, strict=True)
            joined = torch.cat([block.norm(each) * (1 + scale) + shift for each, scale, shift in modulated], 1)
            changes = (block.attn(joined, mask, rotation) + block.ff(joined)).split([s.shape[1] for s in streams], 1)
            streams = [each + gate * change for each, gate, change in zip(streams, gates, changes, strict=True)]
        return streams


class Flux3Klein(Family):
    name = "flux3-klein"
    aliases: ClassVar = {
        "flux3-klein": "black-forest-labs/flux-3-image-klein-base",
        "flux3-klein-distilled": "black-forest-labs/flux-3-image-klein",
    }
    licences: ClassVar = dict.fromkeys(aliases, LICENCE)
    masked_denoiser_class = MaskedFlux3Denoiser
    denoiser_class, denoiser_folder, state_dict_adapter = Flux3Denoiser, "transformer", FLUX3
    takes_references = True
    lora_formats = LoraFormats(portable=ORIGINAL_NAMES, comfy=ORIGINAL_NAMES, kohya=KOHYA)
    lora_targets = r"(mode_blocks\.image|txt_mode_blocks|single_transformer_blocks)\..*"  # Not those of references.
    releases = (_release("flux3-klein", is_distilled=False), _release("flux3-klein-distilled", is_distilled=True))
    job_names = (
        JobNames(("flux3",), repacks={"black-forest-labs/flux-3-image-klein-comfy": name}, matches_target=True),
    )
    # The rank, the rate and the most steps of SimpleTuner's example flux3_image-24g.peft-lora. That fewer images get
    # the steps of FLUX.2 klein is our rule.
    training_recipe = TrainingRecipe(
        source="after SimpleTuner's for FLUX.3", rank=32, lr=1e-4, steps=400, steps_per_image=40, max_steps=2000
    )

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_flux3 = configs.get("transformer", {}).get("_class_name") == "Flux3Transformer2DModel"
        return is_flux3 and configs.get("text_encoder", {}).get("model_type") == "qwen3_vl"

    @property
    def is_distilled(self) -> bool:
        return bool(self.denoiser_files.config.get("flow_map"))

    def _defaults(self) -> ModelDefaults:
        if not self.is_distilled:
            return ModelDefaults(self.native_resolution, steps=50, guidance=3.5, distilled="flux3-klein-distilled")
        return ModelDefaults(
            self.native_resolution,
            steps=16,
            guidance=1.0,
            guided="never",
            trains_better_as="the base model (flux3-klein)",
            training_adapter="SimpleTuner/flux-3-klein-image-training-assistant",
        )

    @property
    def lora_tags(self) -> dict[str, str]:
        return kohya_tags(
            "lora_flux_3", "flux3", "Flux.3-klein", "https://github.com/black-forest-labs/flux-3-image-klein"
        )

    def layout(self, with_text: bool) -> Layout:
        return {"transformer": ("", FLUX3)}

    @cached_property
    def text(self) -> TextModel:
        return TextModel([UnpaddedTextSpec(self.component("text_encoder"), PROMPT)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return Flux2Autoencoder(self.model_files.vae, patch=2, sampled=False)

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        has_own = "scheduler/scheduler_config.json" in self.model_files.repository.files
        return super().scheduler_config if has_own else dict(SCHEDULE)

    @cached_property
    def process(self) -> Flow:
        kind, config = FlowMap if self.is_distilled else Flow, self.scheduler_config
        return kind(config, training_mu=lambda tokens: math.log(config.get("shift", 1)))

    def pad_reference(self, image: Image.Image) -> tuple[torch.Tensor, Box]:
        """By reflection, and within 4 megapixels."""
        from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor

        pixels, found = Flux3ImageProcessor(self.size_multiple).preprocess(image)
        return pixels[0], found["reference_crop"]

    def load_denoiser(self, placement: Placement) -> Denoiser:
        denoiser = super().load_denoiser(placement)
        for module in denoiser.modules():
            if isinstance(module, nn.RMSNorm):  # Their inputs are float32, and the fused kernel takes one dtype.
                module.float()
        return denoiser

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_flux3_layers(network)

    def arrange_step_noise(self, drawn: torch.Tensor) -> torch.Tensor:
        """diffusers' latents are tokens by then."""
        return drawn.view(len(drawn), *drawn.shape[2:], -1).permute(0, 3, 1, 2)
