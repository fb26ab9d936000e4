"""A denoiser that is guided against a negative prompt has a second program, which takes both passes as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.exporters.common.capture import Captured, Stage, Tensors, require_finite
from latentsmith.exporters.webgpu.compiler.pairing import negative
from latentsmith.exporters.webgpu.compiler.program import Program, compile_graph
from latentsmith.exporters.webgpu.matrices import Rounding
from latentsmith.exporters.webgpu.weights import WeightBanks
from latentsmith.families.base import Family


@dataclass(frozen=True)
class GuidedStage(Stage):
    """`contrary` has the inputs that are other in the negative prompt's pass."""

    contrary: Tensors

    def compile_pair(
        self, captured: Captured, weights: WeightBanks, rounding: Rounding, probes: Sequence[Tensors] = ()
    ) -> Program | None:
        """From the trace of one pass. None where only one pass at a time keeps to WebGPU's limits."""
        added = {negative(name): each.to(self.device) for name, each in self.contrary.items()}
        try:
            return compile_graph(captured, weights, rounding, [each | added for each in probes], paired=self.contrary)
        except LatentsmithError as error:
            note(f"Guidance will take two passes at this size, since a batch of two does not compile. {error}")
            return None

    def pair_check(self, result: Tensors) -> tuple[Tensors, Tensors]:
        """The pair's inputs, and what PyTorch gives pass by pass. `result` is what it gave for the example."""
        other = require_finite(self.name, self.run(self.inputs | self.contrary))
        return _both(self.inputs, self.contrary), _both(result, other)


def guided(stage: Stage, family: Family, size: tuple[int, int], text: Tensors) -> Stage:
    """The denoiser's stage with a negative prompt's `text`, unless there is none."""
    if not text:
        return stage
    settings = family.settings_conditioning(size, family.defaults.guidance, is_negative=True)
    contrary = text | {name: each[None] for name, each in settings.items()}
    return GuidedStage(stage.name, stage.module, stage.call, stage.inputs, contrary)


def _both(own: Tensors, contrary: Tensors) -> Tensors:
    return own | {negative(name): each for name, each in contrary.items()}
