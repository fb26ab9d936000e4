"""`--release`, which says what a denoiser is when others have its shapes."""

import shutil

import pytest
from safetensors.torch import load_file
from support import stock
from support.runs import PARITY_DB, QUIET, ours
from support.single_files import exported, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.models.registry import ALIASES, open_model

TWINS = [
    ("klein-distilled", "klein-4b", "klein-4b-distilled"),
    ("z-image-turbo", "z-image", "z-image-turbo"),
    ("krea2-turbo", "krea2", "krea2-turbo"),
    ("qwen-image-2.1-turbo", "qwen-image-2.1", "qwen-image-2.1-turbo"),
]


@pytest.mark.parametrize(("name", "base", "distilled"), TWINS)
def test_a_file_is_the_base_whatever_its_name_unless_it_is_said_not_to_be(
    models, tmp_path, hub, capsys, name, base, distilled
):
    hub.is_up, whole = False, open_model(models(name))
    own = exported(models(name), tmp_path / "own.safetensors")
    file = saved(load_file(own), tmp_path / f"{distilled}.safetensors")
    vae = shutil.copytree(models(name) / "vae", tmp_path / "vae")
    capsys.readouterr()
    assert open_model(file, vae).defaults.distilled == distilled
    assert f"give --release {distilled}." in capsys.readouterr().err
    said = open_model(file, vae, release=distilled.upper())
    assert not said.defaults.distilled and said.defaults.guidance == 1 and "--release" not in capsys.readouterr().err
    assert said.defaults.training_adapter == whole.defaults.training_adapter
    assert said.component("text_encoder").repository.name == ALIASES[distilled]
    assert open_model(own, vae, release=base).defaults.distilled == distilled  # Even over what its header says.
    with pytest.raises(LatentsmithError, match=f"cannot be the release sdxl: it has the shapes of .*{distilled}"):
        open_model(file, release="sdxl")


def test_a_run_keeps_it_and_a_preview_file_needs_no_hub(models, photos, tmp_path, hub, capsys):
    hub.is_up, model = False, models("krea2-turbo")
    file = exported(models("krea2"), tmp_path / "a.safetensors")
    given = QUIET | {"vae": model, "text_encoder": model, "steps": 1, "training_adapter": "none"}
    latentsmith.train(photos, file, tmp_path / "run", release="krea2-turbo", **given)
    assert open_model(tmp_path / "run").defaults.steps == 8
    with pytest.raises(LatentsmithError, match="release was 'krea2-turbo' and is now 'krea2'"):
        latentsmith.train(photos, file, tmp_path / "run", release="krea2", **given)
    previews = {"preview_model": file, "preview_every": 1, "preview_steps": 1, "preview_prompt": "a fox"}
    latentsmith.train(photos, file, tmp_path / "raw", **given | previews)
    assert "is taken to be krea2-turbo" in capsys.readouterr().err and any((tmp_path / "raw/previews").iterdir())


def test_a_transformers_folder_takes_the_rest_from_elsewhere(models, tmp_path, hub, capsys):
    model = hub.models["Tongyi-MAI/Z-Image-Turbo"] = models("z-image-turbo")
    shutil.copytree(model / "transformer", tmp_path / "alone/transformer")
    hub.models["some/one"] = tmp_path / "alone"
    assert open_model("some/one", model, text_encoder=[model]).defaults.steps == 50
    assert "give --release z-image-turbo" in capsys.readouterr().err
    image = ours("some/one", release="z-image-turbo")
    assert stock.psnr(image, stock.draw(stock.load(model), "a red fox")) >= PARITY_DB
    assert open_model(model, release="z-image").defaults.steps == 8
    assert "--release is not used" in capsys.readouterr().err
