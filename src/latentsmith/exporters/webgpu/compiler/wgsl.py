"""The generated part of a task's shader, and the numbers that it is launched with.

A shader is this text joined to some files of site/kernels. It declares the bindings, and defines `fetch` and `finish`
from the task's prologue and epilogue. Shapes stay out of it, so that tasks of many shapes share one shader.
A buffer that may hold float16 has the type `stored` or `stored4`, and is written through `to_stored`.
runtime/precision.js puts real names in their places.
"""

import re
import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from latentsmith.exporters.webgpu.compiler.tasks import MAX_RANK, Access, Buffer, Call, Expression, Kernel, Result, Task

KERNELS = Path(__file__).parents[1] / "site" / "kernels"
SETTINGS_WORDS = 24  # The room that `struct Job` of common.wgsl gives them.
ELEMENT_FLOATS = {"f32": 1, "vec4f": 4, "vec4u": 4}
STORED = {"f32": "stored", "vec4f": "stored4"}
LARGEST = 3e38  # A literal must be finite in float32.


@dataclass(frozen=True)
class Shader:
    """A shader made of `code`, the `libraries` and any one of the `variants`. Those of a `kind` are tuned as one."""

    kind: str
    code: str
    libraries: tuple[str, ...]
    variants: tuple[str, ...]


def shader(task: Task, kernel: Kernel, narrow: Collection[Buffer] = ()) -> Shader:
    """The buffers in `narrow` may hold float16. An operand `source` has elements of the type `Source`."""

    def typed(buffer: Buffer, element: str) -> str:
        return STORED[element] if buffer in narrow else element

    loads, output = task.loads, task.output
    bindings = [("read", each.name, typed(each.buffer, each.element)) for each in kernel.operands]
    lines = [f"alias {name.capitalize()} = {element};" for _, name, element in bindings]
    bindings += [("read", f"input{slot}", typed(each.buffer, _element(each))) for slot, each in enumerate(loads)]
    bindings += [("read_write", "output", typed(output.buffer, _element(output)))]
    lines += [f"const {name} = {value}u;" for name, value in {**kernel.constants, "ACCESSES": len(loads) + 1}.items()]
    lines += [
        f"@group(0) @binding({number}) var<storage, {mode}> {name}: array<{element}>;"
        for number, (mode, name, element) in enumerate(bindings, 1)
    ]
    if task.prologue is not None:
        body, value = _statements(task.prologue, loads)
        lines += ["fn fetch(index: u32) -> vec4f {", *body, f"  return {value};", "}"]
    body, value = _statements(task.epilogue, loads)
    lines += [
        "fn finish(index: u32, result: vec4f) {",
        *body,
        *_store(output, len(loads), value, output.buffer in narrow),
        "}",
    ]
    kind = " ".join([*kernel.libraries, *map(str, kernel.constants.values()), kernel.shapes]).strip()
    return Shader(kind, "\n".join(lines), ("common", "functions", *kernel.libraries), tuple(kernel.variants))


def job(task: Task, kernel: Kernel, start: Mapping[Buffer, int]) -> list[int]:
    """The words of `struct Job`. `start` says where a buffer lies in its binding, in floats."""
    starts = {
        f"{each.name}_start": (start[each.buffer] + each.offset) // ELEMENT_FLOATS[each.element]
        for each in kernel.operands
    }
    words = [0, 0, 0, 0, *_settings((*kernel.libraries, *kernel.variants)[0], {**kernel.settings, **starts})]
    for access in (*task.loads, task.output):
        sizes, strides = zip(*reversed(access.axes), *[(0, 0)] * (MAX_RANK - len(access.axes)), strict=True)
        words += [*sizes, *strides, start[access.buffer] + access.offset, access.count]
    return words


def _settings(file: str, values: Mapping[str, float]) -> list[int]:
    words = [struct.unpack("I", struct.pack(code, values.get(name, 0)))[0] for name, code in _fields(file)]
    return words + [0] * (SETTINGS_WORDS - len(words))


@cache
def _fields(file: str) -> list[tuple[str, str]]:
    """The members of a kernel's `struct Settings` with their codes for `struct.pack`, read from the kernel itself."""
    [members] = re.findall(r"struct Settings \{(.*?)\}", (KERNELS / f"{file}.wgsl").read_text("utf-8"), re.DOTALL)
    codes = {"u32": "I", "i32": "i", "f32": "f"}
    return [(name, codes[kind]) for name, kind in re.findall(r"^ +(\w+): (\w+),", members, re.MULTILINE)]


def _element(access: Access) -> str:
    return "vec4f" if access.form == "vector" else "f32"


def _address(access: Access, slot: int, lane: int = 0) -> str:
    return f"address({slot}, {len(access.axes)}, index{f' + {lane}' if lane else ''})"


def _load(access: Access, slot: int) -> str:
    if access.form == "vector":
        return f"vec4f(input{slot}[{_address(access, slot)} / 4])"
    lanes = range(1 if access.form == "repeated" else 4)
    return f"vec4f({', '.join(f'f32(input{slot}[{_address(access, slot, lane)}])' for lane in lanes)})"


def _store(access: Access, slot: int, value: str, is_narrow: bool) -> list[str]:
    rounded = f"  let rounded = {'to_stored' if is_narrow else 'vec4f'}({value});"
    if access.form == "vector":
        return [rounded, f"  output[{_address(access, slot)} / 4] = rounded;"]
    return [rounded] + [
        f"  if index + {lane} < extent({slot}) {{ output[{_address(access, slot, lane)}] = rounded[{lane}]; }}"
        for lane in range(4)
    ]


def _statements(expression: Expression, loads: Sequence[Access]) -> tuple[list[str], str]:
    """A `let` for each distinct part of an expression, and the name of the whole."""
    names: dict[str, str] = {}

    def visit(part: Expression) -> str:
        match part:
            case Result():
                return "result"
            case Access():
                text = _load(part, loads.index(part))
            case Call(function, arguments):
                text = f"map_{function}({', '.join(map(visit, arguments))})"
            case _:
                return f"vec4f({min(max(part, -LARGEST), LARGEST)!r})"
        return names.setdefault(text, f"v{len(names)}")

    value = visit(expression)
    return [f"  let {name} = {text};" for text, name in names.items()], value
