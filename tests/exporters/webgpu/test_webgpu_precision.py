"""Which activations an export stores in float16, and how a device that has it checks, chooses and leaves it."""

import json
import re

import pytest
import torch
from support import stock, webgpu
from support.webgpu import decibels, failure, plant, stage_of
from torch import nn
from torch.nn import functional

import latentsmith
from latentsmith.exporters.common.capture import capture
from latentsmith.exporters.webgpu.compiler import ir, wgsl
from latentsmith.exporters.webgpu.compiler.evaluation import evaluate
from latentsmith.exporters.webgpu.compiler.lowering import lower
from latentsmith.exporters.webgpu.compiler.precision import settle
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.compiler.simplification import simplify
from latentsmith.exporters.webgpu.compiler.splitting import split
from latentsmith.exporters.webgpu.matrices import round_weights
from latentsmith.exporters.webgpu.weights import WeightBanks

REQUEST = {"steps": 3, "guidance": 3.0, "seed": 7}
FAULTS = {  # What is stored in place of `x`, and by which kernels.
    "eight-bits": ("bitcast<vec4f>(bitcast<vec4u>(x) & vec4u(0xffff0000))", ""),
    "one-lane": ("x * vec4f(1, 1, 1, 1.02)", "elementwise"),
}
TRUNCATED = "clamp(bitcast<vec4f>(bitcast<vec4u>(x) & vec4u(0xffffe000)), vec4f(-65504), vec4f(65504))"
TOWARDS_ZERO = f"select(x, {TRUNCATED}, abs(x) < vec4f(3e38))"  # What is not finite stays so.
IMPORT = "(await import('./runtime/session.js')).Session"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled(tmp_path):
    def compiled(stage, *others):
        probes = [stage.inputs, *(stage.inputs | each for each in others)]
        program = compile_graph(capture(stage), WeightBanks(tmp_path), probes=probes)
        round_weights(stage.module, 16)
        return json.loads(json.dumps(settle("test", program, stage.run())))

    return compiled


def written(program):
    """For each dispatch, whether its output may be float16."""
    return ["output: array<stored" in program["shaders"][each["shader"]]["code"] for each in program["dispatches"]]


def chain(scale):
    """Three layers, of which the second gives `scale` times what it might."""
    layers = [nn.Linear(32, 32, bias=False) for _ in range(3)]
    return stage_of(lambda a, b, c, x: c(b(a(x)) * scale), *layers, x=(64, 32))


def test_a_graph_in_bands_evaluates_to_what_pytorch_gives():
    def network(first, norm, second, x):
        grown = first(functional.interpolate(x, (21, 10)))
        tokens = second(functional.silu(norm(grown))).flatten(2).transpose(1, 2)[:, None]
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return functional.gelu(attended.mean(-1, keepdim=True) * attended, approximate="tanh") ** 3

    stage = stage_of(network, nn.Conv2d(3, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 6, 4, 3, 1), x=(1, 3, 11, 5))
    nn.init.normal_(stage.module[1].weight)
    graph = split(simplify(lower(capture(stage))), 4096)
    round_weights(stage.module, 16)
    assert sum(isinstance(node.op, ir.Moments) for node in ir.nodes(graph)) > 1
    assert decibels(evaluate(graph, stage.inputs)["y"], stage.run()["y"]) > 110


def test_every_function_of_the_kernels_can_be_evaluated():
    x = ir.Node(ir.Input("x"), (), (4,))
    source = (wgsl.KERNELS / "functions.wgsl").read_text("utf-8")
    functions = re.findall(r"fn map_(\w+)\((.*?)\)", source)
    graph = {name: ir.apply(name, *[x] * arguments.count(":")) for name, arguments in functions}
    assert len(graph) > 15 and all(each.isfinite().all() for each in evaluate(graph, {"x": torch.rand(4) + 1}).values())


@pytest.mark.parametrize(("scale", "is_narrow"), [(1e3, True), (2e4, False), (1e-3, False)])
def test_what_is_near_either_end_of_the_range_stays_in_float32(compiled, scale, is_narrow):
    """2e4 does not overflow on these inputs, but leaves no headroom."""
    assert written(compiled(chain(scale))) == [True, is_narrow, False]


def test_every_probe_counts_and_with_none_there_is_no_float16(compiled, tmp_path):
    stage = chain(1e3)
    assert written(compiled(stage, {"x": 20 * stage.inputs["x"]})) == [True, False, False]
    assert "float16" not in compile_graph(capture(chain(1)), WeightBanks(tmp_path))


