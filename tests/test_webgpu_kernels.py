"""Each kernel in each variant, in Chromium, against PyTorch's operator. Shapes leave every tile partly empty."""

import pytest
import torch
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

from latentsmith.exporters.webgpu.matrices import round_weights

VARIANTS = ("register", "workgroup")
FLOAT32_DB = 110
VOCABULARY = 50


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench")) as opened:
        yield opened


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def worst(bench, stage, bits=16, variants=("register",), **options):
    compiled = bench.compile(stage, bits, **options)
    round_weights(stage.module, bits, VOCABULARY)
    return min(decibels(bench.run(compiled, variant), stage.run()["y"]) for variant in variants)


def call(layer, x):
    return layer(x)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 32, 16), (70, 44, 148), (9, 70, 21)])
def test_linear(bench, bits, rows, inputs, outputs):
    assert worst(bench, stage_of(call, nn.Linear(inputs, outputs), x=(1, rows, inputs)), bits, VARIANTS) > FLOAT32_DB


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "padding", "bits"),
    [((3, 8), 3, 1, 1, 16), ((20, 72), 3, 2, 1, 4), ((8, 3), (1, 5), 3, (0, 2), 16), ((18, 16), 2, 1, 0, 4)],
)
def test_convolution(bench, channels, taps, stride, padding, bits):
    stage = stage_of(call, nn.Conv2d(*channels, taps, stride, padding), x=(1, channels[0], 9, 11))
    assert worst(bench, stage, bits, VARIANTS) > FLOAT32_DB


@pytest.mark.parametrize("size", [(10, 6), (9, 5)])
def test_upsampling_by_itself_and_within_a_convolution(bench, size):
    def both(layer, x):
        return layer(functional.interpolate(x, size)) + functional.interpolate(x, size)

    assert worst(bench, stage_of(both, nn.Conv2d(4, 4, 3, padding=1), x=(1, 4, 5, 3))) > FLOAT32_DB


@pytest.mark.parametrize(("heads", "queries", "keys", "depth"), [(3, 37, 77, 40), (1, 5, 1, 6), (1, 33, 35, 132)])
def test_attention(bench, heads, queries, keys, depth):
    shapes = {"query": (1, heads, queries, depth), "key": (1, heads, keys, depth), "value": (1, heads, keys, depth)}
    stage = stage_of(lambda query, **rest: functional.scaled_dot_product_attention(4 * query, **rest), **shapes)
    assert worst(bench, stage, variants=VARIANTS) > FLOAT32_DB


@pytest.mark.parametrize("kind", ["causal", "bias", "mask"])
def test_attention_with_masks_bias_and_shared_keys(bench, kind):
    def attend(q, k, v, bias, mask):
        chosen = {"causal": {"is_causal": True}, "bias": {"attn_mask": bias}, "mask": {"attn_mask": mask.bool()}}[kind]
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, scale=1.0, **chosen)

    mask = (torch.rand(1, 1, 41, 41) < 0.3).long()
    mask[:, :, 3] = 0  # A query that may see nothing, as a left pad is.
    stage = stage_of(attend, q=(1, 4, 41, 8), k=(1, 2, 41, 8), v=(1, 2, 41, 8), bias=(1, 4, 41, 41), mask=mask)
    assert worst(bench, stage, variants=VARIANTS) > FLOAT32_DB


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.LayerNorm(12), (1, 70, 12)),
        (nn.LayerNorm(2100), (1, 3, 2100)),
        (nn.RMSNorm(132), (1, 5, 3, 132)),
        (nn.GroupNorm(4, 40), (1, 40, 19, 21)),
        (nn.GroupNorm(8, 8), (1, 8, 3)),
    ],
)
def test_norms_of_values_far_from_zero(bench, norm, shape):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    stage = stage_of(call, norm, x=torch.randn(shape) + 100)
    compiled = bench.compile(stage)
    assert decibels(bench.run(compiled), norm.double()(stage.inputs["x"].double())) > 90  # Naive sums give 60.


def test_functions_over_their_whole_range(bench):
    functions = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, functional.silu, functional.gelu, torch.relu]
    functions += [lambda x: functional.gelu(x, approximate="tanh"), lambda x: (x**2 + 1).rsqrt(), lambda x: -(x**3) / 7]
    functions += [lambda x: (x**2).sqrt(), lambda x: (-(x**2)).exp(), lambda x: (x == 9000).float()]
    x = torch.cat([torch.linspace(-8, 8, 400), torch.linspace(-9000, 9000, 400)])
    stage = stage_of(lambda x: torch.stack([function(x) for function in functions]), x=x)
    torch.testing.assert_close(bench.run(bench.compile(stage)), stage.run()["y"].flatten(), atol=2e-6, rtol=2e-6)


