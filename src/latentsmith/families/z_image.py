"""Z-Image and its Turbo: Qwen3's last layer but one, FLUX.1's VAE, and a transformer of one stream."""

from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from latentsmith.checkpoints import bfl, z_image
from latentsmith.checkpoints.released_configs import qwen3
from latentsmith.compute.devices import Placement
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.autoencoder import Autoencoder, KLAutoencoder
from latentsmith.encoders.base import TEXT_MASK, Conditioning
from latentsmith.encoders.batching import own_rows
from latentsmith.encoders.fixed_length import rounded_up
from latentsmith.encoders.specs import TextModel
from latentsmith.encoders.unpadded import UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.errors import LatentsmithError
from latentsmith.families import flux1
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
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, LoraFormat, LoraFormats
from latentsmith.weights.repository import APACHE
from latentsmith.weights.single_file import Config

# Qwen3's chat template with thinking on, so it lacks the empty thought that klein's has.
PROMPT = UnpaddedPrompt("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n", length=512, layers=(35,))
LORA_FORMATS = LoraFormats(
    portable=LoraFormat({DENOISER: "transformer."}, "A and B", has_original_names=False),
    # As ai-toolkit writes them. Under this prefix, diffusers would not take a fused layer apart.
    comfy=LoraFormat(
        {DENOISER: "diffusion_model.", "text_encoder": "text_encoders.qwen3_4b.transformer.model."},
        "A and B",
        has_original_names=False,
    ),
    kohya=LoraFormat({DENOISER: "lora_unet.", "text_encoder": "lora_te."}, "kohya", has_original_names=True),
)
TRANSFORMER = {"_class_name": "ZImageTransformer2DModel", "in_channels": 16, "cap_feat_dim": 2560}
INDEX = pipeline_index(
    "ZImagePipeline",
    diffusers={
        "transformer": "ZImageTransformer2DModel",
        "vae": "AutoencoderKL",
        "scheduler": "FlowMatchEulerDiscreteScheduler",
    },
    transformers={"text_encoder": "Qwen3ForCausalLM", "tokenizer": "Qwen2TokenizerFast"},
)
MULTIPLE = 32  # Learned tokens fill the text, and the image, up to this.
TURBO_SHIFT = 3.0  # No other config differs from the base model's.
TURBO_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"
BASE = Release(
    "z-image",
    TRANSFORMER | {"axes_lens": z_image.POSITIONS},  # The class's other defaults are the released model's.
    INDEX,
    bfl.PLAIN_SCHEDULE | {"shift": 6.0},
    flux1.VAE,
    parts={"text_encoder": qwen3(2560, 9728, is_tied=True), "vae": flux1.SIZES["vae"]},
)


def _rotated(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Heads are (batch, token, head, width). Turns are (batch, token, width): a cosine and a sine for each pair."""
    pairs, turns = heads.float().unflatten(-1, (-1, 2)), turns.detach()[:, :, None].unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # It has no complex numbers, and makes one pass of this.
        (first, second), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return rotated.flatten(-2).to(heads.dtype)


class RealRotaryAttention:
    """diffusers' attention processor, for rotary embeddings that are held as real numbers, which compilers take."""

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: None,
        attention_mask: torch.Tensor | None,
        freqs_cis: torch.Tensor,
    ) -> Any:
        layers = attn.to_q, attn.to_k, attn.to_v
        query, key, value = (layer(hidden_states).unflatten(-1, (attn.heads, -1)) for layer in layers)
        query, key = _rotated(attn.norm_q(query), freqs_cis), _rotated(attn.norm_k(key), freqs_cis)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        mask = None if attention_mask is None else attention_mask[:, None, None]
        attended = functional.scaled_dot_product_attention(query, key, value, mask)
        return attn.to_out[0](attended.transpose(1, 2).flatten(2))


class ZImageDenoiser(Denoiser):
    """The network counts time from the noise, and predicts the way to the image.

    It takes each sample unpadded, and fills its text and its image up to multiples of 32 with learned tokens.
    """

    replaces = "attention processor"

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        rotary = self.network.rope_embedder
        tables = rotary.precompute_freqs_cis(rotary.axes_dims, rotary.axes_lens, rotary.theta)
        rotary.freqs_cis = [torch.view_as_real(table).flatten(-2) for table in tables]
        for block in (*self.network.noise_refiner, *self.network.context_refiner, *self.network.layers):
            block.attention.set_processor(RealRotaryAttention())

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        images = list(latents.to(self.dtype).contiguous()[:, :, None])  # Each is a video of one frame.
        texts = [rows.to(self.dtype) for rows in own_rows(conditioning)]
        return -torch.stack(self.network(images, 1 - time, texts).sample)[:, :, 0].float()

    def probe(self, generator: torch.Generator) -> torch.Tensor:
        config, randn = self.network.config, partial(torch.randn, generator=generator)
        conditioning = {"hidden": randn(1, 8, config.cap_feat_dim)}
        return self.forward(randn(1, config.in_channels, 8, 8), torch.tensor([0.5]), conditioning)


