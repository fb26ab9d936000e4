"""New run, Runs, Compare, Ship and This machine, in a browser, on real runs of the starter."""

import io
import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from PIL import Image
from safetensors import safe_open
from support import ROOT, forks
from support.datasets import write_files, write_photos
from support.imported_configs import JOB
from support.pages import chromium  # noqa: F401
from support.runs import metric, same_weights, wait_for_step
from support.servers import wait_until
from support.ui import Interface, expect, follow, hurry, press, set_settings
from support.writable_hub import TOKEN, WritableHub

import latentsmith
from latentsmith.store import upkeep

pytestmark = pytest.mark.browser
BRIEF = {"batch_size": 1, "rank": 4, "preview_every": 0, "validate_every": 0}
ENDLESS = 10**6


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    (home / "ComfyUI/models/loras").mkdir(parents=True)
    with WritableHub() as hub:
        # The web export is then not run before it is opened, which other tests do.
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "LATENTSMITH_BROWSER": "none"}
        flags = "--models-dir", home / "ComfyUI", "--store", home / "store"
        with Interface(home / "work", *flags, env=env).running() as running:
            running.hub, running.store = hub, home / "store"
            yield running
            assert not running.has_torch()
        hub.shutdown()


@pytest.fixture(scope="module")
def first(ui, browser):
    """A newcomer's run, from the empty first screen. Gives what the page forecast, and its command."""
    with ui.page(browser) as page:
        press(page, "Try the starter")
        page.uncheck("#field-preserve")
        prompts = "a red cat in the snow at noon\nit's a <b>cat</b> & $HOME"
        set_settings(page, steps=4, save_every=2, holdout=1, preview_steps=2, preview_prompt=prompts, out="first")
        expect(page.locator("#forecast:not(.stale) #needs")).to_contain_text(re.compile(r"Steps\s*4"))
        seen = page.inner_text("#forecast"), page.inner_text("#command pre")
        press(page, "Start training")
        expect(page.locator("#state")).to_have_text("Finished")
    return seen


def state(page):
    return expect(page.locator("#state"))


def step_of(page):
    return int(re.search(r"Step ([\d,]+)", page.inner_text("#step"))[1].replace(",", ""))


def image_at(ui, link):
    return Image.open(io.BytesIO(ui.ask("GET", link.get_attribute("href")).data))


