"""The compiler's passes, one at a time. What their programs compute is tested in a browser, with the kernels."""

import itertools
import random
from collections import Counter

import diffusers
import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from support.webgpu import stage_of
from torch import nn
from torch.nn import functional

from latentsmith import LatentsmithError
from latentsmith.exporters.common.capture import capture, compute_in_float32
from latentsmith.exporters.webgpu import matrices, shards
from latentsmith.exporters.webgpu.compiler import ir, kernels, wgsl
from latentsmith.exporters.webgpu.compiler.fusion import fuse
from latentsmith.exporters.webgpu.compiler.layout import lay_out
from latentsmith.exporters.webgpu.compiler.lowering import lower
from latentsmith.exporters.webgpu.compiler.memory import plan_memory, schedule
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.compiler.simplification import simplify
from latentsmith.exporters.webgpu.compiler.splitting import split
from latentsmith.exporters.webgpu.compiler.views import View
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.exporters.webgpu.matrices import Matrix
from latentsmith.exporters.webgpu.weights import WeightBanks


def lowered(*arguments, **shapes):
    return lower(capture(stage_of(*arguments, **shapes)))


def census(graph):
    return Counter(type(node.op).__name__ for node in ir.nodes(graph))


def given(name, *shape):
    return ir.Node(ir.Input(name), (), shape)


def layer(source, outputs, *taps):
    window = ir.Window(1, 1, 1, *source.shape[:2]) if taps else None
    return ir.product(source, Matrix((torch.ones(outputs, source.shape[-1], *taps),), 16), torch.ones(outputs), window)


def kinds(routine):
    return [next(iter(task.kernel.variants)).partition("-")[0] if task.kernel else "map" for task in routine.tasks]


def test_folding_takes_any_operator_off_the_graph():
    stage = stage_of(lambda x: x + torch.arange(4.0).cumsum(0).lgamma().clamp(max=9), x=(4,))
    [value] = [node.op.value for node in ir.nodes(lower(capture(stage))) if isinstance(node.op, ir.Constant)]
    assert value.equal(torch.tensor([0.0, 1, 3, 6]).lgamma().clamp(max=9))
    assert census(lower(capture(stage))) == {"Input": 1, "Constant": 1, "Map": 1}


def test_a_constant_that_is_changed_in_place_is_folded_as_it_was_when_it_was_read():
    def network(x):
        steps = torch.arange(4.0)
        return (x + steps) * steps.add_(1)

    constants = [node.op.value for node in ir.nodes(lowered(network, x=(4,))) if isinstance(node.op, ir.Constant)]
    assert [each.tolist() for each in constants] == [[0, 1, 2, 3], [1, 2, 3, 4]]


def test_two_tables_on_the_same_ids_are_refused():
    tables = nn.Embedding(5, 4), nn.Embedding(5, 4)
    with pytest.raises(LatentsmithError, match="one table of token embeddings"):
        lay_out(lowered(lambda first, second, ids: first(ids) + second(ids), *tables, ids=torch.tensor([[1, 2]])))


def test_folding_does_not_widen_16_bit_weights():
    stage = stage_of(lambda linear, x: linear(x), nn.Linear(4, 4, bias=False).bfloat16(), x=(1, 4))
    address = stage.module[0].weight.data_ptr()
    compute_in_float32(stage.module)
    [matrix] = [node.op.matrix for node in ir.nodes(lower(capture(stage))) if isinstance(node.op, ir.Product)]
    assert [piece.data_ptr() for piece in matrix.pieces] == [address]


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        (nn.Softplus(), r"aten\.softplus\.default, which 0\.1 \(Softplus\) uses"),
        (nn.Conv2d(4, 4, 1, groups=2), r"aten\.conv2d\.default with groups or dilation, which 0\.1 \(Conv2d\)"),
        (nn.Upsample(scale_factor=3), r"upsample_nearest2d\.vec by a factor other than 2, which 0\.1 \(Upsample\)"),
    ],
)
def test_lowering_names_an_unsupported_operator_and_its_module(odd, named):
    with pytest.raises(LatentsmithError, match=named):
        lowered(lambda network, x: network(x), nn.Sequential(nn.SiLU(), odd), x=(1, 4, 2, 2))


