"""Layer, group and RMS norms in MIL. Float16 holds the square of no value over 255, which shapes the last two."""

import math
from functools import partial
from typing import Any

import torch

from latentsmith.exporters.common.graph import Shape, require
from latentsmith.exporters.coreml.mil.program import Operand
from latentsmith.exporters.coreml.mil.site import MilSite
from latentsmith.exporters.coreml.mil.views import AxisView, held_axis, plain

Maybe = AxisView | None
HALF = torch.finfo(torch.float16)


def layer_norm(at: MilSite, x: AxisView, over: Shape, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> AxisView:
    order = (len(over) == 1 and at.token_order) or tuple(range(x.rank))
    axes = [held_axis(axis, order) for axis in range(-len(over), 0)]
    affine = {"gamma": weight and at.take(weight), "beta": bias and at.take(bias)}
    return at.give("layer_norm", order, x=at.take(x, order), axes=axes, epsilon=at.number(eps), **affine)


def group_norm(at: MilSite, x: AxisView, groups: int, weight: Maybe, bias: Maybe, eps: float, *_: Any) -> AxisView:
    """The operations that coremltools emits, since those are what Core ML is known to run.

    A group whose squares would overflow is scaled down first, which the norm undoes.
    """
    emit, (batch, channels, *cells) = partial(_emit, at), x.shape
    data, by_channel = at.take(x, shape=x.shape), (1, channels, *[1] * len(cells))
    if (scales := at.group_scales.get(at.builder.layer)) is not None:
        data = emit("mul", x=data, y=scales.repeat_interleave(channels // groups).view(by_channel).to(at.dtype))
    grouped = at.builder.reshape(data, (batch, groups, channels // groups, *cells))
    axes = list(range(2, len(grouped.shape)))
    centred = emit("sub", x=grouped, y=_reduce(at, "reduce_mean", grouped, axes))
    variance = _reduce(at, "reduce_mean", emit("square", x=centred), axes)
    deviation = emit("sqrt", x=emit("add", x=variance, y=at.number(eps)))
    result = at.builder.reshape(emit("real_div", x=centred, y=deviation), x.shape)
    for kind, each in (("mul", weight), ("add", bias)):
        if each:
            result = emit(kind, x=result, y=at.take(each, shape=by_channel))
    return plain(result)


def rms_norm(at: MilSite, x: AxisView, over: Shape, weight: Maybe, eps: float | None) -> AxisView:
    """In float32, as PyTorch computes it, unless the program never widens."""
    require(len(over) == 1, "over several axes")
    emit, axis = partial(_emit, at), held_axis(-1, x.order)
    data, eps = at.take(x, x.order), torch.finfo(torch.float32).eps if eps is None else eps
    if at.never_widens:  # Each row is divided by its peak, and epsilon by the square of that.
        root = at.number(max(math.sqrt(eps), HALF.tiny))
        peak = emit("maximum", x=_reduce(at, "reduce_max", emit("abs", x=data), [axis]), y=root)
        data, share = emit("real_div", x=data, y=peak), emit("real_div", x=root, y=peak)
        mean = _reduce(at, "reduce_mean", emit("mul", x=data, y=data), [axis])
        scale = emit("rsqrt", x=emit("add", x=mean, y=emit("mul", x=share, y=share)), epsilon=at.number(0))
    else:
        data = at.builder.cast(data, torch.float32)
        mean = _reduce(at, "reduce_mean", emit("mul", x=data, y=data), [axis])
        scale = emit("rsqrt", x=mean, epsilon=torch.tensor(eps))
    result = at.builder.cast(emit("mul", x=data, y=scale), at.dtype)
    if weight:
        shape = [size if place == axis else 1 for place, size in enumerate(result.shape)]
        result = emit("mul", x=result, y=at.take(weight, shape=shape))
    return AxisView(result, x.shape, x.order)


def _emit(at: MilSite, kind: str, x: Operand, **others: Operand) -> Operand:
    """An element-wise operation."""
    shape = torch.broadcast_shapes(x.shape, *(each.shape for each in others.values()))
    return at.builder.emit(kind, shape, x.dtype, x=x, **others)


def _reduce(at: MilSite, kind: str, x: Operand, axes: list[int]) -> Operand:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return at.builder.emit(kind, shape, x.dtype, x=x, axes=axes, keep_dims=True)
