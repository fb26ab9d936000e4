"""Who may use the server, and what a page can make it read, write and run."""

import io
import os
import signal
import socket
import stat
from pathlib import PureWindowsPath

import pytest
from PIL import Image
from support.datasets import encode, make_image, write_files, write_photos
from support.servers import wait_until
from support.ui import Interface

from latentsmith.errors import LatentsmithError
from latentsmith.ui.server import SCREENS
from latentsmith.ui.workspace import Workspace

pytestmark = pytest.mark.slow
HUB_TOKEN, SECRET = "a_token_of_no_usual_form", "the words of a private file"
OUTSIDE = "outside the folders"
PNG = encode(make_image(0))


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    home = tmp_path_factory.mktemp("guards")
    write_photos(home / "work/photos")
    write_photos(home / "also")
    write_files(write_photos(home / "private"), {"secret.txt": SECRET})
    write_files(home / "work", {"torch.py": "raise SystemExit('the folder was imported from')"})
    flags = "--host", "127.0.0.2", "--allow", home / "also", "--allow-host", "https://pod.example/"
    with Interface(home / "work", *flags, env={"HF_TOKEN": HUB_TOKEN, "PRIVATE": SECRET}).running() as running:
        yield running
        assert not running.has_torch()


def test_every_route_needs_the_token(ui):
    routes = [route for screen in SCREENS for route in screen.ROUTES]
    assert len(routes) > 30 and ui.url.startswith("http://127.0.0.2:")
    for route in routes:
        [method] = route.methods - {"HEAD"}
        for cookie in ("", f"{ui.cookie}x"):
            assert ui.ask(method, route.path, cookie=cookie).status == 401, route.path
    assert ui.ask("GET", "/?token=%C3%A9", cookie="").status == 401
    assert ui.ask("GET", "/static/../server.py", cookie="").status == 404


def test_the_link_leaves_its_token_in_a_cookie_that_no_script_reads(ui):
    entered = ui.ask("GET", f"//elsewhere.example/runs?token={ui.token}&a=b", cookie="")
    assert (entered.status, entered.headers["location"]) == (303, "/elsewhere.example/runs?a=b")
    assert "HttpOnly" in entered.headers["set-cookie"] and ui.token not in ui.get("/").text
    [kept] = (ui.folder.parent / "cache").rglob("*.token")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("[::1]:9000", 200), ("POD.example", 200), ("evil.example", 403), ("10.1.2.3", 403)],
)
def test_it_answers_only_to_its_own_names(ui, host, status):
    assert ui.ask("GET", "/runs", host=host).status == status


def test_only_its_own_pages_may_change_anything(ui):
    def status(origin, **headers):
        return ui.ask("POST", "/datasets/name", origin=origin, **headers).status

    assert status(ui.url) == status("https://pod.example") == status("https://pod.example", host="pod.example") == 200
    others = ["", "null", "http://evil.example", "http://127.0.0.2:1", f"http://localhost:{ui.port}"]
    assert {status(each) for each in others} == {status("https://pod.example:81", host="pod.example")} == {403}
    assert ui.ask("GET", "/runs", origin="http://evil.example").status == 403
    assert "frame-ancestors 'none'" in ui.get("/runs").headers["content-security-policy"]


def test_nothing_outside_its_folders_is_shown(ui):
    private = ui.folder.parent / "private"
    (ui.folder / "link").symlink_to(private)
    for place in ("../private", str(private), "link", "..\\private", "~", "../PRIVATE"):
        assert OUTSIDE in ui.get("/dataset", path=place).text, place
        assert OUTSIDE in ui.get("/image", file=f"{place}/0.png").text, place
        assert OUTSIDE in ui.get("/dataset", path="photos", references=place).text, place
        assert OUTSIDE in ui.get("/run", path=place).text, place
    assert "not a place on this machine" in ui.get("/dataset", path=private.as_uri()).text
    assert "private" not in ui.get("/").text
    assert Image.open(io.BytesIO(ui.get("/image", file="../also/0.png").data)).size == (96, 64)
    assert "photo number 3" in ui.get("/dataset/cards", path=private.parent / "also").text


