"""One step of a UNet with random weights, on one adapter: ours, onnxruntime-web and tinygrad.

    python benchmarks/webgpu/speed.py WORK [--sd15] [--host chromium]

It needs no display. It fetches the peers unless WORK has them from peers.py, and otherwise needs no network. What is
already in WORK is used again, so a run that is stopped goes on from there. An engine that fails is listed as failed.
"""

import argparse
import copy
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from hosts import HERE, HOSTS, prepare
from peers import use_python

import latentsmith

STARTER = Path(latentsmith.__file__).parent / "starter"
ENGINES = {
    "latentsmith": {"engine": "latentsmith"},
    "latentsmith, with experimental features": {"engine": "latentsmith", "experimental": True},
    # With graph capture, this one fails to make a bind group.
    "onnxruntime-web, fused attention, float16": {"engine": "onnxruntime", "file": "half.onnx", "capture": False},
    "onnxruntime-web, fused attention": {"engine": "onnxruntime", "file": "fused.onnx"},
    "onnxruntime-web": {"engine": "onnxruntime", "file": "unet.onnx"},
    "tinygrad, BEAM": {"engine": "tinygrad"},
}
SMALL = {"block_out_channels": (64, 128, 256, 256), "sample_size": 32}  # 37.5M parameters.
SD15 = {"sample_size": 64}  # Its 860M, on the latents of 512 px.


class InHalf(torch.nn.Module):
    """Computes in float16, between inputs and a result in float32."""

    def __init__(self, unet):
        super().__init__()
        self.unet = copy.deepcopy(unet).half()

    def forward(self, latents, time, hidden):
        return self.unet(latents.half(), time, hidden.half()).sample.float()


def attend(layer, states, encoder_hidden_states=None, **_):
    """With onnxruntime's own MultiHeadAttention operator, which its optimiser does not find in this graph unaided."""
    context = states if encoder_hidden_states is None else encoder_hidden_states
    query, key, value = layer.to_q(states), layer.to_k(context), layer.to_v(context)
    result = {"dtype": query.dtype, "shape": query.shape, "version": 1}
    operator = "com.microsoft::MultiHeadAttention"
    return layer.to_out[0](torch.onnx.ops.symbolic(operator, (query, key, value), {"num_heads": layer.heads}, **result))


def write_models(work, shape):
    torch.manual_seed(0)
    unet, side = diffusers.UNet2DConditionModel(cross_attention_dim=768, **shape).eval(), shape["sample_size"]
    inputs = {
        "latents": torch.randn(1, 4, side, side),
        "time": torch.tensor([500.0]),
        "hidden": torch.randn(1, 77, 768),
    }
    with torch.no_grad():
        for name, tensor in (inputs | {"wanted": unet(*inputs.values()).sample}).items():
            tensor.numpy().tofile(work / f"{name}.f32")
    np.savez(work / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(STARTER, unet=unet, dtype=torch.float32)
    text = transformers.CLIPTextConfig(**pipeline.text_encoder.config.to_dict() | {"hidden_size": 768})
    pipeline.text_encoder = transformers.CLIPTextModel(text)
    pipeline.save_pretrained(work / "model")

    def to_onnx(module, name):
        names = {"input_names": list(inputs), "output_names": ["prediction"]}
        torch.onnx.export(module.eval(), tuple(inputs.values()), work / name, opset_version=18, verbose=False, **names)

    to_onnx(unet, "unet.onnx")
    unet.set_attn_processor(attend)
    to_onnx(unet, "fused.onnx")
    to_onnx(InHalf(unet), "half.onnx")


def record_tinygrad(work, options, is_emulated):
    minutes = options.beam_minutes or (45 if is_emulated else 5)
    flags = ["--minutes", str(minutes), "--kernels", options.beam_kernels, *["--emulated"] * is_emulated]
    subprocess.run([sys.executable, HERE / "record_tinygrad.py", work, *flags], check=True, stdout=sys.stderr)


def row(name, got, first, clock):
    memory = f"{got['peak'] / 1e6:.0f} MB"
    memory += f" (weights + {got['peak'] / got['weights'] - 1:.1%})" if "weights" in got else ""
    name += " on {kernels} kernels, {share:.0%} of its time".format(**got["searched"]) if "searched" in got else ""
    return (
        f"| {name} | {1000 * got['seconds']:.0f} ms | {1000 * got['cpu']:.0f} ms | {got[clock] / first[clock]:.2f}× "
        f"| {got['first']:.0f} s | {got['error']:.0e} | {got['dispatches']} | {got['shaders']} | {memory} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sd15", action="store_true", help="SD1.5's UNet at 512 px, for a real GPU; use another WORK")
    parser.add_argument("--host", choices=HOSTS, default="node")
    parser.add_argument("--only", default="", help="run the engines whose names have this word")
    parser.add_argument("--steps", type=int, default=5, help="the fastest of these is reported")
    parser.add_argument("--beam-minutes", type=float, help="by default 5, or 45 on an emulated GPU")
    parser.add_argument("--beam-kernels", default="inf", help="the most that BEAM searches")
    options = parser.parse_args()
    work, run, shape = options.work, HOSTS[options.host], SD15 if options.sd15 else SMALL
    prepare(work)
    use_python(work)
    if not (work / "half.onnx").exists():
        write_models(work, shape)
    if not (work / "site").exists():
        latentsmith.export(work / "model", to="webgpu", out=work / "site", no_verify=True)

    adapter = run(work, "adapter", experimental=True)
    first, clock = None, "cpu" if adapter["isEmulated"] else "seconds"
    print(f"On {adapter['name']}, with {', '.join(adapter['features']) or 'no optional features'}.")
    print("It is emulated, so the ratios are of its driver's CPU time.\n" * adapter["isEmulated"], end="")
    print(
        "| Engine | Step | CPU time | Against the first | First step | Error | Dispatches | Shaders | Peak GPU memory |"
    )
    for name, engine in ((name, engine) for name, engine in ENGINES.items() if options.only in name):
        try:
            if engine["engine"] == "tinygrad" and not (work / "tinygrad.json").exists():
                record_tinygrad(work, options, adapter["isEmulated"])
            got = run(work, "measure", steps=options.steps, side=shape["sample_size"], **engine)
        except Exception as error:
            print(f"| {name} | failed: {str(error).splitlines()[0]} |", flush=True)
            continue
        first = first or got
        print(row(name, got, first, clock), flush=True)


if __name__ == "__main__":
    main()
