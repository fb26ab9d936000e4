"""An adapter's weights, and applying them to a network."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Factors(NamedTuple):
    """The weight changes by `up @ down`: any alpha is already folded into `up`. Convolutions have 4-D factors."""

    down: torch.Tensor  # rank, in
    up: torch.Tensor  # out, rank


Adapter = dict[str, Factors]  # By the path of the module within its network.


def adaptable(network: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {path: module for path, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}


def attach(network: nn.Module, adapter: Mapping[str, Factors], strength: float) -> None:
    """Add the adapter's output to each module's. Merging instead would round small changes away in 16-bit weights."""
    for path, factors in adapter.items():
        module: Any = network.get_submodule(path)
        down, up = factors.down.to(module.weight), (factors.up * strength).to(module.weight)
        module.register_forward_hook(_adding(down, up))


def _adding(down: torch.Tensor, up: torch.Tensor) -> Callable[..., torch.Tensor]:
    def hook(module: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if isinstance(module, nn.Conv2d):
            narrow = functional.conv2d(inputs[0], down, None, module.stride, module.padding, module.dilation)
            return output + functional.conv2d(narrow, up)
        return output + functional.linear(functional.linear(inputs[0], down), up)

    return hook
