"""Exporting, verifying and serving one small model, and what they say of a folder that is not as it should be."""

import gzip
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psutil
import pytest
from support import stock, webgpu
from support.runs import QUIET, flip
from support.webgpu import first_shard, plant

import latentsmith
from latentsmith.cli.export import _stage_line
from latentsmith.exporters.common.source import open_source
from latentsmith.exporters.webgpu import browser, builder, verification
from latentsmith.exporters.webgpu.manifest import SITE
from latentsmith.exporters.webgpu.page import default_title
from latentsmith.sampling.settings import ModelAndLoraSettings

pytestmark = pytest.mark.browser
SIZES = ["16x16", "24x16"]
FOLDER = "the site é #1 100%25"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model") / "a model é #%")


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    webgpu.require_browser()
    out = tmp_path_factory.mktemp("export") / FOLDER
    summary = latentsmith.export(model, to="webgpu", out=out, size=SIZES, bits=4)
    assert summary["verified"] and 10 < summary["quantized_db"]["denoiser"] < 50
    return out


@pytest.fixture
def copy(site, tmp_path, monkeypatch):
    monkeypatch.setattr(browser, "GPU_FLAGS", ())  # The emulator, at the first try.
    return shutil.copytree(site, tmp_path / FOLDER)


def test_the_folder_records_its_check_and_names_no_path(site, model):
    verdict = json.loads((site / "verification.json").read_text())
    kinds = ("denoiser-{}", "denoiser-{}-pair", "sampler-{}", "decoder-{}", "image_encoder-{}")
    stages = [kind.format(size) for size in SIZES for kind in kinds]
    names = ["tokenizer of text_encoder", "noise", "text_encoder", *stages]
    assert [each["name"] for each in verdict["stages"] if each["variant"] in (None, "register")] == names
    assert {"workgroup", "subgroups"} <= {each["variant"] for each in verdict["stages"]}
    assert verdict["verified"] and min(stage["decibels"] or 999 for stage in verdict["stages"]) > 100
    assert all(each["name"] in _stage_line(each) for each in verdict["stages"])
    texts = [path.read_bytes() for path in site.rglob("*.*") if path.suffix != ".bin"]
    assert not any(str(model.parent).encode() in text for text in texts)


def test_all_but_the_weights_is_a_small_download(site):
    assert sum(len(gzip.compress(path.read_bytes())) for path in site.rglob("*.*") if path.suffix != ".bin") < 100_000


def test_the_runtime_has_no_template_within_a_template():
    """rjsmin takes the inner one's text for code, and removes its spaces."""
    assert not [path.name for path in SITE.glob("runtime/*.js") if re.search(r"\$\{[^}]*`", path.read_text("utf-8"))]


@pytest.mark.parametrize("full", [False, True])
def test_a_fine_tunes_page_is_named_after_its_run(model, photos, tmp_path, full):
    latentsmith.train(photos, model, tmp_path / "my cat", **QUIET | {"steps": 1, "resolution": 16, "full": full})
    titles = [default_title(open_source(ModelAndLoraSettings(model=each))) for each in (tmp_path / "my cat", model)]
    assert titles == ["my cat", model.name]


def test_planted_faults_fail_verify(cli, copy):
    plant(copy, "kernels/attention-workgroup.wgsl", "total * kept", "total")
    plant(copy, "runtime/noise.js", "Math.cos", "Math.sin")
    plant(copy, "runtime/normalizers.js", "toLowerCase", "toString")
    plant(copy, "runtime/pipeline.js", "stagesOf(this.manifest)", "this.manifest.encoders")  # One stage is enough.
    done = cli("verify", copy, "--json")
    failed = {(stage["name"], stage["variant"]) for stage in done.json["stages"] if stage["fault"]}
    assert {name for name, variant in failed if variant in (None, "register")} == {"tokenizer of text_encoder", "noise"}
    assert ("text_encoder", "workgroup") in failed
    assert done.code == 2 and "failed its check" in done.err
    assert not json.loads((copy / "verification.json").read_text())["verified"]


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def claim(site, **network):
    stock.edit_json(site / "manifest.json", networks={"denoiser": {"banks": [], "table": []} | network})


