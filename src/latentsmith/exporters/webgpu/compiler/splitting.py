"""Keeps every tensor within one binding, by computing large ones in bands.

A large tensor becomes a concatenation that is never built: whatever reads it is split too, and `ir.cut` takes each
band's input from the parts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.graph import resized
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Concat, Graph, Node, Product

BANDS_IN_BINDING = 4  # Bands are smaller than they must be, since several are alive at once.
Span = tuple[int, int]


def split(graph: Graph, limit: int) -> Graph:
    """`limit` is in bytes."""
    splitter = _Splitter(limit)
    return ir.rewrite(graph, splitter.fit)


@dataclass(frozen=True)
class _Splitter:
    limit: int

    def is_large(self, node: Node) -> bool:
        return 4 * node.size > self.limit

    def fit(self, node: Node) -> Node:
        if isinstance(node.op, Product) and node.op.matrix.bytes > self.limit:
            return self._by_outputs(node, node.op)
        if isinstance(node.op, ir.Slice):
            return ir.cut(node.inputs[0], node.op.axis, node.op.start, node.op.start + node.shape[node.op.axis])
        if not any(map(self.is_large, (node, *node.inputs))):
            return node
        rank = len(node.shape)
        match node.op, node.inputs:
            case Concat(axis), parts:
                return ir.concat(parts, axis)
            case ir.Permute(order), (Node(Concat(axis), parts),):
                return ir.concat([self.fit(ir.permute(part, order)) for part in parts], order.index(axis))
            case ir.Reshape(), (Node(Concat(axis)) as source,):
                return self._reshape(node, source, axis)
            case ir.Map(), _:
                return self._in_bands(node, range(rank), _band)
            case Product(window=None) | ir.Normalise(), _:
                return self._in_bands(node, range(rank - 1), _band)
            case Product(), _:
                return self._in_bands(node, [rank - 3], _convolution_band, follows_seams=False)
            case ir.Attention(), _:
                return self._in_bands(node, [rank - 3], _band)
            case ir.Moments(axes=axes), (source,):
                axis, bounds = self._bounds(source, [source], range(len(source.shape))[-axes - 1 : -1])
                bands = [ir.cut(source, axis, *span) for span in pairwise(bounds)]
                return ir.concat([self.fit(ir.moments(band, axes)) for band in bands], -3)
        return node

    def _by_outputs(self, node: Node, op: Product) -> Node:
        """This depends on the weights alone, so every size of image shares the pieces."""
        count, width = math.ceil(op.matrix.bytes / self.limit), node.shape[-1]
        if width == 4:
            raise too_large(node, self.limit)
        bounds = [*range(0, width, 4 * math.ceil(width / count / 4)), width]
        return ir.concat([self.fit(ir.some_outputs(node, *span)) for span in pairwise(bounds)], -1)

    def _reshape(self, node: Node, source: Node, axis: int) -> Node:
        """Part by part, if some axis of the new shape is cut wherever the old one is."""
        before = math.prod(source.shape[:axis])
        for target in range(len(node.shape)):
            after = math.prod(node.shape[target + 1 :]) * before
            if math.prod(node.shape[:target]) == before and all(part.size % after == 0 for part in source.inputs):
                shapes = [resized(node.shape, target, part.size // after) for part in source.inputs]
                parts = [self.fit(ir.reshape(part, shape)) for part, shape in zip(source.inputs, shapes, strict=True)]
                return ir.concat(parts, target)
        raise too_large(node, self.limit)

    def _in_bands(
        self, node: Node, axes: Sequence[int], band: Callable[[Node, int, int, int], Node], follows_seams: bool = True
    ) -> Node:
        axis, bounds = self._bounds(node, node.inputs if follows_seams else [], axes)
        return ir.concat([self.fit(band(node, axis, *span)) for span in pairwise(bounds)], axis)

    def _bounds(self, node: Node, sources: Sequence[Node], axes: Sequence[int]) -> tuple[int, list[int]]:
        """Cut where a large source is already cut, which costs no copies, or else evenly."""
        for source in filter(self.is_large, sources):
            if isinstance(source.op, Concat) and len(source.shape) == len(node.shape) and source.op.axis in axes:
                return source.op.axis, ir.seams(source, source.op.axis)
        axis = max(axes, key=node.shape.__getitem__, default=None)
        if axis is None or (length := node.shape[axis]) == 1:
            raise too_large(node, self.limit)
        largest = max(each.size for each in (node, *node.inputs))
        fitting = max(1, length * self.limit // (4 * largest * BANDS_IN_BINDING))
        band = 1 << fitting.bit_length() - 1  # Powers of two fill the kernels' tiles, and share their seams.
        return axis, [*range(0, length, band), length]


def too_large(node: object, limit: int) -> LatentsmithError:
    return LatentsmithError(
        f"At this size a tensor ({node}) exceeds the {limit / 2**20:g} MiB that WebGPU can bind, and cannot be "
        "computed in bands. Try a smaller --size."
    )


def _band(node: Node, axis: int, start: int, stop: int) -> Node:
    """Of an operation that treats each place on `axis` by itself. Inputs that are broadcast along it stay whole."""
    from_end = axis - len(node.shape)
    inputs = tuple(
        ir.cut(each, from_end, start, stop) if len(each.shape) >= -from_end and each.shape[from_end] > 1 else each
        for each in node.inputs
    )
    return Node(node.op, inputs, resized(node.shape, axis, stop - start))


def _convolution_band(node: Node, axis: int, start: int, stop: int) -> Node:
    (op, rows), (source, *bias) = on_rows(node, (start, stop)), node.inputs
    return Node(op, (ir.cut(source, axis, *rows), *bias), resized(node.shape, axis, stop - start))


def on_rows(node: Node, span: Span) -> tuple[ir.Op, Span]:
    """The operation that gives these rows, and the rows of its inputs that it reads."""
    if not (isinstance(node.op, ir.Product) and (window := node.op.window)):
        return node.op, span
    low = span[0] * window.stride - window.top
    high = min((span[1] - 1) * window.stride - window.top + node.op.matrix.taps[0], window.height)
    first = max(low, 0) // window.zoom
    seen = window._replace(top=first * window.zoom - low, height=high - first * window.zoom)
    return replace(node.op, window=seen), (first, math.ceil(high / window.zoom))
