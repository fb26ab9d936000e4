"""Both passes of guidance as one batch: each half is what PyTorch gives for that half alone."""

import json

import numpy as np
import pytest
import torch
from support import stock, webgpu
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

import latentsmith
from latentsmith.exporters.common.capture import capture
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.exporters.webgpu.pairs import GuidedStage
from latentsmith.exporters.webgpu.weights import WeightBanks

FLOAT32_DB = 100
REQUEST = {"prompt": "a red fox", "negative": "in the rain", "steps": 2, "guidance": 7.5, "seed": 7}
# Notes the stages that run, and refuses memory to any whose name has `refused` in it.
WATCH = """async () => {
  const { Session } = await import("./runtime/session.js");
  const { LatentsmithError } = await import("./runtime/errors.js");
  const { run, allocate } = Session.prototype;
  Session.prototype.run = function (...given) {
    window.ran.push(this.name);
    return run.apply(this, given);
  };
  Session.prototype.allocate = function (...given) {
    if (this.name.includes(window.refused)) throw new LatentsmithError("out-of-memory", "It is full.");
    return allocate.apply(this, given);
  };
}"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench"), "lavapipe") as opened:
        yield opened


def block(first, project, norm, second, down, x, text):
    """Shared work, and then every kind of kernel on each side, with a mask that differs between them."""
    cells = first(x)
    query = cells.flatten(2).unflatten(1, (2, 4)).transpose(2, 3)
    key, value = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in project(text).chunk(2, -1))
    attended = functional.scaled_dot_product_attention(query, key, value, text[:, None, None, :, 0])
    mixed = functional.layer_norm(attended.transpose(1, 2).flatten(2), (8,)).transpose(1, 2).reshape(cells.shape)
    joined = torch.cat([functional.silu(norm(mixed + text[0, 0, 1])), cells], 1)
    return down(second(functional.interpolate(joined, scale_factor=2.0)))


def guided_block(height=9):
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 8, 3, 1, 1), nn.Linear(4, 16), nn.GroupNorm(2, 8)]
    layers += [nn.Conv2d(16, 64, 3, 1, 1), nn.Conv2d(64, 3, 3, 2, 1)]
    stage = stage_of(block, *(each.half().float() for each in layers), x=(1, 4, height, 4), text=(1, 5, 4))
    return GuidedStage(stage.name, stage.module, stage.call, stage.inputs, {"text": torch.randn(1, 5, 4)})


def compiled_pair(bench, stage, limit=BINDING_BYTES):
    """And what PyTorch gives for each side."""
    weights = WeightBanks(bench.folder / "weights", limit)
    program, (inputs, outputs) = stage.compile_pair(capture(stage), weights, 16), stage.pair_check(stage.run())
    given = {name: each.flatten().tolist() for name, each in inputs.items()}
    return json.loads(json.dumps({"program": program, "network": weights.finish(), "inputs": given})), outputs


def run_side(bench, compiled, name, variant="register"):
    program = compiled["program"]
    return bench.run(compiled | {"program": program | {"outputs": {"y": program["outputs"][name]}}}, variant)


@pytest.mark.browser
def test_each_half_is_its_own(bench):
    stage = guided_block()
    compiled, _ = compiled_pair(bench, stage)
    wanted = {"y": stage.run()["y"], "negative y": stage.run(stage.inputs | stage.contrary)["y"]}
    assert decibels(*wanted.values()) < 20  # So a swap, or a leak of a hundredth, would show.
    for variant in ("register", "workgroup"):  # The others find their image by the same functions.
        for name, side in wanted.items():
            assert decibels(run_side(bench, compiled, name, variant), side) > FLOAT32_DB, (variant, name)


@pytest.mark.browser
def test_a_pair_in_bands(bench):
    compiled, wanted = compiled_pair(bench, guided_block(height=100), limit=20_000)
    assert max(compiled["program"]["slots"]) <= 20_000 < 4 * 2 * 8 * 100 * 4
    for name, side in wanted.items():
        assert decibels(run_side(bench, compiled, name), side) > FLOAT32_DB, name


def test_a_pair_adds_no_weights_and_does_shared_work_once(tmp_path):
    stage, alone, both = guided_block(), WeightBanks(tmp_path), WeightBanks(tmp_path)
    captured = capture(stage)
    compile_graph(captured, alone)
    one, two = compile_graph(captured, both), stage.compile_pair(captured, both, 16)
    assert both.finish() == alone.finish()

    def product_costs(program):
        products = [each for each in program["dispatches"] if "product" in program["shaders"][each["shader"]]["kind"]]
        return sorted(each["cost"] for each in products)

    projection, shared, *rest = product_costs(one)
    assert product_costs(two) == [2 * projection, shared, *(2 * cost for cost in rest)]


def test_a_pair_that_exceeds_a_binding_is_left_out(tmp_path):
    stage = stage_of(lambda x: functional.scaled_dot_product_attention(x, x, x), x=(1, 1, 64, 16))
    stage = GuidedStage(stage.name, stage.module, stage.call, stage.inputs, stage.inputs)
    weights = WeightBanks(tmp_path, 4096)
    assert compile_graph(capture(stage), weights) and stage.compile_pair(capture(stage), weights, 16) is None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def page(model, tmp_path_factory):
    site = tmp_path_factory.mktemp("export") / "site"
    latentsmith.export(model, to="webgpu", out=site, size=(16, 16), no_verify=True)
    (site / "index.html").write_text("")
    with webgpu.in_chromium(site) as opened:
        opened.evaluate(f"() => {{ {webgpu.ONE_DEVICE} }}")
        webgpu.load_beside(opened, ".", variant="register", precision="float32")
        opened.evaluate(WATCH)
        yield opened


def passes(page, refused="none", **request):
    """An image, and the denoiser's stages that made it."""
    page.evaluate("(refused) => void Object.assign(window, { ran: [], refused })", refused)
    image = webgpu.generate(page, **REQUEST | request)
    return image, [each for each in page.evaluate("window.ran") if each.startswith("denoiser")]


