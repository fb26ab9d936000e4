"""Linear layers whose weights are quantized, or kept in CPU memory, or both. Gradients pass through them."""

import math
from typing import Any

import torch
from torch import nn

from latentsmith.runtime.devices import Placement
from latentsmith.runtime.products import product
from latentsmith.weights.offloading import Streamer
from latentsmith.weights.quantizing import FORMS, Parts


class CompactLinear(nn.Linear):
    """`weight` gives only the shape, dtype and device, for libraries that look.

    If the layer is trained, `master` is its float32 weight in CPU memory, and `refresh` packs that again.
    """

    master: nn.Parameter | None

    def __init__(self, empty: nn.Linear, placement: Placement, place: tuple[str, str], streamer: Streamer | None):
        nn.Module.__init__(self)
        self.out_features, self.in_features = shape = empty.weight.shape
        self.weight = torch.full((), math.nan, dtype=placement.dtype, device=placement.device).expand(shape)
        self.register_parameter("bias", empty.bias)
        self.register_parameter("master", nn.Parameter(empty.weight) if placement.trained else None)
        self._form, self._place, self._streamer = FORMS[placement.quantize], place, streamer
        self._parts: Parts = ()

    @torch.no_grad()
    def hold(self, weight: torch.Tensor) -> None:
        parts = self._form.pack(weight.to(self.weight.device), self.weight.dtype)
        if self._streamer is None:
            self._parts = parts
        else:
            self._streamer.hold(*self._place, parts)

    def refresh(self) -> None:
        if self.master is not None:
            self.hold(self.master)

    def unpacked(self) -> torch.Tensor:
        parts = self._parts if self._streamer is None else self._streamer.fetch(*self._place)
        return self._form.unpack(parts, self.weight.shape, self.weight.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.to(self.weight.dtype).flatten(0, -2)
        result: torch.Tensor = _Product.apply(rows, self.master, self)
        result = result if self.bias is None else result.add_(self.bias)
        return result if input.ndim == 2 else result.view(*input.shape[:-1], -1)  # A view is slow to add to in place.


class _Product(torch.autograd.Function):
    """Autograd would keep the unpacked weight until the backward pass. This unpacks it again."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, master: torch.Tensor | None, layer: CompactLinear) -> torch.Tensor:
        context.layer = layer
        context.save_for_backward(None if master is None else rows)
        return product(rows, layer.unpacked())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [rows] = context.saved_tensors
        of_rows = product(gradient, context.layer.unpacked().T) if context.needs_input_grad[0] else None
        return of_rows, None if rows is None else (gradient.T @ rows).cpu().float(), None


def block_layers(network: nn.Module) -> dict[str, dict[str, nn.Linear]]:
    """The linear layers of each repeated block, all by their paths. They hold nearly all of a transformer's weights.

    Embeddings, norms, convolutions and the first and last layers are few, and suffer most from rounding.
    """
    kinds = getattr(network, "_repeated_blocks", None) or getattr(network, "_no_split_modules", None) or ()
    blocks = {
        path: {name: layer for name, layer in block.named_modules(prefix=path) if type(layer) is nn.Linear}
        for path, block in network.named_modules()
        if type(block).__name__ in kinds
    }
    return {path: layers for path, layers in blocks.items() if layers}


def offloaded_blocks(blocks: list[str], fraction: float) -> set[str]:
    """Spread evenly, so that the blocks between them hide the time of each copy."""
    count = math.ceil(round(fraction * len(blocks), 6))
    return {blocks[index * len(blocks) // count] for index in range(count)}


def wide_layers(network: nn.Module, placement: Placement) -> set[str]:
    """The names of layers that would overflow float16, such as T5's last in each block."""
    return set(getattr(network, "_keep_in_fp32_modules", None) or ()) if placement.dtype == torch.float16 else set()


def make_compact(network: nn.Module, placement: Placement) -> dict[str, CompactLinear]:
    """Swap the layers of an empty network that `placement` asks for, and return them by the names of their weights."""
    blocks, wide, swapped = block_layers(network), wide_layers(network, placement), {}
    streamed = offloaded_blocks(list(blocks), placement.offload)
    streamer = Streamer(placement.device) if streamed else None
    for block, layers in blocks.items():
        for path, layer in layers.items() if placement.quantize != "none" or block in streamed else ():
            own = placement if wide.isdisjoint(path.split(".")) else placement.in_float32()
            swapped[f"{path}.weight"] = CompactLinear(
                layer, own, (block, path), streamer if block in streamed else None
            )
            network.set_submodule(path, swapped[f"{path}.weight"])
    return swapped
