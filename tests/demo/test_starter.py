"""The one model here that has really learned, and the demo that teaches it more."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import stock, webgpu
from support.datasets import some_scenes
from support.runs import PARITY_DB, metric, ours

import latentsmith
from latentsmith.demo import scenes
from latentsmith.demo.judge import NOTHING, judge
from latentsmith.demo.tour import SHOWN

pytestmark = pytest.mark.browser
STARTER = Path(latentsmith.__file__).parent / "starter"
COMMANDS = {"sample", "cache", "train", "export"}


def judged(prompts, lora=None):
    """Drawn by stock diffusers, all in one batch, with the starter's own defaults."""
    pipeline, defaults = stock.load(STARTER), json.loads((STARTER / "latentsmith.json").read_text())
    if lora:
        pipeline.load_lora_weights(lora)
    drawn = pipeline(
        [scene.caption for scene in prompts],
        num_inference_steps=defaults["steps"],
        guidance_scale=defaults["guidance"],
        generator=[torch.Generator().manual_seed(1000 + index) for index in range(len(prompts))],
    )
    return list(map(judge, drawn.images))


def test_the_judge_reads_drawn_scenes_and_nothing_else():
    rng = random.Random(0)
    for scene in some_scenes(scenes.SUBJECTS, 60):
        assert judge(scenes.draw(scene, rng)) == scene
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    assert judge(noise) == scenes.Scene(*[NOTHING] * 4)
    for shape in (scenes.Pen.oval, scenes.Pen.box):
        blob = scenes.backdrop("snow", "day", rng)
        shape(scenes.Pen(blob, 50, 80, 150), scenes.COLOURS["red"], 0, 0, 1, 1)
        assert judge(blob) == scenes.Scene(NOTHING, "red", "snow", "day")


def test_it_is_a_small_ordinary_diffusers_folder():
    assert sum(path.stat().st_size for path in STARTER.rglob("*") if path.is_file()) <= 15e6
    prompt = "a red house by the sea at sunset"
    assert stock.psnr(ours("starter", prompt, steps=10), stock.draw(stock.load(STARTER), prompt, steps=10)) >= PARITY_DB


@pytest.mark.parametrize("is_held_out", [False, True])
def test_it_follows_prompts(is_held_out):
    prompts = some_scenes(scenes.KNOWN_SUBJECTS, 20, lambda scene: scene.is_held_out == is_held_out)
    assert np.mean([seen == scene for seen, scene in zip(judged(prompts), prompts, strict=True)]) >= 0.9


def test_the_demo_trains_it_on_a_cat_and_a_browser_generates_one(cli, tmp_path, monkeypatch):
    served = []

    def type_a_prompt(url):
        with webgpu.chromium() as browser:
            page = browser.new_page()
            page.goto(f"{url}?steps=8&sampler=dpmpp-2m&seed=1")
            page.get_by_text("Ready.").wait_for()
            page.get_by_label("Prompt", exact=True).clear()
            page.get_by_label("Prompt", exact=True).press_sequentially(f"{SHOWN[1].caption}\n")
            page.get_by_text("Done in").wait_for(timeout=webgpu.PATIENCE)
            served.append(judge(webgpu.canvas(page)))

    def visit_and_stop(_):
        type_a_prompt(json.loads(sys.stdout.getvalue())["url"])
        raise KeyboardInterrupt

    monkeypatch.setattr("latentsmith.cli.export.sleep", visit_and_stop)
    done = cli("demo", "--out", tmp_path / "the demo", "--json")
    assert done.code == 0 and done.json["before"] == 0 and done.json["after"] >= 3 and done.json["kept"] >= 3
    assert {line.split()[2] for line in done.err.splitlines() if line.startswith("$ ")} == COMMANDS
    assert json.loads(Path(done.json["site"], "verification.json").read_text())["verified"]
    with Image.open(done.json["picture"]) as sheet:
        assert sheet.width > 512

    run, prompts = Path(done.json["run"]), some_scenes([scenes.NEW_SUBJECT], 12)
    cats = [
        sum(seen.subject == scenes.NEW_SUBJECT for seen in judged(prompts, lora))
        for lora in (None, run / "lora.safetensors")
    ]
    assert cats[0] == 0 and cats[1] >= 10
    prompts = some_scenes(scenes.KNOWN_SUBJECTS, 20)
    assert (
        sum(seen == scene for seen, scene in zip(judged(prompts, run / "lora.safetensors"), prompts, strict=True)) >= 18
    )
    first, *_, last = metric(run, "validation_loss").values()  # On images that it did not train on.
    assert last < 0.8 * first

    latentsmith.export(run, to="webgpu", out=tmp_path / "small", bits=8, no_verify=True)
    with webgpu.static_host(tmp_path / "small") as url:
        type_a_prompt(url)
    assert served == [SHOWN[1]] * 2
