"""Core ML conversion beside coremltools' own: `python benchmarks/coreml.py [sd15] [sdxl] [peer] [palettes]`.

The UNets have their released sizes and random weights. Each conversion is a process of its own, timed from its start.
`peer` needs the package coreml-diffusion on the path.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from latentsmith.exporters.coreml.mil.package import write_weights
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.palettes import as_stored, palettize
from latentsmith.files.tensor_files import LazyTensor, write_tensors
from latentsmith.models.registry import FAMILIES
from latentsmith.weights.loader import build_stock

RELEASES = {release.alias: release for family in FAMILIES for release in family.releases}
TEXT_WIDTHS = {"sd15": {"text_encoder": 768}, "sdxl": {"text_encoder": 768, "text_encoder_2": 1280}}
WIDEST_BIAS = 10240
# A process inherits the peak memory of the one that starts it, so a small one does.
LAUNCH = """
import resource, subprocess, sys
code, usage = subprocess.call(sys.argv[1:], stdout=sys.stderr), resource.getrusage(resource.RUSAGE_CHILDREN)
print([code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9])
"""
LOAD = """
import sys, coremltools as ct, diffusers, numpy as np, torch
unet = diffusers.UNet2DConditionModel.from_pretrained(sys.argv[1], subfolder="unet", dtype=torch.float32)
"""
PLAIN = f"""{LOAD}
class Plain(torch.nn.Module):
    def forward(self, sample, timestep, encoder_hidden_states):
        return self.unet(sample, timestep, encoder_hidden_states).sample
plain = Plain()
plain.unet = unet
inputs = torch.randn(2, 4, 64, 64), torch.tensor([500.0, 500.0]), torch.randn(2, 77, 768)
program = torch.export.export(plain.eval(), inputs).run_decompositions({{}})
ct.convert(program, minimum_deployment_target=ct.target.macOS13, skip_model_load=True).save(sys.argv[2])
"""
PEER = f"""{LOAD}
from coreml_diffusion.convert import ModelVersion, convert_unet
convert_unet(unet, ModelVersion.SD15, sys.argv[2], batch_size=2, attention_implementation=sys.argv[3])
"""


def trained_like(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Rows of different scales, which gives the heavy tails that make a trained layer hard to palettize."""
    scales = (torch.randn(shape[0], *[1] * (len(shape) - 1), generator=generator) / 2).exp()
    return (torch.randn(shape, generator=generator) * scales / math.sqrt(2 * math.prod(shape[1:]))).half()


