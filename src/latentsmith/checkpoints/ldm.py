"""CompVis's and Stability's names for UNets and VAEs, which Black Forest Labs' VAEs have too."""

import math
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from latentsmith.encoders.autoencoder import current_name
from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up, under
from latentsmith.weights.single_file import InferredConfig, StateDictAdapter

GROUPS, SD15_HEADS, SDXL_HEAD_WIDTH, SDXL_SIZE_WIDTH = 32, 8, 64, 256  # As released. No shape shows these.
RELEASED_UNET_WIDTHS, NARROWEST_RELEASED_VAE = (320, 384), 96

UNET_TOP: Table = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",  # LCM's. The original code has no such layer.
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
# Converters that have no rule for LCM's layer leave diffusers' name on it.
UNET_VARIANTS = {r"^time_embedding\.cond_proj\.": "time_embed.cond_proj."}
UNET_RESNET: Table = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
VAE_VARIANTS = {r"^\w+coder\.(?=(post_)?quant_conv\.)": ""}  # FLUX.2 keeps these two layers inside the halves.
VAE_BLOCK: Table = {
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    **{f"to_{part}": OriginalKey(part, form="1x1 kernel") for part in "qkv"},
    "to_out.0": OriginalKey("proj_out", form="1x1 kernel"),
}


def unet_naming(keys: Collection[str]) -> Naming:
    """They number one list of blocks on the way down, and one on the way up. Each is a resnet, then its attention."""
    blocks = {
        f"mid_block.{part}": f"middle_block.{n}" for n, part in enumerate(("resnets.0", "attentions.0", "resnets.1"))
    }
    for ours, theirs, number in (("down_blocks", "input_blocks", 1), ("up_blocks", "output_blocks", 0)):
        for level in (f"{ours}.{index}" for index in range(count(keys, ours))):
            for layer in range(count(keys, f"{level}.resnets")):
                blocks[f"{level}.resnets.{layer}"] = f"{theirs}.{number}.0"
                blocks[f"{level}.attentions.{layer}"] = f"{theirs}.{number}.1"
                number += 1
            if ours == "down_blocks":
                blocks[f"{level}.downsamplers.0.conv"] = f"{theirs}.{number}.0.op"
                number += 1
            else:
                place = 2 if count(keys, f"{level}.attentions") else 1
                blocks[f"{level}.upsamplers.0"] = f"{theirs}.{number - 1}.{place}"
    return partial(_place, {**UNET_TOP, **blocks}, UNET_RESNET)


def vae_naming(keys: Collection[str]) -> Naming:
    """They number the decoder's levels from the full-sized end, as the encoder's are."""
    blocks, levels = {}, count(keys, "decoder.up_blocks")
    for half, way in (("encoder", "down"), ("decoder", "up")):
        blocks[f"{half}.conv_norm_out"] = f"{half}.norm_out"
        blocks[f"{half}.mid_block.attentions.0"] = f"{half}.mid.attn_1"
        blocks |= {f"{half}.mid_block.resnets.{layer}": f"{half}.mid.block_{layer + 1}" for layer in range(2)}
        for level in range(levels):
            ours = f"{half}.{way}_blocks.{level}"
            theirs = f"{half}.{way}.{level if way == 'down' else levels - 1 - level}"
            blocks[f"{ours}.{way}samplers.0"] = f"{theirs}.{way}sample"
            blocks |= {f"{ours}.resnets.{n}": f"{theirs}.block.{n}" for n in range(count(keys, f"{ours}.resnets"))}
    return partial(_place, blocks, VAE_BLOCK)


def _place(blocks: Table, within: Table, key: str) -> OriginalKey:
    """The tensors of resnets, and of a VAE's attention, are renamed within their block too."""
    if match := re.fullmatch(r"(.+\.resnets\.\d+|\w+coder\.mid_block\.attentions\.0)\.(.+)", key):
        return under(look_up(blocks, match[1]).name, look_up(within, match[2]))
    return look_up(blocks, key)


