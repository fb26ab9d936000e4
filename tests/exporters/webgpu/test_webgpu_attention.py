"""Attention in every variant, on a driver that has float16 and subgroups, against PyTorch in float64."""

import re

import pytest
import torch
from support.webgpu import Bench, decibels, stage_of
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.browser
FLOAT32_DB = 110
OPERANDS = ("query", "key", "value")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench"), "lavapipe") as opened:
        yield opened


def attend(query, key, value, **bias):
    return functional.scaled_dot_product_attention(query, key, value, **bias)


def tokens(depth, queries, keys, heads=2):
    generator = torch.Generator().manual_seed(depth)
    counts = zip(OPERANDS, (queries, keys, keys), strict=True)
    return {name: torch.randn(1, heads, count, depth, generator=generator) for name, count in counts}


def by_variant(bench, compiled, inputs):
    wanted = attend(**{name: each.double() for name, each in inputs.items()})
    return {variant: decibels(bench.run(compiled, variant), wanted) for variant in bench.variants(compiled)}


# Between them: each size of a last round, both numbers of lanes, and queries that do and do not fit workgroup memory.
@pytest.mark.parametrize("depth", [4, 40, 52, 160])
def test_every_variant_at_each_kind_of_width(bench, depth):
    for queries, keys in [(3, 1), (259, 77)]:
        inputs = tokens(depth, queries, keys)
        found = by_variant(bench, bench.compile(stage_of(attend, **inputs)), inputs)
        assert found.keys() == {"register", "workgroup"} | ({"subgroups"} if depth <= 80 else set())
        assert min(found.values()) > FLOAT32_DB, (found, queries, keys)


def test_scores_that_keep_rising_or_are_hidden(bench):
    """A peak that is updated late must still be updated, and masks are often the least float32."""
    inputs = tokens(8, 6, 70)
    bias = torch.linspace(-200, 200, 70) * torch.tensor([1, -1, 0.1, 0.01, 1, 1])[:, None]
    bias[4, :40], bias[5, 3:] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
    inputs["attn_mask"] = bias[None, None]
    found = by_variant(bench, bench.compile(stage_of(attend, **inputs)), inputs)
    assert len(found) == 3 and min(found.values()) > 95, found  # A score of 200 has two fewer digits.


@pytest.mark.parametrize(("depth", "narrow"), [(72, OPERANDS), (8, ("key",)), (8, ("query", "value"))])
def test_tiles_of_float16_lose_nothing(bench, depth, narrow):
    """The operands that are not `narrow` have values that float16 cannot hold."""
    inputs = tokens(depth, 33, 35)
    compiled = bench.compile(stage_of(attend, **inputs))
    shader = compiled["program"]["shaders"][0]
    for name in narrow:
        inputs[name] = inputs[name].half()
        compiled["inputs"][name] = 2 * inputs[name].flatten().view(torch.float32).tolist()
        shader["code"] = "enable f16;\n" + re.sub(rf"(?i)({name}(?: = |: array<))vec4f", r"\1vec4h", shader["code"])
    assert decibels(bench.run(compiled, "workgroup"), attend(*(each.double() for each in inputs.values()))) > FLOAT32_DB


@pytest.mark.parametrize("is_first", [True, False])
def test_a_gated_layer_takes_two_dispatches(bench, is_first):
    def gated(layer, x):
        value, gate = layer(x).chunk(2, -1)[:: -1 if is_first else 1]
        return functional.silu(gate) * value if is_first else value * functional.gelu(gate)

    stage = stage_of(gated, nn.Linear(8, 24).half().float(), x=(1, 5, 8))
    compiled = bench.compile(stage)
    assert len(compiled["program"]["dispatches"]) == 2
    assert decibels(bench.run(compiled), stage.run()["y"]) > FLOAT32_DB
