"""Compile an ONNX file with tinygrad, and record one step's shaders, buffers and dispatches for a browser to replay.

Replaying leaves Python's overhead out of tinygrad's time, as its own WebGPU export does. BEAM search takes minutes a
kernel on an emulated GPU, so it runs on the slowest kernels first, until a budget is spent. tinygrad remembers each
search, so a second run goes on where the first stopped. Needs only tinygrad, dawn-python and numpy.
"""

import argparse
import ctypes
import json
import os
import time
from collections import defaultdict
from pathlib import Path

os.environ |= {"DEV": "WEBGPU", "PARALLEL": "0"}

import numpy as np
from tinygrad import Tensor, TinyJit, codegen
from tinygrad.codegen.opt import postrange
from tinygrad.engine import realize
from tinygrad.nn.onnx import OnnxRunner
from tinygrad.runtime import ops_webgpu
from tinygrad.runtime.autogen import webgpu

Program = ops_webgpu.WebGPUProgram
BUILD, LAUNCH, OPTIMISE = Program.__init__, Program.__call__, postrange.apply_opts


def emulator_seconds():
    """The CPU time of the driver's threads, which other work on the machine does not disturb."""
    return time.process_time() - time.thread_time()


class Recorder:
    """Stands between tinygrad and the device."""

    def __init__(self, is_emulated):
        self.is_emulated, self.launches, self.asts, self.searched = is_emulated, [], defaultdict(dict), set()
        Program.__init__ = lambda program, *arguments: self.build(program, *arguments)
        Program.__call__ = lambda program, *buffers, **options: self.launch(program, buffers, **options)
        codegen.apply_opts = self.optimise

    def build(self, program, device, binary):
        BUILD(program, device, binary)
        program.entry, program.code, program.is_warm = binary.name, binary.lib.decode(), False

    def launch(self, program, buffers, wait=False, **options):
        if not wait:
            self.launches.append((program, buffers, options["global_size"]))
            return LAUNCH(program, *buffers, **options)
        if not program.is_warm:  # A driver may compile at the first dispatch, even an empty one.
            LAUNCH(program, *buffers, global_size=(1, 1, 1))
            program.dev.synchronize()
            program.is_warm = True
        if not self.is_emulated:
            return LAUNCH(program, *buffers, wait=True, **options)
        start = emulator_seconds()
        LAUNCH(program, *buffers, **options)
        program.dev.synchronize()
        return emulator_seconds() - start

    def optimise(self, ast, renderer, beam=0):
        result = OPTIMISE(ast, renderer, beam=int(ast.key in self.searched))
        self.asts[result.arg.function_name][ast] = renderer  # Kernels of one shape share a name.
        return result

    def step(self, runner, inputs):
        """Compile afresh, and leave one step's launches in `launches`."""
        codegen.to_program_cache.clear()
        realize.runtime_cache.clear()
        self.jit = TinyJit(lambda **given: next(iter(runner(given).values())).realize())
        for _ in range(3):  # The third call replays what the second captured, with its memory planned.
            self.launches.clear()
            output = self.jit(**inputs)
        return output

    def search(self, seconds, kernels):
        """Returns the share of the untuned step's time that lies in the kernels that were searched."""
        costs = defaultdict(float)
        for program, buffers, groups in list(self.launches):
            costs[program.entry] += self.launch(program, buffers, wait=True, global_size=groups)
        deadline, covered = time.monotonic() + seconds, 0.0
        for name in sorted(costs, key=costs.get, reverse=True):
            if time.monotonic() > deadline or len(self.searched) >= kernels:
                break
            for ast, renderer in self.asts[name].items():
                OPTIMISE(ast, renderer, beam=1)
                self.searched.add(ast.key)
            covered += costs[name] / sum(costs.values())
            print(f"searched {name} ({costs[name]:.3f} s): {covered:.0%} of the step so far", flush=True)
        return covered

    def save(self, folder, output, covered):
        address = lambda buffer: ctypes.cast(buffer, ctypes.c_void_p).value  # noqa: E731
        buffers = {address(buffer): buffer for _, used, _ in self.launches for buffer in used}
        written = {address(used[0]) for _, used, _ in self.launches}
        places, shaders = list(buffers), list(dict.fromkeys((each.entry, each.code) for each, _, _ in self.launches))
        sizes, allocator = (
            [webgpu.wgpuBufferGetSize(each) for each in buffers.values()],
            self.launches[0][0].dev.allocator,
        )
        (folder / "tinygrad").mkdir(exist_ok=True)
        for index, (place, size) in enumerate(zip(places, sizes, strict=True)):
            if place not in written:
                allocator._copyout(data := memoryview(bytearray(size)), buffers[place])
                (folder / f"tinygrad/{index}.bin").write_bytes(data)
        recording = {
            "shaders": shaders,
            "buffers": [{"size": size, "filled": p not in written} for p, size in zip(places, sizes, strict=True)],
            "launches": [
                [shaders.index((each.entry, each.code)), [places.index(address(b)) for b in used], groups]
                for each, used, groups in self.launches
            ],
            "output": places.index(address(output.uop.buffer._buf)),
            "searched": {"kernels": len(self.searched), "share": covered},
        }
        (folder / "tinygrad.json").write_text(json.dumps(recording))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds unet.onnx and inputs.npz")
    parser.add_argument("--minutes", type=float, default=30, help="the budget for BEAM search")
    parser.add_argument("--kernels", type=float, default="inf", help="the most that it searches")
    parser.add_argument("--emulated", action="store_true")
    options = parser.parse_args()
    recorder, runner = Recorder(options.emulated), OnnxRunner(options.folder / "unet.onnx")
    inputs = {name: Tensor(each).realize() for name, each in np.load(options.folder / "inputs.npz").items()}
    recorder.step(runner, inputs)
    covered = recorder.search(options.minutes * 60, options.kernels)
    recorder.save(options.folder, recorder.step(runner, inputs), covered)


if __name__ == "__main__":
    main()
