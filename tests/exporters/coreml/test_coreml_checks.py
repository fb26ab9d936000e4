"""What the Core ML exporter refuses, reuses and catches."""

import json
import math
import os
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import packages, stock
from support.loras import TEXT_LORA, UNET_LORA, fused
from support.packages import contents, decibels, find, random_inputs, run, stock_prediction
from support.single_files import plain_tensors, saved
from torch import nn

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.common.capture import Stage
from latentsmith.exporters.coreml import packager, runner, sensitivity, verification
from latentsmith.exporters.coreml.mil import lowering, package, quiet_coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.options import CoreMLOptions
from latentsmith.exporters.coreml.palettes import as_stored, palettizable
from latentsmith.exporters.coreml.parts import own_parts
from latentsmith.files.tensor_files import LazyTensor
from latentsmith.models.registry import ALIASES, open_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graphs_are_traced_once")]
UNET, TEXT = {"components": "unet"}, {"components": "text_encoder"}


@pytest.fixture
def minimal(tmp_path_factory):
    return packages.minimal(tmp_path_factory)


@pytest.fixture
def export(minimal, tmp_path):
    def write(model=None, **options):
        return latentsmith.export(model or minimal, to="coreml", out=tmp_path / "out", **options)

    return write


@pytest.fixture
def no_conversion(monkeypatch):
    monkeypatch.setattr(packager.Packager, "write", lambda *_: pytest.fail("it began to convert"))


REFUSED = [
    ("sd15", ["--bits", 3], "--bits takes 2, 4, 6, 8, 16, not 3"),
    ("sd15", ["--bits", 0], "not 0"),
    ("sd15", ["--bits", 6, "--target-psnr", 40], "not both"),
    ("sd15", ["--target-psnr", "nan"], "--target-psnr nan: it should be a finite number"),
    ("sd15", ["--target-psnr", 0], "greater than 0"),
    ("sd15", ["--batch-size", 0], "from 1 to 64"),
    ("sd15", ["--size", "64x2048", "--size", "2048x2112"], "at most the pixels of 2048x2048, and 2048x2112 has more"),
    ("sd15", ["--size", "64x64", "--size", "72x128"], "Try 64x128 in place of 72x128"),
    ("sd15", ["--size", "wide"], "WIDTHxHEIGHT"),
    ("klein", ["--size", "72x64"], "multiples of 16"),
    ("sd15", ["--components", "unet", "vae_decodr"], "Did you mean 'vae_decoder'"),
    ("sd15", ["--components", "text_encoder_2"], "takes text_encoder, unet, vae_decoder, vae_encoder, tokenizer"),
    ("sd15", ["--components", "vae-decoder", "--chunks"], "leaves it out"),
    ("sd15", ["--layout", "comfy", "--chunks"], "loads no chunks"),
    ("sd15", ["--layout", "comfy", "--compile"], "only --layout apple is compiled"),
    ("sd15", ["--dtype", "bfloat16"], "takes float16, float32"),
    ("sd15", ["--device", "cuda"], "takes gpu, ane (the Neural Engine) or cpu, not cuda"),
    ("sd15", ["--device", "ane", "--dtype", "float32"], "takes no float32"),
    ("sd15", ["--controlnet", "."], "is not one"),
    ("klein", ["--controlnet-inputs"], "are for UNets"),
    ("flux1-schnell", [], "cannot be exported to Core ML"),
    ("flux2-dev", [], "cannot be exported to Core ML"),
]


@pytest.mark.parametrize(("name", "flags", "message"), REFUSED)
def test_mistakes_are_refused_before_any_work(cli, models, tmp_path, no_conversion, name, flags, message):
    done = cli("export", models(name), "--to", "coreml", "--out", tmp_path / "out", *flags)
    assert done.code == 2 and message in done.err and not list(tmp_path.iterdir())


def test_options_are_checked_in_python_too_and_other_targets_take_none(export, models, tmp_path, no_conversion):
    with pytest.raises(LatentsmithError, match="Did you mean 'split-einsum'"):
        export(attention="SPLIT_EINSUM")
    with pytest.raises(LatentsmithError, match="--chunks does not apply"):
        latentsmith.export(models("sd15"), to="diffusers", out=tmp_path / "out", chunks=True)
    with pytest.raises(LatentsmithError, match=r"the folder that will hold the packages, not a package\. Try unet\."):
        latentsmith.export(models("sd15"), to="coreml", out=tmp_path / "unet.mlpackage")


