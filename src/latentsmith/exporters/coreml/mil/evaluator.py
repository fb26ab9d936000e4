"""Running a MIL program in PyTorch, where there is no Core ML.

Each operation computes in float32, and its result is rounded to the dtype that the program declares. That is the
rounding that any device must do. A device may also round inside an operation, and that is not modelled.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from latentsmith.compute.devices import is_out_of_memory
from latentsmith.events.jobs import check_stop
from latentsmith.exporters.common.capture import Tensors
from latentsmith.exporters.common.graph import UnsupportedError, require
from latentsmith.exporters.coreml.mil.program import Argument, Operation, Program, Var, Weight

Tensor = torch.Tensor


class Evaluator:
    """Runs a program. `overflows` names the operations of the last run that first left their dtype's range."""

    def __init__(self, program: Program, read: Callable[[Weight], Tensor] = lambda weight: weight.read()) -> None:
        self._program, self._read = program, read
        self.overflows: list[str] = []
        last_use = {
            each.name: place
            for place, op in enumerate(program.operations)
            for each in (*op.outputs, *op.operands())
            if isinstance(each, Var) and each not in program.outputs
        }
        self._spent: list[list[str]] = [[] for _ in program.operations]
        for name, place in last_use.items():
            self._spent[place].append(name)

    @property
    def least_bytes(self) -> int:
        """Of the values that a run holds at once, in float32."""
        held = {var.name: math.prod(var.shape) for var in self._program.inputs}
        most = 0
        for op, spent in zip(self._program.operations, self._spent, strict=True):
            held |= {var.name: math.prod(var.shape) for var in op.outputs}
            most = max(most, sum(held.values()))
            for name in spent:
                del held[name]
        return 4 * most

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Inputs that the program does not take are ignored, as Core ML ignores them."""
        values = {var.name: _rounded(inputs[var.name], var) for var in self._program.inputs}
        self.overflows = []
        spoiled = {name for name, value in values.items() if not _is_finite(value)}
        for op, spent in zip(self._program.operations, self._spent, strict=True):
            check_stop()
            for var, result in zip(op.outputs, self._compute(op, values), strict=True):
                values[var.name] = self._result(op, var, result)
                if not _is_finite(values[var.name]):
                    if spoiled.isdisjoint(each.name for each in op.operands() if isinstance(each, Var)):
                        self.overflows.append(_described(op))
                    spoiled.add(var.name)
            for name in spent:
                del values[name]
        return {var.name: values[var.name] for var in self._program.outputs}

    def _result(self, op: Operation, var: Var, value: Tensor) -> Tensor:
        return _rounded(value, var)

    def _compute(self, op: Operation, values: Tensors) -> tuple[Tensor, ...]:
        def given(argument: Argument) -> Any:
            if isinstance(argument, tuple):
                return list(map(given, argument))
            if isinstance(argument, Var):
                return values[argument.name]
            if isinstance(argument, Weight):
                return self._read(argument).float().view(argument.shape)
            return argument.float() if isinstance(argument, Tensor) and argument.is_floating_point() else argument

        require(op.kind in KERNELS, f"the operation {op.kind}")
        try:
            result = KERNELS[op.kind](**{name: given(argument) for name, argument in op.arguments.items()})
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            raise UnsupportedError(f"{_described(op)}, whose arguments do not fit ({error})") from error
        return result if isinstance(result, tuple) else (result,)


def _rounded(value: Tensor, var: Var) -> Tensor:
    if tuple(value.shape) != var.shape:
        raise UnsupportedError(f"{var.name} as {list(value.shape)}, where it is declared as {list(var.shape)}")
    return value.to(var.dtype).float() if var.dtype.is_floating_point else value.to(var.dtype)


def _is_finite(value: Tensor) -> bool:
    return not value.is_floating_point() or bool(value.sum().isfinite())


def _described(op: Operation) -> str:
    layer = next((each.name for each in op.operands() if isinstance(each, Weight)), None)
    return f"{op.outputs[0].name} ({layer})" if layer else op.outputs[0].name


def _conv(
    x: Tensor,
    weight: Tensor,
    strides: Tensor,
    pad_type: str,
    pad: Tensor,
    dilations: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    top, bottom, left, right = pad.tolist() if pad_type == "custom" else [0] * 4
    require(pad_type in ("custom", "valid") and (top, left) == (bottom, right), "a convolution with uneven padding")
    return functional.conv2d(x, weight, bias, strides.tolist(), (top, left), dilations.tolist(), int(groups))


def _layer_norm(
    x: Tensor, axes: Tensor, epsilon: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    own, last = tuple(axes.tolist()), tuple(range(-len(axes), 0))
    moved = x.movedim(own, last)
    return functional.layer_norm(moved, moved.shape[last[0] :], gamma, beta, float(epsilon)).movedim(last, own)


def _slice(x: Tensor, begin: Tensor, end: Tensor, stride: Tensor, **masks: Tensor) -> Tensor:
    require(not any(mask.any() for mask in masks.values()), "a slice with masks")
    return x[tuple(map(slice, begin.tolist(), end.tolist(), stride.tolist()))]


def _pad(x: Tensor, pad: Tensor, mode: str, constant_val: Tensor) -> Tensor:
    return functional.pad(x, pad.view(-1, 2).flip(0).flatten().tolist(), mode, float(constant_val))


def _gather(x: Tensor, indices: Tensor, axis: Tensor, batch_dims: Tensor) -> Tensor:
    return torch.unflatten(x.index_select(int(axis), indices.flatten()), int(axis), indices.shape)


def _upsample(x: Tensor, scale_factor_height: Tensor, scale_factor_width: Tensor) -> Tensor:
    return x.repeat_interleave(int(scale_factor_height), -2).repeat_interleave(int(scale_factor_width), -1)


def _of_one(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y)


KERNELS: dict[str, Callable[..., Any]] = {
    **{
        name: _of_one(getattr(torch, name))
        for name in ("sin", "cos", "sigmoid", "tanh", "relu", "abs", "square", "sqrt")
    },
    **{name: _of_two(getattr(torch, name)) for name in ("add", "sub", "mul", "pow", "maximum", "logical_and")},
    "real_div": _of_two(operator.truediv),
    "equal": _of_two(torch.eq),
    "silu": _of_one(functional.silu),
    "identity": lambda x: x,
    "cast": lambda x, dtype: x,  # Every result is rounded to its dtype.
    "rsqrt": lambda x, epsilon: (x + epsilon).rsqrt(),
    "gelu": lambda x, mode: functional.gelu(x, approximate="none" if mode == "EXACT" else "tanh"),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "softmax": lambda x, axis: x.softmax(int(axis)),
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes.tolist(), bool(keep_dims)),
    "reduce_max": lambda x, axes, keep_dims: x.amax(axes.tolist(), bool(keep_dims)),
    "reduce_argmax": lambda x, axis, keep_dims: x.argmax(int(axis), bool(keep_dims)),
    "reshape": lambda x, shape: x.reshape(shape.tolist()),
    "transpose": lambda x, perm: x.permute(perm.tolist()),
    "tile": lambda x, reps: x.repeat(reps.tolist()),
    "split": lambda x, split_sizes, axis: tuple(x.split(split_sizes.tolist(), int(axis))),
    "concat": lambda values, axis, interleave: torch.cat(values, int(axis)),
    "linear": lambda x, weight, bias: functional.linear(x, weight, bias),
    "matmul": lambda x, y, transpose_x, transpose_y: (x.mT if transpose_x else x) @ (y.mT if transpose_y else y),
    "einsum": lambda values, equation: torch.einsum(equation, *values),
    "conv": _conv,
    "layer_norm": _layer_norm,
    "slice_by_index": _slice,
    "pad": _pad,
    "gather": _gather,
    "upsample_nearest_neighbor": _upsample,
}
