"""`publish`, through huggingface_hub's own client, to a stand-in on loopback."""

import io
import json
import re
import shlex
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image
from support import FIXTURES, stock
from support.datasets import write_photos
from support.loras import fused
from support.runs import QUIET, shorten_captions
from support.writable_hub import TOKEN, in_place_of_the_hub

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.sharing.card import write_card
from latentsmith.sharing.gallery import GalleryImage

LORA, PREVIEWS = "cat-step000004.safetensors", [f"previews/step-000004-{index}.png" for index in range(2)]


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    with in_place_of_the_hub(monkeypatch, tmp_path) as server:
        yield server


def test_the_lora_its_previews_and_a_card_go_to_a_private_repository(run, stand_in, cli, models, tmp_path):
    done = cli("publish", "cat", "--to", "me/cat", "--base-model", "them/base", "--license", "mit")
    repo = stand_in.repos["me/cat"]
    assert (
        f"Published step 4 to {stand_in.url}/me/cat, which is private" in done.out and TOKEN not in done.out + done.err
    )
    assert repo.private and repo.commits == 1 and repo.files.keys() == {LORA, "README.md", *PREVIEWS}
    assert b"red hat" in repo.files[LORA] and "has the words of its captions" in done.err
    assert repo.files[LORA] == (run / "lora.safetensors").read_bytes()
    for name in PREVIEWS:
        assert Image.open(io.BytesIO(repo.files[name])).tobytes() == Image.open(run / name).tobytes()
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.base_model, card.data.instance_prompt, card.data.license) == ("them/base", "ohwx", "mit")
    prompts = ["ohwx on a beach", "a dog"]
    assert card.data.widget == [{"text": p, "output": {"url": url}} for p, url in zip(prompts, PREVIEWS, strict=True)]
    sent = b"".join([*stand_in.received, *repo.files.values()])
    assert not any(word.encode() in sent for word in ("private-folder", "family-album", "hunter2", tmp_path.name))

    # The card's own line, on what was uploaded.
    (tmp_path / "me/cat").mkdir(parents=True)
    (tmp_path / "me/cat" / LORA).write_bytes(repo.files[LORA])
    pipeline = stock.load(models("sd15"))
    exec(re.search(r"^pipeline\.load_lora_weights.*", card.text, re.MULTILINE)[0], {"pipeline": pipeline})
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    expected = fused(models("sd15"), (run / "lora.safetensors", 1.0))
    torch.testing.assert_close(pipeline.unet.state_dict(), expected.unet.state_dict())


def test_the_card_says_when_another_model_drew_its_images(run, stand_in):
    config = run / "config.toml"
    config.write_text(f'preview_model = "/private-folder/turbo.safetensors"\n{config.read_text()}')
    latentsmith.publish(run, to="me/cat")
    card = stand_in.repos["me/cat"].files["README.md"].decode()
    assert "were drawn by `turbo.safetensors`" in card and "private-folder" not in card


def test_publishing_again_replaces_only_our_own_card(run, stand_in, cli):
    latentsmith.publish("cat", to="me/cat")
    repo = stand_in.repos["me/cat"]
    assert "is up to date" in cli("publish", "cat", "--to", "me/cat").out and repo.commits == 1
    assert latentsmith.publish("cat@2", to="me/cat", no_previews=True)["uploaded"] == [
        *("cat-step000002.safetensors", "README.md")
    ]
    assert LORA in repo.files and b"widget" not in repo.files["README.md"]
    edited = repo.files["README.md"] = repo.files["README.md"] + b"My own words.\n"
    assert "so it stays" in cli("publish", "cat@best", "--to", "me/cat").err and repo.files["README.md"] == edited
    repo.files[LORA] = b"another run's"
    assert "under the same names" in cli("publish", "cat", "--to", "me/cat").err and repo.commits == 2
    assert latentsmith.publish("cat", to="me/cat", force=True)["uploaded"] == [LORA, "README.md"]


@pytest.mark.parametrize("is_private", [False, True])
def test_who_sees_an_existing_repository_never_changes_and_must_be_what_was_asked(run, stand_in, is_private):
    stand_in.add("me/cat", is_private)
    with pytest.raises(LatentsmithError, match="is private, and --public" if is_private else "is public, so anyone"):
        latentsmith.publish("cat", to="me/cat", public=is_private)
    assert not stand_in.blobs and not stand_in.repos["me/cat"].files
    for name in ("me/cat", "me/new"):
        assert latentsmith.publish("cat", to=name, public=not is_private)["private"] == is_private
        assert stand_in.repos[name].private == is_private and stand_in.repos[name].commits == 1


def test_a_training_image_in_the_place_of_a_preview_is_not_sent(run, trained, stand_in, cli):
    shutil.copy(trained[1]["source"] / "0.png", run / PREVIEWS[0])
    shutil.copy(trained[1]["source"] / "1.png", run / "previews/step-000004-2.png")
    assert "is not as the run drew it" in cli("publish", "cat", "--to", "me/cat").err
    assert stand_in.repos["me/cat"].files.keys() == {LORA, "README.md", PREVIEWS[1]}
    with (run / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 4, "copies": 0.5}) + "\n")
    done = cli("publish", "cat", "--to", "me/cat", "--dry-run", "--json")
    assert "near-copies" in done.err and done.json["files"].keys() == {LORA, "README.md"}


