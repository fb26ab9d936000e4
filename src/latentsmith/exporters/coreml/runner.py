"""Running packages: in Core ML on a Mac, and elsewhere by evaluating their programs in PyTorch."""

import platform
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.common.capture import Tensors
from latentsmith.exporters.common.graph import UnsupportedError
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.program import Program, Weight
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.units import UNITS
from latentsmith.quiet import quietly
from latentsmith.weights.memory_plan import measure_budget

Predict = Callable[[Tensors], Tensors]
OLDEST_DARWIN = 22  # macOS 13. A Python that was built for an older macOS reports every newer one as 10.16.
CPU = torch.device("cpu")


class Engine(NamedTuple):
    """What runs packages. `pass_mark` is in decibels: a tiny UNet without its text scores 36, above Apple's 35."""

    name: str
    description: str
    pass_mark: float


TORCH = Engine(
    "torch",
    "by evaluating their MIL programs in PyTorch, with float16 rounding. Core ML did not run them: "
    "nothing here has run on Apple hardware",
    50.0,
)
# The Neural Engine also rounds inside its operations, by an amount that is not published.
CORE_ML = Engine("coreml", "in Core ML, on this Mac", 40.0)


def is_recent_mac() -> bool:
    return platform.system() == "Darwin" and int(platform.release().partition(".")[0]) >= OLDEST_DARWIN


def has_core_ml() -> bool:
    """For a Python that it has no wheel for, coremltools installs without its bridge to Core ML."""
    return is_recent_mac() and find_spec(f"{coremltools().__name__}.libcoremlpython") is not None


def engine() -> Engine:
    return CORE_ML if has_core_ml() else TORCH


def lack_of_memory(program: Program, label: str) -> str | None:
    if (needed := Evaluator(program).least_bytes) <= (room := measure_budget(CPU, idle=True).device):
        return None
    return (
        f"Running {label} in PyTorch needs over {needed / 1e9:.0f} GB of memory, and this machine can spare "
        f"{room / 1e9:.0f} GB."
    )


def check_memory(program: Program, label: str, advice: str) -> None:
    """Fail now, where the system would otherwise end the process after a long wait, and without a word."""
    if lack := lack_of_memory(program, label):
        raise LatentsmithError(f"{lack} {advice}")


class Runner:
    """One network: a package, or its chunks in turn. On a Mac, `compiled` are run in their place.

    One that is `repeated` keeps its weights in memory, if they fit.
    """

    def __init__(
        self, packages: Sequence[Path], compiled: Sequence[Path] = (), device: str = "cpu", repeated: bool = False
    ) -> None:
        self._packages, self._programs = packages, [read_package(each) for each in packages]
        self.inputs, self.device = self._programs[0].inputs, device if has_core_ml() else None
        self._steps: list[Predict]
        if has_core_ml():
            self._steps = [_CoreMl(*each, device) for each in zip(compiled or packages, self._programs, strict=True)]
        else:
            for package, program in zip(packages, self._programs, strict=True):
                check_memory(program, str(package), "Run it on a Mac, or export the model at a smaller --size.")
            needed = 4 * sum(each.count for program in self._programs for each in program.weights.values())
            keeps = repeated and needed < measure_budget(CPU).device / 2
            self._steps = [Evaluator(program, cache(_read) if keeps else _read) for program in self._programs]

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs: Tensors = {}
        for package, step in zip(self._packages, self._steps, strict=True):
            try:
                outputs = step(inputs | outputs)
            except UnsupportedError as error:
                raise LatentsmithError(f"{package} holds {error}, and so was changed. Export it again.") from error
        return outputs

    @property
    def overflows(self) -> list[str]:
        """Of the last run. Core ML does not say where one happens."""
        return [name for step in self._steps if isinstance(step, Evaluator) for name in step.overflows]

    def ane_share(self) -> float | None:
        """Of the work, by Core ML's own estimate, the part that it plans for the Neural Engine. Chunks count alike."""
        shares = [step.ane_share() for step in self._steps if isinstance(step, _CoreMl) and self.device == "ane"]
        known = [share for share in shares if share is not None]
        return round(sum(known) / len(known), 3) if shares and known == shares else None


def _read(weight: Weight) -> torch.Tensor:
    return weight.read().float()


class _CoreMl:
    def __init__(self, path: Path, program: Program, device: str) -> None:
        library = coremltools()
        units = self._units = library.ComputeUnit[UNITS[device]]
        kind = library.models.CompiledMLModel if path.suffix == ".mlmodelc" else library.models.MLModel
        self._path, self._inputs = path, program.inputs
        self._model = cache(lambda: kind(str(path), compute_units=units))  # Loading it is part of the first run.

    def __call__(self, inputs: Tensors) -> Tensors:
        arrays = {var.name: inputs[var.name].to(var.dtype).contiguous().numpy() for var in self._inputs}
        try:
            with quietly():
                outputs = self._model().predict(arrays)
        except Exception as error:  # coremltools raises bare exceptions.
            raise LatentsmithError(f"Core ML cannot run {self._path}: {error}") from error
        return {name: torch.tensor(array, dtype=torch.float32) for name, array in outputs.items()}

    def ane_share(self) -> float | None:
        models = coremltools().models
        compiled = str(self._path) if self._path.suffix == ".mlmodelc" else self._model().get_compiled_model_path()
        try:
            plan = models.compute_plan.MLComputePlan.load_from_path(compiled, self._units)
        except Exception:  # Core ML tells its plan only from macOS 14.4.
            return None
        on_ane = total = 0.0
        for op in plan.model_structure.program.functions["main"].block.operations:
            cost = plan.get_estimated_cost_for_mlprogram_operation(op)
            if cost and (usage := plan.get_compute_device_usage_for_mlprogram_operation(op)):
                is_ane = isinstance(usage.preferred_compute_device, models.compute_device.MLNeuralEngineComputeDevice)
                on_ane, total = on_ane + cost.weight * is_ane, total + cost.weight
        return on_ane / total if total else None
