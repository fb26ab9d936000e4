"""One step of a 37.5M-parameter UNet of SD1.5's shape, on 32×32 latents: ours, onnxruntime-web and tinygrad.

    pip install onnx onnxscript tinygrad dawn-python
    WEBGPU_PATH=.../pydawn/lib/libwebgpu_dawn_x86_64.so python benchmarks/webgpu/speed.py WORK [--host node]

What is already in WORK is used again, so remove it to start afresh. All three engines run on one adapter.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from hosts import HERE, HOSTS, prepare

import latentsmith

STARTER = Path(latentsmith.__file__).parent / "starter"
ENGINES = {
    "latentsmith": {"engine": "latentsmith"},
    "tinygrad, BEAM": {"engine": "tinygrad"},
    "onnxruntime-web, graph capture": {"engine": "onnxruntime", "file": "unet.onnx"},
    "onnxruntime-web, also fused attention": {"engine": "onnxruntime", "file": "fused.onnx"},
}


def write_models(work):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128, 256, 256), cross_attention_dim=768, sample_size=32
    )
    inputs = {"latents": torch.randn(1, 4, 32, 32), "time": torch.tensor([500.0]), "hidden": torch.randn(1, 77, 768)}
    arguments = tuple(inputs.values())
    with torch.no_grad():
        for name, tensor in (inputs | {"wanted": unet.eval()(*arguments).sample}).items():
            tensor.numpy().tofile(work / f"{name}.f32")
    np.savez(work / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    if not (work / "unet.onnx").exists():
        names = {"input_names": list(inputs), "output_names": ["prediction"]}
        torch.onnx.export(unet, arguments, work / "unet.onnx", opset_version=18, external_data=False, **names)
    if not (work / "fused.onnx").exists():
        write_fused(unet, inputs, work / "fused.onnx")
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(STARTER, unet=unet, dtype=torch.float32)
    text = transformers.CLIPTextConfig(**pipeline.text_encoder.config.to_dict() | {"hidden_size": 768})
    pipeline.text_encoder = transformers.CLIPTextModel(text)
    pipeline.save_pretrained(work / "model")


def write_fused(unet, inputs, path):
    """With onnxruntime's own MultiHeadAttention operator, which its optimiser does not find in this graph unaided."""

    def attend(layer, states, encoder_hidden_states=None, **_):
        context = states if encoder_hidden_states is None else encoder_hidden_states
        query, key, value = layer.to_q(states), layer.to_k(context), layer.to_v(context)
        result = {"dtype": query.dtype, "shape": query.shape, "version": 1}
        operator = "com.microsoft::MultiHeadAttention"
        return layer.to_out[0](
            torch.onnx.ops.symbolic(operator, (query, key, value), {"num_heads": layer.heads}, **result)
        )

    own = unet.attn_processors
    unet.set_attn_processor(attend)
    names = {"input_names": list(inputs), "output_names": ["prediction"]}
    torch.onnx.export(unet, tuple(inputs.values()), path, opset_version=18, external_data=False, **names)
    unet.set_attn_processor(own)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--host", choices=HOSTS, default="chromium")
    parser.add_argument("--only", default="", help="run the engines whose names have this word")
    parser.add_argument("--steps", type=int, default=3, help="the fastest of these is reported")
    parser.add_argument("--beam-minutes", default="45")
    parser.add_argument(
        "--emulated", action="store_true", help="compare, and let BEAM search, by the driver's CPU time"
    )
    options = parser.parse_args()
    work = options.work
    prepare(work)
    if not (work / "model").exists():
        write_models(work)
    if not (work / "site").exists():
        latentsmith.export(work / "model", to="webgpu", out=work / "site", no_verify=True)
    if not (work / "tinygrad.json").exists():
        flags = ["--minutes", options.beam_minutes, *["--emulated"] * options.emulated]
        subprocess.run([sys.executable, HERE / "record_tinygrad.py", work, *flags], check=True)

    print(
        "| Engine | Step | CPU time | Against the first | First step | Error | Dispatches | Shaders | Peak GPU memory |"
    )
    first, clock = None, "cpu" if options.emulated else "seconds"
    for name, engine in ENGINES.items():
        if options.only in name:
            got = HOSTS[options.host](work, "measure", steps=options.steps, **engine)
            first = first or got
            memory = f"{got['peak'] / 1e6:.0f} MB"
            memory += f" (weights + {got['peak'] / got['weights'] - 1:.1%})" if "weights" in got else ""
            name += (
                " on {kernels} kernels, {share:.0%} of its time".format(**got["searched"]) if "searched" in got else ""
            )
            print(
                f"| {name} | {got['seconds']:.2f} s | {got['cpu']:.2f} s | {got[clock] / first[clock]:.1f}× "
                f"| {got['first']:.0f} s | {got['error']:.0e} | {got['dispatches']} | {got['shaders']} | {memory} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