@pytest.mark.parametrize("is_edit", [True, False])
def test_previews_that_were_drawn_from_references_are_not_sent(models, photos, tmp_path, monkeypatch, cli, is_edit):
    shorten_captions(monkeypatch)
    before, run = write_photos(tmp_path / "before"), tmp_path / "edit"
    given = {"references": before} if is_edit else {"preview_reference": photos / "0.png"}
    latentsmith.train(
        photos, models("klein"), run, **QUIET | given | {"steps": 1, "preview_every": 1, "preview_steps": 1}
    )
    config = run / "config.toml"  # As resuming with other previews leaves it.
    config.write_text(re.sub(r"preview_reference = \[[^]]*\]", "", config.read_text()))
    done = cli("publish", run, "--to", "me/edit", "--json")
    assert (run / "previews/step-000001-0.png").exists() and "reference images" in done.err
    assert done.json["uploaded"] == ["edit-step000001.safetensors", "README.md"]
    assert ModelCard(done.json["card"]).data.pipeline_tag == ("image-to-image" if is_edit else "text-to-image")


def test_a_resized_export_of_the_same_step_may_take_its_place(run, stand_in):
    small = latentsmith.export("cat@2", to="kohya", rank=2, no_training_metadata=True, no_verify=True)["out"]
    with pytest.raises(LatentsmithError, match="not an export of step 4"):
        latentsmith.publish("cat", to="me/cat", lora=small)
    summary = latentsmith.publish("cat@2", to="me/cat", lora=small)
    assert summary["uploaded"][0] == "cat-step000002-rank2.safetensors" and "resized by SVD" in summary["card"]
    assert b"red hat" not in b"".join(stand_in.received)


@pytest.mark.parametrize(
    ("model", "base"),
    [
        ("them/base@main", "them/base"),
        ("them/base/one.safetensors", "them/base"),
        ("/data/base", None),
        ("starter", None),
    ],
)
def test_a_dry_run_sends_nothing_and_the_base_model_is_named_if_it_is_on_the_hub(
    run, stand_in, monkeypatch, model, base
):
    monkeypatch.delenv("HF_TOKEN")
    config = run / "config.toml"
    config.write_text(re.sub(r"(?m)^model = .*", f'model = "{model}"', config.read_text()))
    summary = latentsmith.publish("cat", to="me/cat", dry_run=True)
    assert ModelCard(summary["card"]).data.base_model == base and not stand_in.received


def test_a_run_of_the_first_release_is_published_without_its_unsealed_previews(stand_in):
    summary = latentsmith.publish(FIXTURES / "jobs/format-1/run", to="me/old")
    assert summary["uploaded"] == ["old-step000002.safetensors", "README.md"]


def test_mistakes_are_explained_and_commit_nothing(run, stand_in, cli, monkeypatch):
    def error(*arguments):
        done = cli("publish", *arguments)
        assert done.code == 2 and not any(repo.files for repo in stand_in.repos.values())
        return done.err

    assert "USER/NAME" in error("cat", "--to", "cat") and "is not a run" in error("dog", "--to", "me/cat")
    assert "begins with your name" in error("cat", "--to", "them/cat")
    stand_in.failing = "/commit/main"
    assert "The disk is on fire" in error("cat", "--to", "me/cat")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in (said := error("cat", "--to", "me/cat")) and "hf_expired" not in said
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hugging Face token" in error("cat", "--to", "me/cat")
    (run / "lora.safetensors").write_bytes((run / "lora.safetensors").read_bytes()[:-1] + b"\x01")
    assert "not as the run saved it" in error("cat", "--to", "me/cat")


def test_a_trigger_and_a_prompt_stay_text():
    text = "`x` <img src=a> [a](b) | 'q\" $(ls) {{ 1 }}\n---\n```\nlicense: mit"
    facts = {"kind": "LoRA", "rank": 4, "trigger": text, "training": {"optimizer": text}}
    card = ModelCard(write_card("me/cat", LORA, facts, [GalleryImage("a.png", text, b"")], "them/base", None, False))
    line = text.replace("\n", " ")
    assert (card.data.instance_prompt, card.data.widget[0]["text"], card.data.license) == (line, line, None)
    tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
    inline = [child for token in tokens for child in token.children or ()]
    assert [each.content for each in inline if "<img" in each.content and each.type == "code_inline"] == [line] * 2
    assert not any(each.type == "html_inline" for each in inline)
    python, shell = (token.content for token in tokens if token.type == "fence")
    assert eval(re.search(r"prompt=(.*)\)\.images", python)[1]) == line
    assert f"--prompt={line}" in shlex.split(shell.splitlines()[-1])
