"""Which processor a Core ML export is made for, and whether it stays within float16 there."""

import shutil

import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from support import packages, stock

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.coreml import packager, ranges, runner
from latentsmith.exporters.coreml.options import resolve_options
from latentsmith.exporters.settings import CoreMLSettings
from latentsmith.models.registry import open_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graphs_are_traced_once")]
GPU, ANE = "original", "split-einsum"


@pytest.fixture
def model(tmp_path_factory, tmp_path):
    return stock.copy(packages.minimal(tmp_path_factory), tmp_path / "model")


def test_a_unet_alone_needs_no_tokenizer(model, tmp_path):
    shutil.rmtree(model / "tokenizer")
    assert latentsmith.export(model, to="coreml", out=tmp_path / "unet", components="unet")["verified"]
    with pytest.raises(LatentsmithError, match="tokenizer"):
        latentsmith.export(model, to="coreml", out=tmp_path / "text", components="unet,text-encoder")


def scale(folder, start, factor):
    stock.edit_weights(
        folder, lambda weights: weights | {k: v * factor for k, v in weights.items() if k.startswith(start)}
    )


@pytest.mark.parametrize(
    ("name", "settings", "form"),
    [
        ("sd15", {"size": "512"}, ANE),  # These three are the rows of Apple's table of benchmarks.
        ("sdxl", {"size": "768", "bits": 4}, ANE),
        ("sdxl", {"size": "1024"}, GPU),
        ("sdxl", {"size": "1024", "bits": 6}, GPU),
        ("sdxl", {"size": "768"}, GPU),
        ("sdxl", {"size": "768", "chunks": True}, ANE),
        ("sd15", {"size": ["512", "512x768"]}, GPU),
        ("sd15", {"size": "512", "dtype": "float32"}, GPU),
        ("klein", {"size": "512", "bits": 4}, GPU),
        ("klein", {"device": "ane"}, ANE),
        ("sd15", {"size": "512", "device": "gpu"}, GPU),
        ("sd15", {"size": "512", "device": "cpu"}, ANE),
        ("sd15", {"device": "gpu", "attention": "split-einsum-v2"}, "split-einsum-v2"),
    ],
)
def test_the_form_follows_the_model_the_size_and_the_device(models, name, settings, form):
    assert resolve_options(open_model(models(name)), CoreMLSettings(**settings)).attention == form


def test_it_says_what_it_chose_and_what_mochi_will_not_do(cli, model, tmp_path):
    def said(*flags):
        return cli("export", model, "--to", "coreml", "--out", tmp_path / "out", "--no-verify", *flags).err

    assert "for the Neural Engine. For the GPU, give --device gpu" in said("--components", "tokenizer")
    assert "choose the GPU for original" in said("--components", "tokenizer", "--device", "ane", "--attention", GPU)
    assert "will run on the CPU" in said("--components", "tokenizer", "--attention", ANE, "--dtype", "float32")
    assert "only to a model with a vae_encoder" in said("--components", "unet", "--controlnet-inputs")


def test_each_network_is_measured_on_what_the_one_before_gives(model, tmp_path, monkeypatch):
    """The reference is stock diffusers, drawing the same image."""
    seen, run = [], ranges.RangeEvaluator.__call__
    monkeypatch.setattr(ranges.RangeEvaluator, "__call__", lambda self, given: seen.append(given) or run(self, given))
    summary = latentsmith.export(model, to="coreml", out=tmp_path / "out")
    guidance = open_model(model).defaults.guidance
    expected = stock.draw(stock.load(model), ranges.EXAMPLE_PROMPT, size=(16, 16), steps=3, guidance=guidance)
    assert stock.psnr(VaeImageProcessor().postprocess(seen[-1]["x"])[0], expected) > 45
    again = latentsmith.verify(tmp_path / "out")
    assert [stage["float16_range"] for stage in again["stages"]] == [
        each["float16_range"] for each in summary["stages"]
    ]
    assert all(stage["float16_range"]["headroom"] > 2 for stage in summary["stages"])


def test_an_overflow_that_only_a_real_image_causes_is_found_on_a_mac_too(model, tmp_path, monkeypatch):
    """This UNet's latents end far larger than the noise that the decoder is checked on."""
    packages.pretend_to_be_a_mac(monkeypatch)
    scale(model / "vae", "post_quant_conv.", 2500)
    assert latentsmith.export(model, to="coreml", out=tmp_path / "noise", components="vae_decoder")["verified"]
    with pytest.raises(LatentsmithError, match="vae_decoder overflows float16 in post_quant_conv, which reaches"):
        latentsmith.export(model, to="coreml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    latentsmith.export(model, to="coreml", out=tmp_path / "out", no_verify=True)
    with pytest.raises(LatentsmithError, match="overflows float16 in post_quant_conv"):
        latentsmith.verify(tmp_path / "out")


def test_a_network_with_loud_groups_is_scaled_to_fit(model, tmp_path, monkeypatch):
    scale(model / "vae", "decoder.conv_in.", 500)
    options = {"to": "coreml", "components": "vae_decoder"}
    assert latentsmith.export(model, out=tmp_path / "out", **options)["verified"]
    inputs = packages.random_inputs(path := packages.find(tmp_path / "out", "vae_decoder"))
    with torch.no_grad():
        expected = stock.load(model).vae.decode(inputs["z"].float()).sample
    assert packages.decibels(packages.run(inputs, path)["image"], expected) >= packages.PASS_DB
    if runner.has_core_ml():
        return  # Whether Core ML holds the squares in float16 is not known.
    monkeypatch.setattr(packager, "lack_of_memory", lambda *_: "There is none.")
    with pytest.raises(LatentsmithError, match="overflows, first in square"):
        latentsmith.export(model, out=tmp_path / "unscaled", **options)
    latentsmith.export(model, to="coreml", out=tmp_path / "unscaled", no_verify=True)
    with pytest.raises(LatentsmithError, match="Export it without --no-verify"):
        latentsmith.sample(tmp_path / "unscaled", "a fox", steps=1)