def test_simplifying_finds_rms_norms_and_upsampled_convolutions():
    def network(convolution, x):
        y = convolution(functional.interpolate(x, scale_factor=2.0)) / 1
        return y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    before = lowered(network, nn.Conv2d(4, 4, 3, padding=1), x=(1, 4, 2, 2))
    assert {"Upsample", "Mean", "Map"} <= census(before).keys()
    assert census(simplify(before)).keys() == {"Input", "Constant", "Reshape", "Permute", "Product", "Normalise"}


def test_simplifying_merges_layers_that_read_equal_inputs_up_to_a_size(monkeypatch):
    x = given("x", 3, 8)
    graph = {name: layer(ir.apply("silu", x), 8) for name in "abc"} | {"d": layer(x, 8)}
    assert sorted(node.shape[1] for node in ir.nodes(simplify(graph)) if isinstance(node.op, ir.Product)) == [8, 24]
    assert [simplify(graph)[name].op for name in "abc"] == [ir.Slice(1, start) for start in (0, 8, 16)]
    monkeypatch.setattr("latentsmith.exporters.webgpu.compiler.simplification.MERGED_BYTES", 2 * 8 * 8 * 2)
    assert census(simplify(graph))["Product"] == 3


def test_splitting_changes_nothing_that_fits_and_refuses_what_cannot():
    graph = {"y": layer(layer(given("x", 64, 4), 64), 4)}
    assert census(split(graph, 4 * 64 * 64)) == census(graph)
    assert max(4 * task.output.buffer.size for task in lay_out(split(graph, 4096)).tasks) <= 4096
    with pytest.raises(LatentsmithError, match="smaller --size"):
        split({"y": layer(given("x", 1, 4096, 4), 8, 3, 3)}, 4096)


@pytest.mark.parametrize("seed", range(5))
def test_an_access_visits_what_pytorchs_view_holds(seed):
    rng = random.Random(seed)
    for _ in range(40):
        shape = [rng.choice([1, 2, 3, 4, 8]) for _ in range(4)]
        view, order, axis = View.fresh(shape), rng.sample(range(4), 4), rng.randrange(4)
        start = rng.randrange(shape[order[axis]])
        cut = axis, start, rng.randint(1, shape[order[axis]] - start)
        wanted = torch.arange(view.buffer.size).view(shape).permute(order).narrow(*cut)
        grown = [4 if side == 1 else side for side in wanted.shape]
        access = view.permute(order).narrow(*cut).expand(grown).access()
        steps = itertools.product(*([place * stride for place in range(size)] for size, stride in access.axes))
        addresses = torch.tensor([access.offset + sum(step) for step in steps])
        assert addresses.equal(wanted.expand(grown).flatten())
        if access.form != "scattered":
            lanes = torch.arange(4) * (access.form == "vector")
            assert addresses.view(-1, 4).equal(addresses[::4, None] + lanes)


def test_layout_and_fusion_leave_a_residual_block_no_copies():
    block = ResnetBlock2D(in_channels=8, out_channels=8, temb_channels=8, groups=2)

    def cells_last(block, x, time):
        return block(x.permute(0, 3, 1, 2), time).permute(0, 2, 3, 1)

    routine = fuse(lay_out(simplify(lowered(cells_last, block.eval(), x=(1, 4, 4, 8), time=(1, 8)))))
    assert Counter(kinds(routine)) == {"moments": 2, "group": 2, "product": 3, "map": 3}


def test_layout_copies_only_what_a_kernel_cannot_read():
    x = given("x", 8, 16)
    assert kinds(lay_out({"y": layer(ir.cut(x, 1, 4, 12), 4)})) == ["product", "map"]
    assert kinds(lay_out({"y": layer(ir.cut(x, 1, 2, 10), 4)})) == ["map", "product", "map"]
    assert kinds(lay_out({"y": layer(ir.permute(x, (1, 0)), 4)})) == ["map", "product", "map"]