def test_without_coremltools_each_command_says_what_to_install(export, cli, tmp_path, monkeypatch):
    export(**TEXT)
    monkeypatch.setattr("latentsmith.extras.find_spec", lambda name: name != "coremltools" or None)
    quiet_coremltools.coremltools.cache_clear()
    for command in (
        ["export", "starter", "--to", "coreml", "--out", tmp_path / "other", "--size", "wide"],  # That comes later.
        ["verify", tmp_path / "out"],
        ["sample", tmp_path / "out", "--prompt", "a fox", "--out", tmp_path / "a.png"],
    ):
        done = cli(*command)
        assert done.code == 2 and done.err.startswith("Error: Core ML needs coremltools") and "[coreml]" in done.err


def test_a_downloaded_checkpoint_and_two_loras_convert_with_no_librarys_warnings(minimal, hub, tmp_path):
    hub.models[ALIASES["sd15"]] = minimal  # It lends the tokenizer.
    saved(plain_tensors(minimal, tmp_path), tmp_path / "Rêve v8.safetensors")
    saved(UNET_LORA, tmp_path / "é style.safetensors"), saved(TEXT_LORA, tmp_path / "b.safetensors")
    flags = ["--lora", "é style.safetensors:0.8", "--lora", "b.safetensors", "--size", "32x16", "--bits", "6", "--json"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "latentsmith",
            "export",
            "Rêve v8.safetensors",
            "--to",
            "coreml",
            "--out",
            "Mon modèle",
            *flags,
        ],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "downloads")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and json.loads(done.stdout)["verified"], done.stderr
    verbs = "Using|Applying|Converting|Writing|Checking|Downloading"
    ours = rf"({verbs}|The packages|.* has no tokenizer,|The .* matches PyTorch) .*"
    assert [line for line in done.stderr.splitlines() if not re.fullmatch(ours, line)] == []
    assert (tmp_path / "Mon modèle/Stable_Diffusion_version_Rêve v8_unet.mlpackage").is_dir()
    loras = (tmp_path / "é style.safetensors", 0.8), (tmp_path / "b.safetensors", 1.0)
    image = latentsmith.sample(tmp_path / "Mon modèle", "a fox", steps=2, guidance=3.0)
    with_them, without = (
        stock.draw(each, "a fox", size=(32, 16), steps=2) for each in (fused(minimal, *loras), stock.load(minimal))
    )
    assert stock.psnr(image, with_them) >= 52 > stock.psnr(image, without)


def test_an_export_is_reused_only_when_its_inputs_are_the_same(export, minimal, tmp_path):
    model, lora = stock.copy(minimal, tmp_path / "model"), saved(TEXT_LORA, tmp_path / "a.safetensors")

    def is_reused(strength=1.0, **options):
        return export(model, lora=(lora, strength), **TEXT, **options)["reused"]

    assert not is_reused(no_verify=True)
    stamp = next((tmp_path / "out").rglob("weight.bin")).stat()
    assert is_reused() and is_reused() and next((tmp_path / "out").rglob("weight.bin")).stat().st_ino == stamp.st_ino
    assert not is_reused(0.5) and not is_reused() and not is_reused(dtype="float32") and not is_reused()
    changes = [
        lambda: saved({key: each * 2 for key, each in TEXT_LORA.items()}, lora),
        lambda: stock.edit_weights(model / "text_encoder", lambda weights: {k: -v for k, v in weights.items()}),
        lambda: stock.edit_json(model / "scheduler/scheduler_config.json", beta_end=0.02),
        lambda: os.truncate(next((tmp_path / "out").rglob("weight.bin")), 100),
        lambda: (tmp_path / "out/vocab.json").unlink(),
        lambda: next((tmp_path / "out").rglob("Manifest.json")).unlink(),
    ]
    for change in changes:
        change()
        assert not is_reused() and is_reused()


