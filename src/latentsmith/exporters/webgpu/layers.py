"""Looking into a network as it runs: what its layers are given, and what their rounding does to its results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from latentsmith.events.jobs import check_stop
from latentsmith.exporters.webgpu.fitting import InputMoments
from latentsmith.exporters.webgpu.matrices import Quantized, bits_for, flatten, stored_weight

Layer = nn.Linear | nn.Conv2d
KEPT_ROWS = 1280  # Of each layer's inputs, to find their principal directions from.


@dataclass
class Inputs:
    """What one layer has been given: every row's squares, and some of the rows. Both wait on the CPU."""

    squares: list[torch.Tensor] = field(default_factory=list)
    rows: list[torch.Tensor] = field(default_factory=list)

    def add(self, rows: torch.Tensor, most: int) -> None:
        kept = torch.randperm(len(rows), generator=torch.Generator().manual_seed(len(self.rows)))[:most]
        self.squares.append(rows.square().sum(0).cpu())
        self.rows.append((rows[kept.to(rows.device)] * (len(rows) / len(kept)) ** 0.5).bfloat16().cpu())

    def moments(self) -> InputMoments:
        return InputMoments.of(torch.stack(self.squares).sum(0), torch.cat(self.rows))


def quantizable(network: nn.Module, bits: int) -> list[Layer]:
    layers = (each for each in network.modules() if isinstance(each, Layer))
    return [layer for layer in layers if bits_for(stored_weight(layer).shape, bits) < 16]


@contextmanager
def watching(layers: Iterable[Layer], passes: int) -> Iterator[dict[Layer, Inputs]]:
    """The inputs of those layers that run, over so many passes of their network."""
    seen: dict[Layer, Inputs] = {}

    def watch(layer: Layer, x: torch.Tensor) -> torch.Tensor:
        seen.setdefault(layer, Inputs()).add(_rows(layer, x), KEPT_ROWS // passes)
        return _exactly(layer, x)

    with _computed_by(watch, layers):
        yield seen


@contextmanager
def rounded_as(quantized: Mapping[Layer, Quantized]) -> Iterator[None]:
    with _computed_by(lambda layer, x: _apply(layer, x, quantized[layer].values(x.device), layer.bias), quantized):
        yield


def blame(
    quantized: Mapping[Layer, Quantized], run: Callable[[], Sequence[torch.Tensor]], device: torch.device
) -> dict[Layer, float]:
    """How much squared error each layer's rounding adds to the results of `run`, from one backward pass.

    For a random direction r in the results, a small change d in a layer's output moves them by a squared length whose
    expected value is that of (r·J·d)² (Hutchinson 1989). The changes are taken to be independent.
    """
    errors = dict.fromkeys(quantized, 0.0)
    anchor = torch.zeros((), device=device, requires_grad=True)

    def record(layer: Layer, x: torch.Tensor, gradient: torch.Tensor) -> None:
        change = _apply(layer, x, quantized[layer].values(device).sub_(stored_weight(layer)), None)
        errors[layer] += float(change.mul_(gradient).square_().sum())

    def traced(layer: Layer, x: torch.Tensor) -> torch.Tensor:
        """The weight is widened again on the way back, or else the whole network would be held in float32."""
        y: torch.Tensor = checkpoint(_exactly, layer, x, use_reentrant=False, preserve_rng_state=False) + anchor
        y.register_hook(partial(record, layer, x.detach()))
        return y

    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad(), _computed_by(traced, quantized):
        results = [each for each in run() if each.requires_grad]
        directions = [torch.randn(each.shape, generator=generator).to(device) for each in results]
        torch.autograd.grad(results, anchor, directions)
    return errors


@contextmanager
def _computed_by(function: Callable[[Layer, torch.Tensor], torch.Tensor], layers: Iterable[Layer]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patch.object(layer, "forward", partial(function, layer)))
        yield


def _exactly(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    return _apply(layer, x, layer.weight, layer.bias)


def _apply(layer: Layer, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    check_stop()
    if isinstance(layer, nn.Linear):
        return functional.linear(x, weight, bias)
    return functional.conv2d(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _rows(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """What each place's outputs are computed from, in the order of a flattened weight."""
    if isinstance(layer, nn.Linear):
        return flatten(x.reshape(-1, x.shape[-1]))
    windows = functional.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
    return flatten(windows.mT.reshape(-1, x.shape[1], *layer.kernel_size))