def test_views_and_copies(bench):
    def shuffle(x, y):
        real, imaginary = x.view(1, 12, 5, 3, 2).unbind(-1)
        turned = torch.stack([-imaginary, real], -1).flatten(3)
        back = functional.pixel_unshuffle(functional.pixel_shuffle(turned, 2).transpose(2, 3) * y, 2)
        return torch.cat([back[:, 1:, 2], x[:, :11, 0, 1:].expand(1, 11, 5)], 1).mean(-1) - x[0, 3, 4, 5]

    assert worst(bench, stage_of(shuffle, x=(1, 12, 5, 6), y=(12, 1))) > FLOAT32_DB


def test_embedding_and_pooling_at_the_first_highest_id(bench):
    stage = stage_of(
        lambda table, ids: (table(ids) * torch.arange(6)[:, None])[torch.arange(1), ids.argmax(-1)],
        nn.Embedding(VOCABULARY, 10),
        ids=torch.tensor([[3, 7, 49, 0, 49, 1]]),
    )
    assert worst(bench, stage) > FLOAT32_DB


def test_a_decoder_in_bands(bench):
    def decode(first, norm, second, down, x):
        grown = first(functional.interpolate(x, scale_factor=2.0))
        return down(grown + second(functional.silu(norm(grown))))

    layers = nn.Conv2d(4, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 3, 3, 2, 1)
    stage = stage_of(decode, *layers, x=(1, 4, 13, 5))
    assert max(bench.compile(stage, limit=4096)["program"]["slots"]) <= 4096 < 4 * 8 * 26 * 10
    assert worst(bench, stage, limit=4096) > FLOAT32_DB


def test_a_transformer_block_with_its_weights_and_activations_in_pieces(bench):
    bias = torch.randn(1, 4, 30, 30)

    def block(first, second, x):
        *tokens, gate, value = first(functional.layer_norm(x, (16,))).split([16, 16, 16, 96, 96], -1)
        heads = [each.unflatten(2, (4, 4)).transpose(1, 2) for each in tokens]
        attended = functional.scaled_dot_product_attention(*heads, bias).transpose(1, 2).flatten(2)
        return x + second(torch.cat([attended, functional.silu(gate) * value], -1))

    stage = stage_of(block, nn.Linear(16, 240), nn.Linear(112, 16), x=(1, 30, 16))
    compiled = bench.compile(stage, limit=4096)
    assert max(sum(part["bytes"] for part in bank) for bank in compiled["network"]["banks"]) <= 4096
    assert worst(bench, stage, limit=4096) > FLOAT32_DB


def test_a_long_dispatch_is_made_in_several_runs(bench):
    stage = stage_of(call, nn.Linear(8, 200), x=(200, 8))
    compiled = bench.compile(stage)
    round_weights(stage.module, 16)
    compiled["program"]["dispatches"][0]["cost"] = 2**36
    bench.page.evaluate("""() => {
      const dispatch = GPUComputePassEncoder.prototype.dispatchWorkgroups;
      GPUComputePassEncoder.prototype.dispatchWorkgroups = function (n) { runs++; dispatch.call(this, n); };
    }""")
    for variant in VARIANTS:
        bench.page.evaluate("window.runs = 0")
        assert decibels(bench.run(compiled, variant), stage.run()["y"]) > FLOAT32_DB
        assert bench.page.evaluate("runs") == 4


@pytest.mark.parametrize("seed", [0, 1, 2**32 + 5, 2**64 - 1])
def test_noise_is_pytorchs(bench, seed):
    counts, generator = [16, 1000, 4096, 21], torch.Generator().manual_seed(seed)
    script = """async ([seed, counts]) => {
      const noise = new (await import("./runtime/noise.js")).Noise(BigInt(seed));
      return counts.flatMap((count) => [...noise.normal(count)]);
    }"""
    wanted = torch.cat([torch.randn(count, generator=generator) for count in counts])
    torch.testing.assert_close(
        torch.tensor(bench.page.evaluate(script, [str(seed), counts])), wanted, atol=5e-6, rtol=0
    )
