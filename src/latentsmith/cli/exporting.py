"""The commands that write a model for other programs."""

from typing import Literal

import latentsmith
from latentsmith.cli.options import Json, Model, ModelYaml, TextEncoder, Vae, show


def export(
    model: Model,
    /,
    *,
    to: Literal["diffusers", "single-file", "comfy", "kohya"],
    out: str,
    lora: list[str] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    no_verify: bool = False,
    vae: Vae = None,
    text_encoder: TextEncoder = None,
    model_yaml: ModelYaml = None,
    json: Json = False,
) -> None:
    """Write a model or its LoRAs for another program, then load the result and compare it with PyTorch.

    Args:
        to: comfy and kohya write the LoRAs as one file. The others write the model, with its LoRAs merged.
        out: The file or folder to write. Only an earlier export is replaced.
        lora: FILE or FILE:STRENGTH; may be repeated. A run folder stands for its LoRA.
        dtype: The precision to store. By default a model keeps its own, and a LoRA is float32.
        no_verify: Skip the comparison.
    """
    summary = latentsmith.export(
        model,
        to=to,
        out=out,
        lora=lora or (),
        dtype=dtype,
        no_verify=no_verify,
        vae=vae,
        text_encoder=text_encoder or (),
        model_yaml=model_yaml,
    )
    show(summary, f"Wrote {out}, {'unchecked' if no_verify else 'and checked it against PyTorch'}.", json)
