"""What New run makes of names, job files and a busy device, and what Ship offers, with no browser."""

import html
import json
import re
import shlex
from urllib.parse import parse_qsl, urlencode, urlsplit

import psutil
import pytest
from support.datasets import write_files, write_photos
from support.servers import wait_until
from support.ui import Interface

from latentsmith.cli.main import build_app
from latentsmith.files.locks import locked
from latentsmith.training.config.config_files import read_settings
from latentsmith.training.config.settings import TrainSettings
from latentsmith.ui.forms import TABLES_FILE, train_command
from latentsmith.ui.screens.new_run import FIELDS

pytestmark = pytest.mark.slow
GIVEN = {"source": "photos", "model": "starter"}


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    home = tmp_path_factory.mktemp("new-run")
    for name in ("photos", "more"):
        write_photos(home / "work" / name, shapes=[(64, 64)])
    with Interface(home / "work").running() as running:
        yield running


def write_run(folder, settings="", weights="lora"):
    files = {f"checkpoints/step-000001/{weights}.safetensors": "", ".latentsmith-run": ""}
    return write_files(folder, files | {"config.toml": f'format = 1\nmodel = "starter"\n{settings}'})


def imported(ui, file, **query):
    reply = ui.post(f"/new/import?{urlencode(query)}", config=file)
    assert "error" not in reply
    return dict(parse_qsl(urlsplit(reply["go"]).query))


@pytest.mark.parametrize(
    "given",
    [
        {"no_text": False},
        {"repeats": 2, "flip": True, "datasets": [{"source": "./more", "repeats": 5}]},
        {"preview_steps": 30, "preview_model": "sdxl", "previews": [{"prompt": "a", "steps": 4, "guidance": 2.0}]},
    ],
    ids=lambda given: list(given)[-1],
)
def test_the_command_leaves_the_tables_as_the_page_has_them(tmp_path, monkeypatch, given):
    command, file = train_command(GIVEN | given, FIELDS)
    monkeypatch.chdir(write_files(tmp_path, {TABLES_FILE: file}))
    _, parsed, _ = build_app().parse_args(shlex.split(command)[1:], exit_on_error=False)
    flags = parsed.kwargs | {"source": parsed.args[0]}
    read, wanted = (
        each.model_dump_json()
        for each in (read_settings(flags, flags.pop("config")), TrainSettings.given(**GIVEN | given))
    )
    assert read.replace("././", "./") == wanted


def test_a_setting_that_a_table_overrules_is_named(ui):
    tables = '[[datasets]]\nsource = "more"\nresolution = 64'
    assert "their own --resolution keep" in ui.get("/new", **GIVEN, datasets=tables, resolution=96, flip="on").text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("..", "for other files"),
        ("runs/", "for other files"),
        ("./more", "for other files"),
        (".latentsmith/run", "latentsmith's own"),
        ("./" + "a" * 300, "too long"),
    ],
    ids=lambda each: each[:20],
)
def test_a_run_gets_a_folder_of_its_own(ui, name, cause):
    page = ui.get("/new", **GIVEN, out=name)
    assert page.status == 200 and cause in html.unescape(page.text)
    assert cause in ui.post("/new/start", **GIVEN, out=name)["error"]


def test_what_was_chosen_takes_the_place_of_a_files_paths_and_an_earlier_files_do_not(ui):
    write_run(ui.folder / "old", 'source = "../photos"\nvae = "/elsewhere/vae.safetensors"\nno_text = false\n')
    write_files(ui.folder, {"other.toml": 'source = "more"\nmodel = "sd15"\nvae = "sd15"\n'})
    first = imported(ui, "old/config.toml", vae="starter")
    page = ui.get("/new", **first).text
    assert (
        "in place of the file's: --vae." in page
        and "<span>--out</span> runs/photos <span>--vae</span> starter<" in page
    )
    second = imported(ui, "other.toml", **first)
    assert [second[name] for name in ("source", "model", "vae", "out")] == ["more", "sd15", "starter", "runs/other"]
    for job in ui.folder.glob(".latentsmith/jobs/*"):
        assert ui.get("/new", imported=job.name).status == 200


def test_a_file_that_a_job_names_is_not_copied_under_another_name(ui):
    def second(name):
        return [ui.put(".", name, text, "/new/file") for text in (b"a = 1", b"a = 2")][1]

    assert second("job.toml") == {"name": "job-2.toml"}
    assert all("there already" in second(name)["error"] for name in ("dataset.toml", "samples.txt"))


def test_each_page_has_its_forecast_for_all_the_memory_of_a_busy_device(ui):
    address, pages = f"/new?{urlencode(GIVEN | {'device': 'cpu'})}", ("desk", "phone")
    with locked(write_run(ui.folder / "busy", 'device = "cpu"').joinpath(".latentsmith-run"), "It is held."):
        for visit in pages:
            assert json.loads(ui.ask("POST", address.replace("/new", "/new/forecast"), x_visit=visit).text) == {}
        wait_until(lambda: not ui.jobs("forecast"), "both checks", pause=0.3)
        for visit in pages:
            page = ui.ask("GET", address, x_visit=visit).text
            room = int(re.search(r'<progress max="(\d+)"', page)[1])
            assert (
                room >= psutil.virtual_memory().total and "Add to the queue" in page and "--memory</span>" not in page
            )


def test_ship_offers_what_a_kind_of_run_can_give(ui):
    write_run(ui.folder / "whole", "full = true", "state")
    write_run(ui.folder / "loha", 'adapter = "loha"')
    whole, loha = (ui.get("/ship", run=name).text for name in ("whole", "loha"))
    assert ">single-file<" in whole and ">kohya<" not in whole and ">kohya<" in loha
    assert "A LoHa of" in loha and "diffusers both read" not in loha
    assert "Name the repository" in ui.post("/ship/publish", run="loha")["error"]
