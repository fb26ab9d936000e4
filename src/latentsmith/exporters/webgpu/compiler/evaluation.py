"""Runs a graph in PyTorch, so that a pass can see the values that the kernels will have."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from latentsmith.events.jobs import check_stop
from latentsmith.exporters.common.capture import Tensors
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Graph, Node

# Those of functions.wgsl that torch has under another name, or not at all.
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "truth": lambda x: x != 0,
    "cube": lambda x: x**3,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@torch.no_grad()
def evaluate(
    graph: Graph, inputs: Tensors, watch: Callable[[Node, torch.Tensor], torch.Tensor] = lambda _, value: value
) -> Tensors:
    """In float32 on the inputs' device, with weights rounded as an export's are. `watch` may replace each value."""
    device, order = next(iter(inputs.values())).device, list(ir.nodes(graph))
    uses = Counter([*graph.values(), *(each for node in order for each in node.inputs)])
    values: dict[Node, torch.Tensor] = {}
    for node in order:
        check_stop()
        value = _compute(node, inputs, [values[each] for each in node.inputs])
        values[node] = watch(node, value.to(device, torch.float32).reshape(node.shape))
        for each in node.inputs:
            uses[each] -= 1
            if not uses[each]:
                del values[each]
    return {name: values[node] for name, node in graph.items()}


def _compute(node: Node, inputs: Tensors, given: list[torch.Tensor]) -> torch.Tensor:
    match node.op:
        case ir.Input(name):
            return inputs[name]
        case ir.Lookup(ids, table):
            return table[inputs[ids].long().to(table.device)].half()
        case ir.Constant(value):
            return value
        case ir.Scalar(number):
            return torch.tensor(number)
        case ir.Map(function):
            return (FUNCTIONS.get(function) or getattr(torch, function))(*given)
        case ir.Reshape():
            return given[0]
        case ir.Expand():
            return given[0].expand(node.shape)
        case ir.Permute(order):
            return given[0].permute(order)
        case ir.Slice(axis, start):
            return given[0].narrow(axis, start, node.shape[axis])
        case ir.Concat(axis):
            return torch.cat(given, axis)
        case ir.Product():
            return _product(node, node.op, *given)
        case ir.Attention(scale):
            with_batch = (each[(None,) * (4 - each.dim())] for each in given)  # Or it would store the scores.
            query, key, value, *bias = with_batch
            return functional.scaled_dot_product_attention(query, key, value, bias[0] if bias else None, scale=scale)
        case ir.Normalise(centred, epsilon):
            return (functional.layer_norm if centred else functional.rms_norm)(given[0], node.shape[-1:], eps=epsilon)
        case ir.Moments(chunk):
            chunks = given[0].reshape(*node.shape[:-3], -1, node.shape[-1]).split(chunk, -2)
            return torch.stack([_moments(rows) for rows in chunks], -3)
        case ir.GroupStatistics():
            return _group_statistics(node.op, *given)
        case ir.Pick():
            return given[1][given[0].argmax()]
    raise AssertionError(f"{node} should have been simplified away")


def _product(node: Node, op: ir.Product, source: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    weight = op.matrix.values(source.device)
    source = source[..., : weight.shape[1]]
    if window := op.window:
        image = source.movedim(-1, -3)
        if window.zoom > 1:
            image = image.repeat_interleave(window.zoom, -2).repeat_interleave(window.zoom, -1)
        taps, (rows, columns) = op.matrix.taps, node.shape[-3:-1]
        below = (rows - 1) * window.stride + taps[0] - window.top - window.height
        right = (columns - 1) * window.stride + taps[1] - window.left - window.width
        image = functional.pad(image[..., : window.height, : window.width], (window.left, right, window.top, below))
        result = functional.conv2d(image, weight, stride=window.stride).movedim(-3, -1)
    else:
        result = functional.linear(source, weight.flatten(1))
    if missing := node.shape[-1] - len(weight):
        result = functional.pad(result, (0, missing))
    return result if bias is None else result.add_(bias)


def _moments(rows: torch.Tensor) -> torch.Tensor:
    mean = rows.mean(-2, keepdim=True)
    return torch.cat([torch.full_like(mean, rows.shape[-2]), mean, (rows - mean).square().mean(-2, keepdim=True)], -2)


def _group_statistics(op: ir.GroupStatistics, moments: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
    count, means, variances = torch.unflatten(moments, -1, (op.groups, -1)).unbind(-3)  # (chunks, groups, members)

    def pooled(values: torch.Tensor) -> torch.Tensor:
        return (count * values).sum((-3, -1), keepdim=True) / count.sum((-3, -1), keepdim=True)

    mean = pooled(means)
    both = torch.cat([mean, (pooled(variances + (means - mean).square()) + op.epsilon).rsqrt()], -3)
    means, inverses = both.repeat_interleave(count.shape[-1], -1).flatten(-2).unbind(-2)
    scales = inverses * affine[0]
    return torch.stack([scales, affine[1] - means * scales], -2)
