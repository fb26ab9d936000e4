"""Compiling and 8-bit products, as tests need them."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters


def compile_cheaply(patch=None):
    """torch's operators run the graphs, since generating code is slow. A forked process needs no `patch`."""
    cheaply = partial(torch.compile, backend="aot_eager_decomp_partition")
    (patch.setattr if patch else setattr)(torch, "compile", cheaply)


@pytest.fixture
def graphs(monkeypatch):
    """How many graphs have been compiled."""
    torch._dynamo.reset()
    counters.clear()
    compile_cheaply(monkeypatch)
    return lambda: counters["stats"]["unique_graphs"]


def gradient_error(ours, expected):
    """Of all gradients as one vector."""
    assert ours.keys() == expected.keys()
    first, second = (torch.cat([each[key].flatten().cpu() for key in ours]) for each in (ours, expected))
    return ((first - second).norm() / second.norm()).item()
