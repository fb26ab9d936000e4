"""How long tuning and steps take, and how long a submission is: counted on simulated GPUs, on a simulated clock."""

import shutil
from pathlib import Path

import pytest
import support.webgpu
from support.webgpu import Bench

pytestmark = pytest.mark.browser
# Operations in a millisecond, and the workgroups that fill it.
GPUS = {"phone": (1e8, 8), "laptop": (2e9, 64), "large": (3e10, 512)}
CHROME, FIREFOX, TIMER_ALONE = "at once", "on a timer or a submission", "on a timer"
RESET = 2000  # Milliseconds, on Windows.
SLOWNESS = {"plain": 3, "spilling": 60, "close": 1.25, "best": 1, "fair": 2, "poor": 8}
# Dispatches, their operations and their workgroups. These are like SD1.5's at 512 px.
UNET = [(20, 8e9, 320), (20, 8e9, 160), (24, 4e9, 80), (30, 7e9, 2560), (40, 1e9, 320), (5, 2e10, 1024)]
UNET += [(5, 3e9, 256), (20, 2e9, 640), (20, 1e9, 80), (30, 1e9, 160), (22, 3e6, 20), (16, 1e8, 40)]
KLEIN_ATTENTION = [(2, 2.6e11, 3456)]

VISIT = """async ({ gpu: [speed, lanes], tells, hiddenAt, program, files, steps, thenForced }) => {
  const { simulate } = await import("./simulated_gpu.js");
  const { device, adapter, counts, play } = simulate({ speed, lanes, tells, hiddenAt });
  const kernels = new runtime.Kernels(new runtime.Gpu(device, adapter));
  await kernels.fetch(program.shaders, async (path) => files[path]);
  const { weights } = await play(() =>
    runtime.loadWeights(kernels.gpu, null, { weights: { banks: [], table: [] } }, {}));
  const counted = async (work) => {
    const start = counts.now;
    Object.assign(counts, { busy: 0, longest: 0, submissions: 0, compiled: 0, launches: {} });
    const result = await play(work);
    return structuredClone({ ...counts, milliseconds: counts.now - start, result });
  };
  const [session, again] = [0, 1].map(() => new runtime.Session("test", kernels, program, weights));
  const step = () => session.run({}).then(() => session.read("y")).then(() => {});
  const phases = { opening: await counted(() => session.open()), steps: [] };
  while (phases.steps.length < steps) phases.steps.push(await counted(step));
  phases.timing = steps > 1 && (await counted(() => session.time()));
  if (thenForced) {
    await counted(() => session.open({ variant: thenForced }));
    phases.steps.push(await counted(step));
  }
  kernels.pipeline = kernels.offered = undefined;
  return { ...phases, reopening: await counted(() => again.open()), variants: session.variants };
}"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench")) as opened:
        shutil.copy(Path(support.webgpu.__file__).with_name("simulated_gpu.js"), opened.folder)
        yield opened


def visit(bench, gpu, tells, work=UNET, steps=2, slowness=SLOWNESS, forget=True, lags=(1,), hidden_at=1e9, **more):
    """Each row of `work` is a kind, with three shaders. `lags` make the kinds, in turn, slower than their cost says."""
    names, shaders, dispatches = [f"kernel-{name}" for name in slowness], [], []
    bindings = "var<storage, read> source: array<vec4f>; var<storage, read_write> output: array<vec4f>;"
    for kind, (count, cost, groups) in enumerate(work):
        for fused in range(3):
            code = f"{bindings} operations {cost / groups * lags[kind % len(lags)]} {kind} {fused}"
            shaders.append({"kind": str(kind), "code": code, "libraries": [], "variants": names})
        dispatch = {"bindings": [0, 1], "job": [0], "groups": [groups] * len(names), "cost": cost}
        dispatches += [(each / count, dispatch | {"shader": 3 * kind + each % 3}) for each in range(count)]
    program = {"slots": [16, 16], "inputs": {}, "outputs": {"y": {"slot": 1, "shape": [4]}}, "shaders": shaders}
    program["dispatches"] = [dispatch for _, dispatch in sorted(dispatches, key=lambda each: each[0])]
    files = {f"kernels/kernel-{name}.wgsl": f"slowness {factor}" for name, factor in slowness.items()}
    if forget:
        bench.page.evaluate("localStorage.clear()")
    given = {"gpu": GPUS[gpu], "tells": tells, "hiddenAt": hidden_at, "program": program, "files": files}
    return bench.page.evaluate(VISIT, given | {"steps": steps} | more)


def longest(found):
    return max(phase["longest"] for phase in (found["opening"], *found["steps"]))


@pytest.mark.parametrize("tells", [CHROME, FIREFOX])
@pytest.mark.parametrize(("gpu", "seconds"), [("phone", 15), ("laptop", 7), ("large", 7)])
def test_tuning_takes_seconds_and_steps_keep_the_gpu_busy(bench, gpu, tells, seconds):
    found = visit(bench, gpu, tells)
    assert found["opening"]["milliseconds"] < 1000 * seconds
    assert list(found["variants"].values()).count("kernel-best") == 10  # The last two kinds are not worth tuning.
    assert found["opening"]["compiled"] == 3 * 12 + 5 * 10 + 1  # And one more shader compares them.
    assert longest(found) < RESET / 4
    step = found["steps"][-1]
    assert step["milliseconds"] < 1.02 * step["busy"] + 15
    assert found["timing"]["result"] == pytest.approx(step["busy"], rel=0.1)
    assert found["reopening"]["milliseconds"] == found["reopening"]["compiled"] == 0


@pytest.mark.parametrize("gpu", GPUS)
def test_a_timer_that_nothing_hurries_slows_tuning_but_does_not_mislead_it(bench, gpu):
    found = visit(bench, gpu, TIMER_ALONE, UNET[:3], steps=4)
    assert set(found["variants"].values()) <= {"kernel-best", "kernel-close"}
    assert longest(found) < RESET / 2
    step = found["steps"][-1]
    assert step["milliseconds"] < 1.2 * step["busy"] + 300


def test_hiding_the_tab_during_a_trial_does_not_mislead_it(bench):
    found = visit(bench, "laptop", FIREFOX, UNET[3:4], steps=1, hidden_at=100)
    assert found["variants"]["0"] in ("kernel-best", "kernel-close")


def test_a_second_visit_compiles_only_the_winners_and_starts_with_short_submissions(bench):
    first, second = (visit(bench, "phone", FIREFOX, steps=1, forget=forget) for forget in (True, False))
    assert second["variants"] == first["variants"]
    assert (second["opening"]["compiled"], second["opening"]["submissions"]) == (3 * 12, 0)
    assert longest(second) < RESET / 4


@pytest.mark.parametrize(("gpu", "runs"), [("large", range(1, 2)), ("laptop", range(2, 4)), ("phone", range(26, 54))])
def test_a_long_dispatch_is_cut_only_as_far_as_the_gpu_needs(bench, gpu, runs):
    found = visit(bench, gpu, FIREFOX, KLEIN_ATTENTION, steps=3, slowness={"plain": 1})
    assert found["steps"][-1]["launches"]["kernel-plain"] // 2 in runs
    assert longest(found) < RESET / 4


def test_a_kernel_that_is_far_slower_than_the_rest_makes_no_long_submission(bench):
    found = visit(
        bench, "laptop", CHROME, [(60, 1e10, 2560), (2, 1e11, 2560)], slowness={"plain": 2, "best": 1}, lags=(1, 30)
    )
    assert longest(found) < RESET / 4


def test_little_work_in_few_workgroups_is_tuned_since_it_leaves_the_gpu_idle(bench):
    """As SD1.5's attention of heads 160 wide, which is 0.4% of the operations, in 16 workgroups."""
    found = visit(bench, "large", CHROME, [(100, 8e9, 320), (12, 3e8, 16)], steps=1, slowness={"plain": 3, "best": 1})
    assert found["variants"] == {"0": "kernel-best", "1": "kernel-best"}


def test_testing_a_slow_variant_after_a_fast_one_makes_no_long_submission(bench):
    found = visit(bench, "laptop", CHROME, [(40, 8e9, 2560)], slowness={"plain": 30, "best": 1}, thenForced="plain")
    assert found["steps"][-1]["launches"].keys() == {"kernel-plain"} and longest(found) < RESET / 4