def test_fusion_takes_in_a_value_used_twice_but_not_one_that_others_need():
    y = layer(given("x", 4, 4), 4)
    gated = ir.apply("mul", y, ir.apply("sigmoid", y))
    assert kinds(fuse(lay_out({"gated": gated}))) == ["product"]
    assert kinds(fuse(lay_out({"gated": gated, "next": layer(y, 4)}))) == ["product", "map", "product"]
    assert kinds(fuse(lay_out({"both": ir.apply("add", y, ir.permute(y, (1, 0)))}))) == ["product", "map"]


def test_fusion_keeps_to_eight_storage_buffers():
    total = layer(given("x", 4, 4), 4)
    for number in range(20):
        total = ir.apply("add", total, given(str(number), 4, 4))
    assert max(len(task.reads) + 1 for task in fuse(lay_out({"y": total})).tasks) == 8


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_overwritten_while_it_is_needed(seed):
    rng, values = random.Random(seed), [given("x", 4, 8), given("z", 4, 4)]
    for _ in range(30):
        first, second = rng.choices(values[-6:], k=2)
        values.append(layer(ir.concat([first, second], 1), rng.choice([4, 8, 16])))
    routine = schedule(fuse(lay_out({"y": values[-1], "earlier": values[15]})))
    plan = plan_memory(routine)
    holds = {plan.slots[port.buffer]: port.buffer for port in routine.inputs.values()}
    for task in routine.tasks:
        holds[plan.slots[task.output.buffer]] = task.output.buffer
        assert all(holds[plan.slots[buffer]] is buffer for buffer in task.reads if buffer.contents is None)
    assert all(holds[plan.slots[port.buffer]] is port.buffer for port in routine.outputs.values())
    assert all(4 * buffer.size <= plan.sizes[slot] for buffer, slot in plan.slots.items())
    assert len(plan.sizes) <= len(plan.slots) / 2


def test_one_shader_serves_many_shapes():
    def shader(*shape):
        [task] = fuse(lay_out({"y": ir.apply("silu", layer(given("x", *shape), shape[-1]))})).tasks
        return wgsl.shader(task, task.kernel or kernels.elementwise(task.output.count))

    assert shader(3, 8).code == shader(100, 64).code and "map_silu" in shader(3, 8).code


def test_a_released_size_vae_at_1024_px_keeps_to_the_default_limits(tmp_path, monkeypatch):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device("meta"):
        decoder = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder
    monkeypatch.setattr(WeightBanks, "place", lambda *_: (0, 0))
    stage = stage_of(lambda network, x: network(x), decoder.eval(), x=(1, 4, 128, 128))
    program = compile_graph(capture(stage), WeightBanks(tmp_path))
    assert max(program["slots"]) <= BINDING_BYTES and sum(program["slots"]) < 2.1e9  # One tensor is 1.07e9.
    assert max(len(dispatch["bindings"]) for dispatch in program["dispatches"]) <= 8


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_weight_is_within_half_a_step_of_its_group(bits):
    generator = torch.Generator().manual_seed(0)
    groups = torch.randn(24, 6, 32, generator=generator) * torch.logspace(-3, 2, 6)[:, None]
    error = matrices.rounded(groups.flatten(1), bits).view_as(groups) - groups
    half_step = (groups.amax(2) - groups.amin(2)) / (2**bits - 1) / 2
    assert (error.abs().amax(2) <= half_step + groups.abs().amax(2) / 1000).all()  # A range is itself float16.
    assert 8 * len(Matrix((groups.flatten(1),), bits).pack()) == (bits + 1) * groups.numel()


def test_weights_that_float16_cannot_hold_are_refused():
    with pytest.raises(LatentsmithError, match="not finite in float16"):
        Matrix((torch.full((4, 4), 1e5),), 16).pack()


def test_parts_are_small_and_named_by_their_contents(tmp_path):
    written = shards.write_shards(tmp_path, bytes(70_000_000))
    assert sum(part["bytes"] for part in written) == 70_000_000 and max(part["bytes"] for part in written) <= 64e6
    assert len(list(tmp_path.iterdir())) == len(written) - 1  # Two are the same zeros.
