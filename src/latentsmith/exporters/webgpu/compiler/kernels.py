"""How each kernel in site/kernels is launched: its operands, its settings and its workgroups."""

import math

from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.tasks import Buffer, Kernel, Operand
from latentsmith.exporters.webgpu.compiler.views import View

THREADS = 64  # In a workgroup of each kernel that treats its threads as one flat range.


def _groups(threads: int) -> int:
    return math.ceil(threads / THREADS)


def elementwise(count: int) -> Kernel:
    return Kernel({"elementwise": _groups(math.ceil(count / 4))}, settings={"count": count}, cost=count)


def product(op: ir.Product, source: View, shape: Shape) -> Kernel:
    """`source` is (rows, inputs), or for a convolution HWC or a pair of those."""
    matrix, rows, outputs = op.matrix, math.prod(shape[:-1]), shape[-1]
    weights = Buffer(matrix.bytes // 4, matrix)
    settings = {"rows": rows, "columns": outputs // 4, "depth": source.shape[-1] // 4}
    settings |= {"row_stride": source.strides[-3 if op.window else 0] // 4, "ranges": matrix.code_bytes // 16}
    if op.window:
        settings |= op.window._asdict() | {"cell_stride": source.strides[-2] // 4, "output_width": shape[-2]}
        settings |= {"output_height": shape[-3], "image_stride": source.strides[0] // 4 if len(shape) == 4 else 0}
    settings |= {"taps": math.prod(matrix.taps), "taps_across": matrix.taps[1]}
    return Kernel(
        variants={
            "product-register": _groups(math.ceil(rows / 8) * _in_strips(math.ceil(outputs / 8))),
            "product-workgroup": math.ceil(rows / 64) * math.ceil(outputs / 64),
        },
        libraries=("product", "convolution" if op.window else "linear", f"weights-{matrix.bits}"),
        operands=(Operand("source", source.buffer, source.offset), Operand("weights", weights, element="vec4u")),
        settings=settings,
        cost=2 * rows * outputs * matrix.depth,
    )


def _in_strips(tiles: int) -> int:
    return tiles if tiles < 8 else 8 * math.ceil(tiles / 8)


def normalise(op: ir.Normalise, shape: Shape) -> Kernel:
    rows, width = math.prod(shape[:-1]), shape[-1] // 4
    lanes = min(THREADS, 1 << max(width // 8, 1).bit_length() - 1)  # A power of two, with about 8 vectors for each.
    settings = {"rows": rows, "width": width, "lanes": lanes, "centred": op.centred, "epsilon": op.epsilon}
    return Kernel({"normalise": _groups(rows * lanes)}, settings=settings, cost=8 * math.prod(shape))


def moments(op: ir.Moments, source: Shape) -> Kernel:
    rows, width = math.prod(source[:-1]), source[-1] // 4
    groups = _groups(math.ceil(rows / op.chunk) * width)
    settings = {"rows": rows, "width": width, "chunk": op.chunk}
    return Kernel({"moments": groups}, settings=settings, cost=16 * rows * width)


def group_statistics(op: ir.GroupStatistics, source: View) -> Kernel:
    chunks, _, channels = source.shape
    return Kernel(
        {"group-statistics": channels // 4},
        operands=(Operand("moments", source.buffer, source.offset, "f32"),),
        settings={"chunks": chunks, "channels": channels, "members": channels // op.groups, "epsilon": op.epsilon},
    )


def pick(scores: View, width: int) -> Kernel:
    return Kernel(
        {"pick": _groups(width // 4)},
        operands=(Operand("scores", scores.buffer, scores.offset, "f32"),),
        settings={"rows": scores.shape[0], "width": width // 4},
    )
