"""Which variant is chosen, among kernels with planted faults. A real device runs them, and the test keeps the clock."""

import re

import pytest
import torch
from playwright.sync_api import Error
from support.webgpu import Bench, decibels, stage_of
from torch import nn

pytestmark = pytest.mark.browser
GROUPS = 200
CODE = """@group(0) @binding(0) var<uniform> first_group: u32;
@group(0) @binding(1) var<storage, read> source: array<TYPE>;
@group(0) @binding(2) var<storage, read_write> output: array<TYPE>;"""
KERNEL = """@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let at = 64 * (first_group + group.x) + thread;
  BODY
}"""
RIGHT = "output[at] = source[at] * 0.3;"
FAULTS = {
    "scaled": ("output[at] = source[at] * 0.3003;", "differ"),
    "rounded": ("output[at] = quantizeToF16(source[at] * 0.3);", "differ"),
    "swapped": ("output[at] = source[at ^ 1] * 0.3;", "differ"),
    "unsigned": ("output[at] = abs(source[at]) * 0.3;", "differ"),
    "one-wrong": ("output[at] = source[at] * select(0.3, 0.4, at == 7777);", "differ"),
    "one-unwritten": (f"if at != {64 * GROUPS - 1} {{ {RIGHT} }}", "differ"),
    "infinite": ("output[at] = source[at] * 0.3 / f32(at != 99);", "not finite"),
    "misspelt": ("output[at] = sorce[at];", "does not compile"),
    "unbound": ("output[at] = 0.3;", "refused"),
}
# A workgroup takes `milliseconds[kernel]`, and nothing else takes any time.
CLOCK = """() => {
  let now = 0, kernel;
  const watch = (prototype, name, see) => {
    const original = prototype[name];
    prototype[name] = function (given, ...rest) { see(given); return original.call(this, given, ...rest); };
  };
  watch(GPUComputePassEncoder.prototype, "setPipeline", ({ label }) => { kernel = label; });
  watch(GPUComputePassEncoder.prototype, "dispatchWorkgroups", (groups) => {
    now += groups * (milliseconds[kernel] ?? 0);
    ran.push([kernel, groups]);
  });
  performance.now = () => now;
  window.device = kernels.gpu.device;
}"""
VISIT = """({ milliseconds, adapter, browser }) => {
  Object.assign(window, { milliseconds, ran: [] });
  Object.defineProperty(navigator, "userAgent", { value: browser, configurable: true });
  window.kernels = new runtime.Kernels(new runtime.Gpu(device, { info: { description: adapter } }));
}"""


def opened_bench(folder, driver):
    with Bench.open(folder, driver) as opened:
        opened.page.evaluate(CLOCK)
        yield opened


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    yield from opened_bench(tmp_path_factory.mktemp("bench"), "swiftshader")


@pytest.fixture(scope="module")
def mesa(tmp_path_factory):
    yield from opened_bench(tmp_path_factory.mktemp("mesa"), "lavapipe")


def visit(bench, compiled, milliseconds, adapter="a GPU", browser="a browser"):
    """Its output, its report, and its launches."""
    bench.page.evaluate(VISIT, {"milliseconds": milliseconds, "adapter": adapter, "browser": browser})
    return bench.run(compiled, None), bench.page.evaluate("kernels.report()"), bench.page.evaluate("ran")


def toy(bench, bodies, kind="toy", element="f32", cost=1e9):
    """A program that scales its input. A body may begin with directives."""
    for name, body in bodies.items():
        directives, _, body = body.rpartition("\n")
        (bench.folder / f"kernels/toy-{name}.wgsl").write_text(f"{directives}\n{KERNEL.replace('BODY', body)}")
    code = ("enable f16;\n" if element == "f16" else "") + CODE.replace("TYPE", element)
    program = {
        "slots": [4 * 64 * GROUPS] * 2,
        "inputs": {"x": {"slot": 0, "shape": [64 * GROUPS]}},
        "outputs": {"y": {"slot": 1, "shape": [64 * GROUPS]}},
        "shaders": [{"kind": kind, "code": code, "libraries": [], "variants": [f"toy-{name}" for name in bodies]}],
        "dispatches": [{"shader": 0, "bindings": [0, 1], "job": [0], "groups": [GROUPS] * len(bodies), "cost": cost}],
    }
    return {"program": program, "network": {"banks": [], "table": []}, "inputs": {"x": list(range(64 * GROUPS))}}


