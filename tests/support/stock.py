"""Pipelines with random weights, built and saved by diffusers and transformers alone: the independent reference."""

import json
import shutil
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
MERGES = [("t", "h"), ("i", "n"), ("r", "e"), ("o", "n"), ("a", "n"), ("e", "r")]
CONTENT = "{{ m.content if m.content is string else m.content[0].text }}"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n" + CONTENT + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
VAE = {
    "block_out_channels": [16, 16, 32, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "sample_size": 64,
}
SD_SCHEDULER = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
SD_SCHEDULER |= {"set_alpha_to_one": False, "skip_prk_steps": True, "clip_sample": False}


MISTRAL = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}[SYSTEM_PROMPT]" + CONTENT + "[/SYSTEM_PROMPT]"
    "{% else %}[INST]" + CONTENT + "[/INST]{% endif %}{% endfor %}"
)
UNET = {"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1, "norm_num_groups": 8, "sample_size": 8}
BLOCKS = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 1, "num_single_layers": 2}
# Language models keep their released depth, since their layers are read by number.
LANGUAGE = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
LANGUAGE |= {"vocab_size": 320, "initializer_range": 0.1}
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def clip(kind=transformers.CLIPTextModel, pad="<|endoftext|>", suffix=""):
    tokens = BYTES + [f"{byte}</w>" for byte in BYTES] + ["".join(pair) for pair in MERGES]
    vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3}
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocab), bos_token_id=0, eos_token_id=2, projection_dim=24, **sizes
    )
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=MERGES, pad_token=pad, model_max_length=77)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": tokenizer}


def byte_tokenizer(specials, template=None, **options):
    """`template` is what the tokenizer adds by itself, such as `<s> $A`."""
    vocab = {token: index for index, token in enumerate(BYTES + ["".join(pair) for pair in MERGES])}
    core = Tokenizer(models.BPE(vocab, MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    if template:
        added = [(token, core.token_to_id(token)) for token in specials]
        core.post_processor = processors.TemplateProcessing(single=template, special_tokens=added)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=specials[0], **options)


def qwen_tokenizer():
    return byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"], chat_template=CHATML)


def sd15(prediction_type):
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**VAE),
        **clip(),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=32, **UNET),
        scheduler=diffusers.PNDMScheduler.from_config(SD_SCHEDULER | {"prediction_type": prediction_type}),
        **NO_CHECKER,
    )


def lcm():
    return diffusers.LatentConsistencyModelPipeline(
        vae=diffusers.AutoencoderKL(**VAE),
        **clip(),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=32, time_cond_proj_dim=256, **UNET),
        scheduler=diffusers.LCMScheduler(steps_offset=1),
        **NO_CHECKER,
    )


def sdxl(is_refiner):
    sizes = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 24 + 8 * (5 if is_refiner else 6)}
    parts = {
        "vae": diffusers.AutoencoderKL(scaling_factor=0.13025, **VAE),
        **({"text_encoder": None, "tokenizer": None} if is_refiner else clip()),
        **clip(transformers.CLIPTextModelWithProjection, pad="!", suffix="_2"),
        "unet": diffusers.UNet2DConditionModel(
            cross_attention_dim=32 if is_refiner else 64,
            addition_embed_type="text_time",
            use_linear_projection=True,
            **sizes,
            **UNET,
        ),
        "scheduler": diffusers.EulerDiscreteScheduler.from_config(SD_SCHEDULER | {"timestep_spacing": "leading"}),
    }
    if is_refiner:
        return diffusers.StableDiffusionXLImg2ImgPipeline(
            **parts, requires_aesthetics_score=True, force_zeros_for_empty_prompt=False
        )
    return diffusers.StableDiffusionXLPipeline(**parts)


