"""A MIL program of static shapes, whose weights are read only when they are written or used."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import xxhash

from latentsmith.exporters.common.graph import Shape, resized
from latentsmith.files.tensor_files import tensor_bytes

TYPE_NAMES = {torch.float16: "fp16", torch.float32: "fp32", torch.int32: "int32", torch.bool: "bool"}


@dataclass(frozen=True)
class Var:
    """An input of a program, or a result of an operation."""

    name: str
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Weight:
    """A constant of the weight file. `read` gives its values in any shape and dtype."""

    name: str
    shape: Shape
    dtype: torch.dtype
    read: Callable[[], torch.Tensor] = field(compare=False)

    @property
    def count(self) -> int:
        return math.prod(self.shape)


Operand = Var | Weight | torch.Tensor  # A tensor is a constant that is stored in the program itself.
Argument = Operand | tuple[Operand, ...] | str


class Operation(NamedTuple):
    kind: str
    arguments: Mapping[str, Argument]
    outputs: tuple[Var, ...]
    layer: str = ""  # The path of the module that it came from. A package does not hold it.

    def operands(self) -> Iterator[Operand | str]:
        for argument in self.arguments.values():
            yield from argument if isinstance(argument, tuple) else [argument]


class Program(NamedTuple):
    inputs: tuple[Var, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Var, ...]

    @property
    def weights(self) -> dict[str, Weight]:
        """In the order in which they are first used."""
        return {each.name: each for op in self.operations for each in op.operands() if isinstance(each, Weight)}

    @property
    def layers(self) -> dict[str, Weight]:
        """The weights of the linear and convolution layers."""
        found = (op.arguments.get("weight") for op in self.operations)
        return {each.name: each for each in found if isinstance(each, Weight)}

    @property
    def inner_results(self) -> list[Var]:
        """One of each operation, but for those that only give an output its dtype."""
        return [op.outputs[0] for op in self.operations if op.outputs[0] not in self.outputs]


class MilBuilder:
    """Collects operations. Asking twice for the same operation, or the same constant, gives the same one."""

    def __init__(self) -> None:
        self.layer = ""
        self._operations: list[Operation] = []
        self._results: dict[tuple[Any, ...], tuple[Var, ...]] = {}
        self._constants: dict[Any, torch.Tensor] = {}

    def emit(self, kind: str, result: Sequence[int], of: torch.dtype, /, **arguments: Any) -> Var:
        """An operation with one result, of the shape and dtype given."""
        return self.emit_many(kind, [result], of, **arguments)[0]

    def emit_many(
        self, kind: str, results: Sequence[Sequence[int]], of: torch.dtype, /, **arguments: Any
    ) -> tuple[Var, ...]:
        """Arguments may also be Python's integers and booleans, or lists of them. Those that are None are left out."""
        given = {name: self._argument(value) for name, value in arguments.items() if value is not None}
        key = (kind, *((name, _identity(value)) for name, value in given.items()))
        if key not in self._results:
            name = f"{kind}_{len(self._operations)}"
            self._results[key] = tuple(Var(f"{name}_{n}", tuple(shape), of) for n, shape in enumerate(results))
            self._operations.append(Operation(kind, given, self._results[key], self.layer))
        return self._results[key]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Var | Weight | str):
            return value
        if isinstance(value, tuple):
            return tuple(map(self._argument, value))
        if isinstance(value, torch.Tensor):
            digest = xxhash.xxh3_128_digest(tensor_bytes(value))
            return self._constants.setdefault((value.dtype, value.shape, digest), value)
        if (text := repr(value)) not in self._constants:
            tensor = torch.tensor(value)
            self._constants[text] = tensor if tensor.dtype == torch.bool else tensor.int()
        return self._constants[text]

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        if tuple(x.shape) == tuple(shape):
            return x
        if isinstance(x, Var):
            return self.emit("reshape", shape, x.dtype, x=x, shape=list(shape))
        return replace(x, shape=tuple(shape)) if isinstance(x, Weight) else x.reshape(tuple(shape))

    def transpose(self, x: Operand, axes: Sequence[int]) -> Operand:
        if isinstance(x, torch.Tensor):
            return x.permute(*axes)
        return self.emit("transpose", [x.shape[axis] for axis in axes], x.dtype, x=x, perm=list(axes))

    def cast(self, x: Operand, dtype: torch.dtype) -> Operand:
        if x.dtype == dtype:
            return x
        if isinstance(x, Var):
            return self.emit("cast", x.shape, dtype, x=x, dtype=TYPE_NAMES[dtype])
        return replace(x, dtype=dtype) if isinstance(x, Weight) else x.to(dtype)

    def split(self, x: Operand, sizes: Sequence[int], axis: int) -> Sequence[Operand]:
        if len(sizes) == 1:
            return [x]
        shapes = [resized(x.shape, axis, size) for size in sizes]
        return self.emit_many("split", shapes, x.dtype, x=x, split_sizes=list(sizes), axis=axis)

    def concat(self, parts: Sequence[Operand], axis: int) -> Operand:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.emit("concat", shape, parts[0].dtype, values=tuple(parts), axis=axis, interleave=False)

    def finish(self, inputs: Sequence[Var], outputs: Mapping[str, Operand]) -> Program:
        return close(inputs, self._operations, outputs)


def close(inputs: Sequence[Var], operations: Sequence[Operation], outputs: Mapping[str, Operand]) -> Program:
    """A program of those operations that the outputs need. Outputs are float32, as every consumer expects."""
    last = [converted(value, Var(name, tuple(value.shape), torch.float32)) for name, value in outputs.items()]
    needed, kept = {op.outputs[0] for op in last}, []
    for op in reversed([*operations, *last]):
        if not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.update(each for each in op.operands() if isinstance(each, Var))
    # Core ML refuses an input that nothing reads.
    idle = [converted(each, replace(each, name=f"{each.name}_unused")) for each in inputs if each not in needed]
    return Program(tuple(inputs), (*idle, *reversed(kept)), tuple(op.outputs[0] for op in last))


def converted(value: Operand, result: Var) -> Operation:
    if value.dtype == result.dtype:
        return Operation("identity", {"x": value}, (result,))
    return Operation("cast", {"x": value, "dtype": TYPE_NAMES[result.dtype]}, (result,))


def _identity(argument: Argument) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_identity, argument))
    return id(argument) if isinstance(argument, torch.Tensor) else argument
