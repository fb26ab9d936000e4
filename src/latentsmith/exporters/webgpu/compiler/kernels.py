"""How each kernel in site/kernels is launched: its operands, its settings and its workgroups."""

import math

from latentsmith.exporters.common.graph import Shape
from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.tasks import Buffer, Kernel, Operand
from latentsmith.exporters.webgpu.compiler.views import View
from latentsmith.exporters.webgpu.matrices import GROUP

THREADS = 64  # In a workgroup of each kernel that treats its threads as one flat range.
THIN = 8  # With no more outputs than this, any tile but the plain kernel's is mostly empty.
# The variants of a product, by the rows that they need. With fewer, a tile is left too empty, or workgroups too few.
VARIANTS = {
    1: ("register",),
    9: ("small", "workgroup", "subgroups", "matrix"),
    64: ("subgroups-large",),
    128: (),  # A class of its own, or the winner on CLIP's 77 rows, which fill no tile, would serve a denoiser's 256.
    512: ("large",),
}
ENOUGH_GROUPS = 256  # Two for each core of the largest GPUs.
LEAST_PART = 640  # Inputs. A partial sum is 8 bytes written and read, which should be little beside its arithmetic.


def _groups(threads: int) -> int:
    return math.ceil(threads / THREADS)


def elementwise(count: int) -> Kernel:
    return Kernel({"elementwise": _groups(math.ceil(count / 4))}, settings={"count": count}, cost=count)


def product(op: ir.Product, source: View, shape: Shape, parts: int = 1) -> Kernel:
    """`source` is (rows, inputs), or for a convolution HWC or a pair of those. It writes (parts, *shape)."""
    matrix, rows, outputs = op.matrix, math.prod(shape[:-1]), shape[-1]
    weights = Buffer(matrix.bytes // 4, matrix)
    settings = {"rows": rows, "columns": outputs // 4, "depth": source.shape[-1] // 4}
    settings |= {"parts": parts, "part_steps": math.ceil(matrix.depth / GROUP / parts) * GROUP // 4}
    settings |= {"row_stride": source.strides[-3 if op.window else 0] // 4, "ranges": matrix.code_bytes // 16}
    if op.window:
        settings |= op.window._asdict() | {"cell_stride": source.strides[-2] // 4, "output_width": shape[-2]}
        settings |= {"output_height": shape[-3], "image_stride": source.strides[0] // 4 if len(shape) == 4 else 0}
    settings |= {"taps": math.prod(matrix.taps), "taps_across": matrix.taps[1]}
    classes = [least for least in VARIANTS if least <= (rows if outputs > THIN else 1)]
    tiles = _tiles(rows, outputs)
    return Kernel(
        variants={f"product-{name}": parts * tiles[name] for least in classes for name in VARIANTS[least]},
        libraries=("product", "convolution" if op.window else "linear", f"weights-{matrix.bits}"),
        operands=(Operand("source", source.buffer, source.offset), Operand("weights", weights, element="vec4u")),
        settings=settings,
        cost=2 * rows * outputs * matrix.depth,
        shapes=f"from {classes[-1]} rows" if len(classes) > 1 else "thin",
    )


def depth_parts(op: ir.Product, shape: Shape) -> int:
    """How many parts to cut a product's depth into, so that one with a small result still fills a large GPU."""
    tiles = _tiles(math.prod(shape[:-1]), shape[-1])["register"]
    wanted = max(1, min(math.ceil(ENOUGH_GROUPS / tiles), op.matrix.depth // LEAST_PART))
    groups = math.ceil(op.matrix.depth / GROUP)
    return math.ceil(groups / math.ceil(groups / wanted))  # Each is whole groups, and none is left empty.


def partial_sums(partials: View) -> Kernel:
    """Adds along the first axis."""
    parts, vectors = partials.shape[0], math.prod(partials.shape[1:]) // 4
    return Kernel(
        {"partial-sums": _groups(vectors)},
        operands=(Operand("partials", partials.buffer),),
        settings={"vectors": vectors, "parts": parts},
        cost=4 * parts * vectors,
    )


def _tiles(rows: int, outputs: int) -> dict[str, int]:
    """The workgroups in which each variant makes a result of this shape."""
    across = math.ceil(outputs / 64)
    return {
        "register": _groups(math.ceil(rows / 8) * (8 * across if across > 1 else math.ceil(outputs / 8))),
        "small": _groups(8 * math.ceil(rows / 8) * math.ceil(outputs / 32)),
        "workgroup": math.ceil(rows / 64) * across,
        "large": math.ceil(rows / 128) * across,
        "subgroups": _groups(16 * math.ceil(rows / 16) * across),
        "subgroups-large": _groups(16 * math.ceil(rows / 32) * across),
        "matrix": math.ceil(rows / 64) * across,
    }


def pick(scores: View, width: int) -> Kernel:
    return Kernel(
        {"pick": _groups(width // 4)},
        operands=(Operand("scores", scores.buffer, scores.offset, "f32"),),
        settings={"rows": scores.shape[0], "width": width // 4},
    )
