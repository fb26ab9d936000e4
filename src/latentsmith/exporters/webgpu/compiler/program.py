"""The passes in order, and their result: a program, as the JSON that the runtime reads."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.capture import Captured, Tensors
from latentsmith.exporters.webgpu.compiler import kernels, wgsl
from latentsmith.exporters.webgpu.compiler.fusion import fuse
from latentsmith.exporters.webgpu.compiler.layout import lay_out
from latentsmith.exporters.webgpu.compiler.lowering import lower
from latentsmith.exporters.webgpu.compiler.memory import plan_memory, schedule
from latentsmith.exporters.webgpu.compiler.pairing import pair
from latentsmith.exporters.webgpu.compiler.precision import narrow
from latentsmith.exporters.webgpu.compiler.simplification import simplify
from latentsmith.exporters.webgpu.compiler.splitting import split, too_large
from latentsmith.exporters.webgpu.compiler.tasks import MAX_RANK, Buffer, Port, Routine
from latentsmith.exporters.webgpu.compiler.tiling import tile
from latentsmith.exporters.webgpu.matrices import Rounding
from latentsmith.exporters.webgpu.weights import WeightBanks

Program = dict[str, Any]  # `Program` of site/runtime/types.d.ts.


def compile_graph(
    captured: Captured,
    weights: WeightBanks,
    rounding: Rounding = 16,
    probes: Sequence[Tensors] = (),
    tiled: bool = False,
    paired: Collection[str] = (),
) -> Program:
    """The weights that the program reads are added to `weights`, unless they are there already.

    `probes` are real inputs, on the device that is to run them. They show which activations may be stored in float16.
    The program then goes through `precision.settle`. With none, it has only float32.
    `tiled` is for half of a VAE, whose large images are computed in tiles.
    With `paired` inputs it is a program for two, as `pairing` makes it.
    """
    graph = pair(simplify(lower(captured, rounding)), paired)
    graph = split(tile(graph, weights.limit) if tiled else graph, weights.limit)
    laid_out = lay_out(graph)
    routine = schedule(fuse(laid_out))
    for task in routine.tasks:
        if any(len(access.axes) > MAX_RANK for access in (*task.loads, task.output)):
            raise LatentsmithError(f"The WebGPU compiler cannot reorder more than {MAX_RANK} axes of a tensor at once.")
        for buffer in (*task.reads, task.output.buffer):
            if 4 * buffer.size > weights.limit:
                raise too_large(f"{buffer.size} values", weights.limit)
    return _emit(routine, weights, *narrow(graph, laid_out, routine, probes))


def _emit(routine: Routine, weights: WeightBanks, narrowed: set[Buffer], outputs: Tensors) -> Program:
    plan = plan_memory(routine)

    def locate(buffer: Buffer) -> tuple[int, int]:
        """Its binding and its start in floats. The banks of weights are numbered after the slots."""
        if buffer.contents is None:
            return plan.slots[buffer], 0
        bank, start = weights.place(buffer.contents)
        return len(plan.sizes) + bank, start // 4

    def describe(port: Port) -> dict[str, Any]:
        entry: dict[str, Any] = {"slot": plan.slots[port.buffer], "shape": port.shape}
        if port.lookup:
            weights.set_table(port.lookup.table)
            entry["ids"] = port.lookup.ids
        return entry

    shaders: dict[wgsl.Shader, int] = {}
    dispatches = []
    for task in routine.tasks:
        kernel = task.kernel or kernels.elementwise(task.output.count)
        places = {buffer: locate(buffer) for buffer in (*task.reads, task.output.buffer)}
        dispatches.append(
            {
                "shader": shaders.setdefault(wgsl.shader(task, kernel, narrowed), len(shaders)),
                "bindings": [places[buffer][0] for buffer in (*task.reads, task.output.buffer)],
                "job": wgsl.job(task, kernel, {buffer: start for buffer, (_, start) in places.items()}),
                "groups": list(kernel.variants.values()),
                "cost": kernel.cost,
            }
        )
    return {
        "slots": plan.sizes,
        **({"float16": {"slots": plan.sizes_with(narrowed), "outputs": outputs}} if narrowed else {}),
        "inputs": {name: describe(port) for name, port in routine.inputs.items()},
        "outputs": {name: describe(port) for name, port in routine.outputs.items()},
        "shaders": [asdict(shader) for shader in shaders],
        "dispatches": dispatches,
    }
