"""Every kernel compiles in Chromium's Tint and Firefox's naga, and each variant matches the plain one."""

import copy
import json

import pytest
import torch
from support.lavapipe import naga_errors
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

from latentsmith.exporters.common.capture import capture
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.compiler.wgsl import KERNELS
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.exporters.webgpu.weights import WeightBanks

pytestmark = pytest.mark.browser
SOURCES = {path.stem: path.read_text("utf-8") for path in KERNELS.iterdir()}
MAINS = {name for name, source in SOURCES.items() if "@compute" in source}
# naga has matrices only in a dialect of its own, which Firefox does not offer to pages.
MATRICES = "enable chromium_experimental_subgroup_matrix;"
DECIBELS = {"float32": 100, "float16": 55}
# The driver takes a second to compile a product, so each variant is run in two of its twelve forms.
PRODUCTS_RUN = [("convolution", 8, "float32"), ("linear", 4, "float16")]
# Component type, M, N and K: of lavapipe, Apple, NVIDIA and AMD, and Intel.
MATRIX_SHAPES = [("f16", 8, 8, 8), ("f32", 8, 8, 8), ("f16", 16, 16, 16), ("f16", 8, 16, 16), ("f16", 8, 8, 16)]

TYPED = """async ([program, precision]) => (await import("./runtime/precision.js")).inPrecision(program, precision)"""
TEXTS = """async ([shaders, shapes]) => {
  await kernels.fetch(shaders, read);
  const { matrices } = kernels.gpu;
  const texts = shapes.flatMap(([componentType, M, N, K]) => {
    kernels.gpu.matrices = [{ componentType, resultComponentType: "f32", M, N, K }];
    return shaders.flatMap((each) => kernels.offered(each).map((at) => [kernels.text(each, at), each.variants[at]]));
  });
  kernels.gpu.matrices = matrices;
  return Object.fromEntries(texts);
}"""
SKETCHERS = """import("./runtime/matching.js").then(({ sketcher }) => [sketcher(false), sketcher(true)])"""
TINT_ERRORS = """async (shaders) => {
  const { device } = kernels.gpu, errors = {};
  device.pushErrorScope("validation");
  for (const [name, code] of Object.entries(shaders)) {
    const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
    for (const { type, message } of messages) if (type === "error") errors[name] = message;
  }
  await device.popErrorScope();
  return errors;
}"""
# The kernels are offered as an export's are, and the clock makes the `favourite` the fastest.
WATCH = """() => {
  delete kernels.takesHalves;
  kernels.store.recall = () => undefined;
  let now = 0;
  performance.now = () => now;
  Object.assign(window, { ran: new Set(), favourite: "" });
  const { submit } = kernels.gpu;
  kernels.gpu.submit = (launches) => {
    for (const { pipeline: { label }, groups, cost, dispatch, variant } of launches) {
      ran.add(label);
      now += cost ? ((label.endsWith(`-${favourite}`) ? 100 : 1000) * groups) / dispatch.groups[variant] : 0;
    }
    submit.call(kernels.gpu, launches);
  };
}"""


def product(norm, layer, x):
    """What a norm gives may be stored in float16, where an input may not."""
    y = layer(norm(x))
    return y.permute(0, 2, 3, 1) if y.ndim == 4 else y  # Channels last is the quickest to compile.


