"""The names of exports, and the metadata of a run's files and of exports, read as A1111 and ModelSpec say."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import FIXTURES
from support.datasets import write_photos
from support.loras import LORAS
from support.single_files import saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.errors import StoppedError
from latentsmith.files.paths import file_stem

REQUIRED = {f"modelspec.{key}" for key in ("sai_model_spec", "architecture", "implementation", "title", "resolution")}


def header(path):
    """Both hashes must be those of the bytes that follow it."""
    data = Path(path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    metadata, digest = json.loads(data[8:end])["__metadata__"], hashlib.sha256(data[end:]).hexdigest()
    assert (metadata["sshs_model_hash"], metadata["modelspec.hash_sha256"]) == (digest, f"0x{digest}")
    assert metadata.keys() >= REQUIRED and all(isinstance(value, str) for value in metadata.values())
    return metadata


def test_a_run_says_how_it_trained_and_not_where(trained):
    run, _ = trained
    said = header(run / "lora.safetensors")
    expected = {"modelspec.title": "ohwx-step000004", "modelspec.trigger_phrase": "ohwx", "ss_sd_model_name": "sd15"}
    expected |= {"modelspec.architecture": "stable-diffusion-v1/lora", "modelspec.resolution": "64x64"}
    expected |= {"ss_network_module": "networks.lora", "ss_network_dim": "4", "ss_base_model_version": "sd_v1"}
    expected |= {"ss_steps": "4", "ss_epoch": "1", "ss_learning_rate": "0.01", "ss_resolution": "(64, 64)"}
    expected |= {"ss_num_train_images": "12", "ss_num_validation_images": "1", "latentsmith.trained_alpha": "2"}
    assert {key: said.get(key) for key in expected} == expected
    alphas = {float(tensor) for key, tensor in load_file(run / "lora.safetensors").items() if key.endswith(".alpha")}
    assert alphas == {float(said["ss_network_alpha"])}
    assert json.loads(said["ss_dataset_dirs"]) == {"3_ohwx": {"n_repeats": 3, "img_count": 4}}
    assert sum(each["count"] for each in json.loads(said["ss_bucket_info"])["buckets"].values()) == 12
    tags = json.loads(said["ss_tag_frequency"])["3_ohwx"]
    assert (tags["ohwx"], tags["red hat"], sum(tag.startswith("number") for tag in tags)) == (4, 4, 4)
    assert not any(word in json.dumps(said) for word in ("private-folder", "family-album", "hunter2", os.sep + "tmp"))
    assert header(run / "checkpoints/step-000002/lora.safetensors")["ss_steps"] == "2"


def test_a_run_that_was_stopped_and_moved_writes_the_same_bytes(trained, tmp_path):
    run, given = trained
    given, saves = given | {"preview_every": 0}, []
    with pytest.raises(StoppedError):
        latentsmith.train(
            out=tmp_path / "first",
            on_event=lambda event: saves.extend([event] * (event.kind == "checkpoint")),
            stop=lambda: bool(saves),
            **given,
        )
    moved, photos = (tmp_path / "first").rename(tmp_path / "second"), shutil.copytree(given["source"], tmp_path / "new")
    assert latentsmith.train(out=moved, **given | {"source": photos})["resumed_from"] == 2
    for name in ("lora.safetensors", "checkpoints/step-000002/lora.safetensors"):
        assert (moved / name).read_bytes() == (run / name).read_bytes()


def test_datasets_are_counted_apart_and_each_image_once(train, photos, tmp_path):
    others = write_photos(tmp_path / "dogs", 2, [(72, 72)])
    run = train(resolution=[32, 64], regularisation=others, convolutions=True, steps=1)
    said = header(run / "lora.safetensors")
    assert (said["ss_num_train_images"], said["ss_num_reg_images"], said["ss_prior_loss_weight"]) == ("4", "2", "1.0")
    assert json.loads(said["ss_reg_dataset_dirs"]) == {"1_class_2": {"n_repeats": 1, "img_count": 2}}
    assert json.loads(said["ss_tag_frequency"]) == {"1_images_1": {f"photo number {n}": 1 for n in range(4)}}
    assert json.loads(said["ss_network_args"]) == {"conv_dim": "4", "conv_alpha": "4"}


@pytest.mark.parametrize(
    ("adapter", "arguments"), [("lokr", {"algo": "lokr"}), ("dora", {"algo": "locon", "dora_wd": "True"})]
)
def test_other_kinds_are_named_as_lycoris_names_them(train, adapter, arguments):
    run = train(adapter=adapter, text_encoder_lr=1e-5, steps=1)
    said, facts = header(run / "lora.safetensors"), latentsmith.inspect(run)
    assert (said["ss_network_module"], json.loads(said["ss_network_args"])) == ("lycoris.kohya", arguments)
    assert facts["kind"].lower().startswith(adapter) and facts["layers"].keys() == {"denoiser", "text_encoder"}
    assert facts["training"]["text_encoder_lr"] == "1e-05"


def test_an_export_is_named_for_its_run_and_step_unless_it_is_given_a_name(run, cli):
    def written(*arguments):
        return cli("export", *arguments, "--no-verify").out.splitlines()[-1].split()[1].rstrip(",")

    assert written("cat", "--to", "comfy") == "cat-step000004.safetensors"
    assert written("cat@2", "--to", "kohya", "--out", "loras/") == os.path.join("loras/", "cat-step000002.safetensors")
    assert written("cat@best", "--to", "kohya", "--rank", 2).endswith("-rank2.safetensors")
    assert written("cat", "--to", "comfy", "--lora", "cat:0.5") == "cat-step000004-x0.5.safetensors"
    assert written("cat", "--to", "comfy", "--out", "Mine.safetensors") == "Mine.safetensors"
    assert written("cat@2", "--to", "single-file") == "cat-step000002-model.safetensors"
    assert written("cat", "--to", "diffusers") == "cat-step000004-diffusers"
    own, exported = header(run / "checkpoints/step-000002/lora.safetensors"), header("loras/cat-step000002.safetensors")
    differing = {key for key in own if own[key] != exported[key]}
    assert differing == {"latentsmith.seal", "modelspec.title", "ss_output_name"}
    assert header("Mine.safetensors")["modelspec.title"] == "Mine"
    model = header("cat-step000002-model.safetensors")
    assert [model[f"modelspec.{key}"] for key in ("architecture", "merged_from", "trigger_phrase")] == [
        *("stable-diffusion-v1", "sd15, cat-step000002", "ohwx")
    ]
    assert "ss_network_module" not in model
    Path("cat-step000004.safetensors").write_text("mine")
    with pytest.raises(LatentsmithError, match="not just an earlier export"):
        latentsmith.export("cat", to="comfy")


def test_a_full_fine_tune_and_a_run_of_the_first_release_are_named_too(train, tmp_path):
    full = train(out="whole", full=True, trigger="ohwx", steps=1)
    out = latentsmith.export(full, to="single-file", out=tmp_path, no_verify=True)["out"]
    assert (Path(out).name, header(out)["modelspec.trigger_phrase"]) == ("whole-step000001-model.safetensors", "ohwx")
    out = latentsmith.export(FIXTURES / "jobs/format-1/run", to="kohya", out=tmp_path, no_verify=True)["out"]
    assert (Path(out).name, header(out)["ss_steps"]) == ("run-step000002.safetensors", "2")


def test_another_trainers_file_keeps_its_facts_and_credit_and_loses_its_paths(models, run):
    theirs = {"ss_steps": "900", "ss_network_alpha": "16", "modelspec.license": "mit", "ss_clip_skip": "2"}
    theirs |= {"ss_sd_model_name": r"C:\Users\secret\base.ckpt", "ss_datasets": '[{"image_dir": "/home/secret"}]'}
    theirs |= {"ss_tag_frequency": '{"/home/secret/10_cat": {"cat": 3}}', "modelspec.thumbnail": "data:secret"}
    lora = saved(LORAS["sd15"], run.parent / "style.safetensors", theirs | {"ss_dataset_dirs": "[[secret"})

    def exported(loras=lora, **options):
        return header(latentsmith.export(models("sd15"), lora=loras, to="kohya", no_verify=True, **options)["out"])

    said = exported(out="a.safetensors")
    assert "secret" not in json.dumps(said) and json.loads(said["ss_tag_frequency"]) == {"10_cat": {"cat": 3}}
    assert [said[key] for key in ("ss_steps", "ss_network_alpha", "ss_sd_model_name")] == ["900", "4", "base.ckpt"]
    bare = exported(out="a.safetensors", no_training_metadata=True)
    assert bare.keys().isdisjoint(("ss_steps", "ss_tag_frequency")) and bare["modelspec.license"] == "mit"
    both = exported([lora, run])
    assert (both["modelspec.merged_from"], both["ss_clip_skip"]) == ("style, cat-step000004", "2")
    assert "ss_steps" not in both and both["modelspec.title"] == "style_cat-step000004"
    with pytest.raises(LatentsmithError, match="which it is made from"):
        exported(out=lora)
    assert exported()["modelspec.title"] == "style-kohya"


@pytest.mark.parametrize(
    ("name", "stem"),
    [("my <cat>: 1/2", "my-cat-1-2"), ("猫" * 200, "猫" * 40), ("..", "lora"), ("caf\udce9", "caf")],
    ids=["marks", "long", "dots", "not UTF-8"],
)
def test_any_name_makes_a_safe_one(name, stem):
    assert file_stem(name, 7) == f"{stem}-step000007"
