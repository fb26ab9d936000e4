"""Rounding that is fitted to activations, the choice of bits, and what an export says of both."""

import copy

import gguf
import pytest
import torch
from support import stock, webgpu
from support.webgpu import Bench, decibels, stage_of
from torch import nn

import latentsmith
from latentsmith.compute.devices import Placement
from latentsmith.encoders.base import TextEncoder
from latentsmith.exporters.common.capture import compute_in_float32, denoiser_stage, text_stage
from latentsmith.exporters.webgpu import calibration, networks, quantization
from latentsmith.exporters.webgpu.calibration import TextCalibration, relative_errors
from latentsmith.exporters.webgpu.fitting import fit
from latentsmith.exporters.webgpu.layers import blame, rounded_as, watching
from latentsmith.exporters.webgpu.matrices import Matrix, address, nearest, round_weights
from latentsmith.exporters.webgpu.prompts import HELD_OUT, choose_prompts
from latentsmith.exporters.webgpu.quantization import Depths, Quantizer
from latentsmith.models.registry import open_model

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    torch.manual_seed(0)


def fitted(layer, x, bits=4):
    with torch.no_grad(), watching([layer], passes=1) as seen:
        layer(x)
    return fit(layer.weight, seen[layer].moments(), bits)


@torch.no_grad()
def kept(layer, values, x):
    rounded = copy.deepcopy(layer)
    rounded.weight.copy_(values)
    return decibels(rounded(x).flatten(), layer(x).flatten())


def lopsided(count, width):
    """A few inputs are far larger than the rest."""
    return torch.randn(count, width) * torch.where(torch.arange(width) % 37 == 5, 30, 1)


def correlated(count, width):
    """All are of one size, and most of that comes from eight causes."""
    causes = torch.randn(8, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 8) @ causes + 0.3 * torch.randn(count, width)


@pytest.mark.parametrize("inputs", [lopsided, correlated])
def test_fitting_beats_llama_cpps_rounding_of_the_same_size_on_new_inputs(inputs):
    layer = nn.Linear(256, 64, bias=False).requires_grad_(False)
    seen, new = inputs(1000, 256).split(500)
    ours, kind = fitted(layer, seen), gguf.GGMLQuantizationType.Q4_1
    theirs = gguf.quants.quantize(layer.weight.numpy(), kind)
    assert len(Matrix((ours,), 4).pack()) == theirs.nbytes
    mark = kept(layer, torch.from_numpy(gguf.quants.dequantize(theirs, kind)), new) + 4
    assert kept(layer, ours.values(CPU), new) > mark
    assert kept(layer, fitted(layer, seen.roll(1, 1)).values(CPU), new) < mark - 2  # Fitted to the wrong inputs.


def test_a_convolution_is_fitted_in_the_order_of_its_stored_weights():
    layer = nn.Conv2d(42, 32, 3, stride=2, padding=1, bias=False).requires_grad_(False)
    seen, new = lopsided(8 * 15 * 15, 42).view(8, 15, 15, 42).movedim(3, 1).split(4)
    assert (
        kept(layer, fitted(layer, seen).values(CPU), new) > kept(layer, nearest(layer.weight, 4).values(CPU), new) + 4
    )


@pytest.mark.parametrize("x", [torch.zeros(3, 64), torch.ones(1, 64) * 1e15, torch.eye(64)[:1]])
def test_inputs_that_say_little_leave_no_weight_far_off(x):
    layer = nn.Linear(64, 32).requires_grad_(False)
    layer.weight[0], layer.weight[1] = 0, 0.1
    assert (fitted(layer, x).values(CPU) - layer.weight).abs().max() < 0.04  # Two steps and a half.


@pytest.mark.browser
def test_the_kernels_have_the_fitted_values_in_merged_split_and_mixed_layers(tmp_path):
    def network(image, first, second, third, wide, x):
        tokens = image(x).flatten(2).transpose(1, 2)
        return wide(first(tokens) * second(tokens) + third(tokens))

    layers = [nn.Conv2d(18, 40, 3), *(nn.Linear(40, 44) for _ in range(3)), nn.Linear(44, 602)]
    stage = stage_of(network, *layers, x=lopsided(12, 18).T.reshape(1, 18, 3, 4))
    with watching(layers, passes=1) as seen:
        stage.run()
    depths = zip(layers, (4, 4, 4, 8, 4), strict=True)
    rounding = {address(layer.weight): fit(layer.weight, seen[layer].moments(), bits) for layer, bits in depths}
    with Bench.open(tmp_path) as bench:
        compiled = bench.compile(stage, rounding, limit=12_000)
        found = bench.run(compiled)
    shaders, dispatches = compiled["program"]["shaders"], compiled["program"]["dispatches"]
    assert sum("product" in shaders[each["shader"]]["libraries"] for each in dispatches) == 5  # Two joined, one cut.
    assert decibels(found, stage.run()["y"]) < 40
    round_weights(stage.module, rounding)
    assert decibels(found, stage.run()["y"]) > 100


@pytest.mark.parametrize("massive", [(0, slice(None)), (slice(None), 7), (0, 7)])
def test_a_massive_token_or_feature_does_not_flatter_the_measure(massive):
    exact, error = torch.randn(50, 64), 0.1 * torch.randn(50, 64)
    exact[massive] = 3000
    assert decibels((exact + error).flatten(), exact.flatten()) > 50
    assert calibration.decibels(relative_errors(exact + error, exact)) == pytest.approx(20, abs=0.5)