def flux1(is_dev):
    t5 = transformers.T5Config(
        d_model=32, d_ff=64, d_kv=8, num_heads=4, num_layers=2, vocab_size=320, feed_forward_proj="gated-gelu"
    )
    latents = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    return diffusers.FluxPipeline(
        vae=diffusers.AutoencoderKL(use_quant_conv=False, use_post_quant_conv=False, **latents, **VAE),
        **clip(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=byte_tokenizer(["<pad>", "</s>"], "$A </s>", model_max_length=512),
        transformer=diffusers.FluxTransformer2DModel(
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=[8, 12, 12],
            guidance_embeds=is_dev,
            **BLOCKS,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if is_dev else 1.0, use_dynamic_shifting=is_dev),
    )


def flux2_parts(guidance_embeds):
    return {
        "vae": diffusers.AutoencoderKLFlux2(**VAE),
        "transformer": diffusers.Flux2Transformer2DModel(
            joint_attention_dim=48, axes_dims_rope=[8, 8, 8, 8], guidance_embeds=guidance_embeds, **BLOCKS
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    }


def klein(is_distilled):
    qwen = transformers.Qwen3Config(num_hidden_layers=36, head_dim=16, tie_word_embeddings=True, **LANGUAGE)
    return diffusers.Flux2KleinPipeline(
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=qwen_tokenizer(),
        is_distilled=is_distilled,
        **flux2_parts(False),
    )


def flux2_dev():
    """Its tokenizer is saved padding on the right and adding a BOS, as the released one may load: both are traps."""
    text = LANGUAGE | {"model_type": "mistral", "num_hidden_layers": 40, "head_dim": 16, "sliding_window": None}
    vision = {"model_type": "pixtral", "hidden_size": 16, "head_dim": 8, "num_attention_heads": 2}
    vision |= {"intermediate_size": 16, "num_hidden_layers": 1}
    mistral = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    specials = ["<pad>", "<s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"]
    return diffusers.Flux2Pipeline(
        text_encoder=transformers.Mistral3ForConditionalGeneration(mistral),
        tokenizer=byte_tokenizer(specials, "<s> $A", chat_template=MISTRAL),
        **flux2_parts(True),
    )


def reason1():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    text = LANGUAGE | {"num_hidden_layers": 28, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    text |= {"bos_token_id": 262, "eos_token_id": 264}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"fullatt_block_indexes": [0]})
    parts = {"model": transformers.Qwen2_5_VLForConditionalGeneration(config), "tokenizer": qwen_tokenizer()}
    return SimpleNamespace(
        components=parts, save_pretrained=lambda folder: [p.save_pretrained(folder) for p in parts.values()]
    )


BUILDERS = {
    "sd15": lambda: sd15("epsilon"),
    "sd15-v": lambda: sd15("v_prediction"),
    "lcm": lcm,
    "sdxl": lambda: sdxl(is_refiner=False),
    "sdxl-refiner": lambda: sdxl(is_refiner=True),
    "flux1-dev": lambda: flux1(is_dev=True),
    "flux1-schnell": lambda: flux1(is_dev=False),
    "klein": lambda: klein(is_distilled=False),
    "klein-distilled": lambda: klein(is_distilled=True),
    "flux2-dev": flux2_dev,
    "reason1": reason1,
}
TRAINABLE = ["sd15", "klein"]  # A UNet and a transformer, for what training does alike in every family.
FAMILIES = [*TRAINABLE, "lcm", "sdxl", "flux1-dev", "flux1-schnell", "flux2-dev"]
# Beside this one, for each family that `support.contract` describes.
MODULES = ["z_image", "flux3", "krea2", "qwen_image21"]


def described_families():
    """They are imported late, so that they can build on this module."""
    return [import_module(f"support.{module}").MODELS for module in MODULES]


def described():
    return {name: model for family in described_families() for name, model in family.items()}


def write(name, folder, seed=0):
    """Norm weights and batch-norm statistics are randomised, because their defaults hide mistakes."""
    torch.manual_seed(seed)
    pipeline = BUILDERS[name]() if name in BUILDERS else described()[name].build()
    for network in pipeline.components.values():
        for key, tensor in network.state_dict().items() if isinstance(network, torch.nn.Module) else ():
            if key.endswith(("norm_q.weight", "norm_added_q.weight")):
                tensor.uniform_(3, 5)  # Sharp attention, so that single tokens and their positions matter.
            elif key.endswith("running_var") or ("norm" in key and key.endswith("weight") and tensor.ndim == 1):
                tensor.uniform_(0.6, 1.4)
            elif key.endswith("running_mean"):
                tensor.normal_(0, 0.3)
    pipeline.save_pretrained(folder)
    return folder


def _load_flux2_dev(folder):
    """Part by part, since the pipeline's own loader wants a processor that needs torchvision."""
    return diffusers.Flux2Pipeline(
        vae=diffusers.AutoencoderKLFlux2.from_pretrained(folder / "vae"),
        text_encoder=transformers.Mistral3ForConditionalGeneration.from_pretrained(folder / "text_encoder"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "tokenizer", padding_side="left"),
        transformer=diffusers.Flux2Transformer2DModel.from_pretrained(folder / "transformer"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
    )


def load(folder, sampler=None, name=None):
    """The stock pipeline, with the diffusers scheduler that a sampler's name stands for."""
    name = name or folder.name
    if model := described().get(name):
        assert sampler is None
        pipeline = model.load(folder)
        pipeline.stock_model = model
        return pipeline
    sampler = sampler or ("lcm" if name == "lcm" else "euler")
    if name == "flux2-dev":
        pipeline = _load_flux2_dev(folder)
    elif name == "lcm" and sampler != "lcm":  # Its own pipeline takes no other scheduler.
        pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    config = json.loads((folder / "scheduler" / "scheduler_config.json").read_text())
    if hasattr(pipeline, "unet"):
        names = {"euler": "EulerDiscrete", "dpmpp-2m": "DPMSolverMultistep", "ddim": "DDIM", "lcm": "LCM"}
        names["euler-a"] = "EulerAncestralDiscrete"
    else:
        names = {"dpmpp-2m": "DPMSolverMultistep", "lcm": "FlowMatchLCM"}
        config |= {"use_flow_sigmas": True, "prediction_type": "flow_prediction"} if sampler == "dpmpp-2m" else {}
        if sampler == "dpmpp-2m" and not config["use_dynamic_shifting"]:
            # The pipeline always passes mu, which this solver takes only as a dynamic shift. Zero is no shift.
            config |= {"use_dynamic_shifting": True, "base_shift": 0.0, "max_shift": 0.0}
    pipeline.scheduler = getattr(diffusers, names.get(sampler, "FlowMatchEulerDiscrete") + "Scheduler").from_config(
        config
    )
    return pipeline


def denoiser(pipeline):
    return pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer


def draw(pipeline, prompt, *, size=(64, 64), steps=3, guidance=3.0, seed=0, negative=None, references=None):
    generator = torch.Generator("cpu").manual_seed(seed)
    if hasattr(pipeline, "stock_model"):
        given = {"size": size, "steps": steps, "guidance": guidance, "negative": negative, "references": references}
        return pipeline.stock_model.draw(pipeline, prompt, generator=generator, **given)
    options = {"width": size[0], "height": size[1], "num_inference_steps": steps, "guidance_scale": guidance}
    options |= {"image": references} if references else {}
    if isinstance(pipeline, diffusers.FluxPipeline):
        options["max_sequence_length"] = 512 if pipeline.transformer.config.guidance_embeds else 256
    if negative and hasattr(pipeline, "unet"):
        options["negative_prompt"] = negative
    elif negative:
        with torch.no_grad():
            options["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    if isinstance(pipeline.scheduler, diffusers.FlowMatchLCMScheduler):  # FLUX pipelines do not pass it on.
        pipeline.scheduler.step = partial(pipeline.scheduler.step, generator=generator)
    return pipeline(prompt=prompt, generator=generator, **options).images[0]


@torch.no_grad()
def conditioning(pipeline, captions):
    """What the pipeline hands its denoiser for each caption."""
    if isinstance(pipeline, diffusers.FluxPipeline):
        length = 512 if pipeline.transformer.config.guidance_embeds else 256
        return dict(
            zip(("hidden", "pooled"), pipeline.encode_prompt(captions, max_sequence_length=length), strict=False)
        )
    options = {"do_classifier_free_guidance": False} if hasattr(pipeline, "unet") else {}
    results = pipeline.encode_prompt(captions, device="cpu", num_images_per_prompt=1, **options)
    return {"hidden": results[0]} | ({"pooled": results[2]} if len(results) == 4 else {})


def psnr(first, second):
    error = np.mean((np.asarray(first, dtype=float) - np.asarray(second, dtype=float)) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def copy(model, folder):
    return shutil.copytree(model, folder)


def edit_weights(folder, change):
    """Replace the tensors of the network in `folder` with `change(tensors)`."""
    [path] = folder.glob("*.safetensors")
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