def attention(norm, x, mask):
    query, key, value = norm(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(2 * query, key, value, mask.bool())


def pooling(table, deep, ids):
    return deep(table(ids)[torch.arange(1), ids.argmax(-1)])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench"), "lavapipe") as opened:
        opened.page.evaluate(WATCH)
        yield opened


@pytest.fixture(scope="module")
def programs(bench):
    """By name and precision. A kernel that none of these stages uses fails the tests below: give it a stage here."""
    torch.manual_seed(0)
    mask = (torch.rand(1, 1, 44, 44) < 0.7).long()
    stages = {
        "convolution": (stage_of(product, nn.GroupNorm(2, 16), nn.Conv2d(16, 72, 3), x=(1, 16, 25, 25)), (16, 8, 4)),
        "linear": (stage_of(product, nn.LayerNorm(40), nn.Linear(40, 72), x=(1, 529, 40)), (16, 8, 4)),
        "attention": (stage_of(attention, nn.LayerNorm(72), x=(1, 44, 72), mask=mask), (16,)),
        "pooling": (stage_of(pooling, nn.Embedding(4, 1280), nn.Linear(1280, 4), ids=torch.tensor([[1, 3]])), (16,)),
    }
    found = {}
    for name, (stage, depths) in stages.items():
        captured, inputs = capture(stage), {name: each.flatten().tolist() for name, each in stage.inputs.items()}
        for bits in depths:
            weights = WeightBanks(bench.folder / "weights", BINDING_BYTES)
            program = compile_graph(captured, weights, bits, [stage.inputs])
            compiled = json.loads(json.dumps({"program": program, "network": weights.finish()}, default=str))
            for precision in DECIBELS:
                typed = bench.page.evaluate(TYPED, [compiled["program"], precision])
                found[name, bits, precision] = compiled | {"program": typed, "inputs": inputs}
    return found


@pytest.fixture(scope="module")
def shaders(bench, programs):
    every = [shader for compiled in programs.values() for shader in compiled["program"]["shaders"]]
    texts = bench.page.evaluate(TEXTS, [every, MATRIX_SHAPES])
    assert {*texts.values(), *(name for shader in every for name in shader["libraries"])} == SOURCES.keys()
    texts |= dict.fromkeys(bench.page.evaluate(SKETCHERS), "sketch")
    return {f"{name} {number}": text for number, (text, name) in enumerate(texts.items())}


def test_every_shader_compiles_in_tint(bench, shaders):
    assert bench.page.evaluate(TINT_ERRORS, shaders | {"planted": "fn main() { x; }"}).keys() == {"planted"}


def test_every_shader_but_those_with_matrices_compiles_in_naga(shaders):
    """naga has subgroup operations, but not yet the line that enables them."""
    taken = {name: text.replace("enable subgroups;", "") for name, text in shaders.items() if MATRICES not in text}
    assert MAINS - {name.split()[0] for name in taken} <= {"product-matrix"}
    planted = "@compute @workgroup_size(1) fn main() { _ = subgroupShuffleXor(1.0, 1i - 0i); }"
    errors = naga_errors(taken | {"planted": planted})
    assert errors.keys() == {"planted"}, errors


def to_run(programs):
    return {key: each for key, each in programs.items() if key[0] in ("attention", "pooling") or key in PRODUCTS_RUN}


def test_every_variant_matches_the_plain_kernel_in_each_precision(bench, programs):
    ran = {precision: set() for precision in DECIBELS}
    for (name, _, precision), compiled in to_run(programs).items():
        bench.page.evaluate("ran.clear()")
        plain = bench.run(compiled, "plain")
        for variant in bench.variants(compiled):
            assert decibels(bench.run(compiled, variant), plain) > DECIBELS[precision], (name, precision, variant)
        ran[precision] |= set(bench.page.evaluate("[...ran]"))
    assert ran["float32"] | ran["float16"] == MAINS
    assert ran["float16"] >= {name for name in MAINS if name.startswith(("product-", "attention-"))}
    assert "product-matrix" not in ran["float32"]  # This driver's matrices would round the operands to float16.


def test_the_tuner_accepts_every_variant_where_it_is_the_fastest(bench, programs):
    for compiled in copy.deepcopy(to_run(programs)).values():
        for dispatch in compiled["program"]["dispatches"]:
            dispatch["cost"] = 1e8  # So that it is worth tuning.
        for variant in bench.variants(compiled)[1:]:
            bench.page.evaluate(
                "(name) => { favourite = name; kernels.tuner = new kernels.tuner.constructor(kernels); }", variant
            )
            bench.run(compiled, None)
            report = bench.page.evaluate("kernels.report()")
            assert not report["passedOver"] and report["chosen"][0]["kernel"].endswith(f"-{variant}"), report
