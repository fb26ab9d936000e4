"""Every variant of the matrix product against PyTorch, on lavapipe, and with other GPUs' subgroups acted out."""

import copy
import re

import pytest
import torch
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

from latentsmith.exporters.webgpu.compiler import ir, kernels
from latentsmith.exporters.webgpu.compiler.views import View
from latentsmith.exporters.webgpu.matrices import Matrix, round_weights

pytestmark = pytest.mark.browser
FLOAT32_DB = 110
FLOAT16_DB = 68  # Quantized weights are rounded again in a float16 tile. The inputs here, and other weights, fit.

# Subgroups of any size, from workgroup memory.
SHUFFLE = """
var<private> own: u32;
var<workgroup> offered: array<vec4f, 64>;
fn shuffle(value: vec4f, lane: u32) -> vec4f {
  workgroupBarrier();
  offered[own] = value;
  workgroupBarrier();
  return offered[own / LANES * LANES + lane % LANES];
}
"""
# Matrices of any shape, as WGSL defines them. A loaded one is its start and its stride. Lanes take turns with the sums.
MATRICES = """
var<private> own: u32;
alias Inputs = vec2u;
alias Factors = vec2u;
alias Sums = array<f32, (MATRIX_M * MATRIX_N + LANES - 1) / LANES>;
fn multiply(left: vec2u, right: vec2u, before: Sums) -> Sums {
  var sums = before;
  for (var at = own % LANES; at < MATRIX_M * MATRIX_N; at += LANES) {
    for (var k = own / 128; k < MATRIX_K; k++) {  // From zero, which the compiler does not know, and cannot unroll.
      let x = staged_inputs[left.x + at / MATRIX_N * left.y + k / 4][k % 4];
      sums[at / LANES] += f32(x) * f32(staged_weights[right.x + k * right.y + at % MATRIX_N / 4][at % 4]);
    }
  }
  return sums;
}
fn store(start: u32, sums: Sums, stride: u32) {
  for (var at = own % LANES; at < MATRIX_M * MATRIX_N; at += LANES) {
    patches[start + at / MATRIX_N * stride + at % MATRIX_N / 4][at % 4] = sums[at / LANES];
  }
}
"""
STAND_INS = {
    r"^(enable|alias \w+ = subgroup_matrix).*": "",
    r"^  @builtin\(subgroup_.*": "",
    r"^(?=  let share)": "own = thread; let lanes = LANES; let lane = own % LANES; let subgroup = own / LANES;",
    r"subgroupShuffle": "shuffle",
    r"subgroupMatrixLoad<.*>\(&\w+,": "vec2u(",
    r"subgroupMatrixMultiplyAccumulate": "multiply",
    r"subgroupMatrixStore<.*>\(&\w+,": "store(",
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench"), "lavapipe") as opened:
        yield opened


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call(layer, x):
    return layer(x)


def convolve(layer, x):
    return layer(x).permute(0, 2, 3, 1)


def enlarge_and_convolve(layer, x):
    return convolve(layer, functional.interpolate(x, (2 * x.shape[2], 2 * x.shape[3] - 1)))


# Only those that are cut into parts have a bias, so that all share one shader, which is slow to compile.
def linear_stages():
    """Rows that end within a block and within a tile, an odd number of steps, and depths that are cut into parts."""
    shapes = [(9, 16, 17), (131, 100, 68), (513, 20, 70), (70, 1300, 90), (1, 2000, 130)]
    return [stage_of(call, nn.Linear(depth, width, depth > 1000), x=(1, rows, depth)) for rows, depth, width in shapes]


def convolution_stages():
    """Groups of weights and parts of the depth that end within a tap, with strides, padding and zoom."""
    return [
        stage_of(convolve, nn.Conv2d(20, 67, 3, 1, 1, bias=False), x=(1, 20, 23, 23)),
        stage_of(convolve, nn.Conv2d(17, 18, (2, 5), 3, (0, 4), bias=False), x=(1, 17, 12, 9)),
        stage_of(convolve, nn.Conv2d(220, 20, 3, 2, 1), x=(1, 220, 7, 10)),
        stage_of(enlarge_and_convolve, nn.Conv2d(36, 16, 3, 1, 1, bias=False), x=(1, 36, 5, 4)),
    ]


def compiled_with_result(bench, stage, bits):
    stage.inputs["x"].copy_(stage.inputs["x"].half())
    compiled = bench.compile(stage, bits)
    round_weights(stage.module, bits)
    return compiled, stage.run()["y"]


def acted_out(bench, compiled, variant, lanes, matrix=(8, 8, 8)):
    """The result of a variant whose subgroup functions are replaced by plain WGSL."""
    text = (bench.folder / f"kernels/product-{variant}.wgsl").read_text("utf-8")
    for pattern, stand_in in STAND_INS.items():
        text = re.sub(pattern, stand_in, text, flags=re.MULTILINE)
    constants = {"LANES": lanes} | dict(zip(("MATRIX_M", "MATRIX_N", "MATRIX_K"), matrix, strict=True))
    text += "".join(f"const {name} = {value}u;" for name, value in constants.items())
    text += "\nenable f16; alias Factor = f16;" if matrix[2] == 16 else "alias Factor = f32;"
    name = "-".join(map(str, (variant, *constants.values())))
    text += MATRICES if variant == "matrix" else SHUFFLE
    (bench.folder / f"kernels/product-{name}.wgsl").write_text(text, "utf-8")
    changed = copy.deepcopy(compiled)
    [variants] = [each["variants"] for each in changed["program"]["shaders"] if "product" in each["libraries"]]
    variants[variants.index(f"product-{variant}")] = f"product-{name}"
    assert name in bench.variants(changed)
    return bench.run(changed, name)


@pytest.mark.parametrize(("stages", "bits"), [(linear_stages, 16), (convolution_stages, 4)])
def test_each_variant_on_shapes_that_leave_tiles_partly_empty(bench, stages, bits):
    tried = set()
    for stage in stages():
        compiled, wanted = compiled_with_result(bench, stage, bits)
        for variant in bench.variants(compiled) or ["register"]:
            least = FLOAT16_DB if variant == "matrix" and bits < 16 else FLOAT32_DB
            assert decibels(bench.run(compiled, variant), wanted) > least, (variant, stage.module)
            tried.add(variant)
    assert tried == {"register", "small", "workgroup", "large", "subgroups", "subgroups-large", "matrix"}


@pytest.mark.parametrize("variant", ["workgroup", "large"])
def test_tiles_are_float16_where_the_source_is_and_sums_are_not(bench, variant):
    layer = nn.Linear(100, 20, bias=False)
    layer.weight.data.abs_()
    stage = stage_of(call, layer, x=30_000 * torch.rand(1, 513, 100))
    compiled, wanted = compiled_with_result(bench, stage, 8)
    assert wanted.max() > torch.finfo(torch.float16).max
    [shader] = compiled["program"]["shaders"]
    shader["code"] = shader["code"].replace("alias Source = vec4f;", "enable f16; alias Source = vec4h;")
    assert FLOAT16_DB < decibels(bench.run(compiled, variant), wanted) < FLOAT32_DB


@pytest.mark.parametrize(
    ("variant", "lanes"),
    [("subgroups", 4), ("subgroups", 16), ("subgroups", 128), ("subgroups-large", 4), ("subgroups-large", 32)],
)
def test_the_subgroups_variants_with_other_sizes_of_subgroup(bench, variant, lanes):
    compiled, wanted = compiled_with_result(bench, stage_of(call, nn.Linear(20, 70), x=(1, 69, 20)), 16)
    assert decibels(acted_out(bench, compiled, variant, lanes), wanted) > FLOAT32_DB


@pytest.mark.parametrize(
    ("lanes", "matrix"),
    [(32, (8, 8, 8)), (64, (16, 16, 16)), (16, (8, 16, 16))],
    ids=["Apple", "AMD", "Intel"],
)
def test_the_matrix_variant_with_the_matrices_of_real_gpus(bench, lanes, matrix):
    """NVIDIA has Apple's lanes and AMD's matrices."""
    compiled, wanted = compiled_with_result(bench, stage_of(call, nn.Linear(44, 70), x=(1, 67, 44)), 16)
    assert decibels(acted_out(bench, compiled, "matrix", lanes, matrix), wanted) > FLOAT32_DB


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "groups"),
    [(64, 11520, 1280, 260), (256, 11520, 1280, 320), (256, 1280, 1280, 160), (4096, 2880, 320, 320), (64, 768, 64, 1)],
)
def test_only_deep_products_with_few_tiles_are_cut_into_parts(rows, inputs, outputs, groups):
    op, shape = ir.Product(Matrix((torch.empty(outputs, inputs, device="meta"),), 16)), (rows, outputs)
    kernel = kernels.product(op, View.fresh((rows, inputs)), shape, kernels.depth_parts(op, shape))
    assert kernel.variants["product-workgroup"] == groups


def test_a_text_encoders_few_rows_are_tuned_apart_from_a_denoisers():
    op = ir.Product(Matrix((torch.empty(1280, 768, device="meta"),), 16))
    classes = [kernels.product(op, View.fresh((rows, 768)), (rows, 1280)).shapes for rows in (1, 77, 256, 4096)]
    assert len(set(classes)) == 4
