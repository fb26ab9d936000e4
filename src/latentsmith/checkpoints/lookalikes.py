"""Telling a released VAE or text encoder from others that have its shapes. Only what people call a file can do that."""

import re
from enum import IntEnum
from typing import NamedTuple

from latentsmith.weights.single_file import Config


class Likeness(IntEnum):
    USUAL = 0  # It has the name that the released file goes by.
    UNKNOWN = 1
    OTHER = 2  # It is, or may well be, another model's.


class Names(NamedTuple):
    """In lower case, without punctuation. `usual` is a whole name, less its precision, and the rest are parts of one.

    Where another model's is as common as this one, a file must have its `sign`.
    """

    usual: str
    other: str
    sign: str = ""


PRECISION = r"(b?fp?\d+|e[45]m[23](fn)?|scaled|mixed|int[48]|convrot|nvfp4|mxfp8|ud|i?q\d(k|nl|xs|[01])?(xl|[sml])?)*"
RETRAINED = "abliterat|uncensor|heretic|unchained"
SD15_SIGN, SDXL_SIGN = r"ft(mse|ema)|[58][46]0000|klf8|sd15|sdv1|v15|diffusionv1", "xl|pony|illustrious"
VAES = {  # By the scale of the latents.
    0.18215: Names(r"vaeft(mse840000|ema560000)emapruned|sd15vae", SDXL_SIGN, SD15_SIGN),
    0.13025: Names(r"sdxl(vae)?(fp16fix)?", SD15_SIGN, SDXL_SIGN),
    0.3611: Names(r"ae|flux1?(dev|schnell)?v?ae", r"sd3|diffusion(v)?3|ostris|auradiffusion"),
}
ENCODERS = {  # By transformers' `model_type`.
    "clip_text_model": Names("clip[lg]", "pony|illustrious|noob"),
    "t5": Names("t5(v11)?xxl(encoder)?", f"flan|pile|{RETRAINED}"),
    "qwen3": Names(r"qwen3\d+b", rf"qwen3\d+bbase|qwen3vl|instruct|thinking|2507|deepseek|guard|engineer|{RETRAINED}"),
    "qwen3_vl": Names(r"qwen3vl\d+b(instruct)?", rf"thinking|embedding|reranker|{RETRAINED}"),
    "mistral3": Names(
        "mistral3small(flux2)?|mistralsmall3224binstruct2506", f"magistral|devstral|cydonia|250[13]|{RETRAINED}"
    ),
}
ANY_VAE = Names("flux2v?ae", "(?!)")  # No other has the shapes of FLUX.2's.
VAE_CLASSES = {
    "AutoencoderKLQwenImage": Names("qwenimagevae", "wan|hdr|upscale"),  # Wan 2.1's has the same shapes.
    "AutoencoderKLQwenImage21": Names("qwenimage21vae", "(?!)"),
}


def likeness(config: Config, stem: str, label: str) -> Likeness:
    """Of a file to the part that has `config`. `label` has its folders, its name and what its header calls it."""
    stem, label = (re.sub("[^a-z0-9/]", "", text.lower()) for text in (stem, label))
    if "model_type" in config:
        names = ENCODERS[config["model_type"]]
    elif config["_class_name"] == "AutoencoderKL":
        names = VAES.get(config.get("scaling_factor", 0.18215), ANY_VAE)  # diffusers' default.
    else:
        names = VAE_CLASSES.get(config["_class_name"], ANY_VAE)
    if re.search(names.other, label) or not re.search(names.sign, label):
        return Likeness.OTHER
    return Likeness.USUAL if re.fullmatch(f"({names.usual}){PRECISION}", stem) else Likeness.UNKNOWN