def describe_unet(shapes: Shapes) -> InferredConfig:
    levels: list[list[str]] = [[]]  # The blocks of each.
    for block in (f"input_blocks.{number}" for number in range(1, count(shapes, "input_blocks"))):
        if {f"{block}.0.op.weight", f"{block}.0.op.bias"} & shapes.keys():
            levels.append([])
        else:
            levels[-1].append(block)
    widths = [shapes[f"{blocks[0]}.0.out_layers.3.weight"][0] for blocks in levels]
    depths = [count(shapes, f"{blocks[0]}.1.transformer_blocks") for blocks in levels]
    layers = [len(blocks) for blocks in levels]
    firsts_up = [sum(each + 1 for each in layers[::-1][:level]) for level in range(len(levels))]
    depths_up = [count(shapes, f"output_blocks.{number}.1.transformer_blocks") for number in firsts_up]
    is_linear = len(shapes["middle_block.1.proj_in.weight"]) == 2
    # diffusers takes the middle block's depth from the last level's, even if that level has no attention.
    per_level = [max(pair) or 1 for pair in zip(depths, depths_up[::-1], strict=True)]
    per_level[-1] = count(shapes, "middle_block.1.transformer_blocks")
    config: dict[str, Any] = {
        "_class_name": "UNet2DConditionModel",
        "in_channels": shapes["input_blocks.0.0.weight"][1],
        "out_channels": shapes["out.2.weight"][0],
        "block_out_channels": widths,
        "layers_per_block": layers[0] if len(set(layers)) == 1 else layers,
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in depths_up],
        "transformer_layers_per_block": per_level[0] if len(set(per_level)) == 1 else per_level,
        "cross_attention_dim": shapes["middle_block.1.transformer_blocks.0.attn2.to_k.weight"][1],
        "use_linear_projection": is_linear,
        # diffusers' name for the number of heads.
        "attention_head_dim": [max(width // SDXL_HEAD_WIDTH, 1) for width in widths] if is_linear else SD15_HEADS,
        "norm_num_groups": math.gcd(GROUPS, *widths),
    }
    if guidance := shapes.get("time_embed.cond_proj.weight"):
        config["time_cond_proj_dim"] = guidance[1]
    if count(shapes, "label_emb"):
        config["addition_embed_type"], config["addition_time_embed_dim"] = "text_time", SDXL_SIZE_WIDTH
        config["projection_class_embeddings_input_dim"] = shapes["label_emb.0.0.weight"][1]
    return InferredConfig(config, widths[0] in RELEASED_UNET_WIDTHS)


def describe_vae(shapes: Shapes) -> InferredConfig:
    levels = range(count(shapes, "encoder.down"))
    widths = [shapes[f"encoder.down.{level}.block.0.conv1.weight"][0] for level in levels]
    decoder_widths = [shapes[f"decoder.up.{level}.block.0.conv1.weight"][0] for level in levels]
    config = {
        "_class_name": "AutoencoderKLFlux2" if any(key.startswith("bn.") for key in shapes) else "AutoencoderKL",
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(levels),
        "up_block_types": ["UpDecoderBlock2D"] * len(levels),
        "layers_per_block": count(shapes, "encoder.down.0.block"),
        "latent_channels": shapes["decoder.conv_in.weight"][1],
        "mid_block_add_attention": any(".mid.attn_1." in key for key in shapes),
        "use_quant_conv": any("quant_conv" in key for key in shapes),
        "use_post_quant_conv": any("quant_conv" in key for key in shapes),
        "norm_num_groups": math.gcd(GROUPS, *widths, *decoder_widths),
    }
    small_decoder = {"decoder_block_out_channels": decoder_widths} if decoder_widths != widths else {}
    return InferredConfig(config | small_decoder, widths[0] >= NARROWEST_RELEASED_VAE)


def _tidy_vae(key: str) -> str | None:
    """Training leaves its discriminator in the file."""
    return None if key.startswith("loss.") else current_name(key)


UNET = StateDictAdapter("UNet", r"output_blocks\.", describe_unet, r"up_blocks\.", unet_naming, variants=UNET_VARIANTS)
VAE = StateDictAdapter(
    "VAE", r"decoder\.up\.", describe_vae, r"decoder\.conv_norm_out\.", vae_naming, _tidy_vae, VAE_VARIANTS
)
