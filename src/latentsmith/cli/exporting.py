"""The commands that write a model for other programs."""

from typing import Literal

import latentsmith
from latentsmith.cli.options import Json, Model, ModelYaml, TextEncoder, Vae, show
from latentsmith.runtime.progress import note


def export(
    model: Model,
    /,
    *,
    to: Literal["diffusers", "single-file", "comfy", "kohya", "webgpu"],
    out: str,
    lora: list[str] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    size: list[str] | None = None,
    bits: int | None = None,
    weights_url: str | None = None,
    device: str | None = None,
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
        size: For webgpu, a WIDTHxHEIGHT to draw at; may be repeated. By default the model's own.
        bits: For webgpu, 16 (the default), 8 or 4 for each weight.
        weights_url: For webgpu, where the page will find the files of its weights folder, if not beside it.
        device: For webgpu, where PyTorch computes the results to check against. By default the best there is.
        no_verify: Skip the comparison.
    """
    summary = latentsmith.export(
        model,
        to=to,
        out=out,
        lora=lora or (),
        dtype=dtype,
        size=size or (),
        bits=bits,
        weights_url=weights_url,
        device=device,
        no_verify=no_verify,
        vae=vae,
        text_encoder=text_encoder or (),
        model_yaml=model_yaml,
    )
    if reason := summary.get("reason"):
        note(f"The export is not verified: {reason}. `latentsmith verify {out}` does it later.")
    show(summary, f"Wrote {out}, {'and checked it against PyTorch' if summary['verified'] else 'not verified'}.", json)
