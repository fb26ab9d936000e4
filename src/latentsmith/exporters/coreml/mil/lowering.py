"""From a captured graph to a MIL program: what each ATen operator becomes, at the level of iOS 16 and macOS 13.

Dtypes are the graph's own, so a network widens to float32 wherever it does in PyTorch, unless it is for the Neural
Engine. Every parameter that coremltools would fill in is written out, since Core ML supplies no defaults.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from latentsmith.exporters.common.capture import Captured
from latentsmith.exporters.common.graph import Rule, Shape, UnsupportedError, module_of, require, resized, translate
from latentsmith.exporters.coreml.mil import norms
from latentsmith.exporters.coreml.mil.attention import attend
from latentsmith.exporters.coreml.mil.program import MilBuilder, Program, Var, Weight
from latentsmith.exporters.coreml.mil.site import GroupScales, MilSite
from latentsmith.exporters.coreml.mil.views import AxisView, Order, around, held_axis, held_shape, plain
from latentsmith.exporters.settings import AttentionForm

MASKED = -1e4  # The score of what is masked, as Apple has it. Infinity gives NaN on the Neural Engine.
Maybe = AxisView | None
NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "real_div": 1}
NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}  # MIL has no 64-bit types.


def lower(
    captured: Captured,
    weights: Mapping[str, Weight],
    form: AttentionForm,
    never_widens: bool = False,
    group_scales: GroupScales | None = None,
) -> Program:
    """`weights` are what the parameters stand for, by their paths in the stage's module.

    A program that `never_widens` holds its tokens and images in float16 throughout. Only times' sinusoids are float32.
    """
    builder = MilBuilder()

    def site(node: fx.Node, shape: Shape, dtype: torch.dtype) -> MilSite:
        builder.layer, dtype = module_of(node)[0], NARROWER.get(dtype, dtype)
        if never_widens and dtype == torch.float32 and len(shape) > 2:
            dtype = torch.float16
        return MilSite(node, shape, dtype, builder, form, never_widens, group_scales or {})

    inputs = [Var(name, tuple(example.shape), example.dtype) for name, example in captured.inputs.items()]
    views = {path: plain(weight) for path, weight in weights.items()}
    outputs = translate(captured, OPERATORS, {var.name: plain(var) for var in inputs}, site, views, _as_view)
    return builder.finish(inputs, {name: view.arranged(builder) for name, view in outputs.items()})


def _as_view(value: Any) -> Any:
    return plain(value.to(NARROWER.get(value.dtype, value.dtype))) if isinstance(value, torch.Tensor) else value


def _reshape(at: MilSite, x: AxisView, *_: Any) -> AxisView:
    return x.reshaped(at.builder, at.shape)


def _transpose(at: MilSite, x: AxisView, first: int, second: int) -> AxisView:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permuted(axes)


def _convert(at: MilSite, x: AxisView, *_: Any) -> AxisView:
    """Times stay float32. In float16 a flow's time would be off by a quarter of a turn of its fastest sinusoid."""
    return x if x.rank == 1 and (x.dtype, at.dtype) == (torch.float32, torch.float16) else at.cast(x)


def _broadcastable(at: MilSite, x: AxisView) -> AxisView:
    return x.reshaped(at.builder, (1,) * (len(at.shape) - x.rank) + x.shape)


