"""Both passes of guidance as one batch, so that the weights are read once a step.

The graph for two is made from the graph for one, as `vmap` would make it: whatever depends on the prompt gains a first
axis of 2. What does not, such as a UNet's layers before its first cross-attention, is computed once for both.
"""

from collections.abc import Collection
from dataclasses import replace

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node


def negative(name: str) -> str:
    """The port that is to the negative prompt what `name` is to the prompt. runtime/denoise.js has the same rule."""
    return f"negative {name}"


def pair(graph: Graph, names: Collection[str]) -> Graph:
    """Each input in `names`, and every output, is joined by its `negative`. The other inputs serve both passes."""
    if not names:
        return graph
    paired: set[Node] = set()

    def rule(node: Node) -> Node:
        if isinstance(node.op, ir.Input) and node.op.name in names:
            sides = node, replace(node, op=ir.Input(negative(node.op.name)))
            node = ir.concat([ir.reshape(side, (1, *side.shape)) for side in sides], 0)
        elif paired.isdisjoint(node.inputs):
            return node
        else:
            node = _for_two(node, paired)
        paired.add(node)
        return node

    def side(node: Node, place: int) -> Node:
        return ir.reshape(ir.cut(node, 0, place, place + 1), node.shape[1:]) if node in paired else node

    both = ir.rewrite(graph, rule).items()
    return {name: side(node, 0) for name, node in both} | {negative(name): side(node, 1) for name, node in both}


def _for_two(node: Node, paired: Collection[Node]) -> Node:
    """`node` has its shape for one, though those of its inputs that are `paired` have theirs for two."""
    op, inputs, shape = node.op, node.inputs, (2, *node.shape)

    def broadcastable(each: Node) -> Node:
        return ir.reshape(each, (2, *[1] * (len(shape) - len(each.shape)), *each.shape[1:])) if each in paired else each

    def doubled(each: Node) -> Node:
        return each if each in paired else ir.expand(each, (2, *each.shape))

    match op:
        case ir.Map() | ir.Expand():
            inputs = tuple(map(broadcastable, inputs))
        case ir.Permute(order):
            op = ir.Permute((0, *(axis + 1 for axis in order)))
        case ir.Slice(axis, start):
            op = ir.Slice(axis + 1, start)
        case ir.Concat(axis):
            op, inputs = ir.Concat(axis + 1), tuple(map(doubled, inputs))
        case ir.Attention():
            inputs = (*map(doubled, inputs[:3]), *inputs[3:])
        case ir.Pick():
            raise LatentsmithError("The WebGPU compiler does not support argmax on a batch.")
    return Node(op, inputs, shape)
