"""MIL programs, their files and their palettes, against coremltools' own definitions."""

import math
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import packages
from torch import nn
from torch.nn import functional

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.common.capture import Stage, capture
from latentsmith.exporters.common.graph import UnsupportedError
from latentsmith.exporters.coreml.mil import blobs, evaluator, views
from latentsmith.exporters.coreml.mil.attention import attend
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.lowering import lower
from latentsmith.exporters.coreml.mil.package import write_package, write_weights
from latentsmith.exporters.coreml.mil.program import MilBuilder, Var, Weight
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.palettes import BITS, as_stored, palettize
from latentsmith.exporters.coreml.ranges import RangeEvaluator

ct = coremltools()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def translated(module, call, inputs, form="original", **options):
    weights = {name: Weight(name, tuple(p.shape), p.dtype, p.detach) for name, p in module.named_parameters()}
    return lower(capture(Stage("network", module.eval(), call, inputs), functional=False), weights, form, **options)


def saved(program, path, bits=None):
    def stored(name, weight):
        return palettize(weight.read(), bits) if bits and name in program.layers else weight.read()

    weights = write_weights(path, ((name, stored(name, weight)) for name, weight in program.weights.items()))
    write_package(path, program, weights, {})
    return path


@pytest.mark.parametrize("seed", range(3))
def test_any_chain_of_views_gives_what_pytorch_gives(seed):
    rng = random.Random(seed)

    def some_shape():
        sizes = [1] * rng.randint(1, 5)
        for prime in (2, 2, 3, 5):
            sizes[rng.randrange(len(sizes))] *= prime
        return tuple(sizes)

    for _ in range(100):
        builder, var = MilBuilder(), Var("x", some_shape(), torch.float32)
        expected = values = torch.arange(60.0).view(var.shape)
        view = views.plain(var)
        for _ in range(4):
            axes, shape = rng.sample(range(view.rank), view.rank), some_shape()
            view, expected = view.permuted(axes), expected.permute(axes)
            view, expected = view.reshaped(builder, shape), expected.reshape(shape)
        program = builder.finish([var], {"y": view.arranged(builder)})
        assert torch.equal(Evaluator(program)({"x": values})["y"], expected)


@pytest.mark.parametrize("form", ["original", "split-einsum", "split-einsum-v2"])
@pytest.mark.parametrize("tokens", [1, 77, 511, 512, 513, 1024, 2304])
def test_attention_is_right_for_any_number_of_tokens(form, tokens):
    """Apple's second split form drops what is left after the last whole block, as at 2304."""
    values = {"q": randn(2, 3, tokens, 4), "k": randn(2, 3, 9, 4, seed=1), "v": randn(2, 3, 9, 4, seed=2)}
    builder, inputs = MilBuilder(), [Var(name, tuple(each.shape), each.dtype) for name, each in values.items()]
    result = attend(builder, form, list(map(views.plain, inputs)), None, 0.5)
    found = Evaluator(builder.finish(inputs, {"y": result.arranged(builder)}))(values)["y"]
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(*values.values()))


def test_scores_that_overflow_before_they_are_scaled_do_not():
    values = {name: torch.full((1, 1, 2, 64), 60.0).half() for name in "qkv"}  # Each product is 230,400.
    program = translated(nn.Module(), lambda _, x: {"y": functional.scaled_dot_product_attention(*x.values())}, values)
    assert torch.equal(Evaluator(program)(values)["y"], values["v"].float())


def test_norms_take_values_whose_squares_overflow():
    norms, inputs = nn.ModuleList([nn.GroupNorm(2, 4), nn.RMSNorm(6, 1e-6)]), {"x": (randn(1, 4, 6, 6) * 5000).half()}
    expected = [norm(inputs["x"].float()).detach() for norm in norms]
    program = partial(translated, norms.half(), lambda m, x: {"a": m[0](x["x"]), "b": m[1](x["x"])}, inputs)
    (measured := RangeEvaluator(program()))(inputs)
    for never_widens in (False, True):
        results = Evaluator(program(never_widens=never_widens, group_scales=measured.group_scales))(inputs)
        assert all(packages.decibels(*pair) > 60 for pair in zip(results.values(), expected, strict=True))


def test_a_quiet_group_keeps_its_precision_beside_a_loud_one():
    norm, inputs = (
        nn.GroupNorm(2, 4),
        {"x": (randn(1, 4, 6, 6) * torch.tensor([9e3, 9e3, 0.02, 0.02])[:, None, None]).half()},
    )
    expected = norm(inputs["x"].float()).detach()
    program = partial(translated, nn.Sequential(norm).half(), lambda m, x: {"y": m(x["x"])}, inputs)
    (measured := RangeEvaluator(program()))(inputs)
    assert packages.decibels(Evaluator(program(group_scales=measured.group_scales))(inputs)["y"], expected) > 60


