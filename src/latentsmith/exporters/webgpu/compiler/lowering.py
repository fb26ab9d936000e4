"""From ATen's graph to ours, by a rule for each operator. A constant argument is a tensor or number, not a `Node`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common import graph
from latentsmith.exporters.common.capture import Captured
from latentsmith.exporters.common.graph import Rule, Shape, Site, UnsupportedError, operator_name, require, resized
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.ir import Node
from latentsmith.exporters.webgpu.matrices import Matrix, Rounding

Value = Node | torch.Tensor
Maybe = Value | None
MASKED = -1e30  # The score of a hidden key. WGSL has no infinity to rely on.


@dataclass(frozen=True)
class LayerSite(Site):
    rounding: Rounding  # Of the weights of linear and convolution layers.


class Argmax(NamedTuple):
    """Not yet a node: it can only choose a row, in `index`."""

    scores: Node


class Padded(NamedTuple):
    """Not yet a node: an image with zeros below it and to its right, which a convolution's window reads anyway."""

    image: Node


def lower(captured: Captured, rounding: Rounding = 16) -> ir.Graph:
    inputs = {name: Node(ir.Input(name), (), tuple(example.shape)) for name, example in captured.inputs.items()}
    try:
        outputs = graph.translate(captured, OPERATORS, inputs, partial(LayerSite, rounding=rounding))
    except UnsupportedError as error:
        raise LatentsmithError(f"The WebGPU compiler does not support {error}.") from None
    return {name: _as_node(value) for name, value in outputs.items()}


def _as_node(value: Value) -> Node:
    require(not isinstance(value, Argmax), "on the result of argmax")
    require(not isinstance(value, Padded), "on the result of pad")
    return value if isinstance(value, Node) else ir.constant(value)


def _input_dtype(site: Site, place: int) -> Any:
    return site.node.all_input_nodes[place].meta["val"].dtype


def _apply(function: str, *operands: Value | float) -> Node:
    return ir.apply(function, *(each if isinstance(each, int | float) else _as_node(each) for each in operands))


def _elementwise(site: Site, *operands: Value | float) -> Node:
    return _apply(operator_name(site.node), *operands)


def _sum(site: Site, first: Value, second: Value | float, alpha: float) -> Node:
    return _apply(operator_name(site.node), first, second if alpha == 1 else _apply("mul", second, alpha))


def _div(site: Site, first: Value, second: Value | float, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "with rounding")
    return _apply("div", first, second)


def _and(site: Site, first: Value, second: Value) -> Node:
    require(site.dtype == torch.bool, "on integers")
    return _apply("mul", first, second)


def _pow(site: Site, base: Value, exponent: Any) -> Node:
    require(isinstance(exponent, int | float) and exponent in (2, 3), "with an exponent other than 2 or 3")
    return _apply("square" if exponent == 2 else "cube", base)


def _clamp(site: Site, source: Node, low: Any, high: Any) -> Node:
    require(isinstance(low, int | float) and isinstance(high, int | float), "without a number for each bound")
    under, over = _apply("relu", _apply("sub", low, source)), _apply("relu", _apply("sub", source, high))
    return _apply("sub", _apply("add", source, under), over)


def _convert(site: Site, source: Node, *_: Any) -> Node:
    """Integers and truth values are held as floats, which is exact for token ids."""
    if site.dtype == torch.bool:
        return _apply("truth", source)
    require(site.dtype.is_floating_point or not _input_dtype(site, 0).is_floating_point, "from floats to integers")
    return source


def _dropout(site: Site, source: Node, p: float, train: bool) -> Node:
    require(not (p and train), "in training")
    return source


def _reshape(site: Site, source: Node, *_: Any) -> Node:
    return ir.reshape(_as_node(source), site.shape)


def _transpose(site: Site, source: Node, first: int, second: int) -> Node:
    order = list(range(len(source.shape)))
    order[first], order[second] = order[second], order[first]
    return ir.permute(source, order)


