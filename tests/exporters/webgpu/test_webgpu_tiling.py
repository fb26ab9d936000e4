"""A VAE's halves in tiles, against diffusers on the whole image."""

import diffusers
import pytest
import torch
from support import webgpu

from latentsmith.exporters.common.capture import capture
from latentsmith.exporters.webgpu.compiler import ir, tiling
from latentsmith.exporters.webgpu.compiler.evaluation import evaluate
from latentsmith.exporters.webgpu.compiler.lowering import lower
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.compiler.simplification import simplify
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.exporters.webgpu.matrices import round_weights
from latentsmith.exporters.webgpu.weights import WeightBanks

LIMIT = 16384  # Of a binding. The last upsampling of these images exceeds the budget that follows from it.
HALVES = (("down", "Encoder"), ("up", "Decoder"))


def autoencoder(widths, **config):
    torch.manual_seed(0)
    blocks = {f"{way}_block_types": [f"{way.title()}{half}Block2D"] * len(widths) for way, half in HALVES}
    return diffusers.AutoencoderKL(block_out_channels=widths, **blocks, **config).eval().half().float()


def decoding(vae, *cells):
    """The latents brighten downwards, so that each band's own statistics are far from the image's."""
    noise = torch.randn(1, 4, *cells, generator=torch.Generator().manual_seed(0))
    return webgpu.stage_of(lambda vae, x: vae.decode(x).sample, vae, x=noise + torch.arange(cells[0])[:, None] / 2)


@pytest.fixture(scope="module")
def halves():
    vae = autoencoder([8, 16, 16], norm_num_groups=4)
    encoding = webgpu.stage_of(lambda vae, x: vae.encode(x).latent_dist.mean, vae, x=(1, 3, 44, 24))
    stages = {"decoder": decoding(vae, 11, 6), "encoder": encoding}
    return {name: (stage, simplify(lower(capture(stage)))) for name, stage in stages.items()}


def count(graph, kind):
    return sum(isinstance(node.op, kind) for node in ir.nodes(graph))


@pytest.mark.parametrize("half", ["decoder", "encoder"])
def test_tiles_give_the_whole_images_result(halves, half):
    stage, graph = halves[half]
    tiled = tiling.tile(graph, LIMIT)
    assert count(tiled, ir.Product) > 3 * count(graph, ir.Product)
    assert webgpu.decibels(evaluate(tiled, stage.inputs)["y"], stage.run()["y"]) > 90
    assert count(tiling.tile(graph, BINDING_BYTES), ir.Product) == count(graph, ir.Product)


def test_the_comparison_fails_if_a_norm_sees_only_some_of_the_bands(halves, monkeypatch):
    stage, graph = halves["decoder"]
    concat = ir.concat
    monkeypatch.setattr(
        ir, "concat", lambda parts, axis: parts[0] if isinstance(parts[0].op, ir.Moments) else concat(parts, axis)
    )
    assert webgpu.decibels(evaluate(tiling.tile(graph, LIMIT), stage.inputs)["y"], stage.run()["y"]) < 40


@pytest.mark.browser
def test_a_tiled_decoder_in_the_browser(tmp_path):
    stage = decoding(autoencoder([8, 16], norm_num_groups=4, mid_block_add_attention=False), 19, 12)
    with webgpu.Bench.open(tmp_path) as bench:
        weights = WeightBanks(tmp_path / "weights", LIMIT)
        program = compile_graph(capture(stage), weights, tiled=True)
        inputs = {"x": stage.inputs["x"].flatten().tolist()}
        found = bench.run({"program": program, "network": weights.finish(), "inputs": inputs})
    round_weights(stage.module, 16)
    assert webgpu.decibels(found, stage.run()["y"]) > 90


def test_stable_diffusions_decoder_needs_under_800_mb_at_1024_px(tmp_path, monkeypatch):
    with torch.device("meta"):
        vae = autoencoder([128, 256, 512, 512], layers_per_block=2)
    monkeypatch.setattr(WeightBanks, "place", lambda *_: (0, 0))
    captured = capture(decoding(vae.to_empty(device="cpu"), 128, 128))
    whole, tiled = (compile_graph(captured, WeightBanks(tmp_path), tiled=each) for each in (False, True))
    assert sum(tiled["slots"]) < 800e6 < sum(whole["slots"]) / 2
    costs = [sum(dispatch["cost"] for dispatch in program["dispatches"]) for program in (whole, tiled)]
    assert costs[1] < 1.5 * costs[0]
