"""Each kernel in each variant, in Chromium, against PyTorch's operator, on shapes that leave tiles partly empty."""

import math
import random
from functools import reduce

import pytest
import torch
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

from latentsmith.exporters.webgpu.matrices import round_weights

pytestmark = pytest.mark.browser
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


def awkward(rng, most):
    """Mostly within one of a power of two, where tiles, vectors and groups end."""
    near = 2 ** rng.randrange(most.bit_length()) + rng.choice([-1, 0, 1])
    return min(max(near, 1), most) if rng.random() < 0.7 else rng.randint(1, most)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_linear_layers_of_random_shapes(bench, bits):
    rng, least = random.Random(bits), 0 if bits == 16 else 15  # A narrower one would keep 16 bits.
    for _ in range(10):
        rows, inputs, outputs = awkward(rng, 130), least + awkward(rng, 130), least + awkward(rng, 150)
        stage = stage_of(call, nn.Linear(inputs, outputs), x=(1, rows, inputs))
        assert worst(bench, stage, bits, VARIANTS) > FLOAT32_DB, (rows, inputs, outputs)


@pytest.mark.parametrize("bits", [16, 4])
def test_convolutions_of_random_shapes(bench, bits):
    rng, least = random.Random(bits), 0 if bits == 16 else 15
    for _ in range(10):
        channels, taps = [least + awkward(rng, 66) for _ in range(2)], [rng.randint(1, 5) for _ in range(2)]
        layer = nn.Conv2d(*channels, taps, rng.randint(1, 3), [rng.randrange(each) for each in taps])
        shape = (1, channels[0], *(each + awkward(rng, 12) - 1 for each in taps))
        assert worst(bench, stage_of(call, layer, x=shape), bits, VARIANTS) > FLOAT32_DB, (layer, shape)


@pytest.mark.parametrize("size", [(10, 6), (9, 5)])
def test_upsampling_by_itself_and_within_a_convolution(bench, size):
    def both(layer, x):
        return layer(functional.interpolate(x, size)) + functional.interpolate(x, size)

    assert worst(bench, stage_of(both, nn.Conv2d(4, 4, 3, padding=1), x=(1, 4, 5, 3))) > FLOAT32_DB


@pytest.mark.parametrize("depth", [6, 40, 132])  # Each has shaders of its own.
def test_attention_of_random_shapes(bench, depth):
    rng = random.Random(depth)
    for heads, queries, keys in [
        (1, 5, 1),
        *((rng.randint(2, 3), awkward(rng, 66), awkward(rng, 77)) for _ in range(5)),
    ]:
        shapes = {"query": (1, heads, queries, depth), "key": (1, heads, keys, depth), "value": (1, heads, keys, depth)}
        stage = stage_of(lambda query, **rest: functional.scaled_dot_product_attention(4 * query, **rest), **shapes)
        assert worst(bench, stage, variants=VARIANTS) > FLOAT32_DB, (heads, queries, keys)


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


def test_norms_of_random_shapes(bench):
    rng = random.Random(0)
    for _ in range(6):
        rows, width, groups = awkward(rng, 70), 4 * awkward(rng, 140), rng.choice([1, 2, 4])
        cells = (1, groups * 4 * rng.randint(1, 5), awkward(rng, 20), awkward(rng, 20))
        for norm, shape in {
            nn.LayerNorm(width): (1, rows, width),
            nn.RMSNorm(width): (1, rows, width),
            nn.GroupNorm(groups, cells[1]): cells,
        }.items():
            assert worst(bench, stage_of(call, norm, x=shape)) > FLOAT32_DB, (norm, shape)


def random_step(rng, shape):
    """A way to rearrange a tensor of this shape, or to combine it with itself."""
    axis, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
    start = rng.randrange(shape[axis])
    length, factor = rng.randint(1, shape[axis] - start), next((n for n in (4, 3, 2) if shape[axis] % n == 0), 1)

    def part(x):
        return x[(slice(None),) * axis + (slice(start, start + length),)]

    steps = [
        lambda x: x.permute(order),
        part,
        lambda x: torch.cat([part(x) * 2, x, part(x)[:0] if axis == 0 else part(x)], axis),
        lambda x: x - x.select(axis, start).unsqueeze(axis) / 2,
        lambda x: x * torch.arange(1.0, shape[-1] + 1),
    ]
    if len(shape) > 1:
        steps += [lambda x: x.flatten(max(axis - 1, 0), max(axis, 1))]
    if len(shape) < 4:
        steps += [lambda x: x.unflatten(axis, (factor, -1)), lambda x: torch.stack([x, -x], axis)]
        steps += [lambda x: x.unsqueeze(axis).expand(*shape[:axis], 4, *shape[axis:])]
    return rng.choice(steps)


def test_random_chains_of_views_give_exactly_pytorchs_values(bench):
    for seed in range(24):
        rng, steps = random.Random(seed), []
        x = wanted = torch.randint(-9, 9, [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(3)]).float()
        for _ in range(6):
            steps.append(random_step(rng, wanted.shape))
            wanted = steps[-1](wanted)
        stage = stage_of(lambda x, steps=steps: reduce(lambda value, step: step(value), steps, x), x=x)
        assert bench.run(bench.compile(stage)).equal(wanted.flatten()), seed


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


def test_decoders_of_random_shapes_in_bands(bench):
    def decode(first, norm, second, down, x):
        grown = first(functional.interpolate(x, scale_factor=2.0))
        return down(grown + second(functional.silu(norm(grown))))

    rng = random.Random(0)
    for _ in range(4):
        last = nn.Conv2d(8, 3, rng.choice([2, 3, 4]), rng.randint(1, 3), 1)
        layers = nn.Conv2d(4, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 1, 1), last
        shape = (1, 4, rng.randint(11, 21), rng.randint(4, 6))
        stage = stage_of(decode, *layers, x=shape)
        assert max(bench.compile(stage, limit=4096)["program"]["slots"]) <= 4096 < 4 * 8 * math.prod(shape)
        assert worst(bench, stage, limit=4096) > FLOAT32_DB, (last, shape)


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
