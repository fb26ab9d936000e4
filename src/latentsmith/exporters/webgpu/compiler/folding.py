"""Constant folding: whatever does not depend on the inputs is computed now, by PyTorch.

It runs before lowering, so position ids, rotary tables and causal masks may use any operator at all.
"""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind


def fold_constants(program: ExportedProgram) -> dict[fx.Node, Any]:
    """The values of the constant nodes that the rest of the graph reads. Weights among them are not copied."""
    stored = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if _is_stored(spec.kind)}
    values: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.name in targets:
            values[node] = stored[str(targets[node.name])]
        elif node.op == "call_function" and all(each in values for each in node.all_input_nodes):
            values[node] = values[node.all_input_nodes[0]] if _widens(node) else _evaluate(node, values)
    return {node: value for node, value in values.items() if any(user not in values for user in node.users)}


def _is_stored(kind: InputKind) -> bool:
    return kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def _widens(node: fx.Node) -> bool:
    """A 16-bit weight on its way to float32 stays as it is, or the whole network would be held twice."""
    if getattr(node.target, "overloadpacket", None) not in (torch.ops.aten.to, torch.ops.aten._to_copy):
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    is_exact = before.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_exact and (after.dtype, after.device) == (torch.float32, before.device)


@torch.no_grad()
def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    def read(source: fx.Node) -> Any:
        value = values[source]
        return value.to(source.meta["val"].dtype) if isinstance(value, torch.Tensor) else value

    if "_assert" in str(node.target):
        return None
    assert callable(node.target)
    return node.target(*fx.map_arg(node.args, read), **fx.map_arg(node.kwargs, read))
