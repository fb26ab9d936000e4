"""What the Core ML exporter refuses, reuses and catches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import packages, stock
from support.packages import decibels, find, random_inputs, run, stock_prediction
from support.single_files import saved
from test_export import LORAS

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.coreml import building, compiling, running, sensitivity, verification
from latentsmith.exporters.coreml.mil import library, operators, package
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.reading import read_package
from latentsmith.exporters.coreml.options import Options
from latentsmith.exporters.coreml.palettes import as_stored, palettizable
from latentsmith.exporters.coreml.parts import own_parts
from latentsmith.families.registry import open_model

pytestmark = pytest.mark.usefixtures("graphs_are_traced_once")
SIZE = "320x128"  # As in test_coreml.py, whose graphs can then be used again.
UNET = {"components": "unet", "controlnet_inputs": True, "size": SIZE}
TEXT = {"components": "text_encoder"}


@pytest.fixture
def export(models, tmp_path):
    def write(model=None, **options):
        return latentsmith.export(model or models("sd15"), to="coreml", out=tmp_path / "out", **options)

    return write


@pytest.fixture
def no_conversion(monkeypatch):
    monkeypatch.setattr(building.Packager, "add", lambda *_: pytest.fail("it began to convert"))


def contents(folder):
    """coremltools rewrites a package's own manifest whenever it opens one."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "Manifest.json"}