PART = {"sha256": "0" * 64, "bytes": 2**24}
UNUSABLE = {
    "part cut short": (lambda site: halve(first_shard(site)), "cut short, or of the wrong size: weights/"),
    "part missing": (lambda site: first_shard(site).unlink(), "lacks weights/"),
    "no weights": (lambda site: shutil.rmtree(site / "weights"), "lacks weights/"),
    "page cut short": (lambda site: halve(site / "page.js"), "cut short, or of the wrong size: page.js"),
    "module cut short": (lambda site: halve(site / "runtime/gpu.js"), "of the wrong size: runtime/gpu.js"),
    "empty program": (lambda site: os.truncate(site / "programs/text_encoder.json", 0), "programs/text_encoder.json"),
    "no module": (lambda site: (site / "latentsmith.js").unlink(), "lacks latentsmith.js"),
    "no manifest": (lambda site: (site / "manifest.json").unlink(), "lacks manifest.json"),
    "manifest cut short": (lambda site: halve(site / "manifest.json"), "manifest.json is damaged"),
    "another's manifest": (lambda site: (site / "manifest.json").write_text('{"name": "a"}'), "is damaged"),
    "deep manifest": (lambda site: (site / "manifest.json").write_text("[" * 10**6), "is damaged"),
    "no sizes": (lambda site: stock.edit_json(site / "manifest.json", sizes=[]), "is damaged"),
    "file outside": (lambda site: stock.edit_json(site / "manifest.json", files={"../a": "0" * 64}), "is damaged"),
    "huge part": (lambda site: claim(site, table=[PART | {"bytes": 10**15}]), "is damaged"),
    "huge bank": (lambda site: claim(site, banks=[[PART] * 9]), "is damaged"),
    "many banks": (lambda site: claim(site, banks=[[PART]] * 10**4), "lacks weights/000"),
    "newer": (lambda site: (site / "manifest.json").write_text('{"format": 3}'), "its format is 3, and this"),
    "foreign": (lambda site: shutil.rmtree(site) or site.mkdir() or (site / "manifest.json").touch(), "is not a"),
    "absent": (shutil.rmtree, "is not a"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_verify_and_serve_name_what_is_wrong_with_a_folder(cli, copy, monkeypatch, name):
    monkeypatch.setattr("latentsmith.cli.export.sleep", lambda _: pytest.fail("it is being served"))
    damage, said = UNUSABLE[name]
    damage(copy)
    for done in (cli("verify", copy), cli("serve", copy, "--port", "0")):
        assert done.code == 2 and said in done.err


@pytest.mark.parametrize("name", ["part", "programs/decoder-16x16.json", "runtime/generate.js"])
def test_verify_finds_one_wrong_byte_and_withdraws_the_verdict(cli, copy, name):
    flip(path := first_shard(copy) if name == "part" else copy / name, 100)
    done = cli("verify", copy)
    assert done.code == 2 and "not as they were written" in done.err and path.name in done.err
    assert not json.loads((copy / "verification.json").read_text())["verified"]


def test_a_failed_check_is_a_failed_export_and_the_earlier_one_stays(cli, model, copy, monkeypatch):
    def write_broken(folder, shaders, write=builder.write_shaders):
        write(folder, [each | {"code": f"{each['code']} let"} for each in shaders])

    before = (copy / "manifest.json").read_bytes()
    monkeypatch.setattr(builder, "write_shaders", write_broken)
    done = cli("export", model, "--to", "webgpu", "--out", copy, "--size", "16")
    assert done.code == 2 and "was not kept" in done.err and "does not compile" in done.err
    assert (copy / "manifest.json").read_bytes() == before and os.listdir(copy.parent) == [FOLDER]


@pytest.mark.parametrize("name", ["page.css", "weights/notes.txt"])
def test_a_file_that_the_user_changed_or_added_is_not_replaced(cli, model, copy, name):
    (copy / name).write_text("mine")
    done = cli("export", model, "--to", "webgpu", "--out", copy, "--no-verify")
    assert done.code == 2 and "not just an earlier export" in done.err and (copy / name).read_text() == "mine"


def test_an_emulator_that_is_too_slow_leaves_the_verdict_alone(cli, copy, monkeypatch):
    monkeypatch.setattr(verification, "EMULATED_OPERATIONS", 1e3)
    (copy / "page.css").write_text("/* An edited page is no damage, */")
    (copy / "latentsmith.js").write_bytes((copy / "latentsmith.js").read_bytes().replace(b"\n", b"\r\n"))  # nor this.
    done = cli("verify", copy)
    assert done.code == 2 and all(words in done.err for words in ("not verified", "--slow", "not checked: page.css."))
    assert json.loads((copy / "verification.json").read_text())["verified"]


def test_a_gpu_that_is_too_small_is_no_fault_of_the_export(cli, copy):
    plant(copy, "latentsmith.js", "export const describe ", f"{webgpu.NO_MEMORY}; export const describe ")
    done = cli("verify", copy, "--json")
    assert done.json["faults"] == [] and "not verified" in done.err and "too little memory" in done.err


def test_nor_is_a_browser_that_is_killed(cli, copy, monkeypatch):
    earlier, call = psutil.Process().children(recursive=True), browser.Tab.call

    def kill_first(*arguments):
        for process in set(psutil.Process().children(recursive=True)) - set(earlier):
            with suppress(psutil.Error):
                if "--enable-unsafe-webgpu" in " ".join(process.cmdline()):
                    process.kill()
        return call(*arguments)

    monkeypatch.setattr(browser.Tab, "call", kill_first)
    done = cli("verify", copy, "--json")
    assert done.code == 2 and done.json["faults"] == [] and "not verified: the browser stopped" in done.err
    assert json.loads((copy / "verification.json").read_text())["verified"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--bits", "6"], "16, 8 or 4 bits"),
        (["--size", "33x32"], "multiples of 2"),
        (["--size", "2x2"], "too small"),
        (["--weights-url", "s3://bucket/cat"], "address of a folder"),
        (["--dtype", "float16"], "does not apply"),
        ([], "not just an earlier export"),
    ],
)
def test_mistakes_are_refused_before_any_weights_are_read(cli, model, copy, loads, flags, said):
    (copy / "notes.txt").write_text("mine")
    done = cli("export", model, "--to", "webgpu", "--out", copy, *flags)
    assert done.code == 2 and said in done.err and loads == []


def test_serve_gives_only_its_folder_and_only_on_loopback(cli, copy):
    (copy.parent / "secret.txt").write_text("no")
    (copy / "link.txt").symlink_to(copy.parent / "secret.txt")
    command = [sys.executable, "-m", "latentsmith", "serve", copy, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore_interrupts) as server:
        try:
            url = urlsplit(json.loads(server.stdout.readline())["url"])

            def get(path, **headers):
                with closing(http.client.HTTPConnection(url.hostname, url.port)) as connection:
                    connection.request("GET", path, headers=headers)
                    return connection.getresponse()

            assert get("/?prompt=a").status == 200 and get("/page.js").headers["Content-Type"] == "text/javascript"
            outside = ["/../secret.txt", "/%2e%2e/secret.txt", "/link.txt", "/weights/", "/%00"]
            assert [get(path).status for path in outside] == [404] * 5 and get("/", Host="other.test").status == 403
            assert url.hostname == "127.0.0.1" == psutil.Process(server.pid).net_connections()[0].laddr.ip
            assert "--port" in cli("serve", copy, "--port", url.port).err
            assert "not a WebGPU export" in cli("serve", copy.parent).err
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def restore_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
