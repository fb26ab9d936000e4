"""Which buffers may hold float16, on a device that has it. That is decided from the network's real activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from latentsmith.events.jobs import note
from latentsmith.exporters.common.capture import Tensors, relative_error
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.evaluation import evaluate
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node
from latentsmith.exporters.webgpu.compiler.tasks import Access, Buffer, Routine

GREATEST = torch.finfo(torch.float16).max / 8  # The headroom is for other prompts, seeds and times.
LEAST = 2**-8  # Of a root mean square. A GPU may flush what is under 2^-14 to zero, which then leaves about 60 dB.
KEPT_DECIBELS = 50  # A stage that float16 leaves with less stays in float32.


def narrow(graph: Graph, laid_out: Routine, fused: Routine, probes: Sequence[Tensors]) -> tuple[set[Buffer], Tensors]:
    """The buffers that suit float16 for all of the `probes`, and the first probe's outputs with those rounded to it."""
    if not probes:
        return set(), {}
    values, ports = _values(laid_out), {port.buffer for port in (*fused.inputs.values(), *fused.outputs.values())}
    stored = {
        each: values[each] for task in fused.tasks if (each := task.output.buffer) in values and each not in ports
    }
    suited = _activations(graph).intersection(stored.values())

    def watch(node: Node, value: torch.Tensor) -> torch.Tensor:
        if node in suited and not _is_in_range(value):
            suited.remove(node)
        return value.half().float() if node in suited else value

    for probe in reversed(probes):
        outputs = evaluate(graph, probe, watch)
    narrowed = {buffer for buffer, node in stored.items() if node in suited}
    return narrowed, {name: each.cpu() for name, each in outputs.items()}


def settle(name: str, program: dict[str, Any], wanted: Tensors) -> dict[str, Any]:
    """The program as JSON. It keeps float16 only if that left its outputs close to those `wanted`, PyTorch's own."""
    if not (float16 := program.get("float16")):
        return program
    error = max(1e-10, *(relative_error(float16["outputs"][each], wanted[each]) for each in wanted))
    if (decibels := round(-20 * math.log10(error), 1)) >= KEPT_DECIBELS:
        return program | {"float16": {"slots": float16["slots"], "decibels": decibels}}
    note(f"{name} keeps its activations in float32, since float16 would leave {decibels:.0f} dB of signal to error.")
    return {key: each for key, each in program.items() if key != "float16"}


def _is_in_range(value: torch.Tensor) -> bool:
    spread = torch.linalg.vector_norm(value) / math.sqrt(value.numel())
    return bool((value.amax() <= GREATEST) & (value.amin() >= -GREATEST) & (spread >= LEAST))


def _activations(graph: Graph) -> set[Node]:
    """What follows from a layer's result, but for a norm's statistics. Those need more bits, as times and masks do."""
    found: set[Node] = set()
    for node in ir.nodes(graph):
        is_layer = isinstance(node.op, ir.Product | ir.Attention | ir.Normalise)
        if is_layer or not (isinstance(node.op, ir.Moments) or found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def _values(laid_out: Routine) -> dict[Buffer, Node]:
    """The node that each buffer holds, or is copied from. Partial sums have none."""
    values = dict(laid_out.values)
    for task in laid_out.tasks:
        if isinstance(task.epilogue, Access) and task.epilogue.buffer in values:
            values.setdefault(task.output.buffer, values[task.epilogue.buffer])
    return values
