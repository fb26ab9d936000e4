"""Computes a VAE's large images in tiles, which are bands of rows, with the result that it has on the whole image.

Tiles that are decoded apart differ in colour, since a group norm needs the statistics of all of its input. So the image
is swept once for each norm. A sweep starts from the last tensors that were kept, and takes each band through the
layers since then, with the rows above and below it that their windows cover. A tensor is kept, as bands that are freed
one by one, if it fits a budget. Otherwise the next sweep computes it again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from latentsmith.exporters.common.graph import resized
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node
from latentsmith.exporters.webgpu.compiler.splitting import Span, on_rows

BANDS_IN_BINDING = 8  # A band of 16 MiB still fills a large GPU.
BINDINGS_KEPT = 2  # The least budget. Stable Diffusion's decoder then repeats one layer at 512 px.


def tile(graph: Graph, limit: int) -> Graph:
    """`limit` is a binding's, in bytes. A graph with no image larger than a quarter of that stays as it is."""
    order, band = list(ir.nodes(graph)), limit // 4 // BANDS_IN_BINDING
    axes = _row_axes(order)
    large = {node for node in axes if node.size > 2 * band}
    passing = large - {*graph.values(), *(each for node in order for each in _read_whole(node, axes))}
    tiler = _Tiler(axes, passing - _kept(order, large, passing, BINDINGS_KEPT * limit // 4), band)
    for node in order:
        if node in tiler.transient:
            continue
        if isinstance(node.op, ir.Moments) and node.inputs[0] in large:
            tiler.built[node] = ir.concat([ir.moments(each, node.op.axes) for each in tiler.sweep(node.inputs[0])], 0)
        elif node in large or not tiler.transient.isdisjoint(node.inputs):
            tiler.built[node] = ir.concat(tiler.sweep(node), axes[node])
        else:
            tiler.built[node] = replace(node, inputs=tuple(tiler.built[each] for each in node.inputs))
    return {name: tiler.built[node] for name, node in graph.items()}


def _source_axes(node: Node, axis: int) -> list[int | None]:
    """For each input, the axis that becomes `axis`, or None if all of it is needed for any place on that."""
    rank, shapes = len(node.shape), [each.shape for each in node.inputs]
    match node.op:
        case ir.Map():
            places = [axis - rank + len(shape) for shape in shapes]
            return [at if at >= 0 and shape[at] > 1 else None for at, shape in zip(places, shapes, strict=True)]
        case ir.Permute(order):
            return [order[axis]]
        case ir.Reshape():
            wanted = math.prod(node.shape[:axis]), node.shape[axis]
            return [
                next((at for at, side in enumerate(shapes[0]) if (math.prod(shapes[0][:at]), side) == wanted), None)
            ]
        case ir.Product(window=window) if axis == 0 or (not window and axis < rank - 1):
            return [axis, *[None] * (len(shapes) - 1)]
        case ir.Slice(along) | ir.Concat(along) if along != axis:
            return [axis] * len(shapes)
    return [None] * len(shapes)


def _row_axes(order: Sequence[Node]) -> dict[Node, int]:
    """The nodes that can be computed in bands, from the convolutions on, each with the axis of the image's rows."""
    axes: dict[Node, int] = {}
    for node in order:
        if isinstance(node.op, ir.Product) and node.op.window:
            axes[node] = 0
            continue
        for axis in range(len(node.shape)):
            sources = zip(node.inputs, _source_axes(node, axis), strict=True)
            if any(at is not None and axes.get(each) == at for each, at in sources):
                axes[node] = axis
    return axes


def _read_whole(node: Node, axes: dict[Node, int]) -> Iterable[Node]:
    if isinstance(node.op, ir.Moments):
        return []
    if node not in axes:
        return node.inputs
    return [each for each, at in zip(node.inputs, _source_axes(node, axes[node]), strict=True) if at != axes.get(each)]


def _kept(order: Sequence[Node], large: set[Node], passing: set[Node], least: int) -> set[Node]:
    """Each input of a norm and each residual sum, if it fits the budget beside the kept tensors that are still needed.

    The budget, in floats, has room for the narrowest that a norm reads at full size. With less, every sweep at that
    size would go back to the size before.
    """
    normed = [node.inputs[0] for node in order if isinstance(node.op, ir.Moments)]
    fullest = max(normed, key=lambda node: (node.size // node.shape[-1], -node.size), default=None)
    budget = max(least, fullest.size if fullest else 0)
    sums = {node for node in passing if isinstance(node.op, ir.Map) and len(large.intersection(node.inputs)) > 1}
    candidates, kept = passing & {*sums, *map(_viewed, normed)}, large - passing
    for place, node in enumerate(order):
        if node in candidates:
            done, held = set(order[: place + 1]), kept | {node}
            needed = _reached(
                [each for later in order[place + 1 :] for each in later.inputs if each in done], large - held
            )
            if sum(each.size for each in held.intersection(needed)) <= budget:
                kept.add(node)
    return kept


def _viewed(node: Node) -> Node:
    return _viewed(node.inputs[0]) if isinstance(node.op, ir.Reshape | ir.Permute) else node


def _reached(roots: Iterable[Node], through: set[Node]) -> list[Node]:
    return list(ir.postorder(roots, lambda node: node.inputs if node in through else ()))


@dataclass(frozen=True)
class _SweepMap(ir.Map):
    """Unequal to the same work in another sweep. Later passes would make them one, and so keep its result."""

    target: Node


@dataclass
class _Tiler:
    axes: dict[Node, int]
    transient: set[Node]  # Never whole: each sweep computes the bands of these that it needs.
    band: int  # In floats.
    built: dict[Node, Node] = field(default_factory=dict)

    def sweep(self, target: Node) -> list[Node]:
        """Its bands. Those of the layers before it are at most about twice as large."""
        if target in self.built:
            steps = []
        else:
            steps = [node for node in _reached(target.inputs, self.transient) if node in self.transient] + [target]
        length, largest = target.shape[self.axes[target]], max([target.size, *(node.size // 2 for node in steps)])
        rows = 1 << max(1, length * self.band // largest).bit_length() - 1  # Powers of two share their seams.
        spans = [(start, min(start + rows, length)) for start in range(0, length, rows)]
        if not steps:
            return [ir.cut(self.built[target], self.axes[target], *span) for span in spans]
        return [self._band(steps, span) for span in spans]

    def _band(self, steps: Sequence[Node], span: Span) -> Node:
        """Of the last of `steps`. What several of them read is computed once, for all the rows that they need."""
        spans = {steps[-1]: span}
        for node in reversed(steps):
            _, (low, high) = on_rows(node, spans[node])
            for each in self.transient.intersection(node.inputs):
                start, stop = spans.get(each, (low, high))
                spans[each] = min(start, low), max(stop, high)
        bands: dict[Node, Node] = {}
        for node in steps:
            (op, (low, high)), axis, inputs = on_rows(node, spans[node]), self.axes[node], []
            for each, at in zip(node.inputs, _source_axes(node, axis), strict=True):
                source, first = (bands[each], spans[each][0]) if each in bands else (self.built[each], 0)
                inputs.append(source if at is None else ir.cut(source, at, low - first, high - first))
            op = _SweepMap(op.function, steps[-1]) if isinstance(op, ir.Map) else op
            bands[node] = _by_parts(node, op, axis, inputs, spans[node][1] - spans[node][0])
        return bands[steps[-1]]


def _by_parts(node: Node, op: ir.Op, axis: int, inputs: Sequence[Node], rows: int) -> Node:
    """A band that spans several kept ones is joined only after its norm, which so takes the place of a copy."""
    source, *rest = inputs
    along, *others = _source_axes(node, axis)
    is_alone = isinstance(op, ir.Map | ir.Reshape | ir.Permute) and all(at is None for at in others)
    if is_alone and along is not None and source.op == ir.Concat(along):
        return ir.concat([_by_parts(node, op, axis, [each, *rest], each.shape[along]) for each in source.inputs], axis)
    return Node(op, tuple(inputs), resized(node.shape, axis, rows))
