"""Qwen-Image 2.1 and its Turbo, tiny."""

import json
import math
from dataclasses import dataclass, replace
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_shift

from latentsmith.diffusion.flow import Flow
from latentsmith.families import qwen_image21
from support import qwen3_vl, stock
from support.contract import StockModel, miscalled, replaced

RESOLUTION = 64
SIZES = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
SHIFTS = {"base_image_seq_len": 256, "max_image_seq_len": 8192, "base_shift": 0.5, "max_shift": 0.9}


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    """With no processor for video, which would need torchvision."""

    __module__ = transformers.Qwen3VLProcessor.__module__

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    @classmethod
    def around(cls, tokenizer):
        statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=16, min_pixels=32**2, **statistics)
        with mock.patch.object(transformers.ProcessorMixin, "__init__", without_video):
            return cls(images, tokenizer, chat_template=stock.CHATML)


def without_video(self, images, tokenizer, video, begin=transformers.ProcessorMixin.__init__, **options):
    begin(self, images, tokenizer, **options)


@dataclass
class QwenImage21(StockModel):
    sample_sigmas: list | None = None

    @property
    def is_guided(self):
        return not self.sample_sigmas

    def build(self):
        own = {} if self.sample_sigmas else {"use_dynamic_shifting": True, "shift_terminal": 0.02}
        vae = diffusers.AutoencoderKLQwenImage21(4, 4, dim_mult=[1, 1, 2, 2, 2], num_res_blocks=1)
        vae.register_to_config(sample_size=RESOLUTION)
        transformer = diffusers.QwenImage21Transformer2DModel(context_in_dim=16, **SIZES)
        torch.nn.init.normal_(transformer.modulation[1].weight)  # Or its gates would let little through.
        return diffusers.QwenImage21Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**SHIFTS, **own),
            vae=vae,
            text_encoder=qwen3_vl.network(),
            processor=Qwen3VLProcessor.around(qwen3_vl.tokenizer()),
            transformer=transformer,
            sample_sigmas=self.sample_sigmas,
        )

    def load(self, folder):
        assert json.loads((folder / "model_index.json").read_text())["processor"] == [
            "transformers",
            "Qwen3VLProcessor",
        ]
        processor = Qwen3VLProcessor.around(transformers.AutoTokenizer.from_pretrained(folder / "processor"))
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, processor=processor, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def draw(self, pipeline, prompt, *, size, steps, guidance, generator, negative, references):
        """With no `size`, the pipeline chooses. Otherwise references get its area."""
        options = {"width": size[0], "height": size[1]} if size else {}
        options["output_resolution"] = math.sqrt(math.prod(size)) if size else RESOLUTION
        options |= {"true_cfg_scale": guidance, "negative_prompt": negative or ""} if guidance > 1 else {}
        return pipeline(prompt, references, num_inference_steps=steps, generator=generator, **options).images[0]

    def text(self, pipeline, caption):
        return pipeline.encode_prompt(caption)[0][0]

    def latents(self, pipeline, image):
        pixels = pipeline.image_processor.preprocess(image.convert("RGBA"))
        return {"mean": pipeline._encode_vae_image(pixels[:, :, None], None)[:, :, 0]}

    def velocity(self, pipeline, noisy, sigma, conditioning):
        """With references, it also needs the `slots` that `encode_prompt` gives, and a row of `hidden` for each."""
        hidden, cells = conditioning["hidden"], noisy[0, 0].numel()
        images = [*(tensor for name, tensor in conditioning.items() if name.startswith("reference_")), noisy]
        slots = conditioning.get("slots", torch.zeros(hidden.shape[:2], dtype=torch.bool))
        prediction = pipeline.transformer(
            torch.cat([each.flatten(2).mT for each in images], 1),
            hidden,
            sigma,
            [[(1, *each.shape[2:]) for each in images]],
            torch.cat([slots, slots.new_ones(1, cells // 4)], 1),
        ).sample
        return prediction[:, -cells:].mT.reshape(noisy.shape)

    def shift(self, pipeline, latents):
        return math.exp(calculate_shift(latents[0, 0].numel(), *SHIFTS.values()))

    def faults(self):
        denoiser, prompt = qwen_image21.QwenImage21Denoiser, qwen_image21.PROMPT
        flux = property(lambda self: Flow(self.scheduler_config | {"max_shift": 1.15, "max_image_seq_len": 4096}))
        return {
            "time": miscalled(denoiser, time=lambda sigma: 1 - sigma),
            "sign": miscalled(denoiser, prediction=torch.neg),
            "template": replaced(qwen_image21, "PROMPT", replace(prompt, dropped=0)),
            "mask": miscalled(denoiser, conditioning=lambda given: {"hidden": given["hidden"]}),
            "shift": replaced(qwen_image21.QwenImage21, "process", flux, "step"),
            "final norm": replaced(qwen_image21, "PROMPT", replace(prompt, normed=True), "text"),
            "empty prompt": replaced(qwen_image21, "PROMPT", replace(prompt, empty=""), "text"),
        }


MODELS = {"qwen-image-2.1": QwenImage21(), "qwen-image-2.1-turbo": QwenImage21([1.0, 0.93, 0.7])}
