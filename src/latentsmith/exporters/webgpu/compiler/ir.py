"""The graph that the passes rewrite. Every value is a float32 tensor of a fixed shape, with no layout yet.

Products, attention and norms work on the last axes. In a graph for two, an axis of 2 comes before those.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from latentsmith.exporters.common.graph import Shape, resized
from latentsmith.exporters.webgpu.matrices import Matrix

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True)
class Input:
    name: str


@dataclass(frozen=True, eq=False)
class Lookup:
    """Rows of `table`, chosen by the input `ids`. The CPU does this, since tables outgrow a binding."""

    ids: str
    table: torch.Tensor


@dataclass(frozen=True, eq=False)
class Constant:
    value: torch.Tensor


@dataclass(frozen=True)
class Scalar:
    value: float


@dataclass(frozen=True)
class Map:
    """A function of `functions.wgsl`, element by element, with broadcasting."""

    function: str


@dataclass(frozen=True)
class Reshape: ...


@dataclass(frozen=True)
class Expand: ...


@dataclass(frozen=True)
class Permute:
    order: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    axis: int
    start: int


@dataclass(frozen=True)
class Concat:
    axis: int


class Window(NamedTuple):
    """A convolution sees its input enlarged `zoom` times and cut to `height` and `width`, with zeros all round."""

    stride: int
    top: int
    left: int
    height: int
    width: int
    zoom: int = 1


@dataclass(frozen=True)
class Product:
    """A linear layer on the last axis or, with a `window`, a convolution of HWC. A second input is its bias."""

    matrix: Matrix
    window: Window | None = None


@dataclass(frozen=True)
class Attention:
    """Of queries, keys and values, each (heads, tokens, depth). A fourth input is added to the scores."""

    scale: float


@dataclass(frozen=True)
class Normalise:
    """A layer norm if `centred`, and otherwise an RMS norm, on the last axis and with no weights."""

    centred: bool
    epsilon: float


@dataclass(frozen=True)
class Moments:
    """(..., channels) to (chunks, 3, channels): the count, mean and variance of each `chunk` rows.

    The rows lie along the last `axes` before the channels.
    """

    chunk: int
    axes: int


@dataclass(frozen=True)
class GroupStatistics:
    """Moments, and a group norm's weights and biases as (2, channels), to its scales and shifts in that shape."""

    groups: int
    epsilon: float


@dataclass(frozen=True)
class Pick:
    """The row of the second input at which the first is first at its greatest."""


@dataclass(frozen=True)
class Mean:
    """Over the last axis, which is kept. `simplify` leaves none."""


@dataclass(frozen=True)
class Upsample:
    """Each cell of HWC repeated twice each way, less any odd last row or column. `simplify` leaves none."""


Source = Input | Lookup | Constant | Scalar
Movement = Reshape | Expand | Permute | Slice | Concat
Op = Source | Movement | Map | Product | Attention | Normalise | Moments | GroupStatistics | Pick | Mean | Upsample


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple["Node", ...]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}{list(self.shape)}"


Graph = dict[str, Node]  # The outputs, by name.


