"""A real Chromium with WebGPU, a plain static host, and ways to run exports and lone stages in them."""

import base64
import io
import json
import os
import shutil
import threading
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from playwright.sync_api import sync_playwright

from latentsmith.exporters.common.capture import Stage, capture
from latentsmith.exporters.webgpu.browser import FLAGS, NoBrowserError, find_browser
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES, SITE, text_digest
from latentsmith.exporters.webgpu.weights import WeightBanks
from support import stock
from support.lavapipe import lavapipe

PATIENCE = 300_000  # Milliseconds. The GPU is emulated, and the machine may be busy.
FIXTURES = Path(__file__).parents[1] / "fixtures/web"
FIXTURE_REQUEST = {"prompt": "a red fox, café 🦊", "negative": "rain", "steps": 3, "guidance": 7.5, "seed": 7}
# Gives all of a page's models one device, on which the shaders that they have in common are compiled once.
ONE_DEVICE = """const open = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = function () { return window.oneDevice ??= open.call(this); };
GPUDevice.prototype.destroy = () => {};
const keys = { createShaderModule: (o) => o.code, createComputePipelineAsync: (o) => o.compute.module };
for (const [name, keyOf] of Object.entries(keys)) {
  const make = GPUDevice.prototype[name], made = new Map();
  GPUDevice.prototype[name] = function (options) {
    if (!made.has(keyOf(options))) made.set(keyOf(options), make.call(this, options));
    return made.get(keyOf(options));
  };
}"""
NO_MEMORY = "GPUDevice.prototype.popErrorScope = async () => new GPUOutOfMemoryError('full')"


def write_small_model(folder):
    """As small as a model with every kind of kernel can be, since an emulator compiles and runs it many times."""
    torch.manual_seed(0)
    text, sizes = stock.clip(), {"layers_per_block": 1, "norm_num_groups": 4}
    narrow = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(**text["text_encoder"].config.to_dict() | narrow)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    halves = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    diffusers.StableDiffusionPipeline(
        text_encoder=transformers.CLIPTextModel(config),
        tokenizer=text["tokenizer"],
        unet=diffusers.UNet2DConditionModel(
            block_out_channels=[16], cross_attention_dim=16, attention_head_dim=2, **blocks, **sizes
        ),
        vae=diffusers.AutoencoderKL(block_out_channels=[8, 8], mid_block_add_attention=False, **halves, **sizes),
        scheduler=diffusers.PNDMScheduler.from_config(stock.SD_SCHEDULER),
        **stock.NO_CHECKER,
    ).save_pretrained(folder)
    return folder


def manifest(site):
    return json.loads((site / "manifest.json").read_text())


def first_shard(site):
    return site / "weights" / f"{manifest(site)['networks']['denoiser']['banks'][0][0]['sha256']}.bin"


def plant(site, name, old, new):
    """Change a file of an export, or one of its kernels, as if it had been exported so."""
    kernel, name = (name, "shaders.json") if name.startswith("kernels/") else (None, name)
    text = (site / name).read_text("utf-8")
    if kernel:
        source = json.loads(text)["kernels"][kernel]
        old, new = json.dumps(source), json.dumps(source.replace(old, new))
    assert old in text and old != new
    (site / name).write_text(text.replace(old, new), "utf-8")
    stock.edit_json(site / "manifest.json", files=manifest(site)["files"] | {name: text_digest(site / name)})


