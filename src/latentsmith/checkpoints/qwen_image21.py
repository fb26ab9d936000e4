"""ComfyUI's names for Qwen-Image 2.1's transformer: diffusers' own, but that the feed-forward's inputs are fused."""

import re
from collections.abc import Collection

from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, count, look_up, stacked, under
from latentsmith.weights.single_file import InferredConfig, StateDictAdapter

RELEASED_HEAD_WIDTH = 128
FEED_FORWARD = r"transformer_blocks\.\d+\.img_mlp"
FUSED = stacked("gate_up", "gate_layer", "proj")


def _naming(keys: Collection[str]) -> Naming:
    def place(key: str) -> OriginalKey:
        match = re.fullmatch(rf"({FEED_FORWARD})\.(.+)", key)
        return under(match[1], look_up(FUSED, match[2])) if match else OriginalKey(key)

    return place


def describe(shapes: Shapes) -> InferredConfig:
    """Rows and columns each take 7/16 of a head's rotary pairs, as released."""
    [head_width], (width, channels) = shapes["transformer_blocks.0.attn.norm_q.weight"], shapes["img_in.weight"]
    side = head_width * 7 // 32 * 2
    config = {
        "_class_name": "QwenImage21Transformer2DModel",
        "in_channels": channels,
        "out_channels": shapes["proj_out.weight"][0],
        "num_layers": count(shapes, "transformer_blocks"),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "context_in_dim": shapes["txt_in.in_layer.weight"][1],
        "mlp_ratio": shapes["transformer_blocks.0.img_mlp.out.weight"][1] // width,
        "axes_dims_rope": [head_width - 2 * side, side, side],
    }
    return InferredConfig(config, head_width == RELEASED_HEAD_WIDTH)


TRANSFORMER = StateDictAdapter(
    "Qwen-Image 2.1 transformer", rf"{FEED_FORWARD}\.gate_up\.", describe, rf"{FEED_FORWARD}\.gate_layer\.", _naming
)