def postorder(roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Each item once, just after what it needs. Graphs are too deep for recursion."""
    seen: set[Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            yield item
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((each, False) for each in reversed(list(needs(item))))]


def nodes(graph: Graph) -> Iterator[Node]:
    return postorder(graph.values(), lambda node: node.inputs)


def rewrite(graph: Graph, rule: Callable[[Node], Node]) -> Graph:
    """Apply `rule` to each node, from the inputs on. Nodes that have become equal are made one."""
    done: dict[Node, Node] = {}
    known: dict[tuple[Op, tuple[Node, ...], Shape], Node] = {}
    for node in nodes(graph):
        inputs = tuple(done[each] for each in node.inputs)
        if (key := (node.op, inputs, node.shape)) not in known:
            known[key] = rule(replace(node, inputs=inputs))
        done[node] = known[key]
    return {name: done[node] for name, node in graph.items()}


def constant(value: torch.Tensor) -> Node:
    return Node(Constant(value), (), tuple(value.shape))


def apply(function: str, *operands: Node | float) -> Node:
    inputs = tuple(each if isinstance(each, Node) else Node(Scalar(float(each)), (), ()) for each in operands)
    return Node(Map(function), inputs, tuple(torch.broadcast_shapes(*(each.shape for each in inputs))))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    source = node.inputs[0] if isinstance(node.op, Reshape) else node
    return source if source.shape == tuple(shape) else Node(Reshape(), (source,), tuple(shape))


def expand(node: Node, shape: Sequence[int]) -> Node:
    return node if node.shape == tuple(shape) else Node(Expand(), (node,), tuple(shape))


def permute(node: Node, order: Sequence[int]) -> Node:
    if isinstance(earlier := node.op, Permute):
        node, order = node.inputs[0], [earlier.order[axis] for axis in order]
    if list(order) == sorted(order):
        return node
    return Node(Permute(tuple(order)), (node,), tuple(node.shape[axis] for axis in order))


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis %= len(parts[0].shape)
    flat = [each for part in parts for each in (part.inputs if part.op == Concat(axis) else [part])]
    shape = resized(flat[0].shape, axis, sum(each.shape[axis] for each in flat))
    return flat[0] if len(flat) == 1 else Node(Concat(axis), tuple(flat), shape)


def seams(node: Node, axis: int) -> list[int]:
    """Where each part of a concatenation starts, and where the last one ends."""
    return [0, *accumulate(part.shape[axis] for part in node.inputs)]


def cut(node: Node, axis: int, start: int, stop: int) -> Node:
    """A slice. One of a concatenation is taken from its parts, so that the whole need never exist."""
    axis, stop = axis % len(node.shape), max(start, stop)
    if (start, stop) == (0, node.shape[axis]):
        return node
    match node.op:
        case Constant(value):
            return constant(value.narrow(axis, start, stop - start))
        case Concat(along) if along != axis:
            return concat([cut(part, axis, start, stop) for part in node.inputs], along)
        case Concat() if start < stop:
            spans = zip(node.inputs, seams(node, axis), seams(node, axis)[1:], strict=False)
            met = [(part, low, high) for part, low, high in spans if low < stop and start < high]
            parts = [cut(part, axis, max(start - low, 0), min(stop, high) - low) for part, low, high in met]
            return concat(parts, axis)
    return Node(Slice(axis, start), (node,), resized(node.shape, axis, stop - start))


def pad_to_vectors(node: Node) -> Node:
    """Kernels read the last axis four at a time."""
    missing = -node.shape[-1] % 4
    return concat([node, constant(torch.zeros(()).expand(*node.shape[:-1], missing))], -1) if missing else node


def product(
    node: Node, matrix: Matrix, bias: torch.Tensor | None, window: Window | None = None, extra: int = 0
) -> Node:
    """`window` pads each side alike, as PyTorch does. There are `extra` zeros below and to the right."""
    rows = node.shape[:-1]
    if window:
        sides = zip((window.height, window.width), (window.top, window.left), matrix.taps, strict=True)
        rows = tuple((side + 2 * padding + extra - taps) // window.stride + 1 for side, padding, taps in sides)
    missing = -matrix.outputs % 4
    biases = [] if bias is None else [constant(torch.nn.functional.pad(bias, (0, missing)))]
    whole = Node(Product(matrix, window), (pad_to_vectors(node), *biases), (*rows, matrix.outputs + missing))
    return cut(whole, -1, 0, matrix.outputs)


def some_outputs(node: Node, start: int, stop: int) -> Node:
    """A product that computes only these of another's outputs."""
    assert isinstance(node.op, Product)
    source, *bias = node.inputs
    inputs = (source, *(cut(each, 0, start, stop) for each in bias))
    return Node(
        replace(node.op, matrix=node.op.matrix.rows(start, stop)), inputs, resized(node.shape, -1, stop - start)
    )


def moments(node: Node, axes: int) -> Node:
    rows = math.prod(node.shape[-axes - 1 : -1])
    chunk = max(16, math.isqrt(rows) // 4 * 4)  # Balances the serial work of the two kernels of a group norm.
    return Node(Moments(chunk, axes), (node,), (*node.shape[: -axes - 1], math.ceil(rows / chunk), 3, node.shape[-1]))
