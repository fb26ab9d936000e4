"""What a WebGPU export's rounding keeps and costs: `python benchmarks/quantization.py encoders|starter|speed`."""

import argparse
import random
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import latentsmith
from latentsmith.compute.devices import Placement
from latentsmith.demo import scenes
from latentsmith.demo.judge import judge
from latentsmith.demo.sheet import contact_sheet
from latentsmith.encoders.language_model import LanguageModelEncoder, PromptConfig
from latentsmith.encoders.t5 import T5Encoder
from latentsmith.exporters.common.capture import denoiser_stage, relative_error, text_stage
from latentsmith.exporters.webgpu.calibration import DenoiserCalibration, TextCalibration, decibels
from latentsmith.exporters.webgpu.fitting import fit
from latentsmith.exporters.webgpu.layers import KEPT_ROWS, Inputs, quantizable, rounded_as
from latentsmith.exporters.webgpu.matrices import Matrix, nearest
from latentsmith.exporters.webgpu.prompts import FITTING, HELD_OUT
from latentsmith.exporters.webgpu.quantization import DENOISER, TEXT, Depths, quantize
from latentsmith.families.flux2 import KLEIN_PROMPT
from latentsmith.models.registry import open_model

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
LENGTH = 128  # Of the texts that are scored. The fitting sees fewer tokens, as it does in an export.
# Neither list is seen by the fitting, nor by the choice of bits.
PROMPTS = (
    "a tabby cat wearing a knitted scarf, sitting on a windowsill in winter",
    "Interior of a brutalist library, with shafts of sunlight falling across rows of concrete desks.",
    "macro shot of dew on a spider's web, bokeh, pale morning colours",
    "Two chefs argue in a narrow restaurant kitchen while a pan bursts into flames behind them.",
    "ukiyo-e woodblock print of a whale beneath a fishing boat",
    "a red vintage convertible parked outside a roadside diner, 35mm slide, faded",
    "A wooden sign at a trailhead reads 'Summit 4 km', and hikers in yellow raincoats walk by.",
    "pixel art, a wizard's tower on a floating island, 16 colours",
)
PROSE = (
    "The committee met on Tuesday to discuss the budget, but it could not agree on whether the bridge should be "
    "repaired or replaced. Engineers have warned for years that salt is corroding the cables. A new one would cost "
    "three times as much, and traffic would have to be diverted through the old town until it was finished.",
    "Most enzymes are proteins, and each speeds up a single reaction by lowering the energy that is needed to start "
    "it. Heat or acid can unfold them, after which they no longer work. This is why a high fever is dangerous, and "
    "why food keeps longer when it has been pickled in vinegar.",
    "She had not expected him to answer the letter, so when the envelope arrived she left it on the stairs for two "
    "days. Her brother thought this was ridiculous and told her so. In the end it was the landlady who opened it, "
    "by mistake, and read the first page aloud at breakfast.",
    "To install the package, create a virtual environment and run the setup script from the top directory. If the "
    "build fails, check that your compiler is recent enough and that the headers are on the search path. Logs are "
    "written to a temporary folder, which is removed after a week.",
)


class Peer:
    """A weight in one of llama.cpp's formats, by gguf's own quantizer."""

    def __init__(self, weight, kind):
        self.kind = gguf.GGMLQuantizationType[kind]
        self.data = gguf.quants.quantize(weight.numpy(), self.kind)

    def values(self, device):
        return torch.from_numpy(gguf.quants.dequantize(self.data, self.kind))


def plain(network, bits):
    return {layer: nearest(layer.weight, bits) for layer in quantizable(network, bits)}


def size(layers):
    return sum(e.data.nbytes if isinstance(e, Peer) else Matrix((e,), e.bits).bytes for e in layers.values())


def smol():
    """Its last hidden states, of a prompt in klein's template."""
    network = transformers.AutoModel.from_pretrained(SMOL, dtype=torch.float32)
    reading = PromptConfig(KLEIN_PROMPT.template, LENGTH, (network.config.num_hidden_layers,))
    return LanguageModelEncoder(network, transformers.AutoTokenizer.from_pretrained(SMOL), reading)


def t5():
    network = transformers.T5EncoderModel.from_pretrained(T5, dtype=torch.float32)
    return T5Encoder(network, transformers.AutoTokenizer.from_pretrained(T5), LENGTH)


def inner_states(encoder, texts):
    """The three layers that klein reads, of texts with no template. The first token is massive, so it is left out."""
    tokens = encoder.tokenizer(list(texts), padding=True, return_tensors="pt")
    hidden = KLEIN_PROMPT.combine(encoder.network(**tokens, output_hidden_states=True).hidden_states)
    return hidden[:, 1:][tokens["attention_mask"][:, 1:].bool()]


def signal_to_error(found, exact):
    return -20 * np.log10(relative_error(found, exact))


