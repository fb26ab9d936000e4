"""How the attention kernels are launched."""

import math
from collections.abc import Sequence

from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.tasks import Kernel, Operand
from latentsmith.exporters.webgpu.compiler.views import View

MAX_SLICE = 32  # Vectors of each value that attention sums at once. Deeper heads take several passes.


def attention(op: ir.Attention, tokens: Sequence[View]) -> Kernel:
    """`tokens` are the queries, the keys and the values."""
    (heads, queries, depth), keys = tokens[0].shape, tokens[1].shape[1]
    passes = math.ceil(depth / 4 / MAX_SLICE)
    named = dict(zip(("query", "key", "value"), tokens, strict=True))
    settings: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys, "scale": op.scale}
    for name, view in named.items():
        settings |= {f"{name}_head": view.strides[0] // 4, f"{name}_token": view.strides[1] // 4}
    return Kernel(
        variants={
            "attention-register": math.ceil(heads * passes * math.ceil(queries / 4) / 64),
            "attention-workgroup": heads * passes * math.ceil(queries / 32),
        },
        libraries=("attention",),
        operands=tuple(Operand(name, view.buffer, view.offset) for name, view in named.items()),
        settings=settings,
        constants={"DEPTH": depth // 4, "SLICE": math.ceil(depth / 4 / passes), "PASSES": passes},
        cost=2 * heads * queries * keys * depth * (passes + 1),
    )