def test_a_windows_share_is_refused_before_it_is_looked_at(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(LatentsmithError, match=OUTSIDE):
        patched.setattr(os.path, "exists", None)
        Workspace(PureWindowsPath("C:/work")).admit("//elsewhere.example/share/a.png")


def test_only_weights_are_taken_through_the_links_of_comfyuis_folder(tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["disk/models/a.gguf", "disk/models/a.csv", "disk/b.gguf", "comfy/main.py"], "")
    )
    (tmp_path / "comfy/models").symlink_to(tmp_path / "disk/models")
    workspace = Workspace(tmp_path / "work", models_dir=tmp_path / "comfy")
    workspace.admit_setting(f"{tmp_path}/comfy/models/a.gguf")
    for name in ("comfy/models/a.csv", "comfy/models/../b.gguf", "comfy/models/new.gguf", "disk/models/a.gguf"):
        with pytest.raises(LatentsmithError, match=OUTSIDE):
            workspace.admit_setting(f"{tmp_path}/{name}")


def test_a_link_or_a_table_does_not_lead_out_of_a_dataset(ui):
    private = ui.folder.parent / "private"
    linked = write_files(ui.folder / "linked", {"a.png": PNG})
    (linked / "a.txt").symlink_to(private / "secret.txt")
    write_files(ui.folder / "tabled", {"metadata.csv": f"file_name,text\n{private / '0.png'},a cat\n"})
    for name in ("linked", "tabled"):
        answer = ui.get("/dataset/cards", path=name).text
        assert OUTSIDE in answer and SECRET not in answer
    run = ui.post("/new/start", source="linked", model="starter")["go"]
    wait_until(lambda: "Failed" in ui.ask("GET", run).text, "the job to fail")
    assert OUTSIDE in ui.ask("GET", run).text and not (ui.folder / "runs").exists()


@pytest.mark.parametrize(
    "given",
    [
        *({name: "../private"} for name in ("source", "model", "out", "store", "vae", "score_model", "regularisation")),
        {"init_lora": "../private/a.safetensors:0.5"},
        {"text_encoder": "photos\n../private"},
        {"datasets": '[[datasets]]\nsource = "photos"\nmasks = "../private"'},
        {"previews": '[[previews]]\nprompt = "a"\nreferences = ["../private/0.png"]'},
    ],
    ids=lambda given: next(iter(given)),
)
def test_no_setting_names_a_place_outside(ui, given):
    assert OUTSIDE in ui.post("/new/start", **{"source": "photos", "model": "starter"} | given)["error"]


def test_nor_does_a_run_that_is_gone_on_from(ui):
    config = 'format = 1\nsource = "{}"\nmodel = "{}"\nsteps = 9\n'.format
    files = {"checkpoints/step-000001/lora.safetensors": "", ".latentsmith-run": ""}
    write_files(ui.folder / "data", files | {"config.toml": config("../../private", "starter")})
    write_files(ui.folder / "base", files | {"config.toml": config("../photos", ui.folder.parent / "private")})
    assert OUTSIDE in ui.post("/run/resume", run="data")["error"]
    assert OUTSIDE in ui.post("/new/start", from_run="data@1")["error"]
    assert OUTSIDE in ui.post("/compare/try?run=base", prompt="a")["error"]
    assert OUTSIDE in ui.post("/compare/try?run=data", prompt="a", reference="../private/0.png")["error"]
    assert OUTSIDE in ui.post("/ship/web", run="base")["error"]


def test_no_setting_imports_code(ui):
    started = ui.post("/new/start", source="photos", model="starter", optimizer="os.system")
    assert "would run its code" in started["error"]
    write_files(ui.folder, {"code.toml": 'source = "photos"\nmodel = "starter"\noptimizer = "os.system"\n'})
    assert "would run its code" in ui.post("/new/import", config="code.toml")["error"]


def test_a_job_file_reads_no_variable_and_no_file_outside(ui):
    job = "job: extension\nconfig:\n  name: a\n  process:\n    - type: sd_trainer\n      trigger_word: ${PRIVATE}\n"
    job += "      model: {name_or_path: starter, arch: sd1}\n      datasets: [{folder_path: photos}]\n"
    kohya = 'pretrained_model_name_or_path = "starter"\ntrain_data_dir = "kohya"\nnetwork_module = "networks.lora"\n'
    kohya += 'sample_every_n_steps = 5\nsample_prompts = "../private/secret.txt"\n'
    write_files(ui.folder, {"variable.yaml": job, "kohya.toml": kohya, "kohya/2_cat/a.png": PNG})
    assert "variables are read only on the command line" in ui.post("/new/import", config="variable.yaml")["error"]
    assert OUTSIDE in ui.post("/new/import", config="kohya.toml")["error"]


