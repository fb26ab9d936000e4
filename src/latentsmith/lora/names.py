"""From each trainer's name for a module to the model's own."""

import math
import re
from typing import NamedTuple

from latentsmith.lora.adapter import BIAS
from latentsmith.lora.keys import DENOISER, KeyMap, Sizes

# All these patterns are for names whose dots have been turned to underscores.
ANYWHERE = r"_orig_mod_|_(?:checkpoint|fsdp)_wrapped_module_"  # What compiling and sharding put around a module.
PEFT = r"(?:module_)?(?:base_model_model_)?"
WRAPPERS = rf"{PEFT}(?:text_model_|(?:model_)?(?:language_model_)?(?:model_)?)"
BARE = rf"(?:lycoris_)?{PEFT}"  # Saved from a text encoder alone, which only its layers' names tell.
PREFIXES = {
    "text_encoder_2": rf"(?:lora_te[23]|text_encoder_2|text_encoders_(?:clip_g|t5xxl)_transformer|clip_g|t5)_{WRAPPERS}"
    rf"|{BARE}(?=encoder_block_)",
    "text_encoder": rf"(?:lora_te1?|text_encoder(?:_1)?|text_encoders_(?:\w+?_)?transformer|clip_l)_{WRAPPERS}"
    rf"|{BARE}(?:text_model_|(?=encoder_layers_|embeddings_)|(?:model_)?(?=layers_\d+_(?:self_attn|mlp)_))",
    "vae": r"(?:lora_)?vae_",
    DENOISER: rf"{PEFT}(?:lora_unet_|lora_transformer_|lycoris_|pipe_dit_)?(?:unet_|transformer_(?!blocks))?{PEFT}"
    r"(?:(?:model_)?diffusion_model_)?",
}
OTHER_NAMES = {
    # XLabs, whose processor numbers the image's layers 1 and the text's 2.
    r"^(double_blocks_\d+)_processor_(qkv|proj)_1$": r"\1_img_attn_\2",
    r"^(double_blocks_\d+)_processor_(qkv|proj)_2$": r"\1_txt_attn_\2",
    r"^(single_blocks_\d+)_processor_qkv$": r"\1_linear1_qkv",
    r"^(single_blocks_\d+)_processor_proj$": r"\1_linear2",
    # DiffSynth's own transformer, which calls them a and b.
    r"^blocks_(\d+)_attn_([ab])_to_qkv$": r"double_blocks_\1_<\2>_attn_qkv",
    r"^blocks_(\d+)_attn_([ab])_to_out$": r"double_blocks_\1_<\2>_attn_proj",
    r"^blocks_(\d+)_ff_([ab])_": r"double_blocks_\1_<\2>_mlp_",
    r"^blocks_(\d+)_norm1_([ab])_linear$": r"double_blocks_\1_<\2>_mod_lin",
    "<a>": "img",
    "<b>": "txt",
    r"^(single_blocks_\d+)_to_qkv_mlp$": r"\1_linear1",
    r"^(single_blocks_\d+)_proj_out$": r"\1_linear2",
    r"^(single_blocks_\d+)_norm_linear$": r"\1_modulation_lin",
    # From when diffusers adapted attention processors, and not layers.
    r"_processor_to_out$": "_to_out_0",
    r"_processor_": "_",
    r"(?<=self_attn_)to_(q|k|v|out)$": r"\1_proj",
    # ComfyUI's, for a norm and for T5's embedding.
    r"(?<=_norm)_scale$": "",
    r"^shared$": "encoder_embed_tokens",
}
# Parts that only some models of a family have, each with a neighbour that all of them have.
OPTIONAL = {"^guidance_in_": "time_in_", "_guidance_embedder_": "_timestep_embedder_", "ing_cond_proj$": "ing_linear_1"}
OPTIONAL |= {"^time_embed_cond_proj$": "time_embed_0"}
NEVER_RUN = r"lm_head|visual_|vision_tower_|multi_modal_projector_|text_projection"  # Of a text encoder's checkpoint.


class TargetModule(NamedTuple):
    """With no `modules`, it is a part that this model lacks."""

    role: str
    modules: list[str]
    swaps_halves: bool = False


def find_targets(sizes: Sizes, keys: KeyMap) -> dict[str, TargetModule]:
    """For those names that have one. Underscored names are ambiguous alone, so are looked up among the model's own."""
    known: dict[str, dict[str, TargetModule]] = {}
    split, targets = {name: split_name(name) for name in sizes}, {}
    has_second = any(role == "text_encoder_2" for role, _ in split.values())
    for name, (role, module) in split.items():
        lacks_first = role == "text_encoder" and role not in keys.builders
        if role == "vae" or (lacks_first and has_second):
            targets[name] = TargetModule(role, [])
            continue
        role = "text_encoder_2" if lacks_first else role  # A model that has only the second may count it as its first.
        if role not in known:
            known[role] = _known_names(role, keys)
        if target := known[role].get(module + BIAS * name.endswith(BIAS)):
            targets[name] = target
        elif _is_optional(role, module, known[role]):
            targets[name] = TargetModule(role, [])
    return targets


def _is_optional(role: str, module: str, known: dict[str, TargetModule]) -> bool:
    """It is for a part that the model lacks, or for the bias of a module that has none."""
    if role != DENOISER:
        return module in known or bool(known and re.match(NEVER_RUN, module))
    return any(re.sub(part, neighbour, module) in known for part, neighbour in OPTIONAL.items())


def fits(size: tuple[int, int], target: TargetModule, keys: KeyMap) -> bool:
    shapes = [keys.shapes(target.role)[module] for module in target.modules]
    return not shapes or size == (sum(shape[0] for shape in shapes), math.prod(shapes[0][1:]))


def _known_names(role: str, keys: KeyMap) -> dict[str, TargetModule]:
    known = {path.removeprefix("text_model."): TargetModule(role, [path]) for path in keys.shapes(role)}
    known |= {path.removesuffix(".0"): each for path, each in known.items() if path.endswith(".to_out.0")}
    for name, modules in keys.stacks.items() if role == DENOISER else ():
        known[name] = TargetModule(role, modules, keys.original[modules[0]].swaps_halves)
        if len(modules) > 1 and not name.endswith(BIAS):  # OneTrainer has numbered the parts, and ComfyUI names three.
            known |= {f"{name}.{index}": TargetModule(role, [module]) for index, module in enumerate(modules)}
            known[f"{name}_qkv"] = TargetModule(role, modules[:3])
        block, _, layer = name.rpartition(".")
        for whole in (whole for whole, parts in keys.fused.items() if layer == parts[0]):
            known[f"{block}.{whole}"] = TargetModule(role, [keys.stacks[f"{block}.{n}"][0] for n in keys.fused[whole]])
    return {flat(name.removesuffix(BIAS)) + BIAS * name.endswith(BIAS): target for name, target in known.items()}


def split_name(name: str) -> tuple[str, str]:
    """A file's name for a module or its bias, as the role of its network and the rest of the module's name."""
    name = re.sub(ANYWHERE, "", flat(name.removesuffix(BIAS)))
    role, match = next((role, m) for role, prefix in PREFIXES.items() if (m := re.match(prefix, name)))
    module = name[match.end() :]
    for old, new in OTHER_NAMES.items():
        module = re.sub(old, new, module)
    return role, module


def flat(name: str) -> str:
    return name.replace(".", "_")