REFUSED = [
    ("sd15", ["--bits", 3], "--bits takes 2, 4, 6, 8, 16, not 3"),
    ("sd15", ["--bits", 0], "not 0"),
    ("sd15", ["--bits", 6, "--target-psnr", 40], "not both"),
    ("sd15", ["--target-psnr", "nan"], "decibels above 0"),
    ("sd15", ["--batch-size", 0], "from 1 to 64"),
    ("sd15", ["--size", "64x64", "--size", "72x128"], "Try 64x128 in place of 72x128"),
    ("sd15", ["--size", "wide"], "WIDTHxHEIGHT"),
    ("klein", ["--size", "72x64"], "multiples of 16"),
    ("sd15", ["--components", "unet", "vae_decodr"], "Did you mean 'vae_decoder'"),
    ("sd15", ["--components", "text_encoder_2"], "takes text_encoder, unet, vae_decoder, vae_encoder, tokenizer"),
    ("sd15", ["--components", "vae-decoder", "--chunks"], "leaves it out"),
    ("sd15", ["--layout", "comfy", "--chunks"], "loads no chunks"),
    ("sd15", ["--layout", "comfy", "--compile"], "only --layout apple is compiled"),
    ("sd15", ["--dtype", "bfloat16"], "takes float16, float32"),
    ("sd15", ["--device", "cuda"], "can only be cpu"),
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


def test_without_coremltools_it_says_what_to_install(export, monkeypatch, no_conversion):
    monkeypatch.setattr("latentsmith.runtime.extras.find_spec", lambda name: name != "coremltools" or None)
    library.coremltools.cache_clear()
    with pytest.raises(LatentsmithError, match=r"pip install '.\[coreml\]'"):
        export()


def test_the_command_shows_no_librarys_warnings(models, tmp_path):
    flags = ["--to", "coreml", "--out", "out", "--components", "text_encoder", "--json"]
    command = [sys.executable, "-m", "latentsmith", "export", models("sd15"), *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["verified"] and " dB." in done.stderr
    ours = ("Converting", "Writing", "Checking", "The packages", "The text_encoder matches PyTorch to")
    assert all(line.startswith(ours) for line in done.stderr.splitlines())


def test_an_export_is_reused_only_when_its_inputs_are_the_same(export, models, tmp_path):
    model, lora = stock.copy(models("sd15"), tmp_path / "model"), saved(LORAS["sd15"], tmp_path / "a.safetensors")

    def is_reused(strength=1.0, **options):
        return export(model, lora=(lora, strength), **TEXT, **options)["reused"]

    assert not is_reused(no_verify=True)
    stamp = next((tmp_path / "out").rglob("weight.bin")).stat()
    assert is_reused() and is_reused() and next((tmp_path / "out").rglob("weight.bin")).stat().st_ino == stamp.st_ino
    assert not is_reused(0.5) and not is_reused() and not is_reused(dtype="float32") and not is_reused()
    changes = [
        lambda: saved({key: each * 2 for key, each in LORAS["sd15"].items()}, lora),
        lambda: stock.edit_weights(model / "text_encoder", lambda weights: {k: -v for k, v in weights.items()}),
        lambda: stock.edit_json(model / "scheduler/scheduler_config.json", beta_end=0.02),
        lambda: os.truncate(next((tmp_path / "out").rglob("weight.bin")), 100),
        lambda: (tmp_path / "out/vocab.json").unlink(),
    ]
    for change in changes:
        change()
        assert not is_reused() and is_reused()


def test_a_failed_export_leaves_the_old_one_and_nothing_else_is_replaced(export, tmp_path, monkeypatch):
    export(**TEXT)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(building, "write_package", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            export(**TEXT, dtype="float32")
    assert contents(tmp_path) == before
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(LatentsmithError, match="is not just an earlier export"):
        export(**TEXT, dtype="float32")
    assert export(**TEXT)["reused"] and (tmp_path / "out/notes.txt").exists()


def without_values(attend):
    """Cross-attention gives nothing: the fault that passes Apple's mark of 35 dB."""

    def faulty(builder, form, query, key, value, bias, scale):
        zeros = value._replace(data=torch.zeros(value.shape, dtype=value.dtype))
        return attend(builder, form, query, key, zeros if key.shape[2] == 77 else value, bias, scale)

    return faulty


def with_one_wrong_layer(stored):
    def faulty(program, bits):
        for name, weight in stored(program, bits):
            yield name, -weight if name == "up_blocks.3.attentions.0.proj_out.weight" else weight

    return faulty


FAULTS = {
    "no text": (operators, "attend", without_values, {}),
    "one wrong layer": (building, "_stored", with_one_wrong_layer, {}),
    "swapped indices": (package, "pack", lambda pack: lambda indices, bits: pack(indices ^ 1, bits), {"bits": 6}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_check_and_leaves_nothing(export, tmp_path, monkeypatch, fault):
    module, name, spoil, options = FAULTS[fault]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    with pytest.raises(LatentsmithError, match=r"The unet at 320x128 matches PyTorch to [\d.]+ dB"):
        export(**UNET, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(running.has_core_ml(), reason="Core ML does not say where it overflows")
def test_an_overflow_is_named_and_float32_mends_it(export, models, tmp_path):
    model = stock.copy(models("sd15"), tmp_path / "model")
    stock.edit_weights(model / "vae", lambda w: w | {"decoder.conv_in.weight": w["decoder.conv_in.weight"] * 1e5})
    with pytest.raises(LatentsmithError, match=r"overflows, first in conv_\w+ \(decoder_conv_in_.*--dtype float32"):
        export(model, components="vae_decoder")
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


def overwrite(path, start, data):
    with path.open("rb+") as stream:
        stream.seek(start)
        stream.write(data)


def replace_in(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "matches PyTorch to": lambda out: overwrite(next(out.rglob("weight.bin")), 128, bytes(30000)),
    "not as they were written": lambda out: overwrite(next(out.rglob("weight.bin")), 128, b"\1\1"),  # An unused token.
    "cut short": lambda out: os.truncate(next(out.rglob("weight.bin")), 40000),
    "is damaged, or was changed": lambda out: os.truncate(next(out.rglob("model.mlmodel")), 3000),
    "Cannot read": lambda out: shutil.rmtree(find(out, "text_encoder")),
    "coreml.json is damaged": lambda out: stock.edit_json(out / "coreml.json", files={"../../secret": "0"}),
    "Remove ": lambda out: stock.edit_json(out / "coreml.json", variants=[]),
    "whose arguments do not fit": lambda out: replace_in(next(out.rglob("model.mlmodel")), b"perm", b"axes"),
    "has format 2": lambda out: stock.edit_json(out / "coreml.json", format=2),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_verify_needs_no_model_and_finds_damage(export, models, cli, tmp_path, message):
    export(stock.copy(models("sd15"), tmp_path / "model"), **TEXT, no_verify=True)
    shutil.rmtree(tmp_path / "model")
    done = cli("verify", tmp_path / "out", "--json")
    assert done.code == 0 and done.json["verified"] and done.json["stages"][0]["decibels"] >= 50
    DAMAGE[message](tmp_path / "out")
    done = cli("verify", tmp_path / "out")
    assert done.code == 2 and (message in done.err or running.has_core_ml())


def test_a_large_unchecked_export_says_how_to_check_it(export, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "QUICK_PRODUCTS", 0)
    assert not export(**TEXT, no_verify=True)["verified"]
    with pytest.raises(LatentsmithError, match="export it again without that flag"):
        latentsmith.verify(tmp_path / "out")
    again = export(**TEXT)
    assert again["verified"] and not again["reused"]


def test_sample_refuses_what_packages_cannot_do(export, tmp_path):
    export(**TEXT)
    with pytest.raises(LatentsmithError, match="cannot draw: it has no unet, vae_decoder"):
        latentsmith.sample(tmp_path / "out", "a fox")
    with pytest.raises(LatentsmithError, match="--lora does not apply to a Core ML export"):
        latentsmith.sample(tmp_path / "out", "a fox", lora="a.safetensors")


def test_a_target_psnr_is_met_with_fewer_bytes_than_any_one_depth(export, models, tmp_path):
    def measured(**options):
        summary, path = export(**UNET, **options), find(tmp_path / "out", "unet")
        depths = {op.lut.shape[0] for op in packages.operations(path) if op.op_type == "constexpr_lut_to_dense"}
        inputs = random_inputs(path)
        unseen = decibels(run(inputs, path)["noise_pred"], stock_prediction(stock.load(models("sd15")), inputs))
        return summary["stages"][0]["quantized_db"], unseen, summary["packages"][0]["bits_per_weight"], depths

    target, _, uniform, _ = measured(bits=6)
    reached, unseen, mixed, depths = measured(target_psnr=target)
    assert target <= reached <= target + 2 and unseen >= target - 2 and mixed < uniform - 0.5 and len(depths) >= 3
    with pytest.raises(LatentsmithError, match=r"reaches \d\d\.\d dB with no palettes at all"):
        export(**UNET, target_psnr=120)


def test_one_backward_pass_predicts_what_palettizing_each_layer_costs(models):
    options = Options(((64, 64),), 1, "original", "apple", 16, None, False, False, "float16")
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


def test_compiling_is_refused_off_a_mac_with_the_command_to_run_there(
    cli, models, tmp_path, monkeypatch, no_conversion
):
    monkeypatch.setattr(compiling, "has_core_ml", lambda: False)
    done = cli("export", models("sd15"), "--to", "coreml", "--out", tmp_path / "My Model", "--compile")
    assert done.code == 2 and "latentsmith compile 'My Model'" in done.err and not list(tmp_path.iterdir())


@pytest.fixture
def mac(monkeypatch):
    """Stand-ins for Xcode's compiler and for Core ML. They show how the two are called, and not what they would do."""
    state = SimpleNamespace(loaded=[], fault=None)

    def xcrun(command, **options):
        assert command[0] == "xcrun" and not options.get("shell")
        if command[1] == "--find" or state.fault == "compiler":
            failed = state.fault == ("xcode" if command[1] == "--find" else "compiler")
            return subprocess.CompletedProcess(command, int(failed), "", "no such layer")
        source, folder = map(Path, command[3:])
        made = shutil.copytree(source, folder / f"{source.stem}.mlmodelc")
        shutil.copytree(next(source.rglob("weights")), made / "weights")
        schema = [{"name": name, "shape": str(list(shape))} for name, _, shape in packages.signature(source)[0]]
        (made / "metadata.json").write_text(json.dumps([{"inputSchema": [] if state.fault == "schema" else schema}]))
        return subprocess.CompletedProcess(command, 0, "", "")

    class Model:
        def __init__(self, path, compute_units):
            state.loaded.append((Path(path).name, compute_units.name))
            self.program = read_package(Path(path))

        def predict(self, arrays):
            inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
            assert {n: (v.shape, v.dtype) for n, v in inputs.items()} == {
                v.name: (v.shape, v.dtype) for v in self.program.inputs
            }
            return {n: v.numpy() * (state.fault != "results") for n, v in Evaluator(self.program)(inputs).items()}

    for module in (running, compiling, verification):
        monkeypatch.setattr(module, "has_core_ml", lambda: True)
    monkeypatch.setattr(
        compiling, "subprocess", SimpleNamespace(run=xcrun, CompletedProcess=subprocess.CompletedProcess)
    )
    monkeypatch.setattr(library.coremltools().models, "CompiledMLModel", Model)
    return state


def test_on_a_mac_it_builds_swifts_folder_and_runs_it(mac, models, tmp_path):
    out, options = tmp_path / "a b; $(c)", UNET | {"components": "text_encoder,unet", "chunks": True}
    summary = latentsmith.export(models("sd15"), to="coreml", out=out, compile=True, **options)
    assert summary["verified"] and summary["engine"] == "coreml"
    names = ["TextEncoder.mlmodelc", "ControlledUnetChunk1.mlmodelc", "ControlledUnetChunk2.mlmodelc"]
    assert {path.name for path in (out / "Resources").iterdir()} == {*names, "vocab.json", "merges.txt"}
    assert mac.loaded == list(zip(names, ["CPU_AND_GPU", "CPU_AND_NE", "CPU_AND_NE"], strict=True))


COMPILER_FAULTS = {
    "xcode": "needs the whole of Xcode",
    "compiler": "could not compile .*: no such layer",
    "schema": "without a metadata.json that lists its inputs",
    "results": "failed their check",
}


@pytest.mark.parametrize("fault", COMPILER_FAULTS)
def test_a_failed_compilation_is_explained_and_not_kept(mac, export, cli, tmp_path, fault):
    export(**TEXT, size=["64", "128"], no_verify=True)
    before, mac.fault = contents(tmp_path), fault
    with pytest.raises(LatentsmithError, match=COMPILER_FAULTS[fault]):
        latentsmith.compile(tmp_path / "out")
    assert contents(tmp_path) == before
    mac.fault = None
    assert cli("compile", tmp_path / "out", "--json").json["resources"] == ["64x64/Resources", "128x128/Resources"]
    assert os.path.samefile(*(tmp_path / "out").glob("*/Resources/TextEncoder.mlmodelc/weights/weight.bin"))
    (tmp_path / "out/64x64/Resources/SafetyChecker.mlmodelc").mkdir()
    assert "would remove" in cli("compile", tmp_path / "out").err
    (tmp_path / "out/64x64/Resources/SafetyChecker.mlmodelc").rmdir()
    assert not export(**TEXT, no_verify=True)["reused"]  # The compiled models do not stand in the way of a new export.


def test_a_huge_first_token_does_not_hide_the_others():
    from latentsmith.exporters.coreml.verification import decibels

    wanted = torch.ones(1, 8, 4)
    wanted[:, 0] = 1e4
    assert decibels({"hidden_embeds": wanted * (wanted > 1)}, {"hidden_embeds": wanted}) == 0


def test_fewer_components_do_not_remove_the_others_and_a_link_stays_a_link(models, tmp_path):
    def export(out, components, **options):
        latentsmith.export(models("sd15"), to="coreml", out=out, components=components, no_verify=True, **options)

    export(tmp_path / "real", "text_encoder")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with pytest.raises(LatentsmithError, match="would lose its text_encoder"):
        export(tmp_path / "link", "vae_decoder")
    export(tmp_path / "link", "text_encoder", bits=8)
    assert (tmp_path / "link").is_symlink() and '"bits": 8' in (tmp_path / "real/coreml.json").read_text()
