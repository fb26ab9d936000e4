"""Writes one network of an export: its weights, a program for each stage, and what PyTorch gives for each."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from latentsmith.compute.devices import Placement, release_memory
from latentsmith.events import jobs
from latentsmith.exporters.common import capture
from latentsmith.exporters.common.capture import Stage, Tensors, relative_error, require_finite
from latentsmith.exporters.webgpu.compiler.precision import settle
from latentsmith.exporters.webgpu.compiler.program import Program, compile_graph
from latentsmith.exporters.webgpu.manifest import PROGRAMS, WEIGHTS
from latentsmith.exporters.webgpu.matrices import round_weights
from latentsmith.exporters.webgpu.probes import probes_of
from latentsmith.exporters.webgpu.shards import Shard, write_shards
from latentsmith.exporters.webgpu.weights import WeightBanks
from latentsmith.files.tensor_files import tensor_bytes

Network = TypeVar("Network", bound=nn.Module)
FLOAT32_PARAMETERS = 10**9  # A larger network is held in float16, which its export would round it to anyway.


class CompiledStage(NamedTuple):
    """A stage's entry in the manifest, and the tensors that it is checked with."""

    entry: dict[str, Any]
    inputs: Tensors
    outputs: Tensors


@dataclass
class NetworkWriter:
    """`device` computes the results that the browser is checked against."""

    folder: Path
    device: torch.device
    networks: dict[str, Any] = field(default_factory=dict, init=False)  # Their entries in the manifest.
    losses: dict[str, float] = field(default_factory=dict, init=False)  # Of quantized networks, in decibels.

    def load(self, load: Callable[[Placement], Network], empty: nn.Module) -> Network:
        release_memory()
        is_large = sum(parameter.numel() for parameter in empty.parameters()) > FLOAT32_PARAMETERS
        network = load(Placement(self.device, torch.float16 if is_large else torch.float32))
        capture.compute_in_float32(network)
        return network

    def write(self, stages: Mapping[str, Stage], bits: int) -> dict[str, CompiledStage]:
        """Compile the stages of one network, by name, and record what PyTorch gives with the weights rounded alike."""
        first, weights = next(iter(stages.values())), WeightBanks(self.folder / WEIGHTS)
        network = first.name
        programs = [self._compile(name, stage, weights, bits, stage is first) for name, stage in stages.items()]
        self.networks[network] = weights.finish()
        jobs.note(f"Running {network} in PyTorch, for the checks")
        exact = first.run() if bits < 16 else None
        round_weights(first.module, bits, weights.vocabulary)
        results = [require_finite(network, stage.run()) for stage in stages.values()]
        if exact:
            error = max(1e-10, *(relative_error(results[0][name], exact[name]) for name in exact))
            self.networks[network]["quantizedDecibels"] = self.losses[network] = round(-20 * math.log10(error), 1)
        written = {}
        for program, (name, stage), result in zip(programs, stages.items(), results, strict=True):
            entry = self._program(name, stage, settle(name, program, result))
            entry["check"] = {"inputs": self._tensors(stage.inputs), "outputs": self._tensors(result)}
            written[name] = CompiledStage(entry, stage.inputs, result)
        return written

    def _compile(self, name: str, stage: Stage, weights: WeightBanks, bits: int, is_first: bool) -> Program:
        jobs.note(f"Compiling {name}")
        return compile_graph(capture.capture(stage), weights, bits, probes_of(stage, is_first))

    def _program(self, name: str, stage: Stage, program: Program) -> dict[str, Any]:
        path = f"{PROGRAMS}/{name}.json"
        (self.folder / path).write_text(json.dumps(program, separators=(",", ":")), encoding="utf-8")
        cost = sum(dispatch["cost"] for dispatch in program["dispatches"])
        return {"name": name, "network": stage.name, "program": path, "cost": cost}

    def _tensors(self, tensors: Tensors) -> dict[str, list[Shard]]:
        """Each as float32."""
        return {name: write_shards(self.folder / WEIGHTS, tensor_bytes(each.float())) for name, each in tensors.items()}
