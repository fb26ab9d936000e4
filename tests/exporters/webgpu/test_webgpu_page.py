"""The JavaScript module and the page of one small export, in Chromium."""

import re
import shutil
from collections import Counter
from contextlib import closing
from urllib.parse import quote, urljoin

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from support import ROOT, stock, webgpu
from support.webgpu import NO_MEMORY, failure, first_shard, manifest

import latentsmith
from latentsmith.exporters.webgpu.manifest import FORMAT

pytestmark = pytest.mark.browser
MARKUP = '<img src=x onerror="document.title=1"> & é'
FOLDER = "the site é #1 100%25"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model") / "<b>small")


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / FOLDER
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentsmith.exporters.webgpu.weights.SHARD_BYTES", 5000)  # So the token table has several.
        latentsmith.export(model, to="webgpu", out=out, size=["32x32", "48x32"], no_verify=True)
    return out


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
    """A page with the export as its `model`, from a folder of the host whose name must be escaped."""
    with webgpu.static_host(site.parent) as url, closing(browser.new_page()) as opened:
        opened.set_default_timeout(webgpu.PATIENCE)
        opened.add_init_script(webgpu.ONE_DEVICE)
        webgpu.load(opened, f"{url}{quote(FOLDER)}/", variant="register")
        yield opened


def test_sizes_share_their_weights(site, model):
    halves = 2 * sum(each.numel() for each in stock.load(model).unet.parameters())
    assert (
        halves
        < sum(part["bytes"] for bank in manifest(site)["networks"]["denoiser"]["banks"] for part in bank)
        < 1.2 * halves  # Biases and norms are float32.
    )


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


def test_token_tables_are_read_from_the_cache_or_from_memory_and_never_make_a_blob(loaded, site):
    """A phone allows Blobs about a hundredth of its memory, and a table can be most of a gigabyte."""
    script = """async (cache) => {
      const { Pipeline } = await import("./runtime/pipeline.js"), { lookUp } = await import("./runtime/weights.js");
      const own = Blob;
      window.Blob = undefined;
      try {
        const { gpu, weights } = await Pipeline.load(new URL(location), { cache }), { table } = weights.text_encoder;
        gpu.dispose();
        const rows = await lookUp(table, Array.from({ length: 520 }, (_, id) => id), 16);
        return [table.map(({ data }) => data instanceof own), [...rows]];
      } finally { window.Blob = own; }
    }"""
    parts = manifest(site)["networks"]["text_encoder"]["table"]
    table = bytearray(b"".join((site / f"weights/{part['sha256']}.bin").read_bytes() for part in parts))
    for cache in (True, False):
        assert loaded.evaluate(script, cache) == [[cache] * 4, torch.frombuffer(table, dtype=torch.float16).tolist()]


def test_an_export_that_is_newer_foreign_or_mixed_or_that_claims_too_much_is_refused(page, site, tmp_path):
    whole, part = manifest(site), {"sha256": "0" * 64, "bytes": 2**24}
    cases = [
        ({"format": FORMAT + 1}, "format", f"and this latentsmith.js reads up to {FORMAT}"),
        ({"target": None}, "format", "is not a folder that"),
        ({"sizes": None}, "damaged", "manifest.json is damaged"),
        ({"networks": {"a": {"banks": [], "table": [part | {"bytes": 10**15}]}}}, "damaged", "manifest.json is"),
        ({"networks": {"a": {"banks": [[part] * 9], "table": []}}}, "damaged", "manifest.json is damaged"),
        ({"files": dict.fromkeys(whole["files"], "0" * 64)}, "damaged", ".json is damaged: its checksum is wrong"),
    ]
    with webgpu.static_host(tmp_path) as url:
        page.goto(url)
        for number, (changes, code, said) in enumerate(cases):
            stock.edit_json(shutil.copytree(site, tmp_path / str(number)) / "manifest.json", **changes)
            message = failure(page, f"(await import('./0/latentsmith.js')).load('{number}')")
            assert message.startswith(f"{code}: LatentsmithError") and said in message


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_an_earlier_versions_export_generates_its_image(loaded, site, format):
    name = f"format-{format}"
    shutil.copytree(webgpu.FIXTURES / name, site.parent / name, ignore=shutil.ignore_patterns("*.js"))
    webgpu.load_beside(loaded, f"../{name}", runtime=".", name="earlier", variant="register")
    found, other = (
        webgpu.generate(loaded, "earlier", sampler="dpmpp-2m", **webgpu.FIXTURE_REQUEST | change)
        for change in ({}, {"prompt": "a hen"})
    )
    wanted = Image.open(webgpu.FIXTURES / f"{name}.png")
    assert stock.psnr(found, wanted) >= 50 > stock.psnr(other, wanted)