def test_a_hub_token_reaches_no_page(ui):
    usual, photo = "hf_" + "Ab1" * 12, "hf_20260115_093012_3f2a9c1e-77aa-4b1c-9d0e.png"
    write_files(ui.folder / "careless", {"a.png": PNG, "a.txt": f"{HUB_TOKEN} and\n{usual}", photo: PNG})
    cards = ui.get("/dataset/cards", path="careless").text
    assert "REDACTED and\nREDACTED" in cards and photo in cards
    conflict = ui.post("/dataset/caption?path=careless", name="a.png", was="", text="mine")
    assert conflict["caption"] == "REDACTED and\nREDACTED"


@pytest.mark.parametrize(
    ("folder", "name", "cause"),
    [
        ("../private", "new.png", OUTSIDE),
        ("photos", "../new.png", "not a name"),
        ("photos", "/new.png", "not a name"),
        ("photos", "a\\..\\new.png", "not a name"),
        ("photos", ".git/new.png", "not a name"),
        ("photos", "CON.png", "not a name"),
        ("photos", "a" * 250 + ".png", "not a name"),
        ("photos", "page.html", "not an image or a caption"),
        ("photos", "all.zip", "unpack it"),
        (".latentsmith/jobs/1", "job.json", "latentsmith's own"),
        (".LatentSmith/jobs/1", "job.json", "latentsmith's own"),
        ("photos", "0.txt", "there already"),
    ],
)
def test_an_upload_that_does_not_belong_is_refused(ui, folder, name, cause):
    before = {path: path.read_bytes() for each in ("photos", "../private") for path in (ui.folder / each).iterdir()}
    assert cause in ui.put(folder, name, PNG)["error"]
    assert {
        path: path.read_bytes() for each in ("photos", "../private") for path in (ui.folder / each).iterdir()
    } == before


def test_an_upload_replaces_nothing_and_is_limited(ui):
    other = encode(make_image(1))
    names = [ui.put("taken", "image.png", data)["name"] for data in (PNG, other, PNG, other)]
    assert names == ["image.png", "image-2.png"] * 2
    assert "over 200 MB" in ui.put("taken", "large.png", None, content_length=str(200 * 10**6 + 1))["error"]
    assert ui.put("taken", "image.png", iter([PNG[:9], PNG[9:]])) == {"name": "image.png"}  # In chunks.
    assert "over 200 MB" in ui.put("taken", "large.png", iter([bytes(10**6)] * 200 + [b"0"]))["error"]
    assert ui.ask("POST", "/datasets/name", content_length=str(10**7)).status == 413
    assert sorted(os.listdir(ui.folder / "taken")) == ["image-2.png", "image.png"]
    assert (ui.folder / "taken/image.png").read_bytes() == PNG


def test_a_runs_report_gets_no_scripts(ui):
    write_files(ui.folder / "foreign", {".latentsmith-run": "", "report.html": "<script>alert(1)</script>"})
    assert ui.get("/run/report", path="foreign").headers["content-security-policy"].startswith("sandbox;")


def test_the_token_outlasts_the_server_unless_a_new_one_is_asked_for(ui):
    token, cookie = ui.token, ui.cookie
    for flags, is_same in (((), True), (("--new-token",), False)):
        ui.kill()
        ui.start(*flags)
        assert (ui.token == token, ui.ask("GET", "/runs", cookie=cookie).status == 200) == (is_same, is_same)


def test_ctrl_c_ends_it_quietly_during_an_upload(ui):
    head = f"Host: {ui.url[7:]}\r\nOrigin: {ui.url}\r\nCookie: {ui.cookie}\r\nContent-Length: 99"
    with socket.create_connection(("127.0.0.2", ui.port)) as slow:
        slow.sendall(f"PUT /datasets/file?folder=slow&name=a.png HTTP/1.1\r\n{head}\r\n\r\nabc".encode())
        wait_until(lambda: any(ui.folder.glob("slow/*")), "the upload to begin")
        ui.process.send_signal(signal.SIGINT)
        code = ui.process.wait()
    ui.start()
    assert code == 0 and "ERROR" not in ui.log.read_text() and not any(ui.folder.glob("slow/*"))


def test_a_wrong_folder_or_a_taken_port_is_named(ui, cli, monkeypatch):
    monkeypatch.chdir(ui.folder)
    assert "which is not a folder" in cli("ui", "absent").err
    taken = cli("ui", "--host", "127.0.0.2", "--port", ui.port)
    assert taken.code == 2 and f"Cannot listen on 127.0.0.2:{ui.port}" in taken.err
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "give this to --allow" in cli("ui", "--host", "127.0.0.2", "--port", ui.port).err
