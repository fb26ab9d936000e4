"""FLUX.3 klein, in the files that its release has: a modular index, no scheduler, and a tokenizer by its encoder."""

import json
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import torch
import transformers
from diffusers.modular_pipelines.flux3 import before_denoise, encoders

from latentsmith.encoders import batching, unpadded
from latentsmith.families import flux3
from support import qwen3_vl, stock
from support.contract import StockModel, miscalled, replaced

PARTS = {
    "transformer": ["diffusers", "Flux3Transformer2DModel"],
    "vae": ["diffusers", "AutoencoderKLFlux2"],
    "text_encoder": ["transformers", "Qwen3VLForConditionalGeneration"],
    "tokenizer": ["transformers", "Qwen3VLProcessor"],
}


class Flux3(StockModel):
    unused = "image_cond"

    def __init__(self, is_distilled):
        self.is_guided, self.name = not is_distilled, "Flux3Distilled" if is_distilled else "Flux3"

    def build(self):
        sizes = stock.BLOCKS | {"joint_attention_dim": 8 * 16, "axes_dims_rope": [8, 8, 8, 8]}
        networks = {
            "transformer": diffusers.Flux3Transformer2DModel(flow_map=not self.is_guided, **sizes),
            "vae": diffusers.AutoencoderKLFlux2(**stock.VAE),
            "text_encoder": qwen3_vl.network(),
        }
        for key, weight in networks["transformer"].state_dict().items():
            if "stream_modulations" in key:
                weight *= 6  # Open gates, so that its blocks, and a LoRA of them, matter.

        def save(folder):
            for name, network in networks.items():
                network.save_pretrained(folder / name)
            qwen3_vl.tokenizer().save_pretrained(folder / "text_encoder")
            index = {"_class_name": f"{self.name}ModularPipeline", "_blocks_class_name": f"{self.name}AutoBlocks"}
            for name, kind in PARTS.items():
                index[name] = [*kind, {"type_hint": kind, "subfolder": name.replace("tokenizer", "text_encoder")}]
            (folder / "modular_model_index.json").write_text(json.dumps(index))

        return SimpleNamespace(components=networks, save_pretrained=save)

    def load(self, folder):
        """With no prompt upsampler. Its processor needs torchvision, and is asked only to tokenize a chat."""
        blocks = diffusers.ModularPipeline.from_pretrained(str(folder)).blocks
        blocks.sub_blocks.pop("prompt_upsampler")
        pipeline = blocks.init_pipeline(str(folder))
        pipeline.load_components(["transformer", "vae", "text_encoder"], dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / pipeline.config["tokenizer"][2]["subfolder"])
        pipeline.tokenizer = SimpleNamespace(tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def draw(self, pipeline, prompt, *, size, steps, guidance, generator, negative, references):
        options = {"width": size[0], "height": size[1]} if size else {}
        options |= {"num_inference_steps": steps, "generator": generator}
        if self.is_guided:
            pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
            options["negative_prompt"] = negative
        return pipeline(prompt=prompt, image=references, output="images", **options)[0]

    def text(self, pipeline, caption):
        encode = encoders.Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds
        return encode(pipeline.text_encoder, pipeline.tokenizer, caption)[0]

    def stored_rows(self, rows):
        """Its pad rows are all alike."""
        return len(rows) - int(((rows - rows[-1]).abs().amax(1) < 1e-5).sum()) + 1

    def latents(self, pipeline, image):
        blocks = {"process": encoders.Flux3ProcessImagesInputStep(), "encode": encoders.Flux3VaeEncoderStep()}
        steps = diffusers.SequentialPipelineBlocks.from_blocks_dict(blocks).init_pipeline()
        steps.update_components(vae=pipeline.vae)
        return {"mean": steps(image=image, output="image_cond_latents")[0]}

    def velocity(self, pipeline, noisy, sigma, conditioning):
        hidden, options = conditioning["hidden"], {} if self.is_guided else {"target_timestep": sigma}
        if references := [conditioning[name] for name in sorted(conditioning) if name.startswith("reference_")]:
            ids = [before_denoise._prepare_image_ids(*r.shape[2:], 0.5, -1 - n) for n, r in enumerate(references)]
            tokens = torch.cat([each.flatten(2).transpose(1, 2) for each in references], 1)
            options |= {"image_cond_hidden_states": tokens, "image_cond_ids": torch.cat(ids)}
        image_ids = before_denoise._prepare_image_ids(*noisy.shape[2:], 0.5)
        text_ids = before_denoise.Flux3TextRoPEInputsStep._prepare_text_ids(hidden)
        tokens = pipeline.transformer(noisy.flatten(2).transpose(1, 2), hidden, sigma, image_ids, text_ids, **options)
        return tokens.sample.transpose(1, 2).reshape(noisy.shape)

    def shift(self, pipeline, latents):
        return pipeline.scheduler.config.shift

    def faults(self):
        thinking = replace(flux3.PROMPT, template=flux3.PROMPT.template + "<think>\n\n</think>\n\n")
        return {
            "time": miscalled(flux3.Flux3Denoiser, time=lambda time: 1 - time),
            "sign": miscalled(flux3.Flux3Denoiser, prediction=torch.neg),
            "template": replaced(flux3, "PROMPT", thinking),
            "mask": replaced(batching, "without_filling", lambda conditioning: conditioning, "step"),
            "shift": replaced(flux3, "SCHEDULE", flux3.SCHEDULE | {"shift": 3.0}),
            "no padding": replaced(flux3, "PROMPT", replace(flux3.PROMPT, multiple=1)),
            "pad position": replaced(unpadded, "PAD_POSITION", 0, "text"),
            "image positions": replaced(flux3, "IMAGE_POSITION_SCALE", 1.0),
        }


MODELS = {"flux3": Flux3(is_distilled=False), "flux3-distilled": Flux3(is_distilled=True)}
