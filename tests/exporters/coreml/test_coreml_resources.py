"""`compile`, and what else happens only on a Mac, through stand-ins for Xcode and Core ML."""

import os
import platform

import pytest
from support import packages
from support.packages import contents

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.coreml import packager, resources, runner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graphs_are_traced_once")]


@pytest.fixture
def minimal(tmp_path_factory):
    return packages.minimal(tmp_path_factory)


@pytest.fixture
def mac(monkeypatch):
    return packages.pretend_to_be_a_mac(monkeypatch)


@pytest.fixture
def out(minimal, tmp_path):
    options = {"components": "text_encoder", "size": ["16", "32"], "no_verify": True}
    latentsmith.export(minimal, to="coreml", out=tmp_path / "out", **options)
    return tmp_path / "out"


def test_compiling_is_refused_off_a_mac_with_the_command_to_run_there(cli, minimal, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "is_recent_mac", lambda: False)
    monkeypatch.setattr(packager.Packager, "write", lambda *_: pytest.fail("it began to convert"))
    done = cli("export", minimal, "--to", "coreml", "--out", tmp_path / "My Model", "--compile")
    assert done.code == 2 and "latentsmith compile 'My Model'" in done.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kernel", "has_bridge", "engine"),
    [("22.1.0", True, "coreml"), ("21.6.0", True, "torch"), ("25.0.0", False, "torch")],
)
def test_core_ml_is_used_on_a_recent_mac_whose_coremltools_can_reach_it(monkeypatch, kernel, has_bridge, engine):
    packages.coremltools()
    for name, answer in {"system": "Darwin", "release": kernel, "mac_ver": ("10.16", (), "")}.items():
        monkeypatch.setattr(platform, name, lambda answer=answer: answer)
    monkeypatch.setattr(runner, "find_spec", lambda _: has_bridge or None)
    assert runner.engine().name == engine


def test_on_a_mac_it_builds_swifts_folder_and_runs_it(mac, minimal, tmp_path):
    out, options = (
        tmp_path / "à b; $(c)",
        {"components": "text_encoder,unet", "controlnet_inputs": True, "chunks": True},
    )
    summary = latentsmith.export(minimal, to="coreml", out=out, compile=True, **options)
    assert summary["verified"] and summary["engine"] == "coreml"
    names = ["TextEncoder.mlmodelc", "ControlledUnetChunk1.mlmodelc", "ControlledUnetChunk2.mlmodelc"]
    assert {path.name for path in (out / "Resources").iterdir()} == {
        *names,
        "ControlledUnet.mlmodelc",
        "vocab.json",
        "merges.txt",
    }
    assert mac.loaded == [(name, "CPU_AND_NE") for name in names]  # Swift gives every network the same units.
    assert [stage["ane_share"] for stage in summary["stages"]] == [0.75, 0.75]
    [for_mochi] = (out / "Resources/ControlledUnet.mlmodelc").iterdir()
    assert for_mochi.read_bytes() == (out / "Resources" / names[1] / "metadata.json").read_bytes()
    mac.fault = "plan"
    assert [stage["ane_share"] for stage in latentsmith.compile(out)["stages"]] == [None, None]


@pytest.mark.parametrize(("device", "units"), [("gpu", "CPU_AND_GPU"), ("cpu", "CPU_ONLY")])
def test_on_a_mac_the_check_runs_on_the_chosen_device(mac, minimal, tmp_path, device, units):
    summary = latentsmith.export(minimal, to="coreml", out=tmp_path / "out", components="text_encoder", device=device)
    [stage] = summary["stages"]
    assert [each for _, each in mac.loaded] == [units] == [summary["compute_units"]]
    assert (stage["device"], stage["ane_share"]) == (device, None)


def test_sdxls_vae_is_checked_on_the_gpu_as_swift_runs_it(mac, models, tmp_path, cli):
    flags = ["--components", "text_encoder,vae_decoder", "--device", "ane", "--size", 64]
    done = cli("export", models("sdxl"), "--to", "coreml", "--out", tmp_path / "out", *flags)
    assert [units for _, units in mac.loaded] == ["CPU_AND_NE", "CPU_AND_GPU"]
    assert "text_encoder on the Neural Engine matches" in done.err
    assert "does 75% of the work of the text_encoder." in cli("verify", tmp_path / "out").err


COMPILER_FAULTS = {
    "xcode": "needs the whole of Xcode",
    "compiler": "could not compile .*: no such layer",
    "schema": "without a metadata.json that lists its inputs",
    "loading": "failed their check.*Core ML cannot run .*: no plan",
    "results": "failed their check",
}


@pytest.mark.parametrize("fault", COMPILER_FAULTS)
def test_a_failed_compilation_is_explained_and_leaves_what_was_there(mac, out, cli, fault):
    for _ in ("with nothing compiled", "over an earlier compilation"):
        before, mac.fault = contents(out.parent), fault
        with pytest.raises(LatentsmithError, match=COMPILER_FAULTS[fault]):
            latentsmith.compile(out)
        assert contents(out.parent) == before
        mac.fault = None
        assert cli("compile", out, "--json").json["resources"] == ["16x16/Resources", "32x32/Resources"]


def test_compiled_sizes_share_weights_and_only_the_users_own_files_stand_in_the_way(mac, out, minimal, cli):
    latentsmith.compile(out)
    assert os.path.samefile(*out.glob("*/Resources/TextEncoder.mlmodelc/weights/weight.bin"))
    (own := out / "16x16/Resources/TextEncoder.txt").touch()
    assert "would remove 16x16/Resources/TextEncoder.txt" in cli("compile", out).err
    own.unlink()
    before = (edited := out / "16x16/Resources/TextEncoder.mlmodelc/metadata.json").read_bytes()
    edited.write_bytes(before + b" ")
    assert "would remove 16x16/Resources/TextEncoder.mlmodelc/metadata.json" in cli("compile", out).err
    edited.write_bytes(before)
    assert not latentsmith.export(minimal, to="coreml", out=out, components="text_encoder", no_verify=True)["reused"]


def test_part_of_a_copy_is_not_compiled(mac, out, cli):
    os.truncate(next(out.rglob("weight.bin")), 1000)
    done = cli("compile", out)
    assert done.code == 2 and "weight.bin. Copy the export again" in done.err and not list(out.glob("*/Resources"))
