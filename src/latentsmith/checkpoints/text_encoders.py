"""Text encoders as single files hold them. All but OpenCLIP have transformers' own names."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from latentsmith.checkpoints.released_configs import qwen3
from latentsmith.encoders.language_model import NOT_TEXT, WRAPPERS
from latentsmith.encoders.vision_language import VISION
from latentsmith.files.state_dict import Shapes
from latentsmith.weights.key_conversion import Naming, OriginalKey, Table, count, look_up, under
from latentsmith.weights.single_file import Config, InferredConfig, StateDictAdapter

# The released encoders' widths, and their settings that no shape shows.
CLIP_L, CLIP_G, CLIP_HEAD_WIDTH, T5_XXL, QWEN3_WIDTHS, MISTRAL = 768, 1280, 64, 4096, (2560, 4096), 5120
QWEN3_DEPTH, MISTRAL_DEPTH, MISTRAL_HEAD_WIDTH = 36, 40, 128
QWEN3_VL_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
# The vision towers of Qwen3-VL 4B and 8B, by the width of their language models.
QWEN3_VL_VISION: dict[int, Config] = {
    2560: {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]},
    4096: {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]},
}

MODEL_TYPES = {  # By the class that a pipeline's index names.
    "CLIPTextModel": "clip_text_model",
    "CLIPTextModelWithProjection": "clip_text_model",
    "T5EncoderModel": "t5",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3Model": "qwen3",
    "Qwen3VLModel": "qwen3_vl",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Mistral3ForConditionalGeneration": "mistral3",
}
EXTRAS = {"position_ids", "logit_scale", "logit_bias", "inv_freq", "tekken_model", "spiece_model", "tokenizer_json"}
# The image side of a whole OpenCLIP, with its sizes, and of Mistral under its makers' names.
OPEN_CLIP_UNUSED = r"visual\.|(attn_mask|context_length|input_resolution|vocab_size)$"
MISTRAL_VISION = r"(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\."
PROJECTION = "text_projection.weight"
OPEN_CLIP_TOP: Table = {
    "text_model.embeddings.token_embedding": "token_embedding",
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.final_layer_norm": "ln_final",
    PROJECTION: OriginalKey("text_projection", form="transposed"),
}
OPEN_CLIP_LAYER: Table = {
    **{
        f"self_attn.{part}_proj.{kind}": OriginalKey(f"attn.in_proj_{kind}", order)
        for order, part in enumerate("qkv")
        for kind in ("weight", "bias")
    },
    "self_attn.out_proj": "attn.out_proj",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}


def _open_clip_place(key: str) -> OriginalKey:
    if match := re.fullmatch(r"text_model\.encoder\.layers\.(\d+)\.(.+)", key):
        return under(f"transformer.resblocks.{match[1]}", look_up(OPEN_CLIP_LAYER, match[2]))
    return look_up(OPEN_CLIP_TOP, key)


def _open_clip_naming(keys: Collection[str]) -> Naming:
    return _open_clip_place


def _linear_open_clip_naming(keys: Collection[str]) -> Naming:
    """Some mergers save the projection as a layer's weight, which is not transposed."""
    return lambda key: OriginalKey(key) if key == PROJECTION else _open_clip_place(key)


