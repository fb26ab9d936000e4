"""Krea's names for its transformer, which ComfyUI, musubi-tuner and ai-toolkit use too."""

import re
from collections.abc import Collection

from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up, under
from latentsmith.weights.single_file import InferredConfig, StateDictAdapter

RELEASED_HEAD_WIDTH = 128
UNUSED = ("last.up.weight", "last.down.weight")  # Some of Turbo's files have these, which no program reads.
TOP: Table = {
    "img_in": "first",
    "time_embed.linear_1": "tmlp.0",
    "time_embed.linear_2": "tmlp.2",
    "time_mod_proj": "tproj.1",
    "text_fusion": "txtfusion",
    "txt_in.norm.weight": "txtmlp.0.scale",
    "txt_in.linear_1": "txtmlp.1",
    "txt_in.linear_2": "txtmlp.3",
    "transformer_blocks": "blocks",
    "final_layer.norm.weight": "last.norm.scale",
    "final_layer.scale_shift_table": "last.modulation.lin",
    "final_layer.linear": "last.linear",
}
BLOCK: Table = {
    **{f"attn.to_{part}": f"attn.w{part}" for part in "qkv"},
    **{f"attn.norm_{part}.weight": f"attn.qknorm.{part}norm.scale" for part in "qk"},
    "attn.to_gate": "attn.gate",
    "attn.to_out.0": "attn.wo",
    "ff": "mlp",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "scale_shift_table": OriginalKey("mod.lin", form="flattened"),
}


def naming(keys: Collection[str]) -> Naming:
    def place(key: str) -> OriginalKey:
        if match := re.fullmatch(r"(.+_blocks\.\d+)\.(.+)", key):
            return under(look_up(TOP, match[1]).name, look_up(BLOCK, match[2]))
        return look_up(TOP, key)

    return place


def describe(shapes: Shapes) -> InferredConfig:
    """Rows and columns each take 3/8 of a head's rotary pairs, as released."""

    def heads(block: str, part: str) -> int:
        return shapes[f"{block}.attn.w{part}.weight"][0] // shapes[f"{block}.attn.qknorm.qnorm.scale"][0]

    [head_width], text = shapes["blocks.0.attn.qknorm.qnorm.scale"], "txtfusion.layerwise_blocks.0"
    side = head_width * 3 // 16 * 2
    config = {
        "_class_name": "Krea2Transformer2DModel",
        "in_channels": shapes["first.weight"][1],
        "num_layers": count(shapes, "blocks"),
        "attention_head_dim": head_width,
        "num_attention_heads": heads("blocks.0", "q"),
        "num_key_value_heads": heads("blocks.0", "k"),
        "intermediate_size": shapes["blocks.0.mlp.up.weight"][0],
        "timestep_embed_dim": shapes["tmlp.0.weight"][1],
        "text_hidden_dim": shapes["txtmlp.1.weight"][1],
        "num_text_layers": shapes["txtfusion.projector.weight"][1],
        "text_num_attention_heads": heads(text, "q"),
        "text_num_key_value_heads": heads(text, "k"),
        "text_intermediate_size": shapes[f"{text}.mlp.up.weight"][0],
        "num_layerwise_text_blocks": count(shapes, "txtfusion.layerwise_blocks"),
        "num_refiner_text_blocks": count(shapes, "txtfusion.refiner_blocks"),
        "axes_dims_rope": [head_width - 2 * side, side, side],
    }
    return InferredConfig(config, head_width == RELEASED_HEAD_WIDTH)


KREA2 = StateDictAdapter(
    "Krea 2 transformer", r"txtfusion\.", describe, r"text_fusion\.", naming, lambda key: None if key in UNUSED else key
)
