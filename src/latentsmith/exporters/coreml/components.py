"""Which networks an export holds: those of the model that `--components` picks, and any ControlNets."""

from collections.abc import Sequence
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.coreml.naming import model_id
from latentsmith.exporters.coreml.options import CoreMLOptions, check_choice, is_refiner, is_unet
from latentsmith.exporters.coreml.parts import ControlNetPart, CoreMLPart, own_parts, residual_shapes
from latentsmith.families.base import Family
from latentsmith.models.controlnet import open_controlnet

TOKENIZER, CONTROLNET = "tokenizer", "controlnet"
SHARED_WITH_UNET = (
    "in_channels",
    "cross_attention_dim",
    "addition_embed_type",
    "addition_time_embed_dim",
    "projection_class_embeddings_input_dim",
)


def has_text(components: Sequence[str]) -> bool:
    """An export without it needs none of the model's tokenizer files."""
    return not any(components) or any(word in name for name in components for word in ("text", TOKENIZER))


def choose_parts(
    family: Family, options: CoreMLOptions, components: Sequence[str], names: Sequence[str]
) -> tuple[list[CoreMLPart], bool]:
    """The parts, with the ControlNets that `names` gives, and whether the tokenizer's files go with them."""
    if (names or options.controlnet_inputs) and not is_unet(family):
        raise LatentsmithError(f"ControlNets are for UNets, and {family.name} has none. Leave those options out.")
    own = own_parts(family, options)
    known = [*(part.name for part in own), TOKENIZER, *([CONTROLNET] if names else [])]
    aliases = dict.fromkeys(["denoiser", "refiner"] if is_refiner(family) else ["denoiser"], family.denoiser_folder)
    listed = ",".join(components).replace("-", "_")
    picked = [aliases.get(name.strip(), name.strip()) for name in listed.split(",")] if listed else known
    for name in picked:
        check_choice("--components", name, known)
    if options.chunks and family.denoiser_folder not in picked:
        raise LatentsmithError(f"--chunks cuts the {family.denoiser_folder} in two, and --components leaves it out.")

    controlnets = [_controlnet_part(name, family, options) for name in names]
    if len({part.name.lower() for part in controlnets}) < len(controlnets):
        raise LatentsmithError("Two ControlNets have the same name, and so would their packages. Rename one.")
    parts = [*(part for part in own if part.name in picked), *controlnets]
    return parts, TOKENIZER in picked or any(not part.has_size for part in parts)


def _controlnet_part(name: str, family: Family, options: CoreMLOptions) -> CoreMLPart:
    files = open_controlnet(name, family)
    part = ControlNetPart(f"ControlNet_{model_id(files.repository)}", files, family, options)
    networks: list[Any] = [part.empty(), family.meta_denoiser()]
    its, wanted = (
        {key: each.config.get(key) for key in SHARED_WITH_UNET}
        | {"residuals' channels": [shape[1] for shape in residual_shapes(each, (1, 1, 1, 1))]}
        for each in networks
    )
    for key in (key for key in its if its[key] != wanted[key]):
        raise LatentsmithError(
            f"The ControlNet {name} is for another model: it has {key} {its[key]}, and this UNet has {wanted[key]}."
        )
    return part
