"""Each command writes again over its own untouched output, and refuses anything else before it loads a network."""

import json
import pickle
import shutil

import pytest
import torch
from support import FIXTURES
from support.datasets import make_image, write_files
from support.runs import contents, flip

from latentsmith.demo import tour
from latentsmith.errors import LatentsmithError
from latentsmith.exporters.coreml.contents import EXPORT_FOLDER
from latentsmith.exporters.webgpu.folder import SITE_FOLDER

RUN = FIXTURES / "jobs/format-1/run"
COMMANDS = {
    "a.png": ["sample", "starter", "--prompt", "a", "--steps", 1, "--size", 32, "--out"],
    "a.html": ["check", RUN.with_name("photos"), "--report"],
    "lora.safetensors": ["export", RUN, "--to", "kohya", "--no-verify", "--out"],
    "model.safetensors": ["export", "starter", "--to", "single-file", "--no-verify", "--out"],
    "text.safetensors": ["embed", RUN.with_name("photos"), "--model", "starter", "--out"],
    "a.pkl": ["embed", RUN.with_name("photos"), "--model", "starter", "--out"],
}


@pytest.fixture
def refused(cli, loads, tmp_path):
    def check(command, words):
        before = contents(tmp_path)
        loads.clear()
        done = cli(*command)
        assert done.code == 2 and words in done.err and not loads and contents(tmp_path) == before, done

    return check


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file(cli, refused, tmp_path, name):
    command = [*COMMANDS[name], path := tmp_path / name]
    path.write_text("mine")
    refused(command, "did not write")
    path.unlink()
    assert [cli(*command).code, cli(*command).code] == [0, 0] and list(tmp_path.iterdir()) == [path]
    if name == "a.pkl":
        assert all(each.dtype == torch.bfloat16 for each in pickle.loads(path.read_bytes()).values())
    flip(path, -20)
    refused(command, "has been changed")


def test_a_runs_own_files_are_no_other_commands(refused, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    refused([*COMMANDS["a.html"], run / "report.html"], "did not write")
    refused([*COMMANDS["a.png"], run / "previews/step-000000-0.png"], "did not write")
    refused([*COMMANDS["lora.safetensors"], run / "lora.safetensors"], "did not write")


def test_a_diffusers_folder(cli, refused, tmp_path):
    command = ["export", "starter", "--to", "diffusers", "--no-verify", "--out"]
    assert cli(*command, tmp_path / "first").code == 0
    out = (tmp_path / "first").rename(tmp_path / "moved")
    assert cli(*command, out).code == 0
    flip(out / "unet/diffusion_pytorch_model.safetensors", -1, keep_time=True)
    refused([*command, out], "unet/diffusion_pytorch_model.safetensors was added or changed")


@pytest.mark.parametrize(
    ("output", "released", "patterns"),
    [
        (EXPORT_FOLDER, "coreml/export", ["vocab.json", "weight.bin", "model.mlmodel", "Manifest.json", "config.json"]),
        (SITE_FOLDER, "web/format-1", ["page.css", "*.bin", "manifest.json"]),
    ],
)
def test_an_edit_of_a_released_export_shows(tmp_path, output, released, patterns):
    out = shutil.copytree(FIXTURES / released, tmp_path / "out")
    for path in (next(out.rglob(pattern)) for pattern in patterns):
        assert output.objection(out) is None
        path.write_bytes((data := path.read_bytes()) + (b"\n" if path.name == "manifest.json" else b"mine"))
        assert path.name in output.objection(out)
        path.write_bytes(data)
        (added := path.with_name("mine.txt")).touch()
        assert "mine.txt" in output.objection(out)
        added.unlink()


def test_a_packages_index_may_be_saved_again_but_not_edited(tmp_path):
    out = shutil.copytree(FIXTURES / "coreml/export", tmp_path / "out")
    path = next(out.rglob("Manifest.json"))
    index = json.loads(path.read_text())
    index["itemInfoEntries"] = {key.upper(): entry for key, entry in reversed(index["itemInfoEntries"].items())}
    index["rootModelIdentifier"] = index["rootModelIdentifier"].upper()
    path.write_text(json.dumps(index))
    assert EXPORT_FOLDER.objection(out) is None
    for edited in (json.dumps(index | {"note": "mine"}), json.dumps(index).replace("CoreML Model", "My")):
        path.write_text(edited)
        assert "Manifest.json" in EXPORT_FOLDER.objection(out)


@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_dump(cli, refused, photos, tmp_path, is_sealed):
    command = ["store", "dump", photos, "--model", "starter", "--resolution", 32, "--out", out := tmp_path / "out"]
    assert cli(*command).code == 0
    records = torch.load(first := out / "shard-000000.pt", weights_only=True, mmap=False)
    if not is_sealed:
        with first.open("wb") as stream:
            torch.save(records, stream)
    added = shutil.copy(first, out / "shard-000001.pt")
    refused(command, str(added))
    added.unlink()
    assert cli(*command, "--seed", 1).code == 0
    torch.save(records[:1], first)
    refused(command, str(first))


@pytest.mark.parametrize(
    "name", ["cats/001.png", "cats/001.txt", "cats/mine.png", "after/2.png", "before-after.png", "run/logs/a", "site/a"]
)
def test_the_demo_looks_before_it_starts(refused, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    make_image(0).save(path, "PNG")
    refused(["demo", "--no-serve", "--out", tmp_path], "another --out")


def test_the_demo_goes_on_in_its_own_folder(tmp_path):
    tour.write_dataset(tmp_path / "cats", tour.sample_dataset())
    with pytest.raises(LatentsmithError, match="stopped at the command above"):
        tour.tour(write_files(tmp_path, {"cats/.DS_Store": "", "notes.txt": "mine"}), lambda arguments: 2)


def test_gc_leaves_what_the_user_put_in_a_store(cli, tmp_path):
    store = shutil.copytree(RUN.with_name("store"), tmp_path / "store")
    mine = [shutil.copy(path, path.with_stem(f"{path.stem} copy")) for path in list(store.glob("text/*/*/*"))]
    [pin] = store.glob("uses/*")
    for path in pin.glob("*.json"):
        path.unlink()
    for path in pin.glob("*.keys"):
        mine.append(path.rename(path.with_stem(f"{path.stem} copy")))
    assert len(cli("store", "gc", store, "--delete", "--json").json["shards"]) == 2
    assert len(mine) == 4 and all(path.exists() for path in mine)
