"""Compiling and 8-bit products, as tests need them."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters


@pytest.fixture
def graphs(monkeypatch):
    """How many graphs have been compiled. Torch's operators run them, since generating code takes a minute each."""
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition"))
    return lambda: counters["stats"]["unique_graphs"]


def gradient_error(ours, expected):
    """Of all gradients as one vector."""
    assert ours.keys() == expected.keys()
    first, second = (torch.cat([each[key].flatten().cpu() for key in ours]) for each in (ours, expected))
    return ((first - second).norm() / second.norm()).item()
