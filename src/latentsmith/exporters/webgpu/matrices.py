"""Weight matrices as the kernels read them: in blocks of 4 inputs by 4 outputs, at 16, 8 or 4 bits."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop
from latentsmith.exporters.common.capture import FunctionModule

BITS = (16, 8, 4)
GROUP = 32  # Inputs that share a range. The quantized kernels have the same number.
CHUNK = 64  # Outputs that are reordered at once, so that the work stays in the cache.
NARROW = 16  # A matrix this narrow, or this many times longer than wide, is one of a network's ends.
LEAST_SPAN = torch.finfo(torch.float16).tiny
CPU = torch.device("cpu")
Shape = Sequence[int]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight of this `shape`, as 2^bits even levels in each group: from its lowest value, across its span."""

    codes: torch.Tensor  # Bytes, (outputs, depth). At 4 bits, each odd input is the high half of the one before.
    span: torch.Tensor  # Float16, (outputs, groups), as `lowest` is.
    lowest: torch.Tensor
    shape: tuple[int, ...]
    bits: int

    @classmethod
    def of(cls, levels: torch.Tensor, span: torch.Tensor, lowest: torch.Tensor, shape: Shape, bits: int) -> Self:
        """`levels` has a byte for each weight, and may run on to the end of the last group. It moves to the CPU."""
        codes = levels[:, : depth_of(shape)]
        if bits == 4:
            codes = codes[:, 0::2].add(codes[:, 1::2], alpha=16)
        return cls(codes.contiguous().cpu(), span.contiguous().cpu(), lowest.contiguous().cpu(), tuple(shape), bits)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Quantized":
        codes = self.codes[rows]
        return Quantized(codes, self.span[rows], self.lowest[rows], (len(codes), *self.shape[1:]), self.bits)

    def data_ptr(self) -> int:
        return self.codes.data_ptr()

    def values(self, device: torch.device) -> torch.Tensor:
        """What the kernels compute with."""
        codes, span, lowest = (each.to(device) for each in (self.codes, self.span, self.lowest))
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        steps = span.float()[..., None] / (2**self.bits - 1)
        values = in_groups(codes).float().mul_(steps).add_(lowest.float()[..., None]).flatten(1)[:, : codes.shape[1]]
        return values.reshape(len(self), *self.shape[2:], -1).movedim(-1, 1)[:, : self.shape[1]]


