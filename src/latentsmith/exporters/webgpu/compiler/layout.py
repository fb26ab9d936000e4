"""Layout: gives each tensor a buffer and strides, and each computation a task.

Kernels write channels last, element-wise work keeps the order of its input, and reshapes, permutations and slices
only change strides. So a copy is made only where a kernel cannot read what it is given.
"""

import math
from collections.abc import Sequence

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.webgpu.compiler import ir, kernels, norms
from latentsmith.exporters.webgpu.compiler.attention import attention
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node
from latentsmith.exporters.webgpu.compiler.tasks import Access, Call, Expression, Kernel, Port, Result, Routine, Task
from latentsmith.exporters.webgpu.compiler.views import View


def lay_out(graph: Graph) -> Routine:
    builder = _LayoutBuilder()
    for node in ir.nodes(graph):
        if not isinstance(node.op, ir.Scalar):
            builder.views[node] = builder.place(node)
    outputs = {name: Port(builder.copy(builder.views[node]).buffer, node.shape) for name, node in graph.items()}
    values = {view.buffer: node for node, view in reversed(builder.views.items())}
    return Routine(builder.inputs, outputs, builder.tasks, values)


class _LayoutBuilder:
    def __init__(self) -> None:
        self.views: dict[Node, View] = {}
        self.inputs: dict[str, Port] = {}
        self.tasks: list[Task] = []

    def place(self, node: Node) -> View:
        sources = [self.views[each] for each in node.inputs if each in self.views]
        match node.op:
            case ir.Input(name):
                return self._input(name, node.shape)
            case ir.Lookup(ids):
                return self._input(f"rows of {ids}", node.shape, node.op)
            case ir.Constant(value):
                return View.of_constant(value)
            case ir.Reshape():
                return self._reshape(sources[0], node.shape)
            case ir.Expand():
                return sources[0].expand(node.shape)
            case ir.Permute(order):
                return sources[0].permute(order)
            case ir.Slice(axis, start):
                return sources[0].narrow(axis, start, node.shape[axis])
            case ir.Concat(axis):
                return self._concat(node, sources, axis)
            case ir.Map(function):
                return self._map(node, sources, function)
            case ir.Product():
                return self._product(node, node.op, *sources)
            case ir.Attention():
                return self._attention(node, node.op, sources)
            case ir.Normalise():
                return self._run(norms.normalise(node.op, node.shape), node.shape, sources[0].access())
            case ir.Moments():
                return self._run(norms.moments(node.op, sources[0].shape), node.shape, sources[0].access())
            case ir.GroupStatistics():
                kernel = norms.group_statistics(node.op, self._dense(sources[0]))
                return self._run(kernel, node.shape, sources[1].access())
            case ir.Pick():
                return self._run(kernels.pick(self._dense(sources[0]), node.size), node.shape, sources[1].access())
        raise AssertionError(f"{node} should have been simplified away")

    def copy(self, source: View) -> View:
        """In row-major order. Fusion removes the copy if the source can be written there in the first place."""
        target = View.fresh(source.shape)
        self.tasks.append(Task(None, None, source.access(), target.access()))
        return target

    def _input(self, name: str, shape: Shape, lookup: ir.Lookup | None = None) -> View:
        if name in self.inputs:
            raise LatentsmithError("The WebGPU compiler supports one table of token embeddings in a network.")
        view = View.fresh(shape)
        self.inputs[name] = Port(view.buffer, shape, lookup)
        return view

    def _dense(self, source: View) -> View:
        return source if source.strided.is_contiguous() else self.copy(source)

    def _vector_rows(self, source: View) -> View:
        return source if source.has_vector_rows else self.copy(source)

    def _reshape(self, source: View, shape: Sequence[int]) -> View:
        return source.reshape(shape) or self._reshape(self.copy(source), shape)

    def _concat(self, node: Node, parts: Sequence[View], axis: int) -> View:
        whole = View.fresh(node.shape, _dominant_view(parts, node.shape).order)
        for part, start in zip(parts, ir.seams(node, axis), strict=False):
            slot = whole.narrow(axis, start, part.shape[axis])
            self.tasks.append(Task(None, None, part.access(whole.order), slot.access(whole.order)))
        return whole

    def _map(self, node: Node, sources: Sequence[View], function: str) -> View:
        order = _dominant_view([each.expand(node.shape) for each in sources], node.shape).order
        arguments = tuple(
            each.op.value if isinstance(each.op, ir.Scalar) else self.views[each].expand(node.shape).access(order)
            for each in node.inputs
        )
        target = View.fresh(node.shape, order)
        self.tasks.append(Task(None, None, Call(function, arguments), target.access(order)))
        return target

    def _product(self, node: Node, op: ir.Product, source: View, bias: View | None = None) -> View:
        if op.window is None:
            source = self._reshape(source, (math.prod(source.shape[:-1]), source.shape[-1]))
        epilogue = Result() if bias is None else Call("add", (Result(), bias.expand(node.shape).access()))
        parts = kernels.depth_parts(op, node.shape)
        kernel = kernels.product(op, self._vector_rows(source), node.shape, parts)
        if parts > 1:
            kernel = kernels.partial_sums(self._run(kernel, (parts, *node.shape)))
        return self._run(kernel, node.shape, epilogue=epilogue)

    def _attention(self, node: Node, op: ir.Attention, sources: Sequence[View]) -> View:
        """The result has its heads side by side, as the next layer reads them."""
        (*images, heads, queries, depth), keys = node.shape, sources[1].shape[-2]
        bias: Access | float = 0.0
        if len(sources) == 4:  # The kernel counts keys in whole vectors, and ignores what it reads past the last.
            scores = sources[3].expand((*images, heads, queries, keys))
            shape = (*images, heads, queries, keys + -keys % 4)
            padded = torch.empty(0, device="meta").as_strided(shape, scores.strides, scores.offset)
            bias = View(scores.buffer, padded).access()
        kernel = attention(op, [self._vector_rows(each) for each in sources[:3]])
        return self._run(kernel, (*images, queries, heads, depth), bias).permute((*range(len(images)), -2, -3, -1))

    def _run(
        self, kernel: Kernel, shape: Shape, prologue: Expression | None = None, epilogue: Expression | None = None
    ) -> View:
        target = View.fresh(shape)
        self.tasks.append(Task(kernel, prologue, epilogue or Result(), target.access()))
        return target


def _dominant_view(views: Sequence[View], shape: Shape) -> View:
    """The view whose order a result should take: the one that reads most, and of those the first that is computed."""

    def weight(view: View) -> tuple[int, bool]:
        distinct = math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)
        return distinct, view.buffer.contents is None

    return max(views, key=weight) if views else View.fresh(shape)