def encoders(options):
    """A pair is of the last hidden states: the text's own tokens as one tensor, and then by the export's measure."""
    for name, build in ((SMOL, smol), (T5, t5)):
        stage = text_stage(name, encoder := build().requires_grad_(False))
        calibration, layers = TextCalibration(stage, FITTING, HELD_OUT), quantizable(encoder, 4)
        scoring = [TextCalibration(stage, (), texts, LENGTH) for texts in (PROMPTS, PROSE)]
        batches, four = [each.held_out() for each in scoring], plain(encoder, 4)
        inner = {texts: inner_states(encoder, texts) for texts in (PROMPTS, PROSE) if name == SMOL}
        ways = {
            "Plain, 4 bits": four,
            **{f"gguf {kind}": {e: Peer(e.weight, kind) for e in layers} for kind in ("Q4_1", "Q5_0")},
            "Fitted, 4 bits": quantize(calibration, 4).layers,
            "Fitted, with a fifth more bytes": quantize(calibration, 4, size(four) // 5).layers,
            **{f"Plain, {bits} bits": plain(encoder, bits) for bits in (6, 8)},
            "Fitted, 8 bits": quantize(calibration, 8).layers,
        }
        heads = ["Rounding", "MB", "Prompts, dB", "Prose, dB"]
        heads += ["Inner layers, prompts", "Inner layers, prose"] if inner else []
        print(f"\n{name}\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        for way, quantized in ways.items():
            cells = []
            with rounded_as(quantized):
                for each, batch in zip(scoring, batches, strict=True):
                    found = stage.run(batch.inputs)
                    whole = signal_to_error(each.parts(batch.inputs, found)[0], each.parts(*batch)[0])
                    cells.append(f"{whole:.1f}, {min(map(decibels, each.errors(batch, found))):.1f}")
                cells += [f"{signal_to_error(inner_states(encoder, t), exact):.1f}" for t, exact in inner.items()]
            print(f"| {way} | {size(quantized) / 1e6:.1f} | {' | '.join(cells)} |", flush=True)


def starter(options):
    """Stock diffusers draws with the rounded networks. No export has under 4 bits: those rows show what a loss does."""
    import diffusers

    folder, cpu = Path(latentsmith.__file__).parent / "starter", Placement(torch.device("cpu"), torch.float32)
    family = open_model(folder)
    encoder, denoiser = family.text.encoders[0].load(cpu), family.load_denoiser(cpu)
    parts = {"text_encoder": encoder.network, "unet": denoiser.network}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **parts).to(torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    text = TextCalibration(text_stage("text_encoder", encoder), FITTING, HELD_OUT)
    stage = denoiser_stage(family, denoiser, (scenes.SIZE,) * 2)
    image = DenoiserCalibration(stage, family, text.fitting().outputs, text.held_out().outputs)
    every = [*product(scenes.KNOWN_SUBJECTS, scenes.COLOURS, scenes.SETTINGS, scenes.TIMES)]
    wanted = [scenes.Scene(*each) for each in random.Random(0).sample(every, options.images)]
    own = TextCalibration(text.stage, (), [each.caption for each in wanted])  # It knows few of an export's words.
    whole, held_out = Depths(4).least_bytes(family), [(each, each.held_out()) for each in (text, own, image)]
    ways = {
        "None": [],
        "Plain, 4 bits": [plain(encoder, 4), plain(denoiser, 4)],
        "--bits 4": [quantize(each, 4, int(r.share * whole)).layers for each, r in ((text, TEXT), (image, DENOISER))],
        **{f"Denoiser fitted, {bits} bits": [quantize(image, bits).layers] for bits in (3, 2)},
        **{f"Denoiser plain, {bits} bits": [plain(denoiser, bits)] for bits in (3, 2)},
        **{f"Encoder fitted, {bits} bits": [quantize(text, bits).layers] for bits in (2, 1)},
        **{f"Encoder plain, {bits} bits": [plain(encoder, bits)] for bits in (3, 2)},
    }
    print("| Rounding | Encoder, dB | On these prompts | Denoiser, dB | Images' PSNR | Follow their prompt |")
    print("|---|---|---|---|---|---|")
    drawn, sampling = {}, {"num_inference_steps": family.defaults.steps, "guidance_scale": family.defaults.guidance}
    for way, networks in ways.items():
        with ExitStack() as stack:
            for each in networks:
                stack.enter_context(rounded_as(each))
            kept = [f"{value:.1f}" if (value := each.decibels(batch)) < 100 else "" for each, batch in held_out]
            generator = torch.Generator().manual_seed(0)
            drawn[way] = pipeline([each.caption for each in wanted], generator=generator, **sampling).images
        error = np.square(np.array(drawn[way]) / 255 - np.array(drawn["None"]) / 255).mean()
        right = sum(judge(each) == scene for each, scene in zip(drawn[way], wanted, strict=True))
        psnr = f"{-10 * np.log10(error):.1f}" if error else ""
        print(f"| {way} | {' | '.join(kept)} | {psnr} | {right} of {len(wanted)} |", flush=True)
    if options.sheet:
        contact_sheet({way: images[:10] for way, images in drawn.items()}, side=128).save(options.sheet)


def speed(options):
    """The two layers of one of klein-4B's single blocks, with random weights and inputs."""
    for outputs, inputs in ((27648, 3072), (3072, 12288)):
        weight, seen = torch.randn(outputs, inputs, device=options.device).half(), Inputs()
        seen.add(torch.randn(KEPT_ROWS, inputs), KEPT_ROWS)
        start = time.perf_counter(), time.process_time()
        fit(weight, seen.moments(), 4)
        wall, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
        print(f"{outputs} by {inputs}: {wall:.1f} s; {cpu / weight.numel() * 1e9:.0f} s of CPU for a billion weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["encoders", "starter", "speed"])
    parser.add_argument("--images", type=int, default=30, help="for starter, how many to judge in each row")
    parser.add_argument("--sheet", help="for starter, a file for each row's first images")
    parser.add_argument("--device", default="cpu", help="for speed")
    arguments = parser.parse_args()
    {"encoders": encoders, "starter": starter, "speed": speed}[arguments.part](arguments)
