"""Finding a model's parts in ComfyUI's folder. Released sizes are hollow files, of which only headers are read."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file
from support import stock
from support.loras import factors
from support.quantized_files import TYPES, as_gguf, as_llama_cpp
from support.runs import QUIET, ours
from support.single_files import hollow, plain_tensors, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.checkpoints import ldm
from latentsmith.files.state_dict import shapes_of
from latentsmith.models.registry import ALIASES, FAMILIES, open_model, open_text_model
from latentsmith.settings import MODELS_VARIABLE
from latentsmith.weights.key_conversion import original_shapes
from latentsmith.weights.loader import build_stock

pytestmark = pytest.mark.slow
RELEASES = {release.alias: (family, release) for family in FAMILIES for release in family.releases}
QUICK = {"steps": 2, "guidance": 1.0, "size": (32, 32)}
VAE, QWEN = "vae/flux2-vae.safetensors", "text_encoders/qwen_3_4b.safetensors"


def place(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def found(family, folder):
    named = family.model_files.named
    names = filter(None, [named["vae"], *(named["text_encoder"] or ())])
    return [Path(name).relative_to(folder).as_posix() for name in names]


@cache
def released_shapes(alias, part):
    family, release = RELEASES[alias]
    adapter = {"vae": ldm.VAE, "denoiser": family.state_dict_adapter}.get(part)
    shapes = shapes_of(build_stock(release.parts.get(part, release.denoiser), alias).state_dict())
    return original_shapes(shapes, adapter.naming(shapes)) if adapter else shapes


def stocked(folder, files):
    for name, part in files.items():
        hollow(part if isinstance(part, dict) else released_shapes(*part), place(folder, name))
    return folder


@pytest.fixture(scope="module")
def klein(models, tmp_path_factory):
    return plain_tensors(models("klein"), tmp_path_factory.mktemp("klein"))


@pytest.fixture
def comfy(klein, models, hub, tmp_path):
    """ComfyUI's `models` folder with a tiny klein in it, whose Hub model is there too."""
    folder, model = tmp_path / "ComfyUI" / "models", models("klein")
    hub.models[ALIASES["klein-4b"]] = model
    as_gguf(klein, place(folder, "unet/flux2/klein.gguf"), kind=TYPES.F32)
    shutil.copy(model / "vae/diffusion_pytorch_model.safetensors", place(folder, VAE))
    shutil.copy(model / "text_encoder/model.safetensors", place(folder, QWEN))
    return folder


def test_each_released_model_finds_its_own_parts_offline(hub, tmp_path, capsys):
    hub.is_up, mistral = False, released_shapes("flux2-dev", "text_encoder")
    kept = ("embed_tokens.", *(f"layers.{number}." for number in range(30)))
    mistral = {"model." + k.partition("language_model.")[2]: shape for k, shape in mistral.items() if "language_" in k}
    files = {
        "vae/a-sd3-vae.safetensors": ("flux1-dev", "vae"),
        "vae/ae.safetensors": ("flux1-dev", "vae"),
        VAE: ("klein-4b", "vae"),
        "vae/SDXL/vae.safetensors": ("sdxl", "vae"),
        "vae/vae-ft-mse-840000-ema-pruned.safetensors": ("sd15", "vae"),
        "clip/ViT-L-14-tuned.safetensors": ("sd15", "text_encoder"),
        "clip/clip_g.safetensors": ("sdxl", "text_encoder_2"),
        "clip/clip_l.safetensors": ("sd15", "text_encoder"),
        "text_encoders/flan-t5-xxl.safetensors": ("flux1-dev", "text_encoder_2"),
        "text_encoders/t5xxl_fp16.safetensors": ("flux1-dev", "text_encoder_2"),
        "text_encoders/Qwen3-4B-abliterated.safetensors": ("klein-4b", "text_encoder"),
        QWEN: ("klein-4b", "text_encoder"),
        "text_encoders/eight.safetensors": ("klein-9b", "text_encoder"),
        "text_encoders/a.safetensors": released_shapes("klein-9b", "text_encoder") | {"model.visual.a.weight": (1,)},
        "text_encoders/m.safetensors": {key: shape for key, shape in mistral.items() if key[6:].startswith(kept)},
    }
    clip_l, clip_g = "clip/clip_l.safetensors", "clip/clip_g.safetensors"
    expected = {
        "sd15": ["vae/vae-ft-mse-840000-ema-pruned.safetensors", clip_l],
        "sdxl": ["vae/SDXL/vae.safetensors", clip_l, clip_g],
        "flux1-dev": ["vae/ae.safetensors", clip_l, "text_encoders/t5xxl_fp16.safetensors"],
        "klein-4b": [VAE, QWEN],
        "klein-9b": [VAE, "text_encoders/eight.safetensors"],
        "flux2-dev": [VAE, "text_encoders/m.safetensors"],
    }
    stocked(tmp_path, files | {f"diffusion_models/{alias}.sft": (alias, "denoiser") for alias in expected})
    for alias, names in expected.items():
        family, said = open_model(f"{alias}.sft", models_dir=tmp_path), capsys.readouterr().err
        assert found(family, tmp_path) == names and all(name in said for name in names)
        assert family.model_files.vae.config.items() >= RELEASES[alias][1].vae.items()
        assert ("a fine-tune has too" in " ".join(said.split())) == (alias in ("sdxl", "klein-9b", "flux2-dev"))
    with pytest.raises(LatentsmithError, match=r"has no tokenizer.*cannot be reached.*a few megabytes"):
        family.check_weights()