def chosen(report):
    return [each["kernel"] for each in report["chosen"]]


def reasons(report):
    return {each["kernel"].partition("-")[2]: each["reason"] for each in report["passedOver"]}


def is_right(output):
    return torch.allclose(output, torch.arange(64.0 * GROUPS) * 0.3)


def test_faulty_variants_are_passed_over_and_named_however_fast(bench):
    bodies = {"plain": RIGHT, "slow": RIGHT, "good": RIGHT} | {name: body for name, (body, _) in FAULTS.items()}
    times = {f"toy-{name}": 0.1 for name in FAULTS} | {"toy-plain": 0.8, "toy-slow": 0.4, "toy-good": 0.2}
    compiled = toy(bench, bodies)
    for _ in range(2):  # The second visit has them from storage.
        output, report, ran = visit(bench, compiled, times)
        assert is_right(output) and report["chosen"] == [{"kind": "toy", "kernel": "toy-good", "gflops": 25}]
        assert reasons(report).keys() == FAULTS.keys()
        assert all(FAULTS[name][1] in reason for name, reason in reasons(report).items()), reasons(report)
    assert {kernel for kernel, _ in ran} == {"toy-good"}


def test_a_variant_is_not_chosen_on_a_match_of_zeros(bench):
    compiled = toy(bench, dict.fromkeys(["plain", "fast"], "output[at] = source[at] * 0;"))
    _, report, _ = visit(bench, compiled, {"toy-plain": 0.8, "toy-fast": 0.2})
    assert chosen(report) == ["toy-plain"] and "nothing to compare" in reasons(report)["fast"]


def test_float16_has_its_own_tolerance_and_is_offered_only_for_operands_stored_so(mesa):
    bodies = {
        "plain": "output[at] = TYPE(f32(source[at]) * 0.3);",
        "half": "enable f16;\noutput[at] = TYPE(f16(source[at]) * 0.3001h);",
    }
    bodies["scaled"] = "enable f16;\noutput[at] = TYPE(f16(source[at]) * 0.303h);"
    bodies["unknown"] = "enable a_feature_to_come;\noutput[at] = source[at];"
    times = {"toy-plain": 0.8, "toy-half": 0.4, "toy-scaled": 0.2, "toy-unknown": 0.1}
    for element, kernels, faulty in [("f16", ["toy-half"], ["scaled"]), ("f32", [], [])]:
        compiled = toy(mesa, {name: body.replace("TYPE", element) for name, body in bodies.items()}, element=element)
        _, report, _ = visit(mesa, compiled, times)
        assert (chosen(report), list(reasons(report))) == (kernels, faulty)
        assert report["variants"][2:] == ["plain", "half", "scaled"] and "shader-f16" in report["features"]


def test_tuning_is_done_again_for_new_kernels_another_adapter_or_another_browser(bench):
    compiled = toy(bench, {"plain": RIGHT, "other": f"{RIGHT} "})
    before, after = {"toy-plain": 0.8, "toy-other": 0.2}, {"toy-plain": 0.2, "toy-other": 0.8}
    assert chosen(visit(bench, compiled, before)[1]) == ["toy-other"]
    assert chosen(visit(bench, compiled, after, adapter="another GPU")[1]) == ["toy-plain"]
    assert chosen(visit(bench, compiled, after, browser="a later browser")[1]) == ["toy-plain"]
    assert chosen(visit(bench, toy(bench, {"plain": RIGHT, "other": f"{RIGHT} "}, "few rows"), after)[1]) == [
        "toy-plain"
    ]
    assert chosen(visit(bench, compiled, after)[1]) == ["toy-other"]
    assert chosen(visit(bench, toy(bench, {"plain": RIGHT, "other": f"{RIGHT}  "}), after)[1]) == ["toy-plain"]


@pytest.mark.parametrize(
    "spoil", ["localStorage.setItem('latentsmith: tuning', '{')", "Storage.prototype.setItem = null"]
)
def test_damaged_or_forbidden_storage_is_no_fault(bench, spoil):
    bench.page.evaluate(f"() => {{ window.setItem = Storage.prototype.setItem; localStorage.clear(); {spoil} }}")
    output, report, _ = visit(bench, toy(bench, {"plain": RIGHT, "other": RIGHT}), {"toy-plain": 0.8, "toy-other": 0.2})
    bench.page.evaluate("() => { Storage.prototype.setItem = setItem }")
    assert is_right(output) and chosen(report) == ["toy-other"]


