"""The walk over a captured graph that every back end shares. Each brings its own rule for each operator.

Whatever does not depend on the inputs is computed here by PyTorch, so position ids, rotary tables and causal masks may
use any operator at all.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from latentsmith.events.jobs import check_stop
from latentsmith.exporters.common.capture import Captured, is_in_place

Shape = tuple[int, ...]
Rule = Callable[..., Any]  # Takes a `Site`, and then all the operator's arguments in order, with defaults filled in.


class UnsupportedError(Exception):
    """A graph holds something that a back end cannot translate. From a rule, it names the form of the operator."""


@dataclass(frozen=True)
class Site:
    """One call of an operator, with the shape and dtype of its result, or of the first of its results."""

    node: fx.Node
    shape: Shape
    dtype: torch.dtype


def require(condition: object, form: str) -> None:
    if not condition:
        raise UnsupportedError(form)


def operator_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def module_of(node: fx.Node) -> tuple[str, str]:
    """The path and the class of the innermost module that it is in. The top one has no path."""
    path, kind = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
    return path.removeprefix("module").removeprefix(".").removeprefix("network").removeprefix("."), kind.rpartition(
        "."
    )[2]


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


@torch.no_grad()
def translate(
    captured: Captured,
    rules: Mapping[str, Rule],
    inputs: Mapping[str, Any],
    site: Callable[[fx.Node, Shape, torch.dtype], Site],
    weights: Mapping[str, Any] | None = None,
    operand: Callable[[Any], Any] = lambda value: value,
) -> dict[str, Any]:
    """The back end's value for each output, from its values for the `inputs`. Rules get theirs through `operand`.

    Parameters are constants, and are not copied, unless `weights` has values for them by their paths.
    """
    program, given = captured.program, iter(captured.inputs)
    stored: dict[Any, Any] = {**program.state_dict, **program.constants}
    values: dict[fx.Node, Any] = {}
    constants, parameters = set(), set()
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = inputs[next(given)]
        elif spec.kind == InputKind.PARAMETER and weights is not None:
            values[node] = weights[str(spec.target).removeprefix("module.")]
        else:
            values[node] = stored[spec.target]
            constants.add(node)
            parameters.update([node] if spec.kind == InputKind.PARAMETER else [])

    def read(node: fx.Node) -> Any:
        return values[node].to(node.meta["val"].dtype) if node in parameters else values[node]

    for node in _live_calls(program.graph):
        check_stop()
        if is_constant := constants.issuperset(node.all_input_nodes):
            constants.add(node)
        if _widens(node) and parameters.issuperset(node.all_input_nodes):
            values[node] = values[node.all_input_nodes[0]]  # Or the whole network would be held twice.
            parameters.add(node)
        elif is_constant or node.target is operator.getitem:
            function: Any = node.target
            values[node] = function(*fx.map_arg(node.args, read), **fx.map_arg(node.kwargs, read))
        else:
            values[node] = _apply_rule(node, rules, site, lambda each: operand(values[each]))
    results: Any = program.graph.output_node().args[0]
    return {name: operand(values[node]) for name, node in zip(captured.outputs, results, strict=True)}


def _live_calls(graph: fx.Graph) -> list[fx.Node]:
    """In order, those that an output needs or that change a tensor."""
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if is_in_place(node) or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live and node.op not in ("placeholder", "output")]


def _widens(node: fx.Node) -> bool:
    """Whether it only converts a tensor to float32, exactly."""
    if getattr(node.target, "overloadpacket", None) not in (torch.ops.aten.to, torch.ops.aten._to_copy):
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    is_exact = before.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_exact and (after.dtype, after.device) == (torch.float32, before.device)


def _apply_rule(node: fx.Node, rules: Mapping[str, Rule], site: Callable[..., Site], read: Callable[..., Any]) -> Any:
    try:
        require((name := operator_name(node)) in rules, "")
        first = result if isinstance(result := node.meta["val"], torch.Tensor) else result[0]
        others = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
        arguments = (*node.args, *(node.kwargs.get(each.name, each.default_value) for each in others))
        return rules[name](site(node, tuple(first.shape), first.dtype), *fx.map_arg(arguments, read))
    except UnsupportedError as error:
        path, kind = module_of(node)
        module = f"{path} ({kind})" if path else "the network's top module"
        raise UnsupportedError(f"the operator {node.target} {error}".rstrip() + f", which {module} uses") from None