def test_times_and_statistics_keep_their_bits(compiled):
    def network(first, norm, second, x, time):
        angles = time * torch.linspace(1, 0.5, 8)
        return second(norm(first(x) + torch.cat([angles.sin(), angles.cos()])[:, None, None]))

    layers = nn.Conv2d(16, 16, 1), nn.GroupNorm(2, 16), nn.Conv2d(16, 16, 1)
    program = compiled(stage_of(network, *layers, x=(1, 16, 8, 8), time=torch.tensor([999.0])))
    kernels = [program["shaders"][each["shader"]]["variants"][0] for each in program["dispatches"]]
    narrow = [kernel for kernel, is_narrow in zip(kernels, written(program), strict=True) if is_narrow]
    assert narrow and not any(name.startswith(("moments", "group")) for name in narrow)
    assert program["float16"]["decibels"] > 65  # Angles in float16 would leave about 25.


def test_a_stage_that_rounding_would_spoil_has_only_float32(compiled):
    """A large mean leaves few bits for the deviations that the norm keeps."""
    for mean, is_offered in ((1, True), (500, False)):
        layers = nn.Linear(32, 32), nn.Linear(32, 32)
        stage = stage_of(lambda a, b, x, mean=mean: b(functional.layer_norm(a(x) + mean, (32,))), *layers, x=(64, 32))
        assert ("float16" in compiled(stage)) == is_offered


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("host") / "site"
    latentsmith.export(model, to="webgpu", out=out, size=["16x16"], no_verify=True)
    stages = "stagesOf(this.manifest)"
    plant(out, "runtime/pipeline.js", stages, f"{stages}.filter(({{ name }}) => name.match(tested))")
    for name in ("product-small", "product-subgroups", "product-subgroups-large", "attention-subgroups"):
        plant(out, f"kernels/{name}.wgsl", "@compute", "enable a_feature_to_come;\n@compute")  # Fewer to compile.
    return out


@pytest.fixture(scope="module")
def device(site):
    with webgpu.on_lavapipe(site) as page:
        page.evaluate(webgpu.ONE_DEVICE.replace("open.call(this)", "open.apply(this, arguments)") + "; null")
        page.evaluate("""() => {
          const make = GPUDevice.prototype.createShaderModule;
          GPUDevice.prototype.createShaderModule = function ({ code, label }) {
            const stored = label.match(planted) ? rounding : "x";
            const written = code.replace("row_major", layout);
            return make.call(this, { code: written.replace("return vec4h(x)", `return vec4h(${stored})`) });
          };
        }""")
        yield page


@pytest.fixture
def load(device):
    def load(rounding="x", planted="", tested="^decoder", layout="row_major", **options):
        """Kernels whose names match `planted` store `rounding` where they should store `x` in float16.

        Only the stages that match `tested` are checked, since each shader takes a second to compile.
        """
        given = {"rounding": rounding, "planted": planted, "tested": tested, "layout": layout}
        device.evaluate("(given) => void Object.assign(window, given)", given)
        webgpu.load_beside(device, ".", variant="register", **options)
        return device

    return load


def precisions(page):
    """Those that the model uses, by network."""
    checks = [each for each in page.evaluate("model.test()") if "precision" in each]
    assert not any(each["fault"] for each in checks)
    return {each["name"].partition("-")[0]: each["precision"] for each in checks}


@pytest.mark.browser
def test_an_exhaustive_test_runs_every_kernel_that_the_device_offers_in_each_precision(load, site):
    page = load(tested="^text")
    checks = [each for each in page.evaluate("model.test({ exhaustive: true })") if "precision" in each]
    assert [each["fault"] for each in checks if each["fault"]] == []
    assert all((each["decibels"] > 100) == (each["precision"] == "float32") for each in checks)
    programs = [json.loads((site / f"programs/{each['name']}.json").read_text()) for each in checks]
    every = json.loads((site / "shaders.json").read_text())["shaders"]
    shaders = [every[place] for program in programs for place in program["shaders"]]
    files = {name for shader in shaders if len(shader["variants"]) > 1 for name in shader["variants"]}
    offered = {name for name in files if name.partition("-")[2] in page.evaluate("model.tuning().variants")}
    ran = {
        precision: {name for each in checks if each["precision"] == precision for name in each["variants"].values()}
        for precision in ("float32", "float16")
    }
    assert {"product-matrix", "attention-workgroup"} < offered
    assert ran["float16"] == offered and ran["float32"] == {name for name in offered if "matri" not in name}


@pytest.mark.browser
def test_another_dialect_of_subgroup_matrices_is_named_and_does_not_fail_the_export(load):
    page = load(tested="^text", layout="by_rows")
    checks = page.evaluate("model.test({ exhaustive: true })")
    assert not any(each["fault"] for each in checks)
    assert {each.get("variant") for each in checks} == {None, "register", "workgroup"}
    [refused] = page.evaluate("model.tuning().passedOver")
    assert refused["kernel"] == "product-matrix" and "does not compile" in refused["reason"]


