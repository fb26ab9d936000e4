"""How the attention kernels are launched."""

import math
from collections.abc import Sequence

from latentsmith.exporters.webgpu.compiler import ir
from latentsmith.exporters.webgpu.compiler.tasks import Kernel, Operand
from latentsmith.exporters.webgpu.compiler.views import View

MAX_SLICE = 32  # Vectors of each value that attention sums at once. Deeper heads take several passes.
MAX_HELD = 5  # Vectors of each query that a thread of attention-subgroups.wgsl keeps in its registers.


def attention(op: ir.Attention, tokens: Sequence[View]) -> Kernel:
    """`tokens` are the queries, the keys and the values."""
    (*images, heads, queries, depth), keys = tokens[0].shape, tokens[1].shape[-2]
    all_heads, vectors = math.prod(images) * heads, depth // 4
    passes, lanes = math.ceil(vectors / MAX_SLICE), 2 if vectors <= 2 * MAX_HELD else 4
    named = dict(zip(("query", "key", "value"), tokens, strict=True))
    settings: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys, "scale": op.scale}
    for name, view in named.items():
        strides = zip(("image", "head", "token"), (0, *view.strides)[-4:-1], strict=True)
        settings |= {f"{name}_{axis}": stride // 4 for axis, stride in strides}
    queries_in_group = {"attention-register": 256, "attention-workgroup": 32}
    if vectors <= lanes * MAX_HELD:
        queries_in_group["attention-subgroups"] = 256 // lanes
    return Kernel(
        variants={name: all_heads * passes * math.ceil(queries / each) for name, each in queries_in_group.items()},
        libraries=("attention",),
        operands=tuple(Operand(name, view.buffer, view.offset) for name, view in named.items()),
        settings=settings,
        constants={"DEPTH": vectors, "SLICE": math.ceil(vectors / passes), "PASSES": passes, "LANES": lanes},
        cost=2 * all_heads * queries * keys * depth * (passes + 1),
    )
