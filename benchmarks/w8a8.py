"""What each way of multiplying loses on trained weights: `python benchmarks/w8a8.py losses|judge`."""

import argparse
import random
import tempfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import latentsmith
from latentsmith.cli.main import run
from latentsmith.compute.devices import Placement
from latentsmith.demo import scenes
from latentsmith.demo.dataset import sample_dataset, write_dataset
from latentsmith.demo.judge import judge
from latentsmith.extras import bitsandbytes
from latentsmith.models.registry import open_model
from latentsmith.weights.quantized_linear import block_layers, quantize_blocks
from latentsmith.weights.w8a8 import ROTATED_FORMS

CPU, LANGUAGE_MODEL = torch.device("cpu"), "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = "--rank 16 --steps 300 --lr 2e-3 --warmup 20 --holdout 8"
FORMS = [("int8", "off"), ("int8", "forward"), ("int8", "both"), ("fp8", "off"), ("fp8", "forward"), ("fp8", "both")]
CATS = [scenes.Scene(scenes.NEW_SUBJECT, *each) for each in product(scenes.COLOURS, scenes.SETTINGS, scenes.TIMES)]


def language_model():
    """A network, and a function that gives its output and its loss: here, on this project's README."""
    network = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    text = (Path(__file__).parents[1] / "README.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :512].view(4, 128)

    def predict():
        result = network(tokens, labels=tokens, output_hidden_states=True, use_cache=False)
        return result.hidden_states[-1], result.loss

    return network, predict


def starter():
    """On sixteen cats, which it has never seen, at as many levels of noise."""
    import diffusers

    folder, rng = Path(latentsmith.__file__).parent / "starter", random.Random(0)
    pipeline, cats = diffusers.DiffusionPipeline.from_pretrained(folder).to(torch.float32), rng.sample(CATS, 16)
    with torch.no_grad():
        pixels = pipeline.image_processor.preprocess([scenes.draw(cat, rng) for cat in cats])
        clean = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
        text, _ = pipeline.encode_prompt([cat.caption for cat in cats], CPU, 1, False)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    noised = open_model(folder).process.add_noise(clean, noise, (torch.arange(16) + 0.5) / 16)

    def predict():
        result = pipeline.unet(noised.latents, noised.time, text).sample
        return result, (result - noised.target).square().mean()

    return pipeline.unet, predict


def passes(build, quantize="none", w8a8="off", rotates=True):
    """The output, and the gradient of a new rank 16 LoRA on every linear layer of the blocks."""
    network, predict = build()
    layers = {
        path: layer for block in block_layers(network.requires_grad_(False)).values() for path, layer in block.items()
    }
    with patch("latentsmith.weights.w8a8.ROTATED_FORMS", {quantize} if rotates else set()):
        for name, layer in quantize_blocks(network, Placement(CPU, torch.float32, quantize, w8a8=w8a8)).items():
            layer.hold(layers[name.removesuffix(".weight")].weight)
    generator, ups = torch.Generator().manual_seed(0), []
    for path, layer in layers.items():
        down = torch.randn(layer.in_features, 16, generator=generator) / layer.in_features**0.5
        ups.append(up := torch.zeros(16, layer.out_features, requires_grad=True))
        network.get_submodule(path).register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down @ up)
    output, loss = predict()
    return output.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, ups)])


def losses():
    bitsandbytes()
    ways = [(form, w8a8, form in ROTATED_FORMS) for form, w8a8 in FORMS]
    ways += [("int8", "both", False), ("fp8", "both", True), ("nf4", "off", False)]
    for build in (starter, language_model):
        exact = passes(build)
        print(f"\n{build.__name__}\n| Weights | --w8a8 | Rotated | Output, dB | Gradient, dB |\n|---|---|---|---|---|")
        for quantize, w8a8, rotates in ways:
            ours = passes(build, quantize, w8a8, rotates)
            ratios = [f"{20 * (b.norm() / (a - b).norm()).log10():.1f}" for a, b in zip(ours, exact, strict=True)]
            print(f"| {quantize} | {w8a8} | {rotates and w8a8 != 'off'} | {' | '.join(ratios)} |", flush=True)


def judged():
    """A LoRA of the demo's cats is trained through each form, and then used on the exact model."""
    with tempfile.TemporaryDirectory() as work:
        write_dataset(photos := Path(work, "cats"), sample_dataset())
        print("| Weights | --w8a8 | Images that follow their prompt |\n|---|---|---|")
        for quantize, w8a8 in [("none", "off"), *FORMS[:3], FORMS[-1]]:
            out = Path(work, f"{quantize}-{w8a8}")
            flags = f"--model starter --device cpu --quantize {quantize} --w8a8 {w8a8} {TRAINING}"
            assert run(["train", str(photos), "--out", str(out), "--store", f"{work}/store", *flags.split()]) == 0
            right = sum(judge(latentsmith.sample(out, cat.caption, seed=n)) == cat for n, cat in enumerate(CATS))
            print(f"| {quantize} | {w8a8} | {right} of {len(CATS)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["losses", "judge"])
    {"losses": losses, "judge": judged}[parser.parse_args().part]()
