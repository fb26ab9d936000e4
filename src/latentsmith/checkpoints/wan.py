"""Wan's names for its VAEs, which ComfyUI's files of Qwen-Image's and Qwen-Image 2.1's have."""

import re
from collections.abc import Collection
from functools import partial

from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up
from latentsmith.weights.single_file import Config, InferredConfig, StateDictAdapter

RELEASED_WIDTH = 96
RESNET = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
RESNET |= {"conv_shortcut": "shortcut"}
HALF = {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
HALF |= {f"mid_block.{part}": f"middle.{n}" for n, part in enumerate(("resnets.0", "attentions.0", "resnets.1"))}
TOP = {"quant_conv": "conv1", "post_quant_conv": "conv2"}
TOP |= {f"{half}.{ours}": f"{half}.{theirs}" for half in ("encoder", "decoder") for ours, theirs in HALF.items()}
CAUSAL_KERNEL = r"conv(\d|_in|_out|_shortcut)?\.weight$"


def _flat_naming(keys: Collection[str]) -> Naming:
    """Wan 2.1 numbers each half's resnets and resamplers in one list. diffusers does so only in the encoder."""
    blocks, resnets = {"encoder.down_blocks": "encoder.downsamples"}, count(keys, "decoder.up_blocks.0.resnets")
    for level in range(count(keys, "decoder.up_blocks")):
        for place, part in enumerate([*(f"resnets.{n}" for n in range(resnets)), "upsamplers.0"]):
            blocks[f"decoder.up_blocks.{level}.{part}"] = f"decoder.upsamples.{level * (resnets + 1) + place}"
    return partial(_place, TOP | blocks, False)


def _nested_naming(keys: Collection[str]) -> Naming:
    """Wan 2.2 has a list for each level. Its kernels keep an axis for the one frame, which diffusers' drop."""
    blocks = {}
    for half, way in (("encoder", "down"), ("decoder", "up")):
        for level in range(count(keys, f"{half}.{way}_blocks")):
            ours, theirs = f"{half}.{way}_blocks.{level}", f"{half}.{way}samples.{level}.{way}samples"
            blocks[f"{ours}.resnets"] = theirs
            blocks[f"{ours}.{way}sampler"] = f"{theirs}.{count(keys, f'{ours}.resnets')}"
    return partial(_place, TOP | blocks, True)


def _place(blocks: Table, adds_frame: bool, key: str) -> OriginalKey:
    name = re.sub(rf"(?<=\d\.)({'|'.join(RESNET)})(?=\.)", lambda match: RESNET[match[0]], look_up(blocks, key).name)
    return OriginalKey(name, form="one frame" if adds_frame and re.search(CAUSAL_KERNEL, key) else "same")


def _describe(shapes: Shapes, blocks: list[str], own: Config) -> InferredConfig:
    """`blocks` are the encoder's resnets and resamplers, in order. The latents' statistics are diffusers' defaults."""
    ends = [index for index, block in enumerate(blocks) if f"{block}.resample.1.weight" in shapes]
    base = shapes["encoder.conv1.weight"][0]
    config = {
        "base_dim": base,
        "z_dim": shapes["decoder.conv1.weight"][1],
        "dim_mult": [shapes[f"{blocks[end - 1]}.residual.6.weight"][0] // base for end in (*ends, len(blocks))],
        "num_res_blocks": ends[0],
        "temperal_downsample": [f"{blocks[end]}.time_conv.weight" in shapes for end in ends],
    }
    return InferredConfig(own | config, base == RELEASED_WIDTH)


def describe_qwen_image(shapes: Shapes) -> InferredConfig:
    blocks = [f"encoder.downsamples.{index}" for index in range(count(shapes, "encoder.downsamples"))]
    return _describe(shapes, blocks, {"_class_name": "AutoencoderKLQwenImage"})


def describe_qwen_image_21(shapes: Shapes) -> InferredConfig:
    levels = [f"encoder.downsamples.{level}.downsamples" for level in range(count(shapes, "encoder.downsamples"))]
    own = {"_class_name": "AutoencoderKLQwenImage21", "in_channels": shapes["encoder.conv1.weight"][1]}
    own["decoder_base_dim"] = shapes["decoder.head.0.gamma"][0]
    return _describe(shapes, [f"{level}.{index}" for level in levels for index in range(count(shapes, level))], own)


QWEN_IMAGE_VAE = StateDictAdapter(
    "Qwen-Image VAE",
    r"decoder\.upsamples\.0\.residual\.",
    describe_qwen_image,
    r"encoder\.down_blocks\.0\.norm1\.gamma",
    _flat_naming,
)
QWEN_IMAGE_21_VAE = StateDictAdapter(
    "Qwen-Image 2.1 VAE",
    r"decoder\.upsamples\.0\.upsamples\.",
    describe_qwen_image_21,
    r"encoder\.down_blocks\.0\.resnets\.0\.norm1\.gamma",
    _nested_naming,
)
