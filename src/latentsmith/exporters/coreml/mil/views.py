"""Tensors as PyTorch sees them, over data that may be held in another order of axes.

Transposing and reshaping move nothing here. Each operator asks for the order that it works in, and only a difference
costs an operation. So when layers ask for channels first, a whole transformer stays in the Neural Engine's layout.
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch

from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.coreml.mil.program import MilBuilder, Operand

Order = tuple[int, ...]  # PyTorch's axes, from the outermost in memory to the innermost.
CHANNELS_FIRST = (0, 2, 1)  # Of (batch, tokens, channels). It is held as (batch, channels, 1, tokens).


class AxisView(NamedTuple):
    """A tensor as PyTorch sees it. `data` has the values in this `order`, in any shape."""

    data: Operand
    shape: Shape
    order: Order

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def arranged(self, builder: MilBuilder, order: Order | None = None, shape: Sequence[int] | None = None) -> Operand:
        """The data in `order`, which by default is PyTorch's own, and in `shape`, which by default is `held_shape`."""
        order, data = tuple(range(self.rank)) if order is None else order, self.data
        if _moving(self.shape, order) != _moving(self.shape, self.order):
            data = builder.reshape(data, [self.shape[axis] for axis in self.order])
            data = builder.transpose(data, [self.order.index(axis) for axis in order])
        return builder.reshape(data, held_shape(self.shape, order) if shape is None else shape)

    def permuted(self, axes: Sequence[int]) -> "AxisView":
        axes = [axis % self.rank for axis in axes]
        return AxisView(self.data, tuple(self.shape[axis] for axis in axes), tuple(map(axes.index, self.order)))

    def reshaped(self, builder: MilBuilder, shape: Sequence[int]) -> "AxisView":
        """Data moves only if axes are joined that are not neighbours in memory."""
        shape = tuple(shape)
        ends = set(accumulate(self.shape, operator.mul)) & set(accumulate(shape, operator.mul))
        held = _moving(self.shape, self.order)
        pairs = zip(_groups(self.shape, ends), _groups(shape, ends), strict=True)
        placed = sorted((held.index(old[0]), old, new) for old, new in pairs)
        if [axis for _, old, _ in placed for axis in old] != held:
            return plain(self.arranged(builder), shape)
        order = [axis for _, _, new in placed for axis in new]
        for axis in (axis for axis, size in enumerate(shape) if size == 1):
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)  # So it can be joined to the one before.
        return AxisView(self.data, shape, tuple(order))


def plain(data: Operand, shape: Sequence[int] | None = None) -> AxisView:
    seen = tuple(data.shape if shape is None else shape)
    return AxisView(data, seen, tuple(range(len(seen))))


def held_shape(shape: Sequence[int], order: Order) -> Shape:
    sizes = tuple(shape[axis] for axis in order)
    return (*sizes[:2], 1, sizes[2]) if order == CHANNELS_FIRST else sizes


def held_axis(axis: int, order: Order) -> int:
    place = order.index(axis % len(order))
    return place + (order == CHANNELS_FIRST and place == 2)


def around(shape: Shape, order: Order, axis: int) -> tuple[Shape, int]:
    """A shape to hold it in while one axis is cut, joined or repeated, and that axis's place there.

    The axes before it, and those after, are joined where there would be more than the Neural Engine's four.
    """
    held, place = held_shape(shape, order), held_axis(axis, order)
    if len(held) <= 4:
        return held, place
    return (1, math.prod(held[:place]), held[place], math.prod(held[place + 1 :])), 2


def _moving(shape: Shape, order: Order) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


def _groups(shape: Shape, ends: set[int]) -> list[list[int]]:
    """The axes longer than 1, cut wherever the running product of their sizes is one of `ends`."""

    def group(axis: int) -> int:
        return min(end for end in ends if end >= math.prod(shape[: axis + 1]))

    return [list(axes) for _, axes in groupby(_moving(shape, tuple(range(len(shape)))), group)]
