"""A real Chromium with WebGPU, a plain static host, and ways to run exports and lone stages in them."""

import base64
import io
import json
import os
import shutil
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from latentsmith.exporters.capture import Stage, capture
from latentsmith.exporters.webgpu.browser import FLAGS, NoBrowserError, find_browser
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.manifest import SITE
from latentsmith.exporters.webgpu.weights import BINDING_BYTES, Weights

PATIENCE = 300_000  # Milliseconds. The GPU is emulated, and the machine may be busy.


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        try:
            program = find_browser(playwright)
        except NoBrowserError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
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


def load(page, url, **options):
    """Leaves the export in the page's `model`."""
    page.goto(url)
    page.evaluate("async (o) => { window.model = await (await import('./latentsmith.js')).load('./', o) }", options)


def generate(page, **options):
    script = "async (o) => { const { width, height, data } = await model.generate(o); return [width, height, data] }"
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

    RUN = """async ({ program, network, inputs, variant }) => {
      const modules = ["gpu", "kernels", "download", "weights", "session"].map((m) => import(`./runtime/${m}.js`));
      const { Gpu, Kernels, Parts, loadWeights, Session } = Object.assign({}, ...(await Promise.all(modules)));
      window.kernels ??= new Kernels(await Gpu.open());
      kernels.forced = variant;
      await kernels.fetch(new URL(location), program.shaders);
      const parts = new Parts(new URL("weights/", location));
      const { weights } = await loadWeights(kernels.gpu, parts, { weights: network }, {});
      const session = new Session("test", kernels, program, weights);
      await session.open();
      await session.run(inputs);
      return session.read("y").finally(() => session.close());
    }"""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    @classmethod
    @contextmanager
    def open(cls, folder):
        shutil.copytree(SITE, folder, dirs_exist_ok=True)
        (folder / "index.html").write_text("")
        with chromium() as browser, static_host(folder) as url:
            page = browser.new_page()
            page.goto(url)
            yield cls(page, folder)

    def compile(self, stage, bits=16, limit=BINDING_BYTES):
        weights = Weights(self.folder / "weights", limit)
        program = compile_graph(capture(stage), weights, bits)
        inputs = {name: each.flatten().float().tolist() for name, each in stage.inputs.items()}
        return json.loads(json.dumps({"program": program, "network": weights.finish(), "inputs": inputs}))

    def run(self, compiled, variant="register"):
        script = f"(text) => ({self.RUN})(JSON.parse(text))"
        return torch.tensor(self.page.evaluate(script, json.dumps(compiled | {"variant": variant})))