def test_padding_is_scored_apart_from_the_prompt(models):
    encoder = open_model(models("sd15")).text.encoders[0].load(Placement(CPU, torch.float32))
    scoring = TextCalibration(text_stage("text", encoder), (), ["a"])
    exact = scoring.held_out()
    exact.outputs["hidden"][0, 1] *= -1  # Its one word.
    assert scoring.decibels(exact) < 4


def test_each_layer_is_blamed_for_what_its_rounding_alone_does():
    layers = [nn.Linear(32, 32) for _ in range(3)]
    stage = stage_of(lambda a, b, c, x: c(a(x).tanh()) + 10 * b(x), *layers, x=(400, 32))
    quantized, exact = {layer: nearest(layer.weight, 4) for layer in layers}, stage.run()["y"]
    errors = blame(quantized, lambda: [stage.call(stage.module, stage.inputs)["y"]], CPU)
    for layer in layers:
        with rounded_as({layer: quantized[layer]}):
            assert errors[layer] == pytest.approx(float((stage.run()["y"] - exact).square().sum()), rel=0.2)


@pytest.mark.parametrize("name", ["sdxl", "flux2-dev"])  # Two encoders, and one that pads on the left.
def test_networks_in_float16_are_fitted_within_their_share(models, monkeypatch, name):
    monkeypatch.setattr(calibration, "LARGE_PARAMETERS", 0)
    monkeypatch.setattr(quantization, "GOAL_DECIBELS", 99)
    family, half = open_model(models(name)), Placement(CPU, torch.float16)
    quantizer = Quantizer(family, Depths(4))
    stages = [text_stage(spec.files.folder, spec.load(half)) for spec in family.text.encoders]
    for stage in (*stages, denoiser_stage(family, family.load_denoiser(half), (64, 64))):
        compute_in_float32(stage.module)
        quantizer.rounding(stage)
        outcome = quantizer.outcomes[stage.name]
        assert outcome.layers[8] and 10 < outcome.decibels < 90
        assert 0 < outcome.added_bytes <= outcome.role.share * Depths(4).least_bytes(family)


def test_held_out_prompts_are_never_fitted_to():
    fitting, held_out = choose_prompts(["ohwx"], [HELD_OUT[0], "ohwx on a bus"])
    assert {"a photo of ohwx", "ohwx on a bus", ""} <= set(fitting[:4])
    assert set(fitting).isdisjoint(held_out) and any("ohwx" in each for each in held_out)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model"))


def banks(site, network):
    return sum(part["bytes"] for bank in webgpu.manifest(site)["networks"][network]["banks"] for part in bank)


def test_a_network_has_the_bits_that_it_is_given_and_the_summary_counts_what_more_cost(model, tmp_path, monkeypatch):
    def export(name, **bits):
        return latentsmith.export(model, to="webgpu", out=tmp_path / name, size=16, no_verify=True, **bits)

    monkeypatch.setattr(quantization, "GOAL_DECIBELS", 60)
    monkeypatch.setattr(networks, "FLOAT32_PARAMETERS", 0)  # Held in float16, as a large model is.
    chosen, again = export("chosen", bits=4), export("again", bits=4)
    given = export("given", text_encoder_bits=4, denoiser_bits=4)
    assert webgpu.manifest(tmp_path / "chosen") == webgpu.manifest(tmp_path / "again")
    assert again["lost_too_much"] == []
    for name in ("text_encoder", "denoiser"):
        more, least = chosen["quantized"][name], given["quantized"][name]
        assert "8" in more["layers"] and "8" not in least["layers"] and not least["added_bytes"]
        assert chosen["quantized_db"][name] > given["quantized_db"][name]
        on_disk = banks(tmp_path / "chosen", name) - banks(tmp_path / "given", name)
        assert on_disk == more["added_bytes"] == more["bytes"] - least["bytes"]


def test_an_export_that_has_lost_too_much_says_what_to_try(cli, model, tmp_path, monkeypatch):
    def spoil(tensors):
        """One huge weight in each group, for an input that is always zero, so that the others have one level."""
        [key] = [key for key in tensors if key.endswith("mlp.fc2.weight")]
        tensors[key] *= 100
        tensors[key][:, 0], tensors[key.replace("fc2.weight", "fc1.bias")][0] = 6e4, -1e3
        return tensors

    def tokenize(self, captions, original=TextEncoder.tokenize):
        read.update(captions)
        return original(self, captions)

    spoilt, read = stock.copy(model, tmp_path / "model"), set()
    stock.edit_weights(spoilt / "text_encoder", spoil)
    monkeypatch.setattr(TextEncoder, "tokenize", tokenize)
    flags = ["--to", "webgpu", "--size", "16", "--no-verify", "--json", "--trigger", "ohwx", "--example", "ohwx, wet"]
    done = cli("export", spoilt, "--out", tmp_path / "site", "--text-encoder-bits", "4", *flags)
    assert done.code == 0 and done.json["lost_too_much"] == [*done.json["quantized"]] == ["text_encoder"]
    assert all(words in " ".join(done.err.split()) for words in ("has lost too much", "Try --text-encoder-bits 8"))
    assert {"a photo of ohwx", "ohwx, wet"} <= read
    refused = cli("export", spoilt, "--out", tmp_path / "site", "--denoiser-bits", "0", *flags)
    assert refused.code == 2 and "--denoiser-bits" in refused.err