@pytest.mark.parametrize("size", [0.0, 1e-4, 1e-3, 1.0, 1e4])
def test_an_rms_norm_in_float16_keeps_its_epsilon_at_any_size(size):
    norm, inputs = nn.RMSNorm(128, 1e-6), {"x": (randn(1, 5, 128) * size).half()}
    expected = norm(inputs["x"].float()).detach()
    program = translated(norm.half(), lambda m, x: {"y": m(x["x"])}, inputs, never_widens=True)
    assert {var.dtype for var in program.inner_results} == {torch.float16}
    torch.testing.assert_close(Evaluator(program)(inputs)["y"], expected, rtol=3e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:Function _TORCH_OPS")
def test_a_group_norm_has_the_operations_that_coremltools_gives_it(tmp_path):
    norm, x = nn.GroupNorm(2, 6).eval(), randn(2, 6, 4, 5)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    exported = torch.export.export(norm, (x,)).run_decompositions({})
    theirs = ct.convert(exported, convert_to="milinternal", pass_pipeline=ct.PassPipeline.CLEANUP).functions["main"]
    ours = packages.operations(
        saved(translated(norm, lambda m, x: {"y": m(x["x"])}, {"x": x}), tmp_path / "a.mlpackage")
    )
    listed = [
        sorted((op.op_type, op.outputs[0].shape) for op in each if op.op_type not in ("const", "identity"))
        for each in (ours, theirs.operations)
    ]
    assert listed[0] == listed[1] and len(listed[0]) == 11


def test_an_overflow_is_named_where_it_begins_even_if_it_is_hidden_later():
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.SiLU(), nn.Sigmoid()).half()
    layers[0].weight.data.fill_(1.0), layers[1].weight.data.fill_(1000.0)
    run = Evaluator(translated(layers, lambda m, x: {"y": m(x["x"])}, {"x": torch.ones(1, 2).half()}))
    assert run({"x": torch.ones(1, 2)})["y"].isfinite().all() and run.overflows == []
    assert run({"x": torch.full((1, 2), 100.0)})["y"].isfinite().all()
    assert len(run.overflows) == 1 and "(1.weight)" in run.overflows[0]


def test_an_operator_with_no_translation_is_named():
    with pytest.raises(UnsupportedError, match="cumsum"):
        translated(nn.Module(), lambda _, x: {"y": x["x"].cumsum(0)}, {"x": torch.ones(3)})