@pytest.mark.browser
def test_guidance_takes_one_batch_or_two_passes_for_the_same_image(model, page):
    paired, ran = passes(page)
    assert ran == 2 * ["denoiser-16x16-pair"]
    apart, ran = passes(page, refused="pair")
    assert ran == 4 * ["denoiser-16x16"]
    assert np.abs(np.int16(paired) - np.int16(apart)).max() <= 1
    webgpu.load_beside(page, ".", name="lean", variant="register", precision="float32", memory=1)
    lean, ran = passes(page, name="lean")
    assert ran == 4 * ["denoiser-16x16"] and lean.tobytes() == apart.tobytes()
    assert passes(page, guidance=1)[1] == 2 * ["denoiser-16x16"]

    def drawn(prompt, negative):
        settings = {name: REQUEST[name] for name in ("steps", "guidance", "seed")}
        return stock.draw(stock.load(model, "euler"), prompt, size=(16, 16), negative=negative, **settings)

    assert stock.psnr(paired, drawn("a red fox", "in the rain")) >= 50
    assert stock.psnr(paired, drawn("in the rain", "a red fox")) < 45


@pytest.mark.browser
def test_the_exports_check_of_the_pair_tells_its_halves_apart(page):
    test = "model.test({ variant: 'register' }).then((all) => all.filter((c) => c.fault).map((c) => c.name))"
    swap = """async () => {
      const { Session } = await import("./runtime/session.js");
      const { run } = Session.prototype;
      Session.prototype.run = function (inputs) {
        const [hidden, other] = [inputs["negative hidden"], inputs.hidden];
        if (hidden) Session.prototype.run = run;
        return run.call(this, hidden ? { ...inputs, hidden, "negative hidden": other } : inputs);
      };
    }"""
    page.evaluate("void Object.assign(window, { ran: [], refused: 'none' })")
    assert page.evaluate(test) == []
    page.evaluate(swap)
    assert page.evaluate(test) == ["denoiser-16x16-pair"]
