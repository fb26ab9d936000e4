"""The static memory plan: an order for the tasks, and a slot for each buffer that they compute.

A slot is a whole GPU buffer, because WebGPU lets no dispatch read one part of a buffer while it writes another.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from latentsmith.exporters.webgpu.compiler.ir import postorder
from latentsmith.exporters.webgpu.compiler.tasks import Buffer, Routine, Task


@dataclass(frozen=True)
class SlotPlan:
    slots: dict[Buffer, int]
    sizes: list[int]  # Of the slots, in bytes.

    def sizes_with(self, narrow: Collection[Buffer]) -> list[int]:
        """The same, where the buffers in `narrow` hold float16."""
        sizes = [0] * len(self.sizes)
        for buffer, slot in self.slots.items():
            sizes[slot] = max(sizes[slot], (2 if buffer in narrow else 4) * (buffer.size + -buffer.size % 4))
        return sizes


def schedule(routine: Routine) -> Routine:
    """Depth first, so that each value is computed just before it is needed, and one band is finished at a time."""
    writers: dict[Buffer, list[Task]] = defaultdict(list)
    for task in routine.tasks:
        writers[task.output.buffer].append(task)
    last = [task for port in routine.outputs.values() for task in writers[port.buffer]]
    ordered = postorder(last, lambda task: [writer for buffer in task.reads for writer in writers[buffer]])
    return replace(routine, tasks=list(ordered))


def lifetimes(routine: Routine) -> dict[Buffer, range]:
    """The tasks during which each buffer must keep its contents. Inputs are written before them all."""
    first = {port.buffer: -1 for port in routine.inputs.values()}
    last = dict(first)
    for place, task in enumerate(routine.tasks):
        for buffer in (*task.reads, task.output.buffer):
            if buffer.contents is None:
                first.setdefault(buffer, place)
                last[buffer] = place
    last |= {port.buffer: len(routine.tasks) for port in routine.outputs.values()}
    return {buffer: range(first[buffer], last[buffer] + 1) for buffer in first}


def plan_memory(routine: Routine) -> SlotPlan:
    """Largest first, each into the smallest slot that is free for its life (Pisarchyk and Lee 2020)."""
    plan = SlotPlan({}, [])
    busy: list[int] = []  # For each slot, one bit for each task.
    for buffer, life in sorted(lifetimes(routine).items(), key=lambda item: -item[0].size):
        needed = (1 << len(life)) - 1 << life.start + 1
        slot = next((slot for slot in reversed(range(len(busy))) if not busy[slot] & needed), len(busy))
        if slot == len(busy):
            busy.append(0)
            plan.sizes.append(4 * (buffer.size + -buffer.size % 4))
        busy[slot] |= needed
        plan.slots[buffer] = slot
    return plan
