"""Rewrites that leave less to compute: shared subexpressions, RMS norms, upsampling, layers with one input, gates."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Graph, Map, Node, Product, Scalar
from latentsmith.exporters.webgpu.matrices import Matrix

MERGED_BYTES = 32 * 2**20  # A layer of this size fills a GPU by itself.


def simplify(graph: Graph) -> Graph:
    return ir.rewrite(merge_layers(ir.rewrite(ir.rewrite(graph, _recognise), _decompose)), _part_gate)


def _recognise(node: Node) -> Node:
    match node:
        case Node(Map("mul" | "div"), (source, Node(Scalar(1)))):
            return source
        case Node(ir.Reshape(), (source,), shape):
            return ir.reshape(source, shape)
        case Node(ir.Permute(order), (source,)):
            return ir.permute(source, order)
        case Node(Product(matrix, ir.Window(zoom=1) as window), (Node(ir.Upsample(), (source,)), *bias), shape):
            return Node(Product(matrix, window._replace(zoom=2)), (source, *bias), shape)
        case Node(Map("mul"), (source, Node(Map("rsqrt"), (Node(Map("add"), (power, Node(Scalar(epsilon)))),)))):
            if _is_mean_square(power, source) and source.shape[-1] % 4 == 0:
                return Node(ir.Normalise(centred=False, epsilon=epsilon), (source,), source.shape)
    return node


def _is_mean_square(node: Node, source: Node) -> bool:
    return node.op == ir.Mean() and (node.inputs[0].op, node.inputs[0].inputs) == (Map("square"), (source,))


def _decompose(node: Node) -> Node:
    """Express what no pattern matched in terms of other operations."""
    match node:
        case Node(ir.Mean(), (source,)):
            total = ir.product(source, Matrix((torch.ones(1, source.shape[-1]),), 16), None)
            return ir.apply("div", total, source.shape[-1])
        case Node(ir.Upsample(), (source,), (height, width, channels)):
            rows, columns, _ = source.shape
            cells = ir.expand(ir.reshape(source, (rows, 1, columns, 1, channels)), (rows, 2, columns, 2, channels))
            return ir.cut(ir.cut(ir.reshape(cells, (2 * rows, 2 * columns, channels)), 0, 0, height), 1, 0, width)
    return node


def _part_gate(node: Node) -> Node:
    """A layer whose one half gates the other becomes two, so that fusion can make the gating the second's epilogue."""
    if node.op != Map("mul"):
        return node
    for value, gate in (node.inputs, node.inputs[::-1]):
        match value, gate:
            case Node(ir.Slice(_, start), (whole,)), Node(Map(), (Node(ir.Slice(_, other), (same,), shape),)):
                width = value.shape[-1]
                are_halves = whole is same and shape == value.shape and whole.shape[-1] == 2 * width
                if are_halves and isinstance(whole.op, Product) and width % 4 == 0:
                    first, second = (ir.some_outputs(whole, each, each + width) for each in (start, other))
                    return ir.apply("mul", first, replace(gate, inputs=(second,)))
    return node


def merge_layers(graph: Graph) -> Graph:
    """Linear layers that read one input become one: queries, keys and values, or every block's view of the time."""
    siblings: dict[tuple[Node, int, int], list[tuple[Matrix, Node]]] = defaultdict(list)
    for node in ir.nodes(graph):
        if isinstance(node.op, Product) and node.op.window is None and node.op.matrix.outputs % 4 == 0:
            siblings[node.inputs[0], len(node.inputs), node.op.matrix.bits].append((node.op.matrix, node))
    batches = {matrix: batch for layers in siblings.values() for batch in _batches(layers) for matrix, _ in batch}
    merged: dict[Matrix, Node] = {}

    def merge(node: Node) -> Node:
        if not isinstance(node.op, Product) or len(batch := batches.get(node.op.matrix, [])) < 2:
            return node
        matrices = [matrix for matrix, _ in batch]
        if matrices[0] not in merged:
            whole = Matrix(tuple(piece for matrix in matrices for piece in matrix.pieces), matrices[0].bits)
            biases = [
                each.op.value for _, layer in batch for each in layer.inputs[1:] if isinstance(each.op, ir.Constant)
            ]
            merged[matrices[0]] = ir.product(node.inputs[0], whole, torch.cat(biases) if biases else None)
        start = sum(matrix.outputs for matrix in matrices[: matrices.index(node.op.matrix)])
        return ir.cut(merged[matrices[0]], -1, start, start + node.shape[-1])

    return ir.rewrite(graph, merge)


def _batches(layers: list[tuple[Matrix, Node]]) -> Iterator[list[tuple[Matrix, Node]]]:
    batch: list[tuple[Matrix, Node]] = []
    for layer in layers:
        if sum(matrix.bytes for matrix, _ in (*batch, layer)) > MERGED_BYTES:
            yield batch
            batch = []
        batch.append(layer)
    yield batch