def test_a_vae_that_may_be_another_familys_is_named_and_not_taken(hub, tmp_path, capsys):
    vaes = dict.fromkeys(("vae/vae-ft-mse-840000.safetensors", "vae/vivid.safetensors"), ("sd15", "vae"))
    stocked(tmp_path, vaes | {"unet/a.safetensors": ("sdxl", "denoiser")})
    assert open_model("a.safetensors", models_dir=tmp_path).model_files.is_from_fallback("vae")
    assert "vae/vivid.safetensors" in capsys.readouterr().err
    assert found(open_model("a.safetensors", "vivid.safetensors", models_dir=tmp_path), tmp_path) == [*vaes][1:]


def test_an_image_needs_no_weights_from_the_hub(comfy, models, hub, monkeypatch):
    monkeypatch.setenv(MODELS_VARIABLE, str(comfy.parent))
    assert ours("klein.gguf", **QUICK).tobytes() == ours(models("klein"), **QUICK).tobytes()
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]
    assert open_model(comfy / "unet/flux2/klein.gguf", models_dir="").model_files.is_from_fallback("vae")


def test_an_untidy_folder_gives_the_most_precise_whole_file(comfy, models, tmp_path, capsys):
    encoders, tensors = comfy / "text_encoders", load_file(comfy / QWEN)
    (comfy / QWEN).rename(place(tmp_path, "disk/qwen3-4b.safetensors"))
    (encoders / "linked").symlink_to(tmp_path / "disk"), (encoders / "loop").symlink_to(comfy / "text_encoders")
    (encoders / "dangling.safetensors").symlink_to(tmp_path / "gone"), (encoders / "put_text_encoders_here").touch()
    (encoders / "Qwen3-4B-fp32.safetensors").write_bytes((tmp_path / "disk/qwen3-4b.safetensors").read_bytes()[:-9])
    saved({key: t for key, t in tensors.items() if "layers.20." not in key}, encoders / "Qwen3-4B.safetensors")
    saved(tensors, encoders / "Qwen3_4B.safetensors"), (encoders / "Qwen3_4B.safetensors.aria2").touch()
    saved({key: tensor.half() for key, tensor in tensors.items()}, encoders / "Qwen3-4B-fp16.safetensors")
    as_llama_cpp(tensors, encoders / "Qwen3-4B-Q8_0.gguf", "qwen3")
    wider = transformers.Qwen3Config(**stock.LANGUAGE | {"hidden_size": 24}, num_hidden_layers=36, head_dim=16)
    saved(transformers.Qwen3Model(wider).state_dict(), encoders / "Qwen3-8B.safetensors")
    shutil.copy(models("sd15") / "vae/diffusion_pytorch_model.safetensors", comfy / "vae/ae.safetensors")
    assert found(open_model("klein.gguf", models_dir=comfy), comfy) == [
        VAE,
        "text_encoders/linked/qwen3-4b.safetensors",
    ]
    for name in ("linked", "Qwen3-4B-fp16.safetensors"):
        (encoders / name).unlink()
    assert open_text_model("klein.gguf", models_dir=comfy).encoders[0].files.repository.file == "Qwen3-4B-Q8_0.gguf"
    (encoders / "Qwen3-4B-Q8_0.gguf").unlink(), capsys.readouterr()
    assert found(open_model("klein.gguf", models_dir=comfy), comfy) == [VAE]
    assert "text_encoders/Qwen3-4B-fp32.safetensors" in capsys.readouterr().err


