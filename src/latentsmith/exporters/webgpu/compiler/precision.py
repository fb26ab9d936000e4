"""Which buffers may hold float16, on a device that has it. That is decided from the network's real activations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from latentsmith.exporters.common.capture import Tensors, relative_error
from latentsmith.exporters.webgpu.compiler import ir, wgsl
from latentsmith.exporters.webgpu.compiler.evaluation import evaluate
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node
from latentsmith.exporters.webgpu.compiler.tasks import Access, Buffer, Routine, Task

GREATEST = torch.finfo(torch.float16).max / 8  # The headroom is for other prompts, seeds and times.
LEAST = 2**-8  # Of a root mean square. A GPU may flush what is under 2^-14 to zero, which then costs under -65 dB.
KEPT_DECIBELS = 50  # A stage that float16 leaves with less stays in float32.


class Narrowed(NamedTuple):
    """The `buffers` that may hold float16, a `routine` whose variants agree with that, and what the outputs keep."""

    routine: Routine
    buffers: frozenset[Buffer] = frozenset()
    decibels: float = math.inf


def narrow(graph: Graph, laid_out: Routine, fused: Routine, probes: Sequence[Tensors]) -> Narrowed:
    """Each of the `probes` is a set of inputs, and takes one pass. The first takes another, with float16's rounding."""
    if not probes:
        return Narrowed(_with_variants(fused, frozenset(), set()))
    values, (fitting, exact) = _values(laid_out), _survey(graph, probes)
    ports = {port.buffer for port in (*fused.inputs.values(), *fused.outputs.values())}
    allowed = fitting & _activations(graph)
    buffers = frozenset(each for task in fused.tasks if values.get(each := task.output.buffer) in allowed) - ports
    rounded = {values[buffer] for buffer in buffers}
    found = evaluate(graph, probes[0], lambda node, value: value.half().float() if node in rounded else value)
    error = max(1e-10, *(relative_error(found[name], exact[name]) for name in graph))
    if (decibels := round(-20 * math.log10(error), 1)) < KEPT_DECIBELS:
        return narrow(graph, laid_out, fused, ())
    results = _results(laid_out, values)
    safe = {id(task.kernel) for task in laid_out.tasks if results.get(task.output.buffer) in fitting}
    return Narrowed(_with_variants(fused, buffers, safe), buffers, decibels)


def _survey(graph: Graph, probes: Sequence[Tensors]) -> tuple[set[Node], Tensors]:
    """The nodes whose values suit float16's range for every probe, and the outputs for the first."""
    unfit: set[Node] = set()

    def watch(node: Node, value: torch.Tensor) -> torch.Tensor:
        if node.inputs and value.numel():
            spread = torch.linalg.vector_norm(value) / math.sqrt(value.numel())
            if not (max(value.amax(), -value.amin()) <= GREATEST and spread >= LEAST):
                unfit.add(node)
        return value

    outputs = [evaluate(graph, probe, watch) for probe in probes]
    return set(ir.nodes(graph)) - unfit, outputs[0]


def _activations(graph: Graph) -> set[Node]:
    """What follows from a layer's result. Times, masks and token ids do not, and like statistics they need more bits."""
    found: set[Node] = set()
    for node in ir.nodes(graph):
        if isinstance(node.op, ir.Product | ir.Attention | ir.Normalise) or not found.isdisjoint(node.inputs):
            found.add(node)
    return {node for node in found if not isinstance(node.op, ir.Moments | ir.GroupStatistics)}


def _values(laid_out: Routine) -> dict[Buffer, Node]:
    """The node that each buffer holds, or is copied from."""
    values = dict(laid_out.values)
    for task in laid_out.tasks:
        if isinstance(task.epilogue, Access) and task.epilogue.buffer in values:
            values.setdefault(task.output.buffer, values[task.epilogue.buffer])
    return values


def _results(laid_out: Routine, values: dict[Buffer, Node]) -> dict[Buffer, Node]:
    """The same, where partial sums stand for the node that they add up to."""
    whole = [task for task in laid_out.tasks if task.output.buffer in values]
    return {buffer: values[task.output.buffer] for task in whole for buffer in task.reads} | values


def _with_variants(routine: Routine, buffers: frozenset[Buffer], safe: set[int]) -> Routine:
    """A variant that computes in float16 is kept only for operands of float16, in a kernel whose result is `safe`."""

    def restricted(task: Task) -> Task:
        if (kernel := task.kernel) is None:
            return task
        if id(kernel) in safe and all(
            each.buffer in buffers for each in kernel.operands if each.element in wgsl.STORED
        ):
            return task
        variants = {name: groups for name, groups in kernel.variants.items() if not wgsl.needs_float16(name)}
        return replace(task, kernel=replace(kernel, variants=variants))

    return replace(routine, tasks=list(map(restricted, routine.tasks)))