def test_a_winner_that_does_not_compile_with_other_fused_work_gives_way_there(bench):
    compiled = toy(bench, {"plain": RIGHT, "picky": f"const_assert FUSED == 0; {RIGHT}"})
    program = compiled["program"]
    program["shaders"] = [
        program["shaders"][0] | {"code": f"{CODE.replace('TYPE', 'f32')}\nconst FUSED = {n};"} for n in (0, 1)
    ]
    program["dispatches"].append(program["dispatches"][0] | {"shader": 1, "cost": 1e6})
    output, report, ran = visit(bench, compiled, {"toy-plain": 0.8, "toy-picky": 0.2})
    assert is_right(output) and [kernel for kernel, _ in ran[-2:]] == ["toy-picky", "toy-plain"]
    assert "does not compile" in reasons(report)["picky"]


def test_a_variant_that_loses_the_device_is_given_up_at_the_third_visit(bench):
    compiled, times = toy(bench, {"plain": RIGHT, "fatal": RIGHT}), {"toy-plain": 0.8, "toy-fatal": 0.2}
    bench.page.evaluate("""async () => {
      const { LatentsmithError } = await import("./runtime/errors.js");
      window.settled = runtime.Gpu.prototype.settled;
      runtime.Gpu.prototype.settled = async function () {
        if (ran.some(([kernel]) => kernel === "toy-fatal")) throw new LatentsmithError("device-lost", "It is lost.");
        return settled.call(this);
      };
    }""")
    try:
        for _ in range(2):
            with pytest.raises(Error, match="It is lost"):
                visit(bench, compiled, times)
        output, report, _ = visit(bench, compiled, times)
    finally:
        bench.page.evaluate("void (runtime.Gpu.prototype.settled = settled)")
    assert is_right(output) and chosen(report) == ["toy-plain"] and "lost twice" in reasons(report)["fatal"]


def test_a_long_dispatch_is_made_in_runs_that_cover_it_each_time(bench):
    compiled = toy(bench, {"plain": "output[at] += source[at] * 0.15;"}, cost=2e10)
    compiled["program"]["dispatches"] *= 2
    output, _, ran = visit(bench, compiled, {"toy-plain": 2})
    assert is_right(output) and sum(groups for _, groups in ran) == 2 * GROUPS
    assert len(ran) >= 8 and max(groups for _, groups in ran) <= 50


def test_the_compilers_own_shaders_are_matched_on_noise_even_behind_a_mask(bench):
    """The faulty copy swaps a query's halves, which would not show on zeros, on ones, or if the mask hid the scores."""

    def attend(layer, q, k, v, mask):
        return nn.functional.scaled_dot_product_attention(q, k, v, mask.bool())

    stage = stage_of(attend, nn.Identity(), **dict.fromkeys("qkv", (1, 2, 40, 8)), mask=torch.ones(1, 1, 40, 40).long())
    compiled = bench.compile(stage)
    [(place, shader)] = [each for each in enumerate(compiled["program"]["shaders"]) if len(each[1]["variants"]) > 1]
    [dispatch] = [each for each in compiled["program"]["dispatches"] if each["shader"] == place]
    files = [bench.folder / f"kernels/{name}.wgsl" for name in (*shader["libraries"][2:], shader["variants"][0])]
    text = "\n".join(file.read_text("utf-8") for file in files)
    faulty, count = re.subn(r"\bquery(\[[^]]+\])", r"query\1.zwxy", text)
    assert count
    for name, each in {"plain": text, "copy": text, "faulty": faulty}.items():
        (bench.folder / f"kernels/whole-{name}.wgsl").write_text(each, "utf-8")
    shader |= {"libraries": shader["libraries"][:2], "variants": ["whole-plain", "whole-copy", "whole-faulty"]}
    dispatch |= {"groups": dispatch["groups"][:1] * 3, "cost": 1e9}
    output, report, _ = visit(bench, compiled, {"whole-plain": 90, "whole-copy": 60, "whole-faulty": 30})
    assert chosen(report) == ["whole-copy"] and list(reasons(report)) == ["faulty"]
    assert decibels(output, stage.run()["y"]) > 100