def _expand(at: MilSite, x: AxisView, *_: Any) -> AxisView:
    x = _broadcastable(at, x)
    if x.shape == at.shape:
        return x
    grown = [axis for axis in range(x.rank) if at.shape[axis] != x.shape[axis]]
    old, new = (
        around(each, x.order, grown[0])[0] if len(grown) == 1 else held_shape(each, x.order)
        for each in (x.shape, at.shape)
    )
    repeats = [after // before for after, before in zip(new, old, strict=True)]
    return AxisView(at.builder.emit("tile", new, at.dtype, x=at.take(x, x.order, old), reps=repeats), at.shape, x.order)


def _leading_order(views: Sequence[AxisView]) -> Order:
    """That of the largest, so that the least is moved. PyTorch's own wins a tie."""
    return min(views, key=lambda view: (-math.prod(view.shape), view.order)).order


def _binary(kind: str, at: MilSite, x: AxisView, y: AxisView | float, alpha: float = 1) -> AxisView:
    require(alpha == 1, "with a factor")
    if not isinstance(y, AxisView):
        at = replace(at, dtype=torch.promote_types(at.dtype, x.dtype))  # A time that `_convert` kept wide.
        if y == NEUTRAL.get(kind):
            return at.cast(x)
        return at.give(kind, x.order, x=at.take(x, x.order), y=at.number(y))
    x, y = _broadcastable(at, x), _broadcastable(at, y)
    order = _leading_order([x, y])
    return at.give(kind, order, x=at.take(x, order), y=at.take(y, order))


def _unary(kind: str, at: MilSite, x: AxisView, **parameters: Any) -> AxisView:
    return at.give(kind, x.order, x=at.take(x, x.order), **parameters)


def _equal(at: MilSite, x: AxisView, number: int) -> AxisView:
    return at.give("equal", x.order, x=x.arranged(at.builder, x.order), y=torch.tensor(number, dtype=x.dtype))


def _power(at: MilSite, x: AxisView, exponent: float) -> AxisView:
    return _binary("mul", at, x, x) if exponent == 2 else _binary("pow", at, x, exponent)


def _rsqrt(at: MilSite, x: AxisView) -> AxisView:
    return _unary("rsqrt", at, x, epsilon=at.number(0))


def _gelu(at: MilSite, x: AxisView, approximate: str) -> AxisView:
    return _unary("gelu", at, x, mode="EXACT" if approximate == "none" else "TANH_APPROXIMATION")


def _clip(at: MilSite, x: AxisView, low: float, high: float) -> AxisView:
    return _unary("clip", at, x, alpha=at.number(low), beta=at.number(high))


def _mean(at: MilSite, x: AxisView, axes: Sequence[int], *_: Any) -> AxisView:
    reduced = {axis % x.rank for axis in axes}
    kept = replace(at, shape=tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape)))
    mean = _unary("reduce_mean", kept, x, axes=[held_axis(axis, x.order) for axis in axes], keep_dims=True)
    return _reshape(at, mean)


def _argmax(at: MilSite, x: AxisView, axis: int, keepdim: bool) -> AxisView:
    return at.give("reduce_argmax", x=x.arranged(at.builder), axis=axis, keep_dims=keepdim)


def _slice(at: MilSite, x: AxisView, axis: int, start: int | None, end: int | None, step: int) -> AxisView:
    if x.shape == at.shape:
        return x
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    data, place = at.take(x, x.order), held_axis(axis, x.order)
    begin = list(resized([0] * len(data.shape), place, start))
    stride = list(resized([1] * len(data.shape), place, step))
    bounds = {"begin": begin, "end": list(resized(data.shape, place, end)), "stride": stride}
    masks = dict.fromkeys(("begin_mask", "end_mask", "squeeze_mask"), [False] * len(data.shape))
    return at.give("slice_by_index", x.order, x=data, **bounds, **masks)


def _split(at: MilSite, x: AxisView, sizes: int | Sequence[int], axis: int) -> list[AxisView]:
    length = x.shape[axis]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    shape, place = around(x.shape, x.order, axis)
    parts = at.builder.split(at.take(x, x.order, shape), sizes, place)
    return [AxisView(part, resized(x.shape, axis % x.rank, n), x.order) for part, n in zip(parts, sizes, strict=True)]


def _unbind(at: MilSite, x: AxisView, axis: int) -> list[AxisView]:
    return [_reshape(at, part) for part in _split(at, x, 1, axis)]


def _concat(at: MilSite, parts: Sequence[AxisView], axis: int) -> AxisView:
    order = _leading_order(parts)
    pieces = [at.take(part, order, around(part.shape, order, axis)[0]) for part in parts]
    return AxisView(at.builder.concat(pieces, around(at.shape, order, axis)[1]), at.shape, order)


def _stack(at: MilSite, parts: Sequence[AxisView], axis: int) -> AxisView:
    shape = resized(at.shape, axis % len(at.shape), 1)
    return _concat(at, [part.reshaped(at.builder, shape) for part in parts], axis)


def _embedding(at: MilSite, table: AxisView, rows: AxisView, *_: Any) -> AxisView:
    indices = at.builder.cast(rows.arranged(at.builder), torch.int32)
    return at.give("gather", x=at.take(table), indices=indices, axis=0, batch_dims=0)


def _index(at: MilSite, x: AxisView, indices: Sequence[AxisView | None]) -> AxisView:
    """The two ways in which text encoders index a batch of one: every token in turn, and one token that is found."""
    if len(indices) != 2 or indices[1] is None or x.shape[0] != 1:
        raise UnsupportedError("with several tensors")
    rows = indices[1].data
    if isinstance(rows, torch.Tensor) and rows.flatten().tolist() == list(range(x.shape[1])):
        return _reshape(at, x)
    return _embedding(at, x.reshaped(at.builder, x.shape[1:]), indices[1])


