"""Tensors as strided views of buffers. PyTorch does the arithmetic of strides, on tensors that hold no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from latentsmith.exporters.webgpu.compiler.tasks import Access, Axis, Buffer


@dataclass(frozen=True)
class View:
    buffer: Buffer
    strided: torch.Tensor

    @classmethod
    def fresh(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """All of a new buffer, with its axes in memory in `order`, outermost first."""
        layout = range(len(shape)) if order is None else order
        return cls(Buffer(math.prod(shape)), torch.empty_permuted(tuple(shape), tuple(layout), device="meta"))

    @classmethod
    def of_constant(cls, value: torch.Tensor) -> "View":
        """An axis along which the value only repeats is stored once."""
        core = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        return cls(Buffer(core.numel(), core), torch.empty(core.shape, device="meta").expand(value.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.strided.shape)

    @property
    def offset(self) -> int:
        return int(self.strided.storage_offset())

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strided.stride(), strict=True))

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, outermost first. One with no stride follows the axis before it."""
        strides = self.strides
        order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis])
        for axis in (axis for axis, stride in enumerate(strides) if not stride):
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return order

    @property
    def has_vector_rows(self) -> bool:
        return self.strides[-1] == 1 and all(each % 4 == 0 for each in (self.offset, *self.strides[:-1]))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if no strides can express it."""
        try:
            return View(self.buffer, self.strided.view(tuple(shape)))
        except (RuntimeError, ValueError):
            return None

    def permute(self, order: Sequence[int]) -> "View":
        return View(self.buffer, self.strided.permute(tuple(order)))

    def expand(self, shape: Sequence[int]) -> "View":
        return View(self.buffer, self.strided.expand(tuple(shape)))

    def narrow(self, axis: int, start: int, length: int) -> "View":
        return View(self.buffer, self.strided.narrow(axis, start, length))

    def access(self, order: Sequence[int] | None = None) -> Access:
        """Visits the axes in `order`, with those that can be walked as one joined."""
        view = self if order is None else self.permute(order)
        axes: list[Axis] = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            if axes and axes[-1].stride == size * stride:
                axes[-1] = Axis(axes[-1].size * size, stride)
            elif size > 1:
                axes.append(Axis(size, stride))
        return Access(self.buffer, self.offset, tuple(axes) or (Axis(1, 1),))
