"""Black Forest Labs' names for the FLUX.3 transformer, which ComfyUI and ai-toolkit use too."""

import re
from collections.abc import Collection

from latentsmith.checkpoints.bfl import QKV, RELEASED_HEAD_WIDTH, VARIANTS
from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up, under
from latentsmith.weights.single_file import InferredConfig, StateDictAdapter

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
TOP: Table = {
    "x_embedders": "emb_in",
    "context_embedder": "txt_in",
    "timestep_embedder.linear_1": "time_in.in_layer",
    "timestep_embedder.linear_2": "time_in.out_layer",
    "target_timestep_embedder.linear_1": "ref_time_in.in_layer",
    "target_timestep_embedder.linear_2": "ref_time_in.out_layer",
    **{
        f"{stage}_stream_modulations.{mode}.linear": f"{stage}_stream_modulations.{mode}.lin"
        for stage in ("early", "single")
        for mode in ("image", "image_cond", "txt")
    },
    "mode_blocks": "content_mode_blocks",
    "single_transformer_blocks": "single_blocks",
    "norm_out.linear": OriginalKey("final_layer.image.adaLN_modulation.1", form="halves swapped"),
    "proj_out": "final_layer.image.linear",
}
BLOCK: Table = {
    **dict(zip(QKV, PROJECTIONS, strict=True)),
    "attn.to_out.0": "attn_out",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "ff.linear_in": "mlp_in",
    "ff.linear_out": "mlp_out",
}


def _place(key: str) -> OriginalKey:
    if match := re.fullmatch(r"(\w+_blocks(?:\.\w+)?\.\d+)\.((?:attn|ff)\..+)", key):
        return under(look_up(TOP, match[1]).name, look_up(BLOCK, match[2]))
    return look_up(TOP, key)


def _naming(keys: Collection[str]) -> Naming:
    return _place


def _tidy(key: str) -> str | None:
    return None if key.startswith("repa_projectors.") else key  # Heads for a loss of pretraining.


def describe_flux3(shapes: Shapes) -> InferredConfig:
    [head_width], (width, inner) = (
        shapes["single_blocks.0.norm.query_norm.scale"],
        shapes["single_blocks.0.mlp_out.weight"],
    )
    config = {
        "_class_name": "Flux3Transformer2DModel",
        "in_channels": shapes["emb_in.image.weight"][1],
        "cond_in_channels": shapes["emb_in.image_cond.weight"][1],
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "num_layers": count(shapes, "txt_mode_blocks"),
        "num_single_layers": count(shapes, "single_blocks"),
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "timestep_channels": shapes["time_in.in_layer.weight"][1],
        "mlp_ratio": inner / width,
        "axes_dims_rope": [head_width // 4] * 4,
        "flow_map": "ref_time_in.in_layer.weight" in shapes,
    }
    return InferredConfig(config, head_width == RELEASED_HEAD_WIDTH)


FLUX3 = StateDictAdapter(
    "FLUX.3 transformer",
    r"content_mode_blocks\.image\.",
    describe_flux3,
    r"mode_blocks\.image\.",
    _naming,
    _tidy,
    VARIANTS,
    fused={"qkv": PROJECTIONS},  # In ComfyUI's quantized files.
)