def _slice(site: Site, source: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    require(step == 1, "with a step")
    return ir.cut(source, dim, *slice(start, end).indices(source.shape[dim])[:2])


def _select(site: Site, source: Node, dim: int, index: int) -> Node:
    index %= source.shape[dim]
    return ir.reshape(ir.cut(source, dim, index, index + 1), site.shape)


def _split(site: Site, source: Node, sizes: Any, dim: int) -> list[Node]:
    bounds = [0, *accumulate(part.shape[dim] for part in site.node.meta["val"])]
    return [ir.cut(source, dim, start, stop) for start, stop in pairwise(bounds)]


def _unbind(site: Site, source: Node, dim: int) -> list[Node]:
    return [ir.reshape(ir.cut(source, dim, at, at + 1), part.shape) for at, part in enumerate(site.node.meta["val"])]


def _cat(site: Site, parts: Sequence[Value], dim: int) -> Node:
    return ir.concat([_as_node(part) for part in parts if math.prod(part.shape)], dim)


def _stack(site: Site, parts: Sequence[Value], dim: int) -> Node:
    return ir.concat([ir.reshape(_as_node(part), resized(site.shape, dim, 1)) for part in parts], dim)


def _pixel_shuffle(site: Site, source: Node, factor: int) -> Node:
    cells = ir.reshape(source, (math.prod(site.shape[:-2]), factor, factor, *source.shape[-2:]))
    return ir.reshape(ir.permute(cells, (0, 3, 1, 4, 2)), site.shape)


def _pixel_unshuffle(site: Site, source: Node, factor: int) -> Node:
    cells = ir.reshape(source, (math.prod(source.shape[:-2]), site.shape[-2], factor, site.shape[-1], factor))
    return ir.reshape(ir.permute(cells, (0, 2, 4, 1, 3)), site.shape)


def _embedding(site: Site, table: Value, ids: Node, *_: Any) -> Node:
    source = ids.inputs[0] if isinstance(ids.op, ir.Reshape) else ids
    if isinstance(table, Node) or not isinstance(source.op, ir.Input):
        raise UnsupportedError("on anything but a stored table and the ids as they were given")
    return Node(ir.Lookup(source.op.name, table), (), site.shape)


def _argmax(site: Site, scores: Node, *_: Any) -> Argmax:
    require(math.prod(site.shape) == 1, "with several results")
    return Argmax(ir.reshape(scores, (scores.size,)))


def _index(site: Site, source: Value, indices: Sequence[Any]) -> Node:
    """Text encoders index in two ways: to pool at the end token, and to give a mask new axes."""
    node = _as_node(source)
    if isinstance(indices[-1], Argmax):
        scores = indices[-1].scores
        require(node.shape[: len(indices)] == (*[1] * (len(indices) - 1), scores.size), "across a batch")
        rows = ir.pad_to_vectors(ir.reshape(node, (scores.size, width := node.size // scores.size)))
        return ir.reshape(ir.cut(Node(ir.Pick(), (scores, rows), rows.shape[1:]), 0, 0, width), site.shape)
    require(all(isinstance(each, torch.Tensor) for each in indices), "with computed indices")
    places = torch.arange(node.size)
    require(places.view(node.shape)[tuple(each.cpu() for each in indices)].flatten().equal(places), "that reorders")
    return ir.reshape(node, site.shape)


def _channels_last(source: Node) -> Node:
    require(source.shape[0] == 1, "on a batch")
    rank = len(source.shape) - 1
    return ir.permute(ir.reshape(source, source.shape[1:]), (*range(1, rank), 0))


def _channels_first(source: Node) -> Node:
    moved = ir.permute(source, (len(source.shape) - 1, *range(len(source.shape) - 1)))
    return ir.reshape(moved, (1, *moved.shape))


def _product(
    site: LayerSite, source: Node, weight: Value, bias: Maybe, window: ir.Window | None = None, extra: int = 0
) -> Node:
    if isinstance(weight, Node) or isinstance(bias, Node):
        raise UnsupportedError("with computed weights")
    return ir.product(source, Matrix.of(weight, site.rounding), bias, window, extra)


def _pad(site: Site, source: Node, pad: Sequence[int], mode: str, value: float | None) -> Padded:
    require(list(pad) == [0, 1, 0, 1] and mode == "constant" and not value, "other than as a VAE's encoder has it")
    return Padded(source)


def _conv2d(
    site: LayerSite, source: Node | Padded, weight: Value, bias: Maybe, stride: Shape, pad: Shape, *rest: Any
) -> Node:
    dilation, groups = rest
    require(groups == 1 and set(dilation) == {1}, "with groups or dilation")
    require(len(set(stride)) == 1 and not isinstance(pad, str), "with uneven strides or named padding")
    image, extra = (source.image, 1) if isinstance(source, Padded) else (source, 0)
    window = ir.Window(stride[0], pad[0], pad[-1], *image.shape[2:])
    is_linear = (*weight.shape[2:], *window[:3], extra) == (1, 1, 1, 0, 0, 0)
    return _channels_first(_product(site, _channels_last(image), weight, bias, None if is_linear else window, extra))


def _upsample(site: Site, source: Node, *_: Any) -> Node:
    """A UNet asks for one cell less than double where a side was odd. The nearest cells are then the same."""
    sides = zip(source.shape[2:], site.shape[2:], strict=True)
    require(all(2 * before - after in (0, 1) for before, after in sides), "by a factor other than 2")
    return _channels_first(Node(ir.Upsample(), (_channels_last(source),), (*site.shape[2:], site.shape[1])))


def _attention(site: Site, query: Value, key: Value, value: Value, attn_mask: Maybe, *options: Any) -> Node:
    dropout_p, is_causal, scale, _ = options
    require(len(query.shape) == 4 and query.shape[0] == 1, "on a batch")
    require(not dropout_p and value.shape[3] == query.shape[3], "with dropout, or with values of another depth")
    _, heads, queries, depth = query.shape

    def by_head(tokens: Value) -> Node:
        _, shared, count, _ = tokens.shape
        node = _as_node(tokens)
        if shared < heads:
            node = ir.expand(ir.reshape(node, (shared, 1, count, depth)), (shared, heads // shared, count, depth))
        return ir.pad_to_vectors(ir.reshape(node, (heads, count, depth)))

    inputs = [by_head(query), by_head(key), by_head(value)]
    if is_causal:
        inputs.append(ir.constant(torch.full((1, queries, key.shape[2]), MASKED).triu(1)))
    elif attn_mask is not None:
        inputs.append(_bias(attn_mask, is_boolean=_input_dtype(site, -1) == torch.bool))
    attended = Node(ir.Attention(depth**-0.5 if scale is None else scale), tuple(inputs), inputs[0].shape)
    return ir.reshape(ir.cut(attended, 2, 0, depth), site.shape)


def _bias(mask: Value, is_boolean: bool) -> Node:
    shape = (1, 1, *mask.shape)[-3:]
    if isinstance(mask, torch.Tensor):
        return ir.constant((torch.where(mask, 0.0, MASKED) if is_boolean else mask.clamp(min=MASKED)).reshape(shape))
    return ir.reshape(_apply("mul", _apply("sub", 1, mask), MASKED) if is_boolean else mask, shape)


def _affine(source: Node, weight: Maybe, bias: Maybe = None) -> Node:
    scaled = source if weight is None else _apply("mul", source, weight)
    return scaled if bias is None else _apply("add", scaled, bias)


def _normalise(source: Node, shape: Sequence[int], centred: bool, epsilon: float) -> Node:
    require(len(shape) == 1 and shape[0] % 4 == 0, "over several axes, or a width that 4 does not divide")
    return Node(ir.Normalise(centred, epsilon), (source,), source.shape)


def _layer_norm(site: Site, source: Node, shape: Shape, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> Node:
    return _affine(_normalise(source, shape, True, eps), weight, bias)


def _rms_norm(site: Site, source: Node, shape: Shape, weight: Maybe, eps: float | None) -> Node:
    return _affine(_normalise(source, shape, False, torch.finfo(torch.float32).eps if eps is None else eps), weight)


def _group_norm(site: Site, source: Node, groups: int, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> Node:
    require(source.shape[1] % 4 == 0, "on a number of channels that 4 does not divide")
    if isinstance(weight, Node) or isinstance(bias, Node):
        raise UnsupportedError("with computed weights")
    cells, ones = _channels_last(source), torch.ones(source.shape[1], device=site.node.meta["val"].device)
    affine = ir.constant(torch.stack([ones if weight is None else weight, 0 * ones if bias is None else bias]))
    moments = ir.moments(cells, len(cells.shape) - 1)
    statistics = Node(ir.GroupStatistics(groups, eps), (moments, affine), affine.shape)
    scale, shift = (ir.cut(statistics, 0, row, row + 1) for row in range(2))
    return _channels_first(_apply("add", _apply("mul", cells, scale), shift))


def _mean(site: Site, source: Node, dim: Any, *_: Any) -> Node:
    axes = [axis % len(source.shape) for axis in dim] if isinstance(dim, list) else []
    require(axes == [len(source.shape) - 1], "over any axis but the last")
    return ir.reshape(Node(ir.Mean(), (source,), (*source.shape[:-1], 1)), site.shape)


OPERATORS: dict[str, Rule] = {
    **dict.fromkeys(("neg", "rsqrt", "sqrt", "exp", "sin", "cos", "tanh"), _elementwise),
    **dict.fromkeys(("sigmoid", "silu", "relu", "mul", "eq"), _elementwise),
    **dict.fromkeys(("add", "sub"), _sum),
    **dict.fromkeys(("__and__", "bitwise_and"), _and),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _convert),
    **dict.fromkeys(("clone", "alias", "detach", "contiguous"), lambda site, source, *_: source),
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten"), _reshape),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _split),
    **dict.fromkeys(("cat", "concat"), _cat),
    "rsub": lambda site, first, second, alpha: _apply("sub", second, _apply("mul", first, alpha)),
    "div": _div,
    "pow": _pow,
    "clamp": _clamp,
    "gelu": lambda site, source, approximate: _apply("gelu" if approximate == "none" else "gelu_tanh", source),
    "dropout": _dropout,
    "expand": lambda site, source, *_: ir.expand(_as_node(source), site.shape),
    "permute": lambda site, source, order: ir.permute(source, [axis % len(order) for axis in order]),
    "transpose": _transpose,
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    "stack": _stack,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "embedding": _embedding,
    "argmax": _argmax,
    "index": _index,
    "linear": _product,
    "pad": _pad,
    "conv2d": _conv2d,
    "upsample_nearest2d": _upsample,
    "scaled_dot_product_attention": _attention,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "mean": _mean,
}
