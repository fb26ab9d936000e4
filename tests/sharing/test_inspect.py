"""`inspect`, on our own files and on those that peft, LyCORIS and kohya would write."""

import json
from copy import deepcopy

import pytest
import torch
from support import FIXTURES, stock
from support.adapter_kinds import adapt
from support.loras import LORAS, kohya
from support.single_files import exported, hollow, plain_tensors, saved, under

import latentsmith
from latentsmith import LatentsmithError


def test_a_run_and_its_checkpoints(run, cli):
    (run / "config.toml").write_text((run / "config.toml").read_text().replace('model = "', 'model = "/gone'))
    facts = cli("inspect", "cat@2", "--json").json
    assert [facts[key] for key in ("kind", "family", "rank", "trigger", "base")] == ["LoRA", "sd15", 4, "ohwx", "sd15"]
    assert (facts["training"]["steps"], facts["run"]["checkpoints"], facts["tags"]["red hat"]) == ("2", [2, 4], 4)
    assert latentsmith.inspect("cat@best")["training"]["steps"] == str(facts["run"]["best"])
    rows = dict(line.split(None, 1) for line in cli("inspect", "cat").out.splitlines())
    assert (rows["Steps"], rows["Trigger"], rows["Checkpoints"]) == ("4", "ohwx", "2, 4")
    assert "has no checkpoint @3" in cli("inspect", "cat@3").err


def test_the_shapes_tell_the_family_and_no_tensor_is_read(tmp_path, monkeypatch):
    """SDXL's first attention block is 640 wide, and reads text of 2,048."""
    name = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"
    tensors = kohya((name, 2048, 640), ("lora_te2_text_model_encoder_layers_0_mlp_fc1", 1280, 5120))
    said = {"latentsmith.family": "flux1", "ss_unet_lr": "None", "ss_learning_rate": "0.0004", "ss_network_alpha": "16"}
    said |= {"training_info": '{"step": 750, "epoch": 3}', "software": '{"name": "ai-toolkit", "version": "1"}'}
    path = saved(tensors, tmp_path / "a.safetensors", said)
    data = path.read_bytes()
    path.write_bytes(
        data[: (end := 8 + int.from_bytes(data[:8], "little"))] + b"\xff" * (len(data) - end)
    )  # Not numbers.
    facts = latentsmith.inspect(path)
    assert (facts["family"], facts["fits"], facts["alpha"]) == ("sdxl", ["sdxl"], "16")
    assert facts["layers"] == {"denoiser": 1, "text_encoder_2": 1} and facts["software"] == "ai-toolkit 1"
    assert facts["training"] == {"steps": "750", "epoch": "3", "lr": "0.0004"}
    assert facts["parameters"] == 4 * (2048 + 640 + 1280 + 5120)


def test_a_file_on_the_hub_is_not_downloaded(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    name = "diffusion_model.double_blocks.7.img_attn.qkv"
    hollow({f"{name}.lora_A.weight": (32, 4096), f"{name}.lora_B.weight": (12288, 32)}, tmp_path / "repo/a.safetensors")
    hub.models["you/style"] = tmp_path / "repo"
    facts = latentsmith.inspect("you/style/a.safetensors")
    assert (facts["fits"], facts["rank"], facts["dtypes"]) == (["klein-9b", "klein-9b-distilled"], 32, ["bfloat16"])
    assert hub.downloaded == [] and hub.peeked < 2000 < facts["bytes"]


def test_other_kinds_of_adapter(models, tmp_path):
    pipeline = stock.load(models("sd15"))
    for kind, title in {"loha": "LoHa", "dora": "DoRA", "lokr dora": "LoKr with DoRA", "diff": "diff"}.items():
        facts = latentsmith.inspect(saved(adapt(deepcopy(pipeline), "kohya", kind), tmp_path / "a.safetensors"))
        assert (facts["kind"], facts["layers"]) == (title, {"denoiser": 3, "text_encoder": 1})
        assert (facts["rank"], facts["family"]) == (None if kind == "diff" else 2, None)
    facts = latentsmith.inspect(saved({"a.oft_blocks": torch.ones(2, 2, 2)}, tmp_path / "a.safetensors"))
    assert facts["kind"] == "adapter" and "an OFT adapter" in facts["problem"]
    (tmp_path / "peft").mkdir()
    saved(LORAS["flux1-dev"], tmp_path / "peft/adapter_model.safetensors")
    assert latentsmith.inspect(tmp_path / "peft")["ranks"] == {"4": 3}


def test_models_and_their_parts_and_exports(models, run, hub, loads, tmp_path):
    single = exported(run, tmp_path / "model.safetensors")
    latentsmith.export(run, to="diffusers", out="folder", no_verify=True)
    vae = saved(under(plain_tensors(models("sd15"), tmp_path), "first_stage_model."), tmp_path / "vae.safetensors")
    unet = sum(each.numel() for each in stock.load(models("sd15")).unet.parameters())
    loads.clear()
    for name, to in ((single, "single-file"), ("folder", "diffusers")):
        facts = latentsmith.inspect(name)
        assert (facts["kind"], facts["family"], facts["export"]) == ("model", "sd15", to)
        assert unet in [part["parameters"] for part in facts["parts"]] and facts["merged_from"]
    facts = latentsmith.inspect(latentsmith.export(run, to="peft", no_verify=True)["out"])
    assert (facts["kind"], facts["rank"], facts["export"], facts["family"]) == ("LoRA", 4, "peft", "sd15")
    assert latentsmith.inspect(vae)["kind"] == "VAE"
    assert latentsmith.inspect("starter")["family"] == "sd15" and not loads
    web, apple = (latentsmith.inspect(FIXTURES / each) for each in ("web/format-1", "coreml/export"))
    assert (web["kind"], web["sizes"][0], web["bits"]) == ("WebGPU export", "24x16", 16)
    assert (apple["kind"], apple["sizes"], apple["base"]) == ("Core ML export", ["16x16"], "minimal")
    wan = latentsmith.inspect(saved({"head.modulation": torch.ones(2)}, tmp_path / "wan.safetensors"))
    assert "holds Wan" in wan["problem"]


def test_hostile_metadata_stays_text(tmp_path, cli):
    said = {"modelspec.title": "a\x1b[2J\nFamily  sdxl\u202e", "\x1b]0;key\x07": "b" * 10**6, "software": "[" * 10**5}
    said |= {"ss_tag_frequency": '{"a": {"x": "many", "y": NaN, "\\ud800": 2}, "b": 3}', "training_info": "7"}
    path = saved(LORAS["sd15"], tmp_path / "a.safetensors", said | {"latentsmith.resized": '{"loss": "x"}'})
    out = cli("inspect", path, "--metadata").out
    assert r"a\x1b[2J\nFamily  sdxl\u202e" in out and len(out) < 3000
    assert all(line.isprintable() and not line.startswith("Family") for line in out.split("\n"))
    assert json.loads(cli("inspect", path, "--json").out)["title"] == said["modelspec.title"]


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "is empty"), (b"<html>", "web page"), (b"\x10" + bytes(7) + b"{", "whole")]
)
def test_what_is_no_file_of_weights_is_refused(tmp_path, data, words):
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises(LatentsmithError, match=words):
        latentsmith.inspect(tmp_path / "a.safetensors")
