"""How the kernels of layer, RMS and group norms are launched."""

import math

from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.tasks import Kernel, Operand
from latentsmith.exporters.webgpu.compiler.views import View

THREADS = 64  # In a workgroup of normalise.wgsl and of moments.wgsl.


def normalise(op: ir.Normalise, shape: Shape) -> Kernel:
    rows, width = math.prod(shape[:-1]), shape[-1] // 4
    lanes = min(THREADS, 1 << max(width // 8, 1).bit_length() - 1)  # A power of two, with about 8 vectors for each.
    return Kernel(
        {"normalise": math.ceil(rows * lanes / THREADS)},
        settings={"rows": rows, "width": width, "lanes": lanes, "centred": op.centred, "epsilon": op.epsilon},
        constants={"HELD": math.ceil(width / lanes)},
        cost=8 * math.prod(shape),
    )


def moments(op: ir.Moments, source: Shape) -> Kernel:
    images, rows, width = math.prod(source[: -op.axes - 1]), math.prod(source[-op.axes - 1 : -1]), source[-1] // 4
    return Kernel(
        {"moments": math.ceil(images * math.ceil(rows / op.chunk) * width / THREADS)},
        settings={"images": images, "rows": rows, "width": width, "chunk": op.chunk},
        cost=4 * math.prod(source),
    )


def group_statistics(op: ir.GroupStatistics, source: View) -> Kernel:
    *images, chunks, _, channels = source.shape
    return Kernel(
        {"group-statistics": math.prod(images) * channels // 4},
        operands=(Operand("moments", source.buffer, source.offset, "f32"),),
        settings={"chunks": chunks, "channels": channels, "members": channels // op.groups, "epsilon": op.epsilon},
    )