def test_a_released_model_on_the_hub_takes_what_is_not_downloaded(comfy, models, hub):
    assert found(open_model("klein-4b", models_dir=comfy), comfy) == [VAE, QWEN]
    open_model("klein-4b").model_files.vae.fetch_network()
    assert found(open_model("klein-4b", models_dir=comfy), comfy) == [QWEN]
    assert found(open_model("klein-4b", models_dir=comfy, resumed={"vae": str(comfy / VAE)}), comfy) == [VAE]
    hub.models["someone/tuned"] = models("klein")
    assert all(found(open_model(name, models_dir=comfy), comfy) == [] for name in ("someone/tuned", models("klein")))


def test_a_run_records_its_parts_and_resumes_with_them(comfy, photos, tmp_path, monkeypatch):
    """A better file has been put beside them since."""
    monkeypatch.setenv(MODELS_VARIABLE, str(comfy))
    exact, run = (comfy / QWEN).rename(tmp_path / "exact"), tmp_path / "run"
    as_llama_cpp(load_file(exact), comfy / "text_encoders/Qwen3-4B-Q8_0.gguf", "qwen3")
    latentsmith.train(photos, "klein.gguf", run, **QUIET | {"steps": 1})
    exact.rename(comfy / QWEN)
    assert latentsmith.train(photos, "klein.gguf", run, **QUIET)["resumed_from"] == 1
    monkeypatch.delenv(MODELS_VARIABLE)
    assert found(open_model(run), comfy) == [VAE, "text_encoders/Qwen3-4B-Q8_0.gguf"]


def test_a_lora_is_found_by_its_name(comfy, models, tmp_path):
    saved(factors("single_blocks.0.linear1", 64, 576), place(comfy, "loras/styles/ink.safetensors"))
    options = {"to": "comfy", "out": tmp_path / "out.safetensors", "models_dir": comfy, "no_verify": True}
    [lora] = latentsmith.export(models("klein"), lora="ink.safetensors:0.5", **options)["loras"]
    assert (lora["name"], lora["strength"]) == ("ink.safetensors", 0.5)
    with pytest.raises(LatentsmithError, match=r"among the loras .*Did you mean 'ink\.safetensors'"):
        latentsmith.export(models("klein"), lora="inc.safetensors", **options)


def test_names_and_folders_that_are_wrong(comfy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(comfy / "unet/flux2/klein.gguf", place(comfy, "checkpoints/old/klein.gguf"))
    assert open_model("flux2\\klein.gguf", models_dir=comfy).model_files.named["model"].endswith("flux2/klein.gguf")
    for words, model, folder in (
        ("more than one klein.gguf", "klein.gguf", comfy),
        (r"There is no klien\.gguf.*Did you mean 'klein\.gguf'", "klien.gguf", comfy),
        ("--models-dir names .*gone, which is not a folder", "starter", "gone"),
        ("has no checkpoints, diffusion_models", "starter", comfy / "vae"),
    ):
        with pytest.raises(LatentsmithError, match=words):
            open_model(model, models_dir=folder)
    shutil.copy(comfy / "unet/flux2/klein.gguf", tmp_path)
    assert open_model("klein.gguf", models_dir=comfy).model_files.named["model"] == str(tmp_path / "klein.gguf")
    monkeypatch.setenv(MODELS_VARIABLE, "gone")
    with pytest.raises(LatentsmithError, match=MODELS_VARIABLE):
        open_model("starter")