class MaskedZImageDenoiser(ZImageDenoiser):
    """The network's own pass, with the text's length as a number and a mask where that has it as a shape."""

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        network, own, device = self.network, conditioning[TEXT_MASK], latents.device
        batch, channels, height, width = latents.shape
        rows, columns, spare = height // 2, width // 2, -(height * width // 4) % MULTIPLE
        patches = latents.reshape(batch, channels, rows, 2, columns, 2).permute(0, 2, 4, 3, 5, 1)
        image = network.all_x_embedder["2-1"](patches.reshape(batch, rows * columns, -1))
        image = torch.cat([image, network.x_pad_token.expand(batch, spare, -1)], 1)
        text = network.cap_embedder(conditioning["hidden"])
        text = own[..., None] * text + (1 - own[..., None]) * network.cap_pad_token
        attended, embedding = rounded_up(own, MULTIPLE), network.t_embedder((1 - time) * network.t_scale)

        # On the first axis the text counts from 1, and the image comes after its padding. The image's own is at 0.
        after = 1 + MULTIPLE * sum(own[:, start, None, None] for start in range(0, own.shape[1], MULTIPLE))
        grid = torch.cartesian_prod(*(torch.arange(side, device=device) for side in (rows, columns)))
        grid = functional.pad(functional.pad(grid, (1, 0), value=1), (0, 0, 0, spare)).expand(batch, -1, -1)
        places = torch.arange(1, own.shape[1] + 1, device=device).expand(batch, -1)[..., None]
        image_turns = self._turns(grid[..., :1] * after, grid[..., 1:2], grid[..., 2:])
        text_turns = self._turns(places, 0 * places, 0 * places)

        for block in network.noise_refiner:
            image = block(image, None, image_turns, embedding)
        for block in network.context_refiner:
            text = block(text, attended.bool(), text_turns)
        tokens, turns = torch.cat([image, text], 1), torch.cat([image_turns, text_turns], 1)
        keys = torch.cat([torch.ones(image.shape[:2], device=device), attended], 1).bool()
        for block in network.layers:
            tokens = block(tokens, keys, turns, embedding)
        patches = network.all_final_layer["2-1"](tokens[:, : rows * columns], c=embedding)
        cells = patches.reshape(batch, rows, columns, 2, -1).transpose(2, 3).reshape(batch, height, width, channels)
        prediction: torch.Tensor = -cells.permute(0, 3, 1, 2)
        return prediction

    def _turns(self, *positions: torch.Tensor) -> torch.Tensor:
        """From each axis's, as (batch, token, 1). They are computed, since no table can be indexed by an input."""
        rotary, device = self.network.rope_embedder, positions[0].device
        rates = [rotary.theta ** -(torch.arange(0, width, 2, device=device) / width) for width in rotary.axes_dims]
        angles = torch.cat([along * rate for along, rate in zip(positions, rates, strict=True)], -1)
        return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)


class ZImage(Family):
    name = "z-image"
    aliases: ClassVar = {"z-image": "Tongyi-MAI/Z-Image", "z-image-turbo": "Tongyi-MAI/Z-Image-Turbo"}
    licences: ClassVar = dict.fromkeys(aliases, APACHE)
    denoiser_class, masked_denoiser_class = ZImageDenoiser, MaskedZImageDenoiser
    denoiser_folder, state_dict_adapter, lora_formats = "transformer", z_image.TRANSFORMER, LORA_FORMATS
    releases = (BASE, BASE._replace(alias="z-image-turbo", scheduler=BASE.scheduler | {"shift": TURBO_SHIFT}))
    lora_targets = r"layers\.\d+\.(attention|feed_forward)\..*"  # musubi-tuner's: no refiner, and no modulation.
    # The rank and the rate are both musubi-tuner's (docs/zimage.md) and ai-toolkit's, and the most steps are the
    # latter's. That fewer images get klein's steps is our rule.
    training_recipe = TrainingRecipe(
        source="after ai-toolkit's for Z-Image", rank=32, lr=1e-4, steps=400, steps_per_image=40, max_steps=3000
    )
    job_names = (JobNames(("zimage",), reads_extras=True, module="lora_zimage", blocks=30),)
    latent_statistics = ("shift_factor",)
    packing = 2
    quantizes_badly = True  # By the reports of OneTrainer's users (issues 1269 and 1280), of int8 above all.

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        config = configs.get("transformer", {})
        is_plain = config.get("qk_norm", True) and not config.get("siglip_feat_dim")  # Omni also reads images.
        is_read = configs.get("text_encoder", {}).get("model_type") == "qwen3"
        return config.get("_class_name") == TRANSFORMER["_class_name"] and is_plain and is_read

    @classmethod
    def latent_channels(cls, denoiser: Config) -> int:
        return int(denoiser.get("in_channels", 16))

    @classmethod
    def text_width(cls, denoiser: Config) -> object:
        return denoiser.get("cap_feat_dim", 2560)

    def _defaults(self) -> ModelDefaults:
        """The model cards' guidance is 0 and 4, which diffusers' pipeline counts from 0 where we count from 1."""
        if self.scheduler_config.get("shift") == TURBO_SHIFT:
            return ModelDefaults(self.native_resolution, steps=8, guidance=1.0, training_adapter=TURBO_ADAPTER)
        return ModelDefaults(self.native_resolution, steps=50, guidance=5.0, distilled="z-image-turbo")

    def placement(self, device: str | None, dtype: str | None) -> Placement:
        if dtype == "float16":
            raise LatentsmithError("Z-Image overflows float16, and draws black images. Use --dtype bfloat16.")
        return super().placement(device, dtype)

    @property
    def lora_tags(self) -> dict[str, str]:
        return kohya_tags("lora_zimage", "z_image", "Z-Image", "https://github.com/Tongyi-MAI/Z-Image")

    def layout(self, with_text: bool) -> Layout:
        return {"transformer": ("", z_image.TRANSFORMER)}

    @cached_property
    def text(self) -> TextModel:
        return TextModel([UnpaddedTextSpec(self.component("text_encoder"), PROMPT)], torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Autoencoder:
        return KLAutoencoder(self.model_files.vae)

    @cached_property
    def process(self) -> Flow:
        """It draws with a constant shift, and was trained with FLUX's, which grows with the size, its paper says."""
        return Flow(self.scheduler_config, packing=self.packing)

    def speed_up_training(self, network: nn.Module) -> None:
        use_lean_norms(network)
