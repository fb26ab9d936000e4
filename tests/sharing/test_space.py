"""What a page says of its model, and `publish` of an export. test_webgpu_visits.py opens a published page."""

import json
import re
import shutil

import pytest
from huggingface_hub import SpaceCard
from safetensors.torch import load_file, save_file
from support import webgpu
from support.writable_hub import in_place_of_the_hub

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.common.source import open_source
from latentsmith.exporters.webgpu.page import page_fields
from latentsmith.sampling.settings import ModelAndLoraSettings

SPACE = "spaces/me/cat"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with in_place_of_the_hub(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def site(tmp_path):
    return shutil.copytree(webgpu.FIXTURES / "format-1", tmp_path / "site")


def said(model, lora=(), **given):
    return page_fields(open_source(ModelAndLoraSettings(model=model, lora=lora)), **given)


def test_a_page_has_its_runs_name_trigger_and_prompts_and_never_a_caption(run):
    wanted = {"name": "cat", "triggers": ["ohwx"], "examples": ["ohwx on a beach", "a dog"]}
    assert said(run) == said(f"{run}@2") == wanted
    given = said(run, title=" My\ncat ", trigger="sks", examples=["[trigger] at https://me:hunter2@example.com/"])
    assert given == {"name": "My cat", "triggers": ["sks"], "examples": ["sks at https://REDACTED@example.com/"]}
    assert said(run, trigger="", examples=[""]) == {"name": "cat", "triggers": [], "examples": []}
    for wrong in ({"title": " "}, {"examples": ["a"] * 13}, {"trigger": "", "examples": ["[trigger]"]}):
        with pytest.raises(LatentsmithError, match=r"--title|--example"):
            said(run, **wrong)
    config = run / "config.toml"  # With no prompts of its own, a run previews captions.
    config.write_text(re.sub(r"(?s)preview_prompt = \[.*?\"a dog\",?\s*\]", "", config.read_text()))
    assert said(run.rename(run.with_name("run-2"))) == {"name": "ohwx", "triggers": ["ohwx"], "examples": []}


@pytest.mark.parametrize(
    ("header", "triggers"),
    [
        ({"modelspec.trigger_phrase": "sks dog"}, ["sks dog"]),
        ({"ss_tag_frequency": '{"1_p3r5on": {"p3r5on": 1}}'}, ["p3r5on"]),  # ai-toolkit's.
        ({"ss_tag_frequency": '{"1_album": {"grandma in hospital": 1}}'}, []),
        ({"ss_tag_frequency": "[1]"}, []),
    ],
)
def test_another_trainers_lora_gives_its_trigger_and_no_tags(run, models, tmp_path, header, triggers):
    save_file(load_file(run / "lora.safetensors"), file := tmp_path / "ink.safetensors", header)
    assert said(models("sd15"), file) == {"name": "ink", "triggers": triggers, "examples": []}


def test_an_export_becomes_a_private_static_space_and_other_files_stay_here(site, hub, cli, monkeypatch):
    monkeypatch.setattr("latentsmith.sharing.space.COMMIT_FILES", 10)
    (site / "photo.jpg").write_bytes(b"private")
    assert "Nothing was sent" in cli("publish", site, "--to", "me/cat", "--dry-run").out and not hub.received
    done = cli("publish", site, "--to", "me/cat", "--base-model", "them/base", "--license", "mit")
    space = hub.repos[SPACE]
    assert f"Published the page to {hub.url}/{SPACE}, which is private" in done.out and "photo.jpg" in done.err
    assert (space.private, space.sdk) == (True, "static") and space.commits > 2 and "photo.jpg" not in space.files
    for name in (*webgpu.manifest(site)["files"], *(f"weights/{each.name}" for each in site.glob("weights/*"))):
        assert space.files[name] == (site / name).read_bytes()
    card = SpaceCard(space.files["README.md"].decode()).data.to_dict()
    wanted = {"sdk": "static", "app_file": "index.html", "models": ["them/base"], "license": "mit"}
    assert wanted.items() <= card.items() and len(card["short_description"]) <= 60
    assert not latentsmith.publish(site, to="me/cat", base_model="them/base", license="mit")["uploaded"]


def test_a_stopped_upload_goes_on_and_a_later_one_replaces_only_what_we_wrote(site, hub, cli, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("latentsmith.sharing.space.COMMIT_FILES", 10)
        patch.setattr("latentsmith.sharing.upload.check_stop", lambda: hub.repos[SPACE].commits and interrupt())
        latentsmith.publish(site, to="me/cat")
    space = hub.repos[SPACE]
    sent = {name for name in space.files if name.startswith("weights/")}
    assert len(sent) == 10 and sent.isdisjoint(latentsmith.publish(site, to="me/cat")["uploaded"])

    for edit in ("/* one */", "/* two */"):
        (site / "page.css").write_text(edit)
        assert latentsmith.publish(site, to="me/cat")["uploaded"] == ["page.css", "manifest.json"]
    manifest = webgpu.manifest(site)
    dropped = f"weights/{manifest['sizes'][0]['schedules'].pop('ddim')['rows'][0]['sha256']}.bin"
    del manifest["files"]["page.js"], manifest["files"]["latentsmith.d.ts"]
    (site / "manifest.json").write_text(json.dumps(manifest))
    space.files |= {"page.js": b"mine", "logo.svg": b"mine", "README.md": space.files["README.md"] + b"Mine."}
    assert "so it stays" in cli("publish", site, "--to", "me/cat").err
    assert {"page.js", "logo.svg"} <= space.files.keys() and space.files.keys().isdisjoint(
        {dropped, "latentsmith.d.ts"}
    )
    space.files["page.css"] = b"edited on the Hub"
    assert "nothing was uploaded: page.css" in cli("publish", site, "--to", "me/cat").err
    assert latentsmith.publish(site, to="me/cat", force=True)["uploaded"] == ["page.css", "README.md"]


def interrupt():
    raise KeyboardInterrupt


def test_weights_that_a_space_cannot_hold_need_a_public_repository(site, hub, cli, monkeypatch):
    monkeypatch.setattr("latentsmith.sharing.space.SPACE_BYTES", 1000)
    assert "me/cat-weights, which must be public" in cli("publish", site, "--to", "me/cat").err and not hub.received
    assert "with its weights in me/cat-weights" in cli("publish", site, "--to", "me/cat", "--public").out
    space, weights = hub.repos[SPACE], hub.repos["me/cat-weights"]
    assert json.loads(space.files["manifest.json"])["weightsUrl"] == f"{hub.url}/me/cat-weights/resolve/main/weights/"
    assert not any(name.endswith(".bin") for name in space.files) and not weights.private
    assert weights.files.keys() == {f"weights/{each.name}" for each in site.glob("weights/*")}


def test_mistakes_are_explained_and_commit_nothing(site, hub, cli, run):
    def error(*arguments, to="me/cat"):
        done = cli("publish", *arguments, "--to", to)
        assert done.code == 2 and not any(repo.commits for repo in hub.repos.values())
        return done.err

    hub.add("spaces/me/app", True, {"app.py": b""}, "gradio")
    hub.add("spaces/me/blog", True, {"index.html": b"Mine"}, "static")
    hub.add("spaces/me/open", False, sdk="static")
    assert "is not a static Space" in error(site, to="me/app") and "index.html" in error(site, to="me/blog")
    assert "is public, so anyone" in error(site, to="me/open") and "are for a run" in error(site, "--no-previews")
    assert "is for a WebGPU export" in error(run, "--weights-to", "me/weights")
    webgpu.first_shard(site).unlink()
    assert "is not a whole export" in error(site)
