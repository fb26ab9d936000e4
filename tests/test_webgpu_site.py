"""One small export, from the command to the page: verifying, serving, loading, and all that can go wrong."""

import gzip
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

import diffusers
import psutil
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from support import stock, webgpu
from support.runs import flip

import latentsmith
from latentsmith.exporters.webgpu import building, verification

MARKUP = '<img src=x onerror="document.title=1"> & é'
NO_MEMORY = "GPUDevice.prototype.popErrorScope = async () => new GPUOutOfMemoryError('full')"
SIZES = ["32x32", "48x32"]


@pytest.fixture(scope="module")
def model(models, tmp_path_factory):
    """As small as a model with every kind of kernel can be, since an emulator compiles and runs it many times."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "norm_num_groups": 8, "attention_head_dim": 4}
    pipeline = stock.load(models("sd15"))
    pipeline.unet = diffusers.UNet2DConditionModel(cross_attention_dim=32, **blocks, **sizes)
    pipeline.vae = diffusers.AutoencoderKL(
        **{name: value[:2] if isinstance(value, list) else value for name, value in stock.VAE.items()},
        mid_block_add_attention=False,
    )
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("model") / "<b>small")
    return folder


@pytest.fixture(scope="module")
def site(browser, model, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "the site é"
    assert latentsmith.export(model, to="webgpu", out=out, size=SIZES)["verified"]
    return out


@pytest.fixture
def copy(site, tmp_path):
    return shutil.copytree(site, tmp_path / "site")


@pytest.fixture(scope="module")
def browser():
    with webgpu.chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    with closing(browser.new_context()) as context:
        context.set_default_timeout(webgpu.PATIENCE)
        yield context.new_page()


@pytest.fixture(scope="module")
def loaded(browser, site):
    """A page with the export as its `model`, which has chosen its own kernels."""
    with webgpu.static_host(site) as url, closing(browser.new_page()) as opened:
        webgpu.load(opened, url)
        yield opened


def part(site, parts):
    return site / "weights" / f"{parts[0]['sha256']}.bin"


def first_part(site):
    return part(site, manifest(site)["networks"]["denoiser"]["banks"][0])


def manifest(site):
    return json.loads((site / "manifest.json").read_text())


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def failure(page, call):
    return page.evaluate(
        f"Promise.resolve().then(async () => {call}).then(() => 'no error', (e) => `${{e.code}}: ${{e}}`)"
    )


def test_the_folder_records_its_check_and_names_no_path(site, model):
    verdict = json.loads((site / "verification.json").read_text())
    stages = [f"{stage}-{size}" for size in SIZES for stage in ("denoiser", "sampler", "decoder")]
    names = ["tokenizer of text_encoder", "noise", "text_encoder", *stages]
    assert [(s["name"], s["variant"]) for s in verdict["stages"]] == [
        (n, v) for v in verification.VARIANTS for n in names
    ]
    assert verdict["verified"] and min(stage["decibels"] or 999 for stage in verdict["stages"]) > 100
    texts = [path.read_bytes() for path in site.rglob("*.*") if path.suffix != ".bin"]
    assert not any(str(model.parent).encode() in text for text in texts)
    assert sum(len(gzip.compress(text)) for text in texts) < 100_000


def test_sizes_share_their_weights(site, model):
    halves = 2 * sum(each.numel() for each in stock.load(model).unet.parameters())
    assert (
        halves
        < sum(part["bytes"] for bank in manifest(site)["networks"]["denoiser"]["banks"] for part in bank)
        < 1.1 * halves
    )


def test_planted_faults_fail_verify(cli, copy):
    replace_in(copy / "kernels/attention-workgroup.wgsl", "total * kept", "total")
    replace_in(copy / "runtime/noise.js", "Math.cos", "Math.sin")
    replace_in(copy / "runtime/normalizers.js", "toLowerCase", "toString")
    done = cli("verify", copy, "--json")
    failed = {(stage["name"], stage["variant"]) for stage in done.json["stages"] if stage["fault"]}
    assert {name for name, variant in failed if variant == "register"} == {"tokenizer of text_encoder", "noise"}
    assert {("text_encoder", "workgroup"), ("denoiser-48x32", "workgroup")} < failed
    assert done.code == 2 and "failed its check" in done.err
    assert not json.loads((copy / "verification.json").read_text())["verified"]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda site: flip(first_part(site), 100), "its checksum is wrong"),
        (lambda site: part(site, manifest(site)["sizes"][1]["schedules"]["ddim"]["rows"]).unlink(), "answers 404"),
        (lambda site: replace_in(site / "kernels/moments.wgsl", "let pivot", "let"), "moments does not compile"),
        (lambda site: stock.edit_json(site / "manifest.json", format=2), "has format 2"),
        (lambda site: (site / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda site: stock.edit_json(site / "manifest.json", sizes=None), "manifest.json is damaged"),
        (lambda site: (site / "page.js").unlink(), "lacks page.js"),
        (shutil.rmtree, "is not a folder that"),
    ],
)
def test_verify_names_the_damage(cli, copy, damage, said):
    damage(copy)
    done = cli("verify", copy)
    assert done.code == 2 and said in done.err


def test_a_failed_check_is_a_failed_export_and_the_earlier_one_stays(cli, model, copy, monkeypatch):
    before = (copy / "manifest.json").read_bytes()
    monkeypatch.setattr(building, "round_weights", lambda *_: None)  # So PyTorch has other weights.
    done = cli("export", model, "--to", "webgpu", "--out", copy, "--size", "32", "--bits", "4")
    assert done.code == 2 and "differs from PyTorch's" in done.err
    assert (copy / "manifest.json").read_bytes() == before and os.listdir(copy.parent) == ["site"]


@pytest.mark.parametrize("name", ["page.css", "weights/notes.txt"])
def test_a_file_that_the_user_changed_or_added_is_not_replaced(cli, model, copy, name):
    (copy / name).write_text("mine")
    done = cli("export", model, "--to", "webgpu", "--out", copy, "--no-verify")
    assert done.code == 2 and "not just an earlier export" in done.err and (copy / name).read_text() == "mine"


def test_with_no_browser_it_is_not_verified_and_the_weights_may_be_elsewhere(cli, model, page, tmp_path, monkeypatch):
    class Shared(webgpu.Quiet):
        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

    monkeypatch.setattr("latentsmith.exporters.webgpu.browser.find_spec", lambda name: None)
    site = tmp_path / "site"
    with webgpu.static_host(tmp_path, Shared) as elsewhere, webgpu.static_host(site) as url:
        flags = ["--size", "32", "--bits", "8", "--weights-url", f"{elsewhere}moved", "--json"]
        done = cli("export", model, "--to", "webgpu", "--out", site, *flags)
        assert done.code == 0 and not done.json["verified"] and 30 < done.json["quantized_db"]["denoiser"] < 60
        assert all(words in done.err for words in ("not verified", "pip install '.[verify]'", "latentsmith verify"))
        (site / "weights").rename(tmp_path / "moved")
        webgpu.load(page, url)
        assert page.evaluate("model.info.bits") == 8


def test_an_emulator_that_is_too_slow_leaves_the_verdict_alone(cli, copy, monkeypatch):
    monkeypatch.setattr(verification, "EMULATED_OPERATIONS", 1e6)
    monkeypatch.setattr("latentsmith.exporters.webgpu.browser.GPU_FLAGS", ())
    done = cli("verify", copy)
    assert done.code == 2 and "not verified" in done.err and "--slow" in done.err
    assert json.loads((copy / "verification.json").read_text())["verified"]


def test_a_gpu_that_is_too_small_is_no_fault_of_the_export(cli, copy):
    with (copy / "latentsmith.js").open("a") as module:
        module.write(NO_MEMORY)
    done = cli("verify", copy, "--json")
    assert done.json["faults"] == [] and "not verified" in done.err and "too little memory" in done.err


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


def test_each_stage_alone_is_diffusers(loaded, model):
    pipeline, latents = stock.load(model), torch.randn(1, 4, 16, 24, generator=torch.Generator().manual_seed(0))
    script = """async (latents) => {
      const { textEncoder, denoiser, decoder } = model, size = "48x32";
      const text = await textEncoder("a fox");
      latents = Float32Array.from(latents);
      return [text.hidden, await denoiser({ latents, time: 999, ...text }, { size }), await decoder(latents, { size })];
    }"""
    hidden = stock.conditioning(pipeline, ["a fox"])["hidden"]
    with torch.no_grad():
        wanted = [hidden, pipeline.unet(latents, 999, hidden).sample, pipeline.vae.decode(latents / 0.18215).sample]
    assert min(map(webgpu.decibels, loaded.evaluate(script, latents.flatten().tolist()), wanted)) > 55  # Float16.


def test_latents_stay_on_the_gpu_and_no_memory_is_kept(loaded):
    script = """async (steps) => {
      const counts = { reads: 0, buffers: 0 };
      const spies = [
        [GPUBuffer, "mapAsync", "reads", 1],
        [GPUDevice, "createBuffer", "buffers", 1],
        [GPUBuffer, "destroy", "buffers", -1],
      ];
      const undo = spies.map(([{ prototype }, method, name, change]) => {
        const original = prototype[method];
        prototype[method] = function (...given) { counts[name] += change; return original.apply(this, given); };
        return () => { prototype[method] = original; };
      });
      await model.generate({ prompt: "a fox", steps, guidance: 1 });
      undo.forEach((each) => each());
      return counts;
    }"""
    assert loaded.evaluate(script, 1) == loaded.evaluate(script, 4) == {"reads": 3, "buffers": 0}


def test_cancelling_stops_the_steps_and_leaves_the_model_usable(loaded):
    script = """async () => {
      const steps = [], controller = new AbortController();
      const onStep = ({ step, preview }) => steps.push([step, preview.width]) === 2 && controller.abort();
      const error = await model.generate({ prompt: "", steps: 50, signal: controller.signal, onStep }).catch((e) => e);
      return [error.name, steps];
    }"""
    before = webgpu.generate(loaded, prompt="a", steps=1)
    assert loaded.evaluate(script) == ["AbortError", [[1, 16], [2, 16]]]
    assert (
        webgpu.generate(loaded, prompt="a", steps=1) == before != webgpu.generate(loaded, prompt="a", steps=1, seed=1)
    )


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("generate({})", "needs a prompt"),
        ("generate({ prompt: '', steps: 101 })", "1 to 100 steps"),
        ("generate({ prompt: '', steps: 51, sampler: 'lcm' })", "1 to 50 steps"),
        ("generate({ prompt: '', sampler: 'constructor' })", "Use one of euler"),
        ("generate({ prompt: '', seed: -1 })", "A seed is a whole number"),
        ("generate({ prompt: '', guidance: NaN })", "Guidance must be"),
        ("generate({ prompt: '', size: '64x64' })", "draws 32x32, 48x32"),
        ("decoder(new Float32Array(3))", "1 × 4 × 16 × 16 numbers, but was given 3"),
        ("denoiser({})", "needs the input"),
    ],
)
def test_bad_arguments(loaded, call, said):
    message = failure(loaded, f"model.{call}")
    assert message.startswith("input: LatentsmithError") and said in message


def test_the_faster_variant_wins_and_is_remembered(page, copy):
    """A third of a second of needless work is planted in the variant that an emulator would otherwise choose."""
    slow = "var x = 1u; for (var i = 0u; i < 30000; i++) { x = x * 3 + thread; } if x == job.settings.rows { return; }"
    replace_in(copy / "kernels/product-register.wgsl", "  let next_column", f"{slow} let next_column")
    page.add_init_script("""window.compiled = new Set();
      const compile = GPUDevice.prototype.createComputePipelineAsync;
      GPUDevice.prototype.createComputePipelineAsync = function (given) {
        compiled.add(given.label);
        return compile.call(this, given);
      };""")
    with webgpu.static_host(copy) as url:
        for wanted in ({"product-register", "product-workgroup"}, {"product-workgroup"}):
            webgpu.load(page, url)
            labels = page.evaluate("model.textEncoder('a').then(() => [...compiled])")
            assert {label for label in labels if "product" in label} == wanted


def test_parts_are_retried_and_cached_and_a_full_cache_is_no_fault(page, site):
    asked, name = Counter(), first_part(site).name

    class Flaky(webgpu.Quiet):
        def do_GET(self):
            asked[self.path.rpartition("/")[2]] += 1
            if not self.path.endswith(name) or asked[name] > 2:
                return super().do_GET()
            self.send_response(503 if asked[name] == 1 else 200)
            self.end_headers()
            return self.wfile.write(b"cut short")

    with webgpu.static_host(site, Flaky) as url:
        page.goto(url)
        load = "(await import('./latentsmith.js')).load('./', { onProgress: (p) => (window.seen ??= []).push(p) })"
        assert failure(page, load) == failure(page, load) == "no error" and asked[name] == 3
        assert page.evaluate("seen.at(-1).loaded === seen.at(-1).total && seen[0].loaded < seen[0].total")
        spoil = "async (url) => (await caches.open((await caches.keys())[0])).put(url, new Response('bad'))"
        page.evaluate(spoil, f"{url}weights/{name}")
        page.evaluate(
            "() => { Cache.prototype.put = () => Promise.reject(new DOMException('', 'QuotaExceededError')) }"
        )
        assert failure(page, load) == "no error" and asked[name] == 4
        careless = "(await import('./latentsmith.js')).load('./', { cache: false, onProgress: () => null.loaded })"
        assert "TypeError" in failure(page, careless)  # And not a report of the network.


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("delete Navigator.prototype.gpu", "WebGPU is not available"),
        ("GPU.prototype.requestAdapter = async () => null", "WebGPU is not available"),
        (
            NO_MEMORY,
            "not enough GPU memory for the model's weights (1 MB)",
        ),
        (
            "const open = GPUAdapter.prototype.requestDevice; GPUAdapter.prototype.requestDevice = async function () "
            "{ return window.device = await open.call(this) }; GPUQueue.prototype.submit = () => device.destroy()",
            "The GPU device was lost",
        ),
        ("crypto.subtle.digest = async () => new ArrayBuffer(32)", "is damaged: its checksum is wrong"),
    ],
    ids=["no WebGPU", "no adapter", "no memory", "lost device", "damaged part"],
)
def test_the_page_says_what_went_wrong(page, site, script, said):
    page.add_init_script(script)
    with webgpu.static_host(site) as url:
        page.goto(url)
        if "available" not in said:
            page.get_by_role("button", name="Generate").click()
        expect(page.get_by_role("alert")).to_contain_text(said, timeout=webgpu.PATIENCE)


def test_the_page_by_keyboard_on_a_phone(page, site, model):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 320, "height": 640})
    with webgpu.static_host(site) as url:
        page.goto(url)
        page.get_by_text("Ready.").wait_for()
        assert not any("weights/" in each for each in requests) and page.title() == "<b>small"
        page.keyboard.press("Tab")
        page.keyboard.type(f"{MARKUP}\n")
        page.get_by_text("Step 1 of 50").or_(page.get_by_text("Step 2 of 50")).wait_for()
        page.keyboard.press("Escape")
        page.get_by_text("Cancelled.").wait_for()
        assert webgpu.canvas(page).size == (16, 16) and page.get_by_role("button", name="Save").is_disabled()

        for label, value in {"Negative prompt": "rain", "Seed": "5", "Steps": "2", "Guidance": "2.5"}.items():
            page.get_by_label(label).fill(value)
        page.get_by_label("Size").select_option("48x32")
        page.get_by_label("Sampler").select_option("ddim")
        page.get_by_label("Seed").press("Enter")
        page.get_by_text("with seed 5").wait_for()
        with page.expect_download() as saved:
            page.get_by_role("button", name="Save").press("Enter")
        wanted = stock.draw(
            stock.load(model, "ddim"), MARKUP, size=(48, 32), steps=2, guidance=2.5, seed=5, negative="rain"
        )
        assert stock.psnr(Image.open(saved.value.path()).convert("RGB"), wanted) >= 50

        page.get_by_role("button", name="Test this device").press("Enter")
        page.get_by_text("Every stage matches PyTorch").wait_for()
        assert page.get_by_role("cell", name="Passes").count() == 9
    assert page.evaluate("document.documentElement.scrollWidth") <= 320 and page.locator("img, b").count() == 0
    assert errors == [] and all(each.startswith((url, f"blob:{url}")) for each in requests)
