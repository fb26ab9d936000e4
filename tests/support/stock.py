"""Pipelines with random weights, built and saved by diffusers and transformers alone: the independent reference."""

import json
import shutil
from functools import partial

import diffusers
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
MERGES = [("t", "h"), ("i", "n"), ("r", "e"), ("o", "n"), ("a", "n"), ("e", "r")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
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


def sd15(prediction_type):
    tokens = BYTES + [f"{byte}</w>" for byte in BYTES] + ["".join(pair) for pair in MERGES]
    vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3}
    clip = transformers.CLIPTextConfig(vocab_size=len(vocab), bos_token_id=0, eos_token_id=2, **sizes)
    unet = {"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1, "norm_num_groups": 8, "sample_size": 8}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**VAE),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=transformers.CLIPTokenizer(
            vocab=vocab, merges=MERGES, pad_token="<|endoftext|>", model_max_length=77
        ),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=32, **unet),
        scheduler=diffusers.PNDMScheduler.from_config(SD_SCHEDULER | {"prediction_type": prediction_type}),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def klein(is_distilled):
    vocab = {token: index for index, token in enumerate(BYTES + ["".join(pair) for pair in MERGES])}
    core = Tokenizer(models.BPE(vocab, MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    # As deep as the released encoder, since its layers are read by number.
    qwen = transformers.Qwen3Config(
        vocab_size=320, num_hidden_layers=36, head_dim=16, initializer_range=0.1, tie_word_embeddings=True, **sizes
    )
    blocks = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 1, "num_single_layers": 2}
    return diffusers.Flux2KleinPipeline(
        vae=diffusers.AutoencoderKLFlux2(**VAE),
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="<|endoftext|>", chat_template=CHATML
        ),
        transformer=diffusers.Flux2Transformer2DModel(
            joint_attention_dim=48, axes_dims_rope=[8, 8, 8, 8], guidance_embeds=False, **blocks
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        is_distilled=is_distilled,
    )


BUILDERS = {
    "sd15": lambda: sd15("epsilon"),
    "sd15-v": lambda: sd15("v_prediction"),
    "klein": lambda: klein(is_distilled=False),
    "klein-distilled": lambda: klein(is_distilled=True),
}
FAMILIES = ["sd15", "klein"]


def write(name, folder, seed=0):
    """Norm weights and batch-norm statistics are randomised, because their defaults hide mistakes."""
    torch.manual_seed(seed)
    pipeline = BUILDERS[name]()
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


def load(folder, sampler="euler"):
    """The stock pipeline, with the diffusers scheduler that a sampler's name stands for."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    config = json.loads((folder / "scheduler" / "scheduler_config.json").read_text())
    if hasattr(pipeline, "unet"):
        names = {"euler": "EulerDiscrete", "dpmpp-2m": "DPMSolverMultistep", "ddim": "DDIM", "lcm": "LCM"}
    else:
        names = {"dpmpp-2m": "DPMSolverMultistep", "lcm": "FlowMatchLCM"}
        config |= {"use_flow_sigmas": True, "prediction_type": "flow_prediction"} if sampler == "dpmpp-2m" else {}
    pipeline.scheduler = getattr(diffusers, names.get(sampler, "FlowMatchEulerDiscrete") + "Scheduler").from_config(
        config
    )
    return pipeline


def denoiser(pipeline):
    return pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer


def draw(pipeline, prompt, *, size=(64, 64), steps=3, guidance=3.0, seed=0, negative=None):
    options = {"width": size[0], "height": size[1], "num_inference_steps": steps, "guidance_scale": guidance}
    if negative and hasattr(pipeline, "unet"):
        options["negative_prompt"] = negative
    elif negative:
        with torch.no_grad():
            options["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    generator = torch.Generator("cpu").manual_seed(seed)
    if isinstance(pipeline.scheduler, diffusers.FlowMatchLCMScheduler):  # The klein pipeline does not pass it on.
        pipeline.scheduler.step = partial(pipeline.scheduler.step, generator=generator)
    return pipeline(prompt=prompt, generator=generator, **options).images[0]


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