def test_the_starter_trains_as_the_command_that_is_shown_would(ui, browser, first, cli, monkeypatch):
    forecast, command = first
    assert re.search(r"Download\s+Nothing\s+Disk\s+[\d.]+ MB\s+Memory\s+[\d.]+ [MG]B", forecast) and "fits" in forecast
    shell = ["sh", "-c", command.replace("latentsmith", "printf '%s\\0'", 1)]
    words = subprocess.run(shell, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    monkeypatch.chdir(ui.folder)
    assert cli(*(word.replace("runs/first", "runs/typed") for word in words)).code == 0
    same_weights(ui.folder / "runs/first", ui.folder / "runs/typed")

    for name in ("first", "typed"):
        with ui.page(browser, "/runs") as page:
            follow(page, name)
            state(page).to_have_text("Finished")
            run = ui.folder / "runs" / name
            expect(page.locator("#figures dd").first).to_have_text(f"{metric(run, 'loss')[4]:.4f}")
            expect(page.locator("#figures dd").nth(2)).to_have_text(re.compile(r"[\d.]+ [MG]B"))
            expect(page.locator(".prompt").last).to_have_text("it's a <b>cat</b> & $HOME")
            expect(page.locator("tr.best")).to_contain_text(str(latentsmith.inspect(run)["run"]["best"]))
            latest = image_at(ui, page.locator(".strip a").first)
            assert latest.tobytes() == Image.open(run / "previews/step-000004-0.png").tobytes()


def test_a_queue_outlasts_the_page_and_the_server_and_a_killed_run_resumes(ui, browser, first):
    write_photos(ui.folder / "few", shapes=[(64, 64)])
    given = BRIEF | {"source": "few", "model": "starter", "save_every": 20, "keep_loras": 2}
    for name, steps in (("long", ENDLESS), ("cancelled", 1), ("next", 1)):
        assert "go" in ui.post("/new/start", **given, out=name, steps=steps)
    long = ui.folder / "runs/long"
    with ui.page(browser, "/runs") as page:
        hurry(page)
        expect(page.locator("#queue-cpu .badge")).to_have_text(["Training", "Waiting", "Waiting"])
        page.locator(".run-row", has_text="cancelled").get_by_role("button", name="Cancel").click()
        expect(page.locator("#queue-cpu .title")).to_have_text(["long", "next"])

    with ui.page(browser, "/run?path=runs/long", width=390) as page:
        hurry(page)
        expect(page.locator("#figures")).to_contain_text(re.compile(r"(steps/s|s/step).*MB.*(days|min)", re.DOTALL))
        before = step_of(page)
        ui.kill()
        expect(page.locator("#offline")).to_be_visible()
        wait_until(lambda: (long / "metrics.jsonl").read_text().count("\n") > before + 25, "more steps")
        (training := ui.jobs("train")[0]).suspend()  # Further steps would show nothing.
        ui.start()
        expect(page.locator("#offline")).to_be_hidden()
        state(page).to_have_text("Training")
        assert step_of(page) > before + 20 and not (ui.folder / "runs/next").exists()

        training.kill()
        state(page).to_have_text("Killed")
        expect(page.locator("#failure")).to_contain_text(re.compile("out of memory.*are sound", re.DOTALL))
        killed = step_of(page)
        press(page, "Resume")
        wait_until(lambda: step_of(page) > killed, "the run to pass where it was killed", pause=0.3)
        assert (ui.folder / "runs/next/lora.safetensors").exists() and not (ui.folder / "runs/cancelled").exists()
        press(page, "Stop")
        state(page).to_have_text("Stopped")
        last = step_of(page)
    rows = map(json.loads, (long / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows] == list(range(1, last + 1))
    assert (long / f"checkpoints/step-{last:06d}/state.safetensors").exists()


def test_a_run_of_the_command_line_holds_its_device_and_is_stopped_from_the_page(ui, browser, first):
    run = ui.folder / "elsewhere/own"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (BRIEF | {"steps": ENDLESS}).items()]
    job = forks.command("train", write_photos(ui.folder / "more"), "--model", "starter", "--out", run, *flags)
    process = psutil.Process(job.pid)
    try:
        wait_for_step(job, run, 1)
        process.suspend()  # It keeps its lock.
        with ui.page(browser, "/run?path=runs/first") as page:
            follow(page, "Go on from step 2")
            set_settings(page, lr="1e-5", out="slower", steps=2)
            expect(page.locator("#forecast .refusal")).to_contain_text("so give more")
            expect(page.locator("#start")).to_be_disabled()
            set_settings(page, steps=3)
            press(page, "Start without waiting")
            state(page).to_have_text("Waiting")
            page.goto("/runs")
            expect(page.locator("#queue-cpu .title")).to_have_text(["elsewhere/own", "slower"])
            assert not (ui.folder / "runs/slower").exists()
            press(page, "Stop")
            expect(page.locator("#queue-cpu .badge").first).to_have_text("Stopping")
            process.resume()
            expect(page.locator("#ended .run-row", has_text="elsewhere/own")).to_contain_text("Stopped")
            expect(page.locator("#ended .run-row", has_text="slower")).to_contain_text("Finished")
    finally:
        (run / ".latentsmith-stop").touch()
        with suppress(psutil.NoSuchProcess):
            process.resume()
        ended = job.finish()
    assert "Saved at step" in ended.err
    rates = [metric(ui.folder / "runs" / name, "lr") for name in ("first", "slower")]
    assert rates[0][2] == rates[1][2] and rates[1][3] <= 1e-5 < rates[0][3]


def test_a_failure_shows_its_cause_and_leads_back_to_the_settings(ui, browser, first):
    write_photos(ui.folder / "bad")
    address = ui.post("/new/start", **BRIEF, source="bad", model="starter", resolution=61)["go"]
    with ui.page(browser, address) as page:
        state(page).to_have_text("Failed")
        expect(page.locator("#failure")).to_contain_text(re.compile(r"not 61\. Try \d+ or 64"))
        page.route(re.compile("/new/forecast"), lambda route: route.fulfill(json={}))
        follow(page, "Change the settings")
        expect(page.locator("#field-resolution")).to_have_value("61")
        set_settings(page, rank="many")
        expect(page.locator("#forecast .refusal")).to_contain_text("rank = 'many'")
        set_settings(page, rank=4, out="first")
        expect(page.locator("#forecast .refusal")).to_contain_text("runs/first is a run already")


def test_another_trainers_job_fills_the_form(ui, browser, first, tmp_path):
    write_files(tmp_path, {"my job.yaml": JOB + "      odd_key: 1\n"})
    with ui.page(browser, "/new?source=datasets/sample-cats") as page:
        page.route(re.compile("/new/forecast"), lambda route: route.fulfill(json={}))
        press(page, "Import a job file")
        page.set_input_files("[data-fills]", tmp_path / "my job.yaml")
        expect(page.locator("#config")).to_have_value("my job.yaml")
        press(page, "Import")
        expect(page.locator("#imported")).to_contain_text(re.compile("ai-toolkit.*odd_key", re.DOTALL))
        words = shlex.split(page.locator("#command pre").first.inner_text())
        expect(page.locator("#field-previews")).to_have_value(re.compile("a sign that says fox_v1"))
    wanted = {"train": "datasets/sample-cats", "--out": "runs/my-job", "--model": "klein-4b", "--trigger": "ohwx"}
    assert set(pairwise(words)) >= (wanted | {"--rank": "8", "--lr": "0.0002", "--steps": "200"}).items()


def test_checkpoints_are_compared_by_prompt_and_strength(ui, browser, first):
    first_run, other = ui.folder / "runs/first", ui.folder / "runs/other"
    latentsmith.train(from_run=f"{first_run}@2", out=other, lr=0.02, steps=3, store=ui.store)
    with ui.page(browser, "/compare?run=runs/first") as page:
        expect(page.locator(".sheet thead th")).to_have_text([re.compile("Step 2"), re.compile("Step 4")])
        expect(page.locator("#choices tr.best")).to_contain_text(
            f"{min(metric(first_run, 'validation_loss').values()):.4f}"
        )
        page.select_option("#choose-other", "runs/other")
        page.locator("[name=other_at][value='2']").uncheck()
        expect(page.locator(".sheet thead th")).to_have_text(
            [re.compile(e) for e in ("first.*2", "first.*4", "other.*3")]
        )
        set_settings(page, prompt="a [trigger]\na house", lora_strength="3, 0.5", seed=7, steps=2)
        press(page, "Draw")
        tried = page.locator(".sheet tbody", has_text="steps 2").locator("a")
        expect(tried).to_have_count(12)
        with latentsmith.Pipeline(first_run, steps=2, seed=7) as pipeline:
            wanted = [
                pipeline.sample(prompt, checkpoint=checkpoint, lora_strength=strength).tobytes()
                for prompt in ("a cat", "a house")
                for strength in (0.5, 3)
                for checkpoint in (2, 4, f"{other}@3")
            ]
        assert [image_at(ui, link).tobytes() for link in tried.all()] == wanted and len(set(wanted)) == 12
        press(page, "Draw")
        expect(page.locator(".toast")).to_contain_text("drawn already")

        tried.first.press("Enter")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#zoom p")).to_have_text("first, step 4, strength 0.5: a [trigger]")
        page.keyboard.press("Escape")
        press(page, "Remove what was tried")
        expect(tried).to_have_count(0)
        expect(page.locator(".sheet a")).to_have_count(6)


def test_a_checkpoint_is_shipped(ui, browser, first):
    own, loras = (
        ui.folder / "runs/first/checkpoints/step-000002/lora.safetensors",
        ui.store.parent / "ComfyUI/models/loras",
    )
    with ui.page(browser, "/ship?run=runs/first") as page:
        page.select_option("#step", "2")
        expect(page.locator("#shipment h2")).to_have_text("first-step000002.safetensors")
        with page.expect_download() as download:
            follow(page, "Download")
        assert download.value.suggested_filename == "first-step000002.safetensors"
        assert Path(download.value.path()).read_bytes() == own.read_bytes()

        press(page, "Export the page")
        press(page, "Copy to ComfyUI")
        page.fill("#hub-field-to", "me/cat")
        press(page, "Publish")
        expect(page.locator("#comfy .done")).to_contain_text("checked against PyTorch")
        with safe_open(loras / "first-step000002.safetensors", "np") as file:
            assert all(key.startswith("lora_unet_") for key in file.keys())  # noqa: SIM118
        expect(page.locator("#published")).to_contain_text("Published to me/cat, which is private")
        assert ui.hub.repos["me/cat"].files["cat-step000002.safetensors"] == own.read_bytes()
        assert TOKEN not in page.content()

        expect(page.locator("#web .done")).to_contain_text("It is not verified")
        with page.context.expect_page() as opened:
            follow(page, "Open the page")
        expect(opened.value.locator("body")).to_contain_text("a red cat in the snow at noon")
        assert ui.ask("GET", f"{page.get_attribute('#web a', 'href')}../../runs/first/config.toml").status == 404


def test_this_machine_is_checked_and_its_store_cleaned_up(ui, browser, first, models):
    latentsmith.cache(unused := write_photos(ui.store.parent / "gone"), model=models("sd15"), store=ui.store)
    shutil.rmtree(unused)
    before = upkeep.status(ui.store)["entries"]
    with ui.page(browser, "/machine") as page:
        expect(page.locator("#sizes dd").nth(1)).to_have_text(str(before))
        press(page, "Remove what nothing uses")
        expect(page.locator("#freed")).to_be_visible()
        assert 112 < upkeep.status(ui.store)["entries"] < before
        set_settings(page, model="starter", only="eager")
        press(page, "Run the checks")
        expect(page.locator("#findings")).to_contain_text("Nothing failed")
        expect(page.locator("#findings tbody tr").last).to_contain_text(re.compile("eager.*passed"))


def test_a_run_of_the_first_release_opens(ui, first):
    shutil.copytree(ROOT / "tests/fixtures/jobs/format-1/run", ui.folder / "old")
    assert "Recommended" in ui.get("/run", path="old").text and ui.get("/compare", run="old").status == 200


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_every_screen_fits_and_has_names_for_its_controls(ui, browser, first, width, scheme):
    addresses = ["/", "/dataset?path=datasets/sample-cats", "/new", "/runs", "/run?path=runs/first"]
    unnamed = """() => [...document.querySelectorAll("input:not([type=hidden]), select, textarea, button, a, progress")]
      .filter((e) => !(e.hidden || e.labels?.length || e.ariaLabel || e.querySelector("img")?.alt))
      .filter((e) => !(e.matches("a, button") && e.textContent.trim()))
      .map((e) => e.outerHTML)"""
    background = "getComputedStyle(document.body).backgroundColor"
    with ui.page(browser, "/runs", width=width, color_scheme=scheme) as page:
        page.route(re.compile("/dataset/check|/machine/measure"), lambda route: route.fulfill(json={}))
        for address in [*addresses, "/compare?run=runs/first", "/ship?run=runs/first", "/machine"]:
            assert page.goto(address).ok
            expect(page.locator("nav [aria-current]")).to_be_in_viewport()
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert page.evaluate(unnamed) == [], address
        before = page.evaluate(background)
        assert (int(re.search(r"\d+", before)[0]) < 50) == (scheme == "dark")
        page.locator("[data-theme-switch]:visible").press("Enter")
        page.reload()
        assert page.evaluate(background) != before