@pytest.mark.parametrize("kind", ["qwen", "clip"])
def test_released_text_encoders_have_features_that_the_tiny_ones_lack(tmp_path, kind):
    """Qwen's heads share their keys, and a CLIP may find its end token by number, and not as the highest."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "eos_token_id": 7, "bos_token_id": 1, "initializer_range": 0.3}
    if kind == "qwen":
        network = transformers.Qwen3Model(transformers.Qwen3Config(num_key_value_heads=2, head_dim=8, **sizes))
    else:
        network = transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_act="gelu", **sizes))

    def call(module, x):
        given = {"attention_mask": x["mask"].long(), "use_cache": False} if kind == "qwen" else {}
        return {"y": module(x["ids"].long(), **given)[0 if kind == "qwen" else 1]}

    example = {"ids": torch.ones(1, 6), "mask": torch.ones(1, 6)}
    inputs = {"ids": torch.tensor([[1.0, 40, 9, 7, 7, 7]]), "mask": torch.tensor([[1.0, 1, 1, 1, 0, 0]])}
    path = saved(translated(network, call, example), tmp_path / "a.mlpackage")
    assert max(op.outputs[0].rank for op in packages.operations(path)) == 4
    torch.testing.assert_close(Evaluator(read_package(path))(inputs), call(network, inputs), atol=1e-4, rtol=0)
    assert ("identity", "mask_unused") in [(op.op_type, op.name) for op in packages.operations(path)] or kind == "qwen"


X, IMAGE, ROWS = randn(2, 3, 4), randn(1, 4, 5, 6, seed=1), np.array([[2, 0]], np.int32)
NO_MASKS = dict.fromkeys(("begin_mask", "end_mask", "squeeze_mask"), (False,) * 3)
CONVOLUTION = {"x": IMAGE, "weight": randn(6, 2, 3, 3), "bias": randn(6), "groups": 2, "dilations": [1, 1]}
CASES = [
    *((kind, {"x": X}) for kind in ("sin", "cos", "sigmoid", "tanh", "relu", "abs", "square", "identity")),
    ("sqrt", {"x": X.abs()}),
    ("reduce_max", {"x": X, "axes": [1], "keep_dims": True}),
    *((kind, {"x": X.abs(), "y": randn(3, 1)}) for kind in ("add", "sub", "mul", "real_div", "pow", "maximum")),
    ("equal", {"x": X.round(), "y": 1.0}),
    ("logical_and", {"x": X > 0, "y": randn(3, 1) > -1}),
    ("cast", {"x": X, "dtype": "fp32"}),
    ("rsqrt", {"x": X.abs(), "epsilon": 0.5}),
    *(("gelu", {"x": X, "mode": mode}) for mode in ("EXACT", "TANH_APPROXIMATION")),
    ("clip", {"x": X, "alpha": -0.5, "beta": 1.0}),
    ("softmax", {"x": X, "axis": 1}),
    ("reduce_mean", {"x": X, "axes": [1], "keep_dims": True}),
    ("reduce_argmax", {"x": X, "axis": -1, "keep_dims": False}),
    ("reshape", {"x": X, "shape": [4, 6]}),
    ("transpose", {"x": X, "perm": [1, 2, 0]}),
    ("tile", {"x": X, "reps": [1, 2, 3]}),
    ("split", {"x": X, "split_sizes": [1, 3], "axis": 2}),
    ("concat", {"values": (X, -X), "axis": 1, "interleave": False}),
    ("linear", {"x": X, "weight": randn(5, 4), "bias": randn(5)}),
    ("matmul", {"x": X, "y": randn(2, 5, 4), "transpose_x": False, "transpose_y": True}),
    ("einsum", {"values": (randn(2, 3, 1, 4), randn(2, 4, 1, 5)), "equation": "nchw,nwhu->nchu"}),
    ("layer_norm", {"x": IMAGE, "axes": [1], "gamma": randn(4), "beta": randn(4, seed=2), "epsilon": 0.1}),
    ("layer_norm", {"x": IMAGE, "axes": [2, 3], "epsilon": 0.1}),
    ("slice_by_index", {"x": X, "begin": [0, 1, 0], "end": [2, 3, 4], "stride": [1, 1, 2], **NO_MASKS}),
    ("pad", {"x": X, "pad": [0, 0, 1, 0, 2, 3], "mode": "constant", "constant_val": 0.5}),
    ("gather", {"x": X[0], "indices": ROWS, "axis": 0, "batch_dims": 0}),
    ("conv", CONVOLUTION | {"strides": [2, 1], "pad_type": "custom", "pad": [1, 1, 2, 2]}),
    ("conv", CONVOLUTION | {"strides": [1, 1], "pad_type": "valid", "pad": [0] * 4}),
    ("silu", {"x": X}),
    ("upsample_nearest_neighbor", {"x": IMAGE, "scale_factor_height": 2, "scale_factor_width": 3}),
]
# coremltools gives these a shape and no values.
WITHOUT_VALUES = {
    "conv": lambda x, weight, bias, strides, pad, **_: functional.conv2d(
        functional.pad(x, (*pad[2:], *pad[:2])), weight, bias, strides, groups=2
    ),
    "silu": lambda x: x * x.sigmoid(),
    "upsample_nearest_neighbor": lambda x, **_: functional.interpolate(x, scale_factor=(2, 3)),
}


def test_every_kernel_computes_what_coremltools_says_that_its_operation_means():
    def theirs(value):
        if isinstance(value, tuple):
            return tuple(map(theirs, value))
        return value.numpy() if isinstance(value, torch.Tensor) else value

    def ours(name, value):
        return value if name == "values" or isinstance(value, str) else torch.as_tensor(value)

    assert {kind for kind, _ in CASES} == evaluator.KERNELS.keys()
    mil = ct.converters.mil.mil
    for kind, arguments in CASES:
        with mil.Function({}, opset_version=ct.target.iOS16):
            wanted = getattr(mil.Builder, kind)(**{name: theirs(value) for name, value in arguments.items()})
        found = evaluator.KERNELS[kind](**{name: ours(name, value) for name, value in arguments.items()})
        for own, other in zip(*((found, wanted) if kind == "split" else ([found], [wanted])), strict=True):
            expected = WITHOUT_VALUES[kind](**arguments) if kind in WITHOUT_VALUES else other.val
            assert own.shape == other.shape, kind
            np.testing.assert_allclose(own, expected, atol=1e-5, rtol=1e-5, err_msg=kind)


def test_the_weight_file_is_byte_for_byte_that_of_coremltools(tmp_path):
    storage = pytest.importorskip("coremltools.libmilstoragepython")
    half, single, codes = randn(33).half(), randn(64), torch.arange(7, dtype=torch.uint8)
    theirs = storage._BlobStorageWriter(str(tmp_path / "theirs"))
    offsets = [theirs.write_fp16_data(half.numpy().view(np.uint16)), theirs.write_float_data(single.numpy())]
    offsets.append(theirs.write_uint8_data(codes.numpy()))
    del theirs
    file = write_weights(tmp_path / "a.mlpackage", {"a": half, "b": single, "c": codes}.items())
    assert [blob.offset for [blob] in file.blobs.values()] == offsets
    assert file.path.read_bytes() == (tmp_path / "theirs").read_bytes()
    assert torch.equal(blobs.read_blob(file.path, offsets[0], 33, torch.float16), half)
    for offset, count in ((offsets[0], 34), (offsets[0] + 1, 33), (10**6, 33), (2**64 - 1, 33), (offsets[0], 2**50)):
        with pytest.raises(LatentsmithError, match="is damaged or cut short"):
            blobs.read_blob(file.path, offset, count, torch.float16)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("width", [61, 62, 63, 64])
def test_coremltools_reads_the_palettes_that_were_meant(tmp_path, bits, width):
    layer = nn.Linear(width, 37).half()
    program = translated(layer, lambda m, x: {"y": m(x["x"])}, {"x": torch.ones(1, width).half()})
    path, meant = saved(program, tmp_path / "a.mlpackage", bits), as_stored(layer.weight.detach(), bits)
    [palette] = [op for op in packages.operations(path) if op.op_type == "constexpr_lut_to_dense"]
    assert np.array_equal(palette.materialized_val_inference(), meant) and len(meant.unique()) == 2**bits
    [ours] = read_package(path).layers.values()
    assert torch.equal(ours.read().view(meant.shape), meant.float())


def some_layers():
    unet = load_file(Path(latentsmith.__file__).parent / "starter/unet/diffusion_pytorch_model.safetensors")
    trained = [each for each in unet.values() if each.numel() >= 10_000][::40]
    outliers = torch.cat([randn(20_000) / 50, torch.tensor([3.0, -2.0, 7.0, 0.9])])
    heavy, two_humps = randn(20_000) / randn(20_000, seed=1).abs().clamp(min=0.01), randn(20_000).sign() + outliers[:-4]
    return [*trained, outliers, heavy, two_humps, randn(20_000).relu(), randn(20_000).bfloat16()]


@pytest.mark.filterwarnings("ignore:Function coremltools:DeprecationWarning")
@pytest.mark.parametrize("bits", BITS)
def test_palettes_are_as_good_as_the_exact_k_means_of_coremltools(bits):
    from coremltools.optimize.coreml._quantization_passes import palettize_weights

    rng, layers = random.Random(bits), some_layers()
    for seed in range({2: 40, 4: 15, 6: 3, 8: 0}[bits]):  # Theirs takes long for many colours.
        outliers = [rng.gauss(0, 1) * 10 ** rng.uniform(-1, 1) for _ in range(rng.randint(1, 2 * 2**bits))]
        layers.append(torch.cat([randn(10_000, seed=seed) / 50, torch.tensor(outliers)]))
    for layer in (each.half().flatten()[-10_000:] for each in layers):  # The fewest for which theirs is exact.
        best = palettize_weights.compress(layer.numpy(), "KMEANS", bits)
        errors = [
            (each.double() - layer).square().sum()
            for each in (as_stored(layer, bits), torch.tensor(palettize_weights.decompress(best)))
        ]
        assert errors[0] <= 1.03 * errors[1]


@pytest.mark.parametrize("distinct", [1, 2, 16, 17, 18, 40])
def test_a_layer_with_few_values_keeps_as_many_as_fit(distinct):
    layer = (torch.arange(3000) % distinct - 3).half()
    stored = as_stored(layer, 4)
    assert len(stored.unique()) == min(distinct, 16) and (stored - layer).abs().max() <= math.ceil(distinct / 16) - 1


def test_values_that_no_palette_holds_are_refused():
    with pytest.raises(LatentsmithError, match="beyond float16"):
        palettize(torch.tensor([1e6, 0.0]), 4)