def test_a_failed_export_leaves_the_old_one_and_nothing_else_is_replaced(export, tmp_path, monkeypatch):
    export(**TEXT)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(packager, "write_package", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            export(**TEXT, dtype="float32")
    assert contents(tmp_path) == before
    for litter in (".DS_Store", "._vocab.json", "checks/Thumbs.db"):
        (tmp_path / "out" / litter).touch()
    assert not export(**TEXT, bits=8)["reused"] and not export(**TEXT)["reused"]
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(LatentsmithError, match="is not just an earlier export"):
        export(**TEXT, dtype="float32")
    assert export(**TEXT)["reused"] and (tmp_path / "out/notes.txt").exists()


def without_values(attend):
    """Cross-attention gives nothing: the fault that passes Apple's mark of 35 dB."""

    def faulty(builder, form, qkv, bias, scale):
        query, key, value = qkv
        zeros = value._replace(data=torch.zeros(value.shape, dtype=value.dtype))
        return attend(builder, form, [query, key, zeros if key.shape[2] == 77 else value], bias, scale)

    return faulty


def with_one_wrong_layer(stored):
    def faulty(program, bits):
        for name, weight in stored(program, bits):
            yield name, -weight if name == "mid_block.attentions.0.proj_out.weight" else weight

    return faulty


FAULTS = {
    "no text": (lowering, "attend", without_values, {}),
    "one wrong layer": (packager, "_stored", with_one_wrong_layer, {}),
    "swapped indices": (package, "pack", lambda pack: lambda indices, bits: pack(indices ^ 1, bits), {"bits": 6}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_check_and_leaves_nothing(export, tmp_path, monkeypatch, fault):
    module, name, spoil, options = FAULTS[fault]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    with pytest.raises(LatentsmithError, match=r"The unet at 16x16 matches PyTorch to [\d.]+ dB"):
        export(**UNET, **options)
    assert not list(tmp_path.iterdir())


def test_an_overflow_is_named_and_float32_mends_it(export, minimal, tmp_path):
    model = stock.copy(minimal, tmp_path / "model")
    stock.edit_weights(model / "vae", lambda w: w | {"decoder.conv_in.weight": w["decoder.conv_in.weight"] * 1e5})
    with pytest.raises(LatentsmithError, match=r"overflows float16 in decoder\.conv_in, which .*--dtype float32"):
        export(model, components="vae_decoder")
    export(model, components="vae_decoder", no_verify=True)
    if not runner.has_core_ml():  # Core ML does not say where it overflows.
        with pytest.raises(LatentsmithError, match=r"overflows, first in conv_\w+ \(decoder_conv_in_"):
            latentsmith.verify(tmp_path / "out")
    assert export(model, components="vae_decoder", dtype="float32")["verified"]
    assert packages.signature(find(tmp_path / "out", "vae_decoder"))[0][0][1] == torch.float16
    stock.edit_weights(model / "vae", lambda w: w | {"decoder.conv_in.weight": w["decoder.conv_in.weight"] * 1e3})
    with pytest.raises(LatentsmithError, match=r"decoder\.conv_in\.weight has values that are not finite in a package"):
        export(model, components="vae_decoder", no_verify=True)


@pytest.mark.parametrize("is_mended", [False, True])
def test_another_vae_for_sdxl_takes_float16_and_computes_in_it_only_if_it_can(export, models, tmp_path, is_mended):
    vae = stock.copy(models("sdxl") / "vae", tmp_path / "vae")
    stock.edit_json(vae / "config.json", force_upcast=not is_mended)
    export(models("sdxl"), vae=vae, components="vae_decoder", no_verify=True)
    program = read_package(find(tmp_path / "out", "vae_decoder"))
    assert program.inputs[0].dtype == torch.float16
    assert {each.dtype for each in program.weights.values()} == {torch.float16 if is_mended else torch.float32}


def test_a_large_unchecked_export_says_how_to_check_it(export, tmp_path, monkeypatch):
    monkeypatch.setattr(packager, "QUICK_MULTIPLICATIONS", 0)
    assert not export(**TEXT, no_verify=True)["verified"]
    with pytest.raises(LatentsmithError, match="export it again without that flag"):
        latentsmith.verify(tmp_path / "out")
    again = export(**TEXT)
    assert again["verified"] and not again["reused"]


def test_sample_refuses_what_packages_cannot_do(export, tmp_path):
    export(**TEXT)
    with pytest.raises(LatentsmithError, match="cannot generate images: it has no unet, vae_decoder"):
        latentsmith.sample(tmp_path / "out", "a fox")
    with pytest.raises(LatentsmithError, match="--lora does not apply to a Core ML export"):
        latentsmith.sample(tmp_path / "out", "a fox", lora="a.safetensors")


def test_a_target_psnr_is_met_with_fewer_bytes_than_any_one_depth(export, models, tmp_path):
    model = models("klein")

    def measured(**options):
        summary, path = (
            export(model, components="transformer", size="64", **options),
            find(tmp_path / "out", "transformer"),
        )
        depths = {op.lut.shape[0] for op in packages.operations(path) if op.op_type == "constexpr_lut_to_dense"}
        inputs = random_inputs(path)
        unseen = decibels(run(inputs, path)["noise_pred"], stock_prediction(stock.load(model), inputs))
        return summary["stages"][0]["quantized_db"], unseen, summary["packages"][0]["bits_per_weight"], depths

    target, _, uniform, _ = measured(bits=6)
    reached, unseen, mixed, depths = measured(target_psnr=target)
    assert target <= reached <= target + 2 and unseen >= target - 2 and mixed < uniform - 0.5 and len(depths) >= 3


def test_a_target_psnr_is_met_by_each_network_or_refused_before_its_layers_are_measured(export, monkeypatch):
    summary = export(components="text_encoder,unet", target_psnr=45)
    assert [stage["quantized_db"] >= 45 for stage in summary["stages"]] == [True, True]
    monkeypatch.setattr(packager, "measure_layers", lambda *_: pytest.fail("it measured them"))
    with pytest.raises(LatentsmithError, match=r"reaches \d\d\.\d dB with no palettes at all"):
        export(components="text_encoder,unet", target_psnr=120)


def test_one_backward_pass_predicts_what_palettizing_each_layer_costs(models):
    options = CoreMLOptions(((64, 64),), 1, "original", "apple", 16, None, False, False, "float16")
    part = own_parts(open_model(models("klein")), options)[1]
    inputs = part.inputs((64, 64))
    layers, exact = palettizable(part.translate(inputs)), part.reference(inputs).run()
    errors, misses = sensitivity.measure_layers(part, inputs, layers), []
    for name, lazy in ((name, part.weights[name]) for name in layers):
        weights = part.weights | {name: lazy._replace(read=lambda lazy=lazy: as_stored(lazy.read(), 4))}
        actual = decibels(part.reference(inputs, weights).run()["noise_pred"], exact["noise_pred"])
        misses.append((actual, -10 * torch.tensor(errors[name][4]).log10() - actual))
    actual, missed = torch.tensor(misses).T
    assert actual.max() - actual.min() > 60
    assert missed.abs().max() < 6 and missed.abs().mean() < 1.5  # One bit is worth 6 dB.


def test_layers_are_ranked_by_the_other_tokens_where_the_first_is_huge():
    """The `sink` layer makes only the first token, and the `rest` layer the others. Each is scored by its own peak."""
    generator, names = torch.Generator().manual_seed(0), ("sink", "rest")
    values = {name: torch.randn(64, 64, generator=generator) for name in names}
    inputs = {"x": torch.randn(1, 32, 64, generator=generator)}

    def reference(inputs, weights):
        def call(_, given):
            sink = 1e4 * (given["x"][:, :1] @ weights["sink"].read().T)
            return {"hidden_embeds": torch.cat([sink, given["x"][:, 1:] @ weights["rest"].read().T], 1)}

        return Stage("text", nn.Module(), call, inputs)

    weights = {name: LazyTensor(each.shape, each.dtype, each.clone) for name, each in values.items()}
    errors = sensitivity.measure_layers(SimpleNamespace(weights=weights, reference=reference), inputs, weights)
    for name in names:
        changed = weights | {name: weights[name]._replace(read=partial(as_stored, values[name], 4))}
        actual = verification.decibels(reference(inputs, changed).run(), reference(inputs, weights).run())
        assert abs(-10 * math.log10(errors[name][4]) - actual) < 3, name


def test_a_huge_first_token_does_not_hide_the_others():
    wanted = torch.ones(1, 8, 4)
    wanted[:, 0] = 1e4
    assert verification.decibels({"hidden_embeds": wanted * (wanted > 1)}, {"hidden_embeds": wanted}) == 0


def test_fewer_components_do_not_remove_the_others_and_a_link_stays_a_link(minimal, tmp_path):
    def export(out, components, **options):
        latentsmith.export(minimal, to="coreml", out=out, components=components, no_verify=True, **options)

    export(tmp_path / "real", "text_encoder")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with pytest.raises(LatentsmithError, match="would lose its text_encoder"):
        export(tmp_path / "link", "vae_decoder")
    export(tmp_path / "link", "text_encoder", bits=8)
    assert (tmp_path / "link").is_symlink() and '"bits": 8' in (tmp_path / "real/coreml.json").read_text()


def test_any_number_of_loras_fits_in_the_name_of_a_package(export, tmp_path):
    loras = [saved(UNET_LORA, tmp_path / f"{n} {'ü' * 60}.safetensors") for n in range(3)]
    [package] = export(lora=loras, layout="comfy", components="unet", no_verify=True)["packages"]
    assert package["path"].startswith("minimal_0_üü") and package["path"].endswith("_1x16x16_se_unet.mlpackage")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_model_whose_name_is_not_utf8(export, minimal, tmp_path):
    [package] = export(stock.copy(minimal, tmp_path / os.fsdecode(b"caf\xe9")), **TEXT)["packages"]
    assert "_caf__text_encoder" in package["path"] and latentsmith.verify(tmp_path / "out")["verified"]