Piece = torch.Tensor | Quantized
# The bits to round every layer to, each weight to its nearest level. Or else the layers that have been quantized, by
# the `address` of their weights; the others keep 16 bits.
Rounding = int | Mapping[Hashable, Quantized]


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights of layers that read one input, each (outputs, inputs) or (outputs, inputs, height, width). Not copies."""

    pieces: tuple[Piece, ...]
    bits: int

    @classmethod
    def of(cls, weight: torch.Tensor, rounding: Rounding) -> Self:
        if isinstance(rounding, int):
            return cls((weight,), bits_for(weight.shape, rounding))
        quantized = rounding.get(address(weight))
        return cls((weight,), 16) if quantized is None else cls((quantized,), quantized.bits)

    @property
    def outputs(self) -> int:
        return sum(len(piece) for piece in self.pieces)

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.pieces[0].shape[2:]) or (1, 1)

    @property
    def depth(self) -> int:
        """The terms of each output's sum."""
        return depth_of(self.pieces[0].shape)

    @property
    def code_bytes(self) -> int:
        return _round_up(self.depth * _round_up(self.outputs, 4) * self.bits // 8, 16)

    @property
    def bytes(self) -> int:
        groups = 0 if self.bits == 16 else math.ceil(self.depth / GROUP)
        return self.code_bytes + groups * _round_up(self.outputs, 4) * 4

    @property
    def identity(self) -> tuple[object, ...]:
        """The same in each graph of one network, while its weights live."""
        return tuple(map(address, self.pieces))

    def rows(self, start: int, stop: int) -> "Matrix":
        pieces, low = [], 0
        for piece in self.pieces:
            pieces.append(piece[max(start - low, 0) : max(stop - low, 0)])
            low += len(piece)
        return Matrix(tuple(piece for piece in pieces if len(piece)), self.bits)

    def values(self, device: torch.device) -> torch.Tensor:
        """What the kernels compute with, in float32."""
        first, *others = (rounded(piece, self.bits, device) for piece in self.pieces)
        return torch.cat([first, *others]) if others else first

    def pack(self) -> torch.Tensor:
        """Bytes: the blocks, ordered by input and then by output; then, if quantized, the groups' ranges likewise."""
        stored = zip(*(_stored(piece, self.bits) for piece in self.pieces), strict=True)
        whole = (functional.pad(torch.cat(each), (0, 0, 0, -self.outputs % 4)).split(CHUNK) for each in stored)
        packed = zip(*(_pack(self.bits, *rows) for rows in zip(*whole, strict=True)), strict=True)
        blocks, *ranges = (torch.cat(each, 1).flatten().view(torch.uint8).cpu() for each in packed)
        return torch.cat([blocks, blocks.new_zeros(self.code_bytes - len(blocks)), *ranges])


def bits_for(shape: Shape, bits: int) -> int:
    """The layers that lead into and out of a network are small and sensitive, so they keep 16 bits."""
    short, long = sorted(shape[:2])
    return 16 if short < NARROW or short * NARROW <= long else bits


def to_half(values: torch.Tensor) -> torch.Tensor:
    half = values.half()
    if not half.isfinite().all():
        raise LatentsmithError("The model has weights that are not finite in float16. Check its files and LoRAs.")
    return half


def address(piece: Piece) -> Hashable:
    """What a weight is known by, in its network and in each graph of that network."""
    return piece.data_ptr(), tuple(piece.shape)


def stored_weight(layer: nn.Module) -> torch.Tensor:
    """As it was loaded, in a layer that may widen it for each use."""
    own: Any = layer
    is_widened = parametrize.is_parametrized(layer, "weight")
    weight: torch.Tensor = own.parametrizations.weight.original if is_widened else own.weight
    return weight


def rounded(piece: Piece, bits: int, device: torch.device = CPU) -> torch.Tensor:
    check_stop()
    if isinstance(piece, Quantized):
        return piece.values(device)
    return piece.to(device, torch.float16).float() if bits == 16 else nearest(piece, bits).values(device)


def round_weights(network: nn.Module, rounding: Rounding, vocabulary: int = 0) -> None:
    """Make PyTorch compute with the weights that an export holds. Each is rounded as it is used, to save memory.

    Of the embeddings, only that of the `vocabulary` tokens is rounded. Those of positions become constants.
    """

    def values(matrix: Matrix, weight: torch.Tensor) -> torch.Tensor:
        return matrix.values(weight.device)

    for layer in list(network.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            matrix = Matrix.of(stored_weight(layer), rounding)
        elif isinstance(layer, nn.Embedding) and layer.num_embeddings == vocabulary:
            matrix = Matrix.of(stored_weight(layer), 16)
        else:
            continue
        parametrize.register_parametrization(layer, "weight", FunctionModule(partial(values, matrix)), unsafe=True)


def nearest(weight: torch.Tensor, bits: int) -> Quantized:
    """Plain rounding: each group's levels run from its least weight to its greatest."""
    groups, top = in_groups(flatten(weight)).float(), 2**bits - 1
    lowest = to_half(groups.amin(2, keepdim=True))
    span = to_half((groups.amax(2, keepdim=True) - lowest).clamp(min=LEAST_SPAN))
    levels = (groups - lowest).mul_(top / span.float()).round_().clamp_(0, top).byte()
    return Quantized.of(levels.flatten(1), span[..., 0], lowest[..., 0], weight.shape, bits)


def depth_of(shape: Shape) -> int:
    return math.prod(shape[2:]) * _round_up(shape[1], 4)


def flatten(weight: torch.Tensor) -> torch.Tensor:
    """To (outputs, depth), tap by tap, with each tap's inputs filled up to whole vectors."""
    by_tap, missing = weight.detach().movedim(1, -1), -weight.shape[1] % 4
    return (functional.pad(by_tap, (0, missing)) if missing else by_tap).flatten(1)


def in_groups(flat: torch.Tensor) -> torch.Tensor:
    """(rows, depth) to (rows, groups, GROUP), with zeros to fill the last group."""
    missing = -flat.shape[1] % GROUP
    return torch.unflatten(functional.pad(flat, (0, missing)) if missing else flat, 1, (-1, GROUP))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _stored(piece: Piece, bits: int) -> tuple[torch.Tensor, ...]:
    """Its values, or its codes and their ranges, with a row for each output."""
    if isinstance(piece, Quantized):
        return piece.codes, piece.span, piece.lowest
    return (flatten(piece),) if bits == 16 else _stored(nearest(piece, bits), bits)


def _pack(bits: int, flat: torch.Tensor, *ranges: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Some outputs' blocks, and their ranges if they are quantized. In both, the second axis runs over outputs."""
    if bits == 16:
        return (_blocks(to_half(flat)),)
    return _blocks(flat, bits // 2), torch.stack(ranges).view(2, len(flat) // 4, 4, -1).permute(3, 1, 0, 2)


def _blocks(flat: torch.Tensor, width: int = 4) -> torch.Tensor:
    """(outputs, depth) to (depth / width, outputs / 4, width, 4 outputs)."""
    return flat.T.contiguous().view(-1, width, len(flat) // 4, 4).transpose(1, 2).contiguous()
