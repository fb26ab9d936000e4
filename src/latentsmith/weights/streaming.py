"""Running a network of any size in the memory of one layer, by reading each weight only while it is used."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from latentsmith.compute.devices import Placement
from latentsmith.files.state_dict import Weights
from latentsmith.files.tensor_files import LazyTensor
from latentsmith.weights.loader import Network

EXACTLY = Placement(torch.device("cpu"), torch.float32)


def streamed(empty: Network, weights: Weights, placement: Placement = EXACTLY) -> Network:
    """Every call reads all the weights again, so this is for a few passes. Buffers keep their dtypes, as in `fill`."""
    buffers = {name: each.dtype for name, each in empty.named_buffers()}
    small, release = dict(weights), ExitStack()
    for path, module in empty.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
            _read_when_called(module, small.pop(f"{path}.weight"), release, placement)
    state = {name: t.read().to(placement.device, buffers.get(name, placement.dtype)) for name, t in small.items()}
    empty.load_state_dict(state, assign=True, strict=False)
    for module in empty.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(placement.device))
    return empty.eval().requires_grad_(False)


def _read_when_called(module: Any, weight: LazyTensor, release: ExitStack, placement: Placement) -> None:
    """It is held until the next layer is called, since an adapter's hook may need it."""
    # For code that looks at the shape, dtype or device.
    placeholder = torch.full((), math.nan, dtype=placement.dtype, device=placement.device).expand(weight.shape)

    def read(*_: object) -> None:
        release.close()
        module.weight = weight.read().to(placement.device, placement.dtype)
        release.callback(setattr, module, "weight", placeholder)

    del module.weight
    module.weight = placeholder
    module.register_forward_pre_hook(read)