def _pad(at: MilSite, x: AxisView, amounts: Sequence[int], mode: str, value: float | None) -> AxisView:
    require(mode == "constant", f"in the mode {mode}")
    pairs = [amounts[start : start + 2] for start in range(0, len(amounts), 2)]  # PyTorch begins at the last axis.
    flat = [0] * (2 * x.rank - len(amounts)) + [amount for pair in reversed(pairs) for amount in pair]
    return at.give("pad", x=at.take(x), pad=flat, mode="constant", constant_val=at.number(value or 0))


def _upsample(at: MilSite, x: AxisView, *_: Any) -> AxisView:
    (height, spare_rows), (width, spare_columns) = map(divmod, at.shape[2:], x.shape[2:])
    require(not (spare_rows or spare_columns), "by a fraction")
    return at.give("upsample_nearest_neighbor", x=at.take(x), scale_factor_height=height, scale_factor_width=width)


def _convolution(at: MilSite, x: AxisView, weight: AxisView, bias: Maybe, *window: Any) -> AxisView:
    stride, padding, dilation, groups = window or ((1, 1), (0, 0), (1, 1), 1)
    layer = {"x": at.take(x), "weight": at.take(weight), "bias": bias and at.take(bias)}
    edges = {"pad_type": "custom" if any(padding) else "valid", "pad": [side for n in padding for side in (n, n)]}
    return at.give("conv", **layer, **edges, strides=list(stride), dilations=list(dilation), groups=groups)


def _linear(at: MilSite, x: AxisView, weight: AxisView, bias: Maybe) -> AxisView:
    if at.form == "original" or x.rank not in (2, 3):
        offsets = at.take(bias) if bias else torch.zeros(at.shape[-1], dtype=at.dtype)
        return at.give("linear", x=at.take(x), weight=at.take(weight), bias=offsets)
    order, tokens = at.token_order or (0, 1), math.prod(x.shape[1:-1])
    image = plain(at.take(x, order, (x.shape[0], x.shape[-1], 1, tokens)))
    kernel = plain(at.take(weight), (*weight.shape, 1, 1))
    result = _convolution(replace(at, shape=resized(image.shape, 1, at.shape[-1])), image, kernel, bias)
    return AxisView(result.data, at.shape, order)


def _attention(at: MilSite, query: AxisView, key: AxisView, value: AxisView, mask: Maybe, *options: Any) -> AxisView:
    _, is_causal, scale, _ = options
    require(query.rank == 4 and key.shape[1] == query.shape[1], "with heads that share their keys")
    if is_causal:
        mask = plain(torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril())
    bias = mask and _mask_bias(replace(at, shape=mask.shape), mask)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attend(at.builder, at.form, [at.cast(query), at.cast(key), at.cast(value)], bias, scale)


def _mask_bias(at: MilSite, mask: AxisView) -> AxisView:
    if isinstance(data := mask.data, torch.Tensor):
        bias = torch.where(data, 0.0, MASKED) if data.dtype == torch.bool else data.clamp(min=MASKED)
        return mask._replace(data=bias.to(at.dtype))
    if mask.dtype != torch.bool:
        return at.cast(mask)
    return _binary("mul", at, _binary("sub", at, mask, 1), -MASKED)


OPERATORS: dict[str, Rule] = {
    **dict.fromkeys(("alias", "clone", "contiguous", "detach", "dropout"), lambda at, x, *_: x),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze"), _reshape),
    **{name: partial(_unary, name) for name in ("sin", "cos", "sigmoid", "silu", "tanh", "relu")},
    **{name: partial(_binary, name) for name in ("add", "sub", "mul")},
    "div": partial(_binary, "real_div"),
    "__and__": partial(_binary, "logical_and"),
    "neg": lambda at, x: _binary("mul", at, x, -1),
    "permute": lambda at, x, axes: x.permuted(axes),
    "transpose": _transpose,
    "to": _convert,
    "expand": _expand,
    "eq": _equal,
    "pow": _power,
    "rsqrt": _rsqrt,
    "gelu": _gelu,
    "clip": _clip,
    "clamp": _clip,
    "mean": _mean,
    "argmax": _argmax,
    "slice": _slice,
    "chunk": lambda at, x, count, axis: _split(at, x, math.ceil(x.shape[axis] / count), axis),
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
    "cat": _concat,
    "concat": _concat,
    "stack": _stack,
    "embedding": _embedding,
    "index": _index,
    "pad": _pad,
    "upsample_nearest2d": _upsample,
    "conv2d": _convolution,
    "linear": _linear,
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "rms_norm": norms.rms_norm,
    "scaled_dot_product_attention": _attention,
}
