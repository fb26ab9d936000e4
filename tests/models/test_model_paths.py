"""Models and LoRAs under the names that people give their files, and what loading them prints."""

import sys
from functools import partial

import pytest
from support import forks, stock
from support.loras import LORAS
from support.runs import ours
from support.single_files import saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.compute.hardware import device_name
from latentsmith.models.registry import ALIASES, LICENCES, open_model
from latentsmith.sampling.request import parse_loras

WINDOWS = [r"C:\a b.safetensors", "C:/models/x", "C://models/x", r"\\server\share\a.ckpt", r"models\x", "D:a.sft"]


def test_awkward_names_serve_everywhere(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, file = "my modèles/[v1] {a,b} *?: 夕", "é [1]: 100%#.safetensors"
    model = stock.copy(models("sd15"), tmp_path / folder)
    lora = saved(LORAS["sd15"], tmp_path / "léger [2]:0.5")
    latentsmith.export(folder, to="single-file", out=file, lora=f"{lora.name}:0.8")
    parts = {"vae": f"{folder}/vae", "text_encoder": [file], "out": f"{folder} 1:2.png", "steps": 1, "size": 32}
    assert stock.psnr(ours(file, **parts), ours(model, lora=(lora, 0.8), steps=1, size=32)) > 60
    assert (tmp_path / parts["out"]).exists() and parse_loras(lora.name) == [(lora, 1.0)]


@pytest.mark.skipif(sys.platform == "win32", reason="elsewhere these are plain names, which a test may create")
@pytest.mark.parametrize("name", WINDOWS)
def test_a_windows_path_is_no_url_hub_id_or_strength(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("latentsmith.weights.hub.open_hub", lambda *_, **__: pytest.fail("the Hub was asked"))
    for call, words in ((open_model, f"There is no model '{name}'"), (parse_loras, "There is no LoRA at")):
        with pytest.raises(LatentsmithError) as raised:
            call(name)
        assert words in str(raised.value)
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert parse_loras([name, f"{name}:0.8", f"{name}:-1E-1"]) == [(path, 1.0), (path, 0.8), (path, -0.1)]
    with pytest.raises(LatentsmithError, match="is empty"):
        open_model(name)


def test_an_export_cannot_replace_the_working_folder(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out in (".", "/"):
        with pytest.raises(LatentsmithError, match="Name something inside it"):
            latentsmith.export(models("sd15"), to="diffusers", out=out)


def sample_each(names, downloads):
    pytest.MonkeyPatch().setattr("huggingface_hub.constants.HF_HUB_CACHE", str(downloads))
    list(map(partial(ours, steps=9, guidance=1.0, size=32), names))


def test_libraries_say_nothing(models, hub, tmp_path):
    """The configs have settings from another version, and the Hub sends a warning with every answer."""
    aliases = {"sdxl": "sdxl", "lcm": "lcm", "flux1-schnell": "flux1-schnell", "klein-4b": "klein"}
    for alias, name in aliases.items():
        hub.models[ALIASES[alias]] = model = stock.copy(models(name), tmp_path / name)
        for config in model.glob("*/*config.json"):
            stock.edit_json(config, from_a_later_version=True, torch_dtype="float32")
    done = forks.Job(sample_each, list(aliases), tmp_path / "downloads").finish()
    told = {repo: each.words(repo) + "\n" for repo in hub.models if (each := LICENCES.get(repo.lower()))}
    using = f"Using cpu ({device_name('cpu')}) in float32.\n"
    ours_alone = "".join(told.get(ALIASES[alias], "") + using for alias in aliases)
    assert (done.code, done.out, done.err) == (0, "", ours_alone)