def require_browser(playwright=None):
    """Its path."""
    with nullcontext(playwright) if playwright else sync_playwright() as started:
        try:
            return find_browser(started)
        except NoBrowserError as error:
            return (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        program = require_browser(playwright)
        with closing(playwright.chromium.launch(executable_path=program, args=FLAGS)) as browser:
            yield browser


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def static_host(folder, handler=Quiet):
    """Python's own file server: no code of ours, and no special headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder)), False) as server:
        server.request_queue_size, server.handle_error = 64, lambda *_: None
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@contextmanager
def in_chromium(folder):
    with chromium() as browser, static_host(folder) as url:
        page = browser.new_page()
        page.goto(url)
        yield page


@contextmanager
def on_lavapipe(folder):
    """Like a page at the folder's address, for `load_beside`, `generate` and `failure`."""
    with static_host(folder) as url, lavapipe(folder, url) as page:
        yield page


def load(page, url, **options):
    """Leaves the export in the page's `model`."""
    page.goto(url)
    load_beside(page, ".", **options)


def load_beside(page, folder, runtime=None, name="model", **options):
    """Loads an export without leaving the page, with its own module or that of the export at `runtime`."""
    script = """async ([folder, runtime, name, options]) => {
      window[name] = await (await import(`${runtime}/latentsmith.js`)).load(folder, options);
    }"""
    page.evaluate(script, [folder, runtime or folder, name, options])


def failure(page, call):
    return page.evaluate(
        f"Promise.resolve().then(async () => {call}).then(() => 'no error', (e) => `${{e.code}}: ${{e}}`)"
    )


def generate(page, name="model", **options):
    script = f"(options) => {name}.generate(options).then(({{ width, height, data }}) => [width, height, [...data]])"
    width, height, data = page.evaluate(script, options)
    return Image.fromarray(np.array(data, dtype=np.uint8).reshape(height, width, 4)).convert("RGB")


def canvas(page):
    encoded = page.evaluate("document.querySelector('canvas').toDataURL()").partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")


def decibels(found, wanted):
    found, wanted = torch.as_tensor(found).flatten().double(), wanted.flatten().double()
    return float(20 * (wanted.norm() / (found - wanted).norm()).log10())


def stage_of(function, *layers, **shapes):
    """A stage of `function(*layers, **inputs)`. An input is given as a tensor, or as the shape of some noise."""
    generator = torch.Generator().manual_seed(0)
    inputs = {n: s if torch.is_tensor(s) else torch.randn(s, generator=generator) for n, s in shapes.items()}
    module = torch.nn.ModuleList(layers).requires_grad_(False)
    return Stage("test", module, lambda module, given: {"y": function(*module, **given)}, inputs)


class Bench:
    """Runs lone stages through the compiler and the runtime, on one device so that shaders are compiled once."""

    # Its kernels may round any operand to float16, where an export's round only those that are stored so.
    START = """async () => {
      const modules = ["gpu", "kernels", "download", "weights", "session"].map((m) => import(`./runtime/${m}.js`));
      window.runtime = Object.assign({}, ...(await Promise.all(modules)));
      window.read = (path) => fetch(new URL(path, location), { cache: "no-store" }).then((response) => response.text());
      window.kernels = new runtime.Kernels(await runtime.Gpu.open());
      kernels.takesHalves = () => true;
    }"""
    RUN = """async ({ program, network, inputs, variant }) => {
      const { Parts, loadWeights, Session } = runtime;
      await kernels.fetch(program.shaders, read);
      if (variant) kernels.variants.add(variant);
      const parts = new Parts(new URL("weights/", location));
      const { weights } = await loadWeights(kernels.gpu, parts, { weights: network }, {});
      const session = new Session("test", kernels, program, weights);
      await session.open({ variant: variant ?? undefined });
      await session.run(inputs);
      return session.read("y").finally(() => session.close());
    }"""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    @classmethod
    @contextmanager
    def open(cls, folder, driver="swiftshader"):
        """SwiftShader has subgroups of 4, and no other feature. "lavapipe" has them all, and is faster."""
        shutil.copytree(SITE, folder, dirs_exist_ok=True)
        (folder / "index.html").write_text("")
        with {"swiftshader": in_chromium, "lavapipe": on_lavapipe}[driver](folder) as page:
            page.evaluate(cls.START)
            yield cls(page, folder)

    def compile(self, stage, bits=16, limit=BINDING_BYTES):
        weights = WeightBanks(self.folder / "weights", limit)
        program = compile_graph(capture(stage), weights, bits)
        inputs = {name: each.flatten().float().tolist() for name, each in stage.inputs.items()}
        return json.loads(json.dumps({"program": program, "network": weights.finish(), "inputs": inputs}))

    def run(self, compiled, variant="register"):
        script = f"async (text) => (await ({self.RUN})(JSON.parse(text))).join()"  # Playwright is slow with arrays.
        given = json.dumps(compiled | {"variant": variant})
        return torch.tensor([float(y) for y in self.page.evaluate(script, given).split(",")])

    def variants(self, compiled):
        """Those that the stage has, and the device can run. Asked for any other, `run` uses the plain kernel."""
        script = """async (shaders) => {
          await kernels.fetch(shaders, read);
          return shaders.flatMap((shader) => kernels.offered(shader).map((place) => shader.variants[place]));
        }"""
        shaders = [shader for shader in compiled["program"]["shaders"] if len(shader["variants"]) > 1]
        return list(dict.fromkeys(name.partition("-")[2] for name in self.page.evaluate(script, shaders)))
