"""Writes one network of an export: its weights, a program for each stage, and what PyTorch gives for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from latentsmith.compute.devices import Placement, release_memory
from latentsmith.events import jobs
from latentsmith.exporters.common import capture
from latentsmith.exporters.common.capture import Stage, Tensors, require_finite
from latentsmith.exporters.webgpu.compiler.precision import settle
from latentsmith.exporters.webgpu.compiler.program import Program, compile_graph
from latentsmith.exporters.webgpu.manifest import PROGRAMS, WEIGHTS
from latentsmith.exporters.webgpu.matrices import Rounding, round_weights
from latentsmith.exporters.webgpu.packing import write_compact
from latentsmith.exporters.webgpu.pairs import GuidedStage
from latentsmith.exporters.webgpu.probes import probes_of
from latentsmith.exporters.webgpu.quantization import Quantizer
from latentsmith.exporters.webgpu.shards import Shard, write_shards
from latentsmith.exporters.webgpu.weights import WeightBanks
from latentsmith.families.base import Denoiser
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
    quantizer: Quantizer
    networks: dict[str, Any] = field(default_factory=dict, init=False)  # Their entries in the manifest.
    shaders: list[dict[str, Any]] = field(default_factory=list, init=False)  # Of all the programs, each once.

    def load(self, load: Callable[[Placement], Network], empty: nn.Module) -> Network:
        release_memory()
        is_large = sum(parameter.numel() for parameter in empty.parameters()) > FLOAT32_PARAMETERS
        network = load(Placement(self.device, torch.float16 if is_large else torch.float32))
        capture.compute_in_float32(network)
        return network

    def write(self, stages: Mapping[str, Stage]) -> dict[str, CompiledStage]:
        """Compile the stages of one network, by name, and record what PyTorch gives with the weights rounded alike."""
        first, weights = next(iter(stages.values())), WeightBanks(self.folder / WEIGHTS)
        network, rounding = first.name, self.quantizer.rounding(_with_every_layer(list(stages.values())))
        programs = {name: _compile(name, stage, weights, rounding, stage is first) for name, stage in stages.items()}
        self.networks[network] = weights.finish()
        if outcome := self.quantizer.outcomes.get(network):
            self.networks[network]["quantizedDecibels"] = outcome.decibels
        jobs.note(f"Running {network} in PyTorch, for the checks")
        round_weights(first.module, rounding, weights.vocabulary)
        written = {}
        for name, stage in stages.items():
            (program, pair), result = programs[name], require_finite(network, stage.run())
            entry = self._entry(name, network, program, stage.inputs, result)
            if pair and isinstance(stage, GuidedStage):
                entry["pair"] = self._entry(f"{name}-pair", network, pair, *stage.pair_check(result))
            written[name] = CompiledStage(entry, stage.inputs, result)
        return written

    def _entry(self, name: str, network: str, program: Program, inputs: Tensors, outputs: Tensors) -> dict[str, Any]:
        program, path = settle(name, program, outputs), f"{PROGRAMS}/{name}.json"
        self.shaders += [shader for shader in program["shaders"] if shader not in self.shaders]
        write_compact(self.folder / path, program | {"shaders": list(map(self.shaders.index, program["shaders"]))})
        cost = sum(dispatch["cost"] for dispatch in program["dispatches"])
        check = {"inputs": self._tensors(inputs), "outputs": self._tensors(outputs)}
        return {"name": name, "network": network, "program": path, "cost": cost, "check": check}

    def _tensors(self, tensors: Tensors) -> dict[str, list[Shard]]:
        """Each as float32."""
        return {name: write_shards(self.folder / WEIGHTS, tensor_bytes(each.float())) for name, each in tensors.items()}


def _with_every_layer(stages: list[Stage]) -> Stage:
    """The first, unless it leaves out the layers that only reference images pass through."""
    first = stages[0]
    if isinstance(first.module, Denoiser) and first.module.skips_layers:
        return next((each for each in stages if "reference_0" in each.inputs), first)
    return first


def _compile(
    name: str, stage: Stage, weights: WeightBanks, rounding: Rounding, is_first: bool
) -> tuple[Program, Program | None]:
    """Its program, and the one for both passes of guidance if it has that."""
    jobs.note(f"Compiling {name}")
    captured, is_vae = capture.capture(stage), stage.name in ("decoder", "image_encoder")
    program = compile_graph(captured, weights, rounding, probes_of(stage, is_first), tiled=is_vae)
    if isinstance(stage, GuidedStage):
        return program, stage.compile_pair(captured, weights, rounding, probes_of(stage, is_first=False))
    return program, None