@pytest.mark.browser
def test_float16_draws_diffusers_image_in_less_memory(load, model, site):
    page, pipeline = load(tested="pair|sampler|decoder", precision="float16"), stock.load(model, "euler")
    found = webgpu.generate(page, prompt="a fox", sampler="euler", **REQUEST)
    assert stock.psnr(found, stock.draw(pipeline, "a fox", size=(16, 16), **REQUEST)) >= 50
    assert precisions(page) == {"denoiser": "float16", "sampler": "float32", "decoder": "float16"}
    program = json.loads((site / "programs/decoder-16x16.json").read_text())
    assert sum(program["float16"]["slots"]) < 0.6 * sum(program["slots"])
    assert set(precisions(load(precision="float32")).values()) == {"float32"}


@pytest.mark.browser
@pytest.mark.parametrize("rounding", ["x", TOWARDS_ZERO], ids=["nearest", "towards zero"])
def test_a_result_that_is_not_finite_goes_on_in_float32(load, rounding):
    """WGSL allows either rounding, so both pass the check. The second never gives an infinity by itself."""
    decode = "model.decoder(Float32Array.from({ length: 256 }, (_, at) => 1e7 * Math.sin(at))).then((y) => [...y])"
    wanted, page = load(precision="float32").evaluate(decode), load(rounding, precision="float16")
    assert precisions(page)["decoder"] == "float16"
    assert page.evaluate(decode) == wanted and None not in wanted
    assert precisions(page)["decoder"] == "float32"


@pytest.mark.browser
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_float16_alone_fails_its_check_and_is_not_used(load, name):
    page = load(*FAULTS[name], precision="float16")
    checks = page.evaluate("model.test({ precision: 'float16' })")
    assert checks[-1]["fault"].startswith("The decoder-16x16 in float16 differs from PyTorch's")
    assert set(precisions(page).values()) == {"float32"}


@pytest.mark.browser
@pytest.mark.parametrize(("milliseconds", "chosen"), [(9, "float16"), (12, "float32")])
def test_float16_is_not_used_where_it_is_slower_and_that_is_remembered(load, device, milliseconds, chosen):
    script = f"""async (milliseconds) => {{
      const {{ prototype }} = {IMPORT};
      const {{ time }} = prototype;
      prototype.time = async function () {{
        return this.program.shaders.some(({{ code }}) => code.includes("enable f16;")) ? milliseconds : 10;
      }};
      return (await model.test().finally(() => (prototype.time = time))).at(-1).precision;
    }}"""
    device.evaluate("void (window.localStorage = { getItem(k) { return this[k] }, setItem(k, v) { this[k] = v } })")
    visits = [load().evaluate(script, each) for each in (milliseconds, 21 - milliseconds)]
    device.evaluate("delete window.localStorage")
    assert visits == [chosen, chosen]


@pytest.mark.browser
def test_a_precision_that_the_device_lacks_is_refused(load):
    page, call = load(), "(await import('./latentsmith.js')).load('./', { precision: '%s' })"
    assert "input: LatentsmithError: The precision is float32 or float16" in failure(page, call % "half")
    page.evaluate("""async () => {
      [window.usual, window.oneDevice] = [oneDevice, undefined];
      await (await navigator.gpu.requestAdapter()).requestDevice();
    }""")
    said = failure(page, call % "float16")
    page.evaluate("void (oneDevice = usual)")
    assert "is float32 on this device, and not float16" in said


@pytest.mark.browser
def test_the_benchmark_counts_only_warm_steps_under_a_coarse_clock(load, site):
    """A clock of 100 ms ticks, on which a step takes 130 ms, and opening a stage a minute."""
    script = f"""async () => {{
      const [{{ prototype }}, {{ now }}] = [{IMPORT}, performance];
      const {{ open, run }} = prototype;
      let time = 0;
      performance.now = () => 100 * Math.floor(time / 100);
      prototype.open = function (...given) {{ time += 60_000; return open.apply(this, given); }};
      prototype.run = function (...given) {{
        time += this.name.startsWith("sampler") * 130;
        return run.apply(this, given);
      }};
      return model.benchmark().finally(() => Object.assign(prototype, {{ open, run }}) && (performance.now = now));
    }}"""
    speed, cost = load(precision="float16").evaluate(script), webgpu.manifest(site)["sizes"][0]["denoiser"]["cost"]
    assert speed["secondsPerStep"] == pytest.approx(0.13, rel=0.1)
    assert speed["gflops"] == pytest.approx(2 * cost / 0.13e9, rel=0.1)
    assert (speed["precision"], speed["passes"], speed["size"]) == ("float16", 2, "16x16")
    assert all(each in speed["text"] for each in (speed["adapter"], "shader-f16", "GFLOPS", "product-register"))
