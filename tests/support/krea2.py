"""Krea 2 Raw and Turbo, tiny, and how diffusers runs them."""

import math
from dataclasses import replace

import diffusers
import torch
import transformers
from diffusers.pipelines.krea2.pipeline_krea2 import calculate_shift

from latentsmith.encoders.qwen_autoencoder import QwenImageAutoencoder
from latentsmith.families import krea2
from support import qwen3_vl
from support.contract import StockModel, miscalled, replaced

SIZES = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 64, "timestep_embed_dim": 32, "axes_dims_rope": [4, 6, 6]}
TEXT = {"text_hidden_dim": 16, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
TEXT |= {"text_intermediate_size": 32, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}


class Krea2(StockModel):
    def __init__(self, is_distilled):
        self.is_guided = not is_distilled

    def build(self):
        transformer = diffusers.Krea2Transformer2DModel(**SIZES, **TEXT)
        vae = diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
        vae.register_to_config(sample_size=64)
        for key, tensor in (transformer.state_dict() | vae.state_dict()).items():
            if key.endswith(("scale_shift_table", "gamma")):
                tensor.add_(0.3 * torch.randn_like(tensor))
        tokenizer = qwen3_vl.tokenizer()
        tokenizer.add_tokens(["assistant"])  # The pipeline counts on an ending of five tokens.
        return diffusers.Krea2Pipeline(
            transformer=transformer,
            vae=vae,
            text_encoder=qwen3_vl.network(transformers.Qwen3VLModel),
            tokenizer=tokenizer,
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
            is_distilled=not self.is_guided,
        )

    def draw(self, pipeline, prompt, *, size, steps, guidance, generator, negative, references):
        width, height = size
        return pipeline(prompt, negative, height, width, steps, None, guidance - 1, generator=generator).images[0]

    def text(self, pipeline, caption):
        hidden, mask = pipeline.encode_prompt(caption)
        return hidden[mask].flatten(1)

    def latents(self, pipeline, image):
        posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(image)[:, :, None]).latent_dist
        mean, std = (torch.tensor(pipeline.vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
        return {"mean": (posterior.mean[:, :, 0] - mean) / std, "std": posterior.std[:, :, 0] / std}

    def velocity(self, pipeline, noisy, sigma, conditioning):
        hidden, (height, width) = conditioning["hidden"].unflatten(-1, (12, -1)), noisy.shape[2:]
        ids = pipeline.prepare_position_ids(hidden.shape[1], height // 2, width // 2, "cpu")
        tokens = pipeline.transformer(pipeline._pack_latents(noisy, *noisy.shape), hidden, sigma, ids).sample
        return pipeline._unpack_latents(tokens, 8 * height, 8 * width)[:, :, 0]

    def shift(self, pipeline, latents):
        return math.exp(calculate_shift(latents[0, 0].numel() // 4, max_seq_len=6400))

    def faults(self):
        def misread(**changes):
            return replaced(krea2, "PROMPT", replace(krea2.PROMPT, **changes), "text")

        denoiser, plain = krea2.Krea2Denoiser, (torch.tensor(0.0), torch.tensor(1.0))
        return {
            "time": miscalled(denoiser, time=lambda time: 1 - time),
            "sign": miscalled(denoiser, prediction=torch.neg),
            "template": misread(template=krea2.PROMPT.template.replace("color", "colon")),
            "ending": misread(keeps_ending=False),
            "mask": miscalled(denoiser, "step", conditioning=lambda given: {"hidden": given["hidden"]}),
            "shift": replaced(
                krea2.Krea2, "scheduler_config", {"use_dynamic_shifting": True, "max_image_seq_len": 4096}
            ),
            "statistics": replaced(QwenImageAutoencoder, "statistics", lambda *_: plain),
        }


MODELS = {"krea2": Krea2(is_distilled=False), "krea2-turbo": Krea2(is_distilled=True)}
