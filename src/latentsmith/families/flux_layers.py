"""FLUX.2's layers with fewer passes over memory in the backward pass. The results are diffusers' own."""

import torch
from torch import nn
from torch.nn import functional


class _SwiGlu(nn.Module):
    def forward(self, both: torch.Tensor) -> torch.Tensor:
        gate, value = both.chunk(2, dim=-1)  # The gradient of a slice would be padded with zeros, and then added.
        return functional.silu(gate) * value


def use_lean_layers(network: nn.Module) -> None:
    for path, module in list(network.named_modules()):
        if type(module).__name__ == "Flux2SwiGLU":
            network.set_submodule(path, _SwiGlu())
