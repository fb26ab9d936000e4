"""Jobs for the families that state their own names, with the keys that those trainers' examples use."""

import pytest
import tomli_w
from support.datasets import write_files
from support.imported_configs import holds, job, reader
from support.runs import same_weights

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.models.registry import ALIASES, FAMILIES

NAMES = [names for family in FAMILIES for names in family.job_names]
ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"
DATASET = '[[datasets]]\nimage_directory = "photos"\nresolution = 64\n'


@pytest.fixture
def read(photos, tmp_path, capsys, monkeypatch):
    return reader(tmp_path, capsys, monkeypatch)


@pytest.fixture
def musubi(read, tmp_path):
    write_files(tmp_path, dict.fromkeys(("raw.safetensors", "turbo.safetensors", "adapter.safetensors"), ""))
    write_files(tmp_path, {"data.toml": DATASET, "prompts.txt": "a fox --s 8 --l 1\na hen --l 5 --n blurry"})
    shared = {"dit": "raw.safetensors", "dataset_config": "data.toml", "output_name": "fox", "sdpa": True}
    return lambda **keys: read(tomli_w.dumps(shared | keys), "arguments.toml")


@pytest.mark.parametrize("names", NAMES, ids=lambda names: names.archs[0])
def test_each_family_is_found_by_its_names(read, musubi, names):
    for arch in names.archs:
        found = read({"model.arch": f"{arch}:turbo"})
        assert not found.listed
        holds(found.settings, training_adapter="none", match_target_size=names.matches_target, timesteps="logit-normal")
    for repack, alias in names.repacks.items():
        found = read({"model.arch": names.archs[0], "model.name_or_path": repack})
        assert found.settings.model == alias and alias in ALIASES and list(found.listed) == ["model.name_or_path"]
    if names.module:
        version = {"model_version": names.versions[0]} if names.versions else {}
        keys = {"blocks_to_swap": int(names.blocks), "timestep_sampling": (names.shift or "qinglong_flux").split()[0]}
        found = musubi(network_module=f"networks.{names.module}", **version, **keys)
        holds(found.settings, offload=1, timesteps="shifted", training_adapter="none", full=False)
        assert list(found.listed) == ["timestep_sampling"] * (not names.shift)


def test_ai_toolkits_adapter_and_options(read, tmp_path):
    model = {"name_or_path": "Tongyi-MAI/Z-Image-Turbo", "arch": "zimage:turbo", "assistant_lora_path": ADAPTER}
    found = read({"model": model | {"low_vram": True, "model_kwargs": {"turbo": False}}})
    assert found.settings.training_adapter == ADAPTER and not found.listed
    assert read({"model": model}, training_adapter="none").settings.training_adapter == "none"
    options = {"vae_path": "a/vae", "text_encoder_path": "a/text", "checkpoint_filename": "raw.safetensors"}
    found = read({"model": {"name_or_path": "a/b", "arch": "krea2", "model_kwargs": options | {"kv_cache": True}}})
    holds(found.settings, model="a/b/raw.safetensors", vae="a/vae", text_encoder=["a/text"])
    assert list(found.listed) == ["model.model_kwargs.kv_cache"]
    write_files(tmp_path, {"held/x.safetensors": ""})
    holds(
        read({"model": {"name_or_path": "held", "arch": "krea2"}}).settings, model=str(tmp_path / "held/x.safetensors")
    )
    with pytest.raises(LatentsmithError, match=r"model_kwargs\.edit gives references"):
        read({"model.arch": "krea2:o_edit", "model.model_kwargs": {"edit": True}})


def test_ai_toolkits_extras_and_the_release_that_its_arch_names(read, models):
    model = {"name_or_path": "a/de-turbo", "arch": "zimage:deturbo", "extras_name_or_path": "a/turbo"}
    found = read({"model": model})
    holds(found.settings, model="a/de-turbo", vae="a/turbo", text_encoder=["a/turbo"], release=None)
    assert not found.listed
    holds(read({"model": model | {"name_or_path": str(models("z-image"))}}).settings, vae=None, text_encoder=None)
    file = {"name_or_path": "a/b/c.safetensors", "arch": "zimage:turbo"}
    holds(read({"model": file}).settings, release="z-image-turbo")
    assert list(read({"model": model | {"arch": "flux"}}).listed) == ["model.extras_name_or_path"]


def test_a_preview_model_brings_its_own_steps_and_guidance(read):
    holds(read({}, preview_model="distilled").settings.previews[0], steps=None, guidance=None, size="64x96")


def test_musubis_turbo_previews_and_adapter(musubi, tmp_path):
    previews = {"sample_prompts": "prompts.txt", "sample_every_n_steps": 5, "turbo_dit": "turbo.safetensors"}
    found = musubi(network_module="networks.lora_krea2", turbo_dit_cache=True, **previews)
    assert found.settings.preview_model == str(tmp_path / "turbo.safetensors")
    assert [(each.guidance, each.negative) for each in found.settings.previews] == [(1, None), (5, "blurry")]
    assert list(found.listed) == ["turbo_dit_cache"]
    keys = {"network_module": "networks.lora_zimage", "base_weights": ["adapter.safetensors"], "fp8_llm": True}
    found = musubi(**keys)
    holds(found.settings, training_adapter=str(tmp_path / "adapter.safetensors"), quantize_text="fp8")
    assert "off for previews" in found.listed["base_weights"]
    found = musubi(**keys, base_weights_multiplier=[0.5])
    assert found.settings.training_adapter == "none" and "only one file" in found.listed["base_weights"]


def test_musubis_model_says_what_its_module_does_not(musubi, models):
    dit = str(models("z-image") / "transformer")
    holds(musubi(dit=dit, fused_backward_pass=True, blocks_to_swap=15).settings, full=True, offload=0.5)
    holds(musubi(dit=dit, network_module="networks.lokr").settings, adapter="lokr", model=str(models("z-image")))
    with pytest.raises(LatentsmithError, match="does not say what model it is for"):
        musubi(network_module="networks.lokr")


def test_a_job_trains_with_its_adapter_unless_it_began_without(photos, models, tmp_path, capsys):
    changes = {"train.steps": 2, "train.dtype": "fp32", "sample.sample_every": 0, "datasets.0.resolution": 64}
    changes |= {"model": {"name_or_path": str(models("z-image-turbo")), "arch": "zimage:turbo"}, "train.lr": 0.01}

    def train(out, **flags):
        write_files(tmp_path, {"job.yaml": job(changes)})
        latentsmith.train(config=tmp_path / "job.yaml", out=tmp_path / out, device="cpu", validate_every=0, **flags)
        return tmp_path / out

    plain, config = train("plain"), train("earlier", steps=1) / "config.toml"
    config.write_text(config.read_text().replace('training_adapter = "none"\n', ""))
    changes["model.assistant_lora_path"] = "plain/lora.safetensors"
    same_weights(train("earlier"), plain)
    assert "without the file's training_adapter" in capsys.readouterr().err
    with pytest.raises(AssertionError):
        same_weights(train("assisted"), plain)