def write_model(folder: Path, alias: str) -> Path:
    """Only its UNet has weights. They are float16, and are cut from one pool of random numbers."""
    release, pool = RELEASES[alias], torch.randn(2**25, generator=torch.Generator().manual_seed(0)).half()
    configs = {"model_index.json": release.pipeline, "scheduler/scheduler_config.json": release.scheduler}
    configs["unet/config.json"] = release.denoiser
    configs["vae/config.json"] = release.vae | {"_class_name": "AutoencoderKL", "block_out_channels": [32] * 4}
    for name, width in TEXT_WIDTHS[alias].items():
        configs[f"{name}/config.json"] = {
            "model_type": "clip_text_model",
            "hidden_size": width,
            "projection_dim": width,
        }
    for name, config in configs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config))

    def values(name: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
        return pool[: shape.numel()].view(shape) / math.sqrt(2 * shape[1:].numel())

    parameters = build_stock(release.denoiser, alias).named_parameters()
    tensors = {k: LazyTensor(v.shape, torch.float16, lambda k=k, v=v: values(k, v.shape)) for k, v in parameters}
    write_tensors(folder / "unet/diffusion_pytorch_model.safetensors", tensors)
    return folder


def measure(label: str, *arguments: object) -> tuple[float, float, float] | None:
    """Wall time, CPU time and peak memory. Each run has an empty cache, so ours always hashes the weights."""
    with tempfile.TemporaryDirectory() as scratch:
        places = {"OUT": f"{scratch}/out.mlpackage", "FOLDER": f"{scratch}/out"}
        command = [sys.executable, *(places.get(each, str(each)) for each in arguments)]
        started, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": scratch}
        done = subprocess.run([sys.executable, "-c", LAUNCH, *command], capture_output=True, text=True, env=environment)
        wall = time.perf_counter() - started
    code, cpu, peak = json.loads(done.stdout)
    if code:
        print(f"{label}: ended with {code} after {wall:.0f} s: {done.stderr.strip().splitlines()[-1:]}", flush=True)
        return None
    print(f"{label}: {wall:.1f} s, {cpu:.1f} s of CPU, {peak:.2f} GB", flush=True)
    return wall, cpu, peak


def ours(model: Path, *flags: object) -> tuple[float, float, float] | None:
    export = ["-m", "latentsmith", "export", model, "--to", "coreml", "--out", "FOLDER", "--components", "unet"]
    return measure(f"latentsmith {model.name} {' '.join(map(str, flags))}", *export, *flags)


def compare(theirs: tuple[float, ...] | None, own: tuple[float, ...] | None) -> None:
    if theirs and own:
        print(
            "  {:.1f}× the time, {:.1f}× the CPU time, {:.1f}× the memory".format(*map(float.__truediv__, theirs, own))
        )


def sd15(folder: Path) -> None:
    model = write_model(folder / "sd15", "sd15")
    plain = measure("ct.convert sd15", "-c", PLAIN, model, "OUT")
    compare(plain, ours(model, "--attention", "original", "--no-verify"))
    ours(model, "--attention", "split-einsum", "--bits", 6, "--no-verify")
    ours(model, "--attention", "split-einsum")


def sdxl(folder: Path) -> None:
    ours(write_model(folder / "sdxl", "sdxl"), "--attention", "split-einsum", "--no-verify")


def peer(folder: Path) -> None:
    model = write_model(folder / "sd15", "sd15")
    theirs = measure("coreml-diffusion sd15 SPLIT_EINSUM", "-c", PEER, model, "OUT", "SPLIT_EINSUM")
    compare(theirs, ours(model, "--attention", "split-einsum", "--layout", "comfy", "--batch-size", 2, "--no-verify"))


def palettes(folder: Path) -> None:
    """Every twelfth layer of SD1.5's UNet, from float16 in memory to a package's weight file."""
    ct, generator = coremltools(), torch.Generator().manual_seed(0)
    builder, optimize = ct.converters.mil.Builder, ct.optimize.coreml
    shapes = [p.shape for p in build_stock(RELEASES["sd15"].denoiser, "sd15").parameters() if p.ndim > 1]
    layers = [trained_like(tuple(shape), generator).flatten(1) for shape in shapes[1::12]]
    inputs = [builder.TensorSpec((1, 2**15), ct.converters.mil.mil.types.fp16)]

    @builder.program(inputs, opset_version=ct.target.macOS13)
    def program(x):
        rows = [builder.slice_by_size(x=x, begin=[0, 0], size=[1, layer.shape[1]]) for layer in layers]
        return [builder.linear(x=row, weight=layer.numpy()) for row, layer in zip(rows, layers, strict=True)]

    model = ct.convert(program, minimum_deployment_target=ct.target.macOS13, skip_model_load=True)
    print(f"{len(layers)} layers, {sum(map(torch.numel, layers)) / 1e6:.0f} million weights")
    for bits in (4, 6, 8):
        config = optimize.OptimizationConfig(optimize.OpPalettizerConfig("kmeans", bits, weight_threshold=WIDEST_BIAS))
        theirs, their_times = timed(optimize.palettize_weights, model, config)
        stored = ((str(number), palettize(layer, bits)) for number, layer in enumerate(layers))
        _, own_times = timed(write_weights, folder / str(bits), stored)
        dense = optimize.get_weights_metadata(optimize.decompress_weights(theirs), WIDEST_BIAS + 1).values()
        errors = [
            ((as_stored(layer, bits) - layer).double().norm(), (torch.tensor(other.val) - layer).double().norm())
            for layer, other in zip(layers, dense, strict=True)
        ]
        print(
            "{} bits: palettize_weights {:.1f} s ({:.1f} of CPU), latentsmith {:.2f} s ({:.2f} of CPU)".format(
                bits, *their_times, *own_times
            ),
            f"{their_times[1] / own_times[1]:.0f}× the CPU time; the worst layer has",
            f"{max(own / other for own, other in errors) ** 2:.4f}× the squared error",
            flush=True,
        )


def timed(function, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    return function(*arguments), (time.perf_counter() - wall, time.process_time() - cpu)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (sd15, sdxl, peer, palettes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all but peer")
    for name in parser.parse_args().cases or [name for name in cases if name != "peer"]:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))
