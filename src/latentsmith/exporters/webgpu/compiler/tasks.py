"""The program after layout: buffers, and a task for each dispatch.

A task visits a flat range of indices, four at a time. Whatever it reads or writes by an `Access` finds its own
address from that index, so element-wise work can be fused into any kernel without agreeing on shapes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.webgpu.compiler.ir import Lookup, Node
from latentsmith.exporters.webgpu.matrices import Matrix

MAX_RANK = 5  # Of an access, as `common.wgsl` has it.


@dataclass(frozen=True, eq=False)
class Buffer:
    """Storage: `size` floats that the program computes, or else the `contents` that it is exported with."""

    size: int
    contents: torch.Tensor | Matrix | None = field(default=None, repr=False)


class Axis(NamedTuple):
    size: int
    stride: int


@dataclass(frozen=True)
class Access:
    """A strided read or write. It splits an index over `axes`, outermost first, to give an address in floats."""

    buffer: Buffer
    offset: int
    axes: tuple[Axis, ...]

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_whole(self) -> bool:
        """Whether it visits all of its buffer, in order."""
        return (self.offset, self.axes) == (0, (Axis(self.buffer.size, 1),))

    @property
    def form(self) -> Literal["vector", "repeated", "scattered"]:
        """Where four successive indices lie: in one aligned vector, at one address, or anywhere."""
        *outer, inner = self.axes
        if inner.stride == 0 and (inner.size % 4 == 0 or not outer):
            return "repeated"
        is_aligned = all(each % 4 == 0 for each in (self.offset, inner.size, *(axis.stride for axis in outer)))
        return "vector" if inner.stride == 1 and is_aligned else "scattered"


@dataclass(frozen=True)
class Result:
    """What the task's kernel computed at this index."""


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...]


Expression = Access | Result | Call | float


@dataclass(frozen=True)
class Operand:
    """A buffer that a kernel addresses by itself. Its start is passed as the setting `<name>_start`."""

    name: str
    buffer: Buffer
    offset: int = 0
    element: str = "vec4f"


@dataclass(frozen=True)
class Kernel:
    """How to run some .wgsl files. `variants` maps the file that has `main` to its number of workgroups.

    `settings` fill the file's `struct Settings`, and so share one shader. `constants` are compiled in.
    """

    variants: Mapping[str, int]
    libraries: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    settings: Mapping[str, float] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)
    cost: int = 0  # In floating-point operations.
    shapes: str = ""  # The class of shape that these variants are for, in words.


@dataclass(frozen=True, eq=False)
class Task:
    """Runs `kernel`, which may read `prologue`, and writes `epilogue` to `output`. With no kernel, only the last."""

    kernel: Kernel | None
    prologue: Expression | None
    epilogue: Expression
    output: Access

    @property
    def loads(self) -> list[Access]:
        return list(dict.fromkeys(each for part in (self.prologue, self.epilogue) for each in accesses(part)))

    @property
    def reads(self) -> list[Buffer]:
        """One for each binding but the output's."""
        operands = self.kernel.operands if self.kernel else ()
        return [operand.buffer for operand in operands] + [access.buffer for access in self.loads]


class Port(NamedTuple):
    """An input or an output: a whole buffer, in row-major order."""

    buffer: Buffer
    shape: Shape
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Routine:
    """`values` has the node that each buffer was made for. A copy has none, nor has a kernel's own work."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    tasks: list[Task]
    values: Mapping[Buffer, Node] = field(default_factory=dict)


def accesses(expression: Expression | None) -> Iterator[Access]:
    if isinstance(expression, Access):
        yield expression
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from accesses(argument)