def test_the_manuals_example_runs(loaded, site):
    [example] = re.findall(r"```js\n(.*?)```", (ROOT / "docs/webgpu.md").read_text("utf-8"), re.S)
    (site / "example.js").write_text(example, "utf-8")
    loaded.evaluate("import('./example.js').then(() => {})")
    wanted = webgpu.generate(loaded, prompt="a fox", seed=7, steps=4)
    assert stock.psnr(webgpu.canvas(loaded), wanted) >= 50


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
        ("generate({ prompt: '', size: '64x64' })", "makes 32x32, 48x32"),
        ("decoder(new Float32Array(3))", "1 × 4 × 16 × 16 numbers, but was given 3"),
        ("denoiser({})", "needs the input"),
        ("test({ variant: 'fast' })", "The variant is"),
        ("generate({ prompt: '', steps: 1e12 })", "1 to 100 steps"),
    ],
)
def test_bad_arguments(loaded, call, said):
    message = failure(loaded, f"model.{call}")
    assert message.startswith("input: LatentsmithError") and said in message


def test_parts_are_retried_and_cached_and_a_full_cache_is_no_fault(page, site):
    asked, name = Counter(), first_shard(site).name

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
        (
            "const get = fetch, wait = setTimeout; setTimeout = (then, time) => wait(then, time > 3000 ? time : 0); "
            "fetch = async (url, options) => /bin$/.test(url) ? new Response('wrong') : get(url, options)",
            ".bin is damaged: its checksum is wrong",
        ),
    ],
    ids=["no WebGPU", "no adapter", "no memory", "lost device", "damaged part"],
)
def test_the_page_says_what_went_wrong(page, site, script, said):
    page.add_init_script(script)
    with webgpu.static_host(site) as url:
        page.goto(url)
        if "available" not in said:
            page.get_by_role("button", name="Generate").click()
        expect(page.locator("#error")).to_contain_text(said, timeout=webgpu.PATIENCE)


def test_the_page_by_keyboard_on_a_phone(loaded, model):
    page, requests, errors = loaded, [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_text("Ready.").wait_for()
    assert page.title() == "<b>small"
    # So small a model could otherwise be done before anyone had looked.
    page.evaluate("""() => {
      const pressed = new Promise((go) => addEventListener("keyup", ({ key }) => key === "Escape" && go()));
      const map = GPUBuffer.prototype.mapAsync;
      GPUBuffer.prototype.mapAsync = async function (...given) {
        if (document.body.innerText.includes("Step 2 of 50")) await pressed;
        return map.apply(this, given);
      };
    }""")
    page.keyboard.press("Tab")
    page.keyboard.type(f"{MARKUP}\n")
    page.get_by_text("Step 2 of 50").wait_for()
    page.keyboard.press("Escape")
    page.get_by_text("Cancelled.").wait_for()
    assert webgpu.canvas(page).getbbox() is None and not page.get_by_role("button", name="Save").count()

    for label, value in {"Negative prompt": "rain", "Seed": "5", "Steps": "2", "Guidance": "2.5"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("Size").select_option("48x32")
    page.get_by_label("Sampler").select_option("ddim")
    page.get_by_label("Seed", exact=True).press("Enter")
    page.get_by_text("with seed 5").wait_for()
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save").press("Enter")
    wanted = stock.draw(
        stock.load(model, "ddim"), MARKUP, size=(48, 32), steps=2, guidance=2.5, seed=5, negative="rain"
    )
    assert stock.psnr(Image.open(saved.value.path()).convert("RGB"), wanted) >= 50

    page.get_by_role("button", name="Test this device").press("Enter")
    page.get_by_text("Every stage matches PyTorch").wait_for()
    assert page.get_by_role("cell", name="Passes").count() == page.get_by_role("row").count() - 1 >= 11
    assert "GFLOPS" in page.get_by_label("Report", exact=True).input_value()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320 and page.locator("img[src=x], b").count() == 0
    assert errors == [] and all(each.removeprefix("blob:").startswith(urljoin(page.url, "/")) for each in requests)


def test_a_visit_alone_downloads_no_weights(page, site):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with webgpu.static_host(site) as url:
        page.goto(url)
        page.get_by_text("Ready.").wait_for()
    assert requests and all(each.startswith(url) and "weights/" not in each for each in requests)
