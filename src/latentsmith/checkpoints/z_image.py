"""ComfyUI's names for Z-Image's transformer, which are Lumina's. They fuse the attention's three inputs."""

import re
from collections.abc import Collection

from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up, stacked, under
from latentsmith.weights.single_file import InferredConfig, StateDictAdapter

RELEASED_HEAD_WIDTH = 128
POSITIONS = [1536, 512, 512]  # As released: in the text, down the image and across it.
TOP: Table = {"all_x_embedder.2-1": "x_embedder", "all_final_layer.2-1": "final_layer"}
ATTENTION: Table = {**stacked("qkv", "to_q", "to_k", "to_v"), "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}


def _naming(keys: Collection[str]) -> Naming:
    def place(key: str) -> OriginalKey:
        match = re.fullmatch(r"(\w+\.\d+\.attention)\.(.+)", key)
        return under(match[1], look_up(ATTENTION, match[2])) if match else look_up(TOP, key)

    return place


def _tidy(key: str) -> str | None:
    """ComfyUI has saved a norm of Lumina's that nothing runs."""
    return None if key == "norm_final.weight" else key


def describe(shapes: Shapes) -> InferredConfig:
    """Rows and columns each take 3/8 of a head's rotary pairs, as released."""
    [head_width], (width, patch) = shapes["layers.0.attention.q_norm.weight"], shapes["x_embedder.weight"]
    side = head_width * 3 // 16 * 2
    config = {
        "_class_name": "ZImageTransformer2DModel",
        "in_channels": patch // 4,
        "dim": width,
        "n_heads": width // head_width,
        "n_kv_heads": width // head_width,
        "n_layers": count(shapes, "layers"),
        "n_refiner_layers": count(shapes, "noise_refiner"),
        "cap_feat_dim": shapes["cap_embedder.1.weight"][1],
        "axes_dims": [head_width - 2 * side, side, side],
        "axes_lens": POSITIONS,
    }
    return InferredConfig(config, head_width == RELEASED_HEAD_WIDTH)


TRANSFORMER = StateDictAdapter(
    "Z-Image transformer", r"noise_refiner\.\d+\.attention\.qkv\.", describe, r"all_x_embedder\.2-1\.", _naming, _tidy
)