def _clip(vocabulary: tuple[int, ...], length: int, inner: int, depth: int, projected: int | None) -> InferredConfig:
    """Some CLIP-L files have a projection, though no model here uses it."""
    tokens, width = vocabulary
    is_big = projected is not None and width != CLIP_L
    config = {
        "architectures": ["CLIPTextModelWithProjection" if is_big else "CLIPTextModel"],
        "model_type": "clip_text_model",
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "max_position_embeddings": length,
        "projection_dim": projected or width,
        "num_attention_heads": max(width // CLIP_HEAD_WIDTH, 1),
        "hidden_act": "gelu" if is_big else "quick_gelu",
        "bos_token_id": 0,
        "eos_token_id": 2,  # As released, which pools at the highest token id.
    }
    return InferredConfig(config, width in (CLIP_L, CLIP_G))


def describe_clip(shapes: Shapes) -> InferredConfig:
    return _clip(
        shapes["text_model.embeddings.token_embedding.weight"],
        shapes["text_model.embeddings.position_embedding.weight"][0],
        shapes["text_model.encoder.layers.0.mlp.fc1.weight"][0],
        count(shapes, "text_model.encoder.layers"),
        shapes.get(PROJECTION, (None,))[0],
    )


def describe_open_clip(shapes: Shapes) -> InferredConfig:
    return _clip(
        shapes["token_embedding.weight"],
        shapes["positional_embedding"][0],
        shapes["transformer.resblocks.0.mlp.c_fc.weight"][0],
        count(shapes, "transformer.resblocks"),
        shapes[PROJECTION][0] if PROJECTION in shapes else shapes["text_projection"][1],
    )


def describe_t5(shapes: Shapes) -> InferredConfig:
    attention, dense = "encoder.block.0.layer.0.SelfAttention", "encoder.block.0.layer.1.DenseReluDense"
    tokens, width = shapes.get("encoder.embed_tokens.weight") or shapes["shared.weight"]
    buckets, heads = shapes[f"{attention}.relative_attention_bias.weight"]
    config = {
        "architectures": ["T5EncoderModel"],
        "model_type": "t5",
        "vocab_size": tokens,
        "d_model": width,
        "d_ff": shapes[f"{dense}.wo.weight"][1],
        "d_kv": shapes[f"{attention}.q.weight"][0] // heads,
        "num_heads": heads,
        "num_layers": count(shapes, "encoder.block"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "relu" if f"{dense}.wi.weight" in shapes else "gated-gelu",
    }
    return InferredConfig(config, width == T5_XXL)


def _language_model(shapes: Shapes, prefix: str, head_width: int, depth: int) -> dict[str, int]:
    """A file may leave out the layers above those that are read. The last that it has is then not the normed one."""
    tokens, width = shapes[f"{prefix}.embed_tokens.weight"]
    return {
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": shapes[f"{prefix}.layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": max(count(shapes, f"{prefix}.layers"), depth),
        "head_dim": head_width,
        "num_attention_heads": shapes[f"{prefix}.layers.0.self_attn.q_proj.weight"][0] // head_width,
        "num_key_value_heads": shapes[f"{prefix}.layers.0.self_attn.k_proj.weight"][0] // head_width,
    }


def describe_qwen3(shapes: Shapes) -> InferredConfig:
    sizes = _language_model(shapes, "model", shapes["model.layers.0.self_attn.q_norm.weight"][0], QWEN3_DEPTH)
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    tied = {"tie_word_embeddings": "lm_head.weight" not in shapes}
    return InferredConfig({**config, **sizes, **tied}, sizes["hidden_size"] in QWEN3_WIDTHS)


def _qwen3_vl(text: Config, vision: Config, is_tied: bool) -> Config:
    return {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": text | {"rope_parameters": QWEN3_VL_ROPE, "rms_norm_eps": 1e-6},
        "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": is_tied,
    }


def qwen3_vl(width: int, inner: int, is_tied: bool) -> Config:
    """The config of a released one, whose language model has Qwen3's sizes."""
    sizes = {key: value for key, value in qwen3(width, inner, is_tied).items() if type(value) is int}
    return _qwen3_vl(sizes, QWEN3_VL_VISION.get(width, QWEN3_VL_VISION[2560]), is_tied)


def describe_qwen3_vl(shapes: Shapes) -> InferredConfig:
    prefix = "model.language_model"
    text = _language_model(shapes, prefix, shapes[f"{prefix}.layers.0.self_attn.q_norm.weight"][0], QWEN3_DEPTH)
    inner, width = shapes["model.visual.blocks.0.mlp.linear_fc1.weight"]
    vision: Config = {"depth": count(shapes, "model.visual.blocks"), "hidden_size": width, "intermediate_size": inner}
    if not (released := QWEN3_VL_VISION.get(text["hidden_size"])):
        taps = list(range(count(shapes, "model.visual.deepstack_merger_list")))
        positions = shapes["model.visual.pos_embed.weight"][0]
        vision |= {"deepstack_visual_indexes": taps, "num_position_embeddings": positions, "num_heads": 1}
    return InferredConfig(_qwen3_vl(text, (released or {}) | vision, "lm_head.weight" not in shapes), bool(released))


def describe_mistral(shapes: Shapes) -> InferredConfig:
    head_width = min(MISTRAL_HEAD_WIDTH, shapes["language_model.model.layers.0.self_attn.k_proj.weight"][0])
    sizes = _language_model(shapes, "language_model.model", head_width, MISTRAL_DEPTH)
    text = {"model_type": "mistral", "rope_theta": 1e9, "rms_norm_eps": 1e-5, "sliding_window": None, **sizes}
    config = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "text_config": text}
    return InferredConfig({**config, "tie_word_embeddings": False}, sizes["hidden_size"] == MISTRAL)


def _is_extra(key: str) -> bool:
    """What ComfyUI and older transformers save beside the weights, tokenizers included."""
    return key.rpartition(".")[2] in EXTRAS


def _tidy_clip(key: str) -> str | None:
    if _is_extra(key) or key.startswith(("vision_model.", "visual_projection.")):
        return None
    return key if key.startswith(("text_model.", "text_projection.")) else f"text_model.{key}"


def _tidy(key: str) -> str | None:
    return None if _is_extra(key) or re.match(OPEN_CLIP_UNUSED, key) else key


def _tidy_language_model(wrapper: str, key: str) -> str | None:
    if _is_extra(key) or re.match(MISTRAL_VISION, key):
        return None
    return key if re.match(NOT_TEXT, key) else re.sub(f"^{WRAPPERS}", wrapper, key)


def _tidy_qwen3_vl(key: str) -> str | None:
    if re.match(VISION, key) and not _is_extra(key):
        return f"model.{key.removeprefix('model.')}"
    return _tidy_language_model("model.language_model.", key)


_tidy_qwen3 = partial(_tidy_language_model, "model.")
_tidy_mistral = partial(_tidy_language_model, "language_model.model.")
CLIP = StateDictAdapter("CLIP", r"(text_model\.)?encoder\.layers\.\d+\.mlp\.fc1\.", describe_clip, tidy=_tidy_clip)
OPEN_CLIP = StateDictAdapter(
    "OpenCLIP", r"transformer\.resblocks\.", describe_open_clip, None, _open_clip_naming, _tidy
)
LINEAR_OPEN_CLIP = replace(OPEN_CLIP, marks=re.escape(PROJECTION), naming=_linear_open_clip_naming)
T5 = StateDictAdapter("T5", r"encoder\.block\.\d+\.layer\.", describe_t5, tidy=_tidy)
QWEN3 = StateDictAdapter("Qwen3", rf"{WRAPPERS}layers\.\d+\.self_attn\.q_norm\.", describe_qwen3, tidy=_tidy_qwen3)
QWEN3_VL = StateDictAdapter("Qwen3-VL", rf"{VISION}deepstack_merger_list\.", describe_qwen3_vl, tidy=_tidy_qwen3_vl)
MISTRAL3 = StateDictAdapter(
    "Mistral", rf"{WRAPPERS}layers\.\d+\.mlp\.gate_proj\.", describe_mistral, tidy=_tidy_mistral
)
# One that has another's marks too comes before it.
ENCODERS = (CLIP, LINEAR_OPEN_CLIP, OPEN_CLIP, T5, QWEN3_VL, QWEN3, MISTRAL3)
