"""Z-Image and its Turbo, tiny."""

import math
from dataclasses import dataclass, replace

import diffusers
import torch
import transformers
from diffusers.pipelines.z_image.pipeline_z_image import calculate_shift

from latentsmith.diffusion.flow import Flow
from latentsmith.families import z_image
from support import stock
from support.contract import StockModel, miscalled, replaced

SIZES = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": 16}


@dataclass
class ZImage(StockModel):
    sampling_shift: float
    is_guided: bool
    lora_exports = ("comfy", "kohya")

    def build(self):
        qwen = transformers.Qwen3Config(num_hidden_layers=36, head_dim=16, tie_word_embeddings=True, **stock.LANGUAGE)
        latents = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
        transformer = diffusers.ZImageTransformer2DModel(axes_dims=[8, 12, 12], axes_lens=[1536, 512, 512], **SIZES)
        for token in (transformer.x_pad_token, transformer.cap_pad_token):
            torch.nn.init.normal_(token)
        return diffusers.ZImagePipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=self.sampling_shift),
            vae=diffusers.AutoencoderKL(use_quant_conv=False, use_post_quant_conv=False, **latents, **stock.VAE),
            text_encoder=transformers.Qwen3Model(qwen),
            tokenizer=stock.qwen_tokenizer(),
            transformer=transformer,
        )

    def draw(self, pipeline, prompt, *, size, steps, guidance, generator, negative, references):
        options = {"width": size[0], "height": size[1], "num_inference_steps": steps, "guidance_scale": guidance - 1}
        return pipeline(prompt, negative_prompt=negative, generator=generator, **options).images[0]

    def text(self, pipeline, caption):
        return pipeline.encode_prompt(caption, do_classifier_free_guidance=False)[0][0]

    def latents(self, pipeline, image):
        posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(image)).latent_dist
        return {"mean": (posterior.mean - 0.1159) * 0.3611, "std": posterior.std * 0.3611}

    def velocity(self, pipeline, noisy, sigma, conditioning):
        [prediction] = pipeline.transformer([noisy[0, :, None]], 1 - sigma, [conditioning["hidden"][0]]).sample
        return -prediction[None, :, 0]

    def shift(self, pipeline, latents):
        return math.exp(calculate_shift(latents[0, 0].numel() // 4))

    def faults(self):
        denoiser, thought = z_image.ZImageDenoiser, z_image.PROMPT.template + "<think>\n\n</think>\n\n"
        dynamic = property(lambda self: Flow(self.scheduler_config | {"use_dynamic_shifting": True}, packing=2))
        return {
            "time": miscalled(denoiser, time=lambda sigma: 1 - sigma),
            "sign": miscalled(denoiser, prediction=torch.neg),
            "template": replaced(z_image, "PROMPT", replace(z_image.PROMPT, template=thought)),
            "mask": miscalled(denoiser, "step", conditioning=lambda given: {"hidden": given["hidden"]}),
            "shift": replaced(z_image.ZImage, "process", dynamic),
            "layer": replaced(z_image, "PROMPT", replace(z_image.PROMPT, layers=(34,)), "text"),
        }


MODELS = {"z-image": ZImage(6.0, is_guided=True), "z-image-turbo": ZImage(3.0, is_guided=False)}
